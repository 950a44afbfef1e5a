"""Whether a model would load, from its documents and its tensors' shapes alone.

`pull` and `add` run this module, with a `Preflight` as its input. If it fails, its message is the reason.
"""

import sys
from collections.abc import Mapping

import msgspec
import numpy as np
from numpy.typing import NDArray

from colibri_client.chat.template import check_templates
from colibri_client.chat.tokenizer import Tokenizer, has_vocabulary
from colibri_client.generation.options import model_defaults
from colibri_client.layers.parts import KVLayout, Parts
from colibri_client.models import build_decoder
from colibri_client.runtime.weights import check_shape, find_matrix, missing
from colibri_kernels.common.layout import Floats1D
from colibri_kernels.ops import Table, Weight
from colibrid.common.errors import ColibriError
from colibrid.formats.tasks import context_of, pipeline_of, task_of
from colibrid.ipc.preflight import Preflight, Shapes
from colibrid.ipc.protocol import GATE_UP, SCALES, Placed


class _NoWeights:
    """Stands in for the weights, and checks only their names and shapes."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes

    def __contains__(self, name: str) -> bool:
        return name in self._shapes

    def _check(self, name: str, *shape: int) -> None:
        if name not in self:
            raise missing(name)
        check_shape(name, self._shapes[name], shape)

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._shapes[name]

    def matrix(self, name: str, rows: int, columns: int) -> Weight:
        self._check(name, rows, columns)
        return Weight("f32", 0, rows, columns)

    def vector(self, name: str, length: int) -> Floats1D:
        self._check(name, length)
        return np.ones(length, np.float32)

    def tensor(self, name: str, *shape: int) -> NDArray[np.float32]:
        self._check(name, *shape)
        return np.ones(shape, np.float32)

    def integers(self, name: str, *shape: int) -> NDArray[np.int64]:
        self._check(name, *shape)
        return np.ones(shape, np.int64)

    def table(self, name: str, columns: int) -> Table:
        rows = self._shapes.get(name, (0,))[0]
        self._check(name, rows, columns)
        return Table(name, "f32", rows, columns)


class _NoExperts:
    def __init__(self, shapes: Mapping[int, Shapes]) -> None:
        self._shapes = shapes

    def __contains__(self, layer: int) -> bool:
        return layer in self._shapes

    def load_layer(self, layer: int, count: int, model_dim: int, hidden_dim: int) -> bool:
        check_shape(f"an expert's down matrix in layer {layer}", self._shapes[layer]["down"], (model_dim, hidden_dim))
        return GATE_UP in self._shapes[layer]


def _check_scales(tensors: Mapping[str, Placed]) -> None:
    for name, tensor in tensors.items():
        if name + SCALES in tensors:
            find_matrix(tensors, name, *tensor.shape)


def check(model: Preflight) -> None:
    task = task_of(model.documents)
    pipeline_of(model.documents)
    context_of(model.documents)
    parts = Parts(_NoWeights(model.dense), _NoExperts(model.experts), KVLayout(is_quantised=True), task)
    build_decoder(model.documents["config.json"], parts)
    model_defaults(model.documents)
    if has_vocabulary(model.documents):
        tokenizer = Tokenizer(model.documents)
        if model.checks_templates and task == "generation":
            check_templates(model.documents, tokenizer)
    for tensors in model.served:
        _check_scales(tensors)


def main() -> None:
    try:
        check(msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Preflight))
    except ColibriError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
