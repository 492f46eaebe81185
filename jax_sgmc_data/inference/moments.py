"""The mean and standard deviation of each field, in one pass.

Subtracting the squared mean from the mean square loses every digit when the mean is large. So this
works on differences from the first row, in float64. It finds the spread of each piece of rows
around that piece's own mean, and merges pieces by the pairwise update of Chan, Golub and LeVeque.
"""

import functools

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.base.masks import masks_of, spread_over
from jax_sgmc_data.sources.source import Table, sweep
from jax_sgmc_data.transforms.fills import depends_on_fills
from jax_sgmc_data.transforms.packs import Pack
from jax_sgmc_data.transforms.segments import Segment

# How many values are widened to float64 at once. A whole slab of bytes would grow eightfold.
_PIECE_VALUES = 2**20


def moments(table: Table) -> tuple[PyTree, PyTree]:
    """The body of `Dataset.moments`."""
    if not len(table):
        raise ValueError("the data has 0 rows, so it has no mean. moments needs at least one.")
    if any(isinstance(x, Pack) for x in jax.tree.leaves(table.spec, lambda x: isinstance(x, Pack))):
        raise ValueError("moments would count the padding of packs as data. Call it before pack.")
    result = _moments(table)
    if depends_on_fills(table, _moments, result):
        raise ValueError(
            "a map has parted some missing values from their mask, so moments would count their "
            "fills as data. Keep '<name>_mask' beside each such field, or call moments first."
        )
    return result


def _moments(table: Table) -> tuple[PyTree, PyTree]:
    specs, structure = jax.tree.flatten(table.spec)
    masks = _masks_of_each(table.spec)
    running = [_Running(spec) for spec in specs]
    for _, rows in sweep(table, table.spec):
        fields = jax.tree.leaves(rows)
        for values, own, each in zip(fields, masks, running, strict=True):
            marks = [spread_over(fields[mask].astype(bool), values) for mask in own]
            each.add(values, functools.reduce(np.logical_and, marks) if marks else None)
    means, deviations = zip(*((each.mean(), each.std()) for each in running), strict=True)
    return jax.tree.unflatten(structure, means), jax.tree.unflatten(structure, deviations)


def _masks_of_each(spec: PyTree) -> list[list[int]]:
    """For each field, the numbers of the fields that say which of its values are real."""
    fields, structure = jax.tree.flatten(spec)
    by_name = masks_of(spec)
    masks = [[by_name[number]] if number in by_name else [] for number in range(len(fields))]

    def visit(numbers: PyTree) -> None:
        for node in jax.tree.leaves(numbers, is_leaf=lambda node: isinstance(node, Segment)):
            if isinstance(node, Segment):
                visit(node.rows)
                shape = fields[node.mask].shape
                for number in jax.tree.leaves(node.rows):
                    masks[number] += [node.mask] * (fields[number].shape[: len(shape)] == shape)

    visit(jax.tree.unflatten(structure, range(len(fields))))
    return masks


class _Running:
    """The moments of one field so far, measured from an origin near its values."""

    def __init__(self, spec: jax.ShapeDtypeStruct) -> None:
        self._origin = np.zeros((1, *spec.shape), spec.dtype)
        self._wide = np.dtype(np.complex128 if spec.dtype.kind == "c" else np.float64)
        self._count = np.zeros(spec.shape)
        self._sum = np.zeros(spec.shape, self._wide)
        # The root of the summed squared deviations. The sum itself could overflow.
        self._spread = np.zeros(spec.shape)

    def add(self, rows: np.ndarray, is_real: np.ndarray | None) -> None:
        if not self._count.all():  # The origin is the first real value.
            places = np.zeros((1,) * rows.ndim, int) if is_real is None else is_real.argmax(0)[None]
            first = np.take_along_axis(rows, places, 0)
            first[~np.isfinite(first)] = 0  # Or an infinite mean would come out as NaN.
            self._origin = np.where(self._count > 0, self._origin, first)
        length = max(1, _PIECE_VALUES // max(1, self._origin.size))
        with np.errstate(invalid="ignore"):  # An infinite value has a NaN deviation.
            for piece in (slice(start, start + length) for start in range(0, len(rows), length)):
                self._merge(
                    self._from_origin(rows[piece]), None if is_real is None else is_real[piece]
                )

    def mean(self) -> np.ndarray:
        mean = self._origin.astype(self._wide)[0] + self._sum / np.maximum(self._count, 1)
        return np.where(self._count > 0, mean, np.nan)

    def std(self) -> np.ndarray:
        # `hypot` lets an infinity hide a NaN.
        is_known = np.isfinite(self._sum) & (self._count > 0)
        return np.where(is_known, self._spread / np.sqrt(np.maximum(self._count, 1)), np.nan)

    def _from_origin(self, rows: np.ndarray) -> np.ndarray:
        origin = self._origin
        if rows.dtype.kind in "iu" and rows.dtype.itemsize == 8:
            # float64 rounds such integers, and their difference can wrap. Their halves do neither.
            high = (rows >> 32).astype(float) - (origin >> 32).astype(float)
            low = (rows & 0xFFFFFFFF).astype(float) - (origin & 0xFFFFFFFF).astype(float)
            return high * 2**32 + low
        return rows.astype(self._wide) - origin.astype(self._wide)

    def _merge(self, values: np.ndarray, is_real: np.ndarray | None) -> None:
        count = len(values) if is_real is None else is_real.sum(axis=0)
        total = values.sum(axis=0, where=True if is_real is None else is_real)
        mean = total / np.maximum(count, 1)
        deviations = np.abs(values - mean)
        spread = _norm(deviations if is_real is None else np.where(is_real, deviations, 0))
        gap = np.abs(mean - self._sum / np.maximum(self._count, 1))
        pairs = self._count * count / np.maximum(self._count + count, 1)
        self._spread = np.hypot(self._spread, np.hypot(spread, gap * np.sqrt(pairs)))
        self._sum += total
        self._count += count


def _norm(sizes: np.ndarray) -> np.ndarray:
    """The Euclidean norm along axis 0, scaled so that no square overflows. Overwrites `sizes`."""
    largest = sizes.max(axis=0)
    sizes /= np.where(largest > 0, largest, 1)
    return largest * np.sqrt(np.square(sizes, out=sizes).sum(axis=0))
