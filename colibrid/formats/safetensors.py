"""The safetensors container. We need the tensors' byte offsets, which the `safetensors` library hides."""

import math
import os
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from colibrid.common.documents import parse_json
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import round_up
from colibrid.formats.manifest import FileStamp, HeaderChecksum, Tensor

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "U8": 1, "F8_E4M3": 1}

Size = Annotated[int, msgspec.Meta(ge=0, le=1 << 60)]


class Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[Size, ...], msgspec.Meta(max_length=8)]
    data_offsets: tuple[Size, Size]


class Shard(NamedTuple):
    stamp: FileStamp
    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    header: HeaderChecksum


def require_not_a_pointer(start: bytes, size: int, path: Path) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ColibriError(f"{path} is a Git LFS pointer of {size} bytes, not weights. Run `git lfs pull`")


def header_length(start: bytes, size: int, path: Path) -> int:
    """`start` is the first 64 bytes of the file, and `size` is the file's size."""
    length = int.from_bytes(start[:8], "little")
    require_not_a_pointer(start, size, path)
    if start[8:9] != b"{" or length > MAX_HEADER_BYTES:
        raise ColibriError(f"{path} ({size} bytes) is not a safetensors file. Download or copy it again")
    require_size(path, 8 + length, size, " in its header alone")
    return length


def require_size(path: Path, expected: int, actual: int, where: str = "") -> None:
    if actual < expected:
        raise ColibriError(
            f"{path} is cut short: it has {actual} bytes of {expected}{where}. Download or copy it again"
        )


def read_shard(path: Path) -> Shard:
    if not path.is_file():
        raise ColibriError(f"{path} is missing. Download or copy it again")
    with path.open("rb") as file:
        stamp = FileStamp.of(os.fstat(file.fileno()))
        length = header_length(file.read(64), stamp.size, path)
        file.seek(8)
        return parse_header(file.read(length), stamp, path)


def parse_header(header: bytes, stamp: FileStamp, path: Path) -> Shard:
    """A tensor's encoding is its type in lower case, whether or not we can use it."""
    entries = parse_json(header, dict[str, msgspec.Raw], f"the header of {path}")
    raw = bytes(entries.pop("__metadata__", b"null"))
    metadata = {} if raw == b"null" else parse_json(raw, dict[str, str], f"the metadata of {path}")
    tensors = {}
    file = path.name
    where = f" in {path}"
    for name, described in entries.items():
        entry = parse_json(bytes(described), Entry, name + where)
        start, end = entry.data_offsets
        if entry.dtype in ITEM_BYTES and end - start != math.prod(entry.shape) * ITEM_BYTES[entry.dtype]:
            raise ColibriError(f"{name}{where} has {end - start} bytes, which doesn't fit its shape {entry.shape}")
        tensors[name] = Tensor(entry.dtype.lower(), entry.shape, file, 8 + len(header) + start, end - start)
    require_size(path, max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0), stamp.size)
    return Shard(stamp, tensors, metadata, HeaderChecksum.of(len(header).to_bytes(8, "little") + header))


def encode_header(entries: dict[str, Entry], metadata: dict[str, str], alignment: int, at_least: int = 0) -> bytes:
    """The format allows no gaps, so the header is padded with spaces to align the data."""
    header = msgspec.json.encode({"__metadata__": metadata, **entries})
    header = header.ljust(max(at_least, round_up(8 + len(header), alignment)) - 8)
    return len(header).to_bytes(8, "little") + header
