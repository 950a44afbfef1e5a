"""Which snapshot of recurrent state to give up when they outgrow their share of the disk.

They are all large and of one size, but some spare a few tokens and others a whole conversation. By LRU, a few short
side requests would push out an agent's main conversation. So the one goes that spares least for its time unused.
"""

import itertools
from collections import Counter
from collections.abc import Collection

from colibrid.policy.prefixes import KVBlock

SNAPSHOT_SHARE = 0.5  # of the disk quota. The rest is for blocks, without which no snapshot is of use
_LATEST = 2  # The next turn goes on from the end of the answer, or from its start if the template rewrites it.
_RECENT_SECONDS = 600  # Uses closer together than this count about the same.


def note_use(snapshots: list[KVBlock], now: float) -> None:
    """For those of one conversation, in order. An early one spares only the tokens since the one before it."""
    for snapshot in snapshots:
        snapshot.used_at = now
        snapshot.fallback_at = 0
    for earlier, snapshot in itertools.pairwise(snapshots[:-_LATEST]):
        snapshot.fallback_at = earlier.snapshot_at


def least_useful(snapshots: Collection[KVBlock], now: float) -> KVBlock:
    """It is one of the user who has the most."""
    by_user = Counter[int]()
    for snapshot in snapshots:
        by_user[snapshot.uid] += snapshot.nbytes
    [(uid, _)] = by_user.most_common(1)

    def use_of(snapshot: KVBlock) -> float:
        idle_seconds = max(0, now - snapshot.used_at)
        return (snapshot.snapshot_at - snapshot.fallback_at) / (idle_seconds + _RECENT_SECONDS)

    return min((each for each in snapshots if each.uid == uid), key=use_of)
