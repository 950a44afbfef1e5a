"""What the daemon tells of its models."""

import os
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from colibrid import protocol
from colibrid.index import Record
from colibrid.policy.heat import History
from colibrid.tiers.ram import RamTier
from colibrid.tiers.resident import ResidentModel

LOST_CHECKSUMS = (
    "its shards have changed since their checksums were recorded, so damage would go unnoticed. If they are as they "
    "should be, run `colibrid verify --accept`"
)


def _whereabouts(model: ResidentModel) -> list[NDArray[np.intp]]:
    """The experts in VRAM, those in RAM alone, and the pinned ones of those."""
    is_in_ram = model.arena.ram.residency & ~model.shelf.is_in_vram
    return [np.flatnonzero(each) for each in (model.shelf.is_in_vram, is_in_ram, is_in_ram & model.shelf.is_pinned)]


class Reports:
    def __init__(self, ram: RamTier) -> None:
        self._ram = ram
        self._hits: Counter[str] = Counter()  # by identity
        self._misses: Counter[str] = Counter()

    def count(self, identity: str, routed: protocol.Routed) -> None:
        self._hits[identity] += routed.hits
        self._misses[identity] += routed.misses

    def describe(self, record: Record) -> protocol.ModelInfo:
        experts = protocol.ExpertCounts(record.expert_count)
        facts = (record.name, record.path, record.family, record.quant, record.size_bytes, record.pulled_from, experts)
        info = protocol.ModelInfo(*facts, record.mirrors, 0, self._hits[record.identity], self._misses[record.identity])
        info.warnings = record.warnings + [LOST_CHECKSUMS] * record.has_lost_checksums
        if model := self._ram.models.get(record.identity):
            info.ram_bytes = model.arena.used_bytes
            experts.vram, experts.ram, experts.pinned = map(len, _whereabouts(model))
        return info

    def details(
        self, record: Record, history: History | None, checksums: bytes, warning: str | None
    ) -> protocol.Details:
        numbers: Sequence[list[int]] = ([], [], [])
        if model := self._ram.models.get(record.identity):
            history, numbers = model.shelf.heat.history, [each.tolist() for each in _whereabouts(model)]
        rates, tokens = history or (np.zeros(record.expert_count), 0.0)
        in_vram, in_ram, pinned = numbers
        return protocol.Details(
            self.describe(record),
            record.identity,
            rates.tolist(),
            tokens,
            in_vram,
            in_ram,
            pinned,
            checksums,
            warning,
            record.has_lost_checksums,
        )

    def status(
        self, records: list[Record], clients: list[protocol.ClientInfo], kv: protocol.KVUsage
    ) -> protocol.Status:
        models = self._ram.models.values()
        for model in models:
            model.sweep()
        infos, first_names = [], dict[str, str]()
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
