"""The instruction sets that the kernels compile for. All of them compute the same bits."""

import ctypes
import os
import platform
from pathlib import Path
from typing import NamedTuple

from colibri_kernels import KernelError


class Backend(NamedTuple):
    name: str
    machine: str
    cpu: str
    llvm_features: str
    cpu_flags: frozenset[str]  # as /proc/cpuinfo names them
    # Blocking, chosen to fill the registers. It never changes the order of a sum.
    product_strips: int  # vectors of 16 rows that a product computes at once
    product_tokens: int  # tokens that it computes at once
    attention_rows: int  # queries that attention computes at once, with two vectors each
    attention_queries: int  # Grouped-query attention takes so many, if need be with one vector each.

    @property
    def has_byte_permutes(self) -> bool:
        """Whether one instruction looks 64 bytes up in a table of 128, and another takes bytes from any bit on."""
        return "avx512vbmi" in self.cpu_flags

    @property
    def multiplies_pairs(self) -> bool:
        """Whether one instruction multiplies eight columns of two rows by those of two tokens."""
        return "i8mm" in self.cpu_flags


_V3 = frozenset({"avx2", "fma", "f16c", "bmi2", "movbe"})
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_VNNI = _V4 | {"avx512_vnni"}

# Fastest first.
BACKENDS = {
    backend.name: backend
    for backend in (
        Backend("avx512-vbmi", "x86_64", "x86-64-v4", "+avx512vnni,+avx512vbmi", _VNNI | {"avx512vbmi"}, 2, 4, 8, 8),
        Backend("avx512-vnni", "x86_64", "x86-64-v4", "+avx512vnni", _VNNI, 2, 4, 8, 8),
        Backend("avx-vnni", "x86_64", "x86-64-v3", "+avxvnni", _V3 | {"avx_vnni"}, 1, 4, 2, 6),
        Backend("avx2", "x86_64", "x86-64-v3", "", _V3, 1, 4, 2, 6),
        Backend("arm-i8mm", "aarch64", "generic", "+neon,+dotprod,+i8mm", frozenset({"asimddp", "i8mm"}), 1, 4, 2, 6),
        Backend("arm-dotprod", "aarch64", "generic", "+neon,+dotprod", frozenset({"asimddp"}), 1, 4, 2, 6),
        Backend("portable", platform.machine(), "", "", frozenset(), 1, 2, 2, 2),
    )
}


# The entry of the auxiliary vector, and its bit, for each of Arm's flags.
_HWCAPS = {"asimddp": (16, 20), "i8mm": (26, 13)}


def _cpu_flags() -> set[str]:
    if platform.machine() == "aarch64":  # An emulator answers this truly, but may show its host's /proc/cpuinfo.
        getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
        return {flag for flag, (entry, bit) in _HWCAPS.items() if getauxval(entry) >> bit & 1}
    with Path("/proc/cpuinfo").open() as lines:
        return next((set(line.split()) for line in lines if line.startswith("flags")), set())


def runnable_backends() -> list[Backend]:
    flags = _cpu_flags()
    return [each for each in BACKENDS.values() if each.machine == platform.machine() and each.cpu_flags <= flags]


def choose_backend() -> Backend:
    """The fastest back end, or the one that COLIBRI_SIMD names. An instruction that the CPU lacks would kill us."""
    runnable = {backend.name: backend for backend in runnable_backends()}
    name = os.environ.get("COLIBRI_SIMD") or next(iter(runnable))
    if name not in runnable:
        raise KernelError(f"COLIBRI_SIMD is {name!r}, but this CPU runs only: {', '.join(runnable)}")
    return runnable[name]
