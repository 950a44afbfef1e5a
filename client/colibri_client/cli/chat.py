"""The interactive chat. Ctrl-C ends an answer or a line, and never the conversation."""

import io
import sys
from collections.abc import Callable, Mapping

from colibri_client.cli.output import ending_notice, opening_messages, print_answer, timings
from colibri_client.generation.loop import Report
from colibri_client.runner import Runner
from colibrid.errors import ColibriError
from colibrid.home import find_home, make_private
from colibrid.terminal import say

HELP = """\
/clear      Start a new conversation
/stats      Show the last answer's timings
/help       Show this
/bye        Leave (or Ctrl-D)
Ctrl-C      Stop the answer
Alt-Enter   Add a line to the message"""


def _terminal_reader() -> Callable[[], str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.history import FileHistory
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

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
    )
    return session.prompt


def _pipe_reader() -> Callable[[], str]:
    lines = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig", errors="surrogateescape")
    return lambda: lines.readline() or "/bye"


class Chat:
    def __init__(
        self, runner: Runner, system: str | None, think: bool | None, choices: Mapping[str, object], verbose: bool
    ) -> None:
        self._runner, self._system, self._choices, self._verbose = runner, system, choices, verbose
        self._think = think
        self._template = runner.template  # a model without one is refused before the user types
        self._messages = opening_messages(system)
        self._last: Report | None = None

    def run(self) -> None:
        is_interactive = sys.stdin.isatty()
        read = _terminal_reader() if is_interactive else _pipe_reader()
        if is_interactive:
            say(f"Chatting with {self._runner.name}. /help lists the commands; Ctrl-D leaves.")
        while True:
            try:
                line = read().strip()
                if line == "/bye":
                    return
                self._take(line)
            except EOFError:
                return
            except KeyboardInterrupt:
                if not is_interactive:
                    raise
                say("")

    def _take(self, line: str) -> None:
        if line == "/clear":
            self._messages = opening_messages(self._system)
            say("Started a new conversation.")
        elif line == "/stats":
            say(timings(self._last) if self._last else "No answer yet.")
        elif line in ("/help", "/?"):
            say(HELP)
        elif line.startswith("/") and line[1:].isalpha():
            say(f"There is no command {line}. /help lists them.")
        elif line:
            self._answer([*self._messages, {"role": "user", "content": line}])

    def _answer(self, messages: list[dict[str, str]]) -> None:
        report = Report()
        try:
            pieces = self._runner.generate(self._template.encode(messages, self._think), self._choices, report)
        except ColibriError as error:
            if not sys.stdin.isatty():
                raise
            say(f"Not sent: {error}. Up-arrow brings the message back, and /clear starts a new conversation.")
            return
        try:
            print_answer(pieces)
        except KeyboardInterrupt:
            self._runner.settle(report)
            raise
        finally:
            pieces.close()
            if report.text or report.finish_reason:  # what the user has seen of it stays in the conversation
                self._messages, self._last = [*messages, {"role": "assistant", "content": report.text}], report
        if notice := ending_notice(report, self._runner.context):
            say(notice + " /clear starts a new conversation." * ("context" in notice))
        if self._verbose:
            say(timings(report))
        if sys.stdin.isatty():
            say("")
