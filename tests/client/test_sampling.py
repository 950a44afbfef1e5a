"""Sampling sorts only what it must, and chooses what a full sort would."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri_client.chat.tokenizer import Tokenizer
from colibri_client.generation import sampling
from colibri_client.generation.options import Options
from tests.support import tiny


def after_a_full_sort(logits, options, position):
    tokens = np.argsort(-logits, kind="stable")[: options.top_k or None]
    weights = np.exp((logits[tokens].astype(np.float64) - logits.max()) / options.temperature)
    totals = weights.cumsum()
    kept = min(totals.searchsorted(options.top_p * totals[-1]) + 1, np.count_nonzero(weights >= options.min_p))
    return tokens[totals.searchsorted(sampling._uniform(options.seed, position) * totals[kept - 1], side="right")]


@given(
    seed=st.integers(0, 1000),
    size=st.sampled_from([1, 5, 300, 5000]),
    spread=st.sampled_from([0, 0.01, 3, 100]),
    decimals=st.sampled_from([0, 6]),
    masked=st.sampled_from([0, 0.9]),
    temperature=st.sampled_from([1e-6, 0.7, 100]),
    top_k=st.sampled_from([0, 1, 40, 1000]),
    top_p=st.sampled_from([0, 0.3137, 0.9513, 1]),
    min_p=st.sampled_from([0, 0.05, 1]),
)
def test_the_token_is_that_of_a_full_sort(seed, size, spread, decimals, masked, **chosen):
    random = np.random.default_rng(seed)
    logits = (random.normal(size=size) * spread).round(decimals).astype(np.float32)
    logits[1:][random.random(size - 1) < masked] = -np.inf
    options = Options(seed=seed, **chosen)
    for position in range(5):
        assert sampling.sample(logits, options, position) == after_a_full_sort(logits, options, position)


def test_the_whole_vocabulary_is_not_sorted(monkeypatch):
    sizes, argsort = [], np.argsort
    monkeypatch.setattr(
        np, "argsort", lambda values, **options: sizes.append(len(values)) or argsort(values, **options)
    )
    logits = np.random.default_rng(0).normal(size=152_000).astype(np.float32)
    sampling.sample(logits, Options(top_k=0, seed=1), 0)
    assert 0 < sum(sizes) < 2000


@pytest.mark.parametrize(("window", "expected"), [(0, "aaaa"), (1, "baba"), (2, "bcab"), (-1, "bcda")])
def test_the_repetition_penalty_looks_as_far_back_as_it_is_told(window, expected):
    options = Options(temperature=0, repetition_penalty=100, repeat_last_n=window)
    sampler, logits = sampling.Sampler(Tokenizer(tiny.documents()), [ord("a")], options), np.zeros(259, np.float32)
    logits[list(b"abcd")] = [4, 3, 2, 1]
    assert bytes(sampler.choose(logits, position) for position in range(4)).decode() == expected
