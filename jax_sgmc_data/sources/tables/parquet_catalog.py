"""The files, row groups and columns of a Parquet dataset, and the reading of a row group."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_sgmc_data.base.extras import import_extra
from jax_sgmc_data.sources.arrow import Flattened
from jax_sgmc_data.sources.catalog.codes import check_is_no_amount
from jax_sgmc_data.sources.catalog.entries import Storage
from jax_sgmc_data.sources.files import OTHER_READERS, File, unchanged
from jax_sgmc_data.sources.places import Place
from jax_sgmc_data.sources.remote import WAITING_THREADS, RemoteFile
from jax_sgmc_data.sources.tables.catalog import (
    UNKNOWN,
    ColumnCatalog,
    Counts,
    Pieces,
    flattened,
    side_by_side,
)
from jax_sgmc_data.sources.tables.finding import find
from jax_sgmc_data.sources.tables.partitions import Partition, partitions_of
from jax_sgmc_data.sources.tables.schema import (
    Kind,
    Leaf,
    Path,
    leaves_of,
    lined_up,
    stand_in,
    unloadable,
)
from jax_sgmc_data.workers.threads import usable_cores

# The most of a row group that one thread has open, as a bundle of its columns.
_BUNDLE_BYTES = 2**22
# A remote row group is fetched whole. This is what all threads together may hold of those.
_FETCHED_BYTES = 2**26
# However long a column is, pyarrow holds only its dictionary and a page, each about 1 MB.
_OPEN_COLUMN_BYTES = 2**21
_STREAM_BUFFER_BYTES = 2**19
_PIECE_ROWS = 2**16


class ColumnChunk(NamedTuple):
    """What a footer says about one leaf in one row group.

    Attributes:
        size: Its bytes once they are decompressed or decoded, whichever is more.
        extremes: For integers, the lowest and the highest.
    """

    nulls: int
    values: int
    size: int = 0
    compression: str = ""
    extremes: np.ndarray | None = None
    has_dictionary: bool = True


class Bundle(NamedTuple):
    """Leaves that are read together, `piece_rows` at a time.

    Attributes:
        streams: Whether they are too large to fetch whole before they are decoded.
    """

    leaves: list[Leaf]
    piece_rows: int
    streams: bool


class ParquetFile:
    """One file's footer.

    Attributes:
        name: Its path.
        group_rows: The number of rows in each of its row groups.
        leaves: Its columns, those of its partitions included.
        partitions: The columns that only its path gives.
    """

    def __init__(self, stored: File, partitions: dict[Path, Partition]) -> None:
        import pyarrow.parquet as pq

        self.name, self.stored = stored.name, stored
        advice = f"It is damaged, unfinished or of another format. {OTHER_READERS}"
        with self._opened(
            advice, [(max(0, stored.size - 2**16), 2**16)] if stored.size else []
        ) as file:
            reader = pq.ParquetFile(file)
            self._metadata, schema = reader.metadata, reader.schema_arrow
            groups = list(map(self._metadata.row_group, range(self._metadata.num_row_groups)))
            self.group_rows = [group.num_rows for group in groups]
            if sum(self.group_rows) != self._metadata.num_rows:
                raise OSError(f"its row groups do not add up to {self._metadata.num_rows} rows")
            stored_leaves, indexes = list(leaves_of(schema)), list(_range_indexes(schema))
        if any(group.num_columns and group.column(0).file_path for group in groups):
            raise ValueError(f"{self.name} only describes other files. Pass their folder.")
        self._numbers = {leaf.path: number for leaf, number in stored_leaves}
        self.leaves = {leaf.path: leaf for leaf, _ in stored_leaves}
        # Some writers store a partition's column in the file too, where it has its true type.
        self.partitions = {p: x for p, x in partitions.items() if p[0] not in schema.names}
        self.leaves |= {path: partition.leaf for path, partition in self.partitions.items()}
        for leaf in indexes:
            self.leaves.setdefault(leaf.path, leaf)

    def chunks(self, leaf: Leaf) -> list[ColumnChunk]:
        """What the footer says about a leaf, in each row group that has rows."""
        groups = [(group, rows) for group, rows in enumerate(self.group_rows) if rows]
        if leaf.path in self.partitions:
            is_null = not self.partitions[leaf.path].value.is_valid
            return [ColumnChunk(rows * is_null, rows) for _, rows in groups]
        own = stand_in(leaf.path, self.leaves)
        if own is None or own.kind is Kind.NULLS or own.path not in self._numbers:
            nulls = own is not None and own.kind is Kind.NULLS
            return [ColumnChunk(rows if nulls else UNKNOWN, rows) for _, rows in groups]
        number = self._numbers[own.path]
        is_required = not self._metadata.schema.column(number).max_definition_level
        return [
            _described(self._metadata.row_group(group).column(number), own, is_required)
            for group, _ in groups
        ]

    def pieces(self, group: int, bundles: Sequence[Bundle], stop: int | None) -> Pieces:
        """`pieces` for one of this file's row groups."""
        import pyarrow.parquet as pq

        stop = self.group_rows[group] if stop is None else stop
        streams = any(bundle.streams for bundle in bundles)
        leaves = [leaf for bundle in bundles for leaf in bundle.leaves]
        with self._opened("It is damaged.", self._extents(group, leaves)) as file:
            reader = pq.ParquetFile(
                file,
                metadata=self._metadata,
                pre_buffer=False,
                buffer_size=_STREAM_BUFFER_BYTES * streams,
                page_checksum_verification=True,
            )
            for bundle in bundles:
                start = 0
                batches = self._batches(reader, group, bundle)
                while start < stop:
                    count, columns = next(batches, (0, {}))
                    if not count:
                        raise OSError(f"row group {group} ends after {start} rows")
                    yield start, self._piece(columns, count, bundle.leaves)
                    start += count

    def stored_bytes(self) -> int:
        """About what its largest row group takes in the file."""
        return self.stored.size * max(self.group_rows, default=0) // max(1, sum(self.group_rows))

    def _column_numbers(self, leaves: Sequence[Leaf]) -> list[int]:
        owns = [stand_in(x.path, self.leaves) for x in leaves if x.path not in self.partitions]
        return [self._numbers[own.path] for own in owns if own]

    def _extents(self, group: int, leaves: Sequence[Leaf]) -> Iterator[tuple[int, int]]:
        """The offset and size of each leaf's part of a row group."""
        for chunk in map(self._metadata.row_group(group).column, self._column_numbers(leaves)):
            offsets = chunk.dictionary_page_offset, chunk.data_page_offset
            yield min(filter(None, offsets)), chunk.total_compressed_size

    def _batches(self, reader: Any, group: int, bundle: Bundle) -> Iterator[tuple[int, Any]]:
        """The length of each piece, and the Arrow arrays of its stored columns."""
        names = [self._metadata.schema.column(x).path for x in self._column_numbers(bundle.leaves)]
        rows = self.group_rows[group]
        if not names:
            for start in range(0, rows, bundle.piece_rows):
                yield min(bundle.piece_rows, rows - start), {}
            return
        # Row groups are decoded side by side already, and each of Arrow's threads keeps a heap.
        for batch in reader.iter_batches(bundle.piece_rows, [group], names, use_threads=False):
            yield len(batch), dict(zip(batch.schema.names, batch.columns, strict=True))

    def _piece(self, columns: Any, count: int, leaves: Sequence[Leaf]) -> dict[Path, Flattened]:
        import pyarrow as pa

        for leaf in leaves:
            if leaf.path in self.partitions:
                columns[leaf.path[0]] = pa.repeat(self.partitions[leaf.path].value, count)
        return flattened(columns, leaves)

    @contextlib.contextmanager
    def _opened(self, advice: str, wanted: Iterable[tuple[int, int]]) -> Iterator[Any]:
        """The file, for one read, so that any number of them take no descriptors."""
        import pyarrow as pa

        stored = self.stored
        with contextlib.ExitStack() as stack:
            if isinstance(stored, RemoteFile):
                file = stored.stream(list(wanted))
            else:
                stack.enter_context(stored.unchanged("from_parquet"))
                file = stack.enter_context(pa.fs.LocalFileSystem().open_input_file(stored.path))
            try:
                yield file
            except (MemoryError, ConnectionError):
                raise
            except (pa.ArrowException, OSError, ValueError) as error:
                reason = str(error).strip().rstrip(".")
                raise OSError(
                    f"{self.name} cannot be read as Parquet: {reason}. {advice}"
                ) from error


class RowGroup(NamedTuple):
    """A row group that has rows, by its number within its file."""

    file: ParquetFile
    number: int
    rows: int


class ParquetCatalog(ColumnCatalog):
    """What `from_parquet` finds at `paths`. Making one reads the footers, and nothing else.

    Attributes:
        files: In the order of their rows.
        row_groups: One for each of the `groups`.
    """

    def __init__(self, paths: Any, filesystem: Any = None) -> None:
        import_extra("pyarrow.parquet", "parquet", "from_parquet")
        found = find(paths, filesystem)
        self.is_local = all(type(each.place) is Place for each in found)
        self.threads = usable_cores() if self.is_local else WAITING_THREADS
        partitions = partitions_of(found)
        opened: dict[int, ParquetFile] = {}

        def read_footer(i: int) -> None:
            opened[i] = ParquetFile(found[i].place.file(), partitions[i])

        side_by_side(read_footer, range(len(found)), self.threads)
        self.files = [opened[i] for i in range(len(found))]
        if not self.is_local:
            largest = max(1, *(file.stored_bytes() for file in self.files))
            self.threads = min(WAITING_THREADS, max(2, _FETCHED_BYTES // largest))
        self.row_groups = [
            RowGroup(file, number, rows)
            for file in self.files
            for number, rows in enumerate(file.group_rows)
            if rows
        ]
        # A writer has to guess the types of a file without rows, so those have no say.
        with_rows = [file for file in self.files if any(file.group_rows)] or self.files[:1]
        super().__init__(
            self.files[0].name + f" and {len(found) - 1} more file(s)" * (len(found) > 1),
            lined_up({file.name: file.leaves for file in with_rows}),
            np.cumsum([0, *(group.rows for group in self.row_groups)]),
        )
        self._chunks: dict[Path, list[ColumnChunk]] = {}

    def pieces(self, group: int, leaves: Sequence[Leaf], stop: int | None = None) -> Pieces:
        file, number, _ = self.row_groups[group]
        return file.pieces(number, self._bundles(group, leaves), stop)

    def unchanged(self, groups: Iterable[int]) -> contextlib.AbstractContextManager[None]:
        remote = () if self.is_local else {self.row_groups[group].file.stored for group in groups}
        return unchanged(remote, "from_parquet")

    def counts(self, leaf: Leaf) -> Counts:
        chunks = self._chunks_of(leaf)
        return Counts(
            np.array([chunk.nulls for chunk in chunks], np.int64),
            np.array([chunk.values for chunk in chunks], np.int64),
        )

    def extremes(self, leaf: Leaf) -> list[np.ndarray]:
        by_type: dict[np.dtype, list[np.ndarray]] = {}
        for chunk in self._chunks_of(leaf):
            if chunk.extremes is not None:
                by_type.setdefault(chunk.extremes.dtype, []).append(chunk.extremes)
        return [np.concatenate(arrays) for arrays in by_type.values()]

    def storage(self, leaf: Leaf) -> Storage:
        codecs = {chunk.compression for chunk in self._chunks_of(leaf)} - {"", "uncompressed"}
        longest = int(np.diff(self.starts).max(initial=0))
        return Storage((), (longest,) if longest else None, tuple(sorted(codecs)))

    def labels(self, leaves: Sequence[Leaf]) -> dict[Path, tuple[Any, ...]]:
        for leaf in leaves:
            for group, chunk in zip(self.row_groups, self._chunks_of(leaf), strict=True):
                own = group.file.leaves.get(leaf.path)
                if (
                    own
                    and own.is_ordered
                    and not chunk.has_dictionary
                    and chunk.nulls < chunk.values
                ):
                    raise ValueError(
                        f"{self.label(leaf)} is an ordered categorical, but {group.file.name} "
                        "does not hold its order. Write the file with use_dictionary=True."
                    )
        found = super().labels(leaves)
        for leaf in leaves:
            is_partition = leaf.path in self.files[0].partitions
            if not (is_partition or leaf.stored_as.startswith("dictionary")):
                check_is_no_amount(self.label(leaf), found[leaf.path], "save it as a categorical")
        return found

    def witness(self) -> Any:
        return [file.stored.witness() for file in self.files]

    def place(self, row: int) -> str:
        if len(self.files) == 1:
            return f"row {row}"
        group = int(np.searchsorted(self.starts, row, "right")) - 1
        file, number, _ = self.row_groups[group]
        within = row - self.starts[group] + sum(file.group_rows[:number])
        return f"row {row} (row {within} of {file.name})"

    def _chunks_of(self, leaf: Leaf) -> list[ColumnChunk]:
        if leaf.path not in self._chunks:
            self._chunks[leaf.path] = [chunk for file in self.files for chunk in file.chunks(leaf)]
        return self._chunks[leaf.path]

    def _bundles(self, group: int, leaves: Sequence[Leaf]) -> list[Bundle]:
        """Each open column holds buffers, so a wide row group is read a few columns at a time."""
        most = _BUNDLE_BYTES
        rows = self.row_groups[group].rows
        runs: list[list[Leaf]] = []
        sizes: list[int] = []
        held = most
        for leaf in leaves:
            size = self._chunks_of(leaf)[group].size
            held += min(size, _OPEN_COLUMN_BYTES)
            if held > most or not runs:
                runs.append([])
                sizes.append(0)
                held = min(size, _OPEN_COLUMN_BYTES)
            runs[-1].append(leaf)
            sizes[-1] += size
        return [
            Bundle(run, min(math.ceil(rows * most / max(size, 1)), _PIECE_ROWS), size > most)
            for run, size in zip(runs, sizes, strict=True)
        ]


def _described(chunk: Any, leaf: Leaf, is_required: bool) -> ColumnChunk:
    statistics = chunk.statistics
    nulls, extremes = 0 if is_required else UNKNOWN, None
    if statistics is not None:
        nulls = statistics.null_count if statistics.has_null_count else nulls
        is_integer = (
            leaf.kind is Kind.NUMBERS and leaf.dtype is not None and leaf.dtype.kind in "iu"
        )
        if is_integer and statistics.has_min_max:
            extremes = np.array([statistics.min, statistics.max], leaf.dtype)
    decoded = chunk.num_values * (8 if leaf.dtype is None else leaf.dtype.itemsize)
    size = max(chunk.total_uncompressed_size, decoded)
    compression = chunk.compression.lower()
    return ColumnChunk(
        nulls, chunk.num_values, size, compression, extremes, chunk.has_dictionary_page
    )


def _range_indexes(schema: Any) -> Iterator[Leaf]:
    """pandas keeps an evenly spaced index only as a note, which other tools do not keep true."""
    for index in (schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(index, dict) and index.get("name") is not None:
            problem = "is a range index of pandas, which is not stored. Write it with index=True"
            yield unloadable((str(index["name"]),), problem)
