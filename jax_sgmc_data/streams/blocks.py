"""A stream's items as rows of one fixed spec, for a cache or for compiled code."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.fields import (
    PyTree,
    describe,
    map_fields,
    narrow,
    native,
    row_bytes,
    unsupported,
)
from jax_sgmc_data.streams.collating import collate

# Large enough to hide the cost of a callback or a write, small enough for the CPU's caches.
_BLOCK_BYTES = 2**22


class Rows:
    """Takes the first item at once, whose shapes and types all others must have.

    Attributes:
        spec: One row.
    """

    def __init__(self, name: str, items: Iterator[Any], can_start_again: bool = False) -> None:
        self.can_start_again = can_start_again
        first = list(itertools.islice(items, 1))
        if not first:
            raise ValueError(f"{name} has no items, but one is needed to learn the shapes.")
        self._name = name
        self._items: Iterator[Any] = itertools.chain(first, items)
        self.spec = map_fields(_spec_of, collate(first))
        if not jax.tree.leaves(self.spec):
            raise ValueError(f"the first item of {name} is {first[0]!r}, which has no fields.")

    def fitting(self, group: int, most: int) -> int:
        """How many groups of `group` rows make a block, up to `most`."""
        return max(1, min(most, _BLOCK_BYTES // max(1, group * row_bytes(self.spec))))

    def take(self, count: int) -> PyTree | None:
        """The next `count` rows, fewer at the end, and then None."""
        items = list(itertools.islice(self._items, count))
        if not items:
            return None
        advice = f"The items of {self._name} need one shape. Pad them with map(), or use pack()."
        try:
            rows = collate(items)
        except ValueError as error:
            raise ValueError(f"{str(error).partition('. ')[0]}. {advice}") from None
        found = map_fields(_spec_of, rows)
        if _shapes(found) != _shapes(self.spec):
            raise ValueError(
                f"an item is {describe(found)}, but the first was {describe(self.spec)}. {advice}"
            )
        return map_fields(
            lambda name, x, to: narrow(f"{name}, whose type the first item set,", x, to.dtype),
            rows,
            self.spec,
        )

    def peek(self, count: int) -> PyTree:
        """`take`, after which the same rows come again."""
        self._items, again = itertools.tee(self._items)
        rows, self._items = self.take(count), again
        return rows

    def blocks(self) -> Iterator[PyTree]:
        """All the rows that are left."""
        while (rows := self.take(self.fitting(1, 2**14))) is not None:
            yield rows


def _shapes(spec: PyTree) -> tuple[Any, ...]:
    fields, structure = jax.tree.flatten(spec)
    return structure, [field.shape for field in fields]


def _spec_of(name: str, rows: np.ndarray) -> jax.ShapeDtypeStruct:
    if kind := unsupported(rows.dtype):
        kind = "strings" if isinstance(next(rows.flat, None), str | bytes) else kind
        raise ValueError(f"{name} holds {kind}, which JAX cannot. Leave it out with map().")
    return jax.ShapeDtypeStruct(rows.shape[1:], native(rows.dtype))
