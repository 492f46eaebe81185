"""Arrays in memory: gathering their rows, and making them of the values that users pass."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree, field_name, native, unsupported
from jax_sgmc_data.base.foreign import (
    arrow_columns,
    check_nothing_masked,
    is_arrow_table,
    without_gaps,
)
from jax_sgmc_data.sources.choice import exactly
from jax_sgmc_data.sources.columns import Column
from jax_sgmc_data.sources.pages import fetching_rows, map_under

CACHE_LINE = 64


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that JAX's CPU backend adopts without another copy."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory.data, -memory.ctypes.data % CACHE_LINE)


def take_rows(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """`array[indices]` for valid indices, by the fastest way that the layout allows."""
    # `take` is up to three times as fast, but first copies all of a strided or unaligned array.
    if not array.flags.c_contiguous or not array.size or not len(indices):
        return array[indices]
    rows = target = aligned_empty((len(indices), *array.shape[1:]), array.dtype)
    if not array.flags.aligned:
        array, target = (x.reshape(len(x), -1).view(np.uint8) for x in (array, rows))
    array.take(indices, 0, target, "clip")  # The default mode would go through a second buffer.
    return rows


def take_mapped_rows(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """`take_rows`, for an array that may be a view of a memory map."""
    if (memory := map_under(array)) is None:
        return take_rows(array, indices)
    with fetching_rows(memory, array, indices):
        return take_rows(array, indices)


class ArrayColumn(Column):
    """A NumPy array, which is not copied, or a JAX array, which is fetched when first read."""

    def __init__(self, name: str, array: Any) -> None:
        self.name, self.length, self.array = name, len(array), array
        self.spec = jax.ShapeDtypeStruct(array.shape[1:], native(array.dtype))
        self.on_device = isinstance(array, jax.Array)

    @functools.cached_property
    def _values(self) -> np.ndarray:
        return np.asarray(self.array)

    def take(self, indices: np.ndarray) -> np.ndarray:
        return take_mapped_rows(self._values, indices).astype(self.spec.dtype, copy=False)

    def witness(self) -> np.ndarray:
        return self._values

    def is_cheap_to_scan(self) -> bool:
        return map_under(self._values) is None or super().is_cheap_to_scan()


def as_row(row: PyTree) -> PyTree:
    """One row from a user's Python, as a pytree of NumPy arrays."""

    def convert(path: Any, value: Any) -> PyTree:
        if isinstance(value, np.generic) or type(value) is np.ndarray:
            array = value
        elif isinstance(value, Mapping):
            return as_row(dict(value))
        elif isinstance(value, jax.Array):
            raise TypeError(
                f"{field_name(path)} is a JAX array, but JAX can deadlock in code that runs on "
                "the host. Use NumPy here, or map() for JAX."
            )
        else:
            array = as_numpy(field_name(path), value)
        if kind := unsupported(array.dtype):
            raise ValueError(f"{field_name(path)} holds {kind}, which JAX cannot. Leave it out.")
        return array

    return jax.tree.map_with_path(convert, row, is_leaf=is_list_of_values)


def is_list_of_values(node: Any) -> bool:
    """Whether a part of a row is a list that stands for one array, not for several fields."""
    return type(node) is list and is_values(node)


def is_values(node: Any) -> bool:
    """Whether `node` is a list or tuple of values, not of fields."""
    if type(node) is tuple:
        return bool(node) and all(map(np.isscalar, node))
    if type(node) is not list:
        return False
    while type(node) in (list, tuple) and node:
        node = node[0]
    return node is None or np.isscalar(node) or type(node) in (list, tuple)


def as_numpy(name: str, value: Any) -> np.ndarray:
    """One field from a user, as a NumPy array that holds the same values."""
    if isinstance(value, list | tuple):
        return _from_lists(name, value)
    array = without_gaps(name, value)
    if is_arrow_table(value):
        _check_matrix_of(name, value, array)
    return _from_lists(name, array.tolist()) if array.dtype == object and array.ndim else array


def _from_lists(name: str, lists: Any) -> np.ndarray:
    try:
        array = np.asarray(lists)
    except ValueError as error:
        raise ValueError(
            f"{name} has rows of different shapes. Pass them to jsd.ragged, or pad them to one "
            "shape and give their mask as another field."
        ) from error
    check_nothing_masked(name, lists)
    if array.dtype.kind == "f":
        huge = np.abs(array) >= 2**63
        if huge.any() and isinstance(np.array(lists, object)[huge][0], int):
            raise ValueError(f"{name} holds integers past 63 bits. Pass a uint64 or float array.")
    return array


def _check_matrix_of(name: str, table: Any, matrix: np.ndarray) -> None:
    """NumPy gives all columns of a table one type, in which a date or a large id changes."""
    if matrix.dtype.kind not in "iuf":
        return
    for label, column in arrow_columns(table):
        values = np.asarray(column)
        try:
            if kind := unsupported(values.dtype):
                raise ValueError(f"it holds {kind}")
            if values.dtype.kind in "iu" and matrix.dtype.kind == "f":
                exactly("it", values, jax.dtypes.canonicalize_dtype(matrix.dtype))
        except ValueError as error:
            raise ValueError(
                f"{name} is a table, and as one matrix of {matrix.dtype} its column {label!r} "
                f"would change: {error.args[0]}. Load it with from_table, which "
                "keeps the type of each column."
            ) from None
