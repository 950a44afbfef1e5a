"""What a cluster's other daemons report, added to our own daemon's, so that the dashboard shows them as one."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from colibrid.ipc import protocol


class NodeView(NamedTuple):
    name: str
    status: protocol.Status
    model: protocol.ModelInfo
    snapshot: protocol.Snapshot | None


def add_status(status: protocol.Status, model: str, view: NodeView) -> None:
    theirs = view.status
    for total, tier in ((status.ram, theirs.ram), (status.vram, theirs.vram)):
        total.budget_bytes += tier.budget_bytes
        total.used_bytes += tier.used_bytes
    status.vram.dense_bytes += theirs.vram.dense_bytes
    status.vram.state_bytes += theirs.vram.state_bytes
    status.vram.gpus += theirs.vram.gpus
    status.drives += [replace(drive, path=f"{view.name}:{drive.path}") for drive in theirs.drives]
    for info in (each for each in status.models if each.name == model):
        for field in ("ram_bytes", "gpu_layers", "cpu_layers", "hits", "misses"):
            setattr(info, field, getattr(info, field) + getattr(view.model, field))
        for tier_name in ("vram", "ram", "pinned"):
            both = getattr(info.experts, tier_name) + getattr(view.model.experts, tier_name)
            setattr(info.experts, tier_name, min(both, info.experts.total))  # Idle copies may overlap.


def add_snapshot(snapshot: protocol.Snapshot, theirs: protocol.Snapshot) -> None:
    for field, kind, join in (
        ("places", "u1", np.maximum),
        ("heat", "<u2", np.maximum),
        ("routing_counts", "<u4", np.add),
    ):
        both = (np.frombuffer(getattr(each, field), kind) for each in (snapshot, theirs))
        setattr(snapshot, field, join(*both).tobytes())
