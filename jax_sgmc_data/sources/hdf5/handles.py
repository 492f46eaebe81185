"""Opens HDF5 files, by path or through a group that the caller holds."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any, TypeAlias

import h5py

from jax_sgmc_data.base.foreign import is_of
from jax_sgmc_data.sources.files import OTHER_READERS, File
from jax_sgmc_data.sources.places import Place, RemotePlace, each_match, places
from jax_sgmc_data.sources.remote import RemoteFile

# Where a superblock of version 3 keeps its status, and the bit for a SWMR writer.
_STATUS_OFFSET, _SWMR_WRITER = 11, 0b100


def open_file(stored: File, name: str) -> h5py.File:
    """Opens a file to read, also one that is under a SWMR writer."""
    if isinstance(stored, RemoteFile):
        return _from_object(stored.stream(), name)
    path = stored.path
    try:
        return h5py.File(path, "r")
    except OSError as error:
        with contextlib.suppress(OSError):
            file = h5py.File(path, "r", swmr=True)
            # HDF5 spares a SWMR reader the check of the file's length, and reads the rest as zeros.
            if "truncated" not in str(error) or _has_swmr_writer(file):
                return file
            file.close()
        if not h5py.is_hdf5(path):
            raise OSError(
                f"{name} is not an HDF5 file. If it is from MATLAB, save it with -v7.3. "
                f"{OTHER_READERS}"
            ) from error
        raise OSError(
            f"{name} cannot be opened: {error}. It is damaged, or a writer still has it open."
        ) from error


def _from_object(stream: Any, name: str) -> h5py.File:
    try:
        return h5py.File(stream, "r")
    except ConnectionError:
        raise
    except OSError as error:
        raise OSError(
            f"{name} cannot be opened: {error}. It is damaged, or not an HDF5 file. {OTHER_READERS}"
        ) from error


def _has_swmr_writer(file: h5py.File) -> bool:
    """Reads the mark that such a writer leaves in the superblock, which h5py does not show."""
    with open(file.filename, "rb") as stream:
        stream.seek(file.userblock_size + _STATUS_OFFSET)
        return bool(stream.read(1)[0] & _SWMR_WRITER)


class OwnFile:
    """A file that is opened by its path whenever it is needed."""

    def __init__(self, file: File, group: str = "/") -> None:
        self.file, self.name, self._group = file, file.name, group

    @contextlib.contextmanager
    def root(self) -> Iterator[h5py.Group]:
        """The group that field names start from, for as long as they are looked up."""
        with open_file(self.file, self.name) as file:
            if is_being_written(file):
                self.file.may_grow = True
            yield file[self._group]

    def dataset(self, path: str) -> h5py.Dataset:
        return self.file.handle(path, lambda _: open_file(self.file, self.name)[path])

    def top(self) -> h5py.Group:
        """The file's root group, through which any number of datasets share one handle."""
        return self.dataset("/")


class BorrowedFile:
    """An open group that only the caller's handle can read. It stays the caller's to close."""

    def __init__(self, group: h5py.Group) -> None:
        self.name, self._group = str(group.file.filename), group
        self.file = None
        if _is_at_its_path(group.file):
            group.file.flush()
            self.file = File(self.name)
            self.file.may_grow = True

    @contextlib.contextmanager
    def root(self) -> Iterator[h5py.Group]:
        yield self._group

    def dataset(self, path: str) -> h5py.Dataset:
        if not self._group:
            raise OSError("the file has been closed. Keep it open, or pass its path")
        return self._group[path]

    def top(self) -> h5py.Group:
        return self.dataset("/")

    def __reduce__(self) -> Any:
        raise TypeError(f"{self.name} is read through an open handle, which cannot be pickled.")


Origin: TypeAlias = OwnFile | BorrowedFile


def origins_of(paths: Any, filesystem: Any = None) -> list[Origin]:
    """The way to reach each file that an argument of `from_hdf5` stands for."""
    if isinstance(paths, h5py.Dataset):
        raise TypeError(
            f"from_hdf5 takes a path, a glob, a list of paths or an open file or group, not "
            f"{paths!r}. Choose datasets with fields=."
        )
    given = places(paths, "from_hdf5", filesystem, lambda x: isinstance(x, h5py.Group | io.IOBase))
    return list(map(_origin, each_match(given)))


def _origin(item: Any) -> Origin:
    if is_of(item, "fsspec.spec", "AbstractBufferedFile"):
        item = RemotePlace(item.path, item.fs)
    if isinstance(item, Place):
        try:
            return OwnFile(item.file())
        except IsADirectoryError:
            raise IsADirectoryError(
                f"{item.name} is a folder. Name the HDF5 files in it, as with a glob. "
                f"{OTHER_READERS}"
            ) from None
    if isinstance(item, io.IOBase):
        if item.closed or isinstance(item, io.TextIOBase) or not item.seekable():
            raise ValueError("a file object must be open in the mode 'rb', and able to seek.")
        return BorrowedFile(_from_object(item, str(getattr(item, "name", "the file object"))))
    if not item:
        raise ValueError("the HDF5 file or group is closed. Keep it open, or pass its path.")
    if _is_at_its_path(item.file) and not is_being_written(item.file):
        return OwnFile(File(item.file.filename), item.name)
    return BorrowedFile(item)


def is_being_written(file: h5py.File) -> bool:
    """Whether a writer has the file open, so that its chunks may move."""
    intent = file.id.get_intent()
    if intent & h5py.h5f.ACC_RDWR:
        file.flush()
    return intent != h5py.h5f.ACC_RDONLY


def _is_at_its_path(file: h5py.File) -> bool:
    with contextlib.suppress(OSError):
        if file.driver == "sec2":
            return os.path.samestat(os.fstat(file.id.get_vfd_handle()), os.stat(file.filename))
    return False
