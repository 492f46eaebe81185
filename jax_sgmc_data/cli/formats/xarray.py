"""What only xarray gives the values of: netCDF 3, and packed netCDF 4 and Zarr."""

import textwrap
from collections.abc import Iterator
from typing import Any

from jax_sgmc_data.base.extras import import_extra
from jax_sgmc_data.base.fields import unsupported
from jax_sgmc_data.cli.formats.format import Format
from jax_sgmc_data.cli.survey import Attributes, Survey, call
from jax_sgmc_data.sources.catalog.entries import Entry
from jax_sgmc_data.sources.catalog.meaning import MISSING
from jax_sgmc_data.sources.xarray import XarrayCatalog, catalogs_of


class Netcdf3(Format):
    """The variables along one dimension of the largest."""

    name, starts = "netCDF 3", (b"CDF\x01", b"CDF\x02", b"CDF\x05")
    flags = ("fields", "axis")

    def options(self, found: Survey, number: int) -> dict[str, Any]:
        """Those of `open_dataset` for a file. JAX cannot hold dates, but it can their numbers."""
        group = found.request.group
        return {"decode_times": False} | ({"group": group} if group != "/" else {})

    def catalogs(self, found: Survey) -> Iterator[XarrayCatalog]:
        import_extra("xarray", "xarray", "from_xarray")
        opened = []
        for number, path in enumerate(found.files):
            keywords = [f"{name}={x!r}" for name, x in self.options(found, number).items()]
            opened.append(call("xarray.open_dataset", repr(path), *keywords))
        listed = "".join(textwrap.indent(f"{each},\n", "    ") for each in opened)
        found.program.run("import xarray")
        found.program.run(f"dataset = [\n{listed}]" if opened[1:] else f"dataset = {opened[0]}")
        if (dim := _dimension(_opened(found)[0], found)) is not None:
            yield from catalogs_of(_opened(found), dim)

    def why_not(self, found: Survey, catalog: Any, entry: Entry) -> str | None:
        """Coordinates are fields like any other, as in `from_hdf5`."""
        return "holds text, which comes as codes if it is in --fields" if entry.is_text else None

    def source(self, found: Survey, used: dict[str, Entry]) -> str:
        dim = next(iter(used.values())).dimension
        return call("jsd.from_xarray", "dataset", repr(dim), repr(list(used)))

    def attributes(self, found: Survey) -> Iterator[Attributes]:
        """What marks missing numbers in the file would say nothing true of the values."""
        data = _opened(found)[0]
        yield Attributes(found.files[0], "/", data.attrs)
        for field in found.fields:
            values = {name: x for name, x in data[field.name].attrs.items() if name not in MISSING}
            yield Attributes(found.files[0], field.path, values)


class Decoded(Netcdf3):
    """The files of a `stored` survey, as xarray decodes them with the `options` of each."""

    def __init__(self, options: list[dict[str, Any]], stored: Survey) -> None:
        self._options, self._stored = options, stored

    def options(self, found: Survey, number: int) -> dict[str, Any]:
        return self._options[number] | super().options(found, number)

    def remark(self, found: Survey, used: dict[str, Entry]) -> None:
        found.left_out |= {name: why for name, why in self._stored.left_out.items() if "/" in name}
        found.notes.append(
            "The file stores packed numbers or fill values. xarray gives what they stand for, and "
            "NaN where a value is missing. For the stored numbers, pass --raw."
        )


def _opened(found: Survey) -> list[Any]:
    return found.program["dataset"] if found.files[1:] else [found.program["dataset"]]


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
