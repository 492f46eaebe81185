"""Reads the blocks that a loop will ask for next, several at a time and on other threads.

A loop asks for small blocks, but the order, the gather and Python cost less a row when many rows
are read at once. So one read covers many blocks. The first covers only one, which lets a slow
source give its first batch at once, and each later read is twice as long, up to a limit.
"""

import collections
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from jax_sgmc_data.base.failures import Failure, attempt
from jax_sgmc_data.orders.schedule import POSITION_WORDS, Draw, Position, Schedule
from jax_sgmc_data.workers.threads import Threads, fulfil

# A read that takes this long gets no longer, unless the last doubling made each row cheaper.
_SLOW_SECONDS = 0.1
_READS_DRAWN_TOGETHER = 32
# A loop starves if reading takes this many times as long as its own work, over some 30 reads.
_STARVING_RATIO, _DECAY = 2, 0.97


class Pace(NamedTuple):
    """How far a `ReadAhead` may go.

    Attributes:
        reads_ahead: The reads that are under way or done, beside the one in use.
        most_blocks: The blocks in one read.
        most_drawn: The blocks whose row numbers are worked out together.
        decodes: Whether reads decode chunks. Longer reads then pay off, however slow they are.
    """

    reads_ahead: int
    most_blocks: int
    most_drawn: int
    decodes: bool


class _Draws:
    """The row numbers of `count` blocks.

    An order is a few hundred NumPy calls, whose fixed cost is most of the time for a short read.
    They run on the loop's own thread: on another, each call would have to win the GIL back.

    Attributes:
        starts: The packed position of each chain before each block, and after the last.
    """

    def __init__(self, schedule: Schedule, length: int, chains: np.ndarray, count: int) -> None:
        at = Position.unpack(np.broadcast_to(chains, (count + 1, *chains.shape)))
        steps = np.arange(0, (count + 1) * length, length, dtype=np.uint32)
        self.starts = schedule.after(at, steps[:, None, None]).pack()
        self.starts[0] = chains
        self.count = count
        self._draw = functools.partial(schedule.block, steps=length)
        self._all = attempt(self._of, slice(0, count))

    def of(self, blocks: slice) -> tuple[Position, Draw]:
        """Where some blocks start, and their rows. Both begin with the axes `[block, chain]`."""
        at = Position.unpack(self.starts[blocks])
        if isinstance(self._all, Failure):  # A user's order may be at fault only in other blocks.
            return at, self._of(blocks)
        return at, Draw(*(x[blocks] for x in self._all))

    def _of(self, blocks: slice) -> Draw:
        starts = self.starts[blocks]
        flat = self._draw(Position.unpack(starts.reshape(-1, POSITION_WORDS)))
        return Draw(*(x.reshape(*starts.shape[:2], *x.shape[1:]) for x in flat))


class _Read(NamedTuple):
    """Some of the blocks of `draws`."""

    draws: _Draws
    blocks: slice

    @property
    def size(self) -> int:
        return self.blocks.stop - self.blocks.start


class ReadAhead:
    """Gives the blocks of some chains one after another. Only one thread at a time may take them.

    Args:
        schedule: What the rows follow from.
        length: The batches in a block.
        chains: The packed position at which each chain starts.
        read: Gives a list of blocks for what `_Draws.of` returns. Any thread may call it.
        threads: Where the reads run.
        pace: How far to read ahead.

    Attributes:
        next_chains: The bytes of the packed positions of the next block.
    """

    def __init__(
        self,
        schedule: Schedule,
        length: int,
        chains: np.ndarray,
        read: Callable[[Position, Draw], list[Any]],
        threads: Threads,
        pace: Pace,
    ) -> None:
        self._draws_from = functools.partial(_Draws, schedule, length)
        self._rows_in_block = len(chains) * length * schedule.width
        self._read = read
        self._threads = threads
        self._pace = pace
        self._blocks: collections.deque[tuple[Any, bytes]] = collections.deque()
        self._planned: collections.deque[tuple[_Read, Future[Any]]] = collections.deque()
        self._hunger = 0.0
        self._last_served: tuple[float, float] | None = None  # When, and how long its read took.
        self._start(chains)

    @property
    def is_ready(self) -> bool:
        """Whether the next block has been read."""
        return bool(self._blocks or (self._planned and self._planned[0][1].done()))

    @property
    def rows_held(self) -> int:
        done = sum(read.size for read, result in list(self._planned) if result.done())
        return (len(self._blocks) + done) * self._rows_in_block

    def take(self) -> Any:
        """The next block. If it cannot be read, this raises the error, and is of no more use."""
        while not self._blocks:
            self._advance()
        block, self.next_chains = self._blocks.popleft()
        return block

    def cancel(self) -> None:
        """Withdraws the reads that have not started."""
        while self._planned:
            _, result = self._planned.pop()
            result.cancel()

    def _start(self, chains: np.ndarray) -> None:
        self.next_chains = chains.tobytes()
        self._unplanned = chains
        self._last: _Read | None = None
        self._count = 1
        self._seconds: dict[int, float] = {}

    def _advance(self) -> None:
        """Gets the blocks of the next read."""
        if self._last_served:
            served, reading = self._last_served
            working = time.perf_counter() - served
            # The floor keeps one long pause, as for compiling, from outweighing many reads.
            want = max(reading - _STARVING_RATIO * working, -reading)
            self._hunger = _DECAY * self._hunger + want
        if self._planned:
            read, result = self._planned.popleft()
            self._plan_ahead()
            blocks = self._run(read) if result.cancel() else result.result()
        else:  # Other reads start only after this one, so that they do not slow it.
            read = self._plan()
            blocks = self._run(read)
        if not isinstance(blocks, Failure):
            self._blocks.extend(blocks)
            self._plan_ahead()
            self._last_served = time.perf_counter(), self._seconds[read.size]
            return
        self.cancel()
        if read.size == 1:
            raise blocks.error
        self._start(read.draws.starts[read.blocks.start])  # The fault may lie in a later block.

    def _plan_ahead(self) -> None:
        # Gathering from chunks is many short NumPy calls, each of which hands the GIL over. For a
        # starving loop that costs more than one thread can save, so the loop reads for itself.
        if self._hunger > 0 and self._pace.decodes and self._threads.count == 1:
            return
        while len(self._planned) < self._pace.reads_ahead:
            read = self._plan()
            self._planned.append((read, self._threads.submit(functools.partial(self._run, read))))

    def _plan(self) -> _Read:
        """The read after the last that was planned."""
        if self._longer_pays():
            self._count = min(2 * self._count, self._pace.most_blocks)
        if self._last and self._last.blocks.stop < self._last.draws.count:
            draws, first = self._last.draws, self._last.blocks.stop
        else:
            reads = min(_READS_DRAWN_TOGETHER, max(1, self._pace.most_drawn // self._count))
            draws, first = self._draws_from(self._unplanned, reads * self._count), 0
            self._unplanned = draws.starts[-1]
        self._last = _Read(draws, slice(first, min(first + self._count, draws.count)))
        return self._last

    def _longer_pays(self) -> bool:
        seconds = self._seconds.get(self._count)
        if seconds is None:
            return False
        cheaper = seconds < 1.5 * self._seconds.get(self._count // 2, seconds)
        return seconds < _SLOW_SECONDS or cheaper or self._pace.decodes

    def _run(self, read: _Read) -> list[tuple[Any, bytes]] | Failure:
        """Each block of a read, with the `next_chains` after it."""
        started = time.perf_counter()
        blocks = attempt(lambda: self._read(*read.draws.of(read.blocks)))
        if isinstance(blocks, Failure):
            return blocks
        self._seconds[read.size] = time.perf_counter() - started
        ends = read.draws.starts[1:][read.blocks]
        return [(block, end.tobytes()) for block, end in zip(blocks, ends, strict=True)]


@dataclasses.dataclass
class _Entry:
    answer: Future[Any]
    claims: int = 0


class SharedReads:
    """Computes once what several callers are known to ask for at about the same time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[Hashable, _Entry] = {}

    def get(self, request: Hashable, callers: int, compute: Callable[[], Any]) -> Any:
        """`compute()`, which is kept until `callers` have asked for it."""
        with self._lock:
            entry = self._entries.setdefault(request, _Entry(Future()))
            entry.claims += 1
            first = entry.claims == 1
            if entry.claims >= callers:
                del self._entries[request]
            # Devices that run different chains leave answers that not everyone comes for.
            while len(self._entries) > callers:
                del self._entries[next(iter(self._entries))]
        if first:
            fulfil(entry.answer, compute)
        return entry.answer.result()

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
