"""The kernels of DeltaNets and convolutions. Their state is in page-locked RAM: read once, and seldom written."""

from numba import cuda

from colibri_kernels.common.layout import LANES, MAX_KEY_DIM, PANEL
from colibri_kernels.cuda.native.instructions import ONE, ZERO, add, div_mod, fma, multiply, subtract
from colibri_kernels.cuda.native.language import Floats, Longs, device, kernel
from colibri_kernels.cuda.native.maths import ceil_div, exp, gated, sigmoid, softplus
from colibri_kernels.cuda.native.memory import at, block_x, floats_at, shared_floats, thread
from colibri_kernels.cuda.native.rows import own_column

_STRIP_VALUES = MAX_KEY_DIM * PANEL


@device
def follows(sources: Longs, targets: Longs, token: int) -> bool:
    """Whether this token belongs to the same sequence as the one before it."""
    return token > 0 and sources[token] == targets[token - 1]


@device
def leaves_state(targets: Longs, token: int, tokens: int) -> bool:
    return token + 1 == tokens or targets[token + 1] != targets[token]


def convolve(
    x: Floats,
    x_width: int,
    tokens: int,
    taps: Floats,
    earlier: int,
    token_taps: int,
    is_silu: int,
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
    while first > token - earlier and follows(sources, targets, first):
        first -= 1
    within = offset + 4 * (vector * earlier * LANES + place)
    source, target = floats_at(sources[first] + within), floats_at(targets[token] + within)
    total = ZERO
    for tap in range(earlier + 1):
        row = token - earlier + tap
        value = x[row * x_width + column] if row >= first else source[(earlier - first + row) * LANES]
        index = (vector * (earlier + 1) + tap) * LANES + place
        weight = taps[index]
        if token_taps:
            weight = add(weight, floats_at(token_taps)[token * (earlier + 1) * width + index])
        total = fma(value, weight, total)
        if tap and leaves_state(targets, token, tokens):
            target[(tap - 1) * LANES] = value
    out[token * width + column] = gated(total, 1.0, 1.0, 0.0) if is_silu else total


def delta_gates(x: Floats, width: int, rates: Floats, biases: Floats, half: int) -> None:
    row, head = at(x, block_x() * width), own_column()
    if head < half:
        row[head] = sigmoid(row[head])
        row[half + head] = exp(multiply(rates[head], softplus(add(row[half + head], biases[head]))))


def channel_decays(x: Floats, width: int, rates: Floats, biases: Floats, bound: float, is_bounded: int) -> None:
    row, column = at(x, block_x() * width), own_column()
    if column < width:
        gate = add(row[column], biases[column])
        if is_bounded:
            row[column] = exp(multiply(bound, sigmoid(subtract(0.0, multiply(rates[column], gate)))))
        else:
            row[column] = exp(multiply(rates[column], softplus(gate)))


def delta_rule(
    qkv: Floats,
    width: int,
    tokens: int,
    gates: Floats,
    gates_width: int,
    channels: int,
    channels_width: int,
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
    """A block takes one strip of one head's state through all tokens, in shared memory. A thread has one column.

    `channels` is the address of the decays of each channel, or 0.
    """
    decays = shared_floats(MAX_KEY_DIM)
    state = at(shared_floats(_STRIP_VALUES), thread())
    query, key = shared_floats(MAX_KEY_DIM), shared_floats(MAX_KEY_DIM)
    head, strip = div_mod(block_x(), ceil_div(value_dim, PANEL))
    column = strip * PANEL + thread()
    within = offset + 4 * (block_x() * key_dim * PANEL + thread())
    for token in range(tokens):
        inputs = at(qkv, token * width)
        decay = ONE if channels else gates[token * gates_width + (gates_width >> 1) + head]
        cuda.syncthreads()
        for row in range(thread(), key_dim, PANEL):
            channel = token * channels_width + key_heads[head] * key_dim + row
            decays[row] = floats_at(channels)[channel] if channels else decay
            query[row] = inputs[key_heads[head] * key_dim + row]
            key[row] = inputs[key_width + key_heads[head] * key_dim + row]
        cuda.syncthreads()
        if not follows(sources, targets, token):
            for row in range(key_dim):
                state[row * PANEL] = floats_at(sources[token] + within)[row * PANEL]
        recalled = result = ZERO
        for row in range(key_dim):
            recalled = fma(multiply(key[row], decays[row]) if channels else key[row], state[row * PANEL], recalled)
        beta = gates[token * gates_width + head]
        value = inputs[2 * key_width + head * value_dim + column] if column < value_dim else ZERO
        delta = multiply(subtract(value, multiply(recalled, decay)), beta)
        for row in range(key_dim):
            state[row * PANEL] = updated = fma(key[row], delta, multiply(state[row * PANEL], decays[row]))
            result = fma(query[row], updated, result)
        if column < value_dim:
            out[token * out_width + head * value_dim + column] = result
        if leaves_state(targets, token, tokens):
            for row in range(key_dim):
                floats_at(targets[token] + within)[row * PANEL] = state[row * PANEL]


for _function in (convolve, delta_gates, channel_decays, delta_rule):
    kernel(_function, library="recurrent")
