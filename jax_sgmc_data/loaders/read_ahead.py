"""Reads the batches that one loop will ask for next, many at a time and on other threads.

The order says which rows come, for all chains and far ahead. `Pace` says how many to fetch at once,
`pools.py` fetches them, and the loop cuts its blocks from the result.
"""

import collections
import functools
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from jax_sgmc_data.base.failures import Failure, attempt
from jax_sgmc_data.loaders.pools import Pool
from jax_sgmc_data.loaders.sizes import Read
from jax_sgmc_data.loaders.state import PackedBatches
from jax_sgmc_data.orders.schedule import Position, Schedule

_READS_DRAWN_TOGETHER = 32

T = TypeVar("T")
_Work = Callable[[], Pool | Failure]


class Drawn(NamedTuple):
    """What the order gives for some steps.

    Attributes:
        starts: The packed position of each chain before each step, and after the last.
        words: The packed row, mask and weight of each slot, as `[step, chain, slot, word]`.
    """

    starts: np.ndarray
    words: np.ndarray

    @classmethod
    def of(cls, schedule: Schedule, chains: np.ndarray, steps: int, at_once: int) -> "Drawn":
        """The `steps` from the packed positions of `chains` on, about `at_once` slots at a time."""
        at = Position.unpack(np.broadcast_to(chains, (steps + 1, *chains.shape)))
        starts = schedule.after(at, np.arange(steps + 1, dtype=np.uint32)[:, None, None]).pack()
        starts[0] = chains
        count = PackedBatches.word_count(schedule.weight_dtype)
        words = np.empty((steps, len(chains), schedule.width, count), np.uint32)
        length = -(-steps // max(1, round(words[..., 0].size / at_once)))
        for first in range(0, steps, length):
            some = slice(first, min(first + length, steps))
            # With the chains first, each one's slots lie together, which some orders gain by.
            at = Position.unpack(starts[some].swapaxes(0, 1))
            PackedBatches.pack_into(words[some].swapaxes(0, 1), schedule.draw(at))
        return cls(starts, words)

    def part(self, first: int, stop: int) -> "Drawn":
        return Drawn(self.starts[first : stop + 1], self.words[first:stop])


class Fetcher(Protocol):
    """What a `ReadAhead` needs of its reader."""

    room: int

    def plan(self, length: int) -> Read:
        """What the next read should be, for blocks of this `length`."""

    def prepare(
        self, read: Read, drawn: Drawn, spare: list[np.ndarray] | None
    ) -> Callable[[], Pool]:
        """Makes room for that read, and gives what does it, on any thread."""

    def submit(self, work: Callable[[], T]) -> Future[T]: ...

    def note_use(self, steps: int, seconds: float) -> None: ...

    def start_again(self) -> None:
        """Gives up the reads that are under way, and makes the next one a single block."""


class ReadAhead:
    """Gives the steps of some chains one after another. Only one thread at a time may take them.

    Attributes:
        next_chains: The bytes of the packed positions of the next step.
    """

    _drawn: Drawn
    _used: int
    _steps: int

    def __init__(self, schedule: Schedule, chains: np.ndarray, fetcher: Fetcher) -> None:
        self._schedule, self.fetcher = schedule, fetcher
        self._planned: collections.deque[tuple[Drawn, _Work, Future[Pool | Failure]]] = (
            collections.deque()
        )
        self._start(chains)

    @property
    def is_ready(self) -> bool:
        """Whether the next step has been read."""
        if self._used < self._steps:
            return True
        return bool(self._planned and self._planned[0][2].done())

    @property
    def slots_held(self) -> int:
        done = [drawn for drawn, _, result in list(self._planned) if result.done()]
        steps = sum(len(drawn.words) for drawn in done)
        if self._pool:  # Blocks that are views of a pool count where they went.
            steps += self._steps - (self._used if self._pool.picks is None else 0)
        return steps * len(self._unplanned.starts[0]) * self._schedule.width

    def take(self, length: int) -> list[np.ndarray]:
        """The next steps: each field, and then the packed draw, as `[step, chain, slot, ...]`.

        If they cannot be read, this raises the error, and is of no more use.
        """
        parts, left = [], length
        while left:
            if self._used == self._steps:
                self._advance(length, left)
            assert self._pool is not None
            steps = slice(self._used, min(self._used + left, self._steps))
            parts.append([*self._pool.cut(steps), self._drawn.words[steps]])
            self._used, left = steps.stop, left - (steps.stop - steps.start)
        self.next_chains = self._drawn.starts[self._used].tobytes()
        return parts[0] if len(parts) == 1 else list(map(np.concatenate, zip(*parts, strict=True)))

    def go_back_or_on_to(self, chains: np.ndarray) -> bool:
        """Makes these positions the next, if they lie in the pool that is in use."""
        starts = self._drawn.starts[: self._steps]
        if starts.shape[1:] != chains.shape:
            return False
        candidates = np.flatnonzero(starts[:, 0, 4] == chains[0, 4])
        found = [step for step in candidates.tolist() if np.array_equal(starts[step], chains)]
        if found:
            self._used, self.next_chains = found[0], chains.tobytes()
        return bool(found)

    def cancel(self) -> None:
        """Withdraws the reads that have not ended."""
        self.fetcher.start_again()
        while self._planned:
            self._planned.pop()[2].cancel()

    def _start(self, chains: np.ndarray) -> None:
        self.next_chains = chains.tobytes()
        self._unplanned = self._drawn = _nothing_at(chains)
        self._drawing: Future[Drawn] | None = None
        self._pool: Pool | None = None
        self._spare: list[np.ndarray] | None = None
        self._used = self._steps = 0
        self._served_at = 0.0

    def _advance(self, length: int, left: int) -> None:
        """Moves on to the next pool, of which the block being taken wants `left` more steps."""
        if self._pool:
            self.fetcher.note_use(self._steps, time.perf_counter() - self._served_at)
            self._spare = None if self._pool.picks is None else self._pool.fields
        chains = self._drawn.starts[self._steps].copy()
        self._pool, self._drawn, self._used, self._steps = None, _nothing_at(chains), 0, 0
        drawn, pool = self._next_pool(length, left)
        if isinstance(pool, Failure):
            self.cancel()
            if len(drawn.words) <= left:
                raise pool.error
            self._start(chains)  # The fault may lie in a later block.
            return self._advance(length, left)
        self._pool, self._drawn, self._steps = pool, drawn, len(drawn.words)
        self._plan_ahead(length, self._steps - left)
        self._served_at = time.perf_counter()

    def _next_pool(self, length: int, left: int) -> tuple[Drawn, Pool | Failure]:
        if not self._planned:  # Other reads start only after this one, so that they do not slow it.
            drawn, work = self._plan(self.fetcher.plan(length), length, -left)
            return drawn, work()
        drawn, work, result = self._planned.popleft()
        self._plan_ahead(length, len(drawn.words) - left)
        return drawn, work() if result.cancel() else result.result()

    def _plan_ahead(self, length: int, surplus: int) -> None:
        """`surplus` is what the pool in use has beyond the end of the block being taken."""
        while len(self._planned) < (read := self.fetcher.plan(length)).ahead:
            planned = sum(len(drawn.words) for drawn, *_ in self._planned)
            found = attempt(self._plan, read, length, surplus + planned)
            if isinstance(found, Failure):  # A user's order fails when its own block is asked for.
                return
            drawn, work = found
            self._planned.append((drawn, work, self.fetcher.submit(work)))

    def _plan(self, read: Read, length: int, surplus: int) -> tuple[Drawn, _Work]:
        """The read after the last that was planned. It ends with a block."""
        steps = read.steps - surplus % length
        chains = self._unplanned.starts[0]
        draw = functools.partial(Drawn.of, self._schedule, at_once=read.drawn_slots)
        fitting = read.drawn_slots // (len(chains) * self._schedule.width)
        many = min(fitting, _READS_DRAWN_TOGETHER * steps, self._schedule.most_steps)
        many = max(1, many // steps) * steps
        if (drawing := self._drawing) and not drawing.cancel() and not drawing.exception():
            self._unplanned = drawing.result()
        if len(self._unplanned.words) < steps:
            found = attempt(draw, chains, many)
            if isinstance(found, Failure):  # It may be at fault only in later blocks.
                steps = length - surplus % length
                found = draw(chains, steps)
            self._unplanned = found
        drawn, rest = self._unplanned.part(0, steps), len(self._unplanned.words)
        self._unplanned, self._drawing = self._unplanned.part(steps, rest), None
        if rest == steps:
            self._unplanned = _nothing_at(drawn.starts[-1])
            # A reading thread with time to spare draws too. There each NumPy call has to win the
            # GIL back, which only long ones repay.
            has_slack = self._planned and self._planned[-1][2].done()
            if has_slack and not read.is_sweep and 2 * many > fitting:
                self._drawing = self.fetcher.submit(functools.partial(draw, drawn.starts[-1], many))
        spare, self._spare = self._spare, None
        return drawn, functools.partial(attempt, self.fetcher.prepare(read, drawn, spare))


def _nothing_at(chains: np.ndarray) -> Drawn:
    return Drawn(chains[None].copy(), np.empty(0, np.uint32))
