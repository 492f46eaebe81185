"""The host's half of a `HostLoader`: NumPy only, since JAX can deadlock inside a callback."""

import collections
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jax_sgmc_data.base.failures import attempt
from jax_sgmc_data.base.fields import PyTree, device_spec, row_bytes
from jax_sgmc_data.base.likeness import digest_of
from jax_sgmc_data.base.warning import warn
from jax_sgmc_data.loaders import pools
from jax_sgmc_data.loaders.pools import Pool
from jax_sgmc_data.loaders.read_ahead import Drawn, ReadAhead
from jax_sgmc_data.loaders.sizes import MOST_LOOPS, WORTH_LESS_MIXING, HostSizes, Pace, Read, Shares
from jax_sgmc_data.loaders.store import Stats
from jax_sgmc_data.orders.hashing import Domain
from jax_sgmc_data.orders.keys import Seeds
from jax_sgmc_data.orders.schedule import POSITION_WORDS, Position, Schedule
from jax_sgmc_data.orders.words import Word, namespace, word
from jax_sgmc_data.sources.chunk_cache import ChunkCache
from jax_sgmc_data.sources.reading import MOST_THREADS, Reading
from jax_sgmc_data.sources.source import CHEAP_BYTES, Table
from jax_sgmc_data.transforms.same_rows import sample
from jax_sgmc_data.workers.threads import SharedCalls, Threads

Arrays: TypeAlias = list[np.ndarray]
"""The leaves of `PackedBatches`."""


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


class Reader:
    """Reads blocks for any number of loops, and shares the memory among them.

    What is read ahead is only a cache: any request, from any thread, gets the right rows.

    Attributes:
        spec: One row, in the types that it has on the device.
    """

    def __init__(
        self, table: Table, sizes: HostSizes, workers: int, spec: PyTree | None = None
    ) -> None:
        self.table = table
        self.sizes = sizes
        self.spec = device_spec(table.spec) if spec is None else spec
        self._workers = workers
        self._shared = _Shared(self, workers)

    def steps(
        self, schedule: Schedule, length: int, chains: np.ndarray, lanes: int = 0, devices: int = 1
    ) -> Arrays:
        """`length` steps of `chains`, which are packed positions, as `[step, chain, slot, ...]`.

        They are some or all of the `lanes` of one of the `devices` that ask side by side.
        """
        shared = self._state
        kind = id(schedule.order), schedule.width  # A full pass has another order.
        ahead = shared.claim(kind, chains)
        if ahead is None:
            sizes = self.sizes.but(width=schedule.width, devices=devices)
            loop = _Loop(shared, schedule, sizes, len(chains), lanes or len(chains))
            shared.keep_latest(loop.shares(length).loops - 1)
            attempt(loop.foresee, chains, length)  # A user's order fails in its own block.
            ahead = ReadAhead(schedule, chains, loop)
        ready, asked = ahead.is_ready, time.perf_counter()
        try:
            block = ahead.take(length)
        except BaseException:
            ahead.cancel()
            raise
        shared.put_back(kind, ahead, ready, time.perf_counter() - asked)
        return block

    def blocks(
        self, schedule: Schedule, length: int, words: np.ndarray, devices: int = 1
    ) -> Arrays:
        """A block for each lane of a packed `Request`, as `[lane, step, slot, ...]`."""
        chains, needed = Request.chains_of(words)
        if np.count_nonzero(needed) == len(needed):
            return [x.swapaxes(0, 1) for x in self.steps(schedule, length, chains, 0, devices)]
        needed = needed != 0
        # Devices fetch together, so perhaps no lane here needs a block. A read cannot be empty.
        needed[0] |= not needed.any()
        blocks = self.steps(schedule, length, chains[needed], len(chains), devices)
        return [_spread(x.swapaxes(0, 1), needed) for x in blocks]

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
        blocks = self._state.calls.get(question, sum(map(len, holders.values())), read)
        return [x[list(holders).index(request.shard[0]) :: count] for x in blocks]

    def gather(self, indices: np.ndarray) -> PyTree:
        """Rows that compiled code asks for by their numbers. Nothing can be read ahead for it."""
        shared = self._state
        if not shared.loops:
            shared.chunks.resize(self.sizes.shares(1, 1).chunk_bytes)
        reading = Reading(
            chunks=shared.chunks, threads=shared.helpers, most_threads=shared.most_threads
        )
        return self.table.read_as(indices.astype(np.int64), self.spec, reading)

    def stats(self) -> Stats:
        held, stats = self._state.held(), Stats(**self._state.counts)
        return stats._replace(bytes_held=held, peak_bytes_held=max(stats.peak_bytes_held, held))

    def close(self) -> None:
        self._state.close()
        self.table.close()

    def __stands_for__(self) -> np.ndarray:
        """A digest of up to 64 MiB of rows, by which a run knows a second loader in its step."""
        most = self.table.first_rows or max(1, CHEAP_BYTES // max(1, self.table.widest_row()))
        indices = sample(len(self.table), min(len(self.table), most))
        rows = self.table.read_as(indices, self.spec, Reading(Seeds.fixed(len(indices))))
        return np.frombuffer(digest_of(*jax.tree.leaves(rows)).encode(), np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self.table, self.sizes, self._workers, self.spec)

    @property
    def _state(self) -> "_Shared":
        if self._shared.process != os.getpid():  # A fork has none of its threads.
            self._shared = _Shared(self, self._workers)
        return self._shared


class _Shared:
    """All of a reader that holds locks, threads or memory, in one process.

    Attributes:
        loops: Those that are being read for, or that have their read-ahead kept.
        turns: How many loops are known to take turns with large pools.
    """

    def __init__(self, reader: Reader, workers: int) -> None:
        self.table, self.spec, self.process = reader.table, reader.spec, os.getpid()
        self.workers, self.helpers = Threads(workers), Threads(MOST_THREADS)
        self.most_threads = reader.sizes.threads(reader.table.chunk_rows)
        self.calls = SharedCalls()
        self.chunks = ChunkCache(reader.sizes.total, reader.table.decoded_bytes)
        self.counts = Stats()._asdict()
        self.loops: weakref.WeakSet[_Loop] = weakref.WeakSet()
        self.turns, self.has_warned = 1, False
        self.lock = threading.RLock()
        # What each loop has read ahead, by the step that it asks for next. The latest is last.
        self._idle: dict[tuple[Hashable, bytes], ReadAhead] = {}
        self._displaced: collections.deque[Hashable] = collections.deque(maxlen=MOST_LOOPS)

    def claim(self, kind: Hashable, chains: np.ndarray) -> ReadAhead | None:
        """What was read ahead for these positions. No other thread finds it until it is back."""
        key = kind, chains.tobytes()
        with self.lock:
            if ahead := self._idle.pop(key, None):
                return ahead
            for other, ahead in self._idle.items():
                if other[0] == kind and ahead.go_back_or_on_to(chains):
                    return self._idle.pop(other)
            if key in self._displaced:
                self._displaced.remove(key)
                self.turns = min(self.turns + 1, MOST_LOOPS)
        return None

    def put_back(self, kind: Hashable, ahead: ReadAhead, was_ready: bool, waited: float) -> None:
        key, counts = (kind, ahead.next_chains), self.counts
        with self.lock:
            if twin := self._idle.pop(key, None):
                twin.cancel()
            self._idle[key] = ahead
            counts["blocks_served"] += 1
            counts["read_ahead_hits"] += was_ready
            counts["waited_seconds"] += waited

    def keep_latest(self, count: int, with_pools: bool = False) -> None:
        """Drops the read-ahead of all but `count` other loops, or of those `with_pools`."""
        with self.lock:
            keys = [key for key, x in self._idle.items() if x.fetcher.room or not with_pools]
            for key in keys[: max(0, len(keys) - count)]:
                if self._idle[key].fetcher.room:
                    self._displaced.append(key)
                self._idle.pop(key).cancel()

    def held(self, more_slots: int = 0) -> int:
        slots = more_slots + sum(ahead.slots_held for ahead in list(self._idle.values()))
        return slots * row_bytes(self.spec) + self.chunks.held

    def close(self) -> None:
        self.keep_latest(0)
        self._displaced.clear()
        for each in (self.workers, self.helpers):
            each.close()
        self.calls.clear()
        self.chunks.clear()


class _Loop:
    """The `Fetcher` of one loop, of `chains` of the `lanes` that a device runs.

    Attributes:
        room: The bytes that its pools may take.
    """

    def __init__(
        self, shared: _Shared, schedule: Schedule, sizes: HostSizes, chains: int, lanes: int
    ) -> None:
        table = shared.table
        self._shared, self._schedule, self._sizes = shared, schedule, sizes
        self.shares: Callable[[int], Shares] = functools.cache(
            functools.partial(sizes.shares, lanes)
        )
        self._pace = Pace(sizes, chains * schedule.width, table)
        self.note_use, self.submit = self._pace.note_use, shared.workers.submit
        self.room = self._round = self._length = 0
        with shared.lock:
            shared.loops.add(self)

    def foresee(self, chains: np.ndarray, length: int) -> None:
        """Shows the pace how many chunks the first steps from these positions touch."""
        table, shares = self._shared.table, self.shares(length)
        if table.chunk_rows and table.decoded_bytes > shares.chunk_bytes:
            slots = len(chains) * self._schedule.width
            steps = max(1, min(shares.drawn_slots // 4 // slots, self._schedule.most_steps))
            rows = Drawn.of(self._schedule, chains, steps, shares.drawn_slots).words[..., 0]
            touched = len(np.unique(table.chunk_of(rows.ravel().astype(np.int64))))
            row = min(self._sizes.row_bytes, table.decoded_bytes / len(table))
            self._pace.foresee(rows.size, int(touched * table.chunk_rows * row), shares.chunk_bytes)

    def plan(self, length: int) -> Read:
        shared, shares = self._shared, self.shares(length)
        self._length = length
        loops = max(shared.turns, self._sizes.devices)
        room = (shares.pool_bytes - shared.chunks.small_bytes) // loops
        return self._pace.next(length, shares, room, shared.chunks.total <= shares.chunk_bytes)

    def prepare(self, read: Read, drawn: Drawn, spare: Arrays | None) -> Callable[[], Pool]:
        shared, shares = self._shared, self.shares(self._length)
        self._pace.note_start(read.steps)
        self.room = read.room
        if read.room:
            shared.keep_latest(max(shared.turns, self._sizes.devices) - 1, with_pools=True)
        with shared.lock:
            pooled = sum(loop.room for loop in shared.loops)
        shared.chunks.resize(shares.pool_bytes - pooled if pooled else shares.chunk_bytes)
        slots = read.steps * drawn.words[0, ..., 0].size
        fields = pools.room_for(shared.spec, slots, spare) if read.is_sweep else None
        return functools.partial(self._fetch, read, drawn, fields, shares.piece_rows, self._round)

    def start_again(self) -> None:
        self._pace.note_start(0)
        self._round += 1
        self.room = 0

    def _fetch(
        self, read: Read, drawn: Drawn, fields: Arrays | None, piece_rows: int, begun_in: int
    ) -> Pool:
        shared, rows, seeds = self._shared, drawn.words[..., 0], None
        if shared.table.random_maps:
            words = self._schedule.seeds(Position.unpack(drawn.starts[:-1]), Domain.HOST_MAP).words
            seeds = Seeds(words.reshape(-1, 2))
        reading = Reading(
            seeds, shared.chunks, not read.is_sweep, shared.helpers, shared.most_threads
        )
        arguments = shared.table, shared.spec, rows, reading
        if fields is None:
            pool, cost = pools.read_directly(*arguments)
        else:
            is_wanted = lambda: self._round == begun_in  # noqa: E731
            pool, cost = pools.read_in_stored_order(*arguments, piece_rows, fields, is_wanted)
        self._pace.note_read(read.steps, cost, self.shares(self._length).chunk_bytes)
        held = shared.held(rows.size)
        with shared.lock:
            counts = shared.counts
            counts["blocks_read"] += -(-len(rows) // self._length)
            counts["rows_read"] += rows.size
            counts["peak_bytes_held"] = max(counts["peak_bytes_held"], held)
        waste = cost.decoded_bytes / (rows.size * max(1, self._sizes.row_bytes))
        if read.is_longest and waste > WORTH_LESS_MIXING and not shared.has_warned:
            shared.has_warned = True
            self._warn_of_waste(waste)
        return pool

    def _warn_of_waste(self, factor: float) -> None:
        table, chunks, total = self._shared.table, self._shared.chunks, self._sizes.total
        chunk_rows = table.chunk_rows or 1
        chunk_bytes = chunk_rows * max(1, chunks.total // len(table))
        if window := self._sizes.window(chunk_bytes):
            cause = f"the data takes {chunks.total} bytes, many times memory_limit={total}"
            remedy = (
                f"Raise memory_limit, or if the rows are not sorted, use order=BlockShuffle("
                f"{chunk_rows}, window={window}), with the window divided by the number of chains"
            )
        else:
            cause = (
                f"one chunk of {chunk_rows} rows takes {chunk_bytes} bytes, more than "
                f"memory_limit={total} keeps"
            )
            remedy = (
                "Store the data in smaller chunks (Parquet's row_group_size), or raise "
                "memory_limit well above that"
            )
        warn(
            f"this loader decodes {factor:.0f} times as many rows as it uses, because "
            f"{cause}. {remedy}."
        )


def _spread(blocks: np.ndarray, needed: np.ndarray) -> np.ndarray:
    spread = np.zeros((len(needed), *blocks.shape[1:]), blocks.dtype)
    spread[needed] = blocks
    return spread
