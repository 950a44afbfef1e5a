"""The kernels of DeltaNets and convolutions. Each takes tokens one by one, so no result depends on a chunk's end."""

from colibri_kernels.common.layout import LANES, MAX_KEY_DIM, PANEL, Floats1D, Floats2D, Ints1D
from colibri_kernels.cpu.native.language import Floats, helper, kernel
from colibri_kernels.cpu.native.maths import ceil_div, exp, gated, sigmoid, softplus
from colibri_kernels.cpu.native.memory import address_of, float_scratch, load, store
from colibri_kernels.cpu.native.simd import fma, prefetch, read_f32, repeat_f32, splat, write_f32

_VECTOR_BYTES = 4 * LANES
_ROW_BYTES = 4 * PANEL  # of a strip
_PREFETCH_BYTES = 2048


@helper
def _tap(taps: Floats2D, token_taps: Floats2D, token: int, item: int, tap: int) -> Floats:
    shared = load(taps[item], tap * LANES)
    return shared + load(token_taps[token], item * taps.shape[1] + tap * LANES) if len(token_taps) else shared


@kernel
def convolve(
    start: int,
    stop: int,
    x: Floats2D,
    taps: Floats2D,
    token_taps: Floats2D,
    is_silu: int,
    sources: Ints1D,
    targets: Ints1D,
    offset: int,
    out: Floats2D,
) -> None:
    """A work item is a vector of columns. Its state is a vector for each earlier token, the oldest first."""
    earlier = taps.shape[1] // LANES - 1
    for token in range(len(x)):
        for item in range(start, stop):
            source = sources[token] + offset + item * earlier * _VECTOR_BYTES
            target = targets[token] + offset + item * earlier * _VECTOR_BYTES
            total = fma(read_f32(source, LANES), _tap(taps, token_taps, token, item, 0), splat(0.0))
            for tap in range(1, earlier):
                values = read_f32(source + tap * _VECTOR_BYTES, LANES)
                total = fma(values, _tap(taps, token_taps, token, item, tap), total)
                write_f32(target + (tap - 1) * _VECTOR_BYTES, LANES, values)
            newest = load(x[token], item * LANES)
            total = fma(newest, _tap(taps, token_taps, token, item, earlier), total)
            write_f32(target + (earlier - 1) * _VECTOR_BYTES, LANES, newest)
            store(out[token], item * LANES, gated(total, splat(1.0), 1.0, 0.0) if is_silu else total)


@kernel
def delta_gates(start: int, stop: int, x: Floats2D, rates: Floats1D, biases: Floats1D) -> None:
    half = len(rates)
    for token in range(start, stop):
        row = x[token]
        for head in range(0, half, LANES):
            store(row, head, sigmoid(load(row, head)))
            store(row, half + head, exp(load(rates, head) * softplus(load(row, half + head) + load(biases, head))))


@kernel
def channel_decays(start: int, stop: int, x: Floats2D, rates: Floats1D, biases: Floats1D, bound: float) -> None:
    for token in range(start, stop):
        for column in range(0, len(rates), LANES):
            rate, gate = load(rates, column), load(x[token], column) + load(biases, column)
            exponent = splat(bound) * sigmoid(splat(0.0) - rate * gate) if bound else rate * softplus(gate)
            store(x[token], column, exp(exponent))


@helper
def _decay_key(key: int, decays: int, key_dim: int, out: Floats1D) -> int:
    """Return the address of the key times its decays. That recalls from a state what the key would once it decayed."""
    for row in range(0, key_dim, LANES):
        store(out, row, read_f32(key + 4 * row, key_dim - row) * read_f32(decays + 4 * row, key_dim - row))
    return address_of(out, 0)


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


def _define(prefix: str, is_by_channel: bool) -> None:
    """A decay is one for each head, or as in Kimi Delta Attention one for each channel: each row of a head's state."""

    def delta_rule(
        start: int,
        stop: int,
        qkv: Floats2D,
        gates: Floats2D,
        decays: Floats2D,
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
        decayed_key = float_scratch(MAX_KEY_DIM)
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
                own_decays = address_of(decays, token) + 4 * query_column
                has_next = token + 1 < tokens
                step = qkv.strides[0] * has_next
                for line in range(0, 4 * key_dim, _VECTOR_BYTES):
                    prefetch(query + step + line)
                    prefetch(key + 2 * step + line)
                    if is_by_channel:
                        prefetch(own_decays + 2 * decays.strides[0] + line)
                if token == 0 or sources[token] != targets[token - 1]:  # a sequence's first
                    recalling = _decay_key(key, own_decays, key_dim, decayed_key) if is_by_channel else key
                    recalled_low, recalled_high = _recall(source, target, recalling, key_dim)
                next_key = key + step
                if is_by_channel:
                    next_key = _decay_key(next_key, own_decays + decays.strides[0] * has_next, key_dim, decayed_key)
                beta = splat(gates[token, head])
                decay = splat(1.0) if is_by_channel else splat(gates[token, gates.shape[1] // 2 + head])
                delta_low = (read_f32(value, count) - recalled_low * decay) * beta
                delta_high = (read_f32(value + _VECTOR_BYTES, count - LANES) - recalled_high * decay) * beta
                out_low = out_high = recalled_low = recalled_high = splat(0.0)
                for row in range(key_dim):
                    at = row * _ROW_BYTES
                    if is_by_channel:
                        decay = repeat_f32(own_decays + 4 * row)
                    key_value = repeat_f32(key + 4 * row)
                    low = fma(key_value, delta_low, read_f32(source + at, LANES) * decay)
                    high = fma(key_value, delta_high, read_f32(source + at + _VECTOR_BYTES, LANES) * decay)
                    write_f32(target + at, LANES, low)
                    write_f32(target + at + _VECTOR_BYTES, LANES, high)
                    query_value, next_value = repeat_f32(query + 4 * row), repeat_f32(next_key + 4 * row)
                    out_low, out_high = fma(query_value, low, out_low), fma(query_value, high, out_high)
                    recalled_low = fma(next_value, low, recalled_low)
                    recalled_high = fma(next_value, high, recalled_high)
                result = address_of(out[token], head * value_dim + first)
                write_f32(result, count, out_low)
                write_f32(result + _VECTOR_BYTES, count - LANES, out_high)

    kernel(delta_rule, prefix)


_define("", is_by_channel=False)
_define("channel_", is_by_channel=True)
