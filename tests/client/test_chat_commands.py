"""The chat's slash commands, and what each leaves on disk."""

import json
import re

import pytest

from tests.client.test_commands import PROMPT, terminal
from tests.kv.helpers import chat, conversation, listing
from tests.support import tiny
from tests.support.api import write_agent
from tests.support.sandbox import command, wait_until


@pytest.fixture
def parrot(tmp_path):
    return tiny.write_parrot(tmp_path / "parrot", [*b"Sure.", tiny.END])


def contents(name):
    return [each["content"] for each in conversation(name)["messages"]]


def spelled(name):
    return bytes(token for token in conversation(name)["token_ids"] if token < 256)


def names():
    return sorted(each["name"] for each in listing()["conversations"])


def test_undo_leaves_the_conversation_as_if_the_message_had_never_been(sandbox, parrot):
    chat(sandbox, ["one", "a secret", "/undo"], parrot, "--session=a")
    chat(sandbox, ["one"], parrot, "--session=b")
    assert (contents("a"), spelled("a")) == (contents("b"), spelled("b"))
    assert "no message to take back" in chat(sandbox, ["/undo", "/undo"], "--session=a", code=1).stderr
    assert (contents("a"), spelled("a"), names()) == ([], b"", ["a", "b"])


def test_retry_replaces_the_answer_but_not_with_a_failure(sandbox, parrot):
    first = chat(sandbox, ["one", "/retry", "/set max-tokens 2", "/retry"], parrot, "--session=a")
    assert (first.stdout, first.stderr.count("the same answer")) == ("Sure.\nSure.\nSu\n", 1)
    assert "context holds 5" in chat(sandbox, ["/set context 5", "/retry"], "--session=a", code=1).stderr
    assert (contents("a"), names()) == (["one", "Su"], ["a"])


def test_settings_are_changed_shown_and_reset(sandbox, parrot):
    sandbox.colibrid("add", parrot)
    sandbox.colibrid("set", "parrot", "stop=e.")
    lines = ["/set stop r", "a", "/set stop=", "b", "/set context=5", "/set context=", "c", "/set"]
    result = chat(sandbox, lines, "parrot")
    assert result.stdout == "Su\nSur\nSur\n"
    assert {"stop=e. (from `colibrid set`)", "max_tokens=12", "seed is the model's default"} <= set(
        result.stderr.splitlines()
    )


@pytest.mark.slow_variants
@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("/nonsense and more", "no command /nonsense"),
        ("/undo that", "takes nothing after it"),
        ("/set warmth 1", "there is no key 'warmth'"),
        ("/set top_p 2", "top_p can't be '2'"),
        ("/set context 999999", "the limit of parrot"),
        ("/think hard", "Expected true or false"),
        ("/model typo", "The chat stays with parrot"),
        ("/save ../a", "can't be a conversation's name"),
        ("/retry", "no message to answer again"),
    ],
)
def test_a_bad_command_ends_a_piped_chat(sandbox, parrot, line, problem):
    result = chat(sandbox, [line, "Hi"], parrot, code=1)
    assert (problem in result.stderr, result.stdout) == (True, "")


def test_two_slashes_send_one_and_a_path_is_a_message(sandbox, parrot):
    chat(sandbox, ["//bye", "/etc/hosts is what?"], parrot, "--session=a")
    assert contents("a")[::2] == ["/bye", "/etc/hosts is what?"]


def test_the_system_message_thinking_and_the_model_are_saved_at_once(sandbox, parrot, tmp_path):
    agent = write_agent(tmp_path / "an agent")
    chat(sandbox, ["one", "/system Be kind.", "/think on", f"/model {agent}"], parrot, "--session=a", "--system=Old")
    assert (contents("a"), conversation("a")["model"]) == (["Be kind.", "one", "Sure."], "an-agent")
    assert spelled("a").startswith(b"systemBe kind.userone")
    assert sandbox.client("run", agent, "two", "--session=a", "--show-prompt").stdout.endswith("<think>")
    chat(sandbox, ["/set system="], "--session=a")
    assert (contents("a"), names()) == (["one", "Sure."], ["a"])


def test_save_goes_on_under_the_new_name_and_overwrites_nothing(sandbox, parrot):
    chat(sandbox, ["one", "/save my día", "two", "/save b", "/undo", "three"], parrot)
    assert (contents("my día")[::2], contents("b")[::2]) == (["one", "two"], ["one", "three"])
    assert "is named b already" in chat(sandbox, ["/save b"], "--session=my día", code=1).stderr
    assert (contents("b")[::2], names()) == (["one", "three"], ["b", "my día"])


def test_an_undo_never_takes_back_what_another_chat_has_added(sandbox, parrot):
    sandbox.serve()
    child = sandbox.spawn(command("colibri-client", "chat", parrot, "--session=a"), text=True)
    print("one", file=child.stdin, flush=True)
    wait_until(names)
    sandbox.client("run", parrot, "two", "--session=a")
    assert "goes on as a-2" in child.communicate("/undo\n")[1]
    assert (contents("a")[::2], contents("a-2")) == (["one", "two"], [])


def test_run_adds_to_a_conversation_as_chat_does(sandbox, small):
    flags = ("--temperature=0", "--max-tokens=12")
    whole = chat(sandbox, ["Tell me about hummingbirds.", "More"], small, "--session=a", "--system=Be brief.")
    first = sandbox.client("run", "small", "Tell me about hummingbirds.", "--session=b", "--system=Be brief.", *flags)
    assert "Be brief." in sandbox.client("run", "small", "Unsent", "--session=b", "--show-prompt").stdout
    second = sandbox.answer("small", "More", "--session=b", *flags)
    assert whole.stdout.startswith(first.stdout)
    assert conversation("b") | {"name": "a"} == conversation("a")
    assert second["cached_tokens"] > 0
    assert json.loads(sandbox.client("export", "b", "--json").stdout)[-1]["content"] == second["text"]
    assert "--raw skips" in sandbox.client("run", "small", "Hi", "--session=b", "--raw", code=2).stderr


@pytest.mark.slow
def test_a_terminal_completes_commands_and_outlives_their_errors(sandbox, parrot, small):
    sandbox.colibrid("add", small)
    session = terminal(parrot, "--context=30")
    for line, expected in [
        ("/model typo", "stays with parrot"),
        ("x" * 40, "Not sent"),
        ("/set context 200", "context=200"),
        ("/retry", "Sure."),
        ("y" * 300, "Not sent"),
        ("/undo", "which had no answer"),
    ]:
        session.expect_exact(PROMPT)
        session.send(f"{line}\r")
        session.expect_exact(expected)
    for typed, offered, expected in [("/un", "Take back", "Took back 'xxx"), ("/model sm", "small", "with small")]:
        session.expect_exact(PROMPT)
        session.send(typed)
        session.expect_exact(offered)
        session.send("\t\r")
        session.expect(re.escape(expected))
    session.expect_exact(PROMPT)
    session.sendeof()
    assert session.wait() == 0
