"""Text and categories as codes, which mean the same in every file, whatever its format."""

import graphlib
import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_sgmc_data.sources.arrays import ArrayColumn
from jax_sgmc_data.sources.columns import Column
from jax_sgmc_data.sources.legends import Legend

# A number as people write one, such as 1.234,5 or (12) or 3 %, and one that any reader parses.
_WRITTEN_NUMBER = re.compile(r"[-+\u2212($\u20ac\xa3\s.]*\d[\d.,'\s]*([eE][-+]?\d+)?[-)%\u20ac\s]*")
_PLAIN_NUMBER = re.compile(r"[-+]?[0-9]+\.?[0-9]*([eE][-+]?[0-9]+)?")
_GROUPED_BY_COMMAS = re.compile(r"\D*\d{1,3}(,\d{3})*(\.\d*)?\D*")
_WORD_FOR_NULL = re.compile(r"\W*(n\W?a|nan|null|none|missing|unknown)?\W*", re.IGNORECASE)


class Labels(NamedTuple):
    """The labels that one file has for a field. `name` is for errors."""

    name: str
    values: Collection[Any]
    ordered: bool = False


def merged_labels(parts: Sequence[Labels]) -> tuple[Any, ...]:
    """All labels: sorted, or in the one order that agrees with every ordered part.

    >>> merged_labels([Labels("a", ["mid", "high"], True), Labels("b", ["low", "mid"], True)])
    ('low', 'mid', 'high')
    """
    labels = {label for part in parts for label in part.values}
    orders = [dict.fromkeys(part.values) for part in parts if part.ordered]
    if not any(orders):
        return tuple(sorted(labels, key=lambda label: (isinstance(label, str), label)))
    neighbours = {pair for order in orders for pair in itertools.pairwise(order)}
    sorter: graphlib.TopologicalSorter[Any] = graphlib.TopologicalSorter(dict.fromkeys(labels, ()))
    for lower, higher in neighbours:
        sorter.add(higher, lower)
    try:
        merged = tuple(sorter.static_order())
        # If no part ranks two neighbours, they could as well change places.
        disputed = next((x for x in itertools.pairwise(merged) if x not in neighbours), None)
    except graphlib.CycleError as error:
        disputed = error.args[1]
    if disputed is None:
        return merged
    owners = {tuple(x.values): x.name for x in parts if not set(disputed).isdisjoint(x.values)}
    found = "; ".join(f"{name} has {list(own)!r:.200}" for own, name in list(owners.items())[:5])
    raise ValueError(
        f"the parts of an ordered categorical do not agree on one order: {found}. Save them all "
        "with the same categories, or without order."
    )


def as_labels(values: np.ndarray) -> list[Any]:
    """The entries of an array as Python's values, with bytes as text."""
    entries = np.ravel(values).tolist()
    return [x.decode(errors="backslashreplace") if isinstance(x, bytes) else x for x in entries]


def text_column(name: str, values: np.ndarray, advice: str) -> Column:
    """The codes of an array of text. Anything else in it is missing, and refused with `advice`."""
    numbers: dict[str, int] = {}
    texts = as_labels(values)
    found = [numbers.setdefault(x, len(numbers)) if isinstance(x, str) else -1 for x in texts]
    codes = np.array(found, np.int32).reshape(values.shape)
    check_none_missing(name, codes < 0, advice)
    column = ArrayColumn(name, codes)
    column.legend = Legend(tuple(numbers))
    return column


def misreading(labels: Sequence[str], counts: Any = 0) -> tuple[list[str], str, str] | None:
    """For text that is mostly numbers: some odd labels, and the option that would read it.

    That may be most of its labels or, if the `counts` of those are known, most of its rows.
    """
    is_number = np.array([bool(_WRITTEN_NUMBER.fullmatch(label)) for label in labels], bool)
    is_word = ~is_number & np.array([not _WORD_FOR_NULL.fullmatch(x) for x in labels], bool)
    if is_number.sum() <= is_word.sum() and np.sum(counts * is_number) <= np.sum(counts) / 2:
        return None
    odd = [label for label in labels if not _PLAIN_NUMBER.fullmatch(label)]
    if with_commas := [label for label in odd if "," in label]:
        is_grouped = all(map(_GROUPED_BY_COMMAS.fullmatch, with_commas))
        return with_commas[:3], "thousands" if is_grouped else "decimal", ","
    words = [label for label in odd if not _WRITTEN_NUMBER.fullmatch(label)]
    return (words[:3], "na_values", words[0]) if words else (odd[:3], "dtype", "float")


def check_is_no_amount(name: str, labels: Sequence[str], remedy: str) -> None:
    """Refuses stored text that is mostly numbers. If it has nothing but digits, those are ids."""
    if not all(map(str.isdecimal, labels)) and (doubt := misreading(labels)):
        raise ValueError(
            f"{name} holds text, but it looks like numbers, whose codes would pass for amounts: "
            f"{doubt[0] or list(labels[:3])}. Save it as numbers. If those are labels, {remedy}."
        )


def check_none_missing(name: str, is_missing: np.ndarray, advice: str) -> None:
    if len(places := np.argwhere(is_missing)):
        raise ValueError(
            f"{name} has {len(places)} missing value(s), the first in row {places[0, 0]}. {advice}"
        )
