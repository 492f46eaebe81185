"""The block in a `HostLoader`'s state: when it is stale, how it refills, and its next batch."""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sgmc_data.loaders.fetch import any_chain, block_spec, fetch
from jax_sgmc_data.loaders.manual import vary_like, varying_axes
from jax_sgmc_data.loaders.programs import apply
from jax_sgmc_data.loaders.state import Batches, Cache, State
from jax_sgmc_data.orders.words import namespace
from jax_sgmc_data.sources.fields import PyTree

if TYPE_CHECKING:
    from jax_sgmc_data.loaders.host import HostLoader


def empty(loader: "HostLoader", chains: tuple[int, ...]) -> Cache:
    """A stale cache for a stack of chains of this shape."""
    length = loader._longest_block(math.prod(chains))
    spec = block_spec(loader, *chains, length, loader.batch_size)
    block = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), spec)
    tag = loader._layout.place(jnp.zeros((*chains, 8), jnp.uint32))
    return Cache(tag, loader._layout.place(block, len(chains) + 1))


def own(loader: "HostLoader", cache: Cache | None) -> Cache | None:
    """`cache`, if it can hold this loader's blocks."""
    if cache is None or {*varying_axes(loader._first)} - {*varying_axes(cache.tag)}:
        return None
    spec = block_spec(loader, cache.length, loader.batch_size)
    return cache if _shapes(cache.block) == _shapes(spec) else None


def next_batch(loader: "HostLoader", state: State) -> tuple[State, Batches]:
    """The batch at `state`, and the state after it."""
    key, cursor, cache = state.key, state.cursor, own(loader, state.cache)
    parts = (key, cursor, loader._first, cache and cache.tag)
    traced = any(isinstance(part, jax.core.Tracer) for part in parts)
    if cache is None:
        if traced and loader._first is not None:  # The whole loader's state must keep its type.
            cursor, batch = loader._run(apply, _take_uncached, key, cursor)
            return dataclasses.replace(state, cursor=cursor), batch
        cache = loader._run(apply, empty, chains=())
    # Outside jit, a block that passed through a compiled function would be copied each step.
    if traced or _is_stale(loader, cache.length, *map(np.asarray, (cache.tag, key, cursor))):
        cache = loader._run(apply, _refill, key, cursor, cache)
    cursor, tag, batch = loader._run(apply, _take, cursor, cache)
    return dataclasses.replace(state, cursor=cursor, cache=Cache(tag, cache.block)), batch


def _tag(loader: "HostLoader", key: Any, cursor: Any) -> Any:
    name = loader._name if loader._first is None else loader._name + loader._first
    return namespace(name, key, cursor).concatenate([name, key, cursor])


def _is_stale(loader: "HostLoader", length: int, tag: Any, key: Any, cursor: Any) -> Any:
    return (tag[:7] != _tag(loader, key, cursor)).any() | (tag[7] >= length)


def _refill(loader: "HostLoader", key: jax.Array, cursor: jax.Array, cache: Cache) -> Cache:
    layout, length = loader._layout, cache.length

    @layout.automatic
    def if_stale(key: jax.Array, cursor: jax.Array, cache: Cache) -> Cache:
        stale = _is_stale(loader, length, cache.tag, key, cursor)
        if loader._peers:  # Shards fetch together, so that they can fail together.
            stale = lax.pmax(stale.astype(jnp.int32), loader._peers) > 0

        def refill(block: Batches) -> Batches:
            new = fetch(loader, loader._schedule, key, cursor, length, stale)
            # This is `~stale`, in a form that lets XLA drop the merge when there is no vmap.
            fresh = stale != any_chain(loader, stale, length)
            return jax.tree.map(functools.partial(jnp.where, fresh), block, new)

        block = layout.place(vary_like(cache.block, (key, cursor)), 1)
        # Under vmap a per-lane predicate would run the callback on every step.
        block = lax.cond(any_chain(loader, stale, length), refill, lambda x: x, block)
        slot = jnp.where(stale, 0, cache.tag[7:])
        return Cache(jnp.concatenate([_tag(loader, key, cursor), slot]), layout.place(block, 1))

    return if_stale(key, cursor, cache)


def _take(
    loader: "HostLoader", cursor: jax.Array, cache: Cache
) -> tuple[jax.Array, jax.Array, Batches]:
    slot, cursor = cache.tag[7], loader._schedule.advance(cursor)
    batch = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, slot, 0, False), cache.block)
    tag = jnp.concatenate([cache.tag[:4], cursor, slot[None] + 1])
    return cursor, tag, loader._layout.place(batch, 0)


def _take_uncached(
    loader: "HostLoader", key: jax.Array, cursor: jax.Array
) -> tuple[jax.Array, Batches]:
    block = loader._block(loader._schedule, key, cursor, 1)
    return loader._schedule.advance(cursor), jax.tree.map(lambda x: x[0], block)


def _shapes(tree: PyTree) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]
