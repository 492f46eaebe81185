"""Files that are reached through fsspec, where each read is a request."""

import collections
import contextlib
import gc
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from jax_sgmc_data.base.retries import retried
from jax_sgmc_data.base.warning import warn
from jax_sgmc_data.sources.files import File
from jax_sgmc_data.sources.source import CHEAP_BYTES

WAITING_THREADS = 16
"""A request mostly waits, so more threads than cores pay."""

# What filesystems call the marks that change when a file does.
_VERSIONS = ("ETag", "etag", "generation", "Last-Modified", "last_modified", "mtime", "created")
# A stream asks for at least so much, since metadata is read in many tiny pieces.
_BLOCK_BYTES, _MOST_BLOCKS = 2**16, 64
# Bytes that are cheaper to fetch unwanted than to skip with one more request.
_HOLE_BYTES = 2**18


def info_of(filesystem: Any, path: str, name: str) -> dict[str, Any] | None:
    """What is at a path now, whatever fsspec remembers of it."""
    filesystem.invalidate_cache(path)
    try:
        return retried(name, filesystem.info, path)
    except FileNotFoundError as error:
        if getattr(error.__cause__, "status", None) in (401, 403):
            raise PermissionError(f"the server refuses access to {name}.") from error
        return None


class RemoteFile(File):
    """A `File` in a filesystem of fsspec's, which has no memory map."""

    is_local = False

    def __init__(self, filesystem: Any, path: str, name: str) -> None:
        self.name, self.path, self._filesystem = name, path, filesystem
        try:
            self._stamp = self._current_stamp()
        except FileNotFoundError:
            raise FileNotFoundError(f"{name}: there is no such file.") from None
        self._fetches = self._checked_fetches = 0
        self._whole: bytes | None = None

    def _current_stamp(self) -> tuple[Any, ...]:
        info = info_of(self._filesystem, self.path, self.name)
        if info is None:
            raise FileNotFoundError(self.name)
        if info["type"] == "directory":
            raise IsADirectoryError(f"{self.name} is a folder. Name the files in it.")
        if info["size"] is None:
            raise OSError(f"the server does not tell the size of {self.name}. Download it first.")
        return 0, info["size"], next((str(info[key]) for key in _VERSIONS if key in info), "")

    @contextlib.contextmanager
    def unchanged(self, name: str) -> Iterator[None]:
        """A check is a request, so it comes only after a read, and only if that fetched bytes."""
        try:
            yield
        except ConnectionError:
            raise
        except Exception:
            self._check(name)
            raise
        if (fetches := self._fetches) != self._checked_fetches:
            self._check(name)
            self._checked_fetches = fetches

    def read(self, offset: int, size: int) -> bytes:
        if self._whole is None:
            piece = retried(self.name, self._fetch, offset, size)
            self._fetches += 1
            if len(piece) == size:
                return piece
            if len(piece) != self.size:
                raise OSError(f"{self.name} gave {len(piece)} bytes where {size} were asked for")
            self._whole = piece
            if self.size > CHEAP_BYTES:
                warn(f"the server sends {self.name} only whole, so all of it is kept in memory.")
        return self._whole[offset : offset + size]

    def stream(self, wanted: Sequence[tuple[int, int]] = ()) -> io.RawIOBase:
        """An open file for one thread. It fetches the `wanted` offsets and sizes at once."""
        spans: list[list[int]] = []
        for offset, size in sorted(wanted):
            if not spans or offset > spans[-1][1] + _HOLE_BYTES:
                spans.append([offset, 0])
            spans[-1][1] = max(spans[-1][1], min(offset + size, self.size))
        return _Stream(self, {start: self.read(start, stop - start) for start, stop in spans})

    def _fetch(self, offset: int, size: int) -> bytes:
        return self._filesystem.cat_file(self.path, start=offset, end=offset + size)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_whole": None}


class _Stream(io.RawIOBase):
    def __init__(self, file: RemoteFile, fetched: dict[int, bytes]) -> None:
        self._file, self._fetched, self._position = file, fetched, 0
        self._blocks: collections.deque[tuple[int, bytes]] = collections.deque(maxlen=_MOST_BLOCKS)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, target = self._position, memoryview(buffer).cast("B")
        size = max(0, min(len(target), self._file.size - start))
        if size:
            offset, piece = self._piece_with(start, size)
            target[:size] = memoryview(piece)[start - offset : start - offset + size]
        self._position += size
        return size

    def _piece_with(self, start: int, size: int) -> tuple[int, bytes]:
        for offset, piece in itertools.chain(self._fetched.items(), self._blocks):
            if offset <= start and start + size <= offset + len(piece):
                return offset, piece
        with _no_collection():
            piece = self._file.read(start, min(max(size, _BLOCK_BYTES), self._file.size - start))
        if size <= _BLOCK_BYTES:
            self._blocks.appendleft((start, piece))
        return start, piece


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """h5py holds its lock while it waits for fsspec's thread, which needs it to free an object."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
