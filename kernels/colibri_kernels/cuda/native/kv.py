"""Writing to the paged KV cache, whose blocks lie on the card as they do in RAM. `block_x` is the token."""

from collections.abc import Callable
from typing import NamedTuple

from numba import cuda

from colibri_kernels.common.layout import (
    KV_BLOCK,
    RUN_COUNT,
    RUN_GROUP,
    RUN_OFFSET,
    RUN_POSITION_STRIDE,
    RUN_STRIDE,
    RUN_TARGET,
    RUN_WORDS,
)
from colibri_kernels.cuda.abi import WARP
from colibri_kernels.cuda.native.instructions import ZERO, div_mod, from_half, to_half, where_less
from colibri_kernels.cuda.native.language import FloatPair, Floats, IntPair, Longs, device, kernel
from colibri_kernels.cuda.native.maths import maximum, padded, read_or_zero
from colibri_kernels.cuda.native.memory import (
    at,
    block_x,
    block_y,
    floats_at,
    longs_at,
    read_float_pair,
    shorts_at,
    thread,
    threads,
    words_at,
)
from colibri_kernels.cuda.native.rows import rotated

_LARGEST_HALF = 65504.0


class KVEncoding(NamedTuple):
    """Each function takes an address, and an index of elements from there."""

    name: str
    element_bytes: int
    read: Callable[[int, int], float]
    read_pair: Callable[[int, int], FloatPair]  # at an even index
    write: Callable[[int, int, float], None]


@device
def _read_f16(address: int, index: int) -> float:
    return from_half(shorts_at(address)[index])


@device
def _read_f16_pair(address: int, index: int) -> FloatPair:
    both = words_at(address + 2 * index)[0]
    return from_half(both), from_half(both >> 16)


@device
def _write_f16(address: int, index: int, value: float) -> None:
    value = maximum(value, -_LARGEST_HALF)
    shorts_at(address)[index] = to_half(where_less(value, _LARGEST_HALF, value, _LARGEST_HALF))


@device
def _read_f32(address: int, index: int) -> float:
    return floats_at(address)[index]


@device
def _read_f32_pair(address: int, index: int) -> FloatPair:
    return read_float_pair(floats_at(address), index)


@device
def _write_f32(address: int, index: int, value: float) -> None:
    floats_at(address)[index] = value


KV_ENCODINGS = (
    KVEncoding("f16", 2, _read_f16, _read_f16_pair, _write_f16),
    KVEncoding("f32", 4, _read_f32, _read_f32_pair, _write_f32),
)


@device
def locate(table: int, position: int) -> IntPair:
    """The address of a position's block, and its slot there."""
    block, slot = div_mod(position, KV_BLOCK)
    return longs_at(table)[block], slot


@device
def locate_group(table: int, group: int, ratio: int) -> IntPair:
    """The same for the compressed row of a group of `ratio` positions."""
    block, slot = locate(table, (group + 1) * ratio - 1)
    return block, div_mod(slot, ratio)[0]


def _define(encoding: KVEncoding) -> None:
    name, element_bytes, _, _, write = encoding

    def append(
        qkv: Floats,
        width: int,
        rope_table: Floats,
        pairs: int,
        is_interleaved: int,
        heads: int,
        kv_heads: int,
        dim: int,
        tables: Longs,
        positions: Longs,
        layer_offset: int,
    ) -> None:
        """`block_y` counts the query heads and then the KV heads. A thread rotates one pair."""
        kv_head = block_y() - heads
        head = at(qkv, block_x() * width + (block_y() * dim if kv_head < 0 else padded(heads * dim) + kv_head * dim))
        pair = thread()
        a = b = ZERO
        if pair < pairs:
            first, second = (2 * pair, 2 * pair + 1) if is_interleaved else (pair, pairs + pair)
            a, b = rotated(head[first], head[second], rope_table, pairs, pair)
        cuda.syncthreads()
        if pair < pairs:
            head[pair], head[pairs + pair] = a, b
        cuda.syncthreads()
        if kv_head >= 0:
            block, slot = locate(tables[block_x()], positions[block_x()])
            keys = block + layer_offset + kv_head * (dim + padded(dim)) * KV_BLOCK * element_bytes
            values = at(head, padded(kv_heads * dim))
            index = thread()
            while index < padded(dim):
                write(keys, dim * KV_BLOCK + slot * padded(dim) + index, read_or_zero(values, index, dim))
                if index < dim:
                    write(keys, index * KV_BLOCK + slot, head[index])
                index += threads()

    def append_latent(
        x: Floats, width: int, rank: int, rotary: int, tables: Longs, positions: Longs, layer_offset: int
    ) -> None:
        row = at(x, block_x() * width)
        block, slot = locate(tables[block_x()], positions[block_x()])
        entry = block + layer_offset + slot * (padded(rank) + padded(rotary)) * element_bytes
        for index in range(thread(), padded(rank), WARP):
            write(entry, index, read_or_zero(row, index, rank))
        for index in range(thread(), padded(rotary), WARP):
            write(entry, padded(rank) + index, read_or_zero(at(row, rank), index, rotary))

    def append_index(keys: Floats, width: int, dim: int, tables: Longs, positions: Longs, layer_offset: int) -> None:
        block, slot = locate(tables[block_x()], positions[block_x()])
        for index in range(thread(), dim, WARP):
            write(block + layer_offset, index * KV_BLOCK + slot, keys[block_x() * width + index])

    for function in (append, append_latent, append_index):
        kernel(function, f"{name}_{function.__name__}")


for _encoding in KV_ENCODINGS:
    _define(_encoding)


@kernel
def gather_kv(runs: Longs, shorts: int, tables: Longs, positions: Longs, out: int, token_bytes: int) -> None:
    """Pack each token's new KV state, for the CPU to write to RAM. An element is `shorts` 16-bit words."""
    run = at(runs, block_y() * RUN_WORDS)
    block, slot = locate(tables[block_x()], positions[block_x()])
    source = block + run[RUN_OFFSET] + div_mod(slot, run[RUN_GROUP])[0] * run[RUN_POSITION_STRIDE]
    target = shorts_at(out + block_x() * token_bytes + run[RUN_TARGET])
    for index in range(thread(), run[RUN_COUNT] * shorts, WARP):
        element, part = div_mod(index, shorts)
        target[index] = shorts_at(source + element * run[RUN_STRIDE])[part]
