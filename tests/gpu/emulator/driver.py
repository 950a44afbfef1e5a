"""The driver's functions. Importing this connects them to the library that stands in for the driver.

`EMULATED_GPUS` is JSON, and read at each call: `cards`, `free_bytes`, `capability`, `is_wrong` to spoil one bit of
every result, and `fail`, a function's name and the number of calls that succeed first. That failure sticks.
"""

import ctypes
import hashlib
import json
import mmap
import os
import struct
import threading
import traceback
from collections import Counter
from ctypes import c_int, c_uint, c_uint64, c_void_p
from pathlib import Path

import numpy as np

from tests.gpu.emulator import compile_c
from tests.gpu.emulator.ptx import translate

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_CONTEXT, INVALID_HANDLE, LAUNCH_FAILED = 1, 2, 100, 201, 400, 719
FOLDER = Path(os.environ["EMULATOR_FOLDER"])

_functions = {}
_calls = Counter()
_local = threading.local()
_allocations = {}  # by address: the card, the bytes, and the descriptor if it is ours
_pinned = {}
_kernels = []
_streams = {}
_faults = {}


class RefusedError(Exception):
    pass


def _rules():
    return {"cards": 1, "free_bytes": 4 << 30, "capability": [8, 6]} | json.loads(os.environ.get("EMULATED_GPUS", "{}"))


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
                _calls[name] += 1
                if _rules().get("fail", {}).get(name, float("inf")) < _calls[name]:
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
    _put(out, "i", _rules()["capability"][(75, 76).index(attribute)])


@_function(c_void_p, c_int)
def cuDevicePrimaryCtxRetain(out, device):
    _put(out, "Q", device + 1)


@_function(c_int)
def cuDevicePrimaryCtxRelease(device):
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
    _require(address not in _pinned, 712)
    _pinned[address] = nbytes


@_function(c_void_p)
def cuMemHostUnregister(address):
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
    _streams[_calls["cuStreamCreate"] + 16] = (_card(), [])
    _put(out, "Q", _calls["cuStreamCreate"] + 16)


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

    def copy():
        ctypes.memmove(target, source, nbytes)
        ctypes.c_uint8.from_address(target).value ^= _rules().get("is_wrong", False)

    _queue(stream).append(copy)


@_function(c_uint64, c_uint64, c_uint64, c_void_p)
def cuMemcpyDtoDAsync(target, source, nbytes, stream):
    for address in (target, source):
        _require_on_card(address, nbytes)
    _queue(stream).append(lambda: ctypes.memmove(target, source, nbytes))


@_function(c_void_p, ctypes.c_char_p)
def cuModuleLoadData(out, image):
    ptx = image.decode()
    source = translate(ptx)
    path = FOLDER / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
    if not path.exists():
        draft = path.with_suffix(f".{os.getpid()}")
        compile_c(source, draft, "-fwrapv", "-march=native")
        draft.replace(path)
    _kernels.append((_card(), ptx, ctypes.CDLL(path).launch))
    _put(out, "Q", len(_kernels))


@_function(c_void_p)
def cuModuleUnload(module):
    assert _kernels[module - 1][0] == _card()


@_function(c_void_p, c_void_p, ctypes.c_char_p)
def cuModuleGetFunction(out, module, name):
    _require(f".entry {name.decode()}(" in _kernels[module - 1][1], 500)
    _put(out, "Q", module)


@_function(c_void_p, *[c_uint] * 7, c_void_p, ctypes.POINTER(c_void_p), c_void_p)
def cuLaunchKernel(kernel, x, y, z, threads, threads_y, threads_z, shared_bytes, stream, parameters, extra):
    card, ptx, launch = _kernels[kernel - 1]
    _require(card == _card(), INVALID_HANDLE)
    _require(x > 0 and 0 < y < 65536 and 0 < z < 65536 and 0 < threads <= 1024 and threads_y == threads_z == 1)
    sizes = [int(part[1:3]) // 8 for part in ptx.split("\t.param .")[1:]]
    values = [ctypes.create_string_buffer(ctypes.string_at(parameters[n], size)) for n, size in enumerate(sizes)]

    def run():
        edges = [edge for pair in _own_ranges() for edge in pair]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        code = launch((c_uint * 3)(x, y, z), threads, pointers, (c_uint64 * (len(edges) + 1))(*edges))
        if code:
            _faults[card] = code
            raise RefusedError(code)

    _queue(stream).append(run)


@ctypes.CFUNCTYPE(c_int, ctypes.c_char_p, c_void_p)
def _look_up(name, found):
    function = _functions.get(name.decode())
    _put(found, "Q", ctypes.cast(function, c_void_p).value if function else 0)
    return 0


c_void_p.in_dll(ctypes.CDLL(FOLDER / "libcuda.so.1"), "look_up").value = ctypes.cast(_look_up, c_void_p).value
