"""The ZeroMQ socket. No client can hold up the others, whatever it sends and whether or not it reads."""

import asyncio
import logging
from functools import partial
from typing import cast

import lmdb
import msgspec
import zmq

from colibrid.common.errors import ColibriError, UnknownModelError
from colibrid.common.os_errors import describe
from colibrid.ipc import protocol
from colibrid.server.peers import Peer, Peers
from colibrid.server.service import Service

log = logging.getLogger(__name__)

# Between the protocol's limit and this one a client gets an error. Past it ZeroMQ hangs up, without buffering it.
HANG_UP_BYTES = 16 * protocol.MAX_REQUEST_BYTES
MAX_OPEN_REQUESTS = 16
_LARGE_RESPONSE_BYTES = 1 << 16
# As plain numbers, since the enums' operators are slow.
_READABLE = int(zmq.POLLIN)
_FIRST_FRAME = int(zmq.DONTWAIT | zmq.SNDMORE)
_LAST_FRAME = int(zmq.DONTWAIT)
_REQUESTS = msgspec.msgpack.Decoder(protocol.RequestEnvelope)


def _decode(frames: list[bytes]) -> protocol.RequestEnvelope:
    protocol.check_request_size(sum(map(len, frames)))
    if len(frames) != 1:
        raise ColibriError(f"a request is one frame, not {len(frames)}")
    try:
        return _REQUESTS.decode(frames[0])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ColibriError(f"malformed request: {error}") from error


def _failure(error: Exception) -> protocol.Failure:
    if isinstance(error, ColibriError):
        return protocol.Failure(str(error), unknown_model=isinstance(error, UnknownModelError))
    if isinstance(error, UnicodeEncodeError):
        return protocol.Failure(f"a file's name is not UTF-8, in {error.object!r}. Rename it")
    if isinstance(error, OSError):
        return protocol.Failure(describe(error))
    if isinstance(error, lmdb.Error):
        return protocol.Failure(f"the daemon's index failed: {error}")
    log.error("a request failed", exc_info=error)
    return protocol.Failure(f"the daemon failed: {error!r}. Its log has the details")


class Router:
    """It uses a plain socket that the event loop watches, since pyzmq's asyncio layer is too slow for misses."""

    def __init__(self, address: str) -> None:
        self._context = zmq.Context()
        self._socket: zmq.Socket[bytes] = self._context.socket(zmq.ROUTER)
        self._socket.maxmsgsize = HANG_UP_BYTES
        self._socket.rcvhwm = 8
        self._socket.router_mandatory = True  # Otherwise a full queue would drop a response silently.
        try:
            self._socket.bind(f"ipc://{address}")
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)  # Left to the garbage collector, it may wait for its socket for ever.
            raise ColibriError(f"can't make a socket: {error.strerror}. Choose another place with --socket") from error
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._next_poll: asyncio.Handle | None = None

    def start(self, peers: Peers, service: Service) -> None:
        self._peers = peers
        self._service = service
        self._loop.add_reader(self._socket.fileno(), self._poll)
        self._poll_soon()

    def _poll_soon(self) -> None:
        """ZeroMQ's descriptor is edge-triggered, and any use of the socket may swallow an edge."""
        self._next_poll = self._next_poll or self._loop.call_soon(self._poll)

    def _poll(self) -> None:
        """Take one request at a time, so that a flood can't keep the event loop from its other work."""
        self._next_poll = None
        if self._socket.closed or not cast("int", self._socket.get(zmq.EVENTS)) & _READABLE:
            return
        self._poll_soon()
        token, *frames = self._socket.recv_multipart()
        request_id = 0
        try:
            envelope = _decode(frames)
            request_id = envelope.id
            self._dispatch(token, envelope)
        except Exception as error:
            self._send(token, request_id, _failure(error))

    def _dispatch(self, token: bytes, envelope: protocol.RequestEnvelope) -> None:
        peer = self._peers.by_token.get(token)
        if peer is None:
            raise ColibriError("unknown client: use the token from the daemon's welcome as the routing id")
        if isinstance(envelope.body, protocol.Notification):
            self._service.handle_notification(peer, envelope.body, partial(self._send, token, envelope.id))
        elif peer.open_requests >= MAX_OPEN_REQUESTS:
            raise ColibriError(f"a client may have {MAX_OPEN_REQUESTS} requests open at a time")
        else:
            peer.open_requests += 1
            task = asyncio.create_task(self._respond(peer, envelope.id, envelope.body))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _respond(self, peer: Peer, request_id: int, request: protocol.Request) -> None:
        async with peer.request_lock:
            # A client that doesn't read can keep one large response in our memory, not a queue of them.
            while peer.last_response and not peer.last_response.done and not peer.is_gone:
                await asyncio.sleep(0.001)
            if peer.is_gone:
                return
            try:
                response = await self._service.handle(peer, request)
            except Exception as error:
                response = _failure(error)
            peer.last_response = self._send(peer.token, request_id, response)
            peer.open_requests -= 1

    def _send(self, token: bytes, request_id: int, response: protocol.Response) -> zmq.MessageTracker | None:
        try:
            message = msgspec.msgpack.encode(protocol.ResponseEnvelope(request_id, response))
        except UnicodeEncodeError as error:
            return self._send(token, request_id, _failure(error))
        self._poll_soon()
        try:
            self._socket.send(token, _FIRST_FRAME)
            is_large = len(message) > _LARGE_RESPONSE_BYTES
            return self._socket.send(message, _LAST_FRAME, copy=not is_large, track=is_large)
        except zmq.ZMQError:
            if not self._socket.closed and (peer := self._peers.by_token.get(token)):
                self._loop.call_soon(self._peers.disconnect, peer)
            return None

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._loop.remove_reader(self._socket.fileno())
        self._context.destroy(linger=200)
