"""Where a Python loop's batches go, and how they are cut from blocks."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree, each_row
from jax_sgmc_data.loaders.device_rows import as_index
from jax_sgmc_data.loaders.driver import drive, one_ahead
from jax_sgmc_data.loaders.placement import Placement, to_host
from jax_sgmc_data.loaders.plan import Plan
from jax_sgmc_data.loaders.state import Batches
from jax_sgmc_data.loaders.store import Store
from jax_sgmc_data.orders.schedule import Draw, Position

_WORTH_ADOPTING = 2**18


class Delivery:
    """Finished batches for an iterator, which needs only the `wanted` parts of each draw.

    Attributes:
        numpy: Whether they are NumPy arrays. Without JAX maps, a host loader then runs no JAX.
    """

    def __init__(self, store: Store, plan: Plan, device: Any, wanted: Draw) -> None:
        self.numpy = isinstance(device, str) and device == "numpy"
        if not (self.numpy or device is None or isinstance(device, jax.Device)):
            raise TypeError(f"device must be one of jax.devices() or 'numpy', but is {device!r}.")
        self._store, self._plan, self._wanted = store, plan, wanted
        self._device = None if self.numpy else device
        if self._device and not plan.placement.is_default and device != plan.placement.device:
            raise ValueError("sharding and device both say where batches go. Leave one out.")
        self._to = Placement(device=device) if self._device else plan.placement
        self._compiled = functools.cache(
            lambda length: store.compiled(cut_and_map, plan, length=length, wanted=wanted)
        )

    def blocks(self, at: Position, lengths: Iterable[int]) -> Iterator[list[Batches]]:
        """The batches from a NumPy position on, in lists of these `lengths`."""
        blocks = drive(self._store, self._plan, at, lengths, self._cut)
        if self._store.owns_rows or not (self.numpy or self._to.platform == "cpu"):
            # The device prepares a block while the loop works through the one before.
            blocks = itertools.chain(itertools.islice(blocks, 1), one_ahead(blocks))
        return map(_in_numpy, blocks) if self.numpy else blocks

    def _cut(self, block: Batches | None, at: Position, length: int) -> list[Batches]:
        plan, placement = self._plan, self._plan.placement
        if block is not None:
            block = Batches(block.rows, _only(self._wanted, block.draw))
            if self.numpy and plan.maps is None and not placement.spans_processes:
                return each_row(block)
        plan.check_can_run()
        with jax.transfer_guard_host_to_device("allow"):  # It is what the user asked for.
            return self._cut_on_device(block, at, length)

    def _cut_on_device(self, block: Batches | None, at: Position, length: int) -> list[Batches]:
        plan, placement = self._plan, self._plan.placement
        if block is None or plan.maps is not None or placement.mesh:
            batches = self._compiled(length)(block and self._to.send(block, 1), at.pack())
            return jax.device_put(batches, self._device) if self._device else batches
        if self._wanted.row or block.draw.mask is None:
            return _cut_in_place(self._to.send(block, 1))
        # A mask that only serves to cut off padding stays on the host.
        rows = _cut_in_place(self._to.send(block.rows, 1))
        return list(map(Batches, rows, each_row(block.draw)))


def cut_and_map(
    store: Store, plan: Plan, block: Batches | None, packed: jax.Array, *, length: int, wanted: Draw
) -> list[Batches]:
    """In compiled code: the finished batches of a block, which it gathers unless it is given."""
    schedule, at = plan.schedule, plan.position(*Position.unpack(packed)[:2])
    if block is None and not plan.placement.mesh:  # A gather for each saves cutting up a block.
        draws = each_row(as_index(schedule.block(at, length), schedule))
        batches = [Batches(store.gather(plan, draw.row), draw) for draw in draws]
    else:
        batches = each_row(block or store.block(plan, at, length))
    starts = schedule.starts(at, length).cursor
    finished = [
        Batches(plan.mapped(at._replace(cursor=start), rows), _only(wanted, draw))
        for start, (rows, draw) in zip(starts, batches, strict=True)
    ]
    return plan.placement.place(finished, 0)


def _only(wanted: Draw, draw: Draw) -> Draw:
    return Draw(*(part if keep else None for keep, part in zip(wanted, draw, strict=True)))


def _in_numpy(batches: list[Batches]) -> list[Batches]:
    if all(isinstance(x, np.ndarray) for x in jax.tree.leaves(batches[0])):
        return batches
    return jax.tree.map(lambda x: np.array(to_host(x)), batches)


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
