"""The assembly of the very code that is cached, for back ends that this CPU may not run."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from colibri_kernels.cpu.backends import BACKENDS
from colibri_kernels.cpu.library import library_path

DOT_PRODUCTS = {
    "avx512-vnni": r"\tvpdpbusd\t.*%zmm",
    "avx-vnni": r"\{vex\}\s+vpdpbusd\t.*%ymm",
    "avx2": r"\tvpmaddubsw\t.*%ymm",
    "arm-i8mm": r"\tsmmla\tv\d+\.4s",
    "arm-dotprod": r"\tsdot\tv\d+\.4s",
}


def assembly_of(libraries):
    """For each back end's name, a listing of each library."""

    def listing(backend, library):
        path = library_path(backend, library)
        if not path.with_suffix(".s").exists():
            build = [sys.executable, "-m", "colibri_kernels.cpu.native.build"]
            subprocess.run([*build, backend.name, library, path, "--listing"], check=True)
        return path.with_suffix(".s").read_text()

    def listings(backend):
        return backend.name, [listing(backend, library) for library in libraries]

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        return dict(threads.map(listings, BACKENDS.values()))


def body_of(listings, function):
    [listing] = [each for each in listings if f"\n{function}:" in each]  # Numba's names recur in other libraries

    def code_of(symbol):
        return re.search(rf"^{symbol}:.*?^\.Lfunc_end", listing, re.MULTILINE | re.DOTALL)[0]

    body = code_of(re.search(r"_ZN\w+", code_of(function))[0])  # an entry point only calls Numba's function
    assert len(body.splitlines()) > 200
    return body


def dot_products_in(body):
    return {name for name, pattern in DOT_PRODUCTS.items() if re.search(pattern, body)}


def own_dot_product(backend, function):
    if backend == "arm-i8mm":  # which is for batches, and not of codes that lie row by row
        return {"arm-dotprod"} if function.startswith("rows") else {"arm-dotprod", backend}
    return {backend.replace("vbmi", "vnni")} - {"portable"}
