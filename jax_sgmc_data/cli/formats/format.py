"""The one survey of files: which entries form the table, and the code that loads them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from jax_sgmc_data.cli.survey import Attributes, Request, Survey, call
from jax_sgmc_data.sources.catalog.entries import Catalog, Entry, Fault, Listing
from jax_sgmc_data.sources.catalog.selection import largest_table, select, why_unnamed_is_out


class Format:
    """A format of files. A plain one sets the first few attributes, and overrides no method.

    Attributes:
        name: What people call it.
        suffixes: How the names of its files end, in lower case.
        starts: The bytes with which its files begin.
        catalog: Makes the catalogue of one path.
        constructor: The function of `jsd` that takes the paths, and then a list of fields.
        flags: Those that it takes, among the flags that only some formats do.
        read_by: How a field is read, unless it has a `Column` that tells.
    """

    name: str
    suffixes: tuple[str, ...] = ()
    starts: tuple[bytes, ...] = ()
    catalog: Callable[[str], Listing]
    constructor: str
    flags: tuple[str, ...] = ("fields",)
    read_by = "memory"

    def survey(self, request: Request) -> Survey:
        """The wanted fields, or else the largest table in the first file."""
        found = Survey(request, self.attributes)
        used: dict[str, Entry] = {}
        for number, catalog in enumerate(self.catalogs(found)):
            if not number:
                used = self._choose(found, catalog)
                if used and (instead := self.examine(found, catalog, used)):
                    return instead()
            for name in self.names_in(found, catalog):
                if name not in used and name.removesuffix("/codes") not in used:
                    outside = name.startswith("/")
                    reason = "is outside --group" if outside else f"is not in {found.files[0]}"
                    found.left_out.setdefault(name, reason)
        found.describe(used, self.read_by)
        if used and not found.obstacle:
            found.load(self.source(found, used))
            self.remark(found, used)
        return found

    def catalogs(self, found: Survey) -> Iterable[Any]:
        """The catalogue of each file, or one of them all."""
        return map(type(self).catalog, found.files)

    def names_in(self, found: Survey, catalog: Any) -> Iterable[str]:
        """All that a file holds."""
        return catalog.entries()

    def why_not(self, found: Survey, catalog: Any, entry: Entry) -> str | None:
        """Why an entry that could be loaded is no field by default."""
        reason = why_unnamed_is_out(entry)
        return reason and reason.replace("if it is named", "if it is in --fields")

    def examine(
        self, found: Survey, catalog: Any, used: dict[str, Entry]
    ) -> Callable[[], Survey] | None:
        """Adds notes or an obstacle, while the first file is open. It may give another survey."""
        return None

    def source(self, found: Survey, used: dict[str, Entry]) -> str:
        """The expression for a `Dataset` of the `used` entries."""
        return call(f"jsd.{self.constructor}", found.request.argument, *found.fields_argument(used))

    def remark(self, found: Survey, used: dict[str, Entry]) -> None:
        """Adds notes, once the rows are loaded."""

    def attributes(self, found: Survey) -> Iterator[Attributes]:
        """What a copy should keep beside the rows."""
        return iter(())

    def _choose(self, found: Survey, catalog: Listing) -> dict[str, Entry]:
        """The entries that become fields. It notes why the others do not."""
        wanted, entries = found.request.fields, catalog.entries()
        reasons = {name: x.problem.text for name, x in entries.items() if x.problem}
        if wanted:
            chosen = [x for name in wanted for x in jax.tree.leaves(select(catalog, name, False))]
            select(catalog, wanted, warns=False)  # Together, they have to form a table.
        else:
            for name, entry in entries.items():
                if name not in reasons and (reason := self.why_not(found, catalog, entry)):
                    reasons[name] = reason
                elif entry.problem and entry.problem.fault is Fault.UNREADABLE:
                    found.unreadable = found.unreadable or f"{entry.label} {entry.problem.text}"
            chosen = largest_table(x for name, x in entries.items() if name not in reasons)
        used = {entry.name: entry for entry in chosen}
        for name, entry in entries.items():
            if name not in used and name.removesuffix("/codes") not in used:
                found.left_out[name] = reasons.get(name) or (
                    "is not in --fields" if wanted else _misfit(entry, chosen)
                )
        for entry in chosen if isinstance(catalog, Catalog) else ():
            found.meanings[entry.name] = catalog.meaning(entry)  # type: ignore[attr-defined]
        return used


def _misfit(entry: Entry, chosen: list[Entry]) -> str:
    dimension = next(filter(None, (each.dimension for each in chosen)), None)
    if entry.length == chosen[0].length:
        return f"lies along {entry.dimension!r}, but the fields lie along {dimension!r}"
    return f"has {entry.length} rows, but the fields have {chosen[0].length}"
