"""The few calls of the CUDA driver that we use. Addresses are plain integers, and every failure is a `GpuError`."""

import ctypes
import functools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from colibrid.common.errors import GpuError

OLDEST_CARD = (6, 1)  # the first with dp4a
_HANDLE_BYTES = 64
_API_VERSION = 12000  # whose signatures compiled code assumes
_KERNEL_MODULE_VERSION = Path("/proc/driver/nvidia/version")


@functools.cache
def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise GpuError("the `cuda` extra is not installed (in a clone: pip install '.[cuda]')") from None
    return driver


def failure(name: str, status: int) -> GpuError:
    return GpuError(f"{name} failed with {_driver().CUresult(status).name}")


def _call(name: str, *arguments: object) -> Any:
    try:
        status, *results = getattr(_driver(), name)(*arguments)
    except RuntimeError as error:  # the driver, or this function of it, is not there
        raise GpuError(f"the NVIDIA driver is missing or too old ({str(error).strip()})") from error
    if status:
        raise failure(name, status)
    return results[0] if len(results) == 1 else results


@functools.cache
def function_address(name: str) -> int:
    """For compiled code to call."""
    address, _ = _call("cuGetProcAddress", name.encode(), _API_VERSION, 0)
    if not address:
        raise GpuError(f"the NVIDIA driver is too old: it has no {name}")
    return int(address)


def driver_version() -> str:
    """Many releases share one version of CUDA. The kernel's module names the release, except under WSL."""
    release = _KERNEL_MODULE_VERSION.read_text() if _KERNEL_MODULE_VERSION.exists() else ""
    return f"{_call('cuDriverGetVersion')} {release}"


class KernelCall(NamedTuple):
    kernel: object
    blocks: Sequence[int]
    threads: int
    arguments: Sequence[int | float]  # 64-bit integers and 32-bit floats


class Gpu:
    """A card with a stream of its own, for any thread. Copies and launches run in order, and are done after `wait`."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._device = _call("cuDeviceGet", ordinal)
        self.name: str = _call("cuDeviceGetName", 256, self._device).partition(b"\0")[0].decode()
        identity = _call("cuDeviceGetUuid", self._device)
        self.uuid = ctypes.string_at(identity.getPtr(), 16)
        self.capability = (self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR"))
        self._context: Any = None
        self._stream: Any = None

    def _attribute(self, name: str) -> int:
        attribute = getattr(_driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call("cuDeviceGetAttribute", attribute, self._device))

    @property
    def memory_bytes_per_second(self) -> int:
        """As rated: a transfer on both edges of a clock that is given in kHz."""
        return 2 * 1000 * self._attribute("MEMORY_CLOCK_RATE") * self._attribute("GLOBAL_MEMORY_BUS_WIDTH") // 8

    @property
    def context(self) -> Any:
        """It is made on first use, since it takes hundreds of MiB of the card."""
        if self._context is None:
            self._context = _call("cuDevicePrimaryCtxRetain", self._device)
        return self._context

    @property
    def stream(self) -> Any:
        if self._stream is None:
            self._stream = self._call("cuStreamCreate", _driver().CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        return self._stream

    def _call(self, name: str, *arguments: object) -> Any:
        _call("cuCtxPushCurrent", self.context)
        try:
            return _call(name, *arguments)
        finally:
            _call("cuCtxPopCurrent")

    def close(self) -> None:
        with suppress(GpuError):
            if self._stream is not None:
                self._call("cuStreamDestroy", self._stream)
        with suppress(GpuError):
            if self._context is not None:
                _call("cuDevicePrimaryCtxRelease", self._device)
        self._context = self._stream = None

    # Memory

    @property
    def free_bytes(self) -> int:
        return int(self._call("cuMemGetInfo")[0])

    def allocate(self, nbytes: int) -> int:
        return int(self._call("cuMemAlloc", nbytes))

    def free(self, address: int) -> None:
        self._call("cuMemFree", address)

    def pin(self, address: int, nbytes: int) -> None:
        """Page-lock host memory, so that every card can copy it directly, and kernels can read and write it."""
        flags = _driver().CU_MEMHOSTREGISTER_PORTABLE | _driver().CU_MEMHOSTREGISTER_DEVICEMAP
        self._call("cuMemHostRegister", address, nbytes, flags)

    def unpin(self, address: int) -> None:
        self._call("cuMemHostUnregister", address)

    def view_of(self, pinned: int) -> int:
        """The address at which this card's kernels find page-locked memory."""
        return int(self._call("cuMemHostGetDevicePointer", pinned, 0))

    def share(self, address: int) -> bytes:
        """Return an IPC handle, with which another process can map the whole allocation for reading and writing."""
        handle = self._call("cuIpcGetMemHandle", address)
        return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)

    def map(self, shared: bytes) -> int:
        handle = _driver().CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), shared, min(len(shared), _HANDLE_BYTES))
        flags = _driver().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value
        return int(self._call("cuIpcOpenMemHandle", handle, flags))

    def unmap(self, address: int) -> None:
        self._call("cuIpcCloseMemHandle", address)

    def upload(self, target: int, source: int, nbytes: int) -> None:
        self._call("cuMemcpyHtoDAsync", target, source, nbytes, self.stream)

    def download(self, target: int, source: int, nbytes: int) -> None:
        self._call("cuMemcpyDtoHAsync", target, source, nbytes, self.stream)

    def clear(self, address: int, nbytes: int) -> None:
        self._call("cuMemsetD8Async", address, 0, nbytes, self.stream)

    # Kernels

    def load(self, ptx: bytes) -> object:
        return self._call("cuModuleLoadData", ptx + b"\0")

    def unload(self, module: object) -> None:
        self._call("cuModuleUnload", module)

    def kernel(self, module: object, name: str) -> object:
        return self._call("cuModuleGetFunction", module, name.encode())

    def _launch(self, call: KernelCall) -> None:
        values = [ctypes.c_float(x) if isinstance(x, float) else ctypes.c_int64(x) for x in call.arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        shape = (*call.blocks, call.threads, 1, 1)
        self._call("cuLaunchKernel", call.kernel, *shape, 0, self.stream, ctypes.addressof(pointers), 0)

    def capture(self, calls: Iterable[KernelCall]) -> Any:
        """Return a graph that makes these calls in order. `cuGraphLaunch` runs it."""
        # In this mode, other threads may go on using the driver.
        mode = _driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        try:
            self._call("cuStreamBeginCapture", self.stream, mode)
            for call in calls:
                self._launch(call)
            recorded = self._call("cuStreamEndCapture", self.stream)
        except BaseException:  # Ctrl-C too must not leave the stream capturing
            with suppress(GpuError):
                self._call("cuGraphDestroy", self._call("cuStreamEndCapture", self.stream))
            raise
        try:
            return self._call("cuGraphInstantiate", recorded, 0)
        finally:
            self._call("cuGraphDestroy", recorded)

    def destroy(self, graph: object) -> None:
        self._call("cuGraphExecDestroy", graph)

    def wait(self) -> None:
        self._call("cuStreamSynchronize", self.stream)


def find_gpus() -> list[Gpu]:
    """Return the GPUs that can run our kernels. Raises if there is none."""
    _call("cuInit", 0)
    found = [Gpu(ordinal) for ordinal in range(_call("cuDeviceGetCount"))]
    usable = [gpu for gpu in found if gpu.capability >= OLDEST_CARD]
    if usable:
        return usable
    raise GpuError(f"{found[0].name} is older than compute capability 6.1" if found else "no GPU is visible")
