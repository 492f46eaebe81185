"""The protocol that users implement, and the fuller one that the library builds on."""

import abc
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np

from jax_sgmc_data.base import fingerprints
from jax_sgmc_data.base.fields import PyTree, narrow_all, row_bytes
from jax_sgmc_data.base.frozen import replaced
from jax_sgmc_data.sources.chunk_cache import ChunkCache
from jax_sgmc_data.sources.legends import Legends
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.workers.threads import usable_cores

_SLAB_BYTES = 2**24
# What a row costs beside its values when Python handles it on its own.
_PYTHON_BYTES = 256
# The most that is kept of the chunks that one slab of a sweep shares with the next.
_SWEEP_CHUNK_BYTES = 2**26

FIRST_ROWS_FROM_PYTHON = 64
"""`first_rows` where Python makes rows one by one: these few already cost more than a callback."""

CHEAP_BYTES = 2**26
"""How much of a file may be read to check it while the user waits for a loader."""


@runtime_checkable
class Source(Protocol):
    """An immutable table. Any class with these three members works in either loader.

    It may also have `chunk_rows`, the number of rows that its storage keeps together.

    >>> class Squares:
    ...     spec = jax.ShapeDtypeStruct((), np.int32)
    ...     def __len__(self):
    ...         return 1000
    ...     def read(self, indices):
    ...         return indices**2
    >>> loader = jsd.HostLoader(Squares(), batch_size=4, order=jsd.Sequential())
    >>> loader.get_batch(loader.init_state(0))[1].tolist()
    [0, 1, 4, 9]
    """

    @property
    def spec(self) -> PyTree:
        """A pytree of `jax.ShapeDtypeStruct` that describes one row."""

    def __len__(self) -> int:
        """The number of rows."""

    def read(self, indices: np.ndarray) -> PyTree:
        """The rows at `indices`, as NumPy arrays.

        The int64 `indices` may be unsorted and may repeat, and several threads may call at once.
        It runs inside a callback, so it must not use JAX.
        """


class Table(abc.ABC):
    """A source that the library vouches for: `read` returns new arrays that match `spec`.

    A subclass sets `spec` and defines `__len__` and `read`. All else has a default.

    Attributes:
        spec: One row, as a pytree of `jax.ShapeDtypeStruct`.
        chunk_rows: The number of rows that the storage keeps together, if it has chunks.
        decoded_bytes: The size of the rows that have to be decoded, and so are worth caching.
        random_maps: How many random maps run on the host. If any do, reads need `seeds`.
        on_device: Whether all the rows are JAX arrays.
        is_in_order: Whether the rows are numbered in the order in which they are stored.
        is_scattered: Whether one row needs chunks from all over, so that no order reads well.
        threads: How many threads are worth reading it at once.
        first_rows: If rows may be slow to make, the most that a first batch should wait for.
        legends: What the numbers of its fields stand for.
        is_mapped: True after a map, which may have parted a field from its mask.
        has_fills: Whether `missing="mask"` has put values in the place of nulls.
        caches: The folders of the caches that its rows have passed through, the latest last. One
            in memory is "".
    """

    spec: PyTree
    chunk_rows: int | None = None
    decoded_bytes: int = 0
    random_maps: int = 0
    on_device: bool = False
    is_in_order: bool = True
    is_scattered: bool = False
    threads: int = usable_cores()
    first_rows: int | None = None
    legends: Legends = types.MappingProxyType({})
    is_mapped: bool = False
    has_fills: bool = False
    caches: tuple[str, ...] = ()

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, indices: np.ndarray) -> PyTree:
        """The rows at `indices`, a vector of valid int64 row numbers."""

    def read_as(self, indices: np.ndarray, spec: PyTree, reading: Reading) -> PyTree:
        """`read`, converted to the types of `spec`, with what a loader lends for it."""
        return narrow_all(self.read(indices), spec)

    def check_fits(self, spec: PyTree) -> None:
        """Raises now, where that is cheap, if a value would not fit the types of `spec`."""

    def close(self) -> None:
        """Closes files. They reopen on the next read."""

    def chunk_of(self, indices: np.ndarray) -> np.ndarray:
        """A number for the chunk that each row lies or begins in. They rise as chunks are stored.

        They are below the number of rows that are stored. Without chunks, each row is its own.
        """
        return indices // self.chunk_rows if self.chunk_rows else indices

    def widest_row(self) -> int:
        """The most bytes that a row takes at any point of a read."""
        return row_bytes(self.spec)

    def fingerprint(self) -> str:
        """What decides which row has which number. Checkpoints hold its digest."""
        return fingerprints.plain(len(self))

    def witness(self) -> Any:
        """What changes whenever the rows do, such as the times of its files, or else None.

        It spares a cache reading all of a large table to see if that is still the same.
        """
        return None

    def only(self, fields: Collection[int]) -> "Table":
        """This table, which may give zeros for all but the `fields` with these numbers."""
        return self

    def gaps(self) -> np.ndarray:
        """The rows before which others were dropped for missing values, in rising order."""
        return np.zeros(0, np.int64)

    def spans(self) -> list[np.ndarray]:
        """If rows may share values, as windows do: which they hold of each series beneath them.

        That is an array `[row, 2]` for each series, of the first value and the one past the last.
        """
        return []


class Derived(Table):
    """A table whose rows come from other tables."""

    def __init__(self, parts: Sequence[Table], fingerprint: str | None = None) -> None:
        self._fingerprint = fingerprint
        self.parts = list(parts)
        self.chunk_rows = max(part.chunk_rows or 0 for part in parts) or None
        self.decoded_bytes = sum(part.decoded_bytes for part in parts)
        self.random_maps = sum(part.random_maps for part in parts)
        self.on_device = all(part.on_device for part in parts)
        self.is_in_order = all(part.is_in_order for part in parts)
        self.is_scattered = any(part.is_scattered for part in parts)
        self.threads = max(part.threads for part in parts)
        self.first_rows = min(filter(None, (part.first_rows for part in parts)), default=None)
        self.legends = dict(parts[0].legends)
        self.is_mapped = any(part.is_mapped for part in parts)
        self.has_fills = any(part.has_fills for part in parts)
        self.caches = tuple(dict.fromkeys(folder for part in parts for folder in part.caches))

    @abc.abstractmethod
    def read_as(self, indices: np.ndarray, spec: PyTree, reading: Reading) -> PyTree: ...

    @property
    def base(self) -> Table:
        """The first part, which for most kinds is the only one."""
        return self.parts[0]

    def __len__(self) -> int:
        return len(self.base)

    def read(self, indices: np.ndarray) -> PyTree:
        return self.read_as(indices, self.spec, Reading())

    def over(self, parts: Sequence[Table]) -> "Derived":
        """The same view or map of other parts, which have the lengths and specs of its own."""
        return replaced(self, parts=list(parts))

    def functions(self) -> list[tuple[str, Any]]:
        """The user's functions that it applies to its parts, each with its name."""
        return []

    def casts(self) -> list[str]:
        """What each `astype` among those functions converts to."""
        return []

    def only(self, fields: Collection[int]) -> Table:
        return self.over([part.only(fields) for part in self.parts])

    def gaps(self) -> np.ndarray:
        return np.unique(np.concatenate([part.gaps() for part in self.parts]))

    def spans(self) -> list[np.ndarray]:
        return [spans for part in self.parts for spans in part.spans()]

    def chunk_of(self, indices: np.ndarray) -> np.ndarray:
        costliest = max(self.parts, key=lambda part: (part.decoded_bytes, row_bytes(part.spec)))
        return costliest.chunk_of(indices)

    def widest_row(self) -> int:
        return max(row_bytes(self.spec), *(part.widest_row() for part in self.parts))

    def close(self) -> None:
        for part in self.parts:
            part.close()

    def fingerprint(self) -> str:
        return self.fingerprint_of(self.parts) if self._fingerprint is None else self._fingerprint

    def fingerprint_of(self, parts: Sequence[Table]) -> str:
        """The default fingerprint, for a table that leaves the rows of its parts in order."""
        prints = [part.fingerprint() for part in parts]
        if prints == [fingerprints.plain(len(part)) for part in parts]:
            return fingerprints.plain(len(self))
        return prints[0] if len(prints) == 1 else fingerprints.zipped(prints)


def slabs(row_count: int, row_size: int, chunk_rows: int | None) -> Iterator[np.ndarray]:
    """All row numbers, in pieces of whole chunks that are small enough to read at once."""
    unit = chunk_rows or 1
    size = max(1, _SLAB_BYTES // (row_size + _PYTHON_BYTES) // unit) * unit
    for start in range(0, row_count, size):
        yield np.arange(start, min(start + size, row_count))


def read_once_each(read: Callable[[np.ndarray], PyTree], indices: np.ndarray) -> PyTree:
    """`read(indices)`, for rows that cost too much to make again where they repeat."""
    distinct, places = np.unique(indices, return_inverse=True)
    if len(distinct) == len(indices):
        return read(indices)
    return jax.tree.map(lambda field: field[places], read(distinct))


def sweep(
    table: Table, spec: PyTree, chosen: np.ndarray | None = None
) -> Iterator[tuple[np.ndarray, PyTree]]:
    """Reads every row once, in the order that suits the storage: row numbers, and their rows.

    Given `chosen` rows, it reads only those, in that order.
    """
    order = chosen
    if chosen is None and not table.is_in_order:
        order = np.argsort(table.chunk_of(np.arange(len(table))), kind="stable")
    chunk_bytes = (table.chunk_rows or 0) * table.widest_row()
    chunks = ChunkCache(
        min(max(4 * chunk_bytes, _SLAB_BYTES), _SWEEP_CHUNK_BYTES), table.decoded_bytes
    )
    count = len(table if order is None else order)
    for indices in slabs(count, table.widest_row(), table.chunk_rows):
        indices = indices if order is None else order[indices]
        yield indices, table.read_as(indices, spec, Reading(chunks=chunks))
