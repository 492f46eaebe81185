"""Takes the entries out of a table's sparse fields as its rows pass, so that a cache keeps them so.

In the place of such a field, a row then holds only its number of entries. The entries themselves
are vectors that follow the order of the rows.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import IO

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.base.grouping import ranges
from jax_sgmc_data.sources.columns import Column
from jax_sgmc_data.sources.legends import Legends, as_tree
from jax_sgmc_data.sources.sparse import SparseColumn

_COUNT = jax.ShapeDtypeStruct((), np.int32)
_PIECE_ENTRIES = 2**22


class Compact:
    """Which fields of a `spec` are kept by their entries.

    Attributes:
        kinds: For the number of each, what a manifest calls its form.
        vectors: For the number of each, one entry of each of its vectors.
        spec: A row, with a count in the place of each.
    """

    def __init__(self, spec: PyTree, legends: Legends) -> None:
        self._fields, self._structure = jax.tree.flatten(spec)
        pairs = enumerate(zip(self._fields, jax.tree.leaves(as_tree(legends, spec)), strict=True))
        self.kinds = {
            n: "sparse" for n, (field, legend) in pairs if legend.is_sparse and field.ndim == 1
        }
        self.vectors = {
            n: [_COUNT, jax.ShapeDtypeStruct((), self._fields[n].dtype)] for n in self.kinds
        }
        counted = [_COUNT if n in self.kinds else field for n, field in enumerate(self._fields)]
        self.spec = jax.tree.unflatten(self._structure, counted)

    def split(
        self, number: int, fields: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """The counts and the vectors of one field, given all fields of some rows."""
        rows, places = np.nonzero(fields[number])
        counts = np.bincount(rows, minlength=len(fields[number]))
        return counts, [places, fields[number][rows, places]]

    def joined(self, stored: PyTree, vectors: Callable[[int, int], list[Column]]) -> PyTree:
        """The columns of all fields, from those of `spec` and `vectors(number, entry_count)`."""
        columns = jax.tree.leaves(stored)
        for number in self.kinds:
            counts = columns[number]
            starts = np.append(0, np.cumsum(counts.take(np.arange(counts.length)), dtype=np.int64))
            parts = vectors(number, int(starts[-1]))
            columns[number] = SparseColumn(counts.name, self._fields[number].size, starts, *parts)
        return jax.tree.unflatten(self._structure, columns)


class Entries:
    """Holds the entries of rows that come in any order, in the files that `new_file` gives."""

    def __init__(self, compact: Compact, row_count: int, new_file: Callable[[], IO[bytes]]) -> None:
        self._compact = compact
        self._files = {n: [new_file() for _ in own] for n, own in compact.vectors.items()}
        self._runs = {n: np.zeros((2, row_count), np.int64) for n in compact.kinds}
        self._totals = dict.fromkeys(compact.kinds, 0)

    def taken_from(self, indices: np.ndarray, rows: PyTree) -> list[np.ndarray]:
        """The fields of these rows, with counts in the place of what it has kept."""
        fields = jax.tree.leaves(rows)
        counted = list(fields)
        for number, files in self._files.items():
            counts, vectors = self._compact.split(number, fields)
            self._runs[number][:, indices] = (
                self._totals[number] + np.cumsum(counts) - counts,
                counts,
            )
            self._totals[number] += int(counts.sum())
            for file, vector, entry in zip(
                files, vectors, self._compact.vectors[number], strict=True
            ):
                file.write(vector.astype(entry.dtype).tobytes())
            counted[number] = counts.astype(_COUNT.dtype)
        return counted

    def in_order(self, number: int) -> Iterator[Iterator[np.ndarray]]:
        """The pieces of each vector of a field."""
        starts, counts = self._runs[number]
        cuts = np.searchsorted(
            np.cumsum(counts), np.arange(_PIECE_ENTRIES, counts.sum(), _PIECE_ENTRIES)
        )
        for file, entry in zip(self._files[number], self._compact.vectors[number], strict=True):
            values = _contents(file).view(entry.dtype).reshape(self._totals[number], *entry.shape)
            runs = zip(np.split(starts, cuts), np.split(counts, cuts), strict=True)
            yield map(values.__getitem__, (ranges(*run) for run in runs))

    def close(self) -> None:
        for files in self._files.values():
            for file in files:
                file.close()


def _contents(file: IO[bytes]) -> np.ndarray:
    if hasattr(file, "getvalue") or not file.tell():
        return np.frombuffer(file.getvalue() if file.tell() else b"", np.uint8)  # type: ignore[attr-defined]
    file.flush()
    return np.memmap(file, np.uint8, "r")
