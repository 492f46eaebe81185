"""The loader whose rows live on the device."""

import dataclasses
import functools
from collections.abc import Callable
from operator import getitem
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.loaders import deliveries, processes
from jax_sgmc_data.loaders.loader import Loader, plan
from jax_sgmc_data.loaders.loops import even_block
from jax_sgmc_data.loaders.programs import Programs, apply
from jax_sgmc_data.loaders.sharding import Layout
from jax_sgmc_data.loaders.state import Batches, State
from jax_sgmc_data.loaders.stats import Stats
from jax_sgmc_data.loaders.upload import is_field, upload_to
from jax_sgmc_data.orders.order import Order
from jax_sgmc_data.orders.schedule import Draw, Schedule
from jax_sgmc_data.orders.shuffle import Shuffle
from jax_sgmc_data.orders.words import settle
from jax_sgmc_data.sources.arrays import CACHE_LINE
from jax_sgmc_data.sources.fields import PyTree, device_spec, row_bytes
from jax_sgmc_data.sources.foreign import unpack_data

# A block should stay in a CPU core's own cache while the loop works through it.
_BLOCK_BYTES = 2**18
_LONGEST_BLOCK = 256

_programs = Programs()


class DeviceLoader(Loader):
    """Copies the rows to the device once, and compiles to a gather with no callback.

    Args:
        data: A `Dataset`, a `Source` or a pytree of arrays.
        batch_size: The number of rows in a batch.
        order: Which rows come when.
        sharding: A `NamedSharding` that splits each batch over a mesh, or one device.
        split_rows: Gives each shard only a part of the rows, from which it draws its slice of
            every batch. The batches then depend on the number of shards. Pass such a loader to
            `jit` as an argument: JAX copies what a function closes over to every device.

    >>> loader = jsd.DeviceLoader({"x": np.zeros((100, 3)), "y": np.zeros(100)}, batch_size=8)
    >>> state, batch = loader.get_batch(loader.init_state(0))
    >>> batch["x"].shape
    (8, 3)
    """

    _dynamic = ("_rows", "_schedule", "_digests", "_first")

    def __init__(
        self,
        data: Any,
        batch_size: int,
        *,
        order: Order = Shuffle(),
        sharding: Any = None,
        split_rows: bool = False,
    ) -> None:
        table, self._stage = unpack_data(data)
        if table.random_maps:
            raise ValueError(
                "a DeviceLoader reads each row once, so it cannot run random_map_host. Use a "
                "HostLoader, or random_map."
            )
        self._random_maps, self._first = self._stage.random_maps, None
        schedule, digests, self._layout = plan(table, batch_size, order, sharding, split_rows)
        self._digests = self._layout.replicate(digests)
        read = functools.partial(table.read_as, spec=device_spec(table.spec))
        processes.check_loaders(self._with(_schedule=schedule), read, parts=schedule.parts)
        with processes.together(self._layout):
            self._rows, self._schedule = upload_to(self._layout, table, schedule)
        table.close()

    def stats(self) -> Stats:
        held = sum(x.nbytes for x in jax.tree.leaves(self._rows)) // self._schedule.parts
        return Stats(bytes_held=held, peak_bytes_held=held)

    def _laid_out(self, layout: Layout) -> Self:
        processes.check_loaders(self._with(_layout=layout), self._take)
        return layout.replicate(self)._with(_layout=layout)

    def _stored_spec(self) -> PyTree:
        return jax.tree.map(
            lambda field: jax.ShapeDtypeStruct((self.batch_size, *field.shape[1:]), field.dtype),
            self._rows,
            is_leaf=is_field,
        )

    def _next(self, state: State) -> tuple[State, Batches]:
        cursor, batch = self._run(apply, DeviceLoader._step, state.key, state.cursor)
        return dataclasses.replace(state, cursor=cursor), batch

    def _step(self, key: jax.Array, cursor: jax.Array) -> tuple[jax.Array, Batches]:
        return self._schedule.advance(cursor), self._gather(self._schedule, key, cursor, None)

    def _block(self, schedule: Schedule, key: jax.Array, cursor: jax.Array, length: int) -> Batches:
        return self._gather(schedule, key, cursor, length)

    def _gather(
        self, schedule: Schedule, key: jax.Array, cursor: jax.Array, length: int | None
    ) -> Batches:
        """A block of `length` batches or, without a length, one batch."""

        def gather_shard(fields: PyTree, schedule: Schedule, key: Any, cursor: Any) -> Batches:
            schedule, cursor = self._layout.narrow(schedule, cursor)
            draw = schedule.block(key, cursor, length) if length else schedule.draw(key, cursor)
            draw = self._settle(draw)
            row, take = schedule.stored(draw.row, cursor), _gather_block if length else getitem
            return Batches(jax.tree.map(lambda x: take(x, row), fields, is_leaf=is_field), draw)

        split = 0 if schedule.parts > 1 else None
        gather = self._layout.each(gather_shard, (split, split, None, None), 1 if length else 0)
        return gather(self._rows, schedule, key, self._aimed(cursor))

    _deliver = deliveries.from_device

    def _take(self, row: Any) -> PyTree:
        return jax.tree.map(lambda field: field[row], self._rows, is_leaf=is_field)

    def _settle(self, draw: Draw) -> Draw:
        return draw._replace(row=settle(draw.row, self.observation_count).astype(jnp.int32))

    def _block_length(self, state: State | None, steps: int) -> int:
        fitting = _BLOCK_BYTES * self._layout.count // max(1, row_bytes(self._stored_spec()))
        return even_block(steps, min(_LONGEST_BLOCK, fitting, self._schedule.most_steps))

    def _run(self, loop: Callable[..., Any], fn: Any, *args: Any, **options: Any) -> Any:
        self._check_precision()
        return _programs.get(loop, fn, **options)(self, *args)


def _gather_block(field: Any, row: jax.Array) -> jax.Array:
    """`field[row]`, which on a CPU first asks for every cache line of a narrow table's rows.

    XLA's copy of a row waits for memory before it starts the next. Reading one value from each
    line lets those waits overlap, which more than pays for the second pass.
    """
    rows = field[row]
    if is_field(field):
        return rows
    width, per_line = field.shape[-1], CACHE_LINE // field.dtype.itemsize
    narrow_table = field.ndim == 2 and per_line // 4 < width <= 8 * per_line
    if not narrow_table or field.nbytes < 2**25 or jax.default_backend() != "cpu":
        return rows
    columns = np.array([*range(0, width - 1, per_line), width - 1])
    touched, row = jax.lax.optimization_barrier((field[row[..., None], columns[None, None]], row))
    return field[row].at[..., 0].set(touched[..., 0])
