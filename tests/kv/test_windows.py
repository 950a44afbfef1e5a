"""Layers with a sliding window free what it has passed, and no bit depends on that."""

import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import colibri_client
from colibri_client.engine.scheduler import Job
from colibri_client.generation.report import Report
from colibri_client.runtime.batch import Chunk
from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol
from tests.kernels.helpers import same_bits
from tests.kv.helpers import answer, answer_once, last_logits, listing, opened, prompt, saved_files
from tests.kv.test_recurrent import chat_prompt, kill_daemon, text
from tests.support import tiny
from tests.support.sandbox import wait_until

# In a block, each of the two layers with a window has 64 KiB, and the other has 8. A window reaches back two blocks.
GEMMA = tiny.GEMMA | {"head_dim": 128, "max_position_embeddings": 8192}
WHOLE_BYTES, TRIMMED_BYTES = 136 << 10, 17 << 9  # a sixteenth, which is more than the 8 KiB


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("models") / "m", **GEMMA)


def pages_of_kv(sandbox):
    """In bytes, as the kernel counts them."""
    descriptors = Path(f"/proc/{sandbox.status()['pid']}/fd").iterdir()
    return sum(
        512 * each.stat().st_blocks for each in descriptors if each.exists() and "colibrid-kv" in str(each.readlink())
    )


@pytest.mark.parametrize("is_committed", [True, False])
def test_a_long_sequence_keeps_only_its_window_whole(sandbox, model, is_committed):
    with opened(model) as runner, runner.engine.new_sequence() as sequence:
        for start in range(0, 3200, 320):
            runner.engine.forward([Chunk(sequence, prompt(3200)[start : start + 320], 0)])
            if is_committed:
                sequence.commit()
        sequence.reserve(1)
        wait_until(lambda: listing()["usage"]["ram_bytes"] == 98 * TRIMMED_BYTES + 3 * WHOLE_BYTES)
        assert pages_of_kv(sandbox) == 98 * 8192 + 3 * WHOLE_BYTES


@pytest.mark.parametrize("disk", ["1G", "0"])
def test_a_prompt_far_larger_than_the_budget_fits_as_plan_says(sandbox, model, disk):
    tokens = prompt(5000)
    expected = answer_once(model, tokens, prompt_cache=False).token_ids
    sandbox.colibrid("stop")
    sandbox.serve("9M", f"--kv-disk={disk}")
    plan = json.loads(sandbox.colibrid("plan", model, "--json").stdout)
    assert 5004 < plan["max_kv_tokens"] < 10000
    assert plan["window_bytes"] == pytest.approx(6 * 2 * 65536, rel=0.01)
    assert answer_once(model, tokens).token_ids == expected
    again = answer_once(model, tokens)
    assert (again.cached_tokens, again.token_ids) == (4992, expected)


@pytest.mark.parametrize("disk", ["1G", "1M", "0"])
@pytest.mark.slow_variants
def test_no_bit_depends_on_which_windows_are_left(sandbox, model, disk):
    sandbox.serve("64M", f"--kv-disk={disk}")
    tokens = prompt(700)
    salts = iter(range(1000))
    with opened(model) as runner:
        engine = runner.engine
        expected = runner.logits(tokens)

        @settings(max_examples=20, suppress_health_check=list(HealthCheck))
        @given(st.lists(st.tuples(st.integers(1, 700), st.integers(20, 200), st.booleans()), min_size=3, max_size=6))
        def check(prompts):
            salt = str(next(salts))
            left_open = []
            for length, chunk, stays in prompts:
                sequence = engine.new_sequence()
                sequence.resume(tokens[:length], salt)
                for start in range(len(sequence.tokens), length, chunk):
                    some = tokens[start : min(length, start + chunk)]
                    assert same_bits(engine.forward([Chunk(sequence, some, 1)])[0], expected[start + len(some) - 1])
                    sequence.commit()
                left_open.append(sequence) if stays and length < 700 else sequence.close()
            for sequence in left_open:
                done = len(sequence.tokens)
                assert same_bits(engine.forward([Chunk(sequence, [tokens[done]], 1)])[0], expected[done])
                sequence.close()

        check()


def test_a_prefix_is_reused_at_any_block_from_disk(sandbox, model):
    answer_once(model, prompt(2000))
    for is_killed in (False, True):
        if is_killed:
            kill_daemon(sandbox)
        with opened(model) as runner:
            known, logits = last_logits(runner, prompt(2000)[:1000])
            assert known == 992
            assert same_bits(logits, runner.logits(prompt(2000)[:1000])[-1])


def test_without_a_disk_the_window_before_the_answer_is_kept(sandbox, model):
    sandbox.serve("64M", "--kv-disk=0")
    first = ("user", text(1000, 0))
    with opened(model) as runner:
        answer(runner, chat_prompt(runner, first), max_tokens=300)
    with opened(model) as runner:
        assert answer(runner, chat_prompt(runner, first, ("assistant", "No."), ("user", "Why?"))).cached_tokens == 992
        assert answer(runner, chat_prompt(runner, ("user", first[1][:500]))).cached_tokens == 0


def test_a_damaged_window_costs_a_warning_and_no_bit(sandbox, model, caplog):
    tokens = prompt(1000)
    answer_once(model, tokens + prompt(1000, 1))
    with opened(model, chunk=100) as runner:  # so that its first blocks are trimmed while it runs
        answer(runner, tokens + prompt(1000, 2))
    for path in saved_files(sandbox):
        if int.from_bytes(path.read_bytes()[12:16], "little") == 14:
            tiny.flip_byte(path, 9000)
    with opened(model) as runner:
        known, logits = last_logits(runner, tokens[:500])
        assert known == 14 * 32
        assert same_bits(logits, runner.logits(tokens[:500])[-1])
    assert "is damaged" in caplog.text


def test_two_long_prompts_take_turns_in_a_budget_for_one(sandbox, model):
    prompts = [prompt(4000, seed) for seed in (1, 2)]
    expected = [answer_once(model, each, prompt_cache=False).token_ids for each in prompts]
    sandbox.colibrid("stop")
    sandbox.serve("8M")
    with opened(model) as runner:
        options = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}
        jobs = [Job(runner.new_generation(each, options, Report()), lambda _: None) for each in prompts]
        for job in jobs:
            runner.scheduler.submit(job)
        while runner.scheduler.waiting or runner.scheduler.active:
            runner.scheduler.step()
    assert [job.generation.report.token_ids for job in jobs] == expected


def test_a_trimmed_block_is_read_whole_or_refused(sandbox, model):
    for disk in ("1G", "0"):
        sandbox.colibrid("stop")
        sandbox.serve("64M", f"--kv-disk={disk}")
        answer_once(model, prompt(1000), max_tokens=40)
        with colibri_client.connect() as daemon:
            [prefix] = daemon.list_kv()["prefixes"]
            if disk == "0":
                with pytest.raises(ColibriError, match="its sliding windows were freed"):
                    daemon.read_kv(prefix["id"], 0)
            else:
                assert any(daemon.read_kv(prefix["id"], 0).data[:4096])


@pytest.mark.parametrize("ranges", [((0, 100),), ((4096, 0),), ((0, 8192), (4096, 12288)), ((0, 1 << 20),)])
def test_windows_that_are_not_pages_of_a_block_are_refused(ranges):
    with pytest.raises(ValueError, match="whole pages"):
        protocol.OpenKV("a", 16384, 0, 0, protocol.Windows(ranges, 1))
