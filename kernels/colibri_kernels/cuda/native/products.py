"""Matrix products. A block of threads multiplies one panel by one descriptor's activations.

A row's total must take its groups in order. With a thread for each row, a few experts would leave most of a GPU idle.
So all threads work out the factors of a K block of groups, and then a thread for each row adds them up.

No address or loop bound depends on a slot's bytes, so a torn expert gives wrong scratch and nothing worse.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from colibri_kernels.common.layout import GROUP, GROUP_BYTES, GROUP_SCALE_AT, LANES, PANEL
from colibri_kernels.cuda.abi import CODES, ENCODING_ID, MATRIX_WORDS, PRODUCT_THREADS, SCALE_COLUMNS, SCALES, SLOT
from colibri_kernels.cuda.native import weight_groups
from colibri_kernels.cuda.native.intrinsics import (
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
from colibri_kernels.cuda.native.weight_groups import NIBBLES, Factors
from colibri_kernels.quant.encodings import CudaKernel

K_BLOCK = 32  # groups
_GROUP_WORDS = GROUP_BYTES // 4
_ROW_PITCH = PANEL + 1  # so that neighbours in either direction lie in different banks of shared memory
_PLANE = K_BLOCK * _ROW_PITCH
_FACTOR_VALUES, _K_BLOCK_WORDS = 4 * _PLANE, K_BLOCK * _GROUP_WORDS
_MINUS_EIGHTS = 0xF8F8F8F8


@device
def _non_negative(count: int) -> int:
    """Show the compiler that a count isn't negative, which spares the checks in every division and index."""
    return count & 0xFFFFFF


@device
def _thread() -> int:
    return cuda.threadIdx.x & PRODUCT_THREADS - 1


@device
def _top_row() -> int:
    return _non_negative(cuda.blockIdx.y) * PANEL


def _in_order(group_factors: Callable[..., Factors], is_tiled: bool) -> Callable[..., None]:
    """Neighbouring threads read neighbouring bytes: rows of a tile, or else groups of a row."""

    @device
    def compute_factors(number: int, codes: int, rows: int, groups: int, first: int, x: Any, factors: Any) -> None:
        """Past the end, the last is done again. Without a branch, all of a thread's loads start together."""
        near, far = _thread() % 32, _thread() // 32 * 4 + number
        row, group = (near, far) if is_tiled else (far, near)
        real_row = _non_negative(min(_top_row() + row, rows - 1))
        real_group = _non_negative(min(group, groups - first - 1))
        a, b, c, d = group_factors(codes, groups, real_row, first + real_group, x, real_group * _GROUP_WORDS)
        place = group * _ROW_PITCH + row
        factors[place], factors[_PLANE + place] = a, b
        if not is_tiled:
            factors[2 * _PLANE + place], factors[3 * _PLANE + place] = c, d

    @device
    def product(codes: int, rows: int, groups: int, inputs: int, out: int, x: Any, factors: Any) -> None:
        thread = _thread()
        total = to_float(0)
        for k_block in range((groups + K_BLOCK - 1) // K_BLOCK):
            first = _non_negative(k_block) * K_BLOCK
            count = min(K_BLOCK, groups - first)
            for word in range(thread, count * _GROUP_WORDS, PRODUCT_THREADS):
                x[_non_negative(word)] = np.int32(np.uint32(read_word(inputs + first * GROUP_BYTES + 4 * word)))
            cuda.syncthreads()
            # Four groups for each thread fill the K block. The compiler would leave a loop over them rolled.
            compute_factors(0, codes, rows, groups, first, x, factors)
            compute_factors(1, codes, rows, groups, first, x, factors)
            compute_factors(2, codes, rows, groups, first, x, factors)
            compute_factors(3, codes, rows, groups, first, x, factors)
            cuda.syncthreads()
            if thread < PANEL:
                for group in range(count):
                    place = _non_negative(group) * _ROW_PITCH + thread
                    total = fma(factors[place], factors[_PLANE + place], total)
                    if not is_tiled:
                        total = fma(factors[2 * _PLANE + place], factors[3 * _PLANE + place], total)
        if thread < PANEL:
            write_f32(out + 4 * thread, total if _top_row() + thread < rows else to_float(0))

    return product


_int4_tiles = _in_order(weight_groups.int4_tiles, True)
_int8_tiles = _in_order(weight_groups.int8_tiles, True)
_q4_k = _in_order(weight_groups.q4_k, False)
_q6_k = _in_order(weight_groups.q6_k, False)


@device
def _add_eight(codes: int, scale: float, low: int, high: int, offset: int, total: float) -> float:
    even, odd = codes & NIBBLES, codes >> 4 & NIBBLES
    int_sum = dot4(pick_bytes(even, odd, 0x7362), high, dot4(pick_bytes(even, odd, 0x5140), low, offset))
    return fma(to_float(int_sum), scale, total)


@device
def _int4_rows(codes: int, scales: int, width: int, rows: int, columns: int, inputs: int, out: int, sums: Any) -> None:
    """A thread is one of the CPU's 16 lanes, for two rows. `width` columns share a scale."""
    thread = _thread()
    top = _top_row()
    upper = _non_negative(min(top + thread // LANES, rows - 1))
    lower = _non_negative(min(top + thread // LANES + PANEL // 2, rows - 1))
    upper_total = to_float(0)
    lower_total = to_float(0)
    row_scales = (columns + width - 1) // width
    for step in range((columns - thread % LANES * 8 + 8 * LANES - 1) // (8 * LANES)):
        column = (_non_negative(step) * LANES + thread % LANES) * 8
        group = inputs + column // GROUP * GROUP_BYTES
        place = np.uint32(column) // np.uint32(width)
        low = read_word(group + column % GROUP)
        high = read_word(group + column % GROUP + 4)
        offset = dot4(_MINUS_EIGHTS, high, dot4(_MINUS_EIGHTS, low, 0))
        x_scale = read_f32(group + GROUP_SCALE_AT)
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
    descriptors: int,
    descriptor_bytes: int,
    first: int,
    inputs: int,
    input_bytes: int,
    rows: int,
    columns: int,
    out: int,
) -> None:
    """Blocks run over descriptors, panels, and matrices from `first`, so that an expert's tokens share the cache."""
    x = cuda.shared.array(_K_BLOCK_WORDS, np.int32)  # the simulator tells shared arrays apart by their line
    factors = cuda.shared.array(_FACTOR_VALUES, np.float32)
    descriptor = descriptors + cuda.blockIdx.x * descriptor_bytes
    groups = (_non_negative(columns) + GROUP - 1) // GROUP
    matrix = descriptor + 8 * MATRIX_WORDS * (first + cuda.blockIdx.z)
    slot = read_i64(descriptor + 8 * SLOT)
    encoding = read_i64(matrix + 8 * ENCODING_ID)
    codes = slot + read_i64(matrix + 8 * CODES)
    inputs += cuda.blockIdx.x * input_bytes
    out += ((cuda.blockIdx.x * cuda.gridDim.z + cuda.blockIdx.z) * cuda.gridDim.y + cuda.blockIdx.y) * 4 * PANEL
    if encoding == CudaKernel.INT4_TILES:
        _int4_tiles(codes, rows, groups, inputs, out, x, factors)
    elif encoding == CudaKernel.INT8_TILES:
        _int8_tiles(codes, rows, groups, inputs, out, x, factors)
    elif encoding == CudaKernel.Q4_K:
        _q4_k(codes, rows, groups, inputs, out, x, factors)
    elif encoding == CudaKernel.Q6_K:
        _q6_k(codes, rows, groups, inputs, out, x, factors)
    else:  # CudaKernel.INT4_ROWS
        scales = slot + read_i64(matrix + 8 * SCALES)
        width = read_i64(matrix + 8 * SCALE_COLUMNS)
        _int4_rows(codes, scales, _non_negative(width), rows, _non_negative(columns), inputs, out, factors)
