"""A loaded model with its tokenizer and template. The commands, the library and the HTTP API all hold one."""

import functools
import logging
import os
import threading
import weakref
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from datetime import datetime
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from colibri_client.chat.branches import TurnMarks, likely_branches
from colibri_client.chat.context import Context
from colibri_client.chat.messages import Toolset
from colibri_client.chat.template import ChatTemplate
from colibri_client.chat.tokenizer import Tokenizer
from colibri_client.chat.tools.parser import ToolCallParser
from colibri_client.engine.engine import SHORT_CHUNK, Engine
from colibri_client.engine.generation import Generation
from colibri_client.engine.limits import MAX_PREFILL_CHUNK, MAX_THREADS
from colibri_client.engine.scheduler import Scheduler
from colibri_client.engine.vision import Vision
from colibri_client.generation.options import choose_options, model_defaults
from colibri_client.generation.report import Piece, Report
from colibri_client.images.prompts import Prompt
from colibri_client.runtime.batch import Chunk
from colibri_kernels import KernelError
from colibri_kernels.common.layout import KV_BLOCK
from colibrid.common.errors import ColibriError
from colibrid.common.machine import default_threads
from colibrid.common.model_defaults import ModelDefaults
from colibrid.common.tasks import Task, require_task
from colibrid.formats.sentence_transformers import Pipeline
from colibrid.formats.tasks import context_of, pipeline_of
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection
from colibrid.ipc.launch import connect_or_start, reconnect
from colibrid.ipc.model_lookup import find_or_add

log = logging.getLogger(__name__)

_WITHOUT_INDEXER = (
    "This model's files have no indexer, which it needs to attend past that. `colibrid add PATH --indexer SOURCE` "
    "takes it from the original repository or folder. Or give a larger --context, for answers that may differ"
)


class _UnloadableError(ColibriError):
    """The daemon has the model's files, but they make no model that we can run."""


def _within(name: str, value: int | None, default: int, limit: int) -> int:
    if value is not None and not (isinstance(value, int) and 0 < value <= limit):
        raise ColibriError(f"{name} must be a whole number from 1 to {limit}, not {value!r}")
    return value or default


class Runner:
    """An attached model and its tokenizer. If the daemon has been restarted, it attaches again before an answer."""

    def __init__(
        self,
        model: str | os.PathLike[str] | None,
        socket: Path | None,
        context: int | None,
        threads: int | None,
        prefill_chunk: int | None,
        may_add: bool = True,
    ) -> None:
        self._threads = _within("threads", threads, default_threads(), MAX_THREADS)
        self._prefill_chunk = _within("prefill_chunk", prefill_chunk, 0, MAX_PREFILL_CHUNK)
        self._context = context
        self._documents = dict[str, str]()
        self.pipeline: Pipeline | None = None  # of a model that embeds or reranks
        self._trained_context: int | None = None
        self.defaults = ModelDefaults()  # what `colibrid set` had stored, as of the last `refresh_defaults`
        self._attaching = threading.Lock()
        self._is_closed = False
        self.scheduler = Scheduler(weakref.proxy(self))  # weak, so that dropping a model detaches it at once
        with ExitStack() as on_failure:
            connection = on_failure.enter_context(connect_or_start(socket))
            self.socket = connection.path
            self.name, is_new = find_or_add(connection, model, may_add)
            self.vision = Vision(self.socket, self.name, self._threads)
            try:
                self._attach(connection)
            except _UnloadableError:
                if is_new:
                    self._unregister()
                raise
            on_failure.pop_all()

    def _unregister(self) -> None:
        with suppress(ColibriError), Connection(self.socket) as connection:
            connection.ask(protocol.Remove(self.name), protocol.Done)

    def _open(self, connection: Connection) -> tuple[protocol.Attached, Engine]:
        try:
            attached = connection.ask(protocol.Attach(self.name), protocol.Attached)
        except ColibriError as error:
            raise ColibriError(f"can't load {self.name}: {error}") from error
        try:
            self.pipeline = pipeline_of(attached.documents)
            self._trained_context = context_of(attached.documents) if self.pipeline else None
            return attached, Engine(connection, attached, self._threads)
        except (ColibriError, KernelError) as error:
            raise _UnloadableError(f"can't load {self.name}: {error}") from error

    def _attach(self, connection: Connection) -> None:
        with ExitStack() as on_failure:
            on_failure.enter_context(connection)
            attached, engine = self._open(connection)
            on_failure.callback(engine.close)
            _within("context", self._context, 0, engine.decoder.context)
            on_failure.pop_all()
        for warning in attached.warnings:
            log.warning("Warning: %s: %s.", self.name, warning)
        if attached.documents != self._documents:
            for derived in ("tokenizer", "template"):
                self.__dict__.pop(derived, None)
        self.engine = engine
        self._documents = attached.documents
        self.defaults = attached.defaults
        self._bytes_reported = 0

    @property
    def task(self) -> Task:
        return self.engine.task

    def require_task(self, wanted: Task) -> None:
        require_task(self.name, self.task, wanted)

    def refresh_defaults(self) -> None:
        """Call it before a prompt is rendered. It has a connection of its own, so it doesn't wait for a pass."""
        with suppress(ColibriError), Connection(self.socket) as connection:  # after a restart, attaching brings them
            self.defaults = connection.ask(protocol.ReadDefaults(self.name), protocol.StoredDefaults).defaults

    @property
    def prefill_chunk(self) -> int:
        engine = self.engine
        return self._prefill_chunk or (engine.longest_chunk if engine.prefers_long_chunks else SHORT_CHUNK)

    @property
    def logits_chunk(self) -> int:
        """For tokens that all want logits, which are far larger than their other scratch."""
        return self._prefill_chunk or SHORT_CHUNK

    @property
    def context(self) -> Context:
        """The caller's, or else the stored one, or else as far as the model's answers are its own."""
        decoder = self.engine.decoder
        if self._context:
            return Context(self._context)
        if stored := self.defaults.context:
            return Context(min(stored, decoder.context))
        if decoder.exact_tokens and decoder.exact_tokens < decoder.context:
            return Context(decoder.exact_tokens, _WITHOUT_INDEXER)
        return Context(min(decoder.context, self._trained_context or decoder.context))

    def limit_context(self, tokens: int | None) -> None:
        """As the `context` that it was loaded with, but more than the model has is no error."""
        if tokens and not self.pipeline:
            self._context = min(tokens, self.engine.decoder.context)
        elif tokens and tokens < self.context.tokens:  # a limit that was meant for chats must not lengthen inputs
            self._context = tokens

    @property
    def has_lost_daemon(self) -> bool:
        return not self.engine.is_attached

    def stay_attached(self) -> None:
        with self._attaching:
            if self._is_closed:
                raise ColibriError("this model is closed. Load it again")
            if not self.engine.is_attached:
                self.engine.close()
                self._attach(reconnect(self.socket))

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._documents)

    @functools.cached_property
    def template(self) -> ChatTemplate:
        self.require_task("generation")
        return ChatTemplate(self._documents, self.tokenizer, self.vision.preprocessor)

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, object]],
        think: bool | None = None,
        time: datetime | None = None,
        context: Context | None = None,
    ) -> Prompt:
        """As the template's `encode`, with the stored `system` and `think` where the caller gives none."""
        think = self.defaults.think if think is None else think
        return self.template.encode(messages, think, time, context or self.context, self.defaults.system)

    def logits(self, tokens: list[int]) -> NDArray[np.float32]:
        self.stay_attached()
        self.require_task("generation")
        self.context.require_fit(len(tokens))
        engine = self.engine
        logits = np.empty((len(tokens), engine.decoder.vocabulary), np.float32)
        with engine.new_sequence() as sequence:
            size = self.logits_chunk
            for start in range(0, len(tokens), size):
                chunk = tokens[start : start + size]
                logits[start : start + len(chunk)] = engine.forward([Chunk(sequence, chunk, len(chunk))])
        return logits

    def new_generation(
        self, prompt: list[int], given: Mapping[str, object], report: Report, toolset: Toolset | None = None
    ) -> Generation:
        """Check the prompt and the options. This doesn't wait for the engine."""
        self.require_task("generation")
        chosen = self.defaults.options() | {key: value for key, value in given.items() if value is not None}
        options = choose_options(model_defaults(self._documents), chosen)
        calls = None
        self.context.require_fit(len(prompt))
        self.engine.require_room(len(prompt))
        if not prompt:
            raise ColibriError("the prompt is empty")
        self.engine.check_tokens(prompt)
        if toolset:
            from colibri_client.chat.tools.choice import grammar_for

            options = replace(options, grammar=grammar_for(self.template.syntax, toolset, options.grammar, options.raw))
            calls = None if toolset.choice == "none" else ToolCallParser(self.template.syntax, toolset)
        elif options.grammar and self.tokenizer.message_format and not options.raw:
            from colibri_client.chat.tools.choice import answer_in_messages

            options = replace(options, grammar=answer_in_messages(self.tokenizer, options.grammar))
        branches = self._likely_branches(prompt) if self.engine.forgets_positions else []
        return Generation(self.tokenizer, prompt, options, self.context.tokens, report, calls, self.vision, branches)

    def _likely_branches(self, prompt: list[int]) -> list[int]:
        try:
            marks = self.template.turn_marks
        except ColibriError:  # a raw prompt needs no template
            marks = TurnMarks()
        return likely_branches(prompt, marks, near=KV_BLOCK)

    def generate(self, prompt: list[int], given: Mapping[str, object], report: Report) -> Generator[Piece, None, None]:
        """A bad prompt or option is refused now, not at the first piece."""
        self.stay_attached()
        generation = self.new_generation(prompt, given, report)

        def pieces() -> Generator[Piece, None, None]:
            with closing(self.scheduler.stream(generation)) as stream:
                for piece in stream:
                    yield Piece(piece.text, piece.token_ids, piece.finish_reason, piece.reasoning)

        return pieces()

    def count_bytes_read(self, report: Report) -> None:
        """Add the bytes read since the last call to this report. Call it yourself for an interrupted generation."""
        total = self.engine.bytes_read()
        report.bytes_read += total - self._bytes_reported
        self._bytes_reported = total

    def close(self) -> None:
        self._is_closed = True
        self.scheduler.close()
        self.engine.close()
