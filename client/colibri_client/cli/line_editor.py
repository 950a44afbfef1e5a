"""The chat's prompt on a terminal, with history and completion."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from colibri_client.cli.slash_commands import COMMANDS
from colibrid.common.home import find_home, make_private
from colibrid.common.model_defaults import KEYS
from colibrid.ipc.completion import known_names


class CommandCompleter(Completer):
    def __init__(self, socket: Path | None) -> None:
        self._socket = socket

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        command, has_space, word = document.text_before_cursor.partition(" ")
        if has_space and command == "/image":
            yield from PathCompleter(expanduser=True).get_completions(Document(word), event)
        elif has_space:
            yield from (Completion(each, -len(word)) for each in self._arguments(command) if each.startswith(word))
        elif command.startswith("/"):
            for name, each in COMMANDS.items():
                if name.startswith(command):
                    yield Completion(name, -len(command), display_meta=each.summary)

    def _arguments(self, command: str) -> list[str]:
        if command == "/model":
            return known_names(self._socket).models
        return {"/set": list(KEYS), "/think": ["on", "off"]}.get(command, [])


def terminal_reader(socket: Path | None) -> Callable[[], str]:
    history = make_private(find_home().state) / "chat-history"
    history.touch(mode=0o600)
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession(
        ">>> ",
        prompt_continuation="... ",
        history=FileHistory(history),
        key_bindings=keys,
        output=create_output(sys.stderr),
        completer=CommandCompleter(socket),
    )
    # While this is on, lines are kept free for the menu.
    session.complete_while_typing = Condition(lambda: session.default_buffer.text.startswith("/"))
    return session.prompt
