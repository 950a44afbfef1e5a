"""With everything in memory: decode and prefill beside llama.cpp."""

from benchmarks.matches import DECODE, DEEP_DECODE, LONG_PREFILL, PREFILL, Match, play
from benchmarks.setting import Setting

Q4_0, Q4_K_M = ("Q4_0",), ("Q4_K_M",)


def run(setting: Setting) -> bool:
    decodes = [Match(DECODE, "int4", Q4_0, 1.5, 0.85), Match(DECODE, "int4-experts", Q4_K_M, 1.5, 0.8)]
    return play(setting, [*decodes, Match(PREFILL, "int4", Q4_0 + Q4_K_M, 2)])


def run_long(setting: Setting) -> bool:
    return play(setting, [Match(LONG_PREFILL, "int4", Q4_0 + Q4_K_M, 2), Match(DEEP_DECODE, "int4", Q4_0, 1.5)])


def run_gguf(setting: Setting) -> bool:
    return play(setting, [Match(DECODE, "Q4_K_M", Q4_K_M, 1.1), Match(PREFILL, "Q4_K_M", Q4_K_M, 1.1)])
