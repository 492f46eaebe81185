"""The variables of xarray as a table, left wherever xarray has them.

The C library of netCDF must not be used by two threads at once, and the package netCDF4 calls it
with no lock and without the GIL. xarray has a lock, but only its own reads and writes take it. So a
read ahead of a loader would crash a program whose main thread opens any netCDF file meanwhile, and
no lock here could prevent that. Reads from any thread but the main one therefore go to a worker
process, which has a copy of the library to itself.
"""

import contextlib
import dataclasses
import functools
import os
import pickle
import threading
import types
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.extras import import_extra
from jax_sgmc_data.base.fields import PyTree, narrow, native, unsupported
from jax_sgmc_data.base.foreign import is_of
from jax_sgmc_data.sources.arrays import ArrayColumn, as_numpy
from jax_sgmc_data.sources.catalog import meaning
from jax_sgmc_data.sources.catalog.assembly import table_of
from jax_sgmc_data.sources.catalog.codes import as_labels, check_none_missing, text_column
from jax_sgmc_data.sources.catalog.entries import (
    Catalog,
    Codes,
    Entry,
    Fault,
    Meaning,
    Missing,
    Problem,
    Storage,
)
from jax_sgmc_data.sources.choice import did_you_mean
from jax_sgmc_data.sources.chunked import Chunked
from jax_sgmc_data.sources.chunked_column import ChunkedColumn
from jax_sgmc_data.sources.columns import Column
from jax_sgmc_data.sources.files import File, unchanged
from jax_sgmc_data.sources.netcdf3 import check_whole
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.source import Table
from jax_sgmc_data.sources.zarr.stores import Stored, is_zarr_array, locate
from jax_sgmc_data.workers.pool import ProcessMap, pickled

# A read through xarray costs about a millisecond, however few rows it has.
_LEAST_CHUNK_BYTES = 2**18
_MOST_CHUNK_BYTES = 2**25
# xarray does not tell which chunks of a Zarr array it read, so each read checks this many.
_CHECKED_ZARR_FILES = 256
_PACKING = ("scale_factor", "add_offset", "_Unsigned")


def is_xarray(value: Any) -> bool:
    """Whether `value` is a `DataArray` or `Variable`."""
    return is_of(value, "xarray", "DataArray", "Variable")


def xarray_column(name: str, array: Any) -> Column:
    """The rows of a `DataArray` or `Variable` of numbers, along its first dimension."""
    variable = getattr(array, "variable", array)
    if kind := unsupported(np.dtype(variable.dtype)) or ("a scalar" * (not variable.dims)):
        raise ValueError(
            f"{name} holds {kind}, but a field needs numbers for each row. Leave it out. Text "
            "comes as codes if you name it in from_xarray's fields."
        )
    return _columns({name: variable}, _Netcdf(variable.dims[0]))[name]


def xarray_table(data: Any, dim: Hashable, fields: Any) -> Table:
    """The body of `from_xarray`."""
    catalogs = catalogs_of(data if isinstance(data, list) and data else [data], dim)
    return table_of(catalogs, catalogs[0].own_name if fields is None else fields)


def catalogs_of(parts: Sequence[Any], dim: Hashable) -> list["XarrayCatalog"]:
    """A catalogue of each part. However many they are, they share one worker process."""
    netcdf = _Netcdf(dim)
    return [XarrayCatalog(x, netcdf, i if parts[1:] else None) for i, x in enumerate(parts)]


class _Netcdf:
    """The variables that the package netCDF4 reads, and the process that reads them along `dim`."""

    def __init__(self, dim: Hashable) -> None:
        self.dim = dim
        self._variables: dict[str, Any] = {}
        read = functools.partial(_read_named, self._variables, dim)
        self._worker = ProcessMap("the reading of netCDF", read, count=1)

    def worker_for(self, name: str, variable: Any) -> ProcessMap:
        try:
            pickled(name, variable)
        except TypeError as error:
            raise TypeError(
                "netCDF4 is not safe on threads, so a worker process reads it, but this data "
                f"cannot be pickled ({error.__cause__}). Open the file by its path, compute with "
                "functions from the top level of a module, or use .load()."
            ) from error
        self._variables[name] = variable
        return self._worker


class XarrayCatalog(Catalog):
    """The variables and coordinates of a `Dataset` or `DataArray`, perhaps one `part` of several.

    Attributes:
        own_name: That of a `DataArray`.
    """

    noun = "variable"

    def __init__(self, data: Any, netcdf: _Netcdf, part: int | None) -> None:
        dim, self._netcdf = netcdf.dim, netcdf
        self.name = "the data" if part is None else f"part {part}"
        self._whose = "" if part is None else f" of {self.name}"
        xarray = import_extra("xarray", "xarray", "from_xarray")
        if not isinstance(data, xarray.Dataset | xarray.DataArray):
            raise TypeError(
                f"from_xarray takes a Dataset or DataArray, not {data!r:.80}. Open a file with "
                "xarray.open_dataset(path), and take a node of a DataTree with .to_dataset()."
            )
        if dim not in data.dims:
            raise ValueError(
                f"there is no dimension {dim!r}."
                f"{did_you_mean(str(dim), list(map(str, data.dims)))} "
                f"The dimensions are {dict(data.sizes)}."
            )
        self._dim, self._coordinates, self.own_name = dim, data.coords.variables, None
        if isinstance(data, xarray.DataArray):
            self.own_name = "the array" if data.name is None else str(data.name)
            variables = {self.own_name: data.variable}
        else:
            variables = {name: array.variable for name, array in data.data_vars.items()}
        self._entries = {
            str(name): self._entry(
                str(name), variable, "" if name in variables else "is a coordinate"
            )
            for name, variable in {**data.coords.variables, **variables}.items()
        }

    def entries(self) -> dict[str, Entry]:
        return self._entries

    def columns(self, entries: Sequence[Entry]) -> list[Column]:
        columns = _columns({entry.label: entry.place for entry in entries}, self._netcdf)
        return [columns[entry.label] for entry in entries]

    def meaning(self, entry: Entry) -> Meaning:
        variable = entry.place
        if hasattr(variable.dtype, "categories"):
            labels = as_labels(variable.dtype.categories.to_numpy())
            return Meaning(Codes(dict(enumerate(labels)), variable.dtype.ordered))
        if entry.is_text or not isinstance(variable.dtype, np.dtype):
            return Meaning()
        names = {
            axis: meaning.coordinates(self._coordinates[dim].values)
            for axis, dim in enumerate(x for x in variable.dims if x != self._dim)
            if dim in self._coordinates
        }
        stored = np.dtype(variable.encoding.get("dtype", variable.dtype))
        codes = meaning.enum(variable.attrs, stored) if variable.dtype.kind in "iu" else None
        return Meaning(codes, names, meaning.units(variable.attrs), missing=_unmasked(variable))

    def _entry(self, name: str, variable: Any, aside: str) -> Entry:
        label, dtype = f"variable {name!r}{self._whose}", variable.dtype
        storage = Storage(
            variable.shape, variable.encoding.get("chunksizes") or variable.encoding.get("chunks")
        )
        dimensions = (self._dim, *(x for x in variable.dims if x != self._dim))
        more = {"aside": aside, "place": variable, "storage": storage, "dimensions": dimensions}
        if self._dim not in variable.dims:
            text = (
                f"has the dimensions {variable.dims}. Repeat it along {self._dim!r} with "
                "broadcast_like"
            )
            return Entry(name, label, problem=Problem(Fault.SHAPE, text), **more)
        dtype = np.dtype("U1") if _is_coded(variable) else getattr(dtype, "numpy_dtype", dtype)
        dtype = (
            dtype
            if isinstance(dtype, np.dtype)
            else np.dtype("M8[ns]" if dtype.kind == "M" else "V1")
        )
        entry = Entry.of_array(
            name, label, variable.shape, dtype, variable.get_axis_num(self._dim), **more
        )
        if entry.problem:
            text = (
                f"{entry.problem.text}. Turn it into numbers, as with .dt.dayofyear or "
                "open_dataset(..., decode_times=False)"
            )
            return dataclasses.replace(entry, problem=entry.problem._replace(text=text))
        return entry


def _is_coded(variable: Any) -> bool:
    return variable.dtype.kind in "SUTO"


def _columns(variables: dict[str, Any], netcdf: _Netcdf) -> dict[str, Column]:
    """A column for each variable, by the name that errors use."""
    dim = netcdf.dim
    columns: dict[str, Column] = {}
    lazy = {}
    checked: set[str] = set()
    for name, variable in variables.items():
        variable = variable.to_base_variable()  # A copy, which the user's later changes leave.
        origin = _Search(checked).origin_of(variable)
        if _is_coded(variable):
            columns[name] = _codes(name, variable.transpose(dim, ...))
        elif not isinstance(variable.dtype, np.dtype):  # One of pandas's types, which allow nulls.
            series = import_extra("pandas", "xarray", "from_xarray").Series(variable.data)
            columns[name] = ArrayColumn(name, as_numpy(name, series))
        elif origin.is_lazy:
            lazy[name] = variable, origin
        else:
            columns[name] = ArrayColumn(name, variable.transpose(dim, ...).values)
    row_size = sum(each.nbytes // max(1, each.sizes[dim]) for each, _ in lazy.values())
    least_rows = max(1, _LEAST_CHUNK_BYTES // max(1, row_size))
    for name, (variable, origin) in lazy.items():
        worker = netcdf.worker_for(name, variable) if origin.uses_netcdf4 else None
        columns[name] = ChunkedColumn(_Lazy(name, variable, dim, least_rows, origin, worker))
    for name, variable in variables.items():
        # xarray makes floats of integers that have a fill value.
        stored, is_packed = variable.encoding.get("dtype"), variable.encoding.keys() & _PACKING[:2]
        if variable.dtype.kind == "f" and np.dtype(stored).kind in "iu" and not is_packed:
            columns[name].holds_integers = True
    return columns


def _unmasked(variable: Any) -> Missing:
    """What xarray takes for values: netCDF's default fill, and what lies outside a valid range."""
    encoding = variable.encoding
    stored = np.dtype(encoding.get("dtype", variable.dtype))
    packing = {key: encoding[key] for key in _PACKING if key in encoding}

    def unpacked(number: Any) -> Any:
        xarray = import_extra("xarray", "xarray", "from_xarray")
        packed = xarray.Dataset({"x": ("row", np.array([number]).astype(stored), packing)})
        return xarray.decode_cf(packed)["x"].values[0]

    stated = {name: x for name, x in variable.attrs.items() if name.startswith("valid_")}
    # A fill value is still among the attributes only if xarray has not decoded it.
    fills, _, *ends, _ = meaning.missing(variable.attrs, variable.dtype)
    # A range is in packed numbers if it has their type.
    if packing and all(np.asarray(x).dtype.kind in stored.kind + "iu" for x in stated.values()):
        ends = [
            unpacked(x) if np.isfinite(x) else x * np.sign(packing.get("scale_factor", 1))
            for x in ends
        ]
    fill = meaning.default_fill(stored)
    # Bytes often use all their 256 values. The fill of floats is too large to be one.
    is_value = stored.itemsize == 1 or (stored.kind != "f" and "_FillValue" in encoding)
    is_zarr = "chunks" in encoding
    is_netcdf = "source" in encoding and not is_zarr
    if is_zarr:  # Version 2 gives every array the fill value 0, whether that is meant or not.
        fills = tuple(x for x in fills if x != 0)
    has_fill = fill is not None and is_netcdf and not is_value
    return Missing(fills, unpacked(fill) if has_fill else None, min(ends), max(ends))


def _codes(name: str, variable: Any) -> Column:
    advice = "Fill them with .fillna(text), or drop those rows. Other objects than text count too."
    if not hasattr(variable.dtype, "categories"):
        return text_column(name, variable.values, advice)
    check_none_missing(name, variable.data.codes < 0, advice)
    return ArrayColumn(name, variable.data.codes)


@dataclasses.dataclass
class _Origin:
    """What a variable reads from. One that was computed or joined may have many files."""

    is_lazy: bool
    uses_netcdf4: bool = False
    files: list[File] = dataclasses.field(default_factory=list)
    zarr_arrays: list[Stored] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def unchanged(self, name: str) -> Iterator[None]:
        with unchanged(self.files, name), contextlib.ExitStack() as checks:
            for array in self.zarr_arrays:
                checks.callback(array.check_some, _CHECKED_ZARR_FILES)
            yield


class _Search(pickle.Pickler):
    """Finds what a variable reads from, by going through it as pickling does, and writing nothing.

    Its `encoding` names one file at most. Each netCDF file that is not among the `checked` paths is
    checked to be whole, and added.
    """

    def __init__(self, checked: set[str]) -> None:
        super().__init__(types.SimpleNamespace(write=len))
        self._backends = import_extra("xarray.backends", "xarray", "from_xarray")
        self._checked, self._origin = checked, _Origin(False)
        self._paths: set[str] = set()

    def origin_of(self, variable: Any) -> _Origin:
        self._origin.is_lazy = variable.chunks is not None
        self.dump(variable)
        return self._origin

    def persistent_id(self, part: Any) -> str | None:
        """Where it gives a name, pickling goes no deeper."""
        origin, backends = self._origin, self._backends
        origin.is_lazy |= isinstance(part, backends.BackendArray) or is_zarr_array(part)
        origin.uses_netcdf4 |= isinstance(part, backends.NetCDF4DataStore)
        if isinstance(part, backends.FileManager):
            self._add_file(part.acquire())
        elif is_zarr_array(part):
            if (location := locate(part)).is_on_disk:
                origin.zarr_arrays.append(location.stored(part))
        elif not isinstance(part, type | types.FunctionType | types.ModuleType | np.ndarray):
            return None
        return ""

    def reducer_override(self, part: Any) -> Any:
        """What cannot be pickled, such as a lock, is a dead end."""
        try:
            return part.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        except Exception:
            return int, ()

    def _add_file(self, file: Any) -> None:
        is_netcdf4 = hasattr(type(file), "filepath")
        path = file.filepath() if is_netcdf4 else getattr(file, "filename", None)
        if isinstance(path, str) and os.path.isfile(path) and path not in self._paths:
            self._paths.add(path)
            self._origin.files.append(File(path))
            if is_netcdf4 and path not in self._checked:
                check_whole(file)
                self._checked.add(path)


class _Lazy(Chunked):
    """A variable that xarray reads, decodes or computes a range of rows at a time."""

    def __init__(
        self,
        name: str,
        variable: Any,
        dim: Hashable,
        least_rows: int,
        origin: _Origin,
        worker: ProcessMap | None,
    ) -> None:
        row_shape = tuple(size for other, size in variable.sizes.items() if other != dim)
        spec = jax.ShapeDtypeStruct(row_shape, native(variable.dtype))
        most_rows = max(1, _MOST_CHUNK_BYTES // max(1, spec.size * spec.dtype.itemsize))
        super().__init__(name, spec, _starts(variable, dim, least_rows, most_rows))
        self._variable, self._dim, self._origin, self._worker = variable, dim, origin, worker
        if worker:
            self.threads = 1

    def gather(self, indices: np.ndarray, reading: Reading) -> PyTree:
        with self._origin.unchanged(self.name):
            return super().gather(indices, reading)

    def decode(self, chunk: int) -> np.ndarray:
        rows = slice(*self.starts[chunk : chunk + 2].tolist())
        try:
            if self._worker and threading.current_thread() is not threading.main_thread():
                (values,) = self._worker([(self.name, rows)])
            else:
                values = _read(self._variable, self._dim, rows)
        except Exception as error:
            places = [file.name for file in self._origin.files]
            places += [array.name for array in self._origin.zarr_arrays]
            if places:
                error.add_note(f"xarray was reading {', '.join(places):.1000}")
            raise
        return narrow(self.name, values, self.spec.dtype)

    def close(self) -> None:
        if self._worker:
            self._worker.close()


def _read(variable: Any, dim: Hashable, rows: slice) -> np.ndarray:
    values = variable.isel({dim: rows}).values
    return np.ascontiguousarray(np.moveaxis(values, variable.get_axis_num(dim), 0))


def _read_named(variables: dict[str, Any], dim: Hashable, name: str, rows: slice) -> np.ndarray:
    return _read(variables[name], dim, rows)


def _starts(variable: Any, dim: Hashable, least_rows: int, most_rows: int) -> Sequence[int]:
    """Where chunks begin: as in Dask or the file, with small ones joined and huge ones cut."""
    length = variable.sizes[dim]
    if variable.chunks is None:
        step = variable.encoding.get("preferred_chunks", {}).get(dim, 1)
        step = min(most_rows, -(-least_rows // step) * step)
        return [*range(0, length, step), length]
    starts = [0]
    for end in np.cumsum(variable.chunksizes[dim]).tolist():
        if end - starts[-1] >= least_rows or starts[-1] < end == length:
            starts += [*range(starts[-1] + most_rows, end, most_rows), end]
    return starts
