"""Compile the GPU's kernels to PTX: `python -m colibri_kernels.cuda.native.build FILE`. It needs no GPU."""

import inspect
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

from colibri_kernels.common.code_cache import write_cached

OLDEST_CARD = (6, 1)  # the first with dp4a
# The compiler claims its own version, which only new drivers accept. Nothing here is newer than this one.
PTX_VERSION = "7.0"


def _compile(kernel: Callable[..., None]) -> str:
    from numba import cuda, types

    scalars = {int: types.int64, float: types.float32}
    arguments = tuple(scalars[each.annotation] for each in inspect.signature(kernel).parameters.values())
    ptx, _ = cuda.compile_ptx(kernel, arguments, cc=OLDEST_CARD)
    [symbol] = re.findall(r"\.entry (\w+)", ptx)
    return re.sub(r"\.version \S+", f".version {PTX_VERSION}", ptx.replace(symbol, kernel.__name__))


def main(file: str) -> None:
    for name in [name for name in os.environ if name.startswith("NUMBA_")]:  # read on import
        del os.environ[name]
    from colibri_kernels.cuda.native.gating import activate
    from colibri_kernels.cuda.native.products import products

    kernels: list[Callable[..., None]] = [products, activate]
    write_cached(Path(file), {each.__name__: [] for each in kernels}, "\0".join(map(_compile, kernels)).encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
