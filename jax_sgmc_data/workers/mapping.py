"""One function on worker processes that stay between calls."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from jax_sgmc_data.base.failures import Failure
from jax_sgmc_data.workers.channel import Channel
from jax_sgmc_data.workers.child import explained
from jax_sgmc_data.workers.pool import Pool, pickled


class ProcessMap:
    """Calls `fn` on `count` processes, which start on first use. Any thread may call it."""

    def __init__(self, name: str, fn: Callable[..., Any], count: int) -> None:
        pickled(name, fn)
        self._name, self._fn, self.count = name, fn, count
        self._lock = threading.Lock()
        self._pool: Pool | None = None

    def __call__(self, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        """`fn(*arguments)` for each of at most `count` calls, side by side."""
        with self._lock:
            job = functools.partial(_serve, self._fn)
            pool = self._pool = self._pool or Pool(self._name, [job] * self.count)
            try:
                for index, arguments in enumerate(calls):
                    pool.send(index, arguments)
                replies = [pool.receive(index) for index in range(len(calls))]
            except BaseException:
                self.close()  # Replies that are still owed would answer the next call.
                raise
        for _, failure in replies:
            if failure is not None:
                raise failure.error
        return [result for result, _ in replies]

    def close(self) -> None:
        """Ends the processes. They start again on the next call."""
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessMap, (self._name, self._fn, self.count)


def _serve(fn: Callable[..., Any], channel: Channel) -> None:
    while True:
        arguments = channel.receive()
        try:
            reply: tuple[Any, Failure | None] = fn(*arguments), None
        except Exception as error:
            reply = None, Failure(explained(error))
        channel.send(reply)
