"""`Dataset`, and the functions that make one."""

from typing import Any

import jax
import numpy as np

from jax_sgmc_data.sources.arrays import array_table
from jax_sgmc_data.sources.fields import PyTree
from jax_sgmc_data.sources.foreign import as_table
from jax_sgmc_data.sources.npy import npy_table
from jax_sgmc_data.sources.source import Source


class Dataset:
    """An immutable table of rows, from one of the `from_` functions or around any `Source`."""

    def __init__(self, source: Source) -> None:
        self._table = as_table(source)

    @property
    def spec(self) -> PyTree:
        """The shapes and stored types of one row, as a pytree of `jax.ShapeDtypeStruct`."""
        return jax.tree.map(lambda field: field, self._table.spec)

    @property
    def chunk_rows(self) -> int | None:
        """The number of rows that the storage keeps together, if it has chunks."""
        return self._table.chunk_rows

    def __len__(self) -> int:
        return len(self._table)

    def read(self, indices: Any) -> PyTree:
        """The rows at `indices`, which may be unsorted and may repeat, as NumPy arrays.

        >>> jsd.from_arrays(np.arange(0, 60, 10)).read([5, 0, 5, 2]).tolist()
        [50, 0, 50, 20]
        """
        indices = np.asarray(indices)
        if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
            raise TypeError(
                f"indices must be a list of row numbers, but has type {indices.dtype} and shape "
                f"{indices.shape}."
            )
        outside = indices[(indices < 0) | (indices >= len(self))]
        if outside.size:
            raise IndexError(f"there is no row {outside[0]} in a dataset of {len(self)} rows.")
        return self._table.read(indices.astype(np.int64))

    def __repr__(self) -> str:
        fields = jax.tree.map(lambda field: f"{field.dtype}{list(field.shape)}", self._table.spec)
        return f"Dataset({len(self)} rows of {fields})"


def from_arrays(tree: PyTree) -> Dataset:
    """A dataset over a pytree of arrays with one entry a row. NumPy arrays are not copied.

    Lists of numbers and pandas Series count as arrays. A DataFrame or a structured array becomes
    a dict of its columns.

    >>> jsd.from_arrays({"x": np.zeros((3, 2), np.float32), "y": [0, 1, 1]})
    Dataset(3 rows of {'x': 'float32[2]', 'y': 'int64[]'})
    """
    return Dataset(array_table(tree))


def from_npy(path_or_tree_of_paths: PyTree) -> Dataset:
    """A dataset over `.npy` or `.npz` files, which are memory-mapped.

    An `.npz` file becomes a dict of its arrays. Compressed ones are read into memory.

    >>> np.save("x.npy", np.zeros((3, 2), np.float32))
    >>> jsd.from_npy({"x": "x.npy"})
    Dataset(3 rows of {'x': 'float32[2]'})
    """
    return Dataset(npy_table(path_or_tree_of_paths))
