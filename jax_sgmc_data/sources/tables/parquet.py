"""Parquet files as a table that stays on disk. A row group is a chunk."""

from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree, field_name
from jax_sgmc_data.sources.chunked_column import ChunkedColumn
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.source import Table
from jax_sgmc_data.sources.tables.catalog import GroupChunks
from jax_sgmc_data.sources.tables.layout import Layout
from jax_sgmc_data.sources.tables.parquet_catalog import ParquetCatalog


def parquet_table(paths: Any, fields: Any, missing: str, filesystem: Any) -> Table:
    """The body of `from_parquet`."""
    catalog = ParquetCatalog(paths, filesystem)
    layout = Layout(catalog, fields, missing)
    table = _ParquetTable(catalog, layout)
    if not layout.has_lists:
        return table
    paths = [path for path, _ in jax.tree.leaves_with_path(layout.spec)]
    columns = [ChunkedColumn(table, n, field_name(path)) for n, path in enumerate(paths)]
    return layout.table_of(columns, ChunkedColumn)


class _ParquetTable(GroupChunks):
    def __init__(self, catalog: ParquetCatalog, layout: Layout) -> None:
        super().__init__(catalog, catalog.name, layout.spec, layout.starts)
        self._layout = layout
        self.legends, self.has_fills = layout.legends, layout.has_fills

    def read_as(self, indices: np.ndarray, spec: PyTree, reading: Reading) -> PyTree:
        if any(self._layout.integers):
            self.check_fits(spec)
        return super().read_as(indices, spec, reading)

    def decode(self, chunk: int) -> PyTree:
        count = int(self.starts[chunk + 1] - self.starts[chunk])
        return self._layout.decode(chunk, self._layout.empty(count))

    def decode_rows(self, chunk: int, rows: np.ndarray, target: list[np.ndarray]) -> None:
        self._layout.decode(chunk, target, rows)

    def check_fits(self, spec: PyTree) -> None:
        self._layout.check_fits(spec)

    def fingerprint(self) -> str:
        return self._layout.fingerprint

    def gaps(self) -> np.ndarray:
        return self._layout.gaps
