"""Writes the recipe for tables of text, which the user's own reader has to parse.

The options of `read_csv` come from a look at the start of each file. Numbers further down that
pandas takes for text are caught later, by `from_table`.
"""

import bz2
import collections
import csv
import gzip
import io
import lzma
import os
import re
import warnings
import zlib
from typing import Any

from jax_sgmc_data.cli.formats.parquet import matrix_note
from jax_sgmc_data.cli.survey import Request, Survey, call

_NAME = re.compile(r"\.(?P<kind>csv|tsv)(?P<compression>\.(gz|bz2|xz|zst|zip))?$", re.IGNORECASE)
_OPENERS: dict[str, Any] = {"": open, ".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SAMPLE_BYTES = 2**16
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")
# Three digits after a comma could as well be thousands.
_DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|\d+,(\d\d?|\d{4,}))")
_TOTAL = re.compile(rb"^\W*((grand )?totals?|sum)\W*[,;\t|].*\s*\Z", re.IGNORECASE | re.MULTILINE)
# With NumPy's types, one empty cell would turn a column of integers into floats.
_ALWAYS = {"skipinitialspace": True, "dtype_backend": "numpy_nullable"}


def is_delimited(path: str) -> bool:
    return bool(_NAME.search(path))


def survey_csv(request: Request) -> Survey:
    """A survey with code but no table, which only `inspect` has a use for."""
    first, options = request.paths[0], _options(request.paths[0])
    if not request.describing:
        reading = f"pd.read_csv({', '.join([repr(first), *_keywords(options)])})"
        raise ValueError(
            f"{first} is a table of text, which this library does not parse. Load it with "
            f"jsd.from_table({reading}), as inspect shows, or save it with "
            f"{reading}.to_parquet('data.parquet') and name that file here."
        )
    for path in request.paths[1:]:
        if (own := _options(path)) != options:
            raise ValueError(
                f"read_csv needs the options {own} for {path}, but {options} for {first}. Inspect "
                "them one by one, and join the frames with pd.concat."
            )
    if request.paths[1:]:
        setup = [
            f"paths = {request.paths!r}",
            f"options = {call('dict', *_keywords(options | _ALWAYS))}",
            "frames = [pd.read_csv(path, **options).rename(columns=str.strip) for path in paths]",
            "frame = pd.concat(frames, ignore_index=True).dropna(how='all')",
        ]
    else:
        setup = [
            f"frame = {call('pd.read_csv', repr(first), *_keywords(options | _ALWAYS))}",
            "frame = frame.rename(columns=str.strip).dropna(how='all')",
        ]
    if not request.fields:
        setup.append("frame = frame.dropna(axis='columns', how='all')")
    missing = request.missing or "mask"
    names = repr(request.fields) if request.fields else "list(frame.columns)"
    found = Survey(request.paths, [], {}, imports=["import pandas as pd"], setup=setup)
    found.source = call("jsd.from_table", "frame", names, f"missing={missing!r}")
    found.is_unread = True
    found.notes = [
        "This library does not parse text, so pandas reads the file (pip install pandas), and "
        "from_table takes the result. Rows without any value are left out. Check frame.dtypes: "
        "read_csv may need encoding=, thousands= or na_values=.",
        "A column of text that is named in the fields comes as int32 codes, whose labels are in "
        "data.categories. missing='mask' puts another value of the column in place of an empty "
        "cell, so count a value only where its field '<name>_mask' is true. missing='drop' leaves "
        "out such rows instead.",
        matrix_note(["a", "b", "c"]),
    ]
    if skipped := options.get("skiprows"):
        found.notes.insert(0, f"The first {skipped} line(s) are taken for a title, and skipped.")
    return found


def _keywords(options: dict[str, Any]) -> list[str]:
    return [f"{name}={value!r}" for name, value in options.items()]


def _options(path: str) -> dict[str, Any]:
    """What `read_csv` has to be told about a file. It warns of what only the user can decide."""
    name = _NAME.search(path)
    assert name
    separator = "\t" if name["kind"].lower() == "tsv" else ","
    compression = (name["compression"] or "").lower()
    if compression not in _OPENERS:
        warnings.warn(
            f"{path} was not opened, so the code takes {separator!r} for its separator. If it has "
            "another, or decimal commas, give read_csv sep= and decimal=, or unpack it first.",
            stacklevel=1,
        )
        return {"sep": separator} if separator != "," else {}
    start, end = _start_and_end(path, compression)
    text = start.decode("utf-8-sig", errors="replace")
    # Commas come last: if another sign splits the rows as evenly, they are part of numbers.
    counts = {each: _alike_rows(_cells(text, each)) for each in ";\t|,"}
    separator = max(counts, key=counts.__getitem__) if any(counts.values()) else separator
    rows = _cells(text, separator)
    filled = [sum(map(bool, row)) for row in rows]
    most = max(filled, default=0)
    title = next((i for i, count in enumerate(filled) if 2 * count >= most), 0)
    header, *body = [row for row in rows[title:] if any(row)] or [[]]
    if not body and len(start) < _SAMPLE_BYTES:
        raise ValueError(f"{path} has no rows of data. Export it again.")
    options: dict[str, Any] = {"sep": separator} if separator != "," else {}
    if any(filled[:title]):
        options["skiprows"] = title
    if separator != "," and any(_DECIMAL_COMMA.fullmatch(cell) for row in body for cell in row):
        options["decimal"] = ","
    # For rows that are longer than the header, pandas makes an index of the first column.
    if body and len(body[0]) > len(header):
        if any(any(row[len(header) :]) for row in body):
            warnings.warn(
                f"the rows of {path} have more cells than {header!r:.200}, so pandas takes the "
                "first for a row's name. If it is not, give read_csv sep=, decimal= or names=.",
                stacklevel=1,
            )
        else:  # They end in a separator.
            options["index_col"] = False
    counts_up = [cell for cell in header if cell] == list(map(str, range(filled[title])))
    if any(map(_NUMBER.fullmatch, header)) and not counts_up:  # pandas names columns 0, 1, 2.
        warnings.warn(
            f"the code takes {header!r:.200} in {path} for the names of the columns. If that is "
            "a row of data, give read_csv the names with names=.",
            stacklevel=1,
        )
    signs = {line.count(separator) for line in text.splitlines()[title:] if line}
    if len(signs) == 1 and any(separator in x and "\n" in x for row in body for x in row):
        warnings.warn(
            f"a quotation mark in {path} joins lines that look like rows of their own. If it is "
            "part of a cell's text, give read_csv quoting=3.",
            stacklevel=1,
        )
    if total := _TOTAL.search(end):
        warnings.warn(
            f"the last line of {path} starts with {total[1].decode()!r}. If that is no row of "
            "data, give read_csv skipfooter=1 and engine='python'.",
            stacklevel=1,
        )
    return options


def _start_and_end(path: str, compression: str) -> tuple[bytes, bytes]:
    """Samples of a file. A compressed one gives no end, which would take reading all of it."""
    try:
        with _OPENERS[compression](path, "rb") as stream:
            start = stream.read(_SAMPLE_BYTES) + stream.readline()
            if compression:
                return start, b""
            stream.seek(max(0, os.path.getsize(path) - _SAMPLE_BYTES))
            return start, stream.read()
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise OSError(f"{path} cannot be read: {error}. If it is damaged, replace it.") from error


def _cells(text: str, separator: str) -> list[list[str]]:
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        return [[cell.strip() for cell in row] for row in rows]
    except csv.Error:  # With the wrong separator, a whole line can be too long for one cell.
        return []


def _alike_rows(rows: list[list[str]]) -> int:
    """How many rows are split into the usual number of cells, or one more.

    A header is a cell short if the rows end in a separator, or start with their names.
    """
    widths = collections.Counter(len(row) for row in rows if len(row) > 1)
    return max((widths[n] + widths[n + 1] for n in widths), default=0)
