"""One random expert and some tokens, with what the CPU's kernels make of them."""

from typing import NamedTuple

import numpy as np

from colibri_client.experts.gpu.worker import Task, header_of
from colibri_kernels import ops
from colibri_kernels.common.layout import activation_width, padded, zeros
from colibri_kernels.cpu import steps
from colibri_kernels.cuda import abi
from colibri_kernels.quant.encodings import ENCODINGS
from colibrid.gpu.slots import slot_for
from colibrid.ipc.protocol import SCALES, Placed
from tests.kernels.helpers import activations, block_of, encode, matrix, run


class Case(NamedTuple):
    slot: np.ndarray  # the expert's bytes
    task: Task
    expected: np.ndarray

    def at(self, address):
        self.task.headers[:, abi.SLOT] = address
        return self.task


def fitting(size, *encodings):
    """The next size that these encodings' rows can have on a GPU."""
    unit = max(256 if block_of(each) else 1 if "tile" in each else 32 for each in encodings)
    return -(-size // unit) * unit


def make_case(pool, encodings, model_dim, hidden_dim, tokens, activation=ops.SILU, seed=0, spread=1.0):
    random = np.random.default_rng(seed)
    shapes = {"gate": (hidden_dim, model_dim), "up": (hidden_dim, model_dim), "down": (model_dim, hidden_dim)}
    placed = {}
    data = {}
    matrices = []
    for (name, shape), encoding in zip(shapes.items(), encodings, strict=True):
        stored = encode(pool, encoding, random.standard_normal(shape) / shape[1] ** 0.5)
        end = len(stored) - ENCODINGS[encoding].scale_bytes(shape)
        for key, kind, part in ((name, encoding, stored[:end]), (name + SCALES, "f32", stored[end:])):
            if len(part):
                placed[key] = Placed(kind, shape, 0, len(part))
                data[key] = part
        matrices.append(matrix(encoding, stored, shape))
    offsets, nbytes = slot_for(placed)
    slot = zeros(nbytes, np.uint8)
    for name, offset in offsets.items():
        slot[offset : offset + len(data[name])] = data[name]

    x = activations(pool, random.standard_normal((tokens, model_dim)) * spread)
    both = zeros((tokens, 2 * padded(hidden_dim)))
    hidden = zeros((tokens, activation_width(hidden_dim)))
    expected = zeros((tokens, padded(model_dim)))
    order = random.permutation(tokens)
    run(pool, steps.linear, matrices[:2], x, both)
    run(pool, steps.gate, both, hidden_dim, activation, hidden)
    run(pool, steps.linear, matrices[2:], hidden, expected)
    assert np.isfinite(expected).all()
    headers = np.array([header_of(placed)] * tokens)
    shape = abi.Shape(model_dim, hidden_dim)
    return Case(slot, Task(shape, activation, headers, x, order, np.full_like(expected, np.nan), order), expected)
