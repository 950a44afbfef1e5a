"""Matrix products, whatever the encoding.

Each encoding exports two routines, which take the address of a matrix's description:

- `product(matrix, base, panel, inputs, tokens, out, out_stride)` multiplies one panel by the activations whose
  addresses are listed at `inputs`, and writes 32 results a token, zeros past the last row. The matrix's addresses count
  from `base`.
- `row(matrix, index, out)` decodes one row, with zeros to the end of its last vector.
"""

from colibri_kernels.common.layout import PANEL, PRODUCT, READ_ROW, ROWS, TOKEN_BLOCK, Floats2D, Ints1D, Ints2D
from colibri_kernels.cpu.native.language import helper, kernel
from colibri_kernels.cpu.native.maths import ceil_div
from colibri_kernels.cpu.native.memory import address_of, int_scratch, invoke


@helper
def multiply(matrix: Ints1D, base: int, panel: int, inputs: Ints1D, tokens: int, out: int, out_stride: int) -> None:
    invoke(matrix[PRODUCT], (address_of(matrix, 0), base, panel, address_of(inputs, 0), tokens, out, out_stride))


@helper
def read_row(matrix: Ints1D, index: int, out: int) -> None:
    invoke(matrix[READ_ROW], (address_of(matrix, 0), index, out))


@kernel
def linear(start: int, stop: int, matrices: Ints2D, activations: Floats2D, out: Floats2D) -> None:
    """A work item is one panel of one of the matrices, for one block of tokens."""
    inputs = int_scratch(TOKEN_BLOCK)
    panels = out.shape[1] // PANEL
    for item in range(start, stop):
        first, panel = item // panels * TOKEN_BLOCK, item % panels
        tokens = min(TOKEN_BLOCK, len(out) - first)
        for token in range(tokens):
            inputs[token] = address_of(activations, first + token)
        target = address_of(out[first], panel * PANEL)
        index = 0
        while panel >= ceil_div(matrices[index, ROWS], PANEL):
            panel -= ceil_div(matrices[index, ROWS], PANEL)
            index += 1
        multiply(matrices[index], 0, panel, inputs, tokens, target, out.strides[0])
