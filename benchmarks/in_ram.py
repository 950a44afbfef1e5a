"""With everything in memory: decode and prefill beside llama.cpp."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks import random_qwen
from benchmarks.matches import DECODE, DEEP_DECODE, LONG_PREFILL, PREFILL, Match, play
from benchmarks.setting import Setting, colibrid

Q4_0, Q4_K_M = ("Q4_0",), ("Q4_K_M",)
PREFILL_TARGET = 2.5
QWEN3 = "qwen3-quarter.gguf"


def on_one_file(file: str) -> list[Match]:
    return [Match(DECODE, file, (file,), 1.5, 0.85), Match(PREFILL, file, (file,), PREFILL_TARGET)]


@contextmanager
def random_file(setting: Setting, file: str, write: Callable[[Path], None]) -> Iterator[None]:
    write(setting.home / file)
    try:
        yield
    finally:
        colibrid("rm", setting.model(file))
        (setting.home / file).unlink()


def run(setting: Setting) -> bool:
    decodes = [Match(DECODE, "int4-experts", Q4_K_M, 1.7, 0.9), Match(DECODE, "int4", Q4_0, 1.5, 0.85)]
    return play(setting, [*decodes, Match(PREFILL, "int4", Q4_0 + Q4_K_M, PREFILL_TARGET)])


def run_long(setting: Setting) -> bool:
    prefill = Match(LONG_PREFILL, "int4", Q4_0 + Q4_K_M, PREFILL_TARGET)
    return play(setting, [prefill, Match(DEEP_DECODE, "int4", Q4_0, 1.5)])


def run_gguf(setting: Setting) -> bool:
    return play(setting, on_one_file("Q4_K_M"))


def run_qwen3(setting: Setting) -> bool:
    """A quarter of Qwen3-30B-A3B's layers and of its vocabulary, so that both engines fit in memory."""
    with random_file(setting, QWEN3, partial(random_qwen.write, sizes=random_qwen.Sizes(layers=12, vocabulary=37984))):
        return play(setting, on_one_file(QWEN3))
