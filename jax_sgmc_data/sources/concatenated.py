"""Tables end to end."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree, row_bytes
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.source import CHEAP_BYTES, Derived, Table


def sorting(labels: np.ndarray) -> np.ndarray:
    """The places that sort integers below 2**31, with equal ones in their order."""
    low = labels.min()
    if labels.max() - low < 2**16:  # NumPy sorts 16-bit numbers by radix, several times as fast.
        return np.argsort((labels - low).astype(np.uint16), kind="stable")
    keys = labels.astype(np.int64)
    keys <<= 32
    keys += np.arange(len(keys), dtype=np.uint32)
    keys.sort()
    keys &= 2**32 - 1
    return keys


def sort_into_groups(labels: np.ndarray) -> tuple[np.ndarray | None, list[tuple[int, slice]]]:
    """The places that sort `labels`, or None if they are sorted, and each label with its part."""
    if not len(labels):
        return None, []
    places = None if (labels[1:] >= labels[:-1]).all() else sorting(labels)
    labels = labels if places is None else labels[places]
    edges = [0, *(np.flatnonzero(labels[1:] != labels[:-1]) + 1).tolist(), len(labels)]
    distinct = labels[edges[:-1]].tolist()
    return places, list(zip(distinct, map(slice, edges, edges[1:]), strict=True))


def places_of_each(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct label, in ascending order, with the places at which it stands."""
    places, groups = sort_into_groups(labels)
    places = np.arange(len(labels)) if places is None else places
    return ((label, places[part]) for label, part in groups)


class LocalLabels(tuple[str, ...]):
    """Labels that name things within some `files`. In other files, the same names are other things.

    An HDF5 file's `episode_0` is one of these, where a label such as "cat" is not.
    """

    files: tuple[str, ...] = ()


def joint_categories(parts: Sequence[Table], recoded: bool = False) -> dict[str, tuple[Any, ...]]:
    """The labels of tables that are joined. Refuses those in which a code would mean two things.

    If the parts have maps of their own, these may have `recoded` such a field to make them agree.
    It then merely has no labels.
    """
    found: dict[str, tuple[Any, ...]] = {}
    unknown = set()
    for number, part in enumerate(parts):
        for name, labels in part.categories.items():
            known = found.setdefault(name, labels)
            merged = _merged(known, labels)
            if merged is not None:
                found[name] = merged
            elif recoded:
                unknown.add(name)
            else:
                raise ValueError(
                    f"field {name!r} has the categories {_shown(labels)} in part {number}, "
                    f"but {_shown(known)} in an earlier one, so one code could stand for two "
                    "labels. Pass all the files or rows to one constructor, which numbers them "
                    "together, and take the parts from that."
                )
    return {name: found[name] for name in parts[0].categories if name not in unknown}


def _check_same_order(parts: Sequence[Table]) -> None:
    """Refuses tables in which one named column, such as a gene, stands at different places."""
    first: dict[str, tuple[Any, ...]] = {}
    for number, part in enumerate(parts):
        for name, headings in part.headings.items():
            known = first.setdefault(name, headings)
            if headings != known and set(headings) == set(known):
                raise ValueError(
                    f"field {name!r} has the columns {list(headings)!r:.200} in part {number}, but "
                    f"{list(known)!r:.200} in an earlier one. Pass all the files to one "
                    "constructor, which lines them up."
                )


def _merged(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """The labels of both, if they differ only in codes that one of them does not use."""
    if isinstance(first, LocalLabels) and isinstance(second, LocalLabels):
        return first if (first, first.files) == (second, second.files) else None
    if first == second:
        return first
    pairs = list(itertools.zip_longest(first, second))
    merged = tuple(b if a is None else a for a, b in pairs)
    used = [label for label in merged if label is not None]
    agree = all(a is None or b is None or a == b for a, b in pairs)
    return merged if agree and len(set(used)) == len(used) else None


def _shown(labels: tuple[Any, ...]) -> str:
    files = f" of {', '.join(labels.files):.200}" if isinstance(labels, LocalLabels) else ""
    return f"{list(labels)!r:.200}{files}"


class Concatenated(Derived):
    """The rows of tables with equal specs, one after another."""

    def __init__(
        self, parts: Sequence[Table], fingerprint: str | None = None, recoded: bool = False
    ) -> None:
        super().__init__(parts, fingerprint)
        self.spec = parts[0].spec
        recoded = recoded or self.is_mapped
        self.categories = joint_categories(parts, recoded)
        if not recoded:
            _check_same_order(parts)
        # Joined parts are taken apart, so that joining in a loop does not nest ever deeper.
        self.parts, lengths = [], [np.zeros(1, np.int64)]
        for part in parts:
            if isinstance(part, Concatenated):
                self.parts += part.parts
                lengths.append(part.lengths)
            else:
                self.parts.append(part)
                lengths.append(np.array([len(part)]))
        self._starts: np.ndarray = np.cumsum(np.concatenate(lengths))
        self._fingerprint = fingerprint or self.fingerprint_of(parts)

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def lengths(self) -> np.ndarray:
        """The number of rows in each of `parts`."""
        return np.diff(self._starts)

    def read_as(self, indices: np.ndarray, spec: PyTree, reading: Reading) -> PyTree:
        rows = jax.tree.map(lambda x: np.empty((len(indices), *x.shape), x.dtype), spec)
        fields = jax.tree.leaves(rows)
        for part, places in places_of_each(np.searchsorted(self._starts, indices, "right") - 1):
            local = indices[places] - self._starts[part]
            found = self.parts[part].read_as(
                local, spec, reading.with_seeds(reading.seeds and reading.seeds.of(places))
            )
            for field, values in zip(fields, jax.tree.leaves(found), strict=True):
                field[places] = values
        return rows

    def chunk_of(self, indices: np.ndarray) -> np.ndarray:
        chunks = np.empty_like(indices)
        for part, places in places_of_each(np.searchsorted(self._starts, indices, "right") - 1):
            start, length = self._starts[part], len(self.parts[part])
            own = self.parts[part].chunk_of(indices[places] - start)
            # A view of a longer table may have more chunks than rows, which then share a number.
            chunks[places] = start + own % length
        return chunks

    def gaps(self) -> np.ndarray:
        starts = zip(self._starts, self.parts, strict=False)
        return np.concatenate([start + part.gaps() for start, part in starts])

    def spans(self) -> list[np.ndarray]:
        found = [part.spans() for part in self.parts]
        joined = [np.zeros((len(self), 2), np.int64) for _ in range(max(map(len, found)))]
        end = 0  # The parts' series lie end to end.
        for start, own in zip(self._starts, found, strict=False):
            for whole, spans in zip(joined, own, strict=False):
                whole[start : start + len(spans)] = spans + end
            end += max((spans.max(initial=0) for spans in own), default=0)
        return joined

    def check_fits(self, spec: PyTree) -> None:
        pairs = zip(jax.tree.leaves(self.spec), jax.tree.leaves(spec), strict=True)
        narrowed = [stored for stored, wanted in pairs if stored.dtype != wanted.dtype]
        if len(self) * row_bytes(narrowed) <= CHEAP_BYTES:
            for part in self.parts:
                part.check_fits(spec)
