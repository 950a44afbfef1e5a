"""Looking a strip's codes up in a codebook, for GGUF's IQ1, IQ2 and IQ3 types.

Where the CPU permutes bytes, the codebook goes through registers, 128 entries at a time, and each instruction serves
64 indices. That is several times faster than the gathers that other back ends use.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from colibri_kernels.cpu.native.language import BACKEND, I8, I32, Bytes, Ints
from colibri_kernels.cpu.native.simd import Builder, call
from colibri_kernels.cpu.native.strips import EACH_BYTE, Strip, as_bytes, ints, look_up, merge, multishift, spread
from colibri_kernels.quant.blocks import Grid
from colibri_kernels.quant.codebooks import SIGN_BIT, Codebook, load_codebook

_PERMUTED_ENTRIES = 128
_INDEX_VECTORS = 4  # that are looked up together, so that they share each load of the codebook
_ODD_PARITY = [-128 * (nibble.bit_count() % 2) for nibble in range(16)]


def _sign_bytes(strip: Strip, grid: Grid, column: int) -> Any:
    """For the 32 columns from `column` on, a byte of signs for each eight."""
    builder = strip.builder
    signs = strip.four([grid.signs.parts(column // 8 + each)[0] for each in range(4)])
    if grid.signs.width == 7:
        folded = builder.and_(builder.xor(signs, builder.lshr(signs, ints(4))), ints(15 * EACH_BYTE))
        signs = builder.or_(signs, look_up(builder, _ODD_PARITY, folded))
    return signs


def _sign_positions(grid: Grid, column: int) -> list[int]:
    """Where the signs of four columns lie in their `_sign_bytes`."""
    if grid.signs.width > 1:
        return [column % 32 + each for each in range(4)]
    # Eights that share one bit are all given the first's, so that it is spread only once.
    first = next(x for x in range(4) if grid.signs.parts(column // 32 * 4 + x) == grid.signs.parts(column // 8))
    return [8 * first] * 4


def _in_memory(builder: Builder, name: str, codebook: Codebook) -> Any:
    if name not in builder.module.globals:
        words = codebook.words()
        table = ir.GlobalVariable(builder.module, ir.ArrayType(I32, len(words)), name)
        table.initializer = table.value_type(words)
        table.global_constant = True
        table.linkage = "internal"
    return builder.bitcast(builder.module.globals[name], I8.as_pointer())


def _by_gathers(strip: Strip, grid: Grid, columns: int) -> Iterator[Any]:
    builder = strip.builder
    codebook = load_codebook(grid.codebook)
    table = _in_memory(builder, grid.codebook, codebook)
    for column in range(0, columns, 4):
        if column % 32 == 0:
            signs = _sign_bytes(strip, grid, column)
        if column % codebook.columns == 0:
            entry = call(builder, "simd.gather", Ints.llvm, table, strip.bits(grid.indices, column // codebook.columns))
        levels = builder.and_(builder.lshr(entry, ints(column % codebook.columns)), ints(15 * EACH_BYTE))
        yield builder.or_(levels, spread(builder, signs, _sign_positions(grid, column), 1, SIGN_BIT))


def _split_indices(strip: Strip, grid: Grid, first: int) -> tuple[Any, Any]:
    """Four indices of each row: their low bytes, and which 128 entries each is among."""
    builder = strip.builder
    low_bytes, *high_bits = zip(*(grid.indices.parts(first + each) for each in range(4)), strict=True)
    low = strip.four(low_bytes)
    run = builder.and_(builder.lshr(low, ints(7)), ints(EACH_BYTE))
    for fields in high_bits:
        run = builder.or_(run, strip.four(fields, shift=1))
    return as_bytes(builder, low), as_bytes(builder, run)


def _permute(builder: Builder, codebook: Codebook, indices: Sequence[tuple[Any, Any]]) -> list[list[Any]]:
    """An entry is packed in 16 bits. For each vector of indices, return the entries' low bytes and their high bytes."""
    level_bits = 16 // codebook.columns
    packed = (codebook.entries.astype(np.int64) << level_bits * np.arange(codebook.columns)).sum(axis=1)
    halves = packed.astype("<u2").view(np.int8).reshape(-1, 2, 64, 2)
    # A byte holds its index until its own run of entries comes, and its result from then on.
    found = [[low, low] for low, _ in indices]
    for number, run_halves in enumerate(halves):
        for (_, run), results in zip(indices, found, strict=True):
            is_in_run = builder.icmp_unsigned("==", run, Bytes.llvm(number))
            for byte in range(2):
                first, second = (Bytes.llvm(half[:, byte].tolist()) for half in run_halves)
                entries = call(builder, "simd.permute", Bytes.llvm, first, results[byte], second)
                results[byte] = builder.select(is_in_run, entries, results[byte])
    return [[builder.bitcast(each, Ints.llvm) for each in results] for results in found]


def _levels(builder: Builder, codebook: Codebook, low: Any, high: Any) -> Iterator[Any]:
    """The levels of four entries, four columns at a time, each with junk in the bits above it."""
    if codebook.columns == 8:
        for entry in range(4):
            for half in (low, high):
                yield multishift(builder, half, [8 * entry + 2 * each for each in range(4)])
        return
    even = merge(builder, 0x00FF00FF, low, builder.shl(high, ints(8)))
    odd = merge(builder, 0x00FF00FF, builder.lshr(low, ints(8)), high)
    for entry in range(4):
        yield multishift(builder, odd if entry % 2 else even, [16 * (entry // 2) + 4 * each for each in range(4)])


def _by_permutes(strip: Strip, grid: Grid, columns: int) -> Iterator[Any]:
    builder = strip.builder
    codebook = load_codebook(grid.codebook)
    level_mask = 3 if codebook.columns == 8 else 7
    column = 0
    while column < columns:
        first = column // codebook.columns
        indices = [_split_indices(strip, grid, first + 4 * each) for each in range(_INDEX_VECTORS)]
        for low, high in _permute(builder, codebook, indices):
            for levels in _levels(builder, codebook, low, high):
                if column % 32 == 0:
                    sign_bytes = _sign_bytes(strip, grid, column)
                signs = multishift(builder, sign_bytes, [each - SIGN_BIT for each in _sign_positions(grid, column)])
                yield merge(builder, level_mask * EACH_BYTE, levels, signs)
                column += 4


def grid_codes(strip: Strip, grid: Grid, columns: int, bias: int) -> Iterator[Any]:
    """A block's codes plus `bias`, four columns of each row at a time."""
    codebook = load_codebook(grid.codebook)
    table = [value + bias for value in codebook.table]
    if codebook.columns == 8:  # its levels take two bits, and the third may be junk
        table = [table[nibble & ~4] for nibble in range(16)]
    find = _by_permutes if BACKEND.has_byte_permutes else _by_gathers
    return (look_up(strip.builder, table, nibbles) for nibbles in find(strip, grid, columns))
