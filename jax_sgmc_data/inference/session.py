"""The steps of one call of `run`, in rounds, and the checkpoints between them."""

import contextlib
import signal
import time
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import numpy as np

from jax_sgmc_data.base.failures import Failure, attempt
from jax_sgmc_data.base.signals import holding_signals, is_signalled, signals_as_interrupts
from jax_sgmc_data.inference.chains import Advance, Chains
from jax_sgmc_data.inference.recipe import Recipe
from jax_sgmc_data.inference.run_folder import Checkpoint
from jax_sgmc_data.inference.stored_trees import plain_leaves
from jax_sgmc_data.loaders import processes

# The first round is one step, and later ones grow until they take about this long.
_ROUND_SECONDS = 0.25
_SHORTEST_ROUND_SECONDS = 0.02
_MOST_GROWTH = 32


class Writer(Protocol):
    """Where a run's draws and checkpoints go."""

    def add(self, steps: int, draws: Sequence[np.ndarray]) -> None: ...

    def save(self, checkpoint: Checkpoint) -> None: ...

    def samples(self, steps: int) -> list[np.ndarray]: ...


class Session:
    """Every process of the team goes through it. Those that do not write have no `writer`.

    Attributes:
        saved_steps: The steps of the last checkpoint.
        latest: Where the chains stand, as far as the writer has their draws.
    """

    def __init__(
        self,
        chains: Chains,
        start: Advance,
        writer: Writer | None,
        recipe: Recipe | None,
        on_not_finite: Any,
    ) -> None:
        """Without a `recipe`, nothing is stored, and so there are no checkpoints."""
        self._chains, self._team = chains, chains.team
        self._writer, self._recipe = writer, recipe
        self._on_not_finite = on_not_finite
        self.latest, self.saved_steps = start, start.steps

    def run_to(self, steps: int, checkpoint_seconds: float, progress: bool) -> None:
        from tqdm.auto import tqdm

        if self.latest.steps >= steps:
            return
        shown = progress and self._writer is not None
        options = {"total": steps, "initial": self.latest.steps, "unit": "step"}
        with tqdm(**options) if shown else contextlib.nullcontext() as bar:
            while self.latest.steps < steps:
                self._run_until_signalled(steps, checkpoint_seconds, bar)

    def _run_until_signalled(self, steps: int, checkpoint_seconds: float, bar: Any) -> None:
        """A signal waits for a checkpoint, and then has the effect that it would have had."""
        received: list[int] = []
        try:
            with signals_as_interrupts() as received, holding_signals():
                self._take_rounds(steps, checkpoint_seconds, bar)
        except KeyboardInterrupt:
            if not received or len(received) > len(set(received)):  # A second one saved nothing.
                raise
        finally:
            for number in dict.fromkeys(received):
                signal.raise_signal(number)

    def _take_rounds(self, steps: int, checkpoint_seconds: float, bar: Any) -> None:
        aim = min(max(checkpoint_seconds, _SHORTEST_ROUND_SECONDS), _ROUND_SECONDS)
        sizes, saved_at, stopping = self._chains.sizes, time.monotonic(), False
        shortest = length = sizes.leg if sizes.is_masked else 1
        while self.latest.steps < steps and not stopping:
            before, started = self.latest.steps, time.monotonic()
            self._take_round(min(length, steps - before))
            now = time.monotonic()
            if bar is not None:
                bar.update(self.latest.steps - before)
            length = max(shortest, int(length * aim / max(now - started, aim / _MOST_GROWTH)))
            length -= length % sizes.leg if length > sizes.leg else 0  # A short leg wastes room.
            due, stopping = now - saved_at >= checkpoint_seconds, is_signalled()
            if self._team.spans_processes:  # Their clocks differ, so all follow the first.
                views = processes.exchange(self._team, [length, bool(due), stopping]).values()
                (length, due, _), *_ = views
                stopping = any(view[2] for view in views)
            if due or stopping or self.latest.steps == steps:
                self._save()
                saved_at = time.monotonic()

    def _take_round(self, length: int) -> None:
        unwritten: Failure | None = None
        unread: Failure | None = None
        before = self.latest.not_finite
        for leg in self._chains.advance(length):
            if isinstance(leg, Failure):
                unread = leg
                continue
            if self._writer and leg.draws and not unwritten:
                unwritten = attempt(self._writer.add, leg.steps, leg.draws)
            # Other processes need this one for the rest of the round, so an error has to wait.
            if not unwritten:
                known = self.latest.not_finite
                not_finite = np.where(known < 0, leg.not_finite, known)
                self.latest = leg._replace(draws=[], not_finite=not_finite)
        with processes.together(self._team):
            if unwritten:
                raise unwritten.error
        if unread:
            self._save()
            raise unread.error
        self._on_not_finite(np.where(self.latest.not_finite != before, self.latest.not_finite, -1))

    def _save(self) -> None:
        steps, carry, _, not_finite = self.latest
        is_lost = any(x.is_deleted() for x in jax.tree.leaves(carry))  # To a step that failed.
        if self._recipe is None or steps == self.saved_steps or is_lost:
            return
        checkpoint = Checkpoint(steps, plain_leaves(carry), not_finite, self._recipe)
        with processes.together(self._team):
            if self._writer:
                self._writer.save(checkpoint)
        self.saved_steps = steps


class InMemory:
    """The `Writer` of a run without a folder. `draw_spec` has each array's type in a draw."""

    def __init__(self, draw_spec: Sequence[Any], draws: int) -> None:
        self._arrays = [np.empty((draws, *x.shape), x.dtype) for x in draw_spec]
        self._count = 0

    def add(self, steps: int, draws: Sequence[np.ndarray]) -> None:
        for array, values in zip(self._arrays, draws, strict=True):
            array[self._count : self._count + len(values)] = values
        self._count += len(draws[0])

    def save(self, checkpoint: Checkpoint) -> None:
        """There is nowhere to go on from."""

    def samples(self, steps: int) -> list[np.ndarray]:
        for array in self._arrays:
            array.flags.writeable = False
        return self._arrays
