"""Predicting and prefetching the next layer's experts."""

from contextlib import closing

import numpy as np
import pytest

from colibri_client.engine.runner import Runner
from colibri_client.experts.prefetch import PAUSED_PASSES, TRIAL_PASSES, PassCosts, Predictor, PrefetchThrottle
from tests.kernels.helpers import same_bits
from tests.support import tiny

ALL_ABSENT = np.ones(8, bool)


def test_a_rank_that_is_mostly_wrong_is_not_prefetched_until_it_improves():
    predictor = Predictor()
    for truth, expected in [([4, 1], [4]), ([4, 6], [4, 6])]:
        for _ in range(60):
            asked = predictor.choose(np.array([[4, 6]]), ALL_ABSENT)
            predictor.score(np.isin(range(8), truth).astype(np.int64))
        assert asked == expected


def test_a_batch_asks_first_for_what_most_of_its_tokens_predict():
    assert Predictor().choose(np.array([[0, 7], [1, 7], [1, 7], [3, 2]]), ALL_ABSENT) == [7, 1, 0, 3, 2]


@pytest.mark.parametrize(("wait_with_prefetch", "share"), [(0.05, (0.9, 1)), (0.099, (0.1, 0.3))])
def test_prefetch_goes_on_only_while_it_saves_more_than_it_costs(wait_with_prefetch, share):
    throttle = PrefetchThrottle()
    is_on = []
    for _ in range(10 * (PAUSED_PASSES + TRIAL_PASSES)):
        is_on.append(not throttle.is_paused)
        throttle.note(PassCosts(10, wait_with_prefetch, 0.002) if is_on[-1] else PassCosts(10, 0.1))
    assert share[0] < np.mean(is_on) < share[1]


def test_predictions_are_mostly_right_and_change_no_bit(sandbox, tmp_path):
    folder = tiny.write_model(tmp_path / "m", num_hidden_layers=6, residual_multiplier=0.05, **tiny.WIDE)
    sandbox.serve()
    with closing(Runner(folder, None, None, None, None)) as runner:
        expected = runner.logits(tiny.TOKENS[:TRIAL_PASSES])
    sandbox.colibrid("stop")
    sandbox.serve("19M")
    with closing(Runner(folder, None, None, None, 1)) as runner:
        assert same_bits(runner.logits(tiny.TOKENS[:TRIAL_PASSES]), expected)
        predictor = runner.engine.misses.predictor
        assert predictor.right > 3 * predictor.wrong + 10
