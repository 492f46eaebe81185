"""Whether a result depends on the values that `missing="mask"` put in the place of nulls.

A map can rename a field or drop its mask, after which nothing shows which values were missing. So
the result is worked out again with other values in their place.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree, narrow_all
from jax_sgmc_data.base.masks import masks_of, spread_over
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.source import Derived, Table

T = TypeVar("T")


def depends_on_fills(table: Table, compute: Callable[[Table], T], result: T) -> bool:
    """Whether `result`, which is `compute(table)`, used a fill that a map let pass for data."""
    if not (table.has_fills and table.is_mapped):
        return False
    for pick in (np.min, np.max):
        pairs = zip(*map(jax.tree.leaves, (result, compute(_refilled(table, pick)))), strict=True)
        if not all(np.array_equal(x, y, equal_nan=True) for x, y in pairs):
            return True
    return False


def _refilled(table: Table, pick: Callable[[np.ndarray], np.ndarray]) -> Table:
    if not table.has_fills:
        return table
    if isinstance(table, Derived):
        return table.over([_refilled(part, pick) for part in table.parts])
    return _Refilled(table, pick)


class _Refilled(Derived):
    """Each fill becomes another real value of its field, which any map can take."""

    def __init__(self, table: Table, pick: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__([table])
        self.spec, self._pick = table.spec, pick

    def only(self, fields: object) -> Table:
        return self  # It needs the masks too.

    def read_as(self, indices: np.ndarray, spec: PyTree, reading: Reading) -> PyTree:
        fields, structure = jax.tree.flatten(self.base.read_as(indices, self.spec, reading))
        for number, mask in masks_of(self.spec).items():
            values = fields[number]
            if (is_real := spread_over(fields[mask], values)).any():
                fields[number] = np.where(is_real, values, self._pick(values[is_real]))
        return narrow_all(jax.tree.unflatten(structure, fields), spec)
