"""GGUF's quantisation types with a codebook."""

from colibri_kernels.cpu.native.block_products import define_blocks

define_blocks("iq")
