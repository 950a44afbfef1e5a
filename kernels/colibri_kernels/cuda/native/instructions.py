"""The GPU's arithmetic, as primitives.

The compiler would fuse a plain `a * b + c` silently, so kernels do all their floating point through these. An
instruction with an explicit rounding is never fused.
"""

from typing import Any

import numpy as np

from colibri_kernels.cuda.native.language import F32, I16, I32, I64, Builder, IntPair, IntQuad, primitive, ptx

ZERO: float = np.float32(0)  # type: ignore[assignment]  # a literal would make its variable a float64
ONE: float = np.float32(1)  # type: ignore[assignment]


def _words(builder: Builder, *values: Any) -> list[Any]:
    return [builder.trunc(value, I32) for value in values]


# Floats


@primitive
def add(builder: Builder, a: float, b: float) -> float:
    return ptx(builder, "add.rn.f32 $0, $1, $2;", [F32], a, b)


@primitive
def subtract(builder: Builder, a: float, b: float) -> float:
    return ptx(builder, "sub.rn.f32 $0, $1, $2;", [F32], a, b)


def emit_multiply(builder: Builder, a: float, b: float) -> float:
    return ptx(builder, "mul.rn.f32 $0, $1, $2;", [F32], a, b)


multiply = primitive(emit_multiply)


def emit_divide(builder: Builder, a: float, b: float) -> float:
    return ptx(builder, "div.rn.f32 $0, $1, $2;", [F32], a, b)


divide = primitive(emit_divide)


@primitive
def fma(builder: Builder, a: float, b: float, c: float) -> float:
    return ptx(builder, "fma.rn.f32 $0, $1, $2, $3;", [F32], a, b, c)


@primitive
def square_root(builder: Builder, x: float) -> float:
    return ptx(builder, "sqrt.rn.f32 $0, $1;", [F32], x)


@primitive
def where_less(builder: Builder, a: float, b: float, then: float, otherwise: float) -> float:
    """As PTX, so that the compiler can't turn it into `max`, which treats a NaN otherwise than the CPU does."""
    assembly = "{ .reg .pred less; setp.lt.f32 less, $1, $2; selp.f32 $0, $3, $4, less; }"
    return ptx(builder, assembly, [F32], a, b, then, otherwise)


@primitive
def to_float(builder: Builder, x: int) -> float:
    return builder.sitofp(builder.trunc(x, I32), F32)


@primitive
def as_float(builder: Builder, bits: int) -> float:
    return builder.bitcast(builder.trunc(bits, I32), F32)


@primitive
def bits_of(builder: Builder, x: float) -> int:
    """As a signed number."""
    return builder.sext(builder.bitcast(x, I32), I64)


def emit_from_half(builder: Builder, bits: int) -> float:
    """Widen the float16 in the low 16 bits."""
    return ptx(builder, "cvt.f32.f16 $0, $1;", [F32], builder.trunc(bits, I16))


from_half = primitive(emit_from_half)


def emit_widen(builder: Builder, float_type: str, bits: Any) -> Any:
    """From the bits of a float, in a 32-bit word, to its value as `quant/float_types.py` defines it."""
    match float_type:
        case "f32":
            return builder.bitcast(bits, F32)
        case "bf16":
            return builder.bitcast(builder.shl(bits, I32(16)), F32)
        case "f16":
            return emit_from_half(builder, bits)
        case "e4m3":
            moved = builder.shl(builder.add(bits, builder.and_(bits, I32(128))), I32(7))  # the sign goes one further
            return emit_multiply(builder, emit_from_half(builder, moved), F32(256))
        case "ue4m3":
            is_nan = builder.icmp_signed("==", bits, I32(127))
            return emit_widen(builder, "e4m3", builder.select(is_nan, I32(0), builder.and_(bits, I32(127))))
        case "e8m0":
            is_subnormal = builder.icmp_signed("==", bits, I32(0))
            return builder.bitcast(builder.select(is_subnormal, I32(1 << 22), builder.shl(bits, I32(23))), F32)
        case "halved_e8m0":
            normal = builder.shl(builder.sub(bits, I32(1)), I32(23))
            subnormal = builder.shl(builder.add(bits, I32(1)), I32(21))
            return builder.bitcast(builder.select(builder.icmp_signed("<", bits, I32(2)), subnormal, normal), F32)
    raise ValueError(float_type)


@primitive
def to_half(builder: Builder, x: float) -> int:
    return builder.zext(ptx(builder, "cvt.rn.f16.f32 $0, $1;", [I16], x), I64)


# Integers


@primitive
def div_mod(builder: Builder, a: int, b: int) -> IntPair:
    """For numbers from 0 to 2^32. Python's operators take 64 bits and either sign, which a GPU is slow at."""
    words = _words(builder, a, b)
    return builder.zext(builder.udiv(*words), I64), builder.zext(builder.urem(*words), I64)


@primitive
def dot4(builder: Builder, a: int, b: int, total: int) -> int:
    """`total` plus the products of four signed bytes."""
    return builder.sext(ptx(builder, "dp4a.s32.s32 $0, $1, $2, $3;", [I32], *_words(builder, a, b, total)), I64)


# Instructions that all 32 threads of a warp must reach together


@primitive
def exchange(builder: Builder, x: int, distance: int) -> int:
    """The 32-bit `x` of the thread whose lane is this one's xor `distance`."""
    assembly = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
    return builder.sext(ptx(builder, assembly, [I32], *_words(builder, x, distance), is_collective=True), I64)


def _mma(builder: Builder, shape: str, factors: str, total: Any, *words: Any) -> Any:
    assembly = f"mma.sync.aligned.{shape}.row.col.s32.s8.s8.s32 {{$0, $1, $2, $3}}, {factors}, {{$4, $4, $4, $4}};"
    sums = ptx(builder, assembly, [I32] * 4, *_words(builder, total, *words), is_collective=True)
    return tuple(builder.sext(each, I64) for each in sums)


@primitive
def mma_16(builder: Builder, a0: int, a1: int, b0: int, total: int) -> IntQuad:
    """On tensor cores: `total` plus the exact products of 16 rows and 8 tokens, over 16 columns of signed bytes."""
    return _mma(builder, "m16n8k16", "{$5, $6}, {$7}", total, a0, a1, b0)


@primitive
def mma_32(builder: Builder, a0: int, a1: int, a2: int, a3: int, b0: int, b1: int, total: int) -> IntQuad:
    """The same over 32 columns."""
    return _mma(builder, "m16n8k32", "{$5, $6, $7, $8}, {$9, $10}", total, a0, a1, a2, a3, b0, b1)
