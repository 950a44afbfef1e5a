"""Compile libraries to PTX: `python -m colibri_kernels.cuda.native.build LIBRARY FILE ...`. It needs no GPU."""

import importlib
import multiprocessing
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

from colibri_kernels.common.code_cache import write_cached

_CORE = ("rows", "routing", "kv", "attention", "latent", "row_attention", "indexer")
_OPTIONAL = ("recurrent", "sparse", "compressing", "compressed_attention", "streams", "sinkhorn_streams")
MODULES = (*_CORE, *_OPTIONAL, "block_residuals", "clipping", "encodings")
MAX_PROCESSES = 8
# The compiler claims its own version, which only new drivers accept. Nothing here is newer than this one.
PTX_VERSION = "7.0"


def _compile(library: str, name: str) -> tuple[list[str], str]:
    from numba import cuda

    from colibri_kernels.cuda.native import language

    function, oldest_card = language.LIBRARIES[library][name]
    parameters = language.parameter_types(function)
    ptx, _ = cuda.compile_ptx(function, tuple(map(language.numba_type, parameters)), cc=oldest_card)
    [symbol] = re.findall(r"\.entry (\w+)", ptx)
    ptx = re.sub(r"\.version \S+", f".version {PTX_VERSION}", ptx.replace(symbol, name))
    return ["float" if each is float else "int" for each in parameters], ptx


def main(*libraries_and_files: str) -> None:
    for name in [name for name in os.environ if name.startswith("NUMBA_")]:  # read on import
        del os.environ[name]
    from numba.cuda import dispatcher

    from colibri_kernels.cuda.native import language

    # Numba asks the card which instructions a device function may use. We want the oldest card's, with or without one.
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=language.OLDEST_CARD)
    for module in MODULES:
        importlib.import_module(f"colibri_kernels.cuda.native.{module}")
    files = dict(zip(libraries_and_files[::2], libraries_and_files[1::2], strict=True))
    processes = min(MAX_PROCESSES, len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool:
        jobs = {each: {name: pool.submit(_compile, each, name) for name in language.LIBRARIES[each]} for each in files}
        for library, kernels in jobs.items():
            signatures = {name: job.result()[0] for name, job in kernels.items()}
            code = "\0".join(job.result()[1] for job in kernels.values())
            write_cached(Path(files[library]), signatures, code.encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
