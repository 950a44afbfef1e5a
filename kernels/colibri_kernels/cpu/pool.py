"""The threads that run programs. They stay in compiled code, without the GIL, and sleep when there is no work."""

import ctypes
import threading
from collections.abc import Callable
from typing import Self

import numpy as np

from colibri_kernels.common.layout import (
    DONE,
    IS_PAUSED,
    IS_RESTING,
    POOL_WORDS,
    PROGRESS_WORDS,
    SHARE_WORDS,
    TABLE,
    TIMERS,
    Ints1D,
    zeros,
)
from colibri_kernels.cpu.library import load_kernels
from colibri_kernels.cpu.program import Argument, Program, pack_arguments

_KERNEL_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


def _call(kernel: str, start: int, stop: int, *arguments: Argument) -> None:
    words = pack_arguments(kernel, *arguments)
    _KERNEL_TYPE(load_kernels().addresses[kernel])(words.ctypes.data, start, stop)


class Pool:
    """A thread pool. `threads` counts the caller, which works too. Only one caller may use it at a time."""

    def __init__(self, threads: int) -> None:
        self._run_steps = _KERNEL_TYPE(load_kernels().addresses["run_steps"])
        self._shared = zeros(POOL_WORDS, np.int64)
        self._shares = zeros((threads, SHARE_WORDS), np.int64)
        self._progress = zeros(PROGRESS_WORDS, np.int64).data
        self.use_timers(zeros(TIMERS, np.int64))
        self._workers = [
            threading.Thread(target=self._work, args=(thread,), name="colibri-kernels", daemon=True)
            for thread in range(1, threads)
        ]
        for worker in self._workers:
            worker.start()

    def _work(self, thread: int) -> None:
        _call("work", 0, 0, self._shared, self._shares, thread)

    def use_timers(self, spent_ns: Ints1D) -> None:
        """From now on, add each step's time to its timer in this array."""
        self.spent_ns = spent_ns
        # Packed once, since a layer with misses runs many short programs.
        self._arguments = pack_arguments("run_steps", self._shared, self._shares, np.asarray(self._progress), spent_ns)
        self._arguments_address = self._arguments.ctypes.data

    def run(self, program: Program, check: Callable[[], None] | None = None) -> None:
        """Run all of a program's steps, and call its handlers where it pauses.

        Compiled code returns here several times a second, so that Ctrl-C works and `check` can raise.
        """
        table = program.table
        progress = self._progress
        done = 0
        while done < len(table):
            progress[TABLE] = program.table_address  # each time, since a handler may have run another program
            self._run_steps(self._arguments_address, done, len(table))
            done, is_paused = progress[DONE], progress[IS_PAUSED]
            if check:
                check()
            if is_paused:
                program.handlers[done]()

    def rest(self) -> None:
        """Have idle threads sleep now, since the caller is about to wait. The daemon can then use their cores."""
        self._shared[IS_RESTING] = 1

    def close(self) -> None:
        _call("stop_workers", 0, 0, self._shared)
        for worker in self._workers:
            worker.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
