"""`doctor`: is this machine ready?"""

from pathlib import Path

import click

from colibrid.home import find_home
from colibrid.terminal import json_option, print_json, socket_option

_COLOURS = {"ok": "green", "warning": "yellow", "failure": "red"}


@click.command(short_help="Check this machine, and the models' drives.")
@json_option
@socket_option
def doctor(as_json: bool, socket: Path | None) -> None:
    """Check the CPU, memory, folders, daemon and each model's drives. Changes nothing. Exits 1 on a failure."""
    from colibrid.checks import run_checks

    findings = []
    for finding in run_checks(find_home(socket), socket):
        findings.append(finding)
        if not as_json:
            click.echo(
                f"{click.style(f'{finding.status:8}', _COLOURS[finding.status])}{finding.check:11} {finding.detail}"
            )
    if as_json:
        print_json(findings)
    if failed := [finding.check for finding in findings if finding.status == "failure"]:
        raise click.ClickException(f"these checks failed: {', '.join(failed)}")
