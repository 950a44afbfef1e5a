"""One GPU as a client drives it: its kernels and constants, and graphs that a CPU program launches."""

import mmap
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import xxhash

from colibri_kernels.common.layout import zeros
from colibri_kernels.cpu.program import Program
from colibri_kernels.cpu.steps.hand_off import DriverCall, call_driver
from colibri_kernels.cuda.abi import TENSOR_CORES, Launch
from colibri_kernels.cuda.library import load_library
from colibrid.common.errors import GpuError
from colibrid.common.sizes import MIB, round_up
from colibrid.gpu.driver import Gpu, KernelCall, failure, function_address

ALIGNMENT = 256  # of every allocation
_CONSTANTS_BYTES = 2 * MIB  # are allocated at a time

Array = np.ndarray[Any, Any]


class Resources(ExitStack):
    """What must be given back to the driver. After a fault it refuses every call, and frees all with the context."""

    def __init__(self) -> None:
        super().__init__()
        self._pinned: set[int] = set()

    def on_close(self, function: Callable[..., object], *arguments: object) -> None:
        @self.callback
        def call() -> None:
            with suppress(GpuError):
                function(*arguments)

    def mapped(self, gpu: Gpu, array: Array) -> int:
        """Page-lock an array from `zeros` until these resources close, and return its address for the card."""
        address = array.ctypes.data
        start = address - address % mmap.PAGESIZE
        if start not in self._pinned:
            # First, since Ctrl-C may come as the pinning returns. A card would go on reading the freed pages.
            self.on_close(lambda _: gpu.unpin(start), array)  # this also keeps the array alive
            gpu.pin(start, round_up(address + array.nbytes, mmap.PAGESIZE) - start)
            self._pinned.add(start)
        return gpu.view_of(start) + address - start


class Card:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.has_tensor_cores = gpu.capability >= TENSOR_CORES
        self.resources = Resources()
        self.resources.callback(gpu.close)
        self._kernels: dict[tuple[str, str], object] = {}
        self._constants: dict[bytes, int] = {}
        self._spare = range(0)  # addresses for more constants
        self._status = zeros(1, np.int64)

    def constant(self, array: Array) -> int:
        """The address of a copy, such as of a norm's weights. Passes share it, and it stays until the card closes."""
        data = np.ascontiguousarray(array)
        key = xxhash.xxh3_128_digest(data.tobytes())
        if key not in self._constants:
            nbytes = round_up(data.nbytes, ALIGNMENT)
            if nbytes > len(self._spare):
                size = max(nbytes, _CONSTANTS_BYTES)
                start = self.gpu.allocate(size)
                self.resources.on_close(self.gpu.free, start)
                self._spare = range(start, start + size)
            self.upload(self._spare.start, data)
            self._constants[key] = self._spare.start
            self._spare = self._spare[nbytes:]
        return self._constants[key]

    def upload(self, address: int, array: Array) -> None:
        """Returns once the array may change again."""
        self.gpu.upload(address, array.ctypes.data, array.nbytes)
        self.gpu.wait()

    def _call_of(self, launch: Launch) -> KernelCall:
        signature, ptx = load_library(launch.library)[launch.kernel]
        given = ["float" if isinstance(each, float) else "int" for each in launch.arguments]
        if given != signature:  # compiled code checks no type, so we do
            raise TypeError(f"{launch.kernel} takes {signature} where it was given {given}")
        key = (launch.library, launch.kernel)
        if key not in self._kernels:
            module = self.gpu.load(ptx)
            self.resources.on_close(self.gpu.unload, module)
            self._kernels[key] = self.gpu.kernel(module, launch.kernel)
        return KernelCall(self._kernels[key], launch.blocks, launch.threads, launch.arguments)

    def add_launch(self, program: Program, launches: Sequence[Launch], resources: Resources) -> None:
        """Add a step that starts these launches as one graph, and doesn't wait for them."""
        graph = self.gpu.capture([self._call_of(launch) for launch in launches])
        resources.on_close(self.gpu.destroy, graph)
        self._add_call(program, "cuGraphLaunch", int(graph), int(self.gpu.stream))

    def add_wait(self, program: Program) -> None:
        self._add_call(program, "cuStreamSynchronize", int(self.gpu.stream))

    def _add_call(self, program: Program, name: str, *arguments: int) -> None:
        def fail() -> None:
            raise failure(name, int(status[0]))

        status = self._status
        push, pop, function = map(function_address, ("cuCtxPushCurrent", "cuCtxPopCurrent", name))
        call_driver(program, DriverCall(push, pop, int(self.gpu.context), function, *arguments), status)
        program.pause_if(status, fail)
