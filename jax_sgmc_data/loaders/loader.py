"""The public methods of both loaders."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.base.arguments import row_numbers, whole_number
from jax_sgmc_data.base.fields import PyTree, stacked_spec
from jax_sgmc_data.base.frozen import Frozen, replaced
from jax_sgmc_data.base.traces import holds_tracer
from jax_sgmc_data.bridge.meshes import vary_like
from jax_sgmc_data.loaders import checkpoint, loops, processes, scans
from jax_sgmc_data.loaders.iterator import Epochs
from jax_sgmc_data.loaders.origin import Origin
from jax_sgmc_data.loaders.placement import Placement, to_host
from jax_sgmc_data.loaders.plan import Plan, map_rows_with
from jax_sgmc_data.loaders.state import Batches, MiniBatchInformation, State
from jax_sgmc_data.loaders.store import Stats, Store
from jax_sgmc_data.orders.keys import Seeds, chain_keys, seed_key
from jax_sgmc_data.orders.order import Order
from jax_sgmc_data.orders.schedule import Cursor
from jax_sgmc_data.orders.words import Word
from jax_sgmc_data.sources.source import Table
from jax_sgmc_data.transforms.pipeline import refuse_random
from jax_sgmc_data.transforms.same_rows import label_digests
from jax_sgmc_data.transforms.stages import TracedMaps


class Loader(Frozen):
    """The methods of `DeviceLoader` and `HostLoader`, over one plan and one store."""

    __slots__ = ("_flat",)  # Apart from the attributes, so that no changed copy inherits it.

    def __init__(self, plan: Plan, store: Store, order: Order, table: Table) -> None:
        self._plan = replaced(plan, origin=Origin(plan, store, order, label_digests(table)))
        self._store = store

    @property
    def spec(self) -> PyTree:
        """The shapes and types of a batch, as a pytree of `jax.ShapeDtypeStruct`."""
        maps = self._plan.maps
        return stacked_spec(self._store.spec if maps is None else maps.spec, self.batch_size)

    @property
    def observation_count(self) -> int:
        """The number of rows in the dataset."""
        return self._plan.whole.row_count

    @property
    def batch_size(self) -> int:
        """The number of rows in a batch: over all devices, or for a shard, in its slice."""
        return self._plan.width

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in an epoch. A carried or padded last batch counts."""
        return self._plan.whole.steps_per_epoch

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

    def get_batch(
        self, state: State, information: bool = False, *, count: int | None = None
    ) -> tuple[State, Any]:
        """Returns `(state, batch)`, or with `information`, `(state, (batch, info))`. Pure.

        With `count`, it gives the next `count` batches and infos, stacked on a new first axis.

        >>> loader = jsd.DeviceLoader(np.ones(10), batch_size=4)
        >>> state, (batch, info) = loader.get_batch(loader.init_state(0), information=True)
        >>> float(jnp.sum(info.weight * batch))
        10.0
        >>> loader.get_batch(state, count=3)[1].shape
        (3, 4)
        """
        _check_state(state, "get_batch")
        plan = self._plan
        if not information and plan.may_pad(state):
            raise ValueError(
                f"with {plan.whole}, a batch of {plan.whole.batch_size} from "
                f"{self.observation_count} rows can hold padding, which would count as data. Pass "
                "information=True and use info.mask or info.weight."
            )
        if count is not None:
            count = whole_number("count", count, 1, plan.whole.most_steps)
            several = self._store.compiled(_several, plan, count=count)
            cursor, (rows, info) = several(state.key, state.cursor)
            return dataclasses.replace(state, cursor=cursor), (rows, info) if information else rows
        after, (rows, draw) = self._store.next_batch(plan, state)
        if plan.maps is not None:
            rows = self._store.compiled(_mapped, plan)(state.key, state.cursor, rows)
        return after, (rows, plan.information(draw)) if information else rows

    def gather(self, indices: Any) -> PyTree:
        """The rows at `indices`, with the dataset's maps applied. Jittable, in either loader.

        The result's leading axes are those of `indices`, and with a sharding every device gets all
        of it. An index out of range is an error where it is known, and is clamped under a trace.

        >>> loader = jsd.HostLoader(np.arange(0, 60, 10), batch_size=2)
        >>> jax.jit(loader.gather)(jnp.array([5, 0, 5])).tolist()
        [50, 0, 50]
        """
        plan = self._plan
        refuse_random("gather", plan.random_maps)
        rows = row_numbers(indices, self.observation_count)
        return self._store.compiled(gathered, plan)(rows)

    def position(self, state: State) -> tuple[Any, Any]:
        """The epoch, and the row within it, at which the next batch starts.

        These are ints for one chain and arrays for a stack. In compiled code they are arrays of
        JAX's default integer type. A state from a loader of more rows may stand past the end of
        this one's epoch. It then goes on with a last, full batch of that epoch.
        """
        _check_state(state)
        traced = isinstance(state.cursor, jax.core.Tracer)
        cursor = state.cursor if traced else to_host(state.cursor)
        (high, low), row = self._plan.whole.split(cursor)
        high, low, row = (x[..., 0].astype(int if traced else np.uint64) for x in (high, low, row))
        epoch = (high << 16 << 16) | low  # One shift by 32 is undefined in int32.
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
            cursor = self._plan.whole.seek(jnp.maximum(step, 0)[..., None])
        else:
            steps = np.asarray(step, object)
            numbers = (whole_number("step", n, 0, 2**64 - 1) for n in steps.flat)
            cursor = np.array([self._plan.whole.seek(n) for n in numbers]).reshape(*steps.shape, 3)
        return state.at(jnp.broadcast_to(cursor, state.cursor.shape))

    def save_state(
        self, state: State, path: str | os.PathLike[str] | None = None
    ) -> dict[str, Any]:
        """Returns a checkpoint of one chain or a stack: a small dict that holds only numbers.

        With a `path`, process 0 also writes it there as JSON, atomically.
        """
        _check_state(state)
        if holds_tracer((state.key, state.cursor)):
            raise TypeError("save_state cannot run in compiled code. Return the state, then save.")
        saved = checkpoint.encode(self._plan, state.key, state.cursor)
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
        with processes.together(self._plan.placement):
            key, cursor = checkpoint.decode(checkpoint_or_path, self._plan, check)
        state = self._state(key, cursor)
        schedule = self._plan.whole
        if schedule.pads(Cursor.unpack(cursor).position) and not schedule.pads():
            return dataclasses.replace(state, multiple_of=1)  # It is from another batch size.
        return state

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
        return scans.scan(
            self._store,
            self._plan,
            step,
            state,
            carry,
            xs,
            steps=loops.step_count(xs, steps),
            thin=whole_number("thin", thin),
            progress=bool(progress),
        )

    def map_all(self, fn: Callable[..., Any], *args: PyTree, key: Any = None) -> PyTree:
        """`fn(row, *args)` for every row, in row order, computed a batch at a time.

        With a JAX `key`, it calls `fn(key, row, *args)`, where each row has a key of its own:
        `jax.random.fold_in(key, row_number)`.

        With a sharding, every device gets all results. A shard gives zeros for the others' rows.

        >>> jsd.DeviceLoader(np.arange(5), batch_size=2).map_all(jnp.multiply, 10).tolist()
        [0, 10, 20, 30, 40]
        """
        return scans.map_all(self._store, self._plan, fn, loops.RowArguments.of(key, args))

    def sum_all(self, fn: Callable[..., Any], *args: PyTree, key: Any = None) -> PyTree:
        """The compensated sum of `fn(row, *args)` over every row. Jittable and differentiable.

        `key` is as for `map_all`.

        >>> loader = jsd.DeviceLoader(np.arange(5.0), batch_size=2)
        >>> float(jax.grad(lambda t: loader.sum_all(jnp.multiply, t))(1.0))
        10.0
        """
        return scans.sum_all(self._store, self._plan, fn, loops.RowArguments.of(key, args))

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

        The result has `len`, `.state` and `close()`, and is a context manager. `next` gives one
        batch, and runs on into the next epoch. Left alone, its threads end after a second.

        An error in a source or host map keeps its type, and comes after the last good batch. On a
        mesh it may come up to 16 batches early.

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
        loader = self if sharding is None else self._with_sharding(sharding)
        plan, store = plan_and_store(loader)
        state = seed_or_state
        if not isinstance(state, State):
            # Made in NumPy, so that a loop over NumPy batches runs no JAX, and works in a fork.
            state = _bare_state(plan, seed_key(state), np.zeros(3, np.uint32))
        _check_state(state, "iterate")
        plan.check_precision()
        if loader is not self or state is not seed_or_state:
            processes.check_states(plan.placement, state.key, state.cursor)

        @functools.cache
        def start() -> State:
            return state if state is seed_or_state else self._state(state.key, state.cursor)

        if self._plan.placement.spans_processes:
            start()  # The processes do that together, so it cannot wait until one of them asks.
        return Epochs(store, plan, state, start, information, progress, device)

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
        return replaced(self, _plan=self._plan.shard(index, count))

    def stats(self) -> Stats:
        """Blocks read, read-ahead hits, the time that loops waited, and the bytes held.

        >>> loader = jsd.HostLoader(np.arange(100), batch_size=5, cached_batches=4, prefetch=0)
        >>> state, batch = loader.get_batch(loader.init_state(0))
        >>> loader.stats().rows_read
        20
        """
        return self._store.stats(self._plan)

    def close(self) -> None:
        """Ends threads and closes files. They start again on the next use."""
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.observation_count} rows, batch_size={self.batch_size}, "
            f"order={self._plan.whole})"
        )

    def _flatten(self) -> tuple[list[Any], Any]:
        # `jit` flattens its arguments on every call, which for all parts takes as long as a step.
        if not hasattr(self, "_flat"):
            object.__setattr__(self, "_flat", jax.tree.flatten(vars(self)))
        return self._flat  # type: ignore[attr-defined]

    @classmethod
    def _unflatten(cls, static: Any, children: Any) -> Self:
        self = object.__new__(cls)
        vars(self).update(jax.tree.unflatten(static, children))
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def _state(self, key: Word, cursor: Word) -> State:
        plan = self._plan
        plan.check_can_run()
        if plan.placement.is_default:
            return _new_state(self._store, plan, key, cursor)
        state = self._store.compiled(_new_state, plan)(key, cursor)
        if not holds_tracer(state.key):
            processes.check_states(plan.placement, key, cursor)
        return state

    def _with_sharding(self, sharding: Any) -> Self:
        """This loader as if it had been built with `sharding`."""
        placement = Placement.of(sharding, self.batch_size)
        if placement == self._plan.placement:
            return self
        if not self._plan.placement.is_default:
            raise ValueError("this loader was built with another sharding. Leave one out.")
        plan = replaced(self._plan, placement=placement)
        store = self._store.placed(plan)
        # A shard's first slot stays as it is, since the host reads it.
        plan = replaced(placement.replicate(plan), first_slot=plan.first_slot)
        return replaced(self, _plan=plan, _store=store)


def plan_and_store(loader: Loader) -> tuple[Plan, Store]:
    """A loader's two parts, for the layers of this library that build on loaders."""
    return loader._plan, loader._store  # noqa: SLF001


def in_row_order(loader: Loader, batch_size: int) -> Loader:
    """A loader that shares this one's rows, and gives them in turn, about `batch_size` at once."""
    plan, _ = plan_and_store(loader)
    return replaced(loader, _plan=plan.in_row_order().resized(batch_size))


def _new_state(store: Store, plan: Plan, key: Word, cursor: Word) -> State:
    cache = vary_like(store.empty_cache(plan, key.shape[:-1]), (key, plan.first_slot))
    key, cursor = plan.placement.place((jnp.asarray(key), jnp.asarray(cursor)))
    return dataclasses.replace(_bare_state(plan, key, cursor), cache=cache)


def _bare_state(plan: Plan, key: Word, cursor: Word) -> State:
    schedule = plan.whole
    drifts = schedule.remainder == "carry" and schedule.epoch_length % schedule.batch_size
    return State(key, cursor, multiple_of=1 if drifts else schedule.batch_size)


def _mapped(store: Store, plan: Plan, key: Word, cursor: Word, rows: PyTree) -> PyTree:
    return plan.mapped(plan.position(key, cursor), rows)


def _several(
    store: Store, plan: Plan, key: Word, cursor: Word, *, count: int
) -> tuple[Word, tuple[PyTree, MiniBatchInformation]]:
    at = plan.position(key, cursor)
    store.sizes(plan).check(1, count, remedy="a smaller count")

    def finish(cursor: Word, batch: Batches) -> tuple[PyTree, MiniBatchInformation]:
        return _mapped(store, plan, key, cursor, batch.rows), plan.information(batch.draw)

    starts = plan.schedule.starts(at, count).cursor
    return plan.whole.advance(cursor, count), jax.vmap(finish)(starts, store.block(plan, at, count))


def gathered(store: Store, plan: Plan, indices: jax.Array) -> PyTree:
    """The body of `Loader.gather`."""

    def finish(maps: TracedMaps | None, rows: PyTree) -> PyTree:
        if maps is not None:
            rows = map_rows_with(maps, rows, Seeds.fixed(indices.size).words)
        return jax.tree.map(lambda x: x.reshape((*indices.shape, *x.shape[1:])), rows)

    rows = store.gather(plan, plan.placement.place(indices.ravel()))
    return plan.placement.each(finish, (None, None), None)(plan.maps, rows)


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
