"""A product with a block-diagonal matrix, of which only the blocks are stored: each below the last."""

from colibri_kernels.common.layout import LANES, PANEL, ROWS, TOKEN_BLOCK, Floats2D, Ints1D
from colibri_kernels.cpu.native.language import kernel
from colibri_kernels.cpu.native.linear import multiply
from colibri_kernels.cpu.native.maths import quantize_row
from colibri_kernels.cpu.native.memory import address_of, float_scratch, int_scratch, store
from colibri_kernels.cpu.native.simd import read_f32

_PRODUCTS = TOKEN_BLOCK * PANEL


@kernel
def split_rows(start: int, stop: int, x: Floats2D, columns: int, out: Floats2D) -> None:
    """`out` gets a row of activations for each run of `columns` columns. A work item is one of those rows."""
    groups = len(out) // len(x)
    for row in range(start, stop):
        for column in range(0, columns, LANES):
            source = address_of(x[row // groups], row % groups * columns + column)
            store(out[row], column, read_f32(source, columns - column))
        quantize_row(out[row], columns)


@kernel
def grouped_linear(start: int, stop: int, matrix: Ints1D, x: Floats2D, out: Floats2D) -> None:
    """A work item is one panel, for one block of tokens. A panel may hold rows of several groups."""
    inputs = int_scratch(TOKEN_BLOCK)
    products = float_scratch(_PRODUCTS)
    groups = len(x) // len(out)
    group_rows = matrix[ROWS] // groups
    panels = out.shape[1] // PANEL
    for item in range(start, stop):
        first, panel = item // panels * TOKEN_BLOCK, item % panels
        tokens = min(TOKEN_BLOCK, len(out) - first)
        lowest, end = panel * PANEL, min((panel + 1) * PANEL, matrix[ROWS])
        for group in range(lowest // group_rows, (end - 1) // group_rows + 1):
            for token in range(tokens):
                inputs[token] = address_of(x, (first + token) * groups + group)
            multiply(matrix, 0, panel, inputs, tokens, address_of(products, 0), 4 * PANEL)
            for token in range(tokens):
                for row in range(max(lowest, group * group_rows), min(end, (group + 1) * group_rows)):
                    out[first + token, row] = products[token * PANEL + row - lowest]
