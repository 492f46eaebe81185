"""Tables end to end."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree, row_bytes
from jax_sgmc_data.sources.legends import Legends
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


class Concatenated(Derived):
    """The rows of tables with equal specs, one after another. The caller joins their `legends`."""

    def __init__(
        self, parts: Sequence[Table], fingerprint: str | None = None, legends: Legends | None = None
    ) -> None:
        super().__init__(parts, fingerprint)
        self.spec, self.legends = parts[0].spec, legends or {}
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
        if len(self) * row_bytes(narrowed or spec) <= CHEAP_BYTES:
            for part in self.parts:
                part.check_fits(spec)
