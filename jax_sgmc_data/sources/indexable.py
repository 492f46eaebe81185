"""Anything with `__len__` and `__getitem__`."""

import threading
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.sources.arrays import array_table, as_row, take_rows
from jax_sgmc_data.sources.columns import Column, Columns
from jax_sgmc_data.sources.fields import native, unsupported
from jax_sgmc_data.sources.host_maps import HostMap
from jax_sgmc_data.sources.source import Table

# Such objects are written for one worker process each, and rarely expect threads.
_one_at_a_time = threading.RLock()


def indexable_table(obj: Any) -> Table:
    """The body of `from_indexable`."""
    if isinstance(obj, np.ndarray | jax.Array) or hasattr(obj, "iloc"):
        return array_table(obj)  # pandas would index by label.
    if hasattr(obj, "get_orthogonal_selection"):
        return Columns(_ZarrColumn(obj))
    if not (hasattr(obj, "__len__") and hasattr(obj, "__getitem__")):
        raise TypeError(
            f"from_indexable needs __len__ and __getitem__, but {type(obj).__name__} "
            "lacks one. Collect the items of an iterator in a list first."
        )
    name = f"{type(obj).__name__}.__getitem__"
    return HostMap(Columns(_RowNumbers(len(obj))), _Item(obj), name, random=False)


class _Item:
    def __init__(self, obj: Any) -> None:
        self._obj = obj

    def __call__(self, index: np.int64) -> Any:
        with _one_at_a_time:
            # Copied under the lock, since the object may fill one buffer for every item.
            return jax.tree.map(np.array, as_row(self._obj[int(index)]))


class _RowNumbers(Column):
    def __init__(self, length: int) -> None:
        self.name, self.length = "the row number", length
        self.spec = jax.ShapeDtypeStruct((), np.int64)

    def take(self, indices: np.ndarray) -> np.ndarray:
        return indices.copy()


class _ZarrColumn(Column):
    def __init__(self, array: Any) -> None:
        self.name, self._array = f"the Zarr array {array.name}", array
        if kind := unsupported(np.dtype(array.dtype)) or ("a scalar" * (not array.shape)):
            raise ValueError(f"{self.name} holds {kind}, but a field needs numbers for each row.")
        self.length, self.chunk_rows = array.shape[0], array.chunks[0]
        self.spec = jax.ShapeDtypeStruct(array.shape[1:], native(np.dtype(array.dtype)))

    def take(self, indices: np.ndarray) -> np.ndarray:
        rows, places = np.unique(indices, return_inverse=True)
        found = np.asarray(self._array.get_orthogonal_selection((rows,)), self.spec.dtype)
        return take_rows(found, places)
