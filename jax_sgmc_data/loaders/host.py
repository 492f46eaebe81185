"""The loader whose rows stay in RAM or on disk, and reach compiled code through a callback.

This file is the half that is compiled. The half that runs on the host is `reader.py`.
"""

import collections
import dataclasses
import functools
import math
import operator
import secrets
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.base.fields import PyTree, spec_of, stacked_spec
from jax_sgmc_data.base.operations import incidental
from jax_sgmc_data.base.traces import holds_tracer
from jax_sgmc_data.bridge import interrupts
from jax_sgmc_data.bridge.callback import call_host, call_together, look_up_on_host
from jax_sgmc_data.bridge.meshes import local_devices_in_use, manual_axes, vary_like, varying_axes
from jax_sgmc_data.bridge.refill import any_lane, refilled, take_batch
from jax_sgmc_data.loaders import processes
from jax_sgmc_data.loaders.loader import Loader
from jax_sgmc_data.loaders.plan import Plan
from jax_sgmc_data.loaders.programs import Programs
from jax_sgmc_data.loaders.reader import Reader, Request
from jax_sgmc_data.loaders.sizes import HostSizes
from jax_sgmc_data.loaders.state import TAG_WORDS, Batches, Cache, PackedBatches, State, Tag
from jax_sgmc_data.loaders.store import Stats, Store
from jax_sgmc_data.orders.order import Order
from jax_sgmc_data.orders.schedule import Position
from jax_sgmc_data.orders.uniform import Shuffle
from jax_sgmc_data.sources.source import Table
from jax_sgmc_data.transforms.host_maps import as_sent
from jax_sgmc_data.transforms.pipeline import Pipeline


class HostLoader(Loader):
    """Leaves the rows where they are, and pulls blocks of batches into compiled code.

    It gives the same batches as a `DeviceLoader`, whatever the options after `order` are.

    Args:
        data: A `Dataset`, a `Source` or a pytree of arrays, which is not copied.
        batch_size: The number of rows in a batch.
        order: Which rows come when.
        sharding: A `NamedSharding` that splits each batch over a mesh, or one device. Each
            process reads only the rows of its own devices.
        cached_batches: The batches in a state, which are then also those of one read. By default
            a state is small, and reads grow to about 4 MiB.
        prefetch: The most reads to be ahead. With 0, no thread is started.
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
        pipeline = Pipeline.of(data)
        table = pipeline.table
        plan = Plan(pipeline, batch_size, order, sharding, draws_on_host=True)
        if cached_batches is not None:
            cached_batches = whole_number(
                "cached_batches", cached_batches, 1, plan.whole.most_steps
            )
        if memory_limit is not None:
            memory_limit = whole_number("memory_limit", memory_limit, 1, 2**63)
        workers = whole_number("num_workers", num_workers, 0)
        sizes = HostSizes(
            row_bytes=table.widest_row(),
            width=plan.width,
            most_steps=plan.whole.most_steps,
            platform=plan.placement.platform,
            cached_batches=cached_batches,
            prefetch=whole_number("prefetch", prefetch, 0) if workers else 0,
            memory_limit=memory_limit,
            decodes=table.decoded_bytes > 0,
            first_rows=table.first_rows,
        )
        super().__init__(plan, HostStore(plan, Reader(table, sizes, workers)), order, table)


class HostStore(Store):
    """Asks the host for a block of batches at a time, and keeps the current one in the state."""

    def __init__(self, plan: Plan, reader: Reader) -> None:
        self.reader = reader
        self._handed_out = _HandedOut()
        self._programs = Programs()
        with processes.together(plan.placement):
            self.sizes(plan).block(chains=1)  # Refuses a memory limit that is too small.
            reader.table.check_fits(reader.spec)
        self._check_processes_agree(plan)
        # Random, so that a state from another run cannot pass for one of this loader's.
        name = [secrets.randbits(32) for _ in range(2)]
        if plan.placement.spans_processes:
            name, *_ = processes.exchange(plan.placement, name).values()
        self._name = tuple(name)

    @property
    def spec(self) -> PyTree:  # type: ignore[override]
        return self.reader.spec

    def sizes(self, plan: Plan) -> HostSizes:
        placement = plan.placement
        return self.reader.sizes.but(
            width=plan.width // placement.count * placement.most_shards,
            most_steps=plan.whole.most_steps,
            platform=placement.platform,
            waits_for_others=bool(placement.mesh or plan.peers),
            devices=local_devices_in_use(),
        )

    def empty_cache(self, plan: Plan, chains: tuple[int, ...]) -> Cache | None:
        length = self.sizes(plan).state(math.prod(chains))
        if length == 1:
            return None  # Each step fetches its own batch.
        spec = self._packed_spec(plan, *chains, length, plan.width)
        block = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), spec)
        tag = jnp.zeros((*chains, TAG_WORDS), jnp.uint32)
        return Cache(plan.placement.place(tag), plan.placement.place(block, len(chains) + 1))

    def next_batch(self, plan: Plan, state: State) -> tuple[State, Batches]:
        key, cursor = state.key, state.cursor
        traced = holds_tracer((key, cursor, plan.first_slot, state.cache and state.cache.tag))
        left = 0 if traced else self._handed_out.batches_left(plan, state)
        cache = state.cache if left else self._usable(plan, state.cache)
        if cache is None and not traced and self.sizes(plan).state(1) > 1:
            cache = self.compiled(HostStore.empty_cache, plan, chains=())()
        if cache is None:  # The state keeps its type, as a loop's carry must.
            cursor, batch = self.compiled(HostStore._take_uncached, plan)(key, cursor)
            return dataclasses.replace(state, cursor=cursor), batch
        # Outside jit, a good block must not pass through `_refill`, which would copy it.
        if left is None:
            left = self._batches_left(cache, plan.position(key, cursor))
        if not left:
            cache = self.compiled(HostStore._refill, plan)(key, cursor, cache)
            left = cache.length
        cursor, tag, batch = self.compiled(HostStore._take, plan)(cursor, cache)
        after = dataclasses.replace(state, cursor=cursor, cache=Cache(tag, cache.block))
        if not holds_tracer(cursor):
            self._handed_out.note(plan, after, left - 1)
        return after, batch

    def block(self, plan: Plan, at: Position, length: int) -> Batches:
        def fetch_all(at: Position) -> Batches:
            # Always true. It depends on the key so that a vmap shows how many chains there are.
            needed = any_lane(at.key[0] == at.key[0], self._chain_check(plan, length))
            return self._fetch(plan, at, length, needed).unpack()

        return plan.placement.automatic(fetch_all)(at)

    def gather(self, plan: Plan, indices: jax.Array) -> PyTree:
        def look_up(indices: jax.Array) -> PyTree:
            peers = manual_axes() if plan.placement.mesh else plan.peers
            return look_up_on_host(self.reader.gather, self.spec, indices, peers)

        return plan.placement.each(look_up, (None,), None)(indices)

    def blocks(self, plan: Plan, at: Position, length: int) -> Batches:
        if plan.placement.spans_processes:  # In compiled code, they fail together.
            return interrupts.wait_for(self.compiled(_block_of_each, plan, length=length)(at))
        chains = at.pack()
        arrays = self.reader.steps(plan.schedule, length, np.atleast_2d(chains))
        *fields, words = arrays if chains.ndim > 1 else (x[:, 0] for x in arrays)
        rows = jax.tree.unflatten(jax.tree.structure(self.spec), fields)
        return PackedBatches(rows, words).unpack()

    def table(self, plan: Plan) -> Table:
        return as_sent(self.reader.table, self.spec)

    def placed(self, plan: Plan) -> Self:
        self._check_processes_agree(plan)
        return self

    def stats(self, plan: Plan) -> Stats:
        return self.reader.stats()

    def close(self) -> None:
        self.reader.close()

    def compiled_loop(
        self, loop: Callable[..., Any], plan: Plan, fn: Callable[..., Any], **options: Any
    ) -> Callable[..., Any]:
        run = super().compiled_loop(loop, plan, fn, **options)
        # It waits here, since h5py would wait for a result under the lock that the loop needs.
        return lambda *arguments: interrupts.wait_for(run(*arguments))

    def _programs_for(self, user_function: bool) -> Programs:
        return self._programs

    def _check_processes_agree(self, plan: Plan) -> None:
        sizes = self.sizes(plan)
        facts = {"memory_limit": sizes.total, "block length": sizes.block(1)}
        processes.check_loaders(plan, self.table(plan), **facts)

    def _packed_spec(self, plan: Plan, *leading: int) -> PackedBatches:
        """Stored rows and their draw, with the `leading` axes before those of a row."""
        count = PackedBatches.word_count(plan.whole.weight_dtype)
        words = jax.ShapeDtypeStruct((count,), np.uint32)
        return stacked_spec(PackedBatches(self.spec, words), *leading)

    def _usable(self, plan: Plan, cache: Cache | None) -> Cache | None:
        """`cache`, if it has the type of this plan's blocks. It may be another loader's."""
        if cache is None:
            return None
        if not {*varying_axes(plan.first_slot)} <= {*varying_axes(cache.tag)}:
            return None  # All devices share this cache, but each shard needs its own.
        fits = spec_of(cache.block) == self._packed_spec(plan, cache.length, plan.width)
        return cache if fits else None

    @property
    def _loader_id(self) -> np.ndarray:
        return np.array(self._name, np.uint32)

    def _batches_left(self, cache: Cache, at: Position) -> int:
        """Outside jit: how many batches from `at` on the cache holds. It waits for the device."""
        tag, at = jax.device_get((cache.tag, at))
        holds = cache._replace(tag=tag).holds(self._loader_id, at)
        return cache.length - int(Tag.unpack(tag).used) if holds else 0

    def _refill(self, plan: Plan, key: jax.Array, cursor: jax.Array, cache: Cache) -> Cache:
        """A cache whose next batch is that at `key` and `cursor`."""
        placement, length = plan.placement, cache.length

        @placement.automatic
        def if_stale(key: jax.Array, cursor: jax.Array, cache: Cache) -> Cache:
            at = plan.position(key, cursor)
            name = incidental(self._loader_id)
            stale = ~cache.holds(name, at)
            if plan.peers:  # Shards fetch together, so that they can fail together.
                stale = lax.pmax(stale.astype(jnp.int32), plan.peers) > 0
            block = placement.place(vary_like(cache.block, (key, cursor)), 1)
            fetch = functools.partial(self._fetch, plan, at, length)
            block = refilled(block, stale, fetch, self._chain_check(plan, length))
            used = jnp.where(stale, 0, Tag.unpack(cache.tag).used)
            tag = Tag(name, at, used)
            return Cache(tag.pack(), placement.place(block, 1))

        return if_stale(key, cursor, cache)

    def _take(self, plan: Plan, cursor: jax.Array, cache: Cache) -> tuple[Any, Any, Batches]:
        """The cursor and the tag after the cache's next batch, and that batch."""
        tag = Tag.unpack(cache.tag)
        batch = take_batch(cache.block, tag.used).unpack()
        cursor = plan.whole.advance(cursor)
        tag = Tag(tag.loader, tag.next._replace(cursor=cursor), tag.used + 1)
        return cursor, tag.pack(), plan.placement.place(batch, 0)

    def _take_uncached(self, plan: Plan, key: jax.Array, cursor: jax.Array) -> tuple[Any, Batches]:
        block = self.block(plan, plan.position(key, cursor), 1)
        return plan.whole.advance(cursor), jax.tree.map(lambda x: x[0], block)

    def _chain_check(self, plan: Plan, length: int) -> Callable[[int], None]:
        """What refuses a `vmap` over more chains than the memory limit has blocks for."""
        return functools.partial(self.sizes(plan).check, length=length)

    def _fetch(self, plan: Plan, at: Position, length: int, needed: jax.Array) -> PackedBatches:
        """The `length` batches from `at` on. Under `vmap`, only for the chains that need them."""
        placement = plan.placement
        schedule = plan.whole.narrowed(plan.width // placement.count)
        spec = self._packed_spec(plan, length, schedule.width)
        if placement.mesh is None:
            devices = local_devices_in_use()
            read = functools.partial(self.reader.blocks, schedule, length, devices=devices)
            request = Request(at, needed).pack()
            if plan.peers:
                return call_together(read, spec, request, plan.peers)
            return call_host(read, spec, placement.place(request))
        read = functools.partial(self.reader.shard_of_blocks, schedule, length, placement.holders)

        def fetch_shard(at: Position, needed: jax.Array) -> PackedBatches:
            request = Request(at, needed, placement.shard_index()).pack()
            return call_together(read, spec, request, manual_axes())

        return placement.each(fetch_shard, (None, None), 1)(at, needed)


def _block_of_each(store: Store, plan: Plan, at: Position, *, length: int) -> Batches:
    block = functools.partial(store.block, plan, length=length)
    return jax.vmap(block, out_axes=1)(at) if at.key.ndim > 1 else block(at)


class _HandedOut:
    """How many batches are left in the states that eager calls returned lately.

    It spares those calls reading a state back from the device. Arrays never change, so a state is
    known by which arrays it holds, and they are kept so that no others get their ids.
    """

    def __init__(self) -> None:
        self._states: collections.deque[tuple[tuple[Any, ...], int]] = collections.deque(maxlen=8)

    def note(self, plan: Plan, state: State, left: int) -> None:
        self._states.append((self._parts(plan, state), left))

    def batches_left(self, plan: Plan, state: State) -> int | None:
        """None for a state that is not known."""
        parts = self._parts(plan, state)
        for known, left in reversed(tuple(self._states)):
            if all(map(operator.is_, known, parts)):
                return left
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return _HandedOut, ()

    @staticmethod
    def _parts(plan: Plan, state: State) -> tuple[Any, ...]:
        return plan, state.key, state.cursor, state.cache and state.cache.tag
