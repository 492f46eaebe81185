"""Which rows a user's function keeps: by compiled code if that gives the same, else in Python."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.failures import Failure, attempt
from jax_sgmc_data.base.fields import PyTree, each_row
from jax_sgmc_data.base.forks import check_jax_can_run
from jax_sgmc_data.base.hidden_state import has_hidden_state
from jax_sgmc_data.base.traces import outermost_jit, trace
from jax_sgmc_data.sources.source import Table, sweep
from jax_sgmc_data.transforms.pipeline import in_few_shapes


def matching_rows(table: Table, fn: Callable[[Any], Any]) -> np.ndarray:
    """The numbers of the rows for which `fn` is true."""
    keep = np.zeros(len(table), bool)
    judge = _judge(fn, table.spec)
    for indices, rows in sweep(table, table.spec):
        answers = np.asarray(judge(rows))
        if answers.shape != indices.shape or answers.dtype != bool:
            raise ValueError(
                f"filter's function must give one bool a row, but gives {answers.dtype}"
                f"{list(answers.shape[1:])}. Compare, and reduce with any() or all()."
            )
        keep[indices] = answers
    return np.flatnonzero(keep)


def _judge(fn: Callable[[Any], Any], spec: PyTree) -> Callable[[PyTree], Any]:
    """What gives `fn`'s answer for each row of a batch."""

    def traced(row: PyTree) -> jax.Array:
        answer = fn(_widened(row))
        if not isinstance(answer, jax.Array):  # Such as from isinstance(), which sees no values.
            raise TypeError("the answer was not computed from the row")
        return answer

    with jax.enable_x64():  # So that it judges the stored values, not rounded ones.
        same_for_each_row = attempt(_always_does_the_same, traced, spec)
    if isinstance(same_for_each_row, Failure):  # It is plain Python. A real fault will recur.
        return lambda rows: [fn(row) for row in each_row(rows)]
    compiled = outermost_jit(jax.vmap(traced))

    def judge(rows: PyTree) -> Any:
        with jax.enable_x64():
            if not same_for_each_row:
                return [fn(row) for row in each_row(_widened(rows))]
            check_jax_can_run()
            return in_few_shapes(compiled, rows, len(jax.tree.leaves(rows)[0]))

    return judge


def _widened(rows: PyTree) -> PyTree:
    """JAX would wrap a constant to a narrow field's type, which makes `x < 256` false for bytes."""

    def widen(x: Any) -> Any:
        return x.astype(int) if x.dtype.kind in "iu" and x.dtype.itemsize < 8 else x

    return jax.tree.map(widen, rows)


def _always_does_the_same(fn: Callable[[Any], Any], spec: PyTree) -> bool:
    return not (has_hidden_state(fn, spec) or trace(fn, spec)[0].holds_python_bool)
