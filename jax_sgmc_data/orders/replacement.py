"""Independent uniform draws."""

from jax_sgmc_data.orders.hashing import fold
from jax_sgmc_data.orders.order import Order
from jax_sgmc_data.orders.words import Pair, Word, scale, word


class Replacement(Order):
    """Draws each row uniformly and independently. An epoch is as many draws as there are rows.

    >>> loader = jsd.DeviceLoader(np.arange(3), batch_size=5, order=jsd.Replacement())
    >>> loader.get_batch(loader.init_state(0))[1].shape
    (5,)
    """

    _repeats_rows = True

    def rows(self, key: Pair, position: Word, row_count: int) -> Word:
        return scale(fold(key, 0, position), word(row_count))
