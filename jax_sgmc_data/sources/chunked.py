"""Rows that are stored in chunks, each of which has to be decoded whole.

A format says where its chunks begin and how to decode one. The rest is here, once for all formats:
which chunks a read needs, decoding them side by side, keeping them within the loader's memory
limit, and gathering the rows from them.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree, describe, row_bytes, stacked_spec
from jax_sgmc_data.sources.arrays import take_rows
from jax_sgmc_data.sources.chunk_cache import ChunkCache
from jax_sgmc_data.sources.concatenated import sort_into_groups
from jax_sgmc_data.sources.source import Table
from jax_sgmc_data.workers.threads import usable_cores

T = TypeVar("T")

_BYTES_WORTH_A_THREAD = 2**17
# What Python spends on a cache entry, which matters when chunks are tiny.
_ENTRY_BYTES = 400


class EvenStarts:
    """The starts of chunks of `step` rows, worked out on demand, since there can be billions."""

    def __init__(self, row_count: int, step: int) -> None:
        self.row_count, self.step = row_count, step

    def __len__(self) -> int:
        return -(-self.row_count // self.step) + 1

    def __getitem__(self, chunk: Any) -> Any:
        return (min if isinstance(chunk, int) else np.minimum)(chunk * self.step, self.row_count)


class Chunked(Table):
    """A table whose format implements `decode`.

    Args:
        name: What errors call it, such as the file's path.
        spec: One row, as a pytree of `jax.ShapeDtypeStruct`.
        starts: The first row of each chunk, and then the number of rows. Chunks may be uneven.
    """

    def __init__(
        self, name: str, spec: PyTree, starts: Sequence[int] | np.ndarray | EvenStarts
    ) -> None:
        self.name = name
        self.spec = spec
        self.starts: Any = starts
        if isinstance(starts, EvenStarts):
            sizes = np.array([starts[1]])
        else:
            self.starts = np.asarray(starts, np.int64)
            sizes = np.diff(self.starts)
            if self.starts[:1].tolist() != [0] or (sizes < 0).any():
                raise ValueError(
                    f"the chunks of {name} start at {self.starts}, but these must rise from 0, and "
                    "end with the number of rows."
                )
        self.chunk_rows = int(sizes.max(initial=0)) or None
        self._row_bytes = row_bytes(spec)
        self._fields, self._structure = jax.tree.flatten(spec)
        self._even = bool((sizes[:-1] == self.chunk_rows).all())
        self.decoded_bytes = len(self) * self._row_bytes

    @abc.abstractmethod
    def decode(self, chunk: int) -> PyTree:
        """All rows of a chunk, as NumPy arrays that match `spec` and that nothing writes to later.

        Several threads call it at once, for different chunks. It must not use JAX.
        """

    def decode_rows(self, chunk: int, rows: np.ndarray) -> PyTree:
        """Some rows of a chunk that the cache has no room for, by their numbers within it.

        A format whose chunks can be huge overrides this, to decode a piece at a time.
        """
        return jax.tree.unflatten(self._structure, [field[rows] for field in self._decoded(chunk)])

    def threads_for(self, size: int) -> int:
        """How many threads should decode `size` bytes. Storage that mostly waits can use more."""
        return min(usable_cores(), size // _BYTES_WORTH_A_THREAD)

    def side_by_side(self, work: Callable[[T], None], tasks: Sequence[T], size: int) -> None:
        """Does `work` for all `tasks`, which together decode `size` bytes, on threads."""
        ChunkCache.current().threads.for_each(work, tasks, self.threads_for(size) - 1)

    def __len__(self) -> int:
        return int(self.starts[len(self.starts) - 1])

    def read(self, indices: np.ndarray) -> PyTree:
        cache = ChunkCache.current()
        # Each thread holds one more chunk while it copies that into the whole array.
        in_transit = (self.chunk_rows or 0) * self._row_bytes * usable_cores()
        fits = cache.has_room_for_all_of(self, self.decoded_bytes)
        read = self._read_whole if fits and in_transit <= cache.limit // 4 else self._read_by_chunk
        fields = read(cache, indices) if len(indices) else self._empty(0)
        cache.count(used=len(indices) * self._row_bytes)
        return jax.tree.unflatten(self._structure, fields)

    def _read_whole(self, cache: ChunkCache, indices: np.ndarray) -> list[np.ndarray]:
        """With every chunk in its place in one array, a read is a single gather."""

        def allocate() -> tuple[list[np.ndarray], np.ndarray]:
            return self._empty(len(self)), np.zeros(len(self.starts) - 1, bool)

        fields, filled = cache.fetch_lasting((self, "whole"), allocate, self.decoded_bytes)

        def fill(chunk: int) -> None:
            if not filled[chunk]:  # Another thread may have been faster.
                for field, rows in zip(fields, self._decoded(chunk), strict=True):
                    field[self.starts[chunk] : self.starts[chunk + 1]] = rows
                filled[chunk] = True

        def fill_once(chunk: int) -> None:
            cache.once((id(filled), chunk), functools.partial(fill, chunk))

        if not filled.all():
            chunks = self._chunks_of(indices)
            missing = np.unique(chunks[~filled[chunks]]).tolist()
            self.side_by_side(fill_once, missing, sum(map(self._chunk_bytes, missing)))
        return [take_rows(field, indices) for field in fields]

    def _read_by_chunk(self, cache: ChunkCache, indices: np.ndarray) -> list[np.ndarray]:
        """Gathers the rows chunk by chunk, and then puts them in the order of `indices`."""
        chunks = self._chunks_of(indices)
        by_chunk, groups = sort_into_groups(chunks)
        within = (indices - self.starts[chunks])[by_chunk]
        fields = self._empty(len(indices))

        def gather(decoded: list[np.ndarray], part: slice) -> None:
            for field, rows in zip(fields, decoded, strict=True):
                # The row numbers are valid, so "clip" only spares NumPy a second buffer.
                rows.take(within[part], 0, field[part], "clip")

        missing = []
        cached = cache.get_each([(self, chunk) for chunk, _ in groups])
        for group, decoded in zip(groups, cached, strict=True):
            if decoded is None:
                missing.append(group)
            else:
                gather(decoded, group[1])
        del cached, decoded  # They may have to make room now.

        # If not all fit, those of the latest rows stay, as the likeliest to be needed again.
        missing.sort(key=lambda group: by_chunk[group[1].stop - 1])
        sizes = [self._chunk_bytes(chunk) + _ENTRY_BYTES for chunk, _ in missing]
        fits_in_cache = np.cumsum(sizes[::-1])[::-1] <= cache.limit

        def load(number: int) -> None:
            chunk, part = missing[number]
            if fits_in_cache[number]:
                decode = functools.partial(self._decoded, chunk)
                gather(cache.fetch((self, chunk), decode, sizes[number]), part)
                return
            found = jax.tree.leaves(self.decode_rows(chunk, within[part]))
            for field, rows in zip(fields, found, strict=True):
                field[part] = rows

        if missing:
            self.side_by_side(load, range(len(missing)), sum(sizes))
            cache.count(decoded=sum(sizes) - _ENTRY_BYTES * len(sizes))
        as_asked = np.empty_like(by_chunk)
        as_asked[by_chunk] = np.arange(len(by_chunk))
        return [take_rows(field, as_asked) for field in fields]

    def _decoded(self, chunk: int) -> list[np.ndarray]:
        """The fields of `decode`, checked, since a short chunk would give wrong rows silently."""
        start, stop = int(self.starts[chunk]), int(self.starts[chunk + 1])
        try:
            rows = self.decode(chunk)
        except Exception as error:
            error.add_note(f"in {self.name}, decoding rows {start} to {stop - 1}")
            raise
        fields, structure = jax.tree.flatten(rows)
        found = structure, [(x.shape, x.dtype) for x in fields]
        if found != (self._structure, [((stop - start, *x.shape), x.dtype) for x in self._fields]):
            raise ValueError(
                f"{self.name}: chunk {chunk} holds {describe(rows)}, but should hold "
                f"{describe(stacked_spec(self.spec, stop - start))}."
            )
        return fields

    def _chunks_of(self, indices: np.ndarray) -> np.ndarray:
        if self._even:
            return indices // (self.chunk_rows or 1)
        return np.searchsorted(self.starts, indices, "right") - 1

    def _chunk_bytes(self, chunk: int) -> int:
        return int(self.starts[chunk + 1] - self.starts[chunk]) * self._row_bytes

    def _empty(self, count: int) -> list[np.ndarray]:
        return [np.empty((count, *x.shape), x.dtype) for x in self._fields]
