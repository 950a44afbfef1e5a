"""The decorators and types that the GPU's kernels are written with. A function's annotations are its Numba signature.

A `primitive` emits LLVM instructions, and a `device` function is inlined into its callers. A loop of constant length
is unrolled, so an array that only such loops index stays in registers. The tests check that none is left in memory.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar, cast, get_args

from llvmlite import ir
from numba import cuda, types
from numba.cuda.extending import intrinsic

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

OLDEST_CARD = (6, 1)  # the first with dp4a

I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()

if TYPE_CHECKING:
    Builder = Any
else:
    Builder = ir.IRBuilder


class Pointer(Generic[T]):
    """Inside a kernel, a pointer to global memory, shared memory or registers. Its indices are not checked."""

    element: Any

    if TYPE_CHECKING:

        def __getitem__(self, index: int) -> T: ...
        def __setitem__(self, index: int, value: T) -> None: ...


class Floats(Pointer[float]):
    element = types.float32


class Bytes(Pointer[int]):
    element = types.int8


class Shorts(Pointer[int]):
    element = types.uint16


class Words(Pointer[int]):
    element = types.int32


class Longs(Pointer[int]):
    element = types.int64


FloatPair = tuple[float, float]
FloatQuad = tuple[float, float, float, float]
IntPair = tuple[int, int]
IntQuad = tuple[int, int, int, int]


def numba_type(annotation: Any) -> Any:
    scalars = {None: types.void, int: types.int64, float: types.float32}
    if annotation in scalars:
        return scalars[annotation]
    if members := get_args(annotation):
        return types.UniTuple(numba_type(members[0]), len(members))
    return types.CPointer(annotation.element)


def parameter_types(function: Callable[..., Any]) -> list[Any]:
    return [each.annotation for each in inspect.signature(function).parameters.values()]


def primitive(emit: Callable[Concatenate[Builder, P], R]) -> Callable[P, R]:
    """Define an intrinsic: `emit` writes its LLVM instructions, and kernels call it without the builder."""
    declared = inspect.signature(emit)
    signature = numba_type(declared.return_annotation)(*map(numba_type, parameter_types(emit)[1:]))

    def lower(context: Any, builder: Builder, _: Any, arguments: Any) -> Any:
        result = cast("Any", emit)(builder, *arguments)
        if isinstance(result, tuple):
            return context.make_tuple(builder, signature.return_type, result)
        return context.get_dummy_value() if result is None else result

    def typer(*_: Any) -> Any:
        return signature, lower

    cast("Any", typer).__signature__ = declared
    return cast("Callable[P, R]", intrinsic(typer))


_CONSTRAINTS = {I16: "h", I32: "r", I64: "l", F32: "f"}


def ptx(builder: Builder, assembly: str, results: Sequence[Any], *operands: Any, is_collective: bool = False) -> Any:
    """Emit inline PTX, with results of these LLVM types. Unless all of a warp takes part, LLVM may move or share it."""
    constraints = [f"={_CONSTRAINTS[each]}" for each in results] + [_CONSTRAINTS[each.type] for each in operands]
    kind = results[0] if len(results) == 1 else ir.LiteralStructType(results)
    function = ir.FunctionType(kind, [each.type for each in operands])
    call = builder.asm(function, assembly, ",".join(constraints), operands, is_collective)
    call.attributes.add("convergent" if is_collective else "readnone")
    call.attributes.add("nounwind")
    return call if len(results) == 1 else tuple(builder.extract_value(call, index) for index in range(len(results)))


def device(function: F) -> F:
    return cast("F", cuda.jit(function, device=True, forceinline=True))


class Export(NamedTuple):
    function: Callable[..., None]
    oldest_card: tuple[int, int]


LIBRARIES: defaultdict[str, dict[str, Export]] = defaultdict(dict)


def kernel(
    function: Callable[..., None], name: str = "", library: str = "core", oldest_card: tuple[int, int] = OLDEST_CARD
) -> None:
    """Export a function that every thread of a launch runs."""
    LIBRARIES[library][name or function.__name__] = Export(function, oldest_card)
