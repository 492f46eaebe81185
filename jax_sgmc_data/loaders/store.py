"""What a loader needs of the place where its rows are kept."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree, stacked_spec
from jax_sgmc_data.base.frozen import Frozen
from jax_sgmc_data.loaders.plan import Plan
from jax_sgmc_data.loaders.programs import BoundLoop, Programs
from jax_sgmc_data.loaders.sizes import Sizes
from jax_sgmc_data.loaders.state import Batches, Cache, State
from jax_sgmc_data.orders.schedule import Draw, Position
from jax_sgmc_data.sources.source import Table

T = TypeVar("T")


class Stats(NamedTuple):
    """A loader's counts in this process, since it was built. Its shards count with it.

    Attributes:
        blocks_read: Blocks read from the source, ahead of need or not. The blocks that a `vmap`
            asks for together count as one.
        rows_read: The rows in them.
        blocks_served: Blocks that a loop asked for.
        read_ahead_hits: Those of them that were ready when it asked.
        waited_seconds: The time from asking to getting, summed over all blocks.
        bytes_held: A `HostLoader`'s blocks read ahead and its decoded chunks, without the block in
            each state; a `DeviceLoader`'s rows on one device.
        peak_bytes_held: The most that it held, a block being read included.
    """

    blocks_read: int = 0
    rows_read: int = 0
    blocks_served: int = 0
    read_ahead_hits: int = 0
    waited_seconds: float = 0.0
    bytes_held: int = 0
    peak_bytes_held: int = 0


class Store(Frozen, abc.ABC):
    """Brings the rows of a plan into compiled code. It knows no file format and no order.

    Attributes:
        spec: One row as it reaches the device, before the plan's maps.
        owns_rows: Whether it has a copy of the rows on the device, which nobody can change.
    """

    spec: PyTree
    owns_rows = False

    @abc.abstractmethod
    def next_batch(self, plan: Plan, state: State) -> tuple[State, Batches]:
        """The state after `state`, and the batch at it. It works in and outside compiled code."""

    @abc.abstractmethod
    def block(self, plan: Plan, at: Position, length: int) -> Batches:
        """In compiled code: the `length` batches from a position on."""

    @abc.abstractmethod
    def gather(self, plan: Plan, indices: jax.Array) -> PyTree:
        """In compiled code: the stored rows at a vector of valid row numbers, on every device."""

    @abc.abstractmethod
    def blocks(self, plan: Plan, at: Position, length: int) -> Batches | None:
        """From Python: the `length` batches from a NumPy position on, in NumPy or on the devices.

        For a stack of chains, the axes are `[batch, chain, slot]`. It gives None if the rows are on
        the device anyway, where the program that uses them had better gather them itself.
        """

    @abc.abstractmethod
    def sizes(self, plan: Plan) -> Sizes:
        """How long the blocks of this plan should be."""

    @abc.abstractmethod
    def table(self, plan: Plan) -> Table:
        """The stored rows, for the host to read."""

    @abc.abstractmethod
    def placed(self, plan: Plan) -> Self:
        """This store, which was built without a sharding, for a plan that has one."""

    @abc.abstractmethod
    def stats(self, plan: Plan) -> Stats:
        """What it has read, and what it holds."""

    @abc.abstractmethod
    def _programs_for(self, user_function: bool) -> Programs:
        """Where the functions that are compiled for this store are kept."""

    def empty_cache(self, plan: Plan, chains: tuple[int, ...]) -> Cache | None:
        """What a new stack of states of this shape carries beside its positions."""
        return None

    def block_spec(self, plan: Plan, *leading: int) -> Batches:
        """The shapes and types of batches with these `leading` axes before the slots."""
        types = np.int32, bool, plan.whole.weight_dtype
        slot = Batches(self.spec, Draw(*(jax.ShapeDtypeStruct((), x) for x in types)))
        return stacked_spec(slot, *leading, plan.width)

    def close(self) -> None:
        """Ends threads and closes files."""

    def compiled(self, fn: Callable[..., T], plan: Plan, **options: Any) -> Callable[..., T]:
        """`fn(store, plan, *arguments, **options)`, compiled once."""
        plan.check_can_run()
        programs = self._programs_for(user_function=False)
        return programs.bind(fn, (self, plan), plan.maps is not None, **options)

    def compiled_loop(
        self, loop: Callable[..., T], plan: Plan, fn: Callable[..., Any], **options: Any
    ) -> Callable[..., T]:
        """`loop(store, plan, fn, *arguments, **options)`, compiled once for a user's `fn`."""
        return self.bound_loop(loop, plan, fn, **options)

    def bound_loop(
        self, loop: Callable[..., Any], plan: Plan, fn: Callable[..., Any], **options: Any
    ) -> BoundLoop:
        """`compiled_loop`, for a caller that runs it block by block and waits for it itself."""
        plan.check_can_run()
        return self._programs_for(user_function=True).bind_loop(loop, (self, plan), fn, **options)
