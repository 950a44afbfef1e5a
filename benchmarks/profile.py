"""Where a pass's time goes, and how much of it more cores could not share."""

import ctypes
import time
from collections import Counter
from contextlib import closing

import numpy as np

from benchmarks.setting import Setting
from colibri_client.engine.engine import Engine
from colibri_client.engine.runner import Runner
from colibri_client.runtime.batch import Chunk
from colibri_client.runtime.sequence import Sequence
from colibri_kernels.common.layout import ITEMS, KERNEL, TIMER
from colibri_kernels.cpu.library import load_kernels

CASES = {
    "decode": (64, 1, 64),
    "decode at 4,096": (4096, 1, 32),
    "prefill": (0, 512, 1),
    "prefill at 3,584": (3584, 512, 1),
}
CORES = (8, 64)
SHOWN = 8


def _profile(engine: Engine, sequence: Sequence, passes: list[list[int]]) -> str:
    """Each step is given a timer of its own."""
    engine.forward([Chunk(sequence, passes[0], 1)])
    del sequence.tokens[-len(passes[0]) :]
    table = next(reversed(engine._batches.values())).lowering.program.table
    pool = engine._pool
    timers = table[:, TIMER].copy()
    totals = pool.spent_ns
    table[:, TIMER] = np.arange(len(table))
    pool.use_timers(np.zeros(len(table), np.int64))
    started = time.perf_counter_ns()
    for tokens in passes:
        engine.forward([Chunk(sequence, tokens, 1)])
    whole = time.perf_counter_ns() - started
    shares = pool.spent_ns / whole
    table[:, TIMER] = timers
    pool.use_timers(totals)

    names = {address: name for name, address in load_kernels().addresses.items()}
    by_name = Counter()
    for address, share in zip(table[:, KERNEL].tolist(), shares, strict=True):
        by_name[names[address]] += share
    by_name["Python"] = 1 - shares.sum()
    # Experts' steps show no work items after a pass. They had a panel of each chosen expert, which is 128 at least.
    items = np.array([ctypes.c_int64.from_address(x).value or 128 for x in table[:, ITEMS].tolist()])
    serial = by_name["Python"] + shares[items == 1].sum()
    gains = [1 / (by_name["Python"] + (shares * np.ceil(items / cores) / items).sum()) for cores in CORES]
    return (
        f"{whole / len(passes) / 1e6:.1f} ms in {len(table)} steps. Serial {serial:.1%}; the work items allow "
        f"{' and '.join(f'{gain:.1f}x on {cores} cores' for gain, cores in zip(gains, CORES, strict=True))}\n    "
        + ", ".join(f"{name} {share:.1%}" for name, share in by_name.most_common(SHOWN))
    )


def run(setting: Setting) -> bool:
    """On one thread, so that a step's time is its work."""
    prose = setting.prose()
    with closing(Runner("granite", None, None, 1, None)) as runner, runner.engine.new_sequence() as sequence:
        for start in range(0, 4096, 512):
            runner.engine.forward([Chunk(sequence, prose[start : start + 512], 1)])
        for title, (depth, tokens, passes) in sorted(CASES.items(), key=lambda case: -case[1][0]):
            del sequence.tokens[depth:]
            batches = [prose[depth + tokens * number :][:tokens] for number in range(passes)]
            print(f"{title}: {_profile(runner.engine, sequence, batches)}", flush=True)
    return True
