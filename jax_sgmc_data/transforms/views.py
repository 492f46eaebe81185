"""Tables that show the rows of others, and copy none."""

from collections.abc import Collection, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from jax_sgmc_data.base import fingerprints
from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.base.frozen import replaced
from jax_sgmc_data.orders.hashing import Domain
from jax_sgmc_data.orders.keys import seed_key
from jax_sgmc_data.orders.permutation import permute
from jax_sgmc_data.orders.schedule import ROW_LIMIT
from jax_sgmc_data.orders.words import unpack
from jax_sgmc_data.sources.legends import as_tree, by_path, of_branch
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.source import Derived, Table, slabs


class Lookup(Protocol):
    """Row numbers that can be indexed with an array and sliced: an array, or a formula for one."""

    def __len__(self) -> int: ...

    def __getitem__(self, places: Any, /) -> Any: ...


def rows_at(rows: Lookup, places: np.ndarray) -> np.ndarray:
    """`rows[places]` as int64."""
    if isinstance(rows, range):
        return rows.start + rows.step * places
    return rows[places].astype(np.int64, copy=False)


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
            return replaced(self, _places=self._places[places])
        high, low = unpack(self.key)
        return permute((high, low), (places + self._places.start).astype(np.uint32), self._size)


class AllBut:
    """The numbers below `size` that are not among the sorted `left_out`, with no table of them.

    Attributes:
        among: The rows that those numbers stand for.
    """

    def __init__(self, size: int, left_out: np.ndarray) -> None:
        self.among: Lookup = range(size)
        self._kept_before = left_out - np.arange(len(left_out))
        self._length = size - len(left_out)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, places: Any) -> np.ndarray:
        if isinstance(places, slice):
            places = np.arange(*places.indices(self._length))
        return rows_at(self.among, places + np.searchsorted(self._kept_before, places, "right"))


class Selection(Derived):
    """Some rows of `base`. A selection of a selection becomes one, so a read has one lookup."""

    rows: Lookup

    def __init__(self, base: Table, rows: Any, step: str) -> None:
        fingerprint = fingerprints.then(base.fingerprint(), step)
        if isinstance(base, Selection):
            if isinstance(rows, range):
                rows = base.rows[rows.start : rows.stop]
            elif isinstance(rows, AllBut):
                rows = replaced(rows, among=base.rows)
            else:
                rows = rows_at(base.rows, rows_at(rows, np.arange(len(rows))))
            base = base.base
        super().__init__([base], fingerprint)
        self.rows, self.spec = rows, base.spec
        self.is_in_order = base.is_in_order and _rise(rows)

    def __len__(self) -> int:
        return len(self.rows)

    def read_as(self, indices: np.ndarray, spec: PyTree, reading: Reading) -> PyTree:
        return self.base.read_as(rows_at(self.rows, indices), spec, reading)

    def check_fits(self, spec: PyTree) -> None:
        try:
            self.base.check_fits(spec)
        except ValueError:
            # The view may leave out the rows that do not fit.
            for indices in slabs(len(self), self.widest_row(), None):
                if not self.random_maps:
                    self.read_as(indices, spec, Reading())

    def gaps(self) -> np.ndarray:
        if not len(gaps := self.base.gaps()):
            return gaps
        gaps_before = np.searchsorted(gaps, self._all_rows(), "right")
        return np.flatnonzero(np.diff(gaps_before)) + 1

    def spans(self) -> list[np.ndarray]:
        return [spans[self._all_rows()] for spans in self.base.spans()]

    def _all_rows(self) -> np.ndarray:
        return rows_at(self.rows, np.arange(len(self)))

    def chunk_of(self, indices: np.ndarray) -> np.ndarray:
        return self.base.chunk_of(rows_at(self.rows, indices))


def _rise(rows: Lookup) -> bool:
    if isinstance(rows, np.ndarray):
        return bool((rows[1:] >= rows[:-1]).all())
    return _rise(rows.among) if isinstance(rows, AllBut) else isinstance(rows, range)


class Zipped(Derived):
    """Equally long tables side by side, as a tuple."""

    def __init__(self, parts: Sequence[Table], fingerprint: str | None = None) -> None:
        super().__init__(parts, fingerprint)
        self.spec = tuple(part.spec for part in parts)
        decoded = [part for part in parts if part.decoded_bytes]
        self.is_scattered |= len(decoded) > 1 and not all(part.is_in_order for part in decoded)
        own = [
            {k: of_branch(x, n) for k, x in part.legends.items()} for n, part in enumerate(parts)
        ]
        self.legends = by_path(tuple(map(as_tree, own, self.spec)))

    def read_as(self, indices: np.ndarray, spec: PyTree, reading: Reading) -> PyTree:
        branches = []
        for part, wanted in zip(self.parts, spec, strict=True):
            branches.append(part.read_as(indices, wanted, reading))
            reading = reading.after(part.random_maps)
        return tuple(branches)

    def check_fits(self, spec: PyTree) -> None:
        for part, wanted in zip(self.parts, spec, strict=True):
            part.check_fits(wanted)

    def only(self, fields: Collection[int]) -> Table:
        parts, first = [], 0
        for part in self.parts:
            parts.append(part.only({number - first for number in fields}))
            first += len(jax.tree.leaves(part.spec))
        return self.over(parts)
