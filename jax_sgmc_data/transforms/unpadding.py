"""Takes a table apart into the entries of its ragged fields, and its other fields.

Packs and the device need only real entries. Views pass their choice of rows on to the stored runs.
Where that cannot be, as after a host map, the entries are cut from padded rows.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree, field_path
from jax_sgmc_data.base.masks import masks_of
from jax_sgmc_data.base.padding import length_mask
from jax_sgmc_data.sources.columns import Columns
from jax_sgmc_data.sources.concatenated import Concatenated
from jax_sgmc_data.sources.legends import Legends, as_tree
from jax_sgmc_data.sources.ragged import RaggedColumn
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.source import Derived, Table, slabs, sweep
from jax_sgmc_data.transforms.host_maps import HostCast
from jax_sgmc_data.transforms.views import Selection, rows_at


class Unpadded(NamedTuple):
    """A ragged field. Row `i` has `counts[i]` of the `entries`, from `starts[i]` on.

    The entry at the start of an empty row is what that row is padded with.
    """

    starts: np.ndarray
    counts: np.ndarray
    entries: Table


def ragged_fields(spec: PyTree, legends: Legends) -> dict[int, int]:
    """For the number of each field that is stored ragged, that of its mask."""
    marks = [legend.ragged or () for legend in jax.tree.leaves(as_tree(legends, spec))]
    pairs = masks_of(spec).items()
    return {
        n: mask for n, mask in pairs if marks[n][-1:] == (0,) and marks[mask] == (*marks[n][:-1], 1)
    }


def other_fields(table: Table, ragged: Mapping[int, int]) -> tuple[list[int], Table | None]:
    """The numbers of the fields that are neither `ragged` nor their masks, and a tuple of those."""
    count = len(jax.tree.leaves(table.spec))
    numbers = [n for n in range(count) if n not in ragged and n not in ragged.values()]
    return numbers, _some_fields(table, numbers) if numbers else None


def unpadded(table: Table, number: int, mask: int) -> Unpadded:
    """The field with this `number`, whose `mask` is true for the first entries of each row."""
    # Rows that a view leaves out should cost no host map, and may have any mask.
    if isinstance(table, Selection) and _is_marked(table, number):
        starts, counts, entries = unpadded(table.base, number, mask)
        rows = rows_at(table.rows, np.arange(len(table)))
        return Unpadded(starts[rows], counts[rows], entries)
    if isinstance(table, Concatenated):
        return end_to_end([unpadded(part, number, mask) for part in table.parts])
    if isinstance(table, HostCast):
        inner = unpadded(table.base, number, mask)
        dtype = jax.tree.leaves(table.spec)[number].dtype
        return inner._replace(entries=HostCast(inner.entries, dtype))
    if isinstance(table, Columns):
        column, flags = (jax.tree.leaves(table.tree)[n] for n in (number, mask))
        if isinstance(column, RaggedColumn) and column.mask is flags:
            return Unpadded(column.storage.starts, column.counts, Columns(column.values))
    entries = _PaddedEntries(table, number)
    starts = np.arange(len(table), dtype=np.int64) * entries.width
    return Unpadded(starts, _counts(table, mask), entries)


def end_to_end(parts: Sequence[Unpadded]) -> Unpadded:
    """The rows of all `parts`."""
    firsts = np.cumsum([0, *(len(part.entries) for part in parts)])
    return Unpadded(
        np.concatenate([first + part.starts for first, part in zip(firsts, parts, strict=False)]),
        np.concatenate([part.counts for part in parts]),
        Concatenated([part.entries for part in parts]) if len(parts) > 1 else parts[0].entries,
    )


def _is_marked(table: Table, number: int) -> bool:
    return number in ragged_fields(table.spec, table.legends)


def _some_fields(table: Table, numbers: Sequence[int]) -> Table:
    if isinstance(table, Selection):
        return Selection(_some_fields(table.base, numbers), table.rows, "")
    if isinstance(table, Concatenated):
        return Concatenated([_some_fields(part, numbers) for part in table.parts])
    if isinstance(table, HostCast):
        dtypes = tuple(x.dtype for x in _picked(table.spec, numbers))
        return HostCast(_some_fields(table.base, numbers), dtypes)
    if isinstance(table, Columns):
        return Columns(_picked(table.tree, numbers))
    return _SomeFields(table, numbers)


def _picked(tree: PyTree, numbers: Sequence[int]) -> tuple[Any, ...]:
    leaves = jax.tree.leaves(tree)
    return tuple(leaves[number] for number in numbers)


class _SomeFields(Derived):
    def __init__(self, table: Table, numbers: Sequence[int]) -> None:
        super().__init__([table.only(set(numbers))])
        self.spec, self.legends, self._numbers = _picked(table.spec, numbers), {}, numbers

    def read_as(self, indices: np.ndarray, spec: PyTree, reading: Reading) -> PyTree:
        fields, structure = jax.tree.flatten(self.base.spec)
        for number, field in zip(self._numbers, spec, strict=True):
            fields[number] = field
        rows = self.base.read_as(indices, jax.tree.unflatten(structure, fields), reading)
        return _picked(rows, self._numbers)


class _PaddedEntries(Derived):
    """Every place of a padded field, row after row."""

    def __init__(self, table: Table, number: int) -> None:
        super().__init__([_SomeFields(table, [number])])
        (field,) = self.base.spec
        self.width, self.chunk_rows, self.is_in_order = field.shape[0], None, True
        self.spec = jax.ShapeDtypeStruct(field.shape[1:], field.dtype)

    def __len__(self) -> int:
        return len(self.base) * self.width

    def widest_row(self) -> int:
        return -(-self.base.widest_row() // self.width)

    def read_as(self, indices: np.ndarray, spec: PyTree, reading: Reading) -> PyTree:
        found = np.empty((len(indices), *spec.shape), spec.dtype)
        wanted = (jax.ShapeDtypeStruct((self.width, *spec.shape), spec.dtype),)
        for rows, places in self._slabs(indices // self.width):
            (padded,) = self.base.read_as(rows, wanted, reading)
            row, place = np.divmod(indices[places], self.width)
            found[places] = padded[np.searchsorted(rows, row), place]
        return found

    def _slabs(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """As many distinct `rows` as may be padded at once, with the places that ask for them."""
        order = np.argsort(rows, kind="stable")
        distinct, firsts = np.unique(rows[order], return_index=True)
        firsts = np.append(firsts, len(rows))
        for some in slabs(len(distinct), self.base.widest_row(), None):
            yield distinct[some], order[firsts[some[0]] : firsts[some[-1] + 1]]


def _counts(table: Table, mask: int) -> np.ndarray:
    masks, counts = _SomeFields(table, [mask]), np.zeros(len(table), np.int64)
    for rows, (flags,) in sweep(masks, masks.spec):
        counts[rows] = flags.sum(axis=1)
        if len(odd := np.argwhere(flags != length_mask(counts[rows], flags.shape[1]))):
            name = field_path(jax.tree.leaves_with_path(table.spec)[mask][0])
            raise ValueError(
                f"{name!r} has a gap in row {rows[odd[0, 0]]}, but the real entries of a ragged "
                "field must come first in their row. Pad on the right, or leave it out of sizes."
            )
    return counts
