"""Opens Zarr stores, reads from them, and notices when they change.

Zarr leaves out a chunk that holds only the fill value, so to Zarr a lost chunk is a valid one. Each
kind of store therefore records what it held when it was opened, as far as that is cheap, and
checks each read against the record.
"""

import abc
import contextlib
import dataclasses
import functools
import itertools
import os
import posixpath
import zipfile
import zlib
from collections.abc import AsyncIterator, Callable, Container, Iterator
from typing import Any

import numpy as np

from jax_sgmc_data.base.extras import import_extra
from jax_sgmc_data.base.log import log
from jax_sgmc_data.base.retries import retried
from jax_sgmc_data.sources.files import OTHER_READERS, File
from jax_sgmc_data.sources.places import Place, RemotePlace, each_match, places
from jax_sgmc_data.sources.stamps import check_stamp, stamp

Region = tuple[slice, ...]

# Of an array with more files than this, the later ones are recorded when they are first read.
_MOST_RECORDED = 2**16
_METADATA = ("zarr.json", ".zgroup", ".zarray")

# TensorStore aborts a forked child that uses it.
_is_forked = False
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: globals().update(_is_forked=True))


def _zarr() -> Any:
    return import_extra("zarr", "zarr", "from_zarr")


def is_zarr_array(value: Any) -> bool:
    """Whether `value` is an array of the package zarr, from its release 3 on."""
    return all(hasattr(type(value), name) for name in ("get_orthogonal_selection", "shards"))


@dataclasses.dataclass(frozen=True)
class Location:
    """A group or an array in a store.

    Attributes:
        name: What errors call the store.
        path: The node's path in the store, with no slash at either end.
        archive: The zip file, if the store is one.
    """

    name: str
    store: Any
    path: str = ""
    archive: File | None = None

    @property
    def is_on_disk(self) -> bool:
        return self.archive is not None or type(self.store) is _zarr().storage.LocalStore

    def label(self, path: str) -> str:
        """What errors call the node at `path`."""
        return f"{self.name}:/{path}"

    def node(self, path: str) -> Any:
        """The group or array at `path`, or None."""
        zarr = _zarr()
        place = zarr.storage.StorePath(self.store, path)
        absent = FileNotFoundError, NotADirectoryError, zarr.errors.NodeTypeValidationError
        # Consolidated metadata is a copy, which can be out of date.
        open_group = functools.partial(zarr.open_group, use_consolidated=False)
        for open_as in (zarr.open_array, open_group):
            with contextlib.suppress(*absent):
                return retried(self.name, functools.partial(open_as, place, mode="r"))
        return None

    def children(self, path: str) -> list[str]:
        """The names of what may be groups and arrays in the group at `path`."""
        names = {name.strip("/") for name in _listed(self.name, self.store.list_dir, path)}
        if not names and not self.is_on_disk:  # A plain web server lists nothing.
            paths = [posixpath.split(each) for each in self._consolidated]
            names = {name for parent, name in paths if parent == path}
        return sorted(names - {"", ".zattrs", ".zmetadata", *_METADATA})

    def stored_chunks(self, array: Any) -> float:
        """How many chunks of an array the store has, or NaN if it does not tell."""
        tells = self.is_on_disk or _listed(self.name, self.store.list_dir, array.path, 1)
        return retried(self.name, lambda: array.nchunks_initialized) if tells else np.nan

    @functools.cached_property
    def _consolidated(self) -> list[str]:
        """The paths that the consolidated metadata knows."""
        place = _zarr().storage.StorePath(self.store, self.path)
        group = retried(self.name, lambda: _zarr().open_group(place, mode="r"))
        known = getattr(group.metadata.consolidated_metadata, "flattened_metadata", ())
        return [posixpath.join(self.path, path) for path in known]

    def stored(self, array: Any) -> "Stored":
        """The reader of one of this store's arrays."""
        name = self.label(array.path)
        if self.archive:
            return _InZip(name, array, self.archive)
        return (_InFolder if self.is_on_disk else _InAnyStore)(name, array)


def locate_all(stores: Any, filesystem: Any = None) -> Iterator[Location]:
    """Each store that an argument of `from_zarr` stands for."""

    def is_open(item: Any) -> bool:
        return hasattr(item, "store_path") or hasattr(item, "supports_listing")

    return map(locate, each_match(places(stores, "from_zarr", filesystem, is_open)))


def locate(item: Any) -> Location:
    """Where a `Place`, store, group or array lies."""
    storage = _zarr().storage
    if isinstance(item, RemotePlace):
        mapper = item.filesystem.get_mapper(item.path)
        return Location(item.name, storage.FsspecStore.from_mapper(mapper, read_only=True))
    if isinstance(item, Place):
        return _on_disk(item.path)
    store, path = (item.store, item.path) if hasattr(item, "store_path") else (item, "")
    # These are opened anew, since the caller may close them or change the working folder.
    if type(store) is storage.LocalStore:
        return _on_disk(os.fspath(store.root), path)
    if type(store) is storage.ZipStore and store.read_only:
        return _on_disk(os.fspath(store.path), path)
    return Location(f"{store!s:.200}", store, path)


def _on_disk(name: str, path: str = "") -> Location:
    if os.path.isdir(name):
        folder = _zarr().storage.LocalStore(os.path.realpath(name), read_only=True)
        return Location(name, folder, path)
    archive = File(name)
    try:
        store = _open_zip(archive.path)
    except zipfile.BadZipFile as error:
        raise ValueError(
            f"{name} is neither a folder nor a whole zip file, so it is no Zarr store. If it is a "
            "zip file that was cut short, copy it again. If it lies in a store, name the folder. "
            f"{OTHER_READERS}"
        ) from error
    location = Location(name, store, path, archive)
    if not path and location.node("") is None:  # A store that was zipped together with its folder.
        folders = [each for each in location.children("") if location.node(each) is not None]
        if len(folders) == 1:
            return dataclasses.replace(location, path=folders[0])
    return location


def _open_zip(path: str) -> Any:
    zarr = _zarr()
    return zarr.core.sync.sync(zarr.storage.ZipStore.open(path, mode="r"))


def _listed(
    name: str, listing: Callable[[str], AsyncIterator[str]], path: str, most: int | None = None
) -> list[str]:
    """The keys that a store lists, or none if it does not list."""

    async def collect() -> list[str]:
        found = []
        async for key in listing(path):
            found.append(key)
            if len(found) == most:
                break
        return found

    try:
        return retried(name, lambda: _zarr().core.sync.sync(collect()))
    except Exception as error:
        is_refusal = getattr(error, "status", None) in (403, 405)
        if is_refusal or isinstance(error, FileNotFoundError | NotImplementedError):
            return []
        raise


class Stored(abc.ABC):
    """An array in a store. Any number of threads may read at once, and it pickles.

    Attributes:
        name: What errors call it.
    """

    def __init__(self, name: str, array: Any) -> None:
        self.name = name
        self._metadata = array.metadata
        self._path = array.path
        self._whole = tuple(slice(0, length) for length in array.shape)
        self._file_shape = array.shards or array.chunks

    def read(self, region: Region) -> np.ndarray:
        """The values in `region`, which has a slice with both ends for each axis."""
        try:
            values = np.asarray(retried(self.name, self._decode, region))
        except ConnectionError:
            raise
        except Exception as error:  # Each codec has errors of its own.
            self.check(region)
            where = ", ".join(f"{part.start}:{part.stop}" for part in region)
            raise OSError(
                f"{self.name}: [{where}] cannot be read: {error}. If the store is corrupt, restore "
                "it from a copy."
            ) from error
        self.check(region, values)
        return values

    def read_all(self) -> np.ndarray:
        return self.read(self._whole)

    @abc.abstractmethod
    def check(self, region: Region, values: np.ndarray | None = None) -> None:
        """Raises if `region`, which was just read as `values`, has changed since it was opened."""

    def check_some(self, count: int) -> None:
        """`check` for the first `count` files, where it is not known which ones were read."""

    def witness(self) -> Any:
        """As for a `Table`."""

    def close(self) -> None:
        """Closes files. They reopen on the next read."""

    @abc.abstractmethod
    def _decode(self, region: Region) -> Any: ...

    def _by_zarr(self, array: Any, region: Region, keys: Container[str] = ()) -> np.ndarray:
        """`array[region]`, unless zarr filled in for an empty shard or a lost one of the `keys`."""
        values = np.asarray(array[region])
        for file in self._files(region) if values.dtype.kind not in "OT" else ():
            inside = tuple(
                slice(max(0, i * size - part.start), (i + 1) * size - part.start)
                for i, size, part in zip(file, self._file_shape, region, strict=True)
            )
            key = self._key(file)
            if (array.shards or key in keys) and _is_constant(values[inside]):
                first_byte = _first_byte(array.store, key)
                if first_byte is None and key in keys:
                    raise OSError(f"{key} was deleted after the store was opened")
                if first_byte is not None and not len(first_byte):
                    raise OSError(f"{key} is empty")
        return values

    def _files(self, region: Region) -> Iterator[tuple[int, ...]]:
        """The coordinates of the files that hold `region`. A file is a shard, or else a chunk."""
        pairs = zip(region, self._file_shape, strict=True)
        return itertools.product(*(range(x.start // n, -(-x.stop // n)) for x, n in pairs))

    def _key(self, file: tuple[int, ...]) -> str:
        return posixpath.join(self._path, self._metadata.encode_chunk_key(file))


class _InFolder(Stored):
    """TensorStore decodes it, which takes a fraction of the time that zarr spends on a chunk."""

    def __init__(self, name: str, array: Any) -> None:
        super().__init__(name, array)
        self._array, self._root = array, os.fspath(array.store.root)
        document = "zarr.json" if array.metadata.zarr_format == 3 else ".zarray"
        self._document = File(os.path.join(self._root, array.path, document))
        grid = [-(-n // size) for n, size in zip(array.shape, self._file_shape, strict=True)]
        self._stamps = np.zeros(grid, np.int64)
        for file in itertools.islice(self._files(self._whole), _MOST_RECORDED):
            self._stamps[file] = stamp(self._file_path(file))

    def check(self, region: Region, values: np.ndarray | None = None) -> None:
        self._check_files(self._files(region))

    def check_some(self, count: int) -> None:
        self._check_files(itertools.islice(self._files(self._whole), count))

    def witness(self) -> Any:
        return np.array([stamp(self._file_path(file)) for file in self._files(self._whole)])

    def _check_files(self, files: Iterator[tuple[int, ...]]) -> None:
        with self._document.unchanged(self.name):
            for file in files:
                if known := int(self._stamps[file]):
                    check_stamp(self.name, self._file_path(file), known)
                else:
                    self._stamps[file] = stamp(self._file_path(file))

    def _file_path(self, file: tuple[int, ...]) -> str:
        return os.path.join(self._root, self._key(file))

    def _decode(self, region: Region) -> Any:
        if _is_forked or self._tensor is None:
            return self._by_zarr(self._array, region)
        return self._tensor[region].read().result()

    @functools.cached_property
    def _tensor(self) -> Any:
        """The array in TensorStore, or None if that lacks one of its codecs or is not installed."""
        if self._array.dtype.kind not in "biufc":
            return None
        spec = {
            "driver": "zarr3" if self._metadata.zarr_format == 3 else "zarr",
            "kvstore": {"driver": "file", "path": os.path.join(self._root, self._path, "")},
        }
        try:
            return import_extra("tensorstore", "zarr", "from_zarr").open(spec, read=True).result()
        except (ImportError, ValueError) as error:
            log.debug("%s is decoded by zarr, and not by TensorStore: %s", self.name, error)
            return None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tensor"}


class _InZip(Stored):
    def __init__(self, name: str, array: Any, archive: File) -> None:
        super().__init__(name, array)
        self._archive = archive

    def check(self, region: Region, values: np.ndarray | None = None) -> None:
        self.check_some(1)

    def check_some(self, count: int) -> None:
        with self._archive.unchanged(self.name):
            pass

    def witness(self) -> Any:
        return self._archive.witness()

    def close(self) -> None:
        self._archive.close()

    def _decode(self, region: Region) -> Any:
        zarr = _zarr()
        place = zarr.storage.StorePath(self._archive.handle("zarr", _open_zip), self._path)
        return self._by_zarr(zarr.Array(zarr.AsyncArray(self._metadata, place)), region)


class _InAnyStore(Stored):
    """A store tells no times, so this knows which keys it had, and what each read first gave."""

    def __init__(self, name: str, array: Any) -> None:
        super().__init__(name, array)
        self._array = array
        self._checksums: dict[tuple[int, ...], int] = {}
        self._keys: set[str] = set()
        if array.store.supports_listing:
            prefix = array.path and f"{array.path}/"
            self._keys = set(_listed(name, array.store.list_prefix, prefix, _MOST_RECORDED))

    def check(self, region: Region, values: np.ndarray | None = None) -> None:
        if values is None or values.dtype.kind in "OT":
            return
        checksum = zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
        ends = tuple(end for part in region for end in (part.start, part.stop))
        if self._checksums.setdefault(ends, checksum) != checksum:
            raise OSError(
                f"{self.name}: a chunk was modified after the store was opened. Leave a store as "
                "it is while it is read, or open it again to use its new contents."
            )

    def _decode(self, region: Region) -> Any:
        return self._by_zarr(self._array, region, self._keys)

    def __getstate__(self) -> dict[str, Any]:
        if type(self._array.store) is _zarr().storage.ZipStore:
            raise TypeError(
                f"{self.name} is open for writing, so loading a pickle of it would overwrite the "
                "zip file. Close the store, and pass its path."
            )
        return vars(self)


def _first_byte(store: Any, key: str) -> Any:
    """A buffer of at most one byte, or None if the store has no such key."""
    zarr = _zarr()
    prototype = import_extra("zarr.buffer", "zarr", "from_zarr").default_buffer_prototype()
    return zarr.core.sync.sync(store.get(key, prototype, zarr.abc.store.RangeByteRequest(0, 1)))


def _is_constant(values: np.ndarray) -> bool:
    """Whether all values have the same bits, as those of an absent chunk do."""
    size = values.dtype.itemsize
    bits = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return np.array_equal(bits[size:], bits[:-size])
