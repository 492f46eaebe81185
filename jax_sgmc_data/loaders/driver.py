"""The one driver of `scan`, the full passes, `iterate` and `run`.

A callback stops the device while it copies. Outside `jit` there is no need for one: Python fetches
a block, and starts a compiled loop on it while the one before still computes.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.loaders.plan import Plan
from jax_sgmc_data.loaders.programs import BoundLoop, Prepared
from jax_sgmc_data.loaders.sizes import DONATED_BYTES
from jax_sgmc_data.loaders.state import Batches
from jax_sgmc_data.loaders.store import Store
from jax_sgmc_data.orders.schedule import Position, Schedule

T = TypeVar("T")


def drive(
    store: Store,
    plan: Plan,
    at: Position,
    lengths: Iterable[int],
    take: Callable[[Batches | None, Position, int], T],
    waiting: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> Iterator[T]:
    """`take(block, at, length)` for consecutive blocks of these `lengths`.

    Each comes from `store.blocks`, within the context that `waiting` gives.
    """
    for length, start in _starts(plan.schedule, at, lengths):
        with waiting():
            block = store.blocks(plan, start, length)
        result = take(block, start, length)
        del block
        yield result


def _starts(
    schedule: Schedule, at: Position, lengths: Iterable[int]
) -> Iterator[tuple[int, Position]]:
    """Each length with its position. Many positions take NumPy no longer than one."""
    for length, same in itertools.groupby(lengths):
        while count := len(list(itertools.islice(same, min(64, schedule.most_steps // length)))):
            offsets = np.arange(count + 1, dtype=np.uint32) * np.uint32(length)
            *cursors, last = schedule.advance(
                at.cursor[None], offsets.reshape(-1, *[1] * at.cursor.ndim)
            )
            yield from ((length, Position(at.key, x, at.first_slot)) for x in cursors)
            at = at._replace(cursor=last)


def one_ahead(started: Iterator[T]) -> Iterator[T]:
    """Gives each result once the next has been started. More would only take memory.

    If the next cannot be started, the error comes after the last result.
    """
    waiting: list[T] = []
    try:
        for result in started:
            waiting.append(result)
            if len(waiting) > 1:
                yield waiting.pop(0)
    except (Exception, KeyboardInterrupt):
        yield from waiting
        raise
    yield from waiting


class ClosesOverTracer(Exception):
    """The user's function belongs to a transformation, so Python cannot drive it."""


class Carried:
    """Calls `carry, outputs = loop(carry, *arguments)`, and updates a large carry in place.

    Attributes:
        carry: The latest one. If it is large, the next call deletes it.
        is_own: Whether nobody else needs it. If not, a large one is first copied.
    """

    def __init__(self, loop: BoundLoop, carry: PyTree) -> None:
        self._loop, self.carry, self.is_own = loop, carry, False
        self._is_large = (
            sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves(carry)) >= DONATED_BYTES
        )
        self._prepared: dict[int, Prepared] = {}

    def prepare(self, length: int, *arguments: Any) -> PyTree:
        """Traces the loop for blocks of this `length`, and gives the types of its outputs."""
        if length not in self._prepared:
            # A carry such as 0.0 changes its type in the first block, and would compile twice.
            after, _ = self._traced(arguments).result
            self.carry = jax.tree.map(_with_type, self.carry, after)
            self._prepared[length] = self._traced(arguments)
        return self._prepared[length].result[1]

    def __call__(self, length: int, *arguments: Any) -> PyTree:
        """Starts the loop on a block of this `length`, and gives its outputs."""
        self.prepare(length, *arguments)
        if self._is_large and not self.is_own:
            self.carry = jax.tree.map(jnp.copy, self.carry)
        self.carry, outputs = self._prepared[length].run(self.carry, *arguments)
        self.is_own = True
        return outputs

    def _traced(self, arguments: tuple[Any, ...]) -> Prepared:
        prepared = self._loop.prepare(self.carry, *arguments, donate=self._is_large)
        if prepared is None:
            raise ClosesOverTracer
        return prepared


def _with_type(value: Any, result: jax.ShapeDtypeStruct) -> Any:
    becomes_strong = jax.typeof(value).weak_type and not result.weak_type
    return jnp.asarray(value, result.dtype) if becomes_strong else value
