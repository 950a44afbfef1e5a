"""Lowering an op list for the CPU: buffers become arrays, and ops become the steps of a program."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from colibri_kernels import KernelError
from colibri_kernels.common.layout import ATTENTION, OTHER, Floats2D, Ints1D, Ints2D, activation_width, padded, zeros
from colibri_kernels.cpu import steps
from colibri_kernels.cpu.program import Program
from colibri_kernels.cpu.steps import attention as attention_steps
from colibri_kernels.cpu.steps import block_residuals as block_steps
from colibri_kernels.cpu.steps import compressed as compressed_steps
from colibri_kernels.cpu.steps import encoder as encoder_steps
from colibri_kernels.cpu.steps import recurrent as recurrent_steps
from colibri_kernels.cpu.steps import streams as stream_steps
from colibri_kernels.cpu.steps.attention import CachedRows, KVLocation, Selector
from colibri_kernels.cpu.steps.mixture import ExpertInputs, Mixture, RoutingArrays
from colibri_kernels.ops import (
    Buffer,
    OpList,
    Weight,
    attention,
    block_residuals,
    compressed,
    dense,
    encoder,
    mixture,
    recurrent,
    sparse,
    streams,
)
from colibri_kernels.ops.dataflow import Operand
from colibri_kernels.ops.op_list import Op, Stage

T = TypeVar("T")

_TIMERS = {"attention": ATTENTION, "other": OTHER}


class LoweredHint(NamedTuple):
    layer: int
    program: Program
    predicted: Ints2D  # each token's experts, which the program writes
    is_exact: bool


# Adds the steps that compute a layer's routed experts. Only the client knows where their weights are.
AddExpertSteps = Callable[[Program, int, Mixture, ExpertInputs, LoweredHint | None], None]


class Lowering:
    """The program of one op list, with the arrays that it works on. Fill in the inputs before each run."""

    def __init__(self, op_list: OpList, weights_address: int, kv_splits: int, add_expert_steps: AddExpertSteps) -> None:
        """If `kv_splits` isn't 0, attention computes that many splits in parallel, and no token may lie past them."""
        self._tokens = op_list.tokens
        self._weights_address = weights_address
        self._kv_splits = kv_splits
        self._add_expert_steps = add_expert_steps
        self._scratch: dict[Hashable, Any] = {}
        self.rows = np.arange(op_list.tokens)
        self.inputs = zeros(3 * op_list.tokens + op_list.outputs, np.int64)  # in one piece, for a GPU to copy
        # A token's last position is the farthest that it sees, in attention that isn't causal.
        self.token_ids, self.positions, self.last_positions = self.inputs[: 3 * op_list.tokens].reshape(3, -1)
        self.output_rows = self.inputs[3 * op_list.tokens :]
        self.block_tables = np.zeros(op_list.tokens, np.int64)  # for each token, the address of its sequence's
        # For each token, the addresses of its sequence's recurrent state before it, and after it.
        self.state_addresses = np.zeros((2, op_list.tokens), np.int64)
        self.state_sources, self.state_targets = self.state_addresses
        self.token_types = np.zeros(op_list.tokens, np.int64)  # for an encoder
        # These two are there only if an op reads them.
        self.image_rows: Ints1D | None = None  # the address of each token's embedding, or 0 if it is text
        self.positions_by_axis: dict[int, Ints2D] = {}  # for each shift, those of the token that lies so far ahead
        self.program = self.lower(op_list.ops)

    def array(self, buffer: Buffer) -> Floats2D:
        return self._shared(buffer, lambda: zeros((buffer.rows, buffer.width)))

    def _optional(self, buffer: Buffer | None) -> Floats2D:
        return steps.NO_ROWS if buffer is None else self.array(buffer)

    def arrays(self, operand: Operand) -> list[np.ndarray[Any, Any]]:
        """A routing has its experts, and then its weights."""
        if isinstance(operand, Buffer):
            return [self.array(operand)]
        if isinstance(operand, attention.Selection):
            return [self._selector(operand).positions]
        return [self._routing(operand).experts, self._routing(operand).weights]

    def mixture_of(self, op: mixture.RunExperts) -> Mixture:
        return self._shared((op.shape, op.routing), lambda: Mixture(self._routing(op.routing), op.shape))

    def inputs_of(self, op: mixture.RunExperts) -> ExpertInputs:
        return ExpertInputs(self.array(op.x), op.biases, self.output_rows if op.only_outputs else None)

    def hint_of(self, op: mixture.RunExperts) -> LoweredHint | None:
        if op.hint is None:
            return None
        predicted = self._routing(op.hint.routing).experts
        return LoweredHint(op.hint.layer, self.lower(op.hint.ops.ops), predicted, op.hint.is_exact)

    @property
    def scratch_bytes(self) -> int:
        total = 0
        for value in self._scratch.values():
            # A value is an array, or an object whose attributes may be arrays.
            parts = vars(value).values() if hasattr(value, "__dict__") else [value]
            total += sum(part.nbytes for part in parts if isinstance(part, np.ndarray))
        return total

    def _shared(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._scratch:
            self._scratch[key] = make()
        return cast("T", self._scratch[key])

    def _matrix(self, weight: Weight) -> steps.Matrix:
        return steps.Matrix.of(weight, self._weights_address)

    def _location(self, region: attention.KVRegion) -> KVLocation:
        return KVLocation(region.encoding, self.block_tables, self.positions, region.offset)

    def _state(self, offset: int) -> recurrent_steps.StateLocation:
        return recurrent_steps.StateLocation(self.state_sources, self.state_targets, offset)

    def _partials(self, heads: int, dim: int) -> Floats2D:
        queries = self._tokens * heads
        return self._shared(
            ("partials", heads, dim), lambda: attention_steps.partials_for(self._kv_splits, queries, dim)
        )

    def _selector(self, selection: attention.Selection) -> Selector:
        return self._shared(selection, lambda: Selector(self._tokens, *selection))

    def _routing(self, routing: mixture.Routing) -> RoutingArrays:
        return self._shared(routing, lambda: RoutingArrays(self._tokens, routing.top_k))

    def lower(self, ops: Sequence[tuple[Op, Stage]]) -> Program:
        """Another program over the same arrays."""
        program = Program()
        kinds = (
            self._dense,
            self._attention,
            self._sparse,
            self._compressed,
            self._recurrent,
            self._streams,
            self._block_residuals,
            self._mixture,
            self._encoder,
        )
        for op, stage in ops:
            with program.timed_as(_TIMERS[stage]):
                if not any(lower(program, op) for lower in kinds):
                    raise KernelError(f"the op {type(op).__name__} has no lowering for the CPU")
        return program

    def _dense(self, program: Program, op: Op) -> bool:
        """Like those for the other kinds, it returns false for an op that is not of its kind."""
        array = self.array
        match op:
            case dense.Embed():
                steps.embed(program, self._matrix(op.table), self.token_ids, op.scale, array(op.out))
            case dense.PlaceImages():
                self.image_rows = np.zeros(self._tokens, np.int64)
                steps.replace_rows(program, self.image_rows, op.columns, array(op.x))
            case dense.RmsNorm():
                rows = self.output_rows if op.only_outputs else self.rows
                steps.rms_norm(program, array(op.x), rows, op.weight, op.eps, array(op.out))
            case dense.RmsNormInPlace():
                steps.norm_slices(program, array(op.x), op.first, op.slices * len(op.weight), op.weight, op.eps)
            case dense.LayerNormInPlace():
                steps.layer_norm(program, array(op.x), op.weight, op.bias, op.eps)
            case dense.Matmul():
                steps.linear(program, [self._matrix(weight) for weight in op.weights], array(op.x), array(op.out))
            case dense.MatmulAdd():
                products = array(op.total._replace(name="projected"))
                steps.linear(program, [self._matrix(op.weight)], array(op.x), products)
                steps.add_scaled(program, products, op.scale, array(op.total))
            case dense.GroupedMatmul():
                steps.grouped_linear(program, self._matrix(op.weight), array(op.x), array(op.parts), array(op.out))
            case dense.Gate():
                steps.gate(program, array(op.gate_and_up), op.columns, op.activation, array(op.out))
            case dense.Activate():
                steps.activate(program, array(op.x), op.columns, op.activation, array(op.out))
            case dense.ApplyGate():
                steps.apply_gate(program, array(op.x), array(op.gates), op.columns, op.is_silu)
            case dense.Gather():
                steps.gather(program, array(op.x), op.columns, array(op.out))
            case dense.Quantize():
                steps.quantize(program, array(op.x), op.columns)
            case dense.Copy():
                steps.copy(program, array(op.x), op.columns, array(op.out), op.first, op.scale)
            case dense.Clear():
                steps.clear(program, array(op.x))
            case dense.SoftCap():
                steps.soft_cap(program, array(op.x), op.cap)
            case dense.AddBias():
                steps.add_bias(program, op.bias, array(op.x))
            case dense.AddScaled():
                steps.add_scaled(program, array(op.x), op.scale, array(op.total))
            case _:
                return False
        return True

    def _attention(self, program: Program, op: Op) -> bool:
        array = self.array
        match op:
            case attention.FillRopeTable():
                self._fill_rope_table(program, op)
            case attention.Rotate():
                table = array(op.table)
                attention_steps.rotate(program, array(op.x), op.first, op.heads, op.stride, table, op.is_interleaved)
            case attention.FillLogScales():
                attention_steps.fill_log_scales(program, self.positions, op.floor, op.alpha, array(op.out))
            case attention.ClipHeads():
                attention_steps.clip_heads(program, array(op.x), op.gains, op.limit, self._optional(op.scales))
            case attention.AppendKV():
                table = array(op.table or Buffer("no RoPE", self._tokens, 0))
                attention_steps.append(
                    program, array(op.qkv), table, op.heads, self._location(op.kv), op.is_interleaved
                )
            case attention.Attend():
                self._attend(program, op)
            case attention.AppendLatent():
                attention_steps.append_latent(program, array(op.latents), op.heads, self._location(op.kv))
            case attention.AbsorbKeys():
                self._absorb_keys(program, op)
            case attention.AttendLatent():
                self._attend_latent(program, op)
            case attention.ExpandValues():
                attention_steps.expand(program, self._matrix(op.weight), array(op.latents), op.heads, array(op.out))
            case attention.AppendIndexKeys():
                attention_steps.append_index(program, array(op.keys), op.dim, self._location(op.kv))
            case attention.SelectPositions():
                location = self._location(op.kv)
                self._selector(op.out).choose(program, array(op.queries), array(op.head_weights), op.heads, location)
            case _:
                return False
        return True

    def _fill_rope_table(self, program: Program, op: attention.FillRopeTable) -> None:
        table = (op.frequencies, op.gain, self.array(op.out))
        if op.axes is None:
            attention_steps.fill_rope_table(program, self.positions, *table, op.shift)
        else:
            positions = self.positions_by_axis.setdefault(op.shift, np.zeros((self._tokens, attention.AXES), np.int64))
            attention_steps.fill_rope_table_by_axis(program, positions, op.axes, *table)

    def _selected(self, selection: attention.Selection | None) -> Ints2D | None:
        return self._selector(selection).positions if selection else None

    def _attend(self, program: Program, op: attention.Attend) -> None:
        sinks = op.sinks.reshape(1, -1) if isinstance(op.sinks, np.ndarray) else self._optional(op.sinks)
        relative_table = steps.NO_ROWS if op.relative_table is None else op.relative_table
        attention_steps.attend(
            program,
            *(self.array(op.qkv), op.heads, self._location(op.kv), op.window, op.scale),
            *(steps.NO_ROWS if op.sees_ahead else self._partials(op.heads.queries, op.heads.dim), self.array(op.out)),
            *(sinks, self._optional(op.relative_states), relative_table),
            self.last_positions if op.sees_ahead else None,
        )

    def _attend_latent(self, program: Program, op: attention.AttendLatent) -> None:
        attention_steps.attend_latent(
            program,
            *(self.array(op.queries), op.heads, self._location(op.kv), self._selected(op.selection), op.scale),
            *(self._partials(op.heads.queries, op.heads.rank), self.array(op.out)),
            op.selection.group if op.selection else 1,
        )

    def _absorb_keys(self, program: Program, op: attention.AbsorbKeys) -> None:
        matrix = self._matrix(op.weight)
        queries = self.array(op.queries)
        if op.is_transposed:
            parts = self.array(Buffer(f"unrotated queries of {op.heads}", op.out.rows, activation_width(op.heads.nope)))
            attention_steps.absorb_transposed(program, matrix, queries, op.heads, parts, self.array(op.out))
        else:
            attention_steps.absorb(program, matrix, queries, op.heads, self.array(op.out))

    def _sparse(self, program: Program, op: Op) -> bool:
        array = self.array
        match op:
            case sparse.AppendRows():
                location = self._location(op.kv)
                attention_steps.append_rows(program, array(op.x), op.first, op.heads, op.dim, op.group, location)
            case sparse.AverageRows():
                attention_steps.average_rows(program, op.group, self._location(op.kv), array(op.out))
            case sparse.SelectGroups():
                self._selector(op.out).choose_groups(program, array(op.queries), op.heads, self._location(op.kv))
            case sparse.AttendRows():
                heads, kv_heads, dim = op.heads
                cache = CachedRows(self._location(op.values), op.keys.offset, kv_heads, padded(dim), dim)
                selection = (self._selector(op.selection).positions, op.selection.group)
                results = (self._partials(heads, dim), array(op.out))
                attention_steps.attend_rows(program, array(op.queries), heads, cache, *selection, op.scale, *results)
            case _:
                return False
        return True

    def _compressed(self, program: Program, op: Op) -> bool:
        array = self.array
        match op:
            case compressed.Compress():
                inputs = (array(op.x), op.dim, op.biases, op.overlaps, self.positions)
                compressed_steps.compress(program, *inputs, self._state(op.state_offset), array(op.out))
            case compressed.PoolRows():
                compressed_steps.pool_rows(
                    program, op.biases, self._location(op.values), op.gates.offset, array(op.out)
                )
            case compressed.AppendCompressed():
                compressed_steps.append(program, array(op.x), op.dim, op.ratio, self._location(op.kv))
            case compressed.SelectCompressed():
                scoring = (array(op.queries), array(op.head_weights), op.heads, self._location(op.kv))
                self._selector(op.out).choose_compressed(program, *scoring)
            case compressed.AttendCompressed():
                compressed_steps.attend(
                    program,
                    *(array(op.queries), op.heads, self._location(op.recent), op.window),
                    *(op.compressed.offset, op.ratio, self._selected(op.selection)),
                    *(op.sinks, op.scale, array(op.out)),
                )
            case _:
                return False
        return True

    def _block_residuals(self, program: Program, op: Op) -> bool:
        array = self.array
        match op:
            case block_residuals.AttendToBlocks():
                block_steps.attend(program, array(op.blocks), op.used, op.query, op.scale, array(op.out))
            case block_residuals.GateMessage():
                block_steps.gate_message(program, array(op.x), array(op.message), array(op.gates), array(op.out))
            case _:
                return False
        return True

    def _streams(self, program: Program, op: Op) -> bool:
        array = self.array
        match op:
            case streams.NormStreams():
                rows = self.output_rows if op.only_outputs else self.rows
                stream_steps.norm(program, array(op.x), rows, op.streams, op.weight, op.eps, array(op.out))
            case streams.Silu():
                stream_steps.silu(program, array(op.x), op.columns, op.divisor, array(op.out))
            case streams.MixStreams():
                stream_steps.mix(program, array(op.x), array(op.gates), op.streams, op.dim, array(op.out))
            case streams.AddToStreams():
                stream_steps.add(program, array(op.x), array(op.gates), op.first, op.streams, op.dim, array(op.total))
            case streams.GateByScore():
                inputs = (array(op.queries), array(op.keys), array(op.values))
                stream_steps.gate_by_score(program, *inputs, op.streams, op.dim, array(op.out))
            case streams.GateStreams():
                stream_steps.gate(program, array(op.x), op.streams, op.scales, op.biases, op.iterations, op.eps)
            case streams.SumStreams():
                stream_steps.weighted_sum(program, array(op.x), array(op.gates), op.streams, op.dim, array(op.out))
            case streams.RemixStreams():
                stream_steps.remix(program, array(op.x), array(op.gates), op.streams, op.dim, array(op.total))
            case _:
                return False
        return True

    def _recurrent(self, program: Program, op: Op) -> bool:
        array = self.array
        match op:
            case recurrent.Convolve():
                recurrent_steps.convolve(program, array(op.x), op.taps, self._state(op.state_offset), array(op.out))
            case recurrent.ShortConvolution():
                taps = (op.taps, self._optional(op.token_taps))
                recurrent_steps.short_convolution(
                    program, array(op.x), *taps, self._state(op.state_offset), array(op.out)
                )
            case recurrent.ChannelDecays():
                recurrent_steps.channel_decays(program, array(op.x), op.rates, op.biases, op.bound)
            case recurrent.DeltaGates():
                recurrent_steps.delta_gates(program, array(op.x), op.rates, op.biases)
            case recurrent.DeltaRule():
                inputs = (array(op.qkv), array(op.gates), op.heads, op.key_heads)
                state = self._state(op.state_offset)
                recurrent_steps.delta_rule(program, *inputs, state, array(op.out), self._optional(op.decays))
            case _:
                return False
        return True

    def _encoder(self, program: Program, op: Op) -> bool:
        array = self.array
        match op:
            case encoder.EmbedPositions():
                steps.embed(program, self._matrix(op.table), self.positions, 1.0, array(op.out))
            case encoder.EmbedTokenTypes():
                steps.embed(program, self._matrix(op.table), self.token_types, 1.0, array(op.out))
            case encoder.AttendBidirectional():
                location = self._location(op.kv)
                encoder_steps.attend_bidirectional(
                    program, array(op.qkv), op.heads, location, self.last_positions, op.scale, array(op.out)
                )
            case encoder.Gelu():
                encoder_steps.gelu(program, array(op.x), op.columns, array(op.out))
            case _:
                return False
        return True

    def _mixture(self, program: Program, op: Op) -> bool:
        match op:
            case mixture.RouteSoftmax():
                self._routing(op.out).top_k_softmax(program, self.array(op.logits), op.experts)
                if not op.renormalise:
                    self._routing(op.out).softmax_over_all(program, self.array(op.logits), op.experts)
            case mixture.RouteSigmoid():
                logits = self.array(op.logits)
                self._routing(op.out).top_k_sigmoid(program, logits, op.bias, op.groups, op.kept_groups, op.renormalise)
            case mixture.RouteSqrtSoftplus():
                logits = self.array(op.logits)
                self._routing(op.out).top_k_sqrt_softplus(program, logits, op.bias, op.table, self.token_ids)
            case mixture.ScaleRouting():
                self._routing(op.routing).scale_weights(program, op.scales)
            case mixture.AddExpertBiases():
                self._routing(op.routing).add_biases(program, op.biases, op.scale, self.array(op.total))
            case mixture.RunExperts():
                self._run_experts(program, op)
            case _:
                return False
        return True

    def _run_experts(self, program: Program, op: mixture.RunExperts) -> None:
        scratch = self.mixture_of(op)
        self._add_expert_steps(program, op.layer, scratch, self.inputs_of(op), self.hint_of(op))
        scratch.combine(program, op.scale, self.array(op.total))
