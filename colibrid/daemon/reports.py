"""What the daemon tells of its models."""

import os
from collections import Counter

import numpy as np

from colibrid import protocol
from colibrid.index import Record
from colibrid.policy.heat import History
from colibrid.tiers.ram import RamTier

LOST_CHECKSUMS = (
    "its shards have changed since their checksums were recorded, so damage would go unnoticed. If they are as they "
    "should be, run `colibrid verify --accept`"
)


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
            is_resident, info.ram_bytes = model.arena.residency, model.arena.used_bytes
            experts.ram, experts.pinned = int(is_resident.sum()), int((is_resident & model.shelf.is_pinned).sum())
        return info

    def details(
        self, record: Record, history: History | None, checksums: bytes, warning: str | None
    ) -> protocol.Details:
        nothing = np.zeros(record.expert_count)
        is_resident = is_pinned = nothing > 0
        if model := self._ram.models.get(record.identity):
            history, is_resident = model.shelf.heat.history, model.arena.residency
            is_pinned = is_resident & model.shelf.is_pinned
        rates, tokens = history or (nothing, 0.0)
        numbers = (np.flatnonzero(is_resident).tolist(), np.flatnonzero(is_pinned).tolist())
        return protocol.Details(
            self.describe(record),
            record.identity,
            rates.tolist(),
            tokens,
            *numbers,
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
            vram=protocol.Tier(),
            models=infos,
            drives=[source.status() for model in models for source in model.store.sources],
            clients=clients,
            kv=kv,
        )
