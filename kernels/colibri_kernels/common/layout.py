"""The shapes in memory that compiled code and its callers agree on."""

import mmap
from typing import Any

import numpy as np

LANES = 16  # float32 values in a vector, on every back end
GROUP = 32  # columns that share a quantisation scale
PANEL = 32  # rows of a matrix that are multiplied together: two vectors of results
TOKEN_BLOCK = 64  # tokens that are multiplied by one panel while it stays in the L1 cache
KV_BLOCK = 32  # positions in a block of the KV cache
KV_SPLIT = 256  # positions in one split of attention, as in flash decoding
MAX_ITEM_HEADS = 16  # in one work item of attention over a cache of rows
MAX_KEY_DIM = 256  # of a DeltaNet's head, and of an indexer's over compressed rows
MAX_INDEX_VALUES = 1 << 15  # in all heads of such an indexer's query, with its heads padded
MAX_STREAMS = LANES  # of the residual, where a matrix mixes them
MAX_HEAD_DIM = 512  # also of a latent, and of its rotary part
MAX_EXPERTS = 4096
MAX_PACKED_COLUMNS = 1 << 15  # of a quantised matrix that is stored row by row
FP8_BLOCK = 128  # rows, and columns, that share a scale

# A quantised group of activations: 32 int8 codes, their float32 scale, and two int32 offsets. Those are -8 times the
# sum of the codes, and of the first 16.
GROUP_BYTES, GROUP_SCALE_AT, GROUP_OFFSET_AT, GROUP_HALF_OFFSET_AT = 44, 32, 36, 40

# The fields of a matrix descriptor, each a 64-bit word. SCALE_ROWS by SCALE_COLUMNS weights share one of its SCALES.
# Each scale is multiplied by the float32 at TENSOR_SCALE, raised to TENSOR_SCALE_POWER: 1, -1, or 0 if there is none.
# With HAS_DENOMINATOR, that tensor scale is first divided by the float32 at DENOMINATOR.
PRODUCT, READ_ROW, ADDRESS, SCALES, ROWS, COLUMNS = range(6)
SCALE_ROWS, SCALE_COLUMNS, TENSOR_SCALE, TENSOR_SCALE_POWER, DENOMINATOR, HAS_DENOMINATOR, MATRIX_WORDS = range(6, 13)

# An expert's entry in the version table is 0 if it is absent. Otherwise its high half is a version, and its low half
# is the number of its slot's first page.
PAGE_BYTES = 4096
PAGE_MASK = (1 << 32) - 1

# The counters that the expert kernels keep for one layer of one batch.
PENDING, ABSENT, READY, HIDDEN_ITEMS, OUTPUT_ITEMS = range(5)

# An item of a GPU's work list for experts: the address of an expert's slot, its kind (experts of one kind have the same
# encodings), and a range of its assignments.
WORK_SLOT, WORK_KIND, WORK_FIRST, WORK_TOKENS, WORK_WORDS = range(5)

# A run is part of one position's KV state: COUNT elements, STRIDE apart, from OFFSET in a block. GROUP positions share
# one, and the next group's lies POSITION_STRIDE after it. When a position's runs are packed, this one starts at TARGET.
# Offsets and strides are in bytes.
RUN_OFFSET, RUN_COUNT, RUN_STRIDE, RUN_POSITION_STRIDE, RUN_GROUP, RUN_TARGET, RUN_WORDS = range(7)

# A step of a program: a kernel, and the addresses of its arguments, its number of work items and its pause flag.
# Its time is added to one of the pool's timers.
KERNEL, ARGUMENTS, ITEMS, PAUSE, TIMER, STEP_WORDS = range(6)
OTHER, ATTENTION, EXPERTS, TIMERS = range(4)
# What a pool's caller and its compiled code tell each other: the address of the steps, and where they stopped.
TABLE, DONE, IS_PAUSED, PROGRESS_WORDS = range(4)

# The counters that a pool's threads share, a cache line apart where different threads write them.
UNFINISHED, POOL_WORDS = 0, 24
STEP, IS_RESTING = range(8, 10)
SLEEPERS, WAKE_COUNT, CLOSED = range(16, 19)
# Each thread also has a word for its share of a step. CPUs fetch cache lines in pairs, so those lie two apart.
SHARE_WORDS = 16

Floats1D = np.ndarray[tuple[int], np.dtype[np.float32]]
Floats2D = np.ndarray[tuple[int, int], np.dtype[np.float32]]
Ints1D = np.ndarray[tuple[int], np.dtype[np.int64]]
Ints2D = np.ndarray[tuple[int, int], np.dtype[np.int64]]
Ints3D = np.ndarray[tuple[int, int, int], np.dtype[np.int64]]
Bytes1D = np.ndarray[tuple[int], np.dtype[np.uint8]]


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def padded(count: int) -> int:
    """Rows and columns are padded with zeros to whole panels and groups."""
    return (count + GROUP - 1) // GROUP * GROUP


def zero_padded(values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """A copy whose rows are padded."""
    columns = values.shape[-1]
    return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, padded(columns) - columns)])


def zeros(shape: int | tuple[int, ...], dtype: type[np.generic] = np.float32) -> np.ndarray[Any, Any]:
    """Zeros that start on a cache line, so that no vector straddles two.

    No other array shares their pages, so they can be page-locked for a GPU.
    """
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(nbytes + 2 * mmap.PAGESIZE + 64, np.uint8)
    start = mmap.PAGESIZE + -memory.ctypes.data % 64
    return memory[start : start + nbytes].view(dtype).reshape(shape)


def activation_width(columns: int) -> int:
    """The width of a row of activations: its padded float32 values, then the same values as quantised groups.

    Float weights read the first part, and quantised weights the second.
    """
    return padded(columns) + ceil_div(ceil_div(columns, GROUP) * GROUP_BYTES, 4 * LANES) * LANES


def kv_head_values(head_dim: int) -> int:
    """The size of one head of one layer in a KV block: keys as [dim, position], then values as [position, dim].

    The values' dim is padded.
    """
    return (head_dim + padded(head_dim)) * KV_BLOCK


def partial_values(dim: int) -> int:
    """The size of one query's partial result for one split: its values, its maximum, and its sum of exponentials."""
    return padded(dim) + LANES


def latent_values(rank: int, rotary: int) -> int:
    """The size of one position's entry under latent attention: the latent, then the rotary key that heads share."""
    return padded(rank) + padded(rotary)


def compressed_values(dim: int, ratio: int) -> int:
    """The size in a KV block of the rows of groups of `ratio` positions. A longer group leaves some blocks empty."""
    return ceil_div(KV_BLOCK, ratio) * padded(dim)


def compressor_values(dim: int, overlaps: bool) -> int:
    """The size of a compressor's recurrent state. A column of a group has its highest gate, and two running sums."""
    return 3 * (1 + overlaps) * padded(dim)
