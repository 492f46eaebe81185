"""Decoded chunks, kept within a number of bytes, and the threads that decode them.

A source is immutable and may serve several loaders, so the cache belongs to the loader. For the
time of a read, the loader lends it to whatever is read from, through views and users' own wrappers
alike.
"""

import collections
import contextlib
import contextvars
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from jax_sgmc_data.base.forks import PerProcess
from jax_sgmc_data.workers.threads import Threads, fulfil

T = TypeVar("T")

# Decoding this many times what is used calls for another order.
_WASTEFUL = 4
_SHARE_OF_SMALL_TABLES = 8
MOST_THREADS = 32

_lent: contextvars.ContextVar["ChunkCache"] = contextvars.ContextVar("chunk_cache")


class ChunkCache:
    """A least-recently-used cache that any number of threads may use at once.

    Its lock guards only its own books, and is never held while a chunk is decoded.

    Args:
        limit: The most bytes to keep.
        total: The size of all the chunks that it could be asked for, if that is known.
        on_waste: Called once, with the factor, if far more is decoded than is used.

    Attributes:
        held: The bytes in the cache, those being decoded included.
    """

    def __init__(
        self, limit: int = 0, total: int = 0, on_waste: Callable[[float], None] | None = None
    ) -> None:
        self.limit = limit
        self.held = 0
        self.threads = Threads(MOST_THREADS)
        self._total = total
        self._on_waste = on_waste
        self._lock = threading.Lock()
        self._entries: collections.OrderedDict[Hashable, tuple[Any, int]] = (
            collections.OrderedDict()
        )
        self._spared: set[Hashable] = set()  # The keys that eviction passes over once.
        self._decoding: dict[Hashable, Future[Any]] = {}
        self._decoded = self._used = self._reads = 0
        self._tables: weakref.WeakKeyDictionary[object, bool] = weakref.WeakKeyDictionary()
        self._seen = self._small = 0

    @staticmethod
    def current() -> "ChunkCache":
        """The cache that is lent to this thread, or else one that keeps nothing."""
        return _lent.get(None) or _keeps_nothing()

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Makes this the current cache for the reading of one block."""
        token = _lent.set(self)
        try:
            yield
        finally:
            _lent.reset(token)
        self._reads += 1
        # Until the cache has turned over, what looks wasted may yet be used.
        turned_over = self._reads > 1 and self._decoded > 3 * self.limit
        if self._on_waste and turned_over and self._decoded > _WASTEFUL * self._used:
            on_waste, self._on_waste = self._on_waste, None
            on_waste(self._decoded / self._used)

    def has_room_for_all_of(self, table: object, size: int) -> bool:
        """Whether a `table` of `size` bytes may be kept whole.

        It may if all chunks fit. So may a few small tables, such as the labels beside images, whose
        tiny chunks would cost Python as much as the large ones do.
        """
        with self._lock:
            # A user's own source can hide tables, which show only when they are read.
            if table not in self._tables:
                self._seen += size
                is_small = self._small + size <= self.limit // _SHARE_OF_SMALL_TABLES
                self._small += size * is_small
                self._tables[table] = is_small
            is_small = self._tables[table] and self._small <= self.limit // _SHARE_OF_SMALL_TABLES
        return self._total > 0 and (is_small or self.total <= self.limit)

    @property
    def total(self) -> int:
        """The size of all the chunks that it is known to be asked for."""
        return max(self._total, self._seen)

    def get_each(self, keys: Iterable[Hashable]) -> list[Any]:
        """The value under each key, or None."""
        values = []
        with self._lock:
            for key in keys:
                if entry := self._entries.get(key):
                    self._entries.move_to_end(key)
                values.append(entry and entry[0])
        return values

    def fetch(self, key: Hashable, make: Callable[[], T], size: int) -> T:
        """The value under `key`, or else `make()`, which is kept if it has a `size`.

        Threads that ask for one key at the same time share one call of `make`.
        """
        mine: Future[T] = Future()
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key][0]
            answer = self._decoding.setdefault(key, mine)
            if answer is mine:
                self._make_room(size)
        if answer is mine:
            fulfil(mine, make)
            with self._lock:
                del self._decoding[key]
                if size and not mine.exception():
                    self._entries[key] = mine.result(), size
                else:
                    self.held -= size
        return answer.result()

    def fetch_lasting(self, key: Hashable, make: Callable[[], T], size: int) -> T:
        """`fetch`, for what every read needs. Each call spares the entry its next eviction.

        So it outlasts a read that fills the whole cache, as one across two windows of a
        `BlockShuffle` does.
        """
        with self._lock:
            self._spared.add(key)
        return self.fetch(key, make, size)

    def once(self, key: Hashable, work: Callable[[], None]) -> None:
        """Does `work`, or waits for the thread that is doing it under the same `key`."""
        self.fetch(key, work, size=0)

    def count(self, decoded: int = 0, used: int = 0) -> None:
        """Records the bytes that a read decoded, and the bytes that it returned."""
        with self._lock:
            self._decoded += decoded
            self._used += used

    def close(self) -> None:
        """Ends the threads and drops all chunks. The cache can be used again."""
        self.threads.close()
        with self._lock:
            self.held -= sum(size for _, size in self._entries.values())
            self._entries.clear()
            self._spared.clear()
            self._decoded = self._used = self._reads = 0

    def _make_room(self, size: int) -> None:
        self.held += size
        while self._entries and self.held > self.limit:
            oldest = next(iter(self._entries))
            if oldest in self._spared:
                self._spared.remove(oldest)
                self._entries.move_to_end(oldest)
            else:
                self.held -= self._entries.pop(oldest)[1]


_keeps_nothing = PerProcess(ChunkCache)
