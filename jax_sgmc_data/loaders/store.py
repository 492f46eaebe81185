"""What a loader needs of the place where its rows are kept."""

import abc
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple, Self, TypeVar

import jax

from jax_sgmc_data.base.fields import PyTree, each_row
from jax_sgmc_data.base.frozen import Frozen
from jax_sgmc_data.loaders.delivery import Delivery, only
from jax_sgmc_data.loaders.plan import Plan
from jax_sgmc_data.loaders.programs import BoundLoop, Programs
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
        owns_rows: Whether it has a copy of the rows, which nobody can change.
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
    def table(self, plan: Plan) -> Table:
        """The stored rows, for the host to read."""

    @abc.abstractmethod
    def longest_block(self, plan: Plan, state: State | None, steps: int, lanes: int = 1) -> int:
        """How many batches a compiled loop of `steps` should fetch at once for each of `lanes`."""

    @abc.abstractmethod
    def deliver(self, plan: Plan, at: Position, delivery: Delivery) -> Iterator[list[Batches]]:
        """For a Python loop: finished batches, a block at a time, prepared ahead of need."""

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

    def check_block(self, plan: Plan, count: int) -> None:
        """Refuses a user's `count` of batches if there is no room for them."""

    def send(self, plan: Plan, at: Position, steps: int) -> Generator[Batches, None, None] | None:
        """Outside `jit`: the blocks of `steps` batches, each sent to the device ahead of need.

        None if the store gains nothing by that, so that a loop should be compiled whole.
        """
        return None

    def feed(self, plan: Plan, at: Position, count: int) -> Iterator[Batches] | None:
        """`send` without an end, for a stack of chains in NumPy. Its axes are `[chain, batch]`.

        All blocks have one length, which `count` divides.
        """
        return None

    def close(self) -> None:
        """Ends threads and closes files."""

    def compiled(self, fn: Callable[..., T], plan: Plan, **options: Any) -> Callable[..., T]:
        """`fn(store, plan, *arguments, **options)`, compiled once."""
        plan.check_can_run()
        return self._programs_for(user_function=False).bind(fn, (self, plan), **options)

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


def even_block(steps: int, longest: int) -> int:
    """A block length near `longest` that divides `steps`, if there is one.

    A shorter last block would compile the user's step a second time.
    """
    longest = max(1, min(steps, longest))
    return next((n for n in range(longest, longest // 3, -1) if steps % n == 0), longest)


def fetch_each(
    store: Store, plan: Plan, at: Position, *, length: int, wanted: Draw
) -> tuple[Position, list[Batches]]:
    """In compiled code: the position after a block, and the block's finished batches."""
    rows, draws = store.block(plan, at, length)
    batches = map_each(store, plan, at, Batches(rows, only(wanted, draws)))
    return plan.schedule.after(at, length), plan.placement.place(batches, 0)


def map_each(store: Store, plan: Plan, at: Position, block: Batches) -> list[Batches]:
    """In compiled code: a block cut into its batches, with the maps applied."""
    batches = each_row(block)
    starts = plan.schedule.starts(at, len(batches)).cursor
    return [
        Batches(plan.mapped(at._replace(cursor=start), rows), draw)
        for start, (rows, draw) in zip(starts, batches, strict=True)
    ]
