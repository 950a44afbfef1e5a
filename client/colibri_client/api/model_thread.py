"""A thread for each model that the server has loaded. It loads the model, and then runs all its passes."""

import ctypes
import gc
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from typing import Any, TypeVar

from colibri_client.api.errors import api_error_for, stopping
from colibri_client.engine.runner import Runner
from colibri_client.engine.scheduler import Failure, Job, Scheduler

T = TypeVar("T")

IDLE_TRIM_SECONDS = 2  # after so long without work, scratch memory is given back


def _return_memory() -> None:
    """Passes of every size leave glibc's heaps full of holes, which it would keep."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class ModelThread:
    """Submit jobs only once `loaded` has its result."""

    def __init__(self, load: Callable[[], Runner], parallel: int) -> None:
        self.loaded: Future[Runner] = Future()
        self._scheduler: Scheduler | None = None
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._changed = threading.Condition()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, args=(load, parallel), name="colibri-model", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> list[Job]:
        return self._scheduler.waiting if self._scheduler else []

    @property
    def active(self) -> list[Job]:
        return self._scheduler.active if self._scheduler else []

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._is_closing:
                raise stopping()
            self.loaded.result().scheduler.submit(job)
            self._changed.notify()

    def call(self, work: Callable[[], T]) -> Future[T]:
        """Run passes that are no job of the scheduler's, after those that were asked for earlier."""
        future = Future[T]()
        with self._changed:
            if self._is_closing:
                raise stopping()
            self._calls.append((work, future))
            self._changed.notify()
        return future

    def cancel(self, job: Job) -> None:
        self.loaded.result().scheduler.cancel(job)

    def close(self) -> None:
        with self._changed:
            self._is_closing = True
            for job in self.waiting + self.active:
                job.deliver(Failure(stopping(), "engine"))
                self.cancel(job)
            self._changed.notify()

    def join(self, seconds: float | None = None) -> None:
        self._thread.join(seconds)

    def _run(self, load: Callable[[], Runner], parallel: int) -> None:
        try:
            runner = load()
        except Exception as error:
            self.loaded.set_exception(api_error_for(error, 503))
            return
        runner.scheduler.max_active = parallel
        self._scheduler = runner.scheduler
        self.loaded.set_result(runner)
        with closing(runner):
            while self._wait_for_work(runner):
                if self._calls:
                    self._run_call(*self._calls.popleft())
                runner.scheduler.step()

    def _run_call(self, work: Callable[[], T], future: Future[T]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            if self._is_closing:
                raise stopping()
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    def _has_work(self) -> bool:
        return bool(self.waiting or self.active or self._calls or self._is_closing)

    def _wait_for_work(self, runner: Runner) -> bool:
        """Returns false once it is closed and has none left."""
        with self._changed:
            is_idle = not self._changed.wait_for(self._has_work, IDLE_TRIM_SECONDS)
        if is_idle:  # without the lock, which the event loop takes to submit
            runner.engine.forget_batches()
            _return_memory()
        with self._changed:
            self._changed.wait_for(self._has_work)
            return bool(self.active or self._calls) or not self._is_closing
