"""A long prompt's experts: those that are not in VRAM are copied there, a layer ahead, and the card computes them all.

The buffer has two halves. While one layer computes from one half, a thread fills the other for the next layer. What
didn't fit there, or was on disk, follows in waves.
"""

import functools
from concurrent.futures import Future, wait
from typing import NamedTuple

import numpy as np

from colibri_client.experts.dispatch import Experts
from colibri_client.experts.misses import LayerPass
from colibri_client.gpu.card import Resources
from colibri_client.gpu.device import Device
from colibri_kernels.common.layout import PAGE_BYTES, PAGE_MASK, Ints1D
from colibri_kernels.cpu.pool import Pool
from colibri_kernels.cpu.program import Program
from colibri_kernels.cuda.tuning import STREAM_BUFFER_SHARE
from colibrid.common.sizes import round_up
from colibrid.gpu.slots import slot_for
from colibrid.ipc.protocol import VERSION_SHIFT


class StreamedLayer(NamedTuple):
    layer_pass: LayerPass
    slot_bytes: int
    places: Ints1D  # a private version table, of where `on_card` finds each expert
    on_card: Program  # computes the pending experts that have a place, and waits


class Streamer:
    """For one pass on one card."""

    def __init__(self, device: Device, experts: Experts, pool: Pool, resources: Resources) -> None:
        self.layers: list[StreamedLayer] = []
        self._device = device
        self._experts = experts
        self._pool = pool
        self._resources = resources
        self._ahead: dict[int, Future[Ints1D]] = {}  # by the layer's place in `layers`
        self._latest: Future[Ints1D] | None = None

    @functools.cached_property
    def _halves(self) -> tuple[range, range]:
        """Offsets in VRAM. They are leased on first use, which never comes for a model that is wholly there."""
        needed = max(layer.slot_bytes * len(layer.places) for layer in self.layers)
        allowed = int(STREAM_BUFFER_SHARE * self._device.room_bytes) // 2
        nbytes = round_up(max(min(needed, allowed), *(layer.slot_bytes for layer in self.layers)), PAGE_BYTES)
        starts = []
        for _ in range(2):
            offset = self._device.leased.allocate(nbytes + PAGE_BYTES)
            self._resources.callback(self._device.leased.free, offset)
            starts.append(round_up(offset, PAGE_BYTES))
        return range(starts[0], starts[0] + nbytes), range(starts[1], starts[1] + nbytes)

    def run_layer(self, index: int) -> None:
        """Called once the layer has been routed. Afterwards none of its experts is pending."""
        layer = self.layers[index]
        layer_pass = layer.layer_pass
        if index + 1 < len(self.layers):
            following = self.layers[index + 1].layer_pass
            is_absent = self._experts.vram_versions(following.numbers) == 0
            if (is_absent & (following.versions != 0)).any():
                self._ahead[index + 1] = self._start_copying(index + 1, np.where(is_absent, following.versions, 0))
        copied = self._ahead.pop(index).result() if index in self._ahead else 0
        in_vram = self._experts.vram_versions(layer_pass.numbers)
        noted = in_vram.copy()
        is_read_from_vram = (noted != 0) & (layer_pass.mixture.is_pending != 0)
        self._compute(layer, np.where(noted, noted, copied))
        layer_pass.mixture.add_pending(is_read_from_vram & (in_vram != noted))
        if layer_pass.pending:
            misses = self._experts.misses
            if not (layer_pass.absent or misses.is_predicting[0]):
                layer_pass = layer_pass._replace(prediction=None)
            # Any lease of VRAM is asked for now: during the fetch, it would discard the daemon's replies to that.
            capacity = len(self._halves[0]) // layer.slot_bytes
            misses.on_routed(layer_pass, functools.partial(self._compute_claimed, index, capacity))

    def _compute(self, layer: StreamedLayer, places: Ints1D) -> None:
        layer.places[:] = places
        self._pool.run(layer.on_card)

    def _compute_claimed(self, index: int, capacity: int) -> None:
        layer = self.layers[index]
        claimed = layer.layer_pass.mixture.claimed.copy()
        for first in range(0, len(claimed), capacity):
            experts, versions = claimed[first : first + capacity].T
            wanted = np.zeros_like(layer.places)
            wanted[experts] = versions
            self._compute(layer, self._start_copying(index, wanted).result())

    def _start_copying(self, index: int, versions: Ints1D) -> Future[Ints1D]:
        _, thread = self._device.copier
        self._latest = thread.submit(self._copy, self.layers[index], versions, self._halves[index % 2])
        return self._latest

    def _copy(self, layer: StreamedLayer, versions: Ints1D, half: range) -> Ints1D:
        """Copy as many as fit of the experts that have a version, which is RAM's. Return their places."""
        gpu, _ = self._device.copier
        layer_pass = layer.layer_pass
        places = np.zeros_like(versions)
        slots = half[: len(half) - layer.slot_bytes + 1 : layer.slot_bytes]
        for expert, slot in zip(np.flatnonzero(versions).tolist(), slots, strict=False):
            tensors = self._experts.placed[layer_pass.numbers.start + expert].matrices
            source = self._experts.arena_address + int(versions[expert] & PAGE_MASK) * PAGE_BYTES
            for name, offset in slot_for(tensors).offsets.items():
                gpu.upload(self._device.vram + slot + offset, source + tensors[name].offset, tensors[name].nbytes)
            places[expert] = 1 << VERSION_SHIFT | slot // PAGE_BYTES
        gpu.wait()
        places[layer_pass.versions != versions] = 0  # overwritten in RAM meanwhile
        return places

    def finish(self) -> None:
        """Call this after every pass, whether or not it got to its end."""
        if self._latest:
            wait([self._latest])
        self._ahead.clear()
        self._latest = None
