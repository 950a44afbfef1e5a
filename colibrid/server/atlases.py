"""Atlases: the topics that each expert serves, as clients have measured them. Each user has their own."""

import asyncio
import os
import time
from concurrent.futures import Executor
from weakref import WeakKeyDictionary

from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol
from colibrid.server.peers import Peer
from colibrid.server.registry import Registry
from colibrid.storage.index import Index, Record


class Atlases:
    def __init__(self, index: Index, registry: Registry, thread: Executor) -> None:
        self._index = index
        self._registry = registry
        self._thread = thread
        self._arriving: WeakKeyDictionary[Peer, list[protocol.Topic]] = WeakKeyDictionary()

    def read(self, peer: Peer, record: Record) -> protocol.Atlas:
        names = self._registry.names_of(record.identity)
        for uid in dict.fromkeys((peer.uid, os.getuid())):
            for atlas in filter(None, (self._index.atlas(name, uid) for name in names)):
                if _fits(atlas.topics, record):
                    return atlas
        return protocol.Atlas()

    async def save(self, peer: Peer, record: Record, request: protocol.SaveTopic) -> None:
        earlier = self._arriving.pop(peer, [])
        topics = [*(earlier if request.number else []), request.topic]
        if len(topics) != request.number + 1 or not _fits(topics, record):
            raise ColibriError(f"this is not the next topic of an atlas of {record.name}")
        if request.is_last:
            names = self._registry.names_of(record.identity)
            atlas = protocol.Atlas(topics, time.time())
            await asyncio.wrap_future(self._thread.submit(self._index.put_atlas, names, peer.uid, atlas))
        else:
            self._arriving[peer] = topics


def _fits(topics: list[protocol.Topic], record: Record) -> bool:
    return all(len(topic.counts) == 2 * record.expert_count for topic in topics)
