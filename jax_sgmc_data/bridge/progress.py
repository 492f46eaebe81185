"""A progress bar that compiled code can move."""

import threading
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.bridge import interrupts
from jax_sgmc_data.bridge.callback import require_cpu

TICKS = 200
"""About how often a loop reports. Each report is a call to the host."""


class Progress:
    """Shows one bar for each run of a compiled loop.

    Only on a device that runs `alone` does it pass on Ctrl-C. Others would be left waiting.
    """

    def __init__(self, total: int, alone: bool) -> None:
        self._total, self._alone = total, alone
        self._bar: Any = None
        self._lock = threading.Lock()

    def report(self, done: jax.Array, every: int) -> None:
        """Moves the bar to `done` steps, if that is a multiple of `every`."""
        interrupts.watch()
        require_cpu()
        jax.lax.cond(done % every == 0, lambda: jax.debug.callback(self._move, done), lambda: None)

    def finish(self, after: jax.Array) -> None:
        """Fills and closes the bar, once `after` has been computed."""
        jax.debug.callback(lambda _: self._move(self._total), after)

    def _move(self, done: Any) -> None:
        from tqdm.auto import tqdm

        if self._alone:
            interrupts.check()
        done = int(np.asarray(done))
        with self._lock:
            if done == 0:
                if self._bar is not None:  # An earlier run was interrupted.
                    self._bar.close()
                self._bar = tqdm(total=self._total, unit="step")
            if self._bar is not None:
                self._bar.update(done - self._bar.n)
                if done == self._total:
                    self._bar.close()
                    self._bar = None
