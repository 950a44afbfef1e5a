"""From PTX to C, an instruction at a time. One that is not known here is an error. `runtime.c` runs the result."""

import re
from collections import defaultdict

_TYPES = {"pred": "uint8_t", "f32": "float"} | {
    f"{kind}{bits}": f"{'int' if kind == 's' else 'uint'}{bits}_t" for kind in "sub" for bits in (8, 16, 32, 64)
}
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "mul.lo": "*", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# a, b, c and d are the operands, and n is the type's bits.
_FORMULAS = {
    **{name: f"a {symbol} b" for name, symbol in _SYMBOLS.items()},
    **{f"setp.{name}": f"a {symbol} b" for name, symbol in _COMPARISONS.items()},
    "mov": "a",
    "cvta.to.global": "a",
    "neg": "-a",
    "not": "~a",
    "div": "a / b",
    "rem": "a % b",
    "min": "a < b ? a : b",
    "max": "a > b ? a : b",
    "mad.lo": "a * b + c",
    "mul.wide": "(int64_t)a * (int64_t)b",
    "mul.rz": "multiply_towards_zero(a, b)",
    "fma": "fmaf(a, b, c)",
    "sqrt": "sqrtf(a)",
    "selp": "c ? a : b",
    "shl": "b < n ? a << b : 0",
    "shr": "b < n ? a >> b : a >> (n - 1) >> 1",
    "bfe": "(__typeof__(a))(a << (n - b - c)) >> (n - c)",
    "bfi": "b & ~(((1ull << d) - 1) << c) | (a & (1ull << d) - 1) << c",
    "popc": "__builtin_popcount(a)",
    "prmt": "prmt(a, b, c)",
    "dp4a.s32": "dp4a(a, b, c)",
}
_BIT_COUNTS = {"shl": [1], "shr": [1], "bfe": [1, 2], "bfi": [2, 3], "selp": [2]}  # operands that are always 32 bits
_REGISTER = r"%[a-z]+\d+"
_SHARED_ARRAY = r"\.shared \.align \d+ \.b8 (\w+)\[(\d+)\];"
_GLOBAL_ARRAY = r"\.global \.align \d+ \.b8 (\w+)\[(\d+)\] = (\{.*?\});"
_AT_BARRIER, _AT_WARP = 0, 1


def _value(operand, kind):
    if operand == "%tid.x":
        return "tid"
    if special := re.fullmatch(r"%(ntid|ctaid)\.(.)", operand):
        return f"block->{special[1]}[{'xyz'.index(special[2])}]"
    bits = operand.replace("0f", "0x", 1) if operand.startswith("0f") else operand
    if kind == "pred":
        return f"({bits} != 0)"
    return f"to_f32({bits})" if kind == "f32" else f"({_TYPES[kind]})({bits})"


def _assign(target, kind, value):
    return f"{target} = of_f32({value});" if kind == "f32" else f"{target} = {value};"


def _place(space, operand, size):
    """Code that checks an address, and leaves a pointer to it in `there`."""
    base, _, offset = operand[1:-1].partition("+")
    if space == "global":
        check = f"IS_IN_TABLE(there, {size}) ? 0 : check_global(block, there, {size})"
        return f"uint64_t there = {base} + ({offset or 0}); int fault = {check};"
    assert space == "shared", f"an access to {space} memory"
    at = f"uint32_t at = {base} + ({offset or 0}); int fault = check_shared(ARRAYS, ARRAY_COUNT, at, {size});"
    return at + "char *there = fault ? 0 : block->shared + ARRAYS[at >> 20][0] + (at & 0xFFFFF);"


def _access(action, space, kind, operands):
    [place] = [each for each in operands if "[" in each]
    registers = [each for each in operands if "[" not in each]
    cell = _TYPES["b32" if kind == "f32" else kind]
    if space == "param":
        return f"{registers[0]} = *({cell} *)(block->parameters + 8 * {place[:-1].rpartition('_')[2]});"
    count = 1 if action == "atom" else len(registers)
    code = _place(space, place, int(kind[1:]) // 8 * count) + "if (fault) return fault;"
    if action == "atom":
        return f"{code} {registers[0]} = *({cell} *)there; *({cell} *)there += {registers[1]};"
    for index, register in enumerate(registers):
        there = f"(({cell} *)there)[{index}]"
        code += f"{register} = {there};" if action == "ld" else f"{there} = {_value(register, 'b64')};"
    return code


class _Translator:
    def __init__(self):
        self.places = []  # where a thread may resume

    def _wait(self, whom):
        self.places.append(2 * len(self.places) + 2 + whom)
        return f"return {self.places[-1]}; after_{self.places[-1]}:;"

    def _send(self, operands):
        sending = "".join(f"block->sent[tid % 32][{index}] = {each};" for index, each in enumerate(operands))
        return sending + self._wait(_AT_WARP)

    def instruction(self, name, operands):
        *words, kind = [word for word in name.split(".") if word not in ("rn", "uni", "nc")]
        target, *sources = operands or [""]
        match words or [kind]:
            case ["ret"]:
                return "return DONE;"
            case ["bra"]:
                return f"goto {target};"
            case ["bar"]:
                return self._wait(_AT_BARRIER)
            case ["shfl", "sync", "bfly"] if sources[2:] == ["31", "-1"]:
                return self._send(sources[:1]) + f"{target} = block->received[(tid ^ {sources[1]}) % 32][0];"
            case ["mma", "sync", "aligned", "m16n8k16" | "m16n8k32" as shape, "row", "col", "s32", "s8", "s8"]:
                sums = [f"{operands[index - 4]} + mma(block, tid % 32, {index}, {shape[-2:]})" for index in range(4)]
                results = "".join(f"{operands[index]} = sums[{index}];" for index in range(4))
                return self._send(operands[4:-4]) + f"{{ uint32_t sums[] = {{{', '.join(sums)}}}; {results} }}"
            case ["ld" | "st" as action, space, *_] | ["atom" as action, space, "add"]:
                return _access(action, space, kind, operands)
            case ["cvt", "f32"] if kind == "f16":
                return _assign(target, "f32", f"of_half({sources[0]})")
            case ["cvt", "f16"]:
                return f"{target} = to_half({_value(sources[0], kind)});"
            case ["cvt", result] if kind != "f32":
                return _assign(target, result, f"({_TYPES[result]})({_value(sources[0], kind)})")
            case ["mov"] if len(operands) > 2:
                raise NotImplementedError(f"{name} {operands}")
        operation = ".".join(words)
        formula = "!a" if (operation, kind) == ("not", "pred") else _FORMULAS[operation]
        kinds = ["u32" if index in _BIT_COUNTS.get(operation, []) else kind for index in range(len(sources))]
        given = zip("abcd", sources, kinds, strict=False)
        code = "".join(f"{_TYPES[each]} {letter} = {_value(source, each)};" for letter, source, each in given)
        code += f"const int n = 8 * sizeof({_TYPES[kind]});"
        return code + _assign(target, "pred" if words[0] == "setp" else kind, formula)


def _shared_arrays(ptx):
    names = []
    rows = []
    end = 0
    for number, (name, size) in enumerate(re.findall(_SHARED_ARRAY, ptx)):
        names.append(f"{name} = {number << 20},")
        rows.append(f"{{{end}, {size}}},")
        end += -(-int(size) // 16) * 16
    constants = f"enum {{ {''.join(names)} ARRAY_COUNT = {len(rows)}, SHARED_BYTES = {end} }};"
    return f"{constants} static const uint32_t ARRAYS[][2] = {{ {''.join(rows)} {{0}} }};"


def _global_arrays(ptx):
    """A module's own tables, which a kernel may read as it does allocated memory."""
    arrays = re.findall(_GLOBAL_ARRAY, ptx)
    tables = "".join(f"static const _Alignas(16) uint8_t {name}[{size}] = {values};" for name, size, values in arrays)
    checks = "".join(f" || (at - (uint64_t){name} <= {size} - n && at % n == 0)" for name, size, _ in arrays)
    return f"{tables}\n#define IS_IN_TABLE(at, n) (0{checks})\n"


def translate(ptx):
    ptx = re.sub(r"//.*", "", ptx).replace("$", "")
    body = re.sub(_SHARED_ARRAY, "", ptx[ptx.index("{", ptx.index(".entry")) :])
    body = re.sub(r"\bless\b", "%p0", body)  # the one register that our own assembly declares
    translator = _Translator()
    lines = []
    stretches = defaultdict(set)
    stretch = 0
    for statement in re.split(r"(?<=:)|;", re.sub(r"[{}]", " ", body)):
        text = statement.strip()
        if text.endswith(":"):
            lines.append(f"{text};")
            stretch += 1
        elif text and not text.startswith((".reg", ".pragma")):
            negation, guard, name, rest = re.fullmatch(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", text, re.DOTALL).groups()
            code = translator.instruction(name, [each.strip() for each in rest.split(",") if each])
            lines.append(f"{f'if ({negation}{guard})' if guard else ''} {{ {code} }}")
            waits = name.startswith(("bar", "shfl", "mma"))
            for register in re.findall(_REGISTER, text):
                stretches[register] |= {stretch, stretch + waits}
            stretch += waits
    # A register that stays within one straight stretch of code can't outlive a wait, so it needn't be saved.
    kept = {register for register, where in stretches.items() if len(where) > 1 and translator.places}
    declared = {x: f"{'uint64_t' if x.startswith('%rd') else 'uint32_t'} {x[1:]};" for x in stretches}
    code = re.sub(_REGISTER, lambda x: f"{'self->' * (x[0] in kept)}{x[0][1:]}", "\n".join(lines))
    return f"""{_global_arrays(ptx)} {_shared_arrays(ptx)}
        struct Thread {{ char unused; {"".join(declared[x] for x in sorted(kept))} }};
        static int run(struct Thread *self, int place, uint32_t tid, struct Block *block) {{
            {"".join(line for register, line in declared.items() if register not in kept)}
            switch (place) {{ {"".join(f"case {place}: goto after_{place};" for place in translator.places)} }}
            {code}
            return DONE;
        }}"""
