"""The rows that `fields` and `missing` make of a table's columns."""

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base import fingerprints
from jax_sgmc_data.base.arguments import one_of
from jax_sgmc_data.base.fields import PyTree, field_path, narrow
from jax_sgmc_data.sources.arrow import (
    STAGGER,
    Flattened,
    as_integers_if_whole,
    side_by_side,
    to_numbers,
)
from jax_sgmc_data.sources.choice import (
    Matrix,
    exactly,
    matrix_width,
    refuse_codes,
    refuse_whole,
    shaped,
)
from jax_sgmc_data.sources.tables.catalog import Catalog, Entry, UnevenError
from jax_sgmc_data.sources.tables.labels import to_codes
from jax_sgmc_data.sources.tables.schema import Kind, Leaf, Path


@dataclasses.dataclass
class _Column:
    """A leaf that is loaded.

    Attributes:
        name: How errors refer to it.
        codes: For text, the code of each label.
        fill: A real row or value, to stand where one is null.
    """

    leaf: Leaf
    name: str
    spec: jax.ShapeDtypeStruct
    codes: dict[Any, int] | None = None
    fill: Any = None

    def values(self, flat: Flattened) -> np.ndarray:
        """The values that are not null, end to end."""
        if not len(flat.values):  # Their type may be Arrow's null.
            return np.zeros(0, self.spec.dtype)
        if self.codes is not None:
            return to_codes(self.name, flat.values, self.codes)
        return to_numbers(as_integers_if_whole(flat.values))


@dataclasses.dataclass(frozen=True)
class _Field:
    """One array of a row: a column or a matrix of several, or the mask of either."""

    columns: tuple[_Column, ...]
    spec: jax.ShapeDtypeStruct
    is_matrix: bool = False
    is_mask: bool = False


class Layout:
    """Decodes the groups of a catalog into rows.

    Attributes:
        spec: One row.
        starts: The first row of each group, and then the number of rows, without dropped ones.
        labels: Those of each leaf of text.
        categories: As for a `Table`.
        gaps: Likewise.
        fingerprint: As for a `Table`. Dropped rows make it that of a `select` of the others.
    """

    def __init__(self, catalog: Catalog, fields: Any, missing: str) -> None:
        self.catalog = catalog
        self._missing = one_of("missing", missing, "error", "drop", "mask")
        self._columns: dict[Path, _Column] = {}
        chosen = self._all_columns() if fields is None else shaped(fields, self._named)
        tree = jax.tree.map(_as_field, chosen, is_leaf=lambda node: isinstance(node, Matrix))
        if not self._columns:
            raise ValueError("fields names no column. Name at least one.")
        tree = _with_masks(tree) if missing == "mask" else tree
        self._fields: list[_Field] = jax.tree.leaves(tree)
        self._leaves = [column.leaf for column in self._columns.values()]
        self.spec = jax.tree.map(lambda field: field.spec, tree)

        if missing == "error":
            for leaf in self._leaves:
                if (catalog.counts(leaf).nulls > 0).any():
                    catalog.check_present(leaf)
        texts = [leaf for leaf in self._leaves if leaf.kind is Kind.TEXT]
        by_path = catalog.labels(texts)
        self.labels = {leaf: by_path[leaf.path] for leaf in texts}
        for leaf, names in self.labels.items():
            self._columns[leaf.path].codes = {name: code for code, name in enumerate(names)}
        self.categories = {
            field_path(path): self.labels[field.columns[0].leaf]
            for path, field in jax.tree.leaves_with_path(tree)
            if field.columns[0].codes is not None and not field.is_mask
        }
        if missing == "mask":
            for column in self._columns.values():
                if catalog.counts(column.leaf).nulls.any() and catalog.groups:
                    column.fill = self._real_value(column)

        self.has_fills = any(column.fill is not None for column in self._columns.values())

        self._dropped = catalog.null_rows(self._leaves, catalog.groups) if missing == "drop" else {}
        self.starts = catalog.starts
        self.fingerprint = fingerprints.plain(int(catalog.starts[-1]))
        self.gaps = np.zeros(0, np.int64)
        if self._dropped:
            kept = [catalog.starts[group] + self._kept(group) for group in catalog.groups]
            self.starts = np.cumsum([0, *map(len, kept)])
            rows = np.concatenate(kept)
            self.gaps = np.flatnonzero(np.diff(rows) > 1) + 1
            step = fingerprints.select(rows)
            self.fingerprint = fingerprints.then(self.fingerprint, step)
        self.check_fits(self.spec)

    def empty(self, count: int) -> PyTree:
        """Room for `count` rows."""
        return jax.tree.map(lambda field: np.empty((count, *field.shape), field.dtype), self.spec)

    def decode(self, group: int, target: PyTree, rows: np.ndarray | None = None) -> PyTree:
        """Fills `target` with a group's rows, or with some by their numbers within it."""
        if group in self._dropped:
            rows = self._kept(group) if rows is None else self._kept(group)[rows]
        arrays = jax.tree.leaves(target)
        stop = None if rows is None else int(rows.max(initial=-1)) + 1
        # Closing tells if the file has changed, which would explain any other error.
        with contextlib.closing(self.catalog.pieces(group, self._leaves, stop)) as pieces:
            for start, piece in pieces:
                low, high = start, start + next(iter(piece.values())).row_count
                places = None
                if rows is not None:
                    slots = np.flatnonzero((rows >= low) & (rows < high))
                    places = rows[slots] - start
                    if not len(slots):
                        continue
                    low, high = slots[0], slots[-1] + 1
                first_row = self.catalog.starts[group] + start
                for field, array in zip(self._fields, arrays, strict=True):
                    if places is None or len(places) == high - low:
                        self._store(field, piece, first_row, places, array[low:high])
                    else:
                        self._store(field, piece, first_row, places, some := array[slots])
                        array[slots] = some
        return target

    def check_fits(self, spec: PyTree) -> None:
        """Raises if metadata shows that an integer would not fit the types of `spec`."""
        if self._dropped:  # It may be in one of the dropped rows.
            return
        for field, wanted in zip(self._fields, jax.tree.leaves(spec), strict=True):
            for column in () if field.is_mask else field.columns:
                for values in self.catalog.extremes(column.leaf):
                    narrow(
                        column.name, exactly(column.name, values, field.spec.dtype), wanted.dtype
                    )

    def _named(self, name: str) -> PyTree:
        path, leaves = self.catalog.find(name)
        columns = {leaf.path[len(path) :]: self._column(leaf) for leaf in leaves}
        return columns[()] if () in columns else _nested(columns)

    def _all_columns(self) -> PyTree:
        columns, left_out = {}, []
        for leaf in self.catalog.leaves.values():
            if leaf.hidden:
                continue
            if leaf.kind is Kind.TEXT and not leaf.problem:
                left_out.append(f"{leaf.name!r} holds text. Name it in fields= to get codes")
                continue
            entry = self.catalog.entry(leaf)
            if entry.by_default or leaf.conflict:
                columns[leaf.path] = self._column(leaf, entry)
            else:
                left_out.append(f"{leaf.name!r} {entry.problem}")
        listing = "".join(f"\n  {line}." for line in left_out)
        if not columns:
            raise ValueError(f"{self.catalog.name} has no column of numbers.{listing}")
        if left_out:
            warnings.warn(
                f"these columns of {self.catalog.name} are left out. To be rid of this warning, "
                f"name the columns that you want in fields=.{listing}",
                stacklevel=5,  # The caller of `from_table` or `from_parquet`.
            )
        return _nested(columns)

    def _column(self, leaf: Leaf, entry: Entry | None = None) -> _Column:
        if leaf.path not in self._columns:
            name, entry = self.catalog.label(leaf), entry or self.catalog.entry(leaf)
            if entry.spec is None:
                raise ValueError(f"{name} {entry.problem}.")
            self._columns[leaf.path] = _Column(leaf, name, entry.spec)
        return self._columns[leaf.path]

    def _real_value(self, column: _Column) -> np.ndarray:
        """A column's first row that is complete and finite, or else its first value."""
        first = None
        for first_row, flat in self.catalog.each_piece(column.leaf):
            values = column.values(flat)
            if len(values):
                first = values[0].copy() if first is None else first
                rows, present = self._spread(column, flat, first_row, 0)
                real = np.isfinite(rows) if present is None else np.isfinite(rows) & present
                complete = real.reshape(len(rows), -1).all(axis=1)
                if complete.any():
                    return rows[complete.argmax()].copy()
        if first is None:
            raise ValueError(
                f"{column.name} has no value that could stand where one is missing. Leave it out "
                "with fields=."
            )
        return first

    def _kept(self, group: int) -> np.ndarray:
        """The numbers within a group of the rows that are not dropped."""
        count = self.catalog.starts[group + 1] - self.catalog.starts[group]
        if group not in self._dropped:
            return np.arange(count)
        return np.flatnonzero(np.unpackbits(self._dropped[group], count=count) == 0)

    def _spread(
        self, column: _Column, flat: Flattened, first_row: int, fill: Any
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """All rows of a piece and, if it has nulls, which of their values are present."""
        shape = column.spec.shape
        try:
            self.catalog.check_shape(flat, shape, first_row)
        except UnevenError as error:
            raise ValueError(f"{column.name} {error}.") from None
        values = column.values(flat)
        if not flat.nulls:
            return values.reshape(flat.row_count, *shape), None
        present = flat.present(shape)
        rows = np.full(present.shape, fill, column.spec.dtype)
        rows[present] = exactly(column.name, values, column.spec.dtype)
        return rows, present

    def _store(
        self,
        field: _Field,
        piece: Mapping[Path, Flattened],
        first_row: int,
        places: np.ndarray | None,
        target: np.ndarray,
    ) -> None:
        """Writes those of a field's columns that a piece has into its rows, `target`."""

        def values(column: _Column) -> np.ndarray:
            rows, present = self._dense(column, piece[column.leaf.path], first_row, places)
            if field.is_mask:
                return np.broadcast_to(True, rows.shape) if present is None else present
            return exactly(column.name, rows, field.spec.dtype)

        def sort_of(column: _Column) -> tuple[bool, Any]:
            flat = piece.get(column.leaf.path)
            return flat is not None, flat and not field.is_mask and flat.plain_type

        if not field.is_matrix:
            if field.columns[0].leaf.path in piece:
                target[...] = values(field.columns[0])
            return
        end = 0
        for (is_there, plain_type), neighbours in itertools.groupby(field.columns, sort_of):
            run = list(neighbours)
            start, end = end, end + sum(column.spec.size for column in run)
            if plain_type:
                rows = side_by_side([piece[column.leaf.path].values for column in run])
                with contextlib.suppress(ValueError):  # Below, the error names its column.
                    rows = rows if places is None else rows[places]
                    target[:, start:end] = exactly("", rows, field.spec.dtype)
                    continue
            if is_there:
                lines = np.empty((end - start, len(target) + STAGGER), target.dtype)[
                    :, : len(target)
                ]
                parts = [values(x).reshape(len(target), x.spec.size).T for x in run]
                target[:, start:end] = np.concatenate(parts, out=lines).T

    def _dense(
        self, column: _Column, flat: Flattened, first_row: int, places: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """`_spread` for the rows at `places`, which may hold nulls only if there is a fill."""
        fill = 0 if column.fill is None else column.fill
        rows, present = self._spread(column, flat, first_row, fill)
        if places is not None:
            rows, present = rows[places], None if present is None else present[places]
        if column.fill is None and present is not None and not present.all():
            self.catalog.check_present(column.leaf)
            raise OSError(
                f"{column.name} has missing values that its metadata denies, at or after "
                f"{self.catalog.place(first_row)}. Write the file again."
            )
        return rows, present


def _as_field(node: _Column | Matrix) -> _Field:
    if isinstance(node, _Column):
        return _Field((node,), node.spec)
    for part in node.parts:
        if not isinstance(part, _Column):
            refuse_whole(jax.tree.leaves(part)[0].name)
        if part.leaf.kind is Kind.TEXT:
            refuse_codes(part.name)
    width = matrix_width([x.name for x in node.parts], [x.spec.shape for x in node.parts])
    return _Field(node.parts, jax.ShapeDtypeStruct((width,), node.dtype), is_matrix=True)


def _nested(columns: Mapping[Path, _Column]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for (*structs, name), column in columns.items():
        branch = tree
        for struct in structs:
            branch = branch.setdefault(struct, {})
        branch[name] = column
    return tree


def _with_masks(tree: PyTree) -> PyTree:
    """Every field gets one, so that a row's structure does not depend on where the nulls are."""
    if isinstance(tree, _Field):
        raise ValueError(
            "missing='mask' adds a field '<name>_mask' beside each field, so each needs a name. "
            "Give fields= as a list or a dict."
        )
    if isinstance(tree, tuple):
        return jax.tree.map(_with_masks, tree, is_leaf=lambda node: node is not tree)
    masked = {}
    for name, field in tree.items():
        masked[name] = field if isinstance(field, _Field) else _with_masks(field)
        if isinstance(field, _Field):
            if f"{name}_mask" in tree:
                raise ValueError(
                    f"missing='mask' makes a field '{name}_mask', but there is one of that name. "
                    "Leave it out, or rename it with a dict in fields=."
                )
            spec = jax.ShapeDtypeStruct(field.spec.shape, np.bool_)
            masked[f"{name}_mask"] = dataclasses.replace(field, spec=spec, is_mask=True)
    return masked
