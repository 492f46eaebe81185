"""The groups of HDF5 files, joined end to end.

A file may hold a group for each of 100,000 molecules, so each dataset gets only a quick look,
through h5py's low-level interface. Those that look the same are of one *kind*. A kind is then
examined once, by its first dataset, and read as one column. A dataset that is large or unusual is
a kind of its own, and is read like that of any other file.
"""

import collections
import dataclasses
import fnmatch
import math
import os
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import h5py
import jax
import numpy as np
from h5py import h5a, h5d, h5g, h5o

from jax_sgmc_data.base import fingerprints
from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.base.masks import with_masks
from jax_sgmc_data.sources.catalog import conventions, meaning
from jax_sgmc_data.sources.catalog.agreement import Agreement
from jax_sgmc_data.sources.catalog.conventions import absolute
from jax_sgmc_data.sources.catalog.entries import Entry, Missing
from jax_sgmc_data.sources.catalog.selection import select, why_unnamed_is_out
from jax_sgmc_data.sources.choice import ragged_among
from jax_sgmc_data.sources.columns import Column, Columns
from jax_sgmc_data.sources.files import natural_order
from jax_sgmc_data.sources.hdf5.catalog import Hdf5Catalog
from jax_sgmc_data.sources.hdf5.fields import Field, members_of
from jax_sgmc_data.sources.hdf5.geometry import is_plain
from jax_sgmc_data.sources.hdf5.handles import Origin
from jax_sgmc_data.sources.hdf5.joined import GroupNumbers, JoinedDataset, JoinedField
from jax_sgmc_data.sources.hdf5.scattered import ContiguousDatasets, Extents, Model, SmallDatasets
from jax_sgmc_data.sources.legends import LocalLabels
from jax_sgmc_data.sources.ragged import mark_as_ragged

# From this size on, a dataset that has to be decoded repays a reader of its own.
_LARGE_BYTES = 2**19


class Joining(NamedTuple):
    """The arguments of `from_hdf5` that say how groups are joined."""

    join: Any
    per_group: Any
    pad_to: Any


def joined_table(
    origins: list[Origin],
    fields: Any,
    group: str,
    axis: int,
    memory_map: bool,
    raw: bool,
    joining: Joining,
) -> Columns:
    """The table of `from_hdf5` with `join`."""
    join, per_group, pad_to = joining
    patterns = _names("join", join)
    if not patterns:
        raise ValueError("join is empty. It needs at least one group.")
    if isinstance(pad_to, Mapping):
        pad_to = {name: whole_number(f"pad_to[{name!r}]", n) for name, n in pad_to.items()}
    elif pad_to is not None:
        pad_to = whole_number("pad_to", pad_to)
    joiner = _Joiner(fields, axis, memory_map, raw, _names("per_group", per_group))
    labels, names = [], []
    with progress_bar() as bar:
        for origin in origins:
            with origin.root() as root:
                base = Hdf5Catalog(origin, root, group).base
                paths = [x for each in patterns for x in _matches(origin, root.file, base, each)]
                _check_once_each(origin, paths)
                bar.total += len(paths)
                for _ in joiner.add_file(origin, root.file, paths):
                    bar.update()
            own = [path.removeprefix(f"{base.rstrip('/')}/") for path in paths]
            names += own
            labels += own if len(origins) == 1 else [f"{origin.name}:{name}" for name in own]
    local = LocalLabels(labels)
    local.files = tuple(origin.file.path if origin.file else origin.name for origin in origins)
    tree = joiner.columns(pad_to, local)
    table = Columns(tree, fingerprints.joined(names, np.array(joiner.lengths)))
    table.close()
    return table


def progress_bar(total: int = 0) -> Any:
    """A bar that shows once looking at the groups has taken a second."""
    from tqdm.auto import tqdm

    return tqdm(total=total, desc="groups", unit="group", delay=1)


def link_names(group: h5g.GroupID, nested: bool = False) -> list[str]:
    """The names in a group, in one pass. Iterating over an `h5py.Group` starts anew for each."""
    names: list[bytes] = []
    (group.links.visit if nested else group.links.iterate)(names.append)
    return [name.decode(errors="replace") for name in names]


def open_object(parent: h5g.GroupID, name: str) -> Any:
    """h5py's low-level handle of a group or dataset, or None if there is none."""
    try:
        return h5o.open(parent, name.encode())
    except ConnectionError:
        raise
    except (KeyError, OSError, RuntimeError):
        return None


def _names(argument: str, value: Any) -> list[str]:
    """A name, or several. As with files, only a list or tuple sets their order."""
    names = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} takes a name or a list of names, not {value!r:.200}.")
    return names if isinstance(value, Sequence) else sorted(names, key=natural_order)


def _matches(origin: Origin, file: h5py.File, base: str, pattern: str) -> list[str]:
    """The paths of the groups that a name or glob stands for."""
    whole = absolute(base, pattern)
    if not re.search(r"[*?[]", pattern) or open_object(file.id, whole) is not None:
        return [whole]
    paths = ["/" if pattern.startswith("/") else base]
    for step in filter(None, pattern.split("/")):
        paths = [
            path
            for parent in paths
            for name in link_names(_group_id(origin, file, parent))
            if fnmatch.fnmatchcase(name, step) and name not in conventions.MATLAB_GROUPS
            # A broken link stays, to be refused: it may stand for rows.
            if isinstance(open_object(file.id, path := absolute(parent, name)), h5g.GroupID | None)
        ]
    if not paths:
        raise ValueError(
            f"no group of {origin.name} matches join={pattern!r}. {base} holds "
            f"{sorted(link_names(file[base].id), key=natural_order)[:10]}, and a * stands for "
            "part of one name, as in join='data/demo_*'."
        )
    return sorted(paths, key=natural_order)


def _check_once_each(origin: Origin, paths: list[str]) -> None:
    """A copy of a group would count as another, and could land on the other side of a split."""
    for path, count in collections.Counter(paths).most_common(1):
        if count > 1:
            raise ValueError(
                f"join names {origin.name}:{path} {count} times. Use names and globs that do not "
                "overlap."
            )


def _group_id(origin: Origin, file: h5py.File, path: str) -> h5g.GroupID:
    found = open_object(file.id, path)
    if not isinstance(found, h5g.GroupID):
        what = "a dataset" if found else "missing, or a broken link"
        raise ValueError(f"{origin.name}:{path} is {what}, but join takes groups. Leave it out.")
    return found


class _Look(NamedTuple):
    """A dataset at a glance.

    Attributes:
        kind: Equal for datasets that can be read as one. None if it must be read on its own.
        offset: Where its rows start in the file, if they can be copied from there.
    """

    length: int
    kind: Hashable = None
    offset: int | None = None


@dataclasses.dataclass
class _Kind:
    """The datasets of one name and kind in one file, each with its group's path and number."""

    alone: bool
    paths: list[str] = dataclasses.field(default_factory=list)
    numbers: list[int] = dataclasses.field(default_factory=list)
    lengths: list[int] = dataclasses.field(default_factory=list)
    offsets: list[Any] = dataclasses.field(default_factory=list)


class _Looker:
    """Takes quick looks at the datasets of one file."""

    def __init__(self, origin: Origin, file: h5py.File, axis: int) -> None:
        self._axis, self._file_number = axis, file.id.fileno
        stored = origin.file
        self._is_at_rest = (
            stored and stored.is_local and not stored.may_grow and hasattr(os, "pread")
        )
        self._types: dict[bytes, tuple[int, bool]] = {}

    def look(self, found: Any, wanted: "_Wanted") -> _Look | None:
        """None if it is no dataset with rows."""
        whole = wanted.whole
        shape = found.shape if isinstance(found, h5d.DatasetID) else None
        if shape is None or not (whole or -len(shape) <= self._axis < len(shape)):
            return None
        axis = 0 if whole else self._axis % len(shape)
        shape = (1, *shape) if whole else shape
        length, row_shape = shape[axis], shape[:axis] + shape[axis + 1 :]
        marks = self._marks(found)
        is_linked = found.fileno != self._file_number
        if marks is None or is_linked or wanted.is_text:
            return _Look(length)
        stored = found.get_type()
        code = stored.encode()
        if code not in self._types:
            self._types[code] = stored.get_size(), _is_plain(found)
        item_size, plain = self._types[code]
        size = math.prod(shape) * item_size
        if plain and self._is_at_rest and axis == 0:
            offset = found.get_offset()
            if offset is not None and found.get_storage_size() == size > 0:
                return _Look(length, (code, row_shape, marks), offset)
        settings = found.get_create_plist()
        unusual = settings.get_layout() == h5d.VIRTUAL or settings.get_external_count()
        if unusual or size >= _LARGE_BYTES:
            return _Look(length)
        codecs = tuple(settings.get_filter(i)[0] for i in range(settings.get_nfilters()))
        return _Look(length, (code, row_shape, marks, codecs))

    def _marks(self, found: h5d.DatasetID) -> tuple[Any, ...] | None:
        """The attributes that say what a dataset means, or None if they do not say it all."""
        stored: list[bytes] = []
        if h5a.get_num_attrs(found):
            h5a.iterate(found, stored.append)
        names = {name.decode(errors="replace") for name in stored}
        if names & meaning.OUTSIDE_MARKS:
            return None
        return tuple(
            (name, repr(np.asarray(h5py.Dataset(found).attrs[name]).tolist()))
            for name in sorted(names & meaning.OWN_MARKS)
        )


def _is_plain(found: h5d.DatasetID) -> bool:
    try:
        return is_plain(h5py.Dataset(found))
    except (TypeError, ValueError):  # NumPy lacks the type, which the catalogue will say.
        return False


class _Wanted:
    """A dataset that every group must have, and the fields that come from it.

    Attributes:
        name: Its path from a group.
        fields: The name of each field, which is longer for a compound's members.
        is_text: Whether any of them comes as codes.
        kinds: For each kind, its groups' numbers and lengths.
    """

    def __init__(self, name: str, whole: bool) -> None:
        self.name, self.whole = name, whole
        self.fields: list[str] = []
        self.agreements: list[Agreement] = []
        self.is_text = False
        self.kinds: list[tuple[list[int], list[int]]] = []


class _Joiner:
    """Takes the groups of one file after another, and then makes the columns.

    Attributes:
        lengths: Each group's number of rows.
    """

    def __init__(
        self, fields: Any, axis: int, memory_map: bool, raw: bool, per_group: list[str]
    ) -> None:
        self.lengths: list[int] = []
        self._fields, self._axis, self._raw = fields, axis, raw
        self._memory_map, self._per_group = memory_map, per_group
        self._wanted: dict[str, _Wanted] = {}
        self._places: list[tuple[_Wanted, int]] = []
        self._structure: Any = None
        self._first = ""
        self._links: set[str] = set()

    def add_file(self, origin: Origin, file: h5py.File, paths: list[str]) -> Iterator[None]:
        """Adds the groups at `paths`, and yields after each."""
        looker = _Looker(origin, file, self._axis)
        kinds: dict[tuple[_Wanted, Hashable], _Kind] = {}
        for path in paths:
            group = _group_id(origin, file, path)
            if not self._wanted:
                self._choose_fields(origin, file, path)
            elif self._fields is None and not self._links.issuperset(link_names(group, True)):
                self._check_has_no_more(origin, file, path)
            looks: dict[_Wanted, Any] = {
                each: looker.look(open_object(group, each.name), each)
                or self._look_closely(origin, file, path, each)
                for each in self._wanted.values()
            }
            lengths = {look.length for each, look in looks.items() if look and not each.whole}
            if None in looks.values() or len(lengths) > 1:
                self._refuse(origin, file, path)
            number, length = len(self.lengths), max(lengths, default=1)
            self.lengths.append(length)
            for each, look in looks.items() if length else ():
                key = each, number if look.kind is None else look.kind
                kind = kinds.get(key) or kinds.setdefault(key, _Kind(look.kind is None))
                kind.paths.append(path)
                kind.numbers.append(number)
                kind.lengths.append(look.length)
                kind.offsets.append(look.offset)
                if kind.alone:  # At once, so that the progress bar counts this work too.
                    self._add_kind(origin, file, each, kinds.pop(key))
            yield
        for (each, _), kind in kinds.items():
            self._add_kind(origin, file, each, kind)

    def columns(self, pad_to: Any, labels: LocalLabels) -> PyTree:
        """The pytree of columns, with their masks and the groups' numbers."""
        extents = Extents(self.lengths)
        if not extents.total:
            raise ValueError(f"{self._first} and the other groups of join have no rows.")
        known = [name for each in self._wanted.values() for name in each.fields]
        for name in pad_to if isinstance(pad_to, Mapping) else ():
            if name not in known:
                raise ValueError(f"pad_to names {name!r}, but the datasets in use are {known}.")
        storages = {}
        for each in self._wanted.values():
            parts = list(zip(*(agreement.settled() for agreement in each.agreements), strict=True))
            storages[each] = JoinedDataset(extents, parts, each.kinds, each.whole)
        leaves = [
            JoinedField(
                each.fields[i], storages[each], [x[i] for x in storages[each].parts], pad_to
            )
            for each, i in self._places
        ]
        for number, field in enumerate(leaves):
            if field.mask:
                mark_as_ragged(field, field.mask, number)
        tree = with_masks(jax.tree.unflatten(self._structure, leaves), lambda x: x.mask, "pad_to")
        if isinstance(tree, dict):
            _add(tree, "group", GroupNumbers(extents, labels), "the number of each row's group")
        return tree

    def _catalog(self, origin: Origin, file: h5py.File, path: str) -> Hdf5Catalog:
        return Hdf5Catalog(origin, file, path, self._axis, self._memory_map, self._per_group)

    def _choose_fields(self, origin: Origin, file: h5py.File, path: str) -> None:
        """The first group decides what the names in `fields` stand for."""
        catalog = self._catalog(origin, file, path)
        for name in self._per_group:  # A misspelt one would show as rows that do not line up.
            select(catalog, name, warns=False)
        tree = select(catalog, self._fields)
        if ragged_among(tree):
            raise ValueError(
                "ragged cannot be used with join, which pads the groups' rows itself. Name the "
                "dataset plainly, and pass pad_to. The field then counts as ragged."
            )
        chosen = {entry.name for entry in jax.tree.leaves(tree)}
        for name in self._per_group:
            if chosen.isdisjoint(entry.name for entry in jax.tree.leaves(catalog.find(name))):
                found = select(catalog, name)
                if not isinstance(tree, dict):
                    raise ValueError(
                        f"per_group names {name!r}, but fields does not. Add it there."
                    )
                _add(tree, name, found, "a dataset of per_group")
        entries, self._structure = jax.tree.flatten(tree)
        for entry in entries:
            name = catalog.called(entry.place.path)["name"]
            each = self._wanted.setdefault(name, _Wanted(name, entry.length is None))
            self._places.append((each, len(each.fields)))
            each.fields.append(entry.name)
            each.is_text |= entry.is_text
            each.agreements.append(Agreement(self._raw))
        self._first = f"{origin.name}:{path}"
        self._links = set(link_names(file[path].id, nested=True))

    def _look_closely(
        self, origin: Origin, file: h5py.File, path: str, wanted: _Wanted
    ) -> _Look | None:
        """For a field that is a group, such as a sparse matrix."""
        entry = self._catalog(origin, file, path).find(wanted.fields[0])
        is_field = isinstance(entry, Entry) and not entry.problem
        return _Look(1 if entry.length is None else entry.length) if is_field else None

    def _check_has_no_more(self, origin: Origin, file: h5py.File, path: str) -> None:
        """Without `fields`, a dataset that the first group lacks would go unnoticed."""
        known = {name for each in self._wanted.values() for name in each.fields}
        for name, entry in self._catalog(origin, file, path).entries().items():
            if name not in known and not why_unnamed_is_out(entry):
                raise ValueError(
                    f"{self._first} has no dataset {name!r}, which {origin.name}:{path} has. Name "
                    "those that every group has with fields=, or leave groups out of join."
                )

    def _refuse(self, origin: Origin, file: h5py.File, path: str) -> None:
        """Lets the catalogue say what is wrong with a group."""
        names = [name for each in self._wanted.values() for name in each.fields]
        select(self._catalog(origin, file, path), names, warns=False)
        raise ValueError(
            f"{origin.name}:{path} has a group where {self._first} has a dataset, among {names}. "
            "Leave it out of join, or that field out of fields."
        )

    def _add_kind(self, origin: Origin, file: h5py.File, wanted: _Wanted, kind: _Kind) -> None:
        catalog = self._catalog(origin, file, kind.paths[0])
        chosen = select(catalog, tuple(wanted.fields), warns=False)
        if not all(isinstance(entry, Entry) for entry in chosen):
            self._refuse(origin, file, kind.paths[0])
        place = chosen[0].place
        columns: list[Column]
        if any(entry.is_text for entry in chosen) or (kind.alone and not wanted.whole):
            columns = catalog.columns(chosen)
        else:
            model = Model(f"{origin.name}:{place.path}", catalog.node(place.path), place.axis)
            storage: Any
            if kind.offsets[0] is None:
                paths = [absolute(path, wanted.name) for path in kind.paths]
                members = members_of(model.dataset, chosen)
                storage = SmallDatasets(origin, model, kind.lengths, paths, members)
            else:
                storage = ContiguousDatasets(
                    origin, model, kind.lengths, kind.offsets, self._memory_map
                )
            columns = [Field(entry, storage) for entry in chosen]
        for agreement, column, entry in zip(wanted.agreements, columns, chosen, strict=True):
            meant = catalog.meaning(entry)
            if kind.paths[1:] and meant.missing != Missing():  # An error may name one of its rows.
                column.name += f", with the {len(kind.paths) - 1} like it in later groups,"
            agreement.add(column, entry, meant)
        wanted.kinds.append((kind.numbers, kind.lengths))


def _add(fields: dict[Any, Any], name: str, value: Any, role: str) -> None:
    if name in fields:
        raise ValueError(
            f"there is a field {name!r} already, but join needs that name for {role}. Give it "
            f"another with a dict, as in fields={{'other': {name!r}, ...}}."
        )
    fields[name] = value
