"""Random reshuffling."""

from jax_sgmc_data.orders.order import Order
from jax_sgmc_data.orders.permutation import permute
from jax_sgmc_data.orders.schedule import check_remainder
from jax_sgmc_data.orders.words import Pair, Word


class Shuffle(Order):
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
