"""Tables: matrices of which a token needs a few rows, and which are too large for memory. They stay on disk."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from colibri_kernels.quant.encodings import ENCODINGS
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import MIB
from colibrid.formats.families.common.family import Family
from colibrid.formats.manifest import Tensor

FP8_ROWS = "fp8-e4m3-tensor-v1"  # Its one scale is the dense tensor `TABLE.scale`.
MAX_ROW_BYTES = 16384
SEGMENT_BYTES = 4 * MIB  # Stored checksums depend on this.

_PART = re.compile(r"(.+?)(?:\.shard_(\d{1,9}))?\.weight", re.ASCII)


def part_name(table: str, number: int) -> str:
    return f"{table}.shard_{number}.weight"


def shape_of(parts: list[Tensor]) -> tuple[int, int]:
    return sum(part.shape[0] for part in parts), parts[0].shape[1]


def row_bytes_of(part: Tensor) -> int:
    return part.nbytes // part.shape[0]


def _require_alike(name: str, parts: list[Tensor], origin: object) -> None:
    first = parts[0]
    # Every type of GGUF's, floats included, has whole rows that need nothing beside them.
    is_by_row = first.encoding in ENCODINGS and ENCODINGS[first.encoding].gguf_type is not None
    if not is_by_row and first.encoding != FP8_ROWS:
        raise ColibriError(f"{name} in {origin} is {first.encoding.upper()}, which is not supported for a table")
    for part in parts:
        is_matrix = len(part.shape) == 2 and all(part.shape)
        if not is_matrix or (part.encoding, part.shape[1]) != (first.encoding, first.shape[1]):
            raise ColibriError(f"the shards of {name} in {origin} must be matrices of one type and one width")
    if row_bytes_of(first) > MAX_ROW_BYTES:
        raise ColibriError(f"{name} in {origin} has rows of {row_bytes_of(first)} bytes; the limit is {MAX_ROW_BYTES}")


def take_tables(tensors: dict[str, Tensor], family: Family, origin: object) -> dict[str, list[Tensor]]:
    """Remove the family's tables from `tensors`, and return each one's parts in order."""
    numbered: dict[str, dict[int, Tensor]] = {}
    for name in list(tensors) if family.tables else ():
        if (match := _PART.fullmatch(name)) and match[1].endswith(family.tables):
            part = tensors.pop(name)
            part = replace(part, encoding=FP8_ROWS) if part.encoding == "f8_e4m3" else part
            numbered.setdefault(match[1], {})[int(match[2] or 0)] = part
    tables = {}
    for name, parts in numbered.items():
        if absent := set(range(len(parts))) - parts.keys():
            raise ColibriError(f"no shard in {origin} holds {part_name(name, min(absent))}. Is one of them missing?")
        tables[name] = [parts[number] for number in range(len(parts))]
        _require_alike(name, tables[name], origin)
        if scale := tensors.pop(f"{name}.weight_scale", None):
            tensors[f"{name}.scale"] = replace(scale, shape=(1,)) if set(scale.shape) <= {1} else scale
        if parts[0].encoding == FP8_ROWS and f"{name}.scale" not in tensors:
            raise ColibriError(f"{name} in {origin} is FP8, and has no weight_scale. Is one of the shards missing?")
    return tables


def segments_of(parts: list[Tensor]) -> Iterator[Tensor]:
    """The same rows in pieces of a few megabytes, whose blocks are few enough to list."""
    for part in parts:
        rows, columns = part.shape
        row_bytes = row_bytes_of(part)
        step = SEGMENT_BYTES // row_bytes
        for first in range(0, rows, step):
            count = min(step, rows - first)
            yield Tensor(part.encoding, (count, columns), part.file, part.offset + first * row_bytes, count * row_bytes)
