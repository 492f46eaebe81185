"""What a field's numbers stand for, as far as its writer said so.

Two datasets of one shape and type can still differ in what a column is, what a code stands for, or
how a number is packed. pandas, anndata, 10x and netCDF each record that in their own place.
"""

import contextlib
import io
import pickle
import posixpath
from typing import Any, NamedTuple

import h5py
import numpy as np

from jax_sgmc_data.sources.codes import as_labels
from jax_sgmc_data.sources.hdf5 import conventions, netcdf
from jax_sgmc_data.sources.hdf5.catalog import Entry
from jax_sgmc_data.sources.hdf5.conventions import text

OWN_MARKS = frozenset({*conventions.ENCODING, "units", "CLASS", "MATLAB_class"})
"""The attributes whose values are all that it takes to tell what a dataset means."""

OUTSIDE_MARKS = frozenset(
    {"encoding-type", "categories", "transposed", "index_kind", "DIMENSION_LIST"}
)
"""The attributes which show that other datasets have a say in that."""


class Codes(NamedTuple):
    """What each number of a field stands for.

    Attributes:
        is_enum: Whether its writer chose the numbers. Otherwise they are places in a list of
            categories, and -1 is a missing value.
    """

    labels: dict[int, Any]
    ordered: bool = False
    is_enum: bool = False


class Names(NamedTuple):
    """What each place along an axis stands for.

    Attributes:
        binding: Whether other names mean other things, as with columns and genes. Coordinates
            are not binding: the tiles of a map are alike, though each has its own.
    """

    values: tuple[Any, ...]
    binding: bool = True


def codes(entry: Entry) -> Codes | None:
    """The labels of an enum, or of a categorical of anndata or pandas."""
    dataset = entry.dataset
    if enum := h5py.check_enum_dtype(entry.dtype):
        return Codes({code: label for label, code in enum.items()}, is_enum=True)
    if entry.sparse or entry.dtype.kind != "i":
        return None
    if entry.members:
        (column, *_) = entry.members
        stored = dataset.parent.get(f"meta/{column}/meta/table")
        if text(dataset, f"{column}_meta") != "category" or stored is None:
            return None
        info = _unpickled(dataset.parent, "info") or {}
        labels, ordered = stored["values"], info.get(column, {}).get("ordered")
    elif entry.path.endswith("/codes") and conventions.is_categorical(dataset.parent):
        labels, ordered = _array(dataset.parent["categories"]), dataset.parent.attrs.get("ordered")
    elif isinstance(reference := dataset.attrs.get("categories"), h5py.Reference):  # anndata 0.7.
        stored = dataset.file[reference]
        labels, ordered = stored[()], stored.attrs.get("ordered")
    else:
        return None
    return Codes(dict(enumerate(as_labels(labels))), bool(ordered))


def encoding(entry: Entry) -> dict[str, Any]:
    """What must be equal for equal numbers to mean the same. Defaults are left out."""
    dataset = entry.dataset
    found: dict[str, Any] = {}
    for name, default in (("scale_factor", 1), ("add_offset", 0)):
        stated = np.ravel(dataset.attrs.get(name, default))
        if stated.dtype.kind in "iuf" and (stated != default).any():
            # Through text, so that 0.1 is the same number in 32 and in 64 bits.
            numbers = [float(str(x)) if stated.dtype.kind == "f" else int(x) for x in stated]
            found[name] = numbers[0] if len(numbers) == 1 else numbers
    if netcdf.meant_integers(dataset):
        found["_Unsigned"] = text(dataset, "_Unsigned").lower()
    # pandas stores times as integers, which count seconds in one file and nanoseconds in another.
    column = entry.members[0] if entry.members else None
    for name in (f"{column}_dtype", f"{column}_kind") if column else ("value_type", "kind"):
        if (kind := text(dataset, name)).startswith(("datetime64", "timedelta64")):
            found["the type"] = kind[: kind.index("64") + 2] + (_unit_of_time(kind) or "[ns]")
    return found


def _unit_of_time(kind: str) -> str:
    """`[us]` for `datetime64[us, UTC]`. Times with any zone are stored in UTC."""
    unit = kind.partition("[")[2].rstrip("]").partition(",")[0]
    return unit and f"[{unit}]"


def dimensions(entry: Entry) -> list[str] | None:
    """The names of the axes, where two of them are equally long, and so could be swapped."""
    shape = entry.dataset.shape
    scales = [_scale(entry.dataset, axis) for axis in range(len(shape))]
    if len(set(shape)) == len(shape) or any(scale is None for scale in scales):
        return None
    return [posixpath.basename(scale.name or "") for scale in scales]


def names(entry: Entry, axis: int) -> Names | None:
    """The names along one axis of `entry.shape`."""
    found = _annotated_names(entry, axis) or _pandas_names(entry, axis)
    if found:
        return found
    scale = None if entry.sparse else _scale(entry.dataset, axis)
    if scale is None or conventions.is_bookkeeping("", scale) or scale.ndim != 1:
        return None
    return Names(tuple(as_labels(scale[()])), binding=False)


def _annotated_names(entry: Entry, axis: int) -> Names | None:
    """The genes or cells of a matrix of anndata or 10x."""
    node = entry.dataset.parent if entry.sparse else entry.dataset
    if entry.sparse and "barcodes" in node:
        found = node.get("features/id", node.get("genes"))
        return None if found is None else Names(tuple(as_labels(found[()])))
    owner = node.parent
    if posixpath.basename(owner.name) == "layers":
        owner = owner.parent
    elif posixpath.basename(node.name) != "X":
        return None
    frame = owner.get("var" if axis else "obs")
    if len(entry.shape) != 2 or not isinstance(frame, h5py.Group) or "_index" not in frame.attrs:
        return None
    return Names(tuple(as_labels(_array(frame[text(frame, "_index")]))))


def _pandas_names(entry: Entry, axis: int) -> Names | None:
    """The columns that share a block of a data frame."""
    dataset, frame = entry.dataset, entry.dataset.parent
    if axis != 1 or "pandas_type" not in frame.attrs:
        return None
    if entry.members:
        attribute = f"{entry.members[0]}_kind"
        # Names that cannot be unpickled safely are compared as they are stored.
        return Names(tuple(_unpickled(dataset, attribute) or [text(dataset, attribute)]))
    items = posixpath.basename(dataset.name).removesuffix("_values") + "_items"
    if items in frame:
        stored = frame[items][()]
        return Names((stored[0].tobytes(),) if stored.dtype == object else tuple(as_labels(stored)))
    levels = [
        frame[f"{items}_level{i}"][()][frame[f"{items}_label{i}"][()]]
        for i in range(frame.attrs.get(f"{items}_nlevels", 0))
        if frame[f"{items}_level{i}"].dtype != object
    ]
    return Names(tuple(zip(*map(as_labels, levels), strict=True))) if levels else None


def _scale(dataset: h5py.Dataset, axis: int) -> Any:
    """The dataset that names an axis, and holds its coordinates if it has any."""
    if "DIMENSION_LIST" in dataset.attrs and axis < dataset.ndim:
        with contextlib.suppress(KeyError, OSError, RuntimeError, ValueError):  # A stale reference.
            for reference in dataset.attrs["DIMENSION_LIST"][axis]:
                return dataset.file[reference]
    return None


def _array(node: Any) -> np.ndarray:
    """An array of anndata's. Those that could have missing entries are groups."""
    if conventions.is_categorical(node):
        return _array(node["categories"])[node["codes"][()]]
    return (node["values"] if isinstance(node, h5py.Group) else node)[()]


class _LiteralUnpickler(pickle.Unpickler):
    """Builds only lists, strings, numbers and the like, so that a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"{module}.{name} is no literal")


def _unpickled(node: Any, attribute: str) -> Any:
    """An attribute that PyTables pickled, or None if it is more than literals."""
    try:
        return _LiteralUnpickler(io.BytesIO(node.attrs.get(attribute, b""))).load()
    except (pickle.UnpicklingError, EOFError, TypeError, ValueError):
        return None
