"""Quantising weights into tiles, and reading a row of them back."""

from colibri_kernels.common.layout import (
    ADDRESS,
    COLUMNS,
    GROUP,
    LANES,
    MATRIX_WORDS,
    PANEL,
    Bytes1D,
    Floats2D,
)
from colibri_kernels.cpu.native.language import Floats, helper, kernel, routine
from colibri_kernels.cpu.native.maths import ceil_div
from colibri_kernels.cpu.native.memory import address_of, i8s_at, int_scratch, ints_at, load
from colibri_kernels.cpu.native.simd import (
    lane,
    maximum,
    read_f16,
    round_to_int,
    splat,
    to_floats,
    where_less,
    write_f16,
    write_f32,
    write_i8,
)
from colibri_kernels.cpu.native.tiles import Tiling
from colibri_kernels.quant.encodings import SCALE_BYTES


def define_conversions(tiling: Tiling) -> None:
    name, tile_bytes, _, lowest, highest, _, byte_at, read_codes, write_code, choose_scale = tiling

    def row(matrix: int, index: int, out: int) -> None:
        descriptor = ints_at(matrix, MATRIX_WORDS)
        groups = ceil_div(descriptor[COLUMNS], GROUP)
        for group in range(groups):
            tile = descriptor[ADDRESS] + (index // PANEL * groups + group) * tile_bytes
            scale = splat(lane(read_f16(tile + tile_bytes - SCALE_BYTES + 2 * (index % PANEL), 1), 0))
            for column in range(0, GROUP, LANES):
                codes = read_codes(byte_at(tile, index % PANEL, column))
                write_f32(out + 4 * (group * GROUP + column), LANES, to_floats(codes) * scale)

    @helper
    def write_codes(address: int, values: Floats, scale: Floats) -> None:
        ratio = maximum(where_less(splat(0.0), scale * scale, values / scale, splat(0.0)), splat(lowest))
        write_i8(address, LANES, round_to_int(where_less(ratio, splat(highest), ratio, splat(highest))))

    def encode(start: int, stop: int, values: Floats2D, out: Bytes1D) -> None:
        """A work item is a panel. Codes are rounded against the scale as it is stored."""
        groups = values.shape[1] // GROUP
        codes = address_of(int_scratch(4), 0)
        for index in range(start * PANEL, stop * PANEL):
            for group in range(groups):
                tile = address_of(out, (index // PANEL * groups + group) * tile_bytes)
                scale_at = tile + tile_bytes - SCALE_BYTES + 2 * (index % PANEL)
                low = load(values[index], group * GROUP)
                high = load(values[index], group * GROUP + LANES)
                write_f16(scale_at, 1, splat(choose_scale(low, high)))
                scale = splat(lane(read_f16(scale_at, 1), 0))
                write_codes(codes, low, scale)
                write_codes(codes + LANES, high, scale)
                for column in range(GROUP):
                    write_code(tile, index % PANEL, column, i8s_at(codes, GROUP)[column])

    routine(row, f"{name}_")
    kernel(encode, f"{name}_")
