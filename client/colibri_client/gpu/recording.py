"""A forward pass of one shape, spread over the cards and the CPU: a CPU program, some of whose steps launch graphs."""

import itertools
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from colibri_client.experts.dispatch import Experts
from colibri_client.gpu.card import Resources
from colibri_client.gpu.device import Device
from colibri_client.gpu.kinds import LayerKinds
from colibri_client.gpu.kv import DeviceKV
from colibri_client.gpu.mixtures import HandOffMixtures, ResidentMixtures
from colibri_client.gpu.segments import Segment
from colibri_client.runtime.batch import Batch, Recorded, Work
from colibri_client.runtime.kv import SharedSlots
from colibri_kernels.common.layout import Ints1D, Ints2D, zeros
from colibri_kernels.cpu.lowering import Lowering
from colibri_kernels.cpu.pool import Pool
from colibri_kernels.cpu.program import Program
from colibri_kernels.cpu.steps.hand_off import scatter_kv
from colibri_kernels.cuda.launches.kv import WrittenKV
from colibri_kernels.cuda.lowering import PlacedOp, lower, partition
from colibri_kernels.cuda.tuning import STREAM_MIN_TOKENS, VECTOR_MAX_TOKENS
from colibri_kernels.cuda.workspace import Workspace
from colibri_kernels.ops import OpList, Weight, dataflow
from colibri_kernels.ops.mixture import RunExperts


class Model(NamedTuple):
    """What every pass of a model is built on."""

    devices: Mapping[Device, DeviceKV]
    device_of: Callable[[Weight], Device | None]
    experts: Experts
    kinds: Callable[[int], LayerKinds]  # of a layer
    pool: Pool
    states: SharedSlots | None  # the memory of recurrent state


class GpuPass:
    def __init__(self, model: Model, recorded: Recorded, context: int, is_resident: bool, cpu_splits: int) -> None:
        """No token may lie past `context`. `is_resident` is for a small batch whose experts are all in VRAM."""
        ops = recorded.ops
        experts = model.experts
        self._model = model
        self._is_small = ops.tokens <= VECTOR_MAX_TOKENS
        self._resources = Resources()
        self._host = Lowering(OpList(ops.tokens, ops.outputs), experts.arena_address, cpu_splits, experts.add_steps)
        self._segments: dict[Device, Segment] = {}
        self._block_tables: dict[Device, Ints1D] = {}
        self._state_addresses: dict[Device, Ints2D] = {}  # as each card that runs a recurrence sees them
        self._pinned_states = Resources()
        self._write_back = Program()
        self.batch = Batch.of(self._host, recorded)
        self.program = Program()
        self.finished_at = 0.0
        placed = partition(ops, model.device_of, recorded.results)
        on_cards = [each.op for each in placed if each.device and isinstance(each.op, RunExperts)]
        self.mixtures: ResidentMixtures | HandOffMixtures
        if is_resident:
            self.mixtures = ResidentMixtures(experts, model.kinds, ops.tokens, on_cards)
        else:
            is_streamed = ops.tokens >= STREAM_MIN_TOKENS
            self.mixtures = HandOffMixtures(experts, model.kinds, self._host, model.pool, self._resources, is_streamed)
        try:
            for device, run in itertools.groupby(placed, lambda each: each.device):
                if device:
                    self._add_on_card(device, list(run), context, ops)
                else:
                    self.program.extend(self._host.lower([(each.op, each.stage) for each in run]))
        except BaseException:
            self.close()
            raise

    def _add_on_card(self, device: Device, placed: list[PlacedOp[Device]], context: int, ops: OpList) -> None:
        if device not in self._segments:
            memory = device.memory_for(self._resources)
            space = Workspace(memory, ops.tokens, ops.outputs, context, device.card.has_tensor_cores)
            self._segments[device] = segment = Segment(device.card, space, self._host, self._resources)
            self._block_tables[device] = zeros(ops.tokens, np.int64)
            segment.upload(self._host.inputs, space.inputs)
            segment.upload(self._block_tables[device], space.block_tables)
        segment = self._segments[device]
        if device not in self._state_addresses and any(dataflow.has_recurrent_state(each.op) for each in placed):
            self._state_addresses[device] = zeros((2, ops.tokens), np.int64)
            segment.upload(self._state_addresses[device], segment.space.state_addresses)
        for op, _, _, uploads, downloads in placed:
            for operand in uploads:
                segment.upload_operand(operand)
            if isinstance(op, RunExperts):
                self.mixtures.add(self.program, device, segment, op)
            else:
                segment.launches += lower(segment.space, op)
            for operand in downloads:
                segment.download_operand(operand)
        written = WrittenKV(each.op for each in placed)
        if self._is_small and written.token_bytes:
            packed = zeros(ops.tokens * written.token_bytes, np.uint8)
            segment.launches.append(written.gather(segment.space, segment.mapped(packed)))
            location = (self._host.block_tables, self._host.positions)
            scatter_kv(self._write_back, written.runs, written.element_bytes, packed, *location)
        segment.finish(self.program)

    def fill(self, work: Work) -> None:
        self.batch.fill(work)
        counts = [span.stop - span.start for span in work.spans]
        for device, tables in self._block_tables.items():
            kv = self._model.devices[device]
            if kv.block_bytes:
                tables[:] = np.repeat([kv.table_for(span) for span in work.spans], counts)

    def pin_states(self) -> None:
        """Until `finish`, and no longer: the daemon may free a slot of recurrent state, or make a snapshot of it."""
        if not (self._state_addresses and self._model.states):
            return
        self._pinned_states = Resources()
        slots, numbers = np.unique(self._host.state_addresses, return_inverse=True)
        for device, addresses in self._state_addresses.items():
            on_card = [self._pinned_states.mapped(device.gpu, self._model.states.at(slot)) for slot in slots.tolist()]
            addresses[:] = np.take(on_card, numbers).reshape(addresses.shape)

    def write_back(self, work: Work) -> None:
        """Bring the new KV state to RAM. Until this has returned, the pass has changed nothing that counts."""
        if self._is_small:
            self._model.pool.run(self._write_back)
            return
        for device in self._block_tables:
            if self._model.devices[device].block_bytes:
                for span in work.spans:
                    self._model.devices[device].write_back(span)

    def finish(self) -> None:
        """Call this after each run of `program`, whether or not it got to its end."""
        self.finished_at = time.monotonic()
        self._pinned_states.close()
        if isinstance(self.mixtures, HandOffMixtures):
            for streamer in self.mixtures.streamers.values():
                streamer.finish()

    def close(self) -> None:
        self._resources.close()
