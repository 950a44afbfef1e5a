"""Run one operation on NumPy arrays."""

from itertools import accumulate

import ml_dtypes
import numpy as np

from colibri_kernels.common.layout import activation_width, ceil_div, padded, zeros
from colibri_kernels.cpu import steps
from colibri_kernels.cpu.program import Program
from colibri_kernels.quant.encodings import ENCODINGS
from tests.support.containers import quantise
from tests.support.small_floats import FP8_FORMS, quantise_fp8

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


def _set_bits(blocks, parts, values):
    for byte, lowest, width in parts:
        field = (values & 2**width - 1) << lowest
        mask = 2**width - 1 << lowest
        for more in range(ceil_div(lowest + width, 8)):
            blocks[:, byte + more] = blocks[:, byte + more] & (~mask >> 8 * more & 255) | field >> 8 * more & 255
        values = values >> width


def _small_factors(float_type, random, count):
    if float_type == "f16":
        return (random.standard_normal(count) / 4096).astype(np.float16).view(np.uint16).astype(int)
    if float_type == "bf16":
        return (random.standard_normal(count) / 64).astype(ml_dtypes.bfloat16).view(np.uint16).astype(int)
    return random.integers(*((120, 124) if "e8m0" in float_type else (0, 24)), count)


def random_blocks(encoding, values):
    """Only llama.cpp can quantise to most of them. So these are any bits, with finite factors, or else all ones."""
    block = encoding.block
    random = np.random.default_rng(list(values.tobytes()[:8]))
    blocks = random.integers(256, size=(values.size // block.columns, block.nbytes), dtype=np.uint8)
    blocks |= np.uint8(255 * (np.abs(values).min() > 0.9))
    apart = np.zeros((len(blocks), block.bytes_apart), np.uint8)
    for scale in filter(None, (block.scale, block.minimum)):
        for parts in dict.fromkeys(tuple(scale.factor.parts(each)) for each in range(block.sub_blocks)):
            factors = _small_factors(scale.float_type, random, len(blocks))
            _set_bits(apart if block.has_scales_apart else blocks, parts, factors)
    tensor_scale = np.float32(0.7).tobytes() * abs(encoding.tensor_scale_power)
    tensor_scale += np.float32(1.3).tobytes() * encoding.has_denominator
    return np.frombuffer(b"\0" + blocks.tobytes() + apart.tobytes() + tensor_scale, np.uint8, offset=1)


def encode(pool, encoding, values):
    if "transposed" in encoding:
        return encode(pool, encoding.partition("-")[0], values.T)
    if encoding in FLOAT_TYPES:
        # One byte in, as in a file whose tensors aren't aligned.
        return np.frombuffer(b"\0" + values.astype(FLOAT_TYPES[encoding]).tobytes(), np.uint8, offset=1)
    if block_of(encoding):
        return random_blocks(ENCODINGS[encoding], values)
    if "tile" not in encoding:
        codes, scales, _ = (quantise_fp8 if encoding in FP8_FORMS else quantise)(values, encoding)
        return np.frombuffer(b"\0" + codes.tobytes() + scales.tobytes(), np.uint8, offset=1)
    stored = zeros(ENCODINGS[encoding].nbytes(values.shape), np.uint8)
    run(pool, steps.encode, encoding, pad(values), np.ones(padded(values.shape[1]), np.float32), stored)
    return stored


def matrix(encoding, stored, shape):
    start, *apart, _ = accumulate(ENCODINGS[encoding].part_bytes(shape), initial=stored.ctypes.data)
    return steps.Matrix(encoding, start, *shape, *apart)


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
