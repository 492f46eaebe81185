"""NumPy's own files, through memory maps."""

import dataclasses
import io
import math
import os
import struct
import tokenize
import zipfile
import zlib
from typing import IO, Any

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree, native, unsupported
from jax_sgmc_data.base.log import log
from jax_sgmc_data.sources.arrays import ArrayColumn, take_mapped_rows
from jax_sgmc_data.sources.columns import Column, Columns
from jax_sgmc_data.sources.files import OTHER_READERS, File
from jax_sgmc_data.sources.source import CHEAP_BYTES

# NumPy's own limit would refuse a structured array of a few hundred columns.
_LONGEST_HEADER = 2**20


@dataclasses.dataclass(frozen=True)
class Refused:
    """An array that cannot be a field. `problem` ends a sentence that `name` begins."""

    name: str
    problem: str
    advice: str


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """Where an array lies in a file."""

    file: File
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    order: str

    def view(self, members: tuple[str, ...]) -> np.ndarray:
        array = self.file.mapped(self.offset, self.shape, self.dtype, order=self.order)
        for member in members:
            array = array[member]
        return array


class MappedColumn(Column):
    """A stored array, or one of its named members."""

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
    tree = jax.tree.map(npy_contents, paths)
    for found in jax.tree.leaves(tree):
        if isinstance(found, Refused):
            raise ValueError(f"{found.name} {found.problem}. {found.advice}")
    return Columns(tree)


def npy_contents(path: Any) -> PyTree:
    """A column or a `Refused` for each array in a file, in dicts if they have names."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"from_npy takes paths, not {type(path).__name__}. See from_arrays.")
    file = File(path)
    with open(file.path, "rb") as stream:
        if stream.read(2) != b"PK":
            stream.seek(0)
            stored = _header(file.name, file, stream, 0, file.size)
            return stored if isinstance(stored, Refused) else _mapped(file.name, stored)
        try:
            with zipfile.ZipFile(stream) as archive:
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
) -> PyTree:
    name = f"{file.name}:{entry.filename.removesuffix('.npy')}"
    # The data follows the entry's local header, whose last two numbers size its variable parts.
    stream.seek(entry.header_offset + 26)
    start = entry.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
    with archive.open(entry) as member:
        stored = _header(name, file, member, start, entry.file_size)
        if isinstance(stored, Refused):
            return stored
        if entry.compress_type == zipfile.ZIP_STORED:
            return _mapped(name, stored)
        log.debug("%s is read into memory: it is compressed as a whole", name)
        member.seek(0)
        return _columns(
            name, stored, loaded=np.lib.format.read_array(member, max_header_size=_LONGEST_HEADER)
        )


def _header(
    name: str, file: File, stream: IO[bytes], start: int, size: int
) -> StoredArray | Refused:
    try:
        shape, fortran, dtype = _read_header(stream)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(
            f"{name} is not an array that np.save wrote, or its header is damaged: {error}. Save "
            f"it again. {OTHER_READERS}"
        ) from error
    if dtype.hasobject:
        advice = "Save it as an array of numbers, or a dict of them with np.savez."
        return Refused(name, "holds pickled objects", advice)
    if not shape:
        return Refused(name, "is a scalar, but a field needs one entry a row", "Leave it out.")
    needed = stream.tell() + math.prod(shape) * dtype.itemsize
    if size < needed:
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


def _mapped(name: str, stored: StoredArray) -> PyTree:
    log.debug("%s is read by memory map: it is not compressed", name)
    return _columns(name, stored)


def _columns(
    name: str, stored: StoredArray, members: tuple[str, ...] = (), loaded: np.ndarray | None = None
) -> PyTree:
    array = stored.view(members) if loaded is None else loaded
    if array.dtype.names:
        return {
            member: _columns(
                f"{name}/{member}",
                stored,
                (*members, member),
                None if loaded is None else loaded[member],
            )
            for member in array.dtype.names
        }
    if kind := unsupported(array.dtype):
        return Refused(
            name,
            f"holds {kind}, which JAX cannot",
            "Pick the fields that you need from np.load(path, mmap_mode='r') and pass them to "
            "from_arrays.",
        )
    return MappedColumn(name, stored, members) if loaded is None else ArrayColumn(name, loaded)
