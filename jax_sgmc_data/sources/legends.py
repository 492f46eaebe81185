"""What a field's numbers stand for, as that follows the field through views, maps and joins."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jax_sgmc_data.base.fields import PyTree, field_path
from jax_sgmc_data.base.operations import Origin

_UNIT_SYMBOLS = {"meter": "m", "metre": "m", "second": "s", "kelvin": "K", "percent": "%"}


@dataclasses.dataclass(frozen=True)
class Legend:
    """What is known of one field beside its shape and type.

    Attributes:
        labels: If its values are codes, what each stands for.
        headings: Some axes of a row, each with the names of its places, such as those of genes.
        is_sparse: Whether it is worth storing by its nonzeros.
        made_from: If a map computed it, the labels of each field of codes that went into it.
        ragged: On a padded field and on its mask, numbers that tie the two together, and then 0
            on the field and 1 on the mask.
    """

    labels: tuple[Any, ...] | None = None
    headings: tuple[tuple[int, tuple[Any, ...]], ...] = ()
    units: str = ""
    is_sparse: bool = False
    made_from: tuple[tuple[Any, ...], ...] = ()
    ragged: tuple[int, ...] | None = None


PLAIN = Legend()

Legends = Mapping[str, Legend]
"""By each field's `field_path`. A field that is left out is `PLAIN`."""


class LocalLabels(tuple[str, ...]):
    """Labels that name things within some `files`. In other files, the same names are other things.

    An HDF5 file's `episode_0` is one of these, where a label such as "cat" is not.
    """

    files: tuple[str, ...] = ()


def as_tree(legends: Legends, spec: PyTree) -> PyTree:
    """A legend in the place of each field."""
    return jax.tree.map_with_path(lambda path, _: legends.get(field_path(path), PLAIN), spec)


def by_path(tree: PyTree) -> dict[str, Legend]:
    """The reverse of `as_tree`."""
    return {field_path(path): x for path, x in jax.tree.leaves_with_path(tree) if x != PLAIN}


def of_branch(legend: Legend, number: int) -> Legend:
    """For one of several tables side by side, whose masks must not pass for each other's."""
    return dataclasses.replace(legend, ragged=legend.ragged and (number, *legend.ragged))


def followed(origins: PyTree, legends: PyTree) -> PyTree:
    """The legends after a map, given the `Origin` of each field that it gives."""
    before = jax.tree.leaves(legends)

    def after(origin: Origin) -> Legend:
        inputs = [before[number] for number in origin.inputs if number < len(before)]
        if origin.is_same and inputs:
            return inputs[0]
        every = (labels for x in inputs for labels in (x.labels, *x.made_from) if labels)
        return Legend(made_from=tuple(dict.fromkeys(every)))

    return jax.tree.map(after, origins)


def joint_legends(parts: Sequence[Legends]) -> dict[str, Legend]:
    """Those of datasets that are joined. Refuses any in which one number would mean two things."""
    found: dict[str, Legend] = {}
    for number, part in enumerate(parts):
        for name, legend in part.items():
            where = f"field {name!r}" if name else "the data"
            found[name] = _joint(found.get(name, legend), legend, where, number)
    # A part that says nothing of a field may pad it in any way.
    return {
        name: x if all(name in part for part in parts) else dataclasses.replace(x, ragged=None)
        for name, x in found.items()
    }


def same_units(first: str, second: str) -> bool:
    """Whether they are one unit or date, but for the commonest differences in spelling."""

    def words(units: str) -> list[str]:
        units = re.sub(r"[ T]00:00(:00(\.0*)?)?( ?(Z|UTC))?$", "", units.strip())
        # The case of a symbol matters: mW is not MW.
        units = re.sub(r"[A-Za-z]{4,}", lambda word: word[0].lower().removesuffix("s"), units)
        return [_UNIT_SYMBOLS.get(word, word) for word in units.split()]

    return not (first and second) or words(first) == words(second)


def joint_units(units: Sequence[str]) -> str:
    """Those of columns that stand side by side."""
    return ", ".join(each or "1" for each in units) if any(units) else ""


def _joint(known: Legend, own: Legend, where: str, number: int) -> Legend:
    def merged(first: tuple[Any, ...], second: tuple[Any, ...], verb: str) -> tuple[Any, ...]:
        if (labels := _merged(first, second)) is None:
            raise ValueError(
                f"{where} {verb} the categories {_shown(second)} in part {number}, but "
                f"{_shown(first)} in an earlier one, so one code could stand for two labels. "
                "Renumber the parts alike with recode, or pass all the files to one constructor."
            )
        return labels

    if known.made_from or own.made_from:
        behind = (x.made_from or filter(None, [x.labels]) for x in (known, own))
        for one, other in zip(*behind, strict=False):
            merged(one, other, "has or is mapped from")
    headings = dict(known.headings)
    for axis, second in own.headings:
        if _have_moved(first := headings.setdefault(axis, second), second):
            raise ValueError(
                f"{where} has the columns {list(second)!r:.200} in part {number}, but "
                f"{list(first)!r:.200} in an earlier one. Pass all the files to one constructor, "
                "which lines up the same columns, or pick the shared ones in a map."
            )
    if not same_units(known.units, own.units):
        raise ValueError(
            f"{where} has units={own.units!r} in part {number}, but {known.units!r} in an earlier "
            "one. Convert them to the same with a map."
        )
    labels = known.labels if own.labels is None else own.labels
    if known.labels is not None and own.labels is not None:
        labels = merged(known.labels, own.labels, "has")
    is_sparse = known.is_sparse and own.is_sparse
    made_from = known.made_from or own.made_from
    ragged = known.ragged if known.ragged == own.ragged else None
    units = known.units or own.units
    return Legend(labels, tuple(headings.items()), units, is_sparse, made_from, ragged)


def _have_moved(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    """Whether a name has changed its place. Numbers may, as on overlapping tiles of a map."""
    if first == second:
        return False
    texts = {name for name in first if isinstance(name, str)}
    moved = (b in texts and a != b for a, b in zip(first, second, strict=False))
    return set(first) == set(second) or any(moved)


def _merged(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """The labels of both, if they differ only in codes that one of them does not use."""
    if isinstance(first, LocalLabels) and isinstance(second, LocalLabels):
        return first if (first, first.files) == (second, second.files) else None
    if first == second:
        return first
    pairs = list(itertools.zip_longest(first, second))
    merged = tuple(b if a is None else a for a, b in pairs)
    used = [label for label in merged if label is not None]
    agree = all(a is None or b is None or a == b for a, b in pairs)
    return merged if agree and len(set(used)) == len(used) else None


def _shown(labels: tuple[Any, ...]) -> str:
    files = f" of {', '.join(labels.files):.200}" if isinstance(labels, LocalLabels) else ""
    return f"{list(labels)!r:.200}{files}"
