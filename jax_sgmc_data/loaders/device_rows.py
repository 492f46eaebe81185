"""The forms in which rows lie on the device. Each gives `take(row)` for an array of row numbers.

A view that would multiply the data, such as overlapping windows or a sparse matrix made dense,
keeps what it is made from and builds its rows when they are gathered. `upload.py` picks the forms.
"""

import abc
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.base.frozen import Frozen
from jax_sgmc_data.orders.schedule import Draw, Schedule
from jax_sgmc_data.orders.words import computed_once
from jax_sgmc_data.sources.arrays import CACHE_LINE
from jax_sgmc_data.transforms.segments import Cuts

# A table that is smaller than this mostly stays in a CPU's caches.
_LARGE_TABLE_BYTES = 2**25
# The rows of a gather that is larger than this push each other out of those caches.
_LARGE_GATHER_BYTES = 2**21
_ROWS_WORTH_ANOTHER_KERNEL = 256


class DeviceRows(Frozen, abc.ABC):
    """One field or several. A table on the device is a pytree of these."""

    @abc.abstractmethod
    def take(self, row: jax.Array) -> PyTree:
        """The rows with these valid numbers, whose axes lead the result's."""


def take(fields: PyTree, row: jax.Array) -> PyTree:
    """`take` for a pytree of `DeviceRows`."""
    return jax.tree.map(lambda x: x.take(row), fields, is_leaf=lambda x: isinstance(x, DeviceRows))


class Dense(DeviceRows):
    """An array whose rows of `shape` may lie flat.

    A TPU stores an array of images with its rows innermost, and would copy all of it to gather.
    """

    _dynamic = ("values",)

    def __init__(self, values: jax.Array, shape: tuple[int, ...]) -> None:
        self.values, self.shape = values, shape

    def take(self, row: jax.Array) -> jax.Array:
        values = self.values
        if _gains_by_touching(values, row):
            rows = lax.platform_dependent(values, row, cpu=_touch_and_gather, default=_gather)
        else:
            rows = _gather(values, row)
        return rows.reshape((*row.shape, *self.shape))


def _gather(values: jax.Array, row: jax.Array) -> jax.Array:
    return values[row]


def _gains_by_touching(values: jax.Array, row: jax.Array) -> bool:
    """Whether a CPU would mostly wait for these rows, and can hold them all once it has them."""
    size = math.prod(values.shape[1:]) * values.dtype.itemsize
    is_narrow = values.ndim == 2 and CACHE_LINE // 4 < size <= 8 * CACHE_LINE
    is_block = row.ndim > 1  # Its batches share the cost of the extra kernel.
    are_many = is_block or row.size >= _ROWS_WORTH_ANOTHER_KERNEL
    fit = row.size * size <= _LARGE_GATHER_BYTES
    return is_narrow and are_many and fit and values.nbytes >= _LARGE_TABLE_BYTES


def _touch_and_gather(values: jax.Array, row: jax.Array) -> jax.Array:
    """`values[row]`, which first asks for every cache line of the rows.

    On a CPU, XLA's copy of a row waits for memory before it starts the next. Reading one value from
    each line lets those waits overlap, which more than pays for the second pass.
    """
    width, per_line = values.shape[1], CACHE_LINE // values.dtype.itemsize
    columns = np.array([*range(0, width - 1, per_line), width - 1])
    touched = values[row[..., None], columns.reshape((1,) * row.ndim + (-1,))]
    # The count is at most `len(columns)`, so this is 0. XLA cannot tell, and keeps both passes.
    zero = touched.astype(bool).sum(axis=-1, dtype=row.dtype) // (len(columns) + 1)
    return values[row + zero]


class Sparse(DeviceRows):
    """A matrix whose rows are runs of `places` and `values`, none of more than `longest`."""

    _dynamic = ("starts", "counts", "places", "values")

    def __init__(self, starts: Any, counts: Any, entries: Any, width: int, longest: int) -> None:
        self.starts, self.counts, (self.places, self.values) = starts, counts, entries
        self.width, self.longest = width, longest

    def take(self, row: jax.Array) -> jax.Array:
        flat = row.reshape(-1, 1)
        dense = jnp.zeros((math.prod(row.shape), self.width), self.values.dtype)
        if self.longest:
            within = jnp.arange(self.longest, dtype=jnp.int32)[None]
            entry = self.starts[flat] + within
            # Past a row's last entry, a place outside the row makes the scatter drop the value.
            place = jnp.where(within < self.counts[flat], self.places[entry], self.width)
            target = dense.at[jnp.arange(len(dense))[:, None], place]
            add = target.max if dense.dtype == bool else target.add
            dense = add(self.values[entry], mode="drop")
        return dense.reshape((*row.shape, self.width))


class Padded(DeviceRows):
    """A ragged field, whose rows are runs of `values` as in `RaggedColumn`."""

    _dynamic = ("starts", "counts", "values")

    def __init__(self, starts: Any, counts: Any, values: Dense, width: int) -> None:
        self.starts, self.counts, self.values, self.width = starts, counts, values, width

    def take(self, row: jax.Array) -> jax.Array:
        within = jnp.minimum(_places(row, self.width), self.counts[row][..., None] - 1)
        return self.values.take(self.starts[row][..., None] + within)


class LengthMask(DeviceRows):
    """The mask of a ragged field."""

    _dynamic = ("counts",)

    def __init__(self, counts: jax.Array, width: int) -> None:
        self.counts, self.width = counts, width

    def take(self, row: jax.Array) -> jax.Array:
        return _places(row, self.width) < self.counts[row][..., None]


def _places(row: jax.Array, width: int) -> jax.Array:
    return jnp.arange(width, dtype=jnp.int32).reshape((1,) * row.ndim + (-1,))


class Chosen(DeviceRows):
    """The `rows` of other fields."""

    _dynamic = ("fields", "rows")

    def __init__(self, fields: PyTree, rows: jax.Array) -> None:
        self.fields, self.rows = fields, rows

    def take(self, row: jax.Array) -> PyTree:
        return take(self.fields, self.rows[row])


class Cut(DeviceRows):
    """Windows, segments or groups, which are cut from their elements when they are gathered."""

    _dynamic = ("elements", "cuts")

    def __init__(self, elements: PyTree, cuts: Cuts) -> None:
        self.elements, self.cuts = elements, cuts

    def take(self, row: jax.Array) -> PyTree:
        def elements_at(places: jax.Array) -> PyTree:
            rows = take(self.elements, places.ravel())
            return jax.tree.map(lambda x: x.reshape(*places.shape, *x.shape[1:]), rows)

        return self.cuts.take(row, elements_at)


def as_index(draw: Draw, schedule: Schedule) -> Draw:
    """`draw` with row numbers that are fit to gather several fields by."""
    return draw._replace(row=computed_once(draw.row, schedule.row_count).astype(jnp.int32))
