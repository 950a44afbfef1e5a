"""A gated DeltaNet's kernels. Each takes a batch's tokens one by one, so no result depends on where a chunk ends."""

from colibri_kernels.common.layout import LANES, PANEL, Floats1D, Floats2D, Ints1D
from colibri_kernels.cpu.native.language import Floats, helper, kernel
from colibri_kernels.cpu.native.maths import ceil_div, exp, gated, sigmoid
from colibri_kernels.cpu.native.memory import address_of, load, store
from colibri_kernels.cpu.native.simd import absolute, fma, maximum, prefetch, read_f32, repeat_f32, splat, write_f32

_VECTOR_BYTES = 4 * LANES
_ROW_BYTES = 4 * PANEL  # of a strip
_PREFETCH_BYTES = 2048


@kernel
def convolve(
    start: int, stop: int, x: Floats2D, taps: Floats2D, sources: Ints1D, targets: Ints1D, offset: int, out: Floats2D
) -> None:
    """A work item is a vector of columns. Its state is a vector for each earlier token, the oldest first."""
    earlier = taps.shape[1] // LANES - 1
    for token in range(len(x)):
        for item in range(start, stop):
            source = sources[token] + offset + item * earlier * _VECTOR_BYTES
            target = targets[token] + offset + item * earlier * _VECTOR_BYTES
            total = fma(read_f32(source, LANES), load(taps[item], 0), splat(0.0))
            for tap in range(1, earlier):
                values = read_f32(source + tap * _VECTOR_BYTES, LANES)
                total = fma(values, load(taps[item], tap * LANES), total)
                write_f32(target + (tap - 1) * _VECTOR_BYTES, LANES, values)
            newest = load(x[token], item * LANES)
            total = fma(newest, load(taps[item], earlier * LANES), total)
            write_f32(target + (earlier - 1) * _VECTOR_BYTES, LANES, newest)
            store(out[token], item * LANES, gated(total, splat(1.0), 1.0, 0.0))


@helper
def _softplus(x: Floats) -> Floats:
    """max(x, 0) + log(1 + y), for y = exp(-|x|). That logarithm is 2 * atanh(y / (2 + y)), whose series is short."""
    y = exp(splat(0.0) - absolute(x))
    ratio = y / (splat(2.0) + y)
    square = ratio * ratio
    series = fma(fma(fma(splat(2 / 15), square, splat(2 / 13)), square, splat(2 / 11)), square, splat(2 / 9))
    series = fma(fma(fma(series, square, splat(2 / 7)), square, splat(2 / 5)), square, splat(2 / 3))
    return fma(fma(series, square, splat(2.0)), ratio, maximum(x, splat(0.0)))


@kernel
def delta_gates(start: int, stop: int, x: Floats2D, rates: Floats1D, biases: Floats1D) -> None:
    half = len(rates)
    for token in range(start, stop):
        row = x[token]
        for head in range(0, half, LANES):
            store(row, head, sigmoid(load(row, head)))
            store(row, half + head, exp(load(rates, head) * _softplus(load(row, half + head) + load(biases, head))))


@helper
def _recall(source: int, target: int, key: int, key_dim: int) -> tuple[Floats, Floats]:
    """key . S, for one strip. This is where a state comes in from memory."""
    low = high = splat(0.0)
    for row in range(key_dim):
        at = row * _ROW_BYTES
        for line in range(0, _ROW_BYTES, _VECTOR_BYTES):
            prefetch(source + at + line + _PREFETCH_BYTES)
            prefetch(target + at + line)
        low = fma(repeat_f32(key + 4 * row), read_f32(source + at, LANES), low)
        high = fma(repeat_f32(key + 4 * row), read_f32(source + at + _VECTOR_BYTES, LANES), high)
    return low, high


@kernel
def delta_rule(
    start: int,
    stop: int,
    qkv: Floats2D,
    gates: Floats2D,
    key_heads: Ints1D,
    key_width: int,
    key_dim: int,
    value_dim: int,
    sources: Ints1D,
    targets: Ints1D,
    offset: int,
    out: Floats2D,
) -> None:
    """A work item is one strip of one head's state, which stays in the L1 cache from token to token.

    One sweep over the strip updates it, and multiplies it by both this token's query and the next token's key.
    """
    tokens = len(qkv)
    strips = ceil_div(value_dim, PANEL)
    for item in range(start, stop):
        head, first = item // strips, item % strips * PANEL
        count = value_dim - first
        query_column = key_heads[head] * key_dim
        within = offset + item * key_dim * _ROW_BYTES
        recalled_low = recalled_high = splat(0.0)
        for token in range(tokens):
            source, target = sources[token] + within, targets[token] + within
            query = address_of(qkv[token], query_column)
            key = query + 4 * key_width
            value = address_of(qkv[token], 2 * key_width + head * value_dim + first)
            step = qkv.strides[0] if token + 1 < tokens else 0
            for line in range(0, 4 * key_dim, _VECTOR_BYTES):
                prefetch(query + step + line)
                prefetch(key + 2 * step + line)
            if token == 0 or sources[token] != targets[token - 1]:  # a sequence's first
                recalled_low, recalled_high = _recall(source, target, key, key_dim)
            beta = splat(gates[token, head])
            decay = splat(gates[token, gates.shape[1] // 2 + head])
            delta_low = (read_f32(value, count) - recalled_low * decay) * beta
            delta_high = (read_f32(value + _VECTOR_BYTES, count - LANES) - recalled_high * decay) * beta
            out_low = out_high = recalled_low = recalled_high = splat(0.0)
            for row in range(key_dim):
                at = row * _ROW_BYTES
                low = fma(repeat_f32(key + 4 * row), delta_low, read_f32(source + at, LANES) * decay)
                high = fma(repeat_f32(key + 4 * row), delta_high, read_f32(source + at + _VECTOR_BYTES, LANES) * decay)
                write_f32(target + at, LANES, low)
                write_f32(target + at + _VECTOR_BYTES, LANES, high)
                query_value, next_key = repeat_f32(query + 4 * row), repeat_f32(key + step + 4 * row)
                out_low, out_high = fma(query_value, low, out_low), fma(query_value, high, out_high)
                recalled_low, recalled_high = fma(next_key, low, recalled_low), fma(next_key, high, recalled_high)
            result = address_of(out[token], head * value_dim + first)
            write_f32(result, count, out_low)
            write_f32(result + _VECTOR_BYTES, count - LANES, out_high)
