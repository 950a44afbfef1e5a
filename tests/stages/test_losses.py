"""A machine that is lost costs time, and no token."""

import pytest

from colibri_client.engine.scheduler import Job
from colibri_client.engine.throughput import ThroughputScheduler
from colibri_client.generation.report import Report
from colibrid.common.errors import ColibriError
from tests.kv.helpers import answer, answer_once, prompt
from tests.stages.helpers import layers_of, on_cluster
from tests.stages.test_bits import SAMPLED, STATEFUL, run_together
from tests.support import tiny


@pytest.mark.slow_variants
@pytest.mark.parametrize("kind", ["recurrent", "plain", "windows"])
def test_wherever_a_machine_dies_the_answers_go_on(machines, tmp_path, kind):
    folder = tiny.write_model(tmp_path / "m", **STATEFUL[kind])
    prompts = [prompt(40) * 2, prompt(70, seed=1)]
    options = {"max_tokens": 12, "draft": 2}
    expected = [answer_once(folder, tokens, **SAMPLED | options).token_ids for tokens in prompts]
    all_machines = machines(2)
    for calls in (1, 2, 3, 4, 6, 9, 13, 18, 25):
        victim = all_machines[calls % 2]
        with on_cluster(folder, chunk=30) as runner:
            assert len(layers_of(runner)) == 2
            victim.calls_left = calls
            assert run_together(runner, runner.scheduler, prompts, cache_salt=str(calls), **options)[0] == expected
            assert victim.name not in [name for name, _, _ in layers_of(runner)]
        victim.calls_left = None


def test_when_the_others_have_no_room_it_says_so_and_goes_on_once_they_have(others, tmp_path):
    folder = tiny.write_model(tmp_path / "m", hidden_size=1024, intermediate_size=16)
    _, (_, second) = others("24M", "24M")
    expected = answer_once(folder, prompt(9), max_tokens=9).token_ids
    with on_cluster(folder) as runner:
        second.calls_left = 8
        with pytest.raises(ColibriError, match=r"lost n1, and m doesn't fit the cluster.* n0 has 24\.0 MiB of RAM"):
            answer(runner, prompt(9), max_tokens=9)
        second.calls_left = None
        assert answer(runner, prompt(9), max_tokens=9).token_ids == expected


def test_after_a_loss_a_batch_goes_on_with_all_its_requests(machines, small):
    _, victim = machines(2)
    with on_cluster(small) as runner:
        scheduler = ThroughputScheduler(runner)
        for seed in range(4):
            generation = runner.new_generation(prompt(9, seed), {"ignore_eos": True, **SAMPLED}, Report())
            scheduler.submit(Job(generation, lambda piece: None))
        scheduler.step()
        victim.calls_left = 0
        while len(layers_of(runner)) == 2:
            scheduler.step()
        scheduler.step()
        assert len(scheduler.active) == 4
