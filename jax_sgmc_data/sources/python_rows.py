"""Rows that a user's Python makes one at a time: by `__getitem__`, or by a host map."""

import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.fields import (
    PyTree,
    describe,
    map_fields,
    narrow,
    native,
    spec_of,
)
from jax_sgmc_data.base.foreign import is_arrow_table, is_of
from jax_sgmc_data.base.forks import PerProcess
from jax_sgmc_data.base.retries import retried
from jax_sgmc_data.base.warning import warn
from jax_sgmc_data.sources.arrays import as_row
from jax_sgmc_data.sources.held import array_table, is_sparse
from jax_sgmc_data.sources.source import CHEAP_BYTES, FIRST_ROWS_FROM_PYTHON, Table, read_once_each
from jax_sgmc_data.sources.xarray import is_xarray
from jax_sgmc_data.sources.zarr.stores import is_zarr_array

# Objects with `__getitem__` are written for one worker process each, and rarely expect threads.
_one_at_a_time = PerProcess(threading.RLock)


def make_rows(name: str, make: Callable[[int], PyTree], indices: np.ndarray) -> list[PyTree]:
    """`make(place)` for each place in `indices`, as NumPy arrays. An error names the row."""
    rows = []
    for place, index in enumerate(indices):
        try:
            # Copied, since the function may fill one buffer again for the next row.
            rows.append(jax.tree.map(np.array, as_row(make(place))))
        except Exception as error:
            error.add_note(f"in {name}, on row {index}")
            raise
    return rows


def first_row_and_spec(
    name: str, length: int, make_first: Callable[[], list[PyTree]]
) -> tuple[PyTree, PyTree]:
    """Row 0 as a batch of one, and the spec that it sets for all others."""
    if not length:
        raise ValueError(f"{name} needs a row to learn its result's shape, but has none.")
    (first,) = make_first()
    if not jax.tree.leaves(first):
        raise ValueError(f"{name} returned {first!r}. It must return the new row.")
    batch = jax.tree.map(lambda x: x[None].astype(native(x.dtype)), first)
    return batch, spec_of(batch, 1)


def stack_rows(name: str, rows: list[PyTree], indices: np.ndarray, spec: PyTree) -> PyTree:
    """The `rows` that `name` made for `indices` as one batch, checked against `spec`."""
    structure: Any
    fields, structure = jax.tree.flatten(spec)
    shapes = [field.shape for field in fields]
    flat_rows = []
    for index, row in zip(indices, rows, strict=True):
        values, found = jax.tree.flatten(row)
        if structure != found or [x.shape for x in values] != shapes:
            raise ValueError(
                f"{name} returned {describe(row)} for row {index}, but {describe(spec)} for row 0. "
                "Pad or crop the rows to one shape."
            )
        flat_rows.append(values)
    stacked = [
        np.array([row[i] for row in flat_rows]).reshape(len(indices), *shape)
        for i, shape in enumerate(shapes)
    ]
    return map_fields(
        lambda field, x, to: narrow(f"{field} of {name}, whose type row 0 set,", x, to.dtype),
        jax.tree.unflatten(structure, stacked),
        spec,
    )


def indexable_table(obj: Any) -> Table:
    """The body of `from_indexable`."""
    if isinstance(obj, np.ndarray | jax.Array) or hasattr(obj, "iloc") or is_sparse(obj):
        return array_table(obj)  # pandas would index by label.
    if is_arrow_table(obj):
        raise TypeError(
            f"the items of a {type(obj).__name__} are not its rows. Load it with from_table."
        )
    if is_zarr_array(obj) or is_xarray(obj):
        return array_table(obj)
    if is_of(obj, "netCDF4", "Variable"):
        return _Items(_read_now(obj))
    if not (hasattr(obj, "__len__") and hasattr(obj, "__getitem__")):
        raise TypeError(
            f"from_indexable needs __len__ and __getitem__, but {type(obj).__name__} "
            "lacks one. Collect the items of an iterator in a list first."
        )
    return _Items(obj)


def _read_now(variable: Any) -> np.ndarray:
    """netCDF's C library can crash if a thread reads ahead while the main one uses it too."""
    values = variable[...]
    if values.nbytes > CHEAP_BYTES:
        warn(
            f"the netCDF variable {variable.name!r} is read whole, {values.nbytes} bytes, because "
            "netCDF4 is not safe on threads. from_xarray leaves it on disk."
        )
    return values


class _Items(Table):
    first_rows = FIRST_ROWS_FROM_PYTHON

    def __init__(self, obj: Any) -> None:
        self._obj = obj
        self._name = f"{type(obj).__name__}.__getitem__"
        self._length = len(obj)
        first = np.zeros(1, np.int64)
        _, self.spec = first_row_and_spec(self._name, len(obj), lambda: self._items(first))

    def __len__(self) -> int:
        return self._length

    def read(self, indices: np.ndarray) -> PyTree:
        return read_once_each(self._stacked, indices)

    def witness(self) -> Any:
        return self._obj

    def _stacked(self, indices: np.ndarray) -> PyTree:
        return stack_rows(self._name, self._items(indices), indices, self.spec)

    def _items(self, indices: np.ndarray) -> list[PyTree]:
        def item(place: int) -> PyTree:
            with _one_at_a_time():
                # Copied under the lock, since the object may fill one buffer for every item.
                return jax.tree.map(
                    np.array,
                    as_row(retried(self._name, self._obj.__getitem__, int(indices[place]))),
                )

        return make_rows(self._name, item, indices)
