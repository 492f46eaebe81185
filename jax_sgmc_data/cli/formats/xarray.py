"""Surveys what only xarray gives the values of: netCDF 3, and packed netCDF 4 and Zarr."""

from collections.abc import Iterable
from typing import Any

from jax_sgmc_data.base.extras import import_extra
from jax_sgmc_data.base.fields import unsupported
from jax_sgmc_data.cli import text
from jax_sgmc_data.cli.formats.arrays import add_chunk_sizes
from jax_sgmc_data.cli.survey import Attributes, Field, Request, Survey, call
from jax_sgmc_data.sources.choice import did_you_mean
from jax_sgmc_data.sources.hdf5.agreement import spelled_alike
from jax_sgmc_data.sources.xarray import xarray_table

# Variables that do not lie along the rows are not repeated, and coordinates have to agree.
_END_TO_END = {
    "combine": "nested",
    "data_vars": "minimal",
    "coords": "minimal",
    "compat": "override",
    "join": "exact",
}
_VALID = ("valid_min", "valid_max", "valid_range")


def survey_decoded(
    request: Request, stored: Survey, names: Iterable[str], **options: Any
) -> Survey | None:
    """What xarray makes of packed arrays, or None if it cannot, which `stored` then notes."""
    if any("/" in name for name in names):  # xarray opens one group at a time.
        return None
    try:
        found = survey_xarray(request, **options)
    except (ImportError, ValueError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        stored.notes.append(f"The numbers are packed, but xarray could not unpack them: {reason}.")
        return None
    unseen = {name: reason for name, reason in stored.left_out.items() if "/" in name}
    found.left_out |= unseen
    found.notes.insert(
        0,
        "The file stores packed numbers or fill values. from_xarray gives what they stand for, "
        "and NaN where a value is missing.",
    )
    return found


def survey_xarray(request: Request, **options: Any) -> Survey:
    """The variables along one dimension of the largest. `options` are those of `open_dataset`."""
    xarray = import_extra("xarray", "xarray", "from_xarray")
    options |= {"decode_times": False}  # JAX cannot hold dates, but it can their numbers.
    options |= {"group": request.group} if request.group != "/" else {}
    found = Survey(request.paths, [], {}, imports=["import xarray"])
    opener, argument = "open_dataset", repr(request.paths[0])
    data = xarray.open_dataset(request.paths[0], **options)
    dim = _dimension(data, request)
    unlike = {}
    if dim is not None and request.paths[1:]:
        unlike = _other_units(xarray, data, request.paths, options)
        options |= {"concat_dim": dim, **_END_TO_END}
        opener, argument = "open_mfdataset", repr(request.paths)
        data.close()
        data = xarray.open_mfdataset(request.paths, **options)

    for name, variable in data.variables.items():
        if request.fields and name not in request.fields:
            found.left_out[name] = "is not in --fields"
        elif dim not in variable.dims:
            found.left_out[name] = f"does not lie along {dim!r}" if dim else "is a scalar"
        elif name in unlike and request.fields:
            raise ValueError(f"{name} {unlike[name]}. Leave it out of --fields.")
        elif name in unlike:
            found.left_out[name] = unlike[name]
        elif not request.fields and (kind := unsupported(variable.dtype)):
            found.left_out[name] = f"holds {kind}; text comes as codes if it is in --fields"
    names = request.fields or [name for name in data.variables if name not in found.left_out]
    if not names:
        return found
    found.table = xarray_table(data, dim, names)
    found.attributes.append(Attributes(found.files[0], "/", data.attrs))
    for name in names:
        variable, spec = data.variables[name], found.table.spec[name]
        chunks = variable.encoding.get("chunksizes") or variable.encoding.get("chunks")
        found.fields.append(Field(name, f"/{name}", spec, "xarray", chunks))
        found.attributes.append(Attributes(found.files[0], f"/{name}", variable.attrs))
    add_chunk_sizes(found)
    if ranged := [name for name in names if set(_VALID).intersection(data[name].attrs)]:
        found.notes.append(
            f"xarray does not apply the valid range of {text.listing(ranged)}, which is stated in "
            "stored numbers. Mask what lies outside it."
        )
    keywords = [f"{name}={value!r}" for name, value in options.items()]
    found.setup.append(f"dataset = {call(f'xarray.{opener}', argument, *keywords)}")
    found.source = call("jsd.from_xarray", "dataset", repr(dim), repr(names))
    return found


def _other_units(xarray: Any, first: Any, paths: list[str], options: Any) -> dict[str, str]:
    """Why some variables cannot be joined. Times often count from the start of each file."""
    units = {name: x.attrs["units"] for name, x in first.variables.items() if "units" in x.attrs}
    found: dict[str, str] = {}
    for path in paths[1:]:
        with xarray.open_dataset(path, **options) as other:
            for name in units.keys() & other.variables.keys():
                own = other[name].attrs.get("units", units[name])
                if spelled_alike(str(own)) != spelled_alike(str(units[name])):
                    reason = f"has units={own!r} in {path}, but {units[name]!r} in {paths[0]}"
                    found.setdefault(name, reason)
    return found


def _dimension(data: Any, request: Request) -> str | None:
    """The one that is `--axis` of the largest variable."""
    for name in request.fields or ():
        if name not in data.variables:
            names = list(data.variables)
            raise ValueError(
                f"{request.paths[0]} has no variable {name!r}.{did_you_mean(name, names)} Its "
                f"variables are {names}."
            )
    candidates = [data[name] for name in request.fields or data.variables if data[name].ndim]
    if not candidates:
        return None
    candidates.sort(key=lambda x: str(x.name))  # Zarr lists its arrays in no fixed order.
    largest = max(candidates, key=lambda x: (not unsupported(x.dtype), x.size))
    if not -largest.ndim <= request.axis < largest.ndim:
        raise ValueError(
            f"{request.paths[0]}:{largest.name} has the dimensions {largest.dims}, so it has no "
            f"axis {request.axis}. Choose another --axis."
        )
    return largest.dims[request.axis]
