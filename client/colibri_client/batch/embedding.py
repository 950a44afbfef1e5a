"""Answering lines that ask for embeddings or a reranking. The inputs of many lines share each pass."""

from typing import NamedTuple

import msgspec

from colibri_client.api.bodies import parse_fields
from colibri_client.api.embedding_requests import Computed, PoolingBody, as_list
from colibri_client.api.endpoints import POOLING
from colibri_client.api.errors import api_error_for
from colibri_client.batch.answering import Answering
from colibri_client.batch.input_file import InputFile, Line, Request
from colibri_client.batch.ledger import Ledger
from colibri_client.embedding.batches import MAX_BATCH_INPUTS, pool_batch
from colibri_client.embedding.inputs import Input
from colibri_client.embedding.pooling import Vector
from colibri_client.engine.runner import Runner
from colibri_client.generation.report import Report
from colibrid.common.errors import ColibriError


class _Tokenized(NamedTuple):
    line: Line
    body: PoolingBody
    inputs: list[Input]


class Embedding(Answering[_Tokenized]):
    def __init__(self, runner: Runner, requests: InputFile, ledger: Ledger, parallel: int | None) -> None:
        super().__init__(runner, requests, ledger)
        self._max_lines = parallel or MAX_BATCH_INPUTS

    def _make(self, line: Line, request: Request) -> _Tokenized:
        kind = self._body_kind(
            request.url, {url: each for url, each in POOLING.items() if each.task == self._runner.task}
        )
        body = kind.parse(parse_fields(bytes(request.body)))
        self._names.check(body.model)
        return _Tokenized(line, body, body.inputs(self._runner))

    def step(self) -> None:
        group: list[_Tokenized] = []
        while self.queue and len(group) < self._max_lines and sum(len(x.inputs) for x in group) < MAX_BATCH_INPUTS:
            if tokenized := self.prepare(self.queue.popleft()):
                group.append(tokenized)
        fault = self._answer(group)
        self._ledger.flush()
        if fault:
            self._pause(fault)

    def _answer(self, group: list[_Tokenized]) -> ColibriError | None:
        """If the daemon is lost, the lines go back in the queue, and this returns the error."""
        try:
            vectors = self._compute([each for tokenized in group for each in tokenized.inputs])
        except ColibriError as error:
            if not self._runner.engine.is_attached:
                self.queue.extend(tokenized.line for tokenized in group)
                return error
            if len(group) == 1:
                self._ledger.fail(group[0].line, api_error_for(error, 500))
                return None
            faults = [self._answer([tokenized]) for tokenized in group]  # so that the one at fault fails alone
            return next(filter(None, faults), None)
        for line, body, inputs in group:
            response = body.response(self._runner, Computed(inputs, vectors[: len(inputs)]))
            self._ledger.answer(line, msgspec.to_builtins(response, enc_hook=as_list))
            del vectors[: len(inputs)]
        return None

    def _compute(self, inputs: list[Input]) -> list[Vector]:
        summary = self._ledger.summary
        vectors: list[Vector] = []
        while len(vectors) < len(inputs):
            added = pool_batch(self._runner, inputs, len(vectors))
            vectors += added
            summary.forwards += 1
            summary.most_at_once = max(summary.most_at_once, len(added))
        report = Report(prompt_tokens=sum(len(each.tokens) for each in inputs))
        self._runner.count_bytes_read(report)
        self._ledger.count(report)
        return vectors
