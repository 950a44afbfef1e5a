"""How well a model predicts a text, and how near it stays to another model.

The text is cut into windows, each computed from an empty context. Only second halves are scored, so that every token
has some context. llama.cpp's perplexity tool does the same, so the figures can be compared.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TextIO

import msgspec
import numpy as np
from numpy.typing import NDArray

from colibri_client.chat.tokenizer import Tokenizer
from colibri_client.engine.runner import Runner
from colibri_client.generation.sampling import log_softmax
from colibri_client.runtime.batch import Chunk
from colibrid.common.documents import require_no_nuls
from colibrid.common.errors import ColibriError

MIN_WINDOW = 4
_PIECE_CHARACTERS = 1 << 18


class Comparison(msgspec.Struct):
    model: str
    perplexity: float
    kl_divergence: float  # the mean, in nats, of the evaluated model from this one
    top_1_agreement: float


class Evaluation(msgspec.Struct):
    """What `eval --json` prints."""

    model: str
    context: int
    scored_tokens: int
    perplexity: float
    against: Comparison | None


def windows_of(text: TextIO, tokenizer: Tokenizer, size: int, advance: Callable[[int], None]) -> Iterator[list[int]]:
    """What is left at the end is dropped, unless it is all that there is."""
    start = tokenizer.start_tokens
    pending = list[int]()
    is_short = True
    pending += start
    while piece := text.read(_PIECE_CHARACTERS) + text.readline(_PIECE_CHARACTERS):
        tokens = tokenizer.encode_plain(require_no_nuls(piece, text.name))
        pending += tokens
        window_bytes = len(piece.encode()) * size // max(size, len(tokens))
        while len(pending) >= size:
            yield start + pending[len(start) : size]
            advance(window_bytes)
            pending = pending[size:]
            is_short = False
    if is_short and len(pending) < MIN_WINDOW:
        raise ColibriError(f"{text.name} has {len(pending)} tokens, and at least {MIN_WINDOW} are needed")
    if is_short:
        yield pending


def _predictions(runner: Runner, window: list[int], vocabulary: int) -> Iterator[NDArray[np.float64]]:
    """Log-probabilities, a row at a time: all of a long window's would take gigabytes."""
    with runner.engine.new_sequence() as sequence:
        for start in range(0, len(window) - 1, runner.logits_chunk):
            tokens = window[:-1][start : start + runner.logits_chunk]
            outputs = max(0, min(len(tokens), start + len(tokens) - len(window) // 2))
            for logits in runner.engine.forward([Chunk(sequence, tokens, outputs)]):
                if not np.isfinite(logits).all():
                    raise ColibriError(f"{runner.name} computed logits that aren't numbers: its weights may be damaged")
                yield log_softmax(logits[:vocabulary])


def evaluate(models: Sequence[Runner], other: Runner | None, windows: Iterable[list[int]]) -> list[Evaluation]:
    """Several models share one pass of `other`, which is usually the slowest."""
    runners = [*models, other] if other else models
    vocabulary = min(min(each.tokenizer.size, each.engine.decoder.vocabulary) for each in runners)
    losses = np.zeros(len(runners))
    divergences = np.zeros(len(models))
    agreed = np.zeros(len(models))
    scored = 0
    context = 0
    for window in windows:
        if len({each.tokenizer.decode(window) for each in runners}) > 1 or max(window) >= vocabulary:
            names = " and ".join(each.name for each in runners)
            raise ColibriError(f"the tokens of {names} don't match. Only versions of one model can be compared")
        rows = zip(*(_predictions(each, window, vocabulary) for each in runners), strict=True)
        for token, predicted in zip(window[len(window) // 2 + 1 :], rows, strict=True):
            losses -= [each[token] for each in predicted]
            if other:
                *ours, theirs = predicted
                probabilities = np.exp(theirs)
                divergences += [(probabilities * (theirs - each)).sum() for each in ours]
                agreed += [each.argmax() == theirs.argmax() for each in ours]
            scored += 1
        context = len(window)
    perplexities = [math.exp(min(700, loss / scored)) for loss in losses]
    found = []
    for model, perplexity, divergence, agreement in zip(models, perplexities, divergences, agreed, strict=False):
        means = (float(divergence) / scored, float(agreement) / scored)
        against = Comparison(other.name, perplexities[-1], *means) if other else None
        found.append(Evaluation(model.name, context, scored, perplexity, against))
    return found
