"""An order applied to a row count and a batch size: where a chain stands, and the batch there.

Everything here takes words of NumPy or JAX. Leading axes broadcast, so one call can serve many
chains and many steps.
"""

from typing import Any, NamedTuple, Protocol, Self

import jax
import numpy as np

from jax_sgmc_data.base.frozen import Frozen, replaced
from jax_sgmc_data.orders import words
from jax_sgmc_data.orders.hashing import Domain, fold, in_domain
from jax_sgmc_data.orders.keys import Key, Seeds, epoch_key
from jax_sgmc_data.orders.words import Pair, Word, namespace, pack, unpack, word

ROW_LIMIT = 2**31


class Cursor(NamedTuple):
    """How far a chain has come. States and checkpoints hold it packed, as `uint32[..., 3]`."""

    epoch: Pair
    position: Word
    """The rows of the epoch that lie behind."""

    @classmethod
    def unpack(cls, words: Word) -> "Cursor":
        high, low, position = unpack(words)
        return cls((high, low), position)

    def pack(self) -> Word:
        return pack([*self.epoch, self.position])


class Position(NamedTuple):
    """All that decides a batch, or a slice of one.

    Attributes:
        key: The chain's two words.
        cursor: A packed `Cursor`.
        first_slot: One word: where in the batch the slice starts, if a schedule draws only a slice.
    """

    key: Word
    cursor: Word
    first_slot: Word = None

    @classmethod
    def unpack(cls, words: Word) -> "Position":
        return cls(words[..., :2], words[..., 2:5], words[..., 5:6])

    def pack(self) -> Word:
        """The position as `POSITION_WORDS` words."""
        xp = namespace(*self)
        first_slot = (
            xp.zeros_like(self.key[..., :1]) if self.first_slot is None else self.first_slot
        )
        return xp.concatenate([self.key, self.cursor, first_slot], axis=-1)


POSITION_WORDS = 6


class Draw(NamedTuple):
    """The rows of a batch, before they are read."""

    row: Any
    mask: Any
    weight: Any


class RowRule(Protocol):
    """What a schedule needs of an order."""

    @property
    def remainder(self) -> str: ...

    def rows(self, key: Key, position: Word, row_count: int) -> Word: ...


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


class Schedule(Frozen):
    """Cuts an order's epochs into batches. Orders with weights of their own override `draw`.

    Attributes:
        width: How many slots of each batch it draws: all, unless it is `narrowed`.
        epoch_length: The positions in an epoch.
        parts: Into how many parts the rows are split, each with its own slots of every batch.
        any_batch_size: Whether a checkpoint from another batch size goes on at the same row.
        repeats_rows: Whether a batch may hold more rows than the dataset.
        pads_within_epoch: Whether there can be padding in more than an epoch's first or last batch.
    """

    _dynamic: tuple[str, ...] = ("order",)
    parts = 1
    any_batch_size = True
    repeats_rows = False
    pads_within_epoch = False

    def __init__(
        self, order: RowRule, row_count: int, batch_size: int, epoch_length: int | None = None
    ) -> None:
        self.order = order
        self.remainder = check_remainder(order.remainder)
        self.row_count = row_count
        self.batch_size = self.width = batch_size
        self.epoch_length = epoch_length or row_count
        self.weight_dtype = jax.dtypes.canonicalize_dtype(np.float64)
        if batch_size > self.epoch_length and self.remainder != "pad" and not self.repeats_rows:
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

    @property
    def equal_weight(self) -> float | None:
        """The weight of every row of every batch, if that is known to be the same."""
        is_equal = type(self).draw is Schedule.draw and self.remainder != "pad"
        return self.row_count / self.batch_size if is_equal else None

    def chances(self) -> np.ndarray | None:
        """If the order was made from weights, a number for each row that is in proportion."""
        return None

    def own_rows(self) -> str | None:
        """If the user wrote the order, a digest of its rows, which an edit would change."""
        return None

    def narrowed(self, width: int) -> Self:
        """The schedule of `width` slots of each batch, from a position's `first_slot` on."""
        return self if width == self.width else replaced(self, width=width)

    def stored(self, row: Word, at: Position) -> Word:
        """Where `row` lies among the rows of the device that draws `at` this position."""
        return row

    def pads(self, position: Any = 0) -> bool:
        """Whether a chain that stands at `position` can meet a batch with padding."""
        left = self.epoch_length - np.asarray(position, np.int64)
        return self.remainder == "pad" and bool(np.any(left % self.batch_size))

    def split(self, cursor: Word) -> Cursor:
        """A packed cursor's parts."""
        epoch, position = Cursor.unpack(cursor)
        # A state from a larger dataset may stand outside this one. It gets a last, full batch.
        xp = namespace(cursor)
        if self.remainder != "pad":
            return Cursor(epoch, xp.minimum(position, word(self.last_start)))
        last_full = word(max(0, self.epoch_length - self.batch_size))
        return Cursor(epoch, xp.where(position > word(self.last_start), last_full, position))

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
            # After a change of batch size, the batches of the current epoch start at other
            # positions than those of the later ones.
            left = (word(self.last_start) - position) // size + 1
            laps, step = divmod(steps - left, word(self.steps_per_epoch))
            laps = xp.where(steps < left, word(0), laps + 1)
            position = xp.where(steps < left, ahead, step * size)
        return Cursor(words.add(epoch, laps), position).pack()

    def starts(self, at: Position, steps: int) -> Position:
        """The positions of the next `steps` batches, on a new axis before the last."""
        at = jax.tree.map(lambda words: words[..., None, :], at)
        offsets = np.arange(steps, dtype=np.uint32).reshape((1,) * (at.cursor.ndim - 2) + (-1, 1))
        return self.after(at, offsets)

    def after(self, at: Position, steps: Word | int = 1) -> Position:
        """The position `steps` batches on."""
        return at._replace(cursor=self.advance(at.cursor, steps))

    def block(self, at: Position, steps: int) -> Draw:
        """The next `steps` batches, on a new axis before the batch axis."""
        return self.draw(self.starts(at, steps))

    def seek(self, step: Any) -> Word:
        """The cursor after `step` batches: a Python int, or integers with a last axis of one."""
        size, length = self.batch_size, self.epoch_length
        carry = self.remainder == "carry"
        if isinstance(step, int):
            epoch, rest = (
                divmod(step * size, length) if carry else divmod(step, self.steps_per_epoch)
            )
            return np.array([word(epoch >> 32), word(epoch), word(rest if carry else rest * size)])
        wide = np.uint64 if step.dtype.itemsize == 8 else np.uint32
        periods, rest = divmod(step.astype(wide), wide(length if carry else self.steps_per_epoch))
        high, low, rest = word(periods >> 16 >> 16), word(periods), word(rest)
        if not carry:
            return Cursor((high, low), rest * word(size)).pack()
        # Every `length` steps are exactly `size` epochs.
        whole, part = divmod(size, length)
        laps, position = words.multiply_divide(rest, part, length, (part << 32) // length)
        epochs = (high * word(size) + words.multiply_high(low, word(size)), low * word(size))
        return Cursor(words.add(epochs, laps + rest * word(whole)), position).pack()

    def offsets(self, cursor: Word) -> Word:
        """`range(width)`, shaped to broadcast against the words of `cursor`."""
        offsets = namespace(cursor).arange(self.width, dtype=np.uint32)
        return offsets.reshape((1,) * (cursor.ndim - 1) + (-1,))

    def slots(self, at: Position) -> Word:
        """The numbers, within the whole batch, of the slots to draw."""
        offsets = self.offsets(at.cursor)
        return offsets if self.width == self.batch_size else offsets + at.first_slot

    def locate(self, at: Position) -> tuple[Pair, Word]:
        """The epoch and position of each slot. Padding wraps to the start of its own epoch."""
        epoch, start = self.split(at.cursor)
        position = start + self.slots(at)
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

    def draw(self, at: Position) -> Draw:
        """The batch at a position."""
        epoch, position = self.locate(at)
        key = Key(*map(words.without_repeats, epoch_key(at.key, epoch)))
        return self.weigh_equally(self.order.rows(key, position, self.row_count), at)

    def seeds(self, at: Position, domain: Domain) -> Seeds:
        """For random maps: each slot's seeds, from its chain, epoch and position."""
        epoch, position = self.locate(at)
        high, low = unpack(at.key)
        pair = fold(fold(in_domain((high, low), domain), *epoch), 0, position)
        return Seeds(namespace(*pair).stack(pair, axis=-1))

    def weigh_equally(self, row: Word, at: Position) -> Draw:
        """Masks the slots past a padded epoch's end, and shares the row count among the others."""
        xp = namespace(at.cursor)
        if self.remainder != "pad":
            weight = xp.full(row.shape, self.row_count / self.batch_size, self.weight_dtype)
            return Draw(row, xp.ones(row.shape, bool), weight)
        left = word(self.epoch_length) - self.split(at.cursor).position
        valid = xp.minimum(left, word(self.batch_size))
        mask = self.slots(at) < valid
        real = self.weight_dtype.type
        weight = real(self.row_count) / valid.astype(real)
        # A device need not round a division as NumPy does, so the usual counts get constants.
        for count in (self.batch_size, self.epoch_length % self.batch_size or self.batch_size):
            weight = xp.where(valid == word(count), real(self.row_count) / real(count), weight)
        return Draw(row, mask, xp.where(mask, weight, 0))
