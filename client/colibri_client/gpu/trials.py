"""Running an op list on a card and on the CPU from the same memory, with no daemon, to compare every bit."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from colibri_client.gpu.card import ALIGNMENT, Array, Card, Resources
from colibri_client.gpu.segments import Segment
from colibri_kernels.common.layout import KV_BLOCK, PAGE_BYTES, Bytes1D, Floats1D, Floats2D, ceil_div, zeros
from colibri_kernels.cpu.lowering import LoweredHint, Lowering
from colibri_kernels.cpu.pool import Pool
from colibri_kernels.cpu.program import Program
from colibri_kernels.cpu.steps import Matrix
from colibri_kernels.cpu.steps.hand_off import scatter_kv
from colibri_kernels.cpu.steps.mixture import ExpertInputs, Mixture
from colibri_kernels.cuda.launches.kv import WrittenKV
from colibri_kernels.cuda.launches.mixture import ExpertKind, ExpertLaunches
from colibri_kernels.cuda.lowering import LOWERINGS, lower
from colibri_kernels.cuda.workspace import Memory, Workspace, context_for
from colibri_kernels.ops import OpList, Table, Weight, dataflow
from colibri_kernels.ops.mixture import RunExperts
from colibri_kernels.quant.encodings import encoding_named
from colibrid.common.sizes import round_up
from colibrid.ipc.protocol import VERSION_SHIFT

Encode = Callable[[str, Floats2D], Bytes1D]


def any_finite_bytes(encoding: str, values: Floats2D) -> Bytes1D:
    """The values themselves as float32. Otherwise noise, without the bit that makes a scale of any kind large."""
    if encoding == "f32":
        return values.view(np.uint8).ravel()
    noise = np.random.default_rng(values.size).integers(256, size=encoding_named(encoding).nbytes(values.shape))
    return (noise & 0xBF).astype(np.uint8).ravel()


class RandomWeights:
    """Stands in for a model's dense weights and experts, and makes up each one that a layer asks for."""

    def __init__(self, encoding: str, names: Sequence[str] = (), encode: Encode = any_finite_bytes, seed: int = 0):
        """`names` are those of the optional tensors that it has."""
        self.data = bytearray()
        self.experts: dict[int, tuple[ExpertKind, list[int]]] = {}  # by layer, with the offset of each slot
        self.random = np.random.default_rng(seed)
        self._encoding = encoding
        self._names = names
        self._encode = encode

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def _add(self, part: Bytes1D, alignment: int = ALIGNMENT) -> int:
        offset = round_up(len(self.data), alignment)
        self.data += bytes(offset - len(self.data)) + part.tobytes()
        return offset

    def shape_of(self, name: str) -> tuple[int, ...]:
        raise KeyError(name)  # It has a tensor of any shape.

    def matrix(self, name: str, rows: int, columns: int) -> Weight:
        values = self.random.standard_normal((rows, columns), np.float32) / np.float32(math.sqrt(columns))
        stored = self._encode(self._encoding, values)
        ends = np.cumsum(encoding_named(self._encoding).part_bytes((rows, columns)))
        offset, *apart = (self._add(x) if len(x) else None for x in np.split(stored, ends[:-1]))
        return Weight(self._encoding, offset or 0, rows, columns, *apart)

    def vector(self, name: str, length: int) -> Floats1D:
        return self.tensor(name, length).ravel()

    def tensor(self, name: str, *shape: int) -> NDArray[np.float32]:
        return (1 + self.random.standard_normal(shape) / 4).astype(np.float32)

    def integers(self, name: str, *shape: int) -> NDArray[np.int64]:
        return np.ones(shape, np.int64)

    def table(self, name: str, columns: int) -> Table:
        return Table(name, "f32", 2, columns)

    def load_layer(self, layer: int, count: int, model_dim: int, hidden_dim: int) -> bool:
        is_interleaved = f"model.layers.{layer}.mlp.experts.gate_up_proj" in self
        slots = []
        for _ in range(count):
            slots.append(self._add(np.zeros(0, np.uint8), PAGE_BYTES))
            gate = self.matrix("", 2 * hidden_dim if is_interleaved else hidden_dim, model_dim)
            up = gate if is_interleaved else self.matrix("", hidden_dim, model_dim)
            weights = [gate, up, self.matrix("", model_dim, hidden_dim)]
        kind = (weight.moved(lambda offset: offset - slots[-1]) for weight in weights)
        self.experts[layer] = (ExpertKind(*kind), slots)
        return is_interleaved


def _same(a: Array, b: Array) -> bool:
    """Bit for bit, except inside a NaN, which CPUs and GPUs fill differently."""
    if a.dtype != np.float32:
        return bool(np.array_equal(a, b))
    return bool(((a.view(np.uint32) == b.view(np.uint32)) | (np.isnan(a) & np.isnan(b))).all())


class Trial:
    """A pass over `spans`: a range of positions for each of a few sequences, whose earlier state is random."""

    def __init__(
        self, ops: OpList, weights: RandomWeights, spans: Sequence[range], vocabulary: int = 1, state_bytes: int = 0
    ) -> None:
        self._ops = ops
        self._weights = weights
        self._spans = spans
        self._arena = zeros(len(weights.data) + ALIGNMENT, np.uint8)
        self._arena[: len(weights.data)] = np.frombuffer(weights.data, np.uint8)
        self._token_ids = weights.random.integers(vocabulary, size=ops.tokens)
        self._written = WrittenKV(op for op, _ in ops.ops)
        self._blocks = [ceil_div(span.stop, KV_BLOCK) for span in spans]
        self._order = weights.random.permutation(sum(self._blocks))  # a sequence's blocks needn't be neighbours
        element = np.dtype(np.float16 if self._written.element_bytes == 2 else np.float32)
        shape = (len(self._order), round_up(self._written.stop + 1, ALIGNMENT) // element.itemsize)
        self._kv = weights.random.standard_normal(shape, np.float32).astype(element).view(np.uint8)
        # Each sequence has a slot to start from, one for the state after its first token, and one for its last.
        self._states = weights.random.standard_normal((3 * len(spans), state_bytes // 4), np.float32)
        self.given: dict[dataflow.Operand, Array] = {}  # operands that the pass starts with

    def _tables(self, kv_address: int) -> list[Array]:
        return np.split(kv_address + self._order * self._kv.shape[1], np.cumsum(self._blocks)[:-1])

    def _state_addresses(self, first: int) -> Array:
        slots = [3 * number + np.minimum(np.arange(len(span) + 1), 2) for number, span in enumerate(self._spans)]
        sources_and_targets = np.hstack([[each[:-1], each[1:]] for each in slots])
        return np.asarray(first + sources_and_targets * self._states[0].nbytes)

    def _add_expert_steps(
        self, program: Program, layer: int, mixture: Mixture, inputs: ExpertInputs, hint: LoweredHint | None
    ) -> None:
        kind, slots = self._weights.experts[layer]
        versions = 1 << VERSION_SHIFT | np.array(slots) // PAGE_BYTES
        matrices = [Matrix.of(weight).describe() for weight in kind]
        mixture.sort_by_expert(program, np.zeros_like(versions), np.zeros(1, np.int64))
        mixture.claim(program, versions)
        mixture.compute(program, self._arena.ctypes.data, np.array([matrices] * len(slots)), inputs)

    def _host(self, ops: OpList, tables: list[Array]) -> Lowering:
        host = Lowering(ops, self._arena.ctypes.data, 0, self._add_expert_steps)
        host.token_ids[:] = self._token_ids
        host.positions[:] = np.concatenate([np.array(span) for span in self._spans])
        host.last_positions[:] = np.repeat([span.stop - 1 for span in self._spans], [len(x) for x in self._spans])
        host.output_rows[:] = host.rows[ops.tokens - ops.outputs :]
        host.block_tables[:] = np.repeat([table.ctypes.data for table in tables], [len(span) for span in self._spans])
        for operand, values in self.given.items():
            host.arrays(operand)[0][:] = values
        return host

    def _run_on_card(self, card: Card, pool: Pool, host: Lowering, states: Array, resources: Resources) -> None:
        def allocate(nbytes: int) -> int:
            address = card.gpu.allocate(nbytes)
            resources.on_close(card.gpu.free, address)
            card.gpu.clear(address, nbytes)
            return address

        def copy_of(array: Array) -> int:
            address = allocate(array.nbytes)
            card.upload(address, np.ascontiguousarray(array))
            return address

        ops = self._ops
        arena = copy_of(self._arena)
        context = context_for(max(span.stop for span in self._spans))
        memory = Memory(allocate, copy_of, lambda offset: arena + offset)
        space = Workspace(memory, ops.tokens, ops.outputs, context, card.has_tensor_cores)
        tables = [copy_of(table) for table in self._tables(copy_of(self._kv))]
        card.upload(space.block_tables, np.repeat(tables, [len(span) for span in self._spans]))
        segment = Segment(card, space, host, resources)
        segment.upload(host.inputs, space.inputs)
        if states.size:
            card.upload(space.state_addresses, self._state_addresses(segment.mapped(states)))
        for operand in self.given:
            segment.upload_operand(operand)
        program = Program()
        for op, stage in ops.ops:
            if isinstance(op, RunExperts):
                kind, slots = self._weights.experts[op.layer]
                launches = ExpertLaunches(space, op)
                lists = (copy_of(arena + np.array(slots)), allocate(8 * len(slots)), allocate(8 * launches.items))
                segment.launches += [launches.list_work(*lists), *launches.compute([kind]), launches.combine()]
            elif type(op) in LOWERINGS:
                segment.launches += lower(space, op)
            else:  # a table of the positions, which needs nothing from the card
                program.extend(host.lower([(op, stage)]))
                segment.upload_operand(dataflow.operands(op)[0])
        for operand in self._operands():
            segment.download_operand(operand)
        written = self._written
        packed = zeros(ops.tokens * written.token_bytes, np.uint8)
        if written.token_bytes:
            segment.launches.append(written.gather(space, segment.mapped(packed)))
        segment.finish(program)
        if written.token_bytes:
            scatter_kv(program, written.runs, written.element_bytes, packed, host.block_tables, host.positions)
        pool.run(program)

    def _operands(self) -> list[dataflow.Operand]:
        return list(dict.fromkeys(operand for op, _ in self._ops.ops for operand in dataflow.operands(op)))

    def differences(self, card: Card, pool: Pool) -> Iterator[str]:
        """The operands in which the card and the CPU end up differing."""
        cpu_kv, card_kv = self._kv.copy(), self._kv.copy()
        cpu_tables, card_tables = self._tables(cpu_kv.ctypes.data), self._tables(card_kv.ctypes.data)
        cpu_states, card_states = self._states.copy(), zeros(self._states.shape)
        card_states[:] = self._states
        self.expected = self._host(self._ops, cpu_tables)
        self.expected.state_addresses[:] = self._state_addresses(cpu_states.ctypes.data)
        pool.run(self.expected.program)
        found = self._host(OpList(self._ops.tokens, self._ops.outputs), card_tables)
        with Resources() as resources:
            self._run_on_card(card, pool, found, card_states, resources)
        for operand in self._operands():
            if not all(map(_same, found.arrays(operand), self.expected.arrays(operand))):
                yield getattr(operand, "name", "selection")
        if not _same(card_kv, cpu_kv):
            yield "KV state"
        if not _same(card_states, cpu_states):
            yield "recurrent state"
