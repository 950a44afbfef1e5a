"""Latent attention against keys and values that are formed in full, and the indexer against a sort."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from colibri_kernels.common.layout import KV_BLOCK, activation_width, latent_values, padded, zeros
from colibri_kernels.cpu.steps import attention
from colibri_kernels.quant.encodings import ENCODINGS
from tests.kernels.helpers import encode, matrix, pad, run, same_bits

heads = st.builds(
    attention.LatentHeads,
    st.integers(1, 9),
    st.integers(1, 150),
    st.integers(1, 40),
    st.integers(1, 20),
    st.integers(1, 70),
)
randoms = st.integers(0, 2**32 - 1).map(np.random.default_rng)


class Cache:
    def __init__(self, encoding, length, values):
        # Blocks start as NaN: positions that were never written must not matter.
        self.blocks = np.full((length // KV_BLOCK + 1, 4 * KV_BLOCK * values), 0xFF, np.uint8)
        self.encoding = encoding
        self.table = np.array([block.ctypes.data for block in self.blocks[::-1]])

    def location(self, positions):
        return attention.KVLocation(self.encoding, np.full(len(positions), self.table.ctypes.data), positions, 0)


def rows_of(values):
    return pad(values)[: len(values)]


def attend(pool, up, heads, location, queries, selected, splits=0):
    absorbed = zeros((len(queries) * heads.queries, latent_values(heads.rank, heads.rotary)))
    latents = zeros((len(absorbed), activation_width(heads.rank)))
    out = zeros((len(queries), activation_width(heads.queries * heads.value)))
    partials = attention.partials_for(splits, len(absorbed), heads.rank)
    partials.fill(np.nan)
    run(pool, attention.absorb, up, rows_of(queries.reshape(len(queries), -1)), heads, absorbed)
    run(pool, attention.attend_latent, absorbed, heads, location, selected, 0.2, partials, latents)
    run(pool, attention.expand, up, latents, heads, out)
    return out[:, : heads.queries * heads.value]


@pytest.mark.parametrize(
    ("encoding", "cached", "tolerance"),
    [("f32", "f32", 1e-5), ("int4-tile-v1", "f16", 0.04), ("int8-tile-v1", "f16", 0.04), ("int4-g64-v1", "f16", 0.04)],
)
@settings(max_examples=15)
@given(heads=heads, length=st.sampled_from([1, 33, 70, 300]), limit=st.sampled_from([0, 5, 260]), random=randoms)
def test_absorbed_attention_matches_float64_alone_and_in_a_batch(
    pool, encoding, cached, tolerance, heads, length, limit, random
):
    shape = (heads.queries * (heads.nope + heads.value), heads.rank)
    positions = np.arange(length)
    stored = encode(pool, encoding, random.standard_normal(shape) / heads.rank**0.5)
    up = matrix(encoding, stored, shape)
    cache = Cache(cached, length, latent_values(heads.rank, heads.rotary))
    latents = random.standard_normal((length, heads.rank + heads.rotary), np.float32)
    queries = random.standard_normal((length, heads.queries, heads.nope + heads.rotary), np.float32)
    is_seen = np.tri(length, dtype=bool)
    selected = np.zeros((length, limit), np.int64)
    for position in range(limit or length, length):
        selected[position] = np.sort(random.permutation(position + 1)[:limit])
        is_seen[position] = np.isin(positions, selected[position])
    run(pool, attention.append_latent, rows_of(latents), heads, cache.location(positions))
    result = attend(pool, up, heads, cache.location(positions), queries, selected)

    weights = ENCODINGS[encoding].decode(stored, shape).astype(np.float64).reshape(heads.queries, -1, heads.rank)
    keys, values = np.split(latents[:, : heads.rank] @ weights.swapaxes(1, 2), [heads.nope], axis=2)
    keys = np.concatenate([keys, np.tile(latents[:, heads.rank :], (heads.queries, 1, 1))], axis=2)
    shares = np.exp(0.2 * queries.swapaxes(0, 1) @ keys.swapaxes(1, 2)) * is_seen
    expected = (shares / shares.sum(axis=2, keepdims=True) @ values).swapaxes(0, 1).reshape(length, -1)
    np.testing.assert_allclose(result, expected, atol=tolerance)
    for last, splits in ((slice(-1, None), 0), (slice(-1, None), 2), (slice(-50, None), 4)):
        apart = attend(pool, up, heads, cache.location(positions[last]), queries[last], selected[last], splits)
        assert same_bits(apart, result[last])


@pytest.mark.parametrize("cached", ["f32", "f16"])
@given(count=st.integers(1, 90), tokens=st.integers(1, 12), queries=st.integers(1, 11), random=randoms)
def test_the_indexer_keeps_the_best_positions_and_of_equals_the_earliest(pool, cached, count, tokens, queries, random):
    """Small integers make the scores exact, and many of them equal."""
    length = count + int(random.integers(1, 200))
    dim = int(random.integers(1, 20))
    keys = random.integers(-2, 3, (length, dim))
    asked = random.integers(-2, 3, (tokens, queries, dim))
    weights = random.integers(-2, 3, (tokens, queries))
    positions = random.integers(count, length, tokens)
    cache = Cache(cached, length, padded(dim))
    selection = attention.Selector(tokens, count)
    run(pool, attention.append_index, rows_of(keys), dim, cache.location(np.arange(length)))
    scoring = (rows_of(asked.reshape(tokens, -1)), rows_of(weights), attention.Heads(queries, 1, dim))
    run(pool, selection.choose, *scoring, cache.location(positions))
    for token, position in enumerate(positions):
        scores = weights[token] @ np.maximum(asked[token] @ keys[: position + 1].T, 0)
        assert selection.positions[token].tolist() == sorted(np.argsort(-scores, kind="stable")[:count])
