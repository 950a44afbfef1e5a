"""The launches of routing, and of the experts that lie on the card."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from colibri_kernels.common.layout import WORK_WORDS, activation_width, padded
from colibri_kernels.cuda.abi import Launch
from colibri_kernels.cuda.launches.dense import activation_of, by_column
from colibri_kernels.cuda.launches.products import Rows, WorkList, product, rows_of, side_by_side, tile_tokens
from colibri_kernels.cuda.tuning import ROW_THREADS
from colibri_kernels.cuda.workspace import Workspace
from colibri_kernels.ops import Buffer, Weight, mixture


class ExpertKind(NamedTuple):
    """The matrices of experts that are encoded alike. Their offsets count from the start of a slot.

    Where the rows of gate and up are interleaved, both are that one matrix.
    """

    gate: Weight
    up: Weight
    down: Weight


def _by_token(kernel: str, space: Workspace, *arguments: int | float) -> Launch:
    return Launch(kernel, (space.tokens, 1, 1), ROW_THREADS, arguments)


def route_softmax(space: Workspace, op: mixture.RouteSoftmax) -> list[Launch]:
    choosing = (op.experts, op.out.top_k, int(op.renormalise))
    return [_by_token("route_softmax", space, *rows_of(space, op.logits), *choosing, *space.addresses(op.out))]


def route_sigmoid(space: Workspace, op: mixture.RouteSigmoid) -> list[Launch]:
    experts = len(op.bias)
    groups = (op.groups, experts // op.groups, op.kept_groups)
    choosing = (space.constant(op.bias), experts, *groups, op.out.top_k, int(op.renormalise))
    return [_by_token("route_sigmoid", space, *rows_of(space, op.logits), *choosing, *space.addresses(op.out))]


def route_sqrt_softplus(space: Workspace, op: mixture.RouteSqrtSoftplus) -> list[Launch]:
    table = 0 if op.table is None else space.constant(op.table)
    choosing = (space.constant(op.bias), len(op.bias), table, space.token_ids, op.out.top_k)
    return [_by_token("route_sqrt_softplus", space, *rows_of(space, op.logits), *choosing, *space.addresses(op.out))]


def scale_routing(space: Workspace, op: mixture.ScaleRouting) -> list[Launch]:
    scales = space.constant(op.scales)
    return [_by_token("scale_weights", space, scales, op.routing.top_k, *space.addresses(op.routing))]


def add_expert_biases(space: Workspace, op: mixture.AddExpertBiases) -> list[Launch]:
    routing = (*space.addresses(op.routing), op.routing.top_k)
    arguments = (space.constant(op.biases), *routing, op.scale, *rows_of(space, op.total))
    return [by_column("add_expert_biases", op.total.rows, op.total.width, *arguments)]


class ExpertLaunches:
    """The parts of a `RunExperts`. Only the client knows where the experts are, so it puts these together.

    `compute` follows a work list, and gives each assignment a row of `outputs`. `combine` follows `sources`, the
    address of each token's outputs in rank order. The CPU fills in those lists, or else `list_work` does.
    """

    def __init__(self, space: Workspace, op: mixture.RunExperts, is_sorted: bool = False) -> None:
        """`is_sorted` says that the CPU makes the lists, by expert."""
        self._space = space
        self._op = op
        self._assignments = assignments = space.tokens * op.routing.top_k
        self.tile_tokens = tile_tokens(space.tokens)
        # Each expert may leave one item partly filled.
        self.items = min(assignments, op.shape.experts + assignments // self.tile_tokens)
        self.work = space.scratch(("work", op.shape, op.routing), 8 * WORK_WORDS * self.items)
        self.x_rows = space.scratch(("x rows", op.routing), 8 * assignments)
        self.sources = space.scratch(("sources", op.routing), 8 * assignments)
        self.rows = space.constant(np.arange(1 << assignments.bit_length()))  # of each token's choices, in `outputs`
        if is_sorted and op.biases is not None:  # only biases need to know whose a row is
            self.rows = space.scratch(("rows", op.routing), 8 * assignments)
        self.outputs = rows_of(space, Buffer("experts' outputs", assignments, padded(op.shape.model_dim)))

    def list_work(self, slots: int, kinds: int, reported: int) -> Launch:
        """`slots` and `kinds` are the addresses of lists for this layer's experts. It needs a `tile_tokens` of 1."""
        routing = self._op.routing
        chosen, _ = self._space.addresses(routing)
        outputs = (self.outputs.address, 4 * self.outputs.width)
        lists = (self.work, self.x_rows, self.sources, reported)
        return _by_token("list_work", self._space, chosen, routing.top_k, slots, kinds, *outputs, *lists)

    def compute(self, kinds: Sequence[ExpertKind]) -> list[Launch]:
        space = self._space
        _, _, hidden_dim, activation, is_interleaved = self._op.shape
        both = rows_of(space, Buffer("experts' gates and ups", self._assignments, 2 * padded(hidden_dim)))
        hidden = rows_of(
            space, Buffer(f"experts' {hidden_dim} hidden", self._assignments, activation_width(hidden_dim))
        )

        def multiply(kind: int, weights: Sequence[Weight], x: Rows, x_rows: int, out: Rows) -> list[Launch]:
            work = WorkList(self.work, self.items, kind, x_rows)
            return product(space, side_by_side(weights), space.tokens, x, out, work=work)

        launches = []
        for number, kind in enumerate(kinds):
            weights = [kind.gate] if is_interleaved else [kind.gate, kind.up]
            launches += multiply(number, weights, rows_of(space, self._op.x), self.x_rows, both)
        chosen, _ = space.addresses(self._op.routing)
        biases = 0 if self._op.biases is None else space.constant(self._op.biases)
        gating = (
            both.address,
            hidden_dim,
            int(is_interleaved),
            self.rows,
            chosen,
            biases,
            activation_of(space, activation),
        )
        launches.append(by_column("gate_experts", self._assignments, padded(hidden_dim), *gating, *hidden))
        for number, kind in enumerate(kinds):
            launches += multiply(number, [kind.down], hidden, 0, self.outputs)
        return launches

    def combine(self) -> Launch:
        op = self._op
        _, weights = self._space.addresses(op.routing)
        arguments = (self.sources, weights, op.routing.top_k, op.scale, *rows_of(self._space, op.total))
        return by_column("combine", op.total.rows, op.total.width, *arguments)
