"""Matrix products. A block of threads multiplies one panel by one order's activations.

A row's total must take its groups in order. With a thread for each row, a few experts would leave most of a GPU idle.
So all threads work out the factors of a stretch of groups, and then a thread for each row adds them up.

No address or loop bound depends on a slot's bytes, so a torn expert gives wrong scratch and nothing worse.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from colibri_kernels.common.layout import GROUP, GROUP_BYTES, GROUP_SCALE_AT, LANES, PANEL
from colibri_kernels.cuda.abi import (
    CODES,
    FORM,
    INT4_TILES,
    INT8_TILES,
    MATRIX_WORDS,
    PRODUCT_THREADS,
    Q4_K,
    Q6_K,
    SCALE_COLUMNS,
    SCALES,
    SLOT,
)
from colibri_kernels.cuda.native import cells
from colibri_kernels.cuda.native.cells import NIBBLES, Factors
from colibri_kernels.cuda.native.words import (
    add,
    device,
    dot4,
    fma,
    multiply,
    pick_bytes,
    read_f32,
    read_i64,
    read_word,
    to_float,
    write_f32,
)

STRETCH = 32  # groups
_GROUP_WORDS = GROUP_BYTES // 4
_ROW_PITCH = PANEL + 1  # so that neighbours in either direction lie in different banks of shared memory
_PLANE = STRETCH * _ROW_PITCH
_FACTOR_VALUES, _STRETCH_WORDS = 4 * _PLANE, STRETCH * _GROUP_WORDS
_MINUS_EIGHTS = 0xF8F8F8F8


@device
def _small(count: int) -> int:
    """Shows the compiler that it isn't negative, which spares the checks in every division and index."""
    return count & 0xFFFFFF


@device
def _thread() -> int:
    return cuda.threadIdx.x & PRODUCT_THREADS - 1


@device
def _top_row() -> int:
    return _small(cuda.blockIdx.y) * PANEL


def _in_order(cell: Callable[..., Factors], is_tiled: bool) -> Callable[..., None]:
    """Neighbouring threads read neighbouring bytes: rows of a tile, or else groups of a row."""

    @device
    def work_out(number: int, codes: int, rows: int, groups: int, first: int, x: Any, factors: Any) -> None:
        """Past the end, the last is done again. Without a branch, all of a thread's loads start together."""
        near, far = _thread() % 32, _thread() // 32 * 4 + number
        row, group = (near, far) if is_tiled else (far, near)
        real_row, real_group = _small(min(_top_row() + row, rows - 1)), _small(min(group, groups - first - 1))
        a, b, c, d = cell(codes, groups, real_row, first + real_group, x, real_group * _GROUP_WORDS)
        place = group * _ROW_PITCH + row
        factors[place], factors[_PLANE + place] = a, b
        if not is_tiled:
            factors[2 * _PLANE + place], factors[3 * _PLANE + place] = c, d

    @device
    def product(codes: int, rows: int, groups: int, inputs: int, out: int, x: Any, factors: Any) -> None:
        thread, total = _thread(), to_float(0)
        for stretch in range((groups + STRETCH - 1) // STRETCH):
            first = _small(stretch) * STRETCH
            count = min(STRETCH, groups - first)
            for word in range(thread, count * _GROUP_WORDS, PRODUCT_THREADS):
                x[_small(word)] = np.int32(np.uint32(read_word(inputs + first * GROUP_BYTES + 4 * word)))
            cuda.syncthreads()
            # Four cells for each thread fill the stretch. The compiler would leave a loop over them rolled.
            work_out(0, codes, rows, groups, first, x, factors)
            work_out(1, codes, rows, groups, first, x, factors)
            work_out(2, codes, rows, groups, first, x, factors)
            work_out(3, codes, rows, groups, first, x, factors)
            cuda.syncthreads()
            if thread < PANEL:
                for group in range(count):
                    place = _small(group) * _ROW_PITCH + thread
                    total = fma(factors[place], factors[_PLANE + place], total)
                    if not is_tiled:
                        total = fma(factors[2 * _PLANE + place], factors[3 * _PLANE + place], total)
        if thread < PANEL:
            write_f32(out + 4 * thread, total if _top_row() + thread < rows else to_float(0))

    return product


_int4_tiles, _int8_tiles = _in_order(cells.int4_tiles, True), _in_order(cells.int8_tiles, True)
_q4_k, _q6_k = _in_order(cells.q4_k, False), _in_order(cells.q6_k, False)


@device
def _add_eight(codes: int, scale: float, low: int, high: int, offset: int, total: float) -> float:
    even, odd = codes & NIBBLES, codes >> 4 & NIBBLES
    exact = dot4(pick_bytes(even, odd, 0x7362), high, dot4(pick_bytes(even, odd, 0x5140), low, offset))
    return fma(to_float(exact), scale, total)


@device
def _int4_rows(codes: int, scales: int, width: int, rows: int, columns: int, inputs: int, out: int, sums: Any) -> None:
    """A thread is one of the CPU's 16 lanes, for two rows. `width` columns share a scale."""
    thread, top = _thread(), _top_row()
    upper = _small(min(top + thread // LANES, rows - 1))
    lower = _small(min(top + thread // LANES + PANEL // 2, rows - 1))
    upper_total, lower_total, row_scales = to_float(0), to_float(0), (columns + width - 1) // width
    for step in range((columns - thread % LANES * 8 + 8 * LANES - 1) // (8 * LANES)):
        column = (_small(step) * LANES + thread % LANES) * 8
        group, place = inputs + column // GROUP * GROUP_BYTES, np.uint32(column) // np.uint32(width)
        low, high = read_word(group + column % GROUP), read_word(group + column % GROUP + 4)
        offset, x_scale = dot4(_MINUS_EIGHTS, high, dot4(_MINUS_EIGHTS, low, 0)), read_f32(group + GROUP_SCALE_AT)
        scale = multiply(read_f32(scales + 4 * (upper * row_scales + int(place))), x_scale)
        upper_total = _add_eight(
            read_word(codes + (upper * columns + column) // 2), scale, low, high, offset, upper_total
        )
        scale = multiply(read_f32(scales + 4 * (lower * row_scales + int(place))), x_scale)
        lower_total = _add_eight(
            read_word(codes + (lower * columns + column) // 2), scale, low, high, offset, lower_total
        )
    sums[thread], sums[PRODUCT_THREADS + thread] = upper_total, lower_total
    cuda.syncthreads()
    if thread < PANEL:
        for halving in range(1, 5):
            for lane in range(thread * LANES, thread * LANES + (LANES >> halving)):
                sums[lane] = add(sums[lane], sums[lane + (LANES >> halving)])
        write_f32(out + 4 * thread, sums[thread * LANES] if top + thread < rows else to_float(0))


def products(
    orders: int, order_bytes: int, first: int, inputs: int, input_bytes: int, rows: int, columns: int, out: int
) -> None:
    """Blocks run over orders, panels, and matrices from the `first`. So an expert's orders share the cache."""
    x = cuda.shared.array(_STRETCH_WORDS, np.int32)  # the simulator tells shared arrays apart by their line
    factors = cuda.shared.array(_FACTOR_VALUES, np.float32)
    order, groups = orders + cuda.blockIdx.x * order_bytes, (_small(columns) + GROUP - 1) // GROUP
    matrix, slot = order + 8 * MATRIX_WORDS * (first + cuda.blockIdx.z), read_i64(order + 8 * SLOT)
    form, codes = read_i64(matrix + 8 * FORM), slot + read_i64(matrix + 8 * CODES)
    inputs += cuda.blockIdx.x * input_bytes
    out += ((cuda.blockIdx.x * cuda.gridDim.z + cuda.blockIdx.z) * cuda.gridDim.y + cuda.blockIdx.y) * 4 * PANEL
    if form == INT4_TILES:
        _int4_tiles(codes, rows, groups, inputs, out, x, factors)
    elif form == INT8_TILES:
        _int8_tiles(codes, rows, groups, inputs, out, x, factors)
    elif form == Q4_K:
        _q4_k(codes, rows, groups, inputs, out, x, factors)
    elif form == Q6_K:
        _q6_k(codes, rows, groups, inputs, out, x, factors)
    else:
        scales, width = slot + read_i64(matrix + 8 * SCALES), read_i64(matrix + 8 * SCALE_COLUMNS)
        _int4_rows(codes, scales, _small(width), rows, _small(columns), inputs, out, factors)
