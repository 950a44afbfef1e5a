"""Compiled code on disk. It is built once, in a child process, so that callers never import Numba.

A cached file is named after everything that went into it, so a change of source or compiler can only miss.
"""

import fcntl
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import platformdirs
import xxhash

from colibri_kernels import KernelError

Signatures = dict[str, list[str]]


def _source_files(sources: Sequence[str]) -> Iterator[Path]:
    for source in ("common", "quant", *sources):
        path = Path(__file__).parents[1] / source
        yield from sorted(path.rglob("*.py")) if path.is_dir() else [path]


def cache_path(name: str, compiler: str, sources: Sequence[str]) -> Path:
    """`sources` are the back end's own files and folders, within this package."""
    numba = importlib.util.find_spec("numba")
    if numba is None or numba.origin is None:
        raise KernelError("Numba is not installed: reinstall colibrid with its dependencies")
    key = xxhash.xxh3_128(compiler.encode())
    for source in (Path(numba.origin).with_name("_version.py"), *_source_files(sources)):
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
    print(f"Compiling the {title}. This happens once, and takes up to a minute.", file=sys.stderr, flush=True)
    command = [sys.executable, "-P", "-m", *builder, str(path)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    compiled = read_cached(path)
    if compiled is None:
        raise KernelError(f"compiling the {title} failed:\n{result.stderr[-4000:]}")
    return compiled


def load_compiled(path: Path, title: str, builder: list[str]) -> tuple[Signatures, bytes]:
    """`builder` is a module that writes the file, and its first arguments."""
    try:
        cached = read_cached(path)
        if cached:
            return cached
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with path.with_name("compiling.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return read_cached(path) or _compile(path, title, builder)
    except OSError as error:
        raise KernelError(
            f"can't keep compiled kernels in {path.parent}: {error.strerror}. Set XDG_CACHE_HOME to a writable folder"
        ) from error
