"""Which experts a GPU can compute, and how one lies in a slot of VRAM."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from colibrid.common.sizes import round_up
from colibrid.ipc.protocol import PAGE_BYTES, SCALES, Placed

_ENCODINGS = re.compile(r"(int[48]-tile|gguf-q[46]_k|(?P<rows>int4-(row|g\d+)))-v1")
_ALIGNMENT = 256  # a GPU faults on a load that isn't aligned, and a file's tensors may start anywhere
_ROW_COLUMNS = 32  # so that rows are aligned too


class Slot(NamedTuple):
    offsets: dict[str, int]  # by tensor
    nbytes: int


def obstacle(tensors: Mapping[str, Placed]) -> str | None:
    """Return the reason why an expert must stay in RAM, or None if a GPU can compute it."""
    for name, matrix in tensors.items():
        if name.endswith(SCALES):
            continue
        match = _ENCODINGS.fullmatch(matrix.encoding)
        if not match:
            return f"there is no GPU kernel for {matrix.encoding}"
        if match["rows"] and matrix.shape[-1] % _ROW_COLUMNS:
            return f"the GPU's kernel for {matrix.encoding} needs rows of a multiple of {_ROW_COLUMNS} values"
    return None


def slot_for(tensors: Mapping[str, Placed]) -> Slot:
    offsets = {}
    end = 0
    for name in sorted(tensors):
        offsets[name] = end
        end = round_up(end + tensors[name].nbytes, _ALIGNMENT)
    return Slot(offsets, round_up(end, PAGE_BYTES))


def slot_sizes(experts: Iterable[Mapping[str, Placed]]) -> list[int]:
    """Return each expert's size in VRAM, or 0 if it must stay in RAM."""
    return [0 if obstacle(tensors) else slot_for(tensors).nbytes for tensors in experts]
