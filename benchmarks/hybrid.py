"""Qwen3.6-35B-A3B's shapes beside llama.cpp on the same GGUF, and what an agent's turn costs."""

import time
from contextlib import closing
from functools import partial
from statistics import median

import numpy as np

from benchmarks import random_qwen
from benchmarks.in_ram import on_one_file, random_file
from benchmarks.matches import play
from benchmarks.random_gguf import END_TOKEN
from benchmarks.setting import Setting
from colibri_client.engine.runner import Runner
from colibri_client.generation.report import Report

FILE = "qwen35.gguf"
# A fifth of its layers and of its vocabulary, so that both engines fit in memory, and the parts keep their shares.
SIZES = random_qwen.QWEN35._replace(layers=8, vocabulary=49664)
TURNS, FIRST_TOKENS, TURN_TOKENS = 6, 2000, 64


def _turns(setting: Setting) -> None:
    """Each prompt is the one before and some more. Beside its new tokens, it restores a snapshot and takes two."""
    tokens = np.random.default_rng().integers(END_TOKEN + 1, SIZES.vocabulary, 4096).tolist()
    figures: dict[str, list[float]] = {"cached": [], "alone": []}
    computed = {}
    options = {"max_tokens": 1, "temperature": 0}
    with closing(Runner(setting.model(FILE), None, None, setting.threads, None)) as runner:
        list(runner.generate(tokens[:FIRST_TOKENS], options, Report()))
        for turn in range(1, TURNS + 1):
            prompt = tokens[: FIRST_TOKENS + turn * TURN_TOKENS]
            for kind, given in (("cached", prompt), ("alone", prompt[-TURN_TOKENS:])):
                started = time.perf_counter()
                list(runner.generate(given, options | {"prompt_cache": kind == "cached"}, report := Report()))
                figures[kind].append(time.perf_counter() - started)
                computed[kind] = len(given) - report.cached_tokens
    cached, alone = map(median, figures.values())
    print(f"a turn of {TURN_TOKENS} tokens after {FIRST_TOKENS} computes {computed['cached']}, in {cached:.2f} s")
    print(f"    those tokens with no history and no snapshots: {alone:.2f} s")


def run(setting: Setting) -> bool:
    with random_file(setting, FILE, partial(random_qwen.write, sizes=SIZES)):
        is_met = play(setting, on_one_file(FILE))
        _turns(setting)
    return is_met
