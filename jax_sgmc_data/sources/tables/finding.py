"""Finds the Parquet files that paths, globs and folders stand for."""

import itertools
import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax_sgmc_data.base.warning import warn
from jax_sgmc_data.sources.files import OTHER_READERS, natural_order
from jax_sgmc_data.sources.places import Place, places

_SUFFIXES = (".parquet", ".parq", ".pq")
# These keep the files of earlier versions, so reading all files would bring deleted rows back.
_VERSIONED = {"a Delta Lake": "_delta_log", "a Hudi": ".hoodie", "an Iceberg": "metadata"}


class Found(NamedTuple):
    """A file, and the folder that the user's words for it start from."""

    place: Place
    root: str


def find(paths: Any, filesystem: Any) -> list[Found]:
    """The files of each path, glob or folder, in natural order."""
    return [x for given in places(paths, "from_parquet", filesystem) for x in _found_at(given)]


def _found_at(given: Place) -> list[Found]:
    whole = given.absolute()
    if given.is_glob():
        parts = given.path.split("/")
        fixed = itertools.takewhile(lambda part: not given.wildcard.search(part), parts)
        root = given.at("".join(f"{part}/" for part in fixed)).absolute().path
        matches = [
            (x.absolute(), not x.path.endswith(_SUFFIXES) and x.kind()) for x in given.matches()
        ]
    elif (kind := given.kind()) == "file":
        return [Found(whole, posixpath.dirname(whole.path))]
    elif kind == "folder":
        root, matches = whole.path, [(whole, kind)]
    else:
        raise FileNotFoundError(f"{whole.name}: there is no such file or folder.")
    root = root.rstrip("/")
    below = {
        x for each, kind in matches for x in (each.files_below() if kind == "folder" else [each])
    }
    files = sorted((x for x in below if _is_data(x, root)), key=lambda x: natural_order(x.path))
    for folder in {folder for file in files for folder in _table_folders(file.path, root)}:
        _refuse_versioned(given.at(folder))
    if not files:
        raise FileNotFoundError(f"there is no Parquet file in {given.name}. {OTHER_READERS}")
    return [Found(file, root) for file in files]


def _is_data(place: Place, root: str) -> bool:
    """Writers leave markers, checksums and unfinished files beside the data."""
    for part in place.path.removeprefix(root).split("/"):
        if part.startswith(".") or (part.startswith("_") and "=" not in part):
            return False
    if place.path.lower().endswith(_SUFFIXES):
        return True
    file = place.file()  # Hive and Athena give their files no suffix.
    start = file.read(0, min(4, file.size)) if file.size else b""
    is_bare = not re.search(r"\.[^/]*$|_\$folder\$$|/$", place.path)
    if is_bare and not start:
        warn(
            f"{place.name} is empty, and is left out. Hive writes such files for parts with no "
            "rows, but a failed copy does too. If it is meant to be empty, delete it."
        )
    # A copy that failed after making room leaves zeros, which reading will refuse.
    return start == b"PAR1" or (is_bare and start == bytes(4))


def _table_folders(path: str, root: str) -> Iterator[str]:
    """The folders that may be the top of a file's table: up to `root`, and on past partitions."""
    while (parent := posixpath.dirname(path)) != path and parent:
        path, name = parent, posixpath.basename(parent)
        if "=" not in name:
            yield path
            if len(path) <= len(root) and name != "data":  # Iceberg has a folder of that name.
                return


def _refuse_versioned(folder: Place) -> None:
    for name, marker in _VERSIONED.items():
        inner = folder.at(posixpath.join(folder.path, marker))
        try:
            is_marked = inner.kind() == "folder"
        except PermissionError:
            continue
        if is_marked and (
            marker != "metadata"
            or any(x.path.endswith(".metadata.json") for x in inner.files_below())
        ):
            raise ValueError(
                f"{folder.name} holds {name} table, whose files can include rows that were deleted "
                "or replaced. Read it with its own library, and pass the result to from_table."
            )
