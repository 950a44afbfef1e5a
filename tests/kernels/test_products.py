import ctypes
import mmap

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri_kernels.common.layout import padded, zeros
from colibri_kernels.cpu import steps
from colibri_kernels.quant.encodings import ENCODINGS, INT3_LEVELS
from tests.kernels.helpers import encode, fitted, matrix, multiply, pad, run, same_bits
from tests.support.containers import FP8, INTEGERS, quantise
from tests.support.small_floats import FP8_FORMS, quantise_fp8

QUANTISED = [name for name, encoding in ENCODINGS.items() if encoding.quantised and name not in FP8_FORMS]
shapes = st.tuples(st.integers(1, 140), st.integers(1, 400))
randoms = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def groups_of(values):
    return pad(values)[: len(values)].reshape(len(values), -1, 32)


@pytest.mark.parametrize("encoding", ENCODINGS)
@given(shape=shapes, tokens=st.integers(1, 140), random=randoms)
def test_a_token_has_the_same_bits_alone_and_in_a_batch(pool, encoding, shape, tokens, random):
    shape = fitted(encoding, shape)
    stored = encode(pool, encoding, random.standard_normal(shape))
    x = random.standard_normal((tokens, shape[1]), np.float32)
    token = random.integers(tokens)
    batch = multiply(pool, encoding, stored, shape, x)
    assert same_bits(batch[token], multiply(pool, encoding, stored, shape, x[token : token + 1])[0])
    assert not batch[:, shape[0] :].any()


@pytest.mark.parametrize("encoding", ["f32", "f16", "bf16", *FP8_FORMS])
@given(shape=shapes, tokens=st.integers(1, 9), random=randoms)
def test_float_products_match_float64(pool, encoding, shape, tokens, random):
    stored = encode(pool, encoding, random.standard_normal(shape))
    x = random.standard_normal((tokens, shape[1]), np.float32)
    expected = x.astype(np.float64) @ ENCODINGS[encoding].decode(stored, shape).T
    np.testing.assert_allclose(multiply(pool, encoding, stored, shape, x)[:, : shape[0]], expected, atol=4e-5)


@pytest.mark.parametrize("encoding", ["f32", "f16", "bf16"])
@given(shape=shapes, random=randoms)
def test_transposed_floats_give_the_same_bits(pool, encoding, shape, random):
    values = random.standard_normal(shape)
    x = random.standard_normal((3, shape[1]), np.float32)
    names = (encoding, f"{encoding}-transposed-v1")
    assert same_bits(*(multiply(pool, name, encode(pool, name, values), shape, x) for name in names))


@pytest.mark.parametrize("encoding", QUANTISED)
@given(shape=shapes, tokens=st.integers(1, 9), random=randoms, extreme=st.booleans())
def test_quantised_products_are_exact_over_int8_activations(pool, encoding, shape, tokens, random, extreme):
    shape = fitted(encoding, shape)
    weights = random.standard_normal(shape)
    x = random.standard_normal((tokens, shape[1]), np.float32)
    if extreme:  # every code at its limit, where narrow sums would saturate
        weights = np.where(weights > -2, -0.99, 1)
        x = np.sign(x[:, :1]) * np.ones_like(x)
    stored = encode(pool, encoding, weights)
    groups = groups_of(x)
    peaks = np.abs(groups).max(axis=2, keepdims=True)
    rounded = (np.rint(groups * (127 / peaks)) * (peaks / 127)).reshape(tokens, -1)[:, : shape[1]]
    expected = rounded.astype(np.float64) @ ENCODINGS[encoding].decode(stored, shape).T
    np.testing.assert_allclose(
        multiply(pool, encoding, stored, shape, x)[:, : shape[0]],
        expected,
        1e-6,
        max(4e-5, 1e-6 * np.abs(expected).max()),
    )


@given(shape=shapes, size=st.sampled_from([0, 0.02, 1, 1e4]), random=randoms)
def test_int8_stays_within_half_a_step(pool, shape, size, random):
    weights = (random.standard_normal(shape) * size).astype(np.float32)
    errors = np.abs(groups_of(ENCODINGS["int8-tile-v1"].decode(encode(pool, "int8-tile-v1", weights), shape) - weights))
    step = np.abs(groups_of(weights)).max(axis=2, keepdims=True) / 127
    assert (errors <= step * 0.5 * 1.01 + 2**-25 * 127).all()


@pytest.mark.parametrize(("encoding", "levels"), [("int4-tile-v1", range(-8, 8)), ("int3-tile-v1", INT3_LEVELS)])
@given(shape=shapes, size=st.sampled_from([0, 0.02, 1, 1e4]), spread=st.sampled_from([0, 2]), random=randoms)
def test_a_searched_scale_is_never_worse_than_the_largest_weights(pool, encoding, levels, shape, size, spread, random):
    weights = pad(random.standard_normal(shape) * size)
    importance = random.lognormal(0, spread, weights.shape[1]).astype(np.float32)
    stored = zeros(ENCODINGS[encoding].nbytes(shape), np.uint8)
    run(pool, steps.encode, encoding, weights, importance, stored)
    groups = groups_of(weights).astype(np.float64)
    peaks = np.take_along_axis(groups, np.abs(groups).argmax(axis=2, keepdims=True), axis=2)
    plain = np.abs(groups[..., None] - peaks[..., None] / levels[0] * np.array(levels)).min(axis=3)
    errors = groups_of(ENCODINGS[encoding].decode(stored, weights.shape)) - groups
    ours, theirs = (np.sqrt((x**2 * importance.reshape(-1, 32)).sum(axis=2)) for x in (errors, plain))
    # The scale is then rounded to float16.
    slack = (np.abs(peaks[..., 0]) * 2**-10 + 2**-24 * -levels[0]) * np.sqrt(importance.reshape(-1, 32).sum(axis=1))
    assert (ours <= theirs + slack).all()
    assert size == 0 or np.prod(shape) < 3000 or shape[1] < 32 or (ours**2).sum() < 0.95 * (theirs**2).sum()


@pytest.mark.parametrize("encoding", [*INTEGERS, *FP8_FORMS])
@given(shape=shapes, random=randoms)
def test_a_published_layout_decodes_to_what_was_written(encoding, shape, random):
    codes, scales, values = (quantise if encoding in INTEGERS else quantise_fp8)(
        random.standard_normal(shape), encoding
    )
    stored = np.frombuffer(codes.tobytes() + scales.tobytes(), np.uint8)
    assert (len(stored), scales.nbytes) == (ENCODINGS[encoding].nbytes(shape), ENCODINGS[encoding].scale_bytes(shape))
    assert same_bits(ENCODINGS[encoding].decode(stored, shape), values)


@pytest.mark.parametrize(
    ("encoding", "codes", "values"),
    [
        ("int8-row-v1", [0x80, 0x7F, 0xFF], [-128, 127, -1]),
        ("int4-row-v1", [0xF0, 0x09], [-8, 7, 1]),
        ("int2-row-v1", [0b11100100], [-2, -1, 0, 1]),
        ("int3-g64-v1", [0b11100100, *bytes(15), 0b1010, *bytes(7)], [-4, 1, -2, 3]),
        (FP8, [0x7E, 0x01, 0xB8, 0x08], [448, 2**-9, -1, 2**-6]),
    ],
)
def test_known_bytes(pool, encoding, codes, values):
    stored = np.frombuffer(bytes(codes) + np.float32(0.5).tobytes(), np.uint8)
    out = zeros((1, 32))
    run(pool, steps.embed, matrix(encoding, stored, (1, len(values))), np.array([0]), 2.0, out)
    assert out[0, : len(values)].tolist() == values


def reference_values(encoding, stored, shape):
    if encoding.kernels == "q2_0":  # which is newer than the package: a float16, and then 2-bit codes in order
        blocks = stored.reshape(-1, 18)
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
        return (blocks[:, :2].copy().view(np.float16) * (bits[:, ::2] + 2 * bits[:, 1::2] - 1)).reshape(shape)
    return gguf.dequantize(stored.reshape(shape[0], -1), gguf.GGMLQuantizationType(encoding.gguf_type))


@pytest.mark.parametrize("encoding", [name for name, each in ENCODINGS.items() if each.block and each.gguf_type])
@given(shape=shapes, random=randoms)
def test_any_gguf_block_has_the_values_that_the_gguf_package_gives_it(pool, encoding, shape, random):
    shape = fitted(encoding, shape)
    stored = random.integers(256, size=ENCODINGS[encoding].nbytes(shape), dtype=np.uint8)
    out = zeros(shape)
    run(pool, steps.embed, matrix(encoding, stored, shape), np.arange(shape[0]), 1.0, out)
    with np.errstate(all="ignore"):
        expected = reference_values(ENCODINGS[encoding], stored, shape)
        np.testing.assert_array_equal(ENCODINGS[encoding].decode(stored, shape), expected)
    np.testing.assert_array_equal(out, expected)


def test_the_int3_tile_layout_is_fixed(pool):
    weights = np.full((32, 32), -127.0)
    weights[17, 13], weights[17, 22] = 54, -21  # codes 6 and 3
    tile = encode(pool, "int3-tile-v1", weights)
    expected = np.zeros(384, np.uint8)
    expected[17 * 4 + 1], expected[256 + 17 * 4 + 1], expected[128 + 17 * 4 + 2] = 2 << 6, 1 << 5, 3 << 4
    assert (tile[:384] == expected)[np.arange(384) // 4 % 32 == 17].all()
    assert tile[384:].view(np.float16)[17] == 1


def test_the_int4_tile_layout_is_fixed(pool):
    weights = np.zeros((32, 32))
    weights[17, 0], weights[17, 13] = -4.0, 1.5
    tile = encode(pool, "int4-tile-v1", weights)
    expected = np.full(576, 0x88, np.uint8)
    expected[17 * 4], expected[128 + 17 * 4 + 1] = 0x80, 0xB8
    assert (tile[:512] == expected[:512]).all()
    assert tile[512:].view(np.float16).tolist() == [0.5 if row == 17 else 0 for row in range(32)]


@pytest.mark.parametrize("encoding", ENCODINGS)
@given(shape=shapes, random=randoms)
def test_an_embedding_is_the_decoded_row(pool, encoding, shape, random):
    shape = fitted(encoding, shape)
    stored = encode(pool, encoding, random.standard_normal(shape))
    ids = random.integers(shape[0], size=5)
    out = zeros((5, padded(shape[1])))
    run(pool, steps.embed, matrix(encoding, stored, shape), ids, 2.0, out)
    assert (out == pad(2 * ENCODINGS[encoding].decode(stored, shape))[ids]).all()


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("shape", [(1, 1), (5, 17), (33, 47), (3, 128), (7, 130)])
def test_arbitrary_bytes_at_the_end_of_a_mapping_are_safe(pool, encoding, shape):
    shape = fitted(encoding, shape)
    memory = np.frombuffer(mmap.mmap(-1, 9 * mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory[-mmap.PAGESIZE :].ctypes.data), mmap.PAGESIZE, 0) == 0
    stored = memory[: -mmap.PAGESIZE][-ENCODINGS[encoding].nbytes(shape) :]
    stored[:] = np.random.default_rng(0).integers(256, size=len(stored))
    x = np.ones((5, shape[1]), np.float32)
    batch = multiply(pool, encoding, stored, shape, x)
    np.testing.assert_array_equal(batch[0], batch[4])
