"""Attention to groups of positions, against a sort and against float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from colibri_kernels.common.layout import activation_width, padded, zeros
from colibri_kernels.cpu.steps import attention
from tests.kernels.helpers import run, same_bits
from tests.kernels.test_latent import Cache, randoms, rows_of

groups = st.sampled_from([1, 2, 4, 16])


def with_slack(values):
    """As in a layer, where keys follow the queries."""
    return rows_of(np.pad(values.reshape(len(values), -1), ((0, 0), (0, 32)), constant_values=7))


@pytest.mark.parametrize("cached", ["f32", "f16"])
@given(count=st.integers(1, 40), group=groups, tokens=st.integers(1, 12), heads=st.integers(1, 9), random=randoms)
def test_the_best_groups_are_kept_and_the_unfinished_one(pool, cached, count, group, tokens, heads, random):
    """Small integers make the means and the scores exact, and many of them equal."""
    size = (count + 1) * group - 1
    length = size + int(random.integers(1, 200))
    dim = int(random.integers(1, 40))
    keys = random.integers(-2, 3, (length, dim))
    asked = random.integers(-2, 3, (tokens, heads, dim))
    positions = random.integers(size, length, tokens)
    cache = Cache(cached, length, padded(dim))
    everywhere = cache.location(np.arange(length))
    means = zeros((length, padded(dim)))
    run(pool, attention.append_rows, rows_of(keys), 0, 1, dim, 1, everywhere)
    run(pool, attention.average_rows, group, everywhere, means)
    run(pool, attention.append_rows, means, 0, 1, dim, group, everywhere)
    selector = attention.Selector(tokens, size, group)
    run(pool, selector.choose_groups, with_slack(asked), attention.Heads(heads, 1, dim), cache.location(positions))
    for token, position in enumerate(positions):
        finished = (position + 1) // group
        pooled = keys[: finished * group].reshape(finished, group, dim).mean(axis=1)
        best = sorted(np.argsort(-np.maximum(asked[token] @ pooled.T, 0).sum(axis=0), kind="stable")[:count])
        expected = [number * group + member for number in [*best, finished] for member in range(group)]
        assert selector.positions[token].tolist() == expected[:size]


@pytest.mark.parametrize(("cached", "tolerance"), [("f32", 1e-5), ("f16", 5e-3)])
@settings(max_examples=15)
@given(
    kv_heads=st.integers(1, 3),
    sharing=st.integers(1, 19),
    dim=st.integers(1, 70),
    budget=st.sampled_from([16, 256]),
    group=groups,
    random=randoms,
)
def test_attention_matches_float64_alone_and_in_a_batch(
    pool, cached, tolerance, kv_heads, sharing, dim, budget, group, random
):
    length, heads, size = 290, kv_heads * sharing, budget + group - 1
    positions = np.arange(length)
    queries = random.standard_normal((length, heads, dim), np.float32)
    keys, values = random.standard_normal((2, length, kv_heads, dim), np.float32)
    cache = Cache(cached, length, 2 * kv_heads * padded(dim))
    keys_offset = cache.blocks.shape[1] // 2
    for stored, offset in ((values, 0), (keys, keys_offset)):
        location = cache.location(positions)._replace(layer_offset=offset)
        run(pool, attention.append_rows, with_slack(stored), 0, kv_heads, dim, 1, location)
    is_seen = np.tri(length, dtype=bool)
    selected = np.zeros((length, size), np.int64)
    for position in range(size, length):
        chosen = np.sort(random.permutation(position + 1)[: budget + (position + 1) % group])
        selected[position, : len(chosen)] = chosen
        is_seen[position] = np.isin(positions, chosen)

    def attend(last, splits):
        rows = attention.CachedRows(cache.location(positions[last]), keys_offset, kv_heads, padded(dim), dim)
        out = zeros((len(positions[last]), activation_width(heads * dim)))
        partials = attention.partials_for(splits, len(out) * heads, dim)
        partials.fill(np.nan)
        run(
            pool,
            attention.attend_rows,
            with_slack(queries[last]),
            heads,
            rows,
            selected[last],
            group,
            0.2,
            partials,
            out,
        )
        return out[:, : heads * dim]

    result = attend(slice(None), 0)
    by_head = [each.astype(np.float64).repeat(sharing, axis=1).swapaxes(0, 1) for each in (keys, values)]
    shares = np.exp(0.2 * queries.swapaxes(0, 1) @ by_head[0].swapaxes(1, 2)) * is_seen
    expected = (shares / shares.sum(axis=2, keepdims=True) @ by_head[1]).swapaxes(0, 1)
    np.testing.assert_allclose(result, expected.reshape(length, -1), atol=tolerance)
    for last, splits in ((slice(-1, None), 0), (slice(-4, None), 2), (slice(-50, None), 4)):
        assert same_bits(attend(last, splits), result[last])
