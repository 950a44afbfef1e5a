"""GGUF's quantisation types, in the terms of `blocks.py`."""

from colibri_kernels.quant.blocks import (
    Grid,
    PackedInt,
    QuantFormat,
    Scale,
    fixed,
    half,
    in_words,
    packed,
    signed_bytes,
    six_bits,
    striped,
)

E2M1_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FIRST_HALF = Scale(half(0))
_ADDED_MINIMUM = Scale(half(2), gain=-1)
_K_SCALES = (Scale(half(0), six_bits(4, 0)), Scale(half(2), six_bits(8, 4)))
_SEVEN_BITS_APART = (0, 7, 14, 21)
_THREE_BITS_APART = (0, 3, 6, 9)


def _iq(
    nbytes: int, sub_block: int, grid: Grid, scales: PackedInt, gain: float, factor: PackedInt | None = None
) -> QuantFormat:
    return QuantFormat(256, nbytes, sub_block, grid, Scale(factor or half(0), scales, gain=gain, offset=0.5))


# Each type's name and number, and then: a block's columns and bytes, a sub-block's columns, codes, scale and minimum.
GGUF_TYPES = {
    ("q2_0", 42): QuantFormat(64, 18, 32, packed(striped(2, 1, 2), bias=1), _FIRST_HALF),
    ("q4_0", 2): QuantFormat(32, 18, 32, packed(striped(2, 16, 4), bias=8), _FIRST_HALF),
    ("q4_1", 3): QuantFormat(32, 20, 32, packed(striped(4, 16, 4)), _FIRST_HALF, _ADDED_MINIMUM),
    ("q5_0", 6): QuantFormat(32, 22, 32, packed(striped(6, 16, 4), striped(2, 1, 1), bias=16), _FIRST_HALF),
    ("q5_1", 7): QuantFormat(32, 24, 32, packed(striped(8, 16, 4), striped(4, 1, 1)), _FIRST_HALF, _ADDED_MINIMUM),
    ("q8_0", 8): QuantFormat(32, 34, 32, signed_bytes(2), _FIRST_HALF),
    ("q2_k", 10): QuantFormat(
        columns=256,
        nbytes=84,
        sub_block=16,
        code=packed(striped(16, 32, 2)),
        scale=Scale(half(80), packed(in_words(0, 1, [0], 4))),
        minimum=Scale(half(82), packed(in_words(0, 1, [4], 4))),
    ),
    ("q3_k", 11): QuantFormat(
        columns=256,
        nbytes=110,
        sub_block=16,
        code=packed(striped(32, 32, 2), striped(0, 32, 1), bias=4),
        scale=Scale(half(108), packed(striped(96, 8, 4), striped(104, 4, 2), bias=32)),
    ),
    ("q4_k", 12): QuantFormat(256, 144, 32, packed(striped(16, 32, 4)), *_K_SCALES),
    ("q5_k", 13): QuantFormat(256, 176, 32, packed(striped(48, 32, 4), striped(16, 32, 1)), *_K_SCALES),
    ("q6_k", 14): QuantFormat(
        columns=256,
        nbytes=210,
        sub_block=16,
        code=packed(striped(0, 64, 4), striped(128, 32, 2), bias=32),
        scale=Scale(half(208), signed_bytes(192)),
    ),
    ("iq1_s", 19): _iq(
        nbytes=50,
        sub_block=32,
        grid=Grid(
            "IQ1_S",
            indices=packed(striped(2, 1, 8), in_words(34, 2, _THREE_BITS_APART, 3)),
            signs=packed(in_words(34, 2, [15] * 4, 1)),
        ),
        scales=packed(in_words(34, 2, [12], 3)),
        gain=1 / 4,
    ),
    ("iq1_m", 29): _iq(
        nbytes=56,
        sub_block=16,
        grid=Grid(
            "IQ1_S",
            indices=packed(striped(0, 1, 8), in_words(32, 1, [0, 4], 3)),
            signs=packed(in_words(32, 1, [3, 7], 1)),
        ),
        scales=packed(in_words(48, 2, _THREE_BITS_APART, 3)),
        gain=1 / 4,
        factor=packed(*(fixed(byte, 4, 4) for byte in (49, 51, 53, 55))),
    ),
    ("iq2_xxs", 16): _iq(
        nbytes=66,
        sub_block=32,
        grid=Grid(
            "IQ2_XXS",
            indices=packed(in_words(2, 8, [0, 8, 16, 24], 8)),
            signs=packed(in_words(6, 8, _SEVEN_BITS_APART, 7)),
        ),
        scales=packed(in_words(6, 8, [28], 4)),
        gain=1 / 4,
    ),
    ("iq2_xs", 17): _iq(
        nbytes=74,
        sub_block=16,
        grid=Grid(
            "IQ2_XS",
            indices=packed(in_words(2, 2, [0], 8), in_words(2, 2, [8], 1)),
            signs=packed(in_words(2, 2, [9], 7)),
        ),
        scales=packed(striped(66, 1, 4)),
        gain=1 / 4,
    ),
    ("iq2_s", 22): _iq(
        nbytes=82,
        sub_block=16,
        grid=Grid("IQ2_S", indices=packed(striped(2, 1, 8), striped(66, 1, 2)), signs=packed(striped(34, 1, 8))),
        scales=packed(striped(74, 1, 4)),
        gain=1 / 4,
    ),
    ("iq3_xxs", 18): _iq(
        nbytes=98,
        sub_block=32,
        grid=Grid("IQ3_XXS", indices=packed(striped(2, 1, 8)), signs=packed(in_words(66, 4, _SEVEN_BITS_APART, 7))),
        scales=packed(in_words(66, 4, [28], 4)),
        gain=1 / 2,
    ),
    ("iq3_s", 21): _iq(
        nbytes=110,
        sub_block=32,
        grid=Grid("IQ3_S", indices=packed(striped(2, 1, 8), striped(66, 1, 1)), signs=packed(striped(74, 1, 8))),
        scales=packed(striped(106, 1, 4)),
        gain=2,
    ),
    ("iq4_nl", 20): QuantFormat(32, 18, 32, packed(striped(2, 16, 4), table=_IQ4), _FIRST_HALF),
    ("iq4_xs", 23): QuantFormat(
        columns=256,
        nbytes=136,
        sub_block=32,
        code=packed(striped(8, 16, 4), table=_IQ4),
        scale=Scale(half(0), packed(striped(4, 1, 4), striped(2, 1, 2), bias=32)),
    ),
    ("mxfp4", 39): QuantFormat(
        columns=32,
        nbytes=17,
        sub_block=32,
        code=packed(striped(1, 16, 4), table=E2M1_DOUBLED),
        scale=Scale(packed(fixed(0, 0, 8)), float_type="halved_e8m0"),
    ),
    ("nvfp4", 40): QuantFormat(
        columns=64,
        nbytes=36,
        sub_block=16,
        code=packed(striped(4, 8, 4), table=E2M1_DOUBLED),
        scale=Scale(packed(striped(0, 1, 8)), float_type="ue4m3", gain=1 / 2),
        has_tensor_scale=True,
    ),
}
