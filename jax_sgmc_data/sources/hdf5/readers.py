"""The ways to read one HDF5 dataset, and the choice of the fastest that is safe for it.

Uncompressed rows are fetched one by one, straight from the file. All others are decoded a chunk at
a time, where possible without h5py, whose one lock would keep the threads from overlapping.
"""

import math
import os
from typing import TypeAlias

import h5py
import jax
import numpy as np
from numpy.lib.recfunctions import repack_fields

from jax_sgmc_data.base.grouping import ranges
from jax_sgmc_data.base.log import log
from jax_sgmc_data.sources.arrays import take_mapped_rows, take_rows
from jax_sgmc_data.sources.chunked import Chunked, EvenStarts
from jax_sgmc_data.sources.files import File, unchanged
from jax_sgmc_data.sources.hdf5 import filters
from jax_sgmc_data.sources.hdf5.geometry import (
    Geometry,
    backing_files,
    chunk_table,
    contiguous_offset,
    is_plain,
    piece_table,
)
from jax_sgmc_data.sources.hdf5.handles import Origin
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.remote import WAITING_THREADS

# How much h5py reads at once of a dataset that has no chunks.
_PIECE_BYTES = 2**20


class StoredDataset:
    """The rows of a dataset in their stored type, with at least the named compound `members`.

    Attributes:
        files: Every file that the values depend on.
        read_by: The way in which it is read, in a word or two.
    """

    def __init__(
        self,
        origin: Origin,
        path: str,
        dataset: h5py.Dataset,
        members: list[str],
        axis: int,
        memory_map: bool,
    ) -> None:
        self._label = f"{origin.name}:{path}"
        self.files = files_of(origin, self._label, dataset)
        file = origin.file and self.files[-1 if _is_linked(origin, dataset) else 0]
        axis %= dataset.ndim
        codecs = filters.filters_of(dataset)
        geometry = _geometry(dataset, axis, members)
        reader = None
        if file is None or self.files[0].may_grow:
            self.read_by, reason = "h5py", "the file is open for writing, or is not on disk"
        else:
            fallback = H5pyPieces(self._label, origin, path, [], codecs)
            whole = _geometry(dataset, axis, [])
            reader, self.read_by, reason = _raw_reader(dataset, whole, file, fallback, memory_map)
        log.debug("%s is read by %s: %s", self._label, self.read_by, reason)
        chunks = H5pyPieces(self._label, origin, path, members, codecs)
        self._reader = reader or DecodedReader(self._label, geometry, chunks)
        self.decoded_bytes = getattr(self._reader, "decoded_bytes", 0)
        self.threads = getattr(reader, "threads", Chunked.threads)
        self.chunk_rows = geometry.chunks[axis] if dataset.chunks or self.decoded_bytes else None

    def gather(self, indices: np.ndarray, reading: Reading) -> np.ndarray:
        with unchanged(self.files, self._label):
            if isinstance(self._reader, DecodedReader):
                return self._reader.gather(indices, reading)
            return self._reader.read(indices)

    def read_runs(self, starts: np.ndarray, counts: np.ndarray, reading: Reading) -> np.ndarray:
        """Of a vector, `counts` entries from each of `starts` on, end to end and read-only."""
        with unchanged(self.files, self._label):
            if isinstance(self._reader, DecodedReader):
                return self._reader.gather(ranges(starts, counts), reading)
            return self._reader.read_runs(starts, counts)

    def close(self) -> None:
        for file in self.files:
            file.close()


def files_of(origin: Origin, label: str, dataset: h5py.Dataset) -> list[File]:
    """Every file that a dataset's values depend on. Raises if one is missing, or a filter is."""
    files = [*filter(None, [origin.file]), *backing_files(label, dataset)]
    return [*files, File(dataset.file.filename)] if _is_linked(origin, dataset) else files


def _is_linked(origin: Origin, dataset: h5py.Dataset) -> bool:
    """Whether an external link has led to another file."""
    file = origin.file
    return bool(file and file.is_local and os.path.realpath(dataset.file.filename) != file.path)


def _mapped_runs(
    file: File, offsets: np.ndarray, counts: np.ndarray, dtype: np.dtype
) -> np.ndarray:
    return np.frombuffer(file.mapped_runs(offsets, counts * dtype.itemsize), dtype)


class MappedReader:
    """A contiguous dataset, through a memory map."""

    def __init__(self, file: File, geometry: Geometry, offset: int) -> None:
        self._file, self._geometry, self._offset = file, geometry, offset

    def read(self, indices: np.ndarray) -> np.ndarray:
        axis = self._geometry.axis
        array = self._file.mapped(self._offset, self._geometry.shape, self._geometry.dtype)
        return take_mapped_rows(np.moveaxis(array, axis, 0) if axis else array, indices)

    def read_runs(self, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        dtype = self._geometry.dtype
        return _mapped_runs(self._file, self._offset + starts * dtype.itemsize, counts, dtype)


class PositionedReader(MappedReader):
    """A contiguous dataset with rows along axis 0, through one system call for each run of rows."""

    def read(self, indices: np.ndarray) -> np.ndarray:
        size = self._geometry.row_bytes
        rows, places = np.unique(indices, return_inverse=True)
        firsts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        offsets, sizes = (
            self._offset + rows[firsts] * size,
            np.diff(firsts, append=len(rows)) * size,
        )
        data = b"".join(self._file.read_each(offsets.tolist(), sizes.tolist()))
        shape = (len(rows), *self._geometry.row_shape)
        return take_rows(np.ndarray(shape, self._geometry.dtype, data), places)

    def read_runs(self, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        dtype = self._geometry.dtype
        offsets, sizes = self._offset + starts * dtype.itemsize, counts * dtype.itemsize
        return np.frombuffer(
            b"".join(self._file.read_each(offsets.tolist(), sizes.tolist())), dtype
        )


class MappedChunkReader:
    """Unfiltered chunks, all written, with rows along axis 0, through a memory map."""

    def __init__(self, file: File, geometry: Geometry, offsets: np.ndarray) -> None:
        self._file, self._geometry = file, geometry
        self._offsets = np.ascontiguousarray(offsets).reshape(len(offsets), -1)

    def read(self, indices: np.ndarray) -> np.ndarray:
        geometry = self._geometry
        counts, piece = geometry.chunk_counts[1:], geometry.chunks[1:]
        size = math.prod(piece) * geometry.dtype.itemsize
        chunk, within = np.divmod(indices, geometry.chunks[0])
        offsets = self._offsets.take(chunk, axis=0)
        offsets += (within * size)[:, None]
        pieces = self._file.mapped_items(offsets.ravel(), size)  # Each row's piece of each chunk.
        rows = pieces.view(geometry.dtype).reshape(len(indices), *counts, *piece)
        paired = [axis for i in range(1, len(counts) + 1) for axis in (i, i + len(counts))]
        rows = rows.transpose(0, *paired).reshape(
            len(indices), *np.multiply(counts, piece).astype(int)
        )
        return rows[(slice(None), *map(slice, geometry.row_shape))]

    def read_runs(self, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Cuts each run where it passes from one chunk into the next."""
        (size,), dtype = self._geometry.chunks, self._geometry.dtype
        ends = starts + counts
        cuts = np.where(counts, (ends - 1) // size - starts // size + 1, 0)
        chunks = ranges(starts // size, cuts)
        first = np.maximum(np.repeat(starts, cuts) - chunks * size, 0)
        stop = np.minimum(np.repeat(ends, cuts) - chunks * size, size)
        offsets = self._offsets[chunks, 0] + first * dtype.itemsize
        return _mapped_runs(self._file, offsets, stop - first, dtype)


class H5pyPieces:
    """HDF5's own chunks through h5py, which reads any dataset, but on one thread."""

    threads = 1

    def __init__(
        self,
        label: str,
        origin: Origin,
        path: str,
        members: list[str],
        codecs: tuple[filters.Codec, ...],
    ) -> None:
        self.label, self._origin, self._path = label, origin, path
        self._members, self.codecs = members, codecs

    def read(self, geometry: Geometry, chunk: tuple[int, ...]) -> np.ndarray:
        filters.require(self.label, self.codecs)  # This may be another process by now.
        dataset = self._origin.dataset(self._path)
        if any(now < then for now, then in zip(dataset.shape, geometry.shape, strict=False)):
            raise OSError(f"the dataset has shrunk to {dataset.shape} since it was opened")
        region = geometry.region(chunk)[: dataset.ndim]
        if _has_bitfield(dataset):
            rows = _as_stored(dataset, region)
            return repack_fields(rows[self._members]) if self._members else rows
        return (dataset.fields(self._members) if self._members else dataset)[region]


def _has_bitfield(dataset: h5py.Dataset) -> bool:
    """PyTables stores booleans so, and h5py cannot always convert them."""
    stored = dataset.id.get_type()
    is_plain = not dataset.dtype.hasobject and dataset.dtype.itemsize == stored.get_size()
    return is_plain and stored.detect_class(h5py.h5t.BITFIELD)


def _as_stored(dataset: h5py.Dataset, region: tuple[slice, ...]) -> np.ndarray:
    spans = [range(size)[part] for part, size in zip(region, dataset.shape, strict=True)]
    counts, space = tuple(map(len, spans)), dataset.id.get_space()
    if spans:
        space.select_hyperslab(tuple(span.start for span in spans), counts)
    rows = np.empty(counts, dataset.dtype)
    dataset.id.read(h5py.h5s.create_simple(counts), space, rows, dataset.id.get_type())
    return rows


class DirectPieces:
    """HDF5's own chunks straight from the file, decoded outside h5py's lock."""

    def __init__(self, file: File, locations: np.ndarray, fallback: H5pyPieces) -> None:
        self._file, self._locations, self._fallback = file, locations, fallback
        self.threads = Chunked.threads if file.is_local else WAITING_THREADS

    def read(self, geometry: Geometry, chunk: tuple[int, ...]) -> np.ndarray:
        offset, size, skipped = self._locations[chunk].item()
        if not size:
            return self._fallback.read(geometry, chunk)  # It is unwritten, or its filters unknown.
        stored = self._file.read(offset, size)
        data = filters.decode(stored, self._fallback.codecs, skipped, geometry.chunk_bytes)
        values = data.view(geometry.dtype).reshape(geometry.chunks)
        return values[
            tuple(
                [
                    slice(n - i * size)
                    for n, i, size in zip(geometry.shape, chunk, values.shape, strict=True)
                ]
            )
        ]


class DecodedReader(Chunked):
    """A dataset that has to be decoded.

    HDF5 may also cut a dataset across its rows. A chunk, to `Chunked`, is then all the HDF5 chunks
    that hold one range of rows, and each of those is called a piece of it.
    """

    def __init__(self, label: str, geometry: Geometry, pieces: H5pyPieces | DirectPieces) -> None:
        length, step = geometry.shape[geometry.axis], geometry.chunks[geometry.axis]
        spec = jax.ShapeDtypeStruct(geometry.row_shape, geometry.dtype)
        super().__init__(label, spec, EvenStarts(length, step))
        self._geometry = geometry
        self._pieces = pieces
        across = [
            count for axis, count in enumerate(geometry.chunk_counts) if axis != geometry.axis
        ]
        self._places = list(np.ndindex(*across))
        self.threads = pieces.threads

    def decode(self, chunk: int) -> np.ndarray:
        if len(self._places) == 1:
            return np.ascontiguousarray(self._piece(chunk, self._places[0]), self._geometry.dtype)
        count = self.starts[chunk + 1] - self.starts[chunk]
        result = np.empty((count, *self._geometry.row_shape), self._geometry.dtype)
        self._assemble(chunk, slice(None), result)
        return result

    def decode_rows(self, chunk: int, rows: np.ndarray, target: list[np.ndarray]) -> None:
        if len(self._places) == 1:
            self.decode(chunk).take(rows, 0, target[0], "clip")
        else:
            self._assemble(chunk, rows, target[0])

    def _assemble(self, chunk: int, rows: np.ndarray | slice, result: np.ndarray) -> None:
        """Holds only one piece in memory, however large the chunk is."""
        axis = self._geometry.axis
        for place in self._places:
            region = list(self._geometry.region((*place[:axis], chunk, *place[axis:])))
            del region[axis]
            _copy(result[:, *region], self._piece(chunk, place)[rows])

    def _piece(self, chunk: int, place: tuple[int, ...]) -> np.ndarray:
        """A piece with its rows on axis 0."""
        axis = self._geometry.axis
        numbers = (*place[:axis], chunk, *place[axis:])
        try:
            values = self._pieces.read(self._geometry, numbers)
        except ConnectionError:
            raise
        except (OSError, RuntimeError, KeyError) as error:
            where = ", ".join(
                f"{part.start}:{part.stop}" for part in self._geometry.region(numbers)
            )
            raise OSError(
                f"{self.name}: the chunk [{where}] cannot be read: {error}. If the file is "
                "corrupt, restore it from a copy."
            ) from error
        return np.moveaxis(values, axis, 0) if axis else values


_Reader: TypeAlias = MappedReader | MappedChunkReader | DecodedReader


def _copy(target: np.ndarray, source: np.ndarray) -> None:
    """`target[...] = source`, with the last axis moved as one item, which helps narrow chunks."""
    size = source.dtype.itemsize
    dense = source.strides[-1] == target.strides[-1] == size and source.dtype == target.dtype
    if source.ndim > 1 and source.size and dense:
        item = np.dtype((np.void, size * source.shape[-1]))
        source, target = source.view(item)[..., 0], target.view(item)[..., 0]
    target[...] = source


def _raw_reader(
    dataset: h5py.Dataset, geometry: Geometry, file: File, fallback: H5pyPieces, memory_map: bool
) -> tuple[_Reader | None, str, str]:
    """A reader that bypasses h5py if the dataset allows one, the way's name, and the reason."""
    if not hasattr(os, "pread"):
        return None, "h5py", "this system has no pread"
    if not is_plain(dataset):
        return None, "h5py", "its stored type needs converting"
    offset = contiguous_offset(dataset)
    if offset is not None and offset + dataset.nbytes <= file.size:
        if not file.is_local:
            if geometry.axis != 0:
                return None, "h5py", "it is remote, and its rows are not on axis 0"
            pieces = DirectPieces(file, piece_table(geometry, offset), fallback)
            return DecodedReader(fallback.label, geometry, pieces), "whole chunks", "it is remote"
        if memory_map:
            return MappedReader(file, geometry, offset), "memory map", "it is contiguous"
        if geometry.axis == 0:
            return PositionedReader(file, geometry, offset), "system calls", "memory_map is False"
        return None, "h5py", "memory_map is False, and its rows are not on axis 0"
    if not dataset.chunks:
        return None, "h5py", "it is virtual, external, compact or unwritten"
    if obstacle := filters.why_not_decodable(fallback.codecs):
        return None, "h5py", obstacle
    table = chunk_table(dataset, geometry, file)
    if table is None:
        return None, "h5py", "HDF5 gives no reliable list of its chunks"
    if fallback.codecs:
        reason = f"it is stored with {', '.join(each.title for each in fallback.codecs)}"
    elif np.any(table["size"] != geometry.chunk_bytes):
        reason = "some of its chunks are unwritten"
    elif geometry.axis != 0:
        reason = "its rows are not on axis 0"
    elif not file.is_local:
        reason = "it is remote"
    elif not memory_map:
        reason = "memory_map is False"
    else:
        mapped = MappedChunkReader(file, geometry, table["offset"])
        return mapped, "memory map", "its chunks are all written, with no filter"
    reader = DecodedReader(fallback.label, geometry, DirectPieces(file, table, fallback))
    return reader, "whole chunks", reason


def stored_type(dataset: h5py.Dataset, members: list[str]) -> tuple[np.dtype, tuple[int, ...]]:
    """The type in which these `members`, or all, are read, and the axes of a subarray type."""
    dtype, extra = dataset.dtype, ()
    while dtype.subdtype:
        dtype, extra = dtype.base, extra + dtype.shape
    return np.dtype([(name, dtype[name]) for name in members]) if members else dtype, extra


def _geometry(dataset: h5py.Dataset, axis: int, members: list[str]) -> Geometry:
    dtype, extra = stored_type(dataset, members)
    chunks = dataset.chunks
    if chunks is None:
        chunks = [max(1, n) for n in dataset.shape]
        row_bytes = math.prod([*chunks, *extra]) // chunks[axis] * dtype.itemsize
        chunks[axis] = min(chunks[axis], max(1, _PIECE_BYTES // row_bytes))
    return Geometry((*dataset.shape, *extra), (*chunks, *extra), dtype, axis)
