"""The GGUF container. The `gguf` package takes seconds over a vocabulary, and can't read a header without its file."""

import math
import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from colibri_kernels.quant.encodings import ENCODINGS
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import MIB, format_size, round_up
from colibrid.formats.manifest import FileStamp, HeaderChecksum, Tensor
from colibrid.formats.safetensors import require_not_a_pointer, require_size

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 128 * MIB
MAX_ENTRIES = 1 << 17
MAX_ARRAY_LENGTH = 1 << 22

Metadata = dict[str, Any]

# The name of the encoding for each of GGUF's type numbers that has one.
ENCODING_NAMES = {each.gguf_type: name for name, each in ENCODINGS.items() if each.gguf_type is not None}
# These only name a type in the message that refuses it.
_OTHER_TYPES = {
    9: "Q8_1",
    15: "Q8_K",
    24: "I8",
    25: "I16",
    27: "I64",
    28: "F64",
    34: "TQ1_0",
    35: "TQ2_0",
    41: "Q1_0",
    43: "F8_E4M3",
}
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_I32 = 26
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]  # columns last
    type: int
    offset: int  # in the file


class Header(NamedTuple):
    path: Path
    stamp: FileStamp
    metadata: Metadata
    entries: dict[str, TensorInfo]
    checksum: HeaderChecksum

    def tensor(self, name: str) -> Tensor:
        shape, number, offset = self.entries[name]
        if number == _I32:  # a table for hash routing
            return Tensor("i32", shape, self.path.name, offset, 4 * math.prod(shape))
        if number not in ENCODING_NAMES:
            supported = ", ".join(ENCODINGS[each].kernels.upper() for each in ENCODING_NAMES.values())
            raise ColibriError(
                f"{name} in {self.path} is encoded as {_OTHER_TYPES.get(number, f'type {number}')}, which is not "
                f"supported. Supported: {supported}"
            )
        encoding = ENCODINGS[ENCODING_NAMES[number]]
        block_columns, _ = encoding.unit
        if not shape or not all(shape) or shape[-1] % block_columns:
            raise ColibriError(
                f"{name} in {self.path} has the shape {shape}, which is not whole blocks of {encoding.kernels}"
            )
        return Tensor(ENCODING_NAMES[number], shape, self.path.name, offset, encoding.nbytes(shape))

    def tensors(self) -> dict[str, Tensor]:
        tensors = {name: self.tensor(name) for name in self.entries}
        require_size(
            self.path, max((each.offset + each.nbytes for each in tensors.values()), default=0), self.stamp.size
        )
        return tensors


class _Reader:
    """Raises struct.error at the end of its data, and ValueError for nonsense."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.position = len(MAGIC)

    def numbers(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self.position)
        self.position += struct.calcsize(f"<{layout}")
        return values

    def strings(self, count: int) -> list[str]:
        data = self._data
        end = self.position
        strings = []
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            if end > len(data):
                raise struct.error
            strings.append(data[start:end].decode(errors="replace"))
        self.position = end
        return strings

    def value(self) -> Any:
        [kind] = self.numbers("I")
        element, count = self.numbers("IQ") if kind == _ARRAY else (kind, 1)
        if count > MAX_ARRAY_LENGTH or (element != _STRING and element not in _NUMBERS):
            raise ValueError(f"it has {count} values of type {element}")
        values = self.strings(count) if element == _STRING else list(self.numbers(f"{count}{_NUMBERS[element]}"))
        return values if kind == _ARRAY else values[0]

    def entry(self) -> TensorInfo:
        dimensions = self.numbers("I")[0]
        if dimensions > 4:
            raise ValueError(f"a tensor has {dimensions} dimensions")
        *sizes, number, offset = self.numbers(f"{dimensions}QIQ")
        return TensorInfo(tuple(reversed(sizes)), number, offset)


def _parse(data: bytes, stamp: FileStamp, path: Path) -> Header:
    reader = _Reader(data)
    version, tensor_count, key_count = reader.numbers("IQQ")
    if version not in (2, 3):
        kind = f"of version {version}" if version < 1 << 24 else "big-endian"
        raise ColibriError(f"{path} is {kind}. Only little-endian GGUF files of versions 2 and 3 are supported")
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise ValueError(f"it lists more than {MAX_ENTRIES} tensors or keys")
    metadata = {reader.strings(1)[0]: reader.value() for _ in range(key_count)}
    entries = {reader.strings(1)[0]: reader.entry() for _ in range(tensor_count)}
    alignment = metadata.get("general.alignment", 32)
    if len(entries) < tensor_count or type(alignment) is not int or alignment < 1:
        raise ValueError("it lists a tensor twice, or has a bad alignment")
    start = round_up(reader.position, alignment)
    entries = {name: entry._replace(offset=start + entry.offset) for name, entry in entries.items()}
    return Header(path, stamp, metadata, entries, HeaderChecksum.of(data[: reader.position]))


def parse_header(first_bytes: Callable[[int], bytes], stamp: FileStamp, path: Path) -> Header:
    """A header doesn't state its length, so this reads more and more of the file until it parses."""
    for nbytes in (MAX_HEADER_BYTES >> shift for shift in (9, 5, 3, 0)):
        data = first_bytes(min(nbytes, stamp.size)) if stamp.size else b""
        require_not_a_pointer(data, stamp.size, path)
        if not data.startswith(MAGIC):
            raise ColibriError(f"{path} ({stamp.size} bytes) is not a GGUF file. Download or copy it again")
        try:
            return _parse(data, stamp, path)
        except ValueError as error:
            raise ColibriError(f"{path} is damaged: {error}. Download or copy it again") from error
        except struct.error:
            if nbytes >= stamp.size:
                raise ColibriError(
                    f"{path} is cut short: its {stamp.size} bytes end within its header. Download or copy it again"
                ) from None
    raise ColibriError(f"{path} is damaged, or its header is over the limit of {format_size(MAX_HEADER_BYTES)}")


def read_header(path: Path) -> Header:
    if not path.is_file():
        raise ColibriError(f"{path} is missing. Download or copy it again")
    with path.open("rb") as file:
        return parse_header(
            lambda count: os.pread(file.fileno(), count, 0), FileStamp.of(os.fstat(file.fileno())), path
        )
