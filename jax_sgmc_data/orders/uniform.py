"""The orders under which every row of a batch has the same weight."""

import itertools
from typing import Any

import numpy as np

from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.orders.hashing import fold
from jax_sgmc_data.orders.order import BuiltIn, Identity
from jax_sgmc_data.orders.permutation import permute, round_count
from jax_sgmc_data.orders.schedule import Cursor, Draw, Position, Schedule, check_remainder
from jax_sgmc_data.orders.words import Pair, Word, look_up, namespace, rotate, scale, word

# A run of positions that is shorter than this does not pay for the NumPy calls that it takes.
_LONG_RUN = 2048


class Shuffle(BuiltIn):
    """Visits every row once an epoch, in a new random order each time.

    Args:
        remainder: What to do when the batch size does not divide the epoch. `"carry"` fills the
            batch from the next epoch, `"pad"` masks the rest, and `"drop"` skips the batch.

    >>> loader = jsd.DeviceLoader(np.arange(4), batch_size=4, order=jsd.Shuffle())
    >>> sorted(loader.get_batch(loader.init_state(0))[1].tolist())
    [0, 1, 2, 3]
    """

    def __init__(self, remainder: str = "carry") -> None:
        self.remainder = check_remainder(remainder)

    def rows(self, key: Pair, position: Word, row_count: int) -> Word:
        return permute(key, position, row_count)

    def __identity__(self) -> Identity:
        return "Shuffle", f"remainder={self.remainder!r}"


class Sequential(BuiltIn):
    """Visits the rows in order, whatever the seed. `remainder` is as for `Shuffle`.

    >>> loader = jsd.DeviceLoader(np.arange(3), batch_size=5, order=jsd.Sequential())
    >>> _, (batch, info) = loader.get_batch(loader.init_state(0), information=True)
    >>> batch.tolist(), info.mask.tolist()
    ([0, 1, 2, 0, 1], [True, True, True, False, False])
    """

    def __init__(self, remainder: str = "pad") -> None:
        self.remainder = check_remainder(remainder)

    def rows(self, key: Pair, position: Word, row_count: int) -> Word:
        return position

    def __leaves_out_rows__(self, row_count: int, batch_size: int) -> bool:
        return self.remainder == "drop" and row_count % batch_size > 0

    def __identity__(self) -> Identity:
        return "Sequential", f"remainder={self.remainder!r}"


class _Repeating(Schedule):
    repeats_rows = True


class Replacement(BuiltIn):
    """Draws each row uniformly and independently. An epoch is as many draws as there are rows.

    >>> loader = jsd.DeviceLoader(np.arange(3), batch_size=5, order=jsd.Replacement())
    >>> loader.get_batch(loader.init_state(0))[1].shape
    (5,)
    """

    _schedule_type = _Repeating

    def rows(self, key: Pair, position: Word, row_count: int) -> Word:
        return scale(fold(key, 0, position), word(row_count))

    def __identity__(self) -> Identity:
        return "Replacement", ""


class BlockShuffle(BuiltIn):
    """Visits blocks of rows in random order, and mixes the rows of a few blocks at a time.

    For compressed or slow storage that does not fit in memory. Every row comes once an epoch and
    is equally likely at every position, but a batch is only as varied as its window.

    Args:
        block_size: The consecutive rows in a block. Use the dataset's `chunk_rows`.
        window: How many blocks are mixed. They should fit in the loader's `memory_limit`.
        remainder: As for `Shuffle`.

    >>> loader = jsd.DeviceLoader(np.arange(1000), 8, order=jsd.BlockShuffle(100, window=2))
    >>> len(np.unique(loader.get_batch(loader.init_state(0))[1] // 100))
    2
    """

    def __init__(self, block_size: int, window: int, remainder: str = "carry") -> None:
        self.block_size = whole_number("block_size", block_size)
        self.window = whole_number("window", window)
        self.remainder = check_remainder(remainder)

    def rows(self, key: Pair, position: Word, row_count: int) -> Word:
        span = word(min(self.block_size * self.window, row_count))
        # A short block has a fixed place, at the end. Rotating the positions hides that place.
        position = rotate(position, scale(fold(key, 0, 0), word(row_count)), word(row_count))
        window = position // span
        offset = position - window * span
        runs = _long_runs(*key, window) if namespace(position, *key) is np else None
        if runs is None:
            return self._rows_in(key, window, offset, row_count)
        # Within a run, all that depends on the key and the window is worked out only once.
        flat = offset.ravel()
        rows = [self._rows_in((a, b), w, flat[run], row_count) for run, (a, b, w) in runs]
        return np.concatenate(rows).reshape(offset.shape)

    def _rows_in(self, key: Pair, window: Word, offset: Word, row_count: int) -> Word:
        """The rows at each `offset` of a `window` of the epoch."""
        xp = namespace(offset, *key)
        block_size = min(self.block_size, row_count)
        span = min(block_size * self.window, row_count)
        last_window = (row_count - 1) // span
        last_span = row_count - last_window * span
        whole = row_count // block_size

        def first_row(block: Word) -> Word:
            moved = permute(fold(key, 2, 0), xp.minimum(block, word(whole - 1)), whole)
            return xp.where(block < word(whole), moved, block) * word(block_size)

        size = xp.where(window < word(last_window), word(span), word(last_span))
        offset = permute(
            fold(key, 1, window),
            offset,
            span if last_span == span else size,
            round_count(last_span),
        )
        block = offset // word(block_size)
        within = offset - block * word(block_size)
        first_block = window * word(span // block_size)
        block_count = -(-span // block_size)
        if xp is np and window.size == key[0].size == 1 and block_count < offset.size:
            blocks = first_block.ravel() + np.arange(block_count, dtype=np.uint32)
            return look_up(first_row(blocks).ravel(), block) + within
        return first_row(first_block + block) + within

    def __identity__(self) -> Identity:
        sizes = f"block_size={self.block_size}, window={self.window}"
        return "BlockShuffle", f"{sizes}, remainder={self.remainder!r}"


def _long_runs(*words: np.ndarray) -> list[tuple[slice, list[np.ndarray]]] | None:
    """Each stretch in which none of `words` changes, with their values, unless those are short."""
    if words[-1].size < _LONG_RUN:
        return None
    flat = [x.ravel() for x in np.broadcast_arrays(*words)]
    changes = np.logical_or.reduce([x[1:] != x[:-1] for x in flat])
    edges = [0, *(np.flatnonzero(changes) + 1).tolist(), len(flat[0])]
    if len(flat[0]) < _LONG_RUN * (len(edges) - 1):
        return None
    return [(slice(a, b), [x[a : a + 1] for x in flat]) for a, b in itertools.pairwise(edges)]


class _Mirrored(Schedule):
    """Each odd epoch takes the batches of the even epoch before it, last first."""

    any_batch_size = False

    def pads(self, position: Any = 0) -> bool:
        # `draw` starts at a whole number of batches, wherever a chain stands.
        return super().pads()

    def draw(self, at: Position) -> Draw:
        (high, low), step = self.split_steps(at.cursor)
        odd = low & 1
        step = namespace(odd).where(odd, word(self.steps_per_epoch - 1) - step, step)
        mirrored = Cursor((high, low - odd), step * word(self.batch_size))
        return super().draw(at._replace(cursor=mirrored.pack()))


class Symmetric(BuiltIn):
    """Visits the batches of a shuffled epoch, then the same batches in reverse, then reshuffles.

    If the batch size does not divide the rows, the short batch is padded. It ends each even
    epoch and starts each odd one.

    >>> loader = jsd.DeviceLoader(np.arange(6), batch_size=2, order=jsd.Symmetric())
    >>> _, _, rows = loader.scan(lambda c, batch, *_: (c, batch), loader.init_state(0), 0, steps=6)
    >>> rows[3:].tolist() == rows[:3].tolist()[::-1]
    True
    """

    remainder = "pad"
    _schedule_type = _Mirrored

    def rows(self, key: Pair, position: Word, row_count: int) -> Word:
        return permute(key, position, row_count)

    def __identity__(self) -> Identity:
        return "Symmetric", "", "pad"
