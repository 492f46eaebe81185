"""A chunked array as one field of a table."""

from typing import Any

import jax
import numpy as np

from jax_sgmc_data.sources.chunked import Chunked
from jax_sgmc_data.sources.columns import Member


class ChunkedColumn(Member):
    """The field of a `Chunked` that has this `number`, or its only one."""

    storage: Chunked
    read_by = "whole chunks"

    def __init__(self, storage: Chunked, number: int = 0, name: str | None = None) -> None:
        self.storage, self._number = storage, number
        self.name, self.length = name or storage.name, len(storage)
        self.spec = jax.tree.leaves(storage.spec)[number]
        self.chunk_rows = storage.chunk_rows

    def extract(self, rows: Any) -> np.ndarray:
        return jax.tree.leaves(rows)[self._number]

    def close(self) -> None:
        self.storage.close()
