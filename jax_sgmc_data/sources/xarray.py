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
import gc
import os
import threading
import types
import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.extras import import_extra
from jax_sgmc_data.base.fields import PyTree, narrow, native, unsupported
from jax_sgmc_data.base.foreign import is_of
from jax_sgmc_data.sources.arrays import ArrayColumn, as_numpy
from jax_sgmc_data.sources.choice import did_you_mean, shaped
from jax_sgmc_data.sources.chunked import Chunked
from jax_sgmc_data.sources.chunked_column import ChunkedColumn
from jax_sgmc_data.sources.codes import Coded, as_labels, code_columns, coded_text
from jax_sgmc_data.sources.columns import Column, Columns
from jax_sgmc_data.sources.files import File
from jax_sgmc_data.sources.hdf5.netcdf import Watch, fill_of_type
from jax_sgmc_data.sources.netcdf3 import check_whole
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.zarr.stores import Stored, is_zarr_array, locate
from jax_sgmc_data.workers.pool import ProcessMap

# A read through xarray costs about a millisecond, however few rows it has.
_LEAST_CHUNK_BYTES = 2**18
_MOST_CHUNK_BYTES = 2**25
# xarray does not tell which chunks of a Zarr array it read, so each read checks this many.
_CHECKED_ZARR_FILES = 256
_PACKING = ("scale_factor", "add_offset", "_Unsigned")
_TEXT = "holds text or categories, which come as codes if you name it in fields"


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
    return _columns({name: variable}, variable.dims[0])[name]


def xarray_table(data: Any, dim: Hashable, fields: Any) -> Columns:
    """The body of `from_xarray`."""
    xarray = import_extra("xarray", "xarray", "from_xarray")
    if not isinstance(data, xarray.Dataset | xarray.DataArray):
        raise TypeError(
            f"from_xarray takes a Dataset or DataArray, not {data!r:.80}. Open a file with "
            "xarray.open_dataset(path), and take a node of a DataTree with .to_dataset()."
        )
    if dim not in data.dims:
        raise ValueError(
            f"there is no dimension {dim!r}.{did_you_mean(str(dim), list(map(str, data.dims)))} "
            f"The dimensions are {dict(data.sizes)}."
        )
    if isinstance(data, xarray.DataArray):
        own_name = "the array" if data.name is None else str(data.name)
        variables = {**data.coords.variables, own_name: data.variable}
        fields = own_name if fields is None else fields
    else:
        variables = dict(data.variables)
        fields = _numeric(data, dim) if fields is None else fields
    variables = {str(name): variable for name, variable in variables.items()}
    names = shaped(fields, functools.partial(_checked, variables, dim))
    labelled = {f"variable {name!r}": variables[name] for name in jax.tree.leaves(names)}
    columns = _columns(labelled, dim)
    return Columns(jax.tree.map(lambda name: columns[f"variable {name!r}"], names))


def _numeric(data: Any, dim: Hashable) -> list[str]:
    """The names of the data variables that hold numbers for each row."""
    problems = {
        str(name): _problem(array.variable, dim) or (_TEXT if _is_coded(array.variable) else None)
        for name, array in data.data_vars.items()
    }
    listing = "".join(f"\n  {name} {problem}" for name, problem in problems.items() if problem)
    if all(problems.values()):
        raise ValueError(
            f"no data variable holds numbers along {dim!r}. Choose another dimension, or name "
            f"coordinates or text in fields.{listing}"
        )
    if listing:
        warnings.warn(f"from_xarray leaves out these variables:{listing}", stacklevel=4)
    return [name for name, problem in problems.items() if not problem]


def _checked(variables: dict[str, Any], dim: Hashable, name: str) -> str:
    if name not in variables:
        raise ValueError(
            f"there is no variable {name!r}.{did_you_mean(name, list(variables))} The variables "
            f"are {list(variables)!r:.1000}."
        )
    if problem := _problem(variables[name], dim):
        raise ValueError(f"variable {name!r} {problem}.")
    return name


def _problem(variable: Any, dim: Hashable) -> str | None:
    """Why a variable cannot be a field, as the end of a sentence."""
    if dim not in variable.dims:
        return f"has the dimensions {variable.dims}. Repeat it along {dim!r} with broadcast_like"
    kind = unsupported(variable.dtype) if isinstance(variable.dtype, np.dtype) else None
    if kind and not _is_coded(variable):
        return (
            f"holds {kind}, which JAX cannot. Turn it into numbers, as with .dt.dayofyear or "
            "open_dataset(..., decode_times=False)"
        )
    return None


def _is_coded(variable: Any) -> bool:
    return variable.dtype.kind in "SUTO"


def _columns(variables: dict[str, Any], dim: Hashable) -> dict[str, Column]:
    """A column for each variable, by the name that errors use."""
    columns: dict[str, Column] = {}
    lazy = {}
    checked: set[str] = set()
    for name, variable in variables.items():
        variable = variable.to_base_variable()  # A copy, which the user's later changes leave.
        origin = _origin(variable, checked)
        if _is_coded(variable):
            columns[name] = _codes(name, variable.transpose(dim, ...))
        elif not isinstance(variable.dtype, np.dtype):  # One of pandas's types, which allow nulls.
            series = import_extra("pandas", "xarray", "from_xarray").Series(variable.data)
            columns[name] = ArrayColumn(name, as_numpy(name, series))
        elif origin.is_lazy:
            lazy[name] = variable, origin
        else:
            values = variable.transpose(dim, ...).values
            if "source" in variable.encoding and (watch := _watch_for_unwritten(name, variable)):
                watch(values)
            columns[name] = ArrayColumn(name, values)
    in_netcdf = {name: variable for name, (variable, origin) in lazy.items() if origin.uses_netcdf4}
    worker = None
    if in_netcdf:
        worker = _worker(functools.partial(_read_named, in_netcdf, dim))
    row_size = sum(each.nbytes // max(1, each.sizes[dim]) for each, _ in lazy.values())
    least_rows = max(1, _LEAST_CHUNK_BYTES // max(1, row_size))
    for name, (variable, origin) in lazy.items():
        own_worker = worker if origin.uses_netcdf4 else None
        columns[name] = ChunkedColumn(_Lazy(name, variable, dim, least_rows, origin, own_worker))
    return columns


def _watch_for_unwritten(name: str, variable: Any) -> Watch | None:
    """xarray masks only a fill value that the file states, and unpacks the default like a value."""
    encoding = variable.encoding
    stored = np.dtype(encoding.get("dtype", variable.dtype))
    fill: Any = fill_of_type(stored)
    # Bytes often use all their 256 values. The fill of floats is too large to be one.
    if fill is None or stored.itemsize == 1 or (stored.kind != "f" and "_FillValue" in encoding):
        return None
    if packing := {key: encoding[key] for key in _PACKING if key in encoding}:
        xarray = import_extra("xarray", "xarray", "from_xarray")
        packed = xarray.Dataset({"fill": ("row", [fill], packing)})
        (fill,) = xarray.decode_cf(packed)["fill"].values
    return Watch(
        fill,
        f"{name} holds {fill!s}, which is netCDF's default _FillValue: it marks what was never "
        f"written, but xarray takes it for a value. Mask it with .where(data != {fill!s}).",
    )


def _worker(read: Any) -> ProcessMap:
    try:
        return ProcessMap("the reading of netCDF", read, count=1)
    except TypeError as error:
        raise TypeError(
            "netCDF4 is not safe on threads, so a worker process reads it, but this data cannot be "
            f"pickled ({error.__cause__}). Open the file by its path, compute with functions from "
            "the top level of a module, or read it into memory with .load()."
        ) from error


def _codes(name: str, variable: Any) -> Column:
    if hasattr(variable.dtype, "categories"):
        values = variable.data
        coded = Coded(name, as_labels(values.categories.to_numpy()), values.codes, values.ordered)
    else:
        coded = coded_text(name, variable.values)
    advice = "Fill them with .fillna(text), or drop those rows. Other objects than text count too."
    return code_columns([coded], advice)[0]


@dataclasses.dataclass
class _Origin:
    """What a variable reads from. One that was computed or joined may have many files."""

    is_lazy: bool
    uses_netcdf4: bool = False
    files: list[File] = dataclasses.field(default_factory=list)
    zarr_arrays: list[Stored] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def unchanged(self, name: str) -> Iterator[None]:
        with contextlib.ExitStack() as checks:
            for file in self.files:
                checks.enter_context(file.unchanged(name))
            for array in self.zarr_arrays:
                checks.callback(array.check_some, _CHECKED_ZARR_FILES)
            yield


def _origin(variable: Any, checked: set[str]) -> _Origin:
    """Searches the objects under a variable, since its `encoding` names one file at most.

    It checks that each netCDF file is whole, and adds its path to those that are `checked`.
    """
    backends = import_extra("xarray.backends", "xarray", "from_xarray")
    dead_ends = type, types.ModuleType, types.FunctionType, np.ndarray, str, int
    origin = _Origin(is_lazy=variable.chunks is not None)
    seen, left = {}, [variable]
    while left:
        part = left.pop()
        if id(part) in seen or isinstance(part, dead_ends):
            continue
        seen[id(part)] = part
        origin.is_lazy |= isinstance(part, backends.BackendArray)
        origin.uses_netcdf4 |= isinstance(part, backends.NetCDF4DataStore)
        if isinstance(part, backends.FileManager):
            file = part.acquire()
            is_netcdf4 = hasattr(type(file), "filepath")
            path = file.filepath() if is_netcdf4 else getattr(file, "filename", None)
            if isinstance(path, str) and os.path.isfile(path):
                origin.files.append(File(path))
                if is_netcdf4 and path not in checked:
                    check_whole(file)
                    checked.add(path)
        elif is_zarr_array(part):
            origin.is_lazy = True
            if (location := locate(part)).is_on_disk:
                origin.zarr_arrays.append(location.stored(part))
        else:
            left += gc.get_referents(part)
    return origin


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
        self._watch = _watch_for_unwritten(name, variable) if origin.files else None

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
        if self._watch:
            self._watch(values)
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
