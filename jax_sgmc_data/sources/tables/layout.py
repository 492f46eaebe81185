"""The rows that `fields` and `missing` make of a table's columns."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base import fingerprints
from jax_sgmc_data.base.arguments import one_of
from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.base.masks import with_masks
from jax_sgmc_data.sources.arrow import (
    STAGGER,
    Flattened,
    as_integers_if_whole,
    side_by_side,
    to_numbers,
)
from jax_sgmc_data.sources.catalog.entries import Entry
from jax_sgmc_data.sources.catalog.selection import select
from jax_sgmc_data.sources.choice import (
    Matrix,
    Ragged,
    exactly,
    is_ragged,
    matrix_width,
    ragged_among,
    refuse_codes,
    refuse_whole,
)
from jax_sgmc_data.sources.columns import Column, Columns
from jax_sgmc_data.sources.legends import PLAIN, Legend, as_tree, by_path, joint_units
from jax_sgmc_data.sources.ragged import RaggedColumn, starts_of, width_for, with_ragged_masks
from jax_sgmc_data.sources.tables.catalog import ColumnCatalog, UnevenError
from jax_sgmc_data.sources.tables.labels import to_codes
from jax_sgmc_data.sources.tables.lists import ListEntries
from jax_sgmc_data.sources.tables.schema import Kind, Leaf, Path


@dataclasses.dataclass
class _Column:
    """A leaf that is loaded.

    Attributes:
        name: How errors refer to it.
        codes: For text, the code of each label.
        fill: A real row or value, to stand where one is null.
        integer: If its floats stand for integers, one of those that float32 cannot hold.
    """

    leaf: Leaf
    name: str
    spec: jax.ShapeDtypeStruct
    codes: dict[Any, int] | None = None
    fill: Any = None
    integer: int | None = None

    @property
    def holds_integers(self) -> bool:
        return self.integer is not None or self.leaf.is_widened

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
        spec: One row, with None in the place of each ragged field.
        has_lists: Whether there is such a field.
        starts: The first row of each group, and then the number of rows, without dropped ones.
        labels: Those of each leaf of text.
        integers: For each field, its `Column.holds_integers`.
        legends: As for a `Table`.
        gaps: Likewise.
        fingerprint: As for a `Table`. Dropped rows make it that of a `select` of the others.
    """

    def __init__(self, catalog: ColumnCatalog, fields: Any, missing: str) -> None:
        self.catalog = catalog
        self._missing = one_of("missing", missing, "error", "drop", "mask")
        self._columns: dict[Path, _Column] = {}
        self._chosen = select(catalog, fields)
        lists = [self._list_leaf(node) for node in ragged_among(self._chosen)]
        plain = jax.tree.map(
            lambda node: None if isinstance(node, Ragged) else node,
            self._chosen,
            is_leaf=is_ragged,
        )
        chosen = jax.tree.map(self._column, plain)
        tree = jax.tree.map(_as_field, chosen, is_leaf=lambda node: isinstance(node, Matrix))
        # All get a mask, so that a row's structure does not depend on the nulls.
        if missing == "mask":
            tree = with_masks(tree, _mask_of, "missing='mask'")
        self._fields: list[_Field] = jax.tree.leaves(tree)
        self._leaves = [column.leaf for column in self._columns.values()]
        self.spec = jax.tree.map(lambda field: field.spec, tree)

        if missing == "error":
            for leaf in self._leaves:
                if (catalog.nulls(leaf) > 0).any():
                    catalog.check_present(leaf)
        texts = [leaf for leaf in self._leaves if leaf.kind is Kind.TEXT]
        labels = catalog.labels(texts)
        self.labels = {leaf: labels[leaf.path] for leaf in texts}
        for leaf, names in self.labels.items():
            self._columns[leaf.path].codes = {name: code for code, name in enumerate(names)}
        self.legends = by_path(jax.tree.map(self._legend, tree))
        for column in self._columns.values():
            if missing != "error" and catalog.nulls(column.leaf).any() and catalog.groups:
                column.integer = self._large_integer(column)
                column.fill = self._real_value(column) if missing == "mask" else None
        self.integers = [
            not (x.is_mask or x.is_matrix) and x.columns[0].holds_integers for x in self._fields
        ]
        self.has_fills = any(column.fill is not None for column in self._columns.values())

        for leaf in lists if missing != "drop" else ():
            catalog.check_present(leaf, may_mask=False)
        self._dropped = {}
        if missing == "drop":
            self._dropped = catalog.null_rows([*self._leaves, *lists], catalog.groups)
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
        self.has_lists = bool(lists)
        self.check_fits(self.spec)

    def table_of(
        self, columns: Sequence[Column], stored: Callable[[ListEntries], Column]
    ) -> Columns:
        """The whole table, from a column for each field of `spec`.

        `stored` makes a column of the entries of a ragged field.
        """
        legends = jax.tree.leaves(as_tree(self.legends, self.spec))
        for column, legend, is_whole in zip(columns, legends, self.integers, strict=True):
            column.legend, column.holds_integers = legend, is_whole

        def filled(chosen: Any, made: Any) -> Any:
            if isinstance(chosen, dict):  # What was made may also hold masks.
                return made | {name: filled(x, made[name]) for name, x in chosen.items()}
            if isinstance(chosen, Ragged):
                return self._ragged_column(chosen, stored)
            if isinstance(chosen, tuple):
                return getattr(chosen, "_make", tuple)(map(filled, chosen, made))
            return made

        tree = filled(self._chosen, jax.tree.unflatten(jax.tree.structure(self.spec), columns))
        table = Columns(with_ragged_masks(tree) if self.has_lists else tree, self.fingerprint)
        table.known_gaps, table.has_fills = self.gaps, self.has_fills
        return table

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
        for field, wanted in zip(self._fields, jax.tree.leaves(spec), strict=True):
            for column in () if field.is_mask else field.columns:
                if column.integer is not None:
                    exactly(column.name, np.array([column.integer]), wanted.dtype)
                # With dropped rows, it may be in one of those.
                for values in () if self._dropped else self.catalog.extremes(column.leaf):
                    exactly(column.name, values, field.spec.dtype)
                    exactly(column.name, values, wanted.dtype)

    def _list_leaf(self, node: Ragged) -> Leaf:
        if node.lengths is not None or not (
            isinstance(node.values, Entry) and node.values.place.shape
        ):
            raise ValueError(
                "in a table, ragged takes the name of one column of lists, and no lengths. For "
                "flat values, pass arrays to from_arrays, or use group_by."
            )
        return node.values.place

    def _ragged_column(self, node: Ragged, stored: Callable[[ListEntries], Column]) -> Column:
        entries = ListEntries(self.catalog, node.values.place)
        values, starts, counts = stored(entries), starts_of(entries.counts), entries.counts
        values.legend = entries.legend
        if self._dropped:
            kept = [self.catalog.starts[group] + self._kept(group) for group in self.catalog.groups]
            starts, counts = (x[np.concatenate(kept)] for x in (starts, counts))
            if counts.any():  # An empty row must not be padded from a dropped one.
                starts[counts == 0] = starts[counts.argmax()]
        width = width_for(entries.name, counts, node.pad_to)
        return RaggedColumn(entries.name, starts, counts, values, width)

    def _column(self, entry: Entry) -> _Column:
        return self._columns.setdefault(
            entry.place.path, _Column(entry.place, entry.label, entry.spec)
        )

    def _legend(self, field: _Field) -> Legend:
        leaves = [] if field.is_mask else [column.leaf for column in field.columns]
        return (
            Legend(self.labels.get(leaves[0]), units=joint_units([x.units for x in leaves]))
            if leaves
            else PLAIN
        )

    def _large_integer(self, column: _Column) -> int | None:
        """An integer that float32 would round, where pandas made floats because of nulls."""
        found, has_nulls = None, False
        for _, flat in (
            self.catalog.each_piece(column.leaf) if column.leaf.stored_as == "double" else ()
        ):
            values = column.values(flat)
            has_nulls |= bool(flat.nulls)
            if (values != np.round(values)).any() or (np.abs(values) >= 2**63).any():
                return None
            found = next(map(int, values[values.astype(np.float32) != values]), found)
        return found if has_nulls else None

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


def _mask_of(field: _Field) -> _Field:
    return dataclasses.replace(
        field, spec=jax.ShapeDtypeStruct(field.spec.shape, np.bool_), is_mask=True
    )
