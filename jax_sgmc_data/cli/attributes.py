"""Copies attributes into the file that `convert` writes, and lists those that it cannot."""

import json
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from jax_sgmc_data.cli.survey import Survey

# How writers mark their layout. In a copy, these would speak of arrays that are not there.
_OF_ANNDATA = ("encoding-type", "encoding-version", "_index", "column-order", "ordered")
_OF_SPARSE = ("shape", "h5sparse_format", "h5sparse_shape")
# What h5py raises for a type that it cannot read or write.
_ODD_TYPE = (OSError, TypeError, ValueError, RuntimeError, KeyError)


def copy_attributes(found: Survey, target: h5py.File, places: Mapping[str, str]) -> dict[str, str]:
    """Copies those of the fields and of all groups. Returns those left out, with the reasons.

    Where files disagree, the first one's value is kept. `places` has the new path of each field.
    """
    left_out: dict[str, str] = {}
    coded = {field.path for field in found.fields if found.labels(field)}
    matrices = found.sparse_fields()
    sparse = {field.path for field in found.fields if field.name in matrices}
    for file, path, values in found.attributes(found):
        layout = (
            "_ARRAY_DIMENSIONS",
            "MATLAB_class",
            *_OF_ANNDATA * ("encoding-type" in values),
            *_OF_SPARSE * (path in sparse),
        )
        place = places.get(path, path)
        for name in values:
            if name not in layout and not (path in coded and _points_to_labels(values, name)):
                copy = target[place] if place in target else target.create_group(place)
                if reason := _copy(values, copy, name, file):
                    left_out.setdefault(f"{path}@{name}", f"is an attribute that {reason}")
    return left_out


def _points_to_labels(attributes: Mapping[str, Any], name: str) -> bool:
    """Such an attribute is not lost, since the copy has the labels in a form of its own."""
    return name == "categories" and isinstance(attributes[name], h5py.Reference)


def _storable(value: Any) -> Any:
    """Text, numbers and arrays of either as they are, and anything else as JSON."""
    if isinstance(value, str | bytes | np.ndarray | np.generic | float):
        return value
    entries = value if isinstance(value, list) else [value]
    kinds = {type(entry) for entry in entries}
    fits = all(abs(entry) < 2**53 for entry in entries if isinstance(entry, int))
    if fits and kinds in ({str}, {bool}, {int}, {float}, {int, float}):
        return value
    return json.dumps(value, default=str)


def _copy(source: Mapping[str, Any], copy: Any, name: str, file: str) -> str | None:
    """Copies one attribute, or says why not."""
    try:
        dtype = source.get_id(name).dtype if isinstance(source, h5py.AttributeManager) else None
        if dtype is not None and _has_references(dtype):
            return "points to objects in its own file"
        value = _storable(source[name]) if dtype is None else source[name]
        if name not in copy.attrs:
            copy.attrs.create(name, value, dtype=dtype)
        elif not _same(value, copy.attrs[name]):
            return f"has another value in {file}; the first value is kept"
    except _ODD_TYPE as error:
        return f"h5py cannot copy ({error})"
    return None


def _has_references(dtype: np.dtype) -> bool:
    if dtype.names:
        return any(_has_references(dtype[name]) for name in dtype.names)
    if dtype.subdtype:
        return _has_references(dtype.base)
    element = h5py.check_vlen_dtype(dtype)
    if isinstance(element, np.dtype):
        return _has_references(element)
    return h5py.check_ref_dtype(dtype) is not None


def _same(a: Any, b: Any) -> bool:
    a, b = np.asarray(a), np.asarray(b)
    if a.dtype.hasobject or b.dtype.hasobject:
        return repr(a.tolist()) == repr(b.tolist())
    return np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f")
