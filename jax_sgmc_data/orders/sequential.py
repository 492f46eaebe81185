"""Rows in their stored order."""

from jax_sgmc_data.orders.order import Order
from jax_sgmc_data.orders.schedule import check_remainder
from jax_sgmc_data.orders.words import Pair, Word


class Sequential(Order):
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
