"""What the GPU's kernels and their callers agree on. The source is in `native/`.

The GPU works on orders. An order is one token for one expert: where the expert lies, and the token's quantised
activations. Three launches fill any number of orders: `products` for gate and up, `activate`, and `products` for down.
"""

import functools
from importlib import metadata
from typing import NamedTuple

from colibri_kernels import KernelError
from colibri_kernels.common.code_cache import cache_path, load_compiled
from colibri_kernels.common.layout import GROUP, GROUP_BYTES, PANEL, pieces_of
from colibri_kernels.quant.encodings import ENCODINGS

INT4_TILES, INT8_TILES, INT4_ROWS, Q4_K, Q6_K = range(5)
FORMS = {
    "int4-tile-v1": INT4_TILES,
    "int8-tile-v1": INT8_TILES,
    **{name: INT4_ROWS for name, encoding in ENCODINGS.items() if encoding.kernels.endswith("rows4")},
    "gguf-q4_k-v1": Q4_K,
    "gguf-q6_k-v1": Q6_K,
}

# An order starts with 64-bit words: these for each of gate, up and down, and then the address of the expert's slot.
# A matrix's addresses count from there, and are multiples of 16.
FORM, CODES, SCALES, SCALE_COLUMNS, MATRIX_WORDS = range(5)
SLOT, HEADING_WORDS = 3 * MATRIX_WORDS, 3 * MATRIX_WORDS + 1

PRODUCT_THREADS = 256


class Launch(NamedTuple):
    kernel: str
    blocks: tuple[int, int, int]
    threads: int
    arguments: tuple[int | float, ...]  # 64-bit integers and 32-bit floats


class Shape(NamedTuple):
    """Of an expert, and so of the memory that an order takes."""

    model_dim: int
    hidden_dim: int

    @property
    def input_bytes(self) -> int:
        return pieces_of(self.model_dim, GROUP) * GROUP_BYTES

    @property
    def order_words(self) -> int:
        return HEADING_WORDS + pieces_of(self.input_bytes, 8)

    @property
    def scratch_bytes(self) -> int:
        return pieces_of(self.hidden_dim, GROUP) * (2 * 4 * GROUP + GROUP_BYTES)

    @property
    def output_bytes(self) -> int:
        return pieces_of(self.model_dim, PANEL) * 4 * PANEL


def launches(
    shape: Shape, activation: tuple[float, float], count: int, orders: int, scratch: int, outputs: int
) -> list[Launch]:
    """For `count` orders. The other arguments are addresses on the GPU."""
    (model_dim, hidden_dim), stride = shape, 8 * shape.order_words
    groups, panels = pieces_of(hidden_dim, GROUP), pieces_of(model_dim, PANEL)
    hidden = scratch + count * groups * 2 * 4 * GROUP
    first = (orders, stride, 0, orders + 8 * HEADING_WORDS, stride, hidden_dim, model_dim, scratch)
    second = (orders, stride, 2, hidden, groups * GROUP_BYTES, model_dim, hidden_dim, outputs)
    return [
        Launch("products", (count, groups, 2), PRODUCT_THREADS, first),
        Launch("activate", (count, groups, 1), GROUP, (scratch, *activation, hidden)),
        Launch("products", (count, panels, 1), PRODUCT_THREADS, second),
    ]


@functools.cache
def load_ptx() -> dict[str, bytes]:
    """By kernel. The driver turns it into code for the card, and caches that itself."""
    try:
        compiler = metadata.version("numba-cuda")
    except metadata.PackageNotFoundError:
        raise KernelError("numba-cuda is not installed (in a clone: pip install '.[cuda]')") from None
    names, code = load_compiled(cache_path("gpu", compiler), "GPU kernels", ["colibri_kernels.cuda.native.build"])
    return dict(zip(names, code.split(b"\0"), strict=True))
