"""Quantise tensors into their places, a strip of rows at a time, so that memory doesn't grow with the model."""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from colibri_kernels.common.layout import FP8_BLOCK, Bytes1D, padded, zeros
from colibri_kernels.cpu import steps
from colibri_kernels.cpu.pool import Pool
from colibri_kernels.cpu.program import Program
from colibri_kernels.quant.encodings import ENCODINGS
from colibrid.common.durable import durable_file
from colibrid.common.errors import ColibriError
from colibrid.convert.plan import PlannedTensor, ShardPlan, Task
from colibrid.convert.presets import FLOAT32
from colibrid.formats.manifest import Manifest, Tensor
from colibrid.storage.files import read_exactly

STRIP_VALUES = 1 << 21
MAX_COLUMNS = 1 << 18  # a strip is at least 128 whole rows; GLM-5.2's widest has 16,384
# Past this a group's scale would not fit float16.
LARGEST_WEIGHT = 8 * 65504.0


class BadWeightsError(ColibriError):
    """The source's weights can't be converted, or their download is damaged."""


def create(shard: ShardPlan, folder: Path) -> None:
    """Its header, and a hole for the tensors."""
    with durable_file(folder / shard.file) as file:
        file.write(shard.header)
        file.truncate(shard.nbytes)


def _read(source: Manifest, tensor: Tensor, start: int, nbytes: int) -> Bytes1D:
    raw = np.empty(nbytes, np.uint8)
    path = Path(source.folder, tensor.file)
    read_exactly(path, source.stamps[tensor.file], tensor.offset + start, nbytes, raw.data, direct=False)
    return raw


def _strips(source: Manifest, planned: PlannedTensor, pool: Pool) -> Iterator[tuple[memoryview, int]]:
    """The tensor's converted bytes, each part with the number of source bytes that it came from."""
    tensor = planned.source
    where = f"{planned.name} in {Path(source.folder, planned.source.file)}"
    rows = math.prod(tensor.shape[:-1])
    columns = math.prod(tensor.shape[-1:])
    if not 0 < columns <= MAX_COLUMNS:
        raise BadWeightsError(f"{where} has {columns} columns; conversion takes 1 to {MAX_COLUMNS}")
    scales = np.zeros(0, np.float32)
    if planned.scales:
        stored_scales = _read(source, planned.scales, 0, planned.scales.nbytes)
        scales = ENCODINGS[planned.scales.encoding].decode(stored_scales, planned.scales.shape).ravel()
    step = max(1, STRIP_VALUES // padded(columns) // FP8_BLOCK) * FP8_BLOCK
    for first in range(0, rows, step):
        count = min(step, rows - first)
        row_bytes = tensor.nbytes // rows
        raw = _read(source, tensor, first * row_bytes, count * row_bytes)
        values = zeros((padded(count), padded(columns)))
        skipped = ENCODINGS[tensor.encoding].scale_bytes((first, columns))
        stored = steps.Matrix(tensor.encoding, raw.ctypes.data, count, columns, scales.ctypes.data + skipped)
        decoding = Program()
        steps.embed(decoding, stored, np.arange(count), 1.0, values[:count])
        pool.run(decoding)
        if planned.encoding == FLOAT32:
            yield np.ascontiguousarray(values[:count, :columns]).data, raw.size
            continue
        has_fp8_nan = planned.scales and (raw | 0x80).max() == 0xFF
        if has_fp8_nan or not (values.min() >= -LARGEST_WEIGHT and values.max() <= LARGEST_WEIGHT):
            raise BadWeightsError(f"{where} holds NaN, infinite or huge weights, which can't be quantised")
        tiles = zeros(ENCODINGS[planned.encoding].nbytes((count, columns)), np.uint8)
        encoding = Program()
        steps.encode(encoding, planned.encoding, values, tiles)
        pool.run(encoding)
        yield tiles.data, raw.size


def write(source: Manifest, tasks: list[Task], folder: Path, pool: Pool, advance: Callable[[int], None]) -> None:
    """They are on the drive when this returns. `advance` is told of source bytes done."""
    for name, some in itertools.groupby(tasks, lambda task: task.file):
        try:
            with (folder / name).open("r+b") as file:
                for task in some:
                    file.seek(task.offset)
                    for data, source_bytes in _strips(source, task.planned, pool):
                        file.write(data)
                        advance(source_bytes)
                    file.write(bytes(task.planned.padding))
                file.flush()
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # it will be read directly
        except OSError as error:
            raise ColibriError(f"can't write {folder / name}: {error.strerror}") from error
