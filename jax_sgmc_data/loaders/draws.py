"""Works out the rows of several short blocks at once.

An order is a few hundred NumPy calls. On a short block their fixed cost is most of the time.
"""

import threading

import numpy as np

from jax_sgmc_data.orders.schedule import Draw, Schedule

_MOST_BLOCKS = 64
# What a row takes at the peak of an order's temporary arrays.
_ROW_BYTES = 64


class Draws:
    """A cache of `schedule.block` that fills in the blocks after each one that it lacks."""

    def __init__(self, memory: int) -> None:
        self._rows = memory // _ROW_BYTES
        self._known: dict[tuple[Schedule, int, bytes], Draw] = {}
        self._lock = threading.Lock()

    def get(self, schedule: Schedule, length: int, chains: np.ndarray) -> Draw:
        """The block of each of `chains`, which holds a key and a cursor for each."""
        keys, cursors = chains[:, :2], chains[:, 2:]
        fitting = self._rows // (len(chains) * length * schedule.width)
        count = min(_MOST_BLOCKS, fitting, schedule.most_steps // length)
        if count < 2:
            return schedule.block(keys, cursors, length)
        wanted = (schedule, length, chains.tobytes())
        with self._lock:
            if wanted not in self._known:
                starts = schedule.starts(cursors, count * length)
                draws = schedule.draw(keys[:, None], starts)
                # The latest few stay, for another worker or another chain.
                self._known = dict(list(self._known.items())[-count:])
                for first in reversed(range(0, count * length, length)):
                    start = np.concatenate([keys, starts[:, first]], axis=1) if first else chains
                    part = Draw(*(x[:, first : first + length] for x in draws))
                    self._known[schedule, length, start.tobytes()] = part
            return self._known.pop(wanted)
