"""Computing experts in slots that may be overwritten meanwhile. `mixture.py` gives the order of these steps.

No address or loop bound here depends on a slot's bytes, so a torn expert gives wrong scratch and nothing worse.
"""

from colibri_kernels.common.layout import (
    ABSENT,
    COLUMNS,
    HIDDEN_ITEMS,
    LANES,
    OUTPUT_ITEMS,
    PAGE_BYTES,
    PAGE_MASK,
    PANEL,
    PENDING,
    READY,
    TOKEN_BLOCK,
    Floats1D,
    Floats2D,
    Ints1D,
    Ints2D,
    Ints3D,
)
from colibri_kernels.cpu.native.language import Floats, helper, kernel
from colibri_kernels.cpu.native.linear import multiply
from colibri_kernels.cpu.native.maths import activated, ceil_div, quantize_group
from colibri_kernels.cpu.native.memory import address_of, atomic_load, fence, float_scratch, int_scratch, load, store
from colibri_kernels.cpu.native.simd import alternate_lanes, fma, splat

GATE, UP, DOWN = range(3)
_BLOCK_VALUES = 2 * TOKEN_BLOCK * PANEL


@kernel
def claim(
    start: int,
    stop: int,
    versions: Ints1D,
    is_pending: Ints1D,
    hidden_panels: int,
    output_panels: int,
    claims: Ints2D,
    counts: Ints1D,
) -> None:
    """Note the version of each pending expert that is in RAM, and count the work items of the next two steps."""
    ready = 0
    for expert in range(len(versions)):
        version = atomic_load(address_of(versions, expert)) if is_pending[expert] else 0
        if version != 0:
            claims[ready, 0], claims[ready, 1] = expert, version
            ready += 1
    counts[READY], counts[ABSENT] = ready, counts[PENDING] - ready
    counts[HIDDEN_ITEMS], counts[OUTPUT_ITEMS] = ready * hidden_panels, ready * output_panels


@helper
def _gate_and_up(products: Floats1D, first: int, row: int, width: int, is_interleaved: int) -> tuple[Floats, Floats]:
    if is_interleaved:
        low, high = load(products, first + 2 * row), load(products, first + 2 * row + LANES)
        return alternate_lanes(low, high, 0), alternate_lanes(low, high, 1)
    return load(products, first + row), load(products, first + width + row)


@kernel
def experts_hidden(
    start: int,
    stop: int,
    arena: int,
    matrices: Ints3D,
    claims: Ints2D,
    expert_offsets: Ints1D,
    sorted_tokens: Ints1D,
    activation: Floats1D,
    is_interleaved: int,
    biases: Floats2D,
    activations: Floats2D,
    hidden: Floats2D,
) -> None:
    """A work item is one panel of one claimed expert, which is also one group of the result.

    With few tokens, a run of the gate's panels goes before the same run of the up matrix. Memory is far slower to
    serve the two alternately. Where their rows are interleaved, the two runs are neighbours in one matrix.
    """
    inputs = int_scratch(TOKEN_BLOCK)
    products = float_scratch(_BLOCK_VALUES)  # for each token, both runs
    rows = matrices[0, DOWN, COLUMNS]
    item = start
    panels = ceil_div(rows, PANEL)
    while item < stop:
        claimed, panel = item // panels, item % panels
        expert = claims[claimed, 0]
        slot = arena + (claims[claimed, 1] & PAGE_MASK) * PAGE_BYTES
        assignments = expert_offsets[expert + 1] - expert_offsets[expert]
        run = min(stop - item, panels - panel, max(1, TOKEN_BLOCK // max(1, assignments)))
        width = run * PANEL
        for first in range(expert_offsets[expert], expert_offsets[expert + 1], TOKEN_BLOCK):
            tokens = min(TOKEN_BLOCK, expert_offsets[expert + 1] - first)
            for token in range(tokens):
                inputs[token] = address_of(activations, sorted_tokens[first + token])
            for step in range(2 * run):
                matrix = matrices[expert, GATE if step < run else UP]
                number = 2 * panel + step if is_interleaved else panel + step % run
                multiply(matrix, slot, number, inputs, tokens, address_of(products, step * PANEL), 8 * width)
            for token in range(tokens):
                for row in range(0, width, LANES):
                    gate, up = _gate_and_up(products, 2 * width * token, row, width, is_interleaved)
                    column = panel * PANEL + row
                    if len(biases):
                        gate = gate + load(biases[expert], column)
                        up = up + load(biases[expert], panels * PANEL + column)
                    store(hidden[first + token], column, activated(gate, up, activation))
            for token in range(tokens):
                for step in range(run):
                    quantize_group(hidden[first + token], rows, panel + step)
        item += run


@kernel
def experts_output(
    start: int,
    stop: int,
    arena: int,
    matrices: Ints3D,
    claims: Ints2D,
    expert_offsets: Ints1D,
    hidden: Floats2D,
    outputs: Floats2D,
) -> None:
    inputs = int_scratch(TOKEN_BLOCK)
    panels = outputs.shape[1] // PANEL
    for item in range(start, stop):
        claimed, panel = item // panels, item % panels
        expert = claims[claimed, 0]
        slot = arena + (claims[claimed, 1] & PAGE_MASK) * PAGE_BYTES
        for first in range(expert_offsets[expert], expert_offsets[expert + 1], TOKEN_BLOCK):
            tokens = min(TOKEN_BLOCK, expert_offsets[expert + 1] - first)
            for token in range(tokens):
                inputs[token] = address_of(hidden, first + token)
            target = address_of(outputs[first], panel * PANEL)
            multiply(matrices[expert, DOWN], slot, panel, inputs, tokens, target, outputs.strides[0])


@kernel
def verify(start: int, stop: int, versions: Ints1D, claims: Ints2D, is_pending: Ints1D, counts: Ints1D) -> None:
    """An expert stops being pending if its version is the one that `claim` noted."""
    fence()
    for claimed in range(counts[READY]):
        if atomic_load(address_of(versions, claims[claimed, 0])) == claims[claimed, 1]:
            is_pending[claims[claimed, 0]] = 0
            counts[PENDING] -= 1
    counts[READY] = counts[HIDDEN_ITEMS] = counts[OUTPUT_ITEMS] = 0


@kernel
def combine(
    start: int, stop: int, outputs: Floats2D, assignments: Ints2D, weights: Floats2D, scale: float, total: Floats2D
) -> None:
    """Experts are summed in the router's order, whichever was computed first. `assignments` lists rows of `outputs`."""
    for token in range(start, stop):
        for column in range(0, total.shape[1], LANES):
            mixed = splat(0.0)
            for rank in range(assignments.shape[1]):
                mixed = fma(splat(weights[token, rank]), load(outputs[assignments[token, rank]], column), mixed)
            store(total[token], column, fma(mixed, splat(scale), load(total[token], column)))
