"""The safetensors container.

The `safetensors` package decides whether a header is valid. Our own code does what the package can't: it finds the
tensors' byte offsets, says how much of a short file is missing, and writes headers that align the data.
"""

import math
import os
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
from safetensors import SafetensorError, safe_open

from colibrid.common.documents import parse_json
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import round_up
from colibrid.formats.manifest import FileStamp, HeaderChecksum, Tensor

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MAX_CAUSE_LENGTH = 400  # the package's messages quote the header
ITEM_BYTES = {
    "F32": 4,
    "F16": 2,
    "BF16": 2,
    "U8": 1,
    "I8": 1,
    "F8_E4M3": 1,
    "F8_E8M0": 1,
}  # of the types that we can use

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


def _check_with_package(header: bytes, size: int) -> None:
    """Check the types, that each tensor's size fits its shape, and that the tensors cover the data with no gap.

    The package only opens files, and it maps them. A drive that failed, or a file that shrank, would then end the
    daemon with SIGBUS. So it gets a sparse copy in memory that holds the header alone, which works as well for a header
    that came from the hub without its file.
    """
    with os.fdopen(os.memfd_create("colibrid-header"), "wb") as copy:
        copy.write(header)
        copy.truncate(size)
        with safe_open(f"/proc/self/fd/{copy.fileno()}", framework="numpy"):
            pass


def _name_misshapen_tensor(tensors: dict[str, Tensor], path: Path) -> None:
    """The package refuses a tensor of the wrong size without saying which it is."""
    for name, tensor in tensors.items():
        item_bytes = ITEM_BYTES.get(tensor.encoding.upper())
        if item_bytes and 0 <= tensor.nbytes != math.prod(tensor.shape) * item_bytes:
            raise ColibriError(
                f"{name} in {path} has {tensor.nbytes} bytes, which doesn't fit its shape {tensor.shape}"
            )


def parse_header(header: bytes, stamp: FileStamp, path: Path) -> Shard:
    """A tensor's encoding is its type in lower case, whether or not we can use it."""
    # The package hides offsets, and the order of names and metadata, on which a model's identity depends.
    entries = parse_json(header, dict[str, msgspec.Raw], f"the header of {path}")
    raw = bytes(entries.pop("__metadata__", b"null"))
    metadata = {} if raw == b"null" else parse_json(raw, dict[str, str], f"the metadata of {path}")
    whole_header = len(header).to_bytes(8, "little") + header
    data_start = len(whole_header)
    tensors = {}
    file = path.name
    where = f" in {path}"
    for name, described in entries.items():
        entry = parse_json(bytes(described), Entry, name + where)
        start, end = entry.data_offsets
        tensors[name] = Tensor(entry.dtype.lower(), entry.shape, file, data_start + start, end - start)
    # Bytes after the last tensor do no harm, so the package, which would refuse them, isn't shown any.
    data_end = max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=data_start)
    require_size(path, data_end, stamp.size)
    try:
        _check_with_package(whole_header, data_end)
    except SafetensorError as error:
        _name_misshapen_tensor(tensors, path)
        cause = str(error).removeprefix("Error while deserializing header: ")[:_MAX_CAUSE_LENGTH]
        raise ColibriError(f"{path} is damaged, or not supported: {cause}. Download or copy it again") from error
    except (OSError, MemoryError) as error:
        raise ColibriError(f"can't check the header of {path}, which lists {data_end} bytes: {error}") from error
    return Shard(stamp, tensors, metadata, HeaderChecksum.of(whole_header))


def encode_header(entries: dict[str, Entry], metadata: dict[str, str], alignment: int, at_least: int = 0) -> bytes:
    """The format allows no gaps, so the header is padded with spaces to align the data."""
    header = msgspec.json.encode({"__metadata__": metadata, **entries})
    header = header.ljust(max(at_least, round_up(8 + len(header), alignment)) - 8)
    return len(header).to_bytes(8, "little") + header
