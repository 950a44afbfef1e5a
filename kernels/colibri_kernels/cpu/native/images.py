"""The row kernels that only images need. A work item is a token."""

from colibri_kernels.common.layout import LANES, Floats1D, Floats2D, Ints1D
from colibri_kernels.cpu.native.language import kernel
from colibri_kernels.cpu.native.maths import activated, padded, quantize_row
from colibri_kernels.cpu.native.memory import address_of, load, store
from colibri_kernels.cpu.native.simd import read_f32, splat, write_f32


@kernel
def replace_rows(start: int, stop: int, sources: Ints1D, columns: int, x: Floats2D) -> None:
    """`sources` has an address for each row, or 0 for one that stays."""
    for token in range(start, stop):
        for column in range(0, columns if sources[token] else 0, LANES):
            values = read_f32(sources[token] + 4 * column, columns - column)
            write_f32(address_of(x[token], column), columns - column, values)


@kernel
def activate_rows(start: int, stop: int, x: Floats2D, columns: int, activation: Floats1D, out: Floats2D) -> None:
    for token in range(start, stop):
        for column in range(0, padded(columns), LANES):
            store(out[token], column, activated(load(x[token], column), splat(1.0), activation))
        quantize_row(out[token], columns)
