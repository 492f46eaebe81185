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
from jax_sgmc_data.loaders import deliveries
from jax_sgmc_data.loaders.budget import Budget
from jax_sgmc_data.loaders.callback import any_lane, call_host
from jax_sgmc_data.loaders.loader import Loader, plan
from jax_sgmc_data.loaders.loops import even_block
from jax_sgmc_data.loaders.programs import Programs, apply
from jax_sgmc_data.loaders.reader import Reader
from jax_sgmc_data.loaders.state import Batches, Cache, State
from jax_sgmc_data.loaders.stats import Stats
from jax_sgmc_data.orders.order import Order
from jax_sgmc_data.orders.schedule import ROW_LIMIT, Draw, Schedule
from jax_sgmc_data.orders.shuffle import Shuffle
from jax_sgmc_data.orders.words import namespace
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
        cached_batches: int | None = None,
        prefetch: int = 2,
        num_workers: int = 1,
        memory_limit: int | None = None,
    ) -> None:
        table, self._stage = unpack_data(data)
        self._random_maps = table.random_maps + self._stage.random_maps
        self._schedule, self._digests = plan(table, batch_size, order)
        if cached_batches is not None:
            longest = ROW_LIMIT // self.batch_size
            cached_batches = whole_number("cached_batches", cached_batches, 1, longest)
        if memory_limit is not None:
            memory_limit = whole_number("memory_limit", memory_limit, 1, 2**63)
        workers = whole_number("num_workers", num_workers, 0)
        prefetch = whole_number("prefetch", prefetch, 0) if workers else 0
        batch_bytes = self.batch_size * (table.widest_row() + _BOOKKEEPING_BYTES)
        budget = Budget(
            batch_bytes, cached_batches, prefetch, memory_limit, table.decoded_bytes > 0
        )
        budget.block_length(chains=1)
        self._reader = Reader(table, device_spec(table.spec), budget, workers)
        table.check_fits(self._reader.spec)
        self._programs = Programs(self)
        # Random, so that a state from another process cannot pass for one of this loader's.
        self._name = np.frombuffer(secrets.token_bytes(8), np.uint32)

    def _flatten(self) -> tuple[list[Any], Any]:
        return [], self  # Nothing here is on the device, so all of it is static.

    @classmethod
    def _unflatten(cls, static: Any, children: Any) -> Self:
        return static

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

    def _empty_cache(self, chains: tuple[int, ...]) -> Cache:
        spec = self._block_spec(*chains, self._reader.budget.block_length(math.prod(chains)))
        block = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), spec)
        return Cache(jnp.zeros((*chains, 8), jnp.uint32), block)

    def _own_cache(self, state: State | None) -> Cache:
        """The state's cache or, if another loader gave it another shape, an empty one."""
        cache = state.cache if state else None
        if cache and _layout(cache.block) == _layout(self._block_spec(cache.length)):
            return cache
        return self._empty_cache(())

    def _next(self, state: State) -> tuple[State, Batches]:
        cache = self._own_cache(state)
        parts = (cache.tag, state.key, state.cursor)
        traced = any(isinstance(part, jax.core.Tracer) for part in parts)
        # Outside jit, a block that passed through a compiled function would be copied each step.
        if traced or self._is_stale(cache.length, *map(np.asarray, parts)):
            cache = self._run(apply, HostLoader._refill, state.key, state.cursor, cache)
        cursor, tag, batch = self._run(apply, HostLoader._take, state.cursor, cache)
        return dataclasses.replace(state, cursor=cursor, cache=Cache(tag, cache.block)), batch

    def _is_stale(self, length: int, tag: Any, key: Any, cursor: Any) -> Any:
        here = namespace(tag).concatenate([self._name, key, cursor])
        return (tag[:7] != here).any() | (tag[7] >= length)

    def _refill(self, key: jax.Array, cursor: jax.Array, cache: Cache) -> Cache:
        stale = self._is_stale(cache.length, cache.tag, key, cursor)

        def refill(block: Batches) -> Batches:
            new = self._fetch(self._schedule, key, cursor, cache.length, stale)
            # This is `~stale`, in a form that lets XLA drop the merge when there is no vmap.
            fresh = stale != self._any_chain(stale, cache.length)
            return jax.tree.map(functools.partial(jnp.where, fresh), block, new)

        # Under vmap a per-lane predicate would run the callback on every step.
        block = lax.cond(self._any_chain(stale, cache.length), refill, lambda x: x, cache.block)
        slot = jnp.where(stale, 0, cache.tag[7:])
        return Cache(jnp.concatenate([self._name, key, cursor, slot]), block)

    def _take(self, cursor: jax.Array, cache: Cache) -> tuple[jax.Array, jax.Array, Batches]:
        slot, cursor = cache.tag[7], self._schedule.advance(cursor)
        batch = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, slot, 0, False), cache.block)
        return cursor, jnp.concatenate([cache.tag[:4], cursor, slot[None] + 1]), batch

    def _block(self, schedule: Schedule, key: jax.Array, cursor: jax.Array, length: int) -> Batches:
        # Always true. It is computed from the key so that the chains get counted.
        needed = self._any_chain(key[0] == key[0], length)
        return self._fetch(schedule, key, cursor, length, needed)

    def _any_chain(self, predicate: jax.Array, length: int) -> jax.Array:
        return any_lane(predicate, functools.partial(self._reader.budget.check, length=length))

    def _fetch(
        self, schedule: Schedule, key: jax.Array, cursor: jax.Array, length: int, needed: jax.Array
    ) -> Batches:
        request = jnp.concatenate([key, cursor, needed[None].astype(jnp.uint32)])
        read = functools.partial(self._reader.blocks, schedule, length)
        return call_host(read, self._block_spec(length), request)

    def _block_length(self, state: State | None, steps: int) -> int:
        longest = self._own_cache(state).length
        if self._reader.budget.cached_batches:
            return max(1, min(steps, longest))
        return even_block(steps, longest)

    def _run(self, loop: Callable[..., Any], fn: Any, *args: Any, **options: Any) -> Any:
        self._check_precision()
        result = self._programs.get(loop, fn, **options)(*args)
        # A caller that gave h5py an unfinished result would wait for it under the lock that the
        # loop needs.
        return result if loop is apply else jax.block_until_ready(result)


def _layout(tree: PyTree) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]
