"""A table made of separately stored fields."""

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree, narrow, row_bytes
from jax_sgmc_data.base.grouping import ranges
from jax_sgmc_data.sources.choice import Matrix, exactly, matrix_width, refuse_codes, refuse_whole
from jax_sgmc_data.sources.files import File
from jax_sgmc_data.sources.legends import PLAIN, Legend, by_path, joint_units
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.source import CHEAP_BYTES, Table, slabs


class Column(abc.ABC):
    """One field of every row.

    Attributes:
        name: How errors refer to it.
        spec: One row.
        legend: What its numbers stand for.
        read_by: The way in which it is read, in a word or two.
        may_refuse: Whether a read can meet numbers that are no values, and so raise.
        holds_integers: Whether its floats stand for integers, such as ids, which may not round.
    """

    name: str
    length: int
    spec: jax.ShapeDtypeStruct
    chunk_rows: int | None = None
    on_device: bool = False
    first_rows: int | None = None
    legend: Legend = PLAIN
    read_by: str = "memory"
    may_refuse: bool = False
    holds_integers: bool = False

    @abc.abstractmethod
    def take(self, indices: np.ndarray) -> np.ndarray:
        """A new array of the rows at `indices`, in native byte order."""

    def is_cheap_to_scan(self) -> bool:
        """Whether all values can be read while the user waits for a loader."""
        return self.length * row_bytes(self.spec) <= CHEAP_BYTES

    def check_fits(self, dtype: np.dtype) -> None:
        """Raises now, if that is cheap, what reading it as `dtype` would."""
        # Asked first, since it fetches a JAX array, which must not happen in a callback.
        if self.is_cheap_to_scan() and (dtype != self.spec.dtype or self.may_refuse):
            for indices in slabs(self.length, row_bytes(self.spec), self.chunk_rows):
                self.narrowed(self.take(indices), dtype)

    def close(self) -> None:
        """Closes files. They reopen on the next read."""

    def witness(self) -> Any:
        """As for a `Table`."""
        return joint_witness(self.storages())

    def files(self) -> list[File]:
        """Those that its values are read from, as far as its storages tell."""
        return [file for storage in self.storages() for file in getattr(storage, "files", ())]

    def storages(self) -> list["Storage"]:
        """What `Columns` should read for it, once for all the columns that name the same."""
        return []

    def take_from(self, found: Mapping["Storage", Any], indices: np.ndarray) -> np.ndarray:
        """`take`, given what its `storages` hold at `indices`."""
        return self.take(indices)

    def take_runs(self, starts: np.ndarray, counts: np.ndarray, reading: Reading) -> np.ndarray:
        """`counts` rows from each of `starts` on, end to end. They may be read-only."""
        indices = ranges(starts, counts)
        return self.take_from({x: x.gather(indices, reading) for x in self.storages()}, indices)

    def narrowed(self, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Some of its `values` in another type, unless that would change them."""
        if self.holds_integers and dtype != values.dtype:
            is_integer = (values == np.round(values)) & (np.abs(values) < 2**63)
            exactly(self.name, values[is_integer].astype(np.int64), dtype)
        return narrow(self.name, values, dtype)


class Storage(Protocol):
    """What holds one or more fields, such as an HDF5 dataset or a Parquet file."""

    decoded_bytes: int

    def gather(self, indices: np.ndarray, reading: Reading) -> Any: ...


class Member(Column):
    """One of several fields that come from the same read, such as a compound type's members.

    Attributes:
        storage: What has to be read. `Columns` reads it once for all its members.
    """

    storage: Storage

    @abc.abstractmethod
    def extract(self, rows: Any) -> np.ndarray:
        """This field, from the rows that its storage gave."""

    def take(self, indices: np.ndarray) -> np.ndarray:
        return self.extract(self.storage.gather(indices, Reading()))

    def storages(self) -> list[Storage]:
        return [self.storage]

    def take_from(self, found: Mapping[Storage, Any], indices: np.ndarray) -> np.ndarray:
        return self.extract(found[self.storage])


class Changed(Column):
    """Another column, whose rows pass through `change(rows, indices)` and so get this `dtype`.

    For `take_runs`, the indices are None.
    """

    def __init__(
        self, inner: Column, change: Callable[[np.ndarray, Any], np.ndarray], dtype: Any = None
    ) -> None:
        for name in (
            "name",
            "length",
            "chunk_rows",
            "first_rows",
            "legend",
            "read_by",
            "may_refuse",
            "holds_integers",
        ):
            setattr(self, name, getattr(inner, name))
        self.spec = jax.ShapeDtypeStruct(inner.spec.shape, dtype or inner.spec.dtype)
        self.inner, self._change = inner, change

    def take(self, indices: np.ndarray) -> np.ndarray:
        return self._change(self.inner.take(indices), indices)

    def take_from(self, found: Mapping[Storage, Any], indices: np.ndarray) -> np.ndarray:
        return self._change(self.inner.take_from(found, indices), indices)

    def take_runs(self, starts: np.ndarray, counts: np.ndarray, reading: Reading) -> np.ndarray:
        return self._change(self.inner.take_runs(starts, counts, reading), None)

    def storages(self) -> list[Storage]:
        return self.inner.storages()

    def witness(self) -> Any:
        return self.inner.witness()

    def close(self) -> None:
        self.inner.close()


class MatrixColumn(Column):
    """Columns side by side."""

    def __init__(self, matrix: Matrix) -> None:
        for part in matrix.parts:
            if not isinstance(part, Column):
                refuse_whole(jax.tree.leaves(part)[0].name)
            if part.legend.labels is not None:
                refuse_codes(part.name)
        self._parts: list[Column] = list(matrix.parts)
        names = [part.name for part in self._parts]
        self.name = f"the matrix of {names[0]} and {len(names) - 1} more"
        self.length = common_length(names, [part.length for part in self._parts])
        width = matrix_width(names, [part.spec.shape for part in self._parts])
        self.spec = jax.ShapeDtypeStruct((width,), matrix.dtype)
        self.chunk_rows = max(part.chunk_rows or 0 for part in self._parts) or None
        self.first_rows = min(filter(None, (part.first_rows for part in self._parts)), default=None)
        self.may_refuse = any(part.may_refuse for part in self._parts)
        self.legend = Legend(units=joint_units([part.legend.units for part in self._parts]))
        for part in self._parts:
            if part.spec.dtype.kind in "iu" and part.is_cheap_to_scan():
                for indices in slabs(self.length, row_bytes(part.spec), part.chunk_rows):
                    exactly(part.name, part.take(indices), matrix.dtype)

    def take(self, indices: np.ndarray) -> np.ndarray:
        return self.take_from(
            {each: each.gather(indices, Reading()) for each in self.storages()}, indices
        )

    def storages(self) -> list[Storage]:
        return list(dict.fromkeys(each for part in self._parts for each in part.storages()))

    def take_from(self, found: Mapping[Storage, Any], indices: np.ndarray) -> np.ndarray:
        return np.column_stack([self._of(x, x.take_from(found, indices)) for x in self._parts])

    def _of(self, part: Column, values: np.ndarray) -> np.ndarray:
        if part.holds_integers:
            return part.narrowed(values, self.spec.dtype)
        return exactly(part.name, values, self.spec.dtype)

    def witness(self) -> Any:
        return joint_witness(self._parts)

    def close(self) -> None:
        for part in self._parts:
            part.close()


class _Blank(Column):
    """Stands in for a column that nobody will look at."""

    def __init__(self, column: Column) -> None:
        self.name, self.length, self.spec = column.name, column.length, column.spec

    def take(self, indices: np.ndarray) -> np.ndarray:
        return np.broadcast_to(np.zeros((), self.spec.dtype), (len(indices), *self.spec.shape))


def joint_witness(parts: Sequence[Any]) -> Any:
    """The witnesses of columns or storages, unless one of them has none."""
    found = [part.witness() if hasattr(part, "witness") else None for part in parts]
    return None if not found or any(each is None for each in found) else found


def common_length(names: Sequence[str], lengths: Sequence[int], advice: str = "") -> int:
    """The length that all fields must share."""
    if not names:
        raise ValueError("the data has no fields. Pass at least one array.")
    for name, length in zip(names, lengths, strict=True):
        if length != lengths[0]:
            raise ValueError(
                f"{name} has {length} rows, but {names[0].removeprefix('field ')} has "
                f"{lengths[0]}. All fields need the same length on axis 0.{advice}"
            )
    return lengths[0]


class Columns(Table):
    """A pytree of columns of equal length. Rows out of stored order need a `fingerprint`.

    A `Matrix` of columns in the tree becomes one field. If the columns were made from another
    table, `known_gaps` and `known_spans` are that one's.
    """

    known_gaps: np.ndarray | None = None
    known_spans: Sequence[np.ndarray] = ()

    def __init__(self, tree: PyTree, fingerprint: str | None = None) -> None:
        self.tree = tree = jax.tree.map(
            lambda node: MatrixColumn(node) if isinstance(node, Matrix) else node,
            tree,
            is_leaf=lambda node: isinstance(node, Matrix),
        )
        self._fingerprint = fingerprint
        self._columns: list[Column] = jax.tree.leaves(tree)
        self._length = common_length(
            [column.name for column in self._columns], [column.length for column in self._columns]
        )
        self.spec = jax.tree.map(lambda column: column.spec, tree)
        self.legends = by_path(jax.tree.map(lambda column: column.legend, tree))
        self._storages = list(dict.fromkeys(x for c in self._columns for x in c.storages()))
        self.decoded_bytes = sum(storage.decoded_bytes for storage in self._storages)
        self.threads = max(
            (getattr(x, "threads", self.threads) for x in self._storages), default=self.threads
        )
        self.on_device = all(column.on_device for column in self._columns)
        self.first_rows = min(filter(None, (c.first_rows for c in self._columns)), default=None)
        chunked = [column for column in self._columns if column.chunk_rows]
        if chunked:
            # The widest field is the one that it costs most to read badly.
            widest = max(chunked, key=lambda column: row_bytes(column.spec))
            self.chunk_rows = widest.chunk_rows

    def __len__(self) -> int:
        return self._length

    def read(self, indices: np.ndarray) -> PyTree:
        return self.read_as(indices, self.spec, Reading())

    def read_as(self, indices: np.ndarray, spec: PyTree, reading: Reading) -> PyTree:
        found = {storage: storage.gather(indices, reading) for storage in self._storages}
        fields, structure = jax.tree.flatten(spec)
        pairs = zip(self._columns, fields, strict=True)
        rows = [x.narrowed(x.take_from(found, indices), field.dtype) for x, field in pairs]
        return jax.tree.unflatten(structure, rows)

    def check_fits(self, spec: PyTree) -> None:
        for column, field in zip(self._columns, jax.tree.leaves(spec), strict=True):
            column.check_fits(field.dtype)

    def fingerprint(self) -> str:
        return self._fingerprint or super().fingerprint()

    def witness(self) -> Any:
        return joint_witness(self._columns)

    def only(self, fields: Collection[int]) -> Table:
        columns = [x if number in fields else _Blank(x) for number, x in enumerate(self._columns)]
        table = Columns(jax.tree.unflatten(jax.tree.structure(self.spec), columns))
        table.has_fills = self.has_fills
        return table

    def gaps(self) -> np.ndarray:
        return super().gaps() if self.known_gaps is None else self.known_gaps

    def spans(self) -> list[np.ndarray]:
        return list(self.known_spans)

    def close(self) -> None:
        for column in self._columns:
            column.close()
