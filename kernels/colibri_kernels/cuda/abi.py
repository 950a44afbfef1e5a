"""What the GPU's kernels and their callers agree on. The tables that it describes are 64-bit words."""

from typing import NamedTuple

TENSOR_CORES = (8, 0)  # the first compute capability whose tensor cores take 32 columns of int8
WARP = 32
ATTENTION_QUERIES = 8  # in one block of threads, which share each read of the cache
ATTENTION_THREADS = 16 * ATTENTION_QUERIES  # a half warp for each query, and a thread for two positions of a split
ABSORB_TOKENS = 4  # in one block of threads
SELECT_THREADS = 256  # one for each value of a byte
SCORED_GROUPS = 16  # of positions, in one block of threads
COPY_WORDS = 4  # for each thread

# One launch of a product may cover several parts: the matrices of a `Matmul`, or the heads of one matrix. A part starts
# with its matrix's fields, which mean what the CPU's do. An expert's addresses count from its slot.
CODES, SCALES, TENSOR_SCALE, TENSOR_SCALE_POWER, DENOMINATOR, HAS_DENOMINATOR = range(6)
COLUMNS, SCALE_ROWS, SCALE_COLUMNS, WHOLE_ROWS = range(6, 10)
# It takes ROWS rows from FIRST_ROW on, and its results are padded with zeros to WRITTEN. The two offsets, in floats,
# are added to each row of the input and output.
FIRST_ROW, ROWS, WRITTEN, X_OFFSET, OUT_OFFSET, PART_WORDS = range(10, 16)


class Launch(NamedTuple):
    kernel: str
    blocks: tuple[int, int, int]
    threads: int
    arguments: tuple[int | float, ...]  # 64-bit integers or addresses, and 32-bit floats
    library: str = "core"  # or that of some families' ops, or an encoding's `kernels`
