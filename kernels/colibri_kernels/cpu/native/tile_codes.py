"""Quantising weights into tiles, and reading a row of them back."""

from collections.abc import Callable

from colibri_kernels.common.layout import (
    ADDRESS,
    COLUMNS,
    GROUP,
    LANES,
    MATRIX_WORDS,
    PANEL,
    Bytes1D,
    Floats1D,
    Floats2D,
)
from colibri_kernels.cpu.native.language import Floats, helper, kernel, routine
from colibri_kernels.cpu.native.maths import ceil_div
from colibri_kernels.cpu.native.memory import address_of, i8s_at, int_scratch, ints_at, load
from colibri_kernels.cpu.native.simd import (
    fma,
    lane,
    lane_max,
    lane_sum,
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
from colibri_kernels.quant.kinds import SCALE_BYTES

# A scale search tries the largest weight at so many multiples of the lowest code, and of the highest.
_STRETCHES, _FIRST_STRETCH, _STRETCH_STEP = 9, 0.85, 0.05


@helper
def nearest_integer(ratio: Floats, lowest: int, highest: int) -> Floats:
    raised = maximum(ratio, splat(lowest))
    return to_floats(round_to_int(where_less(raised, splat(highest), raised, splat(highest))))


def scale_search(nearest: Callable[[Floats], Floats], lowest: int, highest: int) -> Callable[..., float]:
    @helper
    def choose_scale(low: Floats, high: Floats, low_importance: Floats, high_importance: Floats) -> float:
        """Each try rounds the weights, and fits a scale to those codes by weighted least squares. It has a sign."""
        above = lane_max(maximum(low, high))
        below = lane_max(maximum(splat(0.0) - low, splat(0.0) - high))
        peak = splat(above if above >= below else -below)
        # With the peak at 1, no square is too small or too large for a float.
        low, high = divided(low, peak), divided(high, peak)
        best_fit = best_scale = splat(0.0)
        for number in range(2 * _STRETCHES):
            stretch = _FIRST_STRETCH + _STRETCH_STEP * (number % _STRETCHES)
            peak_code = splat(stretch * (lowest if number < _STRETCHES else highest))
            low_codes, high_codes = nearest(low * peak_code), nearest(high * peak_code)
            low_weighted, high_weighted = low_codes * low_importance, high_codes * high_importance
            overlap = splat(lane_sum(fma(low_weighted, low, high_weighted * high)))
            scale = overlap / splat(lane_sum(fma(low_weighted, low_codes, high_weighted * high_codes)))
            fit = scale * overlap  # how much of the weights' squares this scale explains
            best_scale = where_less(best_fit, fit, scale, best_scale)
            best_fit = where_less(best_fit, fit, fit, best_fit)
        return lane(fma(best_scale, peak, splat(0.0)), 0)

    return choose_scale


@helper
def divided(values: Floats, scale: Floats) -> Floats:
    """Zeros if the scale is."""
    return where_less(splat(0.0), scale * scale, values / scale, splat(0.0))


def define_conversions(tiling: Tiling) -> None:
    name, tile_bytes, _, _, read_codes, write_code, nearest, choose_scale = tiling

    def row(matrix: int, index: int, out: int) -> None:
        descriptor = ints_at(matrix, MATRIX_WORDS)
        groups = ceil_div(descriptor[COLUMNS], GROUP)
        for group in range(groups):
            tile = descriptor[ADDRESS] + (index // PANEL * groups + group) * tile_bytes
            scale = splat(lane(read_f16(tile + tile_bytes - SCALE_BYTES + 2 * (index % PANEL), 1), 0))
            for column in range(0, GROUP, LANES):
                codes = read_codes(tile, index % PANEL, column)
                write_f32(out + 4 * (group * GROUP + column), LANES, to_floats(codes) * scale)

    def encode(start: int, stop: int, values: Floats2D, importance: Floats1D, out: Bytes1D) -> None:
        """A work item is a panel. Codes are rounded against the scale as it is stored."""
        groups = values.shape[1] // GROUP
        codes = address_of(int_scratch(4), 0)
        for index in range(start * PANEL, stop * PANEL):
            for group in range(groups):
                tile = address_of(out, (index // PANEL * groups + group) * tile_bytes)
                scale_at = tile + tile_bytes - SCALE_BYTES + 2 * (index % PANEL)
                low = load(values[index], group * GROUP)
                high = load(values[index], group * GROUP + LANES)
                low_importance = load(importance, group * GROUP)
                high_importance = load(importance, group * GROUP + LANES)
                write_f16(scale_at, 1, splat(choose_scale(low, high, low_importance, high_importance)))
                scale = splat(lane(read_f16(scale_at, 1), 0))
                write_i8(codes, LANES, round_to_int(nearest(divided(low, scale))))
                write_i8(codes + LANES, LANES, round_to_int(nearest(divided(high, scale))))
                for column in range(GROUP):
                    write_code(tile, index % PANEL, column, i8s_at(codes, GROUP)[column])

    routine(row, f"{name}_")
    kernel(encode, f"{name}_")
