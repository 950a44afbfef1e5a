"""One model in memory: its arena, and the reads that fill it."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from functools import partial

import msgspec
import numpy as np
from numpy.typing import NDArray

from colibrid.cache.arena import Arena, table_bytes
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import round_up
from colibrid.formats.blocks import Blocks
from colibrid.formats.manifest import Manifest
from colibrid.formats.stages import whole_of
from colibrid.gpu.slots import slot_for
from colibrid.ipc import protocol
from colibrid.policy.slabs import ExpertCache
from colibrid.storage.copies import FrameBuffers
from colibrid.storage.readers import Readers, ReadHandle
from colibrid.storage.reads import Read
from colibrid.storage.store import Store


def _dense_start(blocks: Blocks) -> int:
    return table_bytes(blocks.dense)


def _buffers_start(blocks: Blocks) -> int:
    return _dense_start(blocks) + blocks.layouts[blocks.dense].end


def _staging_start(blocks: Blocks) -> int:
    return round_up(_buffers_start(blocks) + FrameBuffers.bytes_for(blocks), protocol.PAGE_BYTES)


def _staging_bytes(blocks: Blocks) -> int:
    return max((layout.end for layout in blocks.expert_layouts), default=0)


def expert_cache_for(blocks: Blocks, uses_vram: bool = False) -> ExpertCache:
    """An arena holds, in order: version tables, dense weights, decompression buffers, VRAM's staging buffer, slots."""
    manifest = blocks.manifest
    fixed_bytes = _staging_start(blocks)
    if uses_vram:
        fixed_bytes += _staging_bytes(blocks)
    sizes = [layout.end for layout in blocks.expert_layouts]
    layers = len(manifest.layers)
    return ExpertCache(
        fixed_bytes, sizes, layers, manifest.kv_token_bytes(), recurrent_bytes=manifest.state.recurrent_bytes
    )


class ResidentModel:
    def __init__(self, blocks: Blocks, readers: Readers, vram_slab_bytes: int = 0) -> None:
        self.expert_count = len(blocks.manifest.experts)
        self.vram_sizes: list[int] = []  # each expert's slot size in VRAM, or 0 if it is larger than a slab
        if vram_slab_bytes:
            sizes = (slot_for(layout.placed).nbytes for layout in blocks.expert_layouts)
            self.vram_sizes = [size if size <= vram_slab_bytes else 0 for size in sizes]
        self.cache = expert_cache_for(blocks, any(self.vram_sizes))
        self.arena = Arena(self.cache.end, self.expert_count)
        buffers = self.arena.bytes[_buffers_start(blocks) :][: FrameBuffers.bytes_for(blocks)]
        self.store = Store(blocks, readers, FrameBuffers(buffers.data))
        self.staging_lock = asyncio.Lock()  # A read that hangs may still write `staging`, so it keeps this.
        self.reads: dict[int, Read] = {}
        self.quarantined = 0  # slots that an abandoned read may still write
        self.to_warm: deque[int] = deque()  # to be read in the background, while there is room
        self.has_planned_rest = False
        self.is_loading_rest = False  # which is not worth evicting anything for
        self.used_at = time.monotonic()
        self.is_idle = False  # Its experts have been unloaded because of `--idle-timeout`.

    @property
    def manifest(self) -> Manifest:
        return self.store.blocks.manifest

    @property
    def whole(self) -> Manifest:
        """The same as `manifest`, unless this is a pipeline stage."""
        return whole_of(self.store.blocks).manifest

    @property
    def numbers(self) -> slice:
        """Of its experts, in the whole model."""
        first = self.store.blocks.first_expert
        return slice(first, first + self.expert_count)

    @property
    def staging(self) -> NDArray[np.uint8]:
        return self.arena.bytes[_staging_start(self.store.blocks) :][: _staging_bytes(self.store.blocks)]

    def plan_warm_up(self) -> None:
        rates = self.cache.heat.history.rates * ~self.cache.is_redundant
        self.to_warm = deque(np.argsort(-rates, kind="stable")[: np.count_nonzero(rates)].tolist())
        self.has_planned_rest = self.is_loading_rest = False

    def plan_rest(self, free_bytes: int) -> None:
        """If they all fit, also load the experts that nobody has used yet. Even rare misses slow every layer."""
        self.has_planned_rest = True
        cache = self.cache
        is_absent = cache.slots < 0
        in_vram_bytes = int(cache.slot_bytes[is_absent & cache.is_redundant].sum())
        self.is_loading_rest = cache.full_bytes - cache.used_bytes - in_vram_bytes <= free_bytes
        if self.is_loading_rest:
            self.to_warm.extend(np.flatnonzero(is_absent).tolist())

    async def read_dense(self, handle: ReadHandle) -> None:
        start = _dense_start(self.store.blocks)
        await self.store.read_dense(self.arena.bytes[start:].data, handle, self.arena.preparer(start))

    def plan_read(self, expert: int, handle: ReadHandle, on_end: Callable[[Read], None]) -> Read:
        """A read that fills the slot that the expert has been given, and publishes it. The store starts it."""
        arena = self.arena
        start = self.cache.offset(expert)
        nbytes = self.store.blocks.layouts[expert].end
        memory = arena.memory[start : start + nbytes]
        publish = partial(arena.ram.publish, expert, start)
        read = Read(expert, memory, handle, publish=publish, announce=arena.signals.wake, on_end=on_end)
        if arena.is_prepared(start, nbytes):
            read.address = arena.address + start
        else:  # Clearing new pages takes as long as reading into them, so such a read gets threads of its own.
            read.prepare = arena.preparer(start)
        self.reads[expert] = read
        return read

    async def read_rows(self, table: str, rows: list[int]) -> tuple[bytes, int]:
        """Return them end to end, and how many bytes were read for them."""
        blocks = self.store.blocks
        if table not in blocks.tables or max(rows, default=0) >= blocks.tables[table].first_rows[-1]:
            raise ColibriError(f"the model has no table {table:.100} with a row {max(rows, default=0)}")
        return await self.store.read_rows([blocks.locate_row(table, row) for row in rows])

    async def stage_expert(self, expert: int, handle: ReadHandle) -> None:
        """Copy an expert into `staging`, on its way to VRAM. It comes from RAM if it is there, else from disk."""
        blocks = self.store.blocks
        self.arena.prepare(_staging_start(blocks), _staging_bytes(blocks))
        if self.arena.ram.is_published(expert):
            nbytes = blocks.layouts[expert].end
            self.staging[:nbytes] = self.arena.bytes[self.cache.offset(expert) :][:nbytes]
        else:
            await self.store.read_expert(expert, self.staging.data, handle)

    def placed_dense(self) -> dict[str, protocol.Placed]:
        start = _dense_start(self.store.blocks)
        placed = self.store.blocks.layouts[self.store.blocks.dense].placed
        return {name: msgspec.structs.replace(each, offset=start + each.offset) for name, each in placed.items()}

    def placed_experts(self) -> list[protocol.PlacedExpert]:
        pairs = zip(self.manifest.experts, self.store.blocks.layouts, strict=False)
        return [protocol.PlacedExpert(expert.layer, expert.index, layout.placed) for expert, layout in pairs]

    def free_stray_pages(self) -> None:
        """Free closed slabs again. A client that reads one, before its version check fails, faults its pages in."""
        if self.arena.used_bytes > self.cache.used_bytes:
            for size_class in self.cache.classes:
                for slab in np.flatnonzero(~size_class.is_open).tolist():
                    self.arena.free(size_class.slab_offset(slab), size_class.slab_bytes)

    def close(self) -> None:
        self.store.discard()
        self.arena.close()
