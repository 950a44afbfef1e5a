"""Sorting a layer's experts into kinds. Those of one kind have the same encodings, so one launch computes them all."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from colibri_kernels.common.layout import Ints1D
from colibri_kernels.cuda.launches.mixture import ExpertKind
from colibri_kernels.ops import Weight
from colibrid.gpu.slots import slot_for
from colibrid.ipc.protocol import SCALE_SUFFIXES, Placed, PlacedExpert, matrix_names


class LayerKinds(NamedTuple):
    kinds: list[ExpertKind]
    of_experts: Ints1D  # each expert's place in `kinds`
    slot_bytes: int  # of the largest


def _kind_of(tensors: Mapping[str, Placed]) -> ExpertKind:
    offsets = slot_for(tensors).offsets

    def weight(name: str) -> Weight:
        rows, columns = tensors[name].shape
        apart = (offsets.get(name + suffix) for suffix in SCALE_SUFFIXES)
        return Weight(tensors[name].encoding, offsets[name], rows, columns, *apart)

    return ExpertKind(*map(weight, matrix_names(tensors)))


def kinds_of(experts: Sequence[PlacedExpert]) -> LayerKinds:
    kinds: dict[ExpertKind, int] = {}
    of_experts = np.zeros(len(experts), np.int64)
    slot_bytes = 0
    for index, expert in enumerate(experts):
        if index and expert.matrices == experts[index - 1].matrices:  # usual, and a model may have 20,000
            of_experts[index] = of_experts[index - 1]
        else:
            of_experts[index] = kinds.setdefault(_kind_of(expert.matrices), len(kinds))
            slot_bytes = max(slot_bytes, slot_for(expert.matrices).nbytes)
    return LayerKinds(list(kinds), of_experts, slot_bytes)
