"""One model in memory: its arena, and the reads that fill it."""

import asyncio
from functools import partial

import numpy as np

from colibrid import protocol
from colibrid.formats.manifest import Manifest
from colibrid.policy.slabs import Shelf
from colibrid.sizes import MIB, round_up
from colibrid.tiers.arena import Arena
from colibrid.tiers.disk import READER_THREADS, Disks
from colibrid.tiers.runs import Run, lay_out, split

# Dense weights are read in parts, a few at a time, so that other models' misses get their turn on the drive.
_DENSE_PART_BYTES = 16 * MIB


class ResidentModel:
    def __init__(self, manifest: Manifest, disks: Disks) -> None:
        self.manifest = manifest
        self.expert_count = len(manifest.experts)
        self.dense = lay_out(manifest.dense, start=round_up(8 * self.expert_count, protocol.PAGE_BYTES))
        self.layouts = [lay_out(expert.matrices) for expert in manifest.experts]
        self.shelf = Shelf(self.dense.end, [layout.end for layout in self.layouts])
        self.arena = Arena(self.shelf.end, self.expert_count)
        self.reads: dict[int, asyncio.Task[None]] = {}
        self._disks = disks

    async def read_dense(self) -> int:
        parts = split(self.dense.runs, _DENSE_PART_BYTES)

        async def read_some(some: list[Run]) -> None:
            for part in some:
                prepare = partial(self.arena.prepare, part.target, part.nbytes)
                await self._disks.read(self.manifest, [part], self.arena.bytes, prepare)

        # Every read must have ended before a failure lets the arena go.
        readers = READER_THREADS // 2
        for failure in await asyncio.gather(
            *(read_some(parts[n::readers]) for n in range(readers)), return_exceptions=True
        ):
            if failure:
                raise failure
        return sum(part.nbytes for part in parts)

    async def read_expert(self, expert: int) -> int:
        """Fill the slot that the expert has been given, and publish it."""
        offset, prepare = self.shelf.offset(expert), partial(self.arena.prepare, *self.shelf.slab_range(expert))
        nbytes = await self._disks.read(self.manifest, self.layouts[expert].runs, self.arena.bytes[offset:], prepare)
        self.arena.publish(expert, offset)
        return nbytes

    def placed_experts(self) -> list[protocol.PlacedExpert]:
        pairs = zip(self.manifest.experts, self.layouts, strict=True)
        return [protocol.PlacedExpert(expert.layer, expert.index, layout.placed) for expert, layout in pairs]

    def sweep(self) -> None:
        """A client that reads a freed slab, on its way to failing the version check, brings pages back."""
        if self.arena.used_bytes > self.shelf.used_bytes:
            for size_class in self.shelf.classes:
                for slab in np.flatnonzero(~size_class.is_open).tolist():
                    self.arena.free(size_class.slab_offset(slab), size_class.slab_bytes)
