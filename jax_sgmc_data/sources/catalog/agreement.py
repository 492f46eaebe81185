"""Makes one field mean the same in all the files or groups that are joined, or refuses them."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jax_sgmc_data.sources.catalog.codes import Labels, check_is_no_amount, merged_labels
from jax_sgmc_data.sources.catalog.entries import Codes, Entry, Meaning, Missing, Names
from jax_sgmc_data.sources.choice import exactly
from jax_sgmc_data.sources.columns import Changed, Column
from jax_sgmc_data.sources.legends import Legend, same_units
from jax_sgmc_data.sources.sparse import SparseColumn

_ONE_BY_ONE = "load them one by one, make them agree with a map, and use jsd.concatenate"
# An enum whose numbers go further, such as a set of flags, would have labels for few of them.
_MOST_CODES = 2**12


class Agreement:
    """Takes a field's columns one by one, while their files are open, and then settles them.

    Args:
        raw: Whether stored numbers may pass that are not the values.
    """

    def __init__(self, raw: bool) -> None:
        self._raw = raw
        self._first: dict[Any, tuple[str, Any]] = {}
        self._columns: list[Column] = []
        self._codes: list[Codes | None] = []
        self._is_categorical = False

    def add(self, column: Column, entry: Entry, meaning: Meaning) -> None:
        """Takes one more, whose axes it puts in the order of the first column's."""
        self._compare(entry, meaning)
        if not self._raw:
            column = _only_values(column, meaning)
        for axis, names in meaning.names.items():
            first, known = self._first.setdefault(axis, (entry.label, names))
            order = _order(entry.label, names, first, known, column.spec.shape[axis])
            if order is not None:
                column = _reordered(column, axis, order)
            elif _only_one_is_named(known, names):
                self._first[axis] = entry.label, names
        labels = column.legend.labels
        self._is_categorical |= meaning.codes is not None
        self._codes.append(
            meaning.codes or (None if labels is None else Codes(dict(enumerate(labels))))
        )
        self._columns.append(column)

    def settled(self) -> list[Column]:
        """The columns in one type and with one legend. Codes that would clash are renumbered."""
        columns, labels = self._with_same_labels()
        dtype = common_type([column.spec.dtype for column in columns])
        if dtype is None:
            odd = next(x for x in columns if x.spec.dtype != columns[0].spec.dtype)
            raise ValueError(
                f"{odd.name} holds {odd.spec.dtype}, but {columns[0].name} holds "
                f"{columns[0].spec.dtype}, and no type holds both. Save them in one type."
            )
        axes = range(len(columns[0].spec.shape))
        headings = tuple((x, self._first[x][1].values) for x in axes if x in self._first)
        units = self._first.get("units", ("", ""))[1]
        columns = [x if x.spec.dtype == dtype else _widened(x, dtype) for x in columns]
        for column in columns:
            column.legend = Legend(labels, headings, units, column.legend.is_sparse)
        return columns

    def _with_same_labels(self) -> tuple[list[Column], tuple[Any, ...] | None]:
        columns, is_text = self._columns, self._first["is_text"][1]
        coded = [
            (column, codes) for column, codes in zip(columns, self._codes, strict=True) if codes
        ]
        merged: dict[int, Any] = {}
        clash = next(_clashes(coded, merged), None)
        if clash and (len(coded) < len(columns) or any(codes.is_enum for _, codes in coded)):
            raise ValueError(
                f"{clash} Give them the same labels, or load them one by one and recode."
            )
        if clash or is_text:
            labels = merged_labels(
                [Labels(x.name, codes.labels.values(), codes.ordered) for x, codes in coded]
            )
            if is_text and not (self._raw or self._is_categorical):
                check_is_no_amount(
                    columns[0].name,
                    labels,
                    "store them as a categorical, or pass raw=True to from_hdf5 or from_zarr",
                )
            numbers = {label: number for number, label in enumerate(labels)}
            least = np.int32 if is_text else np.min_scalar_type(-len(labels))
            dtype = least if is_text else np.result_type(least, *(x.spec.dtype for x in columns))
            tables = (
                np.array([*map(numbers.get, codes.labels.values()), -1], dtype)
                for _, codes in coded
            )
            return list(map(_renumbered, columns, tables)), labels
        if (
            coded
            and min(merged, default=0) >= 0
            and max(merged, default=0) < max(_MOST_CODES, len(merged))
        ):
            return columns, tuple(map(merged.get, range(max(merged, default=-1) + 1)))
        return columns, None

    def _compare(self, entry: Entry, meaning: Meaning) -> None:
        label = entry.label
        first, is_text = self._first.setdefault("is_text", (label, entry.is_text))
        if is_text != entry.is_text:
            text, numbers = (first, label) if is_text else (label, first)
            raise ValueError(f"{text} holds text, but {numbers} holds numbers. Save them alike.")
        # Stored numbers that pass are the user's to decode, by one rule for all rows.
        rule = (
            {**meaning.packing, "the fill values": meaning.missing.fills or None}
            if self._raw
            else {}
        )
        first, known = self._first.setdefault("rule", (label, rule))
        for name in sorted({*rule, *known}):
            if rule.get(name) != known.get(name):
                raise ValueError(
                    f"{label} has {name}={rule.get(name)}, but in {first} it is {known.get(name)}, "
                    f"so their numbers mean different things. Use from_xarray, or {_ONE_BY_ONE}."
                )
        if entry.dimensions and all(entry.dimensions):
            first, known = self._first.setdefault("dimensions", (label, list(entry.dimensions)))
            own: list[Any] = list(entry.dimensions)
            if own != known and sorted(own) == sorted(known):
                raise ValueError(
                    f"{label} has the dimensions {own}, but {first} has {known}. Transpose them in "
                    f"xarray, or {_ONE_BY_ONE}."
                )
        if meaning.units:
            first, known = self._first.setdefault("units", (label, meaning.units))
            if not same_units(meaning.units, known):
                raise ValueError(
                    f"{label} has units={meaning.units!r}, but {first} has {known!r}, and nothing "
                    f"here converts them. Leave out that field, or {_ONE_BY_ONE}."
                )


def common_type(dtypes: Sequence[np.dtype]) -> np.dtype | None:
    """The type that the parts of a field get, unless they are of unlike kinds."""
    kinds, dtype = {each.kind for each in dtypes}, np.result_type(*set(dtypes))
    if kinds == {"i", "u"} and dtype.kind != "i":  # No integer type holds both int64 and uint64.
        return None
    return None if "b" in kinds and len(kinds) > 1 else dtype


def _only_values(column: Column, meaning: Meaning) -> Column:
    """Refuses packed numbers now, and any number that stands for no value when it is read."""
    if meaning.packing:
        listed = ", ".join(f"{name}={value}" for name, value in meaning.packing.items())
        raise ValueError(
            f"{column.name} has {listed}, so its stored numbers are not its values. Decode them "
            "with from_xarray, or pass raw=True and convert them in a map."
        )
    if meaning.missing == Missing() or isinstance(column, SparseColumn):
        return column
    column = Changed(column, functools.partial(_check_present, column.name, meaning.missing))
    column.may_refuse = True
    return column


def _check_present(name: str, missing: Missing, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    def refuse(row: int, finding: str) -> None:
        raise ValueError(
            f"{name} has no value in row {row}: {finding}. Leave out such rows with select, or "
            "mask them yourself: from_hdf5 and from_zarr give the stored numbers with raw=True, "
            "and xarray has where()."
        )

    def check(is_missing: np.ndarray, reason: str) -> None:
        if is_missing.any():
            place = np.unravel_index(is_missing.argmax(), is_missing.shape)
            refuse(rows[place[0]], f"it holds {values[place]!s}, which {reason}")

    if missing.rows:
        firsts, lasts = np.array(missing.rows).T
        run = np.searchsorted(firsts, rows, "right") - 1
        for row in rows[(run >= 0) & (rows <= lasts[run])][:1]:
            refuse(row, "it is virtual, and no source without gaps covers all of that row")
    for fill in missing.fills:
        check(values == fill, "is its fill value")
    if missing.unwritten is not None:
        check(values == missing.unwritten, "netCDF stores for what was never written")
    if np.isfinite([missing.low, missing.high]).any():
        is_outside = (values < missing.low) | (values > missing.high)
        check(is_outside, f"lies outside its valid range of {missing.low!s} to {missing.high!s}")
    return values


def _reordered(column: Column, axis: int, order: np.ndarray) -> Column:
    if isinstance(column, SparseColumn):
        new_places = np.append(np.argsort(order), -1).astype(np.int32)
        return column.with_entries(places=_renumbered(column.places, new_places))
    return Changed(column, functools.partial(_in_order, order, axis + 1))


def _widened(column: Column, dtype: np.dtype) -> Column:
    if isinstance(column, SparseColumn):
        return column.with_entries(values=_widened(column.values, dtype))
    widened = Changed(column, functools.partial(_as_type, column.name, dtype), dtype)
    widened.holds_integers |= column.spec.dtype.kind in "iu" and dtype.kind == "f"
    return widened


def _renumbered(column: Column, numbers: np.ndarray) -> Column:
    """It gives `numbers[code]` for each code. The last is for -1, which is missing."""
    return Changed(column, functools.partial(_looked_up, column.name, numbers), numbers.dtype)


def _in_order(order: np.ndarray, axis: int, values: np.ndarray, _: Any) -> np.ndarray:
    return values.take(order, axis)


def _as_type(name: str, dtype: np.dtype, values: np.ndarray, _: Any) -> np.ndarray:
    return exactly(name, values, dtype)


def _looked_up(name: str, numbers: np.ndarray, codes: np.ndarray, _: Any) -> np.ndarray:
    if codes.size and (codes.min() < -1 or codes.max() >= len(numbers) - 1):
        raise ValueError(
            f"{name} is damaged: it has {len(numbers) - 1} categories, but codes from "
            f"{codes.min()} to {codes.max()}. Save it again."
        )
    return numbers[codes]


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
