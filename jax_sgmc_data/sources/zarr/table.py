"""Zarr stores as a table."""

import itertools
import posixpath
import warnings
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.base.fields import PyTree, describe
from jax_sgmc_data.sources.chunked_column import ChunkedColumn
from jax_sgmc_data.sources.codes import Coded, as_labels, code_columns, coded_text
from jax_sgmc_data.sources.columns import Column, Columns
from jax_sgmc_data.sources.concatenated import Concatenated
from jax_sgmc_data.sources.hdf5.conventions import check_masks_are_chosen
from jax_sgmc_data.sources.source import Table
from jax_sgmc_data.sources.sparse import SparseColumn
from jax_sgmc_data.sources.zarr.arrays import ZarrChunks
from jax_sgmc_data.sources.zarr.catalog import Catalog, Entry
from jax_sgmc_data.sources.zarr.stores import locate_all

_IF_MISSING = (
    "Fill them in before saving. Of a categorical, you can also load its codes, as in "
    "'obs/kind/codes', and leave out the rows of -1 with filter()."
)


def zarr_table(stores: Any, fields: Any, group: str, axis: int) -> Table:
    """The body of `from_zarr`."""
    axis = whole_number("axis", axis, -32, 31)
    # The others are opened in turn, since there may be more zip files than a process may hold.
    catalogs = (Catalog(location, group, axis) for location in locate_all(stores))
    first = next(catalogs)
    chosen = first.select(fields)
    for entry in jax.tree.leaves(chosen):
        _warn_of_packing(first, entry)
    names, leaves = [first.location.name], [_fields(first, chosen)]
    for catalog in catalogs:
        tree = catalog.select(fields, warn=False)
        _check_alike(first, chosen, catalog, tree)
        names.append(catalog.location.name)
        leaves.append(_fields(catalog, tree))
    by_field = [
        code_columns(parts, _IF_MISSING) if isinstance(parts[0], Coded) else parts
        for parts in zip(*leaves, strict=True)
    ]
    structure = jax.tree.structure(chosen)
    tables = [Columns(jax.tree.unflatten(structure, x)) for x in zip(*by_field, strict=True)]
    for name, table in zip(names, tables, strict=True):
        if table.spec != tables[0].spec:
            raise _unlike(name, describe(table.spec), names[0], describe(tables[0].spec))
    return tables[0] if len(tables) == 1 else Concatenated(tables)


def _fields(catalog: Catalog, tree: PyTree) -> list[Column | Coded]:
    entries = jax.tree.leaves(tree)
    chosen = {entry.path: catalog.label(entry) for entry in entries}
    check_masks_are_chosen(chosen, catalog.encoding, catalog.values)
    return [_field(catalog, entry) for entry in entries]


def _field(catalog: Catalog, entry: Entry) -> Column | Coded:
    name, path = catalog.label(entry), entry.path
    if entry.kind == "text":
        return coded_text(name, np.moveaxis(catalog.values(path), catalog.axis, 0))
    if entry.kind == "categorical":
        labels, codes = as_labels(catalog.values(path, "categories")), catalog.values(path, "codes")
        return Coded(name, labels, codes, bool(catalog.node(path).attrs.get("ordered")))
    if entry.kind == "sparse":
        return _sparse(catalog, entry)
    column = ChunkedColumn(ZarrChunks(catalog.location, entry.array, catalog.axis))
    column.labels = catalog.labels(entry)
    if column.labels is not None and (missing := np.count_nonzero(catalog.values(path) < 0)):
        warnings.warn(
            f"{name} has {missing} missing value(s), which come as the code -1. Leave out those "
            "rows with filter(), or mask them in your step.",
            stacklevel=6,
        )
    return column


def _sparse(catalog: Catalog, entry: Entry) -> Column:
    name, starts = catalog.label(entry), catalog.values(entry.path, "indptr")
    arrays = [catalog.part(entry.path, part) for part in ("indices", "data")]
    for array in arrays:
        if (
            array.store.supports_listing
            and starts[-1]
            and array.nchunks_initialized < array.nchunks
        ):
            warnings.warn(
                f"{catalog.location.label(array.path)} lacks some chunks, which read as zeros. A "
                "sparse matrix rarely stores that many, so check that the store was copied whole.",
                stacklevel=1,
            )
    places, values = (ChunkedColumn(ZarrChunks(catalog.location, x, 0)) for x in arrays)
    if len(starts) != catalog.length(entry) + 1:
        raise ValueError(
            f"{name} is a damaged sparse matrix: it has {catalog.length(entry)} rows, but an "
            f"indptr of {len(starts)} entries. Save it again."
        )
    return SparseColumn(name, entry.shape[1 - catalog.axis % 2], starts, places, values)


def _warn_of_packing(catalog: Catalog, entry: Entry) -> None:
    if entry.kind == "array" and (packing := catalog.packing(entry)):
        listed = ", ".join(f"{name}={value}" for name, value in packing.items())
        warnings.warn(
            f"{catalog.label(entry)} has {listed}, which from_zarr does not apply: it gives the "
            "stored numbers. For the values, use from_xarray(xarray.open_zarr(...), dim).",
            stacklevel=4,
        )


def _check_alike(first: Catalog, chosen: PyTree, catalog: Catalog, tree: PyTree) -> None:
    """Refuses a store whose fields differ from the first one's, or would mean something else."""

    def outline(tree: PyTree) -> PyTree:
        return jax.tree.map(
            lambda x: "text" if x.kind in ("text", "categorical") else "numbers", tree
        )

    if outline(tree) != outline(chosen):
        raise _unlike(catalog.location.name, outline(tree), first.location.name, outline(chosen))
    for known, entry in zip(jax.tree.leaves(chosen), jax.tree.leaves(tree), strict=True):
        expected, found = first.meaning(known), catalog.meaning(entry)
        for aspect in expected | found:
            pairs = itertools.zip_longest(expected.get(aspect, ()), found.get(aspect, ()))
            for place, (theirs, own) in enumerate(pairs):
                if own != theirs and repr(own) != repr(theirs):  # NaN is like NaN.
                    advice = "Save both with the same ones, in the same order."
                    if aspect == "categories":
                        group = posixpath.dirname(catalog.name(entry))
                        advice = f"Name {group!r} in fields, which numbers them all together."
                    raise ValueError(
                        f"{catalog.label(entry)} and {first.label(known)} differ in their {aspect} "
                        f"({own!r} and {theirs!r}, at place {place}), so joining them would mix up "
                        f"what the numbers mean. {advice}"
                    )


def _unlike(name: str, rows: Any, first_name: str, first_rows: Any) -> ValueError:
    return ValueError(
        f"{name} has rows of {rows}, but {first_name} has rows of {first_rows}. All stores need "
        "the same fields, shapes and types. Leave out the store, or the fields that differ with "
        "fields=."
    )
