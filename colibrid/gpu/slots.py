"""Which experts a GPU can compute, and how one lies in a slot of VRAM."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from colibri_kernels.quant.encodings import ENCODINGS
from colibrid.common.sizes import round_up
from colibrid.ipc.protocol import PAGE_BYTES, SCALES, Placed

_ALIGNMENT = 256  # a GPU faults on a load that isn't aligned, and a file's tensors may start anywhere


class Slot(NamedTuple):
    offsets: dict[str, int]  # by tensor
    nbytes: int


def obstacle(tensors: Mapping[str, Placed]) -> str | None:
    """Return the reason why an expert must stay in RAM, or None if a GPU can compute it."""
    for name, matrix in tensors.items():
        if name.endswith(SCALES):
            continue
        encoding = ENCODINGS.get(matrix.encoding)
        if encoding is None or encoding.cuda_kernel is None:
            return f"there is no GPU kernel for {matrix.encoding}"
        multiple = encoding.cuda_row_multiple
        if matrix.shape[-1] % multiple:
            return f"the GPU's kernel for {matrix.encoding} needs rows of a multiple of {multiple} values"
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
