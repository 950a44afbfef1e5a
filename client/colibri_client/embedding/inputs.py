"""Turning texts into a model's tokens, within its context."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding

from colibri_client.engine.runner import Runner
from colibrid.common.errors import ColibriError, ContextFullError


class Input(NamedTuple):
    """In arrays, since a request may have millions of tokens."""

    tokens: NDArray[np.uint32]
    token_types: NDArray[np.uint32] | None = None  # of a pair


class Limit(NamedTuple):
    tokens: int  # with the special ones
    truncates: bool  # or else a longer input is refused
    advice: str  # for whoever is refused


def _too_long(name: str, tokens: int, is_exact: bool, limit: Limit) -> ContextFullError:
    amount = tokens if is_exact else f"over {limit.tokens}"
    # Clients of ollama shorten a text when they read the first words.
    return ContextFullError(
        f"the input length exceeds the context length: {name} has {amount} tokens, and the model takes "
        f"{limit.tokens}. {limit.advice}"
    )


def _fitted(runner: Runner, text: str, name: str, taken: int, limit: Limit) -> Encoding:
    """`taken` tokens of the context go to something else. Truncation drops the text's end."""
    encoding, is_whole = runner.tokenizer.encode_start(text, limit.tokens)
    room = limit.tokens - taken
    if len(encoding) > room:
        if not limit.truncates or room < 1:
            raise _too_long(name, taken + len(encoding), is_whole, limit)
        encoding.truncate(room)
    return encoding


def _checked(runner: Runner, tokens: list[int], name: str) -> NDArray[np.uint32]:
    if not tokens:
        raise ColibriError(f"{name} is empty")
    runner.engine.check_tokens(tokens)
    return np.array(tokens, np.uint32)


def _prompt(runner: Runner) -> str:
    return runner.pipeline.prompt if runner.pipeline else ""


def from_text(runner: Runner, text: str, name: str, limit: Limit) -> Input:
    tokenizer = runner.tokenizer
    encoding = _fitted(runner, _prompt(runner) + text, name, tokenizer.framing_tokens(is_pair=False), limit)
    return Input(_checked(runner, tokenizer.framed(encoding).ids, name))


def from_tokens(runner: Runner, tokens: list[int], name: str, limit: Limit) -> Input:
    """They are taken as they are, so the caller adds any special ones."""
    if len(tokens) > limit.tokens:
        raise _too_long(name, len(tokens), True, limit)
    try:
        return Input(_checked(runner, tokens, name))
    except ColibriError as error:
        raise ColibriError(f"{error}. Send text, or tokens from this model's own tokenizer") from error


def from_pairs(runner: Runner, query: str, documents: list[str], limit: Limit) -> list[Input]:
    """The query with each document. Only documents are ever truncated."""
    tokenizer = runner.tokenizer
    framing = tokenizer.framing_tokens(is_pair=True)
    whole_query = limit._replace(truncates=False, advice="Shorten it")
    first = _fitted(runner, _prompt(runner) + query, "the query", framing, whole_query)
    inputs = []
    for index, document in enumerate(documents):
        name = f"the query with document {index}"
        pair = tokenizer.framed(first, _fitted(runner, document, name, framing + len(first), limit))
        inputs.append(Input(_checked(runner, pair.ids, name), np.array(pair.type_ids, np.uint32)))
    return inputs
