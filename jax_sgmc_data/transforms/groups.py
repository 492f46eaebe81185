"""The views that take `groups`: one id for each row, as an array or as the name of a field."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.base import fingerprints
from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.base.fields import field_path
from jax_sgmc_data.base.grouping import Groups, MissingIdError, group_rows
from jax_sgmc_data.orders.hashing import Domain
from jax_sgmc_data.sources.arrays import ArrayColumn
from jax_sgmc_data.sources.choice import did_you_mean
from jax_sgmc_data.sources.columns import Columns
from jax_sgmc_data.sources.concatenated import Concatenated
from jax_sgmc_data.sources.source import Table, sweep
from jax_sgmc_data.transforms.pipeline import Pipeline
from jax_sgmc_data.transforms.segments import Cuts, Form, Segmented
from jax_sgmc_data.transforms.stages import NO_MAPS, EachBranch, EachElement
from jax_sgmc_data.transforms.views import Permutation, Selection

# The longest group may be this many times the mean before its padding is worth a warning.
_UNEVEN = 4


def groups_of(pipeline: Pipeline, groups: Any) -> Groups:
    """The groups that a user's argument stands for."""
    if isinstance(groups, str):
        return _groups_of_field(pipeline.tried(), groups)
    found = _sorted_by("groups", groups)
    if found.bounds[-1] != len(pipeline.table):
        raise ValueError(
            f"groups has {found.bounds[-1]} ids, but the dataset has {len(pipeline.table)} rows. "
            "Give one for each row, after any split or selection, or the name of a field."
        )
    return found


def whole_groups(groups: Groups, pad_to: int | None) -> Form:
    """The form that makes one row of each group."""
    sizes = groups.sizes
    longest, name = int(sizes.max()), groups.ids[sizes.argmax()]
    length = longest if pad_to is None else whole_number("pad_to", pad_to)
    if longest > length:
        raise ValueError(
            f"group {name} has {longest} rows, but pad_to is {length}. Raise it, or cut long "
            "groups into pieces with segments(length, groups=)."
        )
    if longest > _UNEVEN * sizes.mean():
        warnings.warn(
            f"{1 - sizes.mean() / length:.0%} of each batch will be padding, because group {name} "
            f"has {longest} rows and the median group {np.median(sizes):g}. The results are right, "
            "but a step costs as if all groups were that long. Give the long groups a loader of "
            "their own, or, if the model allows, cut them with segments(length, groups=).",
            stacklevel=3,
        )
    return Form(length, None, padded=True)


def cut(pipeline: Pipeline, groups: Groups | None, form: Form, step: str) -> Pipeline:
    """The pipeline whose rows are cut from each group or, without groups, from all its rows.

    `step` names the view in its fingerprint, which also gets a digest of the groups.
    """
    table, stage, stored = pipeline.table, pipeline.stage, step
    if groups is not None:
        stored = fingerprints.grouped(step, groups.bounds, groups.members)
    fingerprint = fingerprints.then(table.fingerprint(), stored)
    cuts = Cuts(form, np.array([0, len(table)]) if groups is None else groups.bounds)
    if not cuts.row_count and not form.padded:
        room = f"{len(table)} rows"
        if groups is not None:
            room = f"any group, since the longest has {groups.sizes.max()} rows"
        raise ValueError(f"a window of {form.length} does not fit in {room}. Shorten it.")
    if groups is not None and groups.members is not None:
        table = Selection(table, groups.members, "")
    if stage is not NO_MAPS:
        stage = EachElement(stage, form.length)
        stage = EachBranch((stage, NO_MAPS, NO_MAPS)) if form.padded else stage
    shown = step if groups is None else f"{step}[{len(groups.ids)} groups]"
    return pipeline.then(shown, Segmented(table, cuts, fingerprint), stage)


class Lots:
    """What `split` and `folds` deal out, in a random order. A lot is one group, or one row."""

    def __init__(self, row_count: int, groups: Groups | None, seed: Any) -> None:
        self.count = row_count if groups is None else len(groups.ids)
        self._groups = groups
        self._drawn = Permutation(self.count, seed, Domain.SPLIT)

    def between(self, start: int, stop: int) -> tuple[np.ndarray, str]:
        """The sorted rows of the lots from `start` to `stop`, and their view's fingerprint step."""
        drawn = self._drawn[np.arange(start, stop)]
        if self._groups is None:
            return np.sort(drawn), fingerprints.split(self._drawn.key, start, stop)
        chosen = np.zeros(self.count, bool)
        chosen[drawn] = True
        rows = self._groups.rows_of(chosen)
        return rows, fingerprints.select(rows)


def _sorted_by(name: str, ids: Any) -> Groups:
    """The groups of `ids`, unless they are floats so large that rounding may have merged some."""
    groups = group_rows(name, ids, "group")
    if jnp.issubdtype(groups.ids.dtype, jnp.floating):
        largest = float(abs(groups.ids).max())
        if largest >= 2 ** (jnp.finfo(groups.ids.dtype).nmant + 1):
            raise ValueError(
                f"{name} holds ids as large as {largest:.0f} in {groups.ids.dtype}, which cannot "
                "tell such ids apart. Use integers or strings. A JAX map rounds float64 to "
                "float32, so group before the map."
            )
    return groups


def _groups_of_field(table: Table, name: str) -> Groups:
    fields = {field_path(path): x for path, x in jax.tree.leaves_with_path(table.spec)}
    if name not in fields:
        raise ValueError(
            f"there is no field {name!r} to group by.{did_you_mean(name, list(fields))} The fields "
            f"are {list(fields)}. You may also pass the ids as an array."
        )
    if fields[name].shape:
        raise ValueError(f"field {name!r} has rows of shape {fields[name].shape}, not one id each.")
    # With missing="mask", a null id has been replaced by that of some other group.
    if fields.get(f"{name}_mask") == jax.ShapeDtypeStruct((), bool):
        present = _values(table, list(fields).index(f"{name}_mask"))
        if not present.all():
            raise MissingIdError(
                f"field {name!r} is missing in row {present.argmin()}, as '{name}_mask' shows, but "
                "every row needs a group. Leave such rows out with filter."
            )
    groups = _sorted_by(f"field {name!r}", _values(table, list(fields).index(name)))
    if name in table.categories and not table.is_mapped:  # Messages then give labels, not codes.
        labels = dict(enumerate(table.categories[name]))
        return groups._replace(ids=np.array([labels.get(x, x) for x in groups.ids], object))
    return groups


def _values(table: Table, number: int) -> np.ndarray:
    """All values of the field with this number, which has one a row."""
    if (alone := _alone(table, number)) is not None:
        table, number = alone, 0
    if isinstance(table, Columns) and isinstance(table.tree, ArrayColumn):
        return np.asarray(table.tree.array)
    values = np.empty(len(table), jax.tree.leaves(table.spec)[number].dtype)
    for indices, rows in sweep(table, table.spec):
        values[indices] = jax.tree.leaves(rows)[number]
    return values


def _alone(table: Table, number: int) -> Table | None:
    """The table of one field, if that can be read without the others."""
    if isinstance(table, Columns):
        return Columns(jax.tree.leaves(table.tree)[number])
    if not isinstance(table, Selection | Concatenated):
        return None
    parts = [alone for part in table.parts if (alone := _alone(part, number)) is not None]
    if len(parts) < len(table.parts):
        return None
    if isinstance(table, Selection):
        return Selection(parts[0], table.rows, "")
    return Concatenated(parts)
