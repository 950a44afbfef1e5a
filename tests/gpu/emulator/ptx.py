"""From PTX to C. A block's threads run one by one from barrier to barrier, in an order that changes between blocks."""

import re
from collections import defaultdict

_TYPES = {"pred": "uint8_t", "f32": "float"} | {
    f"{kind}{bits}": f"{'int' if kind == 's' else 'uint'}{bits}_t" for kind in "sub" for bits in (8, 16, 32, 64)
}
_SYMBOLS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "mul.lo": "*",
    "div": "/",
    "rem": "%",
    "and": "&",
    "or": "|",
    "xor": "^",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# a, b and c are the operands, n the type's bits.
_FORMULAS = {
    **{name: f"a {symbol} b" for name, symbol in _SYMBOLS.items()},
    **{f"setp.{name}": f"a {symbol} b" for name, symbol in _COMPARISONS.items()},
    "mov": "a",
    "neg": "-a",
    "not": "~a",
    "abs": "fabsf(a)",
    "min": "a < b ? a : b",
    "max": "a > b ? a : b",
    "mad.lo": "a * b + c",
    "mul.wide": "(int64_t)a * (int64_t)b",
    "fma": "fmaf(a, b, c)",
    "selp": "c ? a : b",
    "shl": "b < n ? a << b : 0",
    "shr": "b < n ? a >> b : a >> (n - 1) >> 1",
    "bfe": "(__typeof__(a))(a << (n - b - c)) >> (n - c)",
    "bfi": "b & ~(((1ull << d) - 1) << c) | (a & (1ull << d) - 1) << c",
    "prmt": "pick(a, b, c)",
    "dp4a.s32": "dot(a, b, c)",
}

_PRELUDE = r"""
#include <math.h>
#include <stdint.h>
#include <string.h>
static inline float to_f32(uint32_t x) { float y; memcpy(&y, &x, 4); return y; }
static inline uint32_t of_f32(float x) { uint32_t y; memcpy(&y, &x, 4); return y; }
static inline float of_half(uint16_t x) { _Float16 y; memcpy(&y, &x, 2); return y; }
static inline int32_t dot(uint32_t a, uint32_t b, int32_t c) {
    return c + (int8_t)a * (int8_t)b + (int8_t)(a >> 8) * (int8_t)(b >> 8) + (int8_t)(a >> 16) * (int8_t)(b >> 16)
        + (int8_t)(a >> 24) * (int8_t)(b >> 24);
}
static inline uint32_t pick(uint32_t a, uint32_t b, uint32_t c) {
    uint64_t both = (uint64_t)b << 32 | a; uint32_t out = 0;
    for (int i = 0; i < 4; i++) out |= (both >> 8 * (c >> 4 * i & 7) & 255) << 8 * i;
    return out;
}
enum { DONE = -1, ILLEGAL = -700, MISALIGNED = -716, DIVERGED = -719 };
static inline int is_inside(const uint64_t *ranges, uint64_t at, int size) {
    for (; *ranges; ranges += 2) if (ranges[0] <= at && at + size <= ranges[1]) return 1;
    return 0;
}
#define CHECK(ranges, at, size) if ((at) % (size)) return MISALIGNED; if (!is_inside(ranges, at, size)) return ILLEGAL;
"""

_LAUNCH = r"""
int launch(uint32_t *nctaid, uint32_t count, void **parameters, uint64_t *global) {
    struct Thread threads[count]; int places[count], turn = 0; uint32_t ctaid[3]; struct Shared memory;
    uint64_t shared[] = { SHARED_RANGES 0 };
    for (ctaid[2] = 0; ctaid[2] < nctaid[2]; ctaid[2]++)
    for (ctaid[1] = 0; ctaid[1] < nctaid[1]; ctaid[1]++)
    for (ctaid[0] = 0; ctaid[0] < nctaid[0]; ctaid[0]++, turn++) {
        memset(&memory, 255, sizeof memory); memset(places, 0, sizeof places);
        while (places[0] != DONE) {
            for (uint32_t i = 0; i < count; i++) {
                uint32_t tid[3] = { turn % 2 ? count - 1 - i : i };
                int *place = places + *tid;
                *place = run(threads + *tid, *place, tid, ctaid, nctaid, parameters, &memory, global, shared);
                if (*place < DONE) return -*place;
            }
            for (uint32_t i = 0; i < count; i++) if (places[i] != places[0]) return -DIVERGED;
        }
    }
    return 0;
}
"""


def _value(operand, kind):
    special = re.fullmatch(r"%(tid|ctaid|nctaid)\.(.)", operand)
    if special:
        return f"{special[1]}[{'xyz'.index(special[2])}]"
    bits = operand.replace("0f", "0x") if operand.startswith("0f") else operand
    bits = f"(uint64_t)memory->{bits}" if bits.startswith("_") else bits
    return f"to_f32({bits})" if kind == "f32" else f"({_TYPES[kind]})({bits})"


def _assign(target, kind, value):
    return f"{target} = of_f32({value});" if kind == "f32" else f"{target} = {value};"


def _access(words, operands):
    action, space, *_, kind = words
    size = int(words[-1][1:]) // 8
    [place] = [x[1:-1] for x in operands if "[" in x]
    registers = [x for x in operands if "[" not in x]
    cell = _TYPES["b32" if kind == "f32" else kind]
    if space == "param":
        return f"{registers[0]} = *({cell} *)parameters[{place.rpartition('_')[2]}];"
    base, _, offset = place.partition("+")
    code = f"uint64_t at = {_value(base, 'u64')} + ({offset or 0}); CHECK({space}, at, {size * len(registers)})"
    for index, register in enumerate(registers):
        there = f"(({cell} *)at)[{index}]"
        code += f"{register} = {there};" if action == "ld" else f"{there} = {_value(register, 'b64')};"
    return code


def _instruction(name, operands, barriers):
    *words, kind = [word for word in name.split(".") if word not in ("rn", "uni", "nc")]
    target, *sources = operands or [""]
    match words or [kind]:
        case ["ret"]:
            return "return DONE;"
        case ["bra"]:
            return f"goto {target};"
        case ["bar"]:
            barriers.append(len(barriers) + 1)
            return f"return {barriers[-1]}; after_{barriers[-1]}:;"
        case ["ld" | "st", *_]:
            return _access([*words, kind], operands)
        case ["cvt", "f32"] if kind == "f16":
            return _assign(target, "f32", f"of_half({sources[0]})")
        case ["cvt", *rounding, result]:
            value = _value(sources[0], kind)
            return _assign(target, result, f"({_TYPES[result]}){'rintf' if rounding == ['rni'] else ''}({value})")
    operation = ".".join(words)
    formula = "!a" if (operation, kind) == ("not", "pred") else _FORMULAS[operation]
    counts = {"shl": [1], "shr": [1], "bfe": [1, 2], "bfi": [2, 3], "selp": [2]}.get(operation, [])
    kinds = ["u32" if index in counts else kind for index in range(len(sources))]
    given = "".join(
        f"{_TYPES[k]} {x} = {_value(source, k)};" for x, source, k in zip("abcd", sources, kinds, strict=False)
    )
    bits = f"const int n = 8 * sizeof({_TYPES[kind]});"
    return given + bits + _assign(target, "pred" if words[0] == "setp" else kind, formula)


def translate(ptx):
    ptx = re.sub(r"//.*", "", ptx)
    arrays = re.findall(r"\.shared \.align (\d+) \.b8 (\w+)\[(\d+)\]", ptx)
    body = ptx[ptx.index("{", ptx.index(".entry")) :].replace("$", "")
    body = re.sub(r"\bless\b", "%p0", re.sub(r"\bhalf\b", "%rs0", body))
    lines = []
    barriers = []
    stretches = defaultdict(set)
    stretch = 0
    for statement in re.split(r"(?<=:)|;", re.sub(r"[{}]", " ", body)):
        text = statement.strip()
        if text.endswith(":"):
            lines.append(f"{text};")
            stretch += 1
        elif text and not text.startswith((".reg", ".pragma")):
            negation, guard, name, rest = re.fullmatch(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", text, re.DOTALL).groups()
            code = _instruction(name, [each.strip() for each in rest.split(",") if each], barriers)
            lines.append(f"{f'if ({negation}{guard})' if guard else ''} {{ {code} }}")
            for register in re.findall(r"%[a-z]+\d+", text):
                stretches[register].add(stretch)
            stretch += name.startswith("bar")
    # A register that stays within one straight stretch of code can't outlive a barrier, so it needn't be saved.
    kept = {register for register, where in stretches.items() if len(where) > 1}
    declared = {x: f"{'uint64_t' if x.startswith('%rd') else 'uint32_t'} {x[1:]};" for x in stretches}
    code = re.sub(r"%[a-z]+\d+", lambda x: f"{'self->' * (x[0] in kept)}{x[0][1:]}", "\n".join(lines))
    ranges = "".join(f"(uint64_t)memory.{name}, (uint64_t)memory.{name} + {size}," for _, name, size in arrays)
    return f"""{_PRELUDE}
        struct Thread {{ {"".join(declared[x] for x in sorted(kept))} }};
        struct Shared {{ {"".join(f"_Alignas({align}) char {name}[{size}];" for align, name, size in arrays)} }};
        static int run(struct Thread *self, int place, uint32_t *tid, uint32_t *ctaid, uint32_t *nctaid,
                void **parameters, struct Shared *memory, uint64_t *global, uint64_t *shared) {{
            {"".join(line for register, line in declared.items() if register not in kept)}
            {"".join(f"if (place == {number}) goto after_{number};" for number in barriers)}
            {code}
        }}{_LAUNCH.replace("SHARED_RANGES", ranges)}"""
