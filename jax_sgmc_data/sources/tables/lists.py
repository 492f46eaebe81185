"""A table's list columns as ragged fields."""

import contextlib

import jax
import numpy as np

from jax_sgmc_data.sources.arrow import Flattened, as_integers_if_whole, to_numbers
from jax_sgmc_data.sources.choice import exactly
from jax_sgmc_data.sources.legends import Legend
from jax_sgmc_data.sources.tables.catalog import ColumnCatalog, GroupChunks, side_by_side
from jax_sgmc_data.sources.tables.labels import to_codes
from jax_sgmc_data.sources.tables.schema import Kind, Leaf


class ListEntries(GroupChunks):
    """The entries of all lists of a leaf, end to end. A group's are a chunk.

    It reads the leaf once to learn the lengths. Rows that hold a null count as empty.

    Attributes:
        counts: The entries in each row of the catalogue.
        legend: What their numbers stand for.
    """

    def __init__(self, catalog: ColumnCatalog, leaf: Leaf) -> None:
        self.catalog, self._leaf = catalog, leaf
        self.name = catalog.label(leaf)
        self.counts = np.zeros(catalog.starts[-1], np.int64)
        self._shape: list[int | None] = [None, *leaf.shape[1:]]
        side_by_side(self._count, catalog.groups, catalog.threads)
        labels = catalog.labels([leaf])[leaf.path] if leaf.kind is Kind.TEXT else None
        self._codes = None if labels is None else {x: code for code, x in enumerate(labels)}
        self.legend = Legend(labels, units=leaf.units)
        spec = jax.ShapeDtypeStruct([size or 0 for size in self._shape[1:]], leaf.dtype)
        starts = np.append(0, np.cumsum(self.counts))[catalog.starts]
        super().__init__(catalog, self.name, spec, starts)

    def decode(self, chunk: int) -> np.ndarray:
        found = [np.zeros(0, self.spec.dtype)]
        with contextlib.closing(self.catalog.pieces(chunk, [self._leaf])) as pieces:
            for _, piece in pieces:
                flat = piece[self._leaf.path]
                if not len(flat.values):
                    continue
                if self._codes is not None:
                    values = to_codes(self.name, flat.values, self._codes)
                else:
                    values = to_numbers(as_integers_if_whole(flat.values))
                if flat.nulls:
                    values = values[~flat.null_rows()[flat.rows_of_values()]]
                found.append(exactly(self.name, values, self.spec.dtype))
        count = self.starts[chunk + 1] - self.starts[chunk]
        return np.concatenate(found).reshape(count, *self.spec.shape)

    def _count(self, group: int) -> None:
        for start, piece in self.catalog.pieces(group, [self._leaf]):
            flat, first = piece[self._leaf.path], self.catalog.starts[group] + start
            if flat.lengths:
                self._check_entries_alike(flat, first)
                counts = np.where(flat.null_rows(), 0, flat.lengths[0])
                self.counts[first : first + flat.row_count] = counts

    def _check_entries_alike(self, flat: Flattened, first_row: int) -> None:
        for axis, size in list(enumerate(flat.first_shape()))[1:]:
            if self._shape[axis] is None:
                self._shape[axis] = size
        if misfit := flat.misfit(self._shape):
            row, axis, length = misfit
            raise ValueError(
                f"{self.name} has an inner list of length {length} in "
                f"{self.catalog.place(first_row + row)}, but others of length "
                f"{self._shape[axis]}. Only a row's outermost list may be ragged."
            )
