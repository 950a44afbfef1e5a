"""From a router's logits to each token's experts and their routing weights."""

from typing import NamedTuple

from colibri_client.layers.norm import RmsNorm
from colibri_kernels.common.layout import Floats1D, Floats2D
from colibri_kernels.cpu.program import Program
from colibri_kernels.ops import Matrix
from colibri_kernels.ops.mixture import Routing


class SoftmaxRouter(NamedTuple):
    matrix: Matrix
    top_k: int
    renormalise: bool = True  # else the chosen experts keep their weights from a softmax over all
    expert_scales: Floats1D | None = None
    norm: RmsNorm | None = None  # its own, if its input is not the experts' input

    def choose(self, program: Program, logits: Floats2D, routing: Routing) -> None:
        routing.top_k_softmax(program, logits, self.matrix.rows)
        if not self.renormalise:
            routing.softmax_over_all(program, logits, self.matrix.rows)
        if self.expert_scales is not None:
            routing.scale_weights(program, self.expert_scales)


class SigmoidRouter(NamedTuple):
    matrix: Matrix
    top_k: int
    bias: Floats1D
    groups: int
    kept_groups: int
    renormalise: bool
    expert_scales: Floats1D
    norm: None = None

    def choose(self, program: Program, logits: Floats2D, routing: Routing) -> None:
        routing.top_k_sigmoid(program, logits, self.bias, self.groups, self.kept_groups, self.renormalise)
        routing.scale_weights(program, self.expert_scales)


Router = SoftmaxRouter | SigmoidRouter
