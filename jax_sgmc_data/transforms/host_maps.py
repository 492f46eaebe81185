"""Work on rows in Python, before they cross to the device."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree, describe, each_row, field_path, narrow_all, row_bytes
from jax_sgmc_data.base.operations import Origin
from jax_sgmc_data.orders.keys import Seeds
from jax_sgmc_data.sources.legends import as_tree, by_path, followed
from jax_sgmc_data.sources.python_rows import first_row_and_spec, make_rows, stack_rows
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.source import FIRST_ROWS_FROM_PYTHON, Derived, Table, read_once_each
from jax_sgmc_data.transforms.views import Lookup, Selection, rows_at
from jax_sgmc_data.workers.pool import ProcessMap


@dataclasses.dataclass
class _Map:
    """One of a chain of host maps.

    Attributes:
        rank: For a random map, how many others come before it. Otherwise None.
        takes: The spec to which its rows are converted, by each `astype` since the last map.
        chooses: The rows of the last map that it takes, if a view came between them.
        spec: What it gives.
    """

    name: str
    fn: Callable[..., Any]
    rank: int | None
    takes: list[PyTree]
    chooses: list[Lookup]
    spec: PyTree = None
    processes: ProcessMap | None = None

    def results(self, rows: PyTree, numbers: np.ndarray, seeds: Seeds | None) -> list[PyTree]:
        words = seeds.for_map(self.rank) if seeds and self.rank is not None else None
        work = functools.reduce(narrow_all, self.takes, rows), numbers, words
        if not self.processes or not len(numbers):
            return _apply(self.name, self.fn, *work)
        size = -(-len(numbers) // self.processes.count)
        shares = [
            jax.tree.map(operator.itemgetter(slice(start, start + size)), work)
            for start in range(0, len(numbers), size)
        ]
        return [row for share in self.processes(shares) for row in share]


class HostMap(Derived):
    """`fn(row)` or, if `random`, `fn(generator, row)`. It runs once on row 0 to learn the spec.

    A map of a map becomes one table that runs both, so that a long chain does not nest. Any views
    between them move to before the first.
    """

    def __init__(
        self, table: Table, fn: Callable[..., Any], name: str, random: bool, processes: int = 0
    ) -> None:
        new = _Map(name, fn, table.random_maps if random else None, [], [])
        first, seeds = np.zeros(1, np.int64), Seeds.fixed(1)

        same: dict[str, int] = {}

        def noting_same(*arguments: Any) -> Any:
            numbers = {
                id(x): (number, x) for number, x in enumerate(jax.tree.leaves(arguments[-1]))
            }
            result = fn(*arguments)
            for path, x in jax.tree.leaves_with_path(result):
                if id(x) in numbers:
                    same[field_path(path)] = numbers[id(x)][0]
            return result

        def origin(path: Any, _: Any) -> Origin:
            number = same.get(field_path(path))
            every = range(len(jax.tree.leaves(table.spec)))
            return Origin(tuple(every), False) if number is None else Origin((number,), True)

        def first_results() -> list[PyTree]:
            trial = dataclasses.replace(new, fn=noting_same)
            if isinstance(table, HostMap):
                return trial.results(jax.tree.map(np.array, table.first_row), first, seeds)
            return trial.results(table.read_as(first, table.spec, Reading(seeds)), first, seeds)

        self.first_row, self.spec = first_row_and_spec(name, len(table), first_results)
        new.spec = self.spec
        if processes:
            new.processes = ProcessMap(name, functools.partial(_apply, name, fn), processes)

        inner, chooses = table, []
        takes: list[PyTree] = []
        while isinstance(inner, HostCast | Selection):
            if isinstance(inner, HostCast):
                takes.insert(0, inner.spec)
            else:
                chooses.append(inner.rows)
            inner = inner.base
        base, self.maps = table, [new]
        if isinstance(inner, HostMap):
            new.takes, new.chooses = takes, chooses
            base, self.maps = inner.base, [*inner.maps, new]
            for rows in reversed(chooses):
                base = Selection(base, rows, "")
        super().__init__([base], table.fingerprint())
        self.random_maps = table.random_maps + random
        self.on_device = False
        self.is_mapped = True
        legends = followed(
            jax.tree.map_with_path(origin, self.spec), as_tree(table.legends, table.spec)
        )
        # A cache reads a sparse field on its own, which would run the map twice.
        self.legends = {
            k: dataclasses.replace(x, is_sparse=False, ragged=None)
            for k, x in by_path(legends).items()
        }
        self.first_rows = FIRST_ROWS_FROM_PYTHON

    def read_as(self, indices: np.ndarray, spec: PyTree, reading: Reading) -> PyTree:
        def mapped(indices: np.ndarray) -> PyTree:
            rows = self.base.read_as(indices, self.base.spec, reading)
            for each, numbers in zip(self.maps, self._numbers(indices), strict=True):
                rows = stack_rows(
                    each.name, each.results(rows, numbers, reading.seeds), numbers, each.spec
                )
            return rows

        rows = mapped(indices) if self.random_maps else read_once_each(mapped, indices)
        return narrow_all(rows, spec)

    def functions(self) -> list[tuple[str, Any]]:
        return [(each.name, (each.fn, describe(each.takes))) for each in self.maps]

    def casts(self) -> list[str]:
        return [describe(spec) for each in self.maps for spec in each.takes]

    def only(self, fields: Collection[int]) -> Table:
        return self

    def check_fits(self, spec: PyTree) -> None:
        """Does not check ahead, which would run the maps on every row."""

    def widest_row(self) -> int:
        return max(super().widest_row(), *(row_bytes(each.spec) for each in self.maps))

    def close(self) -> None:
        for each in self.maps:
            if each.processes:
                each.processes.close()
        super().close()

    def _numbers(self, indices: np.ndarray) -> list[np.ndarray]:
        """The numbers that these rows had when each map was added, by which errors name them."""
        numbers = []
        for each in reversed(self.maps):
            numbers.append(indices)
            for rows in each.chooses:
                indices = rows_at(rows, indices)
        return numbers[::-1]


def _apply(
    name: str, fn: Callable[..., Any], rows: PyTree, indices: np.ndarray, words: np.ndarray | None
) -> list[PyTree]:
    single_rows = each_row(rows)

    def result(place: int) -> PyTree:
        if words is None:
            return fn(single_rows[place])
        generator = np.random.Generator(np.random.PCG64(words[place].tolist()))
        return fn(generator, single_rows[place])

    return make_rows(name, result, indices)


class HostCast(Derived):
    """Other types for some fields, with each value checked."""

    def __init__(self, base: Table, dtypes: PyTree) -> None:
        super().__init__([base])
        self.spec = jax.tree.map(lambda x, to: jax.ShapeDtypeStruct(x.shape, to), base.spec, dtypes)

    def read_as(self, indices: np.ndarray, spec: PyTree, reading: Reading) -> PyTree:
        rows = self.base.read_as(indices, self.spec, reading)
        return narrow_all(rows, spec)

    def check_fits(self, spec: PyTree) -> None:
        self.base.check_fits(spec)


def as_sent(table: Table, spec: PyTree) -> Table:
    """`table` in the types of `spec`, in which its rows cross to the device."""
    return table if spec == table.spec else HostCast(table, jax.tree.map(lambda x: x.dtype, spec))
