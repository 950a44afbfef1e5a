"""Logits of prompts with images: transformers' own, and the same bits however they are computed."""

import numpy as np
import pytest

from colibri_client.engine.throughput import ThroughputScheduler
from tests.images.helpers import asking, count_tower_runs, prompt_logits
from tests.kernels.helpers import same_bits
from tests.kv.helpers import answer, opened
from tests.stages.conftest import machines  # noqa: F401  (a fixture)
from tests.stages.helpers import on_cluster
from tests.stages.test_bits import SAMPLED, run_together
from tests.support import tiny, towers

QUICK = ("qwen3.5", "gemma4")
NAMES = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in towers.MODELS]


@pytest.mark.parametrize("name", NAMES)
def test_logits_are_those_of_transformers_in_any_chunks(sandbox, tmp_path, name):
    with opened(towers.write_model(tmp_path / "m", name)) as runner:
        whole = prompt_logits(runner, towers.messages())
        assert np.abs(whole[towers.RECORDED_POSITIONS] - np.load(towers.RECORDED)[name]).max() < 1e-4
        for sizes in ([1], [3, 32, 2], np.random.default_rng(0).integers(1, 90, 20).tolist()):
            assert same_bits(prompt_logits(runner, towers.messages(), sizes), whole)


def test_whether_an_images_tokens_see_each_other_changes_gemmas_logits():
    recorded = np.load(towers.RECORDED)
    assert np.abs(recorded["gemma4"] - recorded["gemma4-causal"]).max() > 0.01


@pytest.mark.parametrize("name", QUICK)
def test_a_follow_up_runs_no_tower_and_another_image_shares_nothing(sandbox, tmp_path, monkeypatch, name):
    folder = towers.write_model(tmp_path / "m", name)
    runs = count_tower_runs(monkeypatch)
    first = [{"role": "system", "content": "Be brief. " * 9}, *asking(towers.png())]
    touched = towers.picture(101, 67)
    touched.putpixel((100, 66), (0, 0, 0))
    with opened(folder) as runner:
        prompt = runner.encode_chat(first)
        answer(runner, prompt)
    later = {
        "follow-up": [*first, {"role": "assistant", "content": "A cat."}, *asking(text="Sure?")],
        "same pixels": [first[0], *asking(towers.encoded(towers.picture(101, 67), "WEBP", lossless=True))],
        "one pixel": [first[0], *asking(touched)],
    }
    for kind, messages in later.items():
        runs.clear()
        with opened(folder) as runner:
            reused = prompt_logits(runner, messages, prompt_cache=True)
            assert len(runs) == (kind == "one pixel")
            fresh = prompt_logits(runner, messages)
        assert same_bits(reused, fresh[-len(reused) :])
        known = len(fresh) - len(reused)
        if kind == "one pixel":
            assert 64 <= known <= prompt.index(towers.OPENING)
        else:
            assert known > prompt.index(towers.CLOSING)


@pytest.mark.parametrize("name", QUICK)
def test_in_one_client_images_of_one_size_never_share_state(sandbox, tmp_path, monkeypatch, name):
    """Even where a block, or the part of one that a client keeps, ends at an image's first tokens."""
    runs = count_tower_runs(monkeypatch)
    with opened(towers.write_model(tmp_path / "m", name)) as runner:
        for length in range(44, 52):
            opening = [{"role": "system", "content": "x" * length}]
            for seed in (1, 2, 2):
                messages = [*opening, *asking(towers.png(seed=seed), text="")]
                reused = prompt_logits(runner, messages, prompt_cache=True)
                assert same_bits(reused, prompt_logits(runner, messages)[-len(reused) :])
                answer(runner, runner.encode_chat(messages))
        runs.clear()
        for salt in ("a", "b"):
            answer(runner, runner.encode_chat(messages), cache_salt=salt)
        assert len(runs) == 2


@pytest.mark.slow_variants
@pytest.mark.parametrize("name", ["gemma4", "qwen3.5", "flash-next"])
def test_batches_drafts_and_clusters_change_no_token(machines, tmp_path, name):  # noqa: F811
    folder = towers.write_model(tmp_path / "m", name, **({} if name == "gemma4" else tiny.WITH_HEAD))
    machines(2)
    chats = [towers.messages(), asking(text="Hi"), asking(towers.png(seed=1)), asking(towers.png(seed=2))]
    with opened(folder) as runner:
        prompts = [runner.encode_chat(messages) for messages in chats]
        expected = [answer(runner, each, draft=0, prompt_cache=False, **SAMPLED).token_ids for each in prompts]
        logits = prompt_logits(runner, chats[0])
        assert expected[2] != expected[3]
    for open_model in (opened, on_cluster):
        with open_model(folder, chunk=25) as runner:
            assert run_together(runner, runner.scheduler, prompts, prompt_cache=False)[0] == expected
            assert run_together(runner, ThroughputScheduler(runner), prompts)[0] == expected
            again = [answer(runner, each, draft=2, **SAMPLED) for each in prompts]
            assert [report.token_ids for report in again] == expected
            assert again[0].cached_tokens > 300
            assert same_bits(prompt_logits(runner, chats[0], [50]), logits)
