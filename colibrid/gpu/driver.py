"""The few calls of the CUDA driver that we use. Addresses are plain integers, and every failure is a `GpuError`."""

import ctypes
import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from colibrid.common.errors import GpuError

OLDEST_CARD = (6, 1)  # the first with dp4a
_HANDLE_BYTES = 64


@functools.cache
def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise GpuError("the `cuda` extra is not installed (in a clone: pip install '.[cuda]')") from None
    return driver


def _call(name: str, *arguments: object) -> Any:
    try:
        status, *results = getattr(_driver(), name)(*arguments)
    except RuntimeError as error:  # the driver, or this function of it, is not there
        raise GpuError(f"the NVIDIA driver is missing or too old ({str(error).strip()})") from error
    if status:
        raise GpuError(f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


class Gpu:
    """One card. Use it inside `with`, on any thread. Copies and launches run in order, and are done after `wait`."""

    def __init__(self, ordinal: int) -> None:
        self._device = _call("cuDeviceGet", ordinal)
        attributes = _driver().CUdevice_attribute
        self.name: str = _call("cuDeviceGetName", 256, self._device).partition(b"\0")[0].decode()
        identity = _call("cuDeviceGetUuid", self._device)
        self.uuid = ctypes.string_at(identity.getPtr(), 16)
        self.capability = (
            _call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, self._device),
            _call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, self._device),
        )
        self._context: Any = None
        self._stream: Any = None

    def __enter__(self) -> Self:
        if self._context is None:
            self._context = _call("cuDevicePrimaryCtxRetain", self._device)
        _call("cuCtxPushCurrent", self._context)
        return self

    def __exit__(self, *_: object) -> None:
        _call("cuCtxPopCurrent")

    def close(self) -> None:
        """Release the context, which takes hundreds of MiB of the card."""
        with suppress(GpuError):
            if self._stream is not None:
                _call("cuStreamDestroy", self._stream)
        with suppress(GpuError):
            if self._context is not None:
                _call("cuDevicePrimaryCtxRelease", self._device)
        self._context = self._stream = None

    @property
    def _queue(self) -> Any:
        if self._stream is None:
            self._stream = _call("cuStreamCreate", _driver().CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        return self._stream

    @property
    def free_bytes(self) -> int:
        return int(_call("cuMemGetInfo")[0])

    def allocate(self, nbytes: int) -> int:
        return int(_call("cuMemAlloc", nbytes))

    def free(self, address: int) -> None:
        _call("cuMemFree", address)

    def pin(self, address: int, nbytes: int) -> None:
        """Page-lock host memory, so that every card can copy it directly."""
        _call("cuMemHostRegister", address, nbytes, _driver().CU_MEMHOSTREGISTER_PORTABLE)

    def unpin(self, address: int) -> None:
        _call("cuMemHostUnregister", address)

    def share(self, address: int) -> bytes:
        """Return an IPC handle, with which another process can map the whole allocation for reading and writing."""
        handle = _call("cuIpcGetMemHandle", address)
        return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)

    def map(self, shared: bytes) -> int:
        handle = _driver().CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), shared, min(len(shared), _HANDLE_BYTES))
        return int(
            _call("cuIpcOpenMemHandle", handle, _driver().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value)
        )

    def unmap(self, address: int) -> None:
        _call("cuIpcCloseMemHandle", address)

    def upload(self, target: int, source: int, nbytes: int) -> None:
        _call("cuMemcpyHtoDAsync", target, source, nbytes, self._queue)

    def download(self, target: int, source: int, nbytes: int) -> None:
        _call("cuMemcpyDtoHAsync", target, source, nbytes, self._queue)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        _call("cuMemcpyDtoDAsync", target, source, nbytes, self._queue)

    def load(self, ptx: bytes) -> object:
        return _call("cuModuleLoadData", ptx + b"\0")

    def unload(self, module: object) -> None:
        _call("cuModuleUnload", module)

    def kernel(self, module: object, name: str) -> object:
        return _call("cuModuleGetFunction", module, name.encode())

    def launch(self, kernel: object, blocks: Sequence[int], threads: int, arguments: Sequence[int | float]) -> None:
        values = [ctypes.c_float(x) if isinstance(x, float) else ctypes.c_int64(x) for x in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        _call("cuLaunchKernel", kernel, *blocks, threads, 1, 1, 0, self._queue, ctypes.addressof(pointers), 0)

    def wait(self) -> None:
        _call("cuStreamSynchronize", self._queue)


def find_gpus() -> list[Gpu]:
    """Return the GPUs that can run our kernels. Raises if there is none."""
    _call("cuInit", 0)
    found = [Gpu(ordinal) for ordinal in range(_call("cuDeviceGetCount"))]
    usable = [gpu for gpu in found if gpu.capability >= OLDEST_CARD]
    if usable:
        return usable
    raise GpuError(f"{found[0].name} is older than compute capability 6.1" if found else "no GPU is visible")
