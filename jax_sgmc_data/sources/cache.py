"""A table's rows, computed once and kept in memory or on disk.

The file format is described in docs/pipelines.md.
"""

import contextlib
import glob
import json
import os
from collections.abc import Iterator
from typing import IO, Any

import jax
import numpy as np

from jax_sgmc_data.sources.arrays import ArrayColumn
from jax_sgmc_data.sources.columns import Column, Columns
from jax_sgmc_data.sources.concatenated import group_by
from jax_sgmc_data.sources.fields import PyTree, map_fields, row_bytes
from jax_sgmc_data.sources.files import File
from jax_sgmc_data.sources.npy import MappedColumn, StoredArray
from jax_sgmc_data.sources.replacing import replacing
from jax_sgmc_data.sources.source import Table
from jax_sgmc_data.sources.sweep import sweep

FORMAT = 1
FILE_NAME = "jax_sgmc_data.cache"
_ALIGNMENT = 4096
_BUCKET_BYTES = 2**26


class Cached(Columns):
    """Stored rows that keep the fingerprint of the table they came from."""

    def __init__(self, tree: PyTree, fingerprint: str) -> None:
        super().__init__(tree)
        self._fingerprint = fingerprint

    def fingerprint(self) -> str:
        return self._fingerprint


def in_memory(table: Table) -> Cached:
    """All rows of `table` in NumPy arrays."""
    arrays = jax.tree.map(lambda x: np.empty((len(table), *x.shape), x.dtype), table.spec)
    for indices, rows in _with_progress(table):
        jax.tree.map(lambda array, x, at=indices: array.__setitem__(at, x), arrays, rows)
    return Cached(map_fields(ArrayColumn, arrays), table.fingerprint())


def on_disk(table: Table, path: str | os.PathLike[str], version: Any) -> Cached:
    """All rows of `table` in a file in the folder `path`, written unless it is up to date."""
    folder = checked_folder(path)
    layout = Layout(folder, table.spec, len(table), table.fingerprint(), version)
    if not layout.is_current():
        with only_writer(folder):
            # Another process may have written it while this one waited.
            if not layout.is_current():
                with layout.writing() as file:
                    _write_rows(table, file, layout.offsets)
    return layout.open()


def checked_folder(path: str | os.PathLike[str]) -> str:
    """The absolute path of a cache's folder, which need not exist yet."""
    folder = os.path.abspath(os.path.expanduser(path))
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise NotADirectoryError(f"{folder} is a file, but a cache needs a folder. Name another.")
    return folder


class Layout:
    """The file of one cache. `offsets` holds where each field starts, and then the file's size."""

    def __init__(
        self, folder: str, spec: PyTree, row_count: int, fingerprint: str, version: Any
    ) -> None:
        if not isinstance(version, str | int | float | None):
            raise TypeError(f"version must be a string or a number, but is {version!r}.")
        self._folder, self._path = folder, os.path.join(folder, FILE_NAME)
        self._spec, self._row_count, self._fingerprint = spec, row_count, fingerprint
        fields = [
            {"path": jax.tree_util.keystr(path, simple=True, separator="/"), "shape": field.shape}
            | {"dtype": field.dtype.name}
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

    @contextlib.contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        """The new file, for the caller to put the rows in."""
        try:
            with replacing(self._path) as file:
                file.write(self._manifest)
                yield file
                file.truncate(self.offsets[-1])
        except OSError as error:
            size = self.offsets[-1]
            error.add_note(f"The cache {self._path} was not written. It needs {size} bytes.")
            raise

    def open(self) -> Cached:
        file, starts = File(self._path), iter(self.offsets)
        if not self.is_current():
            raise OSError(
                f"{self._folder} is also the cache of another pipeline. Give each its own folder."
            )

        def column(name: str, field: jax.ShapeDtypeStruct) -> Column:
            shape = (self._row_count, *field.shape)
            return MappedColumn(name, StoredArray(file, next(starts), shape, field.dtype, "C"), ())

        return Cached(map_fields(column, self._spec), self._fingerprint)


def _aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT


@contextlib.contextmanager
def only_writer(folder: str) -> Iterator[None]:
    """Waits for other writers, and removes what killed ones left."""
    import fcntl

    os.makedirs(folder, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some network file systems have no locks. Each writer then finishes its own file.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            pattern = f"{FILE_NAME}.{'[0-9a-f]' * 8}.partial"
            for name in glob.glob(pattern, root_dir=folder):
                os.remove(os.path.join(folder, name))
        yield
    finally:
        os.close(descriptor)


def progress_bar(row_count: int | None) -> Any:
    """A bar that shows once a build has taken a second."""
    from tqdm.auto import tqdm

    return tqdm(total=row_count, desc="cache", unit="row", delay=1)


def _with_progress(table: Table) -> Iterator[tuple[np.ndarray, PyTree]]:
    with progress_bar(len(table)) as bar:
        for indices, rows in sweep(table, table.spec):
            yield indices, rows
            bar.update(len(indices))


def _write_rows(table: Table, file: Any, offsets: list[int]) -> None:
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
        for bucket, places in group_by(indices // bucket_rows):
            first = int(filled[bucket])
            for (offset, size), values in zip(fields, jax.tree.leaves(rows), strict=True):
                file.seek(offset + first * size)
                file.write(values[places].tobytes())
            arrived[first : first + len(places)] = indices[places] % bucket_rows
            filled[bucket] += len(places)
    for first in range(0, len(table), bucket_rows):
        order = np.argsort(arrived[first : first + bucket_rows], kind="stable")
        for offset, size in fields if np.any(order[1:] < order[:-1]) else ():
            file.seek(offset + first * size)
            values = np.frombuffer(file.read(len(order) * size), np.uint8).reshape(len(order), size)
            file.seek(offset + first * size)
            file.write(values.take(order, axis=0).data)
