"""Finds the fields of a Zarr store, and explains why some cannot be loaded.

It also knows what anndata and xarray mean by the groups and attributes that they write.
"""

import collections
import dataclasses
import math
import posixpath
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree, unsupported
from jax_sgmc_data.sources.choice import did_you_mean, shaped
from jax_sgmc_data.sources.codes import as_labels
from jax_sgmc_data.sources.files import OTHER_READERS
from jax_sgmc_data.sources.zarr.stores import Location

_MOST_LISTED = 40
_ROW_AXIS = {"csr_matrix": 0, "csc_matrix": 1}
_PACKING = ("scale_factor", "add_offset", "_Unsigned", "missing_value")


@dataclasses.dataclass(frozen=True)
class Entry:
    """An array, or one of anndata's groups that stand for one.

    Attributes:
        path: Its path in the store.
        kind: `"sparse"` is a sparse group. `"text"` and `"categorical"` come as codes, and only if
            they are named. `"damaged"` cannot be opened.
        array: The Zarr array that holds its values, or a sparse matrix's nonzeros.
        problem: Why it cannot be a field, as the end of a sentence.
    """

    path: str
    kind: Literal["array", "sparse", "text", "categorical", "damaged"] = "array"
    array: Any = None
    shape: tuple[int, ...] = ()
    problem: str | None = None

    @property
    def dtype(self) -> np.dtype | None:
        return None if self.array is None else self.array.dtype

    @property
    def chunks(self) -> tuple[int, ...]:
        return () if self.problem else self.array.chunks

    @property
    def shards(self) -> tuple[int, ...] | None:
        return None if self.problem else self.array.shards

    @property
    def codecs(self) -> list[str]:
        """The names of its filters and compressors."""
        found = [] if self.array is None else [*self.array.filters, *self.array.compressors]
        return [getattr(codec, "codec_id", None) or codec.to_dict()["name"] for codec in found]


class Catalog:
    """The fields under `group` at a location, with rows along `axis`."""

    def __init__(self, location: Location, group: str = "/", axis: int = 0) -> None:
        self.location, self.axis = location, axis
        self._base = _join(location.path, group.strip("/"))
        self._nodes: dict[str, Any] = {}
        if self.node(self._base) is None:
            names = [] if self._base == location.path else list(self._everything(location.path))
            if not names:
                raise ValueError(
                    f"{location.name} has no zarr.json, .zgroup or .zarray at '/{location.path}', "
                    "so it is no Zarr store. For several stores, pass a glob such as '*.zarr'. "
                    f"{OTHER_READERS}"
                )
            groups = sorted({posixpath.dirname(name) or "/" for name in names})
            raise ValueError(
                f"{location.name} has no group {group!r}.{did_you_mean(group.strip('/'), groups)} "
                f"Its groups are {groups[:_MOST_LISTED]}."
            )

    def entries(self) -> dict[str, Entry]:
        """All that is there, loadable or not, by the names that `select` takes.

        If the location is itself an array, its name is `"."`.
        """
        return self._everything(self._base)

    def select(self, fields: Any, warn: bool = True) -> PyTree:
        """A pytree of entries in the shape that `fields` asks for, checked to form one table."""
        tree = shaped("." if fields is None else fields, lambda name: self._named(name, warn))
        entries = jax.tree.leaves(tree)
        if not entries:
            raise ValueError("fields is empty. Nothing to load.")
        faults = [f"{self.label(e)} {e.problem}" for e in entries if e.problem] or [
            f"{self.label(e)} has {self.length(e)} rows, but /{entries[0].path} has "
            f"{self.length(entries[0])}. All fields need the same length on axis {self.axis}"
            for e in entries
            if self.length(e) != self.length(entries[0])
        ]
        if faults:
            raise ValueError(f"{faults[0]}. {self._advice(entries)}")
        return tree

    def largest_table(self, entries: Iterable[Entry]) -> list[Entry]:
        """The entries of numbers, of one length, that hold the most values together."""
        tables = collections.defaultdict(list)
        for entry in entries:
            if not entry.problem and entry.kind != "text":
                tables[self.length(entry)].append(entry)
        return max(tables.values(), key=lambda t: sum(math.prod(e.shape) for e in t), default=[])

    def name(self, entry: Entry) -> str:
        return posixpath.relpath(f"/{entry.path}", f"/{self._base}")

    def label(self, entry: Entry) -> str:
        return self.location.label(entry.path)

    def length(self, entry: Entry) -> int:
        return entry.shape[self.axis]

    def node(self, *path: str) -> Any:
        """The group or array at a path in the store, or None."""
        joined = _join(*path)
        if joined not in self._nodes:
            try:
                self._nodes[joined] = self.location.node(joined)
            except (ValueError, TypeError, KeyError, zipfile.BadZipFile) as error:
                raise ValueError(
                    f"zarr cannot read the metadata of {self.location.label(joined)} ({error}). "
                    "If the store is corrupt, restore it from a copy."
                ) from error
        return self._nodes[joined]

    def encoding(self, *path: str) -> str | None:
        """What anndata calls the node at a path."""
        node = self.node(*path)
        return None if node is None else node.attrs.get("encoding-type")

    def values(self, *path: str) -> np.ndarray:
        """All of a small array, such as of labels. Missing text is None."""
        if self.encoding(*path) == "nullable-string-array":
            text = self.values(*path, "values").astype(object)
            return np.where(self.values(*path, "mask"), np.array(None), text)
        return self.location.stored(self.part(*path)).read_all()

    def part(self, *path: str) -> Any:
        """An array that one of anndata's groups must have."""
        array = self.node(*path)
        if not hasattr(array, "shape"):
            raise ValueError(
                f"{self.location.label(_join(*path))} is missing, so the store is damaged. Restore "
                "it from a copy."
            )
        return array

    def labels(self, entry: Entry) -> tuple[Any, ...] | None:
        """If the entry is the codes of a categorical, what they stand for."""
        parent, name = posixpath.split(entry.path)
        if name != "codes" or self.encoding(parent) != "categorical":
            return None
        return tuple(as_labels(self.values(parent, "categories")))

    def packing(self, entry: Entry) -> dict[str, Any]:
        """The attributes, as xarray writes them, by which stored numbers are not the values."""
        array = entry.array
        found = {name: array.attrs[name] for name in _PACKING if name in array.attrs}
        if "_ARRAY_DIMENSIONS" in array.attrs:
            fill = array.metadata.fill_value
        else:
            fill = array.attrs.get("_FillValue")
        # NaN marks a missing value by itself. In version 3, xarray writes it in base 64.
        if fill is not None and fill == fill and fill != "AAAAAAAA+H8=":
            found["_FillValue"] = fill
        return found

    def meaning(self, entry: Entry) -> dict[str, list[Any]]:
        """What must be the same in two stores for an entry's numbers to mean the same."""
        if entry.kind in ("text", "categorical"):
            return {}
        found = {name: [value] for name, value in self.packing(entry).items()}
        found["categories"] = list(self.labels(entry) or ())
        if "units" in entry.array.attrs:
            found["units"] = [entry.array.attrs["units"]]
        parent, name = posixpath.split(entry.path)
        in_layers = posixpath.basename(parent) == "layers"
        genes = _join(parent, "../var" if in_layers else "var")
        if (in_layers or name == "X") and self.axis == 0 and self.encoding(genes) == "dataframe":
            found["var_names"] = as_labels(self.values(genes, self.node(genes).attrs["_index"]))
        if dimensions := _dimensions(entry.array):
            found["dimensions"] = list(dimensions)
            del dimensions[self.axis]
            for dimension in filter(None, dimensions):
                if getattr(self.node(parent, dimension), "ndim", None) == 1:
                    found[f"{dimension} coordinates"] = as_labels(self.values(parent, dimension))
        return found

    def _named(self, name: str, warn: bool) -> PyTree:
        path = _join(self._base, name.strip("/"))
        if self.encoding(path) == "categorical":
            return self._array(path, self.part(path, "codes"), "categorical")
        found = self._everything(path)
        if "." in found:
            return found["."]
        if not found:
            names = list(self.entries())
            advice = f"{did_you_mean(name, names)} Its fields are {names[:_MOST_LISTED]}."
            raise ValueError(
                f"{self.location.label(self._base)} has no array{f' {name!r}' * (name != '.')}."
                + (" It is an array itself, so leave out fields." if names == ["."] else advice)
            )
        left_out = {
            name: entry.problem or "holds text, which comes as codes if you name it in fields"
            for name, entry in found.items()
            if entry.kind == "text" or (entry.problem and entry.kind != "damaged")
        }
        if len(left_out) == len(found):
            raise ValueError(
                f"{self.location.label(path)} has no array of numbers. "
                f"{self._advice(list(found.values()))}"
            )
        if left_out and warn:
            listing = _listing([f"{name} {reason}" for name, reason in left_out.items()])
            warnings.warn(
                f"{self.location.label(path)}: these are left out:{listing}", stacklevel=7
            )
        return {name: entry for name, entry in found.items() if name not in left_out}

    def _everything(self, path: str) -> dict[str, Entry]:
        """The entries at or under `path`, by their names from there."""
        found = self._walk(path)
        return {posixpath.relpath(f"/{entry.path}", f"/{path}"): entry for entry in found}

    def _walk(self, path: str) -> Iterator[Entry]:
        node = self.node(path)
        encoding = self.encoding(path)
        if encoding in _ROW_AXIS:
            yield self._sparse(path, node, _ROW_AXIS[encoding])
        elif encoding == "categorical":
            yield from self._walk(_join(path, "codes"))
        elif encoding == "nullable-string-array":
            yield self._array(path, self.part(path, "values"))
        elif hasattr(node, "shape"):
            yield self._array(path, node)
        elif node is not None:
            for name in self.location.children(path):
                try:
                    yield from self._walk(_join(path, name))
                except ValueError as error:
                    problem = f"cannot be opened: {error}".rstrip(".")
                    yield Entry(_join(path, name), "damaged", problem=problem)

    def _array(self, path: str, array: Any, kind: Any = "array") -> Entry:
        problem = None
        if array.dtype.kind in "SUT":
            kind = "text"
        elif held := unsupported(array.dtype):
            problem = f"holds {held}, which JAX cannot"
        if not array.shape:
            problem = "is a scalar, but a field needs one entry a row"
        elif not -array.ndim <= self.axis < array.ndim:
            problem = f"has shape {array.shape}, so it has no axis {self.axis}"
        return Entry(path, kind, array, array.shape, problem)

    def _sparse(self, path: str, group: Any, row_axis: int) -> Entry:
        problem = None
        if self.axis not in (row_axis, row_axis - 2):
            problem = (
                f"is a sparse matrix that is stored along axis {row_axis}, but the rows lie along "
                f"axis {self.axis}. Save it after .{'tocsr' if row_axis else 'tocsc'}()"
            )
        return Entry(path, "sparse", self.part(path, "data"), tuple(group.attrs["shape"]), problem)

    def _advice(self, entries: list[Entry]) -> str:
        """Lists the entries, and names the largest table among them."""
        advice = "Choose other arrays with fields=."
        if largest := self.largest_table(entries):
            advice = f"Load those that form a table with fields={list(map(self.name, largest))}."
        if any(entry.array is not None and _dimensions(entry.array) for entry in entries):
            advice += " Or go by a named dimension, with from_xarray(xarray.open_zarr(...), dim)."
        lines = [
            f"{self.name(entry)}: {entry.shape} {entry.dtype}"
            + (f"  ({entry.problem})" if entry.problem else "")
            for entry in entries
        ]
        return f"{advice} Found:{_listing(lines)}"


def _dimensions(array: Any) -> list[str | None]:
    names = getattr(array.metadata, "dimension_names", None)
    return list(names or array.attrs.get("_ARRAY_DIMENSIONS", ()))


def _listing(lines: list[str]) -> str:
    if len(lines) > _MOST_LISTED:
        lines = [*lines[:_MOST_LISTED], f"and {len(lines) - _MOST_LISTED} more"]
    return "".join(f"\n  {line}" for line in lines)


def _join(*parts: str) -> str:
    return posixpath.normpath(posixpath.join("/", *parts)).lstrip("/")
