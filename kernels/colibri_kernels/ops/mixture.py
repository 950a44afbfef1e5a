"""The steps of a mixture-of-experts layer, and the scratch that they share.

Experts lie in slots that their owner may overwrite at any moment. So they are computed into scratch between `claim`,
which notes each one's word in the version table, and `verify`, which accepts only those whose word is unchanged.
Repeat the three until nothing is pending; only then may `combine` read the scratch.
"""

import numpy as np
from numpy.typing import NDArray

from colibri_kernels.common.layout import (
    ABSENT,
    EXPERTS,
    HIDDEN_PIECES,
    OUTPUT_PIECES,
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
from colibri_kernels.ops.dense import Activation


class Choice:
    """Each token's experts, best first, and their shares of it."""

    def __init__(self, tokens: int, top_k: int) -> None:
        self.experts = zeros((tokens, top_k), np.int64)
        self.shares = zeros((tokens, top_k))

    def top_k_softmax(self, program: Program, logits: Floats2D, experts: int) -> None:
        """The shares are a softmax over the chosen experts alone."""
        program.add("top_k_softmax", len(logits), logits, experts, self.experts, self.shares)

    def share_with_all(self, program: Program, logits: Floats2D, experts: int) -> None:
        """Make the shares those of a softmax over all experts."""
        program.add("share_with_all", len(logits), logits, experts, self.experts, self.shares)

    def top_k_sigmoid(
        self, program: Program, logits: Floats2D, bias: Floats1D, groups: int, kept_groups: int, renormalise: bool
    ) -> None:
        """Only experts of the strongest `kept_groups` may be chosen. A group needs at least two."""
        choosing = (bias, groups, kept_groups, int(renormalise))
        program.add("top_k_sigmoid", len(logits), logits, *choosing, self.experts, self.shares)

    def scale_shares(self, program: Program, scales: Floats1D) -> None:
        """By a factor for each expert."""
        program.add("scale_shares", len(self.shares), scales, self.experts, self.shares)


class Mixture:
    """A seat is one choice of one token. Seats are numbered expert by expert."""

    def __init__(
        self, tokens: int, experts: int, top_k: int, model_dim: int, hidden_dim: int, activation: Activation
    ) -> None:
        seats = tokens * top_k
        self.choice = Choice(tokens, top_k)
        self.dims, self.activation = (model_dim, hidden_dim), activation
        self.is_pending = zeros(experts, np.int64)
        self._seats = zeros((tokens, top_k), np.int64)
        self.seat_tokens = zeros(seats, np.int64)
        self._first_seats = zeros(experts + 1, np.int64)
        self._claims = zeros((experts, 2), np.int64)  # an expert and its word
        self._hidden = zeros((seats, activation_width(hidden_dim)))
        self.outputs = zeros((seats, padded(model_dim)))
        self._panels = (padded(hidden_dim) // PANEL, padded(model_dim) // PANEL)
        self._counts = zeros(5, np.int64)
        self.pending, self.absent, self.ready = self._counts[PENDING:], self._counts[ABSENT:], self._counts[READY:]

    @property
    def claimed(self) -> Ints2D:
        """Between `claim` and `verify`: each expert, and its word."""
        return self._claims[: self.ready[0]]

    def seats_of(self, experts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """All their seats in a row, and how many each has."""
        firsts = self._first_seats[experts]
        counts = self._first_seats[experts + 1] - firsts
        return np.arange(counts.sum()) + (firsts - counts.cumsum() + counts).repeat(counts), counts

    def set_pending(self, experts: NDArray[np.int64] | list[int], is_pending: bool) -> None:
        """For those that are computed elsewhere."""
        self.is_pending[experts] = is_pending
        self.pending[0] = np.count_nonzero(self.is_pending)

    def union(self, program: Program, tally: Ints1D) -> None:
        """Make every chosen expert pending, once, and add its number of tokens to `tally`."""
        seating = (self._first_seats, self.seat_tokens, self._seats)
        program.add("union", 1, self.choice.experts, *seating, self.is_pending, tally, self._counts)

    def claim(self, program: Program, words: Ints1D) -> None:
        program.add("claim", 1, words, self.is_pending, *self._panels, self._claims, self._counts)

    def compute(self, program: Program, arena: int, matrices: Ints3D, activations: Floats2D) -> None:
        """`matrices` describes each expert's gate, up and down, with addresses counted from the start of its slot."""
        claimed = (arena, matrices, self._claims, self._first_seats)
        hidden_pieces, output_pieces = self._counts[HIDDEN_PIECES:], self._counts[OUTPUT_PIECES:]
        with program.charging(EXPERTS):
            program.add(
                "experts_hidden", hidden_pieces, *claimed, self.seat_tokens, *self.activation, activations, self._hidden
            )
            program.add("experts_output", output_pieces, *claimed, self._hidden, self.outputs)

    def verify(self, program: Program, words: Ints1D) -> None:
        program.add("verify", 1, words, self._claims, self.is_pending, self._counts)

    def combine(self, program: Program, scale: float, total: Floats2D) -> None:
        program.add("combine", len(total), self.outputs, self._seats, self.choice.shares, scale, total)
