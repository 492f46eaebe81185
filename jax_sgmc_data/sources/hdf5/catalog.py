"""Finds the fields of an HDF5 group, and explains why some cannot be loaded."""

import collections
import dataclasses
import math
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import h5py
import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree, unsupported
from jax_sgmc_data.sources.choice import did_you_mean, shaped
from jax_sgmc_data.sources.hdf5 import conventions

_MOST_LISTED = 40


@dataclasses.dataclass(frozen=True)
class Entry:
    """A dataset, one member of a compound dataset, or a sparse matrix.

    Attributes:
        path: The dataset's path from the file's root, through any links.
        members: The names that lead from its compound type to this field.
        dataset: For a sparse matrix, the one that holds its values.
        shape: The dataset's shape, followed by the axes of subarray types.
        problem: Why it cannot be a field, as the end of a sentence.
        axis: The axis that counts the rows, or None if all of it is one row.
        reverse: Whether the axes of a row are stored in reverse.
        categorical: Whether these are the codes of a categorical that was named as a whole.
    """

    path: str
    members: tuple[str, ...] = ()
    dataset: Any = None
    shape: tuple[int, ...] = ()
    dtype: Any = None
    problem: str | None = None
    axis: int | None = 0
    reverse: bool = False
    sparse: bool = False
    categorical: bool = False

    @property
    def length(self) -> int:
        return 1 if self.axis is None else self.shape[self.axis]

    @property
    def full_path(self) -> str:
        return "/".join((self.path, *self.members))


class Catalog:
    """The fields under `group` in one file, with rows along `axis`.

    For a group that is joined to others, `per_group` names what describes all of it.
    """

    def __init__(
        self,
        file_name: str,
        root: h5py.Group,
        group: str,
        axis: int,
        per_group: Sequence[str] | None = None,
    ) -> None:
        self._file_name, self._file, self._axis = file_name, root.file, axis
        self._base = absolute(root.name, group.lstrip("/"))
        self._is_joined = per_group is not None
        self._per_group = [absolute(self._base, name) for name in per_group or ()]
        if not isinstance(self._get(self._base), h5py.Group):
            groups: list[str] = []
            root.visititems(lambda n, x: groups.append(n) if isinstance(x, h5py.Group) else None)
            raise ValueError(
                f"{file_name} has no group {self._base!r}.{did_you_mean(group.strip('/'), groups)} "
                f"Its groups are {['/', *groups[:_MOST_LISTED]]}. Name datasets with fields=."
            )

    def select(self, fields: Any) -> PyTree:
        """A pytree of entries in the shape that `fields` asks for, checked to form one table."""
        tree = self.entries() if fields is None else shaped(fields, self._named)
        entries = jax.tree.leaves(tree)
        if not entries:
            where = f"{self._file_name}:{self._base} has no datasets"
            raise ValueError(f"{where if fields is None else 'fields is empty'}. Nothing to load.")
        rows = [entry for entry in entries if entry.axis is not None]
        faults = [f"{self.label(e)} {e.problem}" for e in entries if e.problem] or [
            f"{self.label(e)} has {e.length} rows, but {rows[0].full_path} has {rows[0].length}. "
            f"All fields need the same length on axis {self._axis}"
            for e in rows
            if e.length != rows[0].length
        ]
        if faults:
            raise ValueError(f"{faults[0]}. {self._advice(entries)}")
        conventions.check_masks_are_chosen(
            {entry.path: self.label(entry) for entry in entries},
            encoding=lambda path: conventions.text(self._get(path), "encoding-type"),
            read=lambda path: self._get(path)[()],
        )
        return tree

    def entries(self, name: str = ".") -> dict[str, Entry]:
        """All that is at or under `name`, loadable or not, by the names that `select` takes."""
        return {self.name(e): e for e in self._everything(absolute(self._base, name)).values()}

    def largest_table(self, entries: Iterable[Entry]) -> list[Entry]:
        """The loadable entries of one length that hold the most values together."""
        tables = collections.defaultdict(list)
        for entry in entries:
            if not entry.problem and entry.axis is not None:
                tables[entry.length].append(entry)
        return max(tables.values(), key=lambda t: sum(math.prod(e.shape) for e in t), default=[])

    def name(self, entry: Entry) -> str:
        """The entry's path from the group, or from the root if it is not inside the group."""
        name = posixpath.relpath(entry.full_path, self._base)
        return entry.full_path if name == "." or name.startswith("..") else name

    def label(self, entry: Entry) -> str:
        return f"{self._file_name}:{entry.full_path}"

    def length(self, entry: Entry) -> int:
        return entry.length

    def _named(self, name: str) -> PyTree:
        path = absolute(self._base, name)
        if conventions.is_categorical(self._get(path)):
            return dataclasses.replace(self._named(f"{path}/codes"), categorical=True)
        found = self._everything(path)
        if not found:
            names = list(self._everything(self._base))
            raise ValueError(
                f"{self._file_name} has no dataset {path!r}.{did_you_mean(name, names)} The "
                f"fields of {self._base} are {names[:_MOST_LISTED]}."
                f"{' Every group of join needs the same datasets.' * self._is_joined}"
            )
        return found.get(".", found)

    def _everything(self, path: str) -> dict[str, Entry]:
        """The entries at or under `path`, by their names from there."""
        owner = path
        while owner != "/" and self._link(owner) is None:
            owner = posixpath.dirname(owner)
        if owner != path and isinstance(self._get(owner), h5py.Group):
            return {}
        return {
            posixpath.relpath(entry.full_path, path): entry
            for entry in self._walk(owner, ())
            if f"{entry.full_path}/".startswith(f"{path.rstrip('/')}/")
        }

    def _link(self, path: str) -> Any:
        try:
            return self._file.get(path, getlink=True)
        except (KeyError, RuntimeError, TypeError):  # The path leads through a dataset.
            return None

    def _get(self, path: str) -> Any:
        try:
            return self._file.get(path)
        except (OSError, RuntimeError):  # Links that loop.
            return None

    def _walk(self, path: str, ancestors: tuple[Any, ...]) -> Iterator[Entry]:
        node = self._get(path)
        if node is None and isinstance(self._link(path), h5py.HardLink):
            yield Entry(path, problem="cannot be opened, so the file is damaged")
        elif node is None:
            yield Entry(path, problem=f"is a broken link ({self._link(path)!r})")
        elif ancestors and conventions.is_bookkeeping(path, node):
            return
        elif layout := conventions.sparse_layout(node):
            yield self._sparse(path, node, layout)
            for name in node:  # 10x keeps the names of its cells and genes here too.
                if name not in ("shape", *conventions.SPARSE_PARTS):
                    yield from self._walk(absolute(path, name), (*ancestors, node))
        elif conventions.is_sparse(node):
            advice = "load it with SciPy, and pass it to from_arrays"
            yield Entry(path, problem=f"is a sparse matrix of MATLAB's: {advice}")
        elif isinstance(node, h5py.Dataset):
            yield from self._members(path, node)
        elif isinstance(node, h5py.Group) and node not in ancestors:
            for name in node:
                yield from self._walk(absolute(path, name), (*ancestors, node))

    def _is_whole(self, path: str) -> bool:
        """Whether `per_group` names the dataset, a group above it, or a member of it."""
        return any(
            posixpath.commonpath([path, named]) in (path, named) for named in self._per_group
        )

    def _sparse(self, path: str, group: h5py.Group, layout: conventions.SparseLayout) -> Entry:
        values, places, starts = parts = [group.get(name) for name in conventions.SPARSE_PARTS]
        if (
            len(layout.shape) != 2
            or not all(isinstance(part, h5py.Dataset) and part.ndim == 1 for part in parts)
            or not all(part.dtype.kind in "iu" for part in (places, starts))
            or (len(starts), len(places)) != (layout.shape[layout.axis] + 1, len(values))
        ):
            damage = "its data, indices and indptr do not fit its shape"
            return Entry(path, problem=f"is a damaged sparse matrix: {damage}")
        problem = None
        if kind := unsupported(values.dtype):
            problem = f"holds {kind}, which JAX cannot"
        elif self._is_whole(path):
            problem = "is a sparse matrix, which cannot be per_group"
        elif self._axis not in (layout.axis, layout.axis - 2):
            stored, other = (("rows", "tocsc"), ("columns (CSC)", "tocsr"))[layout.axis]
            problem = (
                f"is a sparse matrix that is stored by {stored}, so only axis={layout.axis} can "
                f"count its rows: pass that, or save it again after .{other}()"
            )
        return Entry(
            path, (), values, layout.shape, values.dtype, problem, layout.axis, sparse=True
        )

    def _members(self, path: str, dataset: h5py.Dataset) -> Iterator[Entry]:
        axis = None if self._is_whole(path) else self._axis % max(1, dataset.ndim)
        # MATLAB reverses all the axes, so moving the last one alone would transpose each row.
        last = self._axis != 0 if axis is None else 0 < axis == dataset.ndim - 1
        reverse = last and conventions.is_matlab(dataset)

        def split(members: tuple[str, ...], shape: tuple[int, ...], dtype: Any) -> Iterator[Entry]:
            while dtype.subdtype:
                shape, dtype = shape + dtype.shape, dtype.base
            if dtype.names and not conventions.is_complex_pair(dataset, dtype):
                for name in dtype.names:
                    yield from split((*members, name), shape, dtype[name])
                return
            dtype = conventions.meant_dtype(dataset, members, dtype)
            problem = self._problem(dataset, dtype, whole=axis is None)
            yield Entry(path, members, dataset, shape, dtype, problem, axis, reverse)

        try:
            dtype = dataset.dtype
        except (TypeError, ValueError) as error:
            yield Entry(path, problem=f"has a type that NumPy lacks ({error})")
        else:
            yield from split((), dataset.shape or (), dtype)

    def _problem(self, dataset: h5py.Dataset, dtype: np.dtype, whole: bool) -> str | None:
        kind = unsupported(dtype)
        if h5py.check_string_dtype(dtype):
            kind = "strings"
        elif h5py.check_ref_dtype(dtype):
            kind = "references"
        elif h5py.check_vlen_dtype(dtype):
            kind = "rows of different lengths"
        if kind:
            return f"holds {kind}, which JAX cannot"
        if whole:
            return "holds nothing" if dataset.shape is None else None
        if not dataset.shape:
            return "is a scalar, but a field needs one entry a row"
        if not -dataset.ndim <= self._axis < dataset.ndim:
            return f"has shape {dataset.shape}, so it has no axis {self._axis}"
        return None

    def _advice(self, entries: list[Entry]) -> str:
        """Lists the entries, and names the largest table among them."""
        lines = []
        for entry in entries:
            note = f"  ({entry.problem})" if entry.problem else ""
            form = "" if entry.dtype is None else f" {entry.shape} {entry.dtype}"
            lines.append(f"\n  {self.name(entry)}:{form}{note}")
        listing = "".join(lines[:_MOST_LISTED])
        if len(lines) > _MOST_LISTED:
            listing += f"\n  and {len(lines) - _MOST_LISTED} more"
        advice = "Choose other datasets with fields=."
        if largest := self.largest_table(entries):
            advice = f"Load those that form a table with fields={list(map(self.name, largest))}."
        if self._axis == 0 and any(e.dataset and conventions.is_matlab(e.dataset) for e in entries):
            advice += " MATLAB reverses the axes, so you may need axis=-1."
        if self._is_joined:
            advice += " Name the datasets that describe a whole group in per_group=."
        elif any(e.dataset and "pandas_type" in e.dataset.parent.attrs for e in entries):
            advice += " To get its columns by name, pass pandas.read_hdf(path) to from_table."
        elif len({posixpath.basename(e.full_path) for e in entries}) <= len(entries) // 2:
            advice += " To set like groups end to end, name them with join=, as in join='*'."
        return f"{advice} Found:{listing}"


def absolute(base: str, name: str) -> str:
    """The path from the file's root that `name` stands for in the group `base`."""
    return "/" + posixpath.normpath(posixpath.join(base, name)).lstrip("/")
