"""HDF5 and Zarr, with what anndata, 10x, loom, netCDF, MATLAB and pandas store in them."""

import abc
import functools
import posixpath
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from jax_sgmc_data.cli import text
from jax_sgmc_data.cli.formats.format import Format
from jax_sgmc_data.cli.formats.hdf5_groups import survey_groups
from jax_sgmc_data.cli.formats.xarray import Decoded
from jax_sgmc_data.cli.survey import Attributes, Request, Survey, call
from jax_sgmc_data.sources.catalog import conventions
from jax_sgmc_data.sources.catalog.conventions import absolute, encoding
from jax_sgmc_data.sources.catalog.entries import Entry, Fault
from jax_sgmc_data.sources.catalog.tree import TreeCatalog
from jax_sgmc_data.sources.hdf5.handles import origins_of
from jax_sgmc_data.sources.hdf5.table import catalogs
from jax_sgmc_data.sources.zarr.catalog import ZarrCatalog
from jax_sgmc_data.sources.zarr.stores import locate_all


class _Tree(Format, abc.ABC):
    """`anndata_reader` is anndata's function for the format."""

    anndata_reader: str

    @abc.abstractmethod
    def decoding(self, found: Survey) -> list[dict[str, Any]] | None:
        """The options with which xarray opens each file, if it can."""

    def names_in(self, found: Survey, catalog: TreeCatalog) -> Iterable[str]:
        return (entry.name for entry in catalog.under(catalog.top))

    def why_not(self, found: Survey, catalog: TreeCatalog, entry: Entry) -> str | None:
        if encoding(catalog, catalog.base) == "anndata" and catalog.axis == 0:
            part = entry.name.partition("/")[0]
            if part == "obsp":
                return "has a value for each pair of rows; to load it, name it in --fields"
            if part not in ("X", "layers", "obs", "obsm") and entry.name != "raw/X":
                return "does not describe the rows of X"
        return super().why_not(found, catalog, entry)

    def examine(
        self, found: Survey, catalog: TreeCatalog, used: dict[str, Entry]
    ) -> Callable[[], Survey] | None:
        request, path = found.request, found.files[0]
        matrix = catalog.entries().get("X")
        if matrix and matrix.problem and matrix.problem.fault is Fault.BY_COLUMNS:
            found.notes.append(
                "X is stored by columns, so its rows cannot be read from disk. If its nonzeros fit "
                f"in memory, use jsd.from_arrays(anndata.{self.anndata_reader}({path!r}).X)."
            )
        if any(conventions.is_pandas(catalog, entry.place.path) for entry in used.values()):
            found.notes.append(
                "pandas stores its columns in blocks. To get them by name, use "
                f"jsd.from_table(pandas.read_hdf({path!r}))."
            )
        if request.axis is None and (doubt := _doubt_of_axis(catalog, used, request)):
            found.obstacle = f"{doubt} Say which axis counts the rows, with --axis=-1 or --axis=0."
        if request.raw or found.obstacle:
            return None
        packed = [name for name in used if found.meanings[name].packing]
        # Floats stay what they are if NaN takes the place of their fill value.
        filled = [
            x for x in used if found.meanings[x].missing.fills and used[x].spec.dtype.kind == "f"
        ]
        is_of_xarray = all(x.dimension and "/" not in x.name for x in used.values())
        is_nwb = any("conversion" in found.meanings[name].packing for name in packed)
        if (packed or filled) and is_of_xarray and not is_nwb and (options := self.decoding(found)):
            return functools.partial(Decoded(options, found).survey, request)
        if packed:
            found.obstacle = (
                f"The stored numbers of {text.listing(packed)} are not their values, since they "
                f"have {found.meanings[packed[0]].packing}. To get those numbers, pass --raw."
            )
        return None

    def source(self, found: Survey, used: dict[str, Entry]) -> str:
        names = [] if "." in used else found.fields_argument(used)  # A store may be one array.
        request = found.request
        return call(f"jsd.{self.constructor}", request.argument, *names, *request.placement)

    def attributes(self, found: Survey) -> Iterator[Attributes]:
        """Those of the fields, of all above them, and of the user's other groups."""
        for catalog in self.catalogs(found):
            top = "/" if found.group else catalog.base
            places = {x: absolute("/", posixpath.relpath(x, top)) for x in _groups(catalog, top)}
            for field in found.fields:
                (entry,) = jax.tree.leaves(
                    catalog.find("." if "." in found.meanings else field.name)
                )
                path = entry.place.path.removesuffix("/codes" * (entry.place.form == "categorical"))
                places[path] = path if found.group else field.path
            for path, place in places.items():
                yield Attributes(catalog.name, place, catalog.attrs(path))


class Hdf5(_Tree):
    name, starts = "HDF5", (b"\x89HDF",)
    constructor, anndata_reader = "from_hdf5", "read_h5ad"
    flags = ("fields", "group", "axis", "raw", "join")

    def survey(self, request: Request) -> Survey:
        """Like groups go end to end."""
        may_join = request.join is not False and not request.axis
        return (survey_groups(request) if may_join else None) or super().survey(request)

    def catalogs(self, found: Survey) -> Iterator[TreeCatalog]:
        found.group = found.request.group
        return catalogs(origins_of(found.files), found.group, found.request.axis or 0)

    def decoding(
        self,
        found: Survey,
    ) -> list[dict[str, Any]]:
        return [{}] * len(found.files)


class Zarr(_Tree):
    name, suffixes = "Zarr", (".zarr", ".zip")
    constructor, anndata_reader = "from_zarr", "read_zarr"
    flags = ("fields", "group", "axis", "raw")

    def catalogs(self, found: Survey) -> Iterator[ZarrCatalog]:
        request = found.request
        return (ZarrCatalog(x, request.group, request.axis or 0) for x in locate_all(found.files))

    def decoding(self, found: Survey) -> list[dict[str, Any]] | None:
        every: list[dict[str, Any]] = []
        for catalog in self.catalogs(found):
            if catalog.location.archive:  # xarray opens no zip file by its path.
                return None
            every.append({"engine": "zarr", "consolidated": False})
            own = {k: catalog.meaning(x) for k, x in catalog.entries().items() if not x.problem}
            plain = [name for name, x in own.items() if not (x.packing or x.missing.fills)]
            # In version 2, xarray would take Zarr's default fill for a gap, and so every zero.
            if plain and catalog.node(catalog.base).metadata.zarr_format == 2:
                every[-1]["mask_and_scale"] = dict.fromkeys(plain, False)
        return every


def _doubt_of_axis(catalog: TreeCatalog, used: dict[str, Entry], request: Request) -> str | None:
    main = max(used.values(), key=lambda entry: entry.size)
    shape = main.storage.shape
    if conventions.is_matlab(catalog, main.place.path):
        return "MATLAB reverses the axes, so its rows lie along the last."
    if main.dimension == "gene" and conventions.is_loom(catalog, catalog.base):
        return "In a loom file, the genes lie along the first axis, and the cells along the last."
    if len(used) == 1 and not (main.dimension or request.fields) and shape[-1] > shape[0]:
        for entry in catalog.entries().values():
            if entry.spec is not None and entry.storage.shape == shape[-1:]:
                return f"{main.name} has the shape {shape}, but {entry.name} has {shape[-1]} rows."
    return None


def _groups(catalog: TreeCatalog, path: str, above: tuple[Any, ...] = ()) -> Iterator[str]:
    """The groups at and below a path, but for those that stand for an array."""
    node = catalog.node_or_none(path)
    is_array = catalog.shape(path) is not None or encoding(catalog, path) == "nullable-string-array"
    if node is None or is_array or node in above:
        return
    if not (conventions.is_bookkeeping(catalog, path) or conventions.sparse_layout(catalog, path)):
        yield path
        for name in catalog.children(path):
            yield from _groups(catalog, absolute(path, name), (*above, node))
