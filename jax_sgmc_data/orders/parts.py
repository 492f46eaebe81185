"""An order over rows that are split into parts, each of which fills its own slots of a batch.

The rows that it gives are part of the checkpoint format.
"""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.orders.hashing import Domain, fold, in_domain
from jax_sgmc_data.orders.order import Order
from jax_sgmc_data.orders.schedule import ROW_LIMIT, Cursor, Draw, Position, RowRule, Schedule
from jax_sgmc_data.orders.words import Pair, Word, namespace, pack, unpack, word


class Parts(Schedule):
    """Runs the order on each part, with a key of its own and all parts in step.

    Parts are consecutive rows. Those with one row less are filled up with padding. A cursor counts
    the positions of all parts together.

    `each` is the schedule of a part, whose arrays have one more leading axis, for the parts. To
    draw, take the entry of one part on that axis, and the `width` of one part.

    An order with an entry for each row has a method `__parts__(row_count, parts)`, which gives an
    order for the row numbers of each part.
    """

    _dynamic = ("each",)
    pads_within_epoch = True

    def __init__(self, order: Order, row_count: int, batch_size: int, parts: int) -> None:
        if row_count < parts:
            raise ValueError(
                f"{row_count} rows cannot be split into {parts} parts. Leave out split_rows."
            )
        self.row_count, self.parts = row_count, parts
        self._name = repr(order)
        self.batch_size = self.width = batch_size
        size, share = -(-row_count // parts), batch_size // parts
        orders: Iterable[Order] = [order]
        if hasattr(order, "__parts__"):
            orders = order.__parts__(row_count, map(self.rows_of, range(parts)))
        try:
            schedules = [part.schedule_for(size, share) for part in orders]
        except ValueError as error:
            raise ValueError(
                f"with split_rows, each of {parts} parts has {size} rows and gives {share} of "
                f"every batch. For a part, {error} If only some parts are at fault, shuffle the "
                "rows first."
            ) from error
        self.each = jax.tree.map(_stack, *schedules * (parts // len(schedules)))
        self.remainder, self.weight_dtype = self.each.remainder, self.each.weight_dtype
        self.any_batch_size = self.each.any_batch_size
        self.epoch_length = self.each.epoch_length * parts
        if self.epoch_length > ROW_LIMIT:
            raise ValueError(
                f"an epoch of {self} has {self.epoch_length} positions, but at most 2**31 can be "
                "counted. Use fewer rows or, with Poisson, a higher rate."
            )

    @property
    def order(self) -> RowRule:  # type: ignore[override]
        return self.each.order

    def __str__(self) -> str:
        return f"{self._name} in {self.parts} parts"

    def rows_of(self, part: int) -> np.ndarray:
        """The rows that a part holds, with the last one twice if it is short."""
        start, size = (int(x[0]) for x in self._bounds(np.array([part], np.uint32)))
        return start + np.minimum(np.arange(-(-self.row_count // self.parts)), size - 1)

    def pads(self, position: Any = 0) -> bool:
        return self.row_count % self.parts > 0 or self.each.pads(position // self.parts)

    def own_rows(self) -> str | None:
        return jax.tree.map(lambda x: x[0], self.each).own_rows()

    def stored(self, row: Word, at: Position) -> Word:
        start, _ = self._bounds(self._part(at))
        return row - start.astype(row.dtype)

    def place_in(self, part: Word, row: Word) -> tuple[Word, Word]:
        """Where `row` lies among the rows of a `part`, and whether it is one of them."""
        start, size = self._bounds(part)
        place = word(row) - start  # It wraps around for an earlier row.
        return namespace(place).minimum(place, size - 1), place < size

    def draw(self, at: Position) -> Draw:
        part = self._part(at)
        high, low = unpack(at.key)
        key = pack(fold(in_domain((high, low), Domain.PART), 0, part))
        epoch, position = self.split(at.cursor)
        cursor = Cursor(epoch, position // word(self.parts)).pack()
        schedule = jax.tree.map(lambda x: x[0], self.each)
        row, mask, weight = schedule.draw(Position(key, cursor))
        start, size = self._bounds(part)
        real = row < size
        return Draw(start + namespace(row).minimum(row, size - 1), mask & real, weight * real)

    def _part(self, at: Position) -> Word:
        return at.first_slot // word(self.each.batch_size)

    def _bounds(self, part: Word) -> Pair:
        """The first row of a part, and the number of its rows."""
        size, longer = map(word, divmod(self.row_count, self.parts))
        return part * size + namespace(part).minimum(part, longer), size + word(part < longer)


def _stack(*tables: np.ndarray) -> np.ndarray:
    """A table with an entry for each class is shorter in a part that lacks one."""
    shape = np.max([table.shape for table in tables], axis=0).astype(int)
    stacked = np.zeros((len(tables), *shape), tables[0].dtype)
    for part, table in enumerate(tables):
        stacked[part, ...][tuple(map(slice, table.shape))] = table
    return stacked
