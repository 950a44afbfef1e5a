"""The thin library: ask the daemon what it holds, and take copies."""

import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from colibrid import protocol
from colibrid.connection import connect

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True)
class StoredMatrix:
    """A matrix as it is stored. docs/formats.md describes each encoding."""

    encoding: str
    shape: tuple[int, ...]
    data: bytes = field(repr=False)

    def to_float32(self) -> "NDArray[np.float32]":
        """The exact values that the kernels multiply by."""
        import numpy as np

        from colibri_kernels.encodings import encoding_named

        return encoding_named(self.encoding).decode(np.frombuffer(self.data, np.uint8), self.shape)


class Daemon:
    def __init__(self, socket: Path | None) -> None:
        self._connection = connect(socket)
        self._lock = threading.Lock()

    def status(self) -> dict[str, Any]:
        """The same as `colibrid status --json`."""
        with self._lock:
            return dict(protocol.plain(self._connection.ask(protocol.GetStatus(), protocol.Status)))

    def read_expert(self, model: str, layer: int, expert: int) -> dict[str, StoredMatrix]:
        """A copy of one expert's "gate", "up" and "down" matrices."""
        with self._lock:
            copy = self._connection.ask(protocol.ReadExpert(model, int(layer), int(expert)), protocol.ExpertCopy)
        scales = {name: each.data for name, each in copy.matrices.items() if name.endswith(protocol.SCALES)}
        return {
            name: StoredMatrix(each.encoding, each.shape, each.data + scales.get(name + protocol.SCALES, b""))
            for name, each in copy.matrices.items()
            if name not in scales
        }

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
