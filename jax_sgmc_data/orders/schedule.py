"""An order applied to a row count and a batch size: the cursor, and the batch at a cursor.

A key is `uint32[..., 2]`. A cursor is `uint32[..., 3]`: the high and low word of the epoch, and
the position within it, in rows. Leading axes broadcast.

A schedule whose `width` is less than its batch size draws only that many slots of each batch. Its
cursors then carry the first of those slots as a fourth word.
"""

from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import numpy as np

from jax_sgmc_data.base.frozen import Frozen
from jax_sgmc_data.orders import words
from jax_sgmc_data.orders.hashing import Domain, fold, in_domain
from jax_sgmc_data.orders.key import Key
from jax_sgmc_data.orders.words import Pair, Word, namespace, pack, unpack, word

if TYPE_CHECKING:
    from jax_sgmc_data.orders.order import Order

ROW_LIMIT = 2**31


class Draw(NamedTuple):
    """The rows of a batch, before they are read."""

    row: Any
    mask: Any
    weight: Any


def check_remainder(remainder: str) -> str:
    """Returns `remainder` if it is one of the three."""
    if remainder not in ("carry", "pad", "drop"):
        raise ValueError(f"remainder must be 'carry', 'pad' or 'drop', but is {remainder!r}.")
    return str(remainder)


def check_length(name: str, length: int, row_count: int) -> None:
    """Refuses an order whose `name` do not have one entry a row."""
    if length != row_count:
        raise ValueError(
            f"the order has {length} {name}, but the data has {row_count} rows. Give one for each "
            "row of the data that the loader gets, after any split or selection."
        )


def whole_batches(steps: int, batch_size: int) -> int:
    """The length of an epoch of `steps` batches, or of as many as a cursor can count."""
    return min(steps, ROW_LIMIT // batch_size) * batch_size


def epoch_key(key: Word, epoch: Pair) -> Key:
    """The key from which an order makes one epoch of one chain."""
    high, low = unpack(key)
    return Key(*fold(in_domain((high, low), Domain.ORDER), *epoch))


class Schedule(Frozen):
    """Cuts an order's epochs into batches. Orders with other weights override `draw`."""

    _dynamic: ClassVar[tuple[str, ...]] = ("order",)
    parts = 1
    """Into how many parts the rows are split, each with its own slots of every batch."""

    def __init__(
        self, order: "Order", row_count: int, batch_size: int, epoch_length: int | None = None
    ) -> None:
        self.order = order
        self.remainder = check_remainder(order.remainder)
        self.row_count = row_count
        self.batch_size = self.width = batch_size
        self.epoch_length = epoch_length or row_count
        self.weight_dtype = jax.dtypes.canonicalize_dtype(np.float64)
        if batch_size > self.epoch_length and self.remainder != "pad" and not order._repeats_rows:
            raise ValueError(
                f"{order!r} cannot fill a batch of {batch_size} from {row_count} rows. Use a "
                "smaller batch_size, remainder='pad' or Replacement()."
            )

    def __str__(self) -> str:
        return repr(self.order)

    @property
    def most_steps(self) -> int:
        """The most batches that `advance` can take at once."""
        return ROW_LIMIT // self.batch_size

    @property
    def last_start(self) -> int:
        """The last position of an epoch at which a batch can start."""
        return self.epoch_length - (self.batch_size if self.remainder == "drop" else 1)

    @property
    def steps_per_epoch(self) -> int:
        return self.last_start // self.batch_size + 1

    def in_row_order(self, order: "Order") -> "Schedule":
        """The schedule of a full pass in `order` that fills the same slots as this one."""
        return order._schedule(self.row_count, self.batch_size)._with(width=self.width)

    def stored(self, row: Word, cursor: Word) -> Word:
        """Where `row` lies among the rows of the device that draws at `cursor`."""
        return row

    def pads(self, position: Any = 0) -> bool:
        """Whether a chain that stands at `position` can meet a batch with padding."""
        left = self.epoch_length - np.asarray(position, np.int64)
        return self.remainder == "pad" and bool(np.any(left % self.batch_size))

    def split(self, cursor: Word) -> tuple[Pair, Word]:
        """The epoch and the position of a cursor."""
        high, low, position = unpack(cursor)[:3]
        # A state from a larger dataset must not lead outside this one.
        return (high, low), namespace(cursor).minimum(position, word(self.last_start))

    def split_steps(self, cursor: Word) -> tuple[Pair, Word]:
        """The epoch of a cursor, and the number of whole batches before it in that epoch."""
        epoch, position = self.split(cursor)
        return epoch, position // word(self.batch_size)

    def advance(self, cursor: Word, steps: Word | int = 1) -> Word:
        """The cursor `steps` batches on, up to `most_steps`."""
        epoch, position = self.split(cursor)
        single = isinstance(steps, int) and steps == 1 and self.batch_size <= self.epoch_length
        steps, size = word(steps), word(self.batch_size)
        ahead = position + steps * size
        xp = namespace(ahead)
        if single:  # Without a division, XLA needs one kernel for this, not three.
            laps = word(ahead > word(self.last_start))
            carried = ahead - word(self.epoch_length) if self.remainder == "carry" else word(0)
            position = xp.where(laps, carried, ahead)
        elif self.remainder == "carry":
            laps, position = divmod(ahead, word(self.epoch_length))
        else:
            # After a change of batch size the current epoch is off the grid of the later ones.
            left = (word(self.last_start) - position) // size + 1
            laps, step = divmod(steps - left, word(self.steps_per_epoch))
            laps = xp.where(steps < left, word(0), laps + 1)
            position = xp.where(steps < left, ahead, step * size)
        return pack([*words.add(epoch, laps), position, *unpack(cursor)[3:]])

    def starts(self, cursor: Word, steps: int) -> Word:
        """The cursors of the next `steps` batches, on a new axis before the last."""
        offsets = np.arange(steps, dtype=np.uint32).reshape((1,) * (cursor.ndim - 1) + (-1, 1))
        return self.advance(cursor[..., None, :], offsets)

    def block(self, key: Word, cursor: Word, steps: int) -> Draw:
        """The next `steps` batches, on a new axis before the batch axis."""
        return self.draw(key[..., None, :], self.starts(cursor, steps))

    def seek(self, step: Any) -> Word:
        """The cursor after `step` batches: a Python int, or integers with a last axis of one."""
        size, length = self.batch_size, self.epoch_length
        carry = self.remainder == "carry"
        if isinstance(step, int):
            epoch, rest = (
                divmod(step * size, length) if carry else divmod(step, self.steps_per_epoch)
            )
            cursor = [word(epoch >> 32), word(epoch), word(rest if carry else rest * size)]
            return np.array(cursor)
        wide = np.uint64 if step.dtype.itemsize == 8 else np.uint32
        periods, rest = divmod(step.astype(wide), wide(length if carry else self.steps_per_epoch))
        high, low, rest = word(periods >> 16 >> 16), word(periods), word(rest)
        if not carry:
            return pack([high, low, rest * word(size)])
        # Every `length` steps are exactly `size` epochs.
        whole, part = divmod(size, length)
        laps, position = words.multiply_divide(rest, part, length, (part << 32) // length)
        epochs = (high * word(size) + words.multiply_high(low, word(size)), low * word(size))
        return pack([*words.add(epochs, laps + rest * word(whole)), position])

    def offsets(self, cursor: Word) -> Word:
        """`range(width)`, shaped to broadcast against the words of `cursor`."""
        offsets = namespace(cursor).arange(self.width, dtype=np.uint32)
        return offsets.reshape((1,) * (cursor.ndim - 1) + (-1,))

    def slots(self, cursor: Word) -> Word:
        """The numbers, within the whole batch, of the slots to draw."""
        offsets = self.offsets(cursor)
        return offsets if self.width == self.batch_size else offsets + cursor[..., 3:]

    def locate(self, cursor: Word) -> tuple[Pair, Word]:
        """The epoch and position of each slot. Padding wraps to the start of its own epoch."""
        epoch, start = self.split(cursor)
        position = start + self.slots(cursor)
        if isinstance(position, np.ndarray) and position.max() < self.epoch_length:
            return epoch, position  # Saves hashing the same epoch for every slot.
        length = word(self.epoch_length)
        if self.batch_size <= self.epoch_length:  # A division could become a kernel of its own.
            laps = word(position >= length)
            position = position - laps * length
        else:
            laps, position = divmod(position, length)
        if isinstance(laps, np.ndarray) and np.array_equal(laps[..., 0], laps[..., -1]):
            laps = laps[..., :1]  # Likewise for a slice, which seldom holds the end of an epoch.
        return words.add(epoch, laps) if self.remainder == "carry" else epoch, position

    def draw(self, key: Word, cursor: Word) -> Draw:
        """The batch at `cursor`."""
        epoch, position = self.locate(cursor)
        row = self.order.rows(epoch_key(key, epoch), position, self.row_count)
        return self.weigh_equally(row, cursor)

    def weigh_equally(self, row: Word, cursor: Word) -> Draw:
        """Masks the slots past a padded epoch's end, and shares the row count among the others."""
        xp = namespace(cursor)
        if self.remainder != "pad":
            weight = xp.full(row.shape, self.row_count / self.batch_size, self.weight_dtype)
            return Draw(row, xp.ones(row.shape, bool), weight)
        valid = xp.minimum(word(self.epoch_length) - self.split(cursor)[1], word(self.batch_size))
        mask = self.slots(cursor) < valid
        real = self.weight_dtype.type
        weight = real(self.row_count) / valid.astype(real)
        # A device need not round a division as NumPy does, so the usual counts get constants.
        for count in (self.batch_size, self.epoch_length % self.batch_size or self.batch_size):
            weight = xp.where(valid == word(count), real(self.row_count) / real(count), weight)
        return Draw(row, mask, xp.where(mask, weight, 0))
