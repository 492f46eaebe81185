"""What a cache's rows are made from, as a digest: their sources, views, labels and functions.

A cache is rebuilt on any doubt, so nothing here makes allowance for rounding. How the digest is
made is part of a cache's format.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax_sgmc_data.base.failures import Failure, attempt
from jax_sgmc_data.base.fields import describe
from jax_sgmc_data.base.likeness import digest_of
from jax_sgmc_data.base.references import UnknownError, fingerprint_of
from jax_sgmc_data.sources.source import Derived, Table
from jax_sgmc_data.transforms.same_rows import KnownRows, label_digests

# Of a source whose rows come from Python, this many are made twice, to see if it is a simulator.
_REPEATED_ROWS = 2


class Stamp(NamedTuple):
    """The digest, and how many rows of each source it covers."""

    digest: str
    sampled: list[int]


class Ingredients:
    """Looks at the functions at once, before a call can change them, and at the rows on demand.

    Args:
        version: The user's word for the functions, which are then not looked at.
        functions: Each with its name, which errors show.
        items: Sources that have no rows, such as a stream's list.
        table: The rows, if they have numbers. Its functions and sources are found here.
    """

    def __init__(
        self,
        version: Any,
        functions: Sequence[tuple[str, Any]] = (),
        items: Sequence[tuple[str, Any]] = (),
        table: Table | None = None,
    ) -> None:
        tables = list(_tables_in(table)) if table is not None else []
        views = [x for x in tables if isinstance(x, Derived)]
        functions = [*functions, *(each for view in views for each in view.functions())]
        self._version = version
        self._form = [*map(_form, tables), *(cast for view in views for cast in view.casts())]
        self._known = [_known(*x) for x in (*items, *(functions if version is None else ()))]
        self._sources = [(x, x.witness()) for x in tables if not isinstance(x, Derived)]
        # A user's own object may count its reads, so it is looked at before any.
        own = [(id(x), witness) for x, witness in self._sources if x.first_rows]
        self._objects = {number: _known("the source", witness) for number, witness in own}
        self._in_part = {
            number: fingerprint_of(witness, in_part=True)
            for number, witness in own
            if isinstance(self._objects[number], Failure)
        }
        self._stamps: list[Stamp] = []

    def stamp(self, sampled: Any = None) -> Stamp:
        """To compare with an earlier stamp, pass its `sampled`."""
        if not (isinstance(sampled, list) and len(sampled) == len(self._sources)):
            sampled = self._stamps[0].sampled if self._stamps else None
        for stamp in self._stamps:
            if stamp.sampled == sampled:
                return stamp
        parts, sizes = [*self._form, *map(self._needed, self._known)], []
        for number, (source, witness) in enumerate(self._sources):
            size, digest = self._source(source, witness, sampled and sampled[number])
            parts.append(digest)
            sizes.append(size)
        self._stamps.append(Stamp(digest_of(*parts), sizes))
        return self._stamps[-1]

    def _source(self, source: Table, witness: Any, size: int | None) -> tuple[int, Any]:
        """How many rows were read, and what the source is known by."""
        if witness is None:
            size = len(source)
        elif source.first_rows and is_random(source):
            return 0, self._needed(self._objects[id(source)])
        rows = KnownRows.of(source, size or None, share=1 / len(self._sources))
        if rows.size >= len(source):
            return rows.size, rows.values.bits
        known = self._in_part.get(id(source)) or self._objects.get(id(source))
        return rows.size, (rows.values.bits, known or fingerprint_of(witness, in_part=True))

    def _needed(self, known: str | Failure) -> str | None:
        """A digest, unless there is none and a version stands in for it."""
        if not isinstance(known, Failure):
            return known
        if self._version is None:
            raise known.error
        return None


def is_random(table: Table, size: int = _REPEATED_ROWS) -> bool:
    """Whether some rows come out differently each time, as a simulator's do."""
    return bool(KnownRows.of(table, size).difference(KnownRows.of(table, size)))


def _known(name: str, value: Any) -> str | Failure:
    def look() -> str:
        try:
            return fingerprint_of(value)
        except UnknownError as error:
            raise ValueError(
                f"cache cannot tell when {name} changes, because it refers to {error}. Pass "
                "version=1, and raise that whenever you change what it gives."
            ) from None

    return attempt(look)


def _form(table: Table) -> Any:
    shape = len(table.parts) if isinstance(table, Derived) else "source"
    return shape, table.fingerprint(), describe(table.spec), sorted(label_digests(table).items())


def _tables_in(table: Table) -> Iterator[Table]:
    """The table, and then all that each of its parts is made of."""
    waiting = [table]
    while waiting:
        yield (table := waiting.pop())
        waiting += reversed(table.parts) if isinstance(table, Derived) else ()
