"""The driver's functions. Importing this connects them to the library that stands in for the driver.

`EMULATED_GPUS` is JSON, and read at each call: `cards`, `free_bytes`, `capability`, `version`, `wrong`, a kernel whose
multiplications then round towards zero, and `fail`, a function's name and the number of calls that succeed first. That
failure sticks.
"""

import ctypes
import functools
import itertools
import json
import mmap
import os
import re
import struct
import sys
import threading
import traceback
from collections import Counter
from ctypes import c_int, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.gpu.emulator import load_ptx

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_CONTEXT, INVALID_HANDLE, LAUNCH_FAILED = 1, 2, 100, 201, 400, 719
NOT_WHILE_CAPTURING = 900
FOLDER = Path(os.environ["EMULATOR_FOLDER"])

_functions = {}
calls = Counter()  # of each function
launched = Counter()  # how often each kernel has run
_local = threading.local()
_allocations = {}  # by address: the card, the bytes, and the descriptor if it is ours
_pinned = {}
_kernels = []
_streams = {}
_captures = {}  # by stream
_graphs = {}
_faults = {}
_retained = Counter()
_handles = itertools.count(16)


class _Kernel(NamedTuple):
    card: int
    name: str
    sizes: list[int]  # of its parameters
    launch: object


class RefusedError(Exception):
    pass


@functools.cache
def _parsed(rules):
    return {"cards": 1, "free_bytes": 4 << 30, "capability": [8, 6], "version": 12090} | json.loads(rules)


def _rules():
    return _parsed(os.environ.get("EMULATED_GPUS", "{}"))


def reset():
    """As in a new process, for a test whose injected fault kept the last one from cleaning up."""
    for state in (calls, launched, _faults, _retained, _pinned, _captures, _contexts()):
        state.clear()


def _require(condition, code=INVALID_VALUE):
    if not condition:
        raise RefusedError(code)


def _contexts():
    return _local.__dict__.setdefault("contexts", [])


def _card():
    _require(_contexts(), INVALID_CONTEXT)
    _require(_contexts()[-1] not in _faults, _faults.get(_contexts()[-1]))
    return _contexts()[-1]


def _function(*types):
    def define(function):
        def call(*arguments):
            name = function.__name__
            try:
                calls[name] += 1
                if _rules().get("fail", {}).get(name, float("inf")) < calls[name]:
                    _faults.update(dict.fromkeys(_contexts()[-1:], LAUNCH_FAILED))
                    return LAUNCH_FAILED
                function(*arguments)
            except RefusedError as refusal:
                return refusal.args[0]
            except Exception:
                traceback.print_exc()
                return 999
            return 0

        _functions[function.__name__] = ctypes.CFUNCTYPE(c_int, *types)(call)

    return define


def _put(address, form, *values):
    ctypes.memmove(address, struct.pack(form, *values), struct.calcsize(form))


def _own_ranges():
    return [(start, start + len(data)) for start, (card, data, _) in list(_allocations.items()) if card == _card()]


def _require_on_card(address, nbytes):
    _require(any(start <= address and address + nbytes <= stop for start, stop in _own_ranges()))


def _is_pinned(address, nbytes):
    return any(start <= address and address + nbytes <= start + size for start, size in list(_pinned.items()))


def _map(out, descriptor, nbytes, is_ours):
    data = np.frombuffer(mmap.mmap(descriptor, nbytes), np.uint8)
    _allocations[data.ctypes.data] = (_card(), data, descriptor if is_ours else None)
    _put(out, "Q", data.ctypes.data)
    return data


def _queue(stream):
    card, queue = _streams[stream]
    _require(card == _card(), INVALID_HANDLE)
    _require(stream not in _captures, NOT_WHILE_CAPTURING)
    return queue


@_function(c_uint)
def cuInit(flags):
    _require(_rules()["cards"] and os.environ.get("CUDA_VISIBLE_DEVICES") != "", NO_DEVICE)


@_function(c_void_p)
def cuDeviceGetCount(out):
    _put(out, "i", _rules()["cards"])


@_function(c_void_p, c_int)
def cuDeviceGet(out, ordinal):
    _put(out, "i", ordinal)


@_function(c_void_p, c_int, c_int)
def cuDeviceGetName(out, length, device):
    _put(out, "32s", f"Emulated GPU {device}".encode())


@_function(c_void_p, c_int)
def cuDeviceGetUuid(out, device):
    _put(out, "16s", b"emulated\0%d" % device)


@_function(c_void_p, c_int, c_int)
def cuDeviceGetAttribute(out, attribute, device):
    major, minor = _rules()["capability"]
    _put(out, "i", {36: 7_000_000, 37: 256, 75: major, 76: minor}[attribute])


@_function(c_void_p)
def cuDriverGetVersion(out):
    _put(out, "i", _rules()["version"])


@_function(ctypes.c_char_p, c_void_p, c_int, c_uint64, c_void_p)
def cuGetProcAddress(name, found, version, flags, status):
    _look_up(name, found)
    _put(status, "i", 0)


@_function(c_void_p, c_int)
def cuDevicePrimaryCtxRetain(out, device):
    _retained[device] += 1
    _put(out, "Q", device + 1)


@_function(c_int)
def cuDevicePrimaryCtxRelease(device):
    _retained[device] -= 1
    if not _retained[device]:
        _faults.pop(device, None)


@_function(c_void_p)
def cuCtxPushCurrent(context):
    _contexts().append(context - 1)


@_function(c_void_p)
def cuCtxPopCurrent(out):
    _put(out, "Q", _contexts().pop() + 1)


@_function(c_void_p, c_void_p)
def cuMemGetInfo(free, total):
    _put(free, "Q", _rules()["free_bytes"] - sum(stop - start for start, stop in _own_ranges()))


@_function(c_void_p, c_uint64)
def cuMemAlloc(out, nbytes):
    _require(nbytes <= _rules()["free_bytes"], OUT_OF_MEMORY)
    descriptor = os.memfd_create("emulated-vram")
    os.ftruncate(descriptor, nbytes)
    _map(out, descriptor, nbytes, is_ours=True)[: 16 << 20] = 255


@_function(c_uint64)
def cuMemFree(address):
    os.close(_allocations.pop(address)[2])


@_function(c_void_p, c_uint64, c_uint)
def cuMemHostRegister(address, nbytes, flags):
    _card()
    _require(all(address + nbytes <= start or start + size <= address for start, size in list(_pinned.items())), 712)
    _pinned[address] = nbytes


@_function(c_void_p, c_uint64, c_uint)
def cuMemHostGetDevicePointer(out, address, flags):
    _card()
    _require(_is_pinned(address, 1))
    _put(out, "Q", address)


@_function(c_void_p)
def cuMemHostUnregister(address):
    _require(address in _pinned, 713)
    del _pinned[address]


class _Handle(ctypes.Structure):
    _fields_ = [(name, c_uint64) for name in ("pid", "descriptor", "nbytes", "card")] + [("unused", c_uint64 * 4)]


@_function(c_void_p, c_uint64)
def cuIpcGetMemHandle(out, address):
    card, data, descriptor = _allocations[address]
    _put(out, "4Q", os.getpid(), descriptor, len(data), card)


@_function(c_void_p, _Handle, c_uint)
def cuIpcOpenMemHandle(out, handle, flags):
    _require(handle.pid != os.getpid() and handle.card == _card(), INVALID_CONTEXT)
    with Path(f"/proc/{handle.pid}/fd/{handle.descriptor}").open("r+b") as file:
        _map(out, file.fileno(), handle.nbytes, is_ours=False)


@_function(c_uint64)
def cuIpcCloseMemHandle(address):
    assert _allocations.pop(address)[2] is None


@_function(c_void_p, c_uint)
def cuStreamCreate(out, flags):
    stream = next(_handles)
    _streams[stream] = (_card(), [])
    _put(out, "Q", stream)


@_function(c_void_p)
def cuStreamDestroy(stream):
    del _streams[stream]


@_function(c_void_p)
def cuStreamSynchronize(stream):
    queue = _queue(stream)
    while queue:
        queue.pop(0)()


@_function(c_uint64, c_void_p, c_uint64, c_void_p)
def cuMemcpyHtoDAsync(target, source, nbytes, stream):
    _require_on_card(target, nbytes)
    held = source if _is_pinned(source, nbytes) else ctypes.string_at(source, nbytes)
    _queue(stream).append(lambda: ctypes.memmove(target, held, nbytes))


@_function(c_void_p, c_uint64, c_uint64, c_void_p)
def cuMemcpyDtoHAsync(target, source, nbytes, stream):
    _require_on_card(source, nbytes)
    _queue(stream).append(lambda: ctypes.memmove(target, source, nbytes))


@_function(c_uint64, ctypes.c_uint8, c_uint64, c_void_p)
def cuMemsetD8Async(target, value, nbytes, stream):
    _require_on_card(target, nbytes)
    _queue(stream).append(lambda: ctypes.memset(target, value, nbytes))


@_function(c_void_p, ctypes.c_char_p)
def cuModuleLoadData(out, image):
    ptx = image.decode()
    major, minor = _rules()["capability"]
    _require(int(re.search(r"\.target sm_(\d+)", ptx)[1]) <= 10 * major + minor, 209)
    name = re.search(r"\.entry (\w+)", ptx)[1]
    if name == _rules().get("wrong"):
        ptx = ptx.replace("mul.rn.f32", "mul.rz.f32")
    sizes = [int(bits) // 8 for bits in re.findall(r"\t\.param \.[a-z](\d+)", ptx)]
    _kernels.append(_Kernel(_card(), name, sizes, load_ptx(ptx, FOLDER)))
    _put(out, "Q", len(_kernels))


@_function(c_void_p)
def cuModuleUnload(module):
    assert _kernels[module - 1].card == _card()


@_function(c_void_p, c_void_p, ctypes.c_char_p)
def cuModuleGetFunction(out, module, name):
    _require(name.decode() == _kernels[module - 1].name, 500)
    _put(out, "Q", module)


@_function(c_void_p, *[c_uint] * 7, c_void_p, ctypes.POINTER(c_void_p), c_void_p)
def cuLaunchKernel(handle, x, y, z, threads, threads_y, threads_z, shared_bytes, stream, parameters, extra):
    kernel = _kernels[handle - 1]
    _require(kernel.card == _card(), INVALID_HANDLE)
    _require(x > 0 and 0 < y < 65536 and 0 < z < 65536 and 0 < threads <= 1024 and threads_y == threads_z == 1)
    values = b"".join(ctypes.string_at(parameters[n], size).ljust(8, b"\0") for n, size in enumerate(kernel.sizes))
    _captures[stream].append((kernel, (c_uint * 3)(x, y, z), threads, values))


@_function(c_void_p, c_int)
def cuStreamBeginCapture(stream, mode):
    _queue(stream)
    _captures[stream] = []


@_function(c_void_p, c_void_p)
def cuStreamEndCapture(stream, out):
    _require(stream in _captures, 401)
    graph = next(_handles)
    _graphs[graph] = _captures.pop(stream)
    _put(out, "Q", graph)


@_function(c_void_p, c_void_p, c_uint64)
def cuGraphInstantiateWithFlags(out, graph, flags):
    instance = next(_handles)
    _graphs[instance] = _graphs[graph]
    _put(out, "Q", instance)


@_function(c_void_p)
def cuGraphDestroy(graph):
    del _graphs[graph]


@_function(c_void_p)
def cuGraphExecDestroy(instance):
    del _graphs[instance]


@_function(c_void_p, c_void_p)
def cuGraphLaunch(instance, stream):
    launches = _graphs[instance]

    def run():
        ranges = sorted(_own_ranges() + [(start, start + size) for start, size in list(_pinned.items())])
        edges = np.array(ranges, np.uint64)
        for kernel, blocks, threads, values in launches:
            launched[kernel.name] += 1
            code = kernel.launch(blocks, threads, values, c_void_p(edges.ctypes.data), len(edges), next(_handles))
            if code:
                print(f"the emulated kernel {kernel.name} failed with {code}", file=sys.stderr)
                _faults[kernel.card] = code
                raise RefusedError(code)

    _queue(stream).append(run)


@ctypes.CFUNCTYPE(c_int, ctypes.c_char_p, c_void_p)
def _look_up(name, found):
    function = _functions.get(name.decode())
    _put(found, "Q", ctypes.cast(function, c_void_p).value if function else 0)
    return 0


c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "look_up").value = ctypes.cast(_look_up, c_void_p).value
