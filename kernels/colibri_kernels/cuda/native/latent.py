"""Taking latent attention's queries through the key rows. The CPU's `latent.py` says why."""

from colibri_kernels.cuda.abi import ABSORB_TOKENS, WARP
from colibri_kernels.cuda.native.instructions import ZERO, fma
from colibri_kernels.cuda.native.language import Floats, kernel
from colibri_kernels.cuda.native.maths import padded, read_or_zero, write_activation
from colibri_kernels.cuda.native.memory import at, block_x, block_y, float_registers, thread
from colibri_kernels.cuda.tuning import ROW_THREADS


@kernel
def absorb(
    keys: Floats, q: Floats, q_width: int, tokens: int, heads: int, nope: int, rotary: int, rank: int, out: Floats
) -> None:
    """`keys` has each head's decoded key rows. `block_y` is the head, and a thread takes one column of a few tokens."""
    out_width = padded(rank) + padded(rotary)
    first = block_x() * ABSORB_TOKENS
    queries = at(q, block_y() * (nope + rotary))
    sums = float_registers(ABSORB_TOKENS)
    for column in range(thread(), rank, ROW_THREADS):
        for token in range(ABSORB_TOKENS):
            sums[token] = ZERO
        for row in range(nope):
            key = keys[(block_y() * nope + row) * padded(rank) + column]
            for token in range(ABSORB_TOKENS):
                sums[token] = fma(queries[min(first + token, tokens - 1) * q_width + row], key, sums[token])
        for token in range(ABSORB_TOKENS):
            if first + token < tokens:
                out[((first + token) * heads + block_y()) * out_width + column] = sums[token]
    for token in range(first, min(first + ABSORB_TOKENS, tokens)):
        for column in range(thread(), rotary, ROW_THREADS):
            target = (token * heads + block_y()) * out_width + padded(rank) + column
            out[target] = queries[token * q_width + nope + column]


@kernel
def separate_queries(
    q: Floats,
    q_width: int,
    heads: int,
    nope: int,
    rotary: int,
    parts: Floats,
    parts_width: int,
    out: Floats,
    width: int,
) -> None:
    """For transposed key rows: each head's nope part goes to `parts`, and its rotary part to the end of `out`."""
    query = at(q, block_x() * q_width + block_y() * (nope + rotary))
    row = block_x() * heads + block_y()
    for column in range(thread(), padded(nope), WARP):
        write_activation(at(parts, row * parts_width), nope, column, read_or_zero(query, column, nope))
    for column in range(thread(), rotary, WARP):
        out[(row + 1) * width - padded(rotary) + column] = query[nope + column]
