"""F32, F16 and BF16 weights, and FP8 with float32 scales."""

from colibri_kernels.cpu.native.floats import define_floats, define_fp8
from colibri_kernels.cpu.native.simd import read_bf16, read_f16, read_f32, repeat_f32

define_floats("f32", read_f32)
define_floats("f16", read_f16)
define_floats("bf16", read_bf16)
define_fp8("f32", repeat_f32)
