"""What a client asks of each machine. It runs there as a Ray actor, beside that machine's own daemon."""

import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from colibri_kernels import ARITHMETIC_VERSION
from colibrid.cluster import state
from colibrid.cluster.model_files import ModelFiles, Skeleton
from colibrid.common.errors import ColibriError, NoDaemonError
from colibrid.common.home import find_home, make_private
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection, connect
from colibrid.ipc.launch import ON_DEMAND, own_command

CLUSTER_VERSION = 2  # Raise it when a call between machines changes.


def versions() -> dict[str, int]:
    """What all machines must agree on."""
    return {"arithmetic": ARITHMETIC_VERSION, "cluster protocol": CLUSTER_VERSION, "daemon protocol": protocol.VERSION}


class NodeInfo(NamedTuple):
    record: state.NodeRecord
    status: protocol.Status
    splits: dict[str, state.Split]
    free_disk_bytes: int


class Content(NamedTuple):
    """How machines tell a model, wherever it lies."""

    name: str
    family: str
    structure: str
    weights: str | None  # None if they needn't be compared


class Holding(NamedTuple):
    """What a machine has of a model."""

    name: str  # there
    layers: frozenset[int]
    is_stored_alike: bool  # so that bytes can go from one copy to the other


def _run(*arguments: str) -> None:
    result = subprocess.run(own_command(*arguments), stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if result.returncode:
        raise ColibriError(result.stderr.decode(errors="replace").strip().rpartition("Error: ")[2])


class Node:
    """`ping` and `look` may be called while any other method runs, so they have a connection of their own."""

    def __init__(self, socket: Path | None = None) -> None:
        self._socket = socket
        self._connections: list[Connection] = []
        self.files: ModelFiles | None = None

    def versions(self) -> dict[str, int]:
        return versions()

    def connect(self) -> Connection:
        with suppress(NoDaemonError):
            return connect(self._socket)
        # Through a command that exits, since Ray ends a worker's own children with it.
        with suppress(ColibriError):  # another client may have started one
            _run("serve", "--detach", "--no-preload", ON_DEMAND)
        return connect(self._socket)

    def describe(self) -> NodeInfo:
        self._connections = self._connections or [self.connect(), self.connect()]
        if not state.read_node():  # in a Ray cluster that we did not start
            _run("cluster", "measure")
        record = state.read_node()
        assert record
        status = self._connections[0].ask(protocol.GetStatus(), protocol.Status)
        return NodeInfo(record, status, state.read_splits(), shutil.disk_usage(make_private(find_home().models)).free)

    def ping(self) -> None:
        """It returns only if the daemon answers too."""
        if self._connections:
            self._connections[1].ask(protocol.ListNames(), protocol.Names)

    def look(
        self, name: str, with_experts: bool
    ) -> tuple[protocol.Status, protocol.ModelInfo, protocol.Snapshot | None]:
        ask = self._connections[1].ask
        snapshot = ask(protocol.GetSnapshot(name), protocol.Snapshot) if with_experts else None
        return ask(protocol.GetStatus(), protocol.Status), ask(protocol.Find(name), protocol.ModelInfo), snapshot

    def identify(self, name: str, with_weights: bool) -> Content:
        """For the machine that names the model."""
        info = self._connections[0].ask(protocol.Find(name), protocol.ModelInfo)
        self.files = files = ModelFiles(self._connections[0], info)
        return Content(name, info.family, files.structure, files.weights if with_weights else None)

    def find(self, content: Content) -> Holding | None:
        """Look for the model under any name. Other weights under its own name are refused."""
        connection = self._connections[0]
        models = connection.ask(protocol.GetStatus(), protocol.Status).models
        namesake = next((info for info in models if info.name == content.name), None)
        if namesake and self._is_same(ModelFiles(connection, namesake), content):
            return self._holding(content)
        for info in models:
            with suppress(ColibriError, OSError):  # a model that is broken, and was not asked for
                files = ModelFiles(connection, info) if info.family == content.family and info is not namesake else None
                if files and files.structure == content.structure and self._is_same(files, content):
                    return self._holding(content)
        if namesake:
            raise ColibriError(
                f"its {content.name} has different weights, or another config. Run `colibrid rm {content.name}` there, "
                "and it fetches the right ones"
            )
        return None

    def _is_same(self, files: ModelFiles, content: Content) -> bool:
        self.files = files
        return content.weights is None or files.weights == content.weights

    def _holding(self, content: Content) -> Holding | None:
        files = self.files
        assert files
        if files.partial and not files.blocks.checksums.is_complete:  # `create` did not get to its end
            return None
        return Holding(files.name, files.layers, files.structure == content.structure)

    def create(self, name: str, skeleton: Skeleton) -> Holding:
        self.files = ModelFiles.create(self._connections[0], name, skeleton)
        return Holding(name, self.files.layers, is_stored_alike=True)

    def on_files(self, method: str, *arguments: Any) -> Any:
        """Call a method of the `ModelFiles` that `identify`, `find` or `create` has chosen."""
        return getattr(self.files, method)(*arguments)

    def remember(self, structure: str, split: state.Split) -> None:
        state.write_split(structure, split)

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
