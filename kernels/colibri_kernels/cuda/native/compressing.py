"""Pooling groups of positions into one row each, storing those rows, and scoring them."""

from colibri_kernels.common.layout import LANES
from colibri_kernels.cuda.abi import SCORED_GROUPS, WARP
from colibri_kernels.cuda.native.instructions import ZERO, add, div_mod, divide, fma
from colibri_kernels.cuda.native.kv import KV_ENCODINGS, KVEncoding, locate, locate_group
from colibri_kernels.cuda.native.language import Floats, Longs, Words, device, kernel
from colibri_kernels.cuda.native.maths import lane, lane_sum, maximum, order_key, padded, read_or_zero
from colibri_kernels.cuda.native.memory import at, block_x, block_y, floats_at, thread
from colibri_kernels.cuda.native.pooling import Mean, pool
from colibri_kernels.cuda.native.recurrent import follows, leaves_state
from colibri_kernels.cuda.native.rows import own_column

_MEAN_BYTES = 3 * 4 * LANES


@device
def _read_mean(address: int) -> Mean:
    return floats_at(address)[0], floats_at(address)[LANES], floats_at(address)[2 * LANES]


@device
def _write_mean(address: int, mean: Mean) -> None:
    floats_at(address)[0], floats_at(address)[LANES], floats_at(address)[2 * LANES] = mean


@device
def _add_member(mean: Mean, row: Floats, gates_column: int, biases: Floats, column: int, dim: int) -> Mean:
    gate = add(read_or_zero(at(row, gates_column), column, dim), read_or_zero(biases, column, dim))
    return pool(mean, gate, read_or_zero(row, column, dim))


def compress(
    x: Floats,
    x_width: int,
    tokens: int,
    dim: int,
    biases: Floats,
    ratio: int,
    overlaps: int,
    positions: Longs,
    sources: Longs,
    targets: Longs,
    offset: int,
    out: Floats,
    width: int,
) -> None:
    """A thread takes one column through all tokens. The state lies in page-locked RAM, so it stays in registers."""
    column = own_column()
    if column >= width:
        return
    vector, own_lane = div_mod(column, LANES)
    within = offset + vector * (1 + overlaps) * _MEAN_BYTES + 4 * own_lane
    own = following = (ZERO, ZERO, ZERO)
    for token in range(tokens):
        if not follows(sources, targets, token):
            own = _read_mean(sources[token] + within)
            if overlaps:
                following = _read_mean(sources[token] + within + _MEAN_BYTES)
        place = div_mod(positions[token], ratio)[1]
        if place == 0:
            own, following = following, (ZERO, ZERO, ZERO)
        row, place_biases = at(x, token * x_width), at(biases, place * (1 + overlaps) * dim)
        own = _add_member(own, at(row, overlaps * dim), x_width >> 1, at(place_biases, overlaps * dim), column, dim)
        out[token * width + column] = divide(own[2], own[1]) if place == ratio - 1 else ZERO
        if overlaps:
            following = _add_member(following, row, x_width >> 1, place_biases, column, dim)
        if leaves_state(targets, token, tokens):
            _write_mean(targets[token] + within, own)
            if overlaps:
                _write_mean(targets[token] + within + _MEAN_BYTES, following)


kernel(compress, library="compressed")


def _define(encoding: KVEncoding) -> None:
    name, element_bytes, read, _, write = encoding

    def pool_rows(
        biases: Floats,
        ratio: int,
        tables: Longs,
        positions: Longs,
        values_offset: int,
        gates_offset: int,
        out: Floats,
        width: int,
    ) -> None:
        token, column = block_x(), own_column()
        if column >= width:
            return
        members = 0 if div_mod(positions[token] + 1, ratio)[1] else ratio
        mean = (ZERO, ZERO, ZERO)
        for member in range(members):
            block, slot = locate(tables[token], positions[token] + 1 - ratio + member)
            gate = add(read(block + gates_offset, slot * width + column), biases[member * width + column])
            mean = pool(mean, gate, read(block + values_offset, slot * width + column))
        out[token * width + column] = divide(mean[2], mean[1]) if members else ZERO

    def append_compressed(
        x: Floats, width: int, dim: int, ratio: int, tables: Longs, positions: Longs, offset: int
    ) -> None:
        group, place = div_mod(positions[block_x()], ratio)
        if place == ratio - 1:
            block, slot = locate_group(tables[block_x()], group, ratio)
            for column in range(thread(), padded(dim), WARP):
                write(block + offset, slot * padded(dim) + column, read_or_zero(at(x, block_x() * width), column, dim))

    def score_compressed(
        queries: Floats,
        width: int,
        weights: Floats,
        weights_width: int,
        heads: int,
        dim: int,
        ratio: int,
        tables: Longs,
        positions: Longs,
        offset: int,
        limit: int,
        first_token: int,
        keys: Words,
        capacity: int,
    ) -> None:
        """A half warp takes each group, and its threads share the heads."""
        token = first_token + block_x()
        count = div_mod(positions[token] + 1, ratio)[0]
        if positions[token] < limit or block_y() * SCORED_GROUPS >= count:
            return
        number = block_y() * SCORED_GROUPS + div_mod(thread(), LANES)[0]
        block, slot = locate_group(tables[token], min(number, count - 1), ratio)
        row = block + offset + slot * padded(dim) * element_bytes
        total = ZERO
        for head in range(lane(), heads, LANES):
            product = ZERO
            for column in range(dim):
                product = fma(queries[token * width + head * dim + column], read(row, column), product)
            total = fma(weights[token * weights_width + head], maximum(product, ZERO), total)
        total = lane_sum(total)
        if lane() == 0 and number < count:
            keys[block_x() * capacity + number] = order_key(total)

    for function in (pool_rows, append_compressed, score_compressed):
        kernel(function, f"{name}_{function.__name__}", "compressed")


for _encoding in KV_ENCODINGS:
    _define(_encoding)
