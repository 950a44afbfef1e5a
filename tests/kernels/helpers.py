"""Run one operation on NumPy arrays."""

import ml_dtypes
import numpy as np

from colibri_kernels import ops
from colibri_kernels.encodings import ENCODINGS
from colibri_kernels.layout import activation_width, padded, zeros
from colibri_kernels.program import Program
from tests.support.containers import quantise

FLOAT_TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


def run(pool, operation, *arguments):
    program = Program()
    operation(program, *arguments)
    pool.run(program)


def pad(values):
    return np.pad(values.astype(np.float32), [(0, padded(size) - size) for size in values.shape])


def encode(pool, encoding, values):
    if encoding in FLOAT_TYPES:
        # One byte in, as in a file whose tensors aren't aligned.
        return np.frombuffer(b"\0" + values.astype(FLOAT_TYPES[encoding]).tobytes(), np.uint8, offset=1)
    if "tile" not in encoding:
        codes, scales, _ = quantise(values, encoding)
        return np.frombuffer(b"\0" + codes.tobytes() + scales.tobytes(), np.uint8, offset=1)
    stored = zeros(ENCODINGS[encoding].nbytes(values.shape), np.uint8)
    run(pool, ops.encode, encoding, pad(values), stored)
    return stored


def matrix(encoding, stored, shape):
    scales_at = len(stored) - ENCODINGS[encoding].scale_bytes(shape)
    return ops.Matrix(encoding, stored.ctypes.data, *shape, stored.ctypes.data + scales_at)


def activations(pool, x):
    tokens, columns = x.shape
    rows = zeros((tokens, activation_width(columns)))
    rows[:, :columns] = x
    run(pool, ops.quantize, rows, columns)
    return rows


def multiply(pool, encoding, stored, shape, x):
    out = np.full((len(x), padded(shape[0])), np.nan, np.float32)
    run(pool, ops.linear, [matrix(encoding, stored, shape)], activations(pool, x), out)
    return out


def same_bits(a, b):
    return a.shape == b.shape and a.tobytes() == b.tobytes()
