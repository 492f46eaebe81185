"""Makes one field mean the same in all the files or groups that are joined, or refuses them."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_sgmc_data.sources.codes import Labels, merged_labels
from jax_sgmc_data.sources.hdf5 import meaning
from jax_sgmc_data.sources.hdf5.catalog import Entry
from jax_sgmc_data.sources.hdf5.conventions import text
from jax_sgmc_data.sources.hdf5.fields import Field, SparseField
from jax_sgmc_data.sources.hdf5.meaning import Codes, Names

_ONE_BY_ONE = "load them one by one, make them agree with a map, and use jsd.concatenate"
# An enum whose numbers go further, such as a set of flags, would have labels for few of them.
_MOST_CODES = 2**12
_UNIT_SYMBOLS = {"meter": "m", "metre": "m", "second": "s", "kelvin": "K", "percent": "%"}


class Agreement:
    """Takes a field's columns one by one, while their files are open, and then `settle`s them.

    Attributes:
        warnings: Differences that may be harmless.
    """

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._first: dict[Any, tuple[str, Any]] = {}
        self._columns: list[tuple[Any, Codes | None]] = []
        self._categorical = False

    def add(self, column: Field | SparseField, entry: Entry) -> None:
        """Puts the column's axes in the order of the first column's."""
        self._columns.append((column, meaning.codes(entry)))
        self._categorical = entry.categorical
        self._compare_encoding(column.name, entry)
        row_axes = [axis for axis in range(len(entry.shape)) if axis != entry.axis]
        for place, axis in enumerate(row_axes):
            if names := meaning.names(entry, axis):
                first, known = self._first.setdefault(place, (column.name, names))
                order = _order(column.name, names, first, known, entry.shape[axis])
                if order is not None:
                    column.reorder(place, order)
                elif _only_one_is_named(known, names):
                    self._first[place] = column.name, names

    def settle(self) -> None:
        """Gives all the columns the same labels, with other codes if their own would clash."""
        _, names = self._first.get(0, ("", None))
        for column, _ in self._columns if names and names.binding else ():
            column.headings = names.values
        coded = [(column, codes) for column, codes in self._columns if codes]
        if not coded:
            return
        merged: dict[int, Any] = {}
        clash = next(_clashes(coded, merged), None)
        if clash and (len(coded) < len(self._columns) or any(x.is_enum for _, x in coded)):
            raise ValueError(f"{clash} Give them the same labels, or {_ONE_BY_ONE}.")
        labels: tuple[Any, ...] | None = None
        if clash or self._categorical:
            labels = merged_labels([Labels(c.name, x.labels.values(), x.ordered) for c, x in coded])
            numbers = {label: number for number, label in enumerate(labels)}
            for column, codes in coded:
                column.renumber(np.array([numbers[x] for x in codes.labels.values()], np.int32))
        elif min(merged, default=0) >= 0 and max(merged, default=0) < max(_MOST_CODES, len(merged)):
            labels = tuple(map(merged.get, range(max(merged, default=-1) + 1)))
        for column, _ in self._columns:
            column.labels = labels
        if not any(codes.is_enum for _, codes in coded):
            stored = [column.spec.dtype for column, _ in coded]
            widest = np.result_type(*stored, np.min_scalar_type(-len(labels or ()) or -1))
            for column, _ in coded:
                column.widen(np.dtype(np.int32) if self._categorical else widest)

    def _compare_encoding(self, label: str, entry: Entry) -> None:
        encoding = meaning.encoding(entry)
        first, known = self._first.setdefault("encoding", (label, encoding))
        for name in sorted({*encoding, *known}):
            if encoding.get(name) != known.get(name):
                raise ValueError(
                    f"{label} has {name}={encoding.get(name)}, but in {_place(first, label)} it is "
                    f"{known.get(name)}, so their numbers mean different things. Decode them with "
                    f"from_xarray if they are netCDF, or {_ONE_BY_ONE}."
                )
        if dimensions := meaning.dimensions(entry):
            first, expected = self._first.setdefault("dimensions", (label, dimensions))
            if dimensions != expected and sorted(dimensions) == sorted(expected):
                raise ValueError(
                    f"{label} has the dimensions {dimensions}, but {first} has {expected}. Line "
                    f"them up with from_xarray, or {_ONE_BY_ONE}."
                )
        if units := text(entry.dataset, "units"):
            first, others = self._first.setdefault("units", (label, units))
            if spelled_alike(units) != spelled_alike(others) and not self.warnings:
                self.warnings.append(
                    f"{label} has units={units!r}, but {first} has {others!r}, and from_hdf5 "
                    f"converts nothing. Unless they are the same, {_ONE_BY_ONE}."
                )


def _place(first: str, label: str) -> str:
    """`first` without the dataset's path, if `label` has just said that."""
    return first.removesuffix(label[label.rfind(":/") :])


def spelled_alike(units: str) -> list[str]:
    """Takes out the commonest differences between two ways to write one unit or date."""
    units = re.sub(r"[ T]00:00(:00(\.0*)?)?( ?(Z|UTC))?$", "", units.strip())
    words = [word.lower().removesuffix("s") if len(word) > 3 else word for word in units.split()]
    return [_UNIT_SYMBOLS.get(word, word) for word in words]


def _only_one_is_named(plain: Names, named: Names) -> bool:
    """Whether `plain` is 0, 1, 2, as pandas and anndata call unnamed columns, but not `named`."""
    counts_up = all(str(name) == str(i) for i, name in enumerate(plain.values))
    return plain.binding and counts_up and not any(str(name).isdigit() for name in named.values)


def _order(label: str, names: Names, first: str, known: Names, size: int) -> np.ndarray | None:
    """The place in `names` of each of the `known` names, if they have to move."""
    if names.values == known.values:
        return None
    places = {name: place for place, name in enumerate(names.values)}
    same_names = places.keys() == set(known.values)
    if same_names and len(places) == len(known.values) == size:
        return np.array([places[name] for name in known.values])
    unnamed = _only_one_is_named(names, known) or _only_one_is_named(known, names)
    if unnamed or not (names.binding and known.binding):
        return None
    lacking = [name for name in known.values if name not in places]
    extra = sorted(places.keys() - set(known.values), key=places.__getitem__)
    difference = f"it has {extra!r:.200} and lacks {lacking!r:.200}"
    if same_names:
        difference = "they come in another order, and some names repeat"
    raise ValueError(
        f"{label} has other columns than {first}: {difference}. Save them with the same columns. "
        "If only the names differ, load them one by one, and use jsd.concatenate."
    )


def _clashes(coded: list[tuple[Any, Codes]], merged: dict[int, Any]) -> Iterator[str]:
    """Gathers all labels in `merged`, and describes each that contradicts an earlier column."""
    owners: dict[Any, tuple[int, str]] = {}
    for column, codes in coded:
        for code, label in codes.labels.items():
            other = merged.setdefault(code, label)
            owners.setdefault(label, (code, column.name))
            if other != label or owners[label][0] != code:
                known, first = owners[other]
                yield (
                    f"{column.name} has the code {code} for {label!r}, but {first} has {known} for "
                    f"{other!r}."
                )
