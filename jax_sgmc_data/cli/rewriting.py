"""Writes a table as an HDF5 file in which any row can be read on its own.

HDF5 only lays the file out. The rows are written as plain bytes, since h5py cannot be relied on to
close a file after a full disk or an interrupt.
"""

import copy
import itertools
import pathlib
import sys
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

import h5py
import jax
import numpy as np

from jax_sgmc_data.base.fields import row_bytes
from jax_sgmc_data.base.signals import stop_if_signalled
from jax_sgmc_data.cli.attributes import copy_attributes
from jax_sgmc_data.cli.survey import Field, Survey, columns_of, count_nonzeros
from jax_sgmc_data.sources.arrays import CACHE_LINE
from jax_sgmc_data.sources.catalog.conventions import LABELS_GROUP
from jax_sgmc_data.sources.columns import Columns
from jax_sgmc_data.sources.concatenated import Concatenated
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.source import Table, sweep
from jax_sgmc_data.sources.sparse import SparseColumn

# A chunk may span every row of a few columns. Then it is decoded again for each piece this large.
_PIECE_BYTES = 2**27
# What sorting a row, or a nonzero, into its chunk takes beside its values.
_INDEX_BYTES = 64
# HDF5 keeps a type, and so all the names of an enumeration, in a message of at most 64 KiB.
_MOST_ENUM_BYTES = 60_000


class _Room(NamedTuple):
    """An unfilled dataset. One without values has no `offset` in the file."""

    offset: int | None
    dtype: np.dtype
    row_bytes: int

    def write(self, file: IO[bytes], first_row: int, rows: np.ndarray) -> None:
        if self.offset is not None:
            file.seek(self.offset + first_row * self.row_bytes)
            file.write(np.ascontiguousarray(rows, self.dtype).reshape(-1).view(np.uint8).data)


def rewrite(found: Survey, file: IO[bytes]) -> dict[str, str]:
    """Fills the new `file`, and returns the attributes that it lacks, with the reasons."""
    from tqdm import tqdm

    table, sparse, places = found.loadable(), found.sparse_fields(), new_paths(found)
    file.truncate(found.stored_bytes())  # A limit on the size of files must not show in h5py.
    # The oldest format has no room for large attributes.
    options = {"libver": ("v108", "latest"), "alignment_interval": CACHE_LINE}
    rooms, matrices = {}, {}
    with h5py.File(file.name, "w", **options) as target:
        target.require_group(found.group or "/")
        for field in found.fields:
            name, path = field.name, places[field.path]
            if name in sparse:
                matrices[name] = _reserve_sparse(target, path, field, sparse[name])
            else:
                rooms[field.number] = _reserve_dense(target, path, field, found)
        left_out = copy_attributes(found, target, places)

    passes = [_write_sparse(file, sparse[name], *matrices[name]) for name in sparse]
    if rooms:
        passes.append(
            _write_dense(
                file,
                _only(table, sorted(rooms)) if sparse else table,
                [rooms[x] for x in sorted(rooms)],
            )
        )
    pause = 0.1 if sys.stderr.isatty() else 10  # A log file needs few lines.
    with tqdm(
        total=len(table) * len(passes), unit="row", unit_scale=True, mininterval=pause
    ) as bar:
        for count in itertools.chain(*passes):
            stop_if_signalled()
            bar.update(count)
    return left_out


def new_paths(found: Survey) -> dict[str, str]:
    """Where each field's `path` is in the copy. A column's name need not be a possible path."""
    paths = {field.path for field in found.fields}
    places = {}
    for path in paths:
        above = {str(parent) for parent in pathlib.PurePosixPath(path).parents}
        if {"", ".", ".."}.intersection(path.split("/")[1:]) or above & paths:
            escaped = urllib.parse.quote(path[1:], safe="").replace(".", "%2E")
            places[path] = f"/{escaped or '%'}"
        else:
            places[path] = path
    return places


def has_lists_of_labels(found: Survey) -> bool:
    """Whether the copy holds datasets of labels, which are not to be loaded as fields."""
    every = (_labels(field, found) for field in found.fields if not found.enum(field))
    return any(labels and not _suits_enum(labels) for labels in every)


def _labels(field: Field, found: Survey) -> dict[int, Any]:
    """What each code stands for. An enum with wide gaps is not among the table's categories."""
    known = enumerate(found.labels(field))
    return found.enum(field) | {code: label for code, label in known if label is not None}


def _suits_enum(labels: Mapping[int, Any]) -> bool:
    names = list(labels.values())
    return (
        all(isinstance(name, str) and name and "\0" not in name for name in names)
        and len(set(names)) == len(names)
        and set(names) != {"FALSE", "TRUE"}  # h5py takes that for bool.
        and sum(len(name.encode()) + 16 for name in names) <= _MOST_ENUM_BYTES
    )


def _reserve(group: h5py.Group, path: str, shape: tuple[int, ...], dtype: Any) -> _Room:
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    dataset = group.create_dataset(path, shape, dtype, dcpl=settings, fill_time="never")
    return _Room(dataset.id.get_offset(), np.dtype(dtype), dataset.nbytes // max(1, shape[0]))


def _reserve_dense(target: h5py.File, path: str, field: Field, found: Survey) -> _Room:
    """Labels become an enumeration if they can, and else a list that an attribute points to."""
    shape, dtype, labels = (found.rows, *field.spec.shape), field.spec.dtype, _labels(field, found)
    if labels and (found.enum(field) or _suits_enum(labels)):
        codes = {name: code for code, name in labels.items()}
        return _reserve(target, path, shape, h5py.enum_dtype(codes, dtype))
    room = _reserve(target, path, shape, dtype)
    if labels:
        values: Any = list(found.labels(field))
        if not all(isinstance(label, int | float) for label in values):
            values = np.array([str(x).replace("\0", "\\0") for x in values], h5py.string_dtype())
        # This is how anndata 0.7 stored a categorical, which from_hdf5 understands.
        stored = target.create_dataset(LABELS_GROUP + path, data=values)
        target[path].attrs["categories"] = stored.ref
    return room


def _reserve_sparse(
    target: h5py.File, path: str, field: Field, columns: list[SparseColumn]
) -> tuple[_Room, _Room, _Room]:
    """The three vectors of anndata's CSR group."""
    shape = sum(column.length for column in columns), *field.spec.shape
    group, count = target.create_group(path), count_nonzeros(columns)
    group.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": shape})
    return (
        _reserve(group, "indptr", (shape[0] + 1,), _index_type(count)),
        _reserve(group, "indices", (count,), _index_type(shape[1])),
        _reserve(group, "data", (count,), field.spec.dtype),
    )


def _index_type(most: int) -> Any:
    return np.int32 if most < 2**31 else np.int64


def _only(table: Table, numbers: list[int]) -> Table:
    return Concatenated([Columns([part[x] for x in numbers]) for part in columns_of(table)])


def _write_dense(file: IO[bytes], table: Table, rooms: list[_Room]) -> Iterator[int]:
    """Yields the number of rows in each piece that it has written."""
    table = copy.copy(table)
    most_rows = max(1, _PIECE_BYTES // (row_bytes(table.spec) + _INDEX_BYTES))
    table.chunk_rows = table.chunk_rows and min(table.chunk_rows, most_rows)
    for indices, rows in sweep(table, table.spec):
        for room, values in zip(rooms, jax.tree.leaves(rows), strict=True):
            room.write(file, int(indices[0]), values)
        del rows, values
        yield len(indices)


def _write_sparse(
    file: IO[bytes], columns: list[SparseColumn], starts: _Room, places: _Room, values: _Room
) -> Iterator[int]:
    """Copies the nonzeros without making a row dense. It yields as `_write_dense` does."""
    rows_done = entries_done = 0
    starts.write(file, 0, np.zeros(1))
    for column in columns:
        own = column.storage.starts
        # Rows and nonzeros both take memory, so a piece has a limited number of both together.
        work = own - own[0] + np.arange(len(own))
        cuts = np.searchsorted(work, np.arange(0, work[-1], _PIECE_BYTES // _INDEX_BYTES))
        for first, stop in itertools.pairwise(np.unique([*cuts, column.length]).tolist()):
            piece = column.storage.gather(np.arange(first, stop), Reading())
            column.check_places(piece.places)
            starts.write(file, rows_done + 1, entries_done + np.cumsum(piece.counts))
            places.write(file, entries_done, piece.places)
            values.write(file, entries_done, piece.values)
            rows_done += stop - first
            entries_done += len(piece.values)
            yield stop - first
