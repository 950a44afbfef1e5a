import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from colibri_client.layers.delta_net import taps_by_vector
from colibri_kernels.common.layout import activation_width, padded, zeros
from colibri_kernels.cpu import steps
from colibri_kernels.cpu.steps import recurrent
from colibri_kernels.ops.recurrent import DeltaHeads
from tests.kernels.helpers import pad, run

SEEDS = st.integers(0, 1000)


def sigmoid(x):
    return 1 / (1 + np.exp(-x.astype(np.float64)))


def states_for(tokens, values, random):
    """One sequence, whose state moves to a new slot at some tokens. The first slot must stay as it is."""
    slots = zeros((tokens + 1, values))
    numbers = np.cumsum([0, 1, *random.integers(2, size=tokens - 1)])
    addresses = slots.ctypes.data + slots.strides[0] * numbers
    return slots, recurrent.StateLocation(addresses[:-1], addresses[1:], 0)


@given(columns=st.integers(1, 70), taps=st.integers(2, 5), tokens=st.integers(1, 9), seed=SEEDS)
def test_the_convolution_matches_float64(pool, columns, taps, tokens, seed):
    random = np.random.default_rng(seed)
    x = random.standard_normal((tokens, columns), np.float32)
    weights = random.standard_normal((columns, taps), np.float32)
    slots, state = states_for(tokens, (taps - 1) * padded(columns), random)
    out = zeros((tokens, padded(columns)))
    run(pool, recurrent.convolve, pad(x)[:tokens], taps_by_vector(weights), state, out)
    history = np.pad(x.astype(np.float64), ((taps - 1, 0), (0, 0)))
    sums = sum(history[tap : tap + tokens] * weights[:, tap] for tap in range(taps))
    np.testing.assert_allclose(out[:, :columns], sums * sigmoid(sums), atol=3e-6)
    assert not slots[0].any()


def test_the_gates_match_float64_over_their_whole_range(pool):
    values = np.linspace(-70, 70, 4096, dtype=np.float32)
    rates = -1 / np.logaddexp(0, values.astype(np.float64))  # so that every error of softplus counts in full
    gates = np.concatenate([values, values])[None]
    run(pool, recurrent.delta_gates, gates, rates.astype(np.float32), zeros(len(values)))
    np.testing.assert_allclose(gates[0], np.concatenate([sigmoid(values), np.full(len(values), np.exp(-1))]), 1e-6)


@given(
    keys=st.integers(1, 3),
    group=st.integers(1, 3),
    dims=st.tuples(st.integers(1, 40), st.integers(1, 70)),
    tokens=st.integers(1, 12),
    seed=SEEDS,
)
def test_the_delta_rule_matches_float64(pool, keys, group, dims, tokens, seed):
    random = np.random.default_rng(seed)
    heads = DeltaHeads(keys, keys * group, *dims)
    q, k = random.uniform(-1, 1, (2, tokens, keys, heads.key_dim)).astype(np.float32) / np.float32(heads.key_dim**0.5)
    v = random.standard_normal((tokens, heads.values, heads.value_dim), np.float32)
    gates = random.random((tokens, 2, padded(heads.values)), np.float32)
    key_heads = random.integers(keys, size=heads.values)
    slots, state = states_for(tokens, heads.state_values, random)
    qkv = np.hstack([each.reshape(tokens, -1) for each in (q, k, v)])
    out = zeros((tokens, padded(heads.value_width)))
    run(pool, recurrent.delta_rule, qkv, gates.reshape(tokens, -1), heads, key_heads, state, out)
    expected = np.zeros(v.shape)
    for head, key_head in enumerate(key_heads):
        matrix = np.zeros(dims)
        for token in range(tokens):
            beta, decay = gates[token, :, head]
            matrix *= decay
            matrix += np.outer(k[token, key_head], beta * (v[token, head] - k[token, key_head] @ matrix))
            expected[token, head] = q[token, key_head] @ matrix
    np.testing.assert_allclose(out[:, : heads.value_width], expected.reshape(tokens, -1), atol=2e-6)
    assert not out[:, heads.value_width :].any()
    assert not slots[0].any()


@given(columns=st.integers(1, 600), is_silu=st.booleans(), seed=SEEDS)
def test_a_gate_takes_its_columns_from_anywhere(pool, columns, is_silu, seed):
    random = np.random.default_rng(seed)
    x = zeros((3, activation_width(columns)))
    x[:, :columns] = values = random.standard_normal((3, columns), np.float32)
    gates = random.standard_normal((3, 50), np.float32)
    chosen = random.integers(50, size=columns)
    run(pool, steps.apply_gate, x, gates, chosen, is_silu)
    factors = sigmoid(gates) * (gates if is_silu else 1)
    np.testing.assert_allclose(x[:, :columns], values * factors[:, chosen], 1e-6)
    assert not x[:, columns : padded(columns)].any()
