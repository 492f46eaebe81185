"""Rows of a memory map that may not be in the page cache.

Left alone, each such row is a page fault that waits for the disk by itself, and reads hundreds of
kilobytes around it. So while reads go to the disk, the system is first told of all the bytes that
are wanted, and fetches them side by side. Nothing here changes a result.
"""

import contextlib
import mmap
import sys
import weakref
from collections.abc import Callable, Iterator

import numpy as np

if sys.platform != "win32":
    import resource

SEEK_BYTES = 2**15
"""A disk reads about this much in the time of one more request, so smaller gaps are read too."""

# Linux cuts a longer request short, by default.
_REQUEST_BYTES = 2**17
# A read of more rows than this first tries a few, in case the file has left the cache since.
_TRIED_ROWS, _FEW_ROWS = 8, 256

_in_cache: weakref.WeakKeyDictionary[mmap.mmap, bool] = weakref.WeakKeyDictionary()

Stretches = tuple[np.ndarray, np.ndarray | int]
"""The offsets of some stretches of a map, and their sizes."""


def bytes_from_disk() -> int:
    """How much this thread has had read from disks, or where that is unknown, this process."""
    if sys.platform == "win32":
        return 0
    return 512 * resource.getrusage(getattr(resource, "RUSAGE_THREAD", 0)).ru_inblock


def map_under(array: np.ndarray) -> mmap.mmap | None:
    """The memory map that an array is a view of, if any."""
    owner: object = array
    while (
        inner := getattr(owner, "base", None) if not isinstance(owner, memoryview) else owner.obj
    ) is not None:
        owner = inner
    return owner if isinstance(owner, mmap.mmap) else None


@contextlib.contextmanager
def fetching(
    memory: mmap.mmap, count: int, stretches: Callable[[slice], Stretches]
) -> Iterator[None]:
    """For a block that reads `count` rows of a map. `stretches` says where some of them lie."""
    before = bytes_from_disk()
    is_cached = _in_cache.get(memory, False)
    if is_cached and count > _FEW_ROWS:
        _request(memory, *stretches(slice(0, count, count // _TRIED_ROWS)), merge=False)
        is_cached = bytes_from_disk() == before
    if not is_cached:
        _request(memory, *stretches(slice(None)))
    yield
    _in_cache[memory] = bytes_from_disk() == before


def fetching_rows(
    memory: mmap.mmap, array: np.ndarray, indices: np.ndarray
) -> contextlib.AbstractContextManager[None]:
    """`fetching`, for the rows at `indices` of an array in the map, in any layout."""

    def stretches(some: slice) -> Stretches:
        start = array.ctypes.data - np.frombuffer(memory, np.uint8).ctypes.data
        offsets, size = start + indices[some] * array.strides[0], array.itemsize
        for length, stride in sorted(
            zip(array.shape[1:], array.strides[1:], strict=True), key=lambda x: abs(x[1])
        ):
            if 0 <= stride <= size + mmap.PAGESIZE:
                size += (length - 1) * stride
            else:  # As in Fortran's order, each of a row's values lies somewhere else.
                offsets = (offsets[:, None] + stride * np.arange(length)).ravel()
        return offsets, size

    return fetching(memory, len(indices), stretches)


def _request(
    memory: mmap.mmap, offsets: np.ndarray, sizes: np.ndarray | int, merge: bool = True
) -> None:
    if not (len(offsets) and hasattr(mmap, "MADV_WILLNEED")):
        return
    starts, ends = offsets // mmap.PAGESIZE * mmap.PAGESIZE, offsets + sizes
    if merge:
        starts, ends = np.sort(starts), np.sort(ends)
        breaks = np.flatnonzero(starts[1:] > ends[:-1] + SEEK_BYTES)
        starts, ends = starts[np.append(0, breaks + 1)], ends[np.append(breaks, -1)]
    else:
        starts = starts[: 2 * _TRIED_ROWS]
        ends = starts + 1
    for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
        for place in range(start, end, _REQUEST_BYTES):
            memory.madvise(mmap.MADV_WILLNEED, place, min(end - place, _REQUEST_BYTES))
