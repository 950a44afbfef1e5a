import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from colibri_kernels.common.layout import KV_BLOCK, activation_width, kv_head_values, padded, zeros
from colibri_kernels.cpu.steps import NO_ROWS, attention
from tests.kernels.helpers import run, same_bits

heads = st.builds(
    lambda kv, group, half: attention.Heads(kv * group, kv, 2 * half),
    st.integers(1, 3),
    st.integers(1, 9),
    st.integers(1, 40),
)
windows = st.sampled_from([attention.NO_WINDOW, 1, 3, 32, 45, 256, 270])
randoms = st.integers(0, 2**32 - 1).map(np.random.default_rng)


class Conversation:
    def __init__(self, heads, length, random):
        self.q, self.k, self.v = (
            random.standard_normal((length, count, heads.dim), np.float32)
            for count in (heads.queries, heads.kv, heads.kv)
        )
        # Blocks start as NaN, in 16 and 32 bits: positions that were never written must not matter.
        self.blocks = np.full((length // KV_BLOCK + 1, 4 * heads.kv * kv_head_values(heads.dim)), 0xFF, np.uint8)
        self.table = np.array([block.ctypes.data for block in self.blocks[::-1]])


def frequencies(dim):
    return (100.0 ** -(np.arange(0, dim, 2) / dim)).astype(np.float32)


def attend(pool, encoding, heads, tokens, window, splits=0, sinks=None):
    """`tokens` lists a conversation and a position for each row."""
    parts = [np.array([getattr(each, name)[at].ravel() for each, at in tokens]) for name in "qkv"]
    qkv = np.hstack([np.pad(part, [(0, 0), (0, padded(part.shape[1]) - part.shape[1])]) for part in parts])
    positions = np.array([at for _, at in tokens])
    tables = np.array([each.table.ctypes.data for each, _ in tokens])
    rope_table = zeros((len(tokens), heads.dim))
    out = zeros((len(tokens), activation_width(heads.queries * heads.dim)))
    location = attention.KVLocation(encoding, tables, positions, 0)
    partials = attention.partials_for(splits, len(tokens) * heads.queries, heads.dim)
    partials.fill(np.nan)
    run(pool, attention.fill_rope_table, positions, frequencies(heads.dim), 1.0, rope_table)
    run(pool, attention.append, qkv, rope_table, heads, location)
    run(
        pool,
        attention.attend,
        qkv,
        heads,
        location,
        window,
        0.4,
        partials,
        out,
        NO_ROWS if sinks is None else sinks[None],
    )
    return out[:, : heads.queries * heads.dim]


def reference(conversation, heads, stored_as, window, sinks=None):
    length = len(conversation.q)
    angles = np.arange(length, dtype=np.float32)[:, None, None] * frequencies(heads.dim)

    def rotate(x):
        turned = (x[..., : heads.dim // 2] + 1j * x[..., heads.dim // 2 :]) * np.exp(1j * angles.astype(np.float64))
        return np.concatenate([turned.real, turned.imag], axis=-1)

    k, v = (
        x.astype(stored_as).repeat(heads.queries // heads.kv, axis=1) for x in (rotate(conversation.k), conversation.v)
    )
    scores = 0.4 * rotate(conversation.q).transpose(1, 0, 2) @ k.transpose(1, 2, 0).astype(np.float64)
    weights = np.triu(np.tril(np.exp(scores)), 1 - min(window, length))
    totals = weights.sum(axis=2, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return (weights / totals @ v.transpose(1, 0, 2)).transpose(1, 0, 2).reshape(length, -1)


@pytest.mark.parametrize(("encoding", "stored_as", "tolerance"), [("f32", np.float32, 2e-5), ("f16", np.float16, 2e-3)])
@settings(max_examples=30)
@given(heads=heads, length=st.sampled_from([1, 31, 33, 70, 257, 530]), random=randoms, window=windows)
def test_attention_matches_float64(pool, encoding, stored_as, tolerance, heads, length, random, window):
    conversation = Conversation(heads, length, random)
    result = attend(pool, encoding, heads, [(conversation, at) for at in range(length)], window)
    np.testing.assert_allclose(result, reference(conversation, heads, stored_as, window), atol=tolerance)


@pytest.mark.parametrize("encoding", ["f32", "f16"])
@settings(max_examples=30)
@given(heads=heads, random=randoms, window=windows)
def test_ragged_batches_give_the_bits_of_one_whole_batch(pool, encoding, heads, random, window):
    conversations = [Conversation(heads, length, random) for length in (530, 45)]
    whole = {
        each: attend(pool, encoding, heads, [(each, at) for at in range(len(each.q))], window) for each in conversations
    }
    done = dict.fromkeys(conversations, 0)
    for each in conversations:
        each.blocks.fill(0xFF)
    while rows := [
        (each, at)
        for each in conversations
        for at in range(done[each], min(len(each.q), done[each] + random.choice([1, 1, 7, 40])))
    ]:
        for (each, at), result in zip(
            rows, attend(pool, encoding, heads, rows, window, random.choice([0, 3, 4, 8])), strict=True
        ):
            assert same_bits(result, whole[each][at])
            done[each] = at + 1


@settings(max_examples=20)
@given(heads=heads, length=st.sampled_from([1, 33, 530]), random=randoms, window=windows)
def test_sinks_match_float64_and_keep_their_bits_in_splits(pool, heads, length, random, window):
    conversation = Conversation(heads, length, random)
    sinks = 3 * random.standard_normal(heads.queries, np.float32)
    whole = attend(pool, "f32", heads, [(conversation, at) for at in range(length)], window, sinks=sinks)
    np.testing.assert_allclose(whole, reference(conversation, heads, np.float32, window, sinks), atol=2e-5)
    assert same_bits(attend(pool, "f32", heads, [(conversation, length - 1)], window, 4, sinks), whole[-1:])
