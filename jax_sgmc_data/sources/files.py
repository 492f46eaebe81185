"""Read-only files that open on demand, share a few handles, and notice when they change."""

import collections
import contextlib
import mmap
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

# Well under the 256 descriptors that macOS gives a process.
_MOST_HANDLES = 96

_lock = threading.RLock()
_handles: collections.OrderedDict[tuple[int, str], Any] = collections.OrderedDict()


class File:
    """A path, and what was there when the dataset was made.

    Handles are closed by dropping them, so one that another thread is reading through stays open
    until that read ends.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(path)
        self.path = os.path.realpath(os.path.expanduser(self.name))
        if not os.path.isfile(self.path):
            raise FileNotFoundError(f"{self.name}: there is no such file (looked for {self.path}).")
        self._stamp = self._current_stamp()

    def _current_stamp(self) -> tuple[int, int, int]:
        status = os.stat(self.path)
        return status.st_ino, status.st_size, status.st_mtime_ns

    @property
    def size(self) -> int:
        return self._stamp[1]

    @contextlib.contextmanager
    def unchanged(self, name: str) -> Iterator[None]:
        """Checks the file before and after a read of the field `name`.

        A shortened file reads as zeros through HDF5, and kills the process through a memory map.
        """
        self._check(name)
        try:
            yield
        finally:
            self._check(name)

    def _check(self, name: str) -> None:
        try:
            stamp = self._current_stamp()
        except FileNotFoundError:
            change = "deleted or moved"
        else:
            if stamp == self._stamp:
                return
            change = "truncated" if stamp[1] < self.size else "modified"
            change = "replaced" if stamp[0] != self._stamp[0] else change
        raise OSError(
            f"{name}: the file was {change} after it was opened. Leave a file as it is while it "
            "is read, or open it again to use its new contents."
        )

    def handle(self, kind: str, open_path: Callable[[str], T]) -> T:
        """The handle of this `kind`, opened if need be. The least recently used one makes room."""
        key = (id(self), kind)
        with _lock:
            handle = _handles.pop(key, None)
            if handle is not None:
                _handles[key] = handle
                return handle
        handle = open_path(self.path)
        with _lock:
            _handles[key] = handle
            dropped = _handles.popitem(last=False) if len(_handles) > _MOST_HANDLES else None
        del dropped  # Closing can wait for h5py's lock, so it happens outside ours.
        return handle

    def mapped(
        self, offset: int, shape: tuple[int, ...], dtype: np.dtype, order: Any = "C"
    ) -> np.ndarray:
        """The array that is stored at `offset`, through a memory map."""
        return np.ndarray(shape, dtype, self.handle("map", _map), offset, order=order)

    def close(self) -> None:
        """Drops this file's handles."""
        with _lock:
            dropped = [_handles.pop(key, None) for key in list(_handles) if key[0] == id(self)]
        dropped.clear()

    def __del__(self) -> None:
        if _handles:  # None while the interpreter shuts down.
            self.close()


def _map(path: str) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
