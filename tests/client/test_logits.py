"""Logits agree with transformers, and nothing about placement changes a bit of them."""

import time
from contextlib import closing

import numpy as np
import pytest

import colibri_client
from colibri_client.engine.runner import Runner
from colibri_client.runtime.batch import Chunk
from colibri_kernels.cpu.program import Program
from colibrid.cache.fetching import FIRST_LEASE_SECONDS
from tests.kernels.helpers import same_bits
from tests.kv.helpers import opened
from tests.support import tiny, worker

SMALLEST_RAM = "5M"


def logits_of(model, tokens=tiny.TOKENS, **options):
    with colibri_client.load(model, **options) as loaded:
        return loaded.logits(tokens)


@pytest.fixture
def expected(sandbox, wide):
    """The digest of the wide model's logits with everything in memory. The daemon then has its smallest budget."""
    sandbox.serve()
    digest = worker.digest(logits_of(wide, worker.TOKENS))
    sandbox.colibrid("stop")
    sandbox.serve(SMALLEST_RAM)
    return digest


@pytest.mark.parametrize("name", tiny.REFERENCES)
def test_logits_match_transformers(sandbox, tmp_path, name):
    logits = logits_of(tiny.write_model(tmp_path / name, **tiny.REFERENCES[name]))
    assert same_bits(logits_of(name, prefill_chunk=1), logits)
    assert (logits.shape, logits.dtype) == ((300, 259), np.float32)
    np.testing.assert_allclose(logits[tiny.RECORDED_POSITIONS], np.load(tiny.RECORDED_LOGITS)[name], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "olmoe", "qwen3", "glm", "deepseek", "glm4", "gemma4"])
def test_no_family_depends_on_the_cache_when_quantised(sandbox, tmp_path, family):
    width = {"qwen3": 4864, "gemma4": 4864, "deepseek": 1216}.get(family, 768)
    sizes = {"intermediate_size": 4864} if family in ("mixtral", "olmoe") else {"moe_intermediate_size": width}
    sizes |= {"hidden_size": 60} if family == "olmoe" else {}
    sandbox.colibrid(
        "pull", tiny.write_model(tmp_path / "m", **tiny.REFERENCES[family] | sizes), "--quant=int8", "--name=m"
    )
    whole = logits_of("m", tiny.TOKENS[:60])
    sandbox.colibrid("stop")
    sandbox.serve("7M" if family in ("glm", "deepseek") else SMALLEST_RAM)
    assert same_bits(logits_of("m", tiny.TOKENS[:60], prefill_chunk=7), whole)
    experts = sandbox.model_status("m")["experts"]
    assert experts["ram"] < experts["total"] / 2


@pytest.mark.slow_variants
@pytest.mark.parametrize("name", ["qwen35", "qwen35-dense", "qwen3-next", "gpt-oss"])
def test_a_pulled_model_is_close_to_its_checkpoint(sandbox, tmp_path, name):
    folder = tiny.write_model(tmp_path / "checkpoint", **tiny.REFERENCES[name])
    sandbox.colibrid("pull", folder, "--quant=int8", "--name=m")
    assert same_bits(logits := logits_of("m"), logits_of("m", prefill_chunk=7))
    assert np.corrcoef(logits.ravel(), logits_of(folder).ravel())[0, 1] > 0.97


@pytest.mark.slow_variants
@pytest.mark.parametrize("quant", [None, "int4-experts"])
def test_budget_chunks_and_threads_change_no_bit(sandbox, tmp_path, quant):
    folder = tiny.write_model(tmp_path / "m", intermediate_size=9216 if quant else 1280)
    sandbox.colibrid(*(("pull", folder, "--quant", quant) if quant else ("add", folder)))
    first = logits_of("m")
    for ram in ("20G", SMALLEST_RAM):
        sandbox.colibrid("stop")
        sandbox.serve(ram)
        for chunk, threads in [(1, 1), (1, 2), (7, 1), (7, 2), (512, 1), (512, 2), (100, 5)]:
            assert same_bits(logits_of("m", prefill_chunk=chunk, threads=threads), first), (ram, chunk, threads)
        assert sandbox.model_status("m")["experts"]["ram"] == (2 if ram == SMALLEST_RAM else 16)
    assert sandbox.model_status("m")["misses"] > 16


def test_sequences_in_a_ragged_batch_get_what_they_get_alone(sandbox, small):
    a, b = tiny.TOKENS[:80], tiny.TOKENS[100:140]
    with closing(Runner(small, None, None, None, None)) as runner:
        engine = runner.engine
        first, second = engine.new_sequence(), engine.new_sequence()
        engine.forward([Chunk(first, a[:70], 0)])
        together = engine.forward([Chunk(first, a[70:], 2), Chunk(second, b, 3)])
        assert same_bits(together, np.vstack([runner.logits(a)[-2:], runner.logits(b)[-3:]]))


@pytest.mark.slow
@pytest.mark.parametrize("chunk", [1, 512])
def test_two_clients_share_a_cache_smaller_than_a_layer(sandbox, expected, chunk):
    for each in worker.start_together(sandbox, ("wide", 5, chunk), ("wide", 5, 512)):
        assert worker.digests_of(each) == [expected] * 5
    assert sandbox.status()["ram"]["used_bytes"] <= 5 << 20


@pytest.mark.slow
@pytest.mark.parametrize("step", ["claim", "experts_hidden", "experts_output"])
@pytest.mark.parametrize("is_resident", [True, False], ids=["on a hit", "on a miss"])
def test_an_expert_overwritten_during_a_pause_is_computed_again(sandbox, tmp_path, monkeypatch, step, is_resident):
    """With one layer and one token, the two slots hold just the experts in use when the rival comes for them."""
    model = tiny.write_model(tmp_path / "m", num_hidden_layers=1, **tiny.WIDE)
    sandbox.serve(SMALLEST_RAM)
    pauses = []
    add = Program.add
    expected = logits_of(model, [5])
    if not is_resident:
        sandbox.colibrid("rm", "m")  # and its heat, or the experts would be back before they are missed
    with colibri_client.load(model) as rival, closing(Runner(model, None, None, None, None)) as runner:
        victim = runner.engine

        def pause():
            scratch = victim._batches[victim._latest_shape].lowering._scratch
            [mixture] = [each for each in scratch.values() if hasattr(each, "ready")]
            if mixture.ready[0] and not pauses:
                pauses.append(step)
                time.sleep(0 if is_resident else FIRST_LEASE_SECONDS * 1.5)  # a miss is leased, until that expires
                rival.logits(tiny.TOKENS)

        def add_with_pause(program, kernel, *arguments):
            add(program, kernel, *arguments)
            if kernel == step:
                program.pause_if(np.array([1]), pause)

        monkeypatch.setattr(Program, "add", add_with_pause)
        assert same_bits(runner.logits([5]), expected)
        assert pauses
        assert victim.misses.retries > 0
        assert (victim.misses.routing_counts.misses == 0) == is_resident


@pytest.mark.parametrize("changes", [{}, tiny.GLM | {"index_topk": 300}])
def test_split_kv_attention_has_the_same_bits(sandbox, tmp_path, changes):
    folder = tiny.write_model(tmp_path / "m", **changes)
    tokens = (tiny.TOKENS * 9)[:600]
    logits = []
    for chunk in (1, 3, 600):
        with colibri_client.load(folder, prefill_chunk=chunk) as model:
            logits.append(model.logits(tokens))
    assert all(same_bits(each, logits[-1]) for each in logits)


def test_a_long_prompt_reads_a_streamed_model_once(sandbox, wide):
    sandbox.serve("8M")
    answer = sandbox.answer(wide, "word " * 190, "--max-tokens=1")
    assert answer["forwards"] == 1
    assert answer["bytes_read"] <= 1.05 * sum(path.stat().st_size for path in wide.iterdir())
    sandbox.colibrid("stop")
    sandbox.serve("64M")
    logits_of(wide)
    assert sandbox.model_status("wide")["experts"]["ram"] == 16
    assert sandbox.answer(wide, "lord " * 190, "--max-tokens=1")["forwards"] == 2


def test_the_last_layer_reads_only_the_experts_of_tokens_that_want_logits(sandbox, tmp_path):
    with opened(tiny.write_model(tmp_path / "m")) as runner, runner.engine.new_sequence() as sequence:
        last = runner.engine.forward([Chunk(sequence, tiny.TOKENS, 1)])
        counted = runner.engine.misses.routing_counts
        assert counted.hits + counted.misses == 8 + 2
        assert counted.counts.sum() == 2 * 2 * len(tiny.TOKENS)  # heat and atlases learn from all the same
        assert last.tobytes() == runner.logits(tiny.TOKENS)[-1].tobytes()
