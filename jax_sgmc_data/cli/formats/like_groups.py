"""Recognises a file with one group for each episode or molecule, and works out how to join them."""

import collections
import dataclasses
import fnmatch
import glob
import math
import os
import re
from typing import Any

from h5py import h5d, h5g

from jax_sgmc_data.sources.catalog import conventions
from jax_sgmc_data.sources.catalog.conventions import absolute
from jax_sgmc_data.sources.files import natural_order
from jax_sgmc_data.sources.hdf5.catalog import Hdf5Catalog
from jax_sgmc_data.sources.hdf5.groups import link_names, open_object, progress_bar

# Fewer groups than this must be numbered, since train, validation and test are not to be joined.
_MANY = 5
# How far below the starting group, and among how many siblings, like groups are looked for.
_MOST_DEPTH, _MOST_SIBLINGS = 2, 10

_Shapes = list[tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Proposal:
    """Arguments for `from_hdf5`, which go with the `group` that they were proposed for.

    Attributes:
        groups: The path of each group that `join` stands for.
        left_out: For each other dataset of the first group, why, as the end of a sentence.
        in_doubt: Whether they are few and of one shape, and so may well belong side by side.
    """

    join: str | list[str]
    fields: list[str]
    per_group: list[str]
    pad_to: int | dict[str, int] | None
    groups: list[str]
    left_out: dict[str, str]
    in_doubt: bool = False


def propose_join(catalog: Hdf5Catalog) -> Proposal | None:
    """How to load the like groups at or just below a catalogue's group, if there are any."""
    base = catalog.base
    found = _find(catalog, base, 0)
    if not found:
        return None
    parent, names, others = found
    paths = [absolute(parent, name) for name in names]
    shapes, sparse, left_out = _shapes(catalog, paths)
    rows = _with_rows(shapes)
    per_group, sizes = [], {}
    for name, own in shapes.items():
        row_shapes = [shape[1:] for shape in own] if name in rows else own
        cannot_repeat = name in sparse or (
            len(set(own)) > 1 and not _is_along_rows(own, shapes, rows)
        )
        if rows and name not in rows and cannot_repeat:
            left_out[name] = f"has another number of rows than {rows[0]}"
        elif len({(len(shape), shape[1:]) for shape in row_shapes}) > 1:
            left_out[name] = "differs between groups in more than the first axis of a row"
        elif len(set(row_shapes)) > 1 and not min(row_shapes)[0]:
            left_out[name] = "is empty in some groups"
        else:
            per_group += [name] * (name not in rows)
            if len(set(row_shapes)) > 1:
                sizes[name] = max(row_shapes)[0]
    for name in ["group", *(f"{name}_mask" for name in sizes)]:
        if name in shapes:
            left_out[name] = "has a name that join needs for a field of its own"
    fields = [name for name in shapes if name not in left_out]
    if not fields:
        return None
    sizes = {name: size for name, size in sizes.items() if name in fields}
    pad_to = sizes if len(set(sizes.values())) > 1 else max(sizes.values(), default=None)
    join = _pattern(parent.removeprefix(base).strip("/"), names, others)
    per_group = [name for name in per_group if name in fields]
    in_doubt = len(paths) < _MANY and all(len(set(own)) == 1 for own in shapes.values())
    return Proposal(join, fields, per_group, pad_to, paths, left_out, in_doubt)


def _find(catalog: Hdf5Catalog, parent: str, depth: int) -> tuple[str, list[str], list[str]] | None:
    """The parent of like groups, their names, and those of its other groups."""
    owner = catalog.node(parent)
    if {"encoding-type", "pandas_type"} & set(owner.attrs) or _is_sparse(catalog, parent):
        return None  # Its groups are columns or layers, which belong side by side.
    children = sorted(link_names(owner.id), key=natural_order)
    contents = {}
    for name in children:
        found = open_object(owner.id, name)
        if isinstance(found, h5g.GroupID) and name not in conventions.MATLAB_GROUPS:
            contents[name] = frozenset(link_names(found))
    for usual, _ in collections.Counter(contents.values()).most_common(1):
        like = [name for name, own in contents.items() if 2 * len(own & usual) > len(usual)]
        numbered = len({re.sub(r"[0-9]+", "0", name) for name in like}) == 1
        are_enough = len(like) >= (2 if numbered else _MANY) and 2 * len(like) > len(children)
        if are_enough and not _is_sparse(
            catalog, absolute(parent, like[0])
        ):  # Those are fields themselves.
            return parent, like, sorted(contents.keys() - like)
    if depth == _MOST_DEPTH or len(children) > _MOST_SIBLINGS:
        return None
    below = filter(None, (_find(catalog, absolute(parent, name), depth + 1) for name in contents))
    return max(below, key=lambda found: len(found[1]), default=None)


def _is_sparse(catalog: Hdf5Catalog, path: str) -> bool:
    return "MATLAB_sparse" in catalog.attrs(path) or bool(conventions.sparse_layout(catalog, path))


def _pattern(folder: str, names: list[str], others: list[str]) -> str | list[str]:
    """A glob for the groups `names` that matches none of the `others`, or else a list."""
    start = os.path.commonprefix(names)  # noqa: RUF071, since these are names and not paths.
    pattern = glob.escape(start.rstrip("0123456789")) + "*"
    prefix = f"{folder}/" if folder else ""
    if any(fnmatch.fnmatchcase(name, pattern) for name in others):
        return [prefix + name for name in names]
    return glob.escape(prefix) + pattern


def _shapes(
    whole: Hdf5Catalog, paths: list[str]
) -> tuple[dict[str, _Shapes], set[str], dict[str, str]]:
    """Each group's shape of the fields that all have, the sparse ones, and why others are out."""
    origin, file = whole.origin, whole.file
    catalog = Hdf5Catalog(origin, file, paths[0], per_group=["."])
    # Taken whole, even a scalar can be a field. But a sparse matrix can only be one by its rows.
    by_rows = Hdf5Catalog(origin, file, paths[0]).entries()
    sparse = {name: entry for name, entry in by_rows.items() if entry.place.form == "sparse"}
    entries = catalog.entries() | sparse
    reasons = {
        name: x.problem.text if x.problem else x.is_text and "holds text"
        for name, x in entries.items()
    }
    left_out = {name: reason for name, reason in reasons.items() if reason}
    usable = {
        name: catalog.called(x.place.path)["name"]
        for name, x in entries.items()
        if name not in left_out
    }
    shapes: dict[str, _Shapes] = {dataset: [] for dataset in usable.values()}
    lacking, seen = {}, dict[Any, Any]()
    with progress_bar(len(paths)) as bar:
        for path in paths:
            group = open_object(file.id, path)
            for dataset, own in list(shapes.items()):
                if (
                    shape := _shape(whole, absolute(path, dataset), open_object(group, dataset))
                ) is not None:
                    own.append(seen.setdefault(shape, shape))  # Equal shapes share their memory.
                else:
                    lacking[dataset] = f"is not in {path}"
                    del shapes[dataset]
            bar.update()
    left_out |= {name: lacking[dataset] for name, dataset in usable.items() if dataset in lacking}
    return {name: shapes[x] for name, x in usable.items() if x in shapes}, set(sparse), left_out


def _shape(catalog: Hdf5Catalog, path: str, found: Any) -> tuple[int, ...] | None:
    """That of a dataset or a sparse matrix."""
    if isinstance(found, h5g.GroupID):
        layout = conventions.sparse_layout(Hdf5Catalog(catalog.origin, catalog.file), path)
        return layout.shape if layout else None
    return found.shape if isinstance(found, h5d.DatasetID) else None


def _with_rows(shapes: dict[str, _Shapes]) -> list[str]:
    """The fields of equal length in every group that hold the most values together."""
    tables = collections.defaultdict(list)
    arrays = [name for name, own in shapes.items() if all(own)]
    for name in arrays:
        # Atomic numbers are as long as a row of positions is, and so count no rows themselves.
        varies = len({shape[0] for shape in shapes[name]}) > 1
        if not (varies and _is_along_rows(shapes[name], shapes, set(arrays) - {name})):
            tables[tuple(shape[0] for shape in shapes[name])].append(name)

    def values(names: list[str]) -> int:
        return sum(math.prod(shape) for name in names for shape in shapes[name])

    return max(tables.values(), key=values, default=[])


def _is_along_rows(own: _Shapes, shapes: dict[str, _Shapes], fields: Any) -> bool:
    """Whether, in every group, a dataset is as long as a row of one of the `fields` is."""
    lengths = [shape[:1] for shape in own]
    return any(
        lengths == [shape[1:2] for shape in shapes[name]]
        and lengths != [shape[:1] for shape in shapes[name]]  # Not so for a square matrix.
        for name in fields
    )
