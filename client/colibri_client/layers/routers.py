"""From a router's logits to each token's experts and their routing weights."""

from typing import NamedTuple

from colibri_client.layers.norm import RmsNorm
from colibri_client.layers.parts import Layer
from colibri_kernels.common.layout import Floats1D, Ints2D, zero_padded
from colibri_kernels.ops import Buffer, OpList, Weight, dense
from colibri_kernels.ops.mixture import RouteSigmoid, RouteSoftmax, RouteSqrtSoftplus, Routing, ScaleRouting
from colibrid.common.errors import ColibriError


class SoftmaxRouter(NamedTuple):
    matrix: Weight
    top_k: int
    renormalise: bool = True  # else the chosen experts keep their weights from a softmax over all
    expert_scales: Floats1D | None = None
    norm: RmsNorm | None = None  # its own, if its input is not the experts' input
    bias: Floats1D | None = None

    def choose(self, ops: OpList, logits: Buffer, routing: Routing) -> None:
        if self.bias is not None:
            ops.add(dense.AddBias(zero_padded(self.bias), logits))
        ops.add(RouteSoftmax(logits, self.matrix.rows, self.renormalise, routing))
        if self.expert_scales is not None:
            ops.add(ScaleRouting(routing, self.expert_scales))


class SigmoidRouter(NamedTuple):
    matrix: Weight
    top_k: int
    bias: Floats1D
    groups: int
    kept_groups: int
    renormalise: bool
    expert_scales: Floats1D
    norm: None = None

    def choose(self, ops: OpList, logits: Buffer, routing: Routing) -> None:
        ops.add(RouteSigmoid(logits, self.bias, self.groups, self.kept_groups, self.renormalise, routing))
        ops.add(ScaleRouting(routing, self.expert_scales))


class SqrtSoftplusRouter(NamedTuple):
    matrix: Weight
    top_k: int
    bias: Floats1D
    table: Ints2D | None  # for hash routing: the experts of each token id. The logits then only weigh them
    expert_scales: Floats1D
    norm: None = None

    def choose(self, ops: OpList, logits: Buffer, routing: Routing) -> None:
        ops.add(RouteSqrtSoftplus(logits, self.bias, self.table, routing))
        ops.add(ScaleRouting(routing, self.expert_scales))


Router = SoftmaxRouter | SigmoidRouter | SqrtSoftplusRouter


def routing_table(layer: Layer, name: str, vocabulary: int, top_k: int, experts: int) -> Ints2D:
    """Kernels trust its numbers, so they are checked here."""
    table = layer.parts.weights.integers(layer.name_of(name), vocabulary, top_k)
    if table.min() < 0 or table.max() >= experts:
        raise ColibriError(f"{layer.name_of(name)} names an expert outside the layer's {experts}. Is its file damaged?")
    return table


def is_hashed(router: Router) -> bool:
    return isinstance(router, SqrtSoftplusRouter) and router.table is not None
