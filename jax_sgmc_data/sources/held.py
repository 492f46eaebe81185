"""What `from_arrays` and the loaders take: data in the forms in which people hold it."""

import os
from collections.abc import Mapping
from typing import Any

import h5py
import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.base.fields import PyTree, field_name, unsupported
from jax_sgmc_data.base.foreign import is_of
from jax_sgmc_data.sources.arrays import ArrayColumn, as_numpy, is_values
from jax_sgmc_data.sources.columns import Column, Columns, common_length
from jax_sgmc_data.sources.hdf5.table import backed_column
from jax_sgmc_data.sources.ragged import with_ragged_columns
from jax_sgmc_data.sources.source import CHEAP_BYTES
from jax_sgmc_data.sources.sparse import SparseColumn
from jax_sgmc_data.sources.xarray import is_xarray, xarray_column
from jax_sgmc_data.sources.zarr.arrays import zarr_column
from jax_sgmc_data.sources.zarr.stores import is_zarr_array

_CONSTRUCTORS = "from_npy, from_hdf5, from_parquet, from_zarr or from_images"
_SMALL_BYTES = 2**20


def array_table(tree: PyTree) -> Columns:
    """The table of a pytree of equally long arrays. Tables of named columns become dicts."""
    (tree,) = with_ragged_columns([_convert((), tree)])
    fields = jax.tree.leaves_with_path(tree)
    advice = ""
    if any(isinstance(key, jax.tree_util.SequenceKey) for path, _ in fields for key in path):
        advice = (
            " Each array in a list or tuple counts as a field; if they are the rows of one, "
            "np.stack them, or pass them to jsd.ragged."
        )
    common_length([x.name for _, x in fields], [x.length for _, x in fields], advice)
    return Columns(tree)


def is_sparse(value: Any) -> bool:
    """Whether it is a sparse matrix of SciPy's or JAX's."""
    return is_of(value, "scipy.sparse", "sparray", "spmatrix") or _is_jax_sparse(value)


def _is_jax_sparse(value: Any) -> bool:
    return is_of(value, "jax.experimental.sparse", "JAXSparse")


def _convert(prefix: tuple[Any, ...], tree: PyTree) -> PyTree:
    def convert(path: tuple[Any, ...], value: Any) -> PyTree:
        name = field_name(prefix + path)
        if is_sparse(value):  # First, since one of SciPy's kinds is also a dict.
            return _sparse_column(name, value)
        if _stays_in_hdf5(value) and (columns := backed_column(value)) is not None:
            return columns
        members = _members(name, value)
        return _column(name, value) if members is None else _convert(prefix + path, members)

    return jax.tree.map_with_path(convert, tree, is_leaf=lambda x: is_values(x) or is_sparse(x))


def _stays_in_hdf5(value: Any) -> bool:
    """A small array is copied, after which its file is the user's to change, close or delete."""
    if not isinstance(value, h5py.Dataset):
        return type(value).__module__.startswith("anndata")  # Its backed sparse matrix.
    if not value or value.dtype.names or not value.shape:
        return False
    reopens = value.file.mode == "r" and value.file.driver == "sec2"
    return value.nbytes > (_SMALL_BYTES if reopens else CHEAP_BYTES)


def _members(name: str, value: Any) -> dict[Any, Any] | None:
    if is_of(value, "pandas", "DataFrame"):
        if not value.columns.is_unique:
            repeated = value.columns[value.columns.duplicated()][0]
            raise ValueError(f"{name} has several columns named {repeated!r}. Rename them.")
        sortable = len({type(label) for label in value.columns}) <= 1
        return {label if sortable else str(label): column for label, column in value.items()}
    if isinstance(value, np.ndarray) and value.dtype.names:
        return {member: value[member] for member in value.dtype.names}
    return dict(value) if isinstance(value, Mapping) else None


def _column(name: str, value: Any) -> Column:
    if isinstance(value, str | os.PathLike):
        raise ValueError(f"{name} is {value!r}, not an array. To read a file, use {_CONSTRUCTORS}.")
    if callable(getattr(value, "read", None)) and hasattr(value, "spec"):
        raise ValueError(f"{name} is a dataset, not an array. Join datasets with jsd.zip(a, b).")
    if is_of(value, "anndata", "AnnData"):
        raise ValueError(f"{name} is an AnnData. Pass its parts, as in {{'x': adata.X}}.")
    if is_zarr_array(value):
        return zarr_column(name, value)
    if is_xarray(value) and value.nbytes > CHEAP_BYTES:  # A small one is quicker from memory.
        return xarray_column(name, value)
    if isinstance(value, jax.Array):
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            raise ValueError(f"{name} holds typed keys. Pass jax.random.key_data of them.")
        array: Any = value
    else:
        array = as_numpy(name, value)
    if array.ndim == 0:
        advice = "Leave it out, or repeat it with np.broadcast_to."
        if hasattr(value, "__arrow_c_stream__") or is_of(value, "polars", "LazyFrame"):
            advice = "Load a table with from_table."
        raise ValueError(
            f"{name} is a single {type(value).__name__}, but a field needs one entry a row. "
            + advice
        )
    if kind := unsupported(array.dtype):
        raise ValueError(
            f"{name} holds {kind}, which JAX cannot. Leave it out, or convert it to numbers. "
            "from_table numbers the labels of a table's text columns for you."
        )
    return ArrayColumn(name, array)


def _sparse_column(name: str, matrix: Any) -> Column:
    if len(matrix.shape) == 1:
        return _column(name, matrix.todense())
    if len(matrix.shape) != 2:
        raise ValueError(
            f"{name} is a sparse array of shape {matrix.shape}, but only a matrix can stay sparse. "
            "Reshape it to two axes, and undo that with a map."
        )
    if _is_jax_sparse(matrix):
        starts, places, values = _compressed_rows(name, matrix)
    else:
        rows = matrix.tocsr()
        starts, places, values = rows.indptr, rows.indices, rows.data
    return SparseColumn(name, matrix.shape[1], starts, _column(name, places), _column(name, values))


def _compressed_rows(name: str, matrix: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A sparse matrix of JAX's in CSR form."""
    matrix = matrix.to_bcoo() if hasattr(matrix, "to_bcoo") else matrix
    if not hasattr(matrix, "update_layout"):
        raise ValueError(f"{name} is a {type(matrix).__name__}. Convert it to a BCOO or a BCSR.")
    matrix = matrix.update_layout(n_batch=0, n_dense=0)
    indices, values = np.asarray(matrix.indices), np.asarray(matrix.data)
    indices = np.where(indices < 0, indices + matrix.shape, indices)  # As its todense does.
    real = np.flatnonzero((indices < np.array(matrix.shape)).all(axis=1))  # JAX pads outside.
    real = real[np.argsort(indices[real, 0], kind="stable")]
    starts = np.searchsorted(indices[real, 0], np.arange(matrix.shape[0] + 1))
    return starts, indices[real, 1], values[real]
