"""Read-only files that open on demand, share a few handles, and notice when they change."""

import collections
import contextlib
import functools
import glob
import mmap
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from jax_sgmc_data.base.forks import PerProcess
from jax_sgmc_data.sources.pages import fetching

T = TypeVar("T")

OTHER_READERS = (
    "For other formats, use from_hdf5, from_npy, from_parquet, from_zarr, from_xarray (netCDF) or "
    "from_images, or pass pandas.read_csv(path) to from_table. `jax-sgmc-data inspect PATH` "
    "prints the code."
)
"""The end of an error for a path that is not of the reader's format."""

# Well under the 256 descriptors that macOS gives a process.
_MOST_HANDLES = 96

_lock = PerProcess(threading.RLock)
_handles: collections.OrderedDict[tuple[int, str], Any] = collections.OrderedDict()


class File:
    """A path, and what was there when the dataset was made.

    Handles are closed by dropping them, so one that another thread is reading through stays open
    until that read ends.
    """

    is_local = True
    may_grow = False
    """Set while a writer has the file open, so that only its loss or shrinking is a fault."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(path)
        self.path = os.path.realpath(os.path.expanduser(self.name))
        if os.path.isdir(self.path):
            raise IsADirectoryError(f"{self.name} is a folder. Name the files in it.")
        if not os.path.isfile(self.path):
            raise FileNotFoundError(f"{self.name}: there is no such file (looked for {self.path}).")
        self._stamp = self._current_stamp()

    def _current_stamp(self) -> tuple[Any, ...]:
        status = os.stat(self.path)
        return status.st_ino, status.st_size, status.st_mtime_ns

    @property
    def size(self) -> int:
        return self._stamp[1]

    def witness(self) -> tuple[Any, ...]:
        """Its size and the time of its last change, which a move keeps."""
        return self._stamp[1:]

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
            grown = stamp[0] == self._stamp[0] and stamp[1] >= self.size
            if stamp == self._stamp or (self.may_grow and grown):
                return
            change = "truncated" if stamp[1] < self.size else "modified"
            change = "replaced" if stamp[0] != self._stamp[0] else change
        raise OSError(
            f"{name}: the file {self.name} was {change} after it was opened. Leave a file as it "
            "is while it is read, or open it again to use its new contents."
        )

    def handle(self, kind: str, open_path: Callable[[str], T]) -> T:
        """The handle of this `kind`, opened if need be. The least recently used one makes room."""
        key = (id(self), kind)
        with _lock():
            handle = _handles.pop(key, None)
            if handle is not None:
                _handles[key] = handle
                return handle
        handle = open_path(self.path)
        with _lock():
            _handles[key] = handle
            dropped = _handles.popitem(last=False) if len(_handles) > _MOST_HANDLES else None
        del dropped  # Closing can wait for h5py's lock, so it happens outside ours.
        return handle

    def mapped(self, offset: int, shape: Any, dtype: np.dtype, **layout: Any) -> np.ndarray:
        """The array that is stored at `offset`, through a memory map."""
        return np.ndarray(shape, dtype, self.handle("map", _map), offset, **layout)

    def mapped_items(self, offsets: np.ndarray, size: int) -> np.ndarray:
        """The `size` bytes at each of the `offsets`, as one item each."""
        with fetching(self.handle("map", _map), len(offsets), lambda some: (offsets[some], size)):
            # Item i of this view is the `size` bytes from byte i on.
            shape, item = (self.size - size + 1,), np.dtype((np.void, size))
            return self.mapped(0, shape, item, strides=(1,))[offsets]

    def mapped_runs(self, offsets: np.ndarray, sizes: np.ndarray) -> bytes:
        """The bytes at each offset and of each size, end to end."""
        memory = self.handle("map", _map)
        with fetching(memory, len(offsets), lambda some: (offsets[some], sizes[some])):
            runs = map(slice, offsets.tolist(), (offsets + sizes).tolist())
            return b"".join(map(memoryview(memory).__getitem__, runs))

    def read(self, offset: int, size: int) -> bytes:
        """The bytes at `offset`. Any number of threads may read at once."""
        descriptor = self.handle("descriptor", _Descriptor)
        if len(piece := os.pread(descriptor.number, size, offset)) != size:
            raise OSError(f"{self.name} gave fewer bytes than it should hold")
        return piece

    def read_each(self, offsets: list[int], sizes: list[int]) -> list[bytes]:
        """`read` for each offset and size."""
        descriptor = self.handle("descriptor", _Descriptor)
        pieces = list(map(functools.partial(os.pread, descriptor.number), sizes, offsets))
        if sum(map(len, pieces)) != sum(sizes):
            raise OSError(f"{self.name} gave fewer bytes than it should hold")
        return pieces

    def close(self) -> None:
        """Drops this file's handles."""
        with _lock():
            dropped = [_handles.pop(key, None) for key in list(_handles) if key[0] == id(self)]
        dropped.clear()

    def __del__(self) -> None:
        if _handles:  # None while the interpreter shuts down.
            self.close()


@contextlib.contextmanager
def unchanged(files: Iterable[File], name: str) -> Iterator[None]:
    """`File.unchanged` for all the files."""
    with contextlib.ExitStack() as checks:
        for file in files:
            checks.enter_context(file.unchanged(name))
        yield


def _map(path: str) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class _Descriptor:
    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)


def expand_paths(
    paths: Any, user: str, is_open: Callable[[Any], bool] = lambda item: False
) -> list[Any]:
    """The files that a path, a glob or several of them stand for, for the function `user`.

    Only a list or tuple sets their order, which is otherwise the natural one. What `is_open` is
    passed through as it is.
    """
    if is_open(paths):
        return [paths]
    if isinstance(paths, str | os.PathLike):
        path = os.path.expanduser(paths)
        if os.path.exists(path) or not re.search(r"[*?[]", path):
            return [path]
        matches = glob.glob(path, recursive=True)
        if not matches:
            raise FileNotFoundError(f"no file matches {path} (searched from {os.getcwd()}).")
        return sorted(matches, key=natural_order)
    if isinstance(paths, bytes) or not isinstance(paths, Iterable):
        raise TypeError(f"{user} takes a path, a glob or a list of paths, not {paths!r}.")
    paths = paths if isinstance(paths, Sequence) else sorted(paths, key=natural_order)
    if not paths:
        raise ValueError(f"{user} got no files. It needs at least one.")
    return [each for path in paths for each in expand_paths(path, user, is_open)]


def natural_order(name: Any) -> tuple[list[Any], str]:
    """A sort key that puts `part2` before `part10`."""
    parts = re.split(r"([0-9]+)", str(name))
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], str(name)
