"""Rows that are runs of other rows: windows, buffered segments and whole groups.

All three are one mechanism. The rows of a table, here called elements, are stored once, group after
group. `Cuts` says which elements each new row holds, in NumPy on the host and JAX on the device.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.base.fields import PyTree, narrow_all, spec_of, stacked_spec
from jax_sgmc_data.base.frozen import Frozen
from jax_sgmc_data.orders.schedule import ROW_LIMIT
from jax_sgmc_data.orders.words import namespace
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.source import Derived, Table


class Segment(NamedTuple):
    """Consecutive rows of one group, padded to a fixed length.

    Attributes:
        rows: The fields, with one more leading axis. Padding repeats the group's nearest real row.
        mask: True for the real rows.
        core: True for the rows that count. The other real rows are only context.
    """

    rows: Any
    mask: Any
    core: Any


class Form(NamedTuple):
    """How each group is cut.

    Attributes:
        length: The elements in a row, its buffers included.
        stride: How far each row starts after the last, or None for one row a group.
        buffer: The elements of context on each side.
        padded: Whether a row may reach outside its group, and so is a `Segment`.
    """

    length: int
    stride: int | None
    buffer: int = 0
    padded: bool = False

    def counts(self, sizes: np.ndarray) -> np.ndarray:
        """How many rows groups of these `sizes` give."""
        if self.stride is None:
            return np.ones_like(sizes)
        shortest = 1 if self.padded else self.length
        return np.maximum((sizes - shortest) // self.stride + 1, 0)


class Cuts(Frozen):
    """Where rows start and end. It holds at most two numbers a group, and none a row.

    Attributes:
        bounds: The first element of each group, and then the number of elements.
        firsts: The number of each group's first row, or None if each group is one row.
    """

    _dynamic = ("bounds", "firsts")

    def __init__(self, form: Form, bounds: np.ndarray) -> None:
        counts = form.counts(np.diff(bounds))
        self.form = form
        self.bounds = bounds
        self.firsts = None if form.stride is None else np.cumsum(counts) - counts
        self.row_count = int(counts.sum())

    @classmethod
    def joined(cls, parts: Sequence["Cuts"]) -> "Cuts":
        """The cuts of one form, over the elements of all the `parts` end to end."""
        sizes = np.concatenate([np.diff(part.bounds) for part in parts])
        return cls(parts[0].form, np.append(0, np.cumsum(sizes)))

    def take(self, row: Any, elements_at: Any) -> PyTree:
        """Some rows, given a function that gives the elements at an array of their numbers."""
        form, xp = self.form, namespace(row, self.bounds)
        low, high, start = self._bounds_of(row)
        offsets = xp.arange(form.length, dtype=start.dtype).reshape((1,) * row.ndim + (-1,))
        places = start - form.buffer + offsets
        if not form.padded:
            return elements_at(places)
        mask = (places >= low) & (places < high)
        # Not from `offsets`: a constant mask keeps XLA from vectorizing the step that it joins.
        stop = xp.minimum(start + (form.length - 2 * form.buffer), high)
        core = (places >= start) & (places < stop)
        return Segment(elements_at(xp.clip(places, low, high - 1)), mask, core)

    def ends(self, row: np.ndarray) -> np.ndarray:
        """The first and the last real element of some rows, on a new last axis."""
        low, high, start = self._bounds_of(row)
        return np.clip(start - self.form.buffer + [0, self.form.length - 1], low, high - 1)

    def _bounds_of(self, row: Any) -> tuple[Any, Any, Any]:
        """Where each row's group starts and ends, and where its core starts, on a new last axis."""
        group = self._group_of(row)
        low, high = self.bounds[group][..., None], self.bounds[group + 1][..., None]
        if self.firsts is None:
            return low, high, low
        return low, high, low + (row - self.firsts[group])[..., None] * self.form.stride

    def _group_of(self, row: Any) -> Any:
        if self.firsts is None:
            return row
        if len(self.firsts) == 1:
            return np.zeros((1,) * row.ndim, np.int32)
        if isinstance(row, np.ndarray):
            return np.searchsorted(self.firsts, row, "right") - 1
        return jnp.searchsorted(self.firsts, row, "right", method="scan_unrolled") - 1


class Segmented(Derived):
    """The rows that `cuts` makes of the elements in `base`."""

    def __init__(self, base: Table, cuts: Cuts, fingerprint: str) -> None:
        super().__init__([base], fingerprint)
        self.cuts = cuts
        form = cuts.form
        self.spec = stacked_spec(base.spec, form.length)
        if form.padded:
            flags = jax.ShapeDtypeStruct((form.length,), bool)
            self.spec = Segment(self.spec, flags, flags)
            self.legends = {f"rows/{k}".rstrip("/"): x for k, x in base.legends.items()}
        self.legends = {
            k: dataclasses.replace(x, is_sparse=False, ragged=None) for k, x in self.legends.items()
        }
        stride = form.stride or len(base) // len(self)
        self.chunk_rows = base.chunk_rows and max(1, base.chunk_rows // stride)
        self.is_scattered |= bool(base.decoded_bytes) and not base.is_in_order
        self.is_in_order = True  # If its base is not, no other order is better.
        self.first_rows = base.first_rows and max(1, base.first_rows // form.length)

    def __len__(self) -> int:
        return self.cuts.row_count

    def read_as(self, indices: np.ndarray, spec: PyTree, reading: Reading) -> PyTree:
        if reading.seeds:
            seeds = reading.seeds.within_window(self.cuts.form.length)
            reading = reading.with_seeds(seeds._replace(words=seeds.words.reshape(-1, 2)))

        def elements_at(places: np.ndarray) -> PyTree:
            rows = self.base.read_as(places.ravel(), self.element_spec(spec), reading)
            return jax.tree.map(lambda x: x.reshape(*places.shape, *x.shape[1:]), rows)

        rows = self.cuts.take(indices, elements_at)
        return narrow_all(rows, spec) if self.cuts.form.padded else rows

    def element_spec(self, spec: PyTree) -> PyTree:
        """The spec of an element, if `spec` is that of a row."""
        return spec_of(spec.rows if self.cuts.form.padded else spec, 1)

    def check_fits(self, spec: PyTree) -> None:
        self.base.check_fits(self.element_spec(spec))

    def gaps(self) -> np.ndarray:
        gaps_before = np.searchsorted(self.base.gaps(), self._places()[:, 0], "right")
        return np.flatnonzero(np.diff(gaps_before)) + 1

    def spans(self) -> list[np.ndarray]:
        form, inner = self.cuts.form, self.base.spans()
        if not inner and form.length <= (form.stride or form.length):
            return []
        first, last = self._places().T
        found = [np.stack([x[first, 0], x[last, 1]], axis=1) for x in inner]
        return [np.stack([first, last + 1], axis=1), *found]

    def _places(self) -> np.ndarray:
        """The first and the last element of each row."""
        return self.cuts.ends(np.arange(len(self)))

    def chunk_of(self, indices: np.ndarray) -> np.ndarray:
        return self.base.chunk_of(self.cuts.ends(indices)[:, 0]) % ROW_LIMIT

    def widest_row(self) -> int:
        flags = 2 * self.cuts.form.padded
        return self.cuts.form.length * (self.base.widest_row() + flags)
