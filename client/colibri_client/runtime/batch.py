"""A forward pass of one size, lowered once and replayed with new tokens."""

from typing import NamedTuple

from colibri_client.runtime.kv import Sequence
from colibri_kernels.common.layout import Floats2D
from colibri_kernels.cpu.lowering import Lowering


class Chunk(NamedTuple):
    """Tokens to append to a sequence. Logits are computed for the last `outputs` of them."""

    sequence: Sequence
    tokens: list[int]
    outputs: int


class Batch(NamedTuple):
    """Chunks of any lengths lie end to end in it, a row for each token."""

    lowering: Lowering
    logits: Floats2D  # padded
    states: Floats2D | None  # hidden states after the last norm, for an MTP head

    def fill(self, chunks: list[Chunk]) -> None:
        inputs = self.lowering
        row = output = 0
        for sequence, tokens, outputs in chunks:
            end = row + len(tokens)
            inputs.token_ids[row:end] = tokens
            inputs.positions[row:end] = inputs.rows[: len(tokens)] + len(sequence.tokens)
            inputs.block_tables[row:end] = sequence.table.ctypes.data
            inputs.output_rows[output : output + outputs] = inputs.rows[end - outputs : end]
            row = end
            output += outputs

    @property
    def scratch_bytes(self) -> int:
        """Without the logits, which don't grow with a prompt."""
        return self.lowering.scratch_bytes - self.logits.nbytes
