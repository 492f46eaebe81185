"""Rows that are stored in chunks, each of which has to be decoded whole.

A format says where its chunks begin and how to decode one. The rest is here, once for all formats:
which chunks a read needs, decoding them side by side, keeping them within the loader's memory
limit, and gathering the rows from them.
"""

import abc
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree, describe, narrow_all, row_bytes, stacked_spec
from jax_sgmc_data.sources.arrays import take_rows
from jax_sgmc_data.sources.concatenated import sort_into_groups
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.source import Table
from jax_sgmc_data.workers.threads import usable_cores

_BYTES_WORTH_THREADS = 2**18
# What Python spends on a cache entry, which matters when chunks are tiny.
_ENTRY_BYTES = 400


class EvenStarts:
    """The starts of chunks of `step` rows, worked out on demand, since there can be billions."""

    def __init__(self, row_count: int, step: int) -> None:
        self.row_count, self.step = row_count, step

    def __len__(self) -> int:
        return -(-self.row_count // self.step) + 1

    def __getitem__(self, chunk: Any) -> Any:
        return (min if type(chunk) is int else np.minimum)(chunk * self.step, self.row_count)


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

    def decode_rows(self, chunk: int, rows: np.ndarray, target: list[np.ndarray]) -> None:
        """Writes some rows of a chunk that is not kept into `target`, an array for each field.

        A format whose chunks can be huge overrides this, to decode a piece at a time.
        """
        for field, values in zip(target, self._decoded(chunk), strict=True):
            values.take(rows, 0, field, "clip")

    def __len__(self) -> int:
        return int(self.starts[len(self.starts) - 1])

    def read(self, indices: np.ndarray) -> PyTree:
        return self.gather(indices, Reading.current())

    def read_as(self, indices: np.ndarray, spec: PyTree, reading: Reading) -> PyTree:
        return narrow_all(self.gather(indices, reading), spec)

    def gather(self, indices: np.ndarray, reading: Reading) -> PyTree:
        """`read`, with what a loader lends for it."""
        fields, cache = self._empty(0), reading.chunks
        if len(indices):
            # Each thread holds one more chunk while it copies that into the whole array.
            in_transit = (self.chunk_rows or 0) * self._row_bytes * usable_cores()
            whole = cache and cache.whole(self, self.decoded_bytes, self._room_for_all, in_transit)
            fields = (
                self._from_whole(*whole, indices, reading)
                if whole
                else self._by_chunk(indices, reading)
            )
        return jax.tree.unflatten(self._structure, fields)

    def chunk_of(self, indices: np.ndarray) -> np.ndarray:
        if self._even:
            return indices // (self.chunk_rows or 1)
        return np.searchsorted(self.starts, indices, "right") - 1

    def _room_for_all(self) -> tuple[list[np.ndarray], np.ndarray]:
        return self._empty(len(self)), np.zeros(len(self.starts) - 1, bool)

    def _from_whole(
        self, fields: list[np.ndarray], filled: np.ndarray, indices: np.ndarray, reading: Reading
    ) -> list[np.ndarray]:
        """With every chunk in its place in one array, a read is a single gather."""

        def fill(chunk: int) -> None:
            if not filled[chunk]:  # Another thread may have been faster.
                for field, rows in zip(fields, self._decoded(chunk), strict=True):
                    field[self.starts[chunk] : self.starts[chunk + 1]] = rows
                filled[chunk] = True

        def fill_once(chunk: int) -> None:
            assert reading.chunks is not None
            reading.chunks.fetch((id(filled), chunk), functools.partial(fill, chunk), size=0)

        if not filled.all():
            chunks = self.chunk_of(indices)
            _, missing = sort_into_groups(chunks[~filled[chunks]])
            self._decode_each(fill_once, [chunk for chunk, _ in missing], reading)
        return [take_rows(field, indices) for field in fields]

    def _by_chunk(self, indices: np.ndarray, reading: Reading) -> list[np.ndarray]:
        """Gathers the rows chunk by chunk, and then puts them in the order of `indices`."""
        chunks, cache = self.chunk_of(indices), reading.chunks
        by_chunk, groups = sort_into_groups(chunks)
        within = indices - self.starts[chunks]
        within = within if by_chunk is None else within[by_chunk]
        fields, parts = self._empty(len(indices)), dict(groups)

        def gather(decoded: list[np.ndarray], part: slice) -> None:
            for field, rows in zip(fields, decoded, strict=True):
                # The row numbers are valid, so "clip" only spares NumPy a second buffer.
                rows.take(within[part], 0, field[part], "clip")

        def share(chunk: int) -> float:
            return (parts[chunk].stop - parts[chunk].start) / self._length_of(chunk)

        def load(chunk: int) -> None:
            part, size = parts[chunk], self._length_of(chunk) * self._row_bytes
            # A chunk of which every row is taken now will not be needed for an epoch.
            if cache and reading.keeps_chunks and share(chunk) != 1 and size <= cache.limit:
                decode = functools.partial(self._decoded, chunk)
                gather(cache.fetch((self, chunk), decode, size + _ENTRY_BYTES), part)
            else:
                self.decode_rows(chunk, within[part], [field[part] for field in fields])

        missing = list(parts)
        if cache:
            cached = dict(zip(parts, cache.get_each([(self, x) for x in parts]), strict=True))
            missing = [chunk for chunk in parts if cached[chunk] is None]
            while cached:  # Each is let go, since it may have to make room.
                chunk, decoded = cached.popitem()
                if decoded is not None:
                    gather(decoded, parts[chunk])
            del decoded
        self._decode_each(load, missing, reading)
        if cache and reading.keeps_chunks:
            cache.note_read(self, {(self, x): share(x) for x in parts})
        if by_chunk is None:
            return fields
        as_asked = np.empty_like(by_chunk)
        as_asked[by_chunk] = np.arange(len(by_chunk))
        return [take_rows(field, as_asked) for field in fields]

    def _decode_each(
        self, work: Callable[[int], None], chunks: list[int], reading: Reading
    ) -> None:
        if chunks:
            started, numbers = time.perf_counter(), np.array(chunks)
            size = int((self.starts[numbers + 1] - self.starts[numbers]).sum()) * self._row_bytes
            # More threads than cores are for storage that mostly waits, however small a chunk is.
            is_worth_them = size >= _BYTES_WORTH_THREADS or self.threads > usable_cores()
            reading.side_by_side(work, chunks, self.threads if is_worth_them else 1)
            reading.decodings.append((time.perf_counter() - started, size))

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

    def _length_of(self, chunk: int) -> int:
        return int(self.starts[chunk + 1] - self.starts[chunk])

    def _empty(self, count: int) -> list[np.ndarray]:
        return [np.empty((count, *x.shape), x.dtype) for x in self._fields]
