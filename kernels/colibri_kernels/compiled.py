"""The compiled kernels: built once in a child process, cached as object code, and loaded without Numba.

A cached file is named after everything that went into it, so a change of source or compiler can only miss.
"""

import fcntl
import functools
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import platformdirs
import xxhash

from colibri_kernels import KernelError
from colibri_kernels.backends import Backend, choose_backend

Signatures = dict[str, list[str]]

# The modules in `native` that are compiled together. Nobody waits for encodings that their models don't have.
LIBRARIES = {
    "core": (
        *("scheduler", "rows", "linear", "routing", "experts"),
        *("floats", "int4", "int8", "softmax", "attention", "latent", "indexer"),
    ),
    "containers": ("packings",),
    "gguf": ("blocked",),
}


class Kernels:
    """Object code, linked into this process."""

    def __init__(self, signatures: Signatures, code: bytes) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine()
        self.signatures = signatures
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.addresses: dict[str, int] = {name: self._engine.get_function_address(name) for name in signatures}


def cache_path(name: str, compiler: str) -> Path:
    numba = importlib.util.find_spec("numba")
    if numba is None or numba.origin is None:
        raise KernelError("Numba is not installed: reinstall colibrid with its dependencies")
    key = xxhash.xxh3_128(compiler.encode())
    for source in (Path(numba.origin).with_name("_version.py"), *sorted(Path(__file__).parent.rglob("*.py"))):
        key.update(source.read_bytes())
    folder = os.environ.get("CACHE_DIRECTORY") or platformdirs.user_cache_dir("colibrid")
    return Path(folder, "kernels", f"{name}-{key.hexdigest()}.bin")


def write_cached(path: Path, signatures: Signatures, code: bytes) -> None:
    body = json.dumps(signatures).encode() + b"\n" + code
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.write_bytes(xxhash.xxh3_64_digest(body) + body)
    partial.replace(path)


def read_cached(path: Path) -> tuple[Signatures, bytes] | None:
    """None if the file is missing or damaged."""
    stored = path.read_bytes() if path.exists() else b""
    if stored[:8] != xxhash.xxh3_64_digest(stored[8:]):
        return None
    signatures, _, code = stored[8:].partition(b"\n")
    return json.loads(signatures), code


def _compile(path: Path, title: str, builder: list[str]) -> tuple[Signatures, bytes]:
    print(f"Compiling the {title}. This happens once, and takes up to half a minute.", file=sys.stderr, flush=True)
    command = [sys.executable, "-P", "-m", *builder, str(path)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    compiled = read_cached(path)
    if compiled is None:
        raise KernelError(f"compiling the {title} failed:\n{result.stderr[-4000:]}")
    return compiled


def load_compiled(path: Path, title: str, builder: list[str]) -> tuple[Signatures, bytes]:
    """`builder` is a module that writes the file, and its first arguments."""
    try:
        if cached := read_cached(path):
            return cached
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with path.with_name("compiling.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return read_cached(path) or _compile(path, title, builder)
    except OSError as error:
        raise KernelError(
            f"can't keep compiled kernels in {path.parent}: {error.strerror}. Set XDG_CACHE_HOME to a writable folder"
        ) from error


def library_path(backend: Backend, library: str = "core") -> Path:
    return cache_path(f"{backend.name}-{library}", f"{backend.machine} {llvm.llvm_version_info}")


@functools.cache
def load_library(library: str) -> Kernels:
    backend = choose_backend()
    builder = ["colibri_kernels.native.build", backend.name, library]
    return Kernels(*load_compiled(library_path(backend, library), f"{library} kernels for {backend.name}", builder))


def load_kernels() -> Kernels:
    return load_library("core")
