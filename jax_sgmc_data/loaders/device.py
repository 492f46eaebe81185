"""The loader whose rows live on the device."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.loaders.loader import Loader, plan
from jax_sgmc_data.loaders.loops import even_block
from jax_sgmc_data.loaders.programs import Programs, apply
from jax_sgmc_data.loaders.state import Batches, State
from jax_sgmc_data.orders.order import Order
from jax_sgmc_data.orders.schedule import Draw, Schedule
from jax_sgmc_data.orders.shuffle import Shuffle
from jax_sgmc_data.orders.words import settle
from jax_sgmc_data.sources.arrays import ArrayColumn, as_arrays
from jax_sgmc_data.sources.columns import Columns
from jax_sgmc_data.sources.fields import PyTree, device_spec, map_fields, row_bytes
from jax_sgmc_data.sources.foreign import as_table, is_source
from jax_sgmc_data.sources.source import Table, plain_fingerprint, slabs

# A block should stay in a CPU core's own cache while the loop works through it.
_BLOCK_BYTES = 2**18
_LONGEST_BLOCK = 256
_CACHE_LINE = 64

_programs = Programs()


class DeviceLoader(Loader):
    """Copies the rows to the device once, and compiles to a gather with no callback.

    Args:
        data: A `Dataset`, a `Source` or a pytree of arrays.
        batch_size: The number of rows in a batch.
        order: Which rows come when.

    >>> loader = jsd.DeviceLoader({"x": np.zeros((100, 3)), "y": np.zeros(100)}, batch_size=8)
    >>> state, batch = loader.get_batch(loader.init_state(0))
    >>> batch["x"].shape
    (8, 3)
    """

    _dynamic = ("_rows", "_schedule", "_digests")

    def __init__(self, data: Any, batch_size: int, *, order: Order = Shuffle()) -> None:
        if is_source(data):
            table = as_table(data)
            planned = plan(len(table), table.fingerprint(), batch_size, order)
            self._rows = _upload(table)
            table.close()
        else:
            arrays = as_arrays(data)
            count = len(jax.tree.leaves(arrays)[0])
            planned = plan(count, plain_fingerprint(count), batch_size, order)
            self._rows = map_fields(_upload_array, arrays)
        self._schedule, self._digests = jax.device_put(planned)

    @property
    def spec(self) -> PyTree:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((self.batch_size, *x.shape[1:]), x.dtype), self._rows
        )

    def _next(self, state: State) -> tuple[State, Batches]:
        cursor, batch = self._run(apply, DeviceLoader._gather, state.key, state.cursor)
        return dataclasses.replace(state, cursor=cursor), batch

    def _gather(self, key: jax.Array, cursor: jax.Array) -> tuple[jax.Array, Batches]:
        draw = self._settle(self._schedule.draw(key, cursor))
        rows = jax.tree.map(lambda x: x[draw.row], self._rows)
        return self._schedule.advance(cursor), Batches(rows, draw)

    def _block(self, schedule: Schedule, key: jax.Array, cursor: jax.Array, length: int) -> Batches:
        draw = self._settle(schedule.block(key, cursor, length))
        return Batches(jax.tree.map(lambda x: _gather_block(x, draw.row), self._rows), draw)

    def _settle(self, draw: Draw) -> Draw:
        return draw._replace(row=settle(draw.row, self.observation_count).astype(jnp.int32))

    def _block_length(self, state: State | None, steps: int) -> int:
        return even_block(steps, min(_LONGEST_BLOCK, _BLOCK_BYTES // max(1, row_bytes(self.spec))))

    def _run(self, loop: Callable[..., Any], fn: Any, *args: Any, **options: Any) -> Any:
        self._check_precision()
        return _programs.get(loop, fn, **options)(self, *args)


def _gather_block(field: jax.Array, row: jax.Array) -> jax.Array:
    """`field[row]`, which on a CPU first asks for every cache line of a narrow table's rows.

    XLA's copy of a row waits for memory before it starts the next. Reading one value from each
    line lets those waits overlap, which more than pays for the second pass.
    """
    rows = field[row]
    width, per_line = field.shape[-1], _CACHE_LINE // field.dtype.itemsize
    narrow_table = field.ndim == 2 and per_line // 4 < width <= 8 * per_line
    if not narrow_table or field.nbytes < 2**25 or jax.default_backend() != "cpu":
        return rows
    columns = np.array([*range(0, width - 1, per_line), width - 1])
    touched, row = jax.lax.optimization_barrier((field[row[..., None], columns[None, None]], row))
    return field[row].at[..., 0].set(touched[..., 0])


def _upload_array(name: str, array: Any) -> jax.Array:
    return array if isinstance(array, jax.Array) else _upload(Columns(ArrayColumn(name, array)))


def _upload(table: Table) -> PyTree:
    """All rows, in memory that nobody else can write to."""
    spec = device_spec(table.spec)
    buffers = jax.tree.map(lambda field: _aligned(len(table), field), spec)
    for indices in slabs(len(table), table.spec, table.chunk_rows):
        fitted = table.read_as(indices, spec)
        for buffer, rows in zip(jax.tree.leaves(buffers), jax.tree.leaves(fitted), strict=True):
            buffer[indices[0] : indices[-1] + 1] = rows
    return jax.device_put(buffers)


def _aligned(count: int, field: jax.ShapeDtypeStruct) -> np.ndarray:
    """An empty array that the CPU backend adopts without another copy."""
    shape = (count, *field.shape)
    memory = np.empty(math.prod(shape) * field.dtype.itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, field.dtype, memory.data, -memory.ctypes.data % _CACHE_LINE)
