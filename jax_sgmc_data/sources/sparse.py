"""A sparse matrix as a field: stored by its nonzeros, and made dense a batch at a time."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jax_sgmc_data.sources.arrays import aligned_empty
from jax_sgmc_data.sources.columns import Column, Member
from jax_sgmc_data.sources.files import File
from jax_sgmc_data.sources.legends import Legend
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.runs import Runs


class Nonzeros(NamedTuple):
    """The entries of some rows, end to end: `counts` for each row, and the rest for each entry."""

    counts: np.ndarray
    places: np.ndarray
    values: np.ndarray


class CompressedRows(Runs):
    """A matrix in CSR form, wherever its two long vectors are stored.

    Args:
        name: What errors call it.
        starts: Where each row's entries start, and then their number. SciPy calls it `indptr`.
        places: The column of each entry, which SciPy calls `indices`.
        values: The value of each entry.
    """

    def __init__(self, name: str, starts: np.ndarray, places: Column, values: Column) -> None:
        starts = np.asarray(starts, np.int64)
        super().__init__(starts, np.diff(starts), (places, values))
        rises = len(starts) and starts[0] >= 0 and (self.counts >= 0).all()
        if not rises or starts[-1] > len(self.entries):
            raise ValueError(
                f"{name} is a damaged sparse matrix: its indptr must rise to at most its "
                f"{len(self.entries)} entries. Save it again."
            )

    def gather(self, indices: np.ndarray, reading: Reading) -> Nonzeros:
        return Nonzeros(*super().gather(indices, reading))


class SparseColumn(Member):
    """Rows of `width` numbers, from a matrix in CSR form. The arguments are `CompressedRows`'s."""

    storage: CompressedRows

    def __init__(
        self, name: str, width: int, starts: np.ndarray, places: Column, values: Column
    ) -> None:
        self.name, self.length = name, len(starts) - 1
        self.places, self.values = places, values
        self.storage = CompressedRows(name, starts, places, values)
        self.spec = jax.ShapeDtypeStruct((width,), values.spec.dtype)
        self.legend, self.read_by = Legend(is_sparse=True), values.read_by
        self.chunk_rows = self.storage.chunk_rows

    def with_entries(self, places: Column | None = None, values: Column | None = None) -> Column:
        """This matrix with other places or values."""
        parts = self.storage.starts, places or self.places, values or self.values
        return SparseColumn(self.name, self.spec.shape[0], *parts)

    def extract(self, rows: Nonzeros) -> np.ndarray:
        (width,) = self.spec.shape
        self.check_places(rows.places)
        dense = aligned_empty((len(rows.counts), width), self.spec.dtype)
        dense.fill(0)
        flat = np.repeat(np.arange(len(dense)) * width, rows.counts)
        flat += rows.places.astype(np.int64, copy=False)
        np.add.at(dense.reshape(-1), flat, rows.values)  # Entries in one place add up.
        return dense

    def check_places(self, places: np.ndarray) -> None:
        """Refuses an entry outside its row, which would land in another."""
        (width,) = self.spec.shape
        if len(places) and (places.min() < 0 or places.max() >= width):
            raise ValueError(
                f"{self.name} is a damaged sparse matrix: it has {width} columns, but entries in "
                f"columns {places.min()} to {places.max()}. Save it again."
            )

    def files(self) -> list[File]:
        return self.places.files() + self.values.files()

    def witness(self) -> Any:
        return self.storage.entries.witness()

    def close(self) -> None:
        self.storage.entries.close()
