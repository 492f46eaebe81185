"""How a dataset lies in its file, and what else it depends on."""

import collections
import dataclasses
import functools
import math
import os
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from jax_sgmc_data.sources.files import File
from jax_sgmc_data.sources.hdf5 import filters
from jax_sgmc_data.sources.hdf5.handles import open_file

CHUNK_RECORD = np.dtype([("offset", np.int64), ("size", np.int64), ("skipped", np.uint32)])


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The shape of a dataset and of its chunks. A subarray type's axes count as the last ones."""

    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    dtype: np.dtype
    axis: int

    @property
    def chunk_counts(self) -> tuple[int, ...]:
        """The number of chunks along each axis."""
        return tuple(-(-n // chunk) for n, chunk in zip(self.shape, self.chunks, strict=True))

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.shape[: self.axis] + self.shape[self.axis + 1 :]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    @functools.cached_property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize

    def region(self, chunk: tuple[int, ...]) -> tuple[slice, ...]:
        """The part of the dataset that the chunk with these numbers along the axes holds."""
        return tuple(
            slice(i * size, min((i + 1) * size, n))
            for i, size, n in zip(chunk, self.chunks, self.shape, strict=True)
        )


def is_plain(dataset: h5py.Dataset) -> bool:
    """Whether the bytes in the file are exactly those of the NumPy type."""
    return not dataset.dtype.hasobject and dataset.id.get_type() == h5py.h5t.py_create(
        dataset.dtype, logical=True
    )


def contiguous_offset(dataset: h5py.Dataset) -> int | None:
    """Where the dataset starts, if all of it is stored in one piece of its own file."""
    contiguous = dataset.id.get_create_plist().get_layout() == h5py.h5d.CONTIGUOUS
    if contiguous and not dataset.external and dataset.id.get_storage_size() == dataset.nbytes > 0:
        return dataset.id.get_offset()
    return None


def piece_table(geometry: Geometry, offset: int) -> np.ndarray:
    """`chunk_table` for a contiguous dataset that is cut along axis 0. HDF5 reads a short end."""
    table = np.zeros(geometry.chunk_counts, CHUNK_RECORD)
    whole = table.reshape(-1)[: geometry.shape[0] // geometry.chunks[0]]
    whole["offset"] = offset + np.arange(len(whole)) * geometry.chunk_bytes
    whole["size"] = geometry.chunk_bytes
    return table


def chunk_table(dataset: h5py.Dataset, geometry: Geometry, file: File) -> np.ndarray | None:
    """The record of each chunk, with size 0 if only HDF5 can read it; None if not trustworthy."""
    if not hasattr(dataset.id, "chunk_iter") or not dataset.size:
        return None
    table = np.zeros(geometry.chunk_counts, CHUNK_RECORD)
    extra = (0,) * (table.ndim - dataset.ndim)
    chunks = dataset.chunks

    def record(chunk: Any) -> bool | None:
        place = tuple(start // size for start, size in zip(chunk.chunk_offset, chunks, strict=True))
        try:
            table[place + extra] = chunk.byte_offset, chunk.size, chunk.filter_mask
        except IndexError:
            return True  # Ends the iteration.
        return None

    if dataset.id.chunk_iter(record) or (table["offset"] + table["size"]).max() > file.size:
        return None
    if not _agrees_with_h5py(dataset, table, file):
        return None
    if filters.filters_of(dataset):
        # A writer may leave the chunks that cross the edge unfiltered, and h5py cannot tell us so.
        for axis, (length, size) in enumerate(zip(geometry.shape, geometry.chunks, strict=True)):
            if length % size:
                edge = np.moveaxis(table["size"], axis, 0)[-1:]
                edge[edge == geometry.chunk_bytes] = 0
    return table


def _agrees_with_h5py(dataset: h5py.Dataset, table: np.ndarray, file: File) -> bool:
    """Some HDF5 versions misreport chunks behind a user block or along a later unlimited axis."""
    written = np.flatnonzero(table["size"])
    for number in {*written[:2], *written[-1:]}:
        place = np.unravel_index(number, table.shape)
        start = tuple(int(i) * size for i, size in zip(place, dataset.chunks, strict=False))
        offset, size, _ = table[place].item()
        try:
            if dataset.id.read_direct_chunk(start)[1] != file.read(offset, size):
                return False
        except (OSError, RuntimeError):
            return False
    return True


def backing_files(label: str, dataset: h5py.Dataset, depth: int = 0) -> Iterator[File]:
    """The other files that hold the dataset's values. HDF5 reads a missing one as zeros."""
    filters.require(label, filters.filters_of(dataset))
    if dataset.external and dataset.file.driver == "fileobj":
        raise OSError(f"{label} lies in external files, which HDF5 cannot reach. Pass its path.")
    if dataset.external:
        prefix = dataset.id.get_access_plist().get_efile_prefix().decode()
        needed = dataset.nbytes
        for name, offset, size in dataset.external:
            if needed > 0:
                file = _find(label, "external file", name, [os.path.join(prefix, name)])
                if file.size < offset + min(size, needed):
                    raise OSError(f"{label}: its external file {name} is truncated. Restore it.")
                needed -= size
                yield file
    if dataset.is_virtual and (dataset.file.driver == "fileobj" or depth > 16):
        raise OSError(f"{label} is virtual, and HDF5 cannot reach its sources. Pass its path.")
    for name, other, source, mappings in virtual_sources(label, dataset):
        if not all(_covers(source, mapping) for mapping in mappings):
            raise OSError(
                f"{label}: its virtual source {name} has shape {source.shape}, which is less than "
                "is mapped. Complete it, or map only what it holds."
            )
        yield from backing_files(label, source, depth + 1)
        if other:
            yield other


def is_pattern(mapping: Any) -> bool:
    """Whether a virtual mapping numbers its sources, and so ends at the first that is missing."""
    return "%b" in mapping.file_name + mapping.dset_name


def virtual_sources(
    label: str, dataset: h5py.Dataset
) -> Iterator[tuple[str, File | None, h5py.Dataset, list[Any]]]:
    """Each source's name, its file if that is another, its open dataset, and its mappings."""
    if not dataset.is_virtual:
        return
    folder = os.path.dirname(os.path.abspath(dataset.file.filename))
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder).split(os.pathsep)
    mappings = collections.defaultdict(list)
    for mapping in dataset.virtual_sources():
        if not is_pattern(mapping):
            mappings[mapping.file_name, mapping.dset_name].append(mapping)
    for (name, path), uses in mappings.items():
        name, path = name.replace("%%", "%"), path.replace("%%", "%")
        tail = os.path.basename(name) if os.path.isabs(name) else name
        places = [os.path.join(start, tail) for start in (*filter(None, prefixes), folder, "")]
        places = [dataset.file.filename] if name == "." else [name] * os.path.isabs(name) + places
        file = _find(label, "virtual source", name, places)
        with open_file(file, f"{label}: its virtual source {name}") as source:
            if not isinstance(source.get(path), h5py.Dataset):
                raise OSError(f"{label}: its virtual source {name} has no dataset {path!r}.")
            yield f"{name}:{path}", None if name == "." else file, source[path], uses


def _covers(source: h5py.Dataset, mapping: Any) -> bool:
    selection = mapping.src_space
    if selection.get_select_type() == h5py.h5s.SEL_ALL:
        return source.size >= mapping.vspace.get_select_npoints()
    if selection.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return True
    if selection.is_regular_hyperslab():
        _, _, count, block = selection.get_regular_hyperslab()
        if h5py.h5s.UNLIMITED in count + block:
            return True  # Such a mapping ends where its source does.
    last = selection.get_select_bounds()[1]
    return all(index < length for index, length in zip(last, source.shape, strict=False))


def _find(label: str, role: str, name: str, places: list[str]) -> File:
    for place in places:
        if os.path.isfile(place):
            return File(place)
    raise FileNotFoundError(
        f"{label}: its {role} {name} is missing from all of {places}. Put it in one of them."
    )
