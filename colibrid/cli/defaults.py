"""`set`: a model's stored defaults."""

from collections import defaultdict
from pathlib import Path

import click

from colibrid.cli.lookup import find_registered
from colibrid.common.errors import ColibriError
from colibrid.common.model_defaults import KEYS, ModelDefaults, parse_key, parse_value
from colibrid.common.terminal import json_option, print_json, say, socket_option
from colibrid.ipc import protocol
from colibrid.ipc.completion import complete_model
from colibrid.ipc.launch import connect_or_start


def _parse(pairs: tuple[str, ...]) -> tuple[ModelDefaults, list[str]]:
    """The values to store, and the keys to clear."""
    given = defaultdict[str, list[str]](list)
    for pair in pairs:
        key, has_sign, text = pair.partition("=")
        if not has_sign:
            raise ColibriError(f"{pair!r:.100} is not KEY=VALUE. Write it like temperature=0.2")
        given[parse_key(key)].append(text)
    values = {key: parse_value(key, *texts) for key, texts in given.items() if texts != [""]}
    return ModelDefaults(**values), [key for key in given if values.get(key) is None]


@click.command("set", short_help="Store or show a model's defaults.", epilog=f"The keys are {', '.join(KEYS)}.")
@click.argument("model", shell_complete=complete_model)
@click.argument("pairs", nargs=-1, metavar="[KEY=VALUE]...")
@json_option
@socket_option
def set_(model: str, pairs: tuple[str, ...], as_json: bool, socket: Path | None) -> None:
    """Store defaults for MODEL, such as temperature=0.2, and show them all. A flag or a request beats them.

    KEY= clears one. stop may be repeated.
    """
    try:
        changes, cleared = _parse(pairs)
    except ColibriError as error:
        raise click.UsageError(str(error)) from error
    with connect_or_start(socket) as connection:
        name = find_registered(connection, model).name
        request = protocol.SetDefaults(name, changes, cleared) if pairs else protocol.ReadDefaults(name)
        defaults = connection.ask(request, protocol.StoredDefaults).defaults
    if as_json:
        print_json({"model": name, "defaults": defaults})
    elif defaults.values():
        print("\n".join(defaults.pairs()))
    else:
        say(f"{name} has no stored defaults. `colibrid set {name} KEY=VALUE` stores one.")
