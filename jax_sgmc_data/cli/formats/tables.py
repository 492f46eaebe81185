"""What tables share, whose text and nulls call for a decision; and Parquet, which is one."""

import contextlib
from collections.abc import Iterator

import numpy as np

from jax_sgmc_data.cli import text
from jax_sgmc_data.cli.formats.format import Format
from jax_sgmc_data.cli.survey import Attributes, Survey, call
from jax_sgmc_data.sources.catalog.entries import Entry
from jax_sgmc_data.sources.tables.catalog import UNKNOWN, ColumnCatalog
from jax_sgmc_data.sources.tables.labels import LabelFinder
from jax_sgmc_data.sources.tables.parquet_catalog import ParquetCatalog
from jax_sgmc_data.sources.tables.schema import Leaf

# Text is taken for categories if its first rows have at most the first number of labels, or if
# labels repeat and there are at most the second.
_FEW_LABELS, _MOST_LABELS = 20, 1000
# What writers keep in a schema's metadata to describe the columns' types.
_BOOKKEEPING = (b"ARROW:", b"PARQUET:", b"pandas", b"org.apache.spark", b"_PL_")


class Tabular(Format):
    """The wanted columns, or else those of numbers and of categories."""

    flags: tuple[str, ...] = ("fields", "missing")

    def argument(self, found: Survey) -> str:
        """The code for the constructor's first argument."""
        return found.request.argument

    def why_not(self, found: Survey, catalog: ColumnCatalog, entry: Entry) -> str | None:
        leaf = entry.place
        if entry.aside:
            return f"{entry.aside}; to load it, name it in --fields"
        if not leaf.shape and 0 < entry.length == _count_nulls(catalog, leaf):  # type: ignore[operator]
            return "holds only nulls"
        if not entry.is_text or leaf.stored_as.startswith("dictionary"):
            return None
        finder = LabelFinder(leaf.name, leaf.orders)
        with contextlib.closing(catalog.each_piece(leaf)) as pieces:
            values = next((flat.values for _, flat in pieces if len(flat.values)), None)
        if values is None:
            return None
        try:
            finder.add(values)
        except ValueError:
            return "holds bytes that are not text, which JAX cannot"
        if len(finder.labels()) > max(_FEW_LABELS, min(_MOST_LABELS, len(values) // 2)):
            return "holds text with many different values; to get codes, name it in --fields"
        return None

    def examine(self, found: Survey, catalog: ColumnCatalog, used: dict[str, Entry]) -> None:
        counts = {name: _count_nulls(catalog, entry.place) for name, entry in used.items()}
        nulls = [
            f"{name} ({n:,} of {catalog.starts[-1]:,} rows)" for name, n in counts.items() if n
        ]
        if not nulls:
            return
        finding = f"There are nulls in {text.listing(nulls)}."
        masks = (
            "another value of the column stands in for each, and counts only where its mask, such "
            f"as {next(name for name in counts if counts[name]) + '_mask'!r}, is true"
        )
        if found.request.missing == "mask":
            found.notes.append(f"{finding} With --missing=mask, {masks}.")
        elif found.request.missing == "drop":
            found.notes.append(f"{finding} Rows that have one are left out.")
        else:
            found.obstacle = (
                f"{finding} Pass --missing=drop to leave out those rows, or leave out the columns "
                f"with --fields. With --missing=mask, {masks}."
            )

    def source(self, found: Survey, used: dict[str, Entry]) -> str:
        missing = found.request.missing
        is_nested = any("/" in name for name in used)
        names = [repr(list(used))] if is_nested else found.fields_argument(used)
        names += [f"missing={missing!r}"] * (missing in ("drop", "mask"))
        return call(f"jsd.{self.constructor}", self.argument(found), *names)

    def remark(self, found: Survey, used: dict[str, Entry]) -> None:
        stored = next(iter(used.values())).length or 0
        if dropped := stored - len(found.table or ()):
            found.notes[-1] = f"{found.notes[-1].removesuffix('.')}, {dropped:,} in all."
        numbers = [name for name, x in used.items() if not x.is_text and not x.spec.shape]
        if len(numbers) > 2:
            found.loading_notes.append(
                "To get several columns as one vector, give the fields as a dict, as in "
                f"{{'x': jsd.matrix({numbers[0]!r}, {numbers[1]!r}), 'y': {numbers[-1]!r}}}."
            )


class Parquet(Tabular):
    name, suffixes, starts = "Parquet", (".parquet", ".parq", ".pq"), (b"PAR1",)
    constructor, read_by = "from_parquet", "row groups"

    def catalogs(self, found: Survey) -> Iterator[ParquetCatalog]:
        catalog = ParquetCatalog(found.request.patterns)
        found.depends_on = [file.name for file in catalog.files]
        yield catalog

    def attributes(self, found: Survey) -> Iterator[Attributes]:
        import pyarrow.parquet as pq

        used = {field.name for field in found.fields}
        for path in found.depends_on:
            schema = pq.read_schema(path)
            owners = {"/": schema} | {f"/{x.name}": x for x in schema if x.name in used}
            for place, owner in owners.items():
                values = {
                    key.decode(errors="replace"): value.decode(errors="backslashreplace")
                    for key, value in (owner.metadata or {}).items()
                    if not key.startswith(_BOOKKEEPING)
                }
                yield Attributes(path, place, values)


def _count_nulls(catalog: ColumnCatalog, leaf: Leaf) -> int:
    """The rows with a null. It reads them only if metadata leaves that in doubt."""
    counts = catalog.nulls(leaf)
    if not leaf.shape and UNKNOWN not in counts:
        return int(counts.sum())
    found = catalog.null_rows([leaf], np.flatnonzero(counts).tolist())
    return sum(int(np.unpackbits(bits).sum()) for bits in found.values())
