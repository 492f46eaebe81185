"""Prepares a Python loop's batches ahead of need, a block at a time."""

import functools
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jax_sgmc_data.loaders.placement import Delivery
from jax_sgmc_data.loaders.programs import apply
from jax_sgmc_data.loaders.state import Batches
from jax_sgmc_data.orders.schedule import Draw
from jax_sgmc_data.sources.fields import PyTree, row_bytes
from jax_sgmc_data.sources.host_maps import each_row
from jax_sgmc_data.sources.stages import NOTHING

if TYPE_CHECKING:
    from jax_sgmc_data.loaders.device import DeviceLoader
    from jax_sgmc_data.loaders.host import HostLoader
    from jax_sgmc_data.loaders.loader import Loader

# Each batch of a block is compiled on its own.
LONGEST_BLOCK = 16
_DEVICE_BYTES, _HOST_BYTES = 2**22, 2**24
_WORTH_ADOPTING = 2**18


def from_device(
    loader: "DeviceLoader", key: np.ndarray, cursor: np.ndarray, delivery: Delivery
) -> Iterator[list[Batches]]:
    """The blocks from `cursor` on. JAX computes the next while the loop works through one."""
    fitting = _DEVICE_BYTES * loader._layout.count // max(1, row_bytes(loader.spec))
    length = max(1, min(LONGEST_BLOCK, fitting, loader._schedule.most_steps))
    options = {"length": length, "wanted": delivery.wanted}
    key, cursor = loader._layout.replicate((key, cursor))
    gather = _fetch_each if loader._layout.mesh else _gather_each
    run = functools.partial(loader._run, apply, gather, key, **options)
    after, block = run(cursor)
    while True:
        ready, (after, block) = delivery.from_device(block), run(after)
        yield ready


def from_host(
    loader: "HostLoader", key: np.ndarray, cursor: np.ndarray, delivery: Delivery
) -> Iterator[list[Batches]]:
    """The blocks from `cursor` on, which the loader's workers read and place."""
    reader, schedule = loader._reader, loader._schedule
    length = min(loader._longest_block(1, wanted_bytes=_HOST_BYTES), LONGEST_BLOCK)
    options = {"length": length, "wanted": delivery.wanted}
    while loader._layout.mesh:  # Through compiled code, where the devices fail together.
        fetched = loader._run(apply, _fetch_each, key, cursor, **options)
        yield delivery.from_device(jax.block_until_ready(fetched)[1])
        cursor = schedule.advance(cursor, length)
    cursor, finish = np.asarray(loader._aimed(cursor)), functools.partial(_place, loader, delivery)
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


def _only(wanted: Draw, draw: Draw) -> Draw:
    return Draw(*(part if keep else None for keep, part in zip(wanted, draw, strict=True)))


def _fetch_each(
    loader: "Loader", key: jax.Array, cursor: jax.Array, *, length: int, wanted: Draw
) -> tuple[jax.Array, list[Batches]]:
    rows, draws = loader._block(loader._schedule, key, cursor, length)
    batches = _map_each(loader, key, cursor, Batches(rows, _only(wanted, draws)))
    return loader._schedule.advance(cursor, length), loader._layout.place(batches, 0)


def _gather_each(
    loader: "DeviceLoader", key: jax.Array, cursor: jax.Array, *, length: int, wanted: Draw
) -> tuple[jax.Array, list[Batches]]:
    schedule = loader._schedule
    draws, batches = loader._settle(schedule.block(key, loader._aimed(cursor), length)), []
    for i, start in enumerate(schedule.starts(cursor, length)):
        draw: Any = jax.tree.map(operator.itemgetter(i), draws)
        rows = loader._mapped(key, start, loader._take(draw.row))
        batches.append(Batches(rows, _only(wanted, draw)))
    return schedule.advance(cursor, length), batches


def _place(loader: "HostLoader", delivery: Delivery, block: Batches) -> Batches:
    block = Batches(block.rows, _only(delivery.wanted, block.draw))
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
    if loader._stage is NOTHING:
        if delivery.wanted.row or not isinstance(block.draw.mask, np.ndarray):
            return _cut_in_place(block)
        # A mask that only serves to cut off padding stays on the host.
        return list(map(Batches, _cut_in_place(block.rows), each_row(block.draw)))
    batches = loader._run(apply, _map_each, key, cursor, block)
    return delivery.from_device(batches) if delivery.numpy else batches


def _cut_in_place(block: PyTree) -> list[PyTree]:
    """On a CPU, JAX adopts large batches without a copy. Small ones are faster cut in one call."""
    fields, structure = jax.tree.flatten(block)
    large = [isinstance(x, np.ndarray) and x[0].nbytes >= _WORTH_ADOPTING for x in fields]
    small = iter(_unstack([x for x, adopt in zip(fields, large, strict=True) if not adopt]))
    columns = [
        jax.device_put(list(x)) if adopt else next(small)
        for x, adopt in zip(fields, large, strict=True)
    ]
    return [jax.tree.unflatten(structure, batch) for batch in zip(*columns, strict=True)]


@jax.jit
def _unstack(fields: list[jax.Array]) -> list[list[jax.Array]]:
    return [list(field) for field in fields]


def _map_each(loader: "Loader", key: Any, cursor: Any, block: Batches) -> list[Batches]:
    batches = each_row(block)
    starts = loader._schedule.starts(cursor, len(batches))
    return [
        Batches(loader._mapped(key, start, rows), draw)
        for start, (rows, draw) in zip(starts, batches, strict=True)
    ]
