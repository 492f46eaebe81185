"""Many small datasets of one type and row shape, read as if they were one.

A file can have 100,000 groups, so here a dataset costs a few numbers and no Python object. Both
classes take the first of the datasets as the model for all, and each one's number of rows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import h5py
import jax
import numpy as np

from jax_sgmc_data.sources.chunked import Chunked
from jax_sgmc_data.sources.files import unchanged
from jax_sgmc_data.sources.hdf5 import filters
from jax_sgmc_data.sources.hdf5.handles import Origin
from jax_sgmc_data.sources.hdf5.readers import (
    files_of,
    stored_type,
)
from jax_sgmc_data.sources.reading import Reading


class Extents:
    """Runs of rows, end to end."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.starts = np.cumsum([0, *lengths])
        self.total = int(self.starts[-1])
        self._each = lengths[0] if min(lengths) == max(lengths) else 0

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the number of its run and its place within that."""
        if self._each:
            return np.divmod(indices, self._each)
        runs = np.searchsorted(self.starts, indices, "right") - 1
        return runs, indices - self.starts[runs]


class Model(NamedTuple):
    """The first of the datasets. With no `axis`, each of them is one row."""

    label: str
    dataset: h5py.Dataset
    axis: int | None


def _row_spec(model: Model, members: list[str]) -> tuple[tuple[int, ...], np.dtype]:
    dtype, extra = stored_type(model.dataset, members)
    shape = [size for axis, size in enumerate(model.dataset.shape) if axis != model.axis]
    return (*shape, *extra), dtype


class ContiguousDatasets:
    """Datasets whose rows lie one after another in the file, each from one of the `offsets` on."""

    decoded_bytes = 0
    chunk_rows = None

    def __init__(
        self,
        origin: Origin,
        model: Model,
        lengths: Sequence[int],
        offsets: Sequence[int],
        memory_map: bool,
    ) -> None:
        self._label = model.label
        self.files = files_of(origin, self._label, model.dataset)
        self.read_by = "memory map" if memory_map else "system calls"
        self._memory_map = memory_map
        self._extents, self._offsets = Extents(lengths), np.array(offsets, np.int64)
        self._row_shape, self._dtype = _row_spec(model, [])

    def gather(self, indices: np.ndarray, reading: Reading) -> np.ndarray:
        size = math.prod(self._row_shape) * self._dtype.itemsize
        datasets, within = self._extents.locate(indices)
        offsets = self._offsets[datasets] + within * size
        (file,) = self.files
        with file.unchanged(self._label):
            if self._memory_map:
                items = file.mapped_items(offsets, size)
            else:
                pieces = file.read_each(offsets.tolist(), [size] * len(offsets))
                items = np.frombuffer(bytearray().join(pieces), np.uint8)
        return items.view(self._dtype).reshape(len(indices), *self._row_shape)

    def close(self) -> None:
        self.files[0].close()


class SmallDatasets(Chunked):
    """Datasets of any layout, at these `paths`. Each is one chunk, which h5py reads whole."""

    read_by = "h5py"
    threads = 1  # h5py has one lock.

    def __init__(
        self,
        origin: Origin,
        model: Model,
        lengths: Sequence[int],
        paths: Sequence[str],
        members: list[str],
    ) -> None:
        spec = jax.ShapeDtypeStruct(*_row_spec(model, members))
        super().__init__(model.label, spec, Extents(lengths).starts)
        self.files = files_of(origin, self.name, model.dataset)
        self._origin, self._paths, self._members = origin, paths, members
        self._axis, self._codecs = model.axis, filters.filters_of(model.dataset)

    def gather(self, indices: np.ndarray, reading: Reading) -> np.ndarray:
        with unchanged(self.files, self.name):
            return super().gather(indices, reading)

    def decode(self, chunk: int) -> np.ndarray:
        label = f"{self._origin.name}:{self._paths[chunk]}"
        filters.require(label, self._codecs)  # This may be another process by now.
        try:
            dataset = self._origin.top()[self._paths[chunk]]
            values = (dataset.fields(self._members) if self._members else dataset)[...]
        except ConnectionError:
            raise
        except (OSError, RuntimeError, KeyError) as error:
            raise OSError(
                f"{label} cannot be read: {error}. If the file is corrupt, restore it from a copy."
            ) from error
        rows = values[None] if self._axis is None else np.moveaxis(values, self._axis, 0)
        # A writer may have added rows since the file was opened.
        length = self.starts[chunk + 1] - self.starts[chunk]
        return np.ascontiguousarray(rows[:length], self.spec.dtype)

    def close(self) -> None:
        for file in self.files:
            file.close()
