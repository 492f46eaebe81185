"""Takes the entries out of sparse and ragged fields as rows pass, so that a cache keeps them so.

In the place of such a field, a row then holds only its number of entries. The entries themselves
are vectors that follow the order of the rows. An empty ragged row keeps one entry, to be padded
with, and in the place of a ragged field's mask stands the number of real ones.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import IO

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree, row_bytes, spec_of
from jax_sgmc_data.base.grouping import ranges_in_pieces
from jax_sgmc_data.base.padding import length_mask
from jax_sgmc_data.sources.columns import Column
from jax_sgmc_data.sources.legends import Legends, as_tree
from jax_sgmc_data.sources.ragged import RaggedColumn
from jax_sgmc_data.sources.sparse import SparseColumn
from jax_sgmc_data.transforms.unpadding import ragged_fields

_COUNT = jax.ShapeDtypeStruct((), np.int32)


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
        self._masks = ragged_fields(spec, legends)
        for number, mask in self._masks.items():
            self.kinds |= {number: "ragged", mask: "lengths"}
            self.vectors[number] = [spec_of(self._fields[number], 1)]
        self.vectors = dict(sorted(self.vectors.items()))
        counted = [_COUNT if n in self.kinds else field for n, field in enumerate(self._fields)]
        self.spec = jax.tree.unflatten(self._structure, counted)

    def split(
        self, fields: Sequence[np.ndarray]
    ) -> tuple[list[np.ndarray], dict[int, list[np.ndarray]]]:
        """The fields of `spec`, and the vectors, given all fields of some rows."""
        counted, vectors = list(fields), {}
        for number in self.vectors:
            values = fields[number]
            if (mask := self._masks.get(number)) is None:
                rows, places = np.nonzero(values)
                counts = np.bincount(rows, minlength=len(values))
                vectors[number] = [places, values[rows, places]]
            else:
                counted[mask] = fields[mask].sum(axis=1, dtype=_COUNT.dtype)
                counts = np.maximum(counted[mask], 1)
                vectors[number] = [values[length_mask(counts, values.shape[1])]]
            counted[number] = counts.astype(_COUNT.dtype)
        return counted, vectors

    def joined(self, stored: PyTree, vectors: Callable[[int, int], list[Column]]) -> PyTree:
        """The columns of all fields, from those of `spec` and `vectors(number, entry_count)`."""
        columns = jax.tree.leaves(stored)
        everything = np.arange(columns[0].length if self.vectors else 0)
        for number in self.vectors:
            name, width = columns[number].name, self._fields[number].shape[0]
            starts = np.append(0, np.cumsum(columns[number].take(everything), dtype=np.int64))
            parts = vectors(number, int(starts[-1]))
            if (mask := self._masks.get(number)) is None:
                columns[number] = SparseColumn(name, width, starts, *parts)
            else:
                counts = columns[mask].take(everything)
                columns[number] = RaggedColumn(name, starts[:-1], counts, parts[0], width)
                columns[mask] = columns[number].mask
        return jax.tree.unflatten(self._structure, columns)


class Entries:
    """Holds the entries of rows that come in any order, in the files that `new_file` gives."""

    def __init__(self, compact: Compact, row_count: int, new_file: Callable[[], IO[bytes]]) -> None:
        self._compact = compact
        self._files = {n: [new_file() for _ in own] for n, own in compact.vectors.items()}
        self._runs = {n: np.zeros((2, row_count), np.int64) for n in compact.vectors}
        self._totals = dict.fromkeys(compact.vectors, 0)

    def taken_from(self, indices: np.ndarray, rows: PyTree) -> list[np.ndarray]:
        """The fields of these rows, with counts in the place of what it has kept."""
        counted, found = self._compact.split(jax.tree.leaves(rows))
        for number, files in self._files.items():
            counts, vectors = counted[number].astype(np.int64), found[number]
            self._runs[number][:, indices] = (
                self._totals[number] + np.cumsum(counts) - counts,
                counts,
            )
            self._totals[number] += int(counts.sum())
            for file, vector, entry in zip(
                files, vectors, self._compact.vectors[number], strict=True
            ):
                file.write(vector.astype(entry.dtype).tobytes())
        return counted

    def in_order(self, number: int) -> Iterator[Iterator[np.ndarray]]:
        """The pieces of each vector of a field."""
        starts, counts = self._runs[number]
        for file, entry in zip(self._files[number], self._compact.vectors[number], strict=True):
            values = _contents(file).view(entry.dtype).reshape(self._totals[number], *entry.shape)
            yield map(values.__getitem__, ranges_in_pieces(starts, counts, row_bytes(entry)))

    def close(self) -> None:
        for files in self._files.values():
            for file in files:
                file.close()


def _contents(file: IO[bytes]) -> np.ndarray:
    if hasattr(file, "getvalue") or not file.tell():
        return np.frombuffer(file.getvalue() if file.tell() else b"", np.uint8)  # type: ignore[attr-defined]
    file.flush()
    return np.memmap(file, np.uint8, "r")
