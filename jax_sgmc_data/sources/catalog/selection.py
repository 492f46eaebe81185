"""Which entries of a catalogue `fields` stands for, and why some do not form a table."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.base.warning import warn
from jax_sgmc_data.sources.catalog.entries import Entry, Fault, Listing
from jax_sgmc_data.sources.choice import Ragged, did_you_mean, is_ragged, shaped

_MOST_LISTED = 40


def select(catalog: Listing, fields: Any, warns: bool = True) -> PyTree:
    """A pytree of entries in the shape that `fields` asks for, checked to form one table."""

    def named(name: str | None) -> PyTree:
        found = catalog.find(name)
        if not found:
            names = catalog.names()
            raise ValueError(
                f"{catalog.whereabouts} has no {catalog.noun}"
                f"{'s' if name is None else f' {name!r}'}."
                + (
                    f"{did_you_mean(name, names)} The names are {names[:_MOST_LISTED]}."
                    if name
                    else ""
                )
                + catalog.advice([])
            )
        if isinstance(found, Entry) or (name is not None and catalog.takes_text_with_group):
            return found
        return numbers_among(catalog, found, warns)

    tree = named(None) if fields is None else shaped(fields, named)
    entries = jax.tree.leaves(tree)
    if not entries:
        raise ValueError("fields is empty. Name at least one.")
    nodes = jax.tree.leaves(tree, is_leaf=is_ragged)
    # Of a ragged field, only the lengths have one entry a row.
    per_row = jax.tree.leaves([x.lengths if isinstance(x, Ragged) else x for x in nodes])
    rows = [entry for entry in per_row if entry.length is not None]
    for entry in entries:
        if entry.problem and not (
            catalog.reads_lists and entry not in per_row and entry.problem.fault is Fault.UNEVEN
        ):
            raise entry.problem.error(
                f"{entry.label} {entry.problem.text}. {_advice(catalog, entries)}"
            )
    dimension = next(filter(None, (entry.dimension for entry in rows)), None)
    for entry in rows:
        if entry.length != rows[0].length:
            finding = f"has {entry.length} rows, but {rows[0].name} has {rows[0].length}"
        elif fields is None and entry.dimension not in (None, dimension):  # As long by chance.
            finding = f"lies along {entry.dimension!r}, but others lie along {dimension!r}"
        else:
            continue
        raise ValueError(f"{entry.label} {finding}. {_advice(catalog, entries)}")
    return tree


def numbers_among(
    catalog: Listing, found: dict[str, PyTree], warns: bool = True
) -> dict[str, PyTree]:
    """The entries that nobody named and that hold numbers. It warns of the others."""
    left_out = [(x, reason) for x in _in_order(found) if (reason := why_unnamed_is_out(x))]
    listing = _listing([f"{x.name!r} {reason}" for x, reason in left_out if not x.aside])
    kept = _without(found, {x for x, _ in left_out})
    if not kept:
        raise ValueError(f"{catalog.name} has no {catalog.noun} of numbers.{listing}")
    if listing and warns:
        warn(
            f"these {catalog.noun}s of {catalog.name} are left out. To be rid of this warning, "
            f"name those that you want.{listing}"
        )
    return kept


def why_unnamed_is_out(entry: Entry) -> str | None:
    """A damaged entry is not left out in passing, but is an error."""
    if entry.aside:
        return entry.aside
    if entry.problem:
        return entry.problem.text if entry.problem.is_harmless else None
    return "holds text, which comes as codes if it is named" if entry.is_text else None


def largest_table(entries: Iterable[Entry]) -> list[Entry]:
    """The loadable entries of one length and dimension that hold the most values together."""
    tables = collections.defaultdict(list)
    for entry in entries:
        if not entry.problem and entry.length is not None:
            tables[entry.length].append(entry)
    table = max(tables.values(), key=lambda table: sum(x.size for x in table), default=[])
    by_size = sorted(table, key=lambda entry: (-entry.size, entry.name))
    dimension = next(filter(None, (entry.dimension for entry in by_size)), None)
    return [entry for entry in table if entry.dimension in (None, dimension)]


def _in_order(tree: PyTree) -> list[Entry]:
    return (
        [x for each in tree.values() for x in _in_order(each)] if isinstance(tree, dict) else [tree]
    )


def _without(tree: dict[str, PyTree], entries: set[Entry]) -> dict[str, PyTree]:
    inner = {k: _without(x, entries) if isinstance(x, dict) else x for k, x in tree.items()}
    return {k: x for k, x in inner.items() if (x if isinstance(x, dict) else x not in entries)}


def _advice(catalog: Listing, entries: Sequence[Entry]) -> str:
    """Names the largest table among the entries, and lists them."""
    advice = f"Choose other {catalog.noun}s with fields=."
    if largest := largest_table(entries):
        advice = f"Load those that form a table with fields={[x.name for x in largest]}."
    lines = [
        f"{x.name} {x.problem.text}" if x.problem else f"{x.name}: {x.storage.shape} {x.spec.dtype}"
        for x in entries
    ]
    return f"{advice}{catalog.advice(entries)}" + f" Found:{_listing(lines)}" * (len(lines) > 1)


def _listing(lines: list[str]) -> str:
    if len(lines) > _MOST_LISTED:
        lines = [*lines[:_MOST_LISTED], f"and {len(lines) - _MOST_LISTED} more"]
    return "".join(f"\n  {line}" for line in lines)
