"""What goes in, and what comes out."""

import codecs
import io
import json
from contextlib import closing

import pexpect
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion

from colibri_client.batch import input_file
from colibri_client.batch.input_file import MAX_LINE_BYTES, InputChangedError, InputFile
from colibrid.common.errors import ColibriError
from tests.batch.support import choices, many, parse, request
from tests.support.api import Server, user
from tests.support.sandbox import command


def chat(name, content="Hi", url="/v1/chat/completions", **body):
    return {"custom_id": name, "url": url, "body": {"messages": user(content), "max_tokens": 8, "seed": 1} | body}


def test_each_body_is_what_the_server_gives(sandbox, batch):
    lines = [
        chat("chat", "Grüße, 世界\u2028", logprobs=True),
        chat("two", n=2),
        chat("held", grammar='root ::= "item " [0-9]+'),
        request("prompts", ["one", "two"]),
        chat("anthropic", url="/v1/messages"),
    ]
    batch.write([*lines, chat("streamed", n=2, stream=True)])
    ran = batch.run()
    assert (ran.stdout, "6 of 6 requests answered." in ran.stderr) == ("", True)
    bodies = {result["custom_id"]: result["response"]["body"] for result in batch.results}
    assert {result["response"]["status_code"] for result in batch.results} == {200}
    assert ChatCompletion.model_validate(bodies["chat"]).model == "small"
    assert bodies["streamed"]["choices"] == bodies["two"]["choices"]
    with closing(Server(sandbox, batch.model)) as server:
        for line in lines:
            served = server.http.post(line["url"], json=line["body"]).json()
            key = "choices" if "choices" in served else "content"
            assert bodies[line["custom_id"]][key] == served[key]


def test_the_other_protocols_give_the_same_answer(batch):
    responses = {"custom_id": "responses", "url": "/v1/responses", "body": {"input": "Hi", "max_output_tokens": 8}}
    batch.write([chat("chat"), chat("ollama", url="/api/chat"), responses])
    bodies = {result["custom_id"]: result["response"]["body"] for result in batch.to_stdout("--seed=1")}
    expected = bodies["chat"]["choices"][0]["message"]["content"]
    assert bodies["ollama"]["message"]["content"] == bodies["responses"]["output"][0]["content"][0]["text"] == expected


def test_a_bad_line_fails_alone_with_its_number(sandbox, batch):
    sandbox.colibrid("add", batch.model)
    sandbox.colibrid("add", batch.model, "--name=other")
    bad = [
        (b'{"custom_id": "cut', None, "malformed"),
        (b"[1]", None, "Expected `object`"),
        (b'{"custom_id": "\xff"}', None, "UTF-8"),
        ({"url": "/v1/completions", "body": {}}, None, "custom_id"),
        (request("first"), None, "that of line 1"),
        ({"custom_id": "bare"}, "bare", "`url`"),
        (request("get") | {"method": "GET"}, "get", "method"),
        (request("url", url="/v1/images"), "url", "/v1/chat/completions"),
        (request("list") | {"body": []}, "list", "Expected `object`"),
        ({"custom_id": "load", "url": "/api/chat", "body": {}}, "load", "no prompt"),
        (request("hot", temperature=-1), "hot", "temperature"),
        (request("long", "a" * 2000), "long", "context"),
        (request("grammar", grammar="root ::= ("), "grammar", "grammar"),
        (request("model", model="other:latest"), "model", "this batch runs small"),
        (b'{"custom_id":"deep","url":"/v1/completions","body":' + b"[" * 10**5, None, "nested"),
        (b" " * MAX_LINE_BYTES + b"{}", None, "limit of 64"),
    ]
    batch.write([request("first"), b"", *(line for line, *_ in bad), request("last", model="gpt-4o")])
    said = batch.run().stderr
    assert f"2 of {len(bad) + 2} requests answered, {len(bad)} failed." in said
    assert "Line 3 failed" in said
    assert "such as 'gpt-4o'" in said
    failures, answers = batch.results[:-2], batch.results[-2:]
    assert set(choices(answers)) == {"first", "last"}
    for number, (result, (_, custom_id, reason)) in enumerate(zip(failures, bad, strict=True), 3):
        assert (result["custom_id"], result["error"]["line"]) == (custom_id, number)
        assert result["error"]["message"].startswith(f"line {number}: ")
        assert reason in result["response"]["body"]["error"]["message"]
        assert 400 <= result["response"]["status_code"] < 500


def test_flags_are_defaults_and_a_pipe_works_like_a_file(sandbox, batch):
    batch.write([chat("own", temperature=0, max_tokens=3), chat("flags", max_tokens=None, seed=None)])
    flags = ("--system=Be brief.", "--max-tokens=5", "--seed=7")
    process = sandbox.spawn(command("colibri-client", "batch", batch.model, "-", *flags))
    found = choices(parse(process.communicate(batch.input.read_bytes())[0].decode()))
    assert found["flags"][0]["message"]["content"] == sandbox.answer(batch.model, "Hi", *flags)["text"]
    own = sandbox.answer(batch.model, "Hi", *flags, "--temperature=0", "--max-tokens=3")
    assert found["own"][0]["message"]["content"] == own["text"]


def test_a_file_with_nothing_to_answer_is_an_error(batch):
    for content, reason in [
        (b"\n \n", "has no requests"),
        (json.dumps(request("a")).encode("utf-16"), "Save it as UTF-8"),
        (b"question,answer\n", "every request failed"),
    ]:
        batch.input.write_bytes(content)
        assert reason in batch.run(code=1).stderr


def test_a_terminal_shows_progress(batch):
    batch.write(many(3))
    program, *arguments = command("colibri-client", "batch", batch.model, batch.input, "-o", batch.output)
    shown, code = pexpect.run(f"env TERM=xterm {program} " + " ".join(map(repr, arguments)), withexitstatus=True)
    assert (code, b"Answering" in shown, b"3/3" in shown) == (0, True, True)


@given(
    prompts=st.lists(st.text(), min_size=1, max_size=5),
    mark=st.sampled_from([b"", codecs.BOM_UTF8]),
    between=st.sampled_from([b"\n", b"\r\n", b"\n\n", b" \r\n\t\r\n"]),
    has_last_newline=st.booleans(),
)
def test_files_as_people_save_them_hold_the_same_requests(prompts, mark, between, has_last_newline):
    lines = [request(number, prompt) for number, prompt in enumerate(prompts)]
    clean = b"\n".join(json.dumps(line, ensure_ascii=False, separators=(",", ":")).encode() for line in lines)
    saved = mark + between.join(json.dumps(line, ensure_ascii=False).encode() for line in lines)
    expected, found = (InputFile(io.BytesIO(each), "in").lines for each in (clean, saved + between * has_last_newline))
    assert [(line.custom_id, line.digest, line.problem) for line in found] == [
        (str(number), line.digest, None) for number, line in enumerate(expected)
    ]
    assert found[-1].number == 1 + (len(lines) - 1) * between.count(b"\n")


def test_a_line_that_changes_during_a_run_is_noticed(batch):
    batch.write([codecs.BOM_UTF8 + json.dumps(request("a")).encode(), request("b", "old")])
    with batch.input.open("rb") as file:
        requests = InputFile(file, "in")
        batch.input.write_bytes(batch.input.read_bytes().replace(b"old", b"new"))
        assert requests.read(requests.lines[0]).custom_id == "a"
        with pytest.raises(InputChangedError):
            requests.read(requests.lines[1])


def test_the_number_of_lines_has_a_limit(monkeypatch):
    monkeypatch.setattr(input_file, "MAX_LINES", 3)
    assert len(InputFile(io.BytesIO(b"{}\n" * 3), "in").lines) == 3
    with pytest.raises(ColibriError, match="limit of 3 requests"):
        InputFile(io.BytesIO(b"{}\n" * 4), "in")
