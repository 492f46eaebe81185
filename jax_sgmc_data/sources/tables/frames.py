"""A data frame or an Arrow stream, converted to NumPy arrays in memory."""

import os
import sys
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.extras import import_extra
from jax_sgmc_data.base.fields import field_name
from jax_sgmc_data.base.warning import warn
from jax_sgmc_data.sources.arrays import ArrayColumn
from jax_sgmc_data.sources.catalog.codes import misreading
from jax_sgmc_data.sources.choice import shaped
from jax_sgmc_data.sources.columns import Columns
from jax_sgmc_data.sources.tables.catalog import ColumnCatalog, Pieces, flattened
from jax_sgmc_data.sources.tables.layout import Layout
from jax_sgmc_data.sources.tables.lists import ListEntries
from jax_sgmc_data.sources.tables.schema import Leaf, leaves_of, unloadable

_PIECE_ROWS = 2**14


def frame_table(table: Any, fields: Any, missing: str) -> Columns:
    """The body of `from_table`."""
    layout = Layout(FrameCatalog(table, fields), fields, missing)
    rows = layout.empty(layout.starts[-1])
    if layout.catalog.groups and jax.tree.leaves(rows):
        layout.decode(0, rows)
    made = [ArrayColumn(field_name(path), x) for path, x in jax.tree.leaves_with_path(rows)]
    columns = layout.table_of(made, _in_memory)
    texts = {id(labels): leaf for leaf, labels in layout.labels.items()}
    for column in made:
        labels = column.legend.labels
        leaf = texts.get(id(labels))
        if labels and leaf and not leaf.stored_as.startswith("dictionary"):
            _check_is_meant_as_text(layout.catalog.label(leaf), labels, column.array)
    return columns


def _in_memory(entries: ListEntries) -> ArrayColumn:
    return ArrayColumn(
        entries.name, entries.decode(0) if len(entries) else entries.read(np.arange(0))
    )


def _check_is_meant_as_text(name: str, labels: Sequence[str], codes: np.ndarray) -> None:
    """One odd cell makes `read_csv` keep a column as text, whose codes would pass for amounts."""
    advice = "If those are the labels that you mean, make the column a categorical."
    if doubt := misreading(labels, np.bincount(codes.ravel(), minlength=len(labels))):
        odd, option, value = doubt
        raise ValueError(
            f"{name} holds text, but it looks like numbers."
            + f" These values are not plain ones: {odd[:3]}." * bool(odd)
            + f" Convert it, or read the file with an option such as {option}={value!r}. {advice}"
        )
    spellings: dict[str, str] = {}
    for label in labels:
        other = spellings.setdefault(unicodedata.normalize("NFC", label.strip()), label)
        if other != label:
            warn(
                f"{name} comes as codes, but {other!a} and {label!a} get a code each, though they "
                f"look the same. Spell them alike, as with .str.strip().str.normalize('NFC'). "
                f"{advice}"
            )
            return


class FrameCatalog(ColumnCatalog):
    """One group, of which only the columns that `fields` may name are kept."""

    def __init__(self, table: Any, fields: Any) -> None:
        pa = import_extra("pyarrow", "parquet", "from_table")
        names = [] if fields is None else jax.tree.leaves(shaped(fields, str))
        wanted = {name[:end] for name in names for end, x in enumerate(f"{name}/") if x == "/"}

        def is_wanted(column: str) -> bool:
            return fields is None or column in wanted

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
        super().__init__("the table", {x.path: x for x in leaves}, np.unique([0, len(self._table)]))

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

    fields, arrays, others = [], [], []
    for name, column in _columns_of(frame):
        if not is_wanted(name):
            others.append(unloadable((name,), "is not among the fields"))
            continue
        try:
            if _is_frame(frame, "pandas"):
                array = pa.array(column)
                field = pa.field(name, array.type)
            else:  # Its field holds the order of an Enum.
                alone = pa.table(column.to_frame())
                field, array = alone.field(0), alone.column(0)
            fields.append(field)
            arrays.append(array)
        except (pa.ArrowException, TypeError, OverflowError) as error:
            problem = f"has no Arrow type ({error!s:.200}). Convert it, or use from_arrays"
            others.append(unloadable((name,), problem, hidden=name.startswith("__index_level_")))
    return pa.table(arrays, schema=pa.schema(fields)), others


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
    # In pyarrow 23 and earlier, exporting some arrays of string views ends the process.
    if isinstance(table, pa.Table | pa.RecordBatchReader):
        return table.to_reader() if isinstance(table, pa.Table) else table
    if not hasattr(table, "__arrow_c_stream__"):
        raise TypeError(refusal)
    try:
        return pa.RecordBatchReader.from_stream(table)
    except pa.ArrowInvalid as error:
        raise TypeError(f"{refusal} Arrow says: {error}") from error
