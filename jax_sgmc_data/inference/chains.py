"""The chains of a run, which Python drives through the program of `legs.py`."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_sgmc_data.base.failures import Failure
from jax_sgmc_data.base.fields import PyTree, row_bytes, spec_of
from jax_sgmc_data.base.likeness import Likeness
from jax_sgmc_data.base.operations import operations_of
from jax_sgmc_data.base.signals import holding_signals
from jax_sgmc_data.bridge import interrupts
from jax_sgmc_data.inference.carries import Home, team_of
from jax_sgmc_data.inference.legs import Layout, Leg, TracedStep, take_leg
from jax_sgmc_data.loaders.driver import Carried, ClosesOverTracer, drive, one_ahead
from jax_sgmc_data.loaders.loops import Step
from jax_sgmc_data.loaders.placement import to_host
from jax_sgmc_data.loaders.plan import Plan
from jax_sgmc_data.loaders.scans import resized
from jax_sgmc_data.loaders.state import Batches
from jax_sgmc_data.loaders.store import Store
from jax_sgmc_data.orders.schedule import Position
from jax_sgmc_data.orders.words import Word

NOT_TRACEABLE = (
    "run writes files, so it cannot be called inside jit, vmap or grad. For several chains pass "
    "chains=, and inside compiled code use loader.scan."
)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `run` that say what a step gets and which outputs are kept."""

    chains: int | None
    count: int | None
    burn_in: int
    thin: int

    @property
    def lanes(self) -> int:
        return self.chains or 1

    @property
    def batches(self) -> int:
        """How many batches a step takes."""
        return self.count or 1

    def next_kept(self, done: int) -> int:
        """The number of the first step after `done` steps whose output is kept."""
        first = self.burn_in + self.thin - 1
        return first if done <= first else done + (first - done) % self.thin


class Advance(NamedTuple):
    """What a leg gave.

    Attributes:
        steps: The steps done since the start of the run.
        carry: The carry after them.
        draws: The leg's kept outputs, as `[draw, ...]` for each leaf.
        not_finite: For each chain, the leg's first step whose output was not finite, or -1.
    """

    steps: int
    carry: PyTree
    draws: list[np.ndarray]
    not_finite: np.ndarray


class Chains:
    """Takes the steps of all chains, from the step `done` on.

    Attributes:
        team: The mesh that the loader or the carry lies on, whose processes all take each step.
        draw_spec: The shapes and types of one output of all chains, with words for typed keys.
        sizes: Those of the program.
    """

    def __init__(
        self,
        store: Store,
        plan: Plan,
        step: Step,
        settings: Settings,
        keys: np.ndarray,
        carry: PyTree,
        done: int,
    ) -> None:
        """`keys` has a row for each chain, and `carry` comes from `checked_carry`."""
        self._store, self._plan, self._settings = store, plan, settings
        self._keys, self._done = keys, done
        self.team = team = team_of(plan, carry)
        self._device_keys = team.replicate(keys)
        self._home = Home(team, carry, settings.chains)
        # A new function, so that it is traced with the values that `step` refers to now. Equal
        # traces still share a program.
        self._step = TracedStep(step)
        self.sizes = store.sizes(plan).run(settings.lanes, settings.batches, team.platform)
        layout = Layout(settings.chains, settings.count, settings.thin, self.sizes, team)
        loop = store.bound_loop(take_leg, plan, self._step, layout=layout)
        self._loop = Carried(loop, self._home.placed(carry))
        try:
            kept, _ = self._loop.prepare(0, *self._arguments(self._blank_block(), 0))
        except ClosesOverTracer:
            raise TypeError(NOT_TRACEABLE) from None
        self._loop.carry = self._home.placed(self._loop.carry)
        self.draw_spec = spec_of(kept, 1)
        self.sizes = self.sizes.with_outputs(row_bytes(self.draw_spec), settings.thin)

    @property
    def carry(self) -> PyTree:
        """The latest carry. If it is large, the next step deletes it."""
        return self._loop.carry

    def operations(self) -> Likeness:
        """What the step computes."""
        return operations_of(self._step.jaxpr)

    def restore(self, arrays: list[np.ndarray]) -> None:
        """Replaces the carry's values by these plain arrays, and leaves it on its devices."""
        self._loop.carry, self._loop.is_own = self._home.refilled(self.carry, arrays), True

    def advance(self, steps: int) -> Iterator[Advance | Failure]:
        """Takes `steps` steps. Each leg computes while the caller deals with the one before.

        If rows cannot be read, it gives the legs before them, and then the failure.
        """
        at = self._plan.position(self._keys, self._cursor())
        at = jax.tree.map(lambda x: np.broadcast_to(x, (len(self._keys), x.shape[-1])), at)
        # A signal need not wait for slow rows, unless other processes count on this one.
        waiting = functools.partial(holding_signals, self.team.spans_processes)
        lengths = self._lengths(self._done + steps)
        try:
            for finish in one_ahead(
                drive(self._store, self._plan, at, lengths, self._start, waiting)
            ):
                yield finish()
        except (Exception, KeyboardInterrupt) as error:
            yield Failure(error)

    def _lengths(self, stop: int) -> Iterator[int]:
        """The batches of each leg before the step `stop`."""
        settings, sizes, done = self._settings, self.sizes, self._done
        while done < stop:
            last_with_room = settings.next_kept(done) + (sizes.outputs - 1) * settings.thin
            steps = min(stop, done + sizes.leg, last_with_room + 1) - done
            yield steps * settings.batches
            done += steps

    def _start(self, block: Batches | None, at: Position, length: int) -> Callable[[], Advance]:
        """Starts a leg. The result waits for it."""
        settings, steps = self._settings, length // self._settings.batches
        first_kept, stop = settings.next_kept(self._done), self._done + steps
        kept, left = self._loop(0, *self._arguments(block, steps))
        carry = self._loop.carry = self._home.placed(self.carry)
        self._done = stop

        def finish() -> Advance:
            interrupts.wait_for((kept, left))
            count = len(range(first_kept, stop, settings.thin))
            draws = [to_host(x)[:count] for x in jax.tree.leaves(kept)] if count else []
            steps_left = to_host(left, np.int64).reshape(-1)
            return Advance(stop, carry, draws, np.where(steps_left, stop - steps_left, -1))

        return finish

    def _arguments(self, block: Batches | None, steps: int) -> tuple[Any, ...]:
        done, length = self._done, self.sizes.block * self._settings.batches
        first_kept = min(self._settings.next_kept(done) - done, self.sizes.leg)
        leg = Leg(divmod(done, 2**32), self._cursor(), steps, first_kept)
        block = jax.tree.map(functools.partial(_lengthened, length), block)
        return self._device_keys, self._plan.placement.send(block, 2), leg.pack()

    def _cursor(self) -> Word:
        return self._plan.whole.seek(self._done * self._settings.batches)

    def _blank_block(self) -> Batches | None:
        """A block of no batches, if the program takes blocks. It serves for tracing."""
        if self._store.owns_rows:
            return None
        spec = self._store.block_spec(self._plan, 0, len(self._keys))
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), spec)


def _lengthened(length: int, x: Any) -> Any:
    """A block's array with room for `length` batches. No step looks at those that are added."""
    if len(x) == length:
        return x
    if isinstance(x, jax.Array):
        return resized(x, length)
    whole = np.zeros((length, *x.shape[1:]), x.dtype)
    whole[: len(x)] = x
    return whole
