"""Spread each step of a program over a pool's threads.

Each thread gets one stretch of the work items, so that it reads weights in order and its prefetches are its own. When
that is done, it steals from the far end of the others'. A step ends when its items are done, not when every thread has
arrived, so a thread that sleeps, or that another process has pushed off its core, delays nobody.
"""

from llvmlite import ir

from colibri_kernels.common.layout import (
    ARGUMENTS,
    CLOSED,
    DONE,
    IS_PAUSED,
    IS_RESTING,
    ITEMS,
    KERNEL,
    PAUSE,
    SLEEPERS,
    STEP,
    STEP_WORDS,
    TABLE,
    TIMER,
    UNFINISHED,
    WAKE_COUNT,
    Ints1D,
    Ints2D,
)
from colibri_kernels.cpu.native.language import BACKEND, I32, I64, helper, kernel, primitive
from colibri_kernels.cpu.native.maths import ceil_div
from colibri_kernels.cpu.native.memory import (
    address_of,
    atomic_add,
    atomic_load,
    atomic_store,
    compare_and_swap,
    fence,
    int_scratch,
    ints_at,
    invoke,
    release_store,
)
from colibri_kernels.cpu.native.simd import Builder, call

# Waking a thread takes longer than the gap between two steps, or two tokens, so an idle thread stays awake this long.
AWAKE_NS = 2_000_000
# While it waits it offers its core this often, or two clients on the same cores would spin in each other's way.
SPINS_PER_YIELD = 256
# Python handles signals only when it runs.
SLICE_NS = 50_000_000

_SYS_FUTEX = 202 if BACKEND.machine == "x86_64" else 98
_FUTEX_WAIT = 128
_FUTEX_WAKE = 129
_EVERYONE = 1 << 30
_CLOCK_MONOTONIC = 1


@primitive
def _futex(builder: Builder, address: int, operation: int, value: int) -> None:
    call(builder, "syscall", I64, I64(_SYS_FUTEX), address, operation, value, I64(0))


@primitive
def _read_clock(builder: Builder, address: int) -> None:
    call(builder, "clock_gettime", I32, I32(_CLOCK_MONOTONIC), address)


@primitive
def _offer_core(builder: Builder) -> None:
    call(builder, "sched_yield", I32)


@primitive
def _relax(builder: Builder) -> None:
    call(builder, "simd.relax", ir.VoidType())


@helper
def _now_ns() -> int:
    time = int_scratch(2)
    _read_clock(address_of(time, 0))
    return time[0] * 1_000_000_000 + time[1]


@helper
def _spin_until(address: int, nonzero: bool) -> bool:
    for _ in range(SPINS_PER_YIELD):
        if (atomic_load(address) != 0) == nonzero:
            return True
        _relax()
    _offer_core()
    return False


@helper
def _wake_all(shared: Ints1D) -> None:
    atomic_add(address_of(shared, WAKE_COUNT), 1)
    _futex(address_of(shared, WAKE_COUNT), _FUTEX_WAKE, _EVERYONE)


@helper
def _share_of(start: int, stop: int) -> int:
    """Unclaimed work items as one word, which is 0 if there are none."""
    return start << 32 | stop if start < stop else 0


@helper
def _claim(place: int, is_own: bool) -> tuple[int, int]:
    """Take half of what is left of a share: its owner the first half, and any other thread the second."""
    while True:
        share = atomic_load(place)
        start, stop = share >> 32, share & 0xFFFFFFFF
        half = ceil_div(stop - start, 2)
        rest = _share_of(start + half, stop) if is_own else _share_of(start, stop - half)
        if not share or compare_and_swap(place, share, rest) == share:
            return (start, start + half) if is_own else (stop - half, stop)


@helper
def _take_items(shared: Ints1D, shares: Ints2D, thread: int) -> None:
    done = 0
    for distance in range(len(shares)):
        while True:
            start, stop = _claim(address_of(shares, (thread + distance) % len(shares)), distance == 0)
            if start == stop:
                break
            # Only now is it safe to look at the step: it can't change while we hold some of its work items.
            step = ints_at(atomic_load(address_of(shared, STEP)), STEP_WORDS)
            invoke(step[KERNEL], (step[ARGUMENTS], start, stop))
            done += stop - start
    if done:
        atomic_add(address_of(shared, UNFINISHED), -done)


@helper
def _share_out(shared: Ints1D, shares: Ints2D, step: Ints1D, items: int) -> None:
    shared[IS_RESTING] = 0
    shared[STEP], shared[UNFINISHED] = address_of(step, 0), items
    threads = len(shares)
    for thread in range(threads):
        share = _share_of(ceil_div(items * thread, threads), ceil_div(items * (thread + 1), threads))
        release_store(address_of(shares, thread), share)
    fence()  # A thread that is going to sleep sees its share, or else we see that thread.
    if atomic_load(address_of(shared, SLEEPERS)) > 0:
        _wake_all(shared)


@kernel
def run_steps(start: int, stop: int, shared: Ints1D, shares: Ints2D, progress: Ints1D, spent_ns: Ints1D) -> None:
    """`progress` has the table of steps. It gets the number done, and whether the last one asked for a pause."""
    began = then = _now_ns()
    for index in range(start, stop):
        step = ints_at(progress[TABLE] + 8 * STEP_WORDS * index, STEP_WORDS)
        items = ints_at(step[ITEMS], 1)[0]
        if items <= 1 or len(shares) == 1:
            invoke(step[KERNEL], (step[ARGUMENTS], 0, items))
        else:
            _share_out(shared, shares, step, items)
            _take_items(shared, shares, 0)
            while not _spin_until(address_of(shared, UNFINISHED), False):
                pass
        progress[DONE] = index + 1
        progress[IS_PAUSED] = step[PAUSE] != 0 and ints_at(step[PAUSE], 1)[0] != 0
        now = _now_ns()
        spent_ns[step[TIMER]] += now - then
        then = now
        if progress[IS_PAUSED] or now > began + SLICE_NS:
            return


@kernel
def work(start: int, stop: int, shared: Ints1D, shares: Ints2D, thread: int) -> None:
    """A worker thread's main loop: spin for work, and sleep once there has been none for a while."""
    sleep_at = 0
    while not atomic_load(address_of(shared, CLOSED)):
        if _spin_until(address_of(shares, thread), True):
            _take_items(shared, shares, thread)
            sleep_at = _now_ns() + AWAKE_NS
        elif _now_ns() > sleep_at or atomic_load(address_of(shared, IS_RESTING)):
            alarm = atomic_load(address_of(shared, WAKE_COUNT))
            atomic_add(address_of(shared, SLEEPERS), 1)
            if atomic_load(address_of(shares, thread)) == 0 and not atomic_load(address_of(shared, CLOSED)):
                _futex(address_of(shared, WAKE_COUNT), _FUTEX_WAIT, alarm)
            atomic_add(address_of(shared, SLEEPERS), -1)
            sleep_at = _now_ns() + AWAKE_NS


@kernel
def stop_workers(start: int, stop: int, shared: Ints1D) -> None:
    atomic_store(address_of(shared, CLOSED), 1)
    _wake_all(shared)
