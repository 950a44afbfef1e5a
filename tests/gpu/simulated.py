"""Runs the kernels' source in Numba's CUDA simulator: `simulated MODEL_DIM HIDDEN_DIM GATE UP DOWN`."""

import os
import sys

import numpy as np

from colibri_kernels.common.layout import padded, zeros
from colibri_kernels.cpu.pool import Pool
from colibri_kernels.cuda import abi as layout
from colibri_kernels.ops import GELU_TANH
from tests.gpu.cases import make_case

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
from numba import cuda

from colibri_kernels.cuda.native.gating import activate
from colibri_kernels.cuda.native.products import products

with Pool(1) as pool:
    case = make_case(pool, sys.argv[3:], *map(int, sys.argv[1:3]), tokens=1, activation=GELU_TANH)
task = case.at(case.slot.ctypes.data)
descriptor = zeros(task.shape.descriptor_words, np.int64)
scratch = zeros(task.shape.scratch_bytes, np.uint8)
inputs = task.activations[0, padded(task.shape.model_dim) :].view(np.uint8)[: task.shape.input_bytes]
descriptor[: layout.HEADER_WORDS] = task.headers[0]
descriptor[layout.HEADER_WORDS :].view(np.uint8)[: len(inputs)] = inputs
addresses = (each.ctypes.data for each in (descriptor, scratch, task.outputs))
for launch in layout.launches(task.shape, task.activation, 1, *addresses):
    cuda.jit({"products": products, "activate": activate}[launch.kernel])[launch.blocks, launch.threads](
        *launch.arguments
    )
print(task.outputs.tobytes().hex(), case.expected.tobytes().hex())
