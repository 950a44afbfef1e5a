"""From the states of a text's tokens to one vector. docs/arithmetic.md gives the order of the sums."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from colibrid.formats.sentence_transformers import Pipeline, PoolingMode

Doubles = NDArray[np.float64]
Vector = NDArray[np.float32]

_SMALLEST_NORM = 1e-12  # as in PyTorch


def _sum(rows: Doubles) -> Doubles:
    """Row by row, in order. NumPy promises no order for its `sum`."""
    return np.asarray(np.add.accumulate(rows)[-1])


def _weighted_mean(rows: Doubles) -> Doubles:
    weights = np.arange(1, len(rows) + 1)
    return _sum(rows * weights[:, None]) / int(weights.sum())


_POOLINGS: dict[PoolingMode, Callable[[Doubles], Doubles]] = {
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.max(axis=0),
    "mean": lambda rows: _sum(rows) / len(rows),
    "mean_sqrt_len_tokens": lambda rows: _sum(rows) / math.sqrt(len(rows)),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda rows: rows[-1],
}


def pooled(states: NDArray[np.float32], pipeline: Pipeline) -> Vector:
    rows = states.astype(np.float64)
    return np.concatenate([_POOLINGS[mode](rows) for mode in pipeline.pooling]).astype(np.float32)


def normalised(vector: Vector) -> Vector:
    values = vector.astype(np.float64)
    norm = math.sqrt(math.fsum((values * values).tolist()))
    return (values / max(norm, _SMALLEST_NORM)).astype(np.float32)


def sigmoid(score: float) -> float:
    small = math.exp(-abs(score))  # which can't overflow
    return (1 if score >= 0 else small) / (1 + small)
