"""Lowering an op list for GPUs: which device runs each op, what must move between them, and each op's launches."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from colibri_kernels.cuda.abi import Launch
from colibri_kernels.cuda.launches import attention as attention_launches
from colibri_kernels.cuda.launches import block_residuals as block_launches
from colibri_kernels.cuda.launches import compressed as compressed_launches
from colibri_kernels.cuda.launches import dense as dense_launches
from colibri_kernels.cuda.launches import mixture as mixture_launches
from colibri_kernels.cuda.launches import recurrent as recurrent_launches
from colibri_kernels.cuda.launches import sparse as sparse_launches
from colibri_kernels.cuda.launches import streams as stream_launches
from colibri_kernels.cuda.tuning import RECURRENT_MIN_TOKENS
from colibri_kernels.cuda.workspace import Workspace
from colibri_kernels.ops import (
    OpList,
    Weight,
    attention,
    block_residuals,
    compressed,
    dataflow,
    dense,
    mixture,
    recurrent,
    sparse,
    streams,
)
from colibri_kernels.ops.dataflow import Operand
from colibri_kernels.ops.op_list import Op, Stage

Device = TypeVar("Device")

# These need only the positions. They stay on the CPU on purpose, since their sines and logarithms are the C library's.
_TABLES = attention.FillRopeTable | attention.FillLogScales

# An op that has no row here runs on the CPU. So does `PlaceImages`, whose rows lie in RAM.
LOWERINGS: dict[type, Callable[[Workspace, Any], list[Launch]]] = {
    dense.Embed: dense_launches.embed,
    dense.RmsNorm: dense_launches.rms_norm,
    dense.RmsNormInPlace: dense_launches.rms_norm_in_place,
    dense.LayerNormInPlace: dense_launches.layer_norm,
    dense.Matmul: dense_launches.matmul,
    dense.MatmulAdd: dense_launches.matmul_add,
    dense.GroupedMatmul: dense_launches.grouped_matmul,
    dense.Gate: dense_launches.gate,
    dense.Activate: dense_launches.activate,
    dense.ApplyGate: dense_launches.apply_gate,
    dense.Gather: dense_launches.gather,
    dense.Quantize: dense_launches.quantize,
    dense.Copy: dense_launches.copy,
    dense.Clear: dense_launches.clear,
    dense.SoftCap: dense_launches.soft_cap,
    dense.AddBias: dense_launches.add_bias,
    dense.AddScaled: dense_launches.add_scaled,
    attention.ClipHeads: attention_launches.clip_heads,
    attention.Rotate: attention_launches.rotate,
    attention.AppendKV: attention_launches.append,
    attention.Attend: attention_launches.attend,
    attention.AppendLatent: attention_launches.append_latent,
    attention.AbsorbKeys: attention_launches.absorb_keys,
    attention.AttendLatent: attention_launches.attend_latent,
    attention.ExpandValues: attention_launches.expand_values,
    attention.AppendIndexKeys: attention_launches.append_index_keys,
    attention.SelectPositions: attention_launches.select_positions,
    sparse.AppendRows: sparse_launches.append_rows,
    sparse.AverageRows: sparse_launches.average_rows,
    sparse.SelectGroups: sparse_launches.select_groups,
    sparse.AttendRows: sparse_launches.attend_rows,
    compressed.Compress: compressed_launches.compress,
    compressed.PoolRows: compressed_launches.pool_rows,
    compressed.AppendCompressed: compressed_launches.append,
    compressed.SelectCompressed: compressed_launches.select,
    compressed.AttendCompressed: compressed_launches.attend,
    recurrent.Convolve: recurrent_launches.convolve,
    recurrent.ShortConvolution: recurrent_launches.convolve,
    recurrent.ChannelDecays: recurrent_launches.channel_decays,
    recurrent.DeltaGates: recurrent_launches.delta_gates,
    recurrent.DeltaRule: recurrent_launches.delta_rule,
    streams.NormStreams: stream_launches.norm_streams,
    streams.Silu: stream_launches.silu,
    streams.MixStreams: stream_launches.mix_streams,
    streams.AddToStreams: stream_launches.add_to_streams,
    streams.GateByScore: stream_launches.gate_by_score,
    streams.GateStreams: stream_launches.gate_streams,
    streams.SumStreams: stream_launches.sum_streams,
    streams.RemixStreams: stream_launches.remix_streams,
    block_residuals.AttendToBlocks: block_launches.attend,
    block_residuals.GateMessage: block_launches.gate_message,
    mixture.RouteSoftmax: mixture_launches.route_softmax,
    mixture.RouteSigmoid: mixture_launches.route_sigmoid,
    mixture.RouteSqrtSoftplus: mixture_launches.route_sqrt_softplus,
    mixture.ScaleRouting: mixture_launches.scale_routing,
    mixture.AddExpertBiases: mixture_launches.add_expert_biases,
}


class PlacedOp(NamedTuple, Generic[Device]):
    op: Op
    stage: Stage
    device: Device | None  # None is the CPU
    uploads: list[Operand]  # to copy from RAM before it runs
    downloads: list[Operand]  # and to RAM afterwards


def lower(space: Workspace, op: Op) -> list[Launch]:
    """For any op that `partition` gives to a GPU but `RunExperts`, which has `ExpertLaunches`."""
    return LOWERINGS[type(op)](space, op)


def _devices(ops: Sequence[Op], tokens: int, device_of: Callable[[Weight], Device | None]) -> list[Device | None]:
    """An op runs where its weights lie. One that has none stays with the op before it."""
    devices: list[Device | None] = []
    current = None
    for op in ops:
        if weights := dataflow.weights(op):
            current = device_of(weights[0])
        if isinstance(op, recurrent.Convolve) and tokens < RECURRENT_MIN_TOKENS:
            current = None  # Its state is in RAM, so the ops up to the next product stay there.
        devices.append(current if type(op) in LOWERINGS or isinstance(op, mixture.RunExperts) else None)
    # A norm goes with the product that it feeds, so that only the residual moves.
    for index in range(len(ops) - 1):
        if isinstance(ops[index], dense.RmsNorm | streams.NormStreams) and dataflow.weights(ops[index + 1]):
            devices[index] = devices[index + 1]
    return devices


def partition(
    op_list: OpList, device_of: Callable[[Weight], Device | None], results: Sequence[Operand]
) -> list[PlacedOp[Device]]:
    """Spread a pass over devices. Operands go from one to another through RAM, where `results` end up too."""
    # Filled first, the tables cost no hand-off.
    staged = sorted(op_list.ops, key=lambda each: not isinstance(each[0], _TABLES))
    devices = _devices([op for op, _ in staged], op_list.tokens, device_of)
    placed = [PlacedOp(op, stage, device, [], []) for (op, stage), device in zip(staged, devices, strict=True)]
    last_users: dict[Operand, PlacedOp[Device]] = {}

    def bring_to_ram(operand: Operand) -> None:
        if operand in last_users and last_users[operand].device is not None:
            last_users[operand].downloads.append(operand)

    for each in placed:
        for operand in dict.fromkeys(dataflow.inputs(each.op)):
            holder = last_users[operand].device if operand in last_users else None
            if holder is not each.device:
                bring_to_ram(operand)
                if each.device is not None:
                    each.uploads.append(operand)
        last_users |= dict.fromkeys(dataflow.operands(each.op), each)
    for operand in results:
        bring_to_ram(operand)
    return placed
