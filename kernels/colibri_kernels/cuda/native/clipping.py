"""Limiting the length of each head's vector, and scaling it by its position."""

from numba import cuda

from colibri_kernels.common.constants import CLIP_EPS
from colibri_kernels.common.layout import LANES
from colibri_kernels.cuda.abi import WARP
from colibri_kernels.cuda.native.instructions import ONE, ZERO, add, divide, fma, multiply, square_root, where_less
from colibri_kernels.cuda.native.language import Floats, kernel
from colibri_kernels.cuda.native.maths import lane, lane_sum
from colibri_kernels.cuda.native.memory import at, block_x, block_y, floats_at, thread


def clip_heads(x: Floats, width: int, gains: Floats, dim: int, limit: float, scales: int, scales_width: int) -> None:
    """`block_x` is the token, and `block_y` the head. `scales` may be 0."""
    values, own = at(x, block_x() * width + block_y() * dim), at(gains, block_y() * dim)
    squares = ZERO
    for column in range(lane(), dim, LANES):
        gained = multiply(values[column], own[column])
        squares = fma(gained, gained, squares)
    factor = divide(limit, add(square_root(lane_sum(squares)), CLIP_EPS))
    factor = where_less(factor, 1.0, factor, 1.0)
    scale = floats_at(scales)[block_x() * scales_width] if scales else ONE
    cuda.syncthreads()
    for column in range(thread(), dim, WARP):
        values[column] = multiply(multiply(multiply(values[column], own[column]), factor), scale)


kernel(clip_heads, library="clipping")
