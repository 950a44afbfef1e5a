"""The interactive chat. Ctrl-C ends an answer or a line, and never the conversation."""

import io
import sys
from collections.abc import Callable, Mapping

from colibri_client.cli.output import ending_notice, print_answer
from colibri_client.cli.session import Session
from colibri_client.engine.runner import Runner
from colibri_client.generation.report import Report, timings
from colibrid.common.documents import require_no_nuls
from colibrid.common.errors import ColibriError, ContextFullError
from colibrid.common.home import find_home, make_private
from colibrid.common.terminal import say

HELP = """\
/clear      Start a new conversation
/stats      Show the last answer's timings
/help       Show this
/bye        Leave (or Ctrl-D)
Ctrl-C      Stop the answer
Alt-Enter   Add a line to the message"""
_WHEN_FULL = "Run chat again with a larger --context if the model has one, or use /clear for a new conversation"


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
    return lambda: require_no_nuls(lines.readline(), "the piped input") or "/bye"


class Chat:
    def __init__(self, runner: Runner, session: Session, options: Mapping[str, object], verbose: bool) -> None:
        self._runner = runner
        self._session = session
        self._options = options
        self._verbose = verbose
        self._last: Report | None = None

    def run(self) -> None:
        try:
            self._converse()
        finally:
            self._session.save()

    def _converse(self) -> None:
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
            except ColibriError as error:
                if not is_interactive or not self._runner.engine.is_attached:
                    raise
                say(f"Error: {error}")

    def _take(self, line: str) -> None:
        if line == "/clear":
            self._session.clear()
        elif line == "/stats":
            say(timings(self._last) if self._last else "No answer yet.")
        elif line in ("/help", "/?"):
            say(HELP)
        elif line.startswith("/") and line[1:].isalpha():
            say(f"There is no command {line}. /help lists them.")
        elif line:
            self._answer(line)

    def _answer(self, line: str) -> None:
        report = Report()
        self._runner.stay_attached()
        try:
            self._stream(line, report)
        except ColibriError as error:
            lacks_advice = isinstance(error, ContextFullError) and not self._runner.context.advice
            advice = f"{error}. {_WHEN_FULL}" if lacks_advice else str(error)
            if not sys.stdin.isatty() or not self._runner.engine.is_attached:
                raise ColibriError(advice) from error
            say(f"{'Cut short' if report.token_ids else 'Not sent'}: {advice}. Up-arrow brings the message back.")
            return
        if notice := ending_notice(report, self._runner.context, _WHEN_FULL):
            say(notice)
        if self._verbose:
            say(timings(report))
        if sys.stdin.isatty():
            say("")

    def _stream(self, line: str, report: Report) -> None:
        prompt = self._session.prompt_for(line)
        pieces = self._runner.generate(prompt, self._options, report)
        try:
            print_answer(pieces)
        except KeyboardInterrupt:
            self._runner.count_bytes_read(report)
            raise
        finally:
            pieces.close()
            # What the user has seen of it stays in the conversation, unless it ended with the daemon.
            if report.finish_reason or (report.text and self._runner.engine.is_attached):
                self._last = report
                self._session.add_turn(line, report.text, report.reasoning, prompt + report.token_ids)
