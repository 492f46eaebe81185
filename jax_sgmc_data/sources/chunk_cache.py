"""Decoded chunks, kept within a number of bytes.

A source is immutable and may serve several loaders, so the cache belongs to the loader, which
passes it to each read.
"""

import collections
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from jax_sgmc_data.workers.threads import fulfil

T = TypeVar("T")

_SHARE_OF_SMALL_TABLES = 12


class ChunkCache:
    """Keeps whole tables if they fit, and otherwise the chunks that were used last.

    Any number of threads may use it at once. Its lock is never held while a chunk is decoded.

    Args:
        limit: The most bytes to keep.
        total: The size of all the chunks that it could be asked for, if that is known.

    Attributes:
        held: The bytes in the cache, those being decoded included.
        small_bytes: Of those, the ones of small tables, which stay whatever the limit becomes.
    """

    def __init__(self, limit: int = 0, total: int = 0) -> None:
        self.limit, self._room_for_small = limit, limit // _SHARE_OF_SMALL_TABLES
        self.held = self.small_bytes = 0
        self._total, self._seen = total, 0
        self._lock = threading.Lock()
        self._is_small: weakref.WeakKeyDictionary[object, bool] = weakref.WeakKeyDictionary()
        self._whole: dict[object, tuple[Any, int]] = {}
        self._chunks: collections.OrderedDict[Hashable, tuple[Any, int]] = collections.OrderedDict()
        self._taken: dict[Hashable, float] = {}
        self._used_up: dict[object, set[Hashable]] = {}
        self._decoding: dict[Hashable, Future[Any]] = {}

    @property
    def total(self) -> int:
        """The size of all the chunks that it is known to be asked for."""
        return max(self._total, self._seen)

    def resize(self, limit: int) -> None:
        with self._lock:
            self.limit = limit
            self._make_room()

    def whole(
        self, table: object, size: int, allocate: Callable[[], T], in_transit: int = 0
    ) -> T | None:
        """The room for all of a `table` of `size` bytes, which takes `in_transit` more to fill.

        It gets that if all chunks fit. So do a few small tables, such as the labels beside images,
        whose tiny chunks would cost Python as much as the large ones do.
        """
        with self._lock:
            if table not in self._is_small:
                self._seen += size  # A user's own source can hide tables until they are read.
                is_small = self.small_bytes + size <= self._room_for_small
                self._is_small[table] = is_small
                self.small_bytes += size * is_small
            fits = self.total <= self.limit and in_transit <= self.limit // 4
            if table not in self._whole and (self._is_small[table] or fits):
                self._whole[table] = allocate(), size
                self.held += size
            self._make_room()
            return self._whole.get(table, (None,))[0]

    def get_each(self, keys: Iterable[Hashable]) -> list[Any]:
        """The chunk under each key, or None."""
        values = []
        with self._lock:
            for key in keys:
                if entry := self._chunks.get(key):
                    self._chunks.move_to_end(key)
                values.append(entry and entry[0])
        return values

    def note_read(self, table: object, taken: Mapping[Hashable, float]) -> None:
        """Counts the share of each chunk that a read of `table` has taken.

        One that has given as many rows as it has, and that this read has left behind, will not be
        needed for an epoch. It goes at once, so that the next takes memory that is still warm.
        """
        with self._lock:
            for key in self._used_up.pop(table, set()) - taken.keys():
                self.held -= self._chunks.pop(key, (None, 0))[1]
                self._taken.pop(key, None)
            kept = [key for key in taken if key in self._chunks]
            self._taken.update({key: self._taken.get(key, 0) + taken[key] for key in kept})
            self._used_up[table] = {key for key in kept if self._taken[key] >= 1}

    def fetch(self, key: Hashable, make: Callable[[], T], size: int) -> T:
        """The chunk under `key`, or else `make()`, which is kept if it has a `size`.

        Threads that ask for one key at the same time share one call of `make`.
        """
        mine: Future[T] = Future()
        with self._lock:
            if key in self._chunks:
                self._chunks.move_to_end(key)
                return self._chunks[key][0]
            answer = self._decoding.setdefault(key, mine)
            if answer is mine:
                self.held += size
                self._make_room()
        if answer is mine:
            fulfil(mine, make)
            with self._lock:
                del self._decoding[key]
                if size and not mine.exception():
                    self._chunks[key] = mine.result(), size
                    self._make_room()
                else:
                    self.held -= size
        return answer.result()

    def clear(self) -> None:
        with self._lock:
            for entries in (self._chunks, self._whole):
                self.held -= sum(size for _, size in entries.values())
                entries.clear()
            self._taken.clear()
            self._used_up.clear()

    def _make_room(self) -> None:
        if self._whole and self.total > self.limit:
            for table in [table for table in self._whole if not self._is_small[table]]:
                self.held -= self._whole.pop(table)[1]
        while self._chunks and self.held > self.limit:
            key, (_, size) = self._chunks.popitem(last=False)
            self.held -= size
            self._taken.pop(key, None)
