"""A chat in progress: its conversation, and the settings that last only until it ends."""

import sys
from typing import Any

import click

from colibri_client.cli.loading import open_model
from colibri_client.cli.output import ending_notice, print_answer
from colibri_client.cli.session import Session
from colibri_client.engine.runner import Runner
from colibri_client.generation.report import Report, timings
from colibrid.common.errors import ColibriError, ContextFullError
from colibrid.common.terminal import say
from colibrid.ipc.protocol import Turn

_WHEN_FULL = "Give a larger --context or /set context, if the model has one, or use /clear for a new conversation"


class Chat:
    """It owns the session's model, which may be replaced on the way."""

    def __init__(self, session: Session, options: dict[str, Any], loading: dict[str, Any], verbose: bool) -> None:
        self.session = session
        self.options = options
        self.context: int | None = loading["context"]
        self.image_tokens: int | None = None
        self.images: list[bytes] = []  # for the next message
        self.last_report: Report | None = None
        self.unanswered: Turn | None = None  # the latest message, if it never entered the conversation
        self._loading: dict[str, Any] = loading | {"context": None}
        self._verbose = verbose

    @property
    def runner(self) -> Runner:
        return self.session.runner

    def attach(self, images: list[bytes]) -> None:
        """A model that can't see them says so now, before the user has written about them."""
        if images:
            self.runner.template.encode([{"role": "user", "content": "", "images": images}])
            self.images += images

    def send(self, line: str) -> None:
        self.unanswered = Turn("user", line, images=self.images)
        self.images = []
        self.answer(self.unanswered)

    def answer(self, question: Turn, history: list[Turn] | None = None) -> None:
        report = Report()
        before = self.session.conversation
        self.runner.stay_attached()
        try:
            self.session.answer(question, self.options, report, print_answer, history)
        except ColibriError as error:
            lacks_advice = isinstance(error, ContextFullError) and not self.runner.context.advice
            advice = f"{error}. {_WHEN_FULL}" if lacks_advice else str(error)
            if not sys.stdin.isatty() or self.runner.has_lost_daemon:
                raise ColibriError(advice) from error
            say(f"{'Cut short' if report.token_ids else 'Not sent'}: {advice}. /retry sends the message again.")
            return
        finally:
            if self.session.conversation is not before:
                self.last_report = report
                self.unanswered = None
        if notice := ending_notice(report, self.runner.context, _WHEN_FULL):
            say(notice)
        if self._verbose:
            say(timings(report))
        if sys.stdin.isatty():
            say("")

    def _open(self, model: str) -> None:
        self.session.runner = open_model(model, **self._loading)
        self.runner.limit_context(self.context)
        self.runner.vision.max_tokens = self.image_tokens

    def load(self, model: str) -> None:
        """The old model is closed first, since the budget may hold only one. It comes back if the new one fails."""
        old = self.runner.name
        self.runner.close()
        try:
            self._open(model)
            _ = self.runner.template
            self.session.edit(model=self.runner.name)
        except (ColibriError, KeyboardInterrupt, click.Abort, click.exceptions.Exit) as error:
            self.runner.close()
            self._open(old)
            cause = error if isinstance(error, ColibriError) else f"{model} was not loaded"
            raise ColibriError(f"{cause}. The chat stays with {old}") from error

    def set_context(self, tokens: int | None) -> None:
        limit = self.runner.engine.decoder.context
        if tokens and tokens > limit:
            raise ColibriError(f"context can't be {tokens}: the limit of {self.runner.name} is {limit}")
        self.context = tokens
        if tokens:
            self.runner.limit_context(tokens)
        else:
            self.load(self.runner.name)

    def close(self) -> None:
        try:
            self.session.save()
        finally:
            self.runner.close()
