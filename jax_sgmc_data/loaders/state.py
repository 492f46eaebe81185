"""The values that loaders hand out."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.orders.schedule import POSITION_WORDS, Draw, Position
from jax_sgmc_data.orders.words import Word, namespace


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
    draw: Draw
    """It has None for the parts that a Python loop does not need."""


class PackedBatches(NamedTuple):
    """`Batches` as a callback returns them and a state holds them: with the draw in one array.

    Each array costs a callback and a jitted step some microseconds, however small it is.

    Attributes:
        words: For each slot, on the last axis: its row, its mask, and the bits of its weight.
    """

    rows: PyTree
    words: Word

    @staticmethod
    def pack_into(words: np.ndarray, draw: Draw) -> None:
        words[..., 0], words[..., 1] = draw.row, draw.mask
        words[..., 2:].view(draw.weight.dtype)[..., 0] = draw.weight

    @staticmethod
    def word_count(weight_dtype: np.dtype) -> int:
        return 2 + weight_dtype.itemsize // 4

    def unpack(self) -> Batches:
        row, mask, bits = self.words[..., 0], self.words[..., 1], self.words[..., 2:]
        weight = bits.view(f"float{32 * bits.shape[-1]}")[..., 0]
        return Batches(self.rows, Draw(row.astype(np.int32), mask != 0, weight))


class Tag(NamedTuple):
    """What a cached block is good for. A state holds it packed, as one vector of words.

    Attributes:
        loader: Two words that name the loader that read the block.
        next: The position of the batch that the block would give next.
        used: How many batches of the block come before that one.
    """

    loader: Word
    next: Position
    used: Word

    @classmethod
    def unpack(cls, words: Word) -> "Tag":
        return cls(words[..., :2], Position.unpack(words[..., 2:-1]), words[..., -1])

    def pack(self) -> Word:
        parts = [self.loader, self.next.pack(), self.used[..., None]]
        return namespace(*parts).concatenate(parts, axis=-1)


TAG_WORDS = 2 + POSITION_WORDS + 1


class Cache(NamedTuple):
    """The block of batches that a `HostLoader`'s state carries, and its packed `Tag`."""

    tag: jax.Array
    block: PackedBatches

    @property
    def length(self) -> int:
        return self.block.words.shape[-3]

    def holds(self, loader: Word, at: Position) -> Any:
        """Whether the next batch of the block is that of this `loader` `at` this position."""
        tag = Tag.unpack(self.tag)
        return (Tag(loader, at, tag.used).pack() == self.tag).all() & (tag.used < self.length)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """Where a chain stands. Only `key` and `cursor` decide its batches.

    Attributes:
        key: Two words that follow from the seed.
        cursor: A packed `Cursor`: the epoch, and the position in it.
        cache: Batches that were fetched ahead, which a loader uses only if their tag fits.
        multiple_of: A number that is known to divide the position. A state from another batch size
            can stand between two batches of this one. Its epoch then ends in padding even if the
            batch size divides the rows, and `get_batch` has to know that while it is traced.
    """

    key: jax.Array
    cursor: jax.Array
    cache: Cache | None = None
    multiple_of: int = dataclasses.field(default=1, metadata={"static": True})

    def at(self, cursor: Word) -> "State":
        """This state at another cursor, which goes to the devices that hold the present one."""
        return dataclasses.replace(self, cursor=jnp.zeros_like(self.cursor) + cursor)
