"""The numbered chains of a built-in host loader, whose rows come from `HostLoader`s.

Compiled code carries its chain's `Place`, from which its batches follow, so it is pure. The host
keeps a copy for the calls that take an id.
"""

import dataclasses
import functools
import operator
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.loaders import checkpoint
from jax_sgmc_data.loaders.host import HostLoader
from jax_sgmc_data.loaders.loader import plan_and_store
from jax_sgmc_data.loaders.plan import Plan
from jax_sgmc_data.loaders.reader import Request
from jax_sgmc_data.loaders.state import PackedBatches
from jax_sgmc_data.orders.hashing import digest
from jax_sgmc_data.orders.keys import seed_key
from jax_sgmc_data.orders.order import Order, identity
from jax_sgmc_data.orders.schedule import Position
from jax_sgmc_data.orders.uniform import Replacement, Sequential, Shuffle
from jax_sgmc_data.orders.words import Word, namespace, word

# A place names its order by the position in this tuple, so entries must keep theirs.
ORDERS = (Replacement(), Shuffle("carry"), Shuffle("pad"), Sequential("pad"))

# Shared, so that a loader can be pickled and copied.
_registering = threading.Lock()


class Place(NamedTuple):
    """Where a chain stands, in words with a last axis. `CacheState.state` holds it packed.

    Attributes:
        order: Its number in `ORDERS`.
        loads: How many calls of `load_state` with the chain's id it has followed.
        start, end: The cursors at which its latest block starts and ends.
    """

    order: Word
    loads: Word
    key: Word
    start: Word
    end: Word

    @classmethod
    def unpack(cls, words: np.ndarray) -> "Place":
        """Its parts are views of `words`."""
        return cls(
            words[..., :1], words[..., 1:2], words[..., 2:4], words[..., 4:7], words[..., 7:10]
        )

    def pack(self) -> Word:
        return namespace(*self).concatenate(self, axis=-1)


def pack_request(place: Word, chain_id: Word, needed: Word) -> Word:
    """What `Chains.serve` takes: a packed place, its chain's id, and whether it needs a block."""
    parts = [place, word(chain_id)[..., None], word(needed)[..., None]]
    return namespace(*parts).concatenate(parts, axis=-1)


@dataclasses.dataclass
class Chain:
    """What the host knows of a chain."""

    cache_size: int
    mb_size: int
    place: Place
    loaded: Place | None = None
    """The place of the latest load by id, to which compiled code jumps at its next block."""


class Chains:
    """Reads, saves and loads chains over `data`, whose leaves get the tree `structure`."""

    def __init__(self, data: Any, structure: Any) -> None:
        self._data = data
        self._structure = structure
        self._chains: list[Chain] = []
        self._loaders: dict[tuple[int, int], HostLoader] = {}

    def register(self, order: Order, cache_size: int, mb_size: int, seed: Any = None) -> int:
        """Adds a chain and returns its id, which is also its default seed."""
        cache_size = whole_number("cache_size", cache_size)
        number = ORDERS.index(order)
        self._native(number, mb_size)  # Refuses bad data now, and not in a callback.
        with _registering:
            key = np.asarray(seed_key(len(self._chains) if seed is None else seed))
            start = np.zeros(3, np.uint32)
            place = Place(word(np.array([number])), np.zeros(1, np.uint32), key, start, start)
            self._chains.append(Chain(cache_size, mb_size, place))
            return len(self._chains) - 1

    def __getitem__(self, chain_id: Any) -> Chain:
        try:
            return self._chains[operator.index(chain_id)]
        except IndexError:
            raise IndexError(
                f"there is no chain {chain_id}: {len(self._chains)} are registered. Use an id that "
                "register_random_pipeline or register_ordered_pipeline returned."
            ) from None

    def serve(
        self, request: np.ndarray, cache_size: int, mb_size: int
    ) -> tuple[PyTree, np.ndarray, np.ndarray]:
        """The rows, masks and packed places of the next block of each lane. Uses only NumPy."""
        lanes = request.reshape(-1, request.shape[-1])
        words, chain_ids, needed = lanes[:, :-2].copy(), lanes[:, -2], lanes[:, -1] != 0
        places = Place.unpack(words)
        # A state that was unpickled may have an id that this loader never gave out.
        known = np.flatnonzero(needed & (chain_ids < len(self._chains)))
        chains = {lane: self._chains[chain_ids[lane]] for lane in known}
        for lane, chain in chains.items():
            if chain.loaded is not None and chain.loaded.loads != places.loads[lane]:
                words[lane] = chain.loaded.pack()
        places.start[:] = places.end
        blocks = None
        for order in set(places.order[needed, 0].tolist()) or {0}:
            plan, store = self._native(order, mb_size)
            own = needed & (places.order[:, 0] == order)
            ask = Request(Position(places.key, places.start), own, np.zeros_like(own))
            *fields, packed = store.reader.blocks(plan.whole, cache_size, ask.pack())
            places.end[own] = plan.whole.advance(places.start[own], cache_size)
            new = fields, PackedBatches(fields, packed).unpack().draw.mask
            blocks = (
                new if blocks is None else jax.tree.map(functools.partial(_merge, own), blocks, new)
            )
        for lane, chain in chains.items():
            chain.place = Place.unpack(words[lane].copy())
        assert blocks is not None
        return jax.tree.unflatten(self._structure, blocks[0]), blocks[1], words

    def save(self, places: Place, lines: np.ndarray, mb_size: int) -> dict[str, Any]:
        """The native checkpoint of chains that have drawn `lines` batches of their blocks."""
        orders = np.unique(places.order)
        if len(orders) > 1:
            raise ValueError(
                "the stack mixes chains with different shuffle or in_epochs, but a checkpoint has "
                "one order. Save each chain, from tree_index(state, i)."
            )
        plan, _ = self._native(int(orders[0]), mb_size)
        cursor = plan.whole.advance(places.start, word(lines[..., None]))
        return checkpoint.encode(plan, places.key, cursor)

    def load(self, saved: Any, chain_ids: np.ndarray, mb_size: int) -> Place:
        """The places of a checkpoint, which brings its own order."""
        if not isinstance(saved, Mapping) or "order" not in saved:
            raise ValueError(
                f"the checkpoint is {saved!r:.80}, but must be a dict from save_state. One that "
                "jax-sgmc saved does not load, since its random numbers differ."
            )
        digests = [digest(*identity(order)) for order in ORDERS]
        order = digests.index(saved["order"]) if saved["order"] in digests else 0
        plan, _ = self._native(order, mb_size)
        key, cursor = checkpoint.decode(saved, plan, check=True)
        if key.shape[:-1] != chain_ids.shape:
            raise ValueError(
                f"the checkpoint holds chains of shape {key.shape[:-1]}, but is loaded into "
                f"{chain_ids.shape}. Pass a state that is stacked like the one that was saved."
            )
        loads = np.zeros((*chain_ids.shape, 1), np.uint32)
        for lane in np.ndindex(chain_ids.shape):
            if loaded := self[chain_ids[lane]].loaded:
                loads[lane] = loaded.loads
        return Place(np.full_like(loads, order), loads, key, cursor, cursor)

    def close(self) -> None:
        """Ends the threads that read ahead. They start again on the next use."""
        for loader in list(self._loaders.values()):
            loader.close()

    def _native(self, order: int, mb_size: int) -> tuple[Plan, Any]:
        """The plan and the `HostStore` of the loader for one of the `ORDERS`."""
        if (order, mb_size) not in self._loaders:
            self._loaders[order, mb_size] = HostLoader(self._data, mb_size, order=ORDERS[order])
        return plan_and_store(self._loaders[order, mb_size])


def _merge(lanes: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    return np.where(lanes.reshape(-1, *(1,) * (new.ndim - 1)), new, old)


def random_order(shuffle: bool, in_epochs: bool) -> Order:
    """The order that the two flags stand for."""
    if in_epochs and not shuffle:
        raise ValueError("in_epochs=True needs shuffle=True: draws with replacement have no end.")
    return Shuffle("pad" if in_epochs else "carry") if shuffle else Replacement()


def native_seed(seed: Any) -> Any:
    """A seed for `init_state`, from one of those or from anything that NumPy seeds with."""
    if isinstance(seed, jax.Array):
        return seed
    try:
        sequence = np.random.SeedSequence(seed)
    except (TypeError, ValueError) as error:
        raise type(error)(f"seed must be an int from 0 up or a JAX key, but is {seed!r}.") from None
    if isinstance(seed, int | np.integer) and seed < 2**64:
        return int(seed)
    return int(sequence.generate_state(1, np.uint64)[0])


def fitting_batch_size(mb_size: Any, row_count: int, error: type[Exception] = ValueError) -> int:
    """Returns `mb_size` if one batch fits into the data."""
    size = whole_number("mb_size", mb_size)
    if size > row_count:
        raise error(f"mb_size is {size}, but the data has {row_count} rows. Use a smaller one.")
    return size
