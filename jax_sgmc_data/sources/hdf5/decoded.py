"""The reader of datasets that can be read only a whole chunk at a time.

A band is all the chunks that hold one range of rows. It is the unit of the cache.
"""

import contextlib
import itertools
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np

from jax_sgmc_data.sources.chunk_cache import ChunkCache
from jax_sgmc_data.sources.concatenated import sort_into_groups
from jax_sgmc_data.sources.files import File
from jax_sgmc_data.sources.hdf5 import filters
from jax_sgmc_data.sources.hdf5.handles import BorrowedFile, OwnFile
from jax_sgmc_data.sources.hdf5.layout import Layout

_MOST_THREADS = 8
_BYTES_WORTH_A_THREAD = _BYTES_WORTH_PAGES = 2**17
# What Python spends on an entry, which matters when chunks are tiny.
_ENTRY_BYTES = 400

Job: TypeAlias = tuple[int, np.ndarray, Any]
"""A band, the array to copy its rows to, and which of its rows; None means all."""


class LibraryChunks:
    """Chunks through h5py, which reads any dataset, but on one thread."""

    parallel = False

    def __init__(
        self,
        label: str,
        origin: OwnFile | BorrowedFile,
        path: str,
        members: list[str],
        pipeline: tuple[filters.Filter, ...],
    ) -> None:
        self.label, self._origin, self._path = label, origin, path
        self._members, self.pipeline = members, pipeline

    def read(self, layout: Layout, chunk: tuple[int, ...]) -> np.ndarray:
        filters.require(self.label, self.pipeline)  # This may be another process by now.
        dataset = self._origin.dataset(self._path)
        if any(now < then for now, then in zip(dataset.shape, layout.shape, strict=False)):
            raise OSError(f"the dataset has shrunk to {dataset.shape} since it was opened")
        view = dataset.fields(self._members) if self._members else dataset
        return view[layout.region(chunk)[: dataset.ndim]]


class RawChunks:
    """Chunks straight from the file, decoded outside h5py's lock."""

    parallel = True

    def __init__(self, file: File, table: np.ndarray, fallback: LibraryChunks) -> None:
        self._file, self._table, self._fallback = file, table, fallback

    def read(self, layout: Layout, chunk: tuple[int, ...]) -> np.ndarray:
        offset, size, skipped = self._table[chunk].item()
        if not size:
            return self._fallback.read(layout, chunk)  # HDF5 knows the fill value.
        stored = self._file.read(offset, size)
        data = filters.decode(stored, self._fallback.pipeline, skipped, layout.chunk_bytes)
        inside = tuple(slice(part.stop - part.start) for part in layout.region(chunk))
        return data.view(layout.dtype).reshape(layout.chunks)[inside]


class DecodedReader:
    """Decodes each chunk at most once a read, and keeps what the loader's cache has room for."""

    def __init__(self, label: str, layout: Layout, chunks: LibraryChunks | RawChunks) -> None:
        self._label, self._layout, self._chunks = label, layout, chunks
        self._length, self._band_rows = layout.shape[layout.axis], layout.chunks[layout.axis]
        self.decoded_bytes = self._length * layout.row_bytes

    def take(self, indices: np.ndarray) -> np.ndarray:
        cache = ChunkCache.current()
        # Threads take turns, or each would decode the chunks that the others are working on.
        with cache.lock:
            rows = (self._take_whole if cache.holds_everything else self._take_bands)(
                cache, indices
            )
            cache.count(0, rows.nbytes)
        return rows

    def _take_whole(self, cache: ChunkCache, indices: np.ndarray) -> np.ndarray:
        """With every band in its place in one array, a read is a single gather."""
        entry = cache.get((self, "whole"))
        if entry is None:
            entry = self._empty(self._length), np.zeros(self._layout.grid[self._layout.axis], bool)
            cache.put((self, "whole"), entry, self.decoded_bytes)
        array, ready = entry
        if not ready.all():
            bands = indices // self._band_rows
            missing = np.unique(bands[~ready[bands]]).tolist()
            self._decode(cache, [(n, array[n * self._band_rows :], None) for n in missing])
            ready[missing] = True
        return array.take(indices, axis=0)

    def _take_bands(self, cache: ChunkCache, indices: np.ndarray) -> np.ndarray:
        bands, within = np.divmod(indices, self._band_rows)
        places, groups = sort_into_groups(bands)
        rows, within = self._empty(len(indices)), within[places]
        missing = []
        for band, part in groups:
            held = cache.get((self, band))
            if held is None:
                missing.append((band, part))
            else:
                held.take(within[part], 0, rows[part], "clip")  # Any other mode copies twice.
        if missing:
            # The bands of the latest rows are the likeliest to be needed again.
            missing.sort(key=lambda group: -places[group[1].stop - 1])
            self._load(cache, [(band, rows[part], within[part]) for band, part in missing])
        back = np.empty_like(places)
        back[places] = np.arange(len(places))
        return rows.take(back, axis=0)

    def _load(self, cache: ChunkCache, jobs: list[Job]) -> None:
        """Does the jobs, and keeps the bands of as many of the first as fit."""
        length = min(self._band_rows, self._length)
        size = length * self._layout.row_bytes + _ENTRY_BYTES
        kept, passing = jobs[: cache.limit // size], jobs[cache.limit // size :]
        # Filling dropped arrays again spares the page faults of new ones.
        dropped = cache.make_room(len(kept) * size)
        spare = [x for (owner, band), x in dropped if owner is self and band != "whole"]
        dropped.clear()
        arrays = {band: spare.pop() if spare else self._new_band(length) for band, _, _ in kept}
        self._decode(cache, [*((band, array, None) for band, array in arrays.items()), *passing])
        for band, target, within in reversed(kept):
            cache.put((self, band), arrays[band], size)
            arrays[band].take(within, 0, target, "clip")

    def _empty(self, count: int) -> np.ndarray:
        return np.empty((count, *self._layout.row_shape), self._layout.dtype)

    def _new_band(self, length: int) -> np.ndarray:
        """Large bands get pages of their own. On the heaps of several threads, memory creeps up."""
        size = length * self._layout.row_bytes
        if size < _BYTES_WORTH_PAGES:
            return self._empty(length)
        pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        return np.ndarray((length, *self._layout.row_shape), self._layout.dtype, pages)

    def _decode(self, cache: ChunkCache, jobs: list[Job]) -> None:
        """Does the jobs with one chunk a thread in memory, however large a band is."""
        layout, axis = self._layout, self._layout.axis
        across = list(np.ndindex(layout.grid[:axis] + layout.grid[axis + 1 :]))

        def decode_chunk(task: Any) -> None:
            (band, target, within), rest = task
            chunk = (*rest[:axis], band, *rest[axis:])
            region = layout.region(chunk)
            with self._naming(region):
                values = np.moveaxis(self._chunks.read(layout, chunk), axis, 0)
            values = values if within is None else values[within]
            _copy(target[(slice(len(values)), *region[:axis], *region[axis + 1 :])], values)

        size = len(jobs) * len(across) * layout.chunk_bytes
        threads = min(len(jobs) * len(across), size // _BYTES_WORTH_A_THREAD, _cores())
        _for_each(decode_chunk, itertools.product(jobs, across), threads * self._chunks.parallel)
        cache.count(len(jobs) * min(self._band_rows, self._length) * layout.row_bytes, 0)

    @contextlib.contextmanager
    def _naming(self, region: tuple[slice, ...]) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, KeyError) as error:
            where = ", ".join(f"{part.start}:{part.stop}" for part in region)
            raise OSError(
                f"{self._label}: the chunk [{where}] cannot be read: {error}. If the file is "
                "corrupt, restore it from a copy."
            ) from error


def _copy(target: np.ndarray, source: np.ndarray) -> None:
    """`target[...] = source`, with the last axis moved as one item, which helps narrow chunks."""
    size = source.dtype.itemsize
    dense = source.strides[-1] == target.strides[-1] == size and source.dtype == target.dtype
    if source.ndim > 1 and source.size and dense:
        item = np.dtype((np.void, size * source.shape[-1]))
        source, target = source.view(item)[..., 0], target.view(item)[..., 0]
    target[...] = source


def _cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, _MOST_THREADS)


def _for_each(work: Callable[[Any], None], tasks: Iterable[Any], threads: int) -> None:
    """Runs the tasks on this thread and `threads - 1` others, and stops at the first error."""
    queue = list(tasks)[::-1]

    def drain() -> None:
        try:
            while True:
                try:
                    task = queue.pop()
                except IndexError:
                    return
                work(task)
        finally:
            queue.clear()

    if threads <= 1:
        return drain()
    with ThreadPoolExecutor(threads - 1, "jax_sgmc_data") as pool:
        others = [pool.submit(drain) for _ in range(threads - 1)]
        drain()
        for other in others:
            other.result()
