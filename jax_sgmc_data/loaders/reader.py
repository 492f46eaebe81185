"""The host's half of a `HostLoader`: NumPy only, since JAX can deadlock inside a callback."""

import functools
import os
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree, device_spec, each_row, row_bytes
from jax_sgmc_data.loaders.budget import Budget
from jax_sgmc_data.loaders.read_ahead import Pace, ReadAhead, SharedReads
from jax_sgmc_data.loaders.state import Batches, PackedBatches
from jax_sgmc_data.loaders.store import Stats
from jax_sgmc_data.orders.hashing import Domain
from jax_sgmc_data.orders.keys import Seeds
from jax_sgmc_data.orders.schedule import POSITION_WORDS, Draw, Position, Schedule
from jax_sgmc_data.orders.words import Word, namespace, word
from jax_sgmc_data.sources.chunk_cache import ChunkCache
from jax_sgmc_data.sources.source import Table
from jax_sgmc_data.transforms.same_rows import sample
from jax_sgmc_data.workers.threads import Threads

# What a row takes at the peak of an order's temporary arrays.
_DRAW_BYTES = 64

Arrays: TypeAlias = tuple[np.ndarray, ...]
"""The leaves of `PackedBatches`."""

Finish = Callable[[Batches], Any]
"""What else to do with a block ahead of time, when no callback waits for it."""


class Request(NamedTuple):
    """What compiled code sends to the host. Under `vmap`, it arrives with an entry for each lane.

    Attributes:
        at: Where the block starts.
        needed: Whether this lane needs it. All lanes ask as soon as one does.
        shard: On a mesh, which shard of the block the asking device holds.
    """

    at: Position
    needed: Any
    shard: Any = np.uint32(0)

    @classmethod
    def unpack(cls, words: np.ndarray) -> "Request":
        lanes = words.reshape(-1, POSITION_WORDS + 2)
        return cls(Position.unpack(lanes), lanes[:, -2] != 0, lanes[:, -1])

    @staticmethod
    def chains_of(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The packed position of each lane, and its `needed`. It is quicker than `unpack`."""
        lanes = words.reshape(-1, POSITION_WORDS + 2)
        return lanes[:, :POSITION_WORDS], lanes[:, -2]

    def pack(self) -> Word:
        parts = [self.at.pack(), word(self.needed)[..., None], word(self.shard)[..., None]]
        return namespace(*parts).concatenate(parts, axis=-1)


_Kind: TypeAlias = tuple[int, int, int, Finish | None]
"""What tells a loader's blocks apart: the order's id, the width, the length, and the finish.

A full pass has another order, and a shard another width.
"""


class Reader:
    """Reads blocks for any number of chains, and the blocks after them ahead of time.

    What is read ahead is only a cache: any request, from any thread, gets the right rows.

    Attributes:
        spec: One row, in the types that it has on the device.
    """

    def __init__(
        self, table: Table, budget: Budget, workers: int, spec: PyTree | None = None
    ) -> None:
        self.table = table
        self.budget = budget
        self.spec = device_spec(table.spec) if spec is None else spec
        self._workers = workers
        self._begin()

    def _begin(self) -> None:
        """Makes all that holds locks, threads or their unfinished work, for this process."""
        self._process = os.getpid()
        self._threads = Threads(self._workers)
        self._shared = SharedReads()
        self._chunks = ChunkCache(0, self.table.decoded_bytes, self._warn_of_waste)
        self._lock = threading.RLock()  # A generator that is collected takes it, on any thread.
        # What each loop has read ahead, by the block that it asks for next. The latest is last.
        self._loops: dict[tuple[_Kind, bytes], ReadAhead] = {}
        self._counts = Stats()._asdict()

    def _begin_again_in_a_fork(self) -> None:
        if self._process != os.getpid():
            self._begin()

    def blocks(
        self, schedule: Schedule, length: int, words: np.ndarray, devices: int = 1
    ) -> Arrays:
        """A block for each lane of a packed `Request`, from `devices` that ask side by side."""
        chains, needed = Request.chains_of(words)
        if np.count_nonzero(needed) == len(needed):
            return self._next(schedule, length, chains, len(chains), devices)
        needed = needed != 0
        # Devices fetch together, so perhaps no lane here needs a block. A read cannot be empty.
        needed[0] |= not needed.any()
        blocks = self._next(schedule, length, chains[needed], len(chains), devices)
        return jax.tree.map(lambda x: _spread(x, needed), blocks)

    def shard_of_blocks(
        self, schedule: Schedule, length: int, holders: dict[int, list[Any]], words: np.ndarray
    ) -> Arrays:
        """One device's shard of `blocks`, from one read for all the `holders` in this process.

        `schedule` has the width of a shard, and the request has the first slot of shard 0.
        """
        request = Request.unpack(words)
        count = len(holders)

        def read() -> Arrays:
            shards = jax.tree.map(lambda x: x.repeat(count, axis=0), request)
            offsets = np.array(list(holders), np.uint32) * schedule.width
            shards.at.first_slot[:, 0] += np.tile(offsets, len(request.needed))
            return self.blocks(schedule, length, shards.pack())

        kind = id(schedule.order), schedule.width, length
        question = kind, request.at.pack().tobytes(), request.needed.tobytes()
        blocks = self._shared.get(question, sum(map(len, holders.values())), read)
        return jax.tree.map(lambda x: x[list(holders).index(request.shard[0]) :: count], blocks)

    def read_and_finish(self, schedule: Schedule, length: int, at: Position, finish: Finish) -> Any:
        """`finish(blocks)` for the blocks of one chain or a stack, with the chains on axis 0."""
        self._begin_again_in_a_fork()
        chains = np.atleast_2d(at.pack())
        return self._next(schedule, length, chains, len(chains), 1, finish)

    def forget(self, finish: Finish) -> None:
        """Drops the blocks that were read ahead for `finish`."""
        self._begin_again_in_a_fork()
        with self._lock:
            for kind, chains in list(self._loops):
                if finish is kind[-1]:
                    self._loops.pop((kind, chains)).cancel()

    def __stands_for__(self) -> PyTree:
        """Some rows, by which a run knows a second loader that its step reads from."""
        indices = sample(len(self.table), min(len(self.table), self.table.first_rows or 4096))
        return self.table.read_as(indices, self.spec, Seeds.fixed(len(indices)))

    def gather(self, indices: np.ndarray) -> PyTree:
        """Rows that compiled code asks for by their numbers. Nothing can be read ahead for it."""
        self._chunks.limit = self._chunks.limit or self.budget.divide(1, 1, 1).chunk_bytes
        with self._chunks.lent():
            return self.table.read_as(indices.astype(np.int64), self.spec)

    def stats(self) -> Stats:
        held = self._held()
        stats = Stats(**self._counts)
        return stats._replace(bytes_held=held, peak_bytes_held=max(stats.peak_bytes_held, held))

    def close(self) -> None:
        self._begin_again_in_a_fork()
        self._keep_latest(0)
        self._threads.close()
        self._shared.clear()
        self._chunks.close()
        self.table.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self.table, self.budget, self._workers, self.spec)

    def _next(
        self,
        schedule: Schedule,
        length: int,
        chains: np.ndarray,
        lanes: int,
        devices: int,
        finish: Finish | None = None,
    ) -> Any:
        """The block of `chains`, which are some or all of the `lanes` that a device runs."""
        kind = id(schedule.order), schedule.width, length, finish
        with self._lock:  # No other thread finds it until it is put back.
            ahead = self._loops.pop((kind, chains.tobytes()), None)
        ahead = ahead or self._start(schedule, length, chains, lanes, devices, finish)
        ready = ahead.is_ready
        asked = time.perf_counter()
        block = ahead.take()
        with self._lock:
            if twin := self._loops.pop((kind, ahead.next_chains), None):
                twin.cancel()
            self._loops[kind, ahead.next_chains] = ahead
            counts = self._counts
            counts["blocks_served"] += 1
            counts["read_ahead_hits"] += ready
            counts["waited_seconds"] += time.perf_counter() - asked
        return block

    def _start(
        self,
        schedule: Schedule,
        length: int,
        chains: np.ndarray,
        lanes: int,
        devices: int,
        finish: Finish | None,
    ) -> ReadAhead:
        """A read-ahead for a request that was not foreseen."""
        budget = self.budget.of_width(schedule.width)
        most_blocks = min(
            budget.blocks_in_read(lanes * devices, length), schedule.most_steps // length
        )
        shares = budget.divide(lanes, most_blocks * length, devices)
        self._chunks.limit = shares.chunk_bytes
        self._keep_latest(shares.loops - 1)
        drawn_rows = budget.draw_bytes // _DRAW_BYTES
        most_drawn = min(drawn_rows // (lanes * schedule.width), schedule.most_steps) // length
        pace = Pace(shares.reads_ahead, most_blocks, most_drawn, budget.decodes)
        read = functools.partial(self._read, schedule, length, finish)
        return ReadAhead(schedule, length, chains.copy(), read, self._threads, pace)

    def _keep_latest(self, count: int) -> None:
        with self._lock:
            while len(self._loops) > count:
                self._loops.pop(next(iter(self._loops))).cancel()

    def _read(
        self, schedule: Schedule, length: int, finish: Finish | None, at: Position, draw: Draw
    ) -> list[Any]:
        """The blocks that start `at` some positions, from one read of the table."""
        seeds = None
        if self.table.random_maps:
            words = schedule.seeds(schedule.starts(at, length), Domain.HOST_MAP).words
            seeds = Seeds(words.reshape(-1, 2))
        with self._chunks.lent():
            rows = self.table.read_as(draw.row.ravel().astype(np.int64), self.spec, seeds)
        held = self._held(draw.row.size)
        with self._lock:
            self._counts["blocks_read"] += len(draw.row)
            self._counts["rows_read"] += draw.row.size
            self._counts["peak_bytes_held"] = max(self._counts["peak_bytes_held"], held)
        rows = jax.tree.map(lambda x: x.reshape(*draw.row.shape, *x.shape[1:]), rows)
        if finish is None:  # A callback takes only the arrays, and small blocks are many.
            return list(zip(*jax.tree.leaves(PackedBatches.of(rows, draw)), strict=True))
        blocks = Batches(rows, draw._replace(row=draw.row.astype(np.int32)))
        return list(map(finish, each_row(blocks)))

    def _held(self, more_rows: int = 0) -> int:
        rows = more_rows + sum(ahead.rows_held for ahead in list(self._loops.values()))
        return rows * row_bytes(self.spec) + self._chunks.held

    def _warn_of_waste(self, factor: float) -> None:
        chunk_rows = self.table.chunk_rows or 1
        chunk_bytes = chunk_rows * row_bytes(self.table.spec)
        if chunk_bytes > self._chunks.limit:
            warnings.warn(
                f"this loader decodes {factor:.0f} times as many rows as it uses, because one "
                f"chunk of {chunk_rows} rows takes {chunk_bytes} bytes, more than memory_limit="
                f"{self.budget.total} keeps. Store the data in smaller chunks (Parquet's "
                "row_group_size), or raise memory_limit well above that.",
                stacklevel=1,
            )
            return
        # Two windows are in use when a block spans the end of one.
        window = max(1, self._chunks.limit // (2 * chunk_bytes))
        warnings.warn(
            f"this loader decodes {factor:.0f} times as many rows as it uses, because its order "
            f"jumps between more chunks than memory_limit={self.budget.total} keeps. Use "
            f"order=BlockShuffle({chunk_rows}, window={window}), with the window divided by the "
            f"number of chains, or raise memory_limit well above {self._chunks.total}.",
            stacklevel=1,
        )


def _spread(blocks: np.ndarray, needed: np.ndarray) -> np.ndarray:
    spread = np.zeros((len(needed), *blocks.shape[1:]), blocks.dtype)
    spread[needed] = blocks
    return spread
