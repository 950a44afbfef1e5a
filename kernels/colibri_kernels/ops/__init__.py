"""The op list: what a forward pass computes, with shapes, and with no address or device.

Layers record ops over buffers. A back end lowers the list once for each batch shape: see `cpu/lowering.py` and
`cuda/lowering.py`. The ops are in `dense`, `attention`, `sparse`, `compressed`, `recurrent`, `streams`,
`block_residuals`, `mixture` and `encoder`. This folder imports only `common`.
"""

from colibri_kernels.ops.op_list import OpList
from colibri_kernels.ops.operands import GELU_TANH, SILU, Activation, Buffer, Table, Weight

__all__ = ["GELU_TANH", "SILU", "Activation", "Buffer", "OpList", "Table", "Weight"]
