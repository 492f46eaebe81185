"""What it means for two tables to hold the same rows, wherever and however they are stored.

Runs, caches, `ControlVariates` and the processes of a mesh all ask this here. The rows are the same
if their values are, up to rounding. Up to a gibibyte, every row counts. Of more, and of rows that
are slow to make, it takes as many as it can read in about two seconds, from all over the table.
"""

import time
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jax_sgmc_data.base.fields import describe, field_name, row_bytes
from jax_sgmc_data.base.likeness import Likeness, Sketcher, digest_of
from jax_sgmc_data.sources.legends import LocalLabels
from jax_sgmc_data.sources.source import Table, sweep

_ALL_BYTES = 2**30 + 2**27  # With room for the labels beside a gibibyte of features.
_SECONDS = 2.0
_FIRST_ROWS, _MOST_GROWTH = 8, 64
# A sample lies in this many stretches, so that it takes no more chunks than that to decode.
_STRETCHES = 64


class KnownRows(NamedTuple):
    """The likeness of a table's rows.

    Attributes:
        size: How many rows it covers: all, or else those that `sample` gives.
        values: A sketch of each field.
    """

    size: int
    values: Likeness

    @classmethod
    def of(cls, table: Table, size: int | None = None, share: float = 1) -> Self:
        """To compare with an earlier result, pass its `size`. A `share` lowers the limits."""
        if size is not None:
            return cls(size, _likeness(table, min(size, len(table))))
        most = min(len(table), max(1, int(share * _ALL_BYTES) // max(1, row_bytes(table.spec))))
        size = most if most == len(table) and not table.first_rows else min(most, _FIRST_ROWS)
        is_warm = False  # The first read may also open files and start workers.
        while True:
            started = time.perf_counter()
            known = cls.of(table, size)
            growth = share * _SECONDS / max(time.perf_counter() - started, 1e-6)
            if size == most or (growth < 2 and is_warm):
                return known
            size, is_warm = min(most, int(size * np.clip(growth, 1, _MOST_GROWTH))), True

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        return cls(stored[0], Likeness.from_json(stored[1]))

    def difference(self, other: "KnownRows") -> str | None:
        """How the rows differ by more than rounding, in words, if they do."""
        if self.values.form != other.values.form:
            return "other fields, shapes or types"
        unlike = self.values.first_unlike(other.values)
        return unlike and f"other values in {unlike[0].name}"


def label_digests(table: Table) -> dict[str, str]:
    """For each field whose codes or columns have names, a digest of those."""
    named = {k: x.labels or x.headings for k, x in table.legends.items() if x.labels or x.headings}
    # Local labels can hold the paths of files, which may be moved.
    return {
        k: digest_of(tuple(x or ())) for k, x in named.items() if not isinstance(x, LocalLabels)
    }


def sample(row_count: int, size: int) -> np.ndarray:
    """`size` row numbers, in stretches that are spread evenly from the first row to the last."""
    places = np.arange(size)
    stretches = min(size, _STRETCHES)
    stretch = places * stretches // max(1, size)
    return places + (row_count - size) * stretch // max(1, stretches - 1)


def _likeness(table: Table, size: int) -> Likeness:
    sketchers = [
        Sketcher(field_name(path), describe(field), field.dtype, field.size)
        for path, field in jax.tree.leaves_with_path(table.spec)
    ]
    chosen = None if size == len(table) else sample(len(table), size)
    for numbers, rows in sweep(table, table.spec, chosen):
        for sketcher, values in zip(sketchers, jax.tree.leaves(rows), strict=True):
            sketcher.add(numbers, values)
    form = [len(table), *map(describe, jax.tree.leaves(table.spec))]
    return Likeness.of(form, [sketcher.sketch() for sketcher in sketchers])
