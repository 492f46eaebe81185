"""Surveys HDF5 files that hold one group for each molecule or episode, joined end to end."""

import collections
import dataclasses
import math
import os
import pathlib
from collections.abc import Iterator
from typing import Any

from jax_sgmc_data.cli import text
from jax_sgmc_data.cli.formats.like_groups import Proposal, propose_join
from jax_sgmc_data.cli.survey import Attributes, Request, Survey, call
from jax_sgmc_data.sources.catalog.conventions import absolute
from jax_sgmc_data.sources.catalog.entries import Entry
from jax_sgmc_data.sources.catalog.selection import largest_table
from jax_sgmc_data.sources.choice import did_you_mean
from jax_sgmc_data.sources.hdf5.catalog import Hdf5Catalog
from jax_sgmc_data.sources.hdf5.groups import link_names, open_object
from jax_sgmc_data.sources.hdf5.handles import origins_of
from jax_sgmc_data.sources.hdf5.table import catalogs

# Of a file's joined groups, the attributes of this many are compared.
_MOST_GROUPS = 200


def survey_groups(request: Request) -> Survey | None:
    """None if there are no like groups, or if the fields or most values lie beside them."""
    found = Survey(request, _attributes)
    proposal: Any = None
    for catalog in _catalogs(request):
        if proposal:
            if other := propose_join(catalog):
                proposal = _for_both(proposal, other, catalog.name)
            continue
        if request.fields and all(map(catalog.find, request.fields)):
            return None
        proposal = propose_join(catalog)
        if proposal is None or (proposal.in_doubt and not (request.join or request.fields)):
            return None
        first = Hdf5Catalog(catalog.origin, catalog.file, proposal.groups[0], per_group=["."])
        entries = {name: first.entries()[name] for name in proposal.fields}
        beside = [x for x in _beside(catalog, proposal.groups) if not x.name.startswith("/")]
        inside = sum(math.prod(x.storage.shape) for x in entries.values()) * len(proposal.groups)
        if not request.fields and sum(x.size for x in largest_table(beside)) > inside:
            return None
        found.meanings = {name: first.meaning(x) for name, x in entries.items() if not x.problem}
    proposal = _only(proposal, request.fields, request.paths[0]) if request.fields else proposal

    found.left_out |= proposal.left_out
    found.describe({name: entries[name] for name in proposal.fields}, "")
    options = {"join": proposal.join, "per_group": proposal.per_group, "pad_to": proposal.pad_to}
    keywords = request.placement + [f"{name}={x!r}" for name, x in options.items() if x]
    found.load(call("jsd.from_hdf5", request.argument, repr(proposal.fields), *keywords))
    for catalog, groups in _joined(found):
        _add_the_rest(found, catalog, groups, proposal.fields)
    names = [field.name for field in found.fields]
    found.notes += _notes(
        proposal, len(found.program["data"].categories["group"]), found.rows, names
    )
    return found


def _catalogs(request: Request) -> Iterator[Hdf5Catalog]:
    return catalogs(origins_of(request.paths), request.group)


def _for_both(first: Proposal, other: Proposal, path: str) -> Proposal:
    """Arguments that also suit the later file at `path`."""
    join = first.join
    if join != other.join and isinstance(join, str) and isinstance(other.join, str):
        # These are patterns for groups, which may share any start.
        join = os.path.commonprefix([join, other.join]).rstrip("*") + "*"  # noqa: RUF071
    lacking = {
        name: other.left_out.get(name, f"is not in {path}")
        for name in first.fields
        if name not in other.fields
    }
    pad_to: Any = first.pad_to or other.pad_to
    if first.pad_to and other.pad_to and first.pad_to != other.pad_to:
        sizes = [x if isinstance(x, dict) else {"": x} for x in (first.pad_to, other.pad_to)]
        pad_to = {name: max(x.get(name, 0) for x in sizes) for name in sizes[0] | sizes[1]}
        pad_to = max(pad_to.values()) if "" in pad_to else pad_to
    return _without(dataclasses.replace(first, join=join, pad_to=pad_to), lacking)


def _only(proposal: Proposal, wanted: list[str], path: str) -> Proposal:
    """The proposal for the `wanted` datasets or subgroups of each group."""
    kept = set()
    for name in wanted:
        named = {x for x in proposal.fields if f"{x}/".startswith(f"{name.rstrip('/')}/")}
        if name in proposal.left_out:
            raise ValueError(
                f"{name} of the groups of {path} {proposal.left_out[name]}. Leave it out of "
                "--fields."
            )
        if not named:
            raise ValueError(
                f"the groups of {path} have no dataset {name!r}."
                f"{did_you_mean(name, proposal.fields)} Their fields are {proposal.fields}."
            )
        kept |= named
    return _without(proposal, {x: "is not in --fields" for x in proposal.fields if x not in kept})


def _without(proposal: Proposal, left_out: dict[str, str]) -> Proposal:
    pad_to = proposal.pad_to
    if isinstance(pad_to, dict):
        pad_to = {name: size for name, size in pad_to.items() if name not in left_out} or None
    return dataclasses.replace(
        proposal,
        fields=[name for name in proposal.fields if name not in left_out],
        per_group=[name for name in proposal.per_group if name not in left_out],
        pad_to=pad_to,
        left_out=proposal.left_out | left_out,
    )


def _joined(found: Survey) -> Iterator[tuple[Hdf5Catalog, list[str]]]:
    """Each file, and its groups that were joined. With several files, a label is `file:group`."""
    labels = collections.deque(found.program["data"].categories["group"])
    for catalog in _catalogs(found.request):
        prefix, groups = f"{catalog.name}:" if found.files[1:] else "", []
        while labels and labels[0].startswith(prefix):
            groups.append(absolute(catalog.base, labels.popleft().removeprefix(prefix)))
        if groups:
            yield catalog, groups


def _beside(catalog: Hdf5Catalog, groups: list[str]) -> Iterator[Entry]:
    """All entries outside `groups`, without a walk through those."""
    above = {str(parent) for path in groups for parent in pathlib.PurePosixPath(path).parents}
    passed = above.union(groups)
    for parent in sorted(above):
        for name in link_names(catalog.node(parent).id):
            if (path := absolute(parent, name)) not in passed:
                yield from catalog.under(path)


def _add_the_rest(found: Survey, catalog: Hdf5Catalog, groups: list[str], used: list[str]) -> None:
    """Accounts for what lies beside the groups, or only in later ones."""
    for entry in _beside(catalog, groups):
        found.left_out.setdefault(
            absolute(catalog.base, entry.name), "is outside the joined groups"
        )
    seen: set[str] = set()
    for path in groups:
        links = link_names(open_object(catalog.file.id, path), nested=True)
        if not seen.issuperset(links):
            seen.update(links)
            for entry in catalog.under(path):
                if (
                    name := absolute(catalog.base, entry.name).removeprefix(f"{path}/")
                ) not in used:
                    found.left_out.setdefault(name, f"is in {path}, but not in every group")


def _attributes(found: Survey) -> Iterator[Attributes]:
    """Those of the joined groups themselves have no place in a copy, and go into `left_out`."""
    paths = [pathlib.PurePosixPath(field.path) for field in found.fields]
    steps = dict.fromkeys(str(x) for path in paths for x in (*reversed(path.parents[:-1]), path))
    for catalog, groups in _joined(found):
        for parent in reversed(pathlib.PurePosixPath(groups[0]).parents):
            yield Attributes(catalog.name, "/", catalog.attrs(str(parent)))
        for group in groups[:_MOST_GROUPS]:
            for name in catalog.attrs(group):
                found.left_out.setdefault(f"*@{name}", "is an attribute of the joined groups")
            for step in steps:
                yield Attributes(f"{catalog.name}:{group}", step, catalog.attrs(group + step))
        if groups[_MOST_GROUPS:]:
            reason = f"are the attributes, if any, after a file's first {_MOST_GROUPS} groups"
            found.left_out["*@*"] = reason


def _notes(proposal: Proposal, groups: int, rows: int, names: list[str]) -> list[str]:
    note = (
        f"{groups:,} like groups are set end to end, and the field 'group' is the number of a "
        "row's group."
    )
    if proposal.per_group:
        note += f" Each row repeats its group's {text.listing(proposal.per_group)}."
    if rows > groups:
        note += (
            " For whole groups or windows within them, use data.group_by('group') or "
            "data.windows(length, groups='group')."
        )
    notes = [f"{note} To take the groups as fields side by side instead, pass --nojoin."]
    if padded := [
        name for name in proposal.fields if f"{name}_mask" in names[len(proposal.fields) :]
    ]:
        notes.append(
            f"Rows of {text.listing(padded)} differ in length, so their last entry repeats. Count "
            f"only the entries where the mask, such as '{padded[0]}_mask', is true."
        )
    return notes
