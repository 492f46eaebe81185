"""Reads every row of a table once, in the order that suits its storage."""

from collections.abc import Iterator

import numpy as np

from jax_sgmc_data.sources.chunk_cache import ChunkCache
from jax_sgmc_data.sources.fields import PyTree
from jax_sgmc_data.sources.source import Table, slabs

# Enough for the chunks that one slab shares with the next.
_CHUNK_BYTES = 2**26


def sweep(table: Table, spec: PyTree) -> Iterator[tuple[np.ndarray, PyTree]]:
    """Pairs of row numbers and their rows, in the types of `spec`."""
    order, chunks = table.storage_order(), ChunkCache(_CHUNK_BYTES)
    for indices in slabs(len(table), table.widest_row(), table.chunk_rows):
        indices = indices if order is None else order[indices]
        with chunks.lent():
            rows = table.read_as(indices, spec)
        yield indices, rows
