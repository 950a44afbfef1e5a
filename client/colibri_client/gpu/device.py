"""One card's part of a model: its dense weights and experts in the daemon's VRAM, and memory leased from there."""

import functools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from colibri_client.gpu.card import Card, Resources
from colibri_client.gpu.memory import LeasedMemory
from colibri_kernels.common.layout import PAGE_BYTES, PAGE_MASK, Ints1D
from colibri_kernels.cuda.workspace import Memory
from colibrid.common.errors import ColibriError
from colibrid.gpu.driver import Gpu
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection


class Device:
    def __init__(
        self, card: Card, shared: protocol.Card, dense: Mapping[str, protocol.Placed], connection: Connection
    ) -> None:
        self.card = card
        self.gpu = card.gpu
        self.vram = self.gpu.map(shared.handle)  # the address of the daemon's allocation
        card.resources.on_close(self.gpu.unmap, self.vram)
        self.spare_bytes = shared.nbytes - sum(dense[name].nbytes for name in shared.dense)
        self.room_bytes = self.spare_bytes  # of those, what the running sequences will leave
        # The address of each dense tensor that lies here, by its offset in RAM.
        self.dense = {dense[name].offset: self.vram + offset for name, offset in shared.dense.items()}
        self.leased = LeasedMemory(shared.slab_bytes, self._lease, self._release)
        self._number = shared.number
        self._slabs = shared.nbytes // shared.slab_bytes
        self._connection = connection
        self._versions: Ints1D | None = None
        self._slots = 0

    def _lease(self, slabs: int) -> int | None:
        return self._connection.ask(protocol.LeaseVram(self._number, slabs), protocol.VramLease).first_slab

    def _release(self, slabs: list[int]) -> None:
        self._connection.tell(protocol.ReleaseVram(self._number, slabs))

    def release_all(self) -> None:
        """Also any slabs whose lease Ctrl-C kept us from hearing of. It waits, since the connection may close next."""
        with suppress(ColibriError):  # the daemon has gone, and its VRAM with it
            self._connection.ask(protocol.ReleaseVram(self._number, list(range(self._slabs))), protocol.Done)

    def allocate(self, nbytes: int) -> int:
        return self.vram + self.leased.allocate(nbytes)

    def free(self, address: int) -> None:
        self.leased.free(address - self.vram)

    def memory_for(self, resources: Resources) -> Memory:
        """For a pass, whose scratch is freed with `resources`."""

        def allocate_zeros(nbytes: int) -> int:
            address = self.allocate(nbytes)
            resources.callback(self.free, address)
            self.gpu.clear(address, nbytes)
            return address

        return Memory(allocate_zeros, self.card.constant, self.dense.__getitem__)

    def slot_table(self, versions: Ints1D) -> int:
        """The address of a list on the card of where each expert lies, by this copy of the version table."""
        if not self._slots:
            self._slots = self.gpu.allocate(versions.nbytes)
            self.card.resources.on_close(self.gpu.free, self._slots)
        if self._versions is None or not np.array_equal(versions, self._versions):
            self.card.upload(self._slots, self.vram + (versions & PAGE_MASK) * PAGE_BYTES)
            self._versions = versions
        return self._slots

    @functools.cached_property
    def copier(self) -> tuple[Gpu, ThreadPoolExecutor]:
        """A second stream and a thread for it, so that copies from RAM overlap the kernels."""
        gpu = Gpu(self.gpu.ordinal)
        self.card.resources.callback(gpu.close)
        return gpu, self.card.resources.enter_context(ThreadPoolExecutor(1, "colibri-copies"))
