"""Text and categories as codes, which mean the same in every file, whatever its format."""

import graphlib
import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_sgmc_data.sources.arrays import ArrayColumn
from jax_sgmc_data.sources.columns import Column


class Labels(NamedTuple):
    """The labels that one file has for a field. `name` is for errors."""

    name: str
    values: Collection[Any]
    ordered: bool = False


class Coded(NamedTuple):
    """One file's field, as `codes` into its own `labels`. A negative code is a missing value."""

    name: str
    labels: list[Any]
    codes: np.ndarray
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


def coded_text(name: str, values: np.ndarray) -> Coded:
    """Numbers the distinct strings of an array. Anything else in it counts as missing."""
    numbers: dict[str, int] = {}
    codes = [
        numbers.setdefault(text, len(numbers)) if isinstance(text, str) else -1
        for text in as_labels(values)
    ]
    return Coded(name, list(numbers), np.array(codes, np.int32).reshape(values.shape))


def code_columns(parts: Sequence[Coded], if_missing: str) -> list[Column]:
    """One field of several files, renumbered together. `if_missing` is the advice for a null."""
    labels = merged_labels([Labels(part.name, part.labels, part.ordered) for part in parts])
    numbers = {label: number for number, label in enumerate(labels)}
    columns: list[Column] = []
    for name, own, codes, _ in parts:
        if len(missing := np.argwhere(codes < 0)):
            raise ValueError(
                f"{name} has {len(missing)} missing value(s), the first in row {missing[0, 0]}. "
                f"{if_missing}"
            )
        if codes.max(initial=-1) >= len(own):
            raise ValueError(
                f"{name} is damaged: it has the code {codes.max()}, but only {len(own)} "
                "categories. Save it again."
            )
        columns.append(ArrayColumn(name, np.array([numbers[x] for x in own], np.int32)[codes]))
        columns[-1].labels = labels
    return columns
