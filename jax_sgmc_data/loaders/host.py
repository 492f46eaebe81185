"""The loader whose rows stay in RAM or on disk."""

import secrets
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.loaders import block_cache, deliveries, interrupts, processes
from jax_sgmc_data.loaders.budget import Budget
from jax_sgmc_data.loaders.fetch import any_chain, block_spec, fetch
from jax_sgmc_data.loaders.loader import Loader, plan
from jax_sgmc_data.loaders.loops import even_block
from jax_sgmc_data.loaders.manual import local_runners
from jax_sgmc_data.loaders.programs import Programs, apply
from jax_sgmc_data.loaders.reader import Reader
from jax_sgmc_data.loaders.sharding import Layout
from jax_sgmc_data.loaders.state import Batches, State
from jax_sgmc_data.loaders.stats import Stats
from jax_sgmc_data.orders.order import Order
from jax_sgmc_data.orders.schedule import Schedule
from jax_sgmc_data.orders.shuffle import Shuffle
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
        with processes.together(self._layout):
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
        return block_spec(self, self.batch_size).rows

    _deliver = deliveries.from_host
    _empty_cache = block_cache.empty
    _next = block_cache.next_batch

    def stats(self) -> Stats:
        return self._reader.stats()

    def close(self) -> None:
        self._reader.close()

    @property
    def _budget(self) -> Budget:
        layout = self._layout
        return self._reader.budget.of_width(self.batch_size // layout.count * layout.most_shards)

    def _longest_block(self, chains: int, **options: int) -> int:
        length = self._budget.block_length(chains * local_runners(), **options)
        return min(length, self._schedule.most_steps)

    def _block(self, schedule: Schedule, key: jax.Array, cursor: jax.Array, length: int) -> Batches:
        def fetch_all(key: jax.Array, cursor: jax.Array) -> Batches:
            # Always true. It is computed from the key so that the chains get counted.
            needed = any_chain(self, key[0] == key[0], length)
            return fetch(self, schedule, key, cursor, length, needed)

        return self._layout.automatic(fetch_all)(key, cursor)

    def _block_length(self, state: State | None, steps: int) -> int:
        cache = block_cache.own(self, state.cache if state else None)
        longest = cache.length if cache else self._longest_block(1)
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
        return result if loop is apply else interrupts.wait_for(result)


def _on_variant(
    fn: Any, origin: HostLoader, first: Any, *args: Any, body: Any, variant: Any, **options: Any
) -> Any:
    """The loader is no argument of its programs, since JAX's caches would then keep it alive."""
    return body(fn, HostLoader._unflatten((origin, *variant), [first]), *args, **options)
