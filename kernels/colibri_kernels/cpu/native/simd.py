"""The SIMD intrinsics. Each rounds exactly as IEEE 754 says, and nothing is fused unless it is `fma`.

Those that differ between instruction sets are only declared here; `targets.py` defines them.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils
from numba.extending import overload

from colibri_kernels.common.layout import LANES
from colibri_kernels.cpu.native.language import (
    F32,
    I8,
    I16,
    I32,
    I64,
    OPTIONS,
    Bytes,
    Floats,
    Ints,
    numba_type,
    primitive,
)

Builder: TypeAlias = ir.IRBuilder
HALVES = ir.VectorType(I16, LANES)
REGISTERS = 16  # the longest list of vectors


def call(builder: Builder, name: str, result: ir.Type, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def pointer(builder: Builder, address: int, element: ir.Type) -> Any:
    return builder.inttoptr(address, element.as_pointer())


def pick_lanes(builder: Builder, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def repeated(builder: Builder, scalar: Any) -> Any:
    empty = ir.VectorType(scalar.type, LANES)(None)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, Ints.llvm(None))


def first_lanes(builder: Builder, count: int) -> Any:
    return builder.icmp_signed("<", Ints.llvm(list(range(LANES))), repeated(builder, builder.trunc(count, I32)))


def _read(builder: Builder, address: int, count: int, vector: ir.VectorType) -> Any:
    return call(builder, f"simd.read_{vector.element.intrinsic_name}", vector, pointer(builder, address, vector), count)


def _write(builder: Builder, address: int, count: int, value: Any) -> None:
    name = f"simd.write_{value.type.element.intrinsic_name}"
    call(builder, name, ir.VoidType(), pointer(builder, address, value.type), count, value)


def _fold(builder: Builder, x: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Lane i with lane i + 8, then i + 4, i + 2 and i + 1."""
    while x.type.count > 1:
        half = x.type.count // 2
        x = combine(pick_lanes(builder, x, x, range(half)), pick_lanes(builder, x, x, range(half, 2 * half)))
    return builder.extract_element(x, I32(0))


def _maximum(builder: Builder, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def widen(builder: Builder, float_type: str, bits: Any) -> Any:
    """From the bits of a float in each lane to its value, as `quant/float_types.py` defines it."""
    ints = Ints.llvm
    match float_type:
        case "bf16":
            return builder.bitcast(builder.shl(bits, ints(16)), Floats.llvm)
        case "f16":
            return call(builder, "simd.from_halves", Floats.llvm, builder.trunc(bits, HALVES))
        case "e4m3":
            moved = builder.shl(builder.add(bits, builder.and_(bits, ints(128))), ints(7))  # the sign goes one further
            return builder.fmul(widen(builder, "f16", moved), Floats.llvm(256.0))
        case "ue4m3":
            is_nan = builder.icmp_signed("==", bits, ints(127))
            return widen(builder, "e4m3", builder.select(is_nan, ints(0), builder.and_(bits, ints(127))))
        case "e8m0":
            is_subnormal = builder.icmp_signed("==", bits, ints(0))
            return builder.bitcast(
                builder.select(is_subnormal, ints(1 << 22), builder.shl(bits, ints(23))), Floats.llvm
            )
        case "halved_e8m0":
            normal = builder.shl(builder.sub(bits, ints(1)), ints(23))
            subnormal = builder.shl(builder.add(bits, ints(1)), ints(21))
            is_subnormal = builder.icmp_signed("<", bits, ints(2))
            return builder.bitcast(builder.select(is_subnormal, subnormal, normal), Floats.llvm)
    raise ValueError(float_type)


# Memory. Only the first `count` lanes are touched; the others read as 0.


@primitive
def read_f32(builder: Builder, address: int, count: int) -> Floats:
    return _read(builder, address, count, Floats.llvm)


@primitive
def read_f16(builder: Builder, address: int, count: int) -> Floats:
    return call(builder, "simd.from_halves", Floats.llvm, _read(builder, address, count, HALVES))


@primitive
def read_bf16(builder: Builder, address: int, count: int) -> Floats:
    bits = builder.zext(_read(builder, address, count, HALVES), Ints.llvm)
    return builder.bitcast(builder.shl(bits, Ints.llvm(16)), Floats.llvm)


@primitive
def read_e4m3(builder: Builder, address: int, count: int) -> Floats:
    """As a float16 with a smaller exponent, subnormals too. The two NaNs read as 480."""
    bits = builder.shl(builder.sext(_read(builder, address, count, ir.VectorType(I8, LANES)), HALVES), HALVES(7))
    halves = builder.and_(bits, HALVES(~0x4000))
    return builder.fmul(call(builder, "simd.from_halves", Floats.llvm, halves), Floats.llvm(256.0))


@primitive
def read_i8(builder: Builder, address: int) -> Ints:
    return builder.sext(builder.load(pointer(builder, address, ir.VectorType(I8, LANES)), align=1), Ints.llvm)


@primitive
def read_i32(builder: Builder, address: int) -> Ints:
    return builder.load(pointer(builder, address, Ints.llvm), align=1)


@primitive
def write_i32(builder: Builder, address: int, x: Ints) -> None:
    builder.store(x, pointer(builder, address, Ints.llvm), align=1)


@primitive
def write_f32(builder: Builder, address: int, count: int, x: Floats) -> None:
    _write(builder, address, count, x)


@primitive
def write_f16(builder: Builder, address: int, count: int, x: Floats) -> None:
    """Saturates at the largest finite value."""
    x = _maximum(builder, x, Floats.llvm(-65504.0))
    x = builder.select(builder.fcmp_ordered("<", x, Floats.llvm(65504.0)), x, Floats.llvm(65504.0))
    _write(builder, address, count, call(builder, "simd.to_halves", HALVES, x))


@primitive
def write_i8(builder: Builder, address: int, count: int, x: Ints) -> None:
    _write(builder, address, count, builder.trunc(x, ir.VectorType(I8, LANES)))


@primitive
def read_bytes(builder: Builder, address: int) -> Bytes:
    return builder.load(pointer(builder, address, Bytes.llvm), align=1)


@primitive
def write_bytes(builder: Builder, address: int, x: Bytes) -> None:
    builder.store(x, pointer(builder, address, Bytes.llvm), align=1)


@primitive
def repeat_f32(builder: Builder, address: int) -> Floats:
    return repeated(builder, builder.load(pointer(builder, address, F32), align=1))


@primitive
def repeat_f16(builder: Builder, address: int) -> Floats:
    halves = repeated(builder, builder.load(pointer(builder, address, I16), align=1))
    return call(builder, "simd.from_halves", Floats.llvm, halves)


@primitive
def repeat_bf16(builder: Builder, address: int) -> Floats:
    bits = builder.zext(builder.load(pointer(builder, address, I16), align=1), I32)
    return repeated(builder, builder.bitcast(builder.shl(bits, I32(16)), F32))


@primitive
def repeat_e8m0(builder: Builder, address: int) -> Floats:
    return widen(builder, "e8m0", repeated(builder, builder.zext(builder.load(pointer(builder, address, I8)), I32)))


@primitive
def repeat_i32(builder: Builder, address: int) -> Ints:
    return repeated(builder, builder.load(pointer(builder, address, I32), align=1))


# How far ahead a stream of weights is prefetched: what one core reads while memory answers.
PREFETCH_BYTES = 2304


def emit_prefetch(builder: Builder, address: int) -> None:
    """Into the L2 cache. On Zen 4, prefetching into L1 measures slower than not prefetching at all."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer(builder, address, I8), I32(0), I32(2), I32(1))


prefetch = primitive(emit_prefetch)


@primitive
def float_registers(builder: Builder) -> list[Floats]:
    return cgutils.alloca_once(builder, Floats.llvm, size=REGISTERS)


@primitive
def int_registers(builder: Builder) -> list[Ints]:
    return cgutils.alloca_once(builder, Ints.llvm, size=REGISTERS)


# Floats


def _define_operator(symbol: Any, instruction: str) -> None:
    @primitive
    def operation(builder: Builder, a: Floats, b: Floats) -> Floats:
        return getattr(builder, instruction)(a, b)

    def apply(a: Any, b: Any) -> Any:
        return operation(a, b)

    def choose(a: Any, b: Any) -> Any:
        return apply if a == b == numba_type(Floats) else None

    overload(symbol, jit_options=OPTIONS)(choose)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@primitive
def splat(builder: Builder, x: float) -> Floats:
    return repeated(builder, x)


@primitive
def fma(builder: Builder, a: Floats, b: Floats, c: Floats) -> Floats:
    return call(builder, f"llvm.fma.v{LANES}f32", Floats.llvm, a, b, c)


@primitive
def square_root(builder: Builder, x: Floats) -> Floats:
    return call(builder, f"llvm.sqrt.v{LANES}f32", Floats.llvm, x)


@primitive
def absolute(builder: Builder, x: Floats) -> Floats:
    return call(builder, f"llvm.fabs.v{LANES}f32", Floats.llvm, x)


@primitive
def maximum(builder: Builder, a: Floats, b: Floats) -> Floats:
    return _maximum(builder, a, b)


@primitive
def where_less(builder: Builder, a: Floats, b: Floats, then: Floats, otherwise: Floats) -> Floats:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@primitive
def keep_first(builder: Builder, x: Floats, count: int, filler: Floats) -> Floats:
    return builder.select(first_lanes(builder, count), x, filler)


@primitive
def alternate_lanes(builder: Builder, first: Floats, second: Floats, is_odd: int) -> Floats:
    """The even lanes of two vectors, or the odd ones."""
    even, odd = (pick_lanes(builder, first, second, range(start, 2 * LANES, 2)) for start in (0, 1))
    return builder.select(builder.icmp_signed("!=", is_odd, I64(0)), odd, even)


@primitive
def lane(builder: Builder, x: Floats, index: int) -> float:
    return builder.extract_element(x, index)


@primitive
def lane_sum(builder: Builder, x: Floats) -> float:
    return _fold(builder, x, builder.fadd)


@primitive
def lane_max(builder: Builder, x: Floats) -> float:
    return _fold(builder, x, lambda a, b: _maximum(builder, a, b))


# Integers

# Adding this leaves a small number's nearest integer, ties to even, in the low bits of the sum.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000


@primitive
def round_to_int(builder: Builder, x: Floats) -> Ints:
    """Exact below 2^22 in magnitude, and defined for any bits."""
    return builder.sub(builder.bitcast(builder.fadd(x, Floats.llvm(_ROUNDER)), Ints.llvm), Ints.llvm(_ROUNDER_BITS))


@primitive
def to_floats(builder: Builder, x: Ints) -> Floats:
    return builder.sitofp(x, Floats.llvm)


@primitive
def power_of_two(builder: Builder, exponent: Ints) -> Floats:
    return builder.bitcast(builder.shl(builder.add(exponent, Ints.llvm(127)), Ints.llvm(23)), Floats.llvm)


@primitive
def integer_sum(builder: Builder, x: Ints) -> int:
    return builder.sext(_fold(builder, x, builder.add), I64)


@primitive
def repeat_int(builder: Builder, x: int) -> Ints:
    return repeated(builder, builder.trunc(x, I32))


@primitive
def subtract(builder: Builder, a: Ints, b: Ints) -> Ints:
    return builder.sub(a, b)


@primitive
def times(builder: Builder, x: Ints, factor: int) -> Ints:
    return builder.mul(x, repeated(builder, builder.trunc(factor, I32)))


@primitive
def in_order(builder: Builder, sums: Ints) -> Ints:
    """These are computed in the order that they are written in.

    LLVM would finish one sum before it begins the next, and keep what they share on the stack meanwhile.
    """
    return call(builder, "simd.in_order", Ints.llvm, sums)


def integer_dot(weights: str) -> tuple[Callable[..., Ints], Callable[..., Ints], Callable[..., Ints]]:
    """The exact dot products of one group, for "unsigned" weights, which are below 128, or signed "byte" weights.

    `begin(offset)`, some steps of `add(sums, weights, activations)`, then `end(sums, offset)`. Each lane takes four
    weights and four activations a step. What the sums hold in between is the back end's business.

    Unsigned products are added to `offset`, and their sums over two of a lane's columns must fit 16 bits. Signed ones
    are added to nothing, and `offset` is -8 times the sum of their activations.
    """

    @primitive
    def begin(builder: Builder, offset: Ints) -> Ints:
        return call(builder, f"simd.{weights}_begin", Ints.llvm, offset)

    @primitive
    def add(builder: Builder, sums: Ints, codes: Bytes, activations: Ints) -> Ints:
        return call(builder, f"simd.{weights}_add", Ints.llvm, sums, codes, builder.bitcast(activations, Bytes.llvm))

    @primitive
    def end(builder: Builder, sums: Ints, offset: Ints) -> Ints:
        return call(builder, f"simd.{weights}_end", Ints.llvm, sums, offset)

    return begin, add, end
