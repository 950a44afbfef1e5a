"""From counts of a router's choices to what they say of each expert."""

import numpy as np
from numpy.typing import NDArray

from colibrid.ipc.protocol import Topic

# A token of a topic of average length is added to each count, so that one stray choice makes no specialist.
PRIOR_TOKENS = 1
SPECIALIST_LIFT = 3  # times an even share


def affinities(topics: list[Topic]) -> NDArray[np.float64]:
    """[topics, experts]: each topic's share of an expert's work, were all as long. 0 for one that nothing chose."""
    counts = np.array([np.frombuffer(topic.counts, "<u2") for topic in topics], np.float64)
    tokens = np.array([[topic.tokens] for topic in topics])
    rates = counts / tokens + PRIOR_TOKENS / tokens.mean()
    return np.asarray(rates / rates.sum(axis=0) * counts.any(axis=0))


def specialists(shares: NDArray[np.float64]) -> list[list[int]]:
    """For each topic, the experts that favour it most and clearly, the most devoted first."""
    least = min(SPECIALIST_LIFT / len(shares), 0.75)
    ranked = [np.argsort(-row, kind="stable") for row in shares]
    favourites = np.where(shares.max(axis=0) >= least, shares.argmax(axis=0), -1)
    return [order[favourites[order] == topic].tolist() for topic, order in enumerate(ranked)]
