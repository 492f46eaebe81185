"""The columns of joined groups, each made from one column for each kind that `groups.py` finds."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_sgmc_data.base.padding import length_mask
from jax_sgmc_data.sources.columns import Column, Member, Storage, joint_witness
from jax_sgmc_data.sources.concatenated import places_of_each
from jax_sgmc_data.sources.files import File
from jax_sgmc_data.sources.hdf5.scattered import Extents, SmallDatasets
from jax_sgmc_data.sources.legends import Legend
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.source import FIRST_ROWS_FROM_PYTHON

# Reading more datasets than this through h5py keeps the user waiting.
_FEW_DATASETS = 1000


class _Rows(NamedTuple):
    """The rows of one kind in a read: their places in it, and their numbers in the kind."""

    kind: int
    places: np.ndarray
    numbers: np.ndarray
    stored: dict[Storage, Any]


class JoinedDataset:
    """The datasets of one name in all groups.

    Args:
        groups: The rows of each group.
        parts: For each kind, a column for each field, with the rows of its datasets end to end.
        kinds: For each kind, the numbers of its groups, and the number of rows stored for each.
        whole: Whether each group stores one row, which stands for all of its rows.

    Attributes:
        kind_of_group: The number of each group's kind.
    """

    def __init__(
        self,
        groups: Extents,
        parts: Sequence[Sequence[Column]],
        kinds: Sequence[tuple[list[int], list[int]]],
        whole: bool,
    ) -> None:
        self.groups, self.parts, self.whole = groups, parts, whole
        self.storages = [
            list(dict.fromkeys(x for c in part for x in c.storages())) for part in parts
        ]
        self.decoded_bytes = sum(x.decoded_bytes for each in self.storages for x in each)
        self.kind_of_group = np.zeros(len(groups.starts) - 1, np.int64)
        self._first_rows = np.zeros_like(self.kind_of_group)
        for kind, (numbers, lengths) in enumerate(kinds):
            self.kind_of_group[numbers] = kind
            self._first_rows[numbers] = np.cumsum(lengths) - lengths

    def gather(self, indices: np.ndarray, reading: Reading) -> list[_Rows]:
        groups, within = self.groups.locate(indices)
        rows = self._first_rows[groups] + (0 if self.whole else within)
        needed = [(0, np.arange(len(rows)))]
        if len(self.parts) > 1:
            needed = list(places_of_each(self.kind_of_group[groups]))
        found = []
        for kind, places in needed:
            own = rows[places]
            stored = {each: each.gather(own, reading) for each in self.storages[kind]}
            found.append(_Rows(kind, places, own, stored))
        return found


class JoinedField(Member):
    """A field of all groups, padded if they differ.

    Attributes:
        mask: Which entries of a row are real, if it is padded.
    """

    storage: JoinedDataset

    def __init__(
        self, name: str, storage: JoinedDataset, parts: Sequence[Any], pad_to: Any
    ) -> None:
        self.name = f"{parts[0].name} (or {name} of another group)"
        self.length = storage.groups.total
        self.storage, self._parts = storage, parts
        self.legend, self.read_by = parts[0].legend, parts[0].read_by
        self.may_refuse = any(part.may_refuse for part in parts)
        self.holds_integers = any(part.holds_integers for part in parts)
        if not storage.whole:
            self.chunk_rows = max(part.chunk_rows or 0 for part in parts) or None
        stored = (x for each in storage.storages for x in each)
        slow = sum(len(x.starts) - 1 for x in stored if isinstance(x, SmallDatasets))
        self._is_slow = slow > _FEW_DATASETS
        self.first_rows = FIRST_ROWS_FROM_PYTHON if self._is_slow else None
        shape = parts[0].spec.shape
        self.mask: Column | None = None
        if size := _padded_size(name, parts, pad_to):
            shape = (size, *shape[1:])
            sizes = np.array([part.spec.shape[0] for part in parts])[storage.kind_of_group]
            self.mask = _Mask(f"the mask of {name}", storage.groups, sizes, size)
        self.spec = jax.ShapeDtypeStruct(shape, parts[0].spec.dtype)

    def extract(self, rows: list[_Rows]) -> np.ndarray:
        if len(rows) == 1:
            return self._values(rows[0])
        result = np.empty((sum(len(x.places) for x in rows), *self.spec.shape), self.spec.dtype)
        for each in rows:
            result[each.places] = self._values(each)
        return result

    def is_cheap_to_scan(self) -> bool:
        return not self._is_slow and super().is_cheap_to_scan()

    def files(self) -> list[File]:
        return list(dict.fromkeys(file for part in self._parts for file in part.files()))

    def witness(self) -> Any:
        return joint_witness(self.files() or self._parts)

    def close(self) -> None:
        for file in self.files():
            file.close()

    def _values(self, rows: _Rows) -> np.ndarray:
        values = self._parts[rows.kind].take_from(rows.stored, rows.numbers)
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
        self.legend = Legend(labels)
        self._groups = groups

    def witness(self) -> Any:
        return self._groups.starts

    def take(self, indices: np.ndarray) -> np.ndarray:
        return self._groups.locate(indices)[0].astype(np.int32)
