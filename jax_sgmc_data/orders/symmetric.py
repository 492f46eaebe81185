"""Symmetric minibatch splitting."""

from typing import Any

from jax_sgmc_data.orders.order import Order
from jax_sgmc_data.orders.permutation import permute
from jax_sgmc_data.orders.schedule import Draw, Schedule
from jax_sgmc_data.orders.words import Pair, Word, namespace, pack, unpack, word


class Symmetric(Order):
    """Visits the batches of a shuffled epoch, then the same batches in reverse, then reshuffles.

    If the batch size does not divide the rows, the short batch is padded. It ends each even
    epoch and starts each odd one.

    >>> loader = jsd.DeviceLoader(np.arange(6), batch_size=2, order=jsd.Symmetric())
    >>> _, _, rows = loader.scan(lambda c, batch, *_: (c, batch), loader.init_state(0), 0, steps=6)
    >>> rows[3:].tolist() == rows[:3].tolist()[::-1]
    True
    """

    remainder = "pad"
    _any_batch_size = False

    def rows(self, key: Pair, position: Word, row_count: int) -> Word:
        return permute(key, position, row_count)

    def _schedule(self, row_count: int, batch_size: int) -> Schedule:
        return _Mirrored(self, row_count, batch_size)


class _Mirrored(Schedule):
    def pads(self, position: Any = 0) -> bool:
        return super().pads()  # `draw` keeps to the grid of batches, wherever a chain stands.

    def draw(self, key: Word, cursor: Word) -> Draw:
        (high, low), step = self.split_steps(cursor)
        odd = low & 1
        step = namespace(cursor).where(odd, word(self.steps_per_epoch - 1) - step, step)
        mirrored = [high, low - odd, step * word(self.batch_size), *unpack(cursor)[3:]]
        return super().draw(key, pack(mirrored))
