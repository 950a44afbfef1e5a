"""Give an export its C entry point. A kernel's is `(words, start, stop)`, with the words from `pack_arguments`."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from colibri_kernels.cpu.native.language import F32, I64, OPTIONS, Export, helper, numba_type, parameter_types
from colibri_kernels.cpu.native.memory import make_array
from colibri_kernels.cpu.native.simd import Builder, pointer


def _argument_types(export: Export) -> list[Any]:
    return [numba_type(each) for each in parameter_types(export.function)[2 if export.is_kernel else 0 :]]


def _unpacker(kinds: list[Any]) -> Callable[[int], tuple[Any, ...]]:
    def lower(context: Any, builder: Builder, signature: Any, given: Any) -> Any:
        words = pointer(builder, given[0], I64)
        stream = (builder.load(builder.gep(words, [I64(index)])) for index in range(4 * len(kinds)))
        values = []
        for kind in kinds:
            value = next(stream)
            if isinstance(kind, types.Array):
                value = make_array(context, builder, kind, value, [next(stream) for _ in range(kind.ndim)])
            elif kind == types.float32:
                value = builder.fptrunc(builder.bitcast(value, ir.DoubleType()), F32)
            values.append(value)
        return context.make_tuple(builder, signature.return_type, values)

    unpack: Callable[[int], tuple[Any, ...]] = intrinsic(lambda _, words: (types.Tuple(kinds)(types.int64), lower))
    return unpack


def signature(export: Export) -> list[str]:
    scalars = {types.int64: "int", types.float32: "float"}
    return [scalars.get(kind) or f"{np.dtype(kind.dtype.name).char}{kind.ndim}" for kind in _argument_types(export)]


def lower(export: Export) -> tuple[str, str]:
    """The entry point's symbol, and the LLVM module that defines it."""
    kinds = _argument_types(export)
    if export.is_kernel:
        body = helper(export.function)
        unpack = _unpacker(kinds)

        def enter(words: int, start: int, stop: int) -> None:
            body(start, stop, *unpack(words))

        compiled = numba.cfunc(types.void(types.int64, types.int64, types.int64), **OPTIONS)(enter)
    else:
        compiled = numba.cfunc(types.void(*kinds), **OPTIONS)(export.function)
    return compiled.native_name, compiled.inspect_llvm()
