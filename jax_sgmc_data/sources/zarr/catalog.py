"""What a Zarr store holds."""

import base64
import posixpath
import struct
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.base.warning import warn
from jax_sgmc_data.sources.catalog.assembly import table_of
from jax_sgmc_data.sources.catalog.conventions import absolute, encoding
from jax_sgmc_data.sources.catalog.entries import Entry, Fault, Problem, Storage
from jax_sgmc_data.sources.catalog.tree import Member, TreeCatalog, Unopenable
from jax_sgmc_data.sources.chunked_column import ChunkedColumn
from jax_sgmc_data.sources.columns import Column
from jax_sgmc_data.sources.files import OTHER_READERS
from jax_sgmc_data.sources.source import Table
from jax_sgmc_data.sources.zarr.arrays import UNEVEN_CHUNKS, ZarrChunks, why_unreadable
from jax_sgmc_data.sources.zarr.stores import Location, locate_all


def zarr_table(
    stores: Any, filesystem: Any, fields: Any, group: str, axis: int, raw: bool
) -> Table:
    """The body of `from_zarr`."""
    axis = whole_number("axis", axis, -32, 31)
    return table_of(
        (ZarrCatalog(x, group, axis) for x in locate_all(stores, filesystem)), fields, raw
    )


class ZarrCatalog(TreeCatalog):
    """The arrays under `group` at a location. If that is an array itself, its name is `"."`."""

    noun = "array"

    def __init__(self, location: Location, group: str = "/", axis: int = 0) -> None:
        self.location = location
        self._nodes: dict[str, Any] = {}
        self.top = top = absolute("/", location.path)
        try:
            is_store = self.node(top) is not None
        except Unopenable as error:
            raise ValueError(f"{location.name}:{top} {error}.") from error
        if not is_store:
            raise ValueError(
                f"{location.name} has no zarr.json, .zgroup or .zarray at {top!r}, so it is no "
                "Zarr "
                f"store. For several stores, pass a glob such as '*.zarr'. {OTHER_READERS}"
            )
        super().__init__(location.name, absolute(top, group.strip("/")), axis)

    def node(self, path: str) -> Any:
        if path not in self._nodes:
            try:
                self._nodes[path] = self.location.node(path.strip("/"))
            except (ValueError, TypeError, KeyError, zipfile.BadZipFile) as error:
                if "rectilinear" in str(error).lower():
                    raise Unopenable(UNEVEN_CHUNKS) from error
                raise Unopenable(
                    f"cannot be opened: zarr cannot read its metadata ({error}). If the store is "
                    "corrupt, restore it from a copy"
                ) from error
        return self._nodes[path]

    def attrs(self, path: str) -> Mapping[str, Any]:
        attrs = dict(super().attrs(path))
        if "_ARRAY_DIMENSIONS" in attrs and "_FillValue" not in attrs:
            # In version 2, xarray keeps its fill value as Zarr's. That is 0 if nobody set it.
            if fill := self.node(path).metadata.fill_value:
                attrs["_FillValue"] = fill
        elif isinstance(fill := attrs.get("_FillValue"), str) and fill[11:] == "=":
            (attrs["_FillValue"],) = struct.unpack("<d", base64.b64decode(fill))  # As xarray does.
        return attrs

    def children(self, path: str) -> list[str]:
        return self.location.children(path.strip("/"))

    def read(self, path: str) -> np.ndarray:
        if self.shape(path) is None:
            raise ValueError(
                f"{self.name}:{path} is missing, so the store is damaged. Restore it from a copy."
            )
        return self.location.stored(self.node(path)).read_all()

    def scales(self, path: str) -> list[str | None]:
        if self.shape(path) is None:
            return []
        names = getattr(self.node(path).metadata, "dimension_names", None)
        names = names or self.attrs(path).get("_ARRAY_DIMENSIONS", ())
        return [name and absolute(posixpath.dirname(path), name) for name in names]

    def storage(self, path: str) -> Storage:
        array = self.node(path)
        codecs = [*array.filters, *array.compressors]
        names = [getattr(codec, "codec_id", None) or codec.to_dict()["name"] for codec in codecs]
        return Storage(array.shape, array.chunks, (*names, *["shards"] * bool(array.shards)))

    def members(self, path: str) -> Iterator[Member]:
        reason = why_unreadable(self.node(path))
        yield Member(
            (), (), self.node(path).dtype, Problem(Fault.UNREADABLE, reason) if reason else None
        )

    def arrays(self, entries: Sequence[Entry]) -> list[Column]:
        path, _, _, axis, *_ = entries[0].place
        array = self.node(path)
        is_sparse = encoding(self, posixpath.dirname(path)) in ("csr_matrix", "csc_matrix")
        if is_sparse and array.size and self.location.stored_chunks(array) < array.nchunks:
            warn(
                f"{entries[0].label} lacks some chunks, which read as zeros. A sparse matrix "
                "rarely stores that many, so check that the store was copied whole."
            )
        return [ChunkedColumn(ZarrChunks(self.location, array, axis))] * len(entries)
