"""Turning a line into generations, as the server does with a request."""

import logging

import xxhash

from colibri_client.api.endpoints import GENERATING
from colibri_client.api.errors import ApiError
from colibri_client.api.generation_request import Defaults, Json, first_given
from colibri_client.api.model_pool import LATEST_TAG
from colibri_client.api.shared_fields import Body, parse_request
from colibri_client.batch.input_file import Line, Request
from colibri_client.engine.runner import Runner
from colibri_client.engine.scheduler import Failure, Job
from colibri_client.generation.report import FullPiece
from colibri_client.runtime.kv import packed
from colibri_kernels.common.layout import KV_BLOCK
from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection

log = logging.getLogger(__name__)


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
        for request in body.to_requests():
            choice = _Choice()
            given = (each.get("max_tokens") for each in (request.options, defaults.options))
            max_tokens = first_given(*given, runner.defaults.max_tokens)
            self.jobs.append(Job(request.new_generation(runner, defaults, caller=""), choice.receive, max_tokens))
            self._choices.append(choice)
        self._writer = body.writer(runner, [job.generation for job in self.jobs])

    @property
    def failure(self) -> Failure | None:
        return next((choice.failure for choice in self._choices if choice.failure), None)

    @property
    def has_ended(self) -> bool:
        return bool(self.failure) or all(choice.is_finished for choice in self._choices)

    @property
    def prefix_key(self) -> bytes:
        """A short hash of each KV block of its prompt. Sorted by this, prompts that share blocks lie together."""
        prompt = self.jobs[0].generation.prompt
        blocks = (prompt[end - KV_BLOCK : end] for end in range(KV_BLOCK, len(prompt) + 1, KV_BLOCK))
        return b"".join(map(xxhash.xxh32_digest, [self._salt.encode(), *map(packed, blocks)]))

    def response(self) -> Json:
        return self._writer.whole([choice.pieces for choice in self._choices])


class TaskMaker:
    def __init__(self, runner: Runner, defaults: Defaults) -> None:
        self._runner = runner
        self._defaults = defaults
        with Connection(runner.socket) as connection:
            models = connection.ask(protocol.GetStatus(), protocol.Status).models
        names = {model.name: {model.name, model.pulled_from or model.name, model.path} for model in models}
        self._own_names = {"", runner.name, *names.get(runner.name, ())}
        self._other_names = set[str]().union(*names.values()) - self._own_names
        self._has_met_foreign_name = False

    def _check_model(self, named: str) -> None:
        """A file that was made for another service names that service's model, and the command's stands in for it."""
        ours = self._runner.name
        if named not in self._own_names and named not in self._other_names:
            named = named.removesuffix(LATEST_TAG)
        if named in self._other_names:
            raise ColibriError(f"it asks for the model {named}, and this batch runs {ours}. Put it in another batch")
        if named not in self._own_names and not self._has_met_foreign_name:
            self._has_met_foreign_name = True
            log.warning("Note: %s answers the requests for models that aren't here, such as %.100r.", ours, named)

    def make(self, line: Line, request: Request) -> Task:
        kind = GENERATING.get(request.url)
        if not kind:
            raise ApiError(404, f"the url {request.url!r:.100} is none of {', '.join(GENERATING)}", "invalid_url")
        body = parse_request(bytes(request.body), kind)
        self._check_model(body.model)
        return Task(line, body, self._runner, self._defaults)
