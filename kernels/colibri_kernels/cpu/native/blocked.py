"""The loops that GGUF's block encodings share. A stretch of a panel is unpacked once, and then meets every token."""

from colibri_kernels.common.layout import (
    ADDRESS,
    COLUMNS,
    GROUP,
    GROUP_BYTES,
    GROUP_HALF_OFFSET_AT,
    GROUP_OFFSET_AT,
    GROUP_SCALE_AT,
    LANES,
    MATRIX_WORDS,
    PANEL,
    ROWS,
    Ints1D,
)
from colibri_kernels.cpu.native.bits import widener
from colibri_kernels.cpu.native.language import BACKEND, Bytes, Floats, Ints, helper, routine
from colibri_kernels.cpu.native.memory import at, int_scratch, ints_at
from colibri_kernels.cpu.native.simd import (
    float_registers,
    fma,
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
from colibri_kernels.cpu.native.unpacking import MINIMUMS_AT, SCALES_AT, STEP_BYTES, UNPACKED_BYTES, code_bias, unpacker
from colibri_kernels.quant.blocks import BLOCKS, Block

STRETCH = 256  # columns: whole blocks of every encoding, and small enough for the L1 cache
STRIPS, TOKENS = BACKEND.product_strips, BACKEND.product_tokens
_STRETCH_WORDS, _STRIP_BYTES = STRETCH // GROUP * UNPACKED_BYTES // 8, 4 * LANES

# An encoding's form is passed as constants, which fold away: its dot, the eights in its bias, its run, and whether it
# has minimums. So Numba types these loops once, and not for each encoding.
Form = tuple[int, int, int, bool]
Ahead = tuple[int, int]  # where to prefetch, and how many bytes with each group
_DOTS = ("nibble", "unsigned", "byte")
_NIBBLE, _UNSIGNED, _BYTE = range(3)
(_begin_nibble, _add_nibble, _end_nibble), (_, _add_unsigned, _), (_begin_byte, _add_byte, _) = map(integer_dot, _DOTS)
_read_codes = widener(STEP_BYTES, [0, 8, 16, 24], bits=8, flip=0)


@helper
def _begin(dot: int, offset: Ints) -> Ints:
    return _begin_nibble(offset) if dot == _NIBBLE else _begin_byte(offset) if dot == _BYTE else offset


@helper
def _add(dot: int, sums: Ints, codes: Bytes, x: Ints) -> Ints:
    if dot == _NIBBLE:
        return _add_nibble(sums, codes, x)
    return _add_byte(sums, codes, x) if dot == _BYTE else _add_unsigned(sums, codes, x)


@helper
def _offset(group: int, run: int, column: int) -> Ints:
    """-8 times the sum of a run's activations."""
    whole, half = repeat_i32(group + GROUP_OFFSET_AT), repeat_i32(group + GROUP_HALF_OFFSET_AT)
    return whole if run == GROUP else subtract(whole, half) if column else half


@helper
def _add_run(
    form: Form, totals: list[Floats], unpacked: int, column: int, strips: int, inputs: Ints1D, tokens: int, group: int
) -> None:
    (dot, eights, run, has_minimum), sums = form, int_registers()
    for index in range(tokens * strips):
        sums[index] = _begin(dot, times(_offset(inputs[index // strips] + group, run, column), eights))
    for step in range(run // 4):
        for index in range(tokens * strips):
            codes = read_bytes(unpacked + (column // 4 + step) * STEP_BYTES + index % strips * _STRIP_BYTES)
            sums[index] = _add(dot, sums[index], codes, repeat_i32(inputs[index // strips] + group + column + 4 * step))
    for index in range(tokens * strips):
        x, place = (
            inputs[index // strips] + group,
            unpacked + column // run * STEP_BYTES + index % strips * _STRIP_BYTES,
        )
        offset, scale = _offset(x, run, column), repeat_f32(x + GROUP_SCALE_AT)
        exact = to_floats(_end_nibble(sums[index], times(offset, eights)) if dot == _NIBBLE else sums[index])
        totals[index] = fma(exact, read_f32(place + SCALES_AT, LANES) * scale, totals[index])
        if has_minimum:
            totals[index] = fma(read_f32(place + MINIMUMS_AT, LANES), to_floats(offset) * scale, totals[index])


@helper
def _add_stretch(
    form: Form,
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
    for index in range(tokens * strips):
        totals[index] = read_f32(out + index // strips * stride + index % strips * _STRIP_BYTES, LANES)
    for group in range(groups):
        for line in range(0, ahead[1], 64):
            prefetch(ahead[0] + group * ahead[1] + line)
        for part in range(GROUP // form[2]):
            weights, x = unpacked + group * UNPACKED_BYTES, first + group * GROUP_BYTES
            _add_run(form, totals, weights, part * form[2], strips, inputs, tokens, x)
    for index in range(tokens * strips):
        write_f32(out + index // strips * stride + index % strips * _STRIP_BYTES, LANES, totals[index])


@helper
def _add_for_all(
    form: Form, unpacked: int, groups: int, inputs: int, tokens: int, first: int, out: int, stride: int, ahead: Ahead
) -> None:
    blocked = tokens - tokens % TOKENS
    for token in range(blocked, tokens):
        _add_stretch(
            form, unpacked, groups, 2, ints_at(inputs + 8 * token, 1), 1, first, out + token * stride, stride, ahead
        )
    for token in range(0, blocked, TOKENS):
        for strip in range(0, 2 * _STRIP_BYTES, STRIPS * _STRIP_BYTES):
            some, target = ints_at(inputs + 8 * token, TOKENS), out + token * stride + strip
            _add_stretch(form, unpacked + strip, groups, STRIPS, some, TOKENS, first, target, stride, (0, 0))


@helper
def _clear_from(row: int, tokens: int, out: int, stride: int) -> None:
    for token in range(tokens):
        for first in range(row, PANEL, LANES):
            write_f32(out + token * stride + 4 * first, PANEL - first, splat(0.0))


@helper
def _decode(form: Form, unpacked: int, columns: int, out: int) -> None:
    """The first row of an unpacked block."""
    dot, eights, run, has_minimum = form
    for column in range(0, columns, LANES):
        group = unpacked + column // GROUP * UNPACKED_BYTES
        place, codes = group + column % GROUP // run * STEP_BYTES, _read_codes(group + column % GROUP // 4 * STEP_BYTES)
        values = repeat_f32(place + SCALES_AT) * to_floats(subtract(codes, repeat_int(8 * eights * (dot != _BYTE))))
        if has_minimum:
            values = values - repeat_f32(place + MINIMUMS_AT) * splat(8.0)
        write_f32(out + 4 * column, LANES, values)


def _form_of(block: Block) -> Form:
    bias, has_minimum = code_bias(block.code), block.minimum is not None
    if bias is None:
        return _BYTE, 1, block.run, has_minimum
    is_nibble = sum(part.width for part in block.code.parts(0)) <= 4
    return _NIBBLE if is_nibble else _UNSIGNED, bias // 8, block.run, has_minimum


def _define(name: str, block: Block) -> None:
    form, unpack, block_columns, block_bytes = _form_of(block), unpacker(block), block.columns, block.nbytes
    # Half of the prefetches wait for the multiplying, or memory would stand idle meanwhile.
    strip_share, group_share = LANES * block_bytes // 2, PANEL * block_bytes * GROUP // block_columns // 2

    def product(matrix: int, base: int, panel: int, inputs: int, tokens: int, out: int, out_stride: int) -> None:
        words, offsets, unpacked = ints_at(matrix, MATRIX_WORDS), int_scratch(PANEL), at(int_scratch(_STRETCH_WORDS), 0)
        columns, rows = words[COLUMNS], min(PANEL, words[ROWS] - panel * PANEL)
        row_bytes = columns // block_columns * block_bytes
        address = base + words[ADDRESS] + panel * PANEL * row_bytes
        ahead = address + PANEL * row_bytes  # the next panel, in order: the hardware can't follow 32 rows at once
        for row in range(PANEL):
            offsets[row] = min(row, rows - 1) * row_bytes
        _clear_from(0, tokens, out, out_stride)
        for start in range(0, columns, STRETCH):
            groups, first = min(STRETCH, columns - start) // GROUP, 4 * columns + start // GROUP * GROUP_BYTES
            for strip in range(2 * groups // (block_columns // GROUP)):
                for line in range(0, strip_share, 64):
                    prefetch(ahead + line)
                target = unpacked + strip // 2 * UNPACKED_BYTES + strip % 2 * _STRIP_BYTES
                unpack(address, at(offsets, strip % 2 * LANES), target)
                address, ahead = address + strip % 2 * block_bytes, ahead + strip_share
            _add_for_all(form, unpacked, groups, inputs, tokens, first, out, out_stride, (ahead, group_share))
            ahead += groups * group_share
        _clear_from(rows, tokens, out, out_stride)

    def row(matrix: int, index: int, out: int) -> None:
        words, offsets, unpacked = ints_at(matrix, MATRIX_WORDS), int_scratch(LANES), at(int_scratch(_STRETCH_WORDS), 0)
        for lane in range(LANES):
            offsets[lane] = 0
        blocks = words[COLUMNS] // block_columns
        for number in range(blocks):
            unpack(words[ADDRESS] + (index * blocks + number) * block_bytes, at(offsets, 0), unpacked)
            _decode(form, unpacked, block_columns, out + 4 * number * block_columns)

    routine(product, f"{name}_")
    routine(row, f"{name}_")


for _name, _block in BLOCKS.items():
    _define(_name, _block)
