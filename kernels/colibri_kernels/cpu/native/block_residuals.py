"""The kernels of attention residuals. A work item is a token."""

from colibri_kernels.common.layout import LANES, Floats1D, Floats2D
from colibri_kernels.cpu.native.language import kernel
from colibri_kernels.cpu.native.maths import soft_capped
from colibri_kernels.cpu.native.memory import load, store
from colibri_kernels.cpu.native.pooling import reweigh
from colibri_kernels.cpu.native.simd import fma, lane_sum, splat


@kernel
def attend_to_blocks(
    start: int, stop: int, blocks: Floats2D, count: int, query: Floats1D, scale: float, out: Floats2D
) -> None:
    width = len(query)
    for token in range(start, stop):
        row, result = blocks[token], out[token]
        highest = exp_sum = splat(0.0)
        for block in range(count):
            first = block * width
            product = splat(0.0)
            for column in range(0, width, LANES):
                product = fma(load(query, column), load(row, first + column), product)
            highest, exp_sum, old, new = reweigh(highest, exp_sum, splat(lane_sum(product)) * splat(scale))
            for column in range(0, width, LANES):
                total = load(result, column) if first else splat(0.0)
                store(result, column, fma(total, old, load(row, first + column) * new))
        for column in range(0, width, LANES):
            store(result, column, load(result, column) / exp_sum)


@kernel
def gate_message(start: int, stop: int, x: Floats2D, message: Floats2D, gates: Floats2D, out: Floats2D) -> None:
    width = out.shape[1]
    for token in range(start, stop):
        for column in range(0, width, LANES):
            forget = soft_capped(load(gates[token], column), 1.0)
            gain = soft_capped(load(gates[token], width + column), 1.0)
            kept = (splat(1.0) - forget) * load(x[token], column)
            store(out[token], column, fma(gain, load(message[token], column), kept))
