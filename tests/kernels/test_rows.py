import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from colibri_kernels.common.layout import activation_width, zeros
from colibri_kernels.cpu import steps
from colibri_kernels.cpu.pool import Pool
from colibri_kernels.cpu.program import Program
from colibri_kernels.cpu.steps.mixture import RoutingArrays
from tests.kernels.helpers import pad, run


def route(pool, logits, top_k):
    routing = RoutingArrays(len(logits), top_k)
    run(pool, routing.top_k_softmax, logits, logits.shape[1])
    return routing


@given(columns=st.integers(1, 200), seed=st.integers(0, 1000))
def test_rms_norm_matches_float64(pool, columns, seed):
    random = np.random.default_rng(seed)
    x = random.standard_normal((4, columns), np.float32)
    weight = random.standard_normal(columns, np.float32)
    out = zeros((2, activation_width(columns)))
    run(pool, steps.rms_norm, pad(x), np.array([3, 1]), weight, 1e-2, out)
    picked = x[[3, 1]].astype(np.float64)
    np.testing.assert_allclose(
        out[:, :columns], picked / np.sqrt((picked**2).mean(1, keepdims=True) + 1e-2) * weight, 1e-6
    )


@given(logits=arrays(np.float32, (6, 11), elements=st.integers(-3, 3)), top_k=st.integers(1, 11))
def test_routing_breaks_ties_by_lowest_index(pool, logits, top_k):
    routing = route(pool, logits, top_k)
    best = np.argsort(-logits, axis=1, kind="stable")[:, :top_k]
    assert (routing.experts == best).all()
    weights = np.exp(np.take_along_axis(logits, best, axis=1).astype(np.float64))
    np.testing.assert_allclose(routing.weights, weights / weights.sum(axis=1, keepdims=True), rtol=1e-6)


@given(logits=arrays(np.float32, (4, 9)), top_k=st.integers(1, 9))
def test_routing_is_in_range_for_any_logits(pool, logits, top_k):
    grouped = RoutingArrays(4, top_k)
    run(pool, grouped.top_k_sigmoid, pad(logits)[:4], logits[0], 3, 2, True)
    for chosen in [*route(pool, logits, top_k).experts, *grouped.experts]:
        assert len(set(chosen) & set(range(9))) == top_k


@given(
    logits=arrays(np.float32, (5, 12), elements=st.integers(-3, 3)),
    bias=arrays(np.float32, 12, elements=st.sampled_from([0, 34])),
    groups=st.sampled_from([(1, 1), (3, 1), (4, 2), (6, 5)]),
)
def test_a_sigmoid_router_chooses_with_its_bias_and_weights_without(pool, logits, bias, groups):
    plain = RoutingArrays(5, 12)
    run(pool, plain.top_k_sigmoid, pad(logits)[:5], np.zeros(12, np.float32), 1, 1, False)
    scores = np.take_along_axis(plain.weights, plain.experts.argsort(axis=1), axis=1)
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-logits)), rtol=1e-6)
    routing = RoutingArrays(5, 4)
    run(pool, routing.top_k_sigmoid, pad(logits)[:5], bias, *groups, True)
    grouped = (scores + bias).reshape(5, groups[0], -1)
    ranks = np.argsort(-np.sort(grouped)[..., -2:].sum(axis=2), kind="stable").argsort()
    best = np.argsort(-np.where(ranks[..., None] < groups[1], grouped, -1).reshape(5, 12), kind="stable")[:, :4]
    assert (routing.experts == best).all()
    chosen = np.take_along_axis(scores, best, axis=1)
    np.testing.assert_allclose(routing.weights, chosen / chosen.sum(axis=1, keepdims=True), rtol=1e-6)


def test_exp_is_accurate_down_to_its_floor(pool):
    x = np.linspace(-90, 0, 20_001, dtype=np.float32)
    shares = route(pool, np.stack([np.zeros_like(x), x], axis=1), 2).weights.astype(np.float64)
    np.testing.assert_allclose(shares[:, 1] / shares[:, 0], np.where(x < -80, 0, np.exp(x.astype(np.float64))), 4e-7)


@pytest.mark.parametrize("threads", [1, 2, 9])
def test_every_work_item_of_every_step_runs_exactly_once(threads):
    program = Program()
    ones = np.ones((100, 32), np.float32)
    totals = zeros((100, 32))
    for rows in range(101):
        steps.add_scaled(program, ones[:rows], 1.0, totals)
    with Pool(threads) as pool:
        for _ in range(200):
            pool.run(program)
    assert (totals == 200 * np.arange(100, 0, -1)[:, None]).all()


def test_a_program_pauses_only_while_its_flag_is_set(pool):
    program = Program()
    flag = np.array([1])
    total = zeros((1, 32))
    seen = []
    steps.add_scaled(program, np.ones((1, 32), np.float32), 1.0, total)
    program.pause_if(flag, lambda: seen.append(total[0, 0]))
    twice = Program()
    twice.extend(program)
    twice.extend(program)
    pool.run(twice)
    flag[0] = 0
    pool.run(twice)
    assert (seen, total[0, 0]) == ([1, 2], 4)


@pytest.mark.parametrize("wrong", [np.ones((1, 32)), np.ones(32, np.float32), np.ones((2, 64), np.float32)[:, ::2]])
def test_an_array_of_the_wrong_kind_never_reaches_compiled_code(wrong):
    with pytest.raises(TypeError, match="add_scaled takes f2"):
        steps.add_scaled(Program(), wrong, 1.0, zeros((2, 32)))
