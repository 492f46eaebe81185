"""Gives fields of codes the numbers that their labels have in another dataset."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree, narrow_all
from jax_sgmc_data.sources.legends import as_tree, by_path
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.source import Derived, Table, sweep
from jax_sgmc_data.transforms.pipeline import Pipeline, after_maps

_MISSING, _UNKNOWN = -1, -2


def recoded(pipeline: Pipeline, categories: Any) -> Table:
    """The table of `Dataset.recode`. Any maps come after it, and so get the new codes."""
    if not isinstance(categories, Mapping):
        raise TypeError(
            "recode takes a dict from names to labels, as in test.recode(train.categories), but "
            f"got {categories!r:.200}."
        )
    table = pipeline.table
    stored = jax.tree.map(dataclasses.replace, as_tree(table.legends, table.spec))
    numbers = {id(legend): number for number, legend in enumerate(jax.tree.leaves(stored))}
    coded = {
        k: x for k, x in by_path(pipeline.stage.follow(stored)).items() if x.labels is not None
    }
    # A test set may lack a field, such as the target, but a misspelt name must not pass.
    absent, left = categories.keys() - coded.keys(), coded.keys() - categories.keys()
    if absent and (left or not coded):
        raise ValueError(
            f"recode got labels for {sorted(absent)}, but the fields of codes are {list(coded)}. "
            "Name only those. Text comes as codes if you name it in fields."
        )
    wanted = {}
    for name in coded.keys() & categories.keys():
        labels = tuple(np.asarray(categories[name], object).tolist())
        used = [label for label in labels if label is not None]
        if len(set(used)) < len(used):
            raise ValueError(
                f"the labels of {name!r} repeat: {list(labels)!r:.200}. List each once."
            )
        if id(coded[name]) not in numbers:
            raise ValueError(
                "recode cannot follow a join of parts with their own maps. Recode each part."
            )
        wanted[numbers[id(coded[name])]] = name, labels
    return Recoded(table, wanted)


class Recoded(Derived):
    """`base`, with other labels for the fields that `wanted` has by number and name."""

    def __init__(self, base: Table, wanted: Mapping[int, tuple[str, tuple[Any, ...]]]) -> None:
        super().__init__([base])
        fields, self._structure = jax.tree.flatten(base.spec)
        legends = jax.tree.leaves(as_tree(base.legends, base.spec))
        self._codes = {}
        for number, (name, labels) in wanted.items():
            new = {label: code for code, label in enumerate(labels)}
            old = legends[number].labels
            self._codes[number] = np.array([*(new.get(x, _UNKNOWN) for x in old), _MISSING])
            _check_known(base, number, name, old, self._codes[number])
            dtype = fields[number].dtype
            if dtype.kind in "iu" and len(labels) > np.iinfo(dtype).max:
                fields[number] = jax.ShapeDtypeStruct(fields[number].shape, np.int32)
            legends[number] = dataclasses.replace(legends[number], labels=labels)
        self.spec = jax.tree.unflatten(self._structure, fields)
        self.legends = by_path(jax.tree.unflatten(self._structure, legends))
        self.on_device = False

    def read_as(self, indices: np.ndarray, spec: PyTree, reading: Reading) -> PyTree:
        fields = jax.tree.leaves(self.base.read_as(indices, self.base.spec, reading))
        for number, codes in self._codes.items():
            fields[number] = codes[fields[number].astype(np.intp)]
        return narrow_all(jax.tree.unflatten(self._structure, fields), spec)


def _check_known(table: Table, number: int, name: str, labels: Any, codes: np.ndarray) -> None:
    """Refuses a label that has no new code, unless no row has it any more."""
    if not (codes == _UNKNOWN).any():
        return
    for rows, fields in sweep(after_maps(table, None).only({number}), table.spec):
        old = jax.tree.leaves(fields)[number].astype(np.intp).reshape(len(rows), -1)
        for row, place in np.argwhere(codes[old] == _UNKNOWN)[:1]:
            raise ValueError(
                f"field {name!r} has the label {labels[old[row, place]]!r} in row {rows[row]}, "
                "which is not among those given to recode. Add it to them, or leave out such rows "
                "with filter."
            )
