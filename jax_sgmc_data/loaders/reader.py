"""The host's half of a `HostLoader`: NumPy only, since JAX can deadlock inside a callback."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jax_sgmc_data.loaders.budget import Budget
from jax_sgmc_data.loaders.read_ahead import ReadAhead
from jax_sgmc_data.loaders.state import Batches
from jax_sgmc_data.orders.schedule import Schedule
from jax_sgmc_data.sources.fields import PyTree
from jax_sgmc_data.sources.source import Table

# Chains that run apart from each other, in turns or on threads, each keep their read-ahead.
_MOST_SEQUENCES = 8


class _Request(NamedTuple):
    schedule: Schedule
    length: int
    chains: bytes
    """The key and cursor of each chain."""


class Reader:
    """Reads blocks for any number of chains, and the blocks after them ahead of time."""

    def __init__(self, table: Table, spec: PyTree, budget: Budget, workers: int) -> None:
        self.table, self.spec, self.budget, self._workers = table, spec, budget, workers
        self._ahead = ReadAhead(self._read, workers)

    def blocks(self, schedule: Schedule, length: int, request: np.ndarray) -> Batches:
        """A block for each lane of `request[..., 6]`: a key, a cursor, and whether it needs one."""
        lanes = request.reshape(-1, 6)
        needy = lanes[:, 5] != 0
        chains = lanes[needy, :5]
        spare = self.budget.spare_blocks(len(lanes), length)
        requests = [_Request(schedule, length, chains.tobytes())]
        for _ in range(min(self.budget.prefetch, spare)):
            chains[:, 2:] = schedule.advance(chains[:, 2:], length)
            requests.append(_Request(schedule, length, chains.tobytes()))
        keep = min(_MOST_SEQUENCES * self.budget.prefetch, spare)
        blocks = self._ahead.get(requests[0], requests[1:], keep)
        return blocks if needy.all() else jax.tree.map(lambda x: _spread(x, needy), blocks)

    def _read(self, request: _Request) -> Batches:
        chains = np.frombuffer(request.chains, np.uint32).reshape(-1, 5)
        draw = request.schedule.block(chains[:, :2], chains[:, 2:], request.length)
        rows = self.table.read_as(draw.row.ravel().astype(np.int64), self.spec)
        rows = jax.tree.map(lambda x: x.reshape(*draw.row.shape, *x.shape[1:]), rows)
        return Batches(rows, draw._replace(row=draw.row.astype(np.int32)))

    def close(self) -> None:
        self._ahead.close()
        self.table.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self.table, self.spec, self.budget, self._workers)


def _spread(blocks: np.ndarray, needy: np.ndarray) -> np.ndarray:
    spread = np.zeros((len(needy), *blocks.shape[1:]), blocks.dtype)
    spread[needy] = blocks
    return spread
