"""Choosing the next token. The choice depends on the logits, the seed and the position, and on nothing else."""

import numpy as np
import xxhash
from numpy.typing import NDArray

from colibri_client.generation.options import Options
from colibrid.errors import ColibriError


def _uniform(seed: int, position: int) -> float:
    return (xxhash.xxh3_64_intdigest(b"%d %d" % (seed, position)) >> 11) / (1 << 53)


def _ranked(logits: NDArray[np.float32], top_k: int) -> NDArray[np.intp]:
    """The best tokens, best first, and of equals the lowest id."""
    floor = np.partition(logits, -top_k)[-top_k] if 0 < top_k < len(logits) else -np.inf
    candidates = np.flatnonzero(logits >= floor)
    return candidates[np.argsort(-logits[candidates], kind="stable")][: top_k or None]


def sample(logits: NDArray[np.float32], options: Options, position: int) -> int:
    """Temperature, then top-k, top-p and min-p: the order that transformers uses."""
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        raise ColibriError("the model computed logits that aren't numbers: its weights may be damaged")
    if options.temperature == 0:
        return best
    tokens = _ranked(logits, options.top_k)
    with np.errstate(over="ignore"):
        weights = np.exp((logits[tokens].astype(np.float64) - logits[best]) / options.temperature)
    totals = weights.cumsum()
    kept = min(totals.searchsorted(options.top_p * totals[-1]) + 1, np.count_nonzero(weights >= options.min_p))
    drawn = totals[:kept].searchsorted(_uniform(options.seed, position) * totals[kept - 1], side="right")
    return int(tokens[min(drawn, kept - 1)])
