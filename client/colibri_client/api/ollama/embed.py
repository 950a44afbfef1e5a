"""ollama's requests for embeddings, and their responses."""

import msgspec

from colibri_client.api.embedding_requests import Computed, EmbeddingBody
from colibri_client.api.generation_request import Json
from colibri_client.api.ollama.keep_alive import keep_alive_seconds
from colibri_client.embedding.inputs import Input, Limit, from_text
from colibri_client.engine.runner import Runner
from colibrid.common.errors import ColibriError


class _OllamaOptions(msgspec.Struct):
    """Its others are for sampling, or say how ollama would load the model. Neither changes an embedding."""

    num_ctx: int | None = None


class OllamaEmbedBody(EmbeddingBody, kw_only=True):
    input: str | list[str] = ""  # With none, the model is only loaded.
    truncate: bool = True
    options: _OllamaOptions = msgspec.field(default_factory=_OllamaOptions)
    keep_alive: str | float | None = None

    def idle_seconds(self) -> float | None:
        return keep_alive_seconds(self.keep_alive)

    def inputs(self, runner: Runner) -> list[Input]:
        texts = self.input if isinstance(self.input, list) else [self.input] if self.input else []
        self._check(runner, len(texts))
        tokens = runner.context.tokens
        if self.options.num_ctx and self.options.num_ctx > 0:
            tokens = min(tokens, self.options.num_ctx)
        limit = Limit(tokens, self.truncate, "Raise num_ctx" if self.truncate else "Split it, or leave out truncate")
        return [from_text(runner, text, f"input {index}", limit) for index, text in enumerate(texts)]

    def response(self, runner: Runner, computed: Computed) -> Json:
        return {
            "model": self.model or runner.name,
            "embeddings": self._embeddings(computed, normalises=True),  # as ollama does for any model
            "total_duration": computed.total_ns,
            "load_duration": computed.load_ns,
            "prompt_eval_count": computed.tokens,
        }


class OllamaEmbeddingsBody(OllamaEmbedBody, kw_only=True):
    """Its older route, which many tools still call. That takes one text, and normalises only if the model does."""

    prompt: str = ""

    def inputs(self, runner: Runner) -> list[Input]:
        if self.input:
            raise ColibriError("/api/embeddings takes a prompt. Send input to /api/embed")
        return OllamaEmbedBody(input=self.prompt, truncate=self.truncate, options=self.options).inputs(runner)

    def response(self, runner: Runner, computed: Computed) -> Json:
        vectors = self._embeddings(computed, normalises=bool(runner.pipeline and runner.pipeline.normalises))
        return {"embedding": vectors[0] if vectors else []}
