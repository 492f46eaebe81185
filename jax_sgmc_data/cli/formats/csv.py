"""Tables of text. DuckDB works out their dialect and types; what it cannot know is refused."""

import os
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from jax_sgmc_data.base.extras import import_extra
from jax_sgmc_data.cli.command import CSV_OPTIONS
from jax_sgmc_data.cli.formats.tables import Tabular
from jax_sgmc_data.cli.survey import Survey, call
from jax_sgmc_data.sources.tables.frames import FrameCatalog
from jax_sgmc_data.sources.tables.labels import misreading

_GROUPED = r"^\s*[-+]?(0|[1-9]\d{0,2}(\.\d{3})?)\s*$"
_UNIT = re.compile(r"(?<=\d) [^\d\s]{1,5}$")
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
        paths = found.files if found.files[1:] else found.files[0]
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
            if separators != {","} and not options.keys() & {"decimal_separator", "thousands"}:
                query, values = _query("read_csv", paths, options | more | {"all_varchar": True})
                _check_points(
                    found, table, duckdb.sql(query, params=values).to_arrow_table(), names
                )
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
        for name in names:
            _check_text(found, name, table[name])
        for name in request.text or ():
            column = f"table[{name!r}].dictionary_encode()"
            found.program.run(
                f"table = table.drop_columns({name!r}).append_column({name!r}, {column})"
            )
        yield FrameCatalog(found.program["table"], None)


def _query(function: str, paths: Any, options: dict[str, Any]) -> tuple[str, list[Any]]:
    """A call that looks at every line, and its parameters, as which the user's words stay text."""
    keywords = "".join(f", {name}=?" for name in options)
    return f"FROM {function}(?, sample_size=-1, comment=''{keywords})", [paths, *options.values()]


def _refuse(found: Survey, finding: str, option: str) -> NoReturn:
    raise ValueError(f"{found.files[0]} {finding}. Pass --csv with an option such as {option}.")


def _checked_separator(duckdb: Any, path: str, options: dict[str, Any]) -> str:
    """Refuses a file in which DuckDB would skip lines, or take the first one for data, unasked."""
    if path.lower().endswith((".bz2", ".xz", ".zip")):
        raise ValueError(f"{path} is compressed in a way that DuckDB does not read. Unpack it.")
    if not os.path.getsize(path):
        raise ValueError(f"{path} has no rows of data. Export it again.")
    query, values = _query("sniff_csv", path, options)
    sniffed = duckdb.sql(query, params=values).select("Delimiter, SkipRows, HasHeader")
    ((separator, skipped, has_header),) = sniffed.fetchall()
    if skipped and "skip" not in options:
        raise ValueError(
            f"the first {skipped} line(s) of {path} have fewer cells than the rest. If they are a "
            f"title, pass --csv skiprows={skipped}."
        )
    if not has_header and "header" not in options:
        raise ValueError(
            f"the first line of {path} could be a row or the names of the columns. Pass "
            "--csv header=false or --csv header=true."
        )
    return separator


def _check_points(found: Survey, table: Any, cells: Any, names: Any) -> None:
    """Where a comma does not part the cells, 1.234 may be a thousand and more."""
    import pyarrow.compute as pc

    for name in (name for name in names if table[name].type == "double"):
        if pc.all(pc.match_substring_regex(cells[name], _GROUPED)).as_py():
            example = cells[name].filter(pc.match_substring(cells[name], "."))[0].as_py()
            finding = f"has {example!r} in the column {name!r}, whose point may set off thousands"
            _refuse(
                found, finding, "decimal=. if it does not, or --csv thousands=. --csv decimal=,"
            )


def _check_text(found: Survey, name: str, column: Any) -> None:
    if column.type != "string":
        return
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
    if _TOTAL.fullmatch(last := column[-1].as_py() or "") and counts[labels.index(last)] == 1:
        raise ValueError(
            f"the last row of {found.files[-1]} has {last!r} in the column {name!r}. If it sums up "
            f"the others, delete it. If it is data, pass --text={name}."
        )
