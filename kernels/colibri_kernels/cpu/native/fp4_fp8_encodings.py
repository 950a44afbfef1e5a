"""FP4 and pack-quantized int4 in safetensors, and FP8 whose scales are narrower than float32."""

from colibri_kernels.cpu.native.block_products import define_blocks
from colibri_kernels.cpu.native.floats import define_fp8
from colibri_kernels.cpu.native.simd import repeat_bf16, repeat_e8m0, repeat_f16

define_blocks("fp4_fp8")
define_fp8("bf16", repeat_bf16)
define_fp8("f16", repeat_f16)
define_fp8("e8m0", repeat_e8m0)
