"""The column that a dataset, or one member of it, becomes."""

from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from jax_sgmc_data.sources.catalog.entries import Entry
from jax_sgmc_data.sources.columns import Member, joint_witness
from jax_sgmc_data.sources.reading import Reading


class Field(Member):
    """An entry, in the type that its writer meant, out of the stored rows of its dataset."""

    storage: Any

    def __init__(self, entry: Entry, storage: Any) -> None:
        self.name, self.spec, self.storage = entry.label, entry.spec, storage
        self.length = 1 if entry.length is None else entry.length
        self.chunk_rows, self.read_by = storage.chunk_rows, storage.read_by
        self._members, self._reverse = entry.place.members, entry.place.reverse

    def extract(self, rows: np.ndarray) -> np.ndarray:
        for member in self._members:
            rows = rows[member]
        if rows.dtype.names:
            parts, rows = rows, np.empty(rows.shape, self.spec.dtype)
            rows.real, rows.imag = parts["real"], parts["imag"]
        if self._reverse:
            rows = np.moveaxis(rows.T, -1, 0)
        return np.ascontiguousarray(rows, self.spec.dtype)

    def take_runs(self, starts: np.ndarray, counts: np.ndarray, reading: Reading) -> np.ndarray:
        """It copies each run of a vector as one piece, which spares a number for each entry."""
        if self.spec.shape or not hasattr(self.storage, "read_runs"):
            return super().take_runs(starts, counts, reading)
        return self.extract(self.storage.read_runs(starts, counts, reading))

    def witness(self) -> Any:
        return joint_witness(self.files())

    def close(self) -> None:
        self.storage.close()


def members_of(dataset: h5py.Dataset, entries: Sequence[Entry]) -> list[str]:
    """The members of a compound dataset that these entries of it need."""
    used = {entry.place.members[0] for entry in entries if entry.place.members}
    return [name for name in dataset.dtype.names or () if name in used]
