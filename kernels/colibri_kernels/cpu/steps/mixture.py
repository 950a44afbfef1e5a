"""The steps of a mixture-of-experts layer, and the scratch that they share.

Experts lie in slots that the daemon may overwrite at any moment, so they are read as under a seqlock. `claim` notes
each expert's entry in the version table, `compute` writes its outputs to scratch, and `verify` accepts only the experts
whose entry is unchanged. Repeat the three until nothing is pending; only then may `combine` read the scratch.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_kernels.common.layout import (
    ABSENT,
    EXPERTS,
    HIDDEN_ITEMS,
    OUTPUT_ITEMS,
    PANEL,
    PENDING,
    READY,
    Floats1D,
    Floats2D,
    Ints1D,
    Ints2D,
    Ints3D,
    activation_width,
    padded,
    zeros,
)
from colibri_kernels.cpu.program import Program
from colibri_kernels.cpu.steps.dense import NO_ROWS
from colibri_kernels.ops.mixture import ExpertShape


class ExpertInputs(NamedTuple):
    """What one layer's experts read, beside their matrices."""

    activations: Floats2D
    biases: Floats2D | None
    tokens: Ints1D | None = None  # those whose outputs are wanted, if not all


class RoutingArrays:
    """Each token's top-k experts, best first, and their routing weights."""

    def __init__(self, tokens: int, top_k: int) -> None:
        self.experts = zeros((tokens, top_k), np.int64)
        self.weights = zeros((tokens, top_k))

    def top_k_softmax(self, program: Program, logits: Floats2D, experts: int) -> None:
        """Choose the top k. Their weights are a softmax over the chosen experts alone."""
        program.add("top_k_softmax", len(logits), logits, experts, self.experts, self.weights)

    def softmax_over_all(self, program: Program, logits: Floats2D, experts: int) -> None:
        """Replace the weights with those of a softmax over all experts."""
        program.add("softmax_over_all", len(logits), logits, experts, self.experts, self.weights)

    def top_k_sigmoid(
        self, program: Program, logits: Floats2D, bias: Floats1D, groups: int, kept_groups: int, renormalise: bool
    ) -> None:
        """Only experts of the strongest `kept_groups` may be chosen. A group needs at least two."""
        choosing = (bias, groups, kept_groups, int(renormalise))
        program.add("top_k_sigmoid", len(logits), logits, *choosing, self.experts, self.weights)

    def top_k_sqrt_softplus(
        self, program: Program, logits: Floats2D, bias: Floats1D, table: Ints2D | None, token_ids: Ints1D
    ) -> None:
        choosing = (bias, np.zeros((0, 0), np.int64) if table is None else table, token_ids)
        program.add("top_k_sqrt_softplus", len(logits), logits, *choosing, self.experts, self.weights)

    def scale_weights(self, program: Program, scales: Floats1D) -> None:
        """Multiply each routing weight by its expert's factor."""
        program.add("scale_weights", len(self.weights), scales, self.experts, self.weights)

    def add_biases(self, program: Program, biases: Floats2D, scale: float, total: Floats2D) -> None:
        """Add each token's weighted sum of its experts' rows of `biases`, times `scale`, to `total`."""
        program.add("combine", len(total), biases, self.experts, self.weights, scale, total)


class Mixture:
    """The scratch of one MoE layer for one batch.

    An assignment is a (token, expert) pair. Assignments are sorted by expert, and each has one row of `outputs`. An
    expert is pending from when it is routed to until its outputs are verified.
    """

    def __init__(self, routing: RoutingArrays, shape: ExpertShape) -> None:
        experts, model_dim, hidden_dim, *_ = shape
        tokens, top_k = routing.experts.shape
        assignments = tokens * top_k
        self.routing = routing
        self._shape = shape
        self.is_pending = zeros(experts, np.int64)
        self.assignments = zeros((tokens, top_k), np.int64)
        self.sorted_tokens = zeros(assignments, np.int64)
        self.expert_offsets = zeros(experts + 1, np.int64)
        self._claims = zeros((experts, 2), np.int64)  # an expert and its entry in the version table
        self._hidden = zeros((assignments, activation_width(hidden_dim)))
        self.outputs = zeros((assignments, padded(model_dim)))
        self._panels = (padded(hidden_dim) // PANEL, padded(model_dim) // PANEL)
        self.counts = zeros(5, np.int64)
        self.pending = self.counts[PENDING:]
        self.absent = self.counts[ABSENT:]
        self.ready = self.counts[READY:]

    @property
    def claimed(self) -> Ints2D:
        """Between `claim` and `verify`, a row for each claimed expert: its index and its entry in the version table."""
        return self._claims[: self.ready[0]]

    def add_pending(self, experts: NDArray[np.bool_]) -> None:
        """For experts whose outputs were computed outside these steps, and then found not to count."""
        self.is_pending[experts] = True
        self.pending[0] = np.count_nonzero(self.is_pending)

    def sort_by_expert(
        self, program: Program, routing_counts: Ints1D, needed: Ints1D, tokens: Ints1D | None = None
    ) -> None:
        """Sort the assignments, make each routed expert pending, and add its token count to `routing_counts`.

        With `tokens`, only their outputs are computed. `needed[0]` gains the number of experts that are pending.
        """
        tokens = np.arange(len(self.assignments)) if tokens is None else tokens
        sorting = (self.expert_offsets, self.sorted_tokens, self.assignments, self.is_pending)
        program.add("sort_by_expert", 1, self.routing.experts, tokens, *sorting, routing_counts, needed, self.counts)

    def claim(self, program: Program, versions: Ints1D) -> None:
        program.add("claim", 1, versions, self.is_pending, *self._panels, self._claims, self.counts)

    def compute(self, program: Program, arena: int, matrices: Ints3D, inputs: ExpertInputs) -> None:
        """`matrices` describes each expert's gate, up and down, with addresses counted from the start of its slot."""
        claimed = (arena, matrices, self._claims, self.expert_offsets)
        hidden_items = self.counts[HIDDEN_ITEMS:]
        output_items = self.counts[OUTPUT_ITEMS:]
        with program.timed_as(EXPERTS):
            program.add(
                "experts_hidden",
                hidden_items,
                *claimed,
                self.sorted_tokens,
                np.array(self._shape.activation, np.float32),
                int(self._shape.is_interleaved),
                NO_ROWS if inputs.biases is None else inputs.biases,
                inputs.activations,
                self._hidden,
            )
            program.add("experts_output", output_items, *claimed, self._hidden, self.outputs)

    def verify(self, program: Program, versions: Ints1D) -> None:
        program.add("verify", 1, versions, self._claims, self.is_pending, self.counts)

    def combine(self, program: Program, scale: float, total: Floats2D) -> None:
        """Add each token's weighted sum of expert outputs, times `scale`, to `total`."""
        program.add("combine", len(total), self.outputs, self.assignments, self.routing.weights, scale, total)
