"""Which machine gets which of a model's layers. Arithmetic only: the caller measures.

It minimises the sum of the squares of the stages' times. That shortens a token's way through them all, and also evens
them out, which a pipeline needs. Every machine that can hold a layer gets one, if there are enough.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from colibrid.cluster.state import Assignment, Rates
from colibrid.common.sizes import MIB
from colibrid.formats.manifest import Manifest
from colibrid.formats.stages import depth_of, select, stage_starts

# A split stays until its cost is this many times the best one's, since moving layers cools the caches.
TOLERATED_COST = 1.25
DEFAULT_CONTEXT = 256  # tokens of state that a stage must have room for
SPARE_BYTES = 4 * MIB  # A daemon also needs buffers, whole pages, and a slab of up to so many experts.
SPARE_EXPERTS = 8
SLAB_SHARE = 15 / 16  # of the room for experts, at least, is not lost at the ends of slabs
VRAM_SHARE = 3 / 4  # The rest is for state and scratch.
DISK_SHARE = 0.9  # of a drive's free space may take layers. KV files and the index need some too.
HOP_SECONDS = 0.002  # for Ray to take a token's residual to a stage


class Machine(NamedTuple):
    key: str
    ram_bytes: int
    vram_bytes: int
    rates: Rates
    free_disk_bytes: int
    held: frozenset[int]  # the layers whose files it has


class Load(NamedTuple):
    """The bytes of some layers. Each field may also be an array, for many choices of layers."""

    dense: Any
    experts: Any
    state: Any
    read_dense: Any  # by each token
    read_experts: Any


class Estimate(NamedTuple):
    min_ram_bytes: Any
    cached_share: Any  # of the experts
    seconds: Any  # for a token


def _load_of(manifest: Manifest, layers: range, context: int) -> Load:
    stage = select(manifest, layers)
    dense = read_dense = sum(tensor.nbytes for tensor in stage.dense.values())
    experts = sum(matrix.nbytes for expert in stage.experts for matrix in expert.matrices.values())
    read_experts = experts * manifest.top_k * len(stage.main_layers) // max(1, len(stage.experts))
    if layers.start == depth_of(manifest):  # Of all that the caller has, a token reads only the head.
        read_dense = stage.dense.get("lm_head.weight", stage.dense["model.embed_tokens.weight"]).nbytes
    windowed = stage.kv_token_bytes(only_windowed=True)
    state = stage.kv_token_bytes() * context - windowed * max(0, context - 2 * stage.state.window)
    passes = manifest.state.passes_of(layers.start)
    return Load(dense, experts, state + 2 * stage.state.recurrent_bytes, passes * read_dense, passes * read_experts)


class Splitter:
    def __init__(self, manifest: Manifest, context: int | None = None) -> None:
        self.depth = depth_of(manifest)
        self.edges = [*stage_starts(manifest), self.depth]
        context = context or DEFAULT_CONTEXT
        loads = [_load_of(manifest, range(*pair), context) for pair in itertools.pairwise(self.edges)]
        self._loads = np.array(loads, float)
        self.ends = _load_of(manifest, range(self.depth, self.depth + 1), context)
        largest = max((sum(x.nbytes for x in expert.matrices.values()) for expert in manifest.experts), default=0)
        self._spare_bytes = SPARE_BYTES + SPARE_EXPERTS * largest

    def load_of(self, layers: range) -> Load:
        return Load(*self._loads[self.edges.index(layers.start) : self.edges.index(layers.stop)].sum(axis=0))

    def estimate(self, machine: Machine, load: Load) -> Estimate:
        """As `plan` does for one machine, but more roughly."""
        min_ram = load.dense + load.state + self._spare_bytes
        vram = VRAM_SHARE * machine.vram_bytes
        dense_in_vram = np.minimum(1, vram / np.maximum(1, load.dense))
        in_vram = np.clip((vram - load.dense) / np.maximum(1, load.experts), 0, 1)
        cached = np.clip(in_vram + SLAB_SHARE * (machine.ram_bytes - min_ram) / np.maximum(1, load.experts), 0, 1)
        # The hottest experts are the ones that are kept, so a token needs far fewer than its share of the others.
        from_vram = dense_in_vram * load.read_dense + (1 - (1 - in_vram) ** 2) * load.read_experts
        from_ram = load.read_dense + load.read_experts - from_vram
        from_drive = (1 - cached) ** 2 * load.read_experts
        rates = machine.rates
        return Estimate(min_ram, cached, from_vram / rates.vram + from_ram / rates.memory + from_drive / rates.drive)

    def _costs(self, machine: Machine) -> Any:
        """For each pair of edges, the cost of a stage between them. It is infinite if that doesn't fit."""

        def between(values: Any) -> Any:
            sums = np.concatenate([[0], np.cumsum(values)])
            return np.maximum(0, sums[None, :] - sums[:, None])

        estimate = self.estimate(machine, Load(*map(between, self._loads.T)))
        each = Load(*self._loads.T)
        is_absent = [start not in machine.held for start in self.edges[:-1]]
        fits = estimate.min_ram_bytes <= machine.ram_bytes
        fits &= between((each.dense + each.experts) * is_absent) <= DISK_SHARE * machine.free_disk_bytes
        costs = np.where(np.triu(fits), estimate.seconds**2, np.inf)
        np.fill_diagonal(costs, 0)
        return costs

    def cost(self, machines: Sequence[Machine], stages: Sequence[Assignment]) -> float:
        """It is infinite if a stage's machine is gone, or can't hold it."""
        by_key = {machine.key: machine for machine in machines}
        starts, stops = [each.start for each in stages], [each.stop for each in stages]
        is_whole = [*starts, self.depth] == [0, *stops] and {*starts} <= {*self.edges}
        if not is_whole or any(each.key not in by_key for each in stages):
            return np.inf
        index = self.edges.index
        return float(sum(self._costs(by_key[key])[index(start), index(stop)] for key, start, stop in stages))

    def best(self, machines: Sequence[Machine]) -> list[Assignment] | None:
        """None if the layers don't fit. Machines keep their order, so that a new split overlaps the old one."""
        machines = sorted(machines, key=lambda machine: machine.key)
        count = len(self.edges)
        # For each edge, the best way to place the layers before it: its idle machines, and then its cost.
        idle = np.zeros(count)
        cost = np.where(np.arange(count), np.inf, 0)
        choices = []
        for machine in machines:
            costs = cost[:, None] + self._costs(machine)
            idles = np.where(np.isinf(costs), np.inf, idle[:, None] + np.eye(count))
            starts = np.lexsort((costs, idles), axis=0)[0]
            idle, cost = idles[starts, np.arange(count)], costs[starts, np.arange(count)]
            choices.append(starts)
        if np.isinf(cost[-1]):
            return None
        stages = []
        stop = count - 1
        for machine, starts in zip(reversed(machines), reversed(choices), strict=True):
            if starts[stop] < stop:
                stages.append(Assignment(machine.key, self.edges[starts[stop]], self.edges[stop]))
            stop = starts[stop]
        return stages[::-1]

    def choose(self, machines: Sequence[Machine], old: list[Assignment], is_in_use: bool) -> list[Assignment] | None:
        """The old split while it is good enough, and while it works at all if a client is using it."""
        best = self.best(machines)
        old_cost = self.cost(machines, old)
        if best and old_cost < np.inf and (is_in_use or old_cost <= TOLERATED_COST * self.cost(machines, best)):
            return old
        return best
