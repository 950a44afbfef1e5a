"""Asking whether a model would load, before `pull` downloads it or `add` registers it.

Only the client knows the families' maths, and this package never imports the client. So a process of its own answers.
"""

import subprocess
import sys

import msgspec

from colibrid.common.errors import ColibriError
from colibrid.ipc.protocol import Placed

Shapes = dict[str, tuple[int, ...]]


class Preflight(msgspec.Struct):
    """A model without its weights."""

    documents: dict[str, str]
    dense: Shapes
    experts: dict[int, Shapes]  # one of each layer
    # Groups of tensors that will be served as they are, whose sizes must fit their encodings.
    served: list[dict[str, Placed]] = []
    checks_templates: bool = False


def require_loadable(model: Preflight) -> None:
    command = [sys.executable, "-P", "-m", "colibri_client.engine.preflight"]
    result = subprocess.run(command, input=msgspec.msgpack.encode(model), capture_output=True, check=False)
    if result.returncode:
        raise ColibriError(result.stderr.decode(errors="replace").strip() or "the check of the model was killed")
