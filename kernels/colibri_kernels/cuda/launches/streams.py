"""The launches of hyper-connections."""

from colibri_kernels.common.layout import padded
from colibri_kernels.cuda.abi import WARP, Launch
from colibri_kernels.cuda.launches.dense import by_column, quantize
from colibri_kernels.cuda.launches.products import rows_of
from colibri_kernels.cuda.tuning import ROW_THREADS
from colibri_kernels.cuda.workspace import Workspace
from colibri_kernels.ops import dense, streams

_LIBRARY = "streams"


def norm_streams(space: Workspace, op: streams.NormStreams) -> list[Launch]:
    rows = space.output_rows if op.only_outputs else space.rows
    norm = (space.constant(op.weight), len(op.weight) // op.streams, op.eps)
    arguments = (*rows_of(space, op.x), rows, *norm, *rows_of(space, op.out))
    launch = Launch("norm_streams", (op.out.rows, op.streams, 1), ROW_THREADS, arguments, _LIBRARY)
    return [launch, *quantize(space, dense.Quantize(op.out, len(op.weight)))]


def silu(space: Workspace, op: streams.Silu) -> list[Launch]:
    arguments = (*rows_of(space, op.x), op.columns, op.divisor, *rows_of(space, op.out))
    return [by_column("silu_rows", op.x.rows, padded(op.columns), *arguments, library=_LIBRARY)]


def mix_streams(space: Workspace, op: streams.MixStreams) -> list[Launch]:
    arguments = (*rows_of(space, op.x), *rows_of(space, op.gates), op.streams, op.dim, *rows_of(space, op.out))
    return [by_column("mix_streams", op.x.rows, padded(op.dim), *arguments, library=_LIBRARY)]


def add_to_streams(space: Workspace, op: streams.AddToStreams) -> list[Launch]:
    gates = (space.address(op.gates) + 4 * op.first, op.gates.width)
    arguments = (*rows_of(space, op.x), *gates, op.streams, op.dim, *rows_of(space, op.total))
    return [by_column("add_to_streams", op.x.rows, op.dim, *arguments, library=_LIBRARY)]


def gate_by_score(space: Workspace, op: streams.GateByScore) -> list[Launch]:
    inputs = (space.address(op.queries), *rows_of(space, op.keys), *rows_of(space, op.values))
    arguments = (*inputs, op.dim, *rows_of(space, op.out))
    return [Launch("gate_by_score", (op.out.rows, op.streams, 1), ROW_THREADS, arguments, _LIBRARY)]


def gate_streams(space: Workspace, op: streams.GateStreams) -> list[Launch]:
    logits = (space.constant(op.scales), space.constant(op.biases), len(op.biases))
    arguments = (*rows_of(space, op.x), op.streams, *logits, op.iterations, op.eps)
    return [Launch("gate_streams", (op.x.rows, 1, 1), WARP, arguments, _LIBRARY)]


def sum_streams(space: Workspace, op: streams.SumStreams) -> list[Launch]:
    arguments = (*rows_of(space, op.x), *rows_of(space, op.gates), op.streams, op.dim, *rows_of(space, op.out))
    return [by_column("sum_streams", op.x.rows, op.dim, *arguments, library=_LIBRARY)]


def remix_streams(space: Workspace, op: streams.RemixStreams) -> list[Launch]:
    arguments = (*rows_of(space, op.x), *rows_of(space, op.gates), op.streams, op.dim, *rows_of(space, op.total))
    return [by_column("remix_streams", op.x.rows, op.dim, *arguments, library=_LIBRARY)]
