"""A data frame or an Arrow stream, converted to NumPy arrays in memory."""

import os
import re
import sys
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.extras import import_extra
from jax_sgmc_data.base.fields import field_name, field_path
from jax_sgmc_data.sources.arrays import ArrayColumn
from jax_sgmc_data.sources.choice import shaped
from jax_sgmc_data.sources.columns import Columns
from jax_sgmc_data.sources.tables.catalog import Catalog, Pieces, flattened
from jax_sgmc_data.sources.tables.layout import Layout
from jax_sgmc_data.sources.tables.schema import Leaf, leaves_of, unloadable

_PIECE_ROWS = 2**14
# A number as people write one, such as 1.234,5 or (12) or 3 %, and one that any reader parses.
_WRITTEN_NUMBER = re.compile(r"[-+\u2212($\u20ac\xa3\s.]*\d[\d.,'\s]*([eE][-+]?\d+)?[-)%\u20ac\s]*")
_PLAIN_NUMBER = re.compile(r"[-+]?[0-9]+\.?[0-9]*([eE][-+]?[0-9]+)?")


def frame_table(table: Any, fields: Any, missing: str) -> Columns:
    """The body of `from_table`."""
    layout = Layout(_FrameCatalog(table, fields), fields, missing)
    rows = layout.empty(layout.starts[-1])
    if layout.catalog.groups:
        layout.decode(0, rows)
    for leaf, labels in layout.labels.items():
        if not leaf.stored_as.startswith("dictionary") and (doubt := _misread(labels)):
            warnings.warn(
                f"{layout.catalog.label(leaf)} holds text, so it comes as codes, but {doubt} If "
                "those are the labels that you mean, make the column a categorical.",
                stacklevel=3,
            )

    def column(path: Any, array: np.ndarray) -> ArrayColumn:
        made = ArrayColumn(field_name(path), array)
        made.labels = layout.categories.get(field_path(path))
        return made

    columns = Columns(jax.tree.map_with_path(column, rows), layout.fingerprint)
    columns.known_gaps, columns.has_fills = layout.gaps, layout.has_fills
    return columns


def _misread(labels: Sequence[str]) -> str | None:
    """A sign that labels are an accident. One odd cell makes `read_csv` keep a column as text."""
    numbers = [label for label in labels if _WRITTEN_NUMBER.fullmatch(label)]
    if numbers and 2 * len(numbers) >= len(labels):
        odd = [label for label in labels if not _PLAIN_NUMBER.fullmatch(label)]
        cause = f"These values are not plain ones: {odd[:3]}. " * bool(odd)
        return (
            f"it looks like numbers. {cause}Convert it to numbers. For a file of text, read_csv "
            "has decimal=, thousands=, na_values=, skiprows= and skipfooter=."
        )
    spellings: dict[str, str] = {}
    for label in labels:
        other = spellings.setdefault(unicodedata.normalize("NFC", label.strip()), label)
        if other != label:
            return (
                f"{other!a} and {label!a} get a code each, though they look the same. Spell them "
                "alike, as with .str.strip().str.normalize('NFC')."
            )
    return None


class _FrameCatalog(Catalog):
    """One group, of which only the columns that `fields` may name are kept."""

    name = "the table"

    def __init__(self, table: Any, fields: Any) -> None:
        pa = import_extra("pyarrow", "parquet", "from_table")
        names = None if fields is None else jax.tree.leaves(shaped(fields, str))

        def is_wanted(column: str) -> bool:
            return names is None or any(f"{name}/".startswith(f"{column}/") for name in names)

        if _is_frame(table, "pandas") or _is_frame(table, "polars"):
            self._table, others = _export_columns(table, is_wanted)
            schema = self._table.schema
        else:
            with _stream(table) as stream:
                schema, others = stream.schema, []
                kept = [i for i, name in enumerate(schema.names) if is_wanted(name)]
                batches = (batch.select(kept) for batch in stream)
                self._table = pa.Table.from_batches(batches, pa.schema(map(schema.field, kept)))
        leaves = [*(leaf for leaf, _ in leaves_of(schema)), *others]
        self.leaves = {leaf.path: leaf for leaf in leaves}
        self.starts = np.unique([0, len(self._table)])

    def pieces(self, group: int, leaves: Sequence[Leaf], stop: int | None = None) -> Pieces:
        names = list(dict.fromkeys(leaf.path[0] for leaf in leaves))
        start = 0
        for batch in self._table.select(names).to_batches(_PIECE_ROWS):
            if len(batch):
                yield start, flattened(dict(zip(names, batch.columns, strict=True)), leaves)
                start += len(batch)


def _is_frame(table: Any, package: str) -> bool:
    return isinstance(table, getattr(sys.modules.get(package), "DataFrame", ()))


def _export_columns(frame: Any, is_wanted: Callable[[str], bool]) -> tuple[Any, list[Leaf]]:
    """An Arrow table of a frame's wanted columns, and a leaf for each of the others.

    As a stream, a whole frame would fail for one column that Arrow has no type for.
    """
    import pyarrow as pa

    names, arrays, others = [], [], []
    for name, column in _columns_of(frame):
        if not is_wanted(name):
            others.append(unloadable((name,), "is not among the fields"))
            continue
        try:
            arrays.append(
                pa.array(column) if _is_frame(frame, "pandas") else pa.chunked_array(column)
            )
            names.append(name)
        except (pa.ArrowException, TypeError, OverflowError) as error:
            problem = f"has no Arrow type ({error!s:.200}). Convert it, or use from_arrays"
            others.append(unloadable((name,), problem, hidden=name.startswith("__index_level_")))
    return pa.table(arrays, names), others


def _columns_of(frame: Any) -> Iterator[tuple[str, Any]]:
    """Each column with its name. pandas' index comes last, named as it would be in Arrow."""
    if _is_frame(frame, "polars"):
        yield from ((column.name, column) for column in frame.get_columns())
        return
    names = [str(name) for name in frame.columns]
    yield from zip(names, (column for _, column in frame.items()), strict=True)
    for level, name in enumerate(frame.index.names):
        unnamed = name is None or str(name) in names
        yield (
            f"__index_level_{level}__" if unnamed else str(name),
            frame.index.get_level_values(level),
        )


def _stream(table: Any) -> Any:
    import pyarrow as pa

    if isinstance(table, str | os.PathLike):
        raise TypeError(
            f"from_table takes a table, but got the path {os.fspath(table)!r}. For Parquet, use "
            "from_parquet. For text, pass pandas.read_csv(path)."
        )
    refusal = (
        "from_table takes a data frame, or a table that exports an Arrow stream, but got a "
        f"{type(table).__name__}. For arrays or one column, use from_arrays. A lazy query needs "
        "its collect() or to_table() first."
    )
    if not hasattr(table, "__arrow_c_stream__"):
        raise TypeError(refusal)
    try:
        return pa.RecordBatchReader.from_stream(table)
    except pa.ArrowInvalid as error:
        raise TypeError(f"{refusal} Arrow says: {error}") from error
