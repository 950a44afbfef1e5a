"""Run Mixture-of-Experts models from the colibrid daemon's warm cache. Public is what `__all__` lists."""

import os

from colibrid.common.errors import ColibriError

# This file runs before the command can guard against Ctrl-C, so it puts off every import that takes time.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from pathlib import Path

    from colibri_client.library.daemon import Daemon
    from colibri_client.library.model import Model

__all__ = ["ColibriError", "connect", "load"]


def _socket_path(socket: str | os.PathLike[str] | None) -> "Path | None":
    from pathlib import Path

    chosen = socket or os.environ.get("COLIBRI_SOCKET")
    return Path(chosen) if chosen else None


def connect(*, socket: str | os.PathLike[str] | None = None) -> "Daemon":
    """Connect to the running daemon. This loads no kernels and no tokenizer."""
    from colibri_client.library.daemon import Daemon

    return Daemon(_socket_path(socket))


def load(
    model: str | os.PathLike[str],
    *,
    context: int | None = None,
    threads: int | None = None,
    prefill_chunk: int | None = None,
    socket: str | os.PathLike[str] | None = None,
    cluster: bool = False,
) -> "Model":
    """Attach to a model, by its registered name or its path. Starts a daemon if none is running.

    `context` is the most tokens that a conversation may have: by default, the model's own limit. `threads` and
    `prefill_chunk`, the prompt tokens computed at a time, change speed and memory but never the result. Nor does
    `cluster`, which shares the layers among the machines of this one's cluster.
    """
    from colibri_client.distributed import runner_class
    from colibri_client.library.model import Model

    return Model(runner_class(cluster)(model, _socket_path(socket), context, threads, prefill_chunk))
