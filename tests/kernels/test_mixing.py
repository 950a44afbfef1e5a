"""Compressors, mHC, attention residuals and clips, against float64, at sizes and magnitudes that tiny models lack."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from colibri_kernels.common.layout import MAX_STREAMS, compressor_values, padded, zeros
from colibri_kernels.cpu.steps import attention, block_residuals, compressed, streams
from colibri_kernels.cpu.steps.recurrent import StateLocation
from tests.kernels.helpers import run
from tests.kernels.test_latent import randoms, rows_of

dims = st.integers(1, 70)
spreads = st.sampled_from([0.1, 3, 300])  # of logits. The last would overflow a softmax that kept no maximum


def normal(random, *shape, spread=1):
    return (spread * random.standard_normal(shape)).astype(np.float32)


def softmax(x, axis):
    shares = np.exp(x.astype(np.float64) - x.max(axis, keepdims=True))
    return shares / shares.sum(axis, keepdims=True)


@given(dim=dims, ratio=st.integers(1, 9), overlaps=st.booleans(), spread=spreads, random=randoms)
def test_a_compressor_pools_each_group_wherever_a_chunk_ends(pool, dim, ratio, overlaps, spread, random):
    length, width = 4 * ratio, (1 + overlaps) * dim
    values, gates = normal(random, length, width), normal(random, length, width, spread=spread)
    biases = normal(random, ratio, width)
    x, out = np.hstack([rows_of(values), rows_of(gates)]), zeros((length, padded(dim)))
    state = zeros(compressor_values(dim, overlaps))
    for positions in np.split(np.arange(length), [random.integers(1, length)]):
        addresses = np.full(len(positions), state.ctypes.data)
        chunk = slice(positions[0], positions[-1] + 1)
        location = StateLocation(addresses, addresses, 0)
        run(pool, compressed.compress, x[chunk], dim, biases, overlaps, positions, location, out[chunk])
    members = np.stack([values.reshape(4, ratio, width), gates.reshape(4, ratio, width) + biases])
    for group in range(4):
        own = members[:, group, :, -dim:]
        value, gate = np.concatenate([members[:, group - 1, :, :dim], own], axis=1) if overlaps and group else own
        np.testing.assert_allclose(out[(group + 1) * ratio - 1, :dim], (softmax(gate, 0) * value).sum(0), atol=1e-5)


@given(count=st.integers(1, MAX_STREAMS), dim=dims, iterations=st.integers(1, 20), spread=spreads, random=randoms)
def test_streams_are_remixed_by_sinkhorns_matrix(pool, count, dim, iterations, spread, random):
    eps, gate_count = 1e-6, (2 + count) * count
    logits, before, output = normal(random, gate_count, spread=spread), normal(random, count, dim), normal(random, dim)
    gates, total = rows_of(logits[None]), rows_of(before.reshape(1, -1))
    run(pool, streams.gate, gates, count, np.ones_like(logits), np.zeros_like(logits), iterations, eps)
    run(pool, streams.weighted_sum, total, gates, count, dim, summed := zeros((1, padded(dim))))
    run(pool, streams.remix, rows_of(output[None]), gates, count, dim, total)
    shares = softmax(logits[2 * count :].reshape(count, count), 1) + eps
    for axis in [0, *[1, 0] * (iterations - 1)]:
        shares /= shares.sum(axis, keepdims=True) + eps
    pre, post = (1 + np.tanh(logits[: 2 * count].reshape(2, count) / 2)) / 2
    np.testing.assert_allclose(summed[0, :dim], (pre + eps) @ before, atol=1e-5)
    expected = 2 * np.outer(post, output) + shares.T @ before
    np.testing.assert_allclose(total[0, : count * dim], expected.ravel(), atol=1e-4)


@given(count=st.integers(1, 9), dim=dims, spread=spreads, random=randoms)
def test_attention_to_blocks_leaves_out_those_not_yet_written(pool, count, dim, spread, random):
    blocks, query = np.round(normal(random, count + 1, dim)), np.round(normal(random, dim, spread=spread))
    blocks[-1] = np.nan
    out = np.full((1, padded(dim)), np.nan, np.float32)
    run(pool, block_residuals.attend, rows_of(blocks).reshape(1, -1), count, rows_of(query[None])[0], 0.25, out)
    np.testing.assert_allclose(out[0, :dim], softmax(blocks[:-1] @ query / 4, 0) @ blocks[:-1], atol=1e-5)


@given(heads=st.integers(1, 5), dim=dims, position=st.integers(0, 1 << 20), spread=spreads, random=randoms)
def test_heads_are_clipped_and_then_scaled_by_their_position(pool, heads, dim, position, spread, random):
    values, gains = normal(random, heads, dim, spread=spread), normal(random, heads, dim)
    x, scales = rows_of(values.reshape(1, -1)), zeros((1, 16))
    run(pool, attention.fill_log_scales, np.array([position]), 8192, 0.1, scales)
    run(pool, attention.clip_heads, x, gains, 8.0, scales)
    gained = values.astype(np.float64) * gains
    clipped = gained * 8 / np.maximum(8, np.linalg.norm(gained, axis=1, keepdims=True))
    expected = clipped * (1 + 0.1 * np.log(max(1, (position + 1) / 8192)))
    np.testing.assert_allclose(x[0, : heads * dim], expected.ravel(), rtol=1e-5)
