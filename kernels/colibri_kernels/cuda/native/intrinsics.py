"""The GPU's intrinsics. Each is one PTX instruction, with an exact Python version for Numba's simulator.

The compiler would fuse a plain `a * b + c` silently, so kernels do all their floating point through these. An
instruction with an explicit rounding is never fused. Integers are unsigned unless an intrinsic says otherwise.
"""

import ctypes
import inspect
import math
import struct
from collections.abc import Callable
from typing import Any, TypeVar, cast, get_args

import numpy as np
from llvmlite import ir
from numba import cuda, types
from numba.cuda import config

F = TypeVar("F", bound=Callable[..., Any])
Quad = tuple[int, int, int, int]

_REGISTERS = {"l": ir.IntType(64), "r": ir.IntType(32), "f": ir.FloatType()}


def _instruction(assembly: str, results: str, operands: str, is_signed: bool = False) -> Callable[[F], F]:
    """Define an intrinsic. The decorated function is what the simulator runs in its place.

    `results` and `operands` have a letter for each register: `l` is an address, `r` 32 bits and `f` a float.
    """
    constraints = ",".join([*(f"={letter}" for letter in results), *operands])

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        given = [builder.trunc(x, _REGISTERS["r"]) if r == "r" else x for r, x in zip(operands, arguments, strict=True)]
        outputs = [_REGISTERS[letter] for letter in results]
        if len(outputs) > 1:
            kind = ir.LiteralStructType(outputs)
        elif outputs:
            kind = outputs[0]
        else:
            kind = ir.VoidType()
        result = builder.asm(ir.FunctionType(kind, [x.type for x in given]), assembly, constraints, given, not results)
        widen = builder.sext if is_signed else builder.zext
        if len(results) > 1:
            parts = [widen(builder.extract_value(result, x), _REGISTERS["l"]) for x in range(len(results))]
            return context.make_tuple(builder, signature.return_type, parts)
        if results == "r":
            return widen(result, _REGISTERS["l"])
        return result if results else context.get_dummy_value()

    def define(simulated: F) -> F:
        if config.ENABLE_CUDASIM:
            return simulated
        from numba.cuda.extending import intrinsic

        declared = inspect.signature(simulated)
        scalars = {None: types.void, int: types.int64, float: types.float32}
        many = len(get_args(declared.return_annotation))
        result = types.UniTuple(types.int64, many) if many else scalars[declared.return_annotation]
        signature = result(*(scalars[each.annotation] for each in declared.parameters.values()))

        def typer(*_: Any) -> Any:
            return signature, lower

        context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        cast("Any", typer).__signature__ = inspect.Signature([context, *declared.parameters.values()])
        return cast("F", intrinsic(typer))

    return define


def device(function: F) -> F:
    """A function that kernels call. Numba would need a GPU to compile it apart, so it is inlined."""
    return cast("F", cuda.jit(function, device=True, inline="always"))


def _read(form: str, address: int) -> Any:
    size = struct.calcsize(form)
    assert address % size == 0, "a GPU faults on a load that is not aligned"
    return struct.unpack(form, ctypes.string_at(int(address), size))


def _write(form: str, address: int, value: float) -> None:
    ctypes.memmove(int(address), struct.pack(form, value), struct.calcsize(form))


def _single(x: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(x))


def _bytes_of(word: int, form: str) -> tuple[int, ...]:
    return struct.unpack(form, struct.pack("I", int(word) & 0xFFFFFFFF))


# Memory


@_instruction("ld.global.nc.u64 $0, [$1];", "l", "l")
def read_i64(address: int) -> int:
    return _read("q", address)[0]


@_instruction("ld.global.nc.u32 $0, [$1];", "r", "l")
def read_word(address: int) -> int:
    return _read("I", address)[0]


@_instruction("ld.global.nc.v4.u32 {$0, $1, $2, $3}, [$4];", "rrrr", "l")
def read_words(address: int) -> Quad:
    return _read("4I", address)


@_instruction("ld.global.nc.u16 $0, [$1];", "r", "l")
def read_u16(address: int) -> int:
    return _read("H", address)[0]


@_instruction("ld.global.nc.s8 $0, [$1];", "r", "l", is_signed=True)
def read_i8(address: int) -> int:
    return _read("b", address)[0]


@_instruction("ld.global.nc.f32 $0, [$1];", "f", "l")
def read_f32(address: int) -> float:
    return _read("f", address)[0]


@_instruction("st.global.f32 [$0], $1;", "", "lf")
def write_f32(address: int, value: float) -> None:
    _write("f", address, value)


@_instruction("st.global.u32 [$0], $1;", "", "lr")
def write_word(address: int, value: int) -> None:
    _write("I", address, value & 0xFFFFFFFF)


@_instruction("st.global.u8 [$0], $1;", "", "lr")
def write_byte(address: int, value: int) -> None:
    _write("B", address, value & 0xFF)


# Integers


@_instruction("dp4a.s32.s32 $0, $1, $2, $3;", "r", "rrr", is_signed=True)
def dot4(a: int, b: int, total: int) -> int:
    """`total` plus the products of four signed bytes."""
    return int(total) + sum(x * y for x, y in zip(_bytes_of(a, "4b"), _bytes_of(b, "4b"), strict=True))


@_instruction("prmt.b32 $0, $1, $2, $3;", "r", "rrr")
def pick_bytes(a: int, b: int, picks: int) -> int:
    """Each hexadecimal digit of `picks` names one of the eight bytes of a and b."""
    both = _bytes_of(a, "4B") + _bytes_of(b, "4B")
    return sum(both[picks >> 4 * place & 7] << 8 * place for place in range(4))


# Floats. A double holds a float32 product exactly, and has enough bits that a sum or a quotient may be rounded twice.


@_instruction("add.rn.f32 $0, $1, $2;", "f", "ff")
def add(a: float, b: float) -> float:
    return _single(_single(a) + _single(b))


@_instruction("sub.rn.f32 $0, $1, $2;", "f", "ff")
def subtract(a: float, b: float) -> float:
    return _single(_single(a) - _single(b))


@_instruction("mul.rn.f32 $0, $1, $2;", "f", "ff")
def multiply(a: float, b: float) -> float:
    return _single(_single(a) * _single(b))


@_instruction("div.rn.f32 $0, $1, $2;", "f", "ff")
def divide(a: float, b: float) -> float:
    return _single(_single(a) / _single(b))


@_instruction("fma.rn.f32 $0, $1, $2, $3;", "f", "fff")
def fma(a: float, b: float, c: float) -> float:
    """The simulated version rounds an inexact sum to the odd double, from which a second rounding comes out right."""
    product = _single(a) * _single(b)
    addend = _single(c)
    total = product + addend
    lost = math.fsum((product, addend, -total)) if math.isfinite(total) else 0
    is_even = not struct.pack("<d", total)[0] & 1
    return _single(math.nextafter(total, math.copysign(math.inf, lost)) if lost and is_even else total)


@_instruction("{ .reg .pred less; setp.lt.f32 less, $1, $2; selp.f32 $0, $3, $4, less; }", "f", "ffff")
def where_less(a: float, b: float, then: float, otherwise: float) -> float:
    return _single(then if _single(a) < _single(b) else otherwise)


@_instruction("abs.f32 $0, $1;", "f", "f")
def absolute(x: float) -> float:
    return abs(_single(x))


@_instruction("cvt.rn.f32.s32 $0, $1;", "f", "r")
def to_float(x: int) -> float:
    return _single(x)


@_instruction("cvt.rni.s32.f32 $0, $1;", "r", "f", is_signed=True)
def round_to_int(x: float) -> int:
    return round(_single(x))


@_instruction("mov.b32 $0, $1;", "f", "r")
def as_float(bits: int) -> float:
    return _bytes_of(bits, "f")[0]


@_instruction("{ .reg .b16 half; cvt.u16.u32 half, $1; cvt.f32.f16 $0, half; }", "f", "r")
def from_half(bits: int) -> float:
    """Widen the float16 in the low 16 bits."""
    return _bytes_of(bits, "2e")[0]
