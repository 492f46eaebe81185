"""The protocol that users implement, and the fuller one that the library builds on."""

import abc
from collections.abc import Iterator
from typing import Protocol, runtime_checkable

import numpy as np

from jax_sgmc_data.sources.fields import PyTree, map_fields, narrow, row_bytes

_SLAB_BYTES = 2**24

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
    """A source that the library vouches for: `read` returns new arrays that match `spec`."""

    spec: PyTree
    chunk_rows: int | None = None
    decoded_bytes: int = 0
    """The size of the rows that have to be decoded, and so are worth a place in a chunk cache."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, indices: np.ndarray) -> PyTree:
        """The rows at `indices`, a vector of valid int64 row numbers."""

    def read_as(self, indices: np.ndarray, spec: PyTree) -> PyTree:
        """`read`, converted to the types of `spec`."""
        return map_fields(lambda name, x, to: narrow(name, x, to.dtype), self.read(indices), spec)

    def check_fits(self, spec: PyTree) -> None:
        """Raises now, where that is cheap, if a value would not fit the types of `spec`."""

    def close(self) -> None:
        """Closes files. They reopen on the next read."""

    def fingerprint(self) -> str:
        """What decides which row has which number. Checkpoints hold its digest."""
        return plain_fingerprint(len(self))


def plain_fingerprint(row_count: int) -> str:
    """The fingerprint of rows in their stored order, wherever they are stored."""
    return f"rows({row_count})"


def slabs(row_count: int, spec: PyTree, chunk_rows: int | None) -> Iterator[np.ndarray]:
    """All row numbers, in pieces of whole chunks that are small enough to read at once."""
    size = max(1, _SLAB_BYTES // (row_bytes(spec) + 8) // (chunk_rows or 1)) * (chunk_rows or 1)
    for start in range(0, row_count, size):
        yield np.arange(start, min(start + size, row_count))
