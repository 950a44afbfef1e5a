"""Run again, a batch loses no line and doubles none."""

import errno
import json
import os
import random
import resource
import signal
import time

import pytest

from tests.batch.support import choices, many, request
from tests.support import tiny
from tests.support.sandbox import command, is_running, wait_until


def start_and_pause(batch, *flags):
    """Return a run that has written some results, and is stopped."""
    process = batch.start("--parallel=2", *flags)
    wait_until(lambda: batch.written)
    process.send_signal(signal.SIGSTOP)
    return process


@pytest.mark.slow_variants
@pytest.mark.parametrize("seed", range(4))
def test_kills_at_any_point_lose_and_double_nothing(batch, seed):
    choose = random.Random(seed)
    batch.write([*many(30, max_tokens=20), b"nonsense"])
    expected = choices(batch.to_stdout()[1:])
    for _ in range(5):
        target = batch.written + choose.randrange(5)
        process = batch.start("--parallel=3")
        wait_until(lambda target=target: batch.written >= min(target, 31))
        time.sleep(choose.random() / 50)
        process.kill()
        process.wait()
        if batch.written and choose.random() < 0.7:  # as if the kill had come in the middle of a write
            os.truncate(batch.output, max(0, batch.output.stat().st_size - choose.randrange(1, 600)))
    kept = batch.output.read_bytes().rpartition(b"\n")[0]
    assert 0 < batch.summary()["resumed"] < 30
    assert batch.output.read_bytes().startswith(kept)
    failure, *answers = batch.results
    assert (failure["error"]["line"], choices(answers)) == (31, expected)


@pytest.mark.parametrize("kept_bytes", [5, 200, -1])
def test_a_first_line_that_was_cut_short_is_mended(batch, kept_bytes):
    batch.write(many(2))
    batch.run()
    expected = choices(batch.results)
    batch.output.write_bytes(batch.output.read_bytes().splitlines(keepends=True)[0][:kept_bytes])
    assert batch.summary()["resumed"] == (kept_bytes == -1)  # which lacks only its newline
    assert choices(batch.results) == expected


def test_mended_and_new_lines_are_answered_and_nothing_else_changes(batch, tmp_path):
    batch.output.symlink_to(target := tmp_path / "elsewhere")
    batch.write([request("a"), request("b", temperature=-1), b"{", request("c", top_p=9)])
    batch.run()
    target.chmod(0o600)
    before = target.read_bytes()
    again = batch.summary()
    assert (again["resumed"], again["failed"], again["forwards"], target.read_bytes()) == (1, 3, 0, before)
    batch.write(
        [request("new"), request("b"), json.dumps(request("a"), separators=",:").encode(), request("c", top_p=9)]
    )
    assert batch.summary()["resumed"] == 1
    assert target.read_bytes().splitlines()[:2] == before.splitlines()[2:]
    assert [(each["custom_id"], bool(each["error"])) for each in batch.results] == [
        *[("c", True), ("a", False)],
        *[("new", False), ("b", False)],
    ]
    assert (batch.output.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o600)


def test_answers_to_other_work_are_refused_and_kept(sandbox, batch):
    lines = many(2)
    batch.write(lines)
    batch.run()
    with batch.output.open("ab") as file:
        file.write(b'{"id":"ba')
    before = batch.output.read_bytes()
    assert "other flags" in batch.run("--temperature=0", code=1).stderr
    batch.write([lines[0], request("1", "changed")])
    assert "'1', whose request in line 2" in batch.run(code=1).stderr
    batch.write(lines[1:])
    assert "'0', which is not in" in batch.run(code=1).stderr
    batch.write(lines)
    assert batch.summary("--draft=0", "--no-prompt-cache", "--parallel=1")["resumed"] == 2
    sandbox.colibrid("set", "small", "top_k=3")
    assert "other stored defaults" in batch.run(code=1).stderr
    sandbox.colibrid("add", batch.model, "--name=other")
    batch.model = "other"
    assert "another model" in batch.run(code=1).stderr
    assert batch.output.read_bytes() == before.removesuffix(b'{"id":"ba')


def test_some_other_file_is_refused_and_kept(batch):
    batch.write(many(1))
    foreign = json.dumps({"id": "batch_req_123", "custom_id": "0", "response": {}, "error": None})
    for content, reason in [
        ("my notes", "not a result"),
        ('{"custom_id": "0"}\n', "not a result"),
        (foreign, "not a result"),
        (foreign.replace("123", "v2_a_b"), "Upgrade"),
    ]:
        batch.output.write_text(content)
        assert reason in batch.run(code=1).stderr
        assert batch.output.read_text() == content
    batch.output = batch.input
    assert "is the input" in batch.run(code=2).stderr


def test_one_run_at_a_time_and_ctrl_c_leaves_whole_lines(batch):
    batch.write([b"{"])
    batch.run(code=1)  # so that the next run replaces the file, which must not end its lock
    batch.write(many(40, max_tokens=50))
    first = batch.start("--parallel=2")
    wait_until(lambda: batch.written > 1)
    first.send_signal(signal.SIGSTOP)
    try:
        assert "another batch is writing" in batch.run(code=1).stderr
    finally:
        first.send_signal(signal.SIGINT)
        first.send_signal(signal.SIGCONT)
    assert first.wait() == 130
    assert " left.\n" in batch.log.read_text()
    assert "Run the same command to resume" in batch.log.read_text()
    assert len(choices(batch.results)) == batch.summary()["resumed"] < len(choices(batch.results)) == 40


def test_an_output_that_is_deleted_meanwhile_ends_the_run(batch):
    batch.write(many(40, max_tokens=50))
    process = start_and_pause(batch)
    batch.output.unlink()
    process.send_signal(signal.SIGCONT)
    assert (process.wait(), "was deleted" in batch.log.read_text()) == (1, True)


def test_a_full_disk_ends_the_run_and_loses_nothing(sandbox, batch):
    batch.write(many(20))
    expected = choices(batch.to_stdout())
    arguments = command("colibri-client", "batch", batch.model, batch.input, "--output", batch.output)
    process = sandbox.spawn(arguments, text=True)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (3000, 3000))
    assert f"can't write {batch.output}" in process.communicate()[1]
    assert (process.returncode, batch.output.stat().st_size) == (1, 3000)
    assert batch.written == batch.summary()["resumed"] > 0
    assert choices(batch.results) == expected


def test_lines_that_a_dying_daemon_interrupts_are_tried_again(sandbox, batch):
    batch.write(many(20, max_tokens=50))
    expected = choices(batch.to_stdout())
    daemon = sandbox.status()["pid"]
    process = start_and_pause(batch)
    os.kill(daemon, signal.SIGKILL)
    wait_until(lambda: not is_running(daemon))
    process.send_signal(signal.SIGCONT)
    assert process.wait() == 0
    assert "Started the daemon" in batch.log.read_text()
    assert choices(batch.results) == expected


@pytest.mark.slow
def test_a_failing_drive_ends_the_run_and_fails_no_line(sandbox, batch, tmp_path):
    batch.model = tiny.write_model(tmp_path / "wide", **tiny.WIDE)
    batch.write(many(12))
    sandbox.serve_faulty("8M", {batch.model: {"rate": 2e8}})
    process = start_and_pause(batch)
    sandbox.set_rules({batch.model: {"errno": errno.EIO}})
    sandbox.colibrid("add", tiny.write_model(tmp_path / "any"))  # the daemon reads its rules when it opens a file
    process.send_signal(signal.SIGCONT)
    assert process.wait() == 1
    assert "can't go on" in batch.log.read_text()
    assert 0 < len(choices(batch.results)) < 12
    sandbox.serve_faulty("8M", {})
    batch.run()
    assert choices(batch.results) == batch.alone()
