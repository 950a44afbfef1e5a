"""One GPU's buffers, and the launches that compute experts there."""

import mmap
from collections.abc import Mapping
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_kernels.common.layout import padded
from colibri_kernels.cuda import abi
from colibri_kernels.ops import Activation
from colibri_kernels.quant.encodings import encoding_named
from colibrid.common.errors import GpuError
from colibrid.common.sizes import MIB
from colibrid.gpu.driver import Gpu
from colibrid.gpu.slots import slot_for
from colibrid.ipc.protocol import SCALES, Placed

BUFFER_BYTES = 16 * MIB  # on the card, and pinned on the host: 300 assignments of GLM-5.2, enough for any GPU

Ints = NDArray[np.int64]


class Task(NamedTuple):
    """Descriptor i computes row `assignments[i]` of the outputs from row `tokens[i]` of the activations."""

    shape: abi.Shape
    activation: Activation
    headers: Ints
    activations: NDArray[np.float32]
    tokens: Ints
    outputs: NDArray[np.float32]
    assignments: Ints


def header_of(tensors: Mapping[str, Placed]) -> list[int]:
    """Return the launch descriptor's header for an expert of these tensors, with 0 for the address of its slot."""
    offsets = slot_for(tensors).offsets
    fields = []
    for name in ("gate", "up", "down"):
        encoding = tensors[name].encoding
        _, columns = tensors[name].shape
        scales = (offsets.get(name + SCALES, 0), encoding_named(encoding).group or columns)
        fields += [abi.ENCODING_IDS[encoding], offsets[name], *scales]
    return [*fields, 0]


class Worker:
    """One task at a time. A task larger than the buffers goes through them in waves."""

    def __init__(self, gpu: Gpu, resources: ExitStack) -> None:
        """`resources` must be closed inside `with gpu`."""
        self.gpu = gpu
        self._host = np.frombuffer(mmap.mmap(-1, BUFFER_BYTES), np.uint8)
        self._kernels: dict[str, object] = {}
        with gpu:
            for name, ptx in abi.load_ptx().items():
                module = gpu.load(ptx)
                resources.callback(gpu.unload, module)
                self._kernels[name] = gpu.kernel(module, name)
            self._device = gpu.allocate(BUFFER_BYTES)
            resources.callback(gpu.free, self._device)
            gpu.pin(self._host.ctypes.data, BUFFER_BYTES)
            resources.callback(lambda: gpu.unpin(self._host.ctypes.data))
        self._is_busy = False

    def start(self, task: Task) -> None:
        """The first wave runs while the caller does other things."""
        self._launch(task, 0)

    def finish(self, task: Task) -> None:
        capacity, _, outputs_at = _layout(task.shape)
        for first in range(0, len(task.assignments), capacity):
            if first:
                self._launch(task, first)
            self._wait()
            assignments = task.assignments[first : first + capacity]
            results = self._host[outputs_at : outputs_at + len(assignments) * task.shape.output_bytes]
            task.outputs[assignments] = results.view(np.float32).reshape(len(assignments), -1)

    def _wait(self) -> None:
        with self.gpu:
            self.gpu.wait()
        self._is_busy = False

    def _launch(self, task: Task, first: int) -> None:
        if self._is_busy:  # an interrupted task may still be reading the buffers
            self._wait()
        shape = task.shape
        host = self._host.ctypes.data
        device = self._device
        capacity, _, outputs_at = _layout(shape)
        tokens = task.tokens[first : first + capacity]
        count = len(tokens)
        start = padded(shape.model_dim)
        width = shape.input_bytes // 4
        descriptors = self._host[: 8 * count * shape.descriptor_words].view(np.int64).reshape(count, -1)
        descriptors[:, : abi.HEADER_WORDS] = task.headers[first : first + capacity]
        inputs = task.activations.view(np.int32)[tokens, start : start + width]
        descriptors.view(np.int32)[:, 2 * abi.HEADER_WORDS :][:, :width] = inputs
        self._is_busy = True
        with self.gpu as gpu:
            gpu.upload(device, host, descriptors.nbytes)
            self.run_kernels(task, count)
            gpu.download(host + outputs_at, device + outputs_at, count * shape.output_bytes)

    def run_kernels(self, task: Task, count: int) -> None:
        """Launch the kernels on the `count` descriptors that are on the card."""
        scratch, outputs = (self._device + offset for offset in _layout(task.shape)[1:])
        for each in abi.launches(task.shape, task.activation, count, self._device, scratch, outputs):
            self.gpu.launch(self._kernels[each.kernel], each.blocks, each.threads, each.arguments)


def _layout(shape: abi.Shape) -> tuple[int, int, int]:
    """Return how many descriptors the buffers hold, and where their scratch and their outputs start."""
    capacity = BUFFER_BYTES // (8 * shape.descriptor_words + shape.scratch_bytes + shape.output_bytes)
    if not capacity:
        raise GpuError(f"experts of {shape.model_dim} by {shape.hidden_dim} are too large for the GPU's buffers")
    scratch_at = capacity * 8 * shape.descriptor_words
    return capacity, scratch_at, scratch_at + capacity * shape.scratch_bytes
