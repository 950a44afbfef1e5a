"""OpenAI's requests for embeddings, and their responses."""

import base64
from typing import Literal

import numpy as np

from colibri_client.api.embedding_requests import (
    Computed,
    EmbeddingBody,
)
from colibri_client.api.generation_request import Json
from colibri_client.embedding.inputs import Input, Limit, from_text, from_tokens
from colibri_client.embedding.pooling import Vector
from colibri_client.engine.runner import Runner
from colibrid.common.errors import ColibriError


class OpenAIEmbeddingBody(EmbeddingBody, kw_only=True):
    input: str | list[int | str | list[int]]
    encoding_format: Literal["float", "base64"] = "float"

    def _items(self) -> list[str | list[int]]:
        if isinstance(self.input, str):
            return [self.input]
        if not self.input:
            raise ColibriError("input is an empty list. Give at least one text")
        if tokens := [each for each in self.input if isinstance(each, int)]:
            if len(tokens) < len(self.input):
                raise ColibriError("input mixes tokens with texts or lists. Put each input's tokens in a list")
            return [tokens]
        return [each for each in self.input if not isinstance(each, int)]

    def inputs(self, runner: Runner) -> list[Input]:
        items = self._items()
        self._check(runner, len(items))
        limit = Limit(runner.context.tokens, truncates=False, advice="Split it, or use /api/embed, which truncates")
        return [
            from_text(runner, item, f"input {index}", limit)
            if isinstance(item, str)
            else from_tokens(runner, item, f"input {index}", limit)
            for index, item in enumerate(items)
        ]

    def _encoded(self, vector: Vector) -> Vector | str:
        if self.encoding_format == "float":
            return vector
        return base64.b64encode(vector.astype(np.dtype("<f4")).tobytes()).decode()

    def response(self, runner: Runner, computed: Computed) -> Json:
        vectors = self._embeddings(computed, normalises=bool(runner.pipeline and runner.pipeline.normalises))
        data = [{"object": "embedding", "index": n, "embedding": self._encoded(x)} for n, x in enumerate(vectors)]
        return {"object": "list", "data": data, "model": runner.name, "usage": computed.usage}
