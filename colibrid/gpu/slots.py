"""How an expert lies in a slot of VRAM, and how a model's dense weights are grouped to go there."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from colibrid.common.sizes import round_up
from colibrid.ipc.protocol import PAGE_BYTES, Placed

_ALIGNMENT = 256  # a GPU faults on a load that isn't aligned, and a file's tensors may start anywhere


class Slot(NamedTuple):
    offsets: dict[str, int]  # by tensor
    nbytes: int


class DenseGroup(NamedTuple):
    """Dense tensors that go to one card together, or else stay in RAM."""

    layer: int | None  # None for the head
    slot: Slot


def _lay_out(sizes: Mapping[str, int]) -> Slot:
    offsets = {}
    end = 0
    for name in sorted(sizes):
        offsets[name] = end
        end = round_up(end + sizes[name], _ALIGNMENT)
    return Slot(offsets, round_up(end, PAGE_BYTES))


def slot_for(tensors: Mapping[str, Placed]) -> Slot:
    return _lay_out({name: tensor.nbytes for name, tensor in tensors.items()})


def dense_groups(sizes: Mapping[str, int], mtp_layer: int | None) -> list[DenseGroup]:
    """From each dense tensor's size, the groups in the order that they run in: layers, the head, an MTP layer.

    A token reads one row of the embeddings, so those stay in RAM unless they are the head too.
    """
    by_layer: dict[int | None, dict[str, int]] = {}
    is_tied = "lm_head.weight" not in sizes
    for name, nbytes in sizes.items():
        if found := re.match(r"model\.layers\.(\d+)\.", name):
            by_layer.setdefault(int(found[1]), {})[name] = nbytes
        elif is_tied or not name.startswith("model.embed_tokens."):
            by_layer.setdefault(None, {})[name] = nbytes
    layers = sorted(layer for layer in by_layer if layer is not None and layer != mtp_layer)
    order = dict.fromkeys([*layers, None, mtp_layer])
    return [DenseGroup(layer, _lay_out(by_layer[layer])) for layer in order if layer in by_layer]
