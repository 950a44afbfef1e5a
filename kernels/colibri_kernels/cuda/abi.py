"""What the GPU's kernels and their callers agree on. The source is in `native/`.

The GPU works on launch descriptors, one for each (token, expert) assignment. A descriptor is a header, which says where
the expert lies, and then the token's quantised activations. Three launches compute any number of descriptors:
`products` for gate and up, `activate`, and `products` for down.
"""

import functools
from typing import NamedTuple

from colibri_kernels import KernelError
from colibri_kernels.common.code_cache import cache_path, load_compiled
from colibri_kernels.common.layout import GROUP, GROUP_BYTES, PANEL, ceil_div
from colibri_kernels.quant.encodings import ENCODINGS

# What a header holds for each encoding that a GPU can compute: the number of its kernel.
ENCODING_IDS = {name: int(each.cuda_kernel) for name, each in ENCODINGS.items() if each.cuda_kernel is not None}

# A header is 64-bit words: these for each of gate, up and down, and then the address of the expert's slot.
# A matrix's addresses count from there, and are multiples of 16.
ENCODING_ID, CODES, SCALES, SCALE_COLUMNS, MATRIX_WORDS = range(5)
SLOT, HEADER_WORDS = 3 * MATRIX_WORDS, 3 * MATRIX_WORDS + 1

PRODUCT_THREADS = 256


class Launch(NamedTuple):
    kernel: str
    blocks: tuple[int, int, int]
    threads: int
    arguments: tuple[int | float, ...]  # 64-bit integers and 32-bit floats


class Shape(NamedTuple):
    """An expert's dimensions, and the memory that one assignment takes."""

    model_dim: int
    hidden_dim: int

    @property
    def input_bytes(self) -> int:
        return ceil_div(self.model_dim, GROUP) * GROUP_BYTES

    @property
    def descriptor_words(self) -> int:
        return HEADER_WORDS + ceil_div(self.input_bytes, 8)

    @property
    def scratch_bytes(self) -> int:
        return ceil_div(self.hidden_dim, GROUP) * (2 * 4 * GROUP + GROUP_BYTES)

    @property
    def output_bytes(self) -> int:
        return ceil_div(self.model_dim, PANEL) * 4 * PANEL


def launches(
    shape: Shape, activation: tuple[float, float], count: int, descriptors: int, scratch: int, outputs: int
) -> list[Launch]:
    """Return the launches that compute `count` descriptors. The last three arguments are addresses on the GPU."""
    model_dim, hidden_dim = shape
    stride = 8 * shape.descriptor_words
    groups = ceil_div(hidden_dim, GROUP)
    panels = ceil_div(model_dim, PANEL)
    hidden = scratch + count * groups * 2 * 4 * GROUP
    first = (descriptors, stride, 0, descriptors + 8 * HEADER_WORDS, stride, hidden_dim, model_dim, scratch)
    second = (descriptors, stride, 2, hidden, groups * GROUP_BYTES, model_dim, hidden_dim, outputs)
    return [
        Launch("products", (count, groups, 2), PRODUCT_THREADS, first),
        Launch("activate", (count, groups, 1), GROUP, (scratch, *activation, hidden)),
        Launch("products", (count, panels, 1), PRODUCT_THREADS, second),
    ]


@functools.cache
def load_ptx() -> dict[str, bytes]:
    """Return each kernel's PTX, by name. The driver turns it into code for the card, and caches that itself."""
    from importlib import metadata  # slow to import, and most clients have no GPU

    try:
        compiler = metadata.version("numba-cuda")
    except metadata.PackageNotFoundError:
        raise KernelError("numba-cuda is not installed (in a clone: pip install '.[cuda]')") from None
    names, code = load_compiled(cache_path("gpu", compiler), "GPU kernels", ["colibri_kernels.cuda.native.build"])
    return dict(zip(names, code.split(b"\0"), strict=True))
