"""NumPy's own files, through memory maps."""

import contextlib
import dataclasses
import functools
import io
import math
import os
import posixpath
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree, native
from jax_sgmc_data.base.log import log
from jax_sgmc_data.sources.arrays import ArrayColumn, take_mapped_rows
from jax_sgmc_data.sources.catalog.assembly import columns_of
from jax_sgmc_data.sources.catalog.codes import text_column
from jax_sgmc_data.sources.catalog.entries import Catalog, Entry, Fault, Problem, Storage
from jax_sgmc_data.sources.columns import Column, Columns
from jax_sgmc_data.sources.files import OTHER_READERS, File
from jax_sgmc_data.sources.ragged import with_ragged_columns
from jax_sgmc_data.sources.source import CHEAP_BYTES

# NumPy's own limit would refuse a structured array of a few hundred columns.
_LONGEST_HEADER = 2**20


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """Where an array lies in a file. `entry` is its name in an archive that compresses it."""

    file: File
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    order: str
    entry: str | None = None

    def view(self, members: tuple[str, ...]) -> np.ndarray:
        if self.entry is None:
            array = self.file.mapped(self.offset, self.shape, self.dtype, order=self.order)
        else:
            array = self._loaded
        return functools.reduce(lambda x, member: x[member], members, array)

    @functools.cached_property
    def _loaded(self) -> np.ndarray:
        with _archive(self.file) as archive, archive.open(self.entry) as member:
            return np.lib.format.read_array(member, max_header_size=_LONGEST_HEADER)


class MappedColumn(Column):
    """A stored array, or one of its named members."""

    read_by = "memory map"

    def __init__(self, name: str, stored: StoredArray, members: tuple[str, ...]) -> None:
        array = stored.view(members)
        self.name, self.length = name, len(array)
        self.spec = jax.ShapeDtypeStruct(array.shape[1:], native(array.dtype))
        self._stored, self._members = stored, members

    def take(self, indices: np.ndarray) -> np.ndarray:
        with self._stored.file.unchanged(self.name):
            rows = take_mapped_rows(self._stored.view(self._members), indices)
        return rows.astype(self.spec.dtype, copy=False)

    def witness(self) -> Any:
        return self._stored.file.witness()

    def close(self) -> None:
        self._stored.file.close()


def npy_table(paths: PyTree) -> Columns:
    """The table of a pytree of `.npy` and `.npz` paths."""

    def columns(path: Any) -> PyTree:
        catalog = NpyCatalog(path)
        return columns_of([catalog], "" if "" in catalog.entries() else None)[0]

    return Columns(*with_ragged_columns([jax.tree.map(columns, paths)]))


class NpyCatalog(Catalog):
    """The arrays of an `.npz` file, or that of an `.npy` file, whose name is empty."""

    noun = "array"

    def __init__(self, path: Any) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"from_npy takes paths, not {type(path).__name__}. See from_arrays.")
        file = File(path)
        self.name = file.name
        self._tree = {
            name: self._split(name, stored, (), stored.shape, stored.dtype)
            for name, stored in _arrays(file).items()
        }

    def entries(self) -> dict[str, Entry]:
        return {entry.name: entry for entry in jax.tree.leaves(self._tree)}

    def find(self, name: str | None) -> PyTree:
        return self._tree.get("", self._tree) if name is None else super().find(name)

    def columns(self, entries: Sequence[Entry]) -> list[Column]:
        return [self._column(entry.label, entry.is_text, *entry.place) for entry in entries]

    def advice(self, entries: Sequence[Entry]) -> str:
        return " Pick what you need from np.load(path, mmap_mode='r'), and pass it to from_arrays."

    def _column(self, label: str, is_text: bool, stored: StoredArray, members: Any) -> Column:
        if is_text:
            return text_column(label, stored.view(members), "")
        if stored.entry is None:
            log.debug("%s is read by memory map: it is not compressed", label)
            return MappedColumn(label, stored, members)
        log.debug("%s is read into memory: it is compressed as a whole", label)
        return ArrayColumn(label, stored.view(members))

    def _split(
        self, name: str, stored: StoredArray, members: Any, shape: Any, dtype: Any
    ) -> PyTree:
        """An entry, or a dict of those of a structured type's members."""
        while dtype.subdtype:
            shape, dtype = shape + dtype.shape, dtype.base
        if dtype.names and not stored.dtype.hasobject:
            return {
                x: self._split(posixpath.join(name, x), stored, (*members, x), shape, dtype[x])
                for x in dtype.names
            }
        label = f"{self.name}:{name}" if name else self.name
        storage = Storage(shape, None, ("zip",) if stored.entry else ())
        if dtype.hasobject:
            text = (
                "holds pickled objects. Save it as an array of numbers, or as several with np.savez"
            )
            return Entry(name, label, problem=Problem(Fault.TYPE, text), storage=storage)
        return Entry.of_array(name, label, shape, dtype, storage=storage, place=(stored, members))


def _arrays(file: File) -> dict[str, StoredArray]:
    with open(file.path, "rb") as stream:
        if stream.read(2) != b"PK":
            stream.seek(0)
            return {"": _header(file.name, file, stream, 0, file.size)}
        with _archive(file) as archive:
            if {"data.npy", "format.npy", "shape.npy"} <= {*archive.namelist()}:
                raise ValueError(
                    f"{file.name} holds a sparse matrix. Load it with "
                    "from_arrays(scipy.sparse.load_npz(path)), which keeps it sparse."
                )
            _verify_small_entries(archive)
            return {
                entry.filename.removesuffix(".npy"): _member(file, stream, archive, entry)
                for entry in archive.infolist()
            }


@contextlib.contextmanager
def _archive(file: File) -> Iterator[Any]:
    try:
        with zipfile.ZipFile(file.path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{file.name} is a damaged .npz file: {error}.") from error


def _verify_small_entries(archive: zipfile.ZipFile) -> None:
    """A memory map bypasses an entry's checksum, so as many as is cheap are read through once."""
    stored = (entry for entry in archive.infolist() if entry.compress_type == zipfile.ZIP_STORED)
    left = CHEAP_BYTES
    for entry in sorted(stored, key=lambda entry: entry.file_size):
        left -= entry.file_size
        if left < 0:
            return
        with archive.open(entry) as member:
            while member.read(2**16):
                pass


def _member(
    file: File, stream: IO[bytes], archive: zipfile.ZipFile, entry: zipfile.ZipInfo
) -> StoredArray:
    name = f"{file.name}:{entry.filename.removesuffix('.npy')}"
    # The data follows the entry's local header, whose last two numbers size its variable parts.
    stream.seek(entry.header_offset + 26)
    start = entry.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
    with archive.open(entry) as member:
        stored = _header(name, file, member, start, entry.file_size)
    is_stored = entry.compress_type == zipfile.ZIP_STORED
    return stored if is_stored else dataclasses.replace(stored, entry=entry.filename)


def _header(name: str, file: File, stream: IO[bytes], start: int, size: int) -> StoredArray:
    try:
        shape, fortran, dtype = _read_header(stream)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(
            f"{name} is not an array that np.save wrote, or its header is damaged: {error}. Save "
            f"it again. {OTHER_READERS}"
        ) from error
    needed = stream.tell() + math.prod(shape) * dtype.itemsize
    if size < needed and not dtype.hasobject:
        raise ValueError(f"{name} is truncated: it has {size} of {needed} bytes. Save it again.")
    return StoredArray(file, start + stream.tell(), shape, dtype, "F" if fortran else "C")


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    npy = np.lib.format
    version = npy.read_magic(stream)
    if version == (3, 0):
        # It is version 2 in UTF-8, and NumPy offers no reader of its own for that header alone.
        size = int.from_bytes(stream.read(4), "little")
        text = stream.read(size).decode().encode("ascii", "backslashreplace")
        stream = io.BytesIO(len(text).to_bytes(4, "little") + text)
    elif version not in ((1, 0), (2, 0)):
        raise ValueError(f"it has the unknown format version {version}")
    read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read(stream, max_header_size=_LONGEST_HEADER)
    if min(shape, default=0) < 0 or dtype.subdtype:
        raise ValueError(f"its shape is {shape}, and its type {dtype}")
    return shape, fortran, dtype
