"""Pointers to global memory, shared memory and registers, and where a thread stands in its launch."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import types
from numba.cuda import cgutils
from numba.cuda.extending import intrinsic

from colibri_kernels.cuda.native.language import (
    F32,
    I32,
    I64,
    Builder,
    Bytes,
    FloatPair,
    FloatQuad,
    Floats,
    IntQuad,
    Longs,
    Pointer,
    Shorts,
    Words,
    numba_type,
    primitive,
    ptx,
)

AnyPointer = TypeVar("AnyPointer", bound=Pointer[Any])

_GLOBAL, _SHARED = 1, 3  # NVVM's address spaces
_shared_numbers = itertools.count()


def _special_register(name: str) -> Callable[[], int]:
    @primitive
    def read(builder: Builder) -> int:
        return builder.zext(ptx(builder, f"mov.u32 $0, %{name};", [I32]), I64)

    return read


thread = _special_register("tid.x")
threads = _special_register("ntid.x")
block_x = _special_register("ctaid.x")
block_y = _special_register("ctaid.y")
block_z = _special_register("ctaid.z")


def _global(kind: type[AnyPointer]) -> Callable[[int], AnyPointer]:
    def lower(context: Any, builder: Builder, _: Any, given: Any) -> Any:
        element = context.get_data_type(kind.element)
        return builder.addrspacecast(builder.inttoptr(given[0], element.as_pointer(_GLOBAL)), element.as_pointer())

    return cast("Callable[[int], AnyPointer]", intrinsic(lambda _, address: (numba_type(kind)(types.int64), lower)))


def _array(kind: type[AnyPointer], is_shared: bool) -> Callable[[int], AnyPointer]:
    def typer(_: Any, count: Any) -> Any:
        def lower(context: Any, builder: Builder, *_: Any) -> Any:
            element = context.get_data_type(kind.element)
            array = ir.ArrayType(element, count.literal_value)
            if is_shared:
                memory = cgutils.add_global_variable(builder.module, array, f"_shared_{next(_shared_numbers)}", _SHARED)
                memory.linkage = "internal"
                memory.initializer = array(ir.Undefined)
            else:
                memory = cgutils.alloca_once(builder, array)
            memory.align = 16
            first = builder.bitcast(memory, element.as_pointer(_SHARED if is_shared else 0))
            return builder.addrspacecast(first, element.as_pointer()) if is_shared else first

        return (numba_type(kind)(count), lower) if isinstance(count, types.IntegerLiteral) else None

    return cast("Callable[[int], AnyPointer]", intrinsic(typer))


floats_at = _global(Floats)
shorts_at = _global(Shorts)
words_at = _global(Words)
longs_at = _global(Longs)

# Uninitialised arrays. The size must be a literal or the name of a constant, not an expression.
shared_floats = _array(Floats, is_shared=True)
shared_words = _array(Words, is_shared=True)
shared_longs = _array(Longs, is_shared=True)
float_registers = _array(Floats, is_shared=False)
word_registers = _array(Words, is_shared=False)
long_registers = _array(Longs, is_shared=False)


def _type_at(_: Any, pointer: Any, index: Any) -> Any:
    return pointer(pointer, types.int64), lambda _, builder, __, given: builder.gep(given[0], [given[1]])


def _type_address_of(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda _, builder, __, given: builder.ptrtoint(given[0], I64)


def _reinterpret(kind: type[AnyPointer]) -> Callable[[Pointer[Any]], AnyPointer]:
    def lower(context: Any, builder: Builder, _: Any, given: Any) -> Any:
        return builder.bitcast(given[0], context.get_data_type(kind.element).as_pointer())

    typer = intrinsic(lambda _, pointer: (numba_type(kind)(pointer), lower))
    return cast("Callable[[Pointer[Any]], AnyPointer]", typer)


at: Callable[[AnyPointer, int], AnyPointer] = intrinsic(_type_at)  # a pointer to pointer[index]
address_of: Callable[[Pointer[Any]], int] = intrinsic(_type_address_of)
as_floats = _reinterpret(Floats)
as_bytes = _reinterpret(Bytes)
as_words = _reinterpret(Words)


def _read_vector(builder: Builder, pointer: Any, index: Any, element: Any, count: int) -> Any:
    """One load, so the first element must lie on a multiple of the size of all."""
    vector = builder.bitcast(builder.gep(pointer, [index]), ir.VectorType(element, count).as_pointer())
    values = builder.load(vector, align=4 * count)
    return tuple(builder.extract_element(values, I32(lane)) for lane in range(count))


@primitive
def read_float_pair(builder: Builder, pointer: Floats, index: int) -> FloatPair:
    return _read_vector(builder, pointer, index, F32, 2)


@primitive
def read_float_quad(builder: Builder, pointer: Floats, index: int) -> FloatQuad:
    return _read_vector(builder, pointer, index, F32, 4)


@primitive
def read_word_quad(builder: Builder, pointer: Words, index: int) -> IntQuad:
    return cast("IntQuad", tuple(builder.sext(each, I64) for each in _read_vector(builder, pointer, index, I32, 4)))


@primitive
def increment(builder: Builder, counts: Words, index: int) -> None:
    """Atomically."""
    builder.atomic_rmw("add", builder.gep(counts, [index]), I32(1), "monotonic")
