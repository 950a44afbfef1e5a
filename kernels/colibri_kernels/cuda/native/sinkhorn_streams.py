"""The kernels of manifold-constrained hyper-connections (mHC). `block_x` is the token."""

from numba import cuda

from colibri_kernels.common.constants import NO_SCORE
from colibri_kernels.common.layout import MAX_STREAMS
from colibri_kernels.cuda.abi import WARP
from colibri_kernels.cuda.native.instructions import ZERO, add, divide, fma, multiply, subtract
from colibri_kernels.cuda.native.language import Floats, device, kernel
from colibri_kernels.cuda.native.maths import exp, lane, lane_max, lane_sum, sigmoid
from colibri_kernels.cuda.native.memory import at, block_x, shared_floats, thread
from colibri_kernels.cuda.native.rows import own_column
from colibri_kernels.cuda.tuning import ROW_THREADS

_MATRIX_VALUES = MAX_STREAMS * WARP
_STREAM_VALUES = MAX_STREAMS * ROW_THREADS


@device
def _sinkhorn(column: Floats, streams: int, iterations: int, eps: float) -> None:
    """Each thread of a half warp has one column of the matrix, whose values lie a warp apart."""
    for iteration in range(iterations):
        column_sum = ZERO
        for stream in range(streams):
            share = column[stream * WARP]
            if iteration:
                share = divide(share, add(lane_sum(share), eps))
            column[stream * WARP] = share
            column_sum = add(column_sum, share)
        for stream in range(streams):
            column[stream * WARP] = divide(column[stream * WARP], add(column_sum, eps))


def gate_streams(
    x: Floats, width: int, streams: int, scales: Floats, biases: Floats, count: int, iterations: int, eps: float
) -> None:
    """A warp takes a token, and only its first half writes."""
    column = at(shared_floats(_MATRIX_VALUES), thread())
    row = at(x, block_x() * width)
    for stream in range(streams if count > streams else 0):
        index = (2 + stream) * streams + min(lane(), streams - 1)
        logit = fma(row[index], scales[index], biases[index]) if lane() < streams else add(NO_SCORE, ZERO)
        share = exp(subtract(logit, lane_max(logit)))
        share = add(divide(share, lane_sum(share)), eps)
        column[stream * WARP] = share if lane() < streams else ZERO
    if count > streams:
        _sinkhorn(column, streams, iterations, eps)
    cuda.syncthreads()
    if thread() < streams:
        row[thread()] = add(sigmoid(fma(row[thread()], scales[thread()], biases[thread()])), eps)
        if count > streams:
            index = streams + thread()
            row[index] = multiply(2.0, sigmoid(fma(row[index], scales[index], biases[index])))
            for stream in range(streams):
                row[(2 + stream) * streams + thread()] = column[stream * WARP]


def sum_streams(
    x: Floats, x_width: int, gates: Floats, gates_width: int, streams: int, dim: int, out: Floats, width: int
) -> None:
    column = own_column()
    if column < dim:
        total = ZERO
        for stream in range(streams):
            total = fma(gates[block_x() * gates_width + stream], x[block_x() * x_width + stream * dim + column], total)
        out[block_x() * width + column] = total


def remix_streams(
    x: Floats, x_width: int, all_gates: Floats, gates_width: int, streams: int, dim: int, total: Floats, width: int
) -> None:
    before = at(shared_floats(_STREAM_VALUES), thread())
    column = own_column()
    if column < dim:
        gates, own = at(all_gates, block_x() * gates_width), at(total, block_x() * width + column)
        for stream in range(streams):
            before[stream * ROW_THREADS] = own[stream * dim]
        for stream in range(streams):
            mixed = multiply(gates[streams + stream], x[block_x() * x_width + column])
            for source in range(streams):
                mixed = fma(gates[(2 + source) * streams + stream], before[source * ROW_THREADS], mixed)
            own[stream * dim] = mixed


for _function in (gate_streams, sum_streams, remix_streams):
    kernel(_function, library="streams")
