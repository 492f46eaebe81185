"""One table from the catalogues of any number of files."""

import contextlib
from collections.abc import Generator, Iterable
from typing import Any

import jax

from jax_sgmc_data.base.fields import PyTree, describe
from jax_sgmc_data.sources.catalog.agreement import Agreement
from jax_sgmc_data.sources.catalog.entries import Catalog
from jax_sgmc_data.sources.catalog.selection import select
from jax_sgmc_data.sources.columns import Columns
from jax_sgmc_data.sources.concatenated import Concatenated
from jax_sgmc_data.sources.legends import joint_legends
from jax_sgmc_data.sources.ragged import with_ragged_columns
from jax_sgmc_data.sources.source import Table


def table_of(catalogs: Iterable[Catalog], fields: Any = None, raw: bool = False) -> Table:
    """The `fields` of each catalogue, lined up and set end to end.

    It is done with each catalogue before it takes the next, so a generator may keep a file open
    for just that long. With `raw`, stored numbers pass even if they are not the values.
    """
    tables = []
    for tree in with_ragged_columns(columns_of(catalogs, fields, raw)):
        tables.append(Columns(tree))
        tables[-1].close()  # Making a matrix reads its columns.
    if len(tables) == 1:
        return tables[0]
    return Concatenated(tables, legends=joint_legends([table.legends for table in tables]))


def columns_of(catalogs: Iterable[Catalog], fields: Any = None, raw: bool = False) -> list[PyTree]:
    """The pytree of columns of each catalogue, as `table_of` joins them."""
    agreements: list[Agreement] = []
    first: tuple[str, PyTree] | None = None
    is_lazy = isinstance(catalogs, Generator)
    with contextlib.closing(catalogs) if is_lazy else contextlib.nullcontext():  # type: ignore[type-var]
        for catalog in catalogs:
            tree = select(catalog, fields, warns=first is None)
            first = first or (catalog.name, tree)
            _check_alike(catalog.name, tree, *first)
            entries = jax.tree.leaves(tree)
            agreements = agreements or [Agreement(raw) for _ in entries]
            columns = catalog.columns(entries)
            for agreement, column, entry in zip(agreements, columns, entries, strict=True):
                agreement.add(column, entry, catalog.meaning(entry))
                column.close()
    assert first is not None
    by_file = zip(*(agreement.settled() for agreement in agreements), strict=True)
    return [jax.tree.unflatten(jax.tree.structure(first[1]), columns) for columns in by_file]


def _check_alike(name: str, tree: PyTree, first_name: str, first: PyTree) -> None:
    def form(tree: PyTree) -> Any:
        return [(path, entry.spec.shape) for path, entry in jax.tree.leaves_with_path(tree)]

    if form(tree) != form(first):
        own, expected = (describe(jax.tree.map(lambda x: x.spec, each)) for each in (tree, first))
        raise ValueError(
            f"{name} has rows of {own}, but {first_name} has rows of {expected}. All files need "
            "the same fields and shapes. Leave out the file, or those that differ with fields=."
        )
