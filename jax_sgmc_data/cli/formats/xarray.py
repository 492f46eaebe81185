"""What only xarray gives the values of: netCDF 3, and packed netCDF 4 and Zarr."""

from collections.abc import Iterator
from typing import Any

from jax_sgmc_data.base.extras import import_extra
from jax_sgmc_data.base.fields import unsupported
from jax_sgmc_data.cli.formats.format import Format
from jax_sgmc_data.cli.survey import Attributes, Survey, call
from jax_sgmc_data.sources.catalog.agreement import check_same_units
from jax_sgmc_data.sources.catalog.entries import Entry
from jax_sgmc_data.sources.catalog.meaning import MISSING, units
from jax_sgmc_data.sources.xarray import XarrayCatalog

# Variables that do not lie along the rows are not repeated, and coordinates have to agree.
_END_TO_END = {
    "combine": "nested",
    "data_vars": "minimal",
    "coords": "minimal",
    "compat": "override",
    "join": "exact",
}


class Netcdf3(Format):
    """The variables along one dimension of the largest."""

    name, starts = "netCDF 3", (b"CDF\x01", b"CDF\x02", b"CDF\x05")
    flags = ("fields", "axis")

    def options(self, found: Survey) -> dict[str, Any]:
        """Those of `open_dataset`. JAX cannot hold dates, but it can their numbers."""
        group = found.request.group
        return {"decode_times": False} | ({"group": group} if group != "/" else {})

    def catalogs(self, found: Survey) -> Iterator[XarrayCatalog]:
        xarray, options = import_extra("xarray", "xarray", "from_xarray"), self.options(found)
        with xarray.open_dataset(found.files[0], **options) as first:
            dim = _dimension(first, found)
        if dim is None:
            return
        opener, argument = "open_dataset", repr(found.files[0])
        if found.files[1:]:
            options |= {"concat_dim": dim, **_END_TO_END}
            opener, argument = "open_mfdataset", repr(found.files)
        keywords = [f"{name}={value!r}" for name, value in options.items()]
        found.program.run("import xarray")
        found.program.run(f"dataset = {call(f'xarray.{opener}', argument, *keywords)}")
        yield XarrayCatalog(found.program["dataset"], dim)

    def why_not(self, found: Survey, catalog: Any, entry: Entry) -> str | None:
        """Coordinates are fields like any other, as in `from_hdf5`."""
        return "holds text, which comes as codes if it is in --fields" if entry.is_text else None

    def examine(self, found: Survey, catalog: XarrayCatalog, used: dict[str, Entry]) -> None:
        """xarray joins numbers whatever their units, and times often count from a file's start."""
        for path in found.files[1:]:
            with found.program["xarray"].open_dataset(path, **self.options(found)) as other:
                for name in filter(other.variables.__contains__, used):
                    own, known = units(other[name].attrs), found.meanings[name].units
                    check_same_units(f"{path}:{name}", own, found.files[0], known)

    def source(self, found: Survey, used: dict[str, Entry]) -> str:
        dim = next(iter(used.values())).dimension
        return call("jsd.from_xarray", "dataset", repr(dim), repr(list(used)))

    def attributes(self, found: Survey) -> Iterator[Attributes]:
        """What marks missing numbers in the file would say nothing true of the values."""
        data = found.program["dataset"]
        yield Attributes(found.files[0], "/", data.attrs)
        for field in found.fields:
            values = {name: x for name, x in data[field.name].attrs.items() if name not in MISSING}
            yield Attributes(found.files[0], field.path, values)


class Decoded(Netcdf3):
    """The files of a `stored` survey, as xarray decodes them when it gets these `options`."""

    def __init__(self, options: dict[str, Any], stored: Survey) -> None:
        self._options, self._stored = options, stored

    def options(self, found: Survey) -> dict[str, Any]:
        return self._options | super().options(found)

    def remark(self, found: Survey, used: dict[str, Entry]) -> None:
        found.left_out |= {name: why for name, why in self._stored.left_out.items() if "/" in name}
        found.notes.append(
            "The file stores packed numbers or fill values. xarray gives what they stand for, and "
            "NaN where a value is missing. For the stored numbers, pass --raw."
        )


def _dimension(data: Any, found: Survey) -> str | None:
    """The one that is `--axis` of the largest variable."""
    axis, wanted = found.request.axis or 0, found.request.fields or ()
    names = [name for name in wanted if name in data.variables] or data.variables
    # Zarr lists its arrays in no fixed order.
    candidates = [data[name] for name in sorted(names, key=str) if data[name].ndim]
    if not candidates:
        return None
    largest = max(candidates, key=lambda x: (not unsupported(x.dtype), x.size))
    if not -largest.ndim <= axis < largest.ndim:
        raise ValueError(
            f"{found.files[0]}:{largest.name} has the dimensions {largest.dims}, so it has no "
            f"axis {axis}. Choose another --axis."
        )
    return largest.dims[axis]
