"""The VRAM tier. Its budget goes to dense weights first, then to clients' KV state and scratch, and then to experts.

Clients map each card's allocation by CUDA IPC. A model's dense weights stay where they are while a client is attached.
"""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from colibrid.cache.card import Card
from colibrid.cache.clients import AttachedClient
from colibrid.cache.promoter import Promoter
from colibrid.cache.resident import ResidentModel
from colibrid.cache.vram_budget import VramBudget
from colibrid.common.errors import ColibriError, GpuError
from colibrid.gpu.driver import Gpu
from colibrid.gpu.slots import DenseGroup, dense_groups
from colibrid.ipc import protocol
from colibrid.policy.promotion import VramExpertCache
from colibrid.policy.vram_layout import dense_slabs, split_layers
from colibrid.storage.readers import Readers

log = logging.getLogger(__name__)

PAUSE_SECONDS = 0.05  # between checks of the heat, while nothing is worth moving
EXIT_GRACE_SECONDS = 2  # for the driver to stop the kernels of a process that has ended


@dataclass
class _DenseWeights:
    """A model's dense weights in VRAM."""

    groups: list[DenseGroup]
    cards: dict[int | None, Card] = field(default_factory=dict)  # by layer, for the groups that are on one
    slabs: dict[Card, range] = field(default_factory=dict)
    offsets: dict[Card, dict[str, int]] = field(default_factory=dict)  # by tensor


class VramTier:
    def __init__(self, budget: VramBudget, readers: Readers, on_settled: Callable[[], None]) -> None:
        """`on_settled` is called when the experts in VRAM have changed."""
        self.vram_slab_bytes = budget.vram_slab_bytes
        self.problem = budget.problem
        self._on_settled = on_settled
        self._thread = ThreadPoolExecutor(1, "colibrid-vram")  # the driver's calls block, and must keep their order
        self._woken = asyncio.Event()
        self._promoter = Promoter(readers, self._thread, self._woken)
        self._cards = [
            Card(gpu, allocation, slabs, budget.vram_slab_bytes, self._promoter.evict)
            for (gpu, slabs), allocation in zip(budget.slabs.items(), budget.allocations, strict=True)
        ]
        self._dense: dict[ResidentModel, _DenseWeights] = {}
        self._leases: dict[AttachedClient, set[tuple[Card, int]]] = {}

    def status(self) -> protocol.Vram:
        dense_bytes = self.vram_slab_bytes * sum(len(run) for x in self._dense.values() for run in x.slabs.values())
        state_bytes = self.vram_slab_bytes * sum(map(len, self._leases.values()))
        used_bytes = dense_bytes + state_bytes + self._promoter.used_bytes
        names = [card.gpu.name for card in self._cards]
        budget_bytes = sum(card.nbytes for card in self._cards)
        return protocol.Vram(budget_bytes, used_bytes, dense_bytes, state_bytes, names, self.problem)

    def layer_counts(self, model: ResidentModel) -> tuple[int, int]:
        """How many of its layers run on GPUs, and how many on the CPU."""
        dense = self._dense.get(model, _DenseWeights([]))
        layers = {group.layer for group in dense.groups} - {None, model.manifest.mtp_layer}
        return len(layers & dense.cards.keys()), len(layers - dense.cards.keys())

    def cards_for(self, model: ResidentModel) -> list[protocol.Card]:
        if self.problem or model not in self._dense:
            return []
        return [
            protocol.Card(self._cards.index(card), card.gpu.uuid, card.handle, card.nbytes, card.slab_bytes, offsets)
            for card, offsets in self._dense[model].offsets.items()
        ]

    # Dense weights

    async def add(self, model: ResidentModel) -> None:
        """Call this for each client that attaches, once the model's dense weights are in RAM."""
        if self._cards and not self.problem and (model not in self._dense or model.cache.users == 1):
            sizes = {name: tensor.nbytes for name, tensor in model.manifest.dense.items()}
            groups = dense_groups(sizes, model.manifest.mtp_layer)
            cards = self._split(model, groups)
            if model not in self._dense or len(cards) > len(self._dense[model].cards):
                self.remove(model)
                try:
                    await self._place(model, groups, cards)
                except GpuError as error:
                    self._drop(error)
        self.wake()

    def _split(self, model: ResidentModel, groups: list[DenseGroup]) -> list[Card]:
        """The card of each group that gets one. Idle models' dense weights don't stand in the way."""
        rooms = []
        for card in self._cards:
            is_available = ~card.is_reserved
            for other, dense in self._dense.items():
                if other is model or not other.cache.users:
                    is_available[list(dense.slabs.get(card, ()))] = True
            rooms.append(dense_slabs(is_available) * card.slab_bytes)
        expert_bytes = Counter[int | None]()
        for expert, nbytes in zip(model.manifest.experts, model.vram_sizes, strict=True):
            expert_bytes[expert.layer] += nbytes
        dense_bytes = [group.slot.nbytes for group in groups]
        numbers = split_layers(dense_bytes, [expert_bytes[group.layer] for group in groups], rooms)
        return [self._cards[number] for number in numbers]

    async def _place(self, model: ResidentModel, groups: list[DenseGroup], cards: list[Card]) -> None:
        self._dense[model] = dense = _DenseWeights(groups)
        for card in dict.fromkeys(cards):
            own = [group for group, holder in zip(groups, cards, strict=False) if holder is card]
            slabs = self._reserve(card, -(-sum(group.slot.nbytes for group in own) // card.slab_bytes))
            assert slabs, "the split has counted on these"
            dense.slabs[card] = slabs
            dense.offsets[card] = {}
            start = slabs[0] * card.slab_bytes
            for layer, slot in own:
                dense.cards[layer] = card
                dense.offsets[card] |= {name: start + offset for name, offset in slot.offsets.items()}
                start += slot.nbytes
        tensors = model.placed_dense()
        for card, offsets in dense.offsets.items():
            copies = [(card.address + offset, tensors[name]) for name, offset in offsets.items()]
            await asyncio.wrap_future(self._thread.submit(_upload, card.gpu, model.arena.bytes, copies))
        if not self.problem:
            self._promoter.add(model, dense.cards)

    def remove(self, model: ResidentModel) -> None:
        self._promoter.remove(model)
        for card, slabs in self._dense.pop(model, _DenseWeights([])).slabs.items():
            card.release(slabs)

    def _reserve(self, card: Card, count: int) -> range | None:
        while not (slabs := card.reserve(count)) and self._remove_idle_model(card):
            pass
        return slabs

    def _remove_idle_model(self, card: Card) -> bool:
        idle = [model for model, dense in self._dense.items() if card in dense.slabs and not model.cache.users]
        if idle:
            self.remove(min(idle, key=lambda model: model.used_at))
        return bool(idle)

    # Clients' KV state and scratch

    def _card_numbered(self, number: int) -> Card:
        if number >= len(self._cards):
            raise ColibriError(f"there is no card {number}: the daemon has {len(self._cards)}")
        return self._cards[number]

    async def lease(self, client: AttachedClient, number: int, count: int) -> int | None:
        """Return the first of `count` slabs that are now the client's, or None if there is no room."""
        card = self._card_numbered(number)
        slabs = None if self.problem or count > len(card.is_reserved) else self._reserve(card, count)
        if not slabs:
            return None
        self._leases.setdefault(client, set()).update((card, slab) for slab in slabs)
        await asyncio.wrap_future(self._thread.submit(lambda: None))  # an expert may be on its way into one of them
        self._on_settled()
        self.wake()
        return slabs[0]

    def release(self, client: AttachedClient, number: int, slabs: list[int]) -> None:
        card = self._card_numbered(number)
        own = self._leases.get(client, set())
        released = own & {(card, slab) for slab in slabs}
        own -= released
        card.release(slab for _, slab in released)
        self.wake()

    def release_after_exit(self, client: AttachedClient, pid: int) -> None:
        """For a client that has gone. While its process lives, its kernels may still write what it had leased."""
        loop = asyncio.get_running_loop()

        def release_all() -> None:
            for card, slab in self._leases.pop(client, ()):
                card.release([slab])
            self.wake()

        def on_exit(process: int) -> None:
            loop.remove_reader(process)
            os.close(process)
            loop.call_later(EXIT_GRACE_SECONDS, release_all)

        if not self._leases.get(client):
            self._leases.pop(client, None)
            return
        try:
            process = os.pidfd_open(pid)
        except OSError:  # it has ended already
            loop.call_later(EXIT_GRACE_SECONDS, release_all)
        else:
            loop.add_reader(process, on_exit, process)

    # Experts

    def wake(self) -> None:
        """Look for experts to promote, because the heat has changed or a client has come or gone."""
        self._woken.set()

    async def run(self) -> None:
        try:
            while await self._woken.wait():
                self._woken.clear()
                if await self._promoter.promote_all(self._cards):
                    self._on_settled()
                if any(_is_too_small(card) and self._remove_idle_model(card) for card in self._cards):
                    self.wake()
                await asyncio.sleep(PAUSE_SECONDS)
        except GpuError as error:
            self._drop(error)

    def _drop(self, error: GpuError) -> None:
        log.warning("the VRAM tier is dropped until the daemon restarts: %s", error)
        self.problem = str(error)
        for model in list(self._dense):
            self.remove(model)  # nothing writes VRAM from now on, so attached clients' dense weights stay intact
        self._on_settled()

    def audit(self) -> None:
        self._promoter.audit()
        leased = Counter(card for slabs in self._leases.values() for card, _ in slabs)
        for card in self._cards:
            card.audit()
            dense = sum(len(each.slabs.get(card, ())) for each in self._dense.values())
            assert card.is_reserved.sum() == dense + leased[card], "a reserved slab is lost or doubled"


def _is_too_small(card: Card) -> bool:
    """Whether it is full, while a model that is in use has experts that could come."""
    caches = [cache for cache in card.placement.caches if isinstance(cache, VramExpertCache)]
    is_full = card.placement.used_bytes == card.placement.budget_bytes
    return is_full and any(cache.ram_cache.users and cache.lacks_experts for cache in caches)


def _upload(gpu: Gpu, arena: NDArray[np.uint8], copies: list[tuple[int, protocol.Placed]]) -> None:
    for address, tensor in copies:
        gpu.upload(address, arena.ctypes.data + tensor.offset, tensor.nbytes)
    gpu.wait()
