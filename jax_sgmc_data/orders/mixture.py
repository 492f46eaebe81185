"""Datasets mixed by weight.

The parts are the leaves of a binary tree, and a chain's rows pass down it one after another. Each
fork sends a fixed fraction of its rows to the right: its `n`-th row goes there if adding that
fraction once more makes `n * fraction + phase` pass a whole number. The whole part of that sum
counts the rows that went right before, so the next fork knows its own `n` with no state. A random
phase for each fork gives every part its share at every position, which unbiased weights rest on.

The rows that it gives are part of the checkpoint format.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jax_sgmc_data.base.arguments import known, proportions
from jax_sgmc_data.orders import words
from jax_sgmc_data.orders.hashing import fold, mix
from jax_sgmc_data.orders.keys import epoch_key
from jax_sgmc_data.orders.order import BuiltIn, Identity, Order, table_identity
from jax_sgmc_data.orders.permutation import permute, permute_any, round_count
from jax_sgmc_data.orders.schedule import ROW_LIMIT, Draw, Position, Schedule
from jax_sgmc_data.orders.words import Pair, Word, look_up, namespace, word

_ONE = 2**32
_NO_PART = 2**31
# Parts of at least this many rows are shuffled as `Shuffle` would, which takes fewer steps.
_LARGE_PART = 2**8


class _Parts(NamedTuple):
    """One entry for each part.

    Attributes:
        passes: With `extra`, `divmod(2**32, size)`.
        ratio: For `multiply_divide` by `extra` and `size`, as `inverse` is for a factor of 1.
    """

    first: Word
    size: Word
    passes: Word
    extra: Word
    ratio: Word
    inverse: Word


class _Forks(Schedule):
    _dynamic = ("order", "part_table", "weights")
    repeats_rows = True

    def __init__(self, order: "Mixture", row_count: int, batch_size: int) -> None:
        sizes, fractions = (np.asarray(x, np.int64) for x in _tables(order))
        if sizes.sum() != row_count:
            raise ValueError(
                f"the parts of the Mixture have {sizes.sum()} rows, but the data has {row_count}. "
                "Give the length of each dataset that you joined, after any split or selection."
            )
        super().__init__(order, row_count, batch_size)
        self.depth = len(fractions).bit_length() - 1
        self.rounds = round_count(int(sizes.min())) if sizes.min() >= _LARGE_PART else None
        passes, extra = np.divmod(_ONE, sizes)
        ratios = (extra << 32) // sizes, (_ONE - 1) // sizes
        self.part_table = _Parts(
            *map(word, (sizes.cumsum() - sizes, sizes, passes, extra, *ratios))
        )
        # From the fractions and not from the user's shares, so that their rounding causes no bias.
        shares = np.ones(1)
        for level in range(self.depth):
            right = fractions[2**level : 2 ** (level + 1)] / _ONE
            shares = np.stack([shares * (1 - right), shares * right], axis=1).ravel()
        self.weights = (sizes / shares[: len(sizes)] / batch_size).astype(self.weight_dtype)

    def draw(self, at: Position) -> Draw:
        key = epoch_key(at.key, (word(0), word(0)))
        number, (high, low) = self._descend(fold(key, _NO_PART, 0), self._rows_before(at))
        part = _Parts(*(look_up(column, number) for column in self.part_table))
        # `divmod` of the 64-bit count by the part's size, with its epochs modulo 2**32.
        laps, rest = words.multiply_divide(high, part.extra, part.size, part.ratio)
        more, position = words.multiply_divide(low, 1, part.size, part.inverse)
        position = position + rest
        wraps = word(position >= part.size)
        stream = fold(key, number, high * part.passes + laps + more + wraps)
        position = position - wraps * part.size
        if self.rounds:
            row = permute(stream, position, part.size, self.rounds)
        else:
            row = permute_any(stream, position, part.size)
        mask = namespace(row).ones(row.shape, bool)
        return Draw(part.first + row, mask, look_up(self.weights, number))

    def _rows_before(self, at: Position) -> Pair:
        """How many rows the chain has drawn before each slot."""
        (era, epoch), position = self.locate(at)
        length = word(self.epoch_length)
        return words.add(
            (era * length + words.multiply_high(epoch, length), epoch * length), position
        )

    def _descend(self, key: Pair, count: Pair) -> tuple[Word, Pair]:
        """The part of the row that comes after `count` others, and how many of those were in it."""
        xp = namespace(*key, *count)
        high, low = xp.broadcast_arrays(*count)
        fork = xp.ones_like(low)  # Those below fork `i` are `2 * i` and `2 * i + 1`.
        for _ in range(self.depth):
            fraction = look_up(_tables(self.order)[1], fork)
            phase = mix(mix(fork + key[0]) ^ key[1])
            whole, rest = words.add((words.multiply_high(low, fraction), low * fraction), phase)
            goes_right = word(rest + fraction < rest)
            if xp is np and not high.any():  # For a chain's first four billion rows.
                low = _chosen(goes_right, whole, low - whole)
            else:
                right = words.add((words.multiply_high(high, fraction), high * fraction), whole)
                high = _chosen(goes_right, right[0], high - right[0] - word(low < right[1]))
                low = _chosen(goes_right, right[1], low - right[1])
            fork = 2 * fork + goes_right
        return fork - word(2**self.depth), (high, low)


def _chosen(flag: Word, if_one: Word, if_zero: Word) -> Word:
    """`where`, which in NumPy is several times as slow for flags that follow no pattern."""
    return if_zero + flag * (if_one - if_zero)


class Mixture(BuiltIn):
    """Draws from consecutive parts of the data, such as joined datasets, in the given shares.

    Fractions of a row carry over between batches, so the shares are exact in the long run, at any
    batch size. Each part is shuffled in epochs of its own, and `info.weight` undoes the shares. The
    loader's epoch is as many draws as there are rows.

    Args:
        sizes: The number of rows in each part.
        shares: Each part's share of the draws, on any scale.

    >>> data = jsd.concatenate([np.zeros(900), np.ones(100)])
    >>> loader = jsd.DeviceLoader(data, batch_size=8, order=jsd.Mixture([900, 100], [3, 1]))
    >>> _, (batch, info) = loader.get_batch(loader.init_state(0), information=True)
    >>> int(batch.sum()), sorted(set(info.weight.tolist()))
    (2, [50.0, 150.0])
    """

    _schedule_type = _Forks

    def __init__(self, sizes: Any, shares: Any) -> None:
        shares, sizes = proportions("shares", shares, zero=False), known("sizes", sizes)
        if sizes.dtype.kind not in "iu" or sizes.shape != shares.shape:
            raise ValueError(
                f"sizes must be {len(shares)} integers, one for each share, but has the type "
                f"{sizes.dtype} and the shape {sizes.shape}."
            )
        if sizes.min() < 1:
            raise ValueError(f"part {sizes.argmin()} has {sizes.min()} rows. Leave it out.")
        if (total := sum(sizes.tolist())) >= ROW_LIMIT:
            raise ValueError(f"the parts have {total} rows, but a loader takes fewer than 2**31.")
        self._sizes, self._fractions = word(sizes), _fractions(shares)

    def __identity__(self) -> Identity:
        return "Mixture", "", *(part for table in _tables(self) for part in table_identity(table))

    def __parts__(self, row_count: int, parts: Iterable[np.ndarray]) -> Iterable[Order]:
        raise ValueError(
            "each device would fill its slots from its own rows, whatever the Mixture's shares. "
            "Leave out split_rows."
        )

    def __repr__(self) -> str:
        return f"Mixture(<{len(self._sizes)} parts>)"


def _tables(order: Any) -> tuple[Word, Word]:
    """The size of each part, and the fraction of each fork in units of 2**-32."""
    return order._sizes, order._fractions  # noqa: SLF001


def _fractions(shares: np.ndarray) -> Word:
    """Entry `i` is that of fork `i`. Leaves without a part lie on the right, and get no rows."""
    level = np.zeros(1 << (len(shares) - 1).bit_length())
    level[: len(shares)] = np.maximum(shares / shares.max(), 2.0**-64)
    fractions = np.zeros(len(level), np.uint32)
    while len(level) > 1:
        right, level = level[1::2], level[::2] + level[1::2]
        units = np.rint(right / np.where(level > 0, level, 1) * _ONE).clip(1, _ONE - 1)
        fractions[len(level) : 2 * len(level)] = np.where(right > 0, units, 0)
    return fractions
