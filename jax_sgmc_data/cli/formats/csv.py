"""Tables of text. DuckDB works out their dialect and types; what it cannot know is refused."""

import glob
import os
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from jax_sgmc_data.base.extras import import_extra
from jax_sgmc_data.cli import text
from jax_sgmc_data.cli.command import CSV_OPTIONS
from jax_sgmc_data.cli.formats.tables import Tabular
from jax_sgmc_data.cli.survey import Survey, call
from jax_sgmc_data.sources.catalog.codes import misreading
from jax_sgmc_data.sources.tables.frames import FrameCatalog

_GROUPED = r"^\s*[-+]?(0|[1-9]\d{0,2}(\.\d{3})?)\s*$"
_UNIT = re.compile(r"(?<=\d) [^\d\s]{1,5}$")
_NUMBER = re.compile(r"[-+]?\d*\.?\d+")
_LONG_INTEGER = r"^\s*[-+]?\d{17,}\s*$"
_TITLE_ROWS = 5
_TOTAL = re.compile(r"\W*((grand )?totals?|sum)\W*", re.IGNORECASE)


class Csv(Tabular):
    name, constructor = "CSV", "from_table"
    suffixes = tuple(
        a + b for a in (".csv", ".tsv") for b in ("", ".gz", ".zst", ".bz2", ".xz", ".zip")
    )
    flags = (*Tabular.flags, "csv", "text")

    def argument(self, found: Survey) -> str:
        return "table"

    def catalogs(self, found: Survey) -> Iterator[FrameCatalog]:
        duckdb = import_extra("duckdb", "csv", "a CSV file")
        import_extra("pyarrow", "csv", "a CSV file")
        request = found.request
        options = {CSV_OPTIONS[name]: value for name, value in request.csv or ()}
        patterns = [glob.escape(path) for path in found.files]
        paths = patterns if patterns[1:] else patterns[0]
        more: dict[str, Any] = (
            {"types": dict.fromkeys(request.text, "VARCHAR")} if request.text else {}
        )
        more |= {"union_by_name": True} if found.files[1:] else {}
        query, values = _query("read_csv", paths, options | more)
        reading = call("duckdb.sql", repr(query), f"params={values!r}")
        try:
            separators = {_checked_separator(duckdb, path, options) for path in found.files}
            found.program.run("import duckdb")
            found.program.run(f"table = {reading}.to_arrow_table()")
            table = found.program["table"]
            wanted = set(request.fields or table.column_names) - set(request.text or ())
            names = [name for name in table.column_names if name in wanted]
            query, values = _query("read_csv", paths, options | more | {"all_varchar": True})
            cells = duckdb.sql(query, params=values).to_arrow_table()
        except duckdb.Error as error:
            reason = " ".join(str(error).split("Possible")[0].split())
            _refuse(
                found, f"cannot be read: {reason:.500}", "encoding=latin-1, sep=';' or skiprows=2"
            )
        if not len(table):
            raise ValueError(f"{found.files[0]} has no rows of data. Export it again.")
        if table.schema.types == ["string"] and names:
            finding = (
                "reads as one column of text, as it does if a line has too few or too many cells"
            )
            _refuse(found, finding, f"sep=',' to find that line, or else pass --text={names[0]!r}")
        may_group = separators != {","} and not options.keys() & {"decimal_separator", "thousands"}
        for name in table.column_names if "\t" in separators and "quote" not in options else ():
            _check_quotes(found, name, cells[name])
        for name in names:
            if str(table[name].type).startswith(("double", "decimal")):
                _check_floats(found, name, cells[name], may_group)
            elif table[name].type == "string":
                _check_text(found, name, table[name])
        for name in request.text or ():
            column = f"table[{name!r}].dictionary_encode()"
            found.program.run(
                f"table = table.drop_columns({name!r}).append_column({name!r}, {column})"
            )
        yield FrameCatalog(found.program["table"], None)


def _query(function: str, paths: Any, options: dict[str, Any]) -> tuple[str, list[Any]]:
    """A call that looks at every line, and its parameters, as which the user's words stay text."""
    # Left to itself, DuckDB may take apostrophes for quotes, and a folder's name for a column.
    options = {"quote": '"'} | options
    keywords = "".join(f", {name}=?" for name in options)
    fixed = "sample_size=-1, comment='', hive_partitioning=false"
    return f"FROM {function}(?, {fixed}{keywords})", [paths, *options.values()]


def _refuse(found: Survey, finding: str, option: str) -> NoReturn:
    raise ValueError(f"{found.files[0]} {finding}. Pass --csv with an option such as {option}.")


def _checked_separator(duckdb: Any, path: str, options: dict[str, Any]) -> str:
    """Refuses a file in which DuckDB would skip lines, or take the first one for data, unasked."""
    if path.lower().endswith((".bz2", ".xz", ".zip")):
        raise ValueError(f"{path} is compressed in a way that DuckDB does not read. Unpack it.")
    if not os.path.getsize(path):
        raise ValueError(f"{path} has no rows of data. Export it again.")
    query, values = _query("sniff_csv", glob.escape(path), options)
    sniffed = duckdb.sql(query, params=values).select("Delimiter, SkipRows, HasHeader, Columns")
    ((separator, skipped, has_header, columns),) = sniffed.fetchall()
    if skipped and "skip" not in options:
        raise ValueError(
            f"the first {skipped} line(s) of {path} have fewer cells than the rest. If they are a "
            f"title, pass --csv skiprows={skipped}."
        )
    has_numbers = any(_NUMBER.fullmatch(column["name"]) for column in columns)
    if (has_numbers or not has_header) and "header" not in options:
        raise ValueError(
            f"the first line of {path} could be a row or the names of the columns. Pass "
            "--csv header=false or --csv header=true."
        )
    return separator


def _first_like(cells: Any, pattern: str) -> str | None:
    import pyarrow.compute as pc

    return next((x.as_py() for x in cells.filter(pc.match_substring_regex(cells, pattern))), None)


def _check_quotes(found: Survey, name: str, cells: Any) -> None:
    """Many writers of tabs quote nothing, so that a quotation mark in a cell is only that."""
    if cell := _first_like(cells, r"(?s)\t.*\n"):
        finding = f"has a quoted cell in the column {name!r} that may hold whole rows: {cell!r:.80}"
        _refuse(found, finding, "quotechar= if nothing is quoted, or else quotechar='\"'")


def _check_floats(found: Survey, name: str, cells: Any, may_group: bool) -> None:
    """Refuses text that may not mean its float. If no comma parts the cells, 1.234 may be 1234."""
    import pyarrow.compute as pc

    if may_group and pc.all(pc.match_substring_regex(cells, _GROUPED)).as_py():
        example = _first_like(cells, r"\.")
        finding = f"has {example!r} in the column {name!r}, whose point may set off thousands"
        _refuse(found, finding, "decimal=. if it does not, or --csv thousands=. --csv decimal=,")
    if cell := _first_like(cells, r"(?i)^\s*nan\s*$"):
        _refuse(found, f"has {cell!r} in the column {name!r}", f"na_values={cell!r}")
    if cell := _first_like(cells, _LONG_INTEGER):
        raise ValueError(
            f"{found.files[0]} has {cell!r} in the column {name!r}, which a float cannot hold "
            f"exactly. If those are labels, pass --text={name}. Otherwise write them with a point."
        )


def _check_text(found: Survey, name: str, column: Any) -> None:
    counted = column.drop_null().value_counts()
    labels, counts = counted.field(0).to_pylist(), np.asarray(counted.field(1))
    if doubt := misreading([_UNIT.sub("", label) for label in labels], counts):
        odd, option, value = doubt
        advice = (
            f"Pass --csv {option}={value!r}" if option in CSV_OPTIONS else "Leave only the numbers"
        )
        if option == "na_values" and value in column[:_TITLE_ROWS].to_pylist():
            advice += ", or --csv skiprows=1 or more if the columns' names stand further down"
        raise ValueError(
            f"{found.files[0]} has numbers in the column {name!r}, but also {odd or labels[:3]}. "
            f"{advice}. If they are labels, pass --text={name}."
        )
    # Of several files, each may end on such a row.
    for last in filter(_TOTAL.fullmatch, labels if found.files[1:] else [column[-1].as_py() or ""]):
        if counts[labels.index(last)] <= len(found.files):
            raise ValueError(
                f"a row of {text.listing(found.files)} has {last!r} in the column {name!r}. If it "
                f"sums up the others, delete it. If it is data, pass --text={name}."
            )
