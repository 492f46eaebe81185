"""Rows that are runs of long vectors, which is how sparse and ragged fields are stored."""

import numpy as np

from jax_sgmc_data.sources.columns import Column, Columns
from jax_sgmc_data.sources.reading import Reading


class Runs:
    """A `Storage` whose row `i` is `counts[i]` entries of each vector, from `starts[i]` on.

    Attributes:
        entries: The vectors side by side.
        chunk_rows: About how many rows share a chunk, if the vectors have chunks.
    """

    def __init__(self, starts: np.ndarray, counts: np.ndarray, vectors: tuple[Column, ...]) -> None:
        self.starts, self.counts = starts, counts
        self.entries = Columns(vectors)
        self.decoded_bytes = self.entries.decoded_bytes
        chunk, self.chunk_rows = vectors[-1].chunk_rows, None
        if chunk and len(self.entries):
            self.chunk_rows = max(1, chunk * len(counts) // len(self.entries))

    def gather(self, indices: np.ndarray, reading: Reading) -> tuple[np.ndarray, ...]:
        """The count of each of some rows, and then their entries of each vector, end to end."""
        starts, counts = self.starts[indices], self.counts[indices].astype(np.int64, copy=False)
        return counts, *(x.take_runs(starts, counts, reading) for x in self.entries.tree)
