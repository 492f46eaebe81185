"""A field whose rows differ in length: stored end to end, and padded a batch at a time."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.base.masks import with_masks
from jax_sgmc_data.base.padding import length_mask
from jax_sgmc_data.sources.arrays import ArrayColumn, as_numpy, take_rows
from jax_sgmc_data.sources.choice import Given, Ragged, is_ragged
from jax_sgmc_data.sources.columns import Column, Member
from jax_sgmc_data.sources.files import File
from jax_sgmc_data.sources.legends import Legend
from jax_sgmc_data.sources.runs import Runs


class RaggedColumn(Member):
    """Row `i` is `counts[i]` of the `values`, from `starts[i]` on.

    Padding repeats a row's last entry. An empty row has none, and repeats the value at its start.

    Attributes:
        mask: The column that says which entries of a row are real.
    """

    storage: Runs

    def __init__(
        self, name: str, starts: np.ndarray, counts: np.ndarray, values: Column, width: int
    ) -> None:
        self.name, self.length = name, len(counts)
        if not values.length:
            values = ArrayColumn(name, np.zeros((1, *values.spec.shape), values.spec.dtype))
        self.values, self.counts = values, counts
        self.storage = Runs(starts, np.maximum(counts, 1), (values,))
        self.spec = jax.ShapeDtypeStruct((width, *values.spec.shape), values.spec.dtype)
        self.legend = dataclasses.replace(values.legend, headings=(), is_sparse=False)
        self.read_by, self.may_refuse = values.read_by, values.may_refuse
        self.holds_integers = values.holds_integers
        self.chunk_rows = self.storage.chunk_rows
        self.mask = _Mask(f"the mask of {name}", counts, width)

    def extract(self, rows: Any) -> np.ndarray:
        counts, values = rows
        places = np.minimum(np.arange(self.spec.shape[0]), counts[:, None] - 1)
        places += (np.cumsum(counts) - counts)[:, None]
        return take_rows(values, places.ravel()).reshape(len(counts), *self.spec.shape)

    def is_cheap_to_scan(self) -> bool:
        return False  # Padded, it could be any number of times as large as it is stored.

    def check_fits(self, dtype: np.dtype) -> None:
        self.values.check_fits(dtype)

    def files(self) -> list[File]:
        return self.values.files()

    def witness(self) -> Any:
        witness = self.values.witness()
        return None if witness is None else [witness, self.counts]

    def close(self) -> None:
        self.values.close()


class _Mask(Column):
    def __init__(self, name: str, counts: np.ndarray, width: int) -> None:
        self.name, self.length, self._counts = name, len(counts), counts
        self.spec = jax.ShapeDtypeStruct((width,), bool)

    def take(self, indices: np.ndarray) -> np.ndarray:
        return length_mask(self._counts[indices], self.spec.shape[0])

    def witness(self) -> np.ndarray:
        return self._counts


def with_ragged_columns(trees: list[PyTree]) -> list[PyTree]:
    """The columns of some files, in which each `Ragged` of columns has become a field and a mask.

    A field gets one width in all the files.
    """

    def columns(*nodes: Any) -> tuple[Any, ...]:
        if not isinstance(nodes[0], Ragged):
            return nodes
        nodes = tuple(map(_with_columns, nodes))
        counts = [_checked_counts(node) for node in nodes]
        widths = (width_for(x.values.name, n, x.pad_to) for x, n in zip(nodes, counts, strict=True))
        width = max(widths)
        return tuple(
            RaggedColumn(x.values.name, starts_of(n), n, x.values, width)
            for x, n in zip(nodes, counts, strict=True)
        )

    found = [jax.tree.flatten(x, is_leaf=is_ragged) for x in trees]
    if not any(map(is_ragged, found[0][0])):
        return trees
    by_file = zip(*map(columns, *(nodes for nodes, _ in found)), strict=True)
    return [with_ragged_masks(jax.tree.unflatten(found[0][1], own)) for own in by_file]


def with_ragged_masks(tree: PyTree) -> PyTree:
    """A pytree of columns, with a mask beside each ragged one."""
    for number, column in enumerate(jax.tree.leaves(tree)):
        if isinstance(column, RaggedColumn):
            mark_as_ragged(column, column.mask, number)
    return with_masks(tree, lambda x: x.mask if isinstance(x, RaggedColumn) else None, "ragged")


def mark_as_ragged(column: Column, mask: Column, number: int) -> None:
    """Ties a padded column to its mask, by a `number` that no other pair of the table has."""
    column.legend = dataclasses.replace(column.legend, ragged=(number, 0))
    mask.legend = Legend(ragged=(number, 1))


def starts_of(counts: np.ndarray) -> np.ndarray:
    """Those of rows that lie end to end. An empty row starts at the first value."""
    return np.where(counts > 0, np.cumsum(counts, dtype=np.int64) - counts, 0)


def width_for(name: str, counts: np.ndarray, pad_to: int | None) -> int:
    """How long the rows come."""
    longest = int(counts.max(initial=1))
    if pad_to is not None and longest > pad_to:
        raise ValueError(
            f"{name} has {longest} entries in row {counts.argmax()}, but pad_to is {pad_to}. Raise "
            "pad_to, or leave it out."
        )
    return pad_to or whole_number(f"the length of the longest row of {name}", longest)


def _with_columns(node: Ragged) -> Ragged:
    """With a column for each array that was given among names."""
    values, lengths = (
        ArrayColumn(name, as_numpy(name, x.array)) if isinstance(x, Given) else x
        for name, x in (("a ragged field", node.values), ("its lengths", node.lengths))
    )
    return Ragged(values, lengths, node.pad_to)


def _checked_counts(node: Ragged) -> np.ndarray:
    values, lengths = node.values, node.lengths
    if not isinstance(values, Column) or not isinstance(lengths, Column | None):
        raise ValueError("ragged takes one array of values, and one of lengths, but got several.")
    if lengths is None:
        raise ValueError(
            f"{values.name} is one array, and no list column, so ragged needs the length of each "
            "row, as in ragged(values, lengths)."
        )
    if lengths.spec.shape or (lengths.spec.dtype.kind not in "iu" and lengths.length):
        raise ValueError(
            f"the lengths of {values.name} must be one integer for each row, but have the type "
            f"{lengths.spec.dtype} and the shape {(lengths.length, *lengths.spec.shape)}."
        )
    counts = lengths.take(np.arange(lengths.length)).astype(np.int64)
    lengths.close()
    if counts.min(initial=0) < 0:
        raise ValueError(f"row {counts.argmin()} of {values.name} has the length {counts.min()}.")
    if counts.sum() != values.length:
        raise ValueError(
            f"the lengths add up to {counts.sum()}, but {values.name} has {values.length} entries. "
            "Give each row's own length. If you have offsets, pass np.diff(offsets)."
        )
    return counts
