"""The columns of a table, and what has to be read to learn more about one than its type says."""

import abc
import collections
import contextlib
import functools
import math
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.sources.arrow import Flattened
from jax_sgmc_data.sources.catalog.entries import Entry, Fault, Listing, Problem, Storage
from jax_sgmc_data.sources.chunked import Chunked
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.tables.labels import LabelFinder
from jax_sgmc_data.sources.tables.schema import Kind, Leaf, Path
from jax_sgmc_data.workers.threads import Threads

T = TypeVar("T")

UNKNOWN = -1

Pieces = Generator[tuple[int, dict[Path, Flattened]], None, None]
"""Runs of a group's rows: the first row of each within the group, and some leaves' values."""


class Counts(NamedTuple):
    """What metadata says about a leaf: an entry for each group, which may be `UNKNOWN`.

    Attributes:
        nulls: How many values are null. An empty list may count as one.
        values: How many values there are, nulls included.
    """

    nulls: np.ndarray
    values: np.ndarray


class UnevenError(ValueError):
    """Lists differ in length. It holds the rest of a sentence about their column."""


class ColumnCatalog(Listing):
    """Named columns, in groups of rows that can be read apart.

    Attributes:
        leaves: Its columns, with structs taken apart.
        starts: The first row of each group, and then the number of rows. No group is empty.
        threads: How many groups are worth reading at once.
    """

    noun = "column"
    takes_text_with_group = reads_lists = True
    threads: int = 1

    def __init__(self, name: str, leaves: dict[Path, Leaf], starts: np.ndarray) -> None:
        self.name, self.leaves, self.starts = name, leaves, starts
        self._entries: dict[Path, Entry] = {}
        self._named = collections.defaultdict[str, dict[Path, list[Leaf]]](dict)
        for leaf in leaves.values():
            for path in (leaf.path[: end + 1] for end in range(len(leaf.path))):
                self._named["/".join(path)].setdefault(path, []).append(leaf)

    @abc.abstractmethod
    def pieces(self, group: int, leaves: Sequence[Leaf], stop: int | None = None) -> Pieces:
        """Reads some leaves of a group, at least up to its row `stop`, in pieces of bounded size.

        The pieces of any one leaf come in order. Several threads may call at once.
        """

    def counts(self, leaf: Leaf) -> Counts:
        unknown = np.full(len(self.groups), UNKNOWN)
        return Counts(unknown, unknown)

    def extremes(self, leaf: Leaf) -> list[np.ndarray]:
        """Arrays of its lowest and highest integers, in their stored types, if metadata tells."""
        return []

    def storage(self, leaf: Leaf) -> Storage:
        return Storage()

    def unchanged(self, groups: Iterable[int]) -> contextlib.AbstractContextManager[None]:
        """For one read of some groups, if their files are not checked with each group anyway."""
        return contextlib.nullcontext()

    def witness(self) -> Any:
        """As for a `Table`."""
        return None

    def place(self, row: int) -> str:
        """How errors refer to a row."""
        return f"row {row}"

    @property
    def groups(self) -> range:
        return range(len(self.starts) - 1)

    def label(self, leaf: Leaf) -> str:
        """How errors refer to a leaf."""
        return f"column {leaf.name!r} of {self.name}"

    def entries(self) -> dict[str, Entry]:
        """Of the columns that hold lists, it reads enough to learn their length."""
        return {leaf.name: self.entry(leaf) for leaf in self.leaves.values()}

    def entry(self, leaf: Leaf) -> Entry:
        if leaf.path not in self._entries:
            length, spec, problem = int(self.starts[-1]), None, leaf.problem
            try:
                spec = None if problem else jax.ShapeDtypeStruct(self._shape(leaf), leaf.dtype)
            except UnevenError as error:
                problem = Problem(Fault.UNEVEN, str(error))
            shape = (length, *getattr(spec, "shape", ()))
            self._entries[leaf.path] = Entry(
                *(leaf.name, self.label(leaf), length, spec, problem),
                is_text=leaf.kind is Kind.TEXT,
                aside="is an index, or a folder above the data" * leaf.hidden,
                storage=self.storage(leaf)._replace(shape=shape),
                place=leaf,
            )
        return self._entries[leaf.path]

    def names(self) -> list[str]:
        return list(self._named)

    def find(self, name: str | None) -> PyTree:
        """A struct gives nested dicts."""
        path: Path = ()
        leaves: Iterable[Leaf] = self.leaves.values()
        if name is not None:
            path, leaves = min(self._named.get(name, {(): []}).items(), key=lambda x: len(x[0]))
        tree: dict[str, Any] = {}
        for leaf in leaves:
            if leaf.path == path:
                return self.entry(leaf)
            *structs, own = leaf.path[len(path) :]
            functools.reduce(lambda x, key: x.setdefault(key, {}), structs, tree)[own] = self.entry(
                leaf
            )
        return tree

    def nulls(self, leaf: Leaf) -> np.ndarray:
        """For each group, a number that is 0 only if a leaf has no null there, or `UNKNOWN`."""
        counts, spec = self.counts(leaf), self.entry(leaf).spec
        if None not in leaf.shape or spec is None:
            return counts.nulls
        # Some writers do not count a null list, but it takes the place of just one value.
        is_short = counts.values != np.diff(self.starts) * spec.size
        return np.where(counts.nulls, counts.nulls, UNKNOWN if spec.size == 1 else is_short)

    def labels(self, leaves: Sequence[Leaf]) -> dict[Path, tuple[Any, ...]]:
        """The labels of leaves of text, from one pass over them."""
        finders = {leaf.path: LabelFinder(self.label(leaf), leaf.orders) for leaf in leaves}

        def visit(group: int) -> None:
            for _, piece in self.pieces(group, leaves):
                for path, flat in piece.items():
                    finders[path].add(flat.values)

        side_by_side(visit, self.groups if leaves else (), self.threads)
        return {path: finder.labels() for path, finder in finders.items()}

    def null_rows(self, leaves: Sequence[Leaf], groups: Iterable[int]) -> dict[int, np.ndarray]:
        """For those of `groups` that have any, the rows with a null in `leaves`, as packed bits."""
        counts = [self.nulls(leaf) for leaf in leaves]
        found = {}

        def visit(group: int) -> None:
            suspects = [leaf for leaf, nulls in zip(leaves, counts, strict=True) if nulls[group]]
            rows = np.zeros(self.starts[group + 1] - self.starts[group], bool)
            for start, piece in self.pieces(group, suspects) if suspects else ():
                for flat in piece.values():
                    rows[start : start + flat.row_count] |= flat.null_rows()
            if rows.any():
                found[group] = np.packbits(rows)

        side_by_side(visit, groups, self.threads)
        return found

    def check_present(self, leaf: Leaf, may_mask: bool = True) -> None:
        """Refuses a leaf with nulls. It reads only the groups that metadata leaves in doubt."""
        nulls = self.nulls(leaf)
        groups = np.flatnonzero(nulls).tolist()
        counted = not leaf.shape and UNKNOWN not in nulls
        found = self.null_rows([leaf], groups[:1] if counted else groups)
        if found:
            count = nulls.sum() if counted else sum(np.unpackbits(x).sum() for x in found.values())
            first = self.starts[min(found)] + np.unpackbits(found[min(found)]).argmax()
            raise ValueError(
                f"{self.label(leaf)} has a missing value in {count} row(s), first in "
                f"{self.place(first)}. Pass missing='drop' to leave out such rows"
                + (", or missing='mask' to keep them with a mask." if may_mask else ".")
            )

    def check_shape(self, flat: Flattened, shape: Sequence[int], first_row: int) -> None:
        """Raises `UnevenError` unless the lists of a piece that starts at `first_row` fit."""
        if misfit := flat.misfit(shape):
            row, axis, length = misfit
            raise UnevenError(
                f"has a list of length {length} in {self.place(first_row + row)}, but of length "
                f"{shape[axis]} in an earlier row. Name it in fields with jsd.ragged, or pad its "
                "lists to one length"
            )

    def each_piece(self, leaf: Leaf) -> Generator[tuple[int, Flattened], None, None]:
        """The pieces of one leaf through all groups, each with the number of its first row."""
        for group in self.groups:
            with contextlib.closing(self.pieces(group, [leaf])) as pieces:
                for start, piece in pieces:
                    yield self.starts[group] + start, piece[leaf.path]

    def _shape(self, leaf: Leaf) -> tuple[Any, ...]:
        if None not in leaf.shape:
            return leaf.shape
        shape = self._first_shape(leaf)

        def check(group: int) -> None:
            for start, piece in self.pieces(group, [leaf]):
                self.check_shape(piece[leaf.path], shape, self.starts[group] + start)

        # A group with the right number of values is taken on trust until it is decoded.
        counts = self.counts(leaf)
        doubtful = (counts.values != np.diff(self.starts) * math.prod(shape)) | (counts.nulls > 0)
        side_by_side(check, np.flatnonzero(doubtful).tolist(), self.threads)
        return shape

    def _first_shape(self, leaf: Leaf) -> tuple[int, ...]:
        for first_row, flat in self.each_piece(leaf):
            shape = flat.first_shape()
            self.check_shape(flat, shape, first_row)
            if len(shape) == len(leaf.shape) or 0 in shape:
                return shape + (0,) * (len(leaf.shape) - len(shape))
        raise UnevenError("has no list whose length could be learned. Leave it out with fields=")


class GroupChunks(Chunked):
    """Rows whose chunks are the groups of a catalogue."""

    def __init__(self, catalog: ColumnCatalog, name: str, spec: PyTree, starts: np.ndarray) -> None:
        super().__init__(name, spec, starts)
        self.catalog, self.threads = catalog, catalog.threads

    def gather(self, indices: np.ndarray, reading: Reading) -> PyTree:
        with self.catalog.unchanged(self._groups_of(indices)):
            return super().gather(indices, reading)

    def witness(self) -> Any:
        return self.catalog.witness()

    def _groups_of(self, indices: np.ndarray) -> Iterable[int]:
        """They are worked out only if the catalogue asks for them."""
        yield from np.unique(self.chunk_of(indices)).tolist()


def flattened(columns: Mapping[str, Any], leaves: Iterable[Leaf]) -> dict[Path, Flattened]:
    """A piece, from the Arrow arrays of the columns that hold `leaves`."""
    return {leaf.path: Flattened(columns[leaf.path[0]], leaf.path[1:]) for leaf in leaves}


def side_by_side(work: Callable[[T], None], tasks: Iterable[T], count: int) -> None:
    """Does all tasks on up to `count` threads, none of which outlives the call."""
    with contextlib.closing(Threads(count)) as threads:
        threads.for_each(work, tasks, count - 1)
