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

from colibrid import protocol
from colibrid.errors import ColibriError, GpuError
from colibrid.gpu.budget import Budget
from colibrid.gpu.driver import Gpu
from colibrid.gpu.slots import slot_for
from colibrid.policy.promotion import Promotion, VramShelf
from colibrid.policy.slabs import Shelf
from colibrid.tiers import sources
from colibrid.tiers.readers import Readers, Ticket, Urgency
from colibrid.tiers.resident import ResidentModel
from colibrid.tiers.store import AbandonedError

log = logging.getLogger(__name__)

PAUSE_SECONDS = 0.25  # between looks at the heat, while nothing is worth moving
RETRY_SECONDS = 10  # for an expert that could not be read


@dataclass(eq=False)
class _Guest:
    """A model with experts that may come to VRAM."""

    model: ResidentModel
    shelf: VramShelf
    staging: NDArray[np.uint8]
    frames: dict[int, int] = field(default_factory=dict)  # by their slab's offset on the shelf
    ticket: Ticket | None = None  # of the read into `staging`
    staging_task: asyncio.Task[bool] | None = None
    is_pinned: bool = False


class VramTier:
    """Clients see the cards' allocations end to end, and a word's page number counts along all of them."""

    def __init__(self, budget: Budget, readers: Readers, on_settled: Callable[[], None]) -> None:
        """`on_settled` is called after each spell of moves."""
        self._readers, self._on_settled = readers, on_settled
        self.frame_bytes, self.problem = budget.frame_bytes, budget.problem
        self.promotion = Promotion(budget.nbytes, self)
        self._cards: list[protocol.Card] = []
        self._frames: list[tuple[Gpu, int]] = []
        for (gpu, count), (address, handle) in zip(budget.frames.items(), budget.allocations, strict=True):
            self._cards.append(protocol.Card(gpu.uuid, handle, count * self.frame_bytes))
            self._frames += [(gpu, address + number * self.frame_bytes) for number in range(count)]
        self._names = [gpu.name for gpu in budget.frames]
        turns = list(itertools.chain(*map(range, budget.frames.values())))
        self._free_frames = sorted(range(len(turns)), key=turns.__getitem__, reverse=True)  # the cards take turns
        self._guests: dict[Shelf, _Guest] = {}
        self._thread = ThreadPoolExecutor(1, "colibrid-vram")  # the driver's calls block, and must keep their order
        self._stirred = asyncio.Event()

    def status(self) -> protocol.Vram:
        used_bytes = sum(int(each.shelf.slot_bytes @ each.model.shelf.is_in_vram) for each in self._guests.values())
        return protocol.Vram(self.promotion.budget_bytes, used_bytes, self._names, self.problem)

    def _guest_of(self, model: ResidentModel) -> _Guest | None:
        return next((guest for guest in self._guests.values() if guest.model is model), None)

    def cards_for(self, model: ResidentModel) -> list[protocol.Card]:
        return self._cards if self._guest_of(model) else []

    def add(self, model: ResidentModel) -> None:
        if any(model.vram_sizes) and not self.problem and not self._guest_of(model):
            shelf = VramShelf(model.shelf, model.vram_sizes, self.frame_bytes)
            self._guests[shelf] = _Guest(model, shelf, model.staging)
            self.promotion.admit(shelf)
        self.stir()

    def remove(self, model: ResidentModel) -> None:
        if guest := self._guest_of(model):
            self.promotion.remove(guest.shelf)

    def stir(self) -> None:
        """Heat has moved, or a client has come or gone."""
        self._stirred.set()

    async def run(self) -> None:
        try:
            while await self._stirred.wait():
                self._stirred.clear()
                moves = 0
                while chosen := self.promotion.promote():
                    moves += await self._move(self._guests[chosen[0]], chosen[1])
                if moves:
                    self._on_settled()
                await asyncio.sleep(PAUSE_SECONDS)
        except GpuError as error:
            log.warning("the VRAM tier is dropped until the daemon restarts: %s", error)
            self.problem = str(error)
            for shelf in list(self._guests):
                self.promotion.remove(shelf)
            self._on_settled()

    async def _move(self, guest: _Guest, expert: int) -> bool:
        shelf, size_class = guest.shelf, guest.shelf.class_of(expert)
        within = (shelf.offset(expert) - size_class.start) % self.frame_bytes
        if (slab := shelf.offset(expert) - within) not in guest.frames:
            guest.frames[slab] = self._free_frames.pop()
        frame, tensors = guest.frames[slab], guest.model.store.blocks.layouts[expert].placed
        if is_staged := await self._stage(guest, expert):
            gpu, address = self._frames[frame]
            await asyncio.wrap_future(self._thread.submit(_upload, gpu, address + within, guest, tensors))
        if shelf not in self._guests:  # its model has been unloaded meanwhile
            return False
        if is_staged:
            guest.model.arena.vram.publish(expert, frame * self.frame_bytes + within)
            guest.model.shelf.is_in_vram[expert] = True
        else:
            shelf.vacate(expert)
        return is_staged

    async def _stage(self, guest: _Guest, expert: int) -> bool:
        """A drive that hangs or fails holds up only its own model, and only while it does."""
        guest.shelf.is_paused, guest.staging_task = True, asyncio.create_task(self._read(guest, expert))
        done, _ = await asyncio.wait([guest.staging_task], timeout=sources.STALL_SECONDS)
        return bool(done) and guest.staging_task.result() and guest.shelf in self._guests

    async def _read(self, guest: _Guest, expert: int) -> bool:
        guest.ticket = Ticket(Urgency.WARM_UP, may_stripe=False)
        try:
            if guest.shelf in self._guests:
                await guest.model.stage_expert(expert, guest.ticket)
                return True
        except AbandonedError as abandoned:
            await asyncio.wait([abandoned.ended])
        except (ColibriError, OSError) as error:  # a client that needs this expert will be told the same
            log.warning("an expert is left out of VRAM for now: %s", sources.explain_read(error))
            guest.shelf.may_come[expert] = False
            asyncio.get_running_loop().call_later(RETRY_SECONDS, self._allow, guest.shelf, expert)
            await asyncio.sleep(sources.STALL_SECONDS)
        finally:
            guest.ticket, guest.shelf.is_paused = None, False
            if guest.shelf.home.users:
                self.stir()
        return False

    def _allow(self, shelf: VramShelf, expert: int) -> None:
        shelf.may_come[expert] = True
        if shelf.home.users:  # or a damaged expert would be tried for ever
            self.stir()

    def audit(self) -> None:
        self.promotion.audit()
        taken = [frame for guest in self._guests.values() for frame in guest.frames.values()]
        assert sorted(taken + self._free_frames) == list(range(len(self._frames))), "a frame is lost or doubled"
        for shelf, guest in self._guests.items():
            is_published = guest.model.arena.vram.residency
            assert (is_published == guest.model.shelf.is_in_vram).all(), "RAM's policy is wrong about VRAM"
            assert (shelf.slots[is_published] >= 0).all(), "an expert in VRAM has no slot"

    # What the promotion decides.

    def evict(self, shelf: Shelf, expert: int) -> None:
        model = self._guests[shelf].model
        model.arena.vram.withdraw(expert)
        model.shelf.is_in_vram[expert] = False

    def free(self, shelf: Shelf, offset: int, nbytes: int) -> None:
        self._free_frames.append(self._guests[shelf].frames.pop(offset))

    def drop(self, shelf: Shelf) -> None:
        for expert in np.flatnonzero(shelf.slots >= 0).tolist():
            self.evict(shelf, expert)
        guest = self._guests.pop(shelf)
        self._free_frames += guest.frames.values()
        if guest.ticket:
            self._readers.change(guest.ticket, Urgency.CANCELLED)
        self._thread.submit(_unpin, self._frames[0][0], guest)


def _upload(gpu: Gpu, slot: int, guest: _Guest, tensors: dict[str, protocol.Placed]) -> None:
    source = guest.staging.ctypes.data
    with gpu:
        if not guest.is_pinned:
            gpu.pin(source, len(guest.staging))
            guest.is_pinned = True
        for name, offset in slot_for(tensors).offsets.items():
            gpu.upload(slot + offset, source + tensors[name].offset, tensors[name].nbytes)
        gpu.wait()


def _unpin(gpu: Gpu, guest: _Guest) -> None:
    if guest.is_pinned:
        with suppress(GpuError), gpu:
            gpu.unpin(guest.staging.ctypes.data)
