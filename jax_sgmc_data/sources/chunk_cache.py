"""Decoded chunks, kept within a number of bytes.

A source is immutable and may serve several loaders, so the cache belongs to the loader, which
lends it to whatever it reads from, through views and users' own wrappers alike.
"""

import collections
import contextlib
import contextvars
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

_WASTEFUL = 4

_lent: contextvars.ContextVar["ChunkCache"] = contextvars.ContextVar("chunk_cache")


class ChunkCache:
    """A least-recently-used cache. Hold `lock` while using it.

    Args:
        limit: The most bytes to keep.
        total: The size of all the chunks that it could be asked for, if that is known.
        on_waste: Called once, with the factor, if far more is decoded than is used.
    """

    def __init__(
        self, limit: int = 0, total: int = 0, on_waste: Callable[[float], None] | None = None
    ) -> None:
        self.limit, self._total, self._on_waste = limit, total, on_waste
        self.lock = threading.Lock()
        self._entries: collections.OrderedDict[Hashable, tuple[Any, int]] = (
            collections.OrderedDict()
        )
        self._held = self._decoded = self._used = self._reads = 0

    @staticmethod
    def current() -> "ChunkCache":
        """The cache that is lent to this thread, or else one that keeps nothing."""
        return _lent.get(None) or ChunkCache()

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
        settled = self._reads > 1 and self._decoded > 3 * self.limit
        if self._on_waste and settled and self._decoded > _WASTEFUL * self._used:
            on_waste, self._on_waste = self._on_waste, None
            on_waste(self._decoded / self._used)

    @property
    def held(self) -> int:
        """The bytes in the cache."""
        return self._held

    @property
    def holds_everything(self) -> bool:
        return 0 < self._total <= self.limit

    def get(self, key: Hashable) -> Any:
        """The value under `key`, or None."""
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def make_room(self, size: int) -> list[tuple[Any, Any]]:
        """Drops the oldest entries until `size` more bytes fit, and returns their items."""
        dropped = []
        while self._entries and self._held + size > self.limit:
            key, (value, held) = self._entries.popitem(last=False)
            self._held -= held
            dropped.append((key, value))
        return dropped

    def put(self, key: Hashable, value: Any, size: int) -> None:
        self.make_room(size)
        self._entries[key] = value, size
        self._held += size

    def count(self, decoded: int, used: int) -> None:
        """Records the bytes that a read decoded, and the bytes that it returned."""
        self._decoded += decoded
        self._used += used

    def clear(self) -> None:
        with self.lock:
            self._entries.clear()
            self._held = self._decoded = self._used = self._reads = 0
