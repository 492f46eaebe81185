"""Pipelines end to end, also when each has JAX maps of its own."""

import itertools

import jax
import numpy as np

from jax_sgmc_data.base import fingerprints
from jax_sgmc_data.base.fields import PyTree, describe, device_spec, field_path
from jax_sgmc_data.sources.concatenated import Concatenated
from jax_sgmc_data.sources.held import array_table
from jax_sgmc_data.sources.legends import Legends, as_tree, joint_legends
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.source import Derived, Table
from jax_sgmc_data.transforms.pipeline import Pipeline
from jax_sgmc_data.transforms.stages import NO_MAPS, OwnMaps, without_stage
from jax_sgmc_data.transforms.views import Selection, Zipped


def joined(parts: list[Pipeline]) -> Pipeline:
    """The body of `concatenate`.

    Parts with equal maps share them, and maps that only convert types move to the host. Otherwise
    each row says which part it is from, so that it gets that part's maps.
    """
    recipe = f"concatenate([{', '.join(part.recipe for part in parts)}])"
    tables = [part.table for part in parts]
    fingerprint = fingerprints.concatenated([table.fingerprint() for table in tables])
    first = parts[0]
    legends = joint_legends([part.legends for part in parts])
    if all((part.stage, part.table.spec) == (first.stage, first.table.spec) for part in parts):
        stored = legends if first.stage is NO_MAPS else _in_use(parts)
        return Pipeline(Concatenated(tables, fingerprint, stored), recipe, first.stage)
    cast = (without_stage(part.table, part.stage) for part in parts)
    tables = [table for table in cast if table is not None]
    if len(tables) == len(parts):
        _check_alike([table.spec for table in tables])
        return Pipeline(Concatenated(tables, fingerprint, legends), recipe, NO_MAPS)
    specs = [device_spec(part.spec()) for part in parts]
    _check_alike(specs)
    members = [each for part in parts if len(part.table) for each in _members(part)]
    table = _Owned(members or [first], fingerprint)
    stages = tuple(member.stage for member in table.members)
    return Pipeline(
        table, recipe, OwnMaps(stages, table.kinds, specs[0], as_tree(legends, specs[0]))
    )


def _in_use(parts: list[Pipeline]) -> Legends:
    """The joint legends of the stored fields that the parts' one stage does not drop."""
    maps = parts[0].trace()
    assert maps is not None
    used = maps.fields_behind(range(len(jax.tree.leaves(maps.spec))))
    fields = enumerate(jax.tree.leaves_with_path(parts[0].table.spec))
    names = {field_path(path) for number, (path, _) in fields if number in used}
    return joint_legends([{k: x for k, x in p.table.legends.items() if k in names} for p in parts])


def _members(part: Pipeline) -> list[Pipeline]:
    """The parts of an earlier join, so that joining in a loop does not nest ever deeper."""
    is_a_join = isinstance(part.stage, OwnMaps) and isinstance(part.table, _Owned)
    return part.table.members if is_a_join else [part]  # type: ignore[attr-defined]


def _check_alike(specs: list[PyTree]) -> None:
    for i, spec in enumerate(specs):
        if spec != specs[0]:
            raise ValueError(
                f"dataset {i} has rows of {describe(spec)}, but dataset 0 has rows of "
                f"{describe(specs[0])}. Make them agree with astype() or a map. Give ragged fields "
                "one pad_to, and packs the same slots."
            )


class _Owned(Zipped):
    """The rows that `OwnMaps` takes. Members whose stored rows have one spec are of one kind.

    Each row holds its member's number, and a stored row of every kind: its own for its own kind,
    and any real row for the others.
    """

    def __init__(self, members: list[Pipeline], fingerprint: str) -> None:
        tables = [member.table for member in members]
        specs: list[PyTree] = []
        for table in tables:
            if table.spec not in specs:
                specs.append(table.spec)
        self.members = members
        self.kinds = tuple(specs.index(table.spec) for table in tables)
        owners = np.repeat(np.arange(len(tables), dtype=np.int32), list(map(len, tables)))
        # A random host map's seed depends on how many come before it. They are counted in the
        # members' order, not kind by kind, or stored checkpoints would go on with other draws.
        ranks = [0, *itertools.accumulate(table.random_maps for table in tables)]
        stored: list[Table] = []
        for kind in range(len(specs)):
            earlier = sum(table.random_maps for table in stored)
            rows: Table = Concatenated(
                [
                    _Ranked(table, rank - earlier) if table.random_maps else table
                    for table, rank, own in zip(tables, ranks, self.kinds, strict=False)
                    if own == kind
                ],
            )
            if len(specs) > 1:
                seen = np.cumsum(np.array(self.kinds)[owners] == kind)
                rows = Selection(rows, np.maximum(seen - 1, 0), "")
            stored.append(rows)
        super().__init__([array_table(owners), *stored], fingerprint)


class _Ranked(Derived):
    """A table whose random host maps count as coming after `before` others."""

    def __init__(self, table: Table, before: int) -> None:
        super().__init__([table])
        self.spec, self._before = table.spec, before

    def read_as(self, indices: np.ndarray, spec: PyTree, reading: Reading) -> PyTree:
        return self.parts[0].read_as(indices, spec, reading.after(self._before))
