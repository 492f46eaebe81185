"""Evaluates a dataset's JAX maps outside a loader, for `read`, `filter`, `cache` and `check`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.failures import Failure, attempt
from jax_sgmc_data.loaders.maps import map_rows, mapped_spec
from jax_sgmc_data.orders.view_keys import fold_words
from jax_sgmc_data.sources.fields import PyTree, device_spec, narrow_all
from jax_sgmc_data.sources.host_maps import each_row
from jax_sgmc_data.sources.seeds import Seeds
from jax_sgmc_data.sources.source import Derived, Table
from jax_sgmc_data.sources.stages import NOTHING, Stage
from jax_sgmc_data.sources.sweep import sweep

_map_rows = jax.jit(map_rows, static_argnums=0)


def step_name(method: str, fn: Any) -> str:
    """How a recipe shows a method that takes a function. Refuses anything else."""
    if not callable(fn):
        raise TypeError(f"{method} takes a function, but got {fn!r}.")
    if isinstance(fn, functools.partial):
        return f"{method}({step_name('partial', fn.func)})"
    return f"{method}({getattr(fn, '__name__', type(fn).__name__)})"


def row_spec(table: Table, stage: Stage) -> PyTree:
    """The spec of one row after `stage`."""
    if stage is NOTHING:
        return table.spec
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), table.spec)
    mapped = mapped_spec(stage, device_spec(batch))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), mapped)


class Evaluated(Derived):
    """A table with its stage applied. It runs JAX, so no loader may read from it."""

    def __init__(self, table: Table, stage: Stage, spec: PyTree) -> None:
        super().__init__([table])
        self._table, self.spec = table, spec
        self._run = functools.partial(_map_rows, stage)

    def __len__(self) -> int:
        return len(self._table)

    def read_as(self, indices: np.ndarray, spec: PyTree, seeds: Seeds | None = None) -> PyTree:
        rows = self._table.read_as(indices, device_spec(self._table.spec))
        rows = _in_few_shapes(self._run, rows, len(indices))
        return narrow_all(rows, spec)


def tried_rows(table: Table, stage: Stage) -> Iterator[PyTree | Failure]:
    """Each row in the types that a loader gives, or its error. Random maps get a fixed key."""
    spec, seeds = device_spec(table.spec), Seeds(np.zeros((1, 2), np.uint32), 0, fold_words)

    def read(index: int) -> PyTree:
        rows = table.read_as(np.array([index]), spec, seeds)
        return each_row(rows if stage is NOTHING else jax.device_get(_map_rows(stage, rows)))[0]

    return (attempt(read, index) for index in range(len(table)))


def matching_rows(table: Table, fn: Callable[[Any], Any]) -> np.ndarray:
    """The numbers of the rows for which `fn` is true: compiled if it can be, else row by row."""

    def traced(row: PyTree) -> jax.Array:
        # JAX would wrap a constant to a narrow field's type, which makes `x < 256` false for bytes.
        answer = fn(jax.tree.map(lambda x: x.astype(int) if _is_narrow(x.dtype) else x, row))
        if not isinstance(answer, jax.Array):  # Such as from isinstance(), which sees no values.
            raise TypeError("the answer was not computed from the row")
        return answer

    compiled, keep = jax.jit(jax.vmap(traced)), np.zeros(len(table), bool)
    for indices, rows in sweep(table, table.spec):
        try:
            with jax.enable_x64():  # So that it judges the stored values, not rounded ones.
                answers = _in_few_shapes(compiled, rows, len(indices))
        except Exception:  # It is plain Python. A real fault will recur below.
            answers = [fn(row) for row in each_row(rows)]
        answers = np.asarray(answers)
        if answers.shape != indices.shape or answers.dtype != bool:
            raise ValueError(
                f"filter's function must give one bool a row, but gives {answers.dtype}"
                f"{list(answers.shape[1:])}. Compare, and reduce with any() or all()."
            )
        keep[indices] = answers
    return np.flatnonzero(keep)


def _is_narrow(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and dtype.itemsize < 8


def _in_few_shapes(compiled: Callable[[PyTree], PyTree], rows: PyTree, count: int) -> PyTree:
    """`compiled(rows)` as NumPy arrays, padded to a power of two so that it compiles rarely."""
    padded = np.arange(count and 1 << (count - 1).bit_length()) % max(1, count)
    results = compiled(jax.tree.map(lambda x: x[padded], rows))
    return jax.tree.map(lambda x: np.asarray(x)[:count].copy(), results)
