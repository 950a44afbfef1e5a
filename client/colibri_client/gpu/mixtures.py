"""The three ways to run a layer's experts when its dense weights are on a card.

- Resident: every expert is in VRAM, so the CPU has no part, and the graph goes on.
- Shared: the CPU sorts the routing, and computes the experts that are not in VRAM while the card computes the others.
- Streamed: in a long prompt, the card computes those too.

In each the card then adds the outputs in rank order, so the bits don't depend on who made them.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from colibri_client.experts.dispatch import Experts, LayerSteps
from colibri_client.gpu.card import Resources
from colibri_client.gpu.device import Device
from colibri_client.gpu.kinds import LayerKinds
from colibri_client.gpu.segments import Segment
from colibri_client.gpu.streaming import StreamedLayer, Streamer
from colibri_kernels.common.layout import EXPERTS, Ints1D, zeros
from colibri_kernels.cpu.lowering import Lowering
from colibri_kernels.cpu.pool import Pool
from colibri_kernels.cpu.program import Program
from colibri_kernels.cpu.steps.hand_off import GpuWork
from colibri_kernels.cuda.launches.mixture import ExpertLaunches
from colibri_kernels.ops import dataflow
from colibri_kernels.ops.mixture import RunExperts


class ResidentMixtures:
    """The card reads its experts by a copy of the version table, which is checked once the whole pass is done."""

    def __init__(
        self, experts: Experts, kinds: Callable[[int], LayerKinds], tokens: int, ops: list[RunExperts]
    ) -> None:
        self._experts = experts
        self._kinds = kinds
        counts = [tokens * op.routing.top_k for op in ops]
        self._starts = iter(np.cumsum([0, *counts]).tolist())  # `add` is called for each op in turn
        self._op_numbers = np.repeat(np.arange(len(ops)), counts)
        self._firsts = np.repeat([experts.numbers_of(op.layer).start for op in ops], counts).astype(np.int64)
        self._chosen = zeros(sum(counts), np.int64)  # the routing of all layers, which the cards write

    def add(self, program: Program, device: Device, segment: Segment, op: RunExperts) -> None:
        launches = ExpertLaunches(segment.space, op)
        kinds = self._kinds(op.layer)
        slots = device.slot_table(self._experts.vram_versions().copy()) + 8 * self._experts.numbers_of(op.layer).start
        reported = segment.mapped(self._chosen) + 8 * next(self._starts)
        segment.launches.append(launches.list_work(slots, segment.space.constant(kinds.of_experts), reported))
        segment.launches += [*launches.compute(kinds.kinds), launches.combine()]

    def accept(self, versions: Ints1D) -> bool:
        """Count the pass's routing, unless an expert that it used has changed since `versions` was copied."""
        used = self._firsts + self._chosen
        if (self._experts.vram_versions()[used] != versions[used]).any():
            return False
        counted = self._experts.misses.routing_counts
        np.add.at(counted.counts, used, 1)
        counted.needed += len(np.unique(self._op_numbers * self._experts.count + used))
        return True


class HandOffMixtures:
    """The graph is cut at each layer. The steps between are compiled code, unless an expert must come from disk."""

    def __init__(
        self,
        experts: Experts,
        kinds: Callable[[int], LayerKinds],
        host: Lowering,
        pool: Pool,
        resources: Resources,
        is_streamed: bool,
    ) -> None:
        self.streamers: dict[Device, Streamer] = {}
        self._experts = experts
        self._kinds = kinds
        self._host = host
        self._pool = pool
        self._resources = resources
        self._is_streamed = is_streamed
        self._work: dict[object, GpuWork] = {}

    def add(self, program: Program, device: Device, segment: Segment, op: RunExperts) -> None:
        mixture = self._host.mixture_of(op)
        launches = ExpertLaunches(segment.space, op, is_sorted=True)
        if mixture not in self._work:
            self._work[mixture] = GpuWork(mixture, launches.items, launches.tile_tokens)
        work = self._work[mixture]
        segment.download(mixture.routing.experts, segment.space.addresses(op.routing)[0])
        if not self._is_streamed:
            segment.download_operand(op.x)
        segment.finish(program)
        steps = self._steps_on_cpu(segment, op)
        self._experts.add_sorting(program, steps.layer_pass)
        segment.upload(work.items, launches.work)
        segment.upload(mixture.sorted_tokens, launches.x_rows)
        if op.biases is not None:
            segment.upload(mixture.assignments, launches.rows)
        segment.launches += launches.compute(self._kinds(op.layer).kinds)
        with program.timed_as(EXPERTS):
            if self._is_streamed:
                self._add_streamed(program, device, segment, op, steps, work)
                cpu_outputs = launches.outputs.address  # the CPU computes none
            else:
                self._add_shared(program, device, segment, op, steps, work)
                cpu_outputs = segment.mapped(mixture.outputs)
        work.list_sources(program, launches.outputs.address, cpu_outputs)
        segment.upload(work.sources, launches.sources)
        segment.launches.append(launches.combine())

    def _steps_on_cpu(self, segment: Segment, op: RunExperts) -> LayerSteps:
        """The next layer's experts are predicted on the CPU, and only while reads from disk make that worthwhile."""
        hint = self._host.hint_of(op)
        if op.hint and hint:
            for operand in dataflow.inputs(op.hint.ops.ops[0][0]):  # its norm reads the residual
                segment.download_operand(operand)
            program = Program()
            segment.finish(program)
            program.extend(hint.program)
            hint = hint._replace(program=program)
        return self._experts.steps_of(op.layer, self._host.mixture_of(op), self._host.inputs_of(op), hint)

    def _add_shared(
        self, program: Program, device: Device, segment: Segment, op: RunExperts, steps: LayerSteps, work: GpuWork
    ) -> None:
        versions = self._experts.vram_versions(steps.layer_pass.numbers)
        work.claim(program, versions, device.vram, self._kinds(op.layer).of_experts)
        segment.start(program)
        self._experts.add_computing(program, steps)
        segment.card.add_wait(program)
        work.verify(program, versions)
        program.pause_if(steps.layer_pass.mixture.pending, partial(self._compute_overwritten, steps))

    def _compute_overwritten(self, steps: LayerSteps) -> None:
        self._experts.misses.retries += len(steps.layer_pass.pending)
        self._pool.run(steps.on_cpu)

    def _add_streamed(
        self, program: Program, device: Device, segment: Segment, op: RunExperts, steps: LayerSteps, work: GpuWork
    ) -> None:
        if device not in self.streamers:
            self.streamers[device] = Streamer(device, self._experts, self._pool, self._resources)
        streamer = self.streamers[device]
        kinds = self._kinds(op.layer)
        layer = StreamedLayer(steps.layer_pass, kinds.slot_bytes, np.zeros_like(kinds.of_experts), Program())
        with layer.on_card.timed_as(EXPERTS):
            work.claim(layer.on_card, layer.places, device.vram, kinds.of_experts)
            segment.finish(layer.on_card)
        program.pause_if(steps.layer_pass.mixture.pending, partial(streamer.run_layer, len(streamer.layers)))
        streamer.layers.append(layer)
