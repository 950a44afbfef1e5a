"""The product of one block of some rows with one token. Its codes go from unpacking to multiplying in registers.

The sums are those of `block_products.py`, in the same order. Where a vector takes two registers, only the lanes of
its first half are used, and LLVM drops all work on the rest. With all 16, the codes would spill to memory.
"""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from colibri_kernels.common.layout import (
    GROUP,
    GROUP_BYTES,
    GROUP_HALF_OFFSET_AT,
    GROUP_OFFSET_AT,
    GROUP_SCALE_AT,
    LANES,
)
from colibri_kernels.cpu.native.language import BACKEND, F32, I32, I64, Floats, Ints, primitive
from colibri_kernels.cpu.native.simd import Builder, call, emit_prefetch, pick_lanes, pointer, repeated
from colibri_kernels.cpu.native.strips import as_bytes, ints
from colibri_kernels.cpu.native.unpacking import block_codes, block_scales, block_strip, code_bias, steps_in_16_bits
from colibri_kernels.quant.blocks import Grid, QuantFormat

FUSED_ROWS = LANES * BACKEND.product_strips // 2

# (address, offsets, activations, ahead, total, multiplier, divisor), as for `Unpack`. It returns the new total, and
# prefetches as many bytes as it reads, from `ahead` on.
Accumulate = Callable[[int, int, int, int, Floats, Floats, Floats], Floats]


class _Activations:
    """A token's quantised groups, from the block's first on. Each value is repeated in all lanes."""

    def __init__(self, builder: Builder, address: int) -> None:
        self._builder = builder
        self._address = address

    def _read(self, column: int, at: int, kind: Any) -> Any:
        builder = self._builder
        place = builder.add(self._address, I64(column // GROUP * GROUP_BYTES + at))
        return repeated(builder, builder.load(pointer(builder, place, kind), align=1))

    def codes(self, column: int) -> Any:
        return self._read(column, column % GROUP, I32)

    def scale(self, column: int) -> Any:
        return self._read(column, GROUP_SCALE_AT, F32)

    def offset(self, column: int, sub_block: int) -> Any:
        """-8 times the sum of the codes of the sub-block that starts at `column`."""
        whole = self._read(column, GROUP_OFFSET_AT, I32)
        if sub_block == GROUP:
            return whole
        half = self._read(column, GROUP_HALF_OFFSET_AT, I32)
        return self._builder.sub(whole, half) if column % GROUP else half


def _fma(builder: Builder, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fma.v{LANES}f32", Floats.llvm, a, b, c)


def _used_lanes(builder: Builder, x: Any, filler: Any) -> Any:
    return pick_lanes(builder, x, x.type(filler), [*range(FUSED_ROWS), *range(LANES + FUSED_ROWS, 2 * LANES)])


def _in_order(builder: Builder, x: Any) -> Any:
    """As `simd.in_order`. LLVM can't see through it, so a constant that has passed it stays in a register."""
    return call(builder, "simd.in_order", Ints.llvm, _used_lanes(builder, x, ir.Undefined))


def _keep_in_place(builder: Builder) -> None:
    """Empty assembly. Nothing waits for a prefetch, so without this LLVM moves them all to the end of a block."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)


def gains_by_fusing(block: QuantFormat) -> bool:
    """With AVX2, a codebook's gathers take the time either way. Other back ends have not been measured."""
    if block.has_scales_apart:
        return False
    return FUSED_ROWS == LANES or ("avx2" in BACKEND.cpu_flags and not isinstance(block.code, Grid))


def accumulator(block: QuantFormat) -> Accumulate:
    run = steps_in_16_bits(block.code)
    dot = "unsigned" if run else "byte"
    bias = code_bias(block.code)
    size = block.sub_block
    # Prefetches are spread over a block's steps. In one burst they stall the core, and then memory stands idle.
    lines = range(0, FUSED_ROWS * block.nbytes, 64)
    steps = block.columns // 4

    @primitive
    def accumulate(
        builder: Builder,
        address: int,
        offsets: int,
        activations: int,
        ahead: int,
        total: Floats,
        multiplier: Floats,
        divisor: Floats,
    ) -> Floats:
        strip = block_strip(builder, block, address, offsets)
        strip.mask_of = functools.cache(lambda bits: _in_order(builder, ints(bits)))
        x = _Activations(builder, activations)
        scales = block_scales(strip, block, block.sub_blocks, multiplier, divisor)

        def prefetch(step: int) -> None:
            for line in lines[len(lines) * step // steps : len(lines) * (step + 1) // steps]:
                emit_prefetch(builder, builder.add(ahead, I64(line)))
                if FUSED_ROWS == LANES:  # With fewer, `_in_order` holds them.
                    _keep_in_place(builder)

        def correction(start: int) -> Any:
            return builder.mul(x.offset(start, size), ints(1 if bias is None else bias // 8))

        def finish(start: int, total: Any) -> Any:
            scale, minimum = next(scales)
            whole = call(builder, f"simd.{dot}_end", Ints.llvm, sums[start], before[start])
            total = _fma(builder, builder.sitofp(whole, Floats.llvm), builder.fmul(scale, x.scale(start)), total)
            if minimum is None:
                return total
            offset = builder.sitofp(x.offset(start, size), Floats.llvm)
            return _fma(builder, minimum, builder.fmul(offset, x.scale(start)), total)

        # Codes come in the order that they are stored in, but sub-blocks join the total in the order of their columns.
        sums: dict[int, Any] = {}
        before: dict[int, Any] = {}  # what the sum was when its latest run of steps began
        added = Counter[int]()
        unfinished = 0
        prefetch(0)
        for step, (column, codes) in enumerate(block_codes(strip, block), 1):
            prefetch(step)
            start = column - column % size
            if start not in sums:
                before[start] = correction(start)
                sums[start] = call(builder, f"simd.{dot}_begin", Ints.llvm, before[start])
            elif run and not added[start] % (4 * run):
                before[start] = call(builder, "simd.unsigned_end", Ints.llvm, sums[start], before[start])
                sums[start] = call(builder, "simd.unsigned_begin", Ints.llvm, before[start])
            operands = (as_bytes(builder, codes), as_bytes(builder, x.codes(column)))
            sums[start] = _in_order(builder, call(builder, f"simd.{dot}_add", Ints.llvm, sums[start], *operands))
            added[start] += 4
            while added[unfinished] == size:
                total = finish(unfinished, total)
                unfinished += size
        return _used_lanes(builder, total, 0.0)

    return accumulate
