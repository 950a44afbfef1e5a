"""Quantise a checkpoint into a folder, a strip of rows at a time, so that memory doesn't grow with the model."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import xxhash

from colibri_kernels import ops
from colibri_kernels.encodings import ENCODINGS
from colibri_kernels.layout import PANEL, padded, zeros
from colibri_kernels.pool import Pool
from colibri_kernels.program import Program
from colibrid.convert.plan import Item, ShardPlan
from colibrid.convert.presets import FLOAT32
from colibrid.convert.storage import write_durably
from colibrid.errors import ColibriError
from colibrid.formats.folders import read_documents
from colibrid.formats.manifest import Manifest
from colibrid.machine import default_threads
from colibrid.tiers.files import read_exactly

STRIP_VALUES = 1 << 22
MAX_COLUMNS = 1 << 20  # a strip is at least a panel of whole rows; GLM-5.2's widest has 16,384
# Past this a group's scale would not fit float16.
LARGEST_WEIGHT = 8 * 65504.0


def _strips(source: Manifest, item: Item, pool: Pool) -> Iterator[tuple[memoryview, int]]:
    """The item's converted bytes, each part with the number of source bytes that it came from."""
    tensor, path = item.source, Path(source.folder, item.source.file)
    rows, columns = (math.prod(tensor.shape), 1) if item.encoding == FLOAT32 else tensor.shape
    if not 0 < columns <= MAX_COLUMNS:
        raise ColibriError(f"{item.name} in {path} has {columns} columns; conversion takes 1 to {MAX_COLUMNS}")
    stored, step = ENCODINGS[tensor.encoding], max(1, STRIP_VALUES // padded(columns) // PANEL) * PANEL
    for first in range(0, rows, step):
        shape = (min(step, rows - first), columns)
        raw = np.empty(stored.nbytes(shape), np.uint8)
        offset = tensor.offset + stored.nbytes((first, columns))
        read_exactly(path, source.stamps[tensor.file], offset, raw.size, raw.data, direct=False)
        values = stored.decode(raw, shape)
        if item.encoding == FLOAT32:
            yield values.data, raw.size
            continue
        if not (values.min() >= -LARGEST_WEIGHT and values.max() <= LARGEST_WEIGHT):
            raise ColibriError(f"{item.name} in {path} holds NaN, infinite or huge weights, which can't be quantised")
        if shape != (whole := (padded(shape[0]), padded(columns))):
            values = np.pad(values, [(0, after - before) for before, after in zip(shape, whole, strict=True)])
        tiles, program = zeros(ENCODINGS[item.encoding].nbytes(shape), np.uint8), Program()
        ops.encode(program, item.encoding, values, tiles)
        pool.run(program)
        yield tiles.data, raw.size


def write_model(
    source: Manifest, shards: list[ShardPlan], folder: Path, advance: Callable[[int], None]
) -> tuple[str, list[str]]:
    """Returns the digest, and the documents that were copied. `advance` is told of source bytes done."""
    documents = read_documents(Path(source.folder))
    digest = xxhash.xxh3_128(documents["config.json"].encode())

    def contents(shard: ShardPlan, pool: Pool) -> Iterator[bytes | memoryview]:
        digest.update(shard.header)
        yield shard.header
        for item in shard.items:
            for data, source_bytes in _strips(source, item, pool):
                digest.update(data)
                yield data
                advance(source_bytes)
            yield bytes(item.padding)

    with Pool(default_threads()) as pool:
        for shard in shards:
            write_durably(folder / shard.file, contents(shard, pool))
    for name, text in documents.items():
        write_durably(folder / name, [text.encode()])
    return digest.hexdigest(), list(documents)
