"""What an array's numbers stand for, as far as its writer said so.

Two arrays of one shape and type can still differ in what a column is, what a code stands for, or
how a number is packed. pandas, anndata, 10x, netCDF and NWB each record that in their own place.
"""

import contextlib
import io
import pickle
import posixpath
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_sgmc_data.sources.catalog import conventions
from jax_sgmc_data.sources.catalog.codes import as_labels
from jax_sgmc_data.sources.catalog.conventions import Tree, absolute, encoding, text
from jax_sgmc_data.sources.catalog.entries import Codes, Missing, Names

MISSING = ("_FillValue", "missing_value", "valid_min", "valid_max", "valid_range")
"""The attributes that say which stored numbers stand for no value."""

# Each with the value at which it changes nothing. The last two are NWB's.
_PACKING = {"scale_factor": 1, "add_offset": 0, "conversion": 1, "offset": 0}

# Other names of netCDF's calendars. The usual one needs none.
_CALENDARS = {
    **dict.fromkeys(["standard", "gregorian", "proleptic_gregorian"], ""),
    **{"365_day": "noleap", "366_day": "all_leap"},
}

OWN_MARKS = frozenset(
    {*MISSING, *_PACKING, "_Unsigned", "units", "unit", "calendar", "CLASS", "MATLAB_class"}
    | {"flag_values", "flag_meanings", "flag_masks"}
)
"""The attributes whose values are all that it takes to tell what an array means."""

OUTSIDE_MARKS = frozenset(
    {"encoding-type", "categories", "transposed", "index_kind", "DIMENSION_LIST"}
)
"""The attributes which show that other arrays have a say in that."""

# What netCDF writes for a missing entry of a variable that has no _FillValue.
_DEFAULT_FILLS = {
    "i1": -127,
    "u1": 255,
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}


def packing(attrs: Mapping[str, Any], dtype: np.dtype) -> dict[str, Any]:
    """The attributes by which stored numbers of this type are not the values."""
    found: dict[str, Any] = {}
    for name, neutral in _PACKING.items():
        stated = _numbers(attrs, name)
        if (stated != neutral).any() and (name != "offset" or "conversion" in attrs):
            # Through text, so that 0.1 is the same number in 32 and in 64 bits.
            numbers = [float(str(x)) if stated.dtype.kind == "f" else int(x) for x in stated]
            found[name] = numbers[0] if len(numbers) == 1 else numbers
    if (sign := text(attrs, "_Unsigned").lower(), dtype.kind) in (("true", "i"), ("false", "u")):
        found["_Unsigned"] = sign
    return found


def missing(attrs: Mapping[str, Any], dtype: np.dtype) -> Missing:
    """What the attributes say. NaN marks a missing value by itself, and so is not among them."""
    stated = [*_numbers(attrs, "_FillValue"), *_numbers(attrs, "missing_value")]
    ends = _numbers(attrs, "valid_range")
    low, high = ends if len(ends) == 2 else (-np.inf, np.inf)
    low, high = (
        max([low, *_numbers(attrs, "valid_min")]),
        min([high, *_numbers(attrs, "valid_max")]),
    )
    fills = [x for x in stated if x == x]
    if dtype.kind == "f":  # An attribute may have more digits than the numbers do.
        with np.errstate(over="ignore"):
            low, high, *fills = map(dtype.type, [low, high, *fills])
    return Missing(tuple(dict.fromkeys(x.item() for x in fills)), None, low, high)


def default_fill(dtype: np.dtype) -> Any:
    """What netCDF stores for a missing entry of this type, unless a variable says otherwise."""
    number = _DEFAULT_FILLS.get(dtype.str[1:])
    return None if number is None else dtype.type(number)


def units(attrs: Mapping[str, Any], members: tuple[str, ...] = ()) -> str:
    """pandas stores times as integers, of seconds in one file and nanoseconds in another."""
    names = (f"{members[0]}_dtype", f"{members[0]}_kind") if members else ("value_type", "kind")
    for kind in (text(attrs, name) for name in names):
        if kind.startswith(("datetime64", "timedelta64")):
            kind, _, details = kind.partition("[")  # Times with any zone are stored in UTC.
            return f"{kind}[{details.rstrip(']').partition(',')[0] or 'ns'}]"
    stated, calendar = text(attrs, "units") or text(attrs, "unit"), text(attrs, "calendar").lower()
    calendar = _CALENDARS.get(calendar, calendar)
    return f"{calendar} {stated}" if calendar and stated else stated


def enum(attrs: Mapping[str, Any], dtype: np.dtype) -> Codes | None:
    """The labels of an enumeration of HDF5's, or of flags in the conventions of netCDF."""
    numbers = dict(dtype.metadata or {}).get("enum")
    flags, labels = _numbers(attrs, "flag_values"), text(attrs, "flag_meanings").split()
    if (
        not numbers
        and dtype.kind in "iu"
        and len(flags) == len(labels)
        and "flag_masks" not in attrs
    ):
        numbers = dict(zip(labels, map(int, flags), strict=True))
    return Codes({code: x for x, code in numbers.items()}, is_enum=True) if numbers else None


def codes(tree: Tree, path: str, members: tuple[str, ...], dtype: np.dtype) -> Codes | None:
    """The labels of an enum, or of a categorical of anndata or pandas."""
    attrs, (parent, name) = tree.attrs(path), posixpath.split(path)
    if enumerated := enum(attrs, dtype):
        return enumerated
    if dtype.kind != "i":
        return None
    if members:
        stored = absolute(parent, f"meta/{members[0]}/meta/table")
        if text(attrs, f"{members[0]}_meta") != "category" or tree.shape(stored) is None:
            return None
        info = _unpickled(tree.attrs(parent), "info") or {}
        labels, ordered = tree.read(stored)["values"], info.get(members[0], {}).get("ordered")
    elif name == "codes" and encoding(tree, parent) == "categorical":
        labels = conventions.values(tree, f"{parent}/categories")
        ordered = tree.attrs(parent).get("ordered")
    elif listed := tree.target(attrs.get("categories")):  # anndata 0.7, and `convert`.
        labels, ordered = tree.read(listed), tree.attrs(listed).get("ordered")
    else:
        return None
    return Codes(dict(enumerate(as_labels(labels))), bool(ordered))


def names(tree: Tree, path: str, members: tuple[str, ...], axis: int) -> Names | None:
    """The names along one stored axis of an array or a sparse matrix."""
    if found := _annotated_names(tree, path, axis) or _pandas_names(tree, path, members, axis):
        return found
    for scale in filter(None, tree.scales(path)[axis : axis + 1]):
        if len(tree.shape(scale) or ()) == 1 and not conventions.is_bookkeeping(tree, scale):
            return coordinates(tree.read(scale))
    return None


def coordinates(values: np.ndarray) -> Names:
    """The names that a coordinate gives to its axis."""
    if values.dtype.kind == "f":  # Through text, so that 0.1 is the same in 32 and in 64 bits.
        values = values.astype(str).astype(float)
    return Names(tuple(as_labels(values)), binding=values.dtype.kind in "SUTO")


def _numbers(attrs: Mapping[str, Any], name: str) -> np.ndarray:
    stated = np.ravel(attrs.get(name, ()))
    if stated.dtype.kind in "SUO":  # Some writers store every attribute as text.
        with contextlib.suppress(TypeError, ValueError):
            return stated.astype(float)
    return stated if stated.dtype.kind in "iuf" else np.zeros(0)


def _annotated_names(tree: Tree, path: str, axis: int) -> Names | None:
    """The genes or cells of a matrix of anndata, 10x or loom."""
    if tree.shape(path) is None and conventions.is_10x(tree, path):
        found = [x for x in (f"{path}/features/id", f"{path}/genes") if tree.shape(x)]
        return Names(tuple(as_labels(tree.read(found[0])))) if found else None
    owner, name = posixpath.split(path)
    if posixpath.basename(owner) == "layers":
        owner = posixpath.dirname(owner)
    elif name not in ("X", "matrix"):
        return None
    if not axis and conventions.is_loom(tree, owner):
        genes = [absolute(owner, f"row_attrs/{x}") for x in ("Accession", "Gene", "var_names")]
        return next((Names(tuple(as_labels(tree.read(x)))) for x in genes if tree.shape(x)), None)
    frame = absolute(owner, "var" if axis else "obs")
    if axis > 1 or not (index := text(tree.attrs(frame), "_index")):
        return None
    return Names(tuple(as_labels(conventions.values(tree, f"{frame}/{index}"))))


def _pandas_names(tree: Tree, path: str, members: tuple[str, ...], axis: int) -> Names | None:
    """The columns that share a block of a data frame."""
    if axis != 1 or not conventions.is_pandas(tree, path):
        return None
    if members:
        attrs, attribute = tree.attrs(path), f"{members[0]}_kind"
        # Names that cannot be unpickled safely are compared as they are stored.
        return Names(tuple(_unpickled(attrs, attribute) or [text(attrs, attribute)]))
    items = path.removesuffix("_values") + "_items"
    if tree.shape(items):
        stored = tree.read(items)
        return Names((stored[0].tobytes(),) if stored.dtype == object else tuple(as_labels(stored)))
    frame, name = posixpath.split(items)
    levels = [
        level[tree.read(f"{items}_label{i}")]
        for i in range(tree.attrs(frame).get(f"{name}_nlevels", 0))
        if (level := tree.read(f"{items}_level{i}")).dtype != object
    ]
    return Names(tuple(zip(*map(as_labels, levels), strict=True))) if levels else None


class _LiteralUnpickler(pickle.Unpickler):
    """Builds only lists, strings, numbers and the like, so that a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"{module}.{name} is no literal")


def _unpickled(attrs: Mapping[str, Any], name: str) -> Any:
    """An attribute that PyTables pickled, or None if it is more than literals."""
    try:
        return _LiteralUnpickler(io.BytesIO(attrs.get(name, b""))).load()
    except (pickle.UnpicklingError, EOFError, TypeError, ValueError):
        return None
