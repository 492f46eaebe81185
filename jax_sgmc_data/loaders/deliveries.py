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

# Each batch of a block is compiled on its own.
_LONGEST_BLOCK = 16
_DEVICE_BYTES, _HOST_BYTES = 2**22, 2**24


def from_device(
    loader: "DeviceLoader", key: np.ndarray, cursor: np.ndarray, delivery: Delivery
) -> Iterator[list[Batches]]:
    """The blocks from `cursor` on. JAX computes the next while the loop works through one."""
    length = max(1, min(_LONGEST_BLOCK, _DEVICE_BYTES // max(1, row_bytes(loader.spec))))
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
    length = min(reader.budget.block_length(1, _HOST_BYTES), _LONGEST_BLOCK)
    finish = functools.partial(_place, loader, delivery)
    try:
        while True:
            try:
                block = reader.finished(schedule, length, key, cursor, finish)
            except Exception:
                block = None
            if block is not None:
                yield _cut(loader, delivery, key, cursor, block)
            else:  # The batches before the faulty one are still good.
                for start in schedule.starts(cursor, length):
                    block = reader.finished(schedule, 1, key, start, finish)
                    yield _cut(loader, delivery, key, start, block)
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


def _place(loader: "HostLoader", delivery: Delivery, block: Batches) -> Batches:
    block = Batches(block.rows, block.draw if delivery.with_draw else None)
    block = jax.tree.map(operator.itemgetter(0), block)
    if loader._stage is NOTHING and delivery.numpy:
        return block
    with jax.enable_x64(delivery.x64):
        return delivery.to_device(block)


def _cut(
    loader: "HostLoader", delivery: Delivery, key: Any, cursor: Any, block: Batches
) -> list[Batches]:
    """Cuts a block into batches and maps them, under the settings of the loop's own thread."""
    if loader._stage is NOTHING and delivery.numpy:
        return each_row(block)
    batches = loader._run(apply, _map_each, key, cursor, block)
    return delivery.from_device(batches) if delivery.numpy else batches


def _map_each(loader: "HostLoader", key: Any, cursor: Any, block: Batches) -> list[Batches]:
    batches = each_row(block)
    starts = loader._schedule.starts(cursor, len(batches))
    return [
        Batches(loader._mapped(key, start, rows), draw)
        for start, (rows, draw) in zip(starts, batches, strict=True)
    ]
