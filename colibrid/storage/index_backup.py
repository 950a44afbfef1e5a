"""A copy of what only the index knows, from which a damaged one is rebuilt. docs/service.md describes it."""

from pathlib import Path

import lmdb
import msgspec
import xxhash

from colibrid.common.documents import Versioned, require_format
from colibrid.common.durable import write_durably

FORMAT_VERSION = 1
# The rows of KV blocks are left out. They hold prompts, which must be gone once deleted, and their files repeat them.
_KV_TABLE = b"kv"
_CHECKSUM_BYTES = 8


class Backup(Versioned):
    tables: dict[bytes, list[tuple[bytes, bytes]]]
    # A KV file doesn't name its model. This has the model's identity, by the parent key of each prefix's first block.
    kv_roots: dict[bytes, str]


def backup_path(index_folder: Path) -> Path:
    return index_folder.with_suffix(".backup")


def write_backup(index_folder: Path, env: lmdb.Environment, kv_roots: dict[bytes, str]) -> None:
    tables = {}
    with env.begin() as transaction:
        for name in [bytes(name) for name, _ in transaction.cursor() if name != _KV_TABLE]:
            cursor = transaction.cursor(env.open_db(name, transaction, create=False))
            tables[name] = [(bytes(key), bytes(value)) for key, value in cursor]
    data = msgspec.msgpack.encode(Backup(FORMAT_VERSION, tables, kv_roots))
    write_durably(backup_path(index_folder), [xxhash.xxh3_64_digest(data), data])


def read_backup(index_folder: Path) -> Backup | None:
    """None if it is missing, or damaged too."""
    path = backup_path(index_folder)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum = stored[:_CHECKSUM_BYTES]
    data = stored[_CHECKSUM_BYTES:]
    if checksum != xxhash.xxh3_64_digest(data):
        return None
    require_format(msgspec.msgpack.decode(data, type=Versioned).format, FORMAT_VERSION, path)
    return msgspec.msgpack.decode(data, type=Backup)


def restore_tables(backup: Backup, env: lmdb.Environment) -> None:
    with env.begin(write=True) as transaction:
        for name, rows in backup.tables.items():
            transaction.cursor(env.open_db(name, transaction)).putmulti(rows)
