"""Hands compiled code the blocks of chains that move on with every read, through `io_callback`."""

import collections
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback

from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.bridge import interrupts
from jax_sgmc_data.bridge.callback import Wire, notes_in_message, require_cpu

TOKEN = jax.ShapeDtypeStruct((), np.int32)


class Relay:
    """Each block comes with a token, which shows whether a state is its chain's latest.

    Args:
        read: `read(chain, *extra)` gives a chain's next block, in NumPy.
        on_old_state: Is called with the chain when an old state asks. It may raise.
        lock: Is held while either runs.
        ordered: Keeps the calls of different chains in program order too. JAX allows that only in
            a program on one device. Within a chain, the tokens fix the order anyway.
    """

    def __init__(
        self,
        read: Callable[..., PyTree],
        on_old_state: Callable[[int], None],
        lock: AbstractContextManager[Any],
        ordered: bool,
    ) -> None:
        self._read = read
        self._on_old_state = on_old_state
        self._lock = lock
        self._ordered = ordered
        self._served: collections.Counter[int] = collections.Counter()
        self._for_replicas: dict[tuple[int, int], list[Any]] = {}

    def token(self, chain: int) -> np.int32:
        """The token of the chain's latest block."""
        return np.int32(self._served[chain] % 2**31)

    def read(self, chain: int, *extra: int) -> tuple[PyTree, np.int32]:
        """The chain's next block and its token, on the host."""
        with self._lock:
            block = self._read(chain, *extra)
            self._served[chain] += 1
            return block, self.token(chain)

    def fetch(self, spec: PyTree, *request: Any, copies: int = 1) -> tuple[PyTree, jax.Array]:
        """`read` in compiled code, for a chain, its token and any extra numbers.

        `copies` of the program ask for the same block.
        """
        interrupts.watch()
        wire = Wire((spec, TOKEN))

        def serve(*request: Any) -> list[np.ndarray]:
            with notes_in_message():
                return wire.pack(self.serve(*request, copies=copies))

        require_cpu()
        return wire.unpack(io_callback(serve, wire.spec, *request, ordered=self._ordered))

    def release(self) -> None:
        """Drops the blocks that wait for copies of a program."""
        self._for_replicas.clear()

    def serve(self, *request: Any, copies: int = 1) -> tuple[PyTree, np.int32]:
        """What `fetch` does on the host."""
        interrupts.check()
        chain, token, *extra = (int(np.asarray(x)) for x in request)
        with self._lock:
            answers = self._for_replicas.pop((chain, token), None)
            if answers is None:
                if token != self.token(chain):
                    self._on_old_state(chain)
                answers = [self.read(chain, *extra)] * copies
            if len(answers) > 1:
                self._for_replicas[chain, token] = answers[1:]
            return answers[0]
