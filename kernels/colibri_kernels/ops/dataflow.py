"""What an op reads and writes, for a back end that spreads a pass over several devices."""

from colibri_kernels.ops import dense
from colibri_kernels.ops.attention import Selection
from colibri_kernels.ops.mixture import Routing
from colibri_kernels.ops.op_list import Op
from colibri_kernels.ops.operands import Buffer, Weight

Operand = Buffer | Routing | Selection


def operands(op: Op) -> list[Operand]:
    """All the scratch that it reads or writes."""
    return [field for field in op if isinstance(field, Operand)]


def inputs(op: Op) -> list[Operand]:
    """The operands whose earlier contents matter. An op overwrites all of its `out`, unless it is a `Copy`."""
    if isinstance(op, dense.Clear):
        return []
    overwritten = None if isinstance(op, dense.Copy) else getattr(op, "out", None)
    return [each for each in operands(op) if each is not overwritten]


def weights(op: Op) -> list[Weight]:
    """Its dense weights."""
    fields = op.weights if isinstance(op, dense.Matmul) else op
    return [field for field in fields if isinstance(field, Weight)]


def has_recurrent_state(op: Op) -> bool:
    return hasattr(op, "state_offset")
