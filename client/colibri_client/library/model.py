"""The object that `load` returns. Its methods are public, and can never be taken back."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from colibri_client.engine.runner import Runner
from colibri_client.generation.report import Piece, Report
from colibrid.common.errors import ColibriError


class Model:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def chat(
        self,
        messages: Sequence[Mapping[str, object]],
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        think: bool | None = None,
        prompt_cache: bool = True,
    ) -> Iterator[Piece]:
        """Stream the answer to `messages`, each with a "role" and a "content". Stop iterating to cancel it.

        A user's message may also have "images": paths, files' bytes, data URLs or PIL images. They precede its text.

        What is left out comes from `colibrid set`, or the model's generation_config.json, or else is our default.
        `think` turns reasoning on or off, where the model's chat template has a switch. Without `prompt_cache`, no
        state is reused or saved.
        """
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p, "seed": seed}
        sampling["repetition_penalty"] = repetition_penalty
        options = {"max_tokens": max_tokens, "stop": stop, "prompt_cache": prompt_cache, **sampling}
        self._runner.stay_attached()
        self._runner.refresh_defaults()
        prompt = self._runner.encode_chat(messages, think)
        return self._runner.generate(prompt, options, Report())

    def logits(self, token_ids: Iterable[int]) -> NDArray[np.float32]:
        """The logits after each token, from an empty context: [tokens, vocabulary]."""
        try:
            tokens = [operator.index(token) for token in token_ids]
        except TypeError as error:
            raise ColibriError(f"token_ids must be one flat sequence of integers: {error}") from error
        return self._runner.logits(tokens)

    def close(self) -> None:
        """Detach. The daemon keeps the weights warm."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
