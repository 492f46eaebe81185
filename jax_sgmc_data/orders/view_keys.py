"""The hashes behind `shuffle`, `split` and random maps. They are part of the checkpoint format."""

import copy
from typing import Any

import numpy as np

from jax_sgmc_data.orders.hashing import Domain, fold, in_domain
from jax_sgmc_data.orders.permutation import permute
from jax_sgmc_data.orders.schedule import ROW_LIMIT, Schedule
from jax_sgmc_data.orders.seeds import seed_key
from jax_sgmc_data.orders.words import Word, namespace, pack, unpack


class Permutation:
    """A fixed random permutation of `range(size)`, or a slice of one, that stores no table."""

    def __init__(self, size: int, seed: Any, domain: Domain) -> None:
        if size >= ROW_LIMIT:
            raise ValueError(
                f"the data has {size} rows, but only fewer than 2**31 can be shuffled or split. "
                "Group them with windows() first."
            )
        self.key = np.asarray(seed_key(seed, domain))
        self._size, self._places = size, range(size)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, places: Any) -> Any:
        if isinstance(places, slice):
            part = copy.copy(self)
            part._places = self._places[places]
            return part
        high, low = unpack(self.key)
        return permute((high, low), (places + self._places.start).astype(np.uint32), self._size)


def row_words(schedule: Schedule, key: Word, cursor: Word, domain: Domain) -> Word:
    """Two words for each slot of the batch at `cursor`, from its chain, epoch and position."""
    epoch, position = schedule.locate(cursor)
    high, low = unpack(key)
    words = fold(fold(in_domain((high, low), domain), *epoch), 0, position)
    return namespace(*words).stack(words, axis=-1)


def fold_words(words: Word, kind: int, number: Word) -> Word:
    """Independent words for each `kind` and `number`."""
    high, low = unpack(words)
    return pack(fold((high, low), kind, number))
