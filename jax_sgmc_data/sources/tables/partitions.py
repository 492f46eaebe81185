"""Hive's partitions: columns whose value is in the name of a folder, as in `year=2024/`."""

import contextlib
import dataclasses
import itertools
import re
import urllib.parse
from collections.abc import Sequence
from typing import Any

from jax_sgmc_data.sources.tables.finding import Found
from jax_sgmc_data.sources.tables.schema import Leaf, Path, leaves_of

_NULLS = ("__HIVE_DEFAULT_PARTITION__", "NULL")  # DuckDB writes the second.
# Numbers as writers print them. Arrow alone would also take ids such as 0x10 and 12e4.
_INTEGER = re.compile(r"-?\d+")
_FLOAT = re.compile(r"-?(\d+(\.\d+)?|\d(\.\d+)?e[-+]?\d+|inf(inity)?|nan)", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Partition:
    """One column's value in all rows of a file, as an Arrow scalar."""

    leaf: Leaf
    value: Any


def partitions_of(files: Sequence[Found]) -> list[dict[Path, Partition]]:
    """The partitions of each file.

    Folders at or above the one that the user named may be no partitions at all, as in
    `runs/rate=0.1/data.parquet`. Their columns are loaded only by name.
    """
    import pyarrow as pa

    levels = zip(*(file.root.split("/") for file in files), strict=False)
    shared = len(list(itertools.takewhile(lambda folders: len(set(folders)) == 1, levels)))
    texts: dict[str, dict[int, str | None]] = {}
    below = set()
    for number, file in enumerate(files):
        for depth, folder in enumerate(file.place.path.split("/")[:-1]):
            name, equals, text = map(urllib.parse.unquote, folder.partition("="))
            if name and equals:
                texts.setdefault(name, {})[number] = None if text in _NULLS else text
                if depth >= shared:
                    below.add(name)
    found: list[dict[Path, Partition]] = [{} for _ in files]
    for name, by_file in texts.items():
        values = _typed(pa.array(by_file.values(), pa.string()))
        ((leaf, _),) = leaves_of(pa.schema({name: values.type}))
        leaf = dataclasses.replace(leaf, hidden=name not in below)
        for number, value in zip(by_file, values, strict=True):
            found[number][leaf.path] = Partition(leaf, value)
    return found


def _typed(texts: Any) -> Any:
    """Numbers or bools if all are and no two become one, as 1.1 and 1.10 would. Or else text."""
    import pyarrow as pa

    labels = texts.drop_null().unique()
    kinds = [pa.bool_()]
    if all(map(_INTEGER.fullmatch, labels.to_pylist())):
        kinds = [pa.int32(), pa.int64(), pa.uint64()]
    elif all(map(_FLOAT.fullmatch, labels.to_pylist())):
        kinds = [pa.float64()]
    for kind in kinds:
        with contextlib.suppress(pa.ArrowInvalid):
            if len(labels.cast(kind).unique()) == len(labels):
                return texts.cast(kind)
    return texts
