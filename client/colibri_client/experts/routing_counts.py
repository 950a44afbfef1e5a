"""Counting how many tokens are routed to each expert, for the daemon to learn from."""

import time

import numpy as np
from numpy.typing import NDArray

from colibrid.ipc import protocol

# While nothing misses, the daemon has nothing to decide, and a report can wait this many tokens.
# It waits no longer than so many seconds, since someone may be watching the dashboard.
REPORT_TOKENS, REPORT_SECONDS = 16, 0.2


class RoutingCounts:
    def __init__(self, experts: int) -> None:
        self.hits = self.misses = 0
        self.counts = np.zeros(experts, np.int64)  # of the forward pass that is running. The kernels add to it
        self.missed = 0  # experts that missed in that pass
        self.needed = np.zeros(1, np.int64)  # and those that it computed. A layer in a loop counts each time
        self._reported = np.zeros(experts, np.int64)  # of those counts
        self.is_profiling = False  # if set, the daemon learns nothing from these counts
        self._reported_at = time.monotonic()
        self._tokens = self._reported_experts = 0
        self._is_running = False
        self._earlier = np.zeros(experts, np.int64)  # of whole passes that are not yet reported
        self._earlier_tokens = self._reported_hits = self._reported_misses = 0

    @property
    def is_due(self) -> bool:
        return self._earlier_tokens >= REPORT_TOKENS or time.monotonic() - self._reported_at >= REPORT_SECONDS

    def progress(self) -> tuple[int, float]:
        """The running pass's tokens, and roughly what share of the layers has routed them. Any thread may ask."""
        [chosen] = (self.counts > 0).nonzero()  # of a copy, since the kernels are writing
        return (self._tokens, int(chosen[-1]) / len(self.counts)) if self._is_running and len(chosen) else (0, 0.0)

    def begin(self, tokens: int) -> None:
        self.counts.fill(0)
        self._reported.fill(0)
        self._is_running = True
        self._tokens = tokens
        self._reported_experts = 0
        self.missed = self.needed[0] = 0

    def end(self, is_draft: bool = False) -> protocol.RoutingReport | None:
        """Finish a pass. Return a report if one must be sent now; otherwise the counts wait for a later one.

        A pass whose first layers have been reported is reported to its end. A draft's report covers just the MTP layer.
        """
        self._is_running = False
        self.misses += self.missed
        self.hits += int(self.needed[0]) - self.missed
        if self._reported_experts or is_draft:
            self._reported_experts = 0  # A loop may have gone through reported layers again.
            return self.take_layers(len(self.counts))
        self._earlier += self.counts
        self._earlier_tokens += self._tokens
        return None

    def take_layers(self, stop: int) -> protocol.RoutingReport:
        """Report the running pass's counts, from where the last report ended up to expert `stop`."""
        start = self._reported_experts if self._reported_experts <= stop else 0  # or else a loop has gone back
        self._reported_experts = stop
        unreported = self.counts[start:stop] - self._reported[start:stop]
        self._reported[start:stop] = self.counts[start:stop]
        return self._report(self._tokens, unreported, start)

    def take_earlier(self) -> protocol.RoutingReport | None:
        """Report the finished passes that have not been reported yet, if there are any."""
        if not self._earlier_tokens:
            return None
        report = self._report(self._earlier_tokens, self._earlier, 0)
        self._earlier_tokens = 0
        self._earlier.fill(0)
        return report

    def _report(self, tokens: int, counts: NDArray[np.int64], first: int) -> protocol.RoutingReport:
        [chosen] = counts.nonzero()
        hits = self.hits - self._reported_hits
        misses = self.misses - self._reported_misses
        self._reported_hits = self.hits
        self._reported_misses = self.misses
        self._reported_at = time.monotonic()
        return protocol.RoutingReport(
            tokens, (chosen + first).tolist(), counts[chosen].tolist(), hits, misses, self.is_profiling
        )
