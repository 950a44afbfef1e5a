"""However the daemon dies, its index opens, finished turns are there, and no damaged state is used."""

import itertools
import os
import random
import signal
import threading
import time
from contextlib import suppress

import pytest

from colibri_client.cli.session import Session
from colibri_client.generation.report import Report
from colibri_client.library import conversations
from colibrid.common.errors import ColibriError
from colibrid.ipc.connection import Connection
from colibrid.ipc.protocol import Turn
from tests.kernels.helpers import same_bits
from tests.kv.helpers import FILE_BYTES, last_logits, listing, opened, saved_files

QUOTA_BLOCKS, TURNS_IN_A_CONVERSATION = 12, 4


class Loop:
    def __init__(self, sandbox, model):
        self.sandbox, self.model = sandbox, model
        self.parent = sandbox.spawn_python("tests.support.crashing", QUOTA_BLOCKS * FILE_BYTES)
        self.finished = {}  # by name: the messages that were acknowledged
        self.names, self.lines = (f"c{number}" for number in itertools.count()), itertools.count()
        self.name, self.reused = next(self.names), 0

    def start(self, last_step=0):
        print(last_step, file=self.parent.stdin, flush=True)
        return int(self.parent.stdout.readline())

    def wait(self):
        return int(self.parent.stdout.readline())

    def check(self, runner):
        with Connection(self.sandbox.socket) as connection:
            saved = conversations.read(connection, self.name)
        finished = self.finished.get(self.name, [])
        assert (saved.messages if saved else [])[: len(finished)] == finished
        if saved:
            known, logits = last_logits(runner, saved.token_ids)
            assert same_bits(logits, runner.logits(saved.token_ids)[-1])
            self.reused += known
        return saved

    def talk(self, runner, turns):
        saved = self.check(runner)
        for _ in range(turns):
            if saved and len(saved.messages) >= 2 * TURNS_IN_A_CONVERSATION:
                self.name, saved = next(self.names), None
            session = Session.resume(runner, saved, None) if saved else Session.begin(runner, self.name, None, None)
            turn = Turn("user", f"{next(self.lines)} is a number, and this is a line about it")
            session.answer(turn, {"temperature": 0, "max_tokens": 4, "ignore_eos": True}, Report(), list)
            session.save()
            saved = session.conversation
            self.finished[self.name] = saved.messages

    def finish(self):
        pid = self.start()
        with opened(self.model) as runner:
            for name in self.finished:
                self.name = name
                self.check(runner)
        assert len(saved_files(self.sandbox)) == listing()["usage"]["disk_bytes"] // FILE_BYTES <= QUOTA_BLOCKS
        assert not list(self.sandbox.home.rglob("kv/*/.*"))
        os.kill(pid, signal.SIGTERM)
        assert self.wait() == 0
        assert self.reused
        errors = self.parent.communicate()[1]
        assert not errors, errors


@pytest.fixture
def loop(sandbox, small, monkeypatch):
    """The clients may not start daemons of their own."""
    monkeypatch.setattr("colibrid.ipc.launch.start_daemon", lambda socket, _: (Connection(sandbox.socket), False))
    return Loop(sandbox, small)


@pytest.mark.slow
def test_a_kill_at_every_write_step(loop):
    pid = loop.start()
    with opened(loop.model) as runner:
        loop.talk(runner, 8)  # which fills the quota, so that the steps include evictions
    os.kill(pid, signal.SIGTERM)
    assert loop.wait() == 0
    for last_step in itertools.count(1):
        pid = loop.start(last_step)
        with suppress(ColibriError), opened(loop.model) as runner:
            loop.talk(runner, 2)
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
        if loop.wait() == 0:
            break
    assert last_step > 20
    loop.finish()


@pytest.mark.slow
def test_a_kill_at_200_random_moments(loop):
    moments = random.Random(0)
    for number in range(200):
        pid = loop.start()
        with opened(loop.model) as runner:
            if number % 4 == 0:  # so that the moments cover a whole turn, whatever the machine's speed
                started = time.monotonic()
                loop.talk(runner, 1)
                turn_seconds = time.monotonic() - started
            killer = threading.Timer(moments.uniform(0, 1.5 * turn_seconds), os.kill, (pid, signal.SIGKILL))
            killer.start()
            with pytest.raises(ColibriError, match=r"lost the connection|no daemon|is closed"):
                loop.talk(runner, 10_000)
        assert loop.wait() == -signal.SIGKILL
    assert len(loop.finished) > 10
    loop.finish()
