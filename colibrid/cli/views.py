"""`status` and `list` for people. Names and paths go in as `Text`, so that they are never read as markup."""

import sys

from rich.console import Console
from rich.table import Table
from rich.text import Text

from colibrid import protocol
from colibrid.sizes import format_size

BAR_CELLS = 24


def _console() -> Console:
    return Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else 10_000)


def _bar(part: int, whole: int) -> Text:
    filled = min(BAR_CELLS, -(-part * BAR_CELLS // whole)) if whole else 0
    full, empty = "█░" if sys.stdout.encoding.startswith("utf") else "#."
    return Text.assemble((full * filled, "green"), (empty * (BAR_CELLS - filled), "dim"))


def _table(*headers: str) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headers))
    for header in headers:
        table.add_column(header, overflow="fold")
    return table


def show_status(status: protocol.Status) -> None:
    console, tiers = _console(), _table("", "", "")
    console.print(f"colibrid, pid {status.pid}\n", style="bold")
    used, budget = status.ram.used_bytes, status.ram.budget_bytes
    tiers.add_row("RAM", _bar(used, budget), f"{format_size(used)} of {format_size(budget)}")
    for drive in status.drives:
        tiers.add_row("Disk", Text(drive.path), f"{format_size(drive.bytes_read)} read")
    console.print(tiers)
    if status.models:
        models = _table("MODEL", "EXPERTS IN RAM", "", "MEMORY", "HITS")
        for model in status.models:
            experts, routed = model.experts, model.hits + model.misses
            memory = format_size(model.ram_bytes) if model.ram_bytes else "on disk"
            hits = f"{model.hits / routed:.1%}" if routed else "-"
            models.add_row(
                Text(model.name), _bar(experts.ram, experts.total), f"{experts.ram}/{experts.total}", memory, hits
            )
        console.print()
        console.print(models)
    clients = ", ".join(f"pid {client.pid} on {client.model}" for client in status.clients)
    console.print(Text(f"\nClients: {clients or 'none'}"))


def show_models(models: list[protocol.ModelInfo]) -> None:
    table = _table("NAME", "FAMILY", "WEIGHTS", "SIZE", "PATH")
    for model in models:
        table.add_row(*map(Text, (model.name, model.family, model.quant, format_size(model.size_bytes), model.path)))
    _console().print(table)
