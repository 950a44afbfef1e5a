"""A model that is cut into stages gives the bits that it gives whole."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from colibri_client.distributed.messages import Pass
from colibri_client.distributed.stage import Stage
from colibri_client.engine.scheduler import Job
from colibri_client.engine.throughput import ThroughputScheduler
from colibri_client.generation.report import Report
from colibri_client.runtime.batch import Chunk
from colibrid.formats.folders import read_manifest
from colibrid.formats.stages import stage_starts
from tests.gguf_models.test_families import MODELS as GGUF_MODELS
from tests.kernels.helpers import same_bits
from tests.kv.helpers import answer, answer_once, last_logits, opened, prompt
from tests.kv.test_same_bits import MODELS
from tests.stages.helpers import layers_of, logits_of, on_cluster
from tests.support import tiny
from tests.support.gguf_files import write_gguf

# Each of these has more than the residual between its layers, or more than KV blocks as its state.
QUICK = ("glm_moe_dsa", "inkling2_loop_text", "qwen4_exp_text")
FAMILIES = [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in MODELS]
STATEFUL = {
    "plain": {},
    "windows": tiny.GEMMA,
    "recurrent": tiny.QWEN35 | tiny.WITH_HEAD,
    "head": tiny.REFERENCES["glm4"],
}
SAMPLED = {"temperature": 1.0, "seed": 3, "max_tokens": 40}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cut_at_every_layer_changes_no_bit(machines, tmp_path, family):
    folder = tiny.write_model(tmp_path / "m", **MODELS[family])
    starts = stage_starts(read_manifest(folder))
    machines(len(starts))
    with on_cluster(folder) as runner, runner.engine.new_sequence() as sequence:
        assert [start for _, start, _ in layers_of(runner)] == starts
        parts = np.split(tiny.TOKENS, [130, 260, 261, 264, 299])
        found = [runner.engine.forward([Chunk(sequence, part.tolist(), len(part))]) for part in parts]
    assert same_bits(np.concatenate(found), logits_of(folder))


@pytest.mark.slow
@pytest.mark.parametrize("family", GGUF_MODELS)
def test_so_it_is_for_a_gguf(machines, tmp_path, family):
    path = write_gguf(tiny.write_model(tmp_path / "m", **GGUF_MODELS[family]), tmp_path / "m.gguf", Type.Q8_0)
    machines(len(stage_starts(read_manifest(path))))
    assert same_bits(logits_of(path, cluster=True), logits_of(path))


def test_only_the_residual_and_the_tables_go_to_a_stage(machines, small):
    first, second = machines(2)
    logits_of(small, cluster=True)
    for machine in (first, second):
        message = next(call[1] for call in machine.calls if call[0] == "forward")
        chunks, carried, *_ = Pass.decode(message.value if machine is second else message)
        assert sorted(values.shape for values in carried.values()) == [(130, 16), (130, 64)]
        assert len(chunks[0].tokens) == 130


@pytest.mark.slow_variants
@pytest.mark.parametrize("kind", ["recurrent", "plain", "windows", "head"])
def test_drafts_and_prefixes_work_as_on_one_machine(machines, tmp_path, kind):
    folder = tiny.write_model(tmp_path / "m", **STATEFUL[kind])
    tokens = [token % 16 for token in prompt(210)]  # Most pairs are there, so any answer finds drafts in it.
    options = SAMPLED | {"logit_bias": dict.fromkeys(range(16), 50)}
    expected = answer_once(folder, tokens, draft=0, **options).token_ids
    longer = [*tokens, *expected, 1, 2]
    with opened(folder) as runner:
        known, logits = last_logits(runner, longer)
    machines(2)
    with on_cluster(folder, chunk=50) as runner:
        report = answer(runner, tokens, draft=3, **options)
    assert (report.token_ids, report.cached_tokens) == (expected, 0)
    assert report.drafted_tokens > report.accepted_tokens
    with on_cluster(folder) as runner:
        found = last_logits(runner, longer)
    assert found[0] == known > len(tokens)
    assert same_bits(found[1], logits)


@pytest.mark.slow_variants
@pytest.mark.parametrize("kind", ["plain", "recurrent", "windows"])
def test_all_stages_go_back_to_the_prefix_that_the_poorest_has(sandbox, others, tmp_path, kind):
    folder = tiny.write_model(tmp_path / "m", **STATEFUL[kind])
    (_, second), _ = others("64M", "64M")
    tokens = prompt(400)
    with on_cluster(folder) as runner:
        answer(runner, tokens[:96], max_tokens=1)
    second.colibrid("stop")
    second.serve("64M", "--kv-disk=0")
    with on_cluster(folder) as runner:
        answer(runner, tokens[:300], max_tokens=1)
    second.colibrid("stop")  # It forgets the longer prompt, and the others don't.
    second.serve("64M")
    with on_cluster(folder) as runner, opened(folder) as alone:
        known, logits = last_logits(runner, tokens)
        assert known in (0, 96)
        assert same_bits(logits, last_logits(alone, tokens)[1])
        assert answer(runner, tokens, max_tokens=1).cached_tokens < 300 < answer(runner, [*tokens, 5]).cached_tokens


def run_together(runner, scheduler, prompts, **options):
    reports = [Report() for _ in prompts]
    for tokens, report in zip(prompts, reports, strict=True):
        generation = runner.new_generation(tokens, {"ignore_eos": True, **SAMPLED, **options}, report)
        scheduler.submit(Job(generation, lambda piece: None))
    most = 0
    while scheduler.waiting or scheduler.active:
        scheduler.step()
        most = max(most, len(scheduler._in_flight))
    return [report.token_ids for report in reports], most


@pytest.mark.parametrize("is_batch", [False, True])
def test_requests_and_chunks_are_in_flight_together(machines, tmp_path, is_batch):
    folder = tiny.write_model(tmp_path / "m", num_hidden_layers=3)
    prompts = [prompt(length, seed) for seed, length in enumerate((200, 5, 31, 64, 90, 17))]
    expected = [answer_once(folder, tokens, **SAMPLED).token_ids for tokens in prompts]
    first, *_ = machines(3)
    with on_cluster(folder, chunk=40) as runner:
        scheduler = ThroughputScheduler(runner) if is_batch else runner.scheduler
        assert run_together(runner, scheduler, prompts) == (expected, 3)
        passes = [Pass.decode(call[1]).chunks for call in first.calls if call[0] == "forward"]
        assert max(sum(len(chunk.tokens) == 1 for chunk in chunks) for chunks in passes) == 2
        assert run_together(runner, scheduler, prompts[:1], prompt_cache=False) == (expected[:1], 3)


@pytest.mark.slow
def test_a_stage_that_is_short_of_room_computes_a_chunk_in_parts(others, tmp_path, monkeypatch):
    folder = tiny.write_model(tmp_path / "m", model_type="mixtral", sliding_window=40, max_position_embeddings=1 << 15)
    tokens = prompt(12000)
    expected = answer_once(folder, tokens).token_ids
    others("7M", "7M")
    parts = []
    whole = Stage._compute_in_parts
    monkeypatch.setattr(Stage, "_compute_in_parts", lambda *arguments: parts.append(1) or whole(*arguments))
    with on_cluster(folder, chunk=12000) as runner:
        assert answer(runner, tokens).token_ids == expected
    assert parts


@pytest.mark.slow
@pytest.mark.parametrize("is_batch", [False, True])
def test_prompts_that_do_not_fit_a_stage_together_take_turns(others, tmp_path, monkeypatch, is_batch):
    folder = tiny.write_model(tmp_path / "m", **tiny.GEMMA | {"max_position_embeddings": 8192})
    prompts = [prompt(3936, seed) for seed in range(3)]
    options = {"max_tokens": 3, "prompt_cache": False}
    expected = [answer_once(folder, tokens, **SAMPLED | options).token_ids for tokens in prompts]
    others("6M")
    with on_cluster(folder) as runner:
        scheduler = ThroughputScheduler(runner) if is_batch else runner.scheduler
        assert run_together(runner, scheduler, prompts, **options)[0] == expected


def test_a_job_that_is_cancelled_in_flight_leaves_its_pass_to_the_others(machines, small, monkeypatch):
    expected = answer_once(small, prompt(9), **SAMPLED).token_ids
    machines(2)
    with on_cluster(small) as runner:
        kept, cancelled = (
            Job(runner.new_generation(tokens, {"ignore_eos": True, **SAMPLED}, Report()), lambda piece: None)
            for tokens in (prompt(9), prompt(200, seed=1))
        )
        scheduler = runner.scheduler
        scheduler.submit(kept)
        scheduler.submit(cancelled)
        forward = runner.engine.forward
        monkeypatch.setattr(runner.engine, "forward", lambda *given: scheduler.cancel(cancelled) or forward(*given))
        while scheduler.waiting or scheduler.active:
            scheduler.step()
    assert (kept.generation.report.token_ids, cancelled.generation.report.forwards) == (expected, 0)


def test_a_draft_that_the_caller_never_took_is_freed_on_the_stages(sandbox, machines, tmp_path):
    folder = tiny.write_model(tmp_path / "m", **STATEFUL["recurrent"])
    machines(2)
    with on_cluster(folder) as runner:
        with runner.engine.new_sequence() as sequence:
            runner.engine.forward([Chunk(sequence, prompt(9), 1)])
            runner.engine.send([Chunk(sequence, [1, 2, 3], 3, sequence.reserve_draft(2))])
            sequence.receive(None)  # and then Ctrl-C
        assert [member.actor._sequences for member, _ in runner.engine._pipeline.stages] == [{}, {}]
