"""How MATLAB, netCDF, PyTables, anndata and 10x lay out what they store."""

import posixpath
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import h5py
import numpy as np

MISSING = ("_FillValue", "missing_value", "valid_min", "valid_max", "valid_range")
"""The attributes that say which stored numbers stand for no value."""

ENCODING = ("scale_factor", "add_offset", "_Unsigned", *MISSING)
"""The attributes that say what the stored numbers stand for."""

MATLAB_GROUPS = ("#refs#", "#subsystem#")
SPARSE_PARTS = ("data", "indices", "indptr")
# The encodings of anndata's groups of `values` and a `mask`.
_NULLABLE = ("nullable-integer", "nullable-boolean")


class SparseLayout(NamedTuple):
    """A sparse matrix's shape, and the axis along which its entries are kept together."""

    shape: tuple[int, ...]
    axis: int


def text(node: Any, attribute: str) -> str:
    """An attribute as a string, which is empty if there is none."""
    value = node.attrs.get(attribute, "")
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def is_matlab(dataset: h5py.Dataset) -> bool:
    return "MATLAB_class" in dataset.attrs


def is_complex_pair(dataset: h5py.Dataset, dtype: np.dtype) -> bool:
    return dtype.names == ("real", "imag") and is_matlab(dataset)


def sparse_layout(node: Any) -> SparseLayout | None:
    """The layout of a sparse matrix of anndata or 10x."""
    if not isinstance(node, h5py.Group):
        return None
    kind = text(node, "encoding-type").removesuffix("_matrix") or text(node, "h5sparse_format")
    if kind in ("csr", "csc"):
        shape = node.attrs.get("shape", node.attrs.get("h5sparse_shape", ()))
        return SparseLayout(tuple(map(int, shape)), int(kind == "csc"))
    if all(name in node for name in ("barcodes", "shape", *SPARSE_PARTS)):
        # 10x stores genes by cells, column by column. Everyone reads that as cells by genes.
        return SparseLayout(tuple(map(int, node["shape"][()][::-1])), 0)
    return None


def is_sparse(node: Any) -> bool:
    return "MATLAB_sparse" in node.attrs or sparse_layout(node) is not None


def is_categorical(node: Any) -> bool:
    """Whether a node is anndata's group of `codes` and `categories`."""
    return isinstance(node, h5py.Group) and text(node, "encoding-type") == "categorical"


def check_masks_are_chosen(
    chosen: Mapping[str, str],
    encoding: Callable[[str], str | None],
    read: Callable[[str], np.ndarray],
) -> None:
    """Refuses the values of anndata's nullable column without its mask, if any are missing.

    Args:
        chosen: What errors call each field, by its path in an HDF5 file or a Zarr store.
        encoding: Gives the `encoding-type` of the group at a path.
        read: Gives all values of the array at a path.
    """
    for path, label in chosen.items():
        parent, name = posixpath.split(path)
        mask = posixpath.join(parent, "mask")
        is_alone = name == "values" and mask not in chosen
        if is_alone and encoding(parent) in _NULLABLE and (missing := read(mask)).any():
            raise ValueError(
                f"{label} has {missing.sum()} missing value(s), the first in row "
                f"{missing.argmax()}. Add {mask!r} to fields, which is true in those rows."
            )


def is_bookkeeping(path: str, node: Any) -> bool:
    """Whether a node belongs to the writer and not to the user."""
    return (
        posixpath.basename(path) in MATLAB_GROUPS
        or text(node, "CLASS") == "TINDEX"
        or text(node, "NAME").startswith("This is a netCDF dimension but not")
        or (
            path.endswith("/mask") and text(node.parent, "encoding-type") == "nullable-string-array"
        )
    )


def meant_dtype(dataset: h5py.Dataset, members: tuple[str, ...], dtype: np.dtype) -> np.dtype:
    """The type that the writer meant, where h5py reports another."""
    if is_complex_pair(dataset, dtype):
        return np.result_type(dtype["real"], np.complex64)
    if text(dataset, "MATLAB_class") == "char":
        return np.dtype("S1")
    if dtype == np.uint8 and "CLASS" in dataset.attrs:
        stored = _element_type(dataset.id.get_type())
        for member in members:
            stored = _element_type(stored.get_member_type(stored.get_member_index(member.encode())))
        if stored.get_class() == h5py.h5t.BITFIELD:  # How PyTables and pandas store bool.
            return np.dtype(bool)
    return dtype


def _element_type(stored: Any) -> Any:
    return _element_type(stored.get_super()) if stored.get_class() == h5py.h5t.ARRAY else stored
