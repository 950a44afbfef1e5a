import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from colibri_kernels.common.layout import activation_width, zero_padded, zeros
from colibri_kernels.cpu.steps import attention, encoder
from tests.kernels.helpers import activations, run, same_bits
from tests.kernels.test_attention import Conversation, heads, randoms


@given(columns=st.integers(1, 100), spread=st.sampled_from([1e-3, 1, 4, 1e4, 1e30]), random=randoms)
def test_gelu_is_exact_to_rounding(pool, columns, spread, random):
    x = (random.standard_normal((5, columns)) * spread).astype(np.float32)
    out = zeros((5, activation_width(columns)))
    run(pool, encoder.gelu, zero_padded(x), columns, out)
    expected = np.vectorize(lambda each: each * math.erfc(-each / math.sqrt(2)) / 2)(x.astype(np.float64))
    np.testing.assert_allclose(out[:, :columns], expected, rtol=1e-6, atol=3e-7)
    assert same_bits(out, activations(pool, out[:, :columns]))


def attend(pool, heads, texts):
    rows = [[zero_padded(x.reshape(len(x), -1)) for x in (text.q, text.k, text.v)] for text in texts]
    lengths = np.array([len(text.q) for text in texts])
    tables = np.repeat([text.table.ctypes.data for text in texts], lengths)
    location = attention.KVLocation("f32", tables, np.concatenate([np.arange(each) for each in lengths]), 0)
    out = zeros((lengths.sum(), activation_width(heads.queries * heads.dim)))
    run(pool, encoder.attend_bidirectional, np.block(rows), heads, location, np.repeat(lengths - 1, lengths), 0.4, out)
    return np.split(out[:, : heads.queries * heads.dim], np.cumsum(lengths)[:-1])


@settings(max_examples=15)
@given(heads=heads, lengths=st.lists(st.sampled_from([1, 2, 7, 32, 33, 270]), min_size=1, max_size=3), random=randoms)
def test_each_token_attends_to_all_of_its_own_sequence(pool, heads, lengths, random):
    texts = [Conversation(heads, length, random) for length in lengths]
    for text, result in zip(texts, attend(pool, heads, texts), strict=True):
        k, v = (x.repeat(heads.queries // heads.kv, axis=1).astype(np.float64) for x in (text.k, text.v))
        weights = np.exp(0.4 * text.q.transpose(1, 0, 2) @ k.transpose(1, 2, 0))
        expected = (weights / weights.sum(axis=2, keepdims=True) @ v.transpose(1, 0, 2)).transpose(1, 0, 2)
        np.testing.assert_allclose(result, expected.reshape(len(result), -1), atol=2e-5)
        assert same_bits(result, attend(pool, heads, [text])[0])
