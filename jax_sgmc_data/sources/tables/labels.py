"""The labels and codes of Arrow's text and categoricals."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from jax_sgmc_data.sources.arrow import to_numbers
from jax_sgmc_data.sources.catalog.codes import Labels, merged_labels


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
