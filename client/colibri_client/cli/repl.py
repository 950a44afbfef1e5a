"""The chat's loop. Ctrl-C ends an answer or a line, and never the conversation."""

import io
import sys
from collections.abc import Callable
from pathlib import Path

from colibri_client.cli.chat_state import Chat
from colibri_client.cli.slash_commands import take_line
from colibrid.common.documents import require_no_nuls
from colibrid.common.errors import ColibriError
from colibrid.common.terminal import say


def _reader(socket: Path | None) -> Callable[[], str]:
    if sys.stdin.isatty():
        from colibri_client.cli.line_editor import terminal_reader

        return terminal_reader(socket)
    lines = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig", errors="surrogateescape")
    return lambda: require_no_nuls(lines.readline(), "the piped input") or "/bye"


def _save(chat: Chat) -> None:
    try:
        chat.session.save()
    except ColibriError as error:
        say(f"Warning: {error}. Saving is tried again after the next answer, and when you leave.")


def converse(chat: Chat, socket: Path | None) -> None:
    """From a pipe, the first error ends it: the lines that follow were written for what should have happened."""
    is_interactive = sys.stdin.isatty()
    read = _reader(socket)
    if is_interactive:
        say(f"Chatting with {chat.runner.name}. /help lists the commands; Ctrl-D leaves.")
    while True:
        try:
            _save(chat)
            if line := read().strip():
                take_line(chat, line)
        except EOFError:
            return
        except KeyboardInterrupt:
            if not is_interactive:
                raise
            say("")
        except ColibriError as error:
            if not is_interactive or chat.runner.has_lost_daemon:
                raise
            say(f"Error: {error}")
