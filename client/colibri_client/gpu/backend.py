"""Runs a model's passes on its GPUs, or says that the CPU must.

A pass counts only once its KV state is back in RAM. So after a fault, or with too little VRAM, the CPU computes the
same pass again, and the answer goes on with the same bits.
"""

import functools
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import numpy as np

from colibri_client.experts.dispatch import Experts
from colibri_client.gpu.card import Card
from colibri_client.gpu.checks import require_agreement
from colibri_client.gpu.device import Device
from colibri_client.gpu.kinds import kinds_of
from colibri_client.gpu.kv import DeviceKV
from colibri_client.gpu.memory import OutOfVramError
from colibri_client.gpu.mixtures import ResidentMixtures
from colibri_client.gpu.passes import PassCache, PassKey
from colibri_client.gpu.recording import GpuPass, Model
from colibri_client.runtime.batch import Batch, BatchShape, Recorded, Work
from colibri_client.runtime.kv import KVSpace
from colibri_kernels import KernelError
from colibri_kernels.common.layout import KV_BLOCK, Ints1D, ceil_div
from colibri_kernels.cpu.pool import Pool
from colibri_kernels.cpu.program import Program
from colibri_kernels.cuda.launches.kv import WrittenKV
from colibri_kernels.cuda.lowering import partition
from colibri_kernels.cuda.tuning import PREFILL_SCRATCH_SHARE
from colibri_kernels.cuda.workspace import context_for
from colibri_kernels.ops import Weight, dataflow
from colibri_kernels.ops.mixture import RunExperts
from colibrid.common.errors import GpuError
from colibrid.gpu.driver import find_gpus
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection

log = logging.getLogger(__name__)

RETRY_SECONDS = 5  # after VRAM was short. Each try may evict experts for nothing


class Gpus:
    """It is true while it has cards to run on."""

    def __init__(
        self,
        connection: Connection,
        experts: Experts,
        kv: KVSpace,
        pool: Pool,
        record: Callable[[BatchShape], Recorded],
    ) -> None:
        self._connection = connection
        self._experts = experts
        self._record = record
        self._cards: list[Card] = []
        self._devices: dict[Device, DeviceKV] = {}
        self._passes = PassCache(self._new_pass)
        self._kv = kv
        self._closed_sequences: list[int] = []
        kv.on_close = self._closed_sequences.append  # no more than that: the garbage collector may close one mid-pass
        self._on_cards: dict[bool, Ints1D] = {}  # the experts of the cards' layers, by whether a pass is the MTP head's
        self._retry_at = 0.0
        kinds = functools.cache(lambda layer: kinds_of(experts.placed[experts.numbers_of(layer)]))
        self._model = Model(self._devices, self._device_of, experts, kinds, pool, kv.states)

    def __bool__(self) -> bool:
        return bool(self._devices)

    def open(self, attached: protocol.Attached, has_mtp: bool, kv_encoding: str) -> None:
        self._experts.uses_vram = True  # as the daemon assumes of a client that it has given cards
        with self._falling_back():
            gpus = {gpu.uuid: gpu for gpu in find_gpus()}
            if any(shared.uuid not in gpus for shared in attached.cards):
                raise GpuError("this process doesn't see all the GPUs that the daemon uses")
            for shared in attached.cards:
                self._cards.append(Card(gpus[shared.uuid]))
                device = Device(self._cards[-1], shared, attached.dense, self._connection)
                self._devices[device] = DeviceKV(device, 0, 0)
            self._inspect_model([BatchShape(1, 1, 0, is_mtp) for is_mtp in (False, True)[: 1 + has_mtp]], kv_encoding)

    def _inspect_model(self, shapes: list[BatchShape], kv_encoding: str) -> None:
        """Find what each card has of the model, and check the kernels for that."""
        placed = {shape.is_mtp: partition(self._record(shape).ops, self._device_of, []) for shape in shapes}
        op_types = {type(each.op) for all_ops in placed.values() for each in all_ops}
        numbers = np.arange(self._experts.count)
        for is_mtp, all_ops in placed.items():
            layers = [each.op.layer for each in all_ops if each.device and isinstance(each.op, RunExperts)]
            self._on_cards[is_mtp] = np.concatenate(
                [numbers[:0], *(numbers[self._experts.numbers_of(x)] for x in layers)]
            )
        for device in self._devices:
            ops = [each.op for all_ops in placed.values() for each in all_ops if each.device is device]
            written = WrittenKV(ops)
            unwindowed = self._kv.windows.other_ranges(self._kv.blocks.slot_bytes)
            self._devices[device] = DeviceKV(device, written.start, written.stop, unwindowed)
            weights = [weight for op in ops for weight in dataflow.weights(op)]
            for layer in (op.layer for op in ops if isinstance(op, RunExperts)):
                weights += [weight for kind in self._model.kinds(layer).kinds for weight in kind]
            encodings = {weight.encoding for weight in weights}
            require_agreement(device.card, self._model.pool, encodings, kv_encoding, op_types)

    def _device_of(self, weight: Weight) -> Device | None:
        return next((device for device in self._devices if weight.offset in device.dense), None)

    @property
    def prefill_scratch_bytes(self) -> int:
        """What a prompt's scratch may take of each card."""
        self._measure_room()
        return int(PREFILL_SCRATCH_SHARE * min((device.room_bytes for device in list(self._devices)), default=0))

    @property
    def max_kv_blocks(self) -> int:
        """With more than these in a pass, the CPU takes over. Sequences share no blocks on a card."""
        return min(device.spare_bytes // max(1, kv.block_bytes) for device, kv in self._devices.items())

    def _measure_room(self) -> None:
        blocks = self._kv.reserved_blocks()
        for device, kv in list(self._devices.items()):
            device.room_bytes = max(0, device.spare_bytes - blocks * kv.block_bytes)

    @contextmanager
    def _falling_back(self) -> Iterator[None]:
        try:
            yield
        except (GpuError, KernelError) as error:
            log.warning("Warning: going on without the GPU, and with the same answers: %s", error)
            self.close()

    def _note_use(self, is_used: bool) -> None:
        if is_used != self._experts.uses_vram:
            self._experts.uses_vram = is_used
            self._connection.tell(protocol.UseVram(is_used))

    def run(self, work: Work, shape: BatchShape, run_program: Callable[[Program], None]) -> Batch | None:
        """Return the batch that has the results, or None if the CPU must compute them."""
        self._drop_closed_sequences()
        if self and time.monotonic() >= self._retry_at:
            with self._falling_back():
                self._measure_room()
                batch = self._run_in_what_fits(work, shape, run_program)
                self._trim()
                self._note_use(batch is not None)
                if batch:
                    return batch
                if not self._retry_at:
                    log.warning("Warning: VRAM is too small for this much KV state, so the CPU takes over for now.")
                self._retry_at = time.monotonic() + RETRY_SECONDS
        self._drop_sequences(span.sequence.number for span in work.spans)  # the CPU is about to outdate their copies
        self._trim()
        return None

    def _run_in_what_fits(self, work: Work, shape: BatchShape, run_program: Callable[[Program], None]) -> Batch | None:
        blocks = sum(ceil_div(span.stop, KV_BLOCK) for span in work.spans)
        if any(blocks * kv.block_bytes > device.spare_bytes for device, kv in self._devices.items()):
            return None
        for _ in range(2):
            with suppress(OutOfVramError):
                return self._run(work, shape, run_program)
            self._free_all()
        return None

    def _run(self, work: Work, shape: BatchShape, run_program: Callable[[Program], None]) -> Batch:
        key = PassKey(shape, context_for(max(span.stop for span in work.spans)), is_resident=False)
        needed = self._on_cards[shape.is_mtp]
        if not key.is_large and len(needed) and self._experts.vram_versions()[needed].all():
            resident = self._passes.get(key._replace(is_resident=True))
            resident.fill(work)  # either of these may lease slabs, and so evict experts
            versions = self._experts.vram_versions().copy()
            if versions[needed].all():
                for device in self._devices:
                    device.slot_table(versions)
                self._compute(resident, run_program)
                assert isinstance(resident.mixtures, ResidentMixtures)
                if resident.mixtures.accept(versions):
                    resident.write_back(work)
                    return resident.batch
                self._experts.misses.retries += 1
        gpu_pass = self._passes.get(key)
        gpu_pass.fill(work)
        self._compute(gpu_pass, run_program)
        gpu_pass.write_back(work)
        return gpu_pass.batch

    def _compute(self, gpu_pass: GpuPass, run_program: Callable[[Program], None]) -> None:
        try:
            gpu_pass.pin_states()
            run_program(gpu_pass.program)
        except BaseException:
            self._wait()  # or the next pass would change the inputs under a graph that still runs
            raise
        finally:
            gpu_pass.finish()

    def _wait(self) -> None:
        for card in self._cards:
            with suppress(GpuError):
                card.gpu.wait()

    def _new_pass(self, key: PassKey) -> GpuPass:
        return GpuPass(self._model, self._record(key.shape), key.context, key.is_resident, key.shape.splits)

    def _trim(self) -> None:
        for device in self._devices:
            if device.leased.has_empty_slabs:
                with suppress(GpuError):
                    device.gpu.wait()  # memory that was freed may still have a copy or a clearing under way
                device.leased.trim()

    def _drop_sequences(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            for kv in self._devices.values():
                kv.drop(number)

    def _drop_closed_sequences(self) -> None:
        while self._closed_sequences:
            self._drop_sequences([self._closed_sequences.pop()])

    def free_unused(self) -> None:
        """Give back the VRAM of closed sequences and finished prompts. Call this often, between passes."""
        self._drop_closed_sequences()
        self._passes.drop_unused()
        self._trim()

    def forget_passes(self) -> None:
        self._wait()
        self._passes.clear()
        self._trim()

    def _free_all(self) -> None:
        self._drop_sequences({number for kv in self._devices.values() for number in kv.sequences})
        self.forget_passes()

    def close(self) -> None:
        self._kv.on_close = lambda _: None
        self._free_all()
        while self._devices:
            self._devices.popitem()[0].release_all()
        while self._cards:
            self._cards.pop().resources.close()
        self._note_use(False)
