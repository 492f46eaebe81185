"""The columns of joined groups, each made from one column for each kind that `groups.py` finds."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.padding import length_mask
from jax_sgmc_data.sources.choice import exactly
from jax_sgmc_data.sources.columns import Column, Member, Storage, joint_witness
from jax_sgmc_data.sources.concatenated import places_of_each
from jax_sgmc_data.sources.hdf5.scattered import Extents, SmallDatasets
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.source import FIRST_ROWS_FROM_PYTHON

# Reading more datasets than this through h5py keeps the user waiting.
_FEW_DATASETS = 1000


class JoinedDataset:
    """The datasets of one name in all groups.

    Args:
        groups: The rows of each group.
        parts: What holds the datasets of each kind, end to end.
        kinds: For each kind, the numbers of its groups, and the number of rows stored for each.
        whole: Whether each group stores one row, which stands for all of its rows.

    Attributes:
        kind_of_group: The number of each group's kind.
    """

    def __init__(
        self,
        groups: Extents,
        parts: Sequence[Storage],
        kinds: Sequence[tuple[list[int], list[int]]],
        whole: bool,
    ) -> None:
        self.groups, self.parts, self.whole = groups, parts, whole
        self.decoded_bytes = sum(part.decoded_bytes for part in parts)
        self.kind_of_group = np.zeros(len(groups.starts) - 1, np.int64)
        self._first_rows = np.zeros_like(self.kind_of_group)
        for kind, (numbers, lengths) in enumerate(kinds):
            self.kind_of_group[numbers] = kind
            self._first_rows[numbers] = np.cumsum(lengths) - lengths

    def gather(self, indices: np.ndarray, reading: Reading) -> list[tuple[int, np.ndarray, Any]]:
        """For each kind that is needed: its number, the places of its rows, and those rows."""
        groups, within = self.groups.locate(indices)
        rows = self._first_rows[groups] + (0 if self.whole else within)
        if len(self.parts) == 1:
            return [(0, np.arange(len(rows)), self.parts[0].gather(rows, reading))]
        return [
            (kind, places, self.parts[kind].gather(rows[places], reading))
            for kind, places in places_of_each(self.kind_of_group[groups])
        ]


class JoinedField(Member):
    """A field of all groups, in a type that holds each group's, and padded if they differ.

    Attributes:
        mask: Which entries of a row are real, if it is padded.
        datasets: What it is read from.
    """

    storage: JoinedDataset

    def __init__(
        self, name: str, storage: JoinedDataset, parts: Sequence[Any], pad_to: Any
    ) -> None:
        self.name = f"{parts[0].name} (or {name} of another group)"
        self.length = storage.groups.total
        self.storage, self._parts = storage, parts
        self.labels = parts[0].labels
        self.datasets = [each for part in parts for each in part.datasets]
        if not storage.whole:
            self.chunk_rows = max(part.chunk_rows or 0 for part in parts) or None
        slow = sum(len(x.starts) - 1 for x in self.datasets if isinstance(x, SmallDatasets))
        self._is_slow = slow > _FEW_DATASETS
        self.first_rows = FIRST_ROWS_FROM_PYTHON if self._is_slow else None
        shape = parts[0].spec.shape
        self.mask: Column | None = None
        if size := _padded_size(name, parts, pad_to):
            shape = (size, *shape[1:])
            sizes = np.array([part.spec.shape[0] for part in parts])[storage.kind_of_group]
            self.mask = _Mask(f"the mask of {name}", storage.groups, sizes, size)
        self.spec = jax.ShapeDtypeStruct(shape, np.result_type(*{x.spec.dtype for x in parts}))

    def extract(self, rows: list[tuple[int, np.ndarray, Any]]) -> np.ndarray:
        if len(rows) == 1:
            return self._values(rows[0][0], rows[0][2])
        count = sum(len(places) for _, places, _ in rows)
        result = np.empty((count, *self.spec.shape), self.spec.dtype)
        for kind, places, stored in rows:
            result[places] = self._values(kind, stored)
        return result

    def is_cheap_to_scan(self) -> bool:
        return not self._is_slow and super().is_cheap_to_scan()

    def witness(self) -> Any:
        return joint_witness(list(dict.fromkeys(x for each in self.datasets for x in each.files)))

    def close(self) -> None:
        for file in {file for each in self.datasets for file in each.files}:
            file.close()

    def _values(self, kind: int, stored: Any) -> np.ndarray:
        part = self._parts[kind]
        values = exactly(part.name, part.extract(stored), self.spec.dtype)
        if values.shape[1:] == self.spec.shape:
            return values
        # Beyond the last entry, "clip" repeats it.
        return values.take(np.arange(self.spec.shape[0]), axis=1, mode="clip")


def _padded_size(name: str, parts: Sequence[Column], pad_to: Any) -> int | None:
    """The length to pad a row's first axis to, if any. Refuses rows that padding cannot join."""
    first = parts[0]
    for part in parts:
        own, expected = part.spec.shape, first.spec.shape
        if len(own) != len(expected) or own[1:] != expected[1:]:
            raise ValueError(
                f"{part.name} has rows of shape {own}, but {first.name} has {expected}. Only the "
                "first axis of a row can be padded. Leave the field out with fields=."
            )
    differ = any(part.spec.shape != first.spec.shape for part in parts)
    size = pad_to.get(name) if isinstance(pad_to, Mapping) else pad_to if differ else None
    if not differ and size is None:
        return None
    if not first.spec.shape:
        raise ValueError(f"{first.name} has one number a row, so leave it out of pad_to.")
    shortest, longest = (pick(parts, key=lambda part: part.spec.shape) for pick in (min, max))
    most = longest.spec.shape[0]
    if size is None:
        advice = f"Add {name!r}: {most} to pad_to" if pad_to else f"Pass pad_to={most} or more"
        raise ValueError(
            f"{longest.name} has rows of shape {longest.spec.shape}, but {shortest.name} has "
            f"{shortest.spec.shape}. {advice}, or leave the field out with fields=."
        )
    if most > size:
        raise ValueError(
            f"{longest.name} has rows of length {most}, but pad_to is {size}. Raise pad_to, or "
            "leave the longer groups out of join."
        )
    if not shortest.spec.shape[0]:
        raise ValueError(
            f"{shortest.name} has rows of length 0, so there is no entry to pad them with. Leave "
            "its group out of join."
        )
    return size


class _Mask(Column):
    """Which entries of a padded row are real, given how many are in each group."""

    def __init__(self, name: str, groups: Extents, sizes: np.ndarray, size: int) -> None:
        self.name, self.length = name, groups.total
        self.spec = jax.ShapeDtypeStruct((size,), bool)
        self._groups, self._sizes = groups, sizes

    def witness(self) -> Any:
        return self._groups.starts

    def take(self, indices: np.ndarray) -> np.ndarray:
        return length_mask(self._sizes[self._groups.locate(indices)[0]], self.spec.shape[0])


class GroupNumbers(Column):
    """The number of each row's group. Its labels are the groups' names."""

    def __init__(self, groups: Extents, labels: tuple[str, ...]) -> None:
        self.name, self.length = "field 'group'", groups.total
        self.spec = jax.ShapeDtypeStruct((), np.int32)
        self.labels = labels
        self._groups = groups

    def witness(self) -> Any:
        return self._groups.starts

    def take(self, indices: np.ndarray) -> np.ndarray:
        return self._groups.locate(indices)[0].astype(np.int32)
