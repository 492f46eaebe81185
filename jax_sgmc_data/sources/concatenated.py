"""Tables end to end."""

from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jax_sgmc_data.sources.fields import PyTree, row_bytes
from jax_sgmc_data.sources.source import CHEAP_BYTES, Table


def group_by(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct label, in ascending order, with the places at which it stands."""
    if len(labels):
        low = labels.min()
        # NumPy sorts 16-bit numbers by radix, several times as fast.
        keys = (labels - low).astype(np.uint16) if labels.max() - low < 2**16 else labels
        places = np.argsort(keys, kind="stable")
        for group in np.split(places, np.flatnonzero(np.diff(keys[places])) + 1):
            yield int(labels[group[0]]), group


class Concatenated(Table):
    """The rows of tables with equal specs, one after another."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = list(tables)
        self._starts = np.cumsum([0, *map(len, tables)])
        self.spec = tables[0].spec
        self.chunk_rows = max(table.chunk_rows or 0 for table in tables) or None
        self.decoded_bytes = sum(table.decoded_bytes for table in tables)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, indices: np.ndarray) -> PyTree:
        return self._gather(indices, self.spec, lambda table, local: table.read(local))

    def read_as(self, indices: np.ndarray, spec: PyTree) -> PyTree:
        return self._gather(indices, spec, lambda table, local: table.read_as(local, spec))

    def _gather(
        self, indices: np.ndarray, spec: PyTree, read: Callable[[Table, np.ndarray], PyTree]
    ) -> PyTree:
        rows = jax.tree.map(lambda x: np.empty((len(indices), *x.shape), x.dtype), spec)
        fields = jax.tree.leaves(rows)
        for part, places in group_by(np.searchsorted(self._starts, indices, "right") - 1):
            found = read(self._tables[part], indices[places] - self._starts[part])
            for field, values in zip(fields, jax.tree.leaves(found), strict=True):
                field[places] = values
        return rows

    def check_fits(self, spec: PyTree) -> None:
        pairs = zip(jax.tree.leaves(self.spec), jax.tree.leaves(spec), strict=True)
        narrowed = [stored for stored, wanted in pairs if stored.dtype != wanted.dtype]
        if len(self) * row_bytes(narrowed) <= CHEAP_BYTES:
            for table in self._tables:
                table.check_fits(spec)

    def close(self) -> None:
        for table in self._tables:
            table.close()
