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
from jax_sgmc_data.loaders.shared_reads import SharedReads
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
    lanes: int
    chains: bytes
    """The key and cursor of each lane."""
    finish: Callable[[Batches], Any] | None
    """What else to do ahead of time, when no callback waits for the block."""

    @property
    def rows(self) -> int:
        return self.lanes * self.length * self.schedule.width


class Reader:
    """Reads blocks for any number of chains, and the blocks after them ahead of time."""

    def __init__(self, table: Table, spec: PyTree, budget: Budget, workers: int) -> None:
        self.table, self.spec, self.budget, self._workers = table, spec, budget, workers
        self._ahead = ReadAhead(self._read, workers)
        self._draws = Draws(budget.draw_bytes)
        self._chunks = ChunkCache(0, table.decoded_bytes, self._warn_of_waste)
        self._shared, self._tally = SharedReads(), Tally()

    def blocks(
        self, schedule: Schedule, length: int, request: np.ndarray, devices: int = 1
    ) -> Batches:
        """A block for each lane of `request`: a key, a cursor, and whether it needs one.

        `devices` says how many devices call this side by side.
        """
        lanes = request.reshape(-1, request.shape[-1])
        needy = lanes[:, -1] != 0
        needy[0] |= not needy.any()  # Only a chain on another device needs one.
        blocks = self._get(schedule, length, lanes[needy, :-1], len(lanes), devices, None)
        return blocks if needy.all() else jax.tree.map(lambda x: _spread(x, needy), blocks)

    def shard_of_blocks(
        self, schedule: Schedule, length: int, holders: dict[int, list[Any]], request: np.ndarray
    ) -> Batches:
        """One device's shard of `blocks`, from one read for all the `holders` in this process.

        `schedule` has the width of a shard. A lane holds a key, a cursor with the first slot of
        shard 0, whether it needs a block, and the device's shard.
        """
        shard, lanes = request.flat[-1], request[..., :-1].reshape(-1, 1, 7)

        def read() -> Batches:
            shards = lanes.repeat(len(holders), axis=1)
            shards[..., 5] += np.array(list(holders), np.uint32) * schedule.width
            return self.blocks(schedule, length, shards)

        devices = sum(map(len, holders.values()))
        blocks = self._shared.get((schedule, length, lanes.tobytes()), devices, read)
        return jax.tree.map(lambda x: x[list(holders).index(shard) :: len(holders)], blocks)

    def finished(
        self, schedule: Schedule, length: int, key: np.ndarray, cursor: np.ndarray, finish: Any
    ) -> Any:
        """`finish(block)` for the block of one chain."""
        return self._get(schedule, length, np.concatenate([key, cursor])[None], 1, 1, finish)

    def sample(self, indices: np.ndarray) -> PyTree:
        """Rows outside any chain. Random maps get fixed seeds."""
        seeds = Seeds(np.zeros((len(indices), 2), np.uint32), 0, fold_words)
        return self.table.read_as(indices, self.spec, seeds)

    def forget(self, finish: Any) -> None:
        """Drops the blocks that were read ahead for `finish`."""
        self._ahead.drop(lambda request: request.finish is finish)

    def stats(self) -> Stats:
        return self._tally.stats(self._held())

    def _held(self, more_rows: int = 0) -> int:
        rows = more_rows + sum(request.rows for request in self._ahead.ready())
        return rows * row_bytes(self.spec) + self._chunks.held

    def _get(
        self,
        schedule: Schedule,
        length: int,
        chains: np.ndarray,
        lanes: int,
        devices: int,
        finish: Any,
    ) -> Any:
        budget = self.budget.of_width(schedule.width)
        waiting, self._chunks.limit = budget.divide(lanes, length, devices)
        requests = [_Request(schedule, length, len(chains), chains.tobytes(), finish)]
        for _ in range(min(budget.prefetch, waiting // devices)):
            chains[:, 2:] = schedule.advance(chains[:, 2:], length)
            requests.append(requests[0]._replace(chains=chains.tobytes()))
        ready, asked = requests[0] in self._ahead.ready(), time.perf_counter()
        block = self._ahead.get(requests[0], requests[1:], waiting)
        self._tally.served(ready, time.perf_counter() - asked)
        return block

    def _read(self, request: _Request) -> Any:
        chains = np.frombuffer(request.chains, np.uint32).reshape(request.lanes, -1)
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
        self._shared.clear()
        self._chunks.clear()
        self.table.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self.table, self.spec, self.budget, self._workers)


def _spread(blocks: np.ndarray, needy: np.ndarray) -> np.ndarray:
    spread = np.zeros((len(needy), *blocks.shape[1:]), blocks.dtype)
    spread[needy] = blocks
    return spread
