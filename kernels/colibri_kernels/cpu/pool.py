"""The threads that run programs. They stay in compiled code, without the GIL, and sleep when there is no work."""

import ctypes
import threading
from collections.abc import Callable
from typing import Self

import numpy as np

from colibri_kernels.common.layout import POOL_WORDS, THREADS, TIMERS, zeros
from colibri_kernels.cpu.library import load_kernels
from colibri_kernels.cpu.program import Argument, Program, pack_arguments

_KERNEL_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


def _call(kernel: str, start: int, stop: int, *arguments: Argument) -> None:
    words = pack_arguments(kernel, *arguments)
    _KERNEL_TYPE(load_kernels().addresses[kernel])(words.ctypes.data, start, stop)


class Pool:
    """A thread pool. `threads` counts the caller, which works too. Only one caller may use it at a time."""

    def __init__(self, threads: int) -> None:
        load_kernels()  # compile now, not once in each thread
        self._shared = zeros(POOL_WORDS, np.int64)
        self._shared[THREADS] = threads
        self.spent_ns = zeros(TIMERS, np.int64)
        self._workers = [
            threading.Thread(target=_call, args=("work", 0, 0, self._shared), name="colibri-kernels", daemon=True)
            for _ in range(threads - 1)
        ]
        for worker in self._workers:
            worker.start()

    def run(self, program: Program, check: Callable[[], None] | None = None) -> None:
        """Run all of a program's steps, and call its handlers where it pauses.

        Compiled code returns here several times a second, so that Ctrl-C works and `check` can raise.
        """
        table = program.table
        progress = np.zeros(2, np.int64)
        done = 0
        while done < len(table):
            _call("run_steps", done, len(table), self._shared, table, progress, self.spent_ns)
            done, paused = progress.tolist()
            if check:
                check()
            if paused:
                program.handlers[done]()

    def close(self) -> None:
        _call("stop_workers", 0, 0, self._shared)
        for worker in self._workers:
            worker.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
