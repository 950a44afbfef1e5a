"""`run` and `chat`, as a user meets them."""

import os
import signal

import pexpect
import pytest

from tests.support import tiny
from tests.support.sandbox import command

GREETING = [*"Hey wörld".encode(), tiny.END]
TEMPLATE_TOKENS = 18
PROMPT = "\x1b[?2004h"  # bracketed paste goes on once, when the editor is ready for keys


@pytest.fixture
def parrot(tmp_path):
    return tiny.write_parrot(tmp_path / "my parrot", GREETING)


@pytest.fixture
def babbler(tmp_path):
    """Never ends its turn."""
    return tiny.write_parrot(tmp_path / "babbler", list(b"aba"), max_position_embeddings=1 << 20)


def terminal(*arguments):
    name, *rest = command("colibri-client", "chat", *arguments)
    return pexpect.spawn(
        name, rest, encoding="utf-8", timeout=30, env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    )


def test_run_starts_the_daemon_adds_the_path_and_prints_only_the_answer(sandbox, parrot):
    result = sandbox.client("run", parrot, "Hi", "--verbose")
    assert result.stdout == "Hey wörld\n"
    assert "Started the daemon" in result.stderr
    assert "tokens/s" in result.stderr
    assert sandbox.client("run", "my-parrot", "Hi").stderr == ""


def test_a_second_process_finds_the_cache_warm(sandbox, small):
    arguments = (small, "Hi", "--max-tokens=9", "--seed=3", "--ignore-eos", "--draft=0")
    cold = sandbox.answer(*arguments)
    assert 0 < cold["bytes_read"] <= sandbox.status()["drives"][0]["bytes_read"]
    warm = sandbox.answer(*arguments)
    assert (warm["bytes_read"], warm["expert_misses"]) == (0, 0)
    assert warm["expert_hits"] == cold["expert_hits"] + cold["expert_misses"]
    assert (warm["token_ids"], warm["text"]) == (cold["token_ids"], cold["text"])
    assert (warm["finish_reason"], warm["forwards"], warm["prompt_tokens"], warm["cached_tokens"]) == (
        "length",
        9,
        20,
        0,
    )
    model = sandbox.model_status("small")
    assert (model["hits"], model["misses"]) == (cold["expert_hits"] + warm["expert_hits"], cold["expert_misses"])


def test_piped_input_joins_the_prompt_however_it_was_saved(sandbox, small):
    options = ("--max-tokens=5", "--seed=1")
    expected = sandbox.answer(small, "第一\n第二\n\nWhy?", *options)
    piped = sandbox.answer(small, "Why?", *options, stdin="\ufeff第一\r\n第二\r\n".encode())
    assert (piped["prompt_tokens"], piped["token_ids"]) == (expected["prompt_tokens"], expected["token_ids"])
    assert "not UTF-8" in sandbox.client("run", small, stdin="第二".encode("utf-16"), code=1).stderr


def test_raw_system_stop_and_ignore_eos(sandbox, parrot):
    assert sandbox.answer(parrot, "Hey w", "--raw")["text"] == "örld"
    assert sandbox.answer(parrot, "Hi", "--system=Be kind")["prompt_tokens"] == TEMPLATE_TOKENS + 2 + 3 + 6 + 7
    assert sandbox.answer(parrot, "Hi", "--stop=xyz", "--stop= w")["text"] == "Hey"
    assert sandbox.answer(parrot, "Hi", "--ignore-eos", "--max-tokens=12")["token_ids"][:11] == GREETING


def test_errors_are_one_message_with_the_right_exit_code(sandbox, parrot):
    assert (
        "has 58 tokens, and the context holds 32"
        in sandbox.client("run", parrot, "x" * 40, "--context=32", code=1).stderr
    )
    assert "no model is named 'nope'. Registered: my-parrot" in sandbox.client("run", "nope", "Hi", code=1).stderr
    assert "/no/such does not exist" in sandbox.client("run", "/no/such", "Hi", code=1).stderr
    assert "give a PROMPT" in sandbox.client("run", parrot, code=2).stderr
    assert "--top-p" in sandbox.client("run", parrot, "Hi", "--top-p=3", code=2).stderr
    assert "temperature can't be nan" in sandbox.client("run", parrot, "Hi", "--temperature=nan", code=2).stderr
    assert "context of 22 tokens is full" in sandbox.client("run", parrot, "Hi", "--context=22").stderr


def test_ctrl_c_and_a_closed_pipe_end_run_quietly(sandbox, babbler):
    for end, code in ((lambda run: run.send_signal(signal.SIGINT), 130), (lambda run: run.stdout.close(), 1)):
        sandbox.colibrid("list")
        run = sandbox.spawn(command("colibri-client", "run", babbler, "Hi"))
        run.stdin.close()
        assert run.stdout.read(4) == b"abab"
        end(run)
        if not run.stdout.closed:
            run.stdout.read()
        assert (run.wait(), run.stderr.read().strip()) == (code, b"")


def test_chat_takes_the_variable_or_else_the_last_model(sandbox, parrot, small):
    assert "name a model" in sandbox.client("chat", code=1).stderr
    sandbox.colibrid("add", small)
    assert sandbox.client("chat", stdin=b"Hi\nAgain\n", env={"COLI_MODEL": str(parrot)}).stdout == "Hey wörld\n" * 2
    assert sandbox.client("chat", stdin=b"Hi\n").stdout == "Hey wörld\n"


def test_chat_remembers_reuses_and_clears(sandbox, parrot):
    chat = terminal(parrot, "--context=80")
    for line, *expected in [
        ("/help", "/bye"),
        ("Hi", "Hey wörld"),
        ("x" * 60, "Not sent: the prompt has 109 tokens, and the context holds 80"),
        ("More", "Hey wörld"),
        ("/stats", "30 tokens cached, 23 in"),
        ("/nonsense", "no command /nonsense"),
        ("/clear", "new conversation"),
        ("x" * 40, "Hey wörld"),
    ]:
        chat.expect_exact(PROMPT)
        chat.send(f"{line}\r")
        chat.expect_exact(expected)
    chat.expect_exact(PROMPT)
    chat.send("/bye\r")
    assert chat.wait() == 0
    assert (sandbox.home / "state/chat-history").stat().st_mode & 0o777 == 0o600


def test_ctrl_c_stops_the_answer_and_spares_the_chat_and_its_daemon(sandbox, babbler):
    chat = terminal(babbler)
    chat.expect(r"Started the daemon \(pid (\d+)\)")
    pid = int(chat.match[1])
    for _ in range(2):
        chat.expect_exact(PROMPT)
        chat.send("Hi\r")
        chat.expect_exact("abab")
        chat.sendintr()
    chat.expect_exact(PROMPT)
    chat.sendintr()
    chat.expect_exact(PROMPT)
    chat.sendeof()
    chat.expect(pexpect.EOF)
    assert chat.wait() == 0
    assert sandbox.status()["pid"] == pid


def test_a_terminal_gets_no_escape_sequence_from_a_model(sandbox, tmp_path):
    chat = terminal(tiny.write_parrot(tmp_path / "m", [*b"<\x1b]0;x\x07>", tiny.END]))
    chat.expect_exact(PROMPT)
    chat.send("Hi\r")
    assert chat.expect_exact(["<]0;x>", "<\x1b"]) == 0
    chat.close()


def test_utf_16_without_its_mark_is_refused_wherever_text_comes_in(sandbox, small, tmp_path):
    (text := tmp_path / "notes.txt").write_bytes("Hello there, and more.\n".encode("utf-16-le"))
    for arguments in (["run", small], ["chat", small], ["eval", small, text], ["run", small, "Hi", "--grammar", text]):
        piped = b"" if text in arguments else text.read_bytes()
        assert "may be UTF-16" in sandbox.client(*arguments, stdin=piped, code=1).stderr
