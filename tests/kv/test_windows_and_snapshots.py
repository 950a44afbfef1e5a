"""Models that have both sliding windows and recurrent state, and what `plan` says of their state."""

import json

import pytest

from colibri_client.runtime.batch import Chunk
from tests.kernels.helpers import same_bits
from tests.kv.helpers import answer, last_logits, listing, opened, prompt
from tests.kv.test_recurrent import chat_prompt, text
from tests.support import tiny
from tests.support.sandbox import wait_until

LONG = {"max_position_embeddings": 8192}
# Their windows take most of a block, and nothing in one is padded.
MODELS = {
    "deepseek_v4": tiny.V4_RELEASED | LONG | {"head_dim": 256, "index_head_dim": 128},
    "inkling": tiny.INKLING | LONG | {"head_dim": 32, "swa_head_dim": 256, "num_key_value_heads": 1},
}
GLM = tiny.GLM5_NEXT | LONG | {"kv_lora_rank": 64, "index_head_dim": 128}


@pytest.fixture(scope="module", params=MODELS.values(), ids=MODELS)
def model(request, tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("models") / "m", **request.param)


@pytest.mark.parametrize("config", [*MODELS.values(), GLM], ids=[*MODELS, "glm5_next"])
def test_a_long_sequence_takes_what_plan_says(sandbox, tmp_path, config):
    sandbox.colibrid("pull", tiny.write_model(tmp_path / "source", **config), "--name=m")
    plan = json.loads(sandbox.colibrid("plan", "m", "--context=2048", "--json").stdout)
    with opened("m") as runner, runner.engine.new_sequence() as sequence:
        for start in range(0, 2047, 256):
            runner.engine.forward([Chunk(sequence, prompt(2047)[start : start + 256], 0)])
        sequence.commit()
        space = sequence.space.room
        assert space.sequence_bytes(2048) == pytest.approx(plan["context_bytes"], rel=0.03)
        assert 0 <= space.state_bytes - space.block_bytes - plan["recurrent_bytes"] < 4096
        # The last chunk is whole too, until the sequence grows again.
        chunk_bytes = 8 * (space.block_bytes - space.trimmed_block_bytes)
        wait_until(lambda: listing()["usage"]["ram_bytes"] <= space.sequence_bytes(2048) + chunk_bytes)


@pytest.mark.parametrize("disk", ["1G", "0"])
def test_a_snapshot_is_used_only_where_its_window_is_whole(sandbox, model, disk):
    sandbox.serve("20G", f"--kv-disk={disk}")
    tokens = prompt(900)
    with opened(model) as runner:
        expected = runner.logits(tokens)
        with runner.engine.new_sequence() as sequence:
            sequence.resume(tokens, branches=[100, 416])
            for start in range(0, 800, 50):
                runner.engine.forward([Chunk(sequence, tokens[start : start + 50], 0)])
                sequence.commit(tokens[start + 50])
        for length, snapshot in ((430, 416), (810, 800), (110, 100 if disk != "0" else 0)):
            known, logits = last_logits(runner, tokens[:length])
            assert known == snapshot
            assert same_bits(logits, expected[length - 1])


@pytest.mark.slow
def test_an_agents_turns_compute_only_what_is_new_with_no_disk(sandbox, model):
    sandbox.serve("20G", "--kv-disk=0")
    turns = [("system", text(300, 0))]
    known = 0
    with opened(model, chunk=64) as runner:
        for turn in range(4):
            turns.append(("user", text(150, turn)))
            tokens = chat_prompt(runner, *turns)
            report = answer(runner, tokens, max_tokens=150, draft=2)
            assert report.cached_tokens == known
            assert report.token_ids == answer(runner, tokens, max_tokens=150, draft=0, prompt_cache=False).token_ids
            known = len(tokens) - len("assistant") - 2
            turns.append(("assistant", text(20, 200 + turn)))  # without its reasoning
