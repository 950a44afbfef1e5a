"""Recurrent state: the same bits however a sequence got there, and snapshots where later prompts need them."""

import json
import os
import signal
import time

import numpy as np
import pytest

import colibri_client
from colibri_client.chat.messages import Message
from colibri_client.chat.template import Rendering
from colibri_client.engine.scheduler import Job
from colibri_client.generation.report import Report
from colibri_client.runtime.sequence import MAX_RECURRENT_DRAFT
from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol
from tests.kernels.helpers import same_bits
from tests.kv.helpers import answer, answer_once, last_logits, listing, opened, prompt, saved_files
from tests.support import tiny
from tests.support.sandbox import is_running, wait_until

LONG = {"max_position_embeddings": 16384}
# A slot is 1 MiB and a block, so that a small budget has room for few.
LARGE_STATE = {"linear_key_head_dim": 160, "linear_value_head_dim": 128}


VARIANTS = {
    "plain": {},
    "with an MTP head": tiny.WITH_HEAD,
    "Flash-Next": tiny.FLASH_NEXT | tiny.WITH_HEAD | {"indexer_budget": 72},
}


@pytest.fixture(scope="module", params=VARIANTS.values(), ids=VARIANTS)
def model(request, tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("models") / "m", **tiny.QWEN35 | LONG | request.param)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("models") / "m", **tiny.QWEN35 | LONG | LARGE_STATE)


def kill_daemon(sandbox):
    # A file counts only once the index has its row, which is committed just after it.
    written = [*saved_files(sandbox), sandbox.home / "state/index/data.mdb"]
    wait_until(lambda: time.time() - max(path.stat().st_mtime for path in written) > 0.5)
    os.kill(pid := sandbox.status()["pid"], signal.SIGKILL)
    wait_until(lambda: not is_running(pid))


def snapshots():
    return sorted({position for prefix in listing()["prefixes"] for position in prefix["snapshots"]})


def snapshot_files(sandbox):
    """Once the daemon has stopped."""
    sandbox.colibrid("stop")
    sizes = {path: path.stat().st_size for path in sandbox.home.rglob("*.coli_kv")}
    return [path for path, size in sizes.items() if size > min(sizes.values())]


def test_drafts_change_no_sampled_token(sandbox, model):
    repeated = prompt(20) * 4
    with opened(model) as runner:
        plain, drafted = (answer(runner, repeated, draft=x, max_tokens=80, prompt_cache=False) for x in (0, 7))
    assert drafted.token_ids == plain.token_ids
    assert drafted.accepted_tokens < drafted.drafted_tokens <= MAX_RECURRENT_DRAFT * drafted.forwards


def chat_prompt(runner, *turns):
    return runner.template.encode_messages([Message(role, text) for role, text in turns], Rendering())


def text(length, seed):
    return bytes(97 + token % 26 for token in prompt(length, seed)).decode()


@pytest.mark.parametrize("is_killed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_agents_turns_compute_only_what_is_new_though_the_answers_are_rewritten(sandbox, model, is_killed):
    turns = [("system", text(300, 0))]
    header = len("assistant") + 2
    known = 0
    for turn in range(10):
        turns.append(("user", text(50 + 7 * turn, turn)))
        with opened(model) as runner:
            tokens = chat_prompt(runner, *turns)
            report = answer(runner, tokens, max_tokens=40)
            assert report.cached_tokens == known
            assert report.token_ids == answer(runner, tokens, max_tokens=40, prompt_cache=False).token_ids
            answer(runner, chat_prompt(runner, ("user", text(90, 100 + turn))))  # such as for a title
        known = len(tokens) - header
        turns.append(("assistant", text(20, 200 + turn)))  # without its reasoning
        if is_killed:
            kill_daemon(sandbox)


def test_an_answer_that_is_sent_back_whole_is_not_computed_again_even_after_a_crash(sandbox, model):
    first = prompt(100)
    tokens = first + answer_once(model, first, max_tokens=30).token_ids + prompt(10, 1)
    kill_daemon(sandbox)
    with opened(model) as runner:
        known, logits = last_logits(runner, tokens)
        assert known == 129
        assert same_bits(logits, runner.logits(tokens)[-1])


def test_a_new_conversation_reuses_the_system_prompt(sandbox, model):
    system = ("system", text(500, 0))
    with opened(model) as runner:
        answer(runner, chat_prompt(runner, system, ("user", text(80, 1))))
        report = answer(runner, chat_prompt(runner, system, ("user", text(80, 2))))
    assert report.cached_tokens == 500 + len("system") + 3


def test_a_snapshot_is_taken_where_two_prompts_part_and_at_intervals(sandbox, model):
    shared = prompt(4500)
    cached = [answer_once(model, shared + prompt(200, seed)).cached_tokens for seed in (1, 2, 3)]
    assert cached == [0, 4096, 4480]
    assert snapshots() == [4096, 4480, 4698, 4703]
    assert "4, the last at 4703" in sandbox.colibrid("kv", "list").stdout


def test_a_prompt_that_is_all_known_still_gets_its_last_logits(sandbox, model):
    tokens = prompt(128)
    first = answer_once(model, tokens, max_tokens=1)
    again = answer_once(model, tokens, max_tokens=1)
    assert (again.cached_tokens, again.token_ids) == (126, first.token_ids)


def test_damaged_snapshots_cost_a_warning_and_no_bit(sandbox, model, caplog):
    tokens = prompt(100)
    expected = answer_once(model, tokens).token_ids
    for path in snapshot_files(sandbox):
        tiny.flip_byte(path, 5000)
    report = answer_once(model, tokens)
    assert (report.cached_tokens, report.token_ids) == (0, expected)
    assert "is damaged" in caplog.text


def test_snapshots_outlive_a_damaged_index(sandbox, model):
    answer_once(model, prompt(100))
    saved_files(sandbox)
    sandbox.colibrid("stop")
    (sandbox.home / "state/index/data.mdb").write_bytes(bytes(8192))
    assert answer_once(model, prompt(100)).cached_tokens == 98


def test_deleting_a_prefix_deletes_its_snapshots(sandbox, model):
    answer_once(model, prompt(100))
    with colibri_client.connect() as daemon:
        [prefix] = daemon.list_kv()["prefixes"]
        assert prefix["size_bytes"] == sum(path.stat().st_size - 4096 for path in saved_files(sandbox))
        daemon.delete_kv(prefix["id"])
    assert not saved_files(sandbox)


def test_side_requests_leave_the_main_conversations_snapshots_on_a_full_disk(sandbox, large):
    sandbox.serve("64M", "--kv-disk=12M")
    main = prompt(2000)
    with opened(large) as runner:
        answer(runner, main)
        for seed in range(1, 12):
            answer(runner, prompt(70, seed))
    assert sum(path.stat().st_size for path in snapshot_files(sandbox)) <= 6 << 20
    assert answer_once(large, main).cached_tokens == 1998


def test_the_smallest_budget_gives_the_same_answer_without_spare_slots(sandbox, large):
    repeated = prompt(20) * 5
    expected = answer_once(large, repeated, draft=0, max_tokens=100, prompt_cache=False).token_ids
    sandbox.colibrid("stop")
    plan = json.loads(sandbox.colibrid("plan", large, "--json").stdout)
    assert plan["recurrent_bytes"] == 4 * 2 * (6 * 160 * 128 + 3 * (4 * 160 + 6 * 128))
    sandbox.serve(str(plan["min_ram_bytes"] + (1 << 17)))
    with opened(large) as runner:
        report = answer(runner, repeated, draft=3, max_tokens=100)
        assert (report.token_ids, report.drafted_tokens) == (expected, 0)
        with pytest.raises(ColibriError, match=r"the KV state of 4000 tokens needs .* --ram"):
            answer(runner, prompt(4000))


def test_spare_slots_make_way_for_blocks(sandbox, large):
    sandbox.serve("16M")
    with opened(large) as runner, runner.engine.new_sequence() as sequence:
        space = runner.engine._kv
        assert sequence.reserve_draft(3) == 3
        blocks = (space.room.max_bytes - 2 * space.states.slot_bytes) // space.blocks.slot_bytes
        sequence.reserve(32 * blocks)
        assert sequence.reserve_draft(3) == 0


def test_spare_slots_leave_room_for_another_conversation(sandbox, large):
    sandbox.serve("13M")
    with opened(large) as runner, runner.engine.new_sequence() as drafting:
        assert 0 < drafting.reserve_draft(3) < 3
        assert answer_once(large, prompt(100)).finish_reason == "length"


def test_a_preempted_answer_goes_on_from_its_snapshot(sandbox, model):
    options = {"temperature": 0, "max_tokens": 30, "ignore_eos": True, "draft": 0}
    with opened(model) as runner:
        expected = answer(runner, prompt(100), prompt_cache=False, **options).token_ids
        job = Job(runner.new_generation(prompt(100), options, report := Report()), lambda _: None)
        runner.scheduler.submit(job)
        for _ in range(20):
            runner.scheduler.step()
        job.generation.preempt()
        job.generation.begin(runner.engine)
        assert job.generation.prompt_left == 1
        while runner.scheduler.active:
            runner.scheduler.step()
    assert (report.token_ids, report.cached_tokens) == (expected, 0)


def test_a_snapshot_that_is_too_large_to_save_evicts_no_other(sandbox, model, large):
    sandbox.serve("64M", "--kv-disk=1500K")
    answer_once(model, prompt(100))
    answer_once(large, prompt(500))
    sandbox.colibrid("stop")
    assert answer_once(model, prompt(100)).cached_tokens == 98


def test_requests_for_slots_that_a_client_does_not_own_are_refused(sandbox, large):
    with opened(large) as runner, runner.engine.new_sequence() as first, runner.engine.new_sequence() as second:
        space = runner.engine._kv
        [slot] = space.ask(protocol.AllocateState(first.number, 1), protocol.Slots).slots
        tokens = np.zeros(4, "<u4").tobytes()
        for request in (
            protocol.FreeState(second.number, [slot]),
            protocol.FreeState(first.number, [slot, slot]),
            protocol.TakeSnapshot(second.number, slot, 0, tokens),
            protocol.TakeSnapshot(first.number, slot, 1, tokens),
            protocol.TakeSnapshot(first.number, slot, 0, tokens * 9),
            protocol.TakeSnapshot(first.number, slot, 0, tokens[:-1]),
            protocol.RestoreSnapshot(second.number, slot, tokens),
            protocol.AllocateState(first.number, 1 << 20),
        ):
            with pytest.raises(ColibriError, match=r"not a slot|don't follow|may have 64 slots"):
                space.ask(request, protocol.Done)
