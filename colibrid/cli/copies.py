"""Commands that make and check copies of a model."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from colibrid import protocol
from colibrid.connection import Connection
from colibrid.errors import ColibriError
from colibrid.launch import connect_or_start
from colibrid.naming import registered_name
from colibrid.sizes import format_size, parse_size
from colibrid.terminal import json_option, parsed_by, print_json, say, socket_option

if TYPE_CHECKING:
    from colibrid.convert.scanning import Fault
    from colibrid.formats.blocks import Blocks

SHOWN_FAULTS = 10
_CHECKSUM_PART_BYTES = protocol.MAX_REQUEST_BYTES // 2


def open_model(connection: Connection, model: str) -> tuple[protocol.Details, "Blocks"]:
    from colibrid.formats.blocks import Blocks
    from colibrid.formats.folders import read_manifest

    details = connection.ask(protocol.Inspect(registered_name(connection, model)), protocol.Details)
    manifest = read_manifest(Path(details.info.path))
    if manifest.identity != details.identity:
        raise ColibriError(f"the files in {manifest.folder} are changing. Try again")
    manifest.checksums = details.checksums
    return details, Blocks(manifest)


def _record_checksums(connection: Connection, name: str, blocks: "Blocks") -> None:
    from colibrid.convert.scanning import compute_checksums
    from colibrid.formats.mirrors import own_holding
    from colibrid.tiers.copies import Copy

    manifest = blocks.manifest
    manifest.checksums = b""
    manifest.checksums = compute_checksums(Copy(own_holding(blocks), blocks))
    for start in range(0, len(manifest.checksums), _CHECKSUM_PART_BYTES):
        part = manifest.checksums[start : start + _CHECKSUM_PART_BYTES]
        connection.ask(protocol.SetChecksums(name, manifest.identity, start, part), protocol.Done)


def _refuse_if_lost(details: protocol.Details) -> None:
    """New checksums would pass any damage off as the model's own bytes."""
    if details.has_lost_checksums:
        raise ColibriError(f"{details.info.name}: {details.info.warnings[-1]}")


def require_checksums(connection: Connection, details: protocol.Details, blocks: "Blocks") -> None:
    name = details.info.name
    _refuse_if_lost(details)
    if not blocks.manifest.checksums:
        say(f"Reading {name} once for its checksums: only they can tell that a mirror holds the same weights.")
        _record_checksums(connection, name, blocks)


def _with_mirrors(info: protocol.ModelInfo, folders: list[Path]) -> list[str]:
    if len(mirrors := list(dict.fromkeys([*info.mirrors, *map(str, folders)]))) > protocol.MAX_MIRRORS:
        raise ColibriError(f"a model may have {protocol.MAX_MIRRORS} mirrors. `colibrid mirror --forget` removes one")
    return mirrors


def add_mirrors(connection: Connection, model: str, folders: list[Path]) -> None:
    """One that is of no use now is registered too, with a warning: it is used once it has been put right."""
    from colibrid.formats.mirrors import mirror_holding
    from colibrid.tiers.copies import Copy

    details, blocks = open_model(connection, model)
    if Path(blocks.manifest.folder) in folders:
        raise ColibriError(f"{blocks.manifest.folder} is the model's own folder. A mirror is a copy on another drive")
    require_checksums(connection, details, blocks)
    connection.ask(protocol.SetMirrors(details.info.name, _with_mirrors(details.info, folders)), protocol.ModelInfo)
    for folder in folders:
        try:
            copy = Copy(mirror_holding(folder, blocks), blocks)
            copy.read_sample()
        except ColibriError as error:
            say(f"Warning: {error}. It is left out until that is put right; `colibrid mirror --forget` removes it.")
            continue
        say(f"{folder} mirrors {len(copy.holding.places.keys() - {blocks.dense})} of its {blocks.dense} experts.")
        if folder.stat().st_dev == Path(details.info.path).stat().st_dev:
            say("It is on the same drive as the model, so it adds no speed.")


@click.command(short_help="Copy a model to another drive, and read from both.")
@click.argument("model")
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


def _faults_of(folder: Path, blocks: "Blocks") -> "list[Fault]":
    from colibrid.convert.scanning import Fault, find_faults
    from colibrid.formats.mirrors import mirror_holding, own_holding
    from colibrid.tiers.copies import Copy

    try:
        holding = own_holding(blocks) if str(folder) == blocks.manifest.folder else mirror_holding(folder, blocks)
        return find_faults(Copy(holding, blocks))
    except ColibriError as error:
        return [Fault(str(folder), str(error))]


@click.command(short_help="Check a model's files against their checksums.")
@click.argument("model")
@click.option("--accept", is_flag=True, help="The files were changed on purpose: record their checksums anew.")
@json_option
@socket_option
def verify(model: str, accept: bool, as_json: bool, socket: Path | None) -> None:
    """Read all of a model and its mirrors, and name what is damaged.

    Files that are served in place have no checksums until this first records them. From then on reads are checked.
    """
    from colibrid.formats.converted import CHECKSUMS_FILE

    with connect_or_start(socket) as connection:
        details, blocks = open_model(connection, model)
        info, is_converted = details.info, CHECKSUMS_FILE in blocks.manifest.stamps
        if accept and is_converted:
            raise ColibriError(
                f"{info.name} has the checksums that `pull` gave it. If they fail, remove it and pull it again"
            )
        if not accept:
            _refuse_if_lost(details)
        if is_recorded := accept or not details.checksums:
            _record_checksums(connection, info.name, blocks)
    faults = {info.path: [] if is_recorded else _faults_of(Path(blocks.manifest.folder), blocks)}
    faults |= {folder: _faults_of(Path(folder), blocks) for folder in info.mirrors}
    if as_json:
        copies = [{"path": path, "faults": found} for path, found in faults.items()]
        print_json({"model": info.name, "ok": not any(faults.values()), "recorded": is_recorded, "copies": copies})
    else:
        for path, found in faults.items():
            fine = "checksums recorded" if is_recorded and path == info.path else "ok"
            more = [f"and {len(found) - SHOWN_FAULTS} more"] if len(found) > SHOWN_FAULTS else []
            shown = (fault.detail for fault in found[:SHOWN_FAULTS])
            print(f"{path}: {'FAILED' if found else fine}", *shown, *more, sep="\n  ")
    if faults[info.path]:
        files = ", ".join(sorted({fault.path for fault in faults[info.path]})[:SHOWN_FAULTS])
        other_way = (
            f"`colibrid rm {info.name}` and pull it again"
            if is_converted
            else f"download them again. If they were changed on purpose, run `colibrid verify {info.name} --accept`"
        )
        raise ColibriError(f"{info.name} is damaged in {files}. Copy those from a sound copy, or {other_way}")
    if failed := [path for path, found in faults.items() if found]:
        raise ColibriError(f"the mirror in {failed[0]} is damaged. Copy it again, or use `colibrid mirror --forget`")
