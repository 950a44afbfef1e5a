"""The server's figures and the daemon's, for Prometheus."""

from collections.abc import Iterator
from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from colibri_client.api.errors import ApiError
from colibri_client.api.model_pool import ModelPool
from colibri_client.generation.report import Report
from colibrid.ipc import protocol
from colibrid.ipc.connection import connect

_SECONDS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)
_TOKENS = {
    "prompt_tokens": "Tokens of prompts, with the cached ones",
    "cached_tokens": "Tokens of prompts that were not computed again",
    "sampled_tokens": "Tokens of answers",
}


class _Daemon(Collector):
    def __init__(self, status: protocol.Status | None) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("colibri_daemon_up", "Whether the daemon answers", bool(self._status))
        status = self._status
        if not status:
            return
        yield GaugeMetricFamily("colibri_ram_used_bytes", "What the daemon holds", status.ram.used_bytes)
        yield GaugeMetricFamily("colibri_ram_budget_bytes", "What it may hold", status.ram.budget_bytes)
        experts = GaugeMetricFamily("colibri_experts", "Experts, by their fastest tier", labels=["model", "tier"])
        hits = CounterMetricFamily("colibri_expert_hits", "Experts that were there when chosen", labels=["model"])
        misses = CounterMetricFamily("colibri_expert_misses", "Experts that were waited for", labels=["model"])
        read = CounterMetricFamily("colibri_read_bytes", "Read from each folder", labels=["path"])
        for model in (each for each in status.models if not each.same_as):
            counts = model.experts
            tiers = {"vram": counts.vram, "ram": counts.ram, "disk": counts.total - counts.ram - counts.vram}
            for tier, count in tiers.items():
                experts.add_metric([model.name, tier], count)
            hits.add_metric([model.name], model.hits)
            misses.add_metric([model.name], model.misses)
        for path in {drive.path for drive in status.drives}:  # GGUF models may share a folder
            read.add_metric([path], sum(drive.bytes_read for drive in status.drives if drive.path == path))
        yield from (experts, hits, misses, read)


class Metrics:
    def __init__(self, pool: ModelPool) -> None:
        self._pool, self._registry = pool, (registry := CollectorRegistry())
        ProcessCollector(registry=registry)
        self.requests = Counter("colibri_requests", "Requests for an answer", ["route", "status"], registry=registry)
        self.first_token = Histogram(
            "colibri_first_token_seconds",
            "From a request to its answer",
            ["model"],
            registry=registry,
            buckets=_SECONDS,
        )
        self._tokens = {
            name: Counter(f"colibri_{name}", text, ["model"], registry=registry) for name, text in _TOKENS.items()
        }
        active = Gauge("colibri_requests_active", "Requests that are being computed", registry=registry)
        waiting = Gauge("colibri_requests_waiting", "Requests in the queue", registry=registry)
        active.set_function(lambda: sum(len(each.active) for each in pool.loaded.values()))
        waiting.set_function(lambda: sum(len(each.waiting) for each in pool.loaded.values()))

    def count(self, model: str, report: Report) -> None:
        for name, counter in self._tokens.items():
            counter.labels(model).inc(getattr(report, name))

    async def text(self) -> bytes:
        status = None
        with suppress(ApiError):  # a scrape starts no daemon
            status = await self._pool.ask(protocol.GetStatus(), protocol.Status, connect)
        return generate_latest(self._registry) + generate_latest(_Daemon(status))
