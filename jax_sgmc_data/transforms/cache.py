"""A table's rows, computed once and kept in memory or on disk.

The file format is described in docs/formats.md.
"""

import contextlib
import functools
import glob
import io
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, Protocol

import jax
import numpy as np

from jax_sgmc_data.base import fingerprints
from jax_sgmc_data.base.fields import PyTree, field_path, map_fields, row_bytes
from jax_sgmc_data.base.locking import folder_lock
from jax_sgmc_data.base.replacing import local_path, replacing
from jax_sgmc_data.sources.arrays import ArrayColumn
from jax_sgmc_data.sources.columns import Column, Columns
from jax_sgmc_data.sources.concatenated import places_of_each
from jax_sgmc_data.sources.files import File
from jax_sgmc_data.sources.legends import Legends
from jax_sgmc_data.sources.npy import MappedColumn, StoredArray
from jax_sgmc_data.sources.source import Table, sweep
from jax_sgmc_data.transforms.compacting import Compact, Entries
from jax_sgmc_data.transforms.ingredients import Ingredients, Stamp, is_random
from jax_sgmc_data.transforms.same_rows import KnownRows

FORMAT = 2
FILE_NAME = "jax_sgmc_data.cache"
_VERSION_ENTRY = "jax_sgmc_data_cache"
_ALIGNMENT = 4096
_BUCKET_BYTES = 2**26
# How many rows of a cache of version 1 are made again, to see if it is stale.
_CHECKED_ROWS = 8


def cached(table: Table, path: str | os.PathLike[str] | None, version: Any) -> Columns:
    """All rows of `table`: in memory, or in a file in the folder `path` unless that is current."""
    result = _in_memory(table) if path is None else _on_disk(table, _checked_folder(path), version)
    result.legends = dict(table.legends)
    result.is_mapped, result.has_fills = table.is_mapped, table.has_fills
    result.known_gaps, result.known_spans = table.gaps(), table.spans()
    result.caches = (*table.caches, *(result.caches or [""]))
    return result


def _on_disk(table: Table, folder: str, version: Any) -> Columns:
    head = _Head(table.spec, len(table), table.fingerprint(), version, table.legends)
    if folder in table.caches and (stored := _Stored.find(folder, lambda _: head)):
        if isinstance(table, Columns) and table.caches[-1] == folder:
            return stored.open()
        raise ValueError(
            f"these rows come from the cache in {folder}, which their own cache would replace. "
            "Give each cache its own folder."
        )

    def has_same_rows(old: Table) -> bool:
        rows = KnownRows.of(table, _CHECKED_ROWS)
        return not rows.difference(KnownRows.of(old, _CHECKED_ROWS)) or is_random(
            table, _CHECKED_ROWS
        )

    ingredients = Ingredients(version, table=table)
    return _current(
        folder, lambda _: head, ingredients, has_same_rows, lambda: contextlib.nullcontext(table)
    )


def cached_stream(
    start: Callable[[], "StreamRows"],
    steps: str,
    made_from: Callable[[], Ingredients],
    path: str | os.PathLike[str] | None,
    version: Any,
) -> Columns:
    """`cached` for rows whose number is known only when the last has come.

    Args:
        start: Begins the stream's pass, which is the same one each time.
        steps: The stream's fingerprint.
    """
    if path is None:
        arrays = jax.tree.map(lambda *parts: np.concatenate(parts), *_counted(start().blocks()))
        fingerprint = fingerprints.stream(steps, _length(arrays), version)
        return Columns(map_fields(ArrayColumn, arrays), fingerprint)
    folder, ingredients = _checked_folder(path), made_from()
    rows = start()

    def head_for(count: int) -> _Head:
        return _Head(rows.spec, count, fingerprints.stream(steps, count, version), version)

    def has_same_rows(old: Table) -> bool:
        nonlocal rows
        first = _known(rows.peek(_CHECKED_ROWS))
        if not first.difference(_known(old.read(np.arange(min(len(old), _CHECKED_ROWS))))):
            return True
        if not rows.can_start_again:
            return False
        rows = start()
        return bool(first.difference(_known(rows.peek(_CHECKED_ROWS))))  # It is a simulator.

    @contextlib.contextmanager
    def spooled() -> Iterator[Table]:
        with contextlib.closing(_Spool(folder, rows.spec)) as spool:
            for block in _counted(rows.blocks()):
                spool.append(block)
            yield spool

    return _current(folder, head_for, ingredients, has_same_rows, spooled)


class StreamRows(Protocol):
    """A pass over a stream."""

    spec: PyTree
    can_start_again: bool

    def peek(self, count: int) -> PyTree:
        """The first rows, which are not used up."""

    def blocks(self) -> Iterator[PyTree]: ...


def _known(rows: PyTree) -> KnownRows:
    return KnownRows.of(Columns(map_fields(ArrayColumn, rows)))


def _current(
    folder: str,
    head_for: Callable[[int], "_Head"],
    ingredients: Ingredients,
    has_same_rows: Callable[[Table], bool],
    contents: Callable[[], contextlib.AbstractContextManager[Table]],
) -> Columns:
    """Opens the folder's cache if it is current. Otherwise it first writes the `contents`.

    Args:
        head_for: What the manifest should say, given the number of rows.
        has_same_rows: Decides for a cache of version 1, which does not know its ingredients.
    """
    judged: dict[Any, bool] = {}

    def current() -> _Stored | None:
        stored = _Stored.find(folder, head_for)
        if stored and stored.stamp:
            return stored if stored.stamp == ingredients.stamp(stored.stamp.sampled) else None
        if stored and stored.file.witness() not in judged:
            judged[stored.file.witness()] = has_same_rows(stored.open())
        return stored if stored and judged[stored.file.witness()] else None

    if stored := current():
        return stored.open()
    stamp = ingredients.stamp()
    with _only_writer(folder):
        if stored := current():  # Another process may have written it while this one waited.
            return stored.open()
        with contents() as table:
            return _write(folder, head_for(len(table)), stamp, table).open()


def _in_memory(table: Table) -> Columns:
    compact = Compact(table.spec, table.legends)
    entries = Entries(compact, len(table), io.BytesIO)
    arrays = jax.tree.map(lambda x: np.empty((len(table), *x.shape), x.dtype), compact.spec)
    for indices, rows in _with_progress(table):
        for array, values in zip(
            jax.tree.leaves(arrays), entries.taken_from(indices, rows), strict=True
        ):
            array[indices] = values

    def vectors(number: int, _: int) -> list[Column]:
        return [ArrayColumn("the cache", np.concatenate(list(x))) for x in entries.in_order(number)]

    return Columns(compact.joined(map_fields(ArrayColumn, arrays), vectors), table.fingerprint())


def _checked_folder(path: str | os.PathLike[str]) -> str:
    """The absolute path of a cache's folder, which need not exist yet."""
    folder = local_path(path, "cache")
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise NotADirectoryError(f"{folder} is a file, but a cache needs a folder. Name another.")
    return folder


class _Head:
    """The part of a manifest that says what the rows look like, and how they are numbered."""

    def __init__(
        self,
        spec: PyTree,
        row_count: int,
        fingerprint: str,
        version: Any,
        legends: Legends | None = None,
    ) -> None:
        if not isinstance(version, str | int | float | None):
            raise TypeError(f"version must be a string or a number, but is {version!r}.")
        self.spec, self.row_count, self.fingerprint = spec, row_count, fingerprint
        fields = [
            {"path": field_path(path), "shape": list(field.shape), "dtype": field.dtype.name}
            for path, field in jax.tree.leaves_with_path(spec)
        ]
        self.compact = Compact(spec, legends or {})
        for number, kind in self.compact.kinds.items():
            fields[number]["stored"] = kind
        self.entries = {
            "version": version,
            "fingerprint": fingerprint,
            "rows": row_count,
            "fields": fields,
        }

    def offsets(self, manifest: bytes) -> list[int]:
        """Where each field starts, and then where the last ends."""
        offsets = [_aligned(len(manifest))]
        for field in jax.tree.leaves(self.compact.spec):
            offsets.append(_aligned(offsets[-1] + self.row_count * row_bytes(field)))
        return offsets


class _Stored(NamedTuple):
    """A whole cache on disk. One of version 1 has no `stamp`."""

    folder: str
    file: File
    head: _Head
    offsets: list[int]
    stamp: Stamp | None

    @classmethod
    def find(cls, folder: str, head_for: Callable[[int], _Head]) -> "_Stored | None":
        """The folder's cache, if it has this head."""
        try:
            file = File(os.path.join(folder, FILE_NAME))
            with open(file.path, "rb") as opened:
                line = opened.readline(2**26)
            manifest = json.loads(line)
            version, row_count = int(manifest.pop(_VERSION_ENTRY)), int(manifest["rows"])
            stamp = Stamp(**manifest.pop("made_from")) if version == FORMAT else None
        except (AttributeError, FileNotFoundError, KeyError, TypeError, ValueError):
            return None
        if version > FORMAT:
            raise ValueError(
                f"the cache in {folder} has format version {version}, but this release reads up to "
                f"version {FORMAT}. Upgrade jax_sgmc_data, or name another folder."
            )
        head = head_for(row_count)
        if version == 1:  # It has every field in full.
            head = _Head(head.spec, head.row_count, head.fingerprint, head.entries["version"])
        offsets = head.offsets(line)
        if json.dumps(manifest) != json.dumps(head.entries) or file.size < offsets[-1]:
            return None
        for number, entries in head.compact.vectors.items():
            count = int(np.fromfile(file.path, np.int32, row_count, offset=offsets[number]).sum())
            for entry in entries:
                offsets.append(_aligned(offsets[-1] + count * row_bytes(entry)))
        return cls(folder, file, head, offsets, stamp) if file.size == offsets[-1] else None

    def open(self) -> Columns:
        starts = iter(self.offsets)

        def column(name: str, field: jax.ShapeDtypeStruct, length: int) -> Column:
            stored = StoredArray(self.file, next(starts), (length, *field.shape), field.dtype, "C")
            return MappedColumn(name, stored, ())

        def vectors(number: int, length: int) -> list[Column]:
            return [column("the cache", entry, length) for entry in compact.vectors[number]]

        compact = self.head.compact
        with self.file.unchanged("the cache"):
            stored = map_fields(functools.partial(column, length=self.head.row_count), compact.spec)
            table = Columns(compact.joined(stored, vectors), self.head.fingerprint)
        table.caches = (self.folder,)
        return table


def _write(folder: str, head: _Head, stamp: Stamp, table: Table) -> _Stored:
    """Replaces the folder's cache by one with the rows of `table`."""
    path = os.path.join(folder, FILE_NAME)
    entries = {_VERSION_ENTRY: FORMAT, **head.entries, "made_from": stamp._asdict()}
    manifest = json.dumps(entries).encode() + b"\n"
    offsets = head.offsets(manifest)
    spool: Any = functools.partial(tempfile.TemporaryFile, "w+b", dir=folder)
    try:
        with (
            replacing(path) as file,
            contextlib.closing(Entries(head.compact, len(table), spool)) as kept,
        ):
            file.write(manifest)
            _write_rows(table, file, offsets, head.compact.spec, kept)
            file.seek(offsets[-1])
            for pieces in (x for number in head.compact.vectors for x in kept.in_order(number)):
                file.writelines(piece.tobytes() for piece in pieces)
                file.seek(_aligned(file.tell()))
            file.truncate()
    except OSError as error:
        error.add_note(f"The cache {path} was not written. It needs {offsets[-1]} bytes.")
        raise
    stored = _Stored.find(folder, lambda _: head)
    if not stored or stored.stamp != stamp:
        raise OSError(f"{folder} is also the cache of another pipeline. Give each its own folder.")
    return stored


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


def _write_rows(
    table: Table, file: IO[bytes], offsets: list[int], spec: PyTree, kept: Entries
) -> None:
    """Writes in long runs, although the rows of a shuffled view arrive in storage order.

    Each row is appended to the bucket of the file that it belongs to. Then each bucket, which
    fits in memory, is put in order.
    """
    sizes = [row_bytes(field) for field in jax.tree.leaves(spec)]
    fields = list(zip(offsets, sizes, strict=False))
    bucket_rows = max(1, _BUCKET_BYTES // max(1, sum(sizes)))
    filled = np.arange(0, len(table), bucket_rows)
    arrived = np.empty(len(table), np.min_scalar_type(bucket_rows))
    for indices, rows in _with_progress(table):
        stored = kept.taken_from(indices, rows)
        for bucket, places in places_of_each(indices // bucket_rows):
            first = int(filled[bucket])
            for (offset, size), values in zip(fields, stored, strict=True):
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
