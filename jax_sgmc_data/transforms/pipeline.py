"""A table with the JAX maps that follow it: what a dataset is, and what a loader is built from."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.failures import Failure, attempt
from jax_sgmc_data.base.fields import PyTree, device_spec, each_row, narrow_all
from jax_sgmc_data.base.forks import check_jax_can_run
from jax_sgmc_data.base.frozen import replaced
from jax_sgmc_data.base.traces import nestable_jit
from jax_sgmc_data.orders.keys import Seeds
from jax_sgmc_data.sources.checked import CheckedSource
from jax_sgmc_data.sources.held import array_table
from jax_sgmc_data.sources.legends import Legends, as_tree, by_path
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.source import Derived, Table
from jax_sgmc_data.transforms.stages import NO_MAPS, OwnMaps, Stage, TracedMaps, without_stage


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Rows as they are read on the host, and what JAX does to them after the transfer.

    Attributes:
        recipe: How it was made, for people to read. Nothing that is stored depends on it.
    """

    table: Table
    recipe: str
    stage: Stage = NO_MAPS

    @classmethod
    def of(cls, data: Any) -> "Pipeline":
        """The pipeline of whatever users pass as data: a dataset, a source, or arrays."""
        if isinstance(data, Pipeline):
            return data
        if hasattr(data, "__pipeline__"):
            return data.__pipeline__()
        is_source = callable(getattr(data, "read", None))
        return cls(CheckedSource(data) if is_source else array_table(data), type(data).__name__)

    @property
    def random_maps(self) -> int:
        return self.table.random_maps + self.stage.random_maps

    @property
    def legends(self) -> Legends:
        """Those of the fields after all maps."""
        return by_path(self.stage.follow(as_tree(self.table.legends, self.table.spec)))

    def then(self, step: str, table: Table, stage: Stage) -> "Pipeline":
        """The pipeline after one more step."""
        return Pipeline(table, f"{self.recipe}.{step}", stage)

    def trace(self) -> TracedMaps | None:
        """The JAX maps as they are now, if there are any."""
        if self.stage is NO_MAPS:
            return None
        return TracedMaps(self.stage, device_spec(self.table.spec))

    def spec(self) -> PyTree:
        """One row after all maps, in which a Python number has a weak type."""
        if isinstance(self.stage, OwnMaps):  # Tracing them all again would be slow.
            return self.stage.spec
        maps = self.trace()
        return self.table.spec if maps is None else maps.types

    def evaluated(self, user: str) -> Table:
        """The rows after all maps, for a `user` such as `read` that is outside any chain."""
        refuse_random(user, self.random_maps)
        return self.tried()

    def tried(self) -> Table:
        """Like `evaluated`, but random maps get a fixed key. For fields that they leave alone."""
        table = after_maps(self.table, self.trace())
        return replaced(table, legends=self.legends) if isinstance(table, _Evaluated) else table

    def on_host(self, step: str) -> Table:
        """The same rows with no stage, for a host map to follow."""
        table = without_stage(self.table, self.stage)
        if table is None:
            raise ValueError(
                f"{step} cannot follow {self.recipe}: JAX maps run after the transfer, and host "
                "maps before it. Put the host map first, or put cache() between them."
            )
        return table

    def tried_rows(self) -> Iterator[PyTree | Failure]:
        """Each row in the types that a loader gives, or its error. Random maps get a fixed key."""
        spec, maps = device_spec(self.table.spec), self.trace()

        def read(index: int) -> PyTree:
            rows = self.table.read_as(np.array([index]), spec, Reading(Seeds.fixed(1)))
            return each_row(rows if maps is None else jax.device_get(map_rows(maps, rows)))[0]

        return (attempt(read, index) for index in range(len(self.table)))


def after_maps(table: Table, maps: TracedMaps | None) -> Table:
    """A table's rows after its host maps and some JAX `maps`. Random ones get fixed keys."""
    table = _FixedSeeds(table) if table.random_maps else table
    return table if maps is None else _Evaluated(table, maps)


def refuse_random(what: str, random_maps: int) -> None:
    """Refuses work outside a chain, where a random map has no key."""
    if random_maps:
        raise ValueError(
            f"{what} cannot use a dataset with a random map, whose rows depend on a chain's "
            f"position. Use it on the dataset from before random_map or random_map_host."
        )


def map_rows(maps: TracedMaps, rows: PyTree) -> PyTree:
    """The maps on rows outside any chain, where random ones get a fixed key."""
    return nestable_jit(_map_rows)(maps, rows)


def _map_rows(maps: TracedMaps, rows: PyTree) -> PyTree:
    return maps(rows, Seeds.fixed(len(jax.tree.leaves(rows)[0])).words)


class _Evaluated(Derived):
    """A table with its maps applied. It runs JAX, so no loader may read from it."""

    def __init__(self, table: Table, maps: TracedMaps) -> None:
        super().__init__([table])
        self._maps = maps
        self.spec, self.legends = maps.spec, {}
        self.is_mapped = True

    def read_as(self, indices: np.ndarray, spec: PyTree, reading: Reading) -> PyTree:
        check_jax_can_run()
        rows = self.base.read_as(indices, device_spec(self.base.spec), reading)
        run = functools.partial(map_rows, self._maps)
        return narrow_all(in_few_shapes(run, rows, len(indices)), spec)

    def functions(self) -> list[tuple[str, Any]]:
        return [("a map", self._maps)]

    def casts(self) -> list[str]:
        return list(self._maps.casts)

    def only(self, fields: Collection[int]) -> Table:
        return super().only(self._maps.fields_behind(fields))


class _FixedSeeds(Derived):
    """A table with random host maps, outside any chain."""

    def __init__(self, table: Table) -> None:
        super().__init__([table])
        self.spec = table.spec

    def read_as(self, indices: np.ndarray, spec: PyTree, reading: Reading) -> PyTree:
        words = np.stack([indices >> 32, indices], axis=-1).astype(np.uint32)
        return self.base.read_as(indices, spec, reading.with_seeds(Seeds(words)))


def in_few_shapes(compiled: Callable[[PyTree], PyTree], rows: PyTree, count: int) -> PyTree:
    """`compiled(rows)` as NumPy arrays, padded to a power of two so that it compiles rarely."""
    padded = np.arange(count and 1 << (count - 1).bit_length()) % max(1, count)
    results = compiled(jax.tree.map(lambda x: x[padded], rows))
    return jax.tree.map(lambda x: np.asarray(x)[:count].copy(), results)
