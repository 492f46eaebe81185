"""The steps that take and give single items."""

import collections
import dataclasses
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jax_sgmc_data.base.failures import Failure
from jax_sgmc_data.streams.origins import copied
from jax_sgmc_data.streams.passes import SHUFFLE, Items, Pass, Step
from jax_sgmc_data.workers.threads import PATIENCE_SECONDS, Threads

_lock = threading.Lock()


@dataclasses.dataclass
class MapItems(Step):
    fn: Callable[[Any], Any]
    is_work = True

    def __call__(self, items: Items, run: Pass) -> Items:
        fn = self.fn
        for item in items:
            try:
                result = item if type(item) is Failure else copied(fn(item))
            except Exception as error:
                result = Failure(error)
            yield result


@dataclasses.dataclass
class FilterItems(Step):
    fn: Callable[[Any], Any]
    is_work = True

    def __call__(self, items: Items, run: Pass) -> Items:
        for item in items:
            try:
                if type(item) is not Failure and not self.fn(item):
                    continue
            except Exception as error:
                item = Failure(error)
            yield item


@dataclasses.dataclass
class Take(Step):
    count: int

    def __call__(self, items: Items, run: Pass) -> Items:
        left = self.count
        for item in items if left else ():
            yield item
            left -= type(item) is not Failure
            if not left:
                return


@dataclasses.dataclass
class Skip(Step):
    count: int

    def __call__(self, items: Items, run: Pass) -> Items:
        left = self.count
        for item in items:
            if left and type(item) is not Failure:
                left -= 1
            else:
                yield item


@dataclasses.dataclass
class BufferShuffle(Step):
    """Gives a random one of the next `buffer_size` items."""

    buffer_size: int
    seed: int

    def __call__(self, items: Items, run: Pass) -> Items:
        rng = run.rng(SHUFFLE, self.seed)
        places = _places(rng, self.buffer_size)
        buffer: list[Any] = []
        for item in items:
            if type(item) is Failure:
                yield item
                continue
            buffer.append(item)
            if len(buffer) == self.buffer_size:
                place = next(places)
                buffer[place], buffer[-1] = buffer[-1], buffer[place]
                yield buffer.pop()
        rng.shuffle(buffer)
        while buffer:
            yield buffer.pop()


def _places(rng: np.random.Generator, size: int) -> Iterator[int]:
    while True:
        yield from rng.integers(size, size=1024).tolist()


_END = object()


@dataclasses.dataclass
class Prefetch(Step):
    """Makes up to `count` items ahead of need, on a thread."""

    count: int

    def __call__(self, items: Items, run: Pass) -> Items:
        ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        room: queue.SimpleQueue[None] = queue.SimpleQueue()
        stopped = threading.Event()

        def fill() -> None:
            try:
                for waiting, item in enumerate(items, 1):
                    ready.put(item)
                    if waiting >= self.count:
                        room.get()
                    if stopped.is_set():
                        break
            except BaseException as error:
                ready.put(Failure(error, fatal=True))
            finally:
                ready.put(_END)

        def stop() -> None:
            stopped.set()
            room.put(None)
            threads.close(PATIENCE_SECONDS)

        threads = Threads(1)
        run.resources.callback(stop)
        threads.submit(fill)
        try:
            while (item := ready.get()) is not _END:
                room.put(None)
                yield item
                if threads.are_left_behind:
                    raise RuntimeError(
                        "this process was forked in the middle of a pass that prefetches, whose "
                        "thread it lacks. Start a new pass here."
                    )
        finally:  # A later step may end this one long before the pass ends.
            stopped.set()
            room.put(None)


class SkipErrors(Step):
    """The step of `skip_errors`.

    Attributes:
        counts: The skipped errors of all passes, by label.
    """

    def __init__(self, errors: Any, max_in_a_row: int, log_seconds: float | None) -> None:
        kinds = errors if isinstance(errors, tuple) else (errors,)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
            raise TypeError(
                f"errors must be a type of exception or a tuple of them, but is {errors!r}."
            )
        if not (log_seconds is None or (isinstance(log_seconds, int | float) and log_seconds >= 0)):
            raise ValueError(f"log_seconds must be None or at least 0, but is {log_seconds!r}.")
        self._errors, self._max_in_a_row, self._log_seconds = kinds, max_in_a_row, log_seconds
        self.counts: collections.Counter[str] = collections.Counter()
        self._unlogged: collections.Counter[str] = collections.Counter()
        self._next_log = float("-inf")

    def __call__(self, items: Items, run: Pass) -> Items:
        run.resources.callback(self.log)
        in_a_row = 0
        for item in items:
            if type(item) is not Failure:
                in_a_row = 0
                if self._unlogged:
                    self.record({})
                yield item
            elif not isinstance(item.error, self._errors):
                yield item
            elif item.fatal:
                item.error.add_note(
                    "skip_errors cannot go on after this error, which ended the stream. If a "
                    "generator raised it, move the work that can fail into map()."
                )
                yield item
            elif in_a_row < self._max_in_a_row:
                in_a_row += 1
                self.record({item.label: 1})
            else:
                yield self._giving_up(item)
                return

    def record(self, skipped: Mapping[str, int]) -> None:
        """Counts more errors, and logs if that is due."""
        with _lock:
            self.counts.update(skipped)
            if self._log_seconds is not None:
                self._unlogged.update(skipped)
        if self._unlogged and time.monotonic() >= self._next_log:
            self.log()

    def log(self) -> None:
        """Logs the errors since the last summary, if there are any."""
        with _lock:
            recent, self._unlogged = self._unlogged, collections.Counter()
            total = self.counts.total()
        if recent:
            from absl import logging  # Importing it changes the logging module.

            self._next_log = time.monotonic() + (self._log_seconds or 0)
            kinds = ", ".join(f"{count} x {label}" for label, count in recent.most_common())
            logging.warning("skip_errors skipped %s; %d in all.", kinds, total)

    def for_worker(self) -> "SkipErrors":
        """A copy that counts from zero and leaves the logging to the parent."""
        return SkipErrors(self._errors, self._max_in_a_row, log_seconds=None)

    def drain(self) -> dict[str, int]:
        """The counts, which then start again."""
        counts, self.counts = self.counts, collections.Counter()
        return dict(counts)

    def _giving_up(self, last: Failure) -> Failure:
        error = RuntimeError(
            f"skip_errors met more than {self._max_in_a_row} errors in a row, the last "
            f"{last.label}: {last.error}. Mend the source, or raise max_in_a_row."
        )
        error.__cause__ = last.error
        return Failure(error, fatal=True)
