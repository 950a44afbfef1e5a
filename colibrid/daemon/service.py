"""What each request does."""

import asyncio
import logging
import os
import socket
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from colibrid import protocol
from colibrid.daemon.peers import Peer
from colibrid.daemon.registry import Registry
from colibrid.errors import ColibriError
from colibrid.formats.folders import read_documents
from colibrid.index import Record
from colibrid.tiers.disk import Disks
from colibrid.tiers.fetching import Tenant
from colibrid.tiers.ram import RamTier

log = logging.getLogger(__name__)

OWNERS_ONLY = (protocol.Stop, protocol.Add, protocol.Remove, protocol.Unload)


class Service:
    def __init__(self, registry: Registry, ram: RamTier, disks: Disks) -> None:
        self.stopping = asyncio.Event()
        self._registry, self._ram, self._disks = registry, ram, disks
        self._attached: list[Peer] = []
        self._hits: Counter[str] = Counter()  # by identity
        self._misses: Counter[str] = Counter()

    async def answer(self, peer: Peer, question: protocol.Question) -> protocol.Answer:
        if isinstance(question, OWNERS_ONLY) and not peer.is_owner:
            raise ColibriError("only the user who runs the daemon may add, remove, unload or stop")
        self._drop_orphans()
        match question:
            case protocol.GetStatus():
                return self._status()
            case protocol.Add():
                return self._describe(await self._registry.add(question))
            case protocol.Find():
                return self._describe(self._registry.find(question.model))
            case protocol.Attach():
                return await self._attach(peer, self._registry.find(question.model))
            case protocol.GetUsage():
                return protocol.Usage(_tenant_of(peer).bytes_read)
            case protocol.ReadExpert():
                return await self._copy_expert(question)
            case protocol.Unload():
                await self._unload(self._registry.find(question.model))
            case protocol.Remove():
                record = self._registry.find(question.model)
                await self._unload(record)
                await self._registry.remove(record)
            case protocol.Stop():
                self.stopping.set()
        return protocol.Done()

    def take_notice(self, peer: Peer, notice: protocol.Notice, reply: Callable[[protocol.Answer], object]) -> None:
        tenant = _tenant_of(peer)
        model = tenant.model
        if (highest := max(notice.experts or [0])) >= model.expert_count:
            raise ColibriError(f"there is no expert {highest}: {peer.model_name} has {model.expert_count}")
        match notice:
            case protocol.Fetch():
                self._ram.fetcher.fetch(tenant, notice, reply)
            case protocol.Release():
                self._ram.fetcher.release(tenant, notice.experts)
            case protocol.Routed():
                if len(notice.experts) != len(notice.counts):
                    raise ColibriError("a routing report needs one count for each expert")
                self._ram.placement.learn(model.shelf, notice.tokens, notice.experts, notice.counts)
                self._hits[model.manifest.identity] += notice.hits
                self._misses[model.manifest.identity] += notice.misses
                model.sweep()

    def forget(self, peer: Peer) -> None:
        if peer.tenant:
            self._attached.remove(peer)
            self._ram.detach(peer.tenant)
            peer.tenant = None
            self._drop_orphans()

    def _drop_orphans(self) -> None:
        """When a model's files are replaced, no name leads to the old ones' cache any more."""
        self._ram.drop_idle_except({record.identity for record in self._registry.records.values()})

    async def _attach(self, peer: Peer, record: Record) -> protocol.Attached:
        if peer.tenant:
            raise ColibriError(f"this connection is already attached to {peer.model_name}")
        manifest = await self._registry.manifest(record)
        self._drop_orphans()
        documents = await asyncio.to_thread(read_documents, Path(manifest.folder))
        if record.chat_template:
            documents["chat_template.jinja"] = record.chat_template
        self._registry.note_use(record)
        tenant = await self._ram.attach(manifest)
        try:
            socket.send_fds(peer.line, [b"a"], [tenant.model.arena.read_only_descriptor])
        except OSError as error:
            self._ram.detach(tenant)
            raise ColibriError("the client left while its model was loading") from error
        peer.tenant, peer.model_name = tenant, record.name
        self._attached.append(peer)
        log.info("process %d attached to %s", peer.pid, record.name)
        return protocol.Attached(record.name, documents, tenant.model.dense.placed, tenant.model.placed_experts())

    async def _unload(self, record: Record) -> None:
        pids = [
            str(peer.pid)
            for peer in self._attached
            if peer.model_name == record.name or _tenant_of(peer).model.manifest.identity == record.identity
        ]
        if pids or not await self._ram.unload(record.identity):
            user = f"process {', '.join(pids)}" if pids else "a client that has just started"
            raise ColibriError(f"{record.name} is in use by {user}. Close that first")

    async def _copy_expert(self, request: protocol.ReadExpert) -> protocol.ExpertCopy:
        manifest = await self._registry.manifest(self._registry.find(request.model))
        for number, expert in enumerate(manifest.experts):
            if (expert.layer, expert.index) == (request.layer, request.expert):
                return await self._ram.copy_expert(manifest, number)
        first, last = manifest.experts[0], manifest.experts[-1]
        raise ColibriError(
            f"{request.model} has no expert {request.expert} in layer {request.layer}: "
            f"it has experts 0 to {last.index} in layers {first.layer} to {last.layer}"
        )

    def _describe(self, record: Record) -> protocol.ModelInfo:
        experts = protocol.ExpertCounts(record.expert_count)
        facts = (record.name, record.path, record.family, record.quant, record.size_bytes, record.pulled_from, experts)
        info = protocol.ModelInfo(*facts, hits=self._hits[record.identity], misses=self._misses[record.identity])
        if model := self._ram.models.get(record.identity):
            experts.ram, info.ram_bytes = model.arena.resident_experts, model.arena.used_bytes
        return info

    def _status(self) -> protocol.Status:
        for model in self._ram.models.values():
            model.sweep()
        used_bytes = sum(model.arena.used_bytes for model in self._ram.models.values())
        return protocol.Status(
            pid=os.getpid(),
            ram=protocol.Tier(self._ram.placement.budget_bytes, used_bytes),
            vram=protocol.Tier(),
            models=[self._describe(record) for _, record in sorted(self._registry.records.items())],
            drives=list(self._disks.drives.values()),
            clients=[protocol.ClientInfo(peer.pid, peer.model_name) for peer in self._attached],
        )


def _tenant_of(peer: Peer) -> Tenant:
    if peer.tenant is None:
        raise ColibriError("this connection is not attached to a model")
    return peer.tenant
