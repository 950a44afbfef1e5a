"""A `.coli_kv` file: a page of header, and then one KV block or one snapshot. docs/formats.md describes it."""

import struct
from pathlib import Path

import xxhash

from colibrid.common.durable import write_durably
from colibrid.common.errors import ColibriError
from colibrid.common.home import make_private
from colibrid.formats.manifest import FileStamp
from colibrid.ipc.protocol import PAGE_BYTES
from colibrid.policy.prefixes import TOKEN_BYTES, KVBlock
from colibrid.storage.files import DirectRefusedError, aligned_memory, read_exactly

SUFFIX = ".coli_kv"
MAGIC = b"CLBRDKV\0"
FORMAT_VERSION = 1
HEADER_BYTES = PAGE_BYTES
FIELDS = struct.Struct("<8sIIQQ16s16sI")
SNAPSHOT_AT = struct.Struct("<Q")  # the header's last field. It is 0 for a block


def path_of(folder: Path, block: KVBlock) -> Path:
    return folder / str(block.uid) / f"{block.key.hex()}{SUFFIX}"


def _header(block: KVBlock, state: memoryview) -> bytes:
    sizes = (block.number, block.nbytes, xxhash.xxh3_64_intdigest(state))
    fields = FIELDS.pack(MAGIC, FORMAT_VERSION, *sizes, block.key, block.parent, len(block.tokens) // TOKEN_BYTES)
    return (fields + block.tokens).ljust(HEADER_BYTES - SNAPSHOT_AT.size, b"\0") + SNAPSHOT_AT.pack(block.snapshot_at)


def write_block(folder: Path, block: KVBlock, state: memoryview) -> None:
    path = path_of(folder, block)
    make_private(path.parent)
    write_durably(path, [_header(block, state), state])


def read_block(folder: Path, block: KVBlock, state: memoryview) -> None:
    """Every byte is checked: the state against its checksum, and the header against the index."""
    path = path_of(folder, block)
    header = aligned_memory(HEADER_BYTES)
    stamp = FileStamp.of(path.stat())
    if stamp.size != HEADER_BYTES + block.nbytes:
        raise ColibriError(f"{path} has {stamp.size} bytes, not {HEADER_BYTES + block.nbytes}")
    for offset, target in ((0, header), (HEADER_BYTES, state)):
        try:
            read_exactly(path, stamp, offset, len(target), target, direct=True)
        except DirectRefusedError:
            read_exactly(path, stamp, offset, len(target), target, direct=False)
    if header != _header(block, state):
        raise ColibriError(f"{path} is damaged")
