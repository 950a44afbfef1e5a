"""Computing experts in slots that may be overwritten meanwhile. `mixture.py` gives the order of these steps.

No address or loop bound here depends on a slot's bytes, so a torn expert gives wrong scratch and nothing worse.
"""

from colibri_kernels.common.layout import (
    ABSENT,
    HIDDEN_PIECES,
    LANES,
    OUTPUT_PIECES,
    PAGE_BYTES,
    PAGE_MASK,
    PANEL,
    PENDING,
    READY,
    ROWS,
    TOKEN_BLOCK,
    Floats2D,
    Ints1D,
    Ints2D,
    Ints3D,
)
from colibri_kernels.cpu.native.language import kernel
from colibri_kernels.cpu.native.linear import multiply
from colibri_kernels.cpu.native.maths import gated, pieces_of, quantize_group
from colibri_kernels.cpu.native.memory import at, atomic_load, fence, float_scratch, int_scratch, load, store
from colibri_kernels.cpu.native.simd import fma, splat

GATE, UP, DOWN = range(3)
_BLOCK_VALUES = TOKEN_BLOCK * PANEL


@kernel
def claim(
    start: int,
    stop: int,
    words: Ints1D,
    is_pending: Ints1D,
    hidden_panels: int,
    output_panels: int,
    claims: Ints2D,
    counts: Ints1D,
) -> None:
    ready = 0
    for expert in range(len(words)):
        word = atomic_load(at(words, expert)) if is_pending[expert] else 0
        if word != 0:
            claims[ready, 0], claims[ready, 1] = expert, word
            ready += 1
    counts[READY], counts[ABSENT] = ready, counts[PENDING] - ready
    counts[HIDDEN_PIECES], counts[OUTPUT_PIECES] = ready * hidden_panels, ready * output_panels


@kernel
def experts_hidden(
    start: int,
    stop: int,
    arena: int,
    matrices: Ints3D,
    claims: Ints2D,
    first_seats: Ints1D,
    seat_tokens: Ints1D,
    linear: float,
    cubic: float,
    activations: Floats2D,
    hidden: Floats2D,
) -> None:
    """A piece is one panel of one claimed expert, which is also one group of the result.

    With few tokens, a run of the gate's panels goes before the same run of the up matrix. Memory is far slower to
    serve the two in turns.
    """
    inputs, gates, ups = int_scratch(TOKEN_BLOCK), float_scratch(_BLOCK_VALUES), float_scratch(_BLOCK_VALUES)
    rows, piece = matrices[0, GATE, ROWS], start
    panels = pieces_of(rows, PANEL)
    while piece < stop:
        claimed, panel = piece // panels, piece % panels
        expert, slot = claims[claimed, 0], arena + (claims[claimed, 1] & PAGE_MASK) * PAGE_BYTES
        seats = first_seats[expert + 1] - first_seats[expert]
        run = min(stop - piece, panels - panel, max(1, TOKEN_BLOCK // max(1, seats)))
        for first in range(first_seats[expert], first_seats[expert + 1], TOKEN_BLOCK):
            tokens = min(TOKEN_BLOCK, first_seats[expert + 1] - first)
            for token in range(tokens):
                inputs[token] = at(activations, seat_tokens[first + token])
            for step in range(run):
                multiply(
                    matrices[expert, GATE], slot, panel + step, inputs, tokens, at(gates, step * PANEL), 4 * run * PANEL
                )
            for step in range(run):
                multiply(
                    matrices[expert, UP], slot, panel + step, inputs, tokens, at(ups, step * PANEL), 4 * run * PANEL
                )
            for token in range(tokens):
                for row in range(0, run * PANEL, LANES):
                    gate, up = load(gates, token * run * PANEL + row), load(ups, token * run * PANEL + row)
                    store(hidden[first + token], panel * PANEL + row, gated(gate, up, linear, cubic))
            for token in range(tokens):
                for step in range(run):
                    quantize_group(hidden[first + token], rows, panel + step)
        piece += run


@kernel
def experts_output(
    start: int,
    stop: int,
    arena: int,
    matrices: Ints3D,
    claims: Ints2D,
    first_seats: Ints1D,
    hidden: Floats2D,
    outputs: Floats2D,
) -> None:
    inputs, panels = int_scratch(TOKEN_BLOCK), outputs.shape[1] // PANEL
    for piece in range(start, stop):
        claimed, panel = piece // panels, piece % panels
        expert, slot = claims[claimed, 0], arena + (claims[claimed, 1] & PAGE_MASK) * PAGE_BYTES
        for first in range(first_seats[expert], first_seats[expert + 1], TOKEN_BLOCK):
            tokens = min(TOKEN_BLOCK, first_seats[expert + 1] - first)
            for token in range(tokens):
                inputs[token] = at(hidden, first + token)
            target = at(outputs[first], panel * PANEL)
            multiply(matrices[expert, DOWN], slot, panel, inputs, tokens, target, outputs.strides[0])


@kernel
def verify(start: int, stop: int, words: Ints1D, claims: Ints2D, is_pending: Ints1D, counts: Ints1D) -> None:
    fence()
    for claimed in range(counts[READY]):
        if atomic_load(at(words, claims[claimed, 0])) == claims[claimed, 1]:
            is_pending[claims[claimed, 0]] = 0
            counts[PENDING] -= 1
    counts[READY] = counts[HIDDEN_PIECES] = counts[OUTPUT_PIECES] = 0


@kernel
def combine(
    start: int, stop: int, outputs: Floats2D, seats: Ints2D, shares: Floats2D, scale: float, total: Floats2D
) -> None:
    """Experts are summed in the router's order, whichever was computed first."""
    for token in range(start, stop):
        for column in range(0, total.shape[1], LANES):
            mixed = splat(0.0)
            for rank in range(seats.shape[1]):
                mixed = fma(splat(shares[token, rank]), load(outputs[seats[token, rank]], column), mixed)
            store(total[token], column, fma(mixed, splat(scale), load(total[token], column)))
