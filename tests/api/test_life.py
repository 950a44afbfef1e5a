"""The server as a process: its flags, its signals, and a daemon that goes."""

import os
import signal
import socket

import anthropic
import openai
import pytest

from tests.support import tiny
from tests.support.api import user, write_agent
from tests.support.sandbox import wait_until

ENDLESS = {"max_tokens": 2000, "extra_body": {"ignore_eos": True}}


@pytest.fixture
def slow(sandbox, tmp_path):
    folder = write_agent(tmp_path / "slow", **tiny.WIDE)
    return folder, sandbox.serve_faulty("8M", {folder: {"rate": 2e8}})


def test_flags_are_defaults_for_requests(serve, small, tmp_path):
    (grammar := tmp_path / "a grammar.gbnf").write_bytes('root ::= "é"+\r\n'.encode("utf-8-sig"))
    server = serve(small, "--system=Be brief.", "--max-tokens=2", f"--grammar={grammar}", "--context=64", "--verbose")
    assert server.chat().choices[0].message.content == "é"
    assert server.chat(max_tokens=9, extra_body={"grammar": 'root ::= "abc"'}).choices[0].message.content == "abc"
    free = server.chat(max_tokens=-1, temperature=0, response_format={"type": "text"}, extra_body={"ignore_eos": True})
    assert free.usage.total_tokens >= 64
    assert set(free.choices[0].message.content) != {"é"}
    assert "Be brief." in server.prompt(messages=user())["prompt"]
    assert "Be brief." not in server.prompt(messages=[{"role": "system", "content": ""}, *user()])["prompt"]
    with pytest.raises(openai.BadRequestError, match="holds 64"):
        server.chat(user("x" * 64))
    assert "drafts accepted" in server.log.read_text()


@pytest.mark.slow
def test_it_starts_with_no_model_and_lets_an_idle_one_go(sandbox, serve, agent, small, tmp_path):
    server = serve()
    with pytest.raises(openai.NotFoundError, match="name a model"):
        server.chat()
    for folder in (agent, small, broken := tiny.write_model(tmp_path / "broken")):
        sandbox.colibrid("add", folder)
    for name in ("agent", "small"):
        server.chat(model=name, max_tokens=1)
        wait_until(lambda name=name: [client["model"] for client in sandbox.status()["clients"]] == [name])
    (broken / "model.safetensors").rename(tmp_path / "aside")
    with pytest.raises(openai.InternalServerError, match="can't load broken"):
        server.chat(model="broken")
    (tmp_path / "aside").rename(broken / "model.safetensors")
    assert server.chat(model="broken", max_tokens=1).choices
    assert server.metric("colibri_prompt_tokens_total", model="small") == 20
    assert server.metric("colibri_first_token_seconds_count") == 3
    assert server.metric("colibri_experts", model="agent") == 16


@pytest.mark.slow
def test_a_killed_daemon_is_an_error_and_the_next_request_gets_another(serve, slow):
    server = serve(slow[0])
    chunks = server.chat(stream=True, **ENDLESS)
    events = server.anthropic.messages.create(model="slow", messages=user(), stream=True, **ENDLESS)
    responses = server.openai.responses.create(model="slow", input="Hi", stream=True, extra_body={"ignore_eos": True})
    with server.http.stream(
        "POST", "/v1/completions", json={"prompt": "Hi", "max_tokens": 2000, "ignore_eos": True}
    ) as late:
        slow[1].kill()
        with pytest.raises(Exception, match="incomplete chunked read"):
            late.read()
    with pytest.raises(openai.APIError, match="lost the connection"):
        assert not any(chunk.choices[0].finish_reason for chunk in chunks)
    with pytest.raises(anthropic.APIStatusError, match="lost the connection"):
        list(events)
    *_, failed = responses
    assert (failed.type, "lost the connection" in failed.response.error.message) == ("response.failed", True)
    assert server.metric("colibri_daemon_up") == 0
    assert server.chat(max_tokens=1).choices


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_it_tells_systemd_and_its_clients_when_it_stops(sandbox, serve, slow, number, code):
    address = f"@colibri-api-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address.replace("@", "\0"))
        server = serve(slow[0], env=os.environ | {"NOTIFY_SOCKET": address})
        chunks = server.chat(stream=True, **ENDLESS)
        server.process.send_signal(number)
        with pytest.raises(openai.APIError, match="the server is stopping"):
            list(chunks)
        assert (server.process.wait(20), manager.recv(99), manager.recv(99)) == (code, b"READY=1", b"STOPPING=1")
    wait_until(lambda: not sandbox.status()["clients"])
