"""Importance sampling, through an alias table in exact integers.

Each row has a bucket of 2**32 units. The units below the bucket's threshold draw that row, and
the others draw its alias. Only integer arithmetic and correctly rounded float operations build a
table, so the same weights give the same table on every platform.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from jax_sgmc_data.base.arguments import proportions
from jax_sgmc_data.orders.hashing import fold
from jax_sgmc_data.orders.keys import epoch_key
from jax_sgmc_data.orders.order import BuiltIn, Identity, Order, table_identity
from jax_sgmc_data.orders.schedule import Draw, Position, Schedule, check_length
from jax_sgmc_data.orders.words import Word, computed_once, look_up, namespace, scale, word

_BUCKET = 2**32


class _Aliased(Schedule):
    """Draws a bucket of the alias table, and then one of the bucket's two rows."""

    _dynamic = ("order", "weights")
    repeats_rows = True

    def __init__(self, order: "Weighted", row_count: int, batch_size: int) -> None:
        super().__init__(order, row_count, batch_size)
        check_length("weights", len(self._table), row_count)
        # From the table and not from the user's weights, so that its rounding causes no bias.
        units = _units(np.asarray(self._table))
        weights = row_count * _BUCKET / batch_size / np.maximum(units, 1)
        self.weights = weights.astype(self.weight_dtype)

    def chances(self) -> np.ndarray:
        return 1 / np.asarray(self.weights, np.float32)

    @property
    def _table(self) -> Word:
        return self.order._alias_table  # type: ignore[attr-defined]  # noqa: SLF001

    def draw(self, at: Position) -> Draw:
        epoch, position = self.locate(at)
        stream = epoch_key(at.key, epoch)
        bucket = scale(fold(stream, 0, position), word(self.row_count))
        unit = fold(stream, 1, position)[0]
        # Two gathers of one word fuse into the kernel around them. One gather of two does not.
        table = self._table.reshape(-1)
        threshold, other = look_up(table, 2 * bucket), look_up(table, 2 * bucket + 1)
        xp = namespace(other)
        row = computed_once(xp.where(unit < threshold, bucket, other), self.row_count)
        return Draw(row, xp.ones(row.shape, bool), look_up(self.weights, row))


class Weighted(BuiltIn):
    """Draws rows independently, in proportion to `weights`. An epoch is as many draws as rows.

    `info.weight` undoes the preference: it is one over the row's expected count in a batch. It
    uses the rounded probabilities that rows are drawn with, so rounding adds no bias.

    Args:
        weights: One number a row, on any scale. A row of weight 0 is never drawn, and so is left
            out of every estimate. Any other row can be drawn, however small its weight.

    >>> loader = jsd.DeviceLoader(np.arange(3), batch_size=100, order=jsd.Weighted([0, 1, 4]))
    >>> _, (batch, info) = loader.get_batch(loader.init_state(0), information=True)
    >>> sorted({(int(row), round(float(w), 4)) for row, w in zip(batch, info.weight)})
    [(1, 0.05), (2, 0.0125)]
    """

    _schedule_type = _Aliased

    def __init__(self, weights: Any) -> None:
        self._alias_table = alias_table(proportions("weights", weights, zero=True))

    def __identity__(self) -> Identity:
        return "Weighted", "", *table_identity(self._alias_table)

    def __leaves_out_rows__(self, row_count: int, batch_size: int) -> bool:
        return not _units(self._alias_table).all()

    def __parts__(self, row_count: int, parts: Iterable[np.ndarray]) -> Iterable[Order]:
        check_length("weights", len(self._alias_table), row_count)
        units = _units(self._alias_table)
        return (Weighted(units[rows]) for rows in parts)

    def __repr__(self) -> str:
        return f"Weighted(<{len(self._alias_table)} weights>)"


def alias_table(weights: np.ndarray) -> np.ndarray:
    """The threshold and the alias of each bucket, as `uint32[rows, 2]`."""
    surplus = _apportion(weights) - _BUCKET
    light, heavy = np.flatnonzero(surplus < 0), np.flatnonzero(surplus > 0)
    table = np.zeros((len(weights), 2), np.uint32)
    table[:, 1] = np.arange(len(weights))
    # Lay the light rows' gaps end to end, and the heavy rows' surpluses beside them. A gap is
    # filled, all of it, by the heavy row beside its start.
    gaps = np.concatenate([[0], np.cumsum(-surplus[light])])
    surpluses = np.cumsum(surplus[heavy])
    table[light, 0] = _BUCKET + surplus[light]
    table[light, 1] = heavy[np.searchsorted(surpluses, gaps[:-1], side="right")]
    # What a heavy row gave beyond its surplus leaves a gap of its own, which the next one fills.
    overdrawn = gaps[np.searchsorted(gaps, surpluses)] - surpluses
    short = np.flatnonzero(overdrawn)
    table[heavy[short], 0] = _BUCKET - overdrawn[short]
    table[heavy[short], 1] = heavy[short + 1]
    return table


def _units(table: np.ndarray) -> np.ndarray:
    """How many of a table's units draw each row."""
    total = table[:, 0].astype(np.int64)
    np.add.at(total, table[:, 1], _BUCKET - total)
    return total


def _apportion(weights: np.ndarray) -> np.ndarray:
    """Shares out all units in proportion to `weights`, with at least one for a positive weight."""
    total = len(weights) * _BUCKET
    scaled = weights / weights.max()
    # The rounding of np.sum depends on how it groups the terms, which NumPy does not promise.
    scaled *= total / math.fsum(scaled.data)
    counts = np.maximum(np.rint(scaled).astype(np.int64), weights > 0)
    # Large rows absorb what rounding left over, each in proportion, so that none notices.
    large = np.flatnonzero(counts >= _BUCKET // 2)
    running = np.cumsum(counts[large])
    absorbed = np.rint(running / running[-1] * (total - int(counts.sum()))).astype(np.int64)
    counts[large] += np.diff(absorbed, prepend=0)
    return counts
