"""Runs a stream's steps on worker processes, in an order that does not depend on timing.

The work goes in rounds. In each, every worker takes the same number of inputs, a bundle: dealt to
it in turn, or from its own part of the origin. It returns what its steps gave meanwhile, each with
the position of the latest input. Outputs are merged by that position and then by worker, so the
size of the bundles, which follows the speed of the work, cannot show in the result.
"""

import collections
import dataclasses
import itertools
import math
import operator
import random
import sys
import time
from typing import Any, NamedTuple

import numpy as np

from jax_sgmc_data.base.failures import Failure
from jax_sgmc_data.base.warning import warn
from jax_sgmc_data.streams.passes import GLOBALS, Items, Origin, Pass, Step, through
from jax_sgmc_data.streams.steps import Prefetch, Skip, SkipErrors, Take
from jax_sgmc_data.workers.channel import DEPTH, Channel
from jax_sgmc_data.workers.child import explained
from jax_sgmc_data.workers.pool import Pool, pickled

# A bundle is long enough to hide the cost of a message, and small enough for the CPU's caches.
_BUNDLE_SECONDS, _BUNDLE_BYTES, _BUNDLE_ITEMS = 0.02, 2**21, 4096


class _Reply(NamedTuple):
    outputs: list[tuple[int, Any]]
    seconds: float
    skipped: list[dict[str, int]]
    ended: bool
    dropped: dict[tuple[int, int, int], int]


class Parallel:
    """An origin that is another one and its steps, on `count` processes or, for 0, in this one."""

    makes_parts = False

    def __init__(
        self, name: str, origin: Origin, steps: tuple[Step, ...], count: int, seed: int
    ) -> None:
        self._name, self._origin, self._count, self._seed = name, origin, count, seed
        works = (i for i, step in enumerate(steps) if step.is_work)
        first = 0 if origin.makes_parts else next(works, len(steps))
        # Only the merged items can be counted, so `take` and `skip` end the workers' steps.
        counts = (i for i in range(first, len(steps)) if isinstance(steps[i], Take | Skip))
        last = next(counts, len(steps))
        self._here, self._there, self._after = steps[:first], steps[first:last], steps[last:]
        if count and any(step.is_work for step in self._after):
            raise ValueError(
                f"workers cannot follow {name}: take and skip count the items of all workers, so "
                "the maps and filters after them would not run there. Put them after workers."
            )
        self.has_work = origin.makes_parts or bool(self._there)
        if any(isinstance(step, Prefetch) for step in self._there):
            raise ValueError(
                f"workers cannot follow {name}: prefetch belongs in the process that uses the "
                "items. Put it after workers."
            )
        if count:
            pickled(name, self._job(0, 0))

    def __call__(self, run: Pass) -> Items:
        run = dataclasses.replace(run, seed=self._seed)
        return through(self._after, self._merged(run), run)

    def _merged(self, run: Pass) -> Items:
        if not self._count:
            yield from through(self._here + self._there, self._origin(run), run)
            return
        skips = [step for step in self._there if isinstance(step, SkipErrors)]
        for step in skips:
            run.resources.callback(step.log)
        inputs = None if self._origin.makes_parts else through(self._here, self._origin(run), run)
        pool = Pool(self._name, [self._job(run.number, index) for index in range(self._count)])
        run.resources.callback(pool.close)  # Reaches it while a prefetching thread waits in here.
        try:
            yield from self._rounds(pool, inputs, skips)
        finally:
            pool.close()

    def _job(self, number: int, index: int) -> "_Job":
        steps = tuple(s.for_worker() if isinstance(s, SkipErrors) else s for s in self._there)
        origin = self._origin if self._origin.makes_parts else None
        return _Job(origin, steps, Pass(number, self._seed, index, self._count))

    def _rounds(self, pool: Pool, inputs: Items | None, skips: list[SkipErrors]) -> Items:
        active = list(range(self._count))
        bundles = _Bundles(math.prod(step.gathers for step in self._there))
        dropped: collections.Counter[tuple[int, int, int]] = collections.Counter()
        asked: collections.deque[tuple[int, float]] = collections.deque()

        def ask() -> None:
            size, start = bundles.size, time.perf_counter()
            dealt = None if inputs is None else list(itertools.islice(inputs, size * self._count))
            asked.append((size, time.perf_counter() - start))
            for index in active:
                pool.send(index, (size, dealt and dealt[index :: self._count]))

        for _ in range(DEPTH - 1):
            ask()
        while active:
            moved = pool.bytes_moved
            ask()
            replies = {index: pool.receive(index) for index in active}
            size, dealing = asked.popleft()
            seconds = max(dealing, *(reply.seconds for reply in replies.values()))
            bundles.adapt(size, seconds, (pool.bytes_moved - moved) / len(active))
            outputs = []
            for index, reply in replies.items():
                outputs += reply.outputs
                for step, skipped in zip(skips, reply.skipped, strict=True):
                    step.record(skipped)
                if reply.ended:
                    active.remove(index)
                    dropped.update(reply.dropped)
            outputs.sort(key=operator.itemgetter(0))
            yield from map(operator.itemgetter(1), outputs)
        if lost := sum(count - count % size for (_, _, size), count in dropped.items()):
            warn(
                f"the {self._count} workers of {self._name} dropped {dropped.total()} items, "
                f"{lost} more than one process would, since each drops its own short last batch. "
                "Put workers() before the step that batches, or use remainder='keep'."
            )


class _Bundles:
    """Chooses how many inputs a worker gets at once: a multiple of what makes one batch."""

    def __init__(self, unit: int) -> None:
        self.size = self._unit = unit
        self._cost = 0.0

    def adapt(self, size: int, seconds: float, moved: float) -> None:
        cost = max(seconds / _BUNDLE_SECONDS, moved / _BUNDLE_BYTES) / size
        self._cost = max(cost, self._cost / 2, 1 / _BUNDLE_ITEMS)
        wanted = int(min(1 / self._cost, 4 * size))
        self.size = max(1, wanted // self._unit) * self._unit


class _Job:
    """A worker's half. Its steps pull inputs, and it replies whenever a bundle is used up."""

    def __init__(self, origin: Origin | None, steps: tuple[Step, ...], run: Pass) -> None:
        self._origin, self._steps, self._run = origin, steps, run
        self._outputs: list[tuple[int, Any]] = []
        self._position, self._started = 0, 0.0

    def __call__(self, channel: Channel) -> None:
        _seed_globals(self._run)
        inputs = self._inputs(channel, channel.receive())
        for item in through(self._steps, inputs, self._run):
            self._outputs.append((self._position, item))
            if type(item) is Failure:
                explained(item.error)
                if item.fatal:
                    break
        self._reply(channel, ended=True)

    def _inputs(self, channel: Channel, request: tuple[int, Any]) -> Items:
        own = self._origin and self._origin(self._run)
        while True:
            size, dealt = request
            self._started, end = time.perf_counter(), self._position + size
            for item in itertools.islice(own, size) if own else dealt:
                self._position += 1
                yield item
            if self._position < end:
                self._position += 1  # What the steps still hold comes after all inputs.
                return
            self._reply(channel, ended=False)
            request = channel.receive()

    def _reply(self, channel: Channel, ended: bool) -> None:
        skipped = [step.drain() for step in self._steps if isinstance(step, SkipErrors)]
        seconds = time.perf_counter() - self._started
        # A step has another id in each process, but the same place.
        places = {id(step): place for place, step in enumerate(self._steps)}
        counts = self._run.dropped.items()
        dropped = {(places[step], bucket, size): n for (step, bucket, size), n in counts}
        channel.send(_Reply(self._outputs, seconds, skipped, ended, dropped))
        self._outputs = []


def _seed_globals(run: Pass) -> None:
    """For functions that draw from a library's own generator."""
    for_python, for_numpy, for_torch = run.rng(GLOBALS, run.seed).integers(2**32, size=(3, 4))
    random.seed(for_python.tobytes())
    np.random.seed(for_numpy)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.manual_seed(int(for_torch[0]))
