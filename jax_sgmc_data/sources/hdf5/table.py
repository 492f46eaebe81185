"""HDF5 files as a table."""

from collections.abc import Iterator
from typing import Any

import h5py

from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.sources.catalog.assembly import columns_of, table_of
from jax_sgmc_data.sources.hdf5.catalog import Hdf5Catalog
from jax_sgmc_data.sources.hdf5.groups import Joining, joined_table
from jax_sgmc_data.sources.hdf5.handles import Origin, origins_of
from jax_sgmc_data.sources.source import Table


def hdf5_table(
    origins: list[Origin],
    fields: Any,
    group: str,
    axis: int,
    memory_map: bool,
    raw: bool,
    joining: Joining,
) -> Table:
    """The body of `from_hdf5`."""
    axis = whole_number("axis", axis, -32, 31)
    if joining.join is not None:
        return joined_table(origins, fields, group, axis, memory_map, raw, joining)
    if joining.per_group or joining.pad_to is not None:
        raise ValueError(
            "per_group and pad_to are for groups that are joined. Name those with join=, as in "
            "join='episode_*'."
        )
    return table_of(catalogs(origins, group, axis, memory_map), fields, raw)


def catalogs(origins: list[Origin], *arguments: Any) -> Iterator[Hdf5Catalog]:
    """The catalogue of each file, which is open until the next is asked for."""
    for origin in origins:
        with origin.root() as root:
            yield Hdf5Catalog(origin, root, *arguments)


def backed_column(array: Any) -> PyTree | None:
    """A column that leaves a backed AnnData's `X` on disk, or None if `array` is nothing like it.

    `X` is an `h5py.Dataset`, or anndata's wrapper of a sparse group. Whoever passes arrays gets
    their stored numbers.
    """
    is_wrapper = type(array).__module__.partition(".")[0] == "anndata"
    node = getattr(array, "group", None) if is_wrapper else array
    if not isinstance(node, h5py.Group if is_wrapper else h5py.Dataset):
        return None
    if not node:
        raise ValueError("the HDF5 file is closed. Keep it open, or pass its path to from_hdf5.")
    if node.name is None:
        return None  # It has no link to be found by.
    return columns_of(catalogs(origins_of(node.file)), node.name, raw=True)[0]
