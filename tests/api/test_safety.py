"""Who may ask, and how much."""

import json
import socket

import anthropic
import openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.api.test_openai import TOOLS
from tests.support.api import user

CHAT = "/v1/chat/completions"


def test_hosts_and_origins_are_checked(server):
    def status(**headers):
        return server.http.get("/v1/models", headers=headers).status_code

    assert [status(host=name) for name in ("LOCALHOST:1", "[::1]:80", "127.0.0.1")] == [200] * 3
    assert [status(host=name) for name in ("evil.example", "localhost.evil.example:80", "*")] == [403] * 3
    assert [status(origin=url) for url in (server.url, "http://127.0.0.1:1", "null")] == [200, 403, 403]
    preflight = {"origin": "https://a.example", "access-control-request-method": "POST"}
    assert "access-control-allow-origin" not in server.http.options(CHAT, headers=preflight).headers


def test_a_key_and_the_allowed_names_open_it(serve, agent):
    server = serve(agent, "--allow-host=Box", "--allow-origin=https://a.example/", key="sesame")
    assert server.chat(max_tokens=1).choices
    assert server.anthropic.messages.create(model="agent", messages=user(), max_tokens=1).stop_reason
    with pytest.raises(openai.AuthenticationError):
        server.openai.with_options(api_key="sesam").models.list()
    with pytest.raises(anthropic.AuthenticationError):
        server.anthropic.with_options(api_key="sesam").messages.count_tokens(model="agent", messages=user())
    assert [server.http.get(path).status_code for path in ("/health", "/metrics", "/other")] == [200, 401, 401]
    headers = {"host": "box:1", "origin": "https://a.example", "access-control-request-method": "POST"}
    for response in (server.http.options(CHAT, headers=headers), server.http.get("/health", headers=headers)):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, "https://a.example")


def test_it_listens_only_where_it_should(sandbox):
    assert "needs a key" in sandbox.client("serve", "--host=0.0.0.0", "--port=0", code=1).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in sandbox.client("serve", f"--port={taken.getsockname()[1]}", code=1).stderr


@pytest.mark.parametrize(
    ("content", "status", "cause"),
    [
        (b"{", 400, "truncated"),
        (b"[]", 400, "Expected `object`"),
        (b'{"messages": "\xff"}', 400, "UTF-8"),
        (b'{"a": ' + b"[" * 64 + b"]" * 64 + b"}", 400, "nested more than 64"),
        (b'{"a": ' + b"[" * 100_000, 400, "nested too deeply"),
        (b" " * (65 << 20), 413, "64.0 MiB"),
        ([b" " * (1 << 20)] * 65, 413, "64.0 MiB"),
    ],
    ids=range(7),
)
def test_bodies_have_limits(server, content, status, cause):
    response = server.http.post(CHAT, content=content)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (status, True), response.text


def test_a_saved_file_works_as_a_body_and_other_routes_are_errors(server):
    text = json.dumps({"messages": user("é"), "max_tokens": 1}, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    assert server.http.post(CHAT, content=text.encode("utf-8-sig")).json()["usage"]["prompt_tokens"] == 20
    assert [server.http.get(path).status_code for path in (CHAT, "/v1/images")] == [405, 404]


WORDS = ["type", "text", "content", "role", "user", "tool", "name", "function", "properties", "string", "enum", "$ref"]
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=8,
)
FIELDS = ["messages", "prompt", "system", "tools", "tool_choice", "seed", "top_k", "stop", "logprobs", "grammar"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(
    route=st.sampled_from([CHAT, "/v1/completions", "/v1/messages"]),
    changes=st.dictionaries(st.sampled_from(FIELDS), values, max_size=1),
    schema=values,
)
def test_no_request_is_an_internal_error(server, route, changes, schema):
    tools = [{"name": "f", "input_schema": schema, "function": {"name": "f", "parameters": schema, "strict": True}}]
    body = {"messages": user(), "prompt": "Hi", "max_tokens": 2, "tools": TOOLS if changes else tools} | changes
    assert server.http.post(route, json=body).status_code in (200, 400)
