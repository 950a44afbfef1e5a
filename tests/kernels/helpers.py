"""Run one operation on NumPy arrays."""

import ml_dtypes
import numpy as np

from colibri_kernels.common.layout import activation_width, ceil_div, padded, zeros
from colibri_kernels.cpu import steps
from colibri_kernels.cpu.program import Program
from colibri_kernels.quant.encodings import ENCODINGS
from tests.support.containers import quantise

FLOAT_TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


def run(pool, operation, *arguments):
    program = Program()
    operation(program, *arguments)
    pool.run(program)


def pad(values):
    return np.pad(values.astype(np.float32), [(0, padded(size) - size) for size in values.shape])


def block_of(encoding):
    return ENCODINGS[encoding].block


def fitted(encoding, shape):
    """A row of a GGUF encoding is whole blocks."""
    block = block_of(encoding)
    return (shape[0], ceil_div(shape[1], block.columns) * block.columns) if block else shape


def random_blocks(block, values):
    """Only llama.cpp can quantise to most of them. So these are any bits, with finite factors, or else all ones."""
    random = np.random.default_rng(list(values.tobytes()[:8]))
    blocks = random.integers(256, size=(values.size // block.columns, block.nbytes), dtype=np.uint8)
    blocks |= np.uint8(255 * (np.abs(values).min() > 0.9))
    for scale in filter(None, (block.scale, block.minimum)):
        factors = (random.standard_normal((len(blocks), 1)) / 4096).astype(np.float16).view(np.uint8)
        width = 1 if scale.is_exponent else 2
        blocks[:, scale.factor_at :][:, :width] = factors[:, :1] % 4 + 120 if scale.is_exponent else factors
    return np.frombuffer(b"\0" + blocks.tobytes(), np.uint8, offset=1)


def encode(pool, encoding, values):
    if encoding in FLOAT_TYPES:
        # One byte in, as in a file whose tensors aren't aligned.
        return np.frombuffer(b"\0" + values.astype(FLOAT_TYPES[encoding]).tobytes(), np.uint8, offset=1)
    block = block_of(encoding)
    if block:
        return random_blocks(block, values)
    if "tile" not in encoding:
        codes, scales, _ = quantise(values, encoding)
        return np.frombuffer(b"\0" + codes.tobytes() + scales.tobytes(), np.uint8, offset=1)
    stored = zeros(ENCODINGS[encoding].nbytes(values.shape), np.uint8)
    run(pool, steps.encode, encoding, pad(values), np.ones(padded(values.shape[1]), np.float32), stored)
    return stored


def matrix(encoding, stored, shape):
    codes, scales, _ = ENCODINGS[encoding].part_bytes(shape)
    start = stored.ctypes.data
    return steps.Matrix(encoding, start, *shape, start + codes, start + codes + scales)


def activations(pool, x):
    tokens, columns = x.shape
    rows = zeros((tokens, activation_width(columns)))
    rows[:, :columns] = x
    run(pool, steps.quantize, rows, columns)
    return rows


def multiply(pool, encoding, stored, shape, x):
    out = np.full((len(x), padded(shape[0])), np.nan, np.float32)
    run(pool, steps.linear, [matrix(encoding, stored, shape)], activations(pool, x), out)
    return out


def same_bits(a, b):
    return a.shape == b.shape and a.tobytes() == b.tobytes()
