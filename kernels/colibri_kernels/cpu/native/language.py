"""The decorators that kernels are written with. A function's annotations are its Numba signature.

A `primitive` emits LLVM instructions, and a `helper` is inlined into its callers. A `kernel` is exported as a step for
programs, and a `routine` as a function that kernels call by its address.
"""

import inspect
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec, TypeVar, cast, get_args

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from colibri_kernels.common.layout import LANES
from colibri_kernels.cpu.backends import BACKENDS

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

BACKEND = BACKENDS[os.environ["COLIBRI_SIMD"]]

# No allocation and no exceptions: the code must run in a process that has not loaded Numba.
OPTIONS = {"_nrt": False, "error_model": "numpy", "forceinline": True}

I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()


class Vector:
    """Inside a kernel, a SIMD value. LLVM spreads it over as many registers as the CPU needs."""

    llvm: ir.VectorType


class Floats(Vector):
    llvm = ir.VectorType(F32, LANES)

    if TYPE_CHECKING:  # defined in simd.py

        def __add__(self, other: "Floats") -> "Floats": ...
        def __sub__(self, other: "Floats") -> "Floats": ...
        def __mul__(self, other: "Floats") -> "Floats": ...
        def __truediv__(self, other: "Floats") -> "Floats": ...


class Ints(Vector):
    llvm = ir.VectorType(I32, LANES)


class Bytes(Vector):
    llvm = ir.VectorType(I8, 4 * LANES)


class _VectorType(types.Type):
    def __init__(self, vector: type[Vector]) -> None:
        self.llvm = vector.llvm
        super().__init__(vector.__name__)


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _VectorType) -> None:
        super().__init__(manager, vector, vector.llvm)


def numba_type(annotation: Any) -> Any:
    scalars = {None: types.void, int: types.int64, float: types.float32}
    if annotation in scalars:
        return scalars[annotation]
    match get_args(annotation):
        case ():
            return _VectorType(annotation)
        case (element,):  # list[Floats]: a few registers
            return types.CPointer(numba_type(element))
        case (shape, dtype):
            return types.Array(numba.from_dtype(get_args(dtype)[0]), len(get_args(shape)), "C")
    raise TypeError(f"kernels have no type for {annotation}")


def parameter_types(function: Callable[..., Any]) -> list[Any]:
    return [each.annotation for each in inspect.signature(function).parameters.values()]


def primitive(emit: Callable[Concatenate[ir.IRBuilder, P], R]) -> Callable[P, R]:
    """Define an intrinsic: `emit` writes its LLVM instructions, and kernels call it without the builder."""
    declared = inspect.signature(emit)
    signature = numba_type(declared.return_annotation)(*map(numba_type, parameter_types(emit)[1:]))

    def lower(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> Any:
        result = cast("Any", emit)(builder, *arguments)
        return context.get_dummy_value() if result is None else result

    def typer(*_: Any) -> Any:
        return signature, lower

    cast("Any", typer).__signature__ = declared
    return cast("Callable[P, R]", intrinsic(typer))


def helper(function: F) -> F:
    """Always inlined, so that a constant argument unrolls its loops and keeps its lists in registers."""
    return cast("F", numba.njit(function, no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS))


class Export(NamedTuple):
    function: Callable[..., None]
    is_kernel: bool


EXPORTS: dict[str, Export] = {}


def kernel(function: Callable[..., None], prefix: str = "") -> None:
    """Export `function(start, stop, ...)`, which does the work items from start to stop, as a step for programs."""
    EXPORTS[prefix + function.__name__] = Export(function, is_kernel=True)


def routine(function: Callable[..., None], prefix: str) -> None:
    """Export a function of integers, which kernels call by its address."""
    EXPORTS[prefix + function.__name__] = Export(function, is_kernel=False)
