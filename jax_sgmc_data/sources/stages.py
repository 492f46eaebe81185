"""Work on rows in JAX, which loaders fuse into the compiled step.

A stage takes one row and its seeds. Stages compare by value, so equal ones compile once.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.sources.fields import PyTree, map_fields, narrow
from jax_sgmc_data.sources.seeds import Seeds


class Stage:
    """The stage that does nothing, and the base of the others."""

    @property
    def random_maps(self) -> int:
        return 0

    def __call__(self, row: PyTree, seeds: Seeds) -> PyTree:
        return row

    def on_rows(self, rows: PyTree, seeds: Seeds) -> PyTree:
        """Applies the stage along all the leading axes of `seeds`."""
        run = lambda row, words: self(row, seeds._replace(words=words))  # noqa: E731
        for _ in seeds.words.shape[:-1]:
            run = jax.vmap(run)
        return run(rows, seeds.words)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return "NOTHING" if type(self) is Stage else super().__reduce_ex__(protocol)


NOTHING = Stage()


class _Function:
    """Compares a function by identity if it cannot be hashed, as a model with arrays cannot."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.call = fn

    def _key(self) -> Any:
        try:
            hash(self.call)
        except TypeError:
            return id(self.call)
        return self.call

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Function) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


@dataclasses.dataclass(frozen=True)
class Map(Stage):
    """`fn(row)` or, if `random`, `fn(key, row)`, after the stage `before`."""

    before: Stage
    fn: _Function
    random: bool

    @classmethod
    def of(cls, before: Stage, fn: Callable[..., Any], random: bool) -> "Map":
        return cls(before, _Function(fn), random)

    @property
    def random_maps(self) -> int:
        return self.before.random_maps + self.random

    def __call__(self, row: PyTree, seeds: Seeds) -> PyTree:
        arguments = [self.before(row, seeds)]
        if self.random:
            words = seeds.for_map(self.before.random_maps)
            arguments.insert(0, jax.random.wrap_key_data(words, impl="threefry2x32"))
        return map_fields(_as_jax, self.fn.call(*arguments))


def _as_jax(name: str, value: Any) -> jax.Array:
    if isinstance(value, np.ndarray | np.generic):
        value = narrow(name, np.asarray(value), jax.dtypes.canonicalize_dtype(value.dtype))
    return jnp.asarray(value)


@dataclasses.dataclass(frozen=True)
class Cast(Stage):
    """One type for each field, after the stage `before`."""

    before: Stage
    dtypes: tuple[Any, ...]

    @property
    def random_maps(self) -> int:
        return self.before.random_maps

    def __call__(self, row: PyTree, seeds: Seeds) -> PyTree:
        fields, structure = jax.tree.flatten(self.before(row, seeds))
        dtypes = map(jax.dtypes.canonicalize_dtype, self.dtypes)
        return jax.tree.unflatten(
            structure, [x.astype(t) for x, t in zip(fields, dtypes, strict=True)]
        )


@dataclasses.dataclass(frozen=True)
class EachElement(Stage):
    """A stage on each element of a window."""

    stage: Stage
    length: int

    @property
    def random_maps(self) -> int:
        return self.stage.random_maps

    def __call__(self, row: PyTree, seeds: Seeds) -> PyTree:
        return self.stage.on_rows(row, seeds.within_window(self.length))


@dataclasses.dataclass(frozen=True)
class EachBranch(Stage):
    """One stage for each member of a tuple."""

    stages: tuple[Stage, ...]

    @property
    def random_maps(self) -> int:
        return sum(stage.random_maps for stage in self.stages)

    def __call__(self, row: PyTree, seeds: Seeds) -> PyTree:
        results = []
        for stage, branch in zip(self.stages, row, strict=True):
            results.append(stage(branch, seeds))
            seeds = seeds.after(stage.random_maps)
        return tuple(results)
