"""The loader whose rows live on the device, where a batch is a gather."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sgmc_data.base.fields import PyTree, device_spec, row_bytes
from jax_sgmc_data.base.forks import check_jax_can_run
from jax_sgmc_data.base.frozen import replaced
from jax_sgmc_data.loaders import processes
from jax_sgmc_data.loaders.device_rows import as_index, take
from jax_sgmc_data.loaders.loader import Loader
from jax_sgmc_data.loaders.placement import Placement
from jax_sgmc_data.loaders.plan import Plan
from jax_sgmc_data.loaders.programs import Programs
from jax_sgmc_data.loaders.sizes import Sizes
from jax_sgmc_data.loaders.state import Batches, State
from jax_sgmc_data.loaders.store import Stats, Store
from jax_sgmc_data.loaders.upload import upload_to
from jax_sgmc_data.orders.order import Order
from jax_sgmc_data.orders.parts import Parts
from jax_sgmc_data.orders.schedule import Position, Schedule
from jax_sgmc_data.orders.uniform import Shuffle
from jax_sgmc_data.orders.words import word
from jax_sgmc_data.sources.source import Table
from jax_sgmc_data.transforms.host_maps import as_sent
from jax_sgmc_data.transforms.pipeline import Pipeline, in_few_shapes

# Nothing of the user's is bound into these, so all device loaders can share them.
_LIBRARY_PROGRAMS = Programs(most=512)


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

    def __init__(
        self,
        data: Any,
        batch_size: int,
        *,
        order: Order = Shuffle(),
        sharding: Any = None,
        split_rows: bool = False,
    ) -> None:
        check_jax_can_run()
        pipeline = Pipeline.of(data)
        table = pipeline.table
        if table.random_maps:
            raise ValueError(
                "a DeviceLoader reads each row once, so it cannot run random_map_host. Use a "
                "HostLoader, or random_map."
            )
        plan = Plan(
            pipeline, batch_size, order, sharding, draws_on_host=False, split_rows=split_rows
        )
        spec = device_spec(table.spec)
        processes.check_loaders(plan, as_sent(table, spec), parts=plan.whole.parts)
        with processes.together(plan.placement):
            fields, schedule = upload_to(plan.placement, table, plan.whole)
        table.close()
        plan = replaced(plan, whole=schedule, digests=plan.placement.replicate(plan.digests))
        super().__init__(plan, DeviceStore(fields, spec), order, table)


class DeviceStore(Store):
    """Holds all rows on the device, works out the order there, and gathers."""

    _dynamic = ("_fields",)
    _passengers = ("_loops",)
    owns_rows = True

    def __init__(self, fields: PyTree, spec: PyTree) -> None:
        self._fields = fields
        self._row = tuple(jax.tree.leaves(spec))
        self._structure = jax.tree.structure(spec)
        self._loops: Programs | None = Programs()

    @property
    def spec(self) -> PyTree:  # type: ignore[override]
        return jax.tree.unflatten(self._structure, self._row)

    def next_batch(self, plan: Plan, state: State) -> tuple[State, Batches]:
        cursor, batch = self.compiled(DeviceStore._step, plan)(state.key, state.cursor)
        return dataclasses.replace(state, cursor=cursor), batch

    def block(self, plan: Plan, at: Position, length: int) -> Batches:
        return self._gather(plan, at, length)

    def gather(self, plan: Plan, indices: jax.Array) -> PyTree:
        placement, whole = plan.placement, plan.whole
        indices = indices.astype(jnp.int32)  # As an order gives them.
        if not isinstance(whole, Parts):
            return placement.each(take, (None, None), None)(self._fields, indices)

        def from_own_part(fields: PyTree, indices: jax.Array) -> PyTree:
            places, is_here = whole.place_in(word(placement.shard_index())[None], indices)

            def shared(x: jax.Array) -> jax.Array:
                own = jnp.where(jnp.expand_dims(is_here, range(1, x.ndim)), x, jnp.zeros_like(x))
                return lax.psum(own, placement.axes).astype(x.dtype)

            return jax.tree.map(shared, take(fields, places.astype(jnp.int32)))

        return placement.each(from_own_part, (0, None), None)(self._fields, indices)

    def blocks(self, plan: Plan, at: Position, length: int) -> None:
        return None

    def sizes(self, plan: Plan) -> Sizes:
        width = plan.width // plan.placement.count
        return Sizes(row_bytes(self.spec), width, plan.whole.most_steps, plan.placement.platform)

    def table(self, plan: Plan) -> Table:
        return _FromDevice(self, plan)

    def placed(self, plan: Plan) -> Self:
        processes.check_loaders(plan, self.table(replaced(plan, placement=Placement())))
        return plan.placement.replicate(self)

    def stats(self, plan: Plan) -> Stats:
        held = sum(x.nbytes for x in jax.tree.leaves(self._fields)) // plan.whole.parts
        return Stats(bytes_held=held, peak_bytes_held=held)

    def _programs_for(self, user_function: bool) -> Programs:
        return (self._loops or Programs()) if user_function else _LIBRARY_PROGRAMS

    def _step(self, plan: Plan, key: jax.Array, cursor: jax.Array) -> tuple[jax.Array, Batches]:
        return plan.whole.advance(cursor), self._gather(plan, plan.position(key, cursor), None)

    def _gather(self, plan: Plan, at: Position, length: int | None) -> Batches:
        """A block of `length` batches or, without a length, one batch."""

        def gather_shard(fields: PyTree, schedule: Schedule, at: Position) -> Batches:
            schedule, at = plan.placement.own_slice(schedule, at)
            draw = as_index(schedule.block(at, length) if length else schedule.draw(at), schedule)
            return Batches(take(fields, schedule.stored(draw.row, at)), draw)

        split = 0 if plan.whole.parts > 1 else None
        gather = plan.placement.each(gather_shard, (split, split, None), 1 if length else 0)
        return gather(self._fields, plan.schedule, at)


class _FromDevice(Table):
    def __init__(self, store: DeviceStore, plan: Plan) -> None:
        self.spec, self._length = store.spec, plan.whole.row_count
        self._gather = store.compiled(DeviceStore.gather, plan)

    def __len__(self) -> int:
        return self._length

    def read(self, indices: np.ndarray) -> PyTree:
        return in_few_shapes(self._gather, indices.astype(np.int32), len(indices))
