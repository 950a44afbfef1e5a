"""Matrix products, whatever the encoding.

Each encoding exports two routines, which take the address of a matrix's description:

- `product(matrix, base, panel, inputs, tokens, out, out_stride)` multiplies one panel by the activations whose
  addresses are listed at `inputs`, and writes 32 results a token, zeros past the last row. The matrix's addresses count
  from `base`.
- `row(matrix, index, out)` decodes one row, with zeros to the end of its last vector.
"""

from colibri_kernels.common.layout import PANEL, PRODUCT, READ_ROW, ROWS, TOKEN_BLOCK, Floats2D, Ints1D, Ints2D
from colibri_kernels.cpu.native.language import helper, kernel
from colibri_kernels.cpu.native.maths import pieces_of
from colibri_kernels.cpu.native.memory import at, int_scratch, invoke


@helper
def multiply(matrix: Ints1D, base: int, panel: int, inputs: Ints1D, tokens: int, out: int, out_stride: int) -> None:
    invoke(matrix[PRODUCT], (at(matrix, 0), base, panel, at(inputs, 0), tokens, out, out_stride))


@helper
def read_row(matrix: Ints1D, index: int, out: int) -> None:
    invoke(matrix[READ_ROW], (at(matrix, 0), index, out))


@kernel
def linear(start: int, stop: int, matrices: Ints2D, activations: Floats2D, out: Floats2D) -> None:
    """A piece is one panel of one of the matrices, for one block of tokens."""
    inputs = int_scratch(TOKEN_BLOCK)
    panels = out.shape[1] // PANEL
    for piece in range(start, stop):
        first, panel = piece // panels * TOKEN_BLOCK, piece % panels
        tokens = min(TOKEN_BLOCK, len(out) - first)
        for token in range(tokens):
            inputs[token] = at(activations, first + token)
        target, index = at(out[first], panel * PANEL), 0
        while panel >= pieces_of(matrices[index, ROWS], PANEL):
            panel -= pieces_of(matrices[index, ROWS], PANEL)
            index += 1
        multiply(matrices[index], 0, panel, inputs, tokens, target, out.strides[0])
