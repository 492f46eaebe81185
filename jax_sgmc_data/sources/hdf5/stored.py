"""One HDF5 dataset, behind the fastest reader that is safe for it."""

import contextlib
import math
import os
from typing import TypeAlias

import h5py
import numpy as np

from jax_sgmc_data.base.log import log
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


_Reader: TypeAlias = MappedReader | MappedChunkReader | DecodedReader


class StoredDataset:
    """The rows of a dataset in their stored type, with at least the named compound `members`.

    Attributes:
        files: Every file that the values depend on.
        read_by: The way in which it is read, in a word or two.
    """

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
        self.files = [*filter(None, [origin.file]), *backing_files(self._label, dataset)]
        file = origin.file
        if file and os.path.realpath(dataset.file.filename) != file.path:  # An external link.
            self.files.append(file := File(dataset.file.filename))
        axis %= dataset.ndim
        pipeline, layout = filters.filters_of(dataset), _layout(dataset, axis, members)
        reader = None
        if file is None or self.files[0].may_grow:
            self.read_by, reason = "h5py", "the file is open for writing, or is not on disk"
        else:
            fallback = LibraryChunks(self._label, origin, path, [], pipeline)
            whole = _layout(dataset, axis, [])
            reader, self.read_by, reason = _raw_reader(dataset, whole, file, fallback, memory_map)
        log.debug("%s is read by %s: %s", self._label, self.read_by, reason)
        chunks = LibraryChunks(self._label, origin, path, members, pipeline)
        self._reader = reader or DecodedReader(self._label, layout, chunks)
        self.decoded_bytes = getattr(self._reader, "decoded_bytes", 0)
        self.chunk_rows = layout.chunks[axis] if dataset.chunks or self.decoded_bytes else None

    def take(self, indices: np.ndarray) -> np.ndarray:
        with contextlib.ExitStack() as checks:
            for file in self.files:
                checks.enter_context(file.unchanged(self._label))
            return self._reader.take(indices)

    def close(self) -> None:
        for file in self.files:
            file.close()


def _raw_reader(
    dataset: h5py.Dataset, layout: Layout, file: File, fallback: LibraryChunks, memory_map: bool
) -> tuple[_Reader | None, str, str]:
    """A reader that bypasses h5py if the dataset allows one, the way's name, and the reason."""
    if not hasattr(os, "pread"):
        return None, "h5py", "this system has no pread"
    if not is_plain(dataset):
        return None, "h5py", "its stored type needs converting"
    offset = contiguous_offset(dataset)
    if offset is not None and offset + dataset.nbytes <= file.size:
        if memory_map:
            return MappedReader(file, layout, offset), "memory map", "it is contiguous"
        if layout.axis == 0:
            return PositionedReader(file, layout, offset), "system calls", "memory_map is False"
        return None, "h5py", "memory_map is False, and its rows are not on axis 0"
    if not dataset.chunks:
        return None, "h5py", "it is virtual, external, compact or unwritten"
    for each in fallback.pipeline:
        if each.code not in filters.DECODABLE:
            return None, "h5py", f"only HDF5 can undo its filter {each.title}"
    table = chunk_table(dataset, layout, file)
    if table is None:
        return None, "h5py", "HDF5 gives no reliable list of its chunks"
    if fallback.pipeline:
        reason = f"it is stored with {', '.join(each.title for each in fallback.pipeline)}"
    elif np.any(table["size"] != layout.chunk_bytes):
        reason = "some of its chunks are unwritten"
    elif layout.axis != 0:
        reason = "its rows are not on axis 0"
    elif not memory_map:
        reason = "memory_map is False"
    else:
        mapped = MappedChunkReader(file, layout, table["offset"])
        return mapped, "memory map", "its chunks are all written, with no filter"
    reader = DecodedReader(fallback.label, layout, RawChunks(file, table, fallback))
    return reader, "whole chunks", reason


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
