"""Linux system calls that Python and the C library don't wrap. The GIL is released during each."""

import ctypes
import errno
import platform

# Arm, RISC-V and other recent architectures share one table.
_GENERIC = {"io_setup": 0, "io_submit": 2, "io_getevents": 4, "futex": 98}
_X86_64 = {"io_setup": 206, "io_submit": 209, "io_getevents": 208, "futex": 202}
_NUMBERS = _X86_64 if platform.machine() == "x86_64" else _GENERIC

_syscall = ctypes.CFUNCTYPE(ctypes.c_long, *[ctypes.c_long] * 6, use_errno=True)(("syscall", ctypes.CDLL(None)))


def syscall(name: str, first: int, second: int, third: int = 0, fourth: int = 0, fifth: int = 0) -> int:
    """Return the call's result, or minus its error number. A call that a signal interrupts is made again."""
    while True:
        result: int = _syscall(_NUMBERS[name], first, second, third, fourth, fifth)
        if result >= 0:
            return result
        if ctypes.get_errno() != errno.EINTR:
            return -ctypes.get_errno()
