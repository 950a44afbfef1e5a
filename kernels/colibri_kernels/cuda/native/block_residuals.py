"""The kernels of attention residuals. `block_x` is the token, and a thread has one column."""

from colibri_kernels.common.layout import LANES
from colibri_kernels.cuda.native.instructions import ZERO, divide, fma, multiply, subtract
from colibri_kernels.cuda.native.language import Floats, kernel
from colibri_kernels.cuda.native.maths import lane, lane_sum, soft_capped
from colibri_kernels.cuda.native.memory import at, block_x
from colibri_kernels.cuda.native.pooling import pool
from colibri_kernels.cuda.native.rows import own_column


def attend_to_blocks(
    blocks: Floats, blocks_width: int, count: int, query: Floats, scale: float, out: Floats, width: int
) -> None:
    """Every half warp works the scores out for itself, which spares a barrier."""
    column = min(own_column(), width - 1)
    mean = (ZERO, ZERO, ZERO)
    for number in range(count):
        block = at(blocks, block_x() * blocks_width + number * width)
        product = ZERO
        for index in range(lane(), width, LANES):
            product = fma(query[index], block[index], product)
        mean = pool(mean, multiply(lane_sum(product), scale), block[column])
    if own_column() < width:
        out[block_x() * width + column] = divide(mean[2], mean[1])


def gate_message(x: Floats, message: Floats, gates: Floats, out: Floats, width: int) -> None:
    if own_column() < width:
        index = block_x() * width + own_column()
        forget = soft_capped(gates[block_x() * width + index], 1.0)
        gain = soft_capped(gates[(block_x() + 1) * width + index], 1.0)
        out[index] = fma(gain, message[index], multiply(subtract(1.0, forget), x[index]))


for _function in (attend_to_blocks, gate_message):
    kernel(_function, library="block_residuals")
