"""From `--vram` to a share of each card.

Clients map a card's share as one allocation, which can't grow or shrink while they do. So it is cut into bays of one
size, any of which can hold any slab: memory then moves between models with no fragmentation.
"""

from typing import NamedTuple

from colibrid.common.errors import ColibriError, GpuError
from colibrid.common.sizes import GIB, MIB, SizeOrAuto, format_size
from colibrid.gpu.driver import Gpu, find_gpus
from colibrid.policy.slabs import HUGE_PAGE_BYTES

HEADROOM_BYTES = GIB  # of each card, for clients' contexts and scratch
_FEWEST_BAYS, _LARGEST_BAY_BYTES = 16, 512 * MIB


class Budget(NamedTuple):
    bay_bytes: int
    bays: dict[Gpu, int]
    problem: str | None = None  # why `auto` chose none
    allocations: tuple[tuple[int, bytes], ...] = ()  # on each card: its address, and its handle for IPC

    @property
    def nbytes(self) -> int:
        return self.bay_bytes * sum(self.bays.values())

    def describe(self) -> str:
        shares = [f"{format_size(count * self.bay_bytes)} of {gpu.name}" for gpu, count in self.bays.items()]
        return ", ".join(shares) or f"none, since {self.problem or '--vram is 0'}"


NO_VRAM = Budget(0, {})


def bay_bytes_for(nbytes: int) -> int:
    bays = max(_FEWEST_BAYS, -(-nbytes // _LARGEST_BAY_BYTES))
    return max(1, nbytes // bays // HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES


def _room_in(gpu: Gpu) -> int:
    with gpu:
        return max(0, gpu.free_bytes - HEADROOM_BYTES)


def _deal(nbytes: int, rooms: dict[Gpu, int]) -> Budget:
    """A bay for each card in turn, so that they share the work."""
    bay_bytes, bays = bay_bytes_for(nbytes), dict.fromkeys(rooms, 0)
    for _ in range(nbytes // bay_bytes):
        if roomy := [gpu for gpu in rooms if (bays[gpu] + 1) * bay_bytes <= rooms[gpu]]:
            bays[min(roomy, key=bays.__getitem__)] += 1
    return Budget(bay_bytes, {gpu: count for gpu, count in bays.items() if count})


def _allocate(gpu: Gpu, nbytes: int) -> tuple[int, bytes]:
    with gpu:
        address = gpu.allocate(nbytes)
        return address, gpu.share(address)


def choose_vram(wanted: SizeOrAuto, is_trial: bool = False) -> Budget:
    """The memory is taken, unless this is only a trial."""
    if not wanted:
        return NO_VRAM
    if wanted != "auto" and wanted < HUGE_PAGE_BYTES:
        raise ColibriError(f"{format_size(wanted)} of VRAM holds nothing. Give --vram a size like 8G, auto or 0")
    gpus: list[Gpu] = []
    try:
        gpus = find_gpus()
        rooms = {gpu: _room_in(gpu) for gpu in gpus}
        room = sum(rooms.values())
        budget = _deal(room if wanted == "auto" else wanted, rooms)
        for gpu in rooms.keys() - budget.bays.keys():
            gpu.close()
        if not budget.bays or (wanted != "auto" and wanted > room):
            free = f"only {format_size(room)} is free on {' and '.join(gpu.name for gpu in rooms)}"
            raise GpuError(f"{free}, beside {format_size(HEADROOM_BYTES)} a card for clients")
        shares = [] if is_trial else budget.bays.items()
        return budget._replace(allocations=tuple(_allocate(gpu, count * budget.bay_bytes) for gpu, count in shares))
    except GpuError as error:
        for gpu in gpus:
            gpu.close()
        if wanted == "auto":
            return NO_VRAM._replace(problem=str(error))
        raise ColibriError(f"can't use {format_size(wanted)} of VRAM: {error}. Try --vram auto, or 0") from error
