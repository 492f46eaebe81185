"""netCDF variables whose stored numbers are not their values: packed, missing or never written."""

import contextlib
import math
import warnings
from typing import Any

import h5py
import numpy as np

from jax_sgmc_data.sources.hdf5.conventions import ENCODING, MISSING, text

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
_SLAB_BYTES = 2**22


class Watch:
    """Warns with `message` the first time that it is called with values that hold `fill`."""

    def __init__(self, fill: Any, message: str) -> None:
        self._fill, self._message, self._has_warned = fill, message, False

    def __call__(self, values: np.ndarray) -> None:
        if not self._has_warned and (values == self._fill).any():
            self._has_warned = True
            warnings.warn(self._message, stacklevel=1)


def fill_of_type(dtype: np.dtype) -> np.generic | None:
    """What netCDF stores for a missing entry of this type, unless a variable says otherwise."""
    number = _DEFAULT_FILLS.get(dtype.str[1:])
    return None if number is None else dtype.type(number)


def default_fill(dataset: h5py.Dataset) -> np.generic | None:
    """The number that marks a missing entry, if this is a netCDF variable that states none."""
    fill = fill_of_type(dataset.dtype)
    if fill is None or "_FillValue" in dataset.attrs:
        return None
    marked = "_NCProperties" in dataset.file.attrs or "_Netcdf4Dimid" in dataset.attrs
    # Before version 4.4.1, netCDF left no mark on a file.
    unmarked = "DIMENSION_LIST" in dataset.attrs and dataset.fillvalue == fill
    return fill if marked or unmarked else None


def shows_fill(dataset: h5py.Dataset, fill: np.generic, most_bytes: int) -> bool:
    """Whether entries are missing, as far as reading about `most_bytes` can tell."""
    if not dataset.size:
        return False
    if dataset.chunks and dataset.fillvalue == fill:
        counts = (-(-n // size) for n, size in zip(dataset.shape, dataset.chunks, strict=True))
        if dataset.id.get_num_chunks() < math.prod(counts):
            return True
    with contextlib.suppress(OSError):  # Reading the rows will name a damaged chunk.
        # Bytes often use all their 256 values, so it takes a whole last row to be a sign.
        if fill.itemsize == 1 or not dataset.ndim:
            return bool(np.all(dataset[(-1,) * min(dataset.ndim, 1)] == fill))
        if dataset.nbytes > most_bytes:
            return bool(dataset[(-1,) * dataset.ndim] == fill)
        unit = dataset.chunks[0] if dataset.chunks else 1
        step = max(1, _SLAB_BYTES * len(dataset) // dataset.nbytes // unit) * unit
        return any((dataset[i : i + step] == fill).any() for i in range(0, len(dataset), step))
    return False


def meant_integers(dataset: h5py.Dataset) -> np.dtype | None:
    """The type to convert to, if `_Unsigned` says that the stored one has the wrong sign."""
    kind = {"true": "u", "false": "i"}.get(text(dataset, "_Unsigned").lower())
    if kind is None or dataset.dtype.kind not in "iu" or dataset.dtype.kind == kind:
        return None
    return np.dtype(f"{kind}{dataset.dtype.itemsize}")


def warning(label: str, dataset: h5py.Dataset, fill: np.generic | None = None) -> str | None:
    """Says how to get values from the stored numbers. `fill` is a default one that is in use."""
    found: dict[str, Any] = {
        name: np.ravel(dataset.attrs[name]) for name in ENCODING if name in dataset.attrs
    }
    # NaN marks a missing value by itself.
    found = {name: x for name, x in found.items() if x.dtype.kind != "f" or not np.isnan(x).all()}
    marks = {name: x for name, x in found.items() if name in MISSING}
    if fill is not None:
        name = "missing entries, stored as netCDF's default _FillValue"
        found[name] = marks["_FillValue"] = np.ravel(fill)
    steps = []
    if meant := meant_integers(dataset):
        steps.append(f"convert them with stored = stored.astype('{meant}')")
        # The attributes are stored with the same wrong sign.
        marks = {name: x.astype(meant) if x.dtype.kind in "iu" else x for name, x in marks.items()}
    if marks:
        steps.append(f"mask the missing ones by {_listed(marks)}")
    if "scale_factor" in found or "add_offset" in found:
        formula = " * scale_factor" * ("scale_factor" in found)
        formula += " + add_offset" * ("add_offset" in found)
        steps.append(f"compute stored{formula}")
    if not steps:
        return None
    # xarray applies neither a valid range nor a default fill value.
    xarray_serves = fill is None and not any(name.startswith("valid") for name in marks)
    return (
        f"{label} has {_listed(found)}, which from_hdf5 does not apply: it gives the stored "
        f"numbers. In your step, {', then '.join(steps)}."
        f"{' Or use from_xarray, which does that for a netCDF file.' * xarray_serves}"
    )


def _listed(attributes: dict[str, np.ndarray]) -> str:
    return ", ".join(f"{name}={' '.join(x.astype(str))}" for name, x in attributes.items())
