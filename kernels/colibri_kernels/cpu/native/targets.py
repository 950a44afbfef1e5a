"""Each back end's version of the few intrinsics that differ between instruction sets."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from colibri_kernels.common.layout import LANES
from colibri_kernels.cpu.backends import Backend
from colibri_kernels.cpu.native.language import I8, I16, I32, I64, Bytes, Floats, Ints
from colibri_kernels.cpu.native.simd import HALVES, Builder, call, first_lanes, pick_lanes

Rules = dict[str, Callable[..., Any]]

_INTS = Ints.llvm
_BYTES = Bytes.llvm
_FLOATS = Floats.llvm
_SHORTS = ir.VectorType(I16, 2 * LANES)
_F16 = ir.VectorType(ir.HalfType(), LANES)
_IN_MEMORY = {"f32": _FLOATS, "i16": HALVES, "i8": ir.VectorType(I8, LANES)}

SIGNATURES = {
    # Of only the first so many lanes. Numba must not see masked loads: it would make each a load for every lane.
    **{f"read_{name}": ir.FunctionType(x, [x.as_pointer(), I64]) for name, x in _IN_MEMORY.items()},
    **{f"write_{name}": ir.FunctionType(ir.VoidType(), [x.as_pointer(), I64, x]) for name, x in _IN_MEMORY.items()},
    "unsigned_begin": ir.FunctionType(_INTS, [_INTS]),
    "unsigned_add": ir.FunctionType(_INTS, [_INTS, _BYTES, _BYTES]),
    "unsigned_end": ir.FunctionType(_INTS, [_INTS, _INTS]),
    "byte_begin": ir.FunctionType(_INTS, [_INTS]),
    "byte_add": ir.FunctionType(_INTS, [_INTS, _BYTES, _BYTES]),
    "byte_end": ir.FunctionType(_INTS, [_INTS, _INTS]),
    "in_order": ir.FunctionType(_INTS, [_INTS]),
    "look_up": ir.FunctionType(_BYTES, [_BYTES, _BYTES]),  # 16 entries, repeated in each 128 bits, and the indices
    "gather": ir.FunctionType(_INTS, [I8.as_pointer(), _INTS]),  # 32-bit words, from a table and their indices
    # Only with `has_byte_permutes`, where `look_up` also ignores the high nibble of an index.
    "permute": ir.FunctionType(_BYTES, [_BYTES] * 3),  # 64 entries, indices of 7 bits, and 64 more entries
    "multishift": ir.FunctionType(_BYTES, [_BYTES, _BYTES]),  # each byte's first bit within 64, and the bits
    # Only with `multiplies_pairs`. In each 128 bits: 2 by 2 sums, and two rows of 8 bytes of each factor.
    "matrix_add": ir.FunctionType(_INTS, [_INTS, _BYTES, _BYTES]),
    "from_halves": ir.FunctionType(_FLOATS, [HALVES]),
    "to_halves": ir.FunctionType(HALVES, [_FLOATS]),
    "relax": ir.FunctionType(ir.VoidType(), []),
}


def _joined(builder: Builder, parts: list[Any]) -> Any:
    while len(parts) > 1:
        both = range(2 * parts[0].type.count)
        parts = [pick_lanes(builder, low, high, both) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _by_register(builder: Builder, instruction: str, registers: int, result: ir.VectorType, *operands: Any) -> Any:
    """Apply an instruction to each register's worth of the operands, and join the results."""
    parts = []
    for index in range(registers):
        widths = ((operand, operand.type.count // registers) for operand in operands)
        slices = [pick_lanes(builder, x, x, range(index * width, (index + 1) * width)) for x, width in widths]
        parts.append(call(builder, instruction, ir.VectorType(result.element, result.count // registers), *slices))
    return _joined(builder, parts)


def _read(builder: Builder, address: Any, count: Any) -> Any:
    """A masked load is slower than a plain one on most CPUs, and a row needs at most one."""
    vector = address.type.pointee
    with builder.if_then(builder.icmp_signed(">=", count, I64(LANES)), likely=True):
        builder.ret(builder.load(address, align=1))
    name = f"llvm.masked.load.v{LANES}{vector.element.intrinsic_name}.p0"
    return call(builder, name, vector, address, I32(1), first_lanes(builder, count), vector(None))


def _write(builder: Builder, address: Any, count: Any, value: Any) -> None:
    """A masked store is many times slower than a plain one on AMD's AVX2."""
    with builder.if_then(builder.icmp_signed(">=", count, I64(LANES)), likely=True):
        builder.store(value, address, align=1)
        builder.ret_void()
    name = f"llvm.masked.store.v{LANES}{value.type.element.intrinsic_name}.p0"
    call(builder, name, ir.VoidType(), value, address, I32(1), first_lanes(builder, count))


def _portable_dot(builder: Builder, sums: Any, weights: Any, activations: Any) -> Any:
    wide = ir.VectorType(I16, 4 * LANES)
    products = builder.mul(builder.sext(weights, wide), builder.sext(activations, wide))
    for column in range(4):
        sums = builder.add(sums, builder.sext(pick_lanes(builder, products, products, range(column, 64, 4)), _INTS))
    return sums


def _portable_look_up(builder: Builder, table: Any, indices: Any) -> Any:
    found = _BYTES(0)
    for index in range(16):
        entry = pick_lanes(builder, table, table, [index] * _BYTES.count)
        found = builder.select(builder.icmp_signed("==", indices, _BYTES(index)), entry, found)
    return found


def _look_up(instruction: str, registers: int) -> Callable[..., Any]:
    return lambda builder, table, indices: _by_register(builder, instruction, registers, _BYTES, table, indices)


def _portable_gather(builder: Builder, table: Any, indices: Any) -> Any:
    words = builder.bitcast(table, I32.as_pointer())
    found = _INTS(ir.Undefined)
    for lane in map(I32, range(LANES)):
        word = builder.load(builder.gep(words, [builder.extract_element(indices, lane)]))
        found = builder.insert_element(found, word, lane)
    return found


def _avx2_gather(builder: Builder, table: Any, indices: Any) -> Any:
    half = ir.VectorType(I32, LANES // 2)
    halves = (pick_lanes(builder, indices, indices, range(first, first + half.count)) for first in (0, half.count))
    found = [call(builder, "llvm.x86.avx2.gather.d.d.256", half, half(0), table, x, half(-1), I8(4)) for x in halves]
    return pick_lanes(builder, found[0], found[1], range(LANES))


def _portable_from_halves(builder: Builder, halves: Any) -> Any:
    """Move the bits into place, and let a multiplication mend the exponent, of subnormals too."""
    bits = builder.zext(halves, _INTS)
    moved = builder.shl(builder.and_(bits, _INTS(0x7FFF)), _INTS(13))
    finite = builder.bitcast(builder.fmul(builder.bitcast(moved, _FLOATS), _FLOATS(2.0**112)), _INTS)
    is_finite = builder.icmp_signed("<", moved, _INTS(0x7C00 << 13))
    size = builder.select(is_finite, finite, builder.or_(moved, _INTS(0x7F800000)))
    return builder.bitcast(builder.or_(size, builder.shl(builder.and_(bits, _INTS(0x8000)), _INTS(16))), _FLOATS)


def _portable_to_halves(builder: Builder, x: Any) -> Any:
    """For values in range. Below 2^-14, adding 0.5 rounds to a subnormal's steps; above, we round the bits."""
    bits = builder.bitcast(x, _INTS)
    size = builder.and_(bits, _INTS(0x7FFFFFFF))
    lifted = builder.bitcast(builder.fadd(builder.bitcast(size, _FLOATS), _FLOATS(0.5)), _INTS)
    to_even = builder.and_(builder.lshr(size, _INTS(13)), _INTS(1))
    normal = builder.lshr(builder.add(builder.add(size, _INTS(0xFFF - (112 << 23))), to_even), _INTS(13))
    is_small = builder.icmp_signed("<", size, _INTS(113 << 23))
    half = builder.select(is_small, builder.sub(lifted, _INTS(0x3F000000)), normal)
    return builder.trunc(builder.or_(half, builder.and_(builder.lshr(bits, _INTS(16)), _INTS(0x8000))), HALVES)


_PORTABLE: Rules = {
    **{f"read_{name}": _read for name in _IN_MEMORY},
    **{f"write_{name}": _write for name in _IN_MEMORY},
    "unsigned_begin": lambda builder, offset: offset,
    "unsigned_add": _portable_dot,
    "unsigned_end": lambda builder, sums, offset: sums,
    "byte_begin": lambda builder, offset: _INTS(0),
    "byte_add": _portable_dot,
    "byte_end": lambda builder, sums, offset: sums,
    "in_order": lambda builder, x: x,
    "look_up": _portable_look_up,
    "gather": _portable_gather,
    "from_halves": _portable_from_halves,
    "to_halves": _portable_to_halves,
    "relax": lambda builder: None,
}

_HARDWARE_HALVES: Rules = _PORTABLE | {
    "from_halves": lambda builder, halves: builder.fpext(builder.bitcast(halves, _F16), _FLOATS),
    "to_halves": lambda builder, x: builder.bitcast(builder.fptrunc(x, _F16), HALVES),
}


def _in_order(builder: Builder, x: Any) -> Any:
    """Empty assembly for each of a vector's two registers. LLVM may not move one such past another."""
    half = ir.VectorType(I32, LANES // 2)
    halves = []
    for first in (0, half.count):
        register = pick_lanes(builder, x, x, range(first, first + half.count))
        halves.append(builder.asm(ir.FunctionType(half, [half]), "", "=x,0", [register], side_effect=True))
        halves[-1].attributes.add("readnone")  # or all that has been loaded would be loaded again
    return _joined(builder, halves)


_X86: Rules = _HARDWARE_HALVES | {
    "in_order": _in_order,
    "look_up": _look_up("llvm.x86.avx2.pshuf.b", 2),
    "gather": _avx2_gather,
    "relax": lambda builder: call(builder, "llvm.x86.sse2.pause", ir.VoidType()),
}


def _byte_pairs(builder: Builder, unsigned: Any, signed: Any) -> Any:
    return _by_register(builder, "llvm.x86.avx2.pmadd.ub.sw", 2, _SHORTS, unsigned, signed)


def _short_pairs(builder: Builder, shorts: Any) -> Any:
    return _by_register(builder, "llvm.x86.avx2.pmadd.wd", 2, _INTS, shorts, _SHORTS(1))


def _avx2_unsigned_add(builder: Builder, sums: Any, weights: Any, activations: Any) -> Any:
    """In 16 bits. A whole group of nibbles fits: 8 steps of 2 products of at most 15 x 127."""
    return builder.bitcast(
        builder.add(builder.bitcast(sums, _SHORTS), _byte_pairs(builder, weights, activations)), _INTS
    )


def _avx2_byte_add(builder: Builder, sums: Any, weights: Any, activations: Any) -> Any:
    """The instruction wants one side unsigned, and would saturate at 255: move the weights' signs over instead."""
    sizes, signed = (
        _by_register(builder, "llvm.x86.avx2.psign.b", 2, _BYTES, x, weights) for x in (weights, activations)
    )
    return builder.add(sums, _short_pairs(builder, _byte_pairs(builder, sizes, signed)))


_AVX2: Rules = _X86 | {
    "unsigned_begin": lambda builder, offset: _INTS(0),
    "unsigned_add": _avx2_unsigned_add,
    "unsigned_end": lambda builder, sums, offset: builder.add(
        _short_pairs(builder, builder.bitcast(sums, _SHORTS)), offset
    ),
    "byte_add": _avx2_byte_add,
}


def _vnni(bits: int) -> Rules:
    def dot(builder: Builder, sums: Any, unsigned: Any, signed: Any) -> Any:
        return _by_register(builder, f"llvm.x86.avx512.vpdpbusd.{bits}", 512 // bits, _INTS, sums, unsigned, signed)

    return _X86 | {
        "in_order": (_PORTABLE if bits == 512 else _X86)["in_order"],  # 32 registers are enough in any order
        "unsigned_add": dot,
        "look_up": _look_up("llvm.x86.avx512.pshuf.b.512", 1) if bits == 512 else _X86["look_up"],
        # Flipping the top bit adds 128 to each weight, which 16 times the offset takes back.
        "byte_begin": lambda builder, offset: builder.shl(offset, _INTS(4)),
        "byte_add": lambda builder, sums, weights, x: dot(builder, sums, builder.xor(weights, _BYTES(-128)), x),
    }


_VBMI: Rules = _vnni(512) | {
    "look_up": _look_up("llvm.x86.avx512.permvar.qi.512", 1),
    "permute": lambda builder, *three: call(builder, "llvm.x86.avx512.vpermi2var.qi.512", _BYTES, *three),
    "multishift": lambda builder, *both: call(builder, "llvm.x86.avx512.pmultishift.qb.512", _BYTES, *both),
}


def _arm_dot(builder: Builder, sums: Any, weights: Any, activations: Any) -> Any:
    return _by_register(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", 4, _INTS, sums, weights, activations)


_ARM: Rules = _HARDWARE_HALVES | {
    "unsigned_add": _arm_dot,
    "byte_add": _arm_dot,
    "look_up": _look_up("llvm.aarch64.neon.tbl1.v16i8", 4),
    "relax": lambda builder: call(builder, "llvm.aarch64.hint", ir.VoidType(), I32(1)),
}

_I8MM: Rules = _ARM | {
    "matrix_add": lambda builder, *three: _by_register(builder, "llvm.aarch64.neon.smmla.v4i32.v16i8", 4, _INTS, *three)
}

_RULES = {
    "avx512-vbmi": _VBMI,
    "avx512-vnni": _vnni(512),
    "avx-vnni": _vnni(256),
    "avx2": _AVX2,
    "arm-i8mm": _I8MM,
    "arm-dotprod": _ARM,
    "portable": _PORTABLE,
}


def definitions(backend: Backend) -> str:
    """An LLVM module that defines the back end's intrinsics."""
    module = ir.Module()
    for name, rule in _RULES[backend.name].items():
        signature = SIGNATURES[name]
        function = ir.Function(module, signature, f"simd.{name}")
        function.attributes.add("alwaysinline")
        builder = ir.IRBuilder(function.append_basic_block())
        result = rule(builder, *function.args)
        if signature.return_type == ir.VoidType():
            builder.ret_void()
        else:
            builder.ret(result)
    return str(module)
