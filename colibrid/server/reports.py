"""Builds the responses that describe models and their caches."""

import os
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from colibrid.cache.ram import RamTier, StoredModel
from colibrid.cache.resident import ResidentModel
from colibrid.formats.manifest import Manifest
from colibrid.ipc import protocol
from colibrid.policy.heat import History
from colibrid.storage.checksum_store import CheckResult
from colibrid.storage.index import Record


def _experts_by_tier(model: ResidentModel) -> list[NDArray[np.intp]]:
    """The experts in VRAM, those in RAM alone, and the pinned ones of those."""
    is_in_ram = model.arena.ram.residency & ~model.cache.is_in_vram
    return [np.flatnonzero(each) for each in (model.cache.is_in_vram, is_in_ram, is_in_ram & model.cache.is_pinned)]


class Reports:
    def __init__(self, ram: RamTier) -> None:
        self._ram = ram
        self._hits: Counter[str] = Counter()  # by identity
        self._misses: Counter[str] = Counter()
        self._routing_counts: dict[str, NDArray[np.uint64]] = {}

    def count(self, model: ResidentModel, routed: protocol.RoutingReport) -> None:
        identity = model.manifest.identity
        self._hits[identity] += routed.hits
        self._misses[identity] += routed.misses
        totals = self._routing_counts_of(model.manifest).data
        for expert, count in zip(routed.experts, routed.counts, strict=True):
            totals[expert] = (totals[expert] + count) % 2**64

    def _routing_counts_of(self, manifest: Manifest) -> NDArray[np.uint64]:
        if manifest.identity not in self._routing_counts:
            self._routing_counts[manifest.identity] = np.zeros(len(manifest.experts), np.uint64)
        return self._routing_counts[manifest.identity]

    def snapshot(self, manifest: Manifest, history: History | None, atlas_saved_at: float) -> protocol.Snapshot:
        places = np.full(len(manifest.experts), protocol.ON_DISK, np.uint8)
        if model := self._ram.models.get(manifest.identity):
            history = model.cache.heat.history
            in_vram, in_ram, pinned = _experts_by_tier(model)
            places[in_vram] = protocol.IN_VRAM
            places[in_ram] = protocol.IN_RAM
            places[pinned] = protocol.PINNED
        heat = np.ceil(history.rates.clip(0, 1) * 0xFFFF) if history else np.zeros(len(places))
        return protocol.Snapshot(
            layers=manifest.layers,
            places=places.tobytes(),
            heat=heat.astype("<u2").tobytes(),
            routing_counts=self._routing_counts_of(manifest).astype("<u4").tobytes(),
            atlas_saved_at=atlas_saved_at,
        )

    def describe(self, record: Record) -> protocol.ModelInfo:
        experts = protocol.ExpertCounts(record.expert_count)
        # Names for the same weights share their mirrors, and one of those names may be a mirror's.
        mirrors = [folder for folder in record.mirrors if folder != record.path]
        info = protocol.ModelInfo(
            name=record.name,
            path=record.path,
            family=record.family,
            quant=record.quant,
            size_bytes=record.size_bytes,
            pulled_from=record.pulled_from,
            experts=experts,
            mirrors=mirrors,
            hits=self._hits[record.identity],
            misses=self._misses[record.identity],
            warnings=record.warnings,
            task=record.task,
            context=record.context,
        )
        if model := self._ram.models.get(record.identity):
            info.ram_bytes = model.arena.used_bytes
            info.gpu_layers, info.cpu_layers = self._ram.vram.layer_counts(model)
            experts.vram, experts.ram, experts.pinned = map(len, _experts_by_tier(model))
        return info

    def details(
        self, record: Record, stored: StoredModel, checked: CheckResult, warning: str | None
    ) -> protocol.Details:
        history = stored.history
        numbers: Sequence[list[int]] = ([], [], [])
        if model := self._ram.models.get(record.identity):
            history = model.cache.heat.history
            numbers = [each.tolist() for each in _experts_by_tier(model)]
        rates, tokens = history or (np.zeros(record.expert_count), 0.0)
        in_vram, in_ram, pinned = numbers
        return protocol.Details(
            info=self.describe(record),
            identity=record.identity,
            heat=rates.tolist(),
            heat_tokens=tokens,
            in_vram=in_vram,
            in_ram=in_ram,
            pinned=pinned,
            checksums=bytes(checked.checksums or b""),
            warning=warning,
            faults=checked.faults,
            indexer=stored.manifest.indexer,
        )

    def status(
        self, records: list[Record], clients: list[protocol.ClientInfo], kv: protocol.KVUsage
    ) -> protocol.Status:
        models = self._ram.models.values()
        for model in models:
            model.free_stray_pages()
        infos = []
        first_names: dict[str, str] = {}  # by identity
        for record in sorted(records, key=lambda record: record.name):
            infos.append(self.describe(record))
            infos[-1].same_as = first_names.get(record.identity)
            first_names.setdefault(record.identity, record.name)
        used_bytes = self._ram.placement.kv.used_bytes + sum(model.arena.used_bytes for model in models)
        return protocol.Status(
            pid=os.getpid(),
            ram=protocol.Tier(self._ram.placement.budget_bytes, used_bytes),
            vram=self._ram.vram.status(),
            models=infos,
            drives=[source.status() for model in models for source in model.store.sources],
            clients=clients,
            kv=kv,
        )
