"""A forward pass of one size, lowered once and replayed with new tokens."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from colibri_client.runtime.sequence import Sequence
from colibri_kernels.common.layout import PANEL, Floats2D, Ints1D
from colibri_kernels.cpu.lowering import Lowering
from colibri_kernels.ops import Buffer, OpList
from colibri_kernels.ops.dataflow import Operand

# What goes from one pipeline stage to the next, by name, with a row for each token: the residual, and a little more.
Carried = dict[str, NDArray[Any]]
NO_LOGITS = Buffer("logits", 0, PANEL)


class Chunk(NamedTuple):
    """Tokens to append to a sequence. Logits are computed for the last `outputs` of them."""

    sequence: Sequence
    tokens: list[int]
    outputs: int
    drafted: int = 0  # the last of the tokens, which `Sequence.accept` may take back
    token_types: list[int] | None = None  # for an encoder. By default they are 0


class Span(NamedTuple):
    """The positions of a sequence that a pass computes."""

    sequence: Sequence
    start: int
    stop: int
    state_slots: Ints1D | None = None  # addresses of recurrent state: before the first token, and after each


def has_images(spans: list[Span]) -> bool:
    return any(span.sequence.images.any_within(span.start, span.stop) for span in spans)


class Work(NamedTuple):
    """The inputs of one pass."""

    chunks: list[Chunk]
    spans: list[Span]  # one for each chunk
    given: dict[Buffer, Floats2D]  # rows of tables, or the model's hidden states for a pass of the MTP head
    carried: Carried | None = None


class BatchShape(NamedTuple):
    tokens: int
    outputs: int
    splits: int  # that the CPU's attention computes in parallel
    is_mtp: bool = False
    has_images: bool = False


class Recorded(NamedTuple):
    """The ops of a pass, and the buffers that its caller reads."""

    ops: OpList
    logits: Buffer = NO_LOGITS
    states: Buffer | None = None
    dim: int = 0  # of a state
    received: Mapping[str, Operand] = {}  # from the pipeline stage before
    sent: Mapping[str, Operand] = {}  # to the next

    @property
    def results(self) -> list[Operand]:
        return [self.logits, *filter(None, [self.states]), *self.sent.values()]


class Batch(NamedTuple):
    """Chunks of any lengths lie end to end in it, a row for each token."""

    lowering: Lowering
    logits: Floats2D  # padded
    states: Floats2D | None  # hidden states, for an MTP head
    received: Carried
    sent: Carried
    has_images: bool

    @classmethod
    def of(cls, lowering: Lowering, recorded: Recorded) -> Self:
        states = lowering.array(recorded.states)[:, : recorded.dim] if recorded.states else None
        received = {name: lowering.arrays(operand)[0] for name, operand in recorded.received.items()}
        sent = {name: lowering.arrays(operand)[0] for name, operand in recorded.sent.items()}
        return cls(lowering, lowering.array(recorded.logits), states, received, sent, recorded.ops.has_images)

    def fill(self, work: Work) -> None:
        inputs = self.lowering
        row = output = 0
        for (sequence, tokens, outputs, _, token_types), span in zip(work.chunks, work.spans, strict=True):
            end = row + len(tokens)
            inputs.token_ids[row:end] = tokens
            inputs.positions[row:end] = inputs.rows[: len(tokens)] + span.start
            inputs.block_tables[row:end] = sequence.table.ctypes.data
            inputs.token_types[row:end] = token_types or 0
            self._fill_positions(span, slice(row, end))
            inputs.output_rows[output : output + outputs] = inputs.rows[end - outputs : end]
            if span.state_slots is not None:
                inputs.state_sources[row:end] = span.state_slots[:-1]
                inputs.state_targets[row:end] = span.state_slots[1:]
            row = end
            output += outputs
        for buffer, values in work.given.items():
            inputs.array(buffer)[:, : values.shape[1]] = values
        for name, array in self.received.items():
            array[:] = (work.carried or {})[name]

    def _fill_positions(self, span: Span, rows: slice) -> None:
        inputs, images = self.lowering, span.sequence.images
        inputs.last_positions[rows] = images.last_positions(span.start, span.stop) if self.has_images else span.stop - 1
        for shift, positions in inputs.positions_by_axis.items():
            positions[rows] = images.positions_by_axis(span.start + shift, span.stop + shift)
        if inputs.image_rows is not None:
            inputs.image_rows[rows] = images.addresses(span.start, span.stop)

    @property
    def scratch_bytes(self) -> int:
        """Without the logits, which don't grow with a prompt."""
        return self.lowering.scratch_bytes - self.logits.nbytes
