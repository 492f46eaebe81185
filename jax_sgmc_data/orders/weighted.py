"""Importance sampling."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jax_sgmc_data.orders import alias
from jax_sgmc_data.orders.hashing import fold
from jax_sgmc_data.orders.order import Order
from jax_sgmc_data.orders.proportions import proportions
from jax_sgmc_data.orders.schedule import Draw, Schedule, check_length, epoch_key
from jax_sgmc_data.orders.words import Word, look_up, namespace, scale, settle, word


class Weighted(Order):
    """Draws rows independently, in proportion to `weights`. An epoch is as many draws as rows.

    `info.weight` undoes the preference: it is one over the row's expected count in a batch.

    Args:
        weights: One number a row, on any scale. A row of weight 0 is never drawn, and so is left
            out of every estimate. Any other row can be drawn, however small its weight.

    >>> loader = jsd.DeviceLoader(np.arange(3), batch_size=100, order=jsd.Weighted([0, 1, 4]))
    >>> _, (batch, info) = loader.get_batch(loader.init_state(0), information=True)
    >>> sorted({(int(row), round(float(w), 4)) for row, w in zip(batch, info.weight)})
    [(1, 0.05), (2, 0.0125)]
    """

    _repeats_rows = True

    def __init__(self, weights: Any) -> None:
        self._table = alias.alias_table(proportions("weights", weights, zero=True))

    def _schedule(self, row_count: int, batch_size: int) -> Schedule:
        check_length("weights", len(self._table), row_count)
        return _Aliased(self, row_count, batch_size)

    def _for_parts(self, row_count: int, parts: Iterable[np.ndarray]) -> Iterable[Order]:
        check_length("weights", len(self._table), row_count)
        units = alias.units(self._table)
        return (Weighted(units[rows]) for rows in parts)

    def __repr__(self) -> str:
        return f"Weighted(<{len(self._table)} weights>)"


class _Aliased(Schedule):
    _dynamic = ("order", "weights")
    order: Weighted

    def __init__(self, order: Weighted, row_count: int, batch_size: int) -> None:
        super().__init__(order, row_count, batch_size)
        # From the table and not from the user's weights, so that its rounding causes no bias.
        units = alias.units(np.asarray(order._table))
        weights = row_count * alias.BUCKET / batch_size / np.maximum(units, 1)
        self.weights = weights.astype(self.weight_dtype)

    def draw(self, key: Word, cursor: Word) -> Draw:
        epoch, position = self.locate(cursor)
        stream = epoch_key(key, epoch)
        bucket = scale(fold(stream, 0, position), word(self.row_count))
        unit = fold(stream, 1, position)[0]
        # Two gathers of one word fuse into the kernel around them. One gather of two does not.
        table = self.order._table.reshape(-1)
        threshold, other = look_up(table, 2 * bucket), look_up(table, 2 * bucket + 1)
        xp = namespace(other)
        row = settle(xp.where(unit < threshold, bucket, other), self.row_count)
        return Draw(row, xp.ones(row.shape, bool), look_up(self.weights, row))
