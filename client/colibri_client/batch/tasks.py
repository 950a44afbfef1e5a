"""A line that asks for text: its generations, made as the server makes them, and their pieces."""

import xxhash

from colibri_client.api.generation_request import Defaults, Json, choices_for, first_given
from colibri_client.api.shared_fields import Body
from colibri_client.batch.input_file import Line
from colibri_client.engine.runner import Runner
from colibri_client.engine.scheduler import Failure, Job
from colibri_client.generation.report import FullPiece
from colibri_client.runtime.kv import packed
from colibri_kernels.common.layout import KV_BLOCK
from colibrid.common.errors import ColibriError


class _Choice:
    def __init__(self) -> None:
        self.pieces: list[FullPiece] = []
        self.failure: Failure | None = None

    def receive(self, piece: FullPiece | Failure) -> None:
        if isinstance(piece, Failure):
            self.failure = piece
        else:
            self.pieces.append(piece)

    @property
    def is_finished(self) -> bool:
        return bool(self.pieces and self.pieces[-1].finish_reason)


class Task:
    """A line that is being answered. It has a job for each choice."""

    def __init__(self, line: Line, body: Body, runner: Runner, defaults: Defaults) -> None:
        self.line = line
        self.jobs: list[Job] = []
        self._choices: list[_Choice] = []
        self._salt = body.cache_salt
        requests = body.to_requests()
        prepared = choices_for(requests, runner, defaults)
        for request, each in zip(requests, prepared, strict=True):
            choice = _Choice()
            given = (options.get("max_tokens") for options in (request.options, defaults.options))
            max_tokens = first_given(*given, runner.defaults.max_tokens)
            self.jobs.append(Job(request.new_generation(runner, defaults, "", each), choice.receive, max_tokens))
            self._choices.append(choice)
        if not self.jobs:  # to a server, that is ollama's way to load a model
            raise ColibriError("it has no prompt or messages")
        self._writer = body.writer(runner, prepared)

    @property
    def failure(self) -> Failure | None:
        return next((choice.failure for choice in self._choices if choice.failure), None)

    @property
    def has_ended(self) -> bool:
        return bool(self.failure) or all(choice.is_finished for choice in self._choices)

    @property
    def prefix_key(self) -> bytes:
        """A short hash of each KV block of its prompt. Sorted by this, prompts that share blocks lie together."""
        prompt = self.jobs[0].generation.keys
        blocks = (prompt[end - KV_BLOCK : end] for end in range(KV_BLOCK, len(prompt) + 1, KV_BLOCK))
        return b"".join(map(xxhash.xxh32_digest, [self._salt.encode(), *map(packed, blocks)]))

    def response(self) -> Json:
        return self._writer.whole([choice.pieces for choice in self._choices])
