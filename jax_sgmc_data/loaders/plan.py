"""Which rows a loader's shard gets, where they go, and which JAX maps follow."""

import functools
import weakref
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.base.forks import check_jax_can_run, note_jax_started
from jax_sgmc_data.base.frozen import Frozen, replaced
from jax_sgmc_data.bridge.meshes import manual_axes, vary_like, varying_axes
from jax_sgmc_data.loaders.placement import Placement, check_divides
from jax_sgmc_data.loaders.state import MiniBatchInformation, State
from jax_sgmc_data.orders.hashing import Domain, digest
from jax_sgmc_data.orders.order import Order, identity
from jax_sgmc_data.orders.parts import Parts
from jax_sgmc_data.orders.schedule import ROW_LIMIT, Draw, Position, Schedule
from jax_sgmc_data.orders.uniform import Sequential
from jax_sgmc_data.orders.words import Word, namespace, word
from jax_sgmc_data.transforms.pipeline import Pipeline, refuse_random
from jax_sgmc_data.transforms.stages import TracedMaps

# The first slot of a shard whose traced index is out of range.
_NO_SLOT = ROW_LIMIT
_IN_ROW_ORDER = Sequential("pad")


class Plan(Frozen):
    """All of a loader but where its rows are kept. It checks the arguments that both loaders take.

    Attributes:
        whole: The schedule of whole batches.
        width: How many slots of each batch this loader gets: all, unless it is a shard.
        first_slot: For a shard, the first of those slots, as `uint32[1]`. Otherwise None.
        peers: If a shard's index is traced, the mesh axes along which the other shards run.
        digests: What checkpoints know the order and the dataset by.
        placement: The devices that batches go to.
        maps: The dataset's JAX maps as they were when the loader was built, or None.
        random_maps: How many of the dataset's maps are random, on the host or in JAX.
        draws_on_host: Whether the order runs in NumPy. Its tables then stay out of compiled code.
        origin: The loader's `Origin`, for as long as the loader lives.
    """

    _passengers = ("origin",)

    def __init__(
        self,
        pipeline: Pipeline,
        batch_size: int,
        order: Order,
        sharding: Any,
        *,
        draws_on_host: bool,
        split_rows: bool = False,
    ) -> None:
        row_count = len(pipeline.table)
        self.width = whole_number("batch_size", batch_size)
        if not isinstance(order, Order):
            raise TypeError(f"order must be an order such as Shuffle(), but is {order!r}.")
        if row_count == 0:
            raise ValueError("the data has 0 rows. A loader needs at least one.")
        if row_count >= ROW_LIMIT:
            raise ValueError(
                f"the data has {row_count} rows, but a loader takes fewer than 2**31. Split it "
                "among several loaders, or group rows into longer ones."
            )
        digests = digest(*identity(order)), digest(pipeline.table.fingerprint())
        self.digests = digests if draws_on_host else np.array(digests, np.uint32)
        self.placement = Placement.of(sharding, self.width)
        if split_rows and sharding is None:
            raise ValueError(
                "split_rows needs a sharding, which says among which devices to split."
            )
        self.whole = _bind(order, row_count, self.width, self.placement.count if split_rows else 1)
        self.first_slot: Word | None = None
        self.peers: tuple[Any, ...] | None = None
        maps = pipeline.trace()
        self.maps = maps if self.placement.is_default else self.placement.replicate(maps)
        self.random_maps = pipeline.random_maps
        self.draws_on_host = draws_on_host
        self.origin: Any = None
        note_jax_started()

    @property
    def _dynamic(self) -> tuple[str, ...]:  # type: ignore[override]
        # On the device, another order's tables or another seed's views must not compile again.
        return ("first_slot", "maps") + (() if self.draws_on_host else ("whole", "digests"))

    @property
    def schedule(self) -> Schedule:
        """The schedule of this loader's own slots."""
        return self.whole.narrowed(self.width)

    def position(self, key: Word, cursor: Word) -> Position:
        """What decides this loader's slice of the batch of a chain."""
        if self.first_slot is None:
            return Position(key, cursor)
        last = word(self.whole.batch_size - self.width)
        return Position(key, cursor, namespace(self.first_slot).minimum(self.first_slot, last))

    def shard(self, index: Any, count: int) -> Self:
        """The plan of slice `index` of `count` equal slices of this one's batches."""
        count = whole_number("count", count)
        if self.whole.parts > 1:
            raise ValueError("a loader with split_rows is sharded already. Use its batches whole.")
        check_divides(self.width, count * self.placement.count, "shards")
        width = self.width // count
        peers = self.peers
        first: Word
        if not isinstance(index, jax.core.Tracer):
            first = np.array([whole_number("index", index, 0, count - 1) * width], np.uint32)
        elif index.shape or not jnp.issubdtype(index.dtype, jnp.integer):
            raise TypeError(f"index must be one integer, but is {jax.typeof(index)}.")
        else:
            valid = (index >= 0) & (index.astype(int) < count)
            first = jnp.where(valid, word(index) * word(width), word(_NO_SLOT))[None]
            peers = tuple(dict.fromkeys((peers or ()) + (varying_axes(index) or manual_axes())))
        if self.first_slot is not None:  # The maximum keeps two invalid slots from cancelling.
            first = namespace(first, self.first_slot).maximum(first + self.first_slot, first)
        return replaced(self, width=width, first_slot=first, peers=peers)

    def in_row_order(self) -> Self:
        """The plan of a full pass, which fills the same slots with the rows as they come."""
        refuse_random("a full pass", self.random_maps)
        whole = self.whole
        return replaced(
            self, whole=_bind(_IN_ROW_ORDER, whole.row_count, whole.batch_size, whole.parts)
        )

    def resized(self, batch_size: int) -> Self:
        """This plan of a full pass with larger or smaller batches, which all devices can share."""
        whole, count = self.whole, self.placement.count
        width = -(-batch_size // count) * count
        digests: Any = digest(*identity(_IN_ROW_ORDER)), int(np.asarray(self.digests)[1])
        if not self.draws_on_host:
            digests = self.placement.replicate(np.array(digests, np.uint32))
        whole = _bind(_IN_ROW_ORDER, whole.row_count, width, whole.parts)
        return replaced(self, whole=whole, width=width, digests=digests)

    def may_pad(self, state: State) -> bool:
        """Whether any batch from `state` on can hold padding."""
        between_batches = state.multiple_of % self.whole.batch_size > 0
        return self.whole.pads() or (self.whole.remainder == "pad" and between_batches)

    def mapped(self, at: Position, rows: PyTree) -> PyTree:
        """The batch `at` a position, from its stored `rows`. For compiled code."""
        if self.maps is None:
            return rows

        def map_shard(maps: TracedMaps, at: Position, rows: PyTree) -> PyTree:
            schedule, at = self.placement.own_slice(self.schedule, at)
            return map_rows_with(maps, rows, schedule.seeds(at, Domain.MAP).words)

        return self.placement.each(map_shard, (None, None, 0), 0)(self.maps, at, rows)

    def information(self, draw: Draw) -> MiniBatchInformation:
        """What the user is told about a batch."""
        weight = draw.weight
        if self.peers is not None:
            weight = jnp.where(self.first_slot < word(_NO_SLOT), weight, np.nan)
        equal = None if self.peers else self.whole.equal_weight
        _note_giver(draw.row, Giver(self.origin, weight, equal))
        return MiniBatchInformation(self.whole.row_count, draw.mask, self.width, weight, draw.row)

    def check_can_run(self) -> None:
        """Refuses to run JAX code where it would hang, or change values."""
        check_jax_can_run()
        self.check_precision()

    def check_precision(self) -> None:
        """Refuses to run a loader of 64-bit values where JAX would cut them short."""
        if self.whole.weight_dtype == np.float64 and not jax.config.read("jax_enable_x64"):
            raise ValueError(
                "this loader was built with jax_enable_x64 on, but is used with it off, which "
                "would cut its values to 32 bits. Build it under the setting that it runs with."
            )


class Giver(NamedTuple):
    """What is known of a batch beside its information.

    Attributes:
        origin: Its loader's.
        weight: The array that the loader gave as `info.weight`.
        equal_weight: As for its `Schedule`.
    """

    origin: Any
    weight: Any
    equal_weight: float | None


# By the id of each living `info.index`. The information is a tuple of five, with no room for more.
_givers: dict[int, tuple[weakref.ref[Any], Giver]] = {}


def giver_of(info: MiniBatchInformation) -> Giver | None:
    """None once the information has passed into or out of a transformation, such as `jit`."""
    found = _givers.get(id(getattr(info, "index", None)))
    return found and found[1]


def _note_giver(index: Any, giver: Giver) -> None:
    number = id(index)
    _givers[number] = weakref.ref(index, lambda _: _givers.pop(number, None)), giver


def map_rows_with(maps: TracedMaps, rows: PyTree, words: Word) -> PyTree:
    """`maps(rows, words)`, also inside a `shard_map`."""
    operands = (maps, rows, words)
    cast = functools.partial(vary_like, others=operands) if manual_axes() else None
    return maps(rows, words, cast)


def _bind(order: Order, row_count: int, batch_size: int, parts: int) -> Schedule:
    if parts > 1:
        return Parts(order, row_count, batch_size, parts)
    return order.schedule_for(row_count, batch_size)
