"""Getting rows of a table that stays on disk. The daemon reads and checks them, and we decode them."""

import numpy as np

from colibri_kernels.common.layout import Floats2D, Ints1D, padded, zeros
from colibri_kernels.cpu import steps
from colibri_kernels.cpu.pool import Pool
from colibri_kernels.cpu.program import Program
from colibri_kernels.ops import Table
from colibri_kernels.quant.encodings import encoding_named
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection

_UNIT_SCALE = np.ones(1, np.float32)  # for FP8, whose kernels look for one


def read_rows(connection: Connection, pool: Pool, table: Table, rows: Ints1D, scale: float) -> Floats2D:
    distinct, places = np.unique(rows, return_inverse=True)
    row_bytes, *_ = encoding_named(table.encoding).part_bytes((1, table.columns))
    stored = zeros((len(distinct), row_bytes), np.uint8)
    for start in range(0, len(distinct), protocol.MAX_TABLE_ROWS):
        part = slice(start, start + protocol.MAX_TABLE_ROWS)
        response = connection.ask(protocol.ReadRows(table.name, distinct[part].tolist()), protocol.Rows)
        stored[part] = np.frombuffer(response.data, np.uint8).reshape(-1, row_bytes)
    matrix = steps.Matrix(table.encoding, stored.ctypes.data, len(distinct), table.columns, _UNIT_SCALE.ctypes.data)
    values = zeros((len(rows), padded(table.columns)))
    decoding = Program()
    steps.embed(decoding, matrix, places, scale, values)
    pool.run(decoding)
    return values[:, : table.columns]
