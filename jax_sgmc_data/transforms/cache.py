"""A table's rows, computed once and kept in memory or on disk.

The file format is described in docs/formats.md.
"""

import contextlib
import glob
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import jax
import numpy as np

from jax_sgmc_data.base import fingerprints
from jax_sgmc_data.base.fields import PyTree, field_path, map_fields, row_bytes
from jax_sgmc_data.base.locking import folder_lock
from jax_sgmc_data.base.replacing import replacing
from jax_sgmc_data.sources.arrays import ArrayColumn
from jax_sgmc_data.sources.columns import Column, Columns
from jax_sgmc_data.sources.concatenated import places_of_each
from jax_sgmc_data.sources.files import File
from jax_sgmc_data.sources.npy import MappedColumn, StoredArray
from jax_sgmc_data.sources.source import Table, sweep

FORMAT = 1
FILE_NAME = "jax_sgmc_data.cache"
_ALIGNMENT = 4096
_BUCKET_BYTES = 2**26


def cached(table: Table, path: str | os.PathLike[str] | None, version: Any) -> Columns:
    """All rows of `table`: in memory, or in a file in the folder `path` unless that is current."""
    result = _in_memory(table) if path is None else _on_disk(table, _checked_folder(path), version)
    result.categories, result.headings = dict(table.categories), dict(table.headings)
    result.is_mapped = table.is_mapped
    result.caches = (*table.caches, *(result.caches or [""]))
    return result


def _on_disk(table: Table, folder: str, version: Any) -> Columns:
    file = _CacheFile(folder, table.spec, len(table), table.fingerprint(), version)
    real = os.path.realpath(folder)
    is_that_cache = isinstance(table, Columns) and table.caches[-1:] == (real,)
    if real in table.caches and not is_that_cache and file.is_current():
        raise ValueError(
            f"these rows come from the cache in {folder}, which would pass for their own cache, "
            "and the steps since would be lost. Give each cache its own folder."
        )
    return _current(folder, lambda: file, lambda: contextlib.nullcontext((file, table)))


def cached_stream(
    blocks: Iterator[PyTree],
    spec: PyTree,
    steps: str,
    path: str | os.PathLike[str] | None,
    version: Any,
) -> Columns:
    """`cached` for rows whose number is known only when the last has come.

    `steps` is the stream's fingerprint. If the file is current, no block is read.
    """
    if path is None:
        arrays = jax.tree.map(lambda *parts: np.concatenate(parts), *_counted(blocks))
        fingerprint = fingerprints.stream(steps, _length(arrays), version)
        return Columns(map_fields(ArrayColumn, arrays), fingerprint)
    folder = _checked_folder(path)

    def file_of(row_count: int) -> _CacheFile:
        fingerprint = fingerprints.stream(steps, row_count, version)
        return _CacheFile(folder, spec, row_count, fingerprint, version)

    @contextlib.contextmanager
    def spooled() -> Iterator[tuple[_CacheFile, Table]]:
        with contextlib.closing(_Spool(folder, spec)) as spool:
            for rows in _counted(blocks):
                spool.append(rows)
            yield file_of(len(spool)), spool

    return _current(folder, lambda: file_of(_stored_rows(folder)), spooled)


def _current(
    folder: str,
    expected: Callable[[], "_CacheFile"],
    contents: Callable[[], contextlib.AbstractContextManager[tuple["_CacheFile", Table]]],
) -> Columns:
    """Opens the `expected` file if the folder has it. Otherwise it first writes the `contents`."""
    file = expected()
    if not file.is_current():
        with _only_writer(folder):
            file = expected()  # Another process may have written it while this one waited.
            if not file.is_current():
                with contents() as (file, table):
                    file.write(table)
    return file.open()


def _in_memory(table: Table) -> Columns:
    arrays = jax.tree.map(lambda x: np.empty((len(table), *x.shape), x.dtype), table.spec)
    for indices, rows in _with_progress(table):
        for array, values in zip(jax.tree.leaves(arrays), jax.tree.leaves(rows), strict=True):
            array[indices] = values
    return Columns(map_fields(ArrayColumn, arrays), table.fingerprint())


def _checked_folder(path: str | os.PathLike[str]) -> str:
    """The absolute path of a cache's folder, which need not exist yet."""
    folder = os.path.abspath(os.path.expanduser(path))
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise NotADirectoryError(f"{folder} is a file, but a cache needs a folder. Name another.")
    return folder


class _CacheFile:
    """The file of one cache. `offsets` holds where each field starts, and then the file's size."""

    def __init__(
        self, folder: str, spec: PyTree, row_count: int, fingerprint: str, version: Any
    ) -> None:
        if not isinstance(version, str | int | float | None):
            raise TypeError(f"version must be a string or a number, but is {version!r}.")
        self._folder = folder
        self._path = os.path.join(folder, FILE_NAME)
        self._spec, self._row_count, self._fingerprint = spec, row_count, fingerprint
        fields = [
            {"path": field_path(path), "shape": field.shape, "dtype": field.dtype.name}
            for path, field in jax.tree.leaves_with_path(spec)
        ]
        manifest = {
            "jax_sgmc_data_cache": FORMAT,
            "version": version,
            "fingerprint": fingerprint,
            "rows": row_count,
            "fields": fields,
        }
        self._manifest = json.dumps(manifest).encode() + b"\n"
        self.offsets = [_aligned(len(self._manifest))]
        for field in jax.tree.leaves(spec):
            self.offsets.append(_aligned(self.offsets[-1] + row_count * row_bytes(field)))

    def is_current(self) -> bool:
        with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
            whole = os.fstat(file.fileno()).st_size == self.offsets[-1]
            return whole and file.read(len(self._manifest)) == self._manifest
        return False

    def write(self, table: Table) -> None:
        """Replaces the file by one with the rows of `table`."""
        try:
            with replacing(self._path) as file:
                file.write(self._manifest)
                _write_rows(table, file, self.offsets)
                file.truncate(self.offsets[-1])
        except OSError as error:
            size = self.offsets[-1]
            error.add_note(f"The cache {self._path} was not written. It needs {size} bytes.")
            raise

    def open(self) -> Columns:
        file = File(self._path)
        starts = iter(self.offsets)
        if not self.is_current():
            raise OSError(
                f"{self._folder} is also the cache of another pipeline. Give each its own folder."
            )

        def column(name: str, field: jax.ShapeDtypeStruct) -> Column:
            shape = (self._row_count, *field.shape)
            return MappedColumn(name, StoredArray(file, next(starts), shape, field.dtype, "C"), ())

        table = Columns(map_fields(column, self._spec), self._fingerprint)
        table.caches = (os.path.realpath(self._folder),)
        return table


class _Spool(Table):
    """A stream's rows in nameless files, one for each field. Only runs of rows can be read."""

    def __init__(self, folder: str, spec: PyTree) -> None:
        self.spec = spec
        self._length = 0
        self._files = jax.tree.map(lambda _: tempfile.TemporaryFile(dir=folder), spec)  # noqa: SIM115

    def __len__(self) -> int:
        return self._length

    def append(self, rows: PyTree) -> None:
        jax.tree.map(lambda file, values: file.write(values.tobytes()), self._files, rows)
        self._length += _length(rows)

    def read(self, indices: np.ndarray) -> PyTree:
        def run(file: IO[bytes], field: jax.ShapeDtypeStruct) -> np.ndarray:
            file.seek(int(indices[0]) * row_bytes(field))
            values = np.frombuffer(file.read(len(indices) * row_bytes(field)), field.dtype)
            return values.reshape(len(indices), *field.shape)

        return jax.tree.map(run, self._files, self.spec)

    def close(self) -> None:
        for file in jax.tree.leaves(self._files):
            file.close()


def _length(rows: PyTree) -> int:
    return len(jax.tree.leaves(rows)[0])


def _stored_rows(folder: str) -> int:
    """The number of rows that the folder's cache claims, or 0."""
    try:
        with open(os.path.join(folder, FILE_NAME), "rb") as file:
            return int(json.loads(file.readline(2**24))["rows"])
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return 0


def _counted(blocks: Iterator[PyTree]) -> Iterator[PyTree]:
    with _progress_bar(None) as bar:
        for rows in blocks:
            yield rows
            bar.update(_length(rows))


def _aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT


@contextlib.contextmanager
def _only_writer(folder: str) -> Iterator[None]:
    """Waits for other writers, and removes what killed ones left."""
    with folder_lock(folder, wait=True) as locked:
        # Some network file systems have no locks. Each writer then finishes its own file.
        pattern = f"{FILE_NAME}.{'[0-9a-f]' * 8}.partial"
        for name in glob.glob(pattern, root_dir=folder) if locked else ():
            os.remove(os.path.join(folder, name))
        yield


def _progress_bar(row_count: int | None) -> Any:
    """A bar that shows once a build has taken a second."""
    from tqdm.auto import tqdm

    return tqdm(total=row_count, desc="cache", unit="row", delay=1)


def _with_progress(table: Table) -> Iterator[tuple[np.ndarray, PyTree]]:
    with _progress_bar(len(table)) as bar:
        for indices, rows in sweep(table, table.spec):
            yield indices, rows
            bar.update(len(indices))


def _write_rows(table: Table, file: IO[bytes], offsets: list[int]) -> None:
    """Writes in long runs, although the rows of a shuffled view arrive in storage order.

    Each row is appended to the bucket of the file that it belongs to. Then each bucket, which
    fits in memory, is put in order.
    """
    sizes = [row_bytes(field) for field in jax.tree.leaves(table.spec)]
    fields = list(zip(offsets, sizes, strict=False))
    bucket_rows = max(1, _BUCKET_BYTES // max(1, sum(sizes)))
    filled = np.arange(0, len(table), bucket_rows)
    arrived = np.empty(len(table), np.min_scalar_type(bucket_rows))
    for indices, rows in _with_progress(table):
        for bucket, places in places_of_each(indices // bucket_rows):
            first = int(filled[bucket])
            for (offset, size), values in zip(fields, jax.tree.leaves(rows), strict=True):
                file.seek(offset + first * size)
                file.write(values[places].tobytes())
            arrived[first : first + len(places)] = indices[places] % bucket_rows
            filled[bucket] += len(places)
    for first in range(0, len(table), bucket_rows):
        order = np.argsort(arrived[first : first + bucket_rows], kind="stable")
        if np.all(order[1:] > order[:-1]):
            continue
        for offset, size in fields:
            file.seek(offset + first * size)
            values = np.frombuffer(file.read(len(order) * size), np.uint8).reshape(len(order), size)
            file.seek(offset + first * size)
            file.write(values.take(order, axis=0).data)
