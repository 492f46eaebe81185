"""Parquet files as a table that stays on disk. A row group is a chunk."""

import mmap
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree, row_bytes
from jax_sgmc_data.sources.chunk_cache import ChunkCache
from jax_sgmc_data.sources.chunked import Chunked
from jax_sgmc_data.sources.tables.layout import Layout
from jax_sgmc_data.sources.tables.parquet_catalog import ParquetCatalog

# pyarrow's heaps and the pieces being decoded get a quarter of the cache, up to this.
_MOST_WORKING_BYTES = 2**26
_BYTES_WORTH_A_MAP = 2**20
_ALIGNMENT = 64


def parquet_table(paths: Any, fields: Any, missing: str, filesystem: Any) -> Chunked:
    """The body of `from_parquet`."""
    catalog = ParquetCatalog(paths, filesystem)
    return _ParquetTable(catalog, Layout(catalog, fields, missing))


class _ParquetTable(Chunked):
    def __init__(self, catalog: ParquetCatalog, layout: Layout) -> None:
        super().__init__(catalog.name, layout.spec, layout.starts)
        self._catalog, self._layout = catalog, layout
        self._largest_chunk = (self.chunk_rows or 0) * row_bytes(self.spec)
        self._footer_bytes = sum(file.footer_bytes for file in catalog.files)
        self.categories, self.has_fills = layout.categories, layout.has_fills

    def read(self, indices: np.ndarray) -> PyTree:
        cache = ChunkCache.current()
        if 4 * self._largest_chunk <= cache.limit < cache.total:
            # The cache will fill up, so an empty entry keeps room for what reading itself takes.
            room = min(cache.limit // 4, _MOST_WORKING_BYTES) + self._footer_bytes
            cache.fetch_lasting(_ParquetTable, tuple, min(room, cache.limit * 3 // 8))
        return super().read(indices)

    def decode(self, chunk: int) -> PyTree:
        count = int(self.starts[chunk + 1] - self.starts[chunk])
        is_large = count * row_bytes(self.spec) >= _BYTES_WORTH_A_MAP
        target = _mapped_rows(self.spec, count) if is_large else self._layout.empty(count)
        return self._layout.decode(chunk, target)

    def decode_rows(self, chunk: int, rows: np.ndarray) -> PyTree:
        if (np.diff(rows) > 0).all():
            return self._layout.decode(chunk, self._layout.empty(len(rows)), rows)
        ascending, places = np.unique(rows, return_inverse=True)
        return jax.tree.map(lambda field: field[places], self.decode_rows(chunk, ascending))

    def threads_for(self, size: int) -> int:
        if self._catalog.is_local:
            return super().threads_for(size)
        limit = ChunkCache.current().limit
        if not limit:
            return self._catalog.threads
        held_by_each = 4 * min(self._largest_chunk, self._catalog.bundle_bytes())
        return min(max(2, limit // 4 // max(held_by_each, 1)), self._catalog.threads)

    def check_fits(self, spec: PyTree) -> None:
        self._layout.check_fits(spec)

    def fingerprint(self) -> str:
        return self._layout.fingerprint

    def witness(self) -> Any:
        return [file.stored.witness() for file in self._catalog.files]

    def gaps(self) -> np.ndarray:
        return self._layout.gaps


def _mapped_rows(spec: PyTree, count: int) -> PyTree:
    """Room for `count` rows, in memory that goes back to the system when the cache drops them.

    `malloc` would keep it in the heap of the thread that decoded them, and over an epoch
    those heaps grow well past the memory limit.
    """
    fields, structure = jax.tree.flatten(spec)
    sizes = [-(-count * row_bytes(field) // _ALIGNMENT) * _ALIGNMENT for field in fields]
    *offsets, total = np.cumsum([0, *sizes]).tolist()
    memory = mmap.mmap(-1, total, access=mmap.ACCESS_COPY)
    arrays = [
        np.ndarray((count, *field.shape), field.dtype, memory, offset)
        for field, offset in zip(fields, offsets, strict=True)
    ]
    return jax.tree.unflatten(structure, arrays)
