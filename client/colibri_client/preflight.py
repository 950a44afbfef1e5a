"""Whether a model would load, from its documents and its tensors' shapes alone. `pull` and `add` ask first."""

from collections.abc import Mapping

import numpy as np

from colibri_client.experts import ExpertLayer, Experts
from colibri_client.generation.options import model_defaults
from colibri_client.generation.tokenizer import Tokenizer
from colibri_client.kv import BlockLayout
from colibri_client.layers.parts import Parts
from colibri_client.models import build_decoder
from colibri_client.weights import Weights, check_shape, find_matrix, missing
from colibri_kernels.layout import Floats1D
from colibri_kernels.ops import Matrix
from colibrid.protocol import SCALES, Placed

Shapes = Mapping[str, tuple[int, ...]]


class _NoWeights(Weights):
    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes

    def __contains__(self, name: str) -> bool:
        return name in self._shapes

    def _check(self, name: str, *shape: int) -> None:
        if name not in self:
            raise missing(name)
        check_shape(name, self._shapes[name], shape)

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        self._check(name, rows, columns)
        return Matrix("f32", 0, rows, columns)

    def vector(self, name: str, length: int) -> Floats1D:
        self._check(name, length)
        return np.ones(length, np.float32)


class _NoExperts(Experts):
    def __init__(self, shapes: Mapping[int, Shapes]) -> None:
        self._shapes = shapes

    def __contains__(self, layer: int) -> bool:
        return layer in self._shapes

    def layer(self, layer: int, count: int, model_dim: int, hidden_dim: int) -> ExpertLayer:
        check_shape(f"an expert's down matrix in layer {layer}", self._shapes[layer]["down"], (model_dim, hidden_dim))
        return ExpertLayer(slice(0), np.zeros((0, 0, 0), np.int64))


def check_loads(documents: Mapping[str, str], dense: Shapes, experts: Mapping[int, Shapes]) -> None:
    """`experts` has one of each layer."""
    parts = Parts(_NoWeights(dense), _NoExperts(experts), BlockLayout(is_quantised=True))
    build_decoder(documents["config.json"], parts)
    model_defaults(documents)
    if "tokenizer.json" in documents:
        Tokenizer(documents)


def check_scales(tensors: Mapping[str, Placed]) -> None:
    """For tensors that will be served as they are: a conversion can read more kinds of scales than the kernels can."""
    for name, tensor in tensors.items():
        if name + SCALES in tensors:
            find_matrix(tensors, name, *tensor.shape)
