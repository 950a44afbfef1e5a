"""The thin library: ask the daemon what it holds, and take copies."""

import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from colibri_client.library import conversations
from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol
from colibrid.ipc.connection import connect
from colibrid.ipc.launch import reconnect

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

A = TypeVar("A", bound=protocol.Message)


@dataclass(frozen=True)
class KVBlock:
    """The state of 32 positions, in every layer. docs/formats.md describes its bytes."""

    token_ids: tuple[int, ...]
    encoding: str
    data: bytes = field(repr=False)


@dataclass(frozen=True)
class StoredMatrix:
    """A matrix as it is stored. docs/formats.md describes each encoding."""

    encoding: str
    shape: tuple[int, ...]
    data: bytes = field(repr=False)

    def to_float32(self) -> "NDArray[np.float32]":
        """The exact values that the kernels multiply by."""
        import numpy as np

        from colibri_kernels.quant.encodings import encoding_named

        return encoding_named(self.encoding).decode(np.frombuffer(self.data, np.uint8), self.shape)


class Daemon:
    def __init__(self, socket: Path | None) -> None:
        self._connection = connect(socket)
        self._lock = threading.Lock()
        self._is_closed = False

    def _ask(self, request: protocol.Request, kind: type[A]) -> A:
        with self._lock:
            if not self._is_closed and not self._connection.is_alive:
                self._connection = reconnect(self._connection.path, may_start=False)
            return self._connection.ask(request, kind)

    def status(self) -> dict[str, Any]:
        """The same as `colibrid status --json`."""
        return dict(protocol.plain(self._ask(protocol.GetStatus(), protocol.Status)))

    def read_expert(self, model: str, layer: int, expert: int) -> dict[str, StoredMatrix]:
        """A copy of one expert's "gate", "up" and "down" matrices. gpt-oss's checkpoint has "gate_up" for two."""
        copy = self._ask(protocol.ReadExpert(model, int(layer), int(expert)), protocol.ExpertCopy)
        matrices = {}
        for name in dict.fromkeys(protocol.matrix_names(copy.matrices)):
            matrix = copy.matrices[name]
            apart = (copy.matrices.get(name + suffix) for suffix in protocol.SCALE_SUFFIXES)
            data = matrix.data + b"".join(each.data for each in apart if each)
            matrices[name] = StoredMatrix(matrix.encoding, matrix.shape, data)
        return matrices

    def list_kv(self) -> dict[str, Any]:
        """The same as `colibrid kv list --json`: your cached prompts, and your named conversations."""
        return dict(protocol.plain(self._ask(protocol.ListKV(), protocol.KVListing)))

    def read_kv(self, prefix: str, block: int) -> KVBlock:
        """A copy of one block of the cached prompt with this id."""
        copy = self._ask(protocol.ReadKV(prefix, int(block)), protocol.KVCopy)
        return KVBlock(tuple(copy.token_ids), protocol.KV_ENCODING, copy.data)

    def delete_kv(self, prefix: str) -> None:
        """Delete what the cached prompt with this id shares with no other."""
        if not isinstance(prefix, str):
            raise ColibriError(f"prefix must be an id from list_kv, not {prefix!r:.100}")
        self._ask(protocol.DeleteKV(prefix), protocol.Deleted)

    def read_conversation(self, name: str) -> dict[str, Any]:
        """Its "name", "model", "messages" and "token_ids"."""
        found = self._ask(protocol.ReadConversation(name), protocol.Found).conversation
        if not found:
            raise ColibriError(f"no conversation is named {name!r}")
        messages = conversations.plain_messages(found)
        return {"name": found.name, "model": found.model, "messages": messages, "token_ids": found.token_ids}

    def delete_conversation(self, name: str) -> None:
        self._ask(protocol.DeleteConversation(name), protocol.Done)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
