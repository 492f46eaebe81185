"""The catalogue of groups and arrays, which HDF5 and Zarr complete with a few ways to look."""

import abc
import collections
import dataclasses
import functools
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.base.warning import warn
from jax_sgmc_data.sources.arrays import ArrayColumn
from jax_sgmc_data.sources.catalog import conventions, meaning
from jax_sgmc_data.sources.catalog.codes import check_none_missing, text_column
from jax_sgmc_data.sources.catalog.conventions import SPARSE_PARTS, Tree, absolute, encoding
from jax_sgmc_data.sources.catalog.entries import Catalog, Entry, Fault, Meaning, Problem, Storage
from jax_sgmc_data.sources.choice import did_you_mean
from jax_sgmc_data.sources.columns import Column
from jax_sgmc_data.sources.sparse import SparseColumn

_MOST_LISTED = 40
_NOT_A_TIME = -(2**63)


class Place(NamedTuple):
    """Where an entry lies.

    Attributes:
        path: That of its array, or of its group if it is sparse or nullable text.
        members: The names that lead from the array's compound type to it.
        dtype: The type that its writer meant.
        axis: The axis that counts the rows, or None if all of it is one row.
        reverse: Whether the axes of a row are stored in reverse.
    """

    path: str
    members: tuple[str, ...] = ()
    dtype: Any = None
    axis: int | None = 0
    reverse: bool = False
    form: Literal["array", "sparse", "categorical"] = "array"


class Member(NamedTuple):
    """An array, or a member of its compound type, whose own axes come last in its `shape`."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: Any
    problem: Problem | None = None


class Unopenable(ValueError):
    """There is something at a path, but it cannot be opened. It holds the `Problem`'s text."""


class TreeCatalog(Catalog, Tree):
    """The fields under the group `base`, with rows along `axis`.

    For a group that is joined to others, `per_group` names what describes all of it.
    """

    top = "/"
    """The group that the user's path names."""

    def __init__(
        self, name: str, base: str, axis: int, per_group: Sequence[str] | None = None
    ) -> None:
        self.name, self.base, self.axis = name, base, axis
        self._is_joined = per_group is not None
        self._per_group = [absolute(base, name) for name in per_group or ()]
        self._unnamed: set[Entry] = set()
        self._walks: dict[str, dict[str, Entry]] = {}
        if self.node(base) is None:
            paths = (posixpath.dirname(path) for path in self._walked(self.top))
            groups = sorted({path.lstrip("/") or "/" for path in paths})
            raise ValueError(
                f"{name} has no group {base!r}.{did_you_mean(base.strip('/'), groups)} Its groups "
                f"are {groups[:_MOST_LISTED]}."
            )

    @abc.abstractmethod
    def node(self, path: str) -> Any:
        """The format's own group or array, or None. It may raise `Unopenable`."""

    @abc.abstractmethod
    def members(self, path: str) -> Iterator[Member]:
        """What an array holds."""

    @abc.abstractmethod
    def storage(self, path: str) -> Storage: ...

    @abc.abstractmethod
    def arrays(self, entries: Sequence[Entry]) -> Sequence[Column]:
        """A column for each of some entries of numbers, which are all of one array."""

    @property
    def whereabouts(self) -> str:
        return self.name if self.base == "/" else f"{self.name}:{self.base}"

    def shape(self, path: str) -> tuple[int, ...] | None:
        node = self.node_or_none(path)
        return node.shape or () if hasattr(node, "shape") else None

    def attrs(self, path: str) -> Mapping[str, Any]:
        return getattr(self.node_or_none(path), "attrs", {})

    def target(self, reference: Any) -> str | None:
        return None

    def entries(self) -> dict[str, Entry]:
        return {entry.name: entry for entry in self.under(self.base)}

    def under(self, path: str) -> list[Entry]:
        """All entries at or under a path. Those outside the group have their paths as names."""
        return list(self._walked(path).values())

    def find(self, name: str | None) -> PyTree:
        owner = path = absolute(self.base, name or ".")
        if encoding(self, path) == "categorical":
            (codes,) = self.under(f"{path}/codes")
            if codes.problem:
                return codes
            spec, place = (
                jax.ShapeDtypeStruct((), np.int32),
                codes.place._replace(form="categorical"),
            )
            return dataclasses.replace(
                codes, **self.called(path), spec=spec, is_text=True, place=place
            )
        while owner != "/" and not self._walked(owner) and self.node_or_none(owner) is None:
            owner = posixpath.dirname(owner)  # The rest may name a member of a compound type.
            if self.shape(owner) is None and self.node_or_none(owner) is not None:
                return {}
        found = self._walked(owner)
        if path in found:
            return found[path]
        start = f"{path.rstrip('/')}/"
        under = {own.removeprefix(start): x for own, x in found.items() if own.startswith(start)}
        self._unnamed.update(under.values())
        return under

    def columns(self, entries: Sequence[Entry]) -> list[Column]:
        self._check_masks_are_chosen(entries)
        columns: dict[Entry, Column] = {}
        arrays = collections.defaultdict(list)
        for entry in entries:
            if entry.is_text:
                columns[entry] = self._codes(entry)
            elif entry.place.form == "sparse":
                columns[entry] = self._sparse_column(entry)
            else:
                arrays[entry.place.path].append(entry)
        for path, own in arrays.items():
            columns.update(zip(own, self.arrays(own), strict=True))
            is_coded = encoding(self, posixpath.dirname(path)) == "categorical"
            if is_coded and own[0] in self._unnamed and (count := (self.read(path) < 0).sum()):
                warn(
                    f"{own[0].label} has {count} missing value(s), which come as the code -1. Name "
                    "it in fields, and leave out those rows with filter or mask them in your step."
                )
        return [columns[entry] for entry in entries]

    def meaning(self, entry: Entry) -> Meaning:
        path, members, dtype, axis, _, form = entry.place
        axes = [each for each in range(len(entry.storage.shape)) if each != axis]
        found = {n: meaning.names(self, path, members, each) for n, each in enumerate(axes)}
        names = {number: names for number, names in found.items() if names}
        if form == "sparse" or (entry.is_text and form != "categorical"):
            return Meaning(names=names)
        attrs = self.attrs(path)
        codes, units = meaning.codes(self, path, members, dtype), meaning.units(attrs, members)
        packing, missing = meaning.packing(attrs, dtype), meaning.missing(attrs, dtype)
        if conventions.is_pandas(self, path) and (codes or "64[" in units):
            missing = missing._replace(fills=(-1 if codes else _NOT_A_TIME,))
        factors = absolute(path, "../channel_conversion")  # NWB's, beside its `conversion`.
        if "conversion" in attrs and self.shape(factors) and (self.read(factors) != 1).any():
            packing["channel_conversion"] = self.read(factors).tolist()
        return Meaning(codes, names, units, packing, missing)

    def advice(self, entries: Sequence[Entry]) -> str:
        paths = [entry.place.path for entry in entries]
        advice = ""
        if self.shape(self.base) is not None:
            advice += " It is an array itself, so leave out fields."
        if self.axis == 0 and any(conventions.is_matlab(self, path) for path in paths):
            advice += " MATLAB reverses the axes, so you may need axis=-1."
        if self._is_joined:
            advice += (
                " Every group of join needs the same datasets. Name those that describe a whole "
                "group in per_group=."
            )
        elif any(conventions.is_pandas(self, path) for path in paths):
            advice += " To get its columns by name, pass pandas.read_hdf(path) to from_table."
        elif any(any(self.scales(path)) for path in paths):
            advice += " Or go by a named dimension, with from_xarray."
        return advice

    def node_or_none(self, path: str) -> Any:
        try:
            return self.node(path)
        except Unopenable:
            return None

    def called(self, path: str) -> dict[str, Any]:
        """The `name` and `label` of an entry at a path."""
        name = posixpath.relpath(path, self.base)
        is_outside = name == ".." or name.startswith("../")
        return {"name": path if is_outside else name, "label": f"{self.name}:{path}"}

    def _walked(self, path: str) -> dict[str, Entry]:
        if path not in self._walks:
            self._walks[path] = {absolute(self.base, x.name): x for x in self._walk(path, ())}
        return self._walks[path]

    def _faulty(self, path: str, fault: Fault, text: str, form: Any = "array") -> Entry:
        return Entry(
            **self.called(path), problem=Problem(fault, text), place=Place(path, form=form)
        )

    def _walk(self, path: str, ancestors: tuple[Any, ...]) -> Iterator[Entry]:
        try:
            node = self.node(path)
        except Unopenable as error:
            yield self._faulty(path, Fault.BROKEN, str(error))
            return
        if node is None or (ancestors and conventions.is_bookkeeping(self, path)):
            return
        if self.shape(path) is not None:
            yield from (self._entry(path, path, member) for member in self.members(path))
        elif "MATLAB_sparse" in node.attrs:
            advice = "load it with SciPy, and pass it to from_arrays"
            yield self._faulty(path, Fault.TYPE, f"is a sparse matrix of MATLAB's: {advice}")
        elif encoding(self, path) == "nullable-string-array":
            yield from (
                self._entry(path, f"{path}/values", x) for x in self.members(f"{path}/values")
            )
        elif node not in ancestors:
            own: tuple[str, ...] = ()
            if layout := conventions.sparse_layout(self, path):
                yield self._sparse(path, layout)
                own = (
                    "shape",
                    *SPARSE_PARTS,
                )  # 10x keeps the names of its cells and genes here too.
            for name in self.children(path):
                if name not in own:
                    yield from self._walk(absolute(path, name), (*ancestors, node))

    def _is_whole(self, path: str) -> bool:
        """Whether `per_group` names the array, a group above it, or a member of it."""
        return any(
            posixpath.commonpath([path, named]) in (path, named) for named in self._per_group
        )

    def _entry(self, path: str, array: str, member: Member, axis: int | None = None) -> Entry:
        """The entry at `path`, whose values are those of `array`."""
        stored = self.shape(array) or ()
        axis = self.axis if axis is None and not self._is_whole(path) else axis
        called = self.called("/".join((path, *member.names)))
        entry = Entry.of_array(**called, shape=stored, dtype=member.dtype, axis=axis)
        if problem := member.problem or entry.problem:
            return Entry(**called, problem=problem, storage=Storage(stored), place=Place(path))
        axis = None if axis is None else axis % len(stored)
        # MATLAB reverses all the axes, so moving the last one alone would transpose each row.
        is_last = self.axis != 0 if axis is None else 0 < axis == len(stored) - 1
        reverse = is_last and conventions.is_matlab(self, path)
        row = (*entry.spec.shape, *member.shape)
        return dataclasses.replace(
            entry,
            spec=jax.ShapeDtypeStruct(row[::-1] if reverse else row, entry.spec.dtype),
            dimensions=self._dimensions(path, len(stored), axis),
            storage=self.storage(array)._replace(shape=(*stored, *member.shape)),
            place=Place(path, member.names, member.dtype, axis, reverse),
        )

    def _dimensions(self, path: str, count: int, axis: int | None) -> tuple[str | None, ...]:
        names = conventions.dimensions(self, path, count)
        return () if axis is None or not any(names) else (names.pop(axis), *names)

    def _sparse(self, path: str, layout: conventions.SparseLayout) -> Entry:
        shapes = [self.shape(f"{path}/{name}") for name in SPARSE_PARTS]
        parts = [x for name in SPARSE_PARTS if all(shapes) for x in self.members(f"{path}/{name}")]
        if (
            len(layout.shape) != 2
            or [len(shape or ()) for shape in shapes] != [1] * len(parts)
            or any(not part.problem and part.dtype.kind not in "iu" for part in parts[1:])
            or (shapes[1], shapes[2]) != (shapes[0], (layout.shape[layout.axis] + 1,))
        ):
            damage = "its data, indices and indptr do not fit its shape"
            return self._faulty(path, Fault.BROKEN, f"is a damaged sparse matrix: {damage}")
        if self._is_whole(path):
            return self._faulty(path, Fault.SHAPE, "is a sparse matrix, which cannot be per_group")
        if self.axis not in (layout.axis, layout.axis - 2):
            stored, other = (("rows", "tocsc"), ("columns (CSC)", "tocsr"))[layout.axis]
            text = (
                f"is a sparse matrix that is stored by {stored}, so only axis={layout.axis} can "
                f"count its rows: pass that, or save it again after .{other}()"
            )
            return self._faulty(path, Fault.BY_COLUMNS, text, "sparse")
        for problem in filter(None, (part.problem for part in parts)):
            return Entry(**self.called(path), problem=problem, place=Place(path))
        return Entry.of_array(
            **self.called(path),
            shape=layout.shape,
            dtype=parts[0].dtype,
            axis=layout.axis,
            dimensions=self._dimensions(path, 2, layout.axis),
            storage=self.storage(f"{path}/data")._replace(shape=layout.shape),
            place=Place(path, (), parts[0].dtype, layout.axis, form="sparse"),
        )

    def _sparse_column(self, entry: Entry) -> Column:
        def vector(name: str) -> Column:
            path = f"{entry.place.path}/{name}"
            return self.arrays([self._entry(path, path, next(self.members(path)), axis=0)])[0]

        starts = self.read(f"{entry.place.path}/indptr")
        return SparseColumn(entry.label, entry.spec.size, starts, vector("indices"), vector("data"))

    def _codes(self, entry: Entry) -> Column:
        path, members, _, axis, _, form = entry.place
        values = functools.reduce(lambda x, name: x[name], members, conventions.values(self, path))
        values = values[None] if axis is None else np.moveaxis(values, axis, 0)
        if form != "categorical":
            return text_column(entry.label, values, "Fill them in before saving.")
        advice = "Add /codes to its name to get -1 there, and leave those rows out with filter."
        check_none_missing(entry.label, values < 0, advice)
        return ArrayColumn(entry.label, values)

    def _check_masks_are_chosen(self, entries: Sequence[Entry]) -> None:
        """Refuses the values of anndata's nullable column without its mask, if any are missing."""
        chosen = {entry.place.path: entry for entry in entries}
        for path, entry in chosen.items():
            parent, name = posixpath.split(path)
            mask = f"{parent}/mask"
            if (
                name == "values"
                and mask not in chosen
                and encoding(self, parent).startswith("nullable")
            ):
                advice = f"Add {mask!r} to fields, which is true in those rows."
                check_none_missing(entry.label, self.read(mask), advice)
