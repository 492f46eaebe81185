"""The values that loaders hand out."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_sgmc_data.sources.fields import PyTree


class MiniBatchInformation(NamedTuple):
    """What an estimator needs to know about a batch.

    Attributes:
        observation_count: The number of rows in the loader's dataset.
        mask: False for each row that is padding.
        batch_size: The number of rows in the batch, padding included.
        weight: Makes `sum(weight * f(batch))` an unbiased estimate of the sum of `f` over the
            dataset. Zero for padding.
        index: Each row's number in the dataset.
    """

    observation_count: Any
    mask: Any
    batch_size: Any
    weight: Any = None
    index: Any = None  # type: ignore[assignment]  # Hides tuple.index.


class Batches(NamedTuple):
    """One batch or, with another leading axis, a block of them."""

    rows: PyTree
    draw: Any
    """A `Draw`, with None for the parts that a Python loop does not need."""


class Cache(NamedTuple):
    """The block that a host loader keeps on the device.

    `tag` holds the loader, key and cursor that the next batch belongs to, and then its slot.
    """

    tag: jax.Array
    block: Batches

    @property
    def length(self) -> int:
        return self.block.draw.row.shape[-2]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """Where a chain stands. Only `key` and `cursor` decide its batches."""

    key: jax.Array
    cursor: jax.Array
    cache: Cache | None = None
    grid: int = dataclasses.field(default=1, metadata={"static": True})
    """What the position is known to be a multiple of. Off its grid, a padding order can pad
    although the batch size divides the epoch."""

    def at(self, cursor: Any) -> "State":
        """This state at another cursor, which goes to the devices that hold the present one."""
        return dataclasses.replace(self, cursor=jnp.zeros_like(self.cursor) + cursor)
