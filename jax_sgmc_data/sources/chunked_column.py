"""A chunked array as one field of a table."""

import numpy as np

from jax_sgmc_data.sources.chunked import Chunked
from jax_sgmc_data.sources.columns import Member


class ChunkedColumn(Member):
    """All of a `Chunked` whose row is a single array."""

    storage: Chunked
    read_by = "whole chunks"

    def __init__(self, storage: Chunked) -> None:
        self.storage = storage
        self.name, self.length, self.spec = storage.name, len(storage), storage.spec
        self.chunk_rows = storage.chunk_rows

    def extract(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def close(self) -> None:
        self.storage.close()
