"""The labels and codes of Arrow's text and categoricals."""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from jax_sgmc_data.sources.arrow import to_numbers
from jax_sgmc_data.sources.catalog.codes import Labels, merged_labels

# A number as people write one, such as 1.234,5 or (12) or 3 %, and one that any reader parses.
_WRITTEN_NUMBER = re.compile(r"[-+\u2212($\u20ac\xa3\s.]*\d[\d.,'\s]*([eE][-+]?\d+)?[-)%\u20ac\s]*")
_PLAIN_NUMBER = re.compile(r"[-+]?[0-9]+\.?[0-9]*([eE][-+]?[0-9]+)?")
_GROUPED_BY_COMMAS = re.compile(r"\D*\d{1,3}(,\d{3})*(\.\d*)?\D*")


class LabelFinder:
    """Collects the labels of the column `name` from Arrow arrays, on any number of threads.

    `orders` are the lists of labels that schemas state.
    """

    def __init__(self, name: str, orders: frozenset[tuple[str, ...]]) -> None:
        self._name = name
        self._labels: set[Any] = set()
        self._orders: set[tuple[Any, ...]] = set(orders)
        self._latest: Any = None

    def add(self, values: Any) -> None:
        import pyarrow as pa

        if not pa.types.is_dictionary(values.type):
            if len(values):
                self._labels.update(_as_python(self._name, values.unique()))
            return
        # The pieces of a categorical each bring all its categories.
        seen = values.type, values.dictionary
        if seen != self._latest:
            self._latest = seen
            labels = _as_python(self._name, values.dictionary.drop_null())
            if values.type.ordered:
                self._orders.add(tuple(labels))
            else:
                self._labels.update(labels)

    def labels(self) -> tuple[Any, ...]:
        ordered = [Labels(self._name, order, ordered=True) for order in self._orders]
        return merged_labels([*ordered, Labels(self._name, self._labels)])


def misreading(labels: Sequence[str], counts: np.ndarray) -> tuple[list[str], str, str] | None:
    """For text that is mostly numbers: some odd labels, and the option that would read it."""
    is_number = np.array([bool(_WRITTEN_NUMBER.fullmatch(label)) for label in labels], bool)
    if 2 * counts[is_number].sum() <= counts.sum():
        return None
    odd = [label for label in labels if not _PLAIN_NUMBER.fullmatch(label)]
    if with_commas := [label for label in odd if "," in label]:
        is_grouped = all(map(_GROUPED_BY_COMMAS.fullmatch, with_commas))
        return with_commas[:3], "thousands" if is_grouped else "decimal", ","
    words = [label for label in odd if not _WRITTEN_NUMBER.fullmatch(label)]
    return (words[:3], "na_values", words[0]) if words else (odd[:3], "dtype", "float")


def to_codes(name: str, values: Any, codes: Mapping[Any, int]) -> np.ndarray:
    """The code of each value in an Arrow array of text or categories, without nulls."""
    import pyarrow as pa

    if not pa.types.is_dictionary(values.type):
        values = values.dictionary_encode()
    places = to_numbers(values.indices)
    used = np.zeros(len(values.dictionary), bool)
    used[places] = True
    lookup = np.zeros(len(used), np.int32)
    lookup[used] = [codes[label] for label in _as_python(name, values.dictionary.filter(used))]
    return lookup[places]


def _as_python(name: str, labels: Any) -> list[Hashable]:
    try:
        return [_hashable(label) for label in labels.to_pylist()]
    except UnicodeDecodeError:
        raise ValueError(
            f"{name} holds bytes that are not text, which JAX cannot. Leave it out with fields=."
        ) from None


def _hashable(label: Any) -> Hashable:
    if isinstance(label, bytes):
        return label.decode()
    # Such as the intervals of pandas.cut, which Arrow holds as structs.
    return tuple(label.values()) if isinstance(label, dict) else label
