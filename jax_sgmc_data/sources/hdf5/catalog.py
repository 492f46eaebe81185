"""What an HDF5 file holds."""

import contextlib
import functools
import math
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

import h5py
import numpy as np

from jax_sgmc_data.sources.catalog import meaning
from jax_sgmc_data.sources.catalog.conventions import absolute, text
from jax_sgmc_data.sources.catalog.entries import Entry, Fault, Meaning, Problem, Storage
from jax_sgmc_data.sources.catalog.tree import Member, TreeCatalog, Unopenable
from jax_sgmc_data.sources.columns import Column
from jax_sgmc_data.sources.hdf5 import filters
from jax_sgmc_data.sources.hdf5.fields import Field, members_of
from jax_sgmc_data.sources.hdf5.gaps import rows_with_gaps
from jax_sgmc_data.sources.hdf5.geometry import backing_files
from jax_sgmc_data.sources.hdf5.handles import Origin
from jax_sgmc_data.sources.hdf5.readers import StoredDataset


class Hdf5Catalog(TreeCatalog):
    """The datasets under `group`, which is named from the open group `root`."""

    noun = "dataset"

    def __init__(
        self,
        origin: Origin,
        root: h5py.Group,
        group: str = "/",
        axis: int = 0,
        memory_map: bool = True,
        per_group: Sequence[str] | None = None,
    ) -> None:
        self.origin, self.file, self._memory_map = origin, root.file, memory_map
        self._nodes: dict[str, Any] = {}
        super().__init__(origin.name, absolute(root.name, group.lstrip("/")), axis, per_group)
        if self.shape(self.base) is not None:
            raise ValueError(f"{self.name} has no group {self.base!r}. Name datasets with fields=.")

    def node(self, path: str) -> Any:
        if path not in self._nodes:
            self._nodes[path] = self._open(path)
        return self._nodes[path]

    def children(self, path: str) -> list[str]:
        node = self.node(path)
        return list(node) if isinstance(node, h5py.Group) else []

    def read(self, path: str) -> np.ndarray:
        label, dataset = f"{self.name}:{path}", self.node(path)
        if not isinstance(dataset, h5py.Dataset):
            raise ValueError(f"{label} is missing, so the file is damaged. Restore it from a copy.")
        list(backing_files(label, dataset))  # Raises if it cannot be read.
        return dataset[...]

    def scales(self, path: str) -> list[str | None]:
        attrs = self.attrs(path)
        if text(attrs, "CLASS") == "DIMENSION_SCALE":
            return [path]
        return [self.target(next(iter(each), None)) for each in attrs.get("DIMENSION_LIST", ())]

    def target(self, reference: Any) -> str | None:
        if isinstance(reference, h5py.Reference):
            with contextlib.suppress(KeyError, RuntimeError, ValueError):  # A stale one.
                return self.file[reference].name
        return None

    def storage(self, path: str) -> Storage:
        dataset = self.node(path)
        codecs = tuple(each.title for each in filters.filters_of(dataset))
        return Storage(dataset.shape, dataset.chunks, codecs)

    def members(self, path: str) -> Iterator[Member]:
        dataset = self.node(path)
        is_matlab, obstacle = "MATLAB_class" in dataset.attrs, _obstacle(dataset)

        def split(names: tuple[str, ...], shape: tuple[int, ...], dtype: Any) -> Iterator[Member]:
            while dtype.subdtype:
                shape, dtype = shape + dtype.shape, dtype.base
            if is_matlab and dtype.names == ("real", "imag"):
                dtype = np.result_type(dtype["real"], np.complex64)
            for name in dtype.names or ():
                yield from split((*names, name), shape, dtype[name])
            if not dtype.names:
                problem = _type_problem(dataset, dtype) or obstacle
                yield Member(names, shape, _meant_type(dataset, names, dtype), problem)

        try:
            yield from split((), (), dataset.dtype)
        except (TypeError, ValueError) as error:
            yield Member(
                (),
                (),
                np.dtype("V1"),
                Problem(Fault.TYPE, f"has a type that NumPy lacks ({error})"),
            )

    def arrays(self, entries: Sequence[Entry]) -> list[Column]:
        path, _, _, axis, *_ = entries[0].place
        dataset = self.node(path)
        members = members_of(dataset, entries)
        stored = StoredDataset(self.origin, path, dataset, members, axis, self._memory_map)
        return [Field(entry, stored) for entry in entries]

    def meaning(self, entry: Entry) -> Meaning:
        found, dataset = super().meaning(entry), self.node(entry.place.path)
        if entry.is_text or not isinstance(dataset, h5py.Dataset):
            return found
        rows = rows_with_gaps(entry.label, dataset, entry.place.axis)
        return found._replace(
            missing=found.missing._replace(unwritten=self._netcdf_fill(dataset), rows=rows)
        )

    def advice(self, entries: Sequence[Entry]) -> str:
        names = {posixpath.basename(entry.name) for entry in entries}
        are_alike = entries and len(names) <= len(entries) // 2
        advice = " To set like groups end to end, name them with join=, as in join='*'."
        return super().advice(entries) or advice * bool(are_alike)

    def _open(self, path: str) -> Any:
        try:
            node = self.file[path]
        except ConnectionError:
            raise
        except (KeyError, OSError, RuntimeError, TypeError, ValueError):
            link = self._link(path)
        else:
            # From a Python object, HDF5 reads the other file of a link out of that same object.
            if self.file.driver == "fileobj" and node.id.fileno != self.file.id.fileno:
                raise Unopenable("lies in another file, which HDF5 can reach only by a path")
            return node
        if isinstance(link, h5py.HardLink):
            raise Unopenable("cannot be opened, so the file is damaged")
        if link is not None:
            raise Unopenable(f"is a broken link ({link!r})")
        return None

    def _link(self, path: str) -> Any:
        try:
            return self.file.get(path or "/", getlink=True)
        except (KeyError, RuntimeError, TypeError, ValueError):  # The path leads through a dataset.
            return None

    @functools.cached_property
    def _is_netcdf(self) -> bool:
        return "_NCProperties" in self.file.attrs

    def _netcdf_fill(self, dataset: h5py.Dataset) -> Any:
        """The number that marks a missing entry, if this is a netCDF variable that states none."""
        fill, attrs = meaning.default_fill(dataset.dtype), dataset.attrs
        if fill is None or "_FillValue" in attrs:
            return None
        # Before version 4.4.1, netCDF left no mark on a file.
        unmarked = "DIMENSION_LIST" in attrs and dataset.fillvalue == fill
        if not (self._is_netcdf or "_Netcdf4Dimid" in attrs or unmarked):
            return None
        # Bytes often use all their 256 values, so theirs counts only after a sign of a gap.
        return fill if fill.itemsize > 1 or _has_unwritten_part(dataset, fill) else None


def _has_unwritten_part(dataset: h5py.Dataset, fill: Any) -> bool:
    """Whether a chunk is lacking, or all of the last row is `fill`."""
    if dataset.chunks:
        counts = (-(-n // size) for n, size in zip(dataset.shape, dataset.chunks, strict=True))
        if dataset.id.get_num_chunks() < math.prod(counts):
            return True
    return bool(dataset.size and np.all(dataset[(-1,) * min(dataset.ndim, 1)] == fill))


def _obstacle(dataset: h5py.Dataset) -> Problem | None:
    """A filter or another file that the values depend on, and that is missing."""
    try:
        list(backing_files("", dataset))
    except OSError as error:
        reason = str(error).strip().rstrip(".")
        return Problem(
            Fault.UNREADABLE, "cannot be read" * reason.startswith(":") + reason, type(error)
        )
    return None


def _type_problem(dataset: h5py.Dataset, dtype: np.dtype) -> Problem | None:
    if dataset.shape is None:
        return Problem(Fault.SHAPE, "holds nothing")
    if text(dataset.attrs, "MATLAB_class") == "char":
        return Problem(Fault.TYPE, "holds strings of MATLAB's, which JAX cannot")
    if h5py.check_ref_dtype(dtype):
        return Problem(Fault.TYPE, "holds references, which JAX cannot")
    if h5py.check_vlen_dtype(dtype) and not h5py.check_string_dtype(dtype):
        return Problem(
            Fault.UNEVEN,
            "holds rows of different lengths. Pass jsd.ragged(dataset[:]) to from_arrays",
        )
    return None


def _meant_type(dataset: h5py.Dataset, members: tuple[str, ...], dtype: np.dtype) -> np.dtype:
    """The type that the writer meant, where h5py reports another."""
    if h5py.check_string_dtype(dtype):
        return np.dtype("U1")
    if dtype == np.uint8 and "CLASS" in dataset.attrs:
        stored = _element_type(dataset.id.get_type())
        for member in members:
            stored = _element_type(stored.get_member_type(stored.get_member_index(member.encode())))
        if stored.get_class() == h5py.h5t.BITFIELD:  # How PyTables and pandas store bool.
            return np.dtype(bool)
    return dtype


def _element_type(stored: Any) -> Any:
    return _element_type(stored.get_super()) if stored.get_class() == h5py.h5t.ARRAY else stored
