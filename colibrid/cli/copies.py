"""Commands that make and check copies of a model."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from colibrid.common.errors import ColibriError
from colibrid.common.sizes import format_size, parse_size
from colibrid.common.terminal import json_option, parsed_by, print_json, say, socket_option
from colibrid.formats.towers.manifest import PULLED_MMPROJ, PULLED_TOWER
from colibrid.ipc import protocol
from colibrid.ipc.completion import complete_model
from colibrid.ipc.connection import Connection
from colibrid.ipc.launch import connect_or_start
from colibrid.ipc.model_lookup import registered_name

if TYPE_CHECKING:
    from colibrid.formats.blocks import Blocks

SHOWN_FAULTS = 10


def open_model(connection: Connection, model: str) -> tuple[protocol.Details, "Blocks"]:
    from colibrid.formats.registered import blocks_of

    details = connection.ask(protocol.Inspect(registered_name(connection, model)), protocol.Details)
    return details, blocks_of(details)


def require_checksums(connection: Connection, details: protocol.Details, blocks: "Blocks") -> None:
    from colibrid.convert.scanning import read_all
    from colibrid.formats.mirrors import own_contents
    from colibrid.formats.registered import send_checksums
    from colibrid.storage.copies import Copy

    name = details.info.name
    if details.faults:
        raise ColibriError(f"{details.faults[0].detail}. Mend that first: `colibrid verify {name}` says how")
    if not blocks.checksums.is_complete:
        say(f"Reading {name} once for its checksums: only they can tell that a mirror holds the same weights.")
        read_all(Copy(own_contents(blocks), blocks))
        send_checksums(connection, name, blocks)


def _with_mirrors(info: protocol.ModelInfo, folders: list[Path]) -> list[str]:
    mirrors = list(dict.fromkeys([*info.mirrors, *map(str, folders)]))
    if len(mirrors) > protocol.MAX_MIRRORS:
        raise ColibriError(f"a model may have {protocol.MAX_MIRRORS} mirrors. `colibrid mirror --forget` removes one")
    return mirrors


def require_other_folders(own: Path, mirrors: list[Path]) -> None:
    if own in mirrors:
        raise ColibriError(f"{own} is the model's own folder. A mirror is a copy on another drive")


def add_mirrors(connection: Connection, model: str, folders: list[Path]) -> None:
    """A mirror that is unusable now is registered too, with a warning. It is used once it has been repaired."""
    from colibrid.formats.mirrors import mirror_contents
    from colibrid.storage.copies import Copy

    details, blocks = open_model(connection, model)
    require_other_folders(Path(blocks.manifest.folder), folders)
    require_checksums(connection, details, blocks)
    connection.ask(protocol.SetMirrors(details.info.name, _with_mirrors(details.info, folders)), protocol.ModelInfo)
    for folder in folders:
        try:
            copy = Copy(mirror_contents(folder, blocks), blocks)
            copy.read_sample()
        except ColibriError as error:
            say(f"Warning: {error}. It is left out until that is put right; `colibrid mirror --forget` removes it.")
            continue
        held = sum(item < blocks.dense for item in copy.contents.places)
        say(
            f"{folder} mirrors {held} of its {blocks.dense} experts."
            if blocks.dense
            else f"{folder} mirrors all of it."
        )
        if folder.stat().st_dev == Path(details.info.path).stat().st_dev:
            say("It is on the same drive as the model, so it adds no speed.")


@click.command(short_help="Copy a model to another drive, and read from both.")
@click.argument("model", shell_complete=complete_model)
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path, file_okay=False))
@click.option(
    "--budget", metavar="SIZE", callback=parsed_by(parse_size), help="Copy only the hottest experts that fit."
)
@click.option("--compress", is_flag=True, help="Store experts with zstd. It pays on slow drives only.")
@click.option("--forget", is_flag=True, help="Stop reading from DIR instead. Its files stay.")
@socket_option
def mirror(model: str, folder: Path, budget: int | None, compress: bool, forget: bool, socket: Path | None) -> None:
    """Copy a model, or its hottest experts, to DIR. Reads are then shared between the drives by their speed.

    Without --budget or --compress, an uncompressed model's mirror is a model too. Any other holds only experts.
    Run it again to refresh the mirror. For a copy that you already have, use `colibrid add --mirror`.
    """
    from colibrid.convert.mirroring import make_mirror

    if forget and (compress or budget is not None):
        raise click.UsageError("--forget takes neither --budget nor --compress")
    folder = folder.resolve()
    with connect_or_start(socket) as connection:
        if forget:
            return _forget(connection, model, folder)
        details, blocks = open_model(connection, model)
        _with_mirrors(details.info, [folder])  # refused before the copying, not after
        require_checksums(connection, details, blocks)
        experts = make_mirror(blocks, details.heat, folder, budget, compress)
        if experts < blocks.dense and not details.heat_tokens:
            say(f"{details.info.name} has no history yet, so no expert is hotter than another. Mirror it again later.")
        say(f"Wrote {format_size(sum(path.stat().st_size for path in folder.iterdir() if path.is_file()))}.")
        return add_mirrors(connection, details.info.name, [folder])


def _forget(connection: Connection, model: str, folder: Path) -> None:
    info = connection.ask(protocol.Find(registered_name(connection, model)), protocol.ModelInfo)
    if str(folder) not in info.mirrors:
        raise ColibriError(f"{folder} is not a mirror of {info.name}. It has {', '.join(info.mirrors) or 'none'}")
    kept = [each for each in info.mirrors if each != str(folder)]
    connection.ask(protocol.SetMirrors(info.name, kept), protocol.ModelInfo)
    say(f"{info.name} is no longer read from {folder}. The files there stay.")


def _verify_own_files(
    connection: Connection, details: protocol.Details, blocks: "Blocks", accept: bool
) -> list[protocol.Fault]:
    from colibrid.convert.verifying import own_faults, read_anew
    from colibrid.formats.registered import send_checksums

    changed = [fault.path for fault in details.faults]
    if accept and not blocks.manifest.checksums:
        changed += read_anew(blocks)
    else:
        # The weights that `pull` converted have no other source, so a change to those is never accepted.
        faults = ([] if accept else details.faults) + own_faults(blocks)
        if faults:
            return faults
    send_checksums(connection, details.info.name, blocks, accept)
    for path in dict.fromkeys(changed):
        say(f"Accepted the changes to {path}")
    return []


def verify_tower(connection: Connection, name: str, accept: bool = False) -> list[protocol.Fault]:
    """The faults of the model's vision tower, if it has one."""
    from colibrid.formats.registered import blocks_of

    if not connection.ask(protocol.FindTower(name), protocol.FoundTower).config:
        return []
    details = connection.ask(protocol.Inspect(name, tower=True), protocol.Details)
    return _verify_own_files(connection, details, blocks_of(details, tower=True), accept)


def _print_faults(model: str, faults: dict[str, list[protocol.Fault]], is_recorded: bool, as_json: bool) -> None:
    """`faults` has a list for each copy's path, starting with the model's own."""
    if as_json:
        copies = [{"path": path, "faults": found} for path, found in faults.items()]
        print_json({"model": model, "ok": not any(faults.values()), "recorded": is_recorded, "copies": copies})
        return
    for number, (path, found) in enumerate(faults.items()):
        fine = "checksums recorded" if is_recorded and number == 0 else "ok"
        more = [f"and {len(found) - SHOWN_FAULTS} more"] if len(found) > SHOWN_FAULTS else []
        shown = (fault.detail for fault in found[:SHOWN_FAULTS])
        print(f"{path}: {'FAILED' if found else fine}", *shown, *more, sep="\n  ")


def _damage_error(details: protocol.Details, faults: list[protocol.Fault], is_converted: bool) -> ColibriError:
    name = details.info.name
    files = ", ".join(sorted({fault.path for fault in faults})[:SHOWN_FAULTS])
    if all(Path(fault.path).name in (PULLED_TOWER, PULLED_MMPROJ) for fault in faults):
        return ColibriError(f"{name} is damaged in {files}. Delete that file: the same `colibrid pull` then fetches it")
    other_way = f"`colibrid rm {name}` and pull it again" if is_converted else "delete and download them"
    if not is_converted or faults == details.faults:
        other_way += f". If they were changed on purpose, run `colibrid verify {name} --accept`"
    return ColibriError(f"{name} is damaged in {files}. Copy those from an intact copy, or {other_way}")


@click.command(short_help="Check a model's files against their checksums.")
@click.argument("model", shell_complete=complete_model)
@click.option("--accept", is_flag=True, help="The files were changed on purpose: record their checksums anew.")
@json_option
@socket_option
def verify(model: str, accept: bool, as_json: bool, socket: Path | None) -> None:
    """Read all of a model and its mirrors, and name what is damaged: weights, headers, config, tokenizer or template.

    Weights that are served in place get their checksums as they are first read. This reads all that are left.
    """
    from colibrid.convert.verifying import mirror_faults

    with connect_or_start(socket) as connection:
        info = connection.ask(protocol.Find(registered_name(connection, model)), protocol.ModelInfo)
        try:
            details, blocks = open_model(connection, info.name)
        except ColibriError as error:  # too damaged to be read at all
            _print_faults(info.name, {info.path: [protocol.Fault(info.path, str(error))]}, False, as_json)
            raise
        had_all = blocks.checksums.is_complete
        own = _verify_own_files(connection, details, blocks, accept) or verify_tower(connection, info.name, accept)
    of_mirrors = {folder: mirror_faults(Path(folder), blocks) for folder in info.mirrors}
    _print_faults(info.name, {info.path: own} | of_mirrors, not own and (accept or not had_all), as_json)
    if own:
        raise _damage_error(details, own, is_converted=bool(blocks.manifest.checksums))
    if failed := [path for path, found in of_mirrors.items() if found]:
        raise ColibriError(f"the mirror in {failed[0]} is damaged. Copy it again, or use `colibrid mirror --forget`")
