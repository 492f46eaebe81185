"""The loader whose rows stay in RAM or on disk."""

import dataclasses
import functools
import math
import secrets
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sgmc_data.arguments import whole_number
from jax_sgmc_data.loaders import deliveries, processes
from jax_sgmc_data.loaders.budget import Budget
from jax_sgmc_data.loaders.callback import any_lane, call_host
from jax_sgmc_data.loaders.faults import call_together
from jax_sgmc_data.loaders.loader import Loader, plan
from jax_sgmc_data.loaders.loops import even_block
from jax_sgmc_data.loaders.manual import local_runners, manual_axes, vary_like, varying_axes
from jax_sgmc_data.loaders.programs import Programs, apply
from jax_sgmc_data.loaders.reader import Reader
from jax_sgmc_data.loaders.sharding import Layout
from jax_sgmc_data.loaders.state import Batches, Cache, State
from jax_sgmc_data.loaders.stats import Stats
from jax_sgmc_data.orders.order import Order
from jax_sgmc_data.orders.schedule import Draw, Schedule
from jax_sgmc_data.orders.shuffle import Shuffle
from jax_sgmc_data.orders.words import namespace, word
from jax_sgmc_data.sources.fields import PyTree, device_spec
from jax_sgmc_data.sources.foreign import unpack_data

# A row's number, mask and weight, and its share of the order's temporary arrays.
_BOOKKEEPING_BYTES = 24


class HostLoader(Loader):
    """Leaves the rows where they are, and pulls blocks of batches into compiled code.

    It gives the same batches as a `DeviceLoader`, whatever the options after `order` are.

    Args:
        data: A `Dataset`, a `Source` or a pytree of arrays, which is not copied.
        batch_size: The number of rows in a batch.
        order: Which rows come when.
        sharding: A `NamedSharding` that splits each batch over a mesh, or one device. Each
            process reads only the rows of its own devices.
        cached_batches: The batches in a block. By default a block is about 4 MiB.
        prefetch: The most blocks to read ahead. With 0, no thread is started.
        num_workers: The threads that read ahead. More help when `read` waits or decodes.
        memory_limit: The bytes that the blocks of all chains and the decoded chunks may take
            together. Without one, the loader aims at 1 GiB.

    >>> with jsd.HostLoader(np.arange(6), batch_size=3, order=jsd.Sequential()) as loader:
    ...     state, batch = loader.get_batch(loader.init_state(0))
    >>> batch.tolist()
    [0, 1, 2]
    """

    def __init__(
        self,
        data: Any,
        batch_size: int,
        *,
        order: Order = Shuffle(),
        sharding: Any = None,
        cached_batches: int | None = None,
        prefetch: int = 2,
        num_workers: int = 1,
        memory_limit: int | None = None,
    ) -> None:
        table, self._stage = unpack_data(data)
        self._random_maps = table.random_maps + self._stage.random_maps
        self._schedule, self._digests, self._layout = plan(table, batch_size, order, sharding)
        self._first = None
        if cached_batches is not None:
            longest = self._schedule.most_steps
            cached_batches = whole_number("cached_batches", cached_batches, 1, longest)
        if memory_limit is not None:
            memory_limit = whole_number("memory_limit", memory_limit, 1, 2**63)
        workers = whole_number("num_workers", num_workers, 0)
        prefetch = whole_number("prefetch", prefetch, 0) if workers else 0
        row_bytes, decodes = table.widest_row() + _BOOKKEEPING_BYTES, table.decoded_bytes > 0
        budget = Budget(row_bytes, self.batch_size, cached_batches, prefetch, memory_limit, decodes)
        self._reader = Reader(table, device_spec(table.spec), budget, workers)
        self._longest_block(chains=1)
        table.check_fits(self._reader.spec)
        self._programs = Programs(self)
        self._check_processes()
        # Random, so that a state from another run cannot pass for one of this loader's.
        name = [secrets.randbits(32) for _ in range(2)]
        if processes.spans_processes(self._layout):
            name, *_ = processes.exchange(self._layout, name).values()
        self._name = np.array(name, np.uint32)

    def _check_processes(self) -> None:
        settings = {"memory_limit": self._budget.total, "block length": self._longest_block(1)}
        processes.check_loaders(self, self._reader.sample, **settings)

    def _laid_out(self, layout: Layout) -> Self:
        loader = self._with(_layout=layout)
        loader._check_processes()
        return loader

    def _flatten(self) -> tuple[list[Any], Any]:
        # All else is on the host. Shards are the loader that they came from, with a few changes.
        (origin,) = self._programs.bound
        return [self._first], (origin, self.batch_size, self._layout, self._peers)

    @classmethod
    def _unflatten(cls, static: Any, children: Any) -> Self:
        (first,), (origin, width, layout, peers) = children, static
        schedule = origin._schedule
        schedule = schedule if width == schedule.width else schedule._with(width=width)
        return origin._with(_first=first, _schedule=schedule, _layout=layout, _peers=peers)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_programs"}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _programs=Programs(self))

    def _stored_spec(self) -> PyTree:
        return self._block_spec().rows

    _deliver = deliveries.from_host

    def stats(self) -> Stats:
        return self._reader.stats()

    def close(self) -> None:
        self._reader.close()

    def _block_spec(self, *leading: int) -> Batches:
        dtypes = (np.int32, bool, self._schedule.weight_dtype)
        row = Batches(self._reader.spec, Draw(*(jax.ShapeDtypeStruct((), t) for t in dtypes)))
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((*leading, self.batch_size, *x.shape), x.dtype), row
        )

    @property
    def _budget(self) -> Budget:
        layout = self._layout
        return self._reader.budget.of_width(self.batch_size // layout.count * layout.most_shards)

    def _longest_block(self, chains: int, **options: int) -> int:
        length = self._budget.block_length(chains * local_runners(), **options)
        return min(length, self._schedule.most_steps)

    def _empty_cache(self, chains: tuple[int, ...]) -> Cache:
        spec = self._block_spec(*chains, self._longest_block(math.prod(chains)))
        block = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), spec)
        tag = self._layout.place(jnp.zeros((*chains, 8), jnp.uint32))
        return Cache(tag, self._layout.place(block, len(chains) + 1))

    def _fits(self, cache: Cache | None) -> bool:
        """Whether a cache can hold this loader's blocks."""
        if not cache or _shapes(cache.block) != _shapes(self._block_spec(cache.length)):
            return False
        return self._first is None or {*varying_axes(self._first)} <= {*varying_axes(cache.tag)}

    def _next(self, state: State) -> tuple[State, Batches]:
        key, cursor, cache = state.key, state.cursor, state.cache
        parts = (key, cursor, self._first, cache and cache.tag)
        traced = any(isinstance(part, jax.core.Tracer) for part in parts)
        if cache is None or not self._fits(cache):
            if traced and self._first is not None:  # The state's type has to stay as it is.
                cursor, batch = self._run(apply, HostLoader._take_uncached, key, cursor)
                return dataclasses.replace(state, cursor=cursor), batch
            cache = self._run(apply, HostLoader._empty_cache, chains=())
        # Outside jit, a block that passed through a compiled function would be copied each step.
        if traced or self._is_stale(cache.length, *map(np.asarray, (cache.tag, key, cursor))):
            cache = self._run(apply, HostLoader._refill, key, cursor, cache)
        cursor, tag, batch = self._run(apply, HostLoader._take, cursor, cache)
        return dataclasses.replace(state, cursor=cursor, cache=Cache(tag, cache.block)), batch

    def _tag(self, key: Any, cursor: Any) -> Any:
        name = self._name if self._first is None else self._name + self._first
        return namespace(name, key, cursor).concatenate([name, key, cursor])

    def _is_stale(self, length: int, tag: Any, key: Any, cursor: Any) -> Any:
        return (tag[:7] != self._tag(key, cursor)).any() | (tag[7] >= length)

    def _refill(self, key: jax.Array, cursor: jax.Array, cache: Cache) -> Cache:
        return self._layout.automatic(self._refilled)(key, cursor, cache)

    def _refilled(self, key: jax.Array, cursor: jax.Array, cache: Cache) -> Cache:
        stale = self._is_stale(cache.length, cache.tag, key, cursor)
        if self._peers:  # Shards fetch together, so that they can fail together.
            stale = lax.pmax(stale.astype(jnp.int32), self._peers) > 0

        def refill(block: Batches) -> Batches:
            new = self._fetch(self._schedule, key, cursor, cache.length, stale)
            # This is `~stale`, in a form that lets XLA drop the merge when there is no vmap.
            fresh = stale != self._any_chain(stale, cache.length)
            return jax.tree.map(functools.partial(jnp.where, fresh), block, new)

        block = self._layout.place(vary_like(cache.block, (key, cursor)), 1)
        # Under vmap a per-lane predicate would run the callback on every step.
        block = lax.cond(self._any_chain(stale, cache.length), refill, lambda x: x, block)
        slot = jnp.where(stale, 0, cache.tag[7:])
        return Cache(jnp.concatenate([self._tag(key, cursor), slot]), self._layout.place(block, 1))

    def _take(self, cursor: jax.Array, cache: Cache) -> tuple[jax.Array, jax.Array, Batches]:
        slot, cursor = cache.tag[7], self._schedule.advance(cursor)
        batch = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, slot, 0, False), cache.block)
        tag = jnp.concatenate([cache.tag[:4], cursor, slot[None] + 1])
        return cursor, tag, self._layout.place(batch, 0)

    def _take_uncached(self, key: jax.Array, cursor: jax.Array) -> tuple[jax.Array, Batches]:
        block = self._block(self._schedule, key, cursor, 1)
        return self._schedule.advance(cursor), jax.tree.map(lambda x: x[0], block)

    def _block(self, schedule: Schedule, key: jax.Array, cursor: jax.Array, length: int) -> Batches:
        def fetch(key: jax.Array, cursor: jax.Array) -> Batches:
            # Always true. It is computed from the key so that the chains get counted.
            needed = self._any_chain(key[0] == key[0], length)
            return self._fetch(schedule, key, cursor, length, needed)

        return self._layout.automatic(fetch)(key, cursor)

    def _any_chain(self, predicate: jax.Array, length: int) -> jax.Array:
        budget, devices = self._budget, local_runners()
        return any_lane(predicate, lambda chains: budget.check(chains * devices, length))

    def _fetch(
        self, schedule: Schedule, key: jax.Array, cursor: jax.Array, length: int, needed: jax.Array
    ) -> Batches:
        layout, spec = self._layout, self._block_spec(length)
        request = jnp.concatenate([key, self._aimed(cursor), word(needed)[None]])
        if layout.mesh is None:
            read = functools.partial(self._reader.blocks, schedule, length, devices=local_runners())
            if self._peers:
                return call_together(read, spec, request, self._peers)
            return call_host(read, spec, layout.place(request))
        schedule = schedule._with(width=schedule.width // layout.count)
        spec = self._with(_schedule=schedule)._block_spec(length)
        read = functools.partial(self._reader.shard_of_blocks, schedule, length, layout.holders)

        def fetch_shard(request: jax.Array) -> Batches:
            shard = lax.axis_index(layout.axes) if layout.axes else 0
            first = request[5:-1].sum()  # Zero, unless this loader is itself a shard.
            rest = jnp.array([first, request[-1], word(shard)], jnp.uint32)
            return call_together(read, spec, jnp.concatenate([request[:5], rest]), manual_axes())

        return layout.each(fetch_shard, [None], 1)(request)

    def _block_length(self, state: State | None, steps: int) -> int:
        cache = state and state.cache
        longest = cache.length if cache and self._fits(cache) else self._longest_block(1)
        if self._reader.budget.cached_batches:
            return max(1, min(steps, longest))
        return even_block(steps, longest)

    def _run(self, loop: Callable[..., Any], fn: Any, *args: Any, **options: Any) -> Any:
        self._check_precision()
        variant = (self.batch_size, self._layout, self._peers)
        program = self._programs.get(_on_variant, fn, body=loop, variant=variant, **options)
        result = program(self._first, *args)
        # A caller that gave h5py an unfinished result would wait for it under the lock that the
        # loop needs.
        return result if loop is apply else jax.block_until_ready(result)


def _on_variant(
    fn: Any, origin: HostLoader, first: Any, *args: Any, body: Any, variant: Any, **options: Any
) -> Any:
    """The loader is no argument of its programs, since JAX's caches would then keep it alive."""
    return body(fn, HostLoader._unflatten((origin, *variant), [first]), *args, **options)


def _shapes(tree: PyTree) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]
