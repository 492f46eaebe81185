"""Computes on threads what is likely to be asked for next."""

import atexit
import collections
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

Request = TypeVar("Request", bound=Hashable)

_IDLE_SECONDS = 1.0
_EXIT_SECONDS = 2.0

_running: weakref.WeakSet["ReadAhead[Any]"] = weakref.WeakSet()


class ReadAhead(Generic[Request]):
    """Only a cache: any request, in any sequence, from any thread, gets `compute(request)`.

    Its threads are daemons that end when idle. Those of `ThreadPoolExecutor` would hold up the
    interpreter's exit for as long as a read takes.
    """

    def __init__(self, compute: Callable[[Request], Any], workers: int) -> None:
        self._compute, self._workers = compute, workers
        self._changed = threading.Condition()
        self._futures: dict[Request, Future[Any]] = {}
        self._queue: collections.deque[tuple[Request, Future[Any]]] = collections.deque()
        self._threads: set[threading.Thread] = set()

    def get(self, request: Request, upcoming: Sequence[Request], keep: int) -> Any:
        """Answers `request`, starts on `upcoming`, and keeps at most `keep` unclaimed answers."""
        with self._changed:
            future = self._futures.pop(request, None)
            for later in upcoming:
                if later not in self._futures:
                    self._submit(later)
                self._futures[later] = self._futures.pop(later)  # Now the most recent.
            while len(self._futures) > keep:
                self._futures.pop(next(iter(self._futures))).cancel()
        if future is None or future.cancel():
            return self._compute(request)
        return future.result()

    def ready(self) -> list[Request]:
        """The requests whose answers wait to be claimed."""
        with self._changed:
            return [request for request, future in self._futures.items() if future.done()]

    def drop(self, unwanted: Callable[[Request], bool]) -> None:
        """Forgets some answers."""
        with self._changed:
            for request in list(filter(unwanted, self._futures)):
                self._futures.pop(request).cancel()

    def close(self, timeout: float | None = None) -> None:
        """Forgets all answers, and waits for the threads to end."""
        with self._changed:
            for future in self._futures.values():
                future.cancel()
            self._futures.clear()
            self._queue.clear()
            threads, self._threads = self._threads, set()
            self._changed.notify_all()
        for thread in threads:
            thread.join(timeout)

    def _submit(self, request: Request) -> None:
        self._futures[request] = Future()
        self._queue.append((request, self._futures[request]))
        self._changed.notify()
        if len(self._threads) < self._workers:
            thread = threading.Thread(target=self._work, name="jax_sgmc_data", daemon=True)
            self._threads.add(thread)
            _running.add(self)
            thread.start()

    def _work(self) -> None:
        me = threading.current_thread()
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._queue or me not in self._threads, _IDLE_SECONDS
                )
                if me not in self._threads or not self._queue:
                    self._threads.discard(me)
                    return
                request, future = self._queue.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._compute(request))
                except BaseException as error:  # Raised only if this answer is ever asked for.
                    future.set_exception(error)
            del future


@atexit.register
def _close_all() -> None:
    """Lets reads end before the libraries under them shut down."""
    for read_ahead in list(_running):
        read_ahead.close(_EXIT_SECONDS)
