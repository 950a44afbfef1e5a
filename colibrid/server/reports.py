"""Builds the responses that describe models and their caches."""

import os
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from colibrid.cache.ram import RamTier, StoredModel
from colibrid.cache.resident import ResidentModel
from colibrid.formats.manifest import Manifest
from colibrid.formats.towers.manifest import TowerManifest
from colibrid.ipc import protocol
from colibrid.policy.heat import History
from colibrid.storage.checksum_store import CheckResult
from colibrid.storage.index import Record


def _places(models: list[ResidentModel], experts: int) -> NDArray[np.uint8]:
    """The fastest tier of each expert. `models` are a model and its stages."""
    places = np.full(experts, protocol.ON_DISK, np.uint8)
    for model in models:
        is_in_ram = model.arena.ram.residency
        tiers = [model.cache.is_in_vram, is_in_ram & model.cache.is_pinned, is_in_ram]
        own = np.select(tiers, [protocol.IN_VRAM, protocol.PINNED, protocol.IN_RAM], protocol.ON_DISK)
        places[model.numbers] = np.maximum(places[model.numbers], own)
    return places


def _experts_by_tier(places: NDArray[np.uint8]) -> list[NDArray[np.intp]]:
    """The experts in VRAM, those in RAM alone, and the pinned ones of those."""
    is_pinned = places == protocol.PINNED
    return [np.flatnonzero(x) for x in (places == protocol.IN_VRAM, is_pinned | (places == protocol.IN_RAM), is_pinned)]


def _history(models: list[ResidentModel], experts: int, stored: History | None) -> History:
    """What is in memory is newer than what is stored."""
    rates, tokens = (stored.rates.copy(), stored.tokens) if stored else (np.zeros(experts), 0.0)
    for model in sorted(models, key=lambda each: each.used_at):
        if model.expert_count:
            rates[model.numbers], tokens = model.cache.heat.history
    return History(rates, tokens)


def _drives_of(model: ResidentModel) -> list[protocol.Drive]:
    """A tower goes by its file, since it shares its model's folder."""
    drives = [source.status() for source in model.store.sources]
    if isinstance(model.manifest, TowerManifest):
        drives[0].path = str(model.manifest.path)
    return drives


class Reports:
    def __init__(self, ram: RamTier) -> None:
        self._ram = ram
        self._hits: Counter[str] = Counter()  # by identity
        self._misses: Counter[str] = Counter()
        self._routing_counts: dict[str, NDArray[np.uint64]] = {}

    def count(self, model: ResidentModel, routed: protocol.RoutingReport) -> None:
        identity = model.whole.identity
        self._hits[identity] += routed.hits
        self._misses[identity] += routed.misses
        totals = self._routing_counts_of(model.whole)[model.numbers].data
        for expert, count in zip(routed.experts, routed.counts, strict=True):
            totals[expert] = (totals[expert] + count) % 2**64

    def _routing_counts_of(self, manifest: Manifest) -> NDArray[np.uint64]:
        if manifest.identity not in self._routing_counts:
            self._routing_counts[manifest.identity] = np.zeros(len(manifest.experts), np.uint64)
        return self._routing_counts[manifest.identity]

    def snapshot(self, manifest: Manifest, history: History | None, atlas_saved_at: float) -> protocol.Snapshot:
        models, count = self._ram.models_of(manifest.identity), len(manifest.experts)
        heat = np.ceil(_history(models, count, history).rates.clip(0, 1) * 0xFFFF)
        return protocol.Snapshot(
            layers=manifest.layers,
            places=_places(models, count).tobytes(),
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
        models = self._ram.models_of(record.identity)
        for model in models:
            gpu_layers, cpu_layers = self._ram.vram.layer_counts(model)
            info.ram_bytes += model.arena.used_bytes
            info.gpu_layers += gpu_layers
            info.cpu_layers += cpu_layers
        info.ram_bytes += sum(tower.arena.used_bytes for tower in self._ram.towers_of(record.identity))
        experts.vram, experts.ram, experts.pinned = map(len, _experts_by_tier(_places(models, record.expert_count)))
        return info

    def details(
        self, record: Record, stored: StoredModel, checked: CheckResult, warning: str | None
    ) -> protocol.Details:
        models, count = self._ram.models_of(record.identity), record.expert_count
        rates, tokens = _history(models, count, stored.history)
        in_vram, in_ram, pinned = (each.tolist() for each in _experts_by_tier(_places(models, count)))
        return protocol.Details(
            info=self.describe(record),
            identity=stored.manifest.identity,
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
            drives=[drive for model in models for drive in _drives_of(model)],
            clients=clients,
            kv=kv,
        )
