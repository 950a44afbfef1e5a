"""Two words after an arena's version tables, through which the daemon wakes the clients that wait for experts.

One is a futex, which changes whenever a client should look at the version table again. The other says whether anyone is
waiting for a slot. A message would take two more threads on its way, and several times as long.
"""

import ctypes
import itertools

from colibrid.common.syscalls import syscall

SIGNAL_BYTES = 8
_FUTEX_WAIT = 0
_FUTEX_WAKE = 1
_EVERYONE = 1 << 30
# Failures come as messages, so a client must not sleep for long.
_LONGEST_WAIT = (ctypes.c_long * 2)(0, 10_000_000)  # seconds and nanoseconds


def signals_start(experts: int) -> int:
    return 2 * 8 * experts


class Signals:
    """Whoever uses it keeps the arena mapped. Clients only read."""

    def __init__(self, arena_address: int, experts: int) -> None:
        self._address = arena_address + signals_start(experts)
        self._words = (ctypes.c_uint32 * 2).from_address(self._address)
        self._counter = itertools.count(1)

    @property
    def count(self) -> int:
        """Read it before looking at the version table, and give it to `wait`."""
        return int(self._words[0])

    @property
    def is_crowded(self) -> bool:
        """If not, a client may keep its leases until its next Fetch."""
        return bool(self._words[1])

    def set_crowded(self, is_crowded: bool) -> None:
        if is_crowded != self.is_crowded:
            self._words[1] = is_crowded
            if is_crowded:
                self.wake()

    def wake(self) -> None:
        self._words[0] = next(self._counter)
        syscall("futex", self._address, _FUTEX_WAKE, _EVERYONE)

    def wait(self, count: int) -> None:
        """Sleep until `wake`, unless that has been called since `count` was read. It may return sooner."""
        syscall("futex", self._address, _FUTEX_WAIT, count, ctypes.addressof(_LONGEST_WAIT))
