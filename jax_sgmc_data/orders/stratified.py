"""Stratified sampling."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jax_sgmc_data.base.arguments import proportions
from jax_sgmc_data.base.grouping import group_rows
from jax_sgmc_data.base.warning import warn
from jax_sgmc_data.orders import words
from jax_sgmc_data.orders.hashing import fold
from jax_sgmc_data.orders.keys import epoch_key
from jax_sgmc_data.orders.order import BuiltIn, Identity, Order, table_identity
from jax_sgmc_data.orders.permutation import permute_any
from jax_sgmc_data.orders.schedule import Draw, Position, Schedule, check_length, whole_batches
from jax_sgmc_data.orders.words import Word, look_up, namespace, word

_NO_CLASS = 2**31
# A quota that is off by more than this factor is no longer a matter of rounding.
_FAR_OFF = 2


class _Slots(NamedTuple):
    """One entry for each slot of a batch, about the slot's class."""

    first: Word
    """Where the class starts among the members. It also names the class's stream."""
    size: Word
    quota: Word
    rank: Word
    """Which of the class's slots this is."""
    passes: Word
    """An epoch takes this many whole passes through the class, and `extra` more rows."""
    extra: Word
    ratio: Word
    """For `multiply_divide` by `extra` and `size`."""
    inverse: Word
    """The same for a factor of 1. A real division would split the step into more kernels."""


class _Streams(Schedule):
    """Each class is an endless stream of shuffled passes, of which a batch takes the next few."""

    _dynamic = ("order", "slot_table", "weights")
    any_batch_size = False

    def __init__(self, order: "Stratified", row_count: int, batch_size: int) -> None:
        members, sizes, shares = map(np.asarray, _tables(order))
        check_length("labels", len(members), row_count)
        if len(sizes) > batch_size:
            raise ValueError(
                f"labels have {len(sizes)} classes, but batch_size is {batch_size}. Every "
                "batch holds a row of each class, so use a larger batch or merge classes."
            )
        length = whole_batches(-(-row_count // batch_size), batch_size)
        super().__init__(order, row_count, batch_size, length)
        sizes = sizes.astype(np.int64)
        quotas = _apportion(shares, batch_size)
        if not np.array_equal(shares, sizes):  # The user gave them.
            _warn_of_other_shares(shares / shares.sum(dtype=float), quotas)
        owner, rank = _interleave(quotas)
        first, size, quota = (np.cumsum(sizes) - sizes)[owner], sizes[owner], quotas[owner]
        passes, extra = np.divmod(self.steps_per_epoch * quota, size)
        ratios = (extra << 32) // size, (2**32 - 1) // size
        self.slot_table = _Slots(*map(word, (first, size, quota, rank, passes, extra, *ratios)))
        self.weights = np.tile(size / quota, 2).astype(self.weight_dtype)

    def draw(self, at: Position) -> Draw:
        xp = namespace(*at)
        (era, epoch), step = self.split_steps(at.cursor)
        era, epoch = map(words.without_repeats, (era, epoch))
        slots, size = self.offsets(at.cursor), word(self.batch_size)
        # A random turn gives each slot each class in proportion, so any slice is unbiased too.
        turn = words.scale(fold(epoch_key(at.key, (era, word(_NO_CLASS))), epoch, step), size)
        if self.width == self.batch_size:
            turned = within = slots + turn
            slot = _Slots(*(column.reshape(slots.shape) for column in self.slot_table))
        else:  # Only the places that the slice lands on, each at its number modulo the width.
            start, width = (at.first_slot + turn) % size, word(self.width)
            shift = start % width
            turned, within = start + slots, shift + slots
            places = (turned - shift + word(slots < shift) * width) % size
            slot = _Slots(*(look_up(column, places) for column in self.slot_table))
        # The streams start afresh every 2**32 epochs, which keeps the count of passes in 64 bits.
        laps, position = words.multiply_divide(epoch, slot.extra, slot.size, slot.ratio)
        position = position + step * slot.quota + slot.rank
        more, position = words.multiply_divide(position, 1, slot.size, slot.inverse)
        passes = (words.multiply_high(epoch, slot.passes), epoch * slot.passes)
        passes = words.add(words.add(passes, laps), more)
        stream = fold(epoch_key(at.key, (era, slot.first)), *passes)
        member = words.computed_once(
            slot.first + permute_any(stream, position, slot.size), self.row_count
        )
        # Wrapping `within` instead of tiling would let XLA move all the above into this gather.
        member = xp.take_along_axis(xp.tile(member, 2), within, axis=-1)
        row = look_up(_tables(self.order)[0], member)
        return Draw(row, xp.ones(row.shape, bool), look_up(self.weights, turned))


class Stratified(BuiltIn):
    """Gives each class a fixed quota of every batch, and at least one row.

    Each class goes through its own rows in random order, and is reshuffled when they run out.
    `info.weight` is the size of the row's class over its quota. An epoch is as many batches as
    it would take to hold all rows.

    Args:
        labels: The class of each row: numbers, booleans or strings.
        shares: How to divide a batch, on any scale: a mapping from each label, or a sequence in
            the order of the sorted labels. By default, each class's share of the rows.

    >>> labels = np.array(["rare"] * 10 + ["common"] * 90)
    >>> order = jsd.Stratified(labels, shares={"rare": 1, "common": 1})
    >>> loader = jsd.DeviceLoader(np.arange(100), batch_size=4, order=order)
    >>> _, (batch, info) = loader.get_batch(loader.init_state(0), information=True)
    >>> sorted(zip(labels[batch].tolist(), info.weight.tolist()))
    [('common', 45.0), ('common', 45.0), ('rare', 5.0), ('rare', 5.0)]
    """

    _schedule_type = _Streams

    def __init__(self, labels: Any, shares: Any = None) -> None:
        groups = group_rows("labels", labels, "class")
        classes, sizes = groups.ids, groups.sizes
        members = np.arange(groups.bounds[-1]) if groups.members is None else groups.members
        self._members, self._sizes = word(members), word(sizes)
        self._shares = word(sizes if shares is None else _whole_shares(shares, classes.tolist()))

    def __identity__(self) -> Identity:
        return (
            "Stratified",
            "",
            *(part for table in _tables(self) for part in table_identity(table)),
        )

    def __parts__(self, row_count: int, parts: Iterable[np.ndarray]) -> Iterable[Order]:
        check_length("labels", len(self._members), row_count)
        labels = np.empty(len(self._members), np.uint32)
        labels[self._members] = np.repeat(np.arange(len(self._sizes)), self._sizes)
        by_size = np.array_equal(self._shares, self._sizes)
        return (
            Stratified(labels[rows], None if by_size else self._shares[np.unique(labels[rows])])
            for rows in parts
        )

    def __repr__(self) -> str:
        return f"Stratified(<{len(self._members)} labels in {len(self._sizes)} classes>)"


def _tables(order: Any) -> tuple[Word, Word, Word]:
    """The row numbers class by class, and the size and the share of each class."""
    return order._members, order._sizes, order._shares  # noqa: SLF001


def _whole_shares(shares: Any, classes: list[Any]) -> np.ndarray:
    """The share of each class as an integer, which no change of float precision can alter."""
    if hasattr(shares, "keys"):  # Also a pandas Series, whose order is not that of the labels.
        shares = dict(shares)
        if set(shares) != set(classes):
            raise ValueError(
                f"shares has the keys {list(shares)!r:.200}, but the labels are {classes!r:.200}. "
                "Give one share for each label."
            )
        shares = [shares[label] for label in classes]
    if np.ndim(shares) == 1 and len(shares) != len(classes):
        raise ValueError(
            f"shares has {len(shares)} entries, but labels have {len(classes)} classes. Give one "
            f"share for each of {classes!r:.200}."
        )
    values = proportions("shares", shares, zero=False, keys=classes)
    return np.ceil(values / values.max() * 2**31).clip(1)


def _apportion(shares: np.ndarray, slots: int) -> np.ndarray:
    """Whole quotas for integer `shares`, by largest remainder, with at least one each."""
    shares = shares.astype(np.int64)
    raised = np.zeros(len(shares), bool)
    while True:
        # Raising a class to one slot leaves fewer for the others, which may push more below one.
        free = slots - np.count_nonzero(raised)
        quotas, remainders = np.divmod(shares * free, shares[~raised].sum())
        if quotas[~raised].all():
            break
        raised |= quotas == 0
    quotas[raised], remainders[raised] = 1, -1
    quotas[np.argsort(-remainders, kind="stable")[: slots - quotas.sum()]] += 1
    return quotas


def _warn_of_other_shares(asked: np.ndarray, quotas: np.ndarray) -> None:
    batch_size = int(quotas.sum())
    real = quotas / batch_size
    factors = real / asked
    if max(factors.max(), 1 / factors.min()) > _FAR_OFF + 1e-6:
        warn(
            f"Stratified was asked for the shares {asked.round(4).tolist()!r:.200}, but every "
            f"class gets a whole number of rows and at least one, so a batch of {batch_size} holds "
            f"{quotas.tolist()!r:.200}: shares of {real.round(4).tolist()!r:.200}"
            f". info.weight allows for that. To get the shares, use a batch_size of "
            f"{round(1 / asked.min())} or more, or Weighted."
        )


def _interleave(quotas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each slot's class and its rank within it, with every class spread evenly over the slots."""
    owner = np.repeat(np.arange(len(quotas)), quotas)
    rank = np.arange(len(owner)) - (np.cumsum(quotas) - quotas)[owner]
    # Each class has its own phase, or all classes of one slot would meet in the middle.
    phase = (owner + 0.5) / len(quotas)
    slots = np.argsort((rank + phase) / quotas[owner], kind="stable")
    return owner[slots], rank[slots]
