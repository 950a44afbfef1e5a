"""From `--vram` to a share of each card.

Clients map a card's share as one allocation, which can't grow or shrink while they do. So it is cut into slabs of one
size, any of which can hold dense weights, a client's state or experts: memory then moves between those, and models.
"""

from typing import NamedTuple

from colibrid.common.errors import ColibriError, GpuError
from colibrid.common.sizes import GIB, MIB, SizeOrAuto, format_size
from colibrid.gpu.driver import Gpu, find_gpus
from colibrid.policy.slabs import HUGE_PAGE_BYTES

HEADROOM_BYTES = GIB  # of each card, for clients' CUDA contexts, and for the desktop
_FEWEST_SLABS = 16
_LARGEST_SLAB_BYTES = 256 * MIB
_OVERREAD_BYTES = 256  # kernels load whole words, also at the end of the last slab


class VramBudget(NamedTuple):
    vram_slab_bytes: int
    slabs: dict[Gpu, int]
    problem: str | None = None  # why `auto` chose none
    allocations: tuple[tuple[int, bytes], ...] = ()  # on each card: its address, and its handle for IPC

    @property
    def nbytes(self) -> int:
        return self.vram_slab_bytes * sum(self.slabs.values())

    def describe(self) -> str:
        shares = [f"{format_size(count * self.vram_slab_bytes)} of {gpu.name}" for gpu, count in self.slabs.items()]
        return ", ".join(shares) or f"none, since {self.problem or '--vram is 0'}"


NO_VRAM = VramBudget(0, {})


def vram_slab_bytes_for(nbytes: int) -> int:
    slabs = max(_FEWEST_SLABS, -(-nbytes // _LARGEST_SLAB_BYTES))
    return max(1, nbytes // slabs // HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES


def _distribute(nbytes: int, free_bytes: dict[Gpu, int]) -> VramBudget:
    """Give a slab to each card in turn, so that they share the work."""
    vram_slab_bytes = vram_slab_bytes_for(nbytes)
    slabs = dict.fromkeys(free_bytes, 0)
    for _ in range(nbytes // vram_slab_bytes):
        with_room = [gpu for gpu in free_bytes if (slabs[gpu] + 1) * vram_slab_bytes <= free_bytes[gpu]]
        if with_room:
            slabs[min(with_room, key=slabs.__getitem__)] += 1
    return VramBudget(vram_slab_bytes, {gpu: count for gpu, count in slabs.items() if count})


def _allocate(gpu: Gpu, nbytes: int) -> tuple[int, bytes]:
    address = gpu.allocate(nbytes + _OVERREAD_BYTES)
    return address, gpu.share(address)


def choose_vram(wanted: SizeOrAuto, is_trial: bool = False) -> VramBudget:
    """Work out each card's share and allocate it. With `is_trial`, nothing is allocated."""
    if not wanted:
        return NO_VRAM
    if wanted != "auto" and wanted < HUGE_PAGE_BYTES:
        raise ColibriError(f"{format_size(wanted)} of VRAM holds nothing. Give --vram a size like 8G, auto or 0")
    gpus: list[Gpu] = []
    try:
        gpus = find_gpus()
        free_bytes = {gpu: max(0, gpu.free_bytes - HEADROOM_BYTES) for gpu in gpus}
        room = sum(free_bytes.values())
        budget = _distribute(room if wanted == "auto" else wanted, free_bytes)
        for gpu in free_bytes.keys() - budget.slabs.keys():
            gpu.close()
        if not budget.slabs or (wanted != "auto" and wanted > room):
            free = f"only {format_size(room)} is free on {' and '.join(gpu.name for gpu in free_bytes)}"
            raise GpuError(f"{free}, beside {format_size(HEADROOM_BYTES)} a card for clients")
        shares = [] if is_trial else budget.slabs.items()
        return budget._replace(
            allocations=tuple(_allocate(gpu, count * budget.vram_slab_bytes) for gpu, count in shares)
        )
    except GpuError as error:
        for gpu in gpus:
            gpu.close()
        if wanted == "auto":
            return NO_VRAM._replace(problem=str(error))
        raise ColibriError(f"can't use {format_size(wanted)} of VRAM: {error}. Try --vram auto, or 0") from error
