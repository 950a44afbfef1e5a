"""One request neither hurts another nor learns about it."""

import socket
import threading
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import pytest

from colibri_client.api.model_thread import ModelThread
from colibri_client.engine.runner import Runner
from colibri_client.engine.scheduler import Job
from colibri_client.generation.constraint import Constraint
from colibri_client.generation.report import Report
from colibri_client.grammar.lark import from_regex
from tests.support.api import user
from tests.support.sandbox import wait_until

HUGE = "word " * 2_000_000


@pytest.mark.slow_variants
@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions", "/v1/messages", "/apply-template"])
def test_a_huge_prompt_gets_a_400(server, route):
    body = {"prompt": HUGE} if route == "/v1/completions" else {"messages": user(HUGE)}
    reply = server.http.post(route, json=body | {"stream": True})
    assert (reply.status_code, "the prompt has over" in reply.text) == (400, True)


def test_each_key_and_each_salt_has_its_own_cached_prompts(serve, agent):
    server = serve(agent, "--api-key=second key", key="first")

    def cached(key, **fields):
        client = server.openai.with_options(api_key=key)
        reply = client.chat.completions.create(model="", messages=user("s" * 150), max_tokens=1, extra_body=fields)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached("first"), cached("second key"), cached("first", cache_salt="a")] == [0, 0, 0]
    assert [cached("second key", cache_salt="a"), cached("first", cache_salt="b")] == [0, 0]
    assert [cached("first"), cached("second key"), cached("first", cache_salt="a")] == [160] * 3


@pytest.mark.slow
def test_silent_connections_and_stalled_uploads_hold_no_place_and_are_closed(serve, agent):
    server = serve(agent, "--parallel=1", "--queue=0")
    address, head = urlsplit(server.url), b"POST /v1/messages HTTP/1.1\r\nHost: localhost\r\n"
    starts = [
        b"",
        head,
        head + b"Content-Length: 99\r\n\r\n{",
        b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n" + head,
    ]
    with ExitStack() as stack:
        lines = [stack.enter_context(socket.create_connection((address.hostname, address.port), 60)) for _ in starts]
        for line, start in zip(lines, starts, strict=True):
            line.sendall(start)
        assert server.chat(max_tokens=1).choices
        until_closed = [line.makefile("rb").read() for line in lines]
    assert [each[:12] for each in until_closed] == [b"", b"", b"HTTP/1.1 408", b"HTTP/1.1 200"]


def test_a_mask_that_takes_long_holds_up_only_its_own_answer(sandbox, agent, monkeypatch):
    is_stuck, may_go_on, allowed = threading.Event(), threading.Event(), Constraint.allowed

    def stuck(self):
        is_stuck.set()
        may_go_on.wait(60)
        return allowed(self)

    monkeypatch.setattr(Constraint, "allowed", stuck)
    runner = Runner(agent, None, None, None, None)
    slow, plain = (
        runner.new_generation([1, 2], {"max_tokens": 20, "ignore_eos": True, "raw": True, "grammar": grammar}, Report())
        for grammar in (from_regex("ab"), None)
    )
    with closing(ModelThread(lambda: runner, 2)) as thread:
        thread.loaded.result()
        thread.submit(Job(slow, lambda _: None))
        assert is_stuck.wait(30)
        thread.submit(Job(plain, lambda _: None))
        wait_until(lambda: plain.report.finish_reason)
        assert not slow.report.token_ids
        may_go_on.set()
        wait_until(lambda: slow.report.finish_reason)
    thread.join()
    assert slow.report.text == "ab"
