"""The GPU's kernels as PTX, in libraries that are compiled when first needed: `core`, and those of some models."""

import functools
from pathlib import Path
from typing import NamedTuple

from colibri_kernels import KernelError
from colibri_kernels.common.code_cache import cache_path, load_compiled

_SOURCES = ("cuda/native", "cuda/abi.py", "cuda/tuning.py")


class Kernel(NamedTuple):
    signature: list[str]
    ptx: bytes  # the driver turns this into code for the card, and caches that itself


@functools.cache
def library_path(library: str) -> Path:
    from importlib import metadata  # slow to import, and most clients have no GPU

    try:
        compiler = " ".join(metadata.version(name) for name in ("numba-cuda", "nvidia-cuda-nvcc-cu12"))
    except metadata.PackageNotFoundError as error:
        raise KernelError(f"{error.name} is not installed (in a clone: pip install '.[cuda]')") from None
    return cache_path(f"cuda-{library}", compiler, _SOURCES)


@functools.cache
def load_library(library: str) -> dict[str, Kernel]:
    builder = ["colibri_kernels.cuda.native.build", library]
    signatures, code = load_compiled(library_path(library), f"{library} kernels for the GPU", builder)
    return {name: Kernel(signatures[name], ptx) for name, ptx in zip(signatures, code.split(b"\0"), strict=True)}
