"""A client's end of the protocol. A connection belongs to one run of the daemon, and ends with it."""

import os
import select
import shlex
import signal
import socket
import struct
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self, TypeVar, cast

import msgspec
import zmq

from colibrid.common.errors import ColibriError, NoDaemonError, UnknownModelError
from colibrid.common.home import sockets_to_try
from colibrid.common.os_errors import describe
from colibrid.ipc import protocol

A = TypeVar("A", bound=protocol.Message)

WELCOME_SECONDS = 10
_RESPONSES = msgspec.msgpack.Decoder(protocol.ResponseEnvelope)
# As plain numbers, since the enums' operators are slow.
_EVENTS = int(zmq.EVENTS)
_READABLE = int(zmq.POLLIN)
_LOST = "lost the connection to the daemon: it was stopped or has died. Start it again with `colibrid serve --detach`"
_CREDENTIALS = struct.Struct("iII")  # a pid, a uid and a gid


class _AnyWelcome(msgspec.Struct):
    """The only field that the `Welcome` of every protocol version has."""

    version: int


class OtherProtocolError(ColibriError):
    def __init__(self, path: Path, version: int) -> None:
        stop = "colibrid stop" if path in sockets_to_try(None) else f"colibrid stop --socket {shlex.quote(str(path))}"
        super().__init__(
            f"the running daemon speaks protocol {version}, and this program {protocol.VERSION}. "
            f"End it with `{stop}`, and try again"
        )
        self.path = path


def short_path(path: Path, resources: ExitStack) -> str:
    """A socket's address may have 107 bytes. Through its folder's descriptor, any path fits."""
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    resources.callback(os.close, folder)
    return f"/proc/self/fd/{folder}/{path.name}"


class Connection:
    """It is not thread-safe."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._last_id = 0
        self._pid = os.getpid()
        with ExitStack() as resources:
            self._control = resources.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            address, welcome = self._handshake(resources)
            self.daemon_pid = welcome.pid
            self._requests: zmq.Socket[bytes] = resources.enter_context(zmq.Context.instance().socket(zmq.DEALER))
            self._requests.linger = 0
            self._requests.routing_id = welcome.token
            self._requests.sndhwm = 0  # sending never blocks, so only receiving has to watch for the daemon's death
            self._requests.connect(f"ipc://{address}{protocol.REQUESTS_SUFFIX}")
            self._poller = zmq.Poller()
            self._poller.register(self._requests, zmq.POLLIN)
            self._poller.register(self._control.fileno(), zmq.POLLERR)  # a hang-up, not a waiting descriptor
            self._hang_up = select.poll()  # a much cheaper check for the hang-up alone
            self._hang_up.register(self._control, select.POLLHUP)
            self._resources = resources.pop_all()

    def _handshake(self, resources: ExitStack) -> tuple[str, protocol.Welcome]:
        self._control.settimeout(WELCOME_SECONDS)
        try:
            address = short_path(self.path, resources)
            self._control.connect(address)
            greeting = self._control.recv(4096)
            if not greeting:
                raise ConnectionResetError
            version = msgspec.msgpack.decode(greeting, type=_AnyWelcome).version
            if version != protocol.VERSION:
                raise OtherProtocolError(self.path, version)
            welcome = msgspec.msgpack.decode(greeting, type=protocol.Welcome)
        except (FileNotFoundError, ConnectionRefusedError, ConnectionResetError) as error:
            raise NoDaemonError(
                f"no daemon is running at {self.path}. Start one with `colibrid serve --detach`"
            ) from error
        except TimeoutError as error:
            raise ColibriError(f"the daemon at {self.path} has not answered in {WELCOME_SECONDS} s") from error
        except PermissionError as error:
            denial = describe(PermissionError(error.errno, error.strerror, str(self.path)))
            raise ColibriError(f"can't use the daemon's socket {denial}") from error
        except (OSError, msgspec.DecodeError) as error:
            raise ColibriError(f"can't use {self.path} as the daemon's socket: {error}") from error
        if welcome.refusal:
            raise ColibriError(welcome.refusal)
        return address, welcome

    def send(self, body: protocol.Request | protocol.Notification) -> int:
        self._require_same_process()
        if self.is_closed:
            raise ColibriError("this connection to the daemon is closed")
        self._last_id += 1
        try:
            message = msgspec.msgpack.encode(protocol.RequestEnvelope(self._last_id, body))
        except UnicodeEncodeError as error:
            raise ColibriError(f"{error.object!r} is not valid UTF-8") from error
        except OverflowError as error:
            raise ColibriError(f"a number is too large in {body!r}") from error
        protocol.check_request_size(len(message))
        self._requests.send(message)
        return self._last_id

    def receive(self, request_id: int) -> protocol.Response:
        """The next response to this request. Responses to earlier requests are dropped."""
        while True:
            if self._requests not in dict(self._poller.poll()):
                raise self._lost()
            if response := self._take_response(request_id):
                return response

    def poll(self, request_id: int) -> protocol.Response | None:
        """The same, without waiting."""
        while cast("int", self._requests.get(_EVENTS)) & _READABLE:
            if response := self._take_response(request_id):
                return response
        self.check_alive()
        return None

    def _take_response(self, request_id: int) -> protocol.Response | None:
        envelope = _RESPONSES.decode(self._requests.recv())
        if envelope.id not in (request_id, 0):
            return None
        if isinstance(envelope.body, protocol.Failure):
            self.check_alive()  # ZeroMQ reconnects silently, and the next daemon refuses our token
            raise (UnknownModelError if envelope.body.unknown_model else ColibriError)(envelope.body.message)
        return envelope.body

    def tell(self, request: protocol.Request | protocol.Notification) -> None:
        """Send a request without waiting for its response. If the daemon is gone, nothing happens."""
        with suppress(ColibriError):
            self.send(request)

    def discard_responses(self) -> None:
        """Drop unread responses. The daemon disconnects a client that lets them pile up."""
        with suppress(zmq.Again):
            while True:
                self._requests.recv(zmq.DONTWAIT)

    def ask(self, request: protocol.Request, kind: type[A]) -> A:
        """Send a request, and wait for its response, which must be a `kind`."""
        response = self.receive(self.send(request))
        if not isinstance(response, kind):
            raise ColibriError(f"the daemon answered {type(request).__name__} with {type(response).__name__}")
        return response

    def receive_descriptor(self) -> int:
        _, descriptors, _, _ = socket.recv_fds(self._control, 1, 1)
        if not descriptors:
            raise self._lost()
        return descriptors[0]

    @property
    def is_closed(self) -> bool:
        return self._requests.closed

    def _require_same_process(self) -> None:
        if os.getpid() != self._pid:  # ZeroMQ's threads are not copied by a fork.
            raise ColibriError(
                "a connection to the daemon doesn't survive a fork: load or connect in the child process"
            )

    @property
    def has_ended(self) -> bool:
        return self.is_closed or bool(self._hang_up.poll(0))

    def check_alive(self) -> None:
        self._require_same_process()
        if self.has_ended:
            raise self._lost()

    @property
    def is_alive(self) -> bool:
        self._require_same_process()
        with suppress(ColibriError):
            self.check_alive()
        return not self.is_closed

    def stop_daemon(self) -> None:
        """Returns once its process has ended."""
        try:
            self.ask(protocol.Stop(), protocol.Done)
        except ColibriError:
            if self.is_closed:
                return  # It exited before its response arrived.
            raise
        self._control.settimeout(None)
        with suppress(ConnectionResetError):
            self._control.recv(1)

    def _lost(self) -> ColibriError:
        self.close()
        return ColibriError(_LOST)

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect(socket_path: Path | None = None) -> Connection:
    *first, last = sockets_to_try(socket_path)
    for path in first:
        with suppress(NoDaemonError):
            return Connection(path)
    return Connection(last)


def terminate_daemon(path: Path) -> int:
    """End a daemon of any version with SIGTERM, on which each saves its state. Returns its pid, once it has ended."""
    with ExitStack() as resources:
        control = resources.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        # The kernel then names the greeting's sender. SO_PEERCRED names whoever made the socket, which may be systemd.
        control.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        control.settimeout(WELCOME_SECONDS)
        control.connect(short_path(path, resources))
        _, ancillary, _, _ = control.recvmsg(4096, socket.CMSG_SPACE(_CREDENTIALS.size))
        senders = [_CREDENTIALS.unpack(data)[0] for _, kind, data in ancillary if kind == socket.SCM_CREDENTIALS]
        pid: int = senders[0] if senders else 0
        if not pid:
            raise ColibriError(f"the daemon at {path} runs in another container. Run `colibrid stop` there")
        try:
            os.kill(pid, signal.SIGTERM)
        except PermissionError:
            raise ColibriError(f"only its own user or root may stop the daemon (pid {pid})") from None
        control.settimeout(None)
        with suppress(ConnectionResetError):
            control.recv(1)
    return pid
