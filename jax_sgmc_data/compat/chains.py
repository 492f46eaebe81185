"""The numbered chains of a built-in host loader, whose rows come from `HostLoader`s.

Where a chain stands is its *place*: a few `uint32` words, from which its batches follow. Compiled
code carries its own place, so it is pure. The host keeps a copy for the calls that take an id.
"""

import dataclasses
import functools
import operator
import threading
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.compat.options import ORDERS
from jax_sgmc_data.loaders import checkpoint
from jax_sgmc_data.loaders.host import HostLoader
from jax_sgmc_data.orders.order import Order
from jax_sgmc_data.orders.seeds import seed_key
from jax_sgmc_data.sources.fields import PyTree

# The words of a place: its order, how many `load`s by id it has followed, its key, and the
# cursors at which its latest block starts and ends.
ORDER, LOADS, KEY, START, END = 0, 1, slice(2, 4), slice(4, 7), slice(7, 10)
PLACE_WORDS = 10

# Shared, so that a loader can be pickled and copied.
_registering = threading.Lock()


@dataclasses.dataclass
class Chain:
    """What the host knows of a chain."""

    cache_size: int
    mb_size: int
    place: np.ndarray
    loaded: np.ndarray | None = None
    """The place of the latest `load` by id, to which compiled code jumps at its next block."""


class Chains:
    """Reads, saves and loads chains over `data`, whose leaves get the tree `structure`."""

    def __init__(self, data: Any, structure: Any) -> None:
        self._data, self._structure = data, structure
        self._chains: list[Chain] = []
        self._loaders: dict[tuple[int, int], HostLoader] = {}

    def register(self, order: Order, cache_size: int, mb_size: int, seed: Any = None) -> int:
        """Adds a chain and returns its id, which is also its default seed."""
        place = np.zeros(PLACE_WORDS, np.uint32)
        place[ORDER] = ORDERS.index(order)
        chain = Chain(whole_number("cache_size", cache_size), mb_size, place)
        self._loader(place[ORDER], mb_size)  # Refuses bad data now, and not in a callback.
        with _registering:
            place[KEY] = seed_key(len(self._chains) if seed is None else seed)
            self._chains.append(chain)
            return len(self._chains) - 1

    def __getitem__(self, chain_id: Any) -> Chain:
        try:
            return self._chains[operator.index(chain_id)]
        except IndexError:
            raise IndexError(
                f"there is no chain {chain_id}: {len(self._chains)} are registered. Use an id that "
                "register_random_pipeline or register_ordered_pipeline returned."
            ) from None

    def read(
        self, places: np.ndarray, needy: np.ndarray, cache_size: int, mb_size: int
    ) -> tuple[PyTree, np.ndarray, np.ndarray]:
        """The rows, masks and places of the blocks after `places[needy]`. Uses only NumPy."""
        places, blocks = places.copy(), None
        places[:, START] = places[:, END]
        for order in set(places[needy, ORDER].tolist()) or {0}:
            loader, lanes = self._loader(order, mb_size), needy & (places[:, ORDER] == order)
            request = np.concatenate([places[:, KEY], places[:, START], lanes[:, None]], axis=1)
            block = loader._reader.blocks(loader._schedule, cache_size, request)
            places[lanes, END] = loader._schedule.advance(places[lanes, START], cache_size)
            new = jax.tree.leaves(block.rows), block.draw.mask
            merge = functools.partial(_merge, lanes)
            blocks = new if blocks is None else jax.tree.map(merge, blocks, new)
        assert blocks is not None
        return jax.tree.unflatten(self._structure, blocks[0]), blocks[1], places

    def serve(
        self, request: np.ndarray, cache_size: int, mb_size: int
    ) -> tuple[PyTree, np.ndarray, np.ndarray]:
        """`read` for compiled code, whose lanes each send a place, an id and their need."""
        lanes = request.reshape(-1, PLACE_WORDS + 2)
        places, needy = lanes[:, :PLACE_WORDS].copy(), lanes[:, -1] != 0
        # A state that was unpickled may have an id that this loader never gave out.
        known = np.flatnonzero(needy & (lanes[:, -2] < len(self._chains)))
        chains = {lane: self._chains[lanes[lane, -2]] for lane in known}
        for lane, chain in chains.items():
            if chain.loaded is not None and chain.loaded[LOADS] != places[lane, LOADS]:
                places[lane] = chain.loaded
        rows, masks, places = self.read(places, needy, cache_size, mb_size)
        for lane, chain in chains.items():
            chain.place = places[lane].copy()
        return rows, masks, places

    def save(self, places: np.ndarray, lines: np.ndarray, mb_size: int) -> dict[str, Any]:
        """The native checkpoint of chains that have drawn `lines` batches of their blocks."""
        orders = np.unique(places[..., ORDER])
        if len(orders) > 1:
            raise ValueError(
                "the stack mixes chains with different shuffle or in_epochs, but a checkpoint has "
                "one order. Save each chain, from tree_index(state, i)."
            )
        loader = self._loader(orders[0], mb_size)
        cursor = loader._schedule.advance(places[..., START], lines[..., None].astype(np.uint32))
        return checkpoint.encode(loader._schedule, loader._digests, places[..., KEY], cursor)

    def load(self, saved: Any, chain_ids: np.ndarray, mb_size: int) -> np.ndarray:
        """The places of a checkpoint, which brings its own order."""
        if not isinstance(saved, Mapping) or "order" not in saved:
            raise ValueError(
                f"the checkpoint is {saved!r:.80}, but must be a dict from save_state. One that "
                "jax-sgmc saved does not load, since its random numbers differ."
            )
        digests = [order._digest() for order in ORDERS]
        order = digests.index(saved["order"]) if saved["order"] in digests else 0
        loader = self._loader(order, mb_size)
        key, cursor = checkpoint.decode(saved, loader._schedule, loader._digests, check=True)
        if key.shape[:-1] != chain_ids.shape:
            raise ValueError(
                f"the checkpoint holds chains of shape {key.shape[:-1]}, but is loaded into "
                f"{chain_ids.shape}. Pass a state that is stacked like the one that was saved."
            )
        places = np.zeros((*chain_ids.shape, PLACE_WORDS), np.uint32)
        places[..., ORDER], places[..., KEY] = order, key
        places[..., START] = places[..., END] = cursor
        for lane in np.ndindex(chain_ids.shape):
            loaded = self[chain_ids[lane]].loaded
            places[(*lane, LOADS)] = 0 if loaded is None else loaded[LOADS]
        return places

    def close(self) -> None:
        """Ends the threads that read ahead. They start again on the next use."""
        for loader in list(self._loaders.values()):
            loader.close()

    def _loader(self, order: Any, mb_size: int) -> HostLoader:
        key = (int(order), mb_size)
        if key not in self._loaders:
            self._loaders[key] = HostLoader(self._data, mb_size, order=ORDERS[key[0]])
        return self._loaders[key]


def _merge(lanes: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    return np.where(lanes.reshape(-1, *(1,) * (new.ndim - 1)), new, old)
