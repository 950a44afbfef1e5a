"""Quantise tensors into their places, a strip of rows at a time, so that memory doesn't grow with the model."""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from colibri_kernels.common.layout import (
    FP8_BLOCK,
    GROUP,
    GROUP_BYTES,
    GROUP_SCALE_AT,
    Bytes1D,
    Floats2D,
    activation_width,
    padded,
    zeros,
)
from colibri_kernels.cpu import steps
from colibri_kernels.cpu.pool import Pool
from colibri_kernels.cpu.program import Program
from colibri_kernels.quant.encodings import ENCODINGS
from colibri_kernels.quant.float_types import read_floats
from colibrid.common.durable import durable_file
from colibrid.common.errors import ColibriError
from colibrid.convert import repacking
from colibrid.convert.importance import Importance, Rounding
from colibrid.convert.plan import PlannedTensor, ShardPlan, Task
from colibrid.convert.presets import FLOAT32, INT4, INT8_ROWS, MXFP4
from colibrid.formats.manifest import Manifest, Tensor
from colibrid.storage.files import read_exactly

ROUNDING_VERSION = 2  # Raise it when the same source would give other bytes, so that no pull mixes the two.
STRIP_VALUES = 1 << 21
MAX_COLUMNS = 1 << 18  # a strip is at least 128 whole rows; GLM-5.2's widest has 16,384
# Past this a group's scale would not fit float16.
LARGEST_WEIGHT = 8 * 65504.0
_NOT_FINITE = "holds NaN, infinite or huge weights, which can't be quantised"


class BadWeightsError(ColibriError):
    """The source's weights can't be converted, or their download is damaged."""


def _bad(source: Manifest, planned: PlannedTensor, fault: str) -> BadWeightsError:
    return BadWeightsError(f"{planned.name} in {Path(source.folder, planned.source.file)} {fault}")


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


def _has_nan(tensor: Tensor, raw: Bytes1D) -> bool:
    """The kernels read FP8's NaNs as numbers."""
    is_fp8 = tensor.encoding == "f8_e4m3" or "fp8" in tensor.encoding
    return is_fp8 and bool((raw | 0x80).max() == 0xFF)


def _decoded_strips(source: Manifest, planned: PlannedTensor, pool: Pool) -> Iterator[tuple[range, Floats2D, int]]:
    """Some rows of the tensor, their values padded to whole tiles, and the number of bytes that they came from."""
    tensor = planned.source
    encoding = ENCODINGS[tensor.encoding]
    rows = math.prod(tensor.shape[:-1])
    columns = math.prod(tensor.shape[-1:])
    if not 0 < columns <= MAX_COLUMNS:
        raise _bad(source, planned, f"has {columns} columns; conversion takes 1 to {MAX_COLUMNS}")
    scales = [_read(source, each, 0, each.nbytes) for each in planned.scales]
    has_bad_scales = any(map(_has_nan, planned.scales, scales))
    scales_address, *tensor_scale = [each.ctypes.data for each in scales] or [0]
    step = max(1, STRIP_VALUES // padded(columns) // FP8_BLOCK) * FP8_BLOCK
    if encoding.library == "transposed":  # its rows lie apart
        step = rows
    step *= planned.row_step
    for first in range(0, rows, step):
        count = min(step, rows - first)
        row_bytes = tensor.nbytes // rows
        raw = _read(source, tensor, first * row_bytes, count * row_bytes)
        if has_bad_scales or _has_nan(tensor, raw):
            raise _bad(source, planned, _NOT_FINITE)
        chosen = np.arange(planned.first_row, count, planned.row_step)
        values = zeros((padded(len(chosen)), padded(columns)))
        first_scale = scales_address + encoding.scale_bytes((first - first % encoding.scale_rows, columns))
        stored = steps.Matrix(tensor.encoding, raw.ctypes.data, count, columns, first_scale, *tensor_scale)
        decoding = Program()
        steps.embed(decoding, stored, chosen, 1.0, values[: len(chosen)])
        pool.run(decoding)
        yield (
            range(first // planned.row_step, (first + count) // planned.row_step),
            values,
            raw.size // planned.row_step,
        )


def _repacked(source: Manifest, planned: PlannedTensor) -> bytes:
    stored = [_read(source, each, 0, each.nbytes) for each in (planned.source, *planned.scales)]
    rows = slice(planned.first_row, None, planned.row_step)
    codes, scales = (each.reshape(planned.source.shape[0], -1)[rows] for each in stored[:2])
    if planned.encoding == INT4:
        values = read_floats("bf16", scales)
        if not np.abs(values).max() <= LARGEST_WEIGHT / 8:
            raise _bad(source, planned, _NOT_FINITE)
        return repacking.int4_tiles(codes, values.astype(np.float16))
    if planned.encoding == MXFP4:
        if scales.max() == 0xFF:
            raise _bad(source, planned, _NOT_FINITE)
        return repacking.mxfp4_blocks(codes, scales)
    amax, denominator = (each.view(np.float32) for each in stored[2:])
    with np.errstate(all="ignore"):
        tensor_scale = amax / denominator
    if _has_nan(planned.scales[0], stored[1]) or not np.isfinite(tensor_scale):
        raise _bad(source, planned, _NOT_FINITE)
    return repacking.nvfp4_blocks(codes, scales) + tensor_scale.tobytes()


def _copied(source: Manifest, planned: PlannedTensor) -> Iterator[tuple[memoryview, int]]:
    tensor = planned.source
    for start in range(0, tensor.nbytes, STRIP_VALUES):
        raw = _read(source, tensor, start, min(STRIP_VALUES, tensor.nbytes - start))
        if _has_nan(tensor, raw):
            raise _bad(source, planned, _NOT_FINITE)
        yield raw.data, raw.size


def _int8_rows(weights: Floats2D, pool: Pool) -> memoryview:
    """Q8_0 rounds as activations do. Its blocks have a float16 scale, and then the codes."""
    rows, columns = weights.shape
    activations = zeros((rows, activation_width(columns)))
    activations[:, :columns] = weights
    rounding = Program()
    steps.quantize(rounding, activations, columns)
    pool.run(rounding)
    groups = activations[:, columns:].view(np.uint8)[:, : columns // GROUP * GROUP_BYTES].reshape(-1, GROUP_BYTES)
    scales = groups[:, GROUP_SCALE_AT : GROUP_SCALE_AT + 4].view(np.float32).astype(np.float16)
    return np.hstack([scales.view(np.uint8), groups[:, :GROUP]]).data


def _strips(
    source: Manifest, planned: PlannedTensor, rounding: Rounding, pool: Pool
) -> Iterator[tuple[memoryview, int]]:
    """The tensor's converted bytes, each part with the number of source bytes that it came from."""
    if planned.is_copied:
        yield from _copied(source, planned)
        return
    if planned.is_repacked:
        yield memoryview(_repacked(source, planned)), planned.source_bytes
        return
    columns = math.prod(planned.source.shape[-1:])
    for rows, values, source_bytes in _decoded_strips(source, planned, pool):
        weights = values[: len(rows), :columns]
        if planned.encoding == FLOAT32:
            yield np.ascontiguousarray(weights).data, source_bytes
            continue
        if rounding.row_gains is not None:
            weights *= rounding.row_gains[rows.start : rows.stop, None]
        if rounding.column_gains is not None:
            weights *= rounding.column_gains
        if not (values.min() >= -LARGEST_WEIGHT and values.max() <= LARGEST_WEIGHT):
            raise _bad(source, planned, _NOT_FINITE)
        if planned.encoding == INT8_ROWS:
            yield _int8_rows(weights, pool), source_bytes
            continue
        importance = zeros(padded(columns))
        importance[:columns] = 1 if rounding.importance is None else rounding.importance
        tiles = zeros(ENCODINGS[planned.encoding].nbytes(weights.shape), np.uint8)
        encoding = Program()
        steps.encode(encoding, planned.encoding, values, importance, tiles)
        pool.run(encoding)
        yield tiles.data, source_bytes


def _rounding(planned: PlannedTensor, importance: Importance | None) -> Rounding:
    if importance is None:
        return Rounding()
    return importance.of_expert(*planned.expert) if planned.expert else importance.of_dense(planned.name)


def write(
    source: Manifest,
    tasks: list[Task],
    importance: Importance | None,
    folder: Path,
    pool: Pool,
    advance: Callable[[int], None],
) -> None:
    """They are on the drive when this returns. `advance` is told of source bytes done."""
    for name, some in itertools.groupby(tasks, lambda task: task.file):
        try:
            with (folder / name).open("r+b") as file:
                for task in some:
                    file.seek(task.offset)
                    for data, source_bytes in _strips(source, task.planned, _rounding(task.planned, importance), pool):
                        file.write(data)
                        advance(source_bytes)
                    file.write(bytes(task.planned.padding))
                file.flush()
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # it will be read directly
        except OSError as error:
            raise ColibriError(f"can't write {folder / name}: {error.strerror}") from error
