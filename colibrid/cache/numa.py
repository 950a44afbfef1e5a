"""On a host with several memory nodes, every core computes every expert: so weights are spread over all the nodes."""

import ctypes
import platform

_SYS_MBIND, _SYS_GET_MEMPOLICY = (237, 239) if platform.machine() == "x86_64" else (235, 236)
_MPOL_DEFAULT, _MPOL_INTERLEAVE = 0, 3
_MASK_BITS = 1024

_libc = ctypes.CDLL(None, use_errno=True)


def _syscall(*arguments: int) -> bool:
    return not _libc.syscall(*map(ctypes.c_long, arguments))


def interleave(address: int, nbytes: int, nodes: list[int]) -> bool:
    """False if the system refuses, as containers often do, or if the user has chosen a policy with numactl."""
    policy = ctypes.c_int()
    if not _syscall(_SYS_GET_MEMPOLICY, ctypes.addressof(policy), 0, 0, 0, 0) or policy.value != _MPOL_DEFAULT:
        return False
    mask = ctypes.create_string_buffer(sum(1 << node for node in nodes).to_bytes(_MASK_BITS // 8, "little"))
    return _syscall(_SYS_MBIND, address, nbytes, _MPOL_INTERLEAVE, ctypes.addressof(mask), _MASK_BITS + 1, 0)
