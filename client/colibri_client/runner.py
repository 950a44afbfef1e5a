"""What the public `Model` and the commands are both built on."""

import functools
import logging
import os
from collections.abc import Generator, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from colibri_client import kv
from colibri_client.batch import Chunk
from colibri_client.engine import Engine
from colibri_client.generation.loop import Decoding, Piece, Report
from colibri_client.generation.options import choose_options, model_defaults
from colibri_client.generation.template import ChatTemplate
from colibri_client.generation.tokenizer import Tokenizer
from colibri_kernels import KernelError
from colibrid import protocol
from colibrid.errors import ColibriError
from colibrid.launch import connect_or_start
from colibrid.machine import default_threads
from colibrid.naming import registered_name

log = logging.getLogger(__name__)

DEFAULT_PREFILL_CHUNK = 512  # enough tokens to touch every expert, so that each is read once for all of them
MAX_PREFILL_CHUNK, MAX_THREADS = 1 << 16, 1024


def _within(name: str, value: int | None, default: int, limit: int) -> int:
    if value is not None and not (isinstance(value, int) and 0 < value <= limit):
        raise ColibriError(f"{name} must be a whole number from 1 to {limit}, not {value!r}")
    return value or default


class Runner:
    """An attached model, with its tokenizer and the state of its latest conversation."""

    def __init__(
        self,
        model: str | os.PathLike[str] | None,
        socket: Path | None,
        context: int | None,
        threads: int | None,
        prefill_chunk: int | None,
    ) -> None:
        threads = _within("threads", threads, default_threads(), MAX_THREADS)
        self._prefill_chunk = _within("prefill_chunk", prefill_chunk, DEFAULT_PREFILL_CHUNK, MAX_PREFILL_CHUNK)
        with ExitStack() as on_failure:
            connection = on_failure.enter_context(connect_or_start(socket))
            self.name = registered_name(connection, model)
            try:
                attached = connection.ask(protocol.Attach(self.name), protocol.Attached)
                self.engine = Engine(connection, attached, threads)
            except (ColibriError, KernelError) as error:
                raise ColibriError(f"can't load {self.name}: {error}") from error
            on_failure.callback(self.engine.close)
            self.context = _within("context", context, self.engine.decoder.context, self.engine.decoder.context)
            on_failure.pop_all()
        for warning in attached.warnings:
            log.warning("Warning: %s: %s.", self.name, warning)
        self._documents = attached.documents
        self._idle: list[kv.Sequence] = []
        self._bytes_reported = 0

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._documents)

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self._documents, self.tokenizer)

    def _require_fit(self, tokens: list[int]) -> None:
        if len(tokens) > self.context:
            raise ColibriError(f"the prompt has {len(tokens)} tokens, and the context holds {self.context}")

    def logits(self, tokens: list[int]) -> NDArray[np.float32]:
        self._require_fit(tokens)
        sequence = self.engine.new_sequence()
        logits = np.empty((len(tokens), self.engine.decoder.vocabulary), np.float32)
        for start in range(0, len(tokens), self._prefill_chunk):
            chunk = tokens[start : start + self._prefill_chunk]
            logits[start : start + len(chunk)] = self.engine.forward([Chunk(sequence, chunk, len(chunk))])
        return logits

    def generate(
        self, prompt: list[int], choices: Mapping[str, object], report: Report
    ) -> Generator[Piece, None, None]:
        """A bad prompt or option is refused now, not at the first piece."""
        options = choose_options(model_defaults(self._documents), choices)
        self._require_fit(prompt)
        if not prompt:
            raise ColibriError("the prompt is empty")
        decoding = Decoding(self.engine, self.tokenizer, self.context, self._prefill_chunk)

        def pieces() -> Generator[Piece, None, None]:
            # An answer has its sequence to itself, and then leaves it for the next turn to build on.
            try:
                sequence = self._idle.pop()
            except IndexError:
                sequence = self.engine.new_sequence()
            try:
                yield from decoding.pieces(sequence, prompt, options, report)
            finally:
                self._idle = [sequence]
            self.settle(report)

        return pieces()

    def settle(self, report: Report) -> None:
        """Charge an answer with what has been read since the last. An interrupted one needs this called for it."""
        total = self.engine.bytes_read()
        report.bytes_read += total - self._bytes_reported
        self._bytes_reported = total

    def close(self) -> None:
        self.engine.close()
        self._idle = []
