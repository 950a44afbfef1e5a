"""The connected clients, each known by its control socket."""

import asyncio
import os
import secrets
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

import msgspec
import zmq

from colibrid.cache.clients import AttachedClient
from colibrid.ipc import protocol
from colibrid.kv.clients import KVClient

# Well below the usual limit of 1,024 descriptors, of which a client takes two.
MAX_PEERS = 256
MAX_GUEST_PEERS = 32  # of one user other than the owner


class Peer:
    def __init__(self, control: socket.socket) -> None:
        self.control = control
        self.pid, self.uid, _ = struct.unpack("iII", control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        self.is_owner = self.uid in (0, os.getuid())
        self.token = secrets.token_hex(16).encode()
        self.client: AttachedClient | None = None
        self.kv: KVClient | None = None
        self.model_name = ""
        self.prefill: protocol.Progress | None = None
        self.request_lock = asyncio.Lock()  # Its requests are handled one at a time.
        self.open_requests = 0
        self.last_response: zmq.MessageTracker | None = None  # tells when a large response has been sent

    def shown_to(self, other: "Peer") -> protocol.ClientInfo:
        may_see = other.is_owner or other.uid == self.uid
        uses_vram = bool(self.client and self.client.uses_vram)
        return protocol.ClientInfo(self.pid, self.model_name, self.prefill if may_see else None, uses_vram)

    @property
    def is_gone(self) -> bool:
        return self.control.fileno() < 0


class Peers:
    def __init__(self, listener: socket.socket, on_leave: Callable[[Peer], None]) -> None:
        self.by_token: dict[bytes, Peer] = {}
        self._listener = listener
        self._on_leave = on_leave
        self._loop = asyncio.get_running_loop()
        listener.setblocking(False)
        self._loop.add_reader(listener.fileno(), self._accept)

    def _accept(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            control, _ = self._listener.accept()
            control.setblocking(False)
            peer = Peer(control)
            self.by_token[peer.token] = peer
            # A client never writes here, so the socket becomes readable only when the client has gone.
            self._loop.add_reader(control.fileno(), self.disconnect, peer)
            welcome = protocol.Welcome(protocol.VERSION, os.getpid(), peer.token)
            if len(self.by_token) > MAX_PEERS:
                welcome.refusal = f"the daemon already has {MAX_PEERS} clients, which is its limit"
            elif not peer.is_owner and sum(each.uid == peer.uid for each in self.by_token.values()) > MAX_GUEST_PEERS:
                welcome.refusal = f"you already have {MAX_GUEST_PEERS} clients of this daemon, which is a user's limit"
            control.send(msgspec.msgpack.encode(welcome))
            if welcome.refusal:
                self.disconnect(peer)

    def disconnect(self, peer: Peer) -> None:
        if self.by_token.pop(peer.token, None):
            self._loop.remove_reader(peer.control.fileno())
            peer.control.close()
            self._on_leave(peer)

    def close(self) -> None:
        """Clients' sockets stay open until this process exits, so end-of-file tells them that it has."""
        self._loop.remove_reader(self._listener.fileno())
        while self.by_token:
            _, peer = self.by_token.popitem()
            self._loop.remove_reader(peer.control.fileno())
            peer.control.detach()
