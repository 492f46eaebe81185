"""`Dataset`, and the functions that make one."""

from typing import Any

import jax
import numpy as np

from jax_sgmc_data.sources.arrays import array_table
from jax_sgmc_data.sources.fields import PyTree, describe
from jax_sgmc_data.sources.foreign import as_table
from jax_sgmc_data.sources.hdf5.table import hdf5_table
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
        return f"Dataset({len(self)} rows of {describe(self._table.spec)})"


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


def from_hdf5(
    path_or_paths_or_group: Any,
    fields: Any = None,
    *,
    group: str = "/",
    axis: int = 0,
    memory_map: bool = True,
) -> Dataset:
    """A dataset over HDF5 files, whose rows stay on disk.

    Args:
        path_or_paths_or_group: A path; a glob, whose files are taken in natural order; a list of
            paths; or an open `h5py.File` or group, which stays the caller's to close.
        fields: A list of dataset names, which gives a dict, or a name, dict or tuple of names,
            which gives a batch that shape. A compound's member is named `dataset/member`. By
            default, every dataset under `group`.
        group: The group from which names start.
        axis: The axis that counts the rows. For MATLAB's rows it is -1.
        memory_map: False reads with system calls instead. That is slower, but a file that shrinks
            during a read then gives an error, where a map would kill the process.

    >>> import h5py
    >>> with h5py.File("data.h5", "w") as file:
    ...     file["x"], file["y"] = np.zeros((3, 2), np.float32), np.zeros(3, np.int8)
    >>> jsd.from_hdf5("data.h5", {"features": "x"})
    Dataset(3 rows of {'features': 'float32[2]'})
    """
    return Dataset(hdf5_table(path_or_paths_or_group, fields, group, axis, memory_map))
