"""Named conversations, and clients that outlive their daemon."""

import json
import os
import re
import select
import signal
from datetime import datetime

import pytest
import tokenizers

import colibri_client
from colibri_client.chat.tokenizer import Tokenizer
from colibri_client.library import conversations
from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection
from tests.kernels.helpers import same_bits
from tests.kv.helpers import chat, conversation, listing
from tests.support import tiny
from tests.support.sandbox import command, wait_until

LINES = ["Tell me about hummingbirds, please.", "¿Y qué más? 蜂鸟", "Thanks, that will do for now."]


def cached(result):
    return [int(count) for count in re.findall(r"(\d+) tokens cached", result.stderr)]


@pytest.fixture
def dated(tmp_path):
    """Its template tells the time, so a prompt rendered anew never starts as it did."""
    folder = tiny.write_parrot(tmp_path / "dated", [*b"Sure.", tiny.END])
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%F %T.%f') }}" + tiny.TEMPLATE)
    return folder


def test_a_conversation_resumes_after_a_restart_as_if_it_had_gone_on(sandbox, small):
    whole = chat(sandbox, LINES, small, "--session=whole", "--system=Be brief.", "--no-prompt-cache")
    assert cached(whole) == [0, 0, 0]
    first = chat(sandbox, LINES[:2], "small", "--session", "my día 1", "--system=Be brief.")
    sandbox.colibrid("stop")
    rest = chat(sandbox, LINES[2:], "--session", "my día 1", env={"COLIBRI_MODEL": "another"})
    assert "Resuming the conversation my día 1: 5 messages" in rest.stderr
    assert first.stdout + rest.stdout == whole.stdout
    assert conversation("my día 1") | {"name": "whole"} == conversation("whole")
    assert cached(rest)[0] > 0
    assert "Resuming" not in chat(sandbox, LINES[:1], "small").stderr


def test_the_first_date_is_kept_and_the_messages_outlive_the_state(sandbox, dated):
    chat(sandbox, LINES[:2], dated, "--session=a")
    tokens = len(conversation("a")["token_ids"])
    assert tokens - 32 <= cached(chat(sandbox, LINES[2:], "--session=a"))[0] <= tokens
    sandbox.colibrid("kv", "clear")
    again = chat(sandbox, ["More"], "--session=a")
    assert (cached(again), again.stdout) == ([0], "Sure.\n")
    assert [each["content"] for each in conversation("a")["messages"][::2]] == [*LINES, "More"]
    assert re.search(r"a +dated +8 ", sandbox.colibrid("kv", "list").stdout)
    sandbox.colibrid("kv", "rm", "a")
    assert "no conversation is named 'a'" in sandbox.colibrid("kv", "rm", "a", code=1).stderr


def test_ids_that_spell_the_same_are_kept():
    source = tokenizers.Tokenizer.from_str(tiny.tokenizer_json())
    source.add_tokens(["ab"])
    tokenizer, ab = Tokenizer({"tokenizer.json": source.to_str()}), 259
    sampled = [tiny.TEXT, *b"ab", tiny.END, *b"ab"]
    assert tokenizer.reuse_token_ids([tiny.TEXT, ab, tiny.END, ab, tiny.END, ab], sampled) == [*sampled, tiny.END, ab]
    assert tokenizer.reuse_token_ids([tiny.TEXT, *b"x", tiny.END, ab], sampled) == [tiny.TEXT, *b"x", tiny.END, ab]
    assert tokenizer.reuse_token_ids([*b"<|end|>"], [tiny.END]) == [*b"<|end|>"]


def test_clear_and_a_full_context_leave_the_conversation_as_it_is(sandbox, dated):
    assert "stays as it was" in chat(sandbox, ["one", "/clear", "two"], dated, "--session=a").stderr
    assert len(conversation("a")["messages"]) == 2
    full = chat(sandbox, ["three"], "--session=a", "--context=60", code=1).stderr
    assert re.search(r"the context holds 60.*larger --context.*new conversation", full)
    assert "another system message" in chat(sandbox, [], "--session=a", "--system=x", code=1).stderr
    assert "can't be a conversation's name" in chat(sandbox, [], dated, "--session=../a", code=2).stderr
    assert len(conversation("a")["messages"]) == 2


def test_two_chats_under_one_name_lose_nothing_and_size_is_limited(sandbox):
    sandbox.serve()
    start = conversations.save(sandbox.socket, protocol.Conversation("a", "m", datetime(2025, 1, 1)))
    for text, name in [("x" * 3_000_000, "a"), ("y", "a-2")]:
        start.messages = [protocol.Turn("user", text)]
        assert conversations.save(sandbox.socket, start).name == name
        assert conversation(name)["messages"] == [{"role": "user", "content": text}]
    start.messages = [protocol.Turn("user", "x" * (121 << 20))]
    with pytest.raises(ColibriError, match=r"may take 120\.0 MiB"):
        conversations.save(sandbox.socket, start)
    with Connection(sandbox.socket) as other:
        for offset in range(0, 118 << 20, 1 << 19):
            other.ask(protocol.SaveConversation(offset, bytes(1 << 19), False), protocol.Done)
        start.messages = [protocol.Turn("user", "x" * 3_000_000)]
        with pytest.raises(ColibriError, match="your other chats"):
            conversations.save(sandbox.socket, start)
    assert conversations.save(sandbox.socket, start).name == "a"


def test_a_save_whose_answer_was_never_heard_does_not_fork_the_conversation(sandbox):
    sandbox.serve()
    conversation = protocol.Conversation("a", "m", datetime(2025, 1, 1))
    for line in LINES:
        conversation.messages.append(protocol.Turn("user", line))
        assert conversations.save(sandbox.socket, conversation).name == "a"


def test_a_file_of_format_1_opens_and_a_damaged_or_newer_one_is_left_alone(sandbox, small):
    sandbox.colibrid("add", small)
    folder = sandbox.home / f"state/conversations/{os.getuid()}"
    folder.mkdir(parents=True)
    stored = {"name": "old", "model": "small", "started_at": "2026-12-25T10:00:00", "saved_at": 1.7e9}
    stored |= {"messages": [{"role": "user", "content": "Hi"}], "token_ids": [257], "think": None}
    texts = {"old": json.dumps({"format": 1, "conversation": stored}), "new": '{"format": 3}', "torn": '{"for'}
    for name, text in texts.items():
        (folder / f"{name}.json").write_text(text)
    assert [each["name"] for each in listing()["conversations"]] == ["old"]
    assert "1 messages" in chat(sandbox, ["Go on"], "--session=old").stderr
    for name in ("new", "torn"):
        assert f"{name}.json" in chat(sandbox, ["Hi"], "small", f"--session={name}", code=1).stderr
        assert (folder / f"{name}.json").read_text() == texts[name]


@pytest.mark.slow_variants
@pytest.mark.parametrize(("last_line", "code"), [("", 0), ("x" * 2000, 1)], ids=["leaving", "failing"])
def test_a_full_disk_is_reported_and_the_turn_is_saved_later(sandbox, dated, last_line, code):
    sandbox.colibrid("add", dated)
    sandbox.serve_faulty("256M", {"fsync": {"errno": 28}})
    child = sandbox.spawn(command("colibri-client", "chat", dated, "--session=a"), text=True)
    print("one", file=child.stdin, flush=True)
    while "the last turn of a is not saved" not in (line := child.stderr.readline()):
        assert line
    sandbox.set_rules({})
    child.communicate(last_line)
    assert child.returncode == code
    assert len(conversation("a")["messages"]) == 2


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_long_lived_clients_reconnect(sandbox, dated, ending):
    pid = sandbox.serve()
    child = sandbox.spawn(command("colibri-client", "chat", dated, "--session=a"), text=True)
    with colibri_client.connect() as daemon, colibri_client.load(dated) as model:
        expected = model.logits(tiny.TOKENS)
        print("one", file=child.stdin, flush=True)
        wait_until(lambda: daemon.list_kv()["conversations"])
        ended = os.pidfd_open(pid)
        os.kill(pid, ending)
        select.select([ended], [], [], 30)
        os.close(ended)
        with pytest.raises(ColibriError, match="no daemon is running"):
            daemon.status()
        assert same_bits(model.logits(tiny.TOKENS), expected)
        assert daemon.status()["pid"] != pid
    assert (child.communicate("two\n")[0], child.returncode) == ("Sure.\nSure.\n", 0)
    assert len(conversation("a")["messages"]) == 4


def test_the_library_deletes_a_conversation(sandbox):
    sandbox.serve()
    conversations.save(sandbox.socket, protocol.Conversation("notes", "small", datetime.now()))
    with colibri_client.connect() as daemon:
        assert daemon.read_conversation("notes")["model"] == "small"
        daemon.delete_conversation("notes")
        with pytest.raises(ColibriError, match="no conversation is named"):
            daemon.read_conversation("notes")


def test_a_conversation_whose_model_is_gone_says_how_to_go_on(sandbox, small):
    sandbox.colibrid("add", small, "--name=old")
    chat(sandbox, ["Hi"], "old", "--session=a")
    sandbox.colibrid("rm", "old")
    assert "'a' used 'old', which is gone" in chat(sandbox, ["Hi"], "--session=a", code=1).stderr
    assert "2 messages" in chat(sandbox, ["Hi"], small, "--session=a").stderr
