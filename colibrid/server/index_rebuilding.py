"""Replacing a damaged index with one made from its backup, the models' folders and the KV files."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path

import lmdb

from colibrid.common.durable import sync_folder
from colibrid.common.errors import ColibriError
from colibrid.common.home import make_private
from colibrid.common.os_errors import explain
from colibrid.formats import converted, downloads
from colibrid.formats.folders import model_path, read_manifest
from colibrid.formats.manifest import Manifest
from colibrid.formats.model_names import check_name
from colibrid.kv import files
from colibrid.policy.prefixes import TOKEN_BYTES, KVBlock
from colibrid.storage.index import Index, Record
from colibrid.storage.index_backup import read_backup, restore_tables
from colibrid.storage.index_damage import CHECKSUM_FILE, DATA_FILE, LOCK_FILE

log = logging.getLogger(__name__)

_MAP_BYTES = 1 << 34


def _read_pulled(folder: Path) -> tuple[Record, Manifest]:
    """`pull` names a folder after its model, and records the source in its metadata."""
    if (folder / downloads.METADATA_FILE).exists():
        metadata = downloads.read_metadata(folder)
        source = metadata.source
        path = folder / next(iter(metadata.files), "")
    else:
        source = converted.read_metadata(folder).source
        path = folder
    manifest = read_manifest(model_path(path))
    record = Record.of(check_name(folder.name), manifest)
    record.pulled_from = source
    record.owns_files = not folder.is_symlink()
    return record, manifest


def _pulled_models(models: Path) -> Iterator[tuple[Record, Manifest]]:
    for folder in sorted(models.glob("*/")):
        try:
            yield _read_pulled(folder)
        except (ColibriError, OSError) as error:
            log.warning("Warning: %s is left out of the new index: %s", folder, explain(error))


def _read_block_header(path: Path) -> KVBlock:
    """Its model's identity is left empty. The file is checked against all of this whenever it is read."""
    with path.open("rb") as file:
        header = file.read(files.HEADER_BYTES).ljust(files.HEADER_BYTES)
    magic, version, number, nbytes, _, key, parent, token_count = files.FIELDS.unpack_from(header)
    found = path.stat()
    if (magic, version, key.hex()) != (files.MAGIC, files.FORMAT_VERSION, path.stem):
        raise ColibriError(f"{path} is damaged")
    if found.st_size != files.HEADER_BYTES + nbytes:
        raise ColibriError(f"{path} is cut short")
    tokens = header[files.FIELDS.size :][: token_count * TOKEN_BYTES]
    [snapshot_at] = files.SNAPSHOT_AT.unpack(header[-files.SNAPSHOT_AT.size :])
    return KVBlock(key, parent, int(path.parent.name), "", number, tokens, nbytes, found.st_mtime, snapshot_at)


def _saved_blocks(folder: Path, roots: dict[bytes, str]) -> list[KVBlock]:
    """Those whose model is known. Any other would outlive that model's removal or repair."""
    blocks = []
    for path in folder.glob(f"*/*{files.SUFFIX}"):
        with suppress(ColibriError, OSError, ValueError):
            blocks.append(_read_block_header(path))
    identities = dict(roots)
    for block in sorted(blocks, key=lambda each: each.number):
        if block.parent in identities:
            block.identity = identities[block.key] = identities[block.parent]
    return [block for block in blocks if block.identity]


def _build(target: Path, folder: Path, models: Path) -> str:
    """Returns what the user should know about the new index."""
    backup = read_backup(folder)
    if backup:
        with lmdb.open(str(target), _MAP_BYTES, max_dbs=len(backup.tables), mode=0o700) as env:
            restore_tables(backup, env)
    with closing(Index(target)) as index:
        if backup:
            index.put_kv_blocks(_saved_blocks(folder.with_name("kv"), backup.kv_roots))
        else:
            for record, manifest in _pulled_models(models):
                index.put(record, manifest)
        names = ", ".join(record.name for record in index.records()) or "no model"
    if backup:
        return f"It was rebuilt from its backup, and has {names}"
    return f"It was rebuilt from {models}, and has {names}. `colibrid add` other models, mirrors and templates again"


def rebuild(folder: Path, models: Path, problem: str) -> None:
    """The damaged file stays in place until the new one is whole, so a crash on the way loses nothing."""
    staging = folder / "rebuilding"
    shutil.rmtree(staging, ignore_errors=True)
    try:
        outcome = _build(make_private(staging), folder, models)
    except lmdb.Error as error:
        raise ColibriError(f"the index {problem}, and can't be rebuilt: {error}") from error
    if (folder / DATA_FILE).exists():
        kept = (folder / DATA_FILE).rename(folder / f"{DATA_FILE}.damaged-{datetime.now():%Y%m%d-%H%M%S.%f}")
        outcome += f". The damaged file is kept as {kept}"
    for name in (CHECKSUM_FILE, LOCK_FILE):
        (folder / name).unlink(missing_ok=True)
    (staging / DATA_FILE).rename(folder / DATA_FILE)
    sync_folder(folder)
    shutil.rmtree(staging)
    log.warning("Warning: the index %s. %s.", problem, outcome)
