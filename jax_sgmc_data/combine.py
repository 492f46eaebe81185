"""Datasets side by side, and end to end."""

import builtins
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.dataset import Dataset
from jax_sgmc_data.sources.arrays import array_table
from jax_sgmc_data.sources.casts import without_stage
from jax_sgmc_data.sources.concatenated import Concatenated
from jax_sgmc_data.sources.fields import PyTree, describe, device_spec
from jax_sgmc_data.sources.stages import NOTHING, EachBranch, Map
from jax_sgmc_data.sources.views import Selection, Zipped


def zip(*datasets: Any) -> Dataset:
    """Equally long datasets side by side: each row is a tuple, and each branch keeps its maps.

    >>> tokens = jsd.from_arrays(np.arange(5))
    >>> [x.tolist() for x in jsd.zip(tokens.take(4), tokens.skip(1)).read([0, 3])]
    [[0, 3], [1, 4]]
    """
    parts = _datasets("zip", datasets)
    if len({len(part) for part in parts}) > 1:
        raise ValueError(
            f"zip got datasets of {[len(part) for part in parts]} rows. They need the same "
            "length; cut the longer ones with take()."
        )
    stages = tuple(part._stage for part in parts)
    stage = EachBranch(stages) if set(stages) != {NOTHING} else NOTHING
    recipe = f"zip({', '.join(part._recipe for part in parts)})"
    return Dataset._of(Zipped([part._table for part in parts]), recipe, stage)


def concatenate(datasets: Iterable[Any]) -> Dataset:
    """The rows of datasets with the same spec, one dataset after another.

    >>> jsd.concatenate([np.arange(2), np.arange(3)]).read([1, 2, 4]).tolist()
    [1, 0, 2]
    """
    if not isinstance(datasets, Iterable):
        raise TypeError("concatenate takes a list of datasets, as in concatenate([first, second]).")
    parts = _datasets("concatenate", datasets)
    recipe, first = f"concatenate([{', '.join(part._recipe for part in parts)}])", parts[0]
    fingerprint = f"concatenate({', '.join(part._table.fingerprint() for part in parts)})"
    tables, stage = [part._table for part in parts], first._stage
    if any((part._stage, part._table.spec) != (stage, first._table.spec) for part in parts):
        on_host = [without_stage(part._table, part._stage) for part in parts]
        if any(table is None for table in on_host):
            _check_alike([device_spec(part.spec) for part in parts])
            return _with_own_maps([p for p in parts if len(p)] or [first], recipe, fingerprint)
        tables, stage = [table for table in on_host if table is not None], NOTHING
        _check_alike([table.spec for table in tables])
    return Dataset._of(Concatenated(tables, fingerprint), recipe, stage)


def _check_alike(specs: list[PyTree]) -> None:
    for i, spec in enumerate(specs):
        if spec != specs[0]:
            raise ValueError(
                f"dataset {i} has rows of {describe(spec)}, but dataset 0 has rows of "
                f"{describe(specs[0])}. Make them agree with astype() or a map."
            )


def _with_own_maps(parts: list[Dataset], recipe: str, fingerprint: str) -> Dataset:
    """A compiled step cannot choose maps by row, so it runs all branches and keeps one result."""
    lengths = [len(part) for part in parts]
    owners, rows = (
        np.repeat(np.arange(len(parts), dtype=np.int32), lengths),
        np.arange(sum(lengths)),
    )
    branches = [
        Selection(part._table, np.clip(rows - start, 0, len(part) - 1), "")
        for part, start in builtins.zip(parts, np.cumsum([0, *lengths]).tolist(), strict=False)
    ]
    each = EachBranch((NOTHING, *(part._stage for part in parts)))
    table = Zipped([array_table(owners), *branches], fingerprint)
    return Dataset._of(table, recipe, Map.of(each, _own_branch, random=False))


def _own_branch(row: tuple[Any, ...]) -> PyTree:
    return jax.tree.map(lambda *fields: jax.lax.select_n(row[0], *fields), *row[1:])


def _datasets(name: str, datasets: Iterable[Any]) -> list[Dataset]:
    parts = [Dataset(data) for data in datasets]
    if not parts:
        raise ValueError(f"{name} needs at least one dataset.")
    return parts
