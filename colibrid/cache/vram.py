"""The VRAM tier: the hottest experts, copied in the background into memory that clients map by CUDA IPC.

A second version table says where they lie, under the rule of the first: a word is cleared before its slot is
overwritten, and published after the bytes have landed. One expert moves at a time, so no slot needs a hold.
"""

import asyncio
import itertools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from colibrid.cache.resident import ResidentModel
from colibrid.cache.vram_budget import Budget
from colibrid.common.errors import ColibriError, GpuError
from colibrid.gpu.driver import Gpu
from colibrid.gpu.slots import slot_for
from colibrid.ipc import protocol
from colibrid.policy.promotion import Promotion, VramShelf
from colibrid.policy.slabs import Shelf
from colibrid.storage import sources
from colibrid.storage.readers import Readers, Ticket, Urgency
from colibrid.storage.store import AbandonedError

log = logging.getLogger(__name__)

PAUSE_SECONDS = 0.25  # between looks at the heat, while nothing is worth moving
RETRY_SECONDS = 10  # for an expert that could not be read


@dataclass(eq=False)
class _Lodger:
    """A model with experts that may come to VRAM."""

    model: ResidentModel
    shelf: VramShelf
    staging: NDArray[np.uint8]  # keeps it mapped until it is unpinned, which may be after the model has closed
    bays: dict[int, int] = field(default_factory=dict)  # by their slab's offset on the shelf
    ticket: Ticket | None = None  # of the read into `staging`
    staging_task: asyncio.Task[bool] | None = None
    is_page_locked: bool = False


class VramTier:
    """Clients see the cards' allocations end to end, and a word's page number counts along all of them."""

    def __init__(self, budget: Budget, readers: Readers, on_settled: Callable[[], None]) -> None:
        """`on_settled` is called after each spell of moves."""
        self._readers, self._on_settled = readers, on_settled
        self.bay_bytes, self.problem = budget.bay_bytes, budget.problem
        self.promotion = Promotion(budget.nbytes, self)
        self._cards: list[protocol.Card] = []
        self._bays: list[tuple[Gpu, int]] = []
        for (gpu, count), (address, handle) in zip(budget.bays.items(), budget.allocations, strict=True):
            self._cards.append(protocol.Card(gpu.uuid, handle, count * self.bay_bytes))
            self._bays += [(gpu, address + number * self.bay_bytes) for number in range(count)]
        self._names = [gpu.name for gpu in budget.bays]
        turns = list(itertools.chain(*map(range, budget.bays.values())))
        self._free_bays = sorted(range(len(turns)), key=turns.__getitem__, reverse=True)  # the cards take turns
        self._lodgers: dict[Shelf, _Lodger] = {}
        self._thread = ThreadPoolExecutor(1, "colibrid-vram")  # the driver's calls block, and must keep their order
        self._stirred = asyncio.Event()

    def status(self) -> protocol.Vram:
        used_bytes = sum(int(each.shelf.slot_bytes @ each.model.shelf.is_in_vram) for each in self._lodgers.values())
        return protocol.Vram(self.promotion.budget_bytes, used_bytes, self._names, self.problem)

    def _lodger_of(self, model: ResidentModel) -> _Lodger | None:
        return next((lodger for lodger in self._lodgers.values() if lodger.model is model), None)

    def cards_for(self, model: ResidentModel) -> list[protocol.Card]:
        return self._cards if self._lodger_of(model) else []

    def add(self, model: ResidentModel) -> None:
        if any(model.vram_sizes) and not self.problem and not self._lodger_of(model):
            shelf = VramShelf(model.shelf, model.vram_sizes, self.bay_bytes)
            self._lodgers[shelf] = _Lodger(model, shelf, model.staging)
            self.promotion.admit(shelf)
        self.stir()

    def remove(self, model: ResidentModel) -> None:
        if lodger := self._lodger_of(model):
            self.promotion.remove(lodger.shelf)

    def stir(self) -> None:
        """Heat has moved, or a client has come or gone."""
        self._stirred.set()

    async def run(self) -> None:
        try:
            while await self._stirred.wait():
                self._stirred.clear()
                moves = 0
                while chosen := self.promotion.promote():
                    moves += await self._move(self._lodgers[chosen[0]], chosen[1])
                if moves:
                    self._on_settled()
                await asyncio.sleep(PAUSE_SECONDS)
        except GpuError as error:
            log.warning("the VRAM tier is dropped until the daemon restarts: %s", error)
            self.problem = str(error)
            for shelf in list(self._lodgers):
                self.promotion.remove(shelf)
            self._on_settled()

    async def _move(self, lodger: _Lodger, expert: int) -> bool:
        shelf, size_class = lodger.shelf, lodger.shelf.class_of(expert)
        within = (shelf.offset(expert) - size_class.start) % self.bay_bytes
        if (slab := shelf.offset(expert) - within) not in lodger.bays:
            lodger.bays[slab] = self._free_bays.pop()
        bay, tensors = lodger.bays[slab], lodger.model.store.blocks.layouts[expert].placed
        if is_staged := await self._stage(lodger, expert):
            gpu, address = self._bays[bay]
            await asyncio.wrap_future(self._thread.submit(_upload, gpu, address + within, lodger, tensors))
        if shelf not in self._lodgers:  # its model has been unloaded meanwhile
            return False
        if is_staged:
            lodger.model.arena.vram.publish(expert, bay * self.bay_bytes + within)
            lodger.model.shelf.is_in_vram[expert] = True
        else:
            shelf.vacate(expert)
        return is_staged

    async def _stage(self, lodger: _Lodger, expert: int) -> bool:
        """A drive that hangs or fails holds up only its own model, and only while it does."""
        lodger.shelf.is_paused, lodger.staging_task = True, asyncio.create_task(self._read(lodger, expert))
        done, _ = await asyncio.wait([lodger.staging_task], timeout=sources.STALL_SECONDS)
        return bool(done) and lodger.staging_task.result() and lodger.shelf in self._lodgers

    async def _read(self, lodger: _Lodger, expert: int) -> bool:
        lodger.ticket, loop, pause_seconds = Ticket(Urgency.WARM_UP, may_stripe=False), asyncio.get_running_loop(), 0.0
        try:
            if lodger.shelf in self._lodgers:
                await lodger.model.stage_expert(expert, lodger.ticket)
                return True
        except AbandonedError as abandoned:
            await asyncio.wait([abandoned.ended])
        except (ColibriError, OSError) as error:  # a client that needs this expert will be told the same
            log.warning("an expert is left out of VRAM for now: %s", sources.explain_read(error))
            lodger.shelf.may_come[expert], pause_seconds = False, sources.STALL_SECONDS
            loop.call_later(RETRY_SECONDS, self._allow, lodger.shelf, expert)
        finally:
            lodger.ticket = None
            if pause_seconds:
                loop.call_later(pause_seconds, self._resume, lodger.shelf)
            else:
                self._resume(lodger.shelf)
        return False

    def _resume(self, shelf: VramShelf) -> None:
        shelf.is_paused = False
        self._stir_for(shelf)

    def _allow(self, shelf: VramShelf, expert: int) -> None:
        shelf.may_come[expert] = True
        self._stir_for(shelf)

    def _stir_for(self, shelf: VramShelf) -> None:
        if shelf.home.users:  # or a damaged expert would be tried for ever
            self.stir()

    def audit(self) -> None:
        self.promotion.audit()
        taken = [bay for lodger in self._lodgers.values() for bay in lodger.bays.values()]
        assert sorted(taken + self._free_bays) == list(range(len(self._bays))), "a bay is lost or doubled"
        for shelf, lodger in self._lodgers.items():
            is_published = lodger.model.arena.vram.residency
            assert (is_published == lodger.model.shelf.is_in_vram).all(), "RAM's policy is wrong about VRAM"
            assert (shelf.slots[is_published] >= 0).all(), "an expert in VRAM has no slot"

    # What the promotion decides.

    def evict(self, shelf: Shelf, expert: int) -> None:
        model = self._lodgers[shelf].model
        model.arena.vram.withdraw(expert)
        model.shelf.is_in_vram[expert] = False

    def free(self, shelf: Shelf, offset: int, nbytes: int) -> None:
        self._free_bays.append(self._lodgers[shelf].bays.pop(offset))

    def drop(self, shelf: Shelf) -> None:
        for expert in np.flatnonzero(shelf.slots >= 0).tolist():
            self.evict(shelf, expert)
        lodger = self._lodgers.pop(shelf)
        self._free_bays += lodger.bays.values()
        if lodger.ticket:
            self._readers.change(lodger.ticket, Urgency.CANCELLED)
        self._thread.submit(_unpin, self._bays[0][0], lodger)


def _upload(gpu: Gpu, slot: int, lodger: _Lodger, tensors: dict[str, protocol.Placed]) -> None:
    source = lodger.staging.ctypes.data
    with gpu:
        if not lodger.is_page_locked:
            gpu.pin(source, len(lodger.staging))
            lodger.is_page_locked = True
        for name, offset in slot_for(tensors).offsets.items():
            gpu.upload(slot + offset, source + tensors[name].offset, tensors[name].nbytes)
        gpu.wait()


def _unpin(gpu: Gpu, lodger: _Lodger) -> None:
    if lodger.is_page_locked:
        with suppress(GpuError), gpu:
            gpu.unpin(lodger.staging.ctypes.data)
