"""The loops that GGUF's quantisation types, FP4 and pack-quantized int4 share.

A K block (256 columns) of a panel is unpacked once, and then multiplied by every token. One token alone is
`single_token.py`'s.
"""

from colibri_kernels.common.layout import (
    ADDRESS,
    COLUMNS,
    DENOMINATOR,
    GROUP,
    GROUP_BYTES,
    GROUP_HALF_OFFSET_AT,
    GROUP_OFFSET_AT,
    GROUP_SCALE_AT,
    HAS_DENOMINATOR,
    LANES,
    MATRIX_WORDS,
    PANEL,
    ROWS,
    SCALES,
    TENSOR_SCALE,
    TENSOR_SCALE_POWER,
    Ints1D,
)
from colibri_kernels.cpu.native.bits import widener
from colibri_kernels.cpu.native.language import BACKEND, Floats, Ints, helper, routine
from colibri_kernels.cpu.native.memory import address_of, copy_bytes, int_scratch, ints_at
from colibri_kernels.cpu.native.pairs import MULTIPLIES_PAIRS, add_pairs, pair_codes
from colibri_kernels.cpu.native.simd import (
    PREFETCH_BYTES,
    float_registers,
    fma,
    in_order,
    int_registers,
    integer_dot,
    prefetch,
    read_bytes,
    read_f32,
    repeat_f32,
    repeat_i32,
    repeat_int,
    splat,
    subtract,
    times,
    to_floats,
    write_f32,
)
from colibri_kernels.cpu.native.single_token import FUSED_ROWS, accumulator, gains_by_fusing
from colibri_kernels.cpu.native.strips import WINDOW_BYTES
from colibri_kernels.cpu.native.unpacking import (
    K_BLOCK,
    MINIMUMS_AT,
    SCALES_AT,
    STEP_BYTES,
    UNPACKED_BYTES,
    code_bias,
    scale_unpacker,
    steps_in_16_bits,
    unpacker,
)
from colibri_kernels.quant.blocks import QuantFormat
from colibri_kernels.quant.encodings import encodings_in

BLOCK_STRIPS, BLOCK_TOKENS = BACKEND.product_strips, BACKEND.product_tokens
_K_BLOCK_WORDS = K_BLOCK // GROUP * UNPACKED_BYTES // 8
_STRIP_BYTES = 4 * LANES
_OFFSETS = PANEL + LANES - FUSED_ROWS  # a strip lists 16 rows, even if it uses fewer
# The next panel is prefetched a few lines at a time, since a burst stalls the core. So many tokens share that between
# them. With fewer, the unpacking does the first half.
_SHARING_TOKENS = 16
_LONGEST_RUN = 2  # whose codes stay in registers beside the sums of all tokens
_TAIL_WORDS = PANEL * WINDOW_BYTES // 8

# A format's traits are its `steps_in_16_bits`, its bias divided by 8, its sub-block's size, and whether it has
# minimums. They are passed as constants, which fold away, so Numba types these loops once and not for each format.
Traits = tuple[int, int, int, bool]
Ahead = tuple[int, int]  # where to prefetch, and how many bytes with each group
_begin_unsigned, _add_unsigned, _end_unsigned = integer_dot("unsigned")
_begin_byte, _add_byte, _ = integer_dot("byte")
_read_codes = widener(STEP_BYTES, [0, 8, 16, 24], bits=8, flip=0)


@helper
def _add_run(run: int, total: Ints, codes: int, x: int) -> Ints:
    """Add the products of `run` steps of unsigned codes, or with a run of 0, of one step of signed ones."""
    if not run:
        return in_order(_add_byte(total, read_bytes(codes), repeat_i32(x)))
    sums = _begin_unsigned(total)
    for step in range(run):
        sums = _add_unsigned(sums, read_bytes(codes + step * STEP_BYTES), repeat_i32(x + 4 * step))
    return in_order(_end_unsigned(sums, total))


@helper
def _offset(group: int, sub_block: int, column: int) -> Ints:
    """-8 times the sum of a sub-block's activations."""
    whole = repeat_i32(group + GROUP_OFFSET_AT)
    half = repeat_i32(group + GROUP_HALF_OFFSET_AT)
    if sub_block == GROUP:
        return whole
    return subtract(whole, half) if column else half


@helper
def _add_sub_block(
    traits: Traits,
    totals: list[Floats],
    unpacked: int,
    column: int,
    strips: int,
    inputs: Ints1D,
    tokens: int,
    group: int,
) -> None:
    run, bias_over_8, sub_block, has_minimum = traits
    is_one_run = run >= sub_block // 4
    steps = 1 if is_one_run else min(max(1, run), _LONGEST_RUN)
    sums = int_registers()
    for index in range(tokens * strips):
        offset = times(_offset(inputs[index // strips] + group, sub_block, column), bias_over_8)
        sums[index] = _begin_unsigned(offset) if is_one_run else offset if run else _begin_byte(offset)
    if MULTIPLIES_PAIRS and tokens > 1:
        add_pairs(sums, unpacked + column // 4 * STEP_BYTES, sub_block, inputs, tokens, group + column)
    else:
        for step in range(0, sub_block // 4, steps):
            for index in range(tokens * strips):
                codes = unpacked + (column // 4 + step) * STEP_BYTES + index % strips * _STRIP_BYTES
                x = inputs[index // strips] + group + column + 4 * step
                if is_one_run:
                    sums[index] = in_order(_add_unsigned(sums[index], read_bytes(codes), repeat_i32(x)))
                else:
                    sums[index] = _add_run(min(run, steps), sums[index], codes, x)
    for index in range(tokens * strips):
        x = inputs[index // strips] + group
        place = unpacked + column // sub_block * STEP_BYTES + index % strips * _STRIP_BYTES
        offset = _offset(x, sub_block, column)
        scale = repeat_f32(x + GROUP_SCALE_AT)
        int_sums = to_floats(_end_unsigned(sums[index], times(offset, bias_over_8)) if is_one_run else sums[index])
        totals[index] = fma(int_sums, read_f32(place + SCALES_AT, LANES) * scale, totals[index])
        if has_minimum:
            totals[index] = fma(read_f32(place + MINIMUMS_AT, LANES), to_floats(offset) * scale, totals[index])


@helper
def _add_k_block(
    traits: Traits,
    unpacked: int,
    groups: int,
    strips: int,
    inputs: Ints1D,
    tokens: int,
    first: int,
    out: int,
    stride: int,
    ahead: Ahead,
) -> None:
    totals = float_registers()
    rows = int_scratch(BLOCK_TOKENS)  # a copy, which can stay in registers
    for token in range(tokens):
        rows[token] = inputs[token] + first
    for index in range(tokens * strips):
        totals[index] = read_f32(out + index // strips * stride + index % strips * _STRIP_BYTES, LANES)
    for group in range(groups):
        for line in range(0, ahead[1], 64):
            prefetch(ahead[0] + group * ahead[1] + line)
        for part in range(GROUP // traits[2]):
            weights = unpacked + group * UNPACKED_BYTES
            _add_sub_block(traits, totals, weights, part * traits[2], strips, rows, tokens, group * GROUP_BYTES)
    for index in range(tokens * strips):
        write_f32(out + index // strips * stride + index % strips * _STRIP_BYTES, LANES, totals[index])


@helper
def _add_for_all(
    traits: Traits,
    unpacked: int,
    groups: int,
    inputs: int,
    tokens: int,
    first: int,
    out: int,
    stride: int,
    ahead: Ahead,
) -> None:
    """`ahead` has the size of half of a group's weights. Where there is nothing to prefetch, `unpacked` stands in."""
    blocked_tokens = tokens - tokens % BLOCK_TOKENS
    for token in range(blocked_tokens, tokens):
        one = ints_at(inputs + 8 * token, 1)
        own_ahead = (ahead[0] if tokens < _SHARING_TOKENS else unpacked, ahead[1])
        _add_k_block(traits, unpacked, groups, 2, one, 1, first, out + token * stride, stride, own_ahead)
    if MULTIPLIES_PAIRS:
        for group in range(groups if blocked_tokens else 0):
            pair_codes(unpacked + group * UNPACKED_BYTES)
    line = ahead[0]
    share = ahead[1] * BLOCK_STRIPS * BLOCK_TOKENS // _SHARING_TOKENS
    for token in range(0, blocked_tokens, BLOCK_TOKENS):
        for strip in range(0, 2 * _STRIP_BYTES, BLOCK_STRIPS * _STRIP_BYTES):
            block = ints_at(inputs + 8 * token, BLOCK_TOKENS)
            target = out + token * stride + strip
            own_ahead = (line if token < _SHARING_TOKENS else unpacked, share)
            _add_k_block(
                traits, unpacked + strip, groups, BLOCK_STRIPS, block, BLOCK_TOKENS, first, target, stride, own_ahead
            )
            line += groups * share
    if blocked_tokens == tokens:  # One block alone doesn't get through its half.
        for rest in range(line, ahead[0] + groups * ahead[1], 64):
            prefetch(rest)


@helper
def _clear_from(row: int, tokens: int, out: int, stride: int) -> None:
    for token in range(tokens):
        for first in range(row, PANEL, LANES):
            write_f32(out + token * stride + 4 * first, PANEL - first, splat(0.0))


@helper
def _decode(traits: Traits, unpacked: int, columns: int, out: int) -> None:
    """Write the float32 values of the first row of an unpacked block."""
    run, bias_over_8, sub_block, has_minimum = traits
    for column in range(0, columns, LANES):
        group = unpacked + column // GROUP * UNPACKED_BYTES
        place = group + column % GROUP // sub_block * STEP_BYTES
        codes = _read_codes(group + column % GROUP // 4 * STEP_BYTES)
        values = repeat_f32(place + SCALES_AT) * to_floats(subtract(codes, repeat_int(8 * bias_over_8 * (run != 0))))
        if has_minimum:
            values = values - repeat_f32(place + MINIMUMS_AT) * splat(8.0)
        write_f32(out + 4 * column, LANES, values)


@helper
def _tensor_scale(descriptor: Ints1D, base: int, power: int) -> Floats:
    """The tensor scale if it has this power, and otherwise 1."""
    if descriptor[TENSOR_SCALE_POWER] != power:
        return splat(1.0)
    stored = repeat_f32(base + descriptor[TENSOR_SCALE])
    return stored / repeat_f32(base + descriptor[DENOMINATOR]) if descriptor[HAS_DENOMINATOR] else stored


@helper
def _find_scales(
    descriptor: Ints1D, base: int, per_byte: int, first: int, rows: int, column: int, offsets: Ints1D, tails: int
) -> int:
    """List where a panel's scales lie from `column` on, and return the address that those offsets count from.

    A row has `per_byte` columns for each byte of its scales. Near the end of the tensor they are copied to `tails`,
    since a whole window might reach past it.
    """
    row_bytes = descriptor[COLUMNS] // per_byte
    end = descriptor[ROWS] * row_bytes
    start = first * row_bytes + column // per_byte
    address = base + descriptor[SCALES]
    for row in range(PANEL):
        offsets[row] = start + min(row, rows - 1) * row_bytes
    for row in range(PANEL if offsets[PANEL - 1] + WINDOW_BYTES > end else 0):
        nbytes = min(WINDOW_BYTES, end - offsets[row])
        offsets[row] = copy_bytes(address + offsets[row], tails + row * WINDOW_BYTES, nbytes) - address
    return address


def _traits_of(block: QuantFormat) -> Traits:
    bias = code_bias(block.code)
    return steps_in_16_bits(block.code), 1 if bias is None else bias // 8, block.sub_block, block.minimum is not None


def _define(name: str, block: QuantFormat) -> None:
    traits = _traits_of(block)
    unpack = unpacker(block)
    unpack_scales = scale_unpacker(block)
    block_columns, block_bytes = block[:2]
    block_groups = block_columns // GROUP
    has_scales_apart = block.has_scales_apart
    is_fused = gains_by_fusing(block)
    accumulate = accumulator(block)
    # Half of a strip's block, and half of a panel's group.
    strip_prefetch_bytes = LANES * block_bytes // 2
    group_prefetch_bytes = PANEL * block_bytes * GROUP // block_columns // 2
    columns_per_scale_byte = block_columns // (block.bytes_apart or 1)
    scale_prefetch_bytes = PANEL * K_BLOCK // columns_per_scale_byte

    @helper
    def unpack_k_block(
        descriptor: Ints1D,
        base: int,
        first: int,
        rows: int,
        strips: int,
        start: int,
        offsets: Ints1D,
        out: int,
        ahead: int,
    ) -> None:
        """Unpack `rows` from `first` on, for the K block at column `start`."""
        columns = descriptor[COLUMNS]
        multiplier, divisor = _tensor_scale(descriptor, base, 1), _tensor_scale(descriptor, base, -1)
        if has_scales_apart:
            places = int_scratch(PANEL)
            tails = address_of(int_scratch(_TAIL_WORDS), 0)
            scales = _find_scales(descriptor, base, columns_per_scale_byte, first, rows, start, places, tails)
            for strip in range(strips):
                unpack_scales(
                    scales, address_of(places, strip * LANES), out + strip * _STRIP_BYTES, multiplier, divisor
                )
            for line in range(0, scale_prefetch_bytes, 64):
                prefetch(scales + ((first + PANEL) * columns + PANEL * start) // columns_per_scale_byte + line)
        address = base + descriptor[ADDRESS] + (first * columns + start) // block_columns * block_bytes
        # One loop for both strips, or it would be unrolled, and the unpacking compiled twice.
        for item in range(strips * (min(K_BLOCK, columns - start) // block_columns)):
            number, strip = item // strips, item % strips
            for line in range(0, strip_prefetch_bytes, 64):
                prefetch(ahead + line)
            target = out + number * block_groups * UNPACKED_BYTES + strip * _STRIP_BYTES
            unpack(address + number * block_bytes, address_of(offsets, strip * LANES), target, multiplier, divisor)
            ahead += strip_prefetch_bytes

    @helper
    def multiply_one(descriptor: Ints1D, base: int, panel: int, offsets: Ints1D, x: int, out: int) -> None:
        multiplier, divisor = _tensor_scale(descriptor, base, 1), _tensor_scale(descriptor, base, -1)
        blocks = descriptor[COLUMNS] // block_columns
        address = base + descriptor[ADDRESS] + panel * PANEL * blocks * block_bytes
        # The next rows are needed all at once, so even the last of them must be asked for in good time.
        ahead = address + FUSED_ROWS * blocks * block_bytes + PREFETCH_BYTES
        for first in range(0, min(PANEL, descriptor[ROWS] - panel * PANEL), FUSED_ROWS):
            total = splat(0.0)
            for number in range(blocks):
                groups = x + 4 * descriptor[COLUMNS] + number * block_groups * GROUP_BYTES
                rows = address_of(offsets, first)
                total = accumulate(address + number * block_bytes, rows, groups, ahead, total, multiplier, divisor)
                ahead += FUSED_ROWS * block_bytes
            write_f32(out + 4 * first, FUSED_ROWS, total)

    def product(matrix: int, base: int, panel: int, inputs: int, tokens: int, out: int, out_stride: int) -> None:
        descriptor = ints_at(matrix, MATRIX_WORDS)
        offsets = int_scratch(_OFFSETS)
        unpacked = address_of(int_scratch(_K_BLOCK_WORDS), 0)
        columns = descriptor[COLUMNS]
        rows = min(PANEL, descriptor[ROWS] - panel * PANEL)
        row_bytes = columns // block_columns * block_bytes
        # The next panel, in order: the hardware can't follow 32 rows at once.
        ahead = base + descriptor[ADDRESS] + (panel + 1) * PANEL * row_bytes
        for row in range(_OFFSETS):
            offsets[row] = min(row, rows - 1) * row_bytes
        if is_fused and tokens == 1:
            multiply_one(descriptor, base, panel, offsets, ints_at(inputs, 1)[0], out)
            _clear_from(rows, 1, out, out_stride)
            return
        _clear_from(0, tokens, out, out_stride)
        for start in range(0, columns, K_BLOCK):
            groups = min(K_BLOCK, columns - start) // GROUP
            first = 4 * columns + start // GROUP * GROUP_BYTES
            half = groups * group_prefetch_bytes
            early, late = (ahead, ahead + half) if tokens < _SHARING_TOKENS else (unpacked, ahead)
            unpack_k_block(descriptor, base, panel * PANEL, rows, 2, start, offsets, unpacked, early)
            _add_for_all(traits, unpacked, groups, inputs, tokens, first, out, out_stride, (late, group_prefetch_bytes))
            ahead += 2 * half
        _clear_from(rows, tokens, out, out_stride)

    def row(matrix: int, index: int, out: int) -> None:
        descriptor = ints_at(matrix, MATRIX_WORDS)
        offsets = int_scratch(LANES)
        unpacked = address_of(int_scratch(_K_BLOCK_WORDS), 0)
        for lane in range(LANES):
            offsets[lane] = 0
        columns = descriptor[COLUMNS]
        for start in range(0, columns, K_BLOCK):
            unpack_k_block(descriptor, 0, index, 1, 1, start, offsets, unpacked, unpacked)
            _decode(traits, unpacked, min(K_BLOCK, columns - start), out + 4 * start)

    routine(product, f"{name}_")
    routine(row, f"{name}_")


def define_blocks(library: str) -> None:
    for encoding in encodings_in(library):
        if encoding.block:
            _define(encoding.kernels, encoding.block)
