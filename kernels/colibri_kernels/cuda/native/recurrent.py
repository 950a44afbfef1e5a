"""A gated DeltaNet's kernels. The state lies in page-locked RAM, so each reads it once and seldom writes it."""

from numba import cuda

from colibri_kernels.common.layout import LANES, MAX_KEY_DIM, PANEL
from colibri_kernels.cuda.native.instructions import ZERO, add, div_mod, divide, fma, multiply, subtract
from colibri_kernels.cuda.native.language import Floats, Longs, device, kernel
from colibri_kernels.cuda.native.maths import ceil_div, exp, gated, maximum, sigmoid
from colibri_kernels.cuda.native.memory import at, block_x, floats_at, shared_floats, thread
from colibri_kernels.cuda.native.rows import own_column

_STRIP_VALUES = MAX_KEY_DIM * PANEL


@device
def _follows(sources: Longs, targets: Longs, token: int) -> bool:
    """Whether this token belongs to the same sequence as the one before it."""
    return token > 0 and sources[token] == targets[token - 1]


@device
def _leaves_state(targets: Longs, token: int, tokens: int) -> bool:
    return token + 1 == tokens or targets[token + 1] != targets[token]


def convolve(
    x: Floats,
    x_width: int,
    tokens: int,
    taps: Floats,
    earlier: int,
    sources: Longs,
    targets: Longs,
    offset: int,
    out: Floats,
    width: int,
) -> None:
    """A thread takes one column of one token. Its `earlier` inputs are in the batch, or in the sequence's state."""
    token, column = block_x(), own_column()
    if column >= width:
        return
    vector, place = div_mod(column, LANES)
    first = token
    while first > token - earlier and _follows(sources, targets, first):
        first -= 1
    within = offset + 4 * (vector * earlier * LANES + place)
    source, target = floats_at(sources[first] + within), floats_at(targets[token] + within)
    total = ZERO
    for tap in range(earlier + 1):
        row = token - earlier + tap
        value = x[row * x_width + column] if row >= first else source[(earlier - first + row) * LANES]
        total = fma(value, taps[(vector * (earlier + 1) + tap) * LANES + place], total)
        if tap and _leaves_state(targets, token, tokens):
            target[(tap - 1) * LANES] = value
    out[token * width + column] = gated(total, 1.0, 1.0, 0.0)


@device
def _softplus(x: float) -> float:
    y = exp(subtract(0.0, maximum(x, subtract(0.0, x))))
    ratio = divide(y, add(2.0, y))
    square = multiply(ratio, ratio)
    series = fma(fma(fma(2 / 15, square, 2 / 13), square, 2 / 11), square, 2 / 9)
    series = fma(fma(fma(series, square, 2 / 7), square, 2 / 5), square, 2 / 3)
    return fma(fma(series, square, 2.0), ratio, maximum(x, ZERO))


def delta_gates(x: Floats, width: int, rates: Floats, biases: Floats, half: int) -> None:
    row, head = at(x, block_x() * width), own_column()
    if head < half:
        row[head] = sigmoid(row[head])
        row[half + head] = exp(multiply(rates[head], _softplus(add(row[half + head], biases[head]))))


def delta_rule(
    qkv: Floats,
    width: int,
    tokens: int,
    gates: Floats,
    gates_width: int,
    key_heads: Longs,
    key_width: int,
    key_dim: int,
    value_dim: int,
    sources: Longs,
    targets: Longs,
    offset: int,
    out: Floats,
    out_width: int,
) -> None:
    """A block takes one strip of one head's state through all tokens, in shared memory. A thread has one column."""
    state = at(shared_floats(_STRIP_VALUES), thread())
    query, key = shared_floats(MAX_KEY_DIM), shared_floats(MAX_KEY_DIM)
    head, strip = div_mod(block_x(), ceil_div(value_dim, PANEL))
    column = strip * PANEL + thread()
    within = offset + 4 * (block_x() * key_dim * PANEL + thread())
    for token in range(tokens):
        inputs = at(qkv, token * width)
        cuda.syncthreads()
        for row in range(thread(), key_dim, PANEL):
            query[row] = inputs[key_heads[head] * key_dim + row]
            key[row] = inputs[key_width + key_heads[head] * key_dim + row]
        cuda.syncthreads()
        if not _follows(sources, targets, token):
            for row in range(key_dim):
                state[row * PANEL] = floats_at(sources[token] + within)[row * PANEL]
        recalled = result = ZERO
        for row in range(key_dim):
            recalled = fma(key[row], state[row * PANEL], recalled)
        beta = gates[token * gates_width + head]
        decay = gates[token * gates_width + (gates_width >> 1) + head]
        value = inputs[2 * key_width + head * value_dim + column] if column < value_dim else ZERO
        delta = multiply(subtract(value, multiply(recalled, decay)), beta)
        for row in range(key_dim):
            state[row * PANEL] = updated = fma(key[row], delta, multiply(state[row * PANEL], decay))
            result = fma(query[row], updated, result)
        if column < value_dim:
            out[token * out_width + head * value_dim + column] = result
        if _leaves_state(targets, token, tokens):
            for row in range(key_dim):
                floats_at(targets[token] + within)[row * PANEL] = state[row * PANEL]


for _function in (convolve, delta_gates, delta_rule):
    kernel(_function, library="recurrent")
