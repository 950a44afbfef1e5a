"""`doctor`: is this machine ready?"""

from pathlib import Path

import click

from colibrid.common.home import find_home
from colibrid.common.terminal import json_option, print_json, socket_option

_COLOURS = {"ok": "green", "warning": "yellow", "failure": "red"}
_TITLES = {"cpu": "CPU", "gpu": "GPU", "vram": "VRAM", "models_folder": "Models", "state_folder": "State"}


@click.command(short_help="Check this machine, and the models' drives.")
@json_option
@socket_option
def doctor(as_json: bool, socket: Path | None) -> None:
    """Check the CPU, memory, folders, daemon and each model's drives. Changes nothing. Exits 1 on a failure."""
    from colibrid.planning.checks import run_checks

    findings = []
    failed = []
    for finding in run_checks(find_home(socket), socket):
        title = finding.model or _TITLES.get(finding.check, finding.check.replace("_", " ").capitalize())
        findings.append(finding)
        if finding.status == "failure":
            failed.append(title)
        if not as_json:
            click.echo(f"{click.style(f'{finding.status:8}', _COLOURS[finding.status])}{title:11} {finding.detail}")
    if as_json:
        print_json({"ok": not failed, "checks": findings})
    if failed:
        raise click.ClickException(f"these checks failed: {', '.join(failed)}")
