"""Lets the devices of one process take their shards from one read."""

import dataclasses
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any


@dataclasses.dataclass
class _Entry:
    answer: Future[Any]
    claims: int = 0


class SharedReads:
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
            try:
                entry.answer.set_result(compute())
            except BaseException as error:
                entry.answer.set_exception(error)
        return entry.answer.result()

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
