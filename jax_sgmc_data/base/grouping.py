"""Rows sorted into groups by one id each, for stratified orders and for grouped views."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jax_sgmc_data.base.arguments import known

_PIECE_BYTES = 2**24


class Groups(NamedTuple):
    """Groups in the order of their sorted ids. Within each, the rows keep their order.

    Attributes:
        ids: The id of each group.
        members: The row numbers, group by group, or None if the rows are in that order already.
        bounds: Where each group starts among the members, and then the number of rows.
    """

    ids: np.ndarray
    members: np.ndarray | None
    bounds: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.bounds)

    def rows_of(self, chosen: np.ndarray) -> np.ndarray:
        """The numbers, in rising order, of the rows of the groups with the `chosen` numbers."""
        places = ranges(self.bounds[chosen], self.bounds[chosen + 1] - self.bounds[chosen])
        return np.sort(places if self.members is None else self.members[places])

    def of_each_row(self) -> np.ndarray:
        """The number of each row's group."""
        numbers = np.repeat(np.arange(len(self.ids)), self.sizes)
        if self.members is not None:
            numbers[self.members] = numbers.copy()
        return numbers


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The numbers from each of `starts` on, `counts` of them each, end to end.

    >>> ranges(np.array([5, 0, 2]), np.array([2, 0, 1])).tolist()
    [5, 6, 2]
    """
    numbers = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    numbers += np.arange(len(numbers))
    return numbers


def ranges_in_pieces(
    starts: np.ndarray, counts: np.ndarray, entry_bytes: int
) -> Iterator[np.ndarray]:
    """`ranges`, in pieces of whole runs whose entries take about 16 MiB with their numbers."""
    step = max(1, _PIECE_BYTES // (entry_bytes + 8))
    cuts = np.unique(np.searchsorted(np.cumsum(counts), np.arange(step, counts.sum(), step)))
    return map(ranges, np.split(starts, cuts), np.split(counts, cuts))


class MissingIdError(ValueError, TypeError):
    """A NaN is a wrong value and None is a wrong type, but they mean the same."""


def group_rows(name: str, given: Any, kind: str) -> Groups:
    """The groups of the ids in the argument `name`. Errors call a group a `kind`."""
    ids = known(name, given)
    if ids.ndim != 1 or not ids.size:
        advice = (ids.ndim > 1) * (
            " Flatten a column with ravel(), and turn one-hot labels into numbers with "
            "argmax(axis=1). For ids of several columns, use np.unique(ids, axis=0, "
            "return_inverse=True)[1]."
        )
        raise ValueError(f"{name} must have one entry a row, but have shape {ids.shape}.{advice}")
    # NumPy turns a NaN or a number in a list of strings into text.
    is_list_of_text = isinstance(given, list | tuple) and ids.dtype.kind in "SU"
    as_given = np.array(given, object) if is_list_of_text else ids
    if (row := _first_missing(as_given)) is not None:
        raise MissingIdError(
            f"{name}[{row}] is {ids[row]}, but every row needs a {kind}, or the rows cannot be "
            "sorted. Give those without one a label of their own, or leave them out."
        )
    try:
        members = None if (ids[1:] >= ids[:-1]).all() else np.argsort(ids, kind="stable")
    except TypeError as error:
        raise TypeError(
            f"{name} cannot be sorted: {error}. Use only numbers or only strings, none missing."
        ) from error
    ids = ids if members is None else ids[members]
    bounds = np.concatenate([[0], np.flatnonzero(ids[1:] != ids[:-1]) + 1, [len(ids)]])
    if is_list_of_text and len(set(as_given)) > len(bounds) - 1:
        raise TypeError(
            f"{name} mix types, so that two such as 1 and '1' would become one {kind}. Use only "
            "numbers or only strings."
        )
    return Groups(ids[bounds[:-1]], members, bounds)


def _first_missing(ids: np.ndarray) -> int | None:
    """The first None, or value that does not equal itself: NaN, NaT or pandas's NA."""
    if ids.dtype == object or hasattr(ids.dtype, "na_object"):  # NumPy's strings can have one.
        plain = (bool, np.bool_)
        odd = (x is None or not isinstance(same := x == x, plain) or not same for x in ids)
        return next((row for row, is_missing in enumerate(odd) if is_missing), None)
    if ids.dtype.kind in "biuSU":
        return None
    return next(iter(np.flatnonzero(ids != ids).tolist()), None)
