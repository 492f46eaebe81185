"""What MATLAB, netCDF, PyTables and anndata mean by what they store."""

import posixpath
import warnings
from typing import Any

import h5py
import numpy as np

_PACKING = ("scale_factor", "add_offset", "_Unsigned")
_MISSING = ("_FillValue", "missing_value", "valid_min", "valid_max", "valid_range")

ENCODING = _PACKING + _MISSING
"""The attributes that say what the stored numbers stand for."""


def _text(node: Any, attribute: str) -> str:
    value = node.attrs.get(attribute, "")
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def is_matlab(dataset: h5py.Dataset) -> bool:
    return "MATLAB_class" in dataset.attrs


def is_complex_pair(dataset: h5py.Dataset, dtype: np.dtype) -> bool:
    return dtype.names == ("real", "imag") and is_matlab(dataset)


def is_sparse(node: Any) -> bool:
    kind = _text(node, "encoding-type")
    return "MATLAB_sparse" in node.attrs or kind in ("csr_matrix", "csc_matrix")


def is_bookkeeping(path: str, node: Any) -> bool:
    """Whether a node belongs to the writer and not to the user."""
    return (
        posixpath.basename(path) in ("#refs#", "#subsystem#")
        or _text(node, "CLASS") == "TINDEX"
        or _text(node, "NAME").startswith("This is a netCDF dimension but not")
    )


def meant_dtype(dataset: h5py.Dataset, members: tuple[str, ...], dtype: np.dtype) -> np.dtype:
    """The type that the writer meant, where h5py reports another."""
    if is_complex_pair(dataset, dtype):
        return np.result_type(dtype["real"], np.complex64)
    if _text(dataset, "MATLAB_class") == "char":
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


def warn_of_encoding(label: str, dataset: h5py.Dataset) -> None:
    """Warns if netCDF attributes say that the stored numbers are not the values."""
    found = {name: np.ravel(dataset.attrs[name]) for name in ENCODING if name in dataset.attrs}
    # NaN marks a missing value by itself.
    found = {name: x for name, x in found.items() if x.dtype.kind != "f" or not np.isnan(x).all()}
    if found:
        listed = ", ".join(f"{name}={x.squeeze()}" for name, x in found.items())
        warnings.warn(
            f"{label} has {listed}, which from_hdf5 does not apply: it gives the stored numbers. "
            "In your step, mask the missing ones and compute stored * scale_factor + add_offset.",
            stacklevel=5,
        )
