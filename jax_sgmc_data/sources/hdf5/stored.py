"""One HDF5 dataset, behind the fastest reader that is safe for it."""

import contextlib
import math
import os

import h5py
import numpy as np

from jax_sgmc_data.sources.files import File
from jax_sgmc_data.sources.hdf5 import filters
from jax_sgmc_data.sources.hdf5.decoded import DecodedReader, LibraryChunks, RawChunks
from jax_sgmc_data.sources.hdf5.direct import MappedChunkReader, MappedReader, PositionedReader
from jax_sgmc_data.sources.hdf5.handles import BorrowedFile, OwnFile
from jax_sgmc_data.sources.hdf5.layout import (
    Layout,
    backing_files,
    chunk_table,
    contiguous_offset,
    is_plain,
)

# How much h5py reads at once of a dataset that has no chunks.
_PIECE_BYTES = 2**20


class StoredDataset:
    """The rows of a dataset in their stored type, with at least the named compound `members`."""

    def __init__(
        self,
        origin: OwnFile | BorrowedFile,
        path: str,
        dataset: h5py.Dataset,
        members: list[str],
        axis: int,
        memory_map: bool,
    ) -> None:
        self._label = f"{origin.name}:{path}"
        self._files = [*filter(None, [origin.file]), *backing_files(self._label, dataset)]
        file = origin.file
        if file and os.path.realpath(dataset.file.filename) != file.path:  # An external link.
            self._files.append(file := File(dataset.file.filename))
        axis %= dataset.ndim
        pipeline, layout = filters.filters_of(dataset), _layout(dataset, axis, members)
        reader = None
        if file and not self._files[0].may_grow and hasattr(os, "pread") and is_plain(dataset):
            fallback = LibraryChunks(self._label, origin, path, [], pipeline)
            reader = _raw_reader(dataset, _layout(dataset, axis, []), file, fallback, memory_map)
        chunks = LibraryChunks(self._label, origin, path, members, pipeline)
        self._reader = reader or DecodedReader(self._label, layout, chunks)
        self.decoded_bytes = getattr(self._reader, "decoded_bytes", 0)
        self.chunk_rows = layout.chunks[axis] if dataset.chunks or self.decoded_bytes else None

    def take(self, indices: np.ndarray) -> np.ndarray:
        with contextlib.ExitStack() as checks:
            for file in self._files:
                checks.enter_context(file.unchanged(self._label))
            return self._reader.take(indices)

    def close(self) -> None:
        for file in self._files:
            file.close()


def _raw_reader(
    dataset: h5py.Dataset, layout: Layout, file: File, fallback: LibraryChunks, memory_map: bool
) -> MappedReader | MappedChunkReader | DecodedReader | None:
    """A reader that bypasses h5py, if the dataset's layout and filters allow one."""
    offset = contiguous_offset(dataset)
    if offset is not None and offset + dataset.nbytes <= file.size:
        if memory_map:
            return MappedReader(file, layout, offset)
        return PositionedReader(file, layout, offset) if layout.axis == 0 else None
    if not dataset.chunks or any(each.code not in filters.DECODABLE for each in fallback.pipeline):
        return None
    table = chunk_table(dataset, layout, file)
    if table is None:
        return None
    unfiltered = not fallback.pipeline and np.all(table["size"] == layout.chunk_bytes)
    if memory_map and unfiltered and layout.axis == 0:
        return MappedChunkReader(file, layout, table["offset"])
    return DecodedReader(fallback.label, layout, RawChunks(file, table, fallback))


def _layout(dataset: h5py.Dataset, axis: int, members: list[str]) -> Layout:
    dtype, extra = dataset.dtype, ()
    while dtype.subdtype:
        dtype, extra = dtype.base, extra + dtype.shape
    if members:
        dtype = np.dtype([(name, dtype[name]) for name in members])
    chunks = dataset.chunks
    if chunks is None:
        chunks = [max(1, n) for n in dataset.shape]
        row_bytes = math.prod([*chunks, *extra]) // chunks[axis] * dtype.itemsize
        chunks[axis] = min(chunks[axis], max(1, _PIECE_BYTES // row_bytes))
    return Layout((*dataset.shape, *extra), (*chunks, *extra), dtype, axis)
