"""Recording the parts of a pass, and naming the values that go from one part to the next."""

from collections.abc import Iterable

from colibri_client.layers.decoder import Decoder
from colibri_client.runtime.batch import BatchShape, Recorded
from colibri_kernels.ops import Buffer, OpList, attention, dataflow
from colibri_kernels.ops.dataflow import Operand

# Sines and logarithms come from the C library, and may differ between machines. So the caller computes them for all.
TableOp = attention.FillRopeTable | attention.FillLogScales


def by_name(operands: Iterable[Operand]) -> dict[str, Operand]:
    """A name is the same in passes of every size."""
    return {each.name if isinstance(each, Buffer) else str(each): each for each in operands}


def between_layers(decoder: Decoder, ops: OpList) -> list[Buffer]:
    beside = decoder.beside_residual
    return [decoder.residual(ops), *([beside(ops)] if beside else [])]


def tables_of(decoder: Decoder) -> list[TableOp]:
    ops = OpList(1, 0)
    decoder.record_layers(ops)
    return [op for op, _ in ops.ops if isinstance(op, TableOp)]


def record_embedding(decoder: Decoder, tables: list[TableOp], shape: BatchShape) -> Recorded:
    ops = OpList(shape.tokens, 0, shape.has_images)
    decoder.record_embedding(ops)
    filled = [table._replace(out=table.out._replace(rows=shape.tokens)) for table in tables]
    for table in filled:
        ops.add(table)
    return Recorded(ops, sent=by_name([decoder.residual(ops), *(table.out for table in filled)]))


def record_layers(decoder: Decoder, shape: BatchShape) -> Recorded:
    ops = OpList(shape.tokens, 0, shape.has_images)
    decoder.record_layers(ops)
    tables = [op.out for op, _ in ops.ops if isinstance(op, TableOp)]
    ops.ops = [(op, stage) for op, stage in ops.ops if not isinstance(op, TableOp)]
    # A layer may attend to the positions that an indexer of an earlier stage has chosen.
    shared: list[Operand] = []
    chosen: list[Operand] = []
    for op, _ in ops.ops:
        shared += [x for x in dataflow.inputs(op) if isinstance(x, attention.Selection) and x not in chosen]
        if isinstance(out := getattr(op, "out", None), attention.Selection):
            chosen.append(out)
    passed = between_layers(decoder, ops)
    is_first = decoder.stage is not None and 0 in decoder.stage
    received = [*(passed[:1] if is_first else passed), *tables, *shared]
    return Recorded(ops, received=by_name(received), sent=by_name([*passed, *chosen]))
