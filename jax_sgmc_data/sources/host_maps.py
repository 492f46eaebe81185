"""Work on rows in Python, before they cross to the device."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.sources.arrays import as_row
from jax_sgmc_data.sources.fields import PyTree, describe, map_fields, narrow, narrow_all, native
from jax_sgmc_data.sources.seeds import Seeds
from jax_sgmc_data.sources.source import Derived, Table
from jax_sgmc_data.workers.mapping import ProcessMap


def each_row(rows: PyTree) -> list[PyTree]:
    """The rows of a batch, one by one."""
    fields, structure = jax.tree.flatten(rows)
    return [jax.tree.unflatten(structure, row) for row in zip(*fields, strict=True)]


class HostMap(Derived):
    """`fn(row)` or, if `random`, `fn(generator, row)`. It runs once on row 0 to learn the spec."""

    def __init__(
        self, base: Table, fn: Callable[..., Any], name: str, random: bool, processes: int = 0
    ) -> None:
        super().__init__([base])
        self._base, self._random = base, random
        self._apply = functools.partial(_apply, name, fn)
        self._processes: ProcessMap | None = None
        self.random_maps += random
        self.on_device = False
        self._name = name
        if not len(base):
            raise ValueError(f"{self._name} needs a row to learn its result's shape, but has none.")
        trial = Seeds(np.zeros((1, 2), np.uint32), 0, _unhashed)
        (first,) = self._results(np.zeros(1, np.int64), trial)
        self.spec = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, native(x.dtype)), first)
        if not jax.tree.leaves(self.spec):
            raise ValueError(f"{self._name} returned {first!r}. It must return the new row.")
        if processes:
            self._processes = ProcessMap(name, self._apply, processes)

    def __len__(self) -> int:
        return len(self._base)

    def read_as(self, indices: np.ndarray, spec: PyTree, seeds: Seeds | None = None) -> PyTree:
        structure: Any
        fields, structure = jax.tree.flatten(self.spec)
        shapes, columns = [field.shape for field in fields], []
        for index, row in zip(indices, self._results(indices, seeds), strict=True):
            values, found = jax.tree.flatten(row)
            if structure != found or [x.shape for x in values] != shapes:
                raise ValueError(
                    f"{self._name} returned {describe(row)} for row {index}, but "
                    f"{describe(self.spec)} for row 0. Pad or crop the rows to one shape."
                )
            columns.append(values)
        stacked = [
            np.array([row[i] for row in columns]).reshape(len(indices), *shape)
            for i, shape in enumerate(shapes)
        ]
        own = map_fields(
            lambda name, x, field: narrow(
                f"{name} of {self._name}, whose type row 0 set,", x, field.dtype
            ),
            jax.tree.unflatten(structure, stacked),
            self.spec,
        )
        return narrow_all(own, spec)

    def check_fits(self, spec: PyTree) -> None:
        """Does not check ahead, which would run `fn` on every row."""

    def close(self) -> None:
        if self._processes:
            self._processes.close()
        super().close()

    def _results(self, indices: np.ndarray, seeds: Seeds | None) -> list[PyTree]:
        rows = self._base.read_as(indices, self._base.spec, seeds)
        words = seeds.for_map(self._base.random_maps) if self._random and seeds else None
        work = rows, indices, words
        if not self._processes or not len(indices):
            return self._apply(*work)
        size = -(-len(indices) // self._processes.count)
        shares = [
            jax.tree.map(operator.itemgetter(slice(start, start + size)), work)
            for start in range(0, len(indices), size)
        ]
        return [row for share in self._processes(shares) for row in share]


def _apply(
    name: str, fn: Callable[..., Any], rows: PyTree, indices: np.ndarray, words: np.ndarray | None
) -> list[PyTree]:
    results = []
    for i, row in enumerate(each_row(rows)):
        generator = (
            [] if words is None else [np.random.Generator(np.random.PCG64(words[i].tolist()))]
        )
        try:
            # Copied, since the function may fill one buffer again for the next row.
            results.append(jax.tree.map(np.array, as_row(fn(*generator, row))))
        except Exception as error:
            error.add_note(f"in {name}, on row {indices[i]}")
            raise
    return results


def _unhashed(words: np.ndarray, kind: int, number: np.ndarray) -> np.ndarray:
    return words + number


class HostCast(Derived):
    """Other types for some fields, with each value checked."""

    def __init__(self, base: Table, dtypes: PyTree) -> None:
        super().__init__([base])
        self._base = base
        self.spec = jax.tree.map(lambda x, to: jax.ShapeDtypeStruct(x.shape, to), base.spec, dtypes)

    def __len__(self) -> int:
        return len(self._base)

    def read_as(self, indices: np.ndarray, spec: PyTree, seeds: Seeds | None = None) -> PyTree:
        rows = self._base.read_as(indices, self.spec, seeds)
        return narrow_all(rows, spec)

    def check_fits(self, spec: PyTree) -> None:
        self._base.check_fits(spec)
