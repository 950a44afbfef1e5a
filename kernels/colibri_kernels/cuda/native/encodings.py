"""Each encoding's library, made from its row in `quant/encodings.py`."""

from colibri_kernels.common.layout import GROUP
from colibri_kernels.cuda.abi import TENSOR_CORES
from colibri_kernels.cuda.native import group_products, lane_products
from colibri_kernels.cuda.native.group_products import Groups
from colibri_kernels.cuda.native.lane_products import Lanes
from colibri_kernels.cuda.native.language import kernel
from colibri_kernels.cuda.native.products import product_kernel
from colibri_kernels.cuda.native.unpacking import block_unpacker, row_unpacker, tile_unpacker
from colibri_kernels.cuda.tuning import MATRIX_ROWS, MATRIX_TOKENS, VECTOR_ROWS
from colibri_kernels.quant.encodings import ENCODINGS
from colibri_kernels.quant.kinds import Encoding


def _define_by_groups(library: str, groups: Groups) -> None:
    kernel(product_kernel(VECTOR_ROWS, 1, group_products.vector_product(groups)), "vector_product", library)
    by_dp4a = product_kernel(MATRIX_ROWS, MATRIX_TOKENS, group_products.matrix_product(groups, False))
    by_mma = product_kernel(MATRIX_ROWS, MATRIX_TOKENS, group_products.matrix_product(groups, True))
    kernel(by_dp4a, "matrix_product", library)
    kernel(by_mma, "tensor_core_product", library, TENSOR_CORES)
    kernel(group_products.row_decoder(groups), library=library)


def _define_by_lanes(library: str, lanes: Lanes) -> None:
    kernel(product_kernel(VECTOR_ROWS, 1, lane_products.vector_product(lanes)), "vector_product", library)
    kernel(product_kernel(MATRIX_ROWS, MATRIX_TOKENS, lane_products.matrix_product(lanes)), "matrix_product", library)
    kernel(lane_products.row_decoder(lanes), library=library)


def _define(library: str, encoding: Encoding) -> None:
    if block := encoding.block:
        sub_blocks = GROUP // block.sub_block
        _define_by_groups(library, Groups(block_unpacker(block), sub_blocks, block.minimum is not None, False))
    elif encoding.library == "transposed":
        _define_by_lanes(library, lane_products.transposed(library.removesuffix("_transposed")))
    elif encoding.code is None:
        lanes = lane_products.fp8(encoding.scale_type) if encoding.quantised else lane_products.floats(library)
        _define_by_lanes(library, lanes)
    elif encoding.tile_bytes:
        _define_by_groups(library, Groups(tile_unpacker(encoding.code, encoding.tile_bytes), 1, False, True))
    else:
        _define_by_lanes(library, lane_products.packed_rows(row_unpacker(encoding.code, encoding)))


for _library, _encoding in {each.kernels: each for each in ENCODINGS.values()}.items():
    _define(_library, _encoding)
