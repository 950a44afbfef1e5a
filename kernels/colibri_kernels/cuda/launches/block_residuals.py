"""The launches of attention residuals."""

from colibri_kernels.cuda.abi import Launch
from colibri_kernels.cuda.launches.dense import by_column
from colibri_kernels.cuda.launches.products import rows_of
from colibri_kernels.cuda.workspace import Workspace
from colibri_kernels.ops import block_residuals

_LIBRARY = "block_residuals"


def attend(space: Workspace, op: block_residuals.AttendToBlocks) -> list[Launch]:
    arguments = (*rows_of(space, op.blocks), op.used, space.constant(op.query), op.scale, *rows_of(space, op.out))
    return [by_column("attend_to_blocks", op.out.rows, op.out.width, *arguments, library=_LIBRARY)]


def gate_message(space: Workspace, op: block_residuals.GateMessage) -> list[Launch]:
    arguments = (*map(space.address, (op.x, op.message, op.gates)), *rows_of(space, op.out))
    return [by_column("gate_message", op.out.rows, op.out.width, *arguments, library=_LIBRARY)]
