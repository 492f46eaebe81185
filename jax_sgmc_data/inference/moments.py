"""The mean and standard deviation of each field, in one pass.

Subtracting the squared mean from the mean square loses every digit when the mean is large. So this
works on differences from the first row, in float64. It finds the spread of each piece of rows
around that piece's own mean, and merges pieces by the pairwise update of Chan, Golub and LeVeque.
"""

import math
import warnings

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree, field_path
from jax_sgmc_data.sources.source import Table, sweep
from jax_sgmc_data.transforms.segments import Segment

# How many values are widened to float64 at once. A whole slab of bytes would grow eightfold.
_PIECE_VALUES = 2**20


def moments(table: Table) -> tuple[PyTree, PyTree]:
    """The body of `Dataset.moments`."""
    if not len(table):
        raise ValueError("the data has 0 rows, so it has no mean. moments needs at least one.")
    if any(map(_is_segment, jax.tree.leaves(table.spec, is_leaf=_is_segment))):
        warnings.warn(
            "these rows are Segments, so moments counts their padding as data, and gives each "
            "place in a segment its own result. Call it before group_by or segments.",
            stacklevel=3,
        )
    fields, masked = None, set()
    for _, rows in sweep(table, table.spec):
        if fields is None:
            fields = jax.tree.map(_Running, rows)
        jax.tree.map(_Running.add, fields, rows)
        masked |= _with_masked_values(rows)
    if masked:
        warnings.warn(
            f"the fields {sorted(masked)} hold values that only fill gaps, as their '<name>_mask' "
            "shows, and moments counts those as data. Leave out such rows with filter, or weigh by "
            "the mask in sum_all.",
            stacklevel=3,
        )
    return jax.tree.map(_Running.mean, fields), jax.tree.map(_Running.std, fields)


def _is_segment(node: PyTree) -> bool:
    return isinstance(node, Segment)


def _with_masked_values(rows: PyTree) -> set[str]:
    """The names of the fields whose `<name>_mask` is false somewhere in `rows`."""
    fields = {field_path(path): x for path, x in jax.tree.leaves_with_path(rows)}
    masks = {name: fields[f"{name}_mask"] for name in fields if f"{name}_mask" in fields}
    return {name for name, mask in masks.items() if mask.dtype == bool and not mask.all()}


class _Running:
    """The moments of one field so far, measured from an origin near its values."""

    def __init__(self, rows: np.ndarray) -> None:
        first = rows[:1].copy()
        first[~np.isfinite(first)] = 0  # Or an infinite mean would come out as NaN.
        self._origin = first
        self._wide = np.dtype(np.complex128 if rows.dtype.kind == "c" else np.float64)
        self._count = 0
        self._sum = np.zeros(rows.shape[1:], self._wide)
        # The root of the summed squared deviations. The sum itself could overflow.
        self._spread = np.zeros(rows.shape[1:])

    def add(self, rows: np.ndarray) -> None:
        length = max(1, _PIECE_VALUES // max(1, self._origin.size))
        with np.errstate(invalid="ignore"):  # An infinite value has a NaN deviation.
            for start in range(0, len(rows), length):
                self._merge(self._from_origin(rows[start : start + length]))

    def mean(self) -> np.ndarray:
        return np.asarray(self._origin.astype(self._wide)[0] + self._sum / self._count)

    def std(self) -> np.ndarray:
        # `hypot` lets an infinity hide a NaN.
        return np.where(np.isfinite(self._sum), self._spread / math.sqrt(self._count), np.nan)

    def _from_origin(self, rows: np.ndarray) -> np.ndarray:
        origin = self._origin
        if rows.dtype.kind in "iu" and rows.dtype.itemsize == 8:
            # float64 rounds such integers, and their difference can wrap. Their halves do neither.
            high = (rows >> 32).astype(float) - (origin >> 32).astype(float)
            low = (rows & 0xFFFFFFFF).astype(float) - (origin & 0xFFFFFFFF).astype(float)
            return high * 2**32 + low
        return rows.astype(self._wide) - origin.astype(self._wide)

    def _merge(self, values: np.ndarray) -> None:
        count, total = len(values), values.sum(axis=0)
        spread = _norm(np.abs(values - total / count))
        if self._count:
            gap = np.abs(total / count - self._sum / self._count)
            spread = np.hypot(spread, gap * math.sqrt(self._count * count / (self._count + count)))
        self._spread = np.hypot(self._spread, spread)
        self._sum += total
        self._count += count


def _norm(sizes: np.ndarray) -> np.ndarray:
    """The Euclidean norm along axis 0, scaled so that no square overflows. Overwrites `sizes`."""
    largest = sizes.max(axis=0)
    sizes /= np.where(largest > 0, largest, 1)
    return largest * np.sqrt(np.square(sizes, out=sizes).sum(axis=0))
