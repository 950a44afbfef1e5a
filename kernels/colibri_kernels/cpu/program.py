"""A program is a recorded list of kernel calls, like a CUDA graph for the CPU. Replaying it runs no Python.

Each call is a step. A step is divided into work items, which the threads of a pool share.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from colibri_kernels.common.layout import OTHER, PAUSE, STEP_WORDS, Ints1D, Ints2D
from colibri_kernels.cpu.library import load_library

Argument = np.ndarray[Any, Any] | int | float


def pack_arguments(kernel: str, *arguments: Argument, library: str = "core") -> Ints1D:
    """The arguments as 64-bit words: an array is its address and shape. Compiled code checks no type, so we do."""
    words: list[int] = []
    for argument, wanted in zip(arguments, load_library(library).signatures[kernel], strict=True):
        if isinstance(argument, np.ndarray):
            given = f"{argument.dtype.char}{argument.ndim}" if argument.flags.c_contiguous else "a strided array"
            words += (argument.ctypes.data, *argument.shape)
        elif isinstance(argument, float):
            given = "float"
            words += struct.unpack("q", struct.pack("d", argument))
        else:
            given = "int"
            words.append(argument)
        if given != wanted:
            raise TypeError(f"{kernel} takes {wanted} where it was given {given}")
    return np.array(words, np.int64)


class Program:
    def __init__(self) -> None:
        self.handlers: dict[int, Callable[[], None]] = {}
        self._steps: list[list[int]] = []
        self._table: Ints2D | None = None
        self._kept_alive: list[object] = []
        self._timer = OTHER

    @contextmanager
    def timed_as(self, timer: int) -> Iterator[None]:
        """Charge the time of the steps that are added inside this context to `timer`."""
        outer = self._timer
        self._timer = timer
        yield
        self._timer = outer

    def add(self, kernel: str, items: int | Ints1D, *arguments: Argument, library: str = "core") -> None:
        """Call `kernel` on every work item, in any order and on any thread, once all earlier steps have finished.

        Where an earlier step decides the number of work items, give the array whose first value it writes.
        """
        count = np.array([items], np.int64) if isinstance(items, int) else items
        words = pack_arguments(kernel, *arguments, library=library)
        address = load_library(library).addresses[kernel]
        self._steps.append([address, words.ctypes.data, count.ctypes.data, 0, self._timer])
        self._kept_alive.append((count, words, arguments))
        self._table = None

    def pause_if(self, flag: Ints1D, handler: Callable[[], None]) -> None:
        """After the last step added, return to Python and call `handler` if `flag[0]` isn't 0."""
        if self._steps[-1][PAUSE]:  # a step has one flag, so this one gets a step that does nothing
            self.add("clear", 0, np.zeros((0, 0), np.float32))
        self._steps[-1][PAUSE] = flag.ctypes.data
        self.handlers[len(self._steps)] = handler
        self._kept_alive.append(flag)
        self._table = None

    def extend(self, other: "Program") -> None:
        self.handlers |= {len(self._steps) + after: handler for after, handler in other.handlers.items()}
        self._steps += map(list, other._steps)
        self._kept_alive.append(other)
        self._table = None

    @property
    def table(self) -> Ints2D:
        if self._table is None:
            self._table = np.array(self._steps, np.int64).reshape(-1, STEP_WORDS)
            self.table_address: int = self._table.ctypes.data
        return self._table
