"""An MTP head drafts what an independent implementation does, and never changes an answer."""

import itertools
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from colibri_client.engine.runner import Runner
from colibri_client.generation.drafts import Drafter
from colibri_client.runtime.batch import Chunk
from tests.client.test_drafts import answer
from tests.support import tiny
from tests.support.glm_numpy import Glm

CONFIG = tiny.CONFIG | tiny.GLM
SCRIPT = [*b"abcdefghijklmnopqrstuvwxy"]


def head_logits(model):
    """For the first 40 of the tests' tokens."""
    with closing(Runner(model, None, None, None, None)) as runner, runner.engine.new_sequence() as sequence:
        runner.engine.forward([Chunk(sequence, tiny.TOKENS[:40], 0)])
        logits, _ = runner.engine.forward_mtp(Chunk(sequence, tiny.TOKENS[1:41], 40), 0, sequence.states)
        return logits[:, :259]


def test_the_numpy_reference_is_the_model_that_transformers_has():
    glm = Glm(CONFIG, tiny.tensors(CONFIG))
    logits = glm.linear("lm_head", glm.states(tiny.TOKENS))
    np.testing.assert_allclose(logits[tiny.RECORDED_POSITIONS], np.load(tiny.RECORDED_LOGITS)["glm"], atol=1e-4)


@pytest.mark.parametrize("has_indexer", [True, False], ids=["sparse", "as in a container"])
def test_the_heads_logits_match_numpy_in_every_round_and_after_a_reused_prefix(sandbox, tmp_path, has_indexer):
    weights = {name: x for name, x in tiny.tensors(CONFIG).items() if has_indexer or "4.self_attn.indexer" not in name}
    folder = tiny.write_model(tmp_path / "m", edit=lambda made: (made.clear(), made.update(weights)), **tiny.GLM)
    with closing(Runner(folder, None, None, None, 17)) as runner:
        forward = runner.engine.forward_mtp
        seen = []

        def watched(chunk, position, states):
            outputs = forward(chunk, position, states)
            seen.extend((len(chunk.sequence.tokens), logits[:259]) for logits in outputs[0])
            return outputs

        runner.engine.forward_mtp = watched
        answer(runner, [*tiny.TOKENS[:50], 1, 2, 3], draft=0, max_tokens=1)
        report = answer(runner, tiny.TOKENS[:60], draft=3, temperature=0, max_tokens=10)
    assert report.cached_tokens == 49
    assert len(seen) > 12
    tokens = tiny.TOKENS[:60] + report.token_ids
    for length in {length for length, _ in seen}:
        ours = [logits for each, logits in seen if each == length]
        expected = list(Glm(CONFIG, weights).draft_logits(tokens[: length + 1], len(ours)))
        np.testing.assert_allclose(ours, expected, atol=1e-4)


def parrot_with_head(folder, half):
    """The head passes on one half of its input. From the next token it predicts right; from the state, one too late."""

    def edit(weights):
        weights["model.layers.4.eh_proj.weight"][:, 64 * half :][:, :64] = np.eye(64)

    return tiny.write_parrot(folder, SCRIPT, edit=edit, **tiny.GLM)


@pytest.mark.parametrize("quant", [None, "int4"])
@pytest.mark.parametrize(("half", "accepted", "forwards"), [(0, 18, 7), (1, 0, 25)], ids=["right", "wrong"])
def test_a_constructed_head(sandbox, tmp_path, quant, half, accepted, forwards):
    folder = parrot_with_head(tmp_path / "m", half)
    sandbox.colibrid(*(("pull", folder, "--quant", quant) if quant else ("add", folder)), "--name=m")
    report = sandbox.answer("m", "Hi", "--draft=3", "--max-tokens=25", "--temperature=0")
    assert (report["token_ids"], report["accepted_tokens"], report["forwards"]) == (SCRIPT, accepted, forwards)
    assert report["drafted_tokens"] >= 18


@pytest.mark.parametrize("quant", [None, "int4"])
@pytest.mark.parametrize("family", ["qwen35", "qwen35-dense", "qwen3-next"])
@pytest.mark.slow_variants
def test_a_constructed_head_of_a_qwen(sandbox, tmp_path, family, quant):
    def edit(weights):
        weights["mtp.fc.weight"][:, :42] = np.eye(42)

    config = tiny.REFERENCES[family] | {"tie_word_embeddings": False}
    folder = tiny.write_parrot(tmp_path / "m", SCRIPT, edit=edit, **config)
    sandbox.colibrid(*(("pull", folder, "--quant", quant) if quant else ("add", folder)), "--name=m")
    report = sandbox.answer("m", "Hi", "--draft=3", "--max-tokens=25", "--temperature=0")
    assert (report["token_ids"], report["accepted_tokens"], report["forwards"]) == (SCRIPT, 18, 7)


@pytest.mark.parametrize(
    "family", ["glm", "glm4", "glm4-lite", "deepseek-v32", "qwen35-dense", "deepseek-v4", "glm5-next"]
)
def test_a_random_head_changes_no_sampled_token(sandbox, tmp_path, family):
    folder = tiny.write_model(tmp_path / "m", **tiny.REFERENCES[family])
    with closing(Runner(folder, None, 100, None, None)) as runner:
        plain, *drafted = (answer(runner, tiny.TOKENS[:30], draft=x, temperature=100, top_k=0) for x in (0, 2, "auto"))
    assert [each.token_ids for each in drafted] == [plain.token_ids] * 2
    assert drafted[0].drafted_tokens > 100


@pytest.mark.parametrize("missing", ["mlp.experts.3.up_proj", "eh_proj", "hnorm"])
def test_an_incomplete_head_is_left_out_with_a_warning(sandbox, tmp_path, missing):
    folder = tiny.write_model(tmp_path / "m", edit=lambda x: x.pop(f"model.layers.4.{missing}.weight"), **tiny.GLM)
    result = sandbox.client("run", folder, "Hi", "--draft=2", "--max-tokens=3", "--temperature=0", "--json")
    assert "will not draft tokens" in result.stderr
    assert '"drafted_tokens":0' in result.stdout


def speed_up(accuracy, cost_a_token, step_seconds=0.05, slowness=lambda _: 1):
    """Of a simulated answer of 1,000 tokens, against one with no drafts. A plain pass takes a second."""
    random = np.random.default_rng(0)
    text = [0]
    clock = [0.0]

    def draft(count):
        clock[0] += count * step_seconds
        return [len(text) + n if random.random() < accuracy else 0 for n in range(count)]

    drafter = Drafter(text, "auto", SimpleNamespace(step_seconds=step_seconds, draft=draft))
    passes = itertools.count()
    while len(text) < 1000:
        drafted = drafter.draft(room=100)
        drafter.note_time(len(drafted), (1 + len(drafted) * cost_a_token) * slowness(next(passes)))
        clock[0] += 1 + len(drafted) * cost_a_token
        for drafted_token in [*drafted, None]:
            text.append(len(text))
            drafter.append(text[-1])
            if drafted_token != text[-1]:
                break
    return len(text) / clock[0]


@pytest.mark.parametrize(
    "slowness",
    [lambda _: 1, lambda number: 5 if number < 3 else 1, lambda number: 8 if 20 <= number < 26 else 1],
    ids=["steady", "a cold start", "a stall"],
)
def test_auto_uses_a_head_only_while_it_pays(slowness):
    assert speed_up(0.85, 0.1, slowness=slowness) > 1.9
    assert speed_up(0.7, 0.85, slowness=slowness) > 0.96  # each token reads its own experts
    assert speed_up(0.85, 0.1, step_seconds=1, slowness=slowness) > 0.9
    assert speed_up(0, 0.1, slowness=slowness) > 0.96
