"""Handles requests about KV state and conversations. Each acts for the uid that the kernel reports for its sender."""

import asyncio
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from colibrid.cache.ram import RamTier
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import format_size
from colibrid.formats.stages import whole_identity
from colibrid.ipc import protocol
from colibrid.kv.catalogue import KVCatalogue
from colibrid.kv.clients import KVClient
from colibrid.kv.conversations import Conversations
from colibrid.kv.disk import KVDisk
from colibrid.kv.memory import KVMemory
from colibrid.kv.sequences import Sequences
from colibrid.server.peers import Peer
from colibrid.server.registry import Registry
from colibrid.storage.index import Index

T = TypeVar("T")

LAST_SAVE_SECONDS = 4


class StateService:
    def __init__(
        self, folder: Path, disk_bytes: int, index: Index, registry: Registry, memory: KVMemory, ram: RamTier
    ) -> None:
        self._disk = KVDisk(folder / "kv", disk_bytes, index, memory)
        self._sequences = Sequences(memory, self._disk, ram)
        self._catalogue = KVCatalogue(memory, self._disk)
        self._conversations = Conversations(folder / "conversations")
        self._registry = registry
        self._thread = ThreadPoolExecutor(1, "colibrid-conversations")
        self._uploads: dict[Peer, bytearray] = {}  # the parts so far of a conversation
        self._leaving: set[asyncio.Task[None]] = set()

    async def _on_thread(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.wrap_future(self._thread.submit(work, *arguments))

    async def handle(self, peer: Peer, request: protocol.StateRequest) -> protocol.Response:
        match request:
            case protocol.OpenKV():
                return self._open(peer, request)
            case protocol.MatchKV():
                return await self._sequences.match(_kv_client_of(peer), request)
            case protocol.GrowKV():
                return await self._sequences.grow(_kv_client_of(peer), request)
            case protocol.RestoreWindow():
                return await self._sequences.windows.restore(_kv_client_of(peer), request)
            case protocol.CommitKV():
                return self._sequences.commit(_kv_client_of(peer), request)
            case protocol.AllocateState():
                return await self._sequences.snapshots.allocate(_kv_client_of(peer), request)
            case protocol.FreeState():
                self._sequences.snapshots.free(_kv_client_of(peer), request)
            case protocol.TakeSnapshot():
                self._sequences.snapshots.take(_kv_client_of(peer), request)
            case protocol.RestoreSnapshot():
                return await self._sequences.snapshots.restore(_kv_client_of(peer), request)
            case protocol.CloseKV():
                self._sequences.close(_kv_client_of(peer), request.sequence)
            case protocol.ListKV():
                names = {each.identity: name for name, each in sorted(self._registry.records.items(), reverse=True)}
                conversations = await self._on_thread(self._conversations.summaries, peer.uid)
                return protocol.KVListing(self.usage(peer), self._catalogue.prefixes(peer.uid, names), conversations)
            case protocol.ReadKV():
                return await self._catalogue.copy(peer.uid, request)
            case protocol.DeleteKV():
                return protocol.Deleted(await self._delete(peer.uid, request))
            case protocol.ReadConversation():
                return protocol.Found(await self._on_thread(self._conversations.read, peer.uid, request.name))
            case protocol.SaveConversation():
                return await self._save(peer, request)
            case protocol.ListNames():
                names_saved = await self._on_thread(self._conversations.names, peer.uid)
                return protocol.Names(sorted(self._registry.records), names_saved)
            case protocol.DeleteConversation():
                await self._on_thread(self._conversations.delete, peer.uid, request.name)
        return protocol.Done()

    def usage(self, peer: Peer) -> protocol.KVUsage:
        return self._catalogue.usage(peer.uid)

    def _open(self, peer: Peer, request: protocol.OpenKV) -> protocol.KVLimit:
        if not peer.client or peer.kv:
            raise ColibriError("a connection opens its KV state once, after it has attached to a model")
        peer.kv = self._sequences.join(peer.uid, peer.pid, peer.is_owner, peer.client.model.manifest.identity, request)
        for arena in peer.kv.arenas:
            socket.send_fds(peer.control, [b"k"], [arena.descriptor])
        return self._sequences.slots.limit(peer.kv)

    async def _delete(self, uid: int, request: protocol.DeleteKV) -> int:
        if request.prefix is not None:
            return await self._catalogue.delete_prefix(uid, request.prefix)
        identity = None if request.model is None else self._registry.find(request.model).identity
        return await self._catalogue.delete(
            lambda block: block.uid == uid and identity in (None, whole_identity(block.identity))
        )

    async def _save(self, peer: Peer, request: protocol.SaveConversation) -> protocol.Response:
        upload = self._uploads.pop(peer, bytearray())
        del upload[request.start :]
        if len(upload) != request.start:
            raise ColibriError("this is not the next part of the conversation")
        upload += request.data
        others = sum(len(parts) for sender, parts in self._uploads.items() if sender.uid == peer.uid)
        if len(upload) + others > protocol.MAX_CONVERSATION_BYTES:
            beside = ", together with those that your other chats are saving" if others else ""
            raise ColibriError(f"a conversation may take {format_size(protocol.MAX_CONVERSATION_BYTES)}{beside}")
        if peer.is_gone:
            raise ColibriError("the client left while it was saving")
        self._uploads[peer] = upload
        if not request.is_last:
            return protocol.Done()
        try:
            name = await self._on_thread(self._conversations.save, peer.uid, bytes(upload), request.replaces)
            return protocol.Saved(name)
        finally:
            del self._uploads[peer]

    def forget(self, peer: Peer) -> None:
        async def leave() -> None:
            async with peer.request_lock:  # a read may still be filling its slots
                self._uploads.pop(peer, None)
                if peer.kv:
                    self._sequences.leave(peer.kv)
                    self._sequences.audit()

        if peer.kv or peer in self._uploads:
            task = asyncio.create_task(leave())
            self._leaving.add(task)
            task.add_done_callback(self._leaving.discard)

    async def unload(self, identity: str) -> None:
        await self._catalogue.unload(lambda block: whole_identity(block.identity) == identity)

    async def remove(self, identity: str) -> None:
        """Delete a model's KV state, and that of any replaced files, which could otherwise match again."""
        kept = {record.identity for record in self._registry.records.values()} - {identity}
        await self._catalogue.delete(lambda block: whole_identity(block.identity) not in kept)

    async def unload_idle(self, idle_seconds: float) -> None:
        await self._catalogue.unload(lambda block: time.time() - block.used_at >= idle_seconds)

    async def finish(self) -> None:
        self._sequences.leave_all()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._disk.flush(), LAST_SAVE_SECONDS)

    def close(self) -> None:
        self._disk.close()
        self._thread.shutdown()


def _kv_client_of(peer: Peer) -> KVClient:
    if peer.kv is None:
        raise ColibriError("this connection has not opened its KV state")
    return peer.kv
