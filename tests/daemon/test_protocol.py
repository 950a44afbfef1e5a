"""A client that sends nonsense gets errors, and hurts nobody."""

import fcntl
import mmap
import os
import random
import socket
from contextlib import ExitStack
from pathlib import Path

import msgspec
import pytest
import zmq

from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection, short_path
from tests.support.sandbox import wait_until

encode = msgspec.msgpack.encode


class RawClient:
    def __init__(self, path, resources, has_token=True):
        address = short_path(path, resources)
        self.line = resources.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self.line.connect(address)
        token = msgspec.msgpack.decode(self.line.recv(4096), type=protocol.Welcome).token
        self.socket = resources.enter_context(zmq.Context.instance().socket(zmq.DEALER))
        self.socket.linger, self.socket.rcvtimeo, self.socket.rcvhwm = 0, 30_000, 1
        self.socket.routing_id = token if has_token else b"guess"
        self.socket.connect(f"ipc://{address}.zmq")

    def exchange(self, *frames):
        self.socket.send_multipart(frames)
        return msgspec.msgpack.decode(self.socket.recv(), type=protocol.ResponseEnvelope).body


@pytest.fixture
def resources(sandbox, small):
    sandbox.colibrid("add", small)
    with ExitStack() as resources:
        yield resources
    assert sandbox.answer("small", "Hi", "--max-tokens=2", "--ignore-eos")["forwards"] == 2


def test_malformed_and_oversized_messages_get_errors(sandbox, resources):
    client, status = RawClient(sandbox.socket, resources), encode([1, protocol.GetStatus()])
    for frames, cause in [
        ([b""], "malformed"),
        ([b"\xc1"], "malformed"),
        ([status[:-1]], "malformed"),
        ([encode([1, {"type": "Explode"}])], "Explode"),
        ([encode([1, {"type": "Fetch", "experts": [-1]}])], ">= 0"),
        ([encode([1, {"type": "GetStatus", "x": msgspec.Raw(b"\x91" * 100_000 + b"\x00")}])], "malformed"),
        ([status, status], "one frame"),
        ([bytes(2 << 20)], "has 2097152 bytes; the limit is 1048576"),
        ([bytes(1 << 19)] * 3, "the limit is 1048576"),
        ([encode([1, protocol.Fetch([0])])], "not attached"),
        ([encode([1, protocol.Add("/tmp/\0")])], "does not exist"),
        ([encode([1, protocol.Add("/" + "x" * 4000)])], "xxx"),
    ]:
        assert cause in client.exchange(*frames).message
    assert isinstance(client.exchange(status), protocol.Status)
    assert "unknown client" in RawClient(sandbox.socket, resources, has_token=False).exchange(status).message
    client.socket.send(bytes(64 << 20))


def test_damaged_requests_each_get_a_reply(sandbox, resources):
    client, chance = RawClient(sandbox.socket, resources), random.Random(0)
    samples = [protocol.ReadExpert("small", 1, 2), protocol.Find("small"), protocol.RoutingReport(1, [1], [1], 1, 0)]
    kinds = set()
    for _ in range(1000):
        message = bytearray(encode([7, chance.choice(samples)]))
        message[chance.randrange(len(message))] = chance.randrange(256)
        kinds.add(type(client.exchange(message)))
    assert kinds == {protocol.Failure, protocol.ExpertCopy, protocol.ModelInfo}


def test_an_attached_client_can_name_only_its_models_experts(sandbox, resources):
    connection = resources.enter_context(Connection(sandbox.socket))
    connection.ask(protocol.Attach("small"), protocol.Attached)
    for notice, cause in [
        (protocol.Fetch([16]), "no expert 16"),
        (protocol.Fetch([], prefetch=[17]), "no expert 17"),
        (protocol.Fetch([], routed=protocol.RoutingReport(1, [18], [1], 0, 0)), "no expert 18"),
        (protocol.Fetch([0] * 500_000), "lists 500000 experts"),
        (protocol.Release([1 << 40]), "no expert"),
        (protocol.RoutingReport(1, [1, 2], [1], 0, 0), "one count for each"),
        (protocol.Attach("small"), "already attached"),
    ]:
        with pytest.raises(ColibriError, match=cause):
            connection.receive(connection.send(notice))
    connection.send(protocol.Release([3, 3]))
    connection.send(protocol.RoutingReport(1, [], [], 0, 0))
    request = connection.send(protocol.Fetch([3, 3], attempt=1 << 40))
    wait_until(lambda: 3 in sandbox.ask(protocol.Inspect("small")).in_ram)
    assert connection.poll(request) is None


def test_a_client_cannot_write_to_the_arena(sandbox, resources):
    connection = resources.enter_context(Connection(sandbox.socket))
    connection.ask(protocol.Attach("small"), protocol.Attached)
    descriptor = connection.receive_descriptor()
    resources.callback(os.close, descriptor)
    assert os.fstat(descriptor).st_mode & 0o777 == 0o400
    assert fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
    with pytest.raises(PermissionError):
        mmap.mmap(descriptor, 0)


def test_a_client_that_never_reads_is_dropped_and_costs_little_memory(sandbox, resources, wide):
    def peak_bytes():
        return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])

    sandbox.colibrid("add", wide)
    pid, client = sandbox.status()["pid"], RawClient(sandbox.socket, resources)
    before, client.socket.sndhwm = peak_bytes(), 0
    for _ in range(20_000):
        client.socket.send(encode([1, protocol.ReadExpert("wide", 0, 0)]))
    client.line.settimeout(30)
    assert client.line.recv(1) == b""
    assert peak_bytes() - before < 50 << 20
    assert wait_until(lambda: sandbox.status()["pid"] == pid)
