"""How a `HostLoader`'s compiled code asks the host for a block."""

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.loaders.callback import any_lane, call_host
from jax_sgmc_data.loaders.faults import call_together
from jax_sgmc_data.loaders.manual import local_runners, manual_axes
from jax_sgmc_data.loaders.state import Batches
from jax_sgmc_data.orders.schedule import Draw, Schedule
from jax_sgmc_data.orders.words import word

if TYPE_CHECKING:
    from jax_sgmc_data.loaders.host import HostLoader


def block_spec(loader: "HostLoader", *leading: int) -> Batches:
    """The spec of stored rows and their draw, with the `leading` axes before those of a row."""
    dtypes = (np.int32, bool, loader._schedule.weight_dtype)
    row = Batches(loader._reader.spec, Draw(*(jax.ShapeDtypeStruct((), t) for t in dtypes)))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype), row)


def any_chain(loader: "HostLoader", predicate: jax.Array, length: int) -> jax.Array:
    """`any_lane`, which also refuses more chains than the memory limit has blocks for."""
    budget, devices = loader._budget, local_runners()
    return any_lane(predicate, lambda chains: budget.check(chains * devices, length))


def fetch(
    loader: "HostLoader",
    schedule: Schedule,
    key: jax.Array,
    cursor: jax.Array,
    length: int,
    needed: jax.Array,
) -> Batches:
    """The `length` batches from `cursor` on. Under `vmap`, only for the chains that need them."""
    layout, reader = loader._layout, loader._reader
    request = jnp.concatenate([key, loader._aimed(cursor), word(needed)[None]])
    spec = block_spec(loader, length, schedule.width // layout.count)
    if layout.mesh is None:
        read = functools.partial(reader.blocks, schedule, length, devices=local_runners())
        if loader._peers:
            return call_together(read, spec, request, loader._peers)
        return call_host(read, spec, layout.place(request))
    narrow = schedule._with(width=schedule.width // layout.count)
    read = functools.partial(reader.shard_of_blocks, narrow, length, layout.holders)

    def fetch_shard(request: jax.Array) -> Batches:
        shard = jax.lax.axis_index(layout.axes) if layout.axes else 0
        first = request[5:-1].sum()  # Zero, unless this loader is itself a shard.
        rest = jnp.array([first, request[-1], word(shard)], jnp.uint32)
        return call_together(read, spec, jnp.concatenate([request[:5], rest]), manual_axes())

    return layout.each(fetch_shard, [None], 1)(request)
