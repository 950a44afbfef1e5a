"""Addresses, arrays over raw memory, scratch on the stack, atomics, and calls by address."""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from colibri_kernels.common.layout import LANES, Floats1D
from colibri_kernels.cpu.native.language import I32, I64, Floats, helper, primitive
from colibri_kernels.cpu.native.simd import Builder, pointer, read_f32, write_f32


def make_array(context: Any, builder: Builder, kind: types.Array, address: Any, shape: list[Any]) -> Any:
    element = context.get_data_type(kind.dtype)
    strides = [I64(context.get_abi_sizeof(element))]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(kind)(context, builder)
    data = pointer(builder, address, element)
    populate_array(array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None)
    return array._getvalue()


def _view(dtype: types.Type) -> Callable[[int, int], Any]:
    def typer(_: Any, address: Any, count: Any) -> Any:
        kind = dtype[::1]

        def lower(context: Any, builder: Builder, _: Any, given: Any) -> Any:
            return make_array(context, builder, kind, given[0], [given[1]])

        return kind(types.int64, types.int64), lower

    return cast("Callable[[int, int], Any]", intrinsic(typer))


def _scratch(dtype: types.Type) -> Callable[[int], Any]:
    def typer(_: Any, count: Any) -> Any:
        def lower(context: Any, builder: Builder, *_: Any) -> Any:
            memory = cgutils.alloca_once(builder, context.get_data_type(dtype), size=count.literal_value)
            memory.align = 64
            return make_array(context, builder, dtype[::1], builder.ptrtoint(memory, I64), [I64(count.literal_value)])

        return (dtype[::1](count), lower) if isinstance(count, types.IntegerLiteral) else None

    return cast("Callable[[int], Any]", intrinsic(prefer_literal=True)(typer))


floats_at, ints_at = _view(types.float32), _view(types.int64)
i32s_at = _view(types.int32)
i16s_at = _view(types.int16)
i8s_at = _view(types.int8)
u8s_at = _view(types.uint8)

# Uninitialised stack arrays. The size must be a literal or the name of a constant, not an expression.
float_scratch = _scratch(types.float32)
int_scratch = _scratch(types.int64)


def _type_at(_: Any, array: Any, index: Any) -> Any:
    def lower(context: Any, builder: Builder, _: Any, given: Any) -> Any:
        fields = context.make_array(array)(context, builder, given[0])
        offset = builder.mul(given[1], builder.extract_value(fields.strides, 0))
        return builder.add(builder.ptrtoint(fields.data, I64), offset)

    return types.int64(array, types.int64), lower


def _type_invoke(_: Any, function: Any, arguments: Any) -> Any:
    def lower(context: Any, builder: Builder, _: Any, given: Any) -> Any:
        words = cgutils.unpack_tuple(builder, given[1])
        builder.call(pointer(builder, given[0], ir.FunctionType(ir.VoidType(), [I64] * len(words))), words)
        return context.get_dummy_value()

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), lower


def _type_invoke_for_status(_: Any, function: Any, arguments: Any) -> Any:
    def lower(context: Any, builder: Builder, _: Any, given: Any) -> Any:
        words = cgutils.unpack_tuple(builder, given[1])
        status = builder.call(pointer(builder, given[0], ir.FunctionType(I32, [I64] * len(words))), words)
        return builder.sext(status, I64)

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), lower


address_of: Callable[[Any, int], int] = intrinsic(_type_at)  # of array[index]
invoke: Callable[[int, tuple[int, ...]], None] = intrinsic(_type_invoke)
invoke_for_status: Callable[[int, tuple[int, ...]], int] = intrinsic(_type_invoke_for_status)  # of a C `int` function


@helper
def copy_bytes(source: int, target: int, nbytes: int) -> int:
    """For a few bytes. Returns `target`."""
    for index in range(nbytes):
        u8s_at(target, nbytes)[index] = u8s_at(source, nbytes)[index]
    return target


@helper
def load(row: Floats1D, index: int) -> Floats:
    return read_f32(address_of(row, index), LANES)


@helper
def store(row: Floats1D, index: int, x: Floats) -> None:
    write_f32(address_of(row, index), LANES, x)


@primitive
def atomic_load(builder: Builder, address: int) -> int:
    return builder.load_atomic(pointer(builder, address, I64), "seq_cst", 8)


@primitive
def atomic_store(builder: Builder, address: int, value: int) -> None:
    builder.store_atomic(value, pointer(builder, address, I64), "seq_cst", 8)


@primitive
def release_store(builder: Builder, address: int, value: int) -> None:
    """It follows our earlier stores, but later loads may pass it. So several can be under way at once."""
    builder.store_atomic(value, pointer(builder, address, I64), "release", 8)


@primitive
def atomic_add(builder: Builder, address: int, amount: int) -> None:
    builder.atomic_rmw("add", pointer(builder, address, I64), amount, "seq_cst")


@primitive
def compare_and_swap(builder: Builder, address: int, expected: int, value: int) -> int:
    """Return the value that was there."""
    return builder.extract_value(builder.cmpxchg(pointer(builder, address, I64), expected, value, "seq_cst"), 0)


@primitive
def fence(builder: Builder) -> None:
    builder.fence("seq_cst")
