"""The columns that the entries of a catalogue become."""

from collections.abc import Sequence
from typing import Any

import h5py
import jax
import numpy as np

from jax_sgmc_data.base.fields import native
from jax_sgmc_data.sources.columns import Member, joint_witness
from jax_sgmc_data.sources.hdf5 import netcdf
from jax_sgmc_data.sources.hdf5.catalog import Entry
from jax_sgmc_data.sources.hdf5.gaps import warnings_of_gaps
from jax_sgmc_data.sources.hdf5.geometry import backing_files
from jax_sgmc_data.sources.hdf5.handles import Origin
from jax_sgmc_data.sources.hdf5.readers import StoredDataset
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.sparse import CompressedRows, Nonzeros, SparseColumn


class Field(Member):
    """A dataset, or one member of a compound dataset, in the type that its writer meant.

    Attributes:
        datasets: What it is read from.
    """

    def __init__(self, name: str, entry: Entry, storage: Any) -> None:
        self.name = name
        self.length = entry.length
        self.storage = storage
        self.datasets = [storage]
        self.chunk_rows = storage.chunk_rows
        self._members = entry.members
        self._reverse = entry.reverse
        self._orders: dict[int, np.ndarray] = {}
        self._numbers: np.ndarray | None = None
        self._watch: netcdf.Watch | None = None
        row = [size for axis, size in enumerate(entry.shape) if axis != entry.axis]
        self.spec = jax.ShapeDtypeStruct(row[::-1] if entry.reverse else row, native(entry.dtype))

    def reorder(self, axis: int, order: np.ndarray) -> None:
        """From now on, gives the entries along an `axis` of a row in this `order`."""
        self._orders[axis] = order

    def renumber(self, numbers: np.ndarray) -> None:
        """From now on, gives `numbers[code]` for each code. -1, which is missing, stays."""
        self._numbers = np.append(numbers, -1)

    def widen(self, dtype: np.dtype) -> None:
        self.spec = jax.ShapeDtypeStruct(self.spec.shape, dtype)

    def watch_for(self, value: np.generic, message: str) -> None:
        """Warns when `value` is first read."""
        self._watch = netcdf.Watch(value, message)

    def extract(self, rows: np.ndarray) -> np.ndarray:
        for member in self._members:
            rows = rows[member]
        if rows.dtype.names:
            parts, rows = rows, np.empty(rows.shape, self.spec.dtype)
            rows.real, rows.imag = parts["real"], parts["imag"]
        if self._watch:
            self._watch(rows)
        for axis, order in self._orders.items():
            rows = rows.take(order, axis + 1)
        if self._numbers is not None and rows.size:
            count = len(self._numbers) - 1
            if rows.min() < -1 or rows.max() >= count:
                raise ValueError(
                    f"{self.name} is damaged: it has {count} categories, but codes from "
                    f"{rows.min()} to {rows.max()}. Save it again."
                )
            rows = self._numbers[rows]
        if self._reverse:
            rows = np.moveaxis(rows.T, -1, 0)
        return np.ascontiguousarray(rows, self.spec.dtype)

    def witness(self) -> Any:
        return joint_witness(self.datasets[0].files)

    def close(self) -> None:
        for each in self.datasets:
            each.close()


class _StoredRows(CompressedRows):
    """Copies each row's entries as one run of bytes, which spares a row number for each entry."""

    def gather(self, indices: np.ndarray, reading: Reading) -> Nonzeros:
        starts = self.starts[indices]
        counts = self.starts[indices + 1] - starts
        fields = self.entries.tree
        return Nonzeros(
            counts, *(x.extract(x.storage.read_runs(starts, counts, reading)) for x in fields)
        )


class SparseField(SparseColumn):
    """A sparse matrix of anndata or 10x, which is a group of three vectors.

    Attributes:
        datasets: What it is read from.
    """

    def __init__(self, origin: Origin, entry: Entry, memory_map: bool) -> None:
        name, group = f"{origin.name}:{entry.path}", entry.dataset.parent

        def vector(part: str) -> Field:
            path, dataset = f"{entry.path}/{part}", group[part]
            stored = StoredDataset(origin, path, dataset, [], 0, memory_map)
            own = Entry(path, (), dataset, dataset.shape, dataset.dtype)
            return Field(f"{name}/{part}", own, stored)

        list(backing_files(f"{name}/indptr", group["indptr"]))  # Raises if it cannot be read.
        starts, self._places, values = group["indptr"][()], vector("indices"), vector("data")
        (width,) = (size for axis, size in enumerate(entry.shape) if axis != entry.axis)
        super().__init__(name, width, starts, self._places, values)
        self.storage = _StoredRows(name, starts, self._places, values)
        self.datasets = [values.storage, self._places.storage]

    def reorder(self, axis: int, order: np.ndarray) -> None:
        """From now on, gives the columns in this `order`."""
        self._places.renumber(np.argsort(order))
        self._places.widen(np.promote_types(self._places.spec.dtype, np.int32))


def members_of(entries: Sequence[Entry]) -> list[str]:
    """The members of a compound dataset that these entries of it need."""
    used = {entry.members[0] for entry in entries if entry.members}
    return [name for name in entries[0].dataset.dtype.names or () if name in used]


def fields_of(
    origin: Origin, entries: Sequence[Entry], memory_map: bool, storage: Any = None
) -> list[Any]:
    """A column for each of the entries of one dataset, which by default is read on its own."""
    first = entries[0]
    if first.sparse:
        return [SparseField(origin, first, memory_map)] * len(entries)
    if storage is None:
        assert first.axis is not None
        members = members_of(entries)
        storage = StoredDataset(origin, first.path, first.dataset, members, first.axis, memory_map)
    for entry in entries:
        if entry.categorical:
            _check_complete(f"{origin.name}:{entry.path}", entry.dataset)
    return [Field(f"{origin.name}:{entry.full_path}", entry, storage) for entry in entries]


def _check_complete(label: str, codes: h5py.Dataset) -> None:
    missing = np.flatnonzero(codes[()] < 0)
    if len(missing):
        raise ValueError(
            f"{label.removesuffix('/codes')} is missing in {len(missing)} rows, first in row "
            f"{missing[0]}. Add /codes to its name to get -1 there, and leave those rows out with "
            "filter(), or mask them."
        )


def cautions(label: str, entry: Entry, columns: Sequence[Any], most_bytes: int) -> list[str]:
    """Warnings of numbers in a dataset that are not data.

    It reads about `most_bytes` to find them. The dataset's `columns` look out for the rest.
    """
    if entry.sparse:
        return []
    dataset = entry.dataset
    fill = netcdf.default_fill(dataset)
    if fill is not None and not netcdf.shows_fill(dataset, fill, most_bytes):
        for column in columns if fill.itemsize > 1 else ():
            column.watch_for(fill, netcdf.warning(label, dataset, fill))
        fill = None
    found = [
        netcdf.warning(label, dataset, fill),
        *warnings_of_gaps(label, dataset, entry.axis or 0),
    ]
    return list(filter(None, found))
