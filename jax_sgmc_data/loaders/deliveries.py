"""Prepares a Python loop's batches ahead of need, a block at a time."""

import functools
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.loaders.placement import Delivery
from jax_sgmc_data.loaders.programs import apply
from jax_sgmc_data.loaders.state import Batches
from jax_sgmc_data.sources.fields import row_bytes
from jax_sgmc_data.sources.host_maps import each_row
from jax_sgmc_data.sources.stages import NOTHING

if TYPE_CHECKING:
    from jax_sgmc_data.loaders.device import DeviceLoader
    from jax_sgmc_data.loaders.host import HostLoader

# Each batch of a device block is compiled on its own, and long host blocks delay the first batch.
_DEVICE_BYTES, _LONGEST_ON_DEVICE, _LONGEST_ON_HOST = 2**22, 16, 64


def from_device(
    loader: "DeviceLoader", key: np.ndarray, cursor: np.ndarray, delivery: Delivery
) -> Iterator[list[Batches]]:
    """The blocks from `cursor` on. JAX computes the next while the loop works through one."""
    length = max(1, min(_LONGEST_ON_DEVICE, _DEVICE_BYTES // max(1, row_bytes(loader.spec))))
    options = {"length": length, "with_draw": delivery.with_draw}
    run = functools.partial(loader._run, apply, _gather_each, jnp.asarray(key), **options)
    after, block = run(jnp.asarray(cursor))
    while True:
        ready, (after, block) = delivery.from_device(block), run(after)
        yield ready


def from_host(
    loader: "HostLoader", key: np.ndarray, cursor: np.ndarray, delivery: Delivery
) -> Iterator[list[Batches]]:
    """The blocks from `cursor` on, which the loader's workers read and place."""
    reader, schedule = loader._reader, loader._schedule
    length = reader.budget.cached_batches or min(reader.budget.block_length(1), _LONGEST_ON_HOST)
    finish = functools.partial(_place_each, loader, delivery)
    try:
        while True:
            try:
                block = reader.finished(schedule, length, key, cursor, finish)
            except Exception:
                block = None
            if block is not None:
                yield _map_each(loader, delivery, key, cursor, block)
            else:  # The batches before the faulty one are still good.
                for start in schedule.starts(cursor, length):
                    block = reader.finished(schedule, 1, key, start, finish)
                    yield _map_each(loader, delivery, key, start, block)
            cursor = schedule.advance(cursor, length)
    finally:
        reader.forget(finish)


def _gather_each(
    loader: "DeviceLoader", key: jax.Array, cursor: jax.Array, *, length: int, with_draw: bool
) -> tuple[jax.Array, list[Batches]]:
    schedule = loader._schedule
    draws, batches = loader._settle(schedule.block(key, cursor, length)), []
    for i, start in enumerate(schedule.starts(cursor, length)):
        draw: Any = jax.tree.map(operator.itemgetter(i), draws)
        rows = loader._mapped(key, start, loader._take(draw.row))
        batches.append(Batches(rows, draw if with_draw else None))
    return schedule.advance(cursor, length), batches


def _place_each(loader: "HostLoader", delivery: Delivery, block: Batches) -> list[Batches]:
    wanted = Batches(block.rows, block.draw if delivery.with_draw else None)
    batches = each_row(jax.tree.map(operator.itemgetter(0), wanted))
    if loader._stage is NOTHING and delivery.numpy:
        return batches
    with jax.enable_x64(delivery.x64):
        return delivery.to_device(batches)


def _map_each(
    loader: "HostLoader", delivery: Delivery, key: Any, cursor: Any, block: list[Batches]
) -> list[Batches]:
    """Starts the JAX maps from the loop's own thread, whose settings can change their values."""
    if loader._stage is NOTHING:
        return block
    starts = loader._schedule.starts(cursor, len(block))
    return delivery.from_device(
        [
            Batches(loader._mapped(key, start, rows), draw)
            for start, (rows, draw) in zip(starts, block, strict=True)
        ]
    )
