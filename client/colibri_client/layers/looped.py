"""A stack of layers over attention residuals, whose middle part runs several times with the same weights."""

import itertools
from typing import NamedTuple

from colibri_client.layers.block_residuals import Blocks, MessageGate
from colibri_client.layers.moe import SparseMoe
from colibri_client.layers.norm import RmsNorm
from colibri_client.layers.relative_attention import RelativeAttention
from colibri_client.layers.short_convolution import ShortConvolution
from colibri_kernels.common.layout import Floats1D
from colibri_kernels.ops import Buffer, OpList, dense


class Visit(NamedTuple):
    layer: int
    number: int  # of the loop's pass, from 0
    following: int | None  # the layer that runs next
    last_pass: Blocks | None


class BlockLayer(NamedTuple):
    # Queries, keys and values have one of each of these, or else share one. The first layer has no query.
    queries: list[Floats1D]
    norms: list[RmsNorm]
    attention: RelativeAttention
    after_attention: ShortConvolution
    mixture_query: Floats1D
    mixture: SparseMoe
    after_mixture: ShortConvolution
    message_gates: list[MessageGate]  # in the loop: for queries, keys, values and the mixture

    def _attention_inputs(
        self, ops: OpList, residual: Buffer, blocks: Blocks, count: int, visit: Visit
    ) -> list[Buffer]:
        inputs: list[Buffer] = []
        x = residual
        for number in range(3 if visit.last_pass else len(self.norms)):
            if number < len(self.queries):
                x = blocks.mix(ops, count, self.queries[number], "mixed")
            own = self.message_gates[number].record(ops, x, visit.last_pass) if visit.last_pass else x
            inputs.append(self.norms[number % len(self.norms)].record(ops, own, into=f"input {number}"))
        return inputs * (3 // len(inputs))

    def record(self, ops: OpList, residual: Buffer, blocks: Blocks, block_size: int, visit: Visit) -> None:
        finished = -(-visit.layer // block_size)
        blocks.store(ops, residual, finished)
        output = self.attention.record(
            ops, self._attention_inputs(ops, residual, blocks, finished + 1, visit), visit.number
        )
        if visit.layer % block_size == 0:  # What has just been stored stays, as a finished block.
            finished += 1
            ops.add(dense.Clear(residual))
        convolved = self.after_attention.record(ops, output, visit.number)
        ops.add(dense.AddScaled(convolved, self.after_attention.gain, residual))
        blocks.store(ops, residual, finished)
        x = blocks.mix(ops, finished + 1, self.mixture_query, "mixed")
        if visit.last_pass:
            x = self.message_gates[-1].record(ops, x, visit.last_pass)
        ops.add(dense.Clear(output))
        self.mixture.record_before(ops, x, 1.0, output, visit.following)
        convolved = self.after_mixture.record(ops, output, visit.number)
        ops.add(dense.AddScaled(convolved, self.after_mixture.gain, residual))


class LoopedStack(NamedTuple):
    """It is a decoder's only sublayer, and leaves the last block's sum in the residual."""

    embedding_norm: RmsNorm
    layers: dict[int, BlockLayer]  # by number. A pipeline stage has all of the loop, or none of it
    blocks: Blocks
    block_size: int
    loop: range  # of layers, in whole blocks
    passes: int

    def record(self, ops: OpList, residual: Buffer, scale: float, total: Buffer) -> None:
        loop = self.loop
        order = [(layer, 0) for layer in range(loop.stop)]
        order += [(layer, number) for number in range(1, self.passes) for layer in loop]
        order += [(layer, 0) for layer in self.layers if layer >= loop.stop]
        order = [(layer, number) for layer, number in order if layer in self.layers]
        before_loop = residual._replace(name="residual before the loop")
        last_pass = None
        if 0 in self.layers:
            self.embedding_norm.record_in_place(ops, residual)
        for (layer, number), following in itertools.zip_longest(order, (layer for layer, _ in order[1:])):
            if layer == loop.start and number == 0:
                ops.add(dense.Copy(residual, residual.width, before_loop))
            elif layer == loop.start:  # A later pass starts as the first did, and hears from the last by messages.
                own_blocks = range(loop.start // self.block_size + 1, loop.stop // self.block_size + 1)
                self.blocks.store(ops, residual, own_blocks[-1])
                last_pass = self.blocks.copy(ops, own_blocks, "blocks of the last pass")
                ops.add(dense.Copy(before_loop, residual.width, residual))
            visit = Visit(layer, number, following, last_pass if number else None)
            self.layers[layer].record(ops, residual, self.blocks, self.block_size, visit)
