"""The host's half of a `HostLoader`: NumPy only, since JAX can deadlock inside a callback."""

import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_sgmc_data.loaders.budget import Budget
from jax_sgmc_data.loaders.draws import Draws
from jax_sgmc_data.loaders.read_ahead import ReadAhead
from jax_sgmc_data.loaders.state import Batches
from jax_sgmc_data.loaders.stats import Stats, Tally
from jax_sgmc_data.orders.hashing import Domain
from jax_sgmc_data.orders.schedule import Schedule
from jax_sgmc_data.orders.view_keys import fold_words, row_words
from jax_sgmc_data.sources.chunk_cache import ChunkCache
from jax_sgmc_data.sources.fields import PyTree, row_bytes
from jax_sgmc_data.sources.seeds import Seeds
from jax_sgmc_data.sources.source import Table


class _Request(NamedTuple):
    schedule: Schedule
    length: int
    chains: bytes
    """The key and cursor of each chain."""
    finish: Callable[[Batches], Any] | None
    """What else to do ahead of time, when no callback waits for the block."""

    @property
    def rows(self) -> int:
        return len(self.chains) // 20 * self.length * self.schedule.batch_size


class Reader:
    """Reads blocks for any number of chains, and the blocks after them ahead of time."""

    def __init__(self, table: Table, spec: PyTree, budget: Budget, workers: int) -> None:
        self.table, self.spec, self.budget, self._workers = table, spec, budget, workers
        self._ahead = ReadAhead(self._read, workers)
        self._draws = Draws(budget.draw_bytes)
        self._chunks = ChunkCache(0, table.decoded_bytes, self._warn_of_waste)
        self._tally = Tally()

    def blocks(self, schedule: Schedule, length: int, request: np.ndarray) -> Batches:
        """A block for each lane of `request[..., 6]`: a key, a cursor, and whether it needs one."""
        lanes = request.reshape(-1, 6)
        needy = lanes[:, 5] != 0
        blocks = self._get(schedule, length, lanes[needy, :5], len(lanes), None)
        return blocks if needy.all() else jax.tree.map(lambda x: _spread(x, needy), blocks)

    def finished(
        self, schedule: Schedule, length: int, key: np.ndarray, cursor: np.ndarray, finish: Any
    ) -> Any:
        """`finish(block)` for the block of one chain."""
        return self._get(schedule, length, np.concatenate([key, cursor])[None], 1, finish)

    def forget(self, finish: Any) -> None:
        """Drops the blocks that were read ahead for `finish`."""
        self._ahead.drop(lambda request: request.finish is finish)

    def stats(self) -> Stats:
        return self._tally.stats(self._held())

    def _held(self, more_rows: int = 0) -> int:
        rows = more_rows + sum(request.rows for request in self._ahead.ready())
        return rows * row_bytes(self.spec) + self._chunks.held

    def _get(
        self, schedule: Schedule, length: int, chains: np.ndarray, lanes: int, finish: Any
    ) -> Any:
        waiting, self._chunks.limit = self.budget.divide(lanes, length)
        requests = [_Request(schedule, length, chains.tobytes(), finish)]
        for _ in range(min(self.budget.prefetch, waiting)):
            chains[:, 2:] = schedule.advance(chains[:, 2:], length)
            requests.append(_Request(schedule, length, chains.tobytes(), finish))
        ready, asked = requests[0] in self._ahead.ready(), time.perf_counter()
        block = self._ahead.get(requests[0], requests[1:], waiting)
        self._tally.served(ready, time.perf_counter() - asked)
        return block

    def _read(self, request: _Request) -> Any:
        chains = np.frombuffer(request.chains, np.uint32).reshape(-1, 5)
        schedule, keys, cursors = request.schedule, chains[:, :2], chains[:, 2:]
        draw, seeds = self._draws.get(schedule, request.length, chains), None
        if self.table.random_maps:
            starts = schedule.starts(cursors, request.length)
            words = row_words(schedule, keys[:, None], starts, Domain.HOST_MAP)
            seeds = Seeds(words.reshape(-1, 2), 0, fold_words)
        with self._chunks.lent():
            rows = self.table.read_as(draw.row.ravel().astype(np.int64), self.spec, seeds)
        self._tally.read(request.rows, self._held(request.rows))
        rows = jax.tree.map(lambda x: x.reshape(*draw.row.shape, *x.shape[1:]), rows)
        block = Batches(rows, draw._replace(row=draw.row.astype(np.int32)))
        return block if request.finish is None else request.finish(block)

    def _warn_of_waste(self, factor: float) -> None:
        chunk_rows = self.table.chunk_rows or 1
        # Two windows are in use when a block spans the end of one.
        window = max(1, self._chunks.limit // (2 * chunk_rows * row_bytes(self.table.spec)))
        warnings.warn(
            f"this loader decodes {factor:.0f} times as many rows as it uses, because its order "
            f"jumps between more chunks than memory_limit={self.budget.total} keeps. Use "
            f"order=BlockShuffle({chunk_rows}, window={window}), with the window divided by the "
            f"number of chains, or raise memory_limit well above {self.table.decoded_bytes}.",
            stacklevel=1,
        )

    def close(self) -> None:
        self._ahead.close()
        self._chunks.clear()
        self.table.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self.table, self.spec, self.budget, self._workers)


def _spread(blocks: np.ndarray, needy: np.ndarray) -> np.ndarray:
    spread = np.zeros((len(needy), *blocks.shape[1:]), blocks.dtype)
    spread[needy] = blocks
    return spread
