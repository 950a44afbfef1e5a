"""Shell completion, asked for as the shells' scripts ask."""

import socket
from datetime import datetime

import pytest

from colibri_client.library import conversations
from colibrid.ipc.protocol import Conversation


def completions(sandbox, line):
    words = line.split(" ")
    variable = f"_{words[0].upper().replace('-', '_')}_COMPLETE"
    environment = {variable: "bash_complete", "COMP_WORDS": line, "COMP_CWORD": str(len(words) - 1)}
    return [each.removeprefix("plain,") for each in sandbox.run(words[0], env=environment).stdout.split("\n") if each]


def test_names_are_completed_with_a_daemon_and_without(sandbox, small):
    for name in ("small", "smaller", "tiny"):
        sandbox.colibrid("add", small, "--name", name)
    sandbox.colibrid("rm", "smaller")
    conversations.save(sandbox.socket, Conversation("trip", "small", datetime(2025, 1, 1)))
    for _ in range(2):
        assert completions(sandbox, "colibrid set ") == ["small", "tiny"]
        assert completions(sandbox, "colibri-client run sm") == ["small"]
        assert completions(sandbox, "colibri-client chat ./") == ["file,./"]
        for line in ("colibrid kv rm t", "colibri-client export t", "colibri-client chat --session t"):
            assert completions(sandbox, line) == ["trip"]
        stopped = sandbox.colibrid("stop")
    assert "No daemon is running" in stopped.stderr


def test_a_socket_that_would_activate_a_daemon_is_left_alone(sandbox, tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "s"
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as listener:
        listener.bind(str(path))
        listener.listen()
        assert completions(sandbox, f"colibri-client export --socket {path} ") == []
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert not sandbox.home.exists()
