"""Runs work on threads. Read-ahead, the decoding of chunks and a stream's `prefetch` all use this.

`concurrent.futures.ThreadPoolExecutor` does not serve: its threads never end by themselves, and
they hold up the interpreter's exit for as long as a read takes.
"""

import atexit
import collections
import contextvars
import dataclasses
import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_IDLE_SECONDS = 1.0
# Work can block for ever, as on a socket. Its thread is then left to end by itself.
PATIENCE_SECONDS = 2.0
_MOST_CORES = 8

_in_use: weakref.WeakSet["Threads"] = weakref.WeakSet()


class Threads:
    """Up to `count` daemon threads, which start when there is work and end when there is none."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._changed = threading.Condition()
        self._queue: collections.deque[tuple[Future[Any], Callable[[], Any]]] = collections.deque()
        self._threads: set[threading.Thread] = set()
        self._idle = 0
        self._process = os.getpid()

    @property
    def are_left_behind(self) -> bool:
        """Whether this process is a fork of the one that has the threads."""
        return self._process != os.getpid()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """Queues `work()`. Cancelling the future withdraws it, unless it has started."""
        future: Future[T] = Future()
        with self._changed:
            self._queue.append((future, work))
            self._changed.notify()
            if len(self._queue) > self._idle and len(self._threads) < self.count:
                thread = threading.Thread(target=self._serve, name="jax_sgmc_data", daemon=True)
                self._threads.add(thread)
                _in_use.add(self)
                thread.start()
        return future

    def for_each(self, work: Callable[[T], None], tasks: Iterable[T], helpers: int) -> None:
        """Does all tasks on this thread and up to `helpers` others. Stops at the first error."""
        left = collections.deque(tasks)

        def drain() -> None:
            try:
                while True:
                    try:
                        task = left.popleft()
                    except IndexError:
                        return
                    work(task)
            finally:
                left.clear()

        helpers = min(helpers, self.count, len(left) - 1)
        # The helpers work for the caller, so they see its context variables.
        others = [
            self.submit(functools.partial(contextvars.copy_context().run, drain))
            for _ in range(helpers)
        ]
        try:
            drain()
        finally:  # No helper may write to the caller's arrays after this returns.
            errors = [other.exception() for other in others if not other.cancel()]
        for error in filter(None, errors):
            raise error

    def close(self, timeout: float | None = None) -> None:
        """Withdraws the queued work, and waits for the threads. New work starts new ones."""
        if self.are_left_behind:
            return
        with self._changed:
            while self._queue:
                self._queue.pop()[0].cancel()
            threads, self._threads = self._threads, set()
            self._changed.notify_all()
        for thread in threads - {threading.current_thread()}:  # A finalizer runs on any thread.
            thread.join(timeout)

    def _serve(self) -> None:
        me = threading.current_thread()
        while True:
            with self._changed:
                self._idle += 1
                self._changed.wait_for(
                    lambda: self._queue or me not in self._threads, _IDLE_SECONDS
                )
                self._idle -= 1
                if me not in self._threads or not self._queue:
                    self._threads.discard(me)
                    return
                future, work = self._queue.popleft()
            if future.set_running_or_notify_cancel():
                fulfil(future, work)
            del future, work  # An idle thread must not keep a result or a source alive.


@dataclasses.dataclass
class _Entry:
    answer: Future[Any]
    claims: int = 0


class SharedCalls:
    """Computes once what several callers are known to ask for at about the same time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[Hashable, _Entry] = {}

    def get(self, request: Hashable, callers: int, compute: Callable[[], Any]) -> Any:
        """`compute()`, which is kept until `callers` have asked for it."""
        with self._lock:
            entry = self._entries.setdefault(request, _Entry(Future()))
            entry.claims += 1
            first = entry.claims == 1
            if entry.claims >= callers:
                del self._entries[request]
            # Devices that run different chains leave answers that not everyone comes for.
            while len(self._entries) > callers:
                del self._entries[next(iter(self._entries))]
        if first:
            fulfil(entry.answer, compute)
        return entry.answer.result()

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()


def fulfil(future: Future[T], work: Callable[[], T]) -> None:
    """Gives `future` the result of `work()`, or its error, which is raised only if asked for."""
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


def usable_cores() -> int:
    """How many threads that compute are worth running at once."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, _MOST_CORES)


@atexit.register
def _close_all() -> None:
    """Lets reads end before the libraries under them shut down."""
    for threads in list(_in_use):
        threads.close(PATIENCE_SECONDS)
