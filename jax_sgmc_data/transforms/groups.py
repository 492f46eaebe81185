"""The views that take `groups`: one id for each row, as an array or as the name of a field."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.base import fingerprints
from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.base.fields import field_path
from jax_sgmc_data.base.grouping import Groups, MissingIdError, group_rows
from jax_sgmc_data.base.masks import mask_name, masks_of
from jax_sgmc_data.base.warning import warn
from jax_sgmc_data.orders.hashing import Domain
from jax_sgmc_data.sources.arrays import ArrayColumn
from jax_sgmc_data.sources.choice import did_you_mean
from jax_sgmc_data.sources.columns import Columns
from jax_sgmc_data.sources.legends import PLAIN
from jax_sgmc_data.sources.source import Table, sweep
from jax_sgmc_data.transforms.fills import depends_on_fills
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
        warn(
            f"{1 - sizes.mean() / length:.0%} of each batch will be padding, because group {name} "
            f"has {longest} rows and the median group {np.median(sizes):g}. The results are right, "
            "but a step costs as if all groups were that long. Give the long groups a loader of "
            "their own, or, if the model allows, cut them with segments(length, groups=)."
        )
    return Form(length, None, padded=True)


def cut(pipeline: Pipeline, groups: Groups | None, form: Form, step: str) -> Pipeline:
    """The pipeline whose rows are cut from each group or, without groups, from all its rows.

    `step` names the view in its fingerprint, which also gets a digest of the groups.
    """
    table, stage, stored = pipeline.table, pipeline.stage, step
    shown = step if groups is None else f"{step}[{len(groups.ids)} groups]"
    room = f"{len(table)} rows" if groups is None else "any group"
    if form.stride is not None and len(gaps := table.gaps()):
        groups, room = _cut_at(gaps, groups, len(table)), "any run between dropped rows"
    if groups is not None:
        stored = fingerprints.grouped(step, groups.bounds, groups.members)
    fingerprint = fingerprints.then(table.fingerprint(), stored)
    cuts = Cuts(form, np.array([0, len(table)]) if groups is None else groups.bounds)
    if not cuts.row_count and not form.padded:
        if groups is not None:
            room += f", since the longest has {groups.sizes.max()} rows"
        raise ValueError(f"a window of {form.length} does not fit in {room}. Shorten it.")
    if groups is not None and groups.members is not None:
        table = Selection(table, groups.members, "")
    if stage is not NO_MAPS:
        stage = EachElement(stage, form.length)
        stage = EachBranch((stage, NO_MAPS, NO_MAPS)) if form.padded else stage
    return pipeline.then(shown, Segmented(table, cuts, fingerprint), stage)


def _cut_at(gaps: np.ndarray, groups: Groups | None, row_count: int) -> Groups:
    """The runs of each group that no row was dropped from. A dropped row may have been in any."""
    members = None if groups is None else groups.members
    bounds = [0, row_count] if groups is None else groups.bounds
    if members is not None:
        gaps = np.flatnonzero(np.diff(np.searchsorted(gaps, members, "right"))) + 1
    bounds = np.union1d(bounds, gaps)
    return Groups(np.arange(len(bounds) - 1), members, bounds)


class Lots:
    """What `split` and `folds` deal out, in a random order. A lot is one group, or one row."""

    def __init__(self, table: Table, groups: Groups | None, seed: Any) -> None:
        self.count = len(table) if groups is None else len(groups.ids)
        for spans in table.spans():
            _check_apart(spans, groups)
        self._groups = groups
        self._drawn = Permutation(self.count, seed, Domain.SPLIT)

    def between(self, start: int, stop: int) -> tuple[np.ndarray, str]:
        """The sorted rows of the lots from `start` to `stop`, and their view's fingerprint step."""
        drawn = self._drawn[np.arange(start, stop)]
        if self._groups is None:
            return np.sort(drawn), fingerprints.split(self._drawn.key, start, stop)
        rows = self._groups.rows_of(drawn)
        return rows, fingerprints.select(rows)


def _check_apart(spans: np.ndarray, groups: Groups | None) -> None:
    """Refuses lots that share values, which would then be both trained on and tested."""
    lots = np.arange(len(spans)) if groups is None else groups.of_each_row()
    rows = np.flatnonzero(spans[:, 1] > spans[:, 0])
    rows = rows[np.argsort(spans[rows, 0], kind="stable")]
    reach = np.maximum.accumulate(spans[rows, 1])
    leaks = (spans[rows[1:], 0] < reach[:-1]) & (lots[rows[1:]] != lots[rows[:-1]])
    if leaks.any():
        first, second = rows[leaks.argmax() :][:2]
        raise ValueError(
            f"rows {first} and {second} overlap{', but are in different groups' * bool(groups)}, "
            "so a split would test on values that it trains on. Split the series first, as with "
            "take and skip, and then cut each part. Or pass groups that keep each series whole."
        )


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
    number = list(fields).index(name)
    # With missing="mask", a null id has been replaced by that of some other group.
    mask = masks_of(table.spec).get(number)
    if mask is not None and not (present := _values(table, mask)).all():
        raise MissingIdError(
            f"field {name!r} is missing in row {present.argmin()}, as {mask_name(name)!r} shows, "
            "but every row needs a group. Leave such rows out with filter."
        )
    ids = _values(table, number)
    if depends_on_fills(table, lambda other: _values(other, number), ids):
        raise MissingIdError(
            f"field {name!r} is mapped from values that are missing in some rows, but every row "
            "needs a group. Leave such rows out with filter before the map, or use missing='drop'."
        )
    groups = _sorted_by(f"field {name!r}", ids)
    if labels := dict(enumerate(table.legends.get(name, PLAIN).labels or ())):
        # Messages then give labels, not codes.
        return groups._replace(ids=np.array([labels.get(x, x) for x in groups.ids], object))
    return groups


def _values(table: Table, number: int) -> np.ndarray:
    """All values of the field with this number, which has one a row."""
    if isinstance(table, Columns):
        column = jax.tree.leaves(table.tree)[number]
        if isinstance(column, ArrayColumn):
            return np.asarray(column.array)
    values = np.empty(len(table), jax.tree.leaves(table.spec)[number].dtype)
    for indices, rows in sweep(table.only({number}), table.spec):
        values[indices] = jax.tree.leaves(rows)[number]
    return values
