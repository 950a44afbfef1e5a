"""How the daemon would share a card among a model's dense weights, state and experts, and about how fast that is."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from colibrid.cache.vram_budget import vram_slab_bytes_for
from colibrid.formats.manifest import Manifest
from colibrid.gpu.slots import DenseGroup, dense_groups
from colibrid.policy.vram_layout import dense_slabs, split_layers

# None of these has been measured on a card.
TYPICAL_VRAM_RATE = 400_000_000_000  # bytes a second, of a card of middling price
VRAM_BANDWIDTH_USED = 0.6
SECONDS_PER_LAYER = 40e-6  # for the gaps between its kernels
SECONDS_PER_HAND_OFF = 30e-6  # in each layer, unless every expert is in VRAM


class VramShape(NamedTuple):
    groups: list[DenseGroup]
    experts: list[tuple[int, int]]  # each one's layer, and its slot's size
    mtp_layer: int | None


class VramSplit(NamedTuple):
    gpu_layers: int
    cpu_layers: int
    dense_bytes: int = 0
    dense_bytes_per_token: int = 0
    experts: int = 0
    has_hand_offs: bool = False
    problem: str | None = None

    @property
    def gpu_share(self) -> float:
        return self.gpu_layers / max(1, self.gpu_layers + self.cpu_layers)

    def seconds_for(self, nbytes: float, vram_rate: float) -> float:
        return nbytes / (VRAM_BANDWIDTH_USED * vram_rate)

    def dense_seconds(self, vram_rate: float) -> float:
        """For one token."""
        gaps = self.gpu_layers * (SECONDS_PER_LAYER + self.has_hand_offs * SECONDS_PER_HAND_OFF)
        return gaps + self.seconds_for(self.dense_bytes_per_token, vram_rate)


def vram_shape(manifest: Manifest, dense_sizes: Mapping[str, int], slot_sizes: list[int]) -> VramShape:
    experts = [(expert.layer, size) for expert, size in zip(manifest.experts, slot_sizes, strict=True)]
    return VramShape(dense_groups(dense_sizes, manifest.mtp_layer), experts, manifest.mtp_layer)


def split_vram(shape: VramShape, vram_bytes: int, state_bytes: int = 0) -> VramSplit:
    """As on one card, with one conversation running. It takes a slab, and its layers' part of `state_bytes`."""
    slab_bytes = vram_slab_bytes_for(vram_bytes)
    slabs = vram_bytes // slab_bytes
    sizes = [group.slot.nbytes for group in shape.groups]
    room = dense_slabs(np.ones(slabs, bool)) * slab_bytes
    placed = shape.groups[: len(split_layers(sizes, [0] * len(sizes), [room]))]
    on_card = {group.layer for group in placed}
    layers = {group.layer for group in shape.groups} - {None, shape.mtp_layer}
    if not placed:
        return VramSplit(0, len(layers))
    dense_bytes = sum(sizes[: len(placed)])
    drafting_bytes = sum(x.slot.nbytes for x in placed if x.layer is not None and x.layer == shape.mtp_layer)
    slots = Counter(size for layer, size in shape.experts if layer in on_card)
    fitting = {size: count for size, count in slots.items() if size <= slab_bytes}
    needed_slabs = sum(count / (slab_bytes // size) for size, count in fitting.items())
    state_slabs = 1 + state_bytes * len(layers & on_card) // max(1, len(layers)) // slab_bytes
    spare_slabs = slabs - -(-dense_bytes // slab_bytes) - state_slabs
    problem = None if fitting == slots else "an expert must be at most 256 MiB, and a sixteenth of the VRAM"
    if spare_slabs < 0:
        spare_slabs = 0
        problem = "the state of this context doesn't fit there"
    experts = int(sum(fitting.values()) * min(1, spare_slabs / needed_slabs) + 1e-6) if fitting else 0
    return VramSplit(
        gpu_layers=len(layers & on_card),
        cpu_layers=len(layers - on_card),
        dense_bytes=dense_bytes,
        dense_bytes_per_token=dense_bytes - drafting_bytes,
        experts=experts,
        has_hand_offs=experts < slots.total(),
        problem=problem,
    )
