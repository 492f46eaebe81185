"""A shuffle that stays within a few blocks of rows at a time."""

from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.orders.hashing import fold
from jax_sgmc_data.orders.order import Order
from jax_sgmc_data.orders.permutation import permute, round_count
from jax_sgmc_data.orders.schedule import check_remainder
from jax_sgmc_data.orders.words import Pair, Word, namespace, rotate, scale, word


class BlockShuffle(Order):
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
        xp = namespace(position, *key)
        block_size = min(self.block_size, row_count)
        span = min(block_size * self.window, row_count)
        last_window = (row_count - 1) // span
        last_span = row_count - last_window * span

        # A short block has a fixed place, at the end. Rotating the positions hides that place.
        position = rotate(position, scale(fold(key, 0, 0), word(row_count)), word(row_count))
        window, offset = divmod(position, word(span))
        size = xp.where(window < word(last_window), word(span), word(last_span))
        offset = permute(
            fold(key, 1, window),
            offset,
            span if last_span == span else size,
            round_count(last_span),
        )
        block, within = divmod(window * word(span) + offset, word(block_size))
        whole = row_count // block_size
        moved = permute(fold(key, 2, 0), xp.minimum(block, word(whole - 1)), whole)
        return xp.where(block < word(whole), moved, block) * word(block_size) + within
