"""Requests to rank documents by their relevance to a query, and their responses."""

from typing import Annotated, ClassVar

import msgspec

from colibri_client.api.embedding_requests import Computed, PoolingBody, Positive, require_few
from colibri_client.api.generation_request import Json
from colibri_client.embedding.inputs import Input, Limit, from_pairs
from colibri_client.embedding.pooling import sigmoid
from colibri_client.engine.runner import Runner
from colibrid.common.tasks import Task


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    text: str


class RerankBody(PoolingBody, kw_only=True):
    task: ClassVar[Task] = "reranking"
    query: str
    documents: Annotated[list[str | _Document], msgspec.Meta(min_length=1)]
    top_n: Positive | None = None
    return_documents: bool = False
    truncate: bool = False

    def _texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    def inputs(self, runner: Runner) -> list[Input]:
        runner.require_task(self.task)
        require_few(len(self.documents))
        advice = "Shorten the query" if self.truncate else "Split the document, or set truncate to true"
        return from_pairs(runner, self.query, self._texts(), Limit(runner.context.tokens, self.truncate, advice))

    def response(self, runner: Runner, computed: Computed) -> Json:
        texts = self._texts()
        logits = [float(vector[0]) for vector in computed.vectors]
        results = []
        for index in sorted(range(len(logits)), key=lambda index: -logits[index])[: self.top_n]:
            score = sigmoid(logits[index]) if runner.pipeline and runner.pipeline.has_sigmoid else logits[index]
            document = {"document": {"text": texts[index]}} if self.return_documents else {}
            results.append({"index": index, "relevance_score": score, **document})
        return {"object": "list", "results": results, "model": runner.name, "usage": computed.usage}
