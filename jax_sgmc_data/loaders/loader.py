"""The interface of both loaders."""

import abc
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.base.frozen import Frozen
from jax_sgmc_data.loaders import checkpoint, full_pass, loops, processes
from jax_sgmc_data.loaders.iterator import Epochs
from jax_sgmc_data.loaders.manual import manual_axes, vary_like, varying_axes
from jax_sgmc_data.loaders.maps import map_batch, mapped_spec
from jax_sgmc_data.loaders.placement import Delivery
from jax_sgmc_data.loaders.programs import apply
from jax_sgmc_data.loaders.sharding import Layout, check_divides, to_host
from jax_sgmc_data.loaders.state import Batches, Cache, MiniBatchInformation, State
from jax_sgmc_data.loaders.stats import Stats
from jax_sgmc_data.orders.hashing import digest
from jax_sgmc_data.orders.order import Order
from jax_sgmc_data.orders.parts import Parts
from jax_sgmc_data.orders.schedule import ROW_LIMIT, Draw, Schedule
from jax_sgmc_data.orders.seeds import chain_keys, seed_key
from jax_sgmc_data.orders.words import namespace, word
from jax_sgmc_data.sources.fields import PyTree
from jax_sgmc_data.sources.source import Table
from jax_sgmc_data.sources.stages import NOTHING, Stage

_NO_SLOT = ROW_LIMIT


def plan(
    table: Table, batch_size: int, order: Order, sharding: Any, split_rows: bool = False
) -> tuple[Schedule, np.ndarray, Layout]:
    """Checks a loader's arguments. Returns its schedule, its checkpoints' digests, its layout."""
    row_count = len(table)
    batch_size = whole_number("batch_size", batch_size)
    if not isinstance(order, Order):
        raise TypeError(f"order must be an order such as Shuffle(), but is {order!r}.")
    if row_count == 0:
        raise ValueError("the data has 0 rows. A loader needs at least one.")
    if row_count >= ROW_LIMIT:
        raise ValueError(
            f"the data has {row_count} rows, but a loader takes fewer than 2**31. Split it among "
            "several loaders, or group rows into longer ones."
        )
    digests = np.array([order._digest(), digest(table.fingerprint())], np.uint32)
    layout = Layout.of(sharding, batch_size)
    if split_rows and sharding is None:
        raise ValueError("split_rows needs a sharding, which says among which devices to split.")
    if split_rows and layout.count > 1:
        return Parts(order, row_count, batch_size, layout.count), digests, layout
    return order._schedule(row_count, batch_size), digests, layout


class Loader(Frozen, abc.ABC):
    """Everything but the way in which rows reach the device."""

    _schedule: Schedule
    _digests: Any
    _stage: Stage
    _random_maps: int
    _layout: Layout
    _first: Any
    """A shard's first slot in the whole batch, as `uint32[1]`. Otherwise None."""
    _peers: tuple[Any, ...] | None = None
    """If a shard's index is traced, the mesh axes along which the other shards run."""

    @abc.abstractmethod
    def _stored_spec(self) -> PyTree:
        """The spec of a batch before the dataset's JAX maps."""

    @abc.abstractmethod
    def _deliver(
        self, key: np.ndarray, cursor: np.ndarray, delivery: Delivery
    ) -> Iterator[list[Batches]]:
        """The finished batches from `cursor` on, a block at a time, prepared ahead of need."""

    @abc.abstractmethod
    def _next(self, state: State) -> tuple[State, Batches]:
        """The batch at `state`, and the state after it."""

    @abc.abstractmethod
    def _block(self, schedule: Schedule, key: jax.Array, cursor: jax.Array, length: int) -> Batches:
        """The `length` batches from `cursor` on."""

    @abc.abstractmethod
    def _block_length(self, state: State | None, steps: int) -> int:
        """How many batches a loop of `steps` should fetch at once."""

    @abc.abstractmethod
    def _run(self, loop: Callable[..., Any], fn: Any, *args: Any, **options: Any) -> Any:
        """`loop(fn, self, *args, **options)`, compiled once."""

    @abc.abstractmethod
    def _laid_out(self, layout: Layout) -> Self:
        """This loader, which has no sharding, as if it had been built with one."""

    def _empty_cache(self, chains: tuple[int, ...]) -> Cache | None:
        return None

    @property
    def spec(self) -> PyTree:
        """The shapes and types of a batch, as a pytree of `jax.ShapeDtypeStruct`."""
        return mapped_spec(self._stage, self._stored_spec())

    @property
    def observation_count(self) -> int:
        """The number of rows in the dataset."""
        return self._schedule.row_count

    @property
    def batch_size(self) -> int:
        """The number of rows in a batch: over all devices, or for a shard, in its slice."""
        return self._schedule.width

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in an epoch. A carried or padded last batch counts."""
        return self._schedule.steps_per_epoch

    def init_state(self, seed: Any, chains: int | None = None) -> State:
        """The state at the start of a chain.

        Args:
            seed: An int of up to 64 bits, an integer scalar, which may be traced, or a JAX key.
                `5`, `key(5)` and `PRNGKey(5)` give the same chain.
            chains: Stacks this many independent states, for use with `jax.vmap`.
        """
        key = seed_key(seed)
        if chains is not None:
            key = chain_keys(key, whole_number("chains", chains))
        return self._state(key, np.zeros((*key.shape[:-1], 3), np.uint32))

    def get_batch(self, state: State, information: bool = False) -> tuple[State, Any]:
        """Returns `(state, batch)`, or with `information`, `(state, (batch, info))`. Pure.

        >>> loader = jsd.DeviceLoader(np.ones(10), batch_size=4)
        >>> state, (batch, info) = loader.get_batch(loader.init_state(0), information=True)
        >>> float(jnp.sum(info.weight * batch))
        10.0
        """
        _check_state(state, "get_batch")
        if not information and self._may_pad(state):
            raise ValueError(
                f"with {self._schedule}, a batch of {self._schedule.batch_size} from "
                f"{self.observation_count} rows can hold padding, which would count as data. Pass "
                "information=True and use info.mask or info.weight."
            )
        after, (rows, draw) = self._next(state)
        rows = self._mapped(state.key, state.cursor, rows)
        return after, (rows, self._information(draw)) if information else rows

    def position(self, state: State) -> tuple[Any, Any]:
        """The epoch, and the row within it, at which the next batch starts.

        These are ints for one chain and arrays for a stack. In compiled code they are arrays of
        JAX's default integer type.
        """
        _check_state(state)
        traced = isinstance(state.cursor, jax.core.Tracer)
        cursor = state.cursor.astype(int) if traced else to_host(state.cursor, np.uint64)
        epoch, row = (cursor[..., 0] << 16 << 16) | cursor[..., 1], cursor[..., 2]
        if traced:
            return epoch, row
        return (int(epoch), int(row)) if cursor.ndim == 1 else (epoch.astype(int), row.astype(int))

    def seek(self, state: State, step: Any) -> State:
        """The state after `step` batches from the start of the chain, in constant time.

        `step` may be traced, and for a stack it may hold one number a chain.

        >>> loader = jsd.DeviceLoader(np.arange(10), batch_size=3)
        >>> loader.position(loader.seek(loader.init_state(0), 10**12 + 1))
        (300000000000, 3)
        """
        _check_state(state)
        if isinstance(step, jax.core.Tracer) and jnp.issubdtype(step.dtype, jnp.integer):
            cursor = self._schedule.seek(jnp.maximum(step, 0)[..., None])
        else:
            steps = np.asarray(step, object)
            numbers = (whole_number("step", n, 0, 2**64 - 1) for n in steps.flat)
            cursor = np.array([self._schedule.seek(n) for n in numbers]).reshape(*steps.shape, 3)
        return state.at(jnp.broadcast_to(cursor, state.cursor.shape))

    def save_state(
        self, state: State, path: str | os.PathLike[str] | None = None
    ) -> dict[str, Any]:
        """Returns a checkpoint of one chain or a stack: a small dict that holds only numbers.

        With a `path`, process 0 also writes it there as JSON, atomically.
        """
        _check_state(state)
        if isinstance(state.key, jax.core.Tracer) or isinstance(state.cursor, jax.core.Tracer):
            raise TypeError("save_state cannot run in compiled code. Return the state, then save.")
        saved = checkpoint.encode(self._schedule, self._digests, state.key, state.cursor)
        if path is not None:
            checkpoint.write(saved, path)
        return saved

    def load_state(self, checkpoint_or_path: Any, *, check: bool = True) -> State:
        """The state that `save_state` saved, from any loader over the same rows and order.

        With `check=False`, a checkpoint of another order or dataset is accepted too, and the
        chain goes on from its key and position with different rows.

        >>> device = jsd.DeviceLoader(np.arange(10), batch_size=3)
        >>> saved = device.save_state(device.seek(device.init_state(0), 5))
        >>> host = jsd.HostLoader(np.arange(10), batch_size=3)
        >>> host.position(host.load_state(saved))
        (1, 5)
        """
        with processes.together(self._layout):
            key, cursor = checkpoint.decode(
                checkpoint_or_path, self._schedule, self._digests, check
            )
        state = self._state(key, cursor)
        off_grid = self._schedule.pads(cursor[..., 2]) and not self._schedule.pads()
        return dataclasses.replace(state, grid=1) if off_grid else state

    def scan(
        self,
        step: Callable[[Any, Any, MiniBatchInformation, Any], tuple[Any, Any]],
        state: State,
        carry: PyTree,
        xs: PyTree = None,
        *,
        steps: int | None = None,
        thin: int = 1,
        progress: bool = False,
    ) -> tuple[State, PyTree, PyTree]:
        """Runs `step` on the next batches in one compiled loop: `(state, carry, outputs)`.

        Args:
            step: `step(carry, batch, info, x) -> (carry, output)`.
            state: The state of one chain. For several, use `jax.vmap`.
            carry: The first carry.
            xs: As for `lax.scan`: a pytree with one entry a step.
            steps: The number of steps, if there is no `xs`.
            thin: Keeps `outputs[thin - 1 :: thin]`, and never stores the others.
            progress: Shows a bar with the time left.

        >>> loader = jsd.DeviceLoader(np.arange(10), batch_size=3, order=jsd.Sequential())
        >>> def step(total, batch, info, x):
        ...     return total + jnp.where(info.mask, batch, 0).sum(), info.mask.sum()
        >>> state, total, counts = loader.scan(step, loader.init_state(0), 0, steps=4)
        >>> int(total), counts.tolist()
        (45, [3, 3, 3, 1])
        """
        _check_state(state, "scan")
        steps, thin = loops.step_count(xs, steps), whole_number("thin", thin)
        return self._run(
            loops.scan, step, state, carry, xs, steps=steps, thin=thin, progress=bool(progress)
        )

    def map_all(self, fn: Callable[..., Any], *args: PyTree) -> PyTree:
        """`fn(row, *args)` for every row, in row order, computed a batch at a time.

        With a sharding, every device gets all results. A shard gives zeros for the others' rows.

        >>> jsd.DeviceLoader(np.arange(5), batch_size=2).map_all(jnp.multiply, 10).tolist()
        [0, 10, 20, 30, 40]
        """
        return self._run(full_pass.map_all, fn, args)

    def sum_all(self, fn: Callable[..., Any], *args: PyTree) -> PyTree:
        """The compensated sum of `fn(row, *args)` over every row. Jittable and differentiable.

        >>> loader = jsd.DeviceLoader(np.arange(5.0), batch_size=2)
        >>> float(jax.grad(lambda t: loader.sum_all(jnp.multiply, t))(1.0))
        10.0
        """
        return self._run(full_pass.sum_all, fn, args)

    def iterate(
        self,
        seed_or_state: Any,
        *,
        information: bool = False,
        progress: bool = False,
        device: Any = None,
        sharding: Any = None,
    ) -> Epochs:
        """Batches for Python loops. Each `for` over the result runs to the end of an epoch.

        The result has `len`, `.state` and `close()`, and is a context manager.

        Args:
            seed_or_state: A seed, or the state to go on from.
            information: Gives `(batch, info)`. Without it, padding is cut off.
            progress: Shows a bar with the time left.
            device: The JAX device that batches are placed on ahead of need, or `"numpy"`.
            sharding: Splits the batches as a loader built with this `sharding` would.

        >>> loader = jsd.HostLoader(np.arange(5), batch_size=2, order=jsd.Sequential())
        >>> with loader.iterate(0) as batches:
        ...     [batch.tolist() for batch in batches], loader.position(batches.state)
        ([[0, 1], [2, 3], [4]], (1, 0))
        """
        if isinstance(seed_or_state, Mapping | str | os.PathLike):
            raise TypeError("iterate takes a seed or a state. Open a checkpoint with load_state.")
        loader, layout = self, Layout.of(sharding, self.batch_size)
        if sharding is not None and layout != self._layout:
            if self._layout != Layout():
                raise ValueError("this loader was built with another sharding. Leave one out.")
            loader = self._laid_out(layout)
        given = isinstance(seed_or_state, State)
        state = seed_or_state if given else self.init_state(seed_or_state)
        _check_state(state, "iterate")
        self._check_precision()
        if loader is not self:
            processes.check_states(layout, state.key, state.cursor)
        return Epochs(loader, state, information, progress, device)

    def shard(self, index: Any, count: int) -> Self:
        """A loader for slice `index` of `count` equal slices of every batch.

        It works out and reads only its own rows. Weights are those of the whole batch, so the
        shards' weighted sums add up to the whole batch's, as do their `sum_all` and `map_all`.
        All shards have the same states and checkpoints, and take the same number of steps.

        Args:
            index: A process's rank or, inside `shard_map` or `pmap`, `lax.axis_index(...)`. A
                traced index outside `range(count)` gives NaN weights.
            count: The number of slices, which must divide the batch size.

        >>> loader = jsd.DeviceLoader(np.arange(12), batch_size=6, order=jsd.Sequential())
        >>> shard = loader.shard(1, 3)
        >>> _, (batch, info) = shard.get_batch(shard.init_state(0), information=True)
        >>> batch.tolist(), info.weight.tolist()
        ([2, 3], [2.0, 2.0])
        """
        count = whole_number("count", count)
        if self._schedule.parts > 1:
            raise ValueError("a loader with split_rows is sharded already. Use its batches whole.")
        check_divides(self.batch_size, count * self._layout.count, "shards")
        width, peers = self.batch_size // count, self._peers
        first: Any
        if not isinstance(index, jax.core.Tracer):
            first = np.array([whole_number("index", index, 0, count - 1) * width], np.uint32)
        elif index.shape or not jnp.issubdtype(index.dtype, jnp.integer):
            raise TypeError(f"index must be one integer, but is {jax.typeof(index)}.")
        else:
            valid = (index >= 0) & (index.astype(int) < count)
            first = jnp.where(valid, word(index) * word(width), word(_NO_SLOT))[None]
            peers = tuple(dict.fromkeys((peers or ()) + (varying_axes(index) or manual_axes())))
        if self._first is not None:  # The maximum keeps two invalid slots from cancelling.
            xp = namespace(first, self._first)
            first = xp.maximum(first + self._first, first)
        return self._with(_schedule=self._schedule._with(width=width), _first=first, _peers=peers)

    @abc.abstractmethod
    def stats(self) -> Stats:
        """Blocks read, read-ahead hits, the time that loops waited, and the bytes held.

        >>> loader = jsd.HostLoader(np.arange(100), batch_size=5, cached_batches=4, prefetch=0)
        >>> state, batch = loader.get_batch(loader.init_state(0))
        >>> loader.stats().rows_read
        20
        """

    def close(self) -> None:
        """Ends threads and closes files. They start again on the next use."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.observation_count} rows, batch_size={self.batch_size}, "
            f"order={self._schedule})"
        )

    def _state(self, key: Any, cursor: Any) -> State:
        self._check_precision()
        if self._layout == Layout():
            return self._start(key, cursor)
        state = self._run(apply, Loader._start, key, cursor)
        if not isinstance(state.key, jax.core.Tracer):
            processes.check_states(self._layout, key, cursor)
        return state

    def _start(self, key: Any, cursor: Any) -> State:
        size, schedule = self._schedule.batch_size, self._schedule
        drifts = schedule.remainder == "carry" and schedule.epoch_length % size
        cache = vary_like(self._empty_cache(key.shape[:-1]), (key, self._first))
        key, cursor = self._layout.place((jnp.asarray(key), jnp.asarray(cursor)))
        return State(key, cursor, cache, 1 if drifts else size)

    def _may_pad(self, state: State) -> bool:
        schedule = self._schedule
        return schedule.pads() or (
            schedule.remainder == "pad" and state.grid % schedule.batch_size > 0
        )

    def _aimed(self, cursor: Any) -> Any:
        """`cursor` with a shard's first slot as its fourth word."""
        if self._first is None:
            return cursor
        xp, last = namespace(cursor, self._first), self._schedule.batch_size - self.batch_size
        return xp.concatenate([cursor[:3], xp.minimum(self._first, word(last))])

    def _mapped(self, key: Any, cursor: Any, rows: PyTree) -> PyTree:
        return rows if self._stage is NOTHING else self._run(apply, map_batch, key, cursor, rows)

    def _information(self, draw: Draw) -> MiniBatchInformation:
        weight = draw.weight
        if self._peers is not None:
            weight = jnp.where(self._first < word(_NO_SLOT), weight, np.nan)
        return MiniBatchInformation(
            self.observation_count, draw.mask, self.batch_size, weight, draw.row
        )

    def _check_precision(self) -> None:
        if self._schedule.weight_dtype == np.float64 and not jax.config.read("jax_enable_x64"):
            raise ValueError(
                "this loader was built with jax_enable_x64 on, but is used with it off, which "
                "would cut its values to 32 bits. Build it under the setting that it runs with."
            )


def _check_state(state: Any, one_chain_for: str | None = None) -> None:
    if not isinstance(state, State):
        raise TypeError(
            f"state must come from init_state or load_state, but is a {type(state).__name__}."
        )
    if one_chain_for and state.cursor.ndim > 1:
        raise ValueError(
            f"{one_chain_for} takes the state of one chain, but this is a stack of shape "
            f"{state.cursor.shape[:-1]}. Map over it with jax.vmap."
        )
