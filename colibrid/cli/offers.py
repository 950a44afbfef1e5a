"""What `pull` shows in place of a download: models that suit this machine, or a repository's quantisations."""

import shlex
from pathlib import Path

from rich.text import Text

from colibrid.cli.drawing import console, table
from colibrid.cli.machine import measure
from colibrid.common.sizes import format_size
from colibrid.common.terminal import print_json, say
from colibrid.hub.files import HubFiles
from colibrid.planning.offers import Offer
from colibrid.planning.quantisations import list_quantisations
from colibrid.planning.suggestions import suggest


def _print_table(offers: list[Offer], hub: HubFiles | None) -> None:
    rows = table("QUANT" if hub else "MODEL", "DOWNLOAD", "EXPERTS IN MEMORY", "TOKENS/S", "")
    for column in rows.columns[1:-1]:
        column.justify = "right"
    for offer in offers:
        rows.add_row(
            Text(offer.source.partition(":")[2] if hub else offer.source),
            format_size(offer.download_bytes),
            "-" if offer.share_in_memory is None else f"{offer.share_in_memory:.0%}",
            "-" if offer.tokens_per_second is None else f"{offer.tokens_per_second:g}",
            Text(offer.problem or "", "red"),
        )
    console().print(rows)


def show_offers(hub: HubFiles | None, name: str | None, to: Path | None, socket: Path | None, as_json: bool) -> None:
    """Those in `hub`, or else our suggestions. It ends with the command to run, which repeats the user's flags."""
    machine = measure(to, socket)
    advice = list_quantisations(hub, machine) if hub else suggest(machine)
    flags = {"--name": name, "--to": to, "--socket": socket}
    given = [word for flag, value in flags.items() if value is not None for word in (flag, str(value))]
    command = advice.recommended and shlex.join(["colibrid", "pull", advice.recommended, *given])
    if as_json:
        print_json({"models": advice.offers, "recommended": advice.recommended, "command": command} | machine._asdict())
        return
    vram = f" and {format_size(machine.vram_budget_bytes)} of VRAM" if machine.vram_budget_bytes else ""
    say(
        f"Estimates for {format_size(machine.ram_budget_bytes)} of RAM{vram}, and a drive that reads "
        f"{format_size(machine.drive_bytes_per_second)}/s with {format_size(machine.free_bytes)} free. "
        "`colibrid plan` gives closer ones."
    )
    _print_table(advice.offers, hub)
    if command:
        print(f"\n{command}")
    else:
        say("None of these is known to run here.")
