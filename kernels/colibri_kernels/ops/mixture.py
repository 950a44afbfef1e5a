"""The ops of a mixture of experts."""

from typing import NamedTuple

from colibri_kernels.common.layout import Floats1D, Floats2D, Ints2D
from colibri_kernels.ops.op_list import OpList
from colibri_kernels.ops.operands import Activation, Buffer


class Routing(NamedTuple):
    """Each token's top-k experts and their routing weights. Like buffers, equal routings are the same memory."""

    name: str
    top_k: int


class RouteSoftmax(NamedTuple):
    logits: Buffer
    experts: int
    renormalise: bool  # the softmax is over the chosen experts alone
    out: Routing


class RouteSigmoid(NamedTuple):
    """Choose by sigmoid plus bias, among the experts of the strongest `kept_groups`. The weights have no bias."""

    logits: Buffer
    bias: Floats1D
    groups: int
    kept_groups: int
    renormalise: bool
    out: Routing


class RouteSqrtSoftplus(NamedTuple):
    """Score by sqrt(softplus(logit)). Choose by that plus bias, or look the token up. The weights add up to 1."""

    logits: Buffer
    bias: Floats1D
    table: Ints2D | None  # for hash routing: the experts of each token id
    out: Routing


class ScaleRouting(NamedTuple):
    """Multiply each routing weight by its expert's factor."""

    routing: Routing
    scales: Floats1D


class ExpertShape(NamedTuple):
    experts: int  # in one layer
    model_dim: int
    hidden_dim: int
    activation: Activation
    is_interleaved: bool = False  # gate and up are one matrix, in which their rows alternate


class AddExpertBiases(NamedTuple):
    """total += scale * each token's weighted sum of its experts' rows of `biases`, which are padded."""

    routing: Routing
    biases: Floats2D
    scale: float
    total: Buffer


class PrefetchHint(NamedTuple):
    """Ops that predict a later layer's routing. A back end may run them to prefetch. They change no result."""

    layer: int
    ops: OpList
    routing: Routing
    is_exact: bool = False  # that layer's routing depends on the tokens alone


class RunExperts(NamedTuple):
    """total += scale * each token's weighted sum of its experts' outputs. Finding the weights is the back end's job."""

    layer: int
    shape: ExpertShape
    routing: Routing
    x: Buffer
    scale: float
    total: Buffer
    hint: PrefetchHint | None
    biases: Floats2D | None = None  # a row for each expert: its gate's and then its up's, each padded
    only_outputs: bool = False  # Nothing reads the rows of tokens that want no logits, so a back end may skip those.


def skip_unread_experts(op_list: OpList) -> None:
    """For a pass whose only result is its logits. No later token depends on a token's last experts."""
    ops = op_list.ops
    mixtures = [(index, op) for index, (op, _) in enumerate(ops) if isinstance(op, RunExperts)]
    if not mixtures or op_list.outputs == op_list.tokens:
        return
    last, op = mixtures[-1]
    if any(stage == "attention" for _, stage in ops[last:]):  # dense layers follow, or a convolution
        return
    ops[last] = (op._replace(only_outputs=True), ops[last][1])
    for index, before in mixtures[-2:-1]:  # Its hint would prefetch for all tokens.
        ops[index] = (before._replace(hint=None), ops[index][1])
