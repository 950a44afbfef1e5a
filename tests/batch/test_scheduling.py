"""As many at once as memory holds, in few passes, and each with the answer that it would get alone."""

import random
from contextlib import closing

import pytest

from colibri_client.engine import memory_plan
from colibri_client.engine.runner import Runner
from colibri_client.engine.scheduler import Job
from colibri_client.engine.throughput import ThroughputScheduler
from colibri_client.generation.report import Report
from tests.batch.support import choices, many, request, text
from tests.support import tiny
from tests.support.sandbox import wait_until

FAMILIES = {"granite": {}, "glm": tiny.GLM, "gemma": tiny.GEMMA, "qwen35": tiny.QWEN35 | tiny.WITH_HEAD}


def submit(runner, scheduler, count, length, **options):
    """Jobs that don't tell the scheduler how long their answers will be."""
    jobs = []
    for seed in range(count):
        given = {"seed": seed, "ignore_eos": True, "raw": True} | options
        jobs.append(Job(runner.new_generation([*text(length, seed).encode()], given, Report()), lambda _: None))
        scheduler.submit(jobs[-1])
    return jobs


@pytest.mark.slow_variants
@pytest.mark.parametrize("family", FAMILIES)
def test_each_gets_what_it_would_get_alone(batch, tmp_path, family):
    batch.model = tiny.write_model(tmp_path / "m", **FAMILIES[family])
    grammar = {"grammar": 'root ::= ("item " [0-9]+ ", ")+'}
    batch.write(
        request(n, text(100, n % 2) + text(9 * n, n), max_tokens=5 + 2 * n, logprobs=1, **grammar if n % 3 else {})
        for n in range(12)
    )
    assert batch.summary("--prefill-chunk=200")["most_at_once"] > 6
    assert choices(batch.results) == batch.alone()


def test_prompts_fill_passes_beside_decoding(batch):
    batch.write(many(100, length=40, max_tokens=10))
    summary = batch.summary("--prefill-chunk=1000")
    assert (summary["forwards"], summary["most_at_once"]) == (4 + 9, 100)


def test_a_shared_prefix_is_computed_once_with_no_room_to_keep_it(sandbox, batch):
    sandbox.serve("6M", "--kv-disk=0")
    lines = [request(f"{topic}.{n}", text(640, topic) + str(n), max_tokens=2) for topic in range(8) for n in range(4)]
    random.Random(0).shuffle(lines)
    batch.write(lines)
    assert batch.summary()["cached_tokens"] == 8 * 3 * 640


def test_a_shared_prefix_counts_once_in_memory(sandbox, batch):
    sandbox.serve("6M")  # room for fewer than three of these, if they shared nothing
    batch.write([request(n, text(896) + str(n)) for n in range(8)])
    assert batch.summary()["most_at_once"] == 8


@pytest.mark.slow
def test_answers_that_outgrow_the_plan_are_paused_and_leave_room_for_others(sandbox, small):
    sandbox.serve("6M")
    with closing(Runner(small, None, None, 1, None)) as runner, closing(ThroughputScheduler(runner)) as scheduler:
        kv = scheduler.limits.kv
        jobs = submit(runner, scheduler, 4, 10, max_tokens=600)
        held = []
        while scheduler.waiting or scheduler.active:
            scheduler.step()
            held.append(runner.engine._kv.reserved_blocks() * kv.block_bytes)
        assert scheduler.most_at_once * kv.sequence_bytes(600) > memory_plan.KV_SHARE * kv.max_bytes >= max(held)
        for seed, job in enumerate(jobs):
            alone = Report()
            list(runner.generate(job.generation.prompt, {"seed": seed, "ignore_eos": True, "max_tokens": 600}, alone))
            assert job.generation.report.token_ids == alone.token_ids


def test_the_logits_of_a_pass_are_bounded_with_drafts_too(sandbox, small, monkeypatch):
    with closing(Runner(small, None, None, 1, None)) as runner:
        monkeypatch.setattr(memory_plan, "MAX_DECODE_BYTES", 6 * (runner.engine.scratch_bytes_per_token + 8 * 259))
        forward, rows = runner.engine.forward, []

        def counting(chunks, check):
            rows.append(sum(chunk.outputs for chunk in chunks))
            return forward(chunks, check)

        monkeypatch.setattr(runner.engine, "forward", counting)
        with closing(ThroughputScheduler(runner)) as scheduler:
            jobs = submit(runner, scheduler, 8, 5, grammar='start: "a sentence that is forced"', ignore_eos=False)
            while scheduler.waiting or scheduler.active:
                scheduler.step()
    assert {job.generation.report.text for job in jobs} == {"a sentence that is forced"}
    assert (max(rows), scheduler.most_at_once) == (6, 6)
    assert jobs[-1].generation.report.accepted_tokens


@pytest.mark.slow
def test_it_waits_for_memory_that_another_client_holds(sandbox, batch):
    sandbox.serve("6M")
    batch.write(many(4, length=100, max_tokens=100))
    with closing(Runner(batch.model, None, None, 1, None)) as runner, runner.engine.new_sequence() as sequence:
        kv = sequence.space.room
        sequence.reserve(32 * (kv.max_bytes // kv.block_bytes - 5))  # leaves room for a prompt, and no answer
        process = batch.start()
        wait_until(lambda: "Waiting for memory" in batch.log.read_text())
    assert process.wait() == 0
    assert choices(batch.results) == batch.alone()


@pytest.mark.slow
def test_an_answer_that_outgrows_the_budget_fails_alone_and_a_larger_one_mends_it(sandbox, batch, tmp_path):
    batch.model = tiny.write_model(tmp_path / "m", max_position_embeddings=8192)
    batch.write([request("long", text(1000), max_tokens=2500), *many(3)])
    sandbox.serve("6M")
    assert "--ram" in batch.run().stderr
    assert [result["custom_id"] for result in batch.results if result["error"]] == ["long"]
    sandbox.colibrid("stop")
    sandbox.serve("16M")
    assert batch.summary()["resumed"] == 3
    assert len(choices(batch.results)) == 4
