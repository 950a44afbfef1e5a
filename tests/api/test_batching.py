"""Requests together: sharing passes, waiting, and leaving."""

import random
import select
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import ollama
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri_client.engine.scheduler import split_token_budget
from tests.support import tiny
from tests.support.api import user, write_agent
from tests.support.sandbox import wait_until

ENDLESS = {"prompt": "Hi", "max_tokens": 2000, "ignore_eos": True}


def text(length, seed=0):
    return "".join(random.Random(seed).choices("abcdefgh ", k=length))


def together(call, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(call, items))


@pytest.fixture
def slowed(sandbox, tmp_path):
    """A model of which little fits, on a drive that a test can slow or stop."""
    folder = write_agent(tmp_path / "slowed", **tiny.WIDE, max_position_embeddings=32768)
    sandbox.serve_faulty("8M", {folder: {"rate": 2e8}})
    return folder


@given(tokens=st.integers(1, 600), needs=st.lists(st.integers(1, 300), max_size=9))
def test_a_pass_is_shared_out_evenly(tokens, needs):
    shares = split_token_budget(tokens, needs)
    assert sum(shares) == min(tokens, sum(needs))
    assert all(min(need, max(shares) - 1) <= share <= need for share, need in zip(shares, needs, strict=True))


@pytest.mark.slow_variants
@pytest.mark.parametrize("family", [{}, tiny.GLM], ids=["granite", "glm"])
def test_each_gets_what_it_would_get_alone(serve, tmp_path, family):
    server = serve(write_agent(tmp_path / "m", **family), "--parallel=5", "--no-prompt-cache", "--draft=2")

    def ask(number):
        extra = {"ignore_eos": True, "grammar": 'root ::= ("item " [0-9]+ ", ")+' * (number % 3 == 0)}
        options = {"seed": number, "max_tokens": 60, "logprobs": True, "extra_body": extra}
        return server.chat(user(text(number * 90, number)), **options).choices

    assert together(ask, range(8)) == list(map(ask, range(8)))


@pytest.mark.slow
def test_they_share_reads_and_a_common_prompt(sandbox, serve, slowed):
    server = serve(slowed)

    def ask(seed):
        return server.chat(user(text(20, seed)), max_tokens=30, seed=seed, extra_body={"ignore_eos": True})

    [shared] = sandbox.bytes_read_by(lambda: together(ask, range(8)), slowed)
    [apart] = sandbox.bytes_read_by(lambda: list(map(ask, range(8))), slowed)
    assert shared < 0.7 * apart
    replies = together(lambda end: server.chat(user(text(900) + end), max_tokens=1), "123")
    assert sorted(reply.usage.prompt_tokens_details.cached_tokens >= 832 for reply in replies) == [False, True, True]


@pytest.mark.slow
def test_a_long_prompt_starves_nobody(sandbox, serve, slowed):
    server = serve(slowed, "--prefill-chunk=8")
    with closing(server.begin(prompt=text(2000), max_tokens=1)):
        wait_until(lambda: sandbox.status()["clients"][0]["prefill"])
        assert server.chat(max_tokens=8).choices
        assert sandbox.status()["clients"][0]["prefill"]["done_tokens"] < 1000


@pytest.mark.slow
def test_those_whose_state_would_not_fit_together_take_turns(sandbox, serve, agent):
    sandbox.serve("6M")  # room for one of these
    server = serve(agent)
    replies = together(lambda seed: server.chat(user(text(1900, seed)), max_tokens=40), range(5))
    assert [reply.usage.prompt_tokens for reply in replies] == [1918] * 5
    sandbox.colibrid("stop")
    sandbox.serve("5M")
    with pytest.raises(openai.BadRequestError, match="--ram 6M"):
        server.chat(user(text(1900)))
    sandbox.colibrid("stop")
    sandbox.serve("6M")  # the advice works, with the same server
    assert server.chat(user(text(1900)), max_tokens=1).choices


@pytest.mark.slow
@pytest.mark.parametrize("family", [{}, tiny.GLM], ids=["granite", "glm"])
@pytest.mark.parametrize("cache", [False, True])
def test_answers_that_outgrow_the_memory_together_are_paused_and_end_the_same(sandbox, serve, tmp_path, family, cache):
    folder = write_agent(tmp_path / "m", **family)
    sandbox.serve("9M" if family else "6M")
    server = serve(folder, "--draft=2")

    def ask(seed):
        extra = {"ignore_eos": True, "cache_prompt": cache}
        return server.chat(user(text(50, seed)), max_tokens=700, seed=seed, extra_body=extra).choices

    assert together(ask, range(5)) == list(map(ask, range(5)))
    assert "paused" in server.log.read_text()


@pytest.mark.slow
def test_one_that_waits_for_memory_holds_nobody_up_and_one_that_never_fits_is_refused(sandbox, serve, slowed):
    server = serve(slowed, "--prefill-chunk=8")
    with closing(server.begin(prompt=text(3000), max_tokens=1)):
        server.wait_for(active=1)
        with closing(server.begin(prompt=text(3000, seed=1))):
            server.wait_for(active=1, waiting=1)
            assert server.chat(max_tokens=1).choices
            with pytest.raises(openai.BadRequestError, match="--ram"):
                server.chat(user(text(30000)), stream=True)
            server.wait_for(active=1, waiting=1)


def test_the_queue_is_bounded_and_leaving_frees_a_place(serve, slowed):
    server = serve(slowed, "--parallel=1", "--queue=1")
    for is_streamed in (False, True):
        with closing(server.begin(**ENDLESS, stream=is_streamed)):
            server.wait_for(active=1)
            with closing(server.begin(**ENDLESS, stream=is_streamed)):
                server.wait_for(active=1, waiting=1)
                with pytest.raises(openai.RateLimitError) as refusal:
                    server.chat()
                assert int(refusal.value.response.headers["retry-after"]) > 0
            server.wait_for(active=1)
        server.wait_for(active=0)
    assert server.metric("colibri_requests_total", status="499") == 4
    assert server.metric("colibri_sampled_tokens_total") < 2000


@pytest.mark.slow
def test_leaving_stops_a_pass_and_keeps_the_finished_chunks(sandbox, serve, tmp_path):
    folder = write_agent(tmp_path / "deep", **tiny.WIDE, num_hidden_layers=8)
    sandbox.serve_faulty("12M", {folder: {"rate": 5e7}})
    server, layer_bytes = serve(folder, "--prefill-chunk=64"), 8 << 20
    with closing(server.begin(prompt=text(500), stream=True)):
        wait_until(lambda: (sandbox.status()["clients"][0]["prefill"] or {}).get("done_tokens"))
        before = sandbox.drive(folder)["bytes_read"]
    server.wait_for(active=0)
    assert sandbox.drive(folder)["bytes_read"] - before < 3 * layer_bytes
    sandbox.set_rules({})
    sandbox.colibrid("stop")
    again = server.openai.completions.create(model="deep", prompt=text(500), max_tokens=1)
    assert again.usage.prompt_tokens_details.cached_tokens == 64


@pytest.mark.slow
def test_pings_keep_a_stalled_request_alive_and_add_no_text(sandbox, serve, tmp_path):
    folder = write_agent(tmp_path / "stalled", **tiny.WIDE)
    sandbox.serve_faulty("8M", {})
    server = serve(folder, "--parallel=2", "--temperature=0", "--no-prompt-cache")
    request = {"model": "stalled", "messages": user(), "max_tokens": 9, "timeout": 3}

    def anthropic_stream():
        with server.anthropic.messages.stream(**request) as stream:
            deltas = [event.delta.text for event in stream if event.type == "content_block_delta"]
            assert deltas[0] == ""  # Claude Code hangs up on a stream of pings alone
            return stream.get_final_text()

    def responses_stream():
        with server.openai.responses.stream(model="stalled", input="Hi", max_output_tokens=9, timeout=3) as stream:
            *_, last = stream
            return last.response.output_text

    def ollama_stream():
        chunks = ollama.Client(server.url, timeout=3).chat("stalled", user(), options={"num_predict": 9}, stream=True)
        return "".join(chunk.message.content for chunk in chunks)

    calls = [
        responses_stream,
        ollama_stream,
        lambda: server.chat(**request).choices[0].message.content,
        lambda: "".join(chunk.choices[0].delta.content or "" for chunk in server.chat(**request, stream=True)),
        lambda: server.anthropic.messages.create(**request).content[0].text,
        anthropic_stream,
    ]
    expected = calls[0]()
    sandbox.set_rules({folder: {"hang": True}})
    sandbox.colibrid("add", folder)  # the daemon reads its rules when it opens a file
    with ThreadPoolExecutor(6) as threads:
        answers = [threads.submit(call) for call in calls]
        wait_until(lambda: server.metric("colibri_requests_active") + server.metric("colibri_requests_waiting") == 6)
        time.sleep(5)
        assert [server.http.get(path).status_code for path in ("/health", "/v1/models")] == [200, 200]
        assert not any(answer.done() for answer in answers)
        sandbox.set_rules({})
    assert [answer.result() for answer in answers] == [expected] * 6


@pytest.mark.slow
def test_clients_that_come_and_go_leave_nothing_behind(sandbox, serve, agent):
    server = serve(agent, "--parallel=3")

    def visit(seed):
        choose = random.Random(seed)
        body = {"messages": user(text(choose.randrange(400), seed % 9)), "max_tokens": 30, "stream": seed % 2 == 0}
        with closing(server.begin(choose.choice(["/v1/chat/completions", "/v1/messages"]), **body)) as line:
            select.select([line], [], [], choose.random() / 10)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(visit, range(120)))
    wait_until(lambda: server.metric("colibri_requests_total") == 120)
    server.wait_for(active=0)
    assert server.metric("colibri_requests_total", status="499") > 0
    sandbox.colibrid("kv", "clear")
    wait_until(lambda: not sandbox.status()["kv"]["ram_bytes"])
