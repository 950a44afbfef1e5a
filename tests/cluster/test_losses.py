"""Machines that die or hang in the middle of an answer."""

import json
import os
import signal

import pytest

from tests.support import tiny
from tests.support.ray_nodes import signal_all
from tests.support.sandbox import command

FLAGS = ("--max-tokens=1500", "--ignore-eos", "--seed=1", "--draft=0")


def begin(head, *arguments, **variables):
    """Returns once it is answering, with the first bytes of the answer."""
    env = os.environ | {"COLIBRI_HOME": str(head.home)} | variables
    process = head.spawn(command("colibri-client", "run", *arguments, "--cluster", *FLAGS), env=env, bufsize=0)
    process.stdin.close()
    return process, process.stdout.read(1)


def finish(process, start):
    text, said = start + process.stdout.read(), process.stderr.read().decode()
    assert "Traceback" not in said
    return process.wait(), text.decode(), said


@pytest.fixture(scope="module")
def expected(three):
    return three[0].client("run", "m", "Hi", *FLAGS).stdout


def test_a_machine_dies_and_then_another(three, expected):
    head, study, shed = three
    process, start = begin(head, "m", "Hi")
    study.kill()
    start += b"".join(process.stdout.read(1) for _ in range(len(expected) // 2))
    shed.kill()
    code, text, said = finish(process, start)
    assert (code, text) == (0, expected)
    assert "lost study (127.0.0.1)" in said
    assert "lost shed (127.0.0.1)" in said
    for each in (study, shed):
        assert "no longer part of the cluster" in each.colibrid("cluster", "status", code=1).stderr
        each.join(head.line)


@pytest.mark.parametrize("part", ["machine", "daemon"])
def test_it_hangs(three, expected, part):
    head, study, _ = three
    for each in three:
        each.forget_splits()
    process, start = begin(head, "m", "Hi", COLIBRI_CLUSTER_TIMEOUT="4s")
    pids = [study.status()["pid"], *(study.ray_pids if part == "machine" else [])]
    signal_all(pids, signal.SIGSTOP)
    try:
        code, text, said = finish(process, start)
    finally:
        signal_all(pids, signal.SIGCONT)
    assert (code, text) == (0, expected)
    assert "lost study (127.0.0.1): it has not answered in 4 s" in said


def test_a_daemon_that_dies_is_started_again(three, expected):
    head, _, shed = three
    for each in three:
        each.forget_splits()
    process, start = begin(head, "m", "Hi")
    os.kill(shed.status()["pid"], signal.SIGKILL)
    code, text, said = finish(process, start)
    assert (code, text) == (0, expected)
    assert "its daemon has ended" in said
    assert shed.model_status("m")["experts"]["ram"]


@pytest.mark.parametrize("victim", ["worker", "head"])
def test_without_it_nothing_fits_and_the_conversation_is_saved(node, tmp_path, victim):
    head, worker = node("head"), node("worker")
    for each in (head, worker):
        each.serve("28M")
    worker.join(head.start())
    caller, lost = (head, worker) if victim == "worker" else (worker, head)
    model = tiny.write_model(tmp_path / "m", hidden_size=1024, intermediate_size=16, max_position_embeddings=4096)
    process, start = begin(caller, model, "Hi", "--session=kept", COLIBRI_CLUSTER_TIMEOUT="5s")
    lost.kill()
    code, text, said = finish(process, start)
    assert code == 1
    assert f"lost {victim} (127.0.0.1)" in said.partition("Error: ")[2]
    assert ("doesn't fit the cluster" if victim == "worker" else "no cluster answers") in said
    question, answer = json.loads(caller.client("export", "kept", "--json").stdout)
    assert question["content"] == "Hi"
    assert answer["content"].strip()[:1] == text.strip()[:1] != ""
