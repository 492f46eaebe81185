"""The catalogue that a format implements, and the records in it."""

import abc
import dataclasses
import enum
import math
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree, native, unsupported
from jax_sgmc_data.sources.columns import Column


class Fault(enum.Enum):
    TYPE = "JAX has no such type"
    SHAPE = "it has no axis that counts the rows"
    BY_COLUMNS = "it is a sparse matrix that is stored across the rows"
    UNEVEN = "its rows differ in length"
    BROKEN = "it is damaged, or files disagree on it"
    UNREADABLE = "it needs a filter or a file that is missing"


class Problem(NamedTuple):
    """Why an entry cannot be loaded. `text` is the rest of a sentence that its name begins."""

    fault: Fault
    text: str
    error: type[Exception] = ValueError

    @property
    def is_harmless(self) -> bool:
        """Whether the entry could never have been a field, so that nothing is lost without it."""
        return self.fault not in (Fault.BROKEN, Fault.UNREADABLE)


class Storage(NamedTuple):
    """For people to read: an entry's shape and chunks in the file's own axes, and its codecs."""

    shape: tuple[int, ...] = ()
    chunks: tuple[int, ...] | None = None
    codecs: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """Something in a file that could be a field.

    Attributes:
        name: What `fields` calls it.
        label: What errors call it, with its file.
        length: Its number of rows, or None if all of it describes each row.
        spec: One row, unless there is a `problem`.
        is_text: Whether it comes as int32 codes, and so only if it is named.
        aside: Why it is loaded only by name although it holds numbers, as an index is.
        dimensions: The names of its axes, if it has any. That of the rows comes first.
        place: Whatever its catalogue needs to find it again.
    """

    name: str
    label: str
    length: int | None = 0
    spec: Any = None
    problem: Problem | None = None
    is_text: bool = False
    aside: str = ""
    dimensions: tuple[str | None, ...] = ()
    storage: Storage = Storage()  # noqa: RUF009
    place: Any = None

    @classmethod
    def of_array(
        cls,
        name: str,
        label: str,
        shape: Sequence[int],
        dtype: Any,
        axis: int | None = 0,
        **more: Any,
    ) -> "Entry":
        """The entry of an array of this whole `shape`, whose rows lie along `axis`.

        With None for that, all of it is one row.
        """
        is_text, kind = dtype.kind in "SUT", unsupported(dtype)
        problem = None
        if kind and not is_text:
            problem = Problem(Fault.TYPE, f"holds {kind}, which JAX cannot")
        elif axis is not None and not shape:
            problem = Problem(Fault.SHAPE, "is a scalar, but a field needs one entry a row")
        elif axis is not None and not -len(shape) <= axis < len(shape):
            problem = Problem(Fault.SHAPE, f"has shape {tuple(shape)}, so it has no axis {axis}")
        more = {"storage": Storage(tuple(shape)), **more}
        if problem:
            return cls(name, label, problem=problem, **more)
        row = list(shape)
        length = None if axis is None else row.pop(axis)
        spec = jax.ShapeDtypeStruct(row, np.int32 if is_text else native(dtype))
        return cls(name, label, length, spec, is_text=is_text, **more)

    @property
    def size(self) -> int:
        """The number of its values."""
        return (1 if self.length is None else self.length) * self.spec.size

    @property
    def dimension(self) -> str | None:
        return self.dimensions[0] if self.dimensions else None


class Codes(NamedTuple):
    """What each number of a field stands for.

    Attributes:
        is_enum: Whether its writer chose the numbers. Otherwise they are places in a list of
            categories, and -1 is a missing value.
    """

    labels: dict[int, Any]
    ordered: bool = False
    is_enum: bool = False


class Names(NamedTuple):
    """What each place along an axis stands for.

    Attributes:
        binding: Whether other names mean other things, as with columns and genes. Numeric
            coordinates are not: the tiles of a map are alike, though each has its own.
    """

    values: tuple[Any, ...]
    binding: bool = True


class Missing(NamedTuple):
    """The stored numbers that stand for no value.

    Attributes:
        fills: Those that the file states. `unwritten` is what its format puts in their absence.
        low: With `high`, the ends of the valid range.
        rows: The first and the last of each run of rows that hold nothing.
    """

    fills: tuple[Any, ...] = ()
    unwritten: Any = None
    low: Any = -math.inf
    high: Any = math.inf
    rows: tuple[tuple[int, int], ...] = ()


class Meaning(NamedTuple):
    """What an entry's numbers stand for, as far as its writer said so.

    Attributes:
        names: For some axes of a row, by their numbers.
        packing: The attributes by which stored numbers have to be converted to give the values.
    """

    codes: Codes | None = None
    names: Mapping[int, Names] = types.MappingProxyType({})
    units: str = ""
    packing: Mapping[str, Any] = types.MappingProxyType({})
    missing: Missing = Missing()


class Listing(abc.ABC):
    """The entries of one file, which is all that choosing fields needs.

    Attributes:
        name: What errors call the file.
        noun: What they call an entry.
        takes_text_with_group: Whether the name of a struct also stands for the text in it.
        reads_lists: Whether it can read an entry whose rows differ in length, for `ragged`.
    """

    name: str
    noun = "field"
    takes_text_with_group = False
    reads_lists = False

    @abc.abstractmethod
    def entries(self) -> Mapping[str, Entry]:
        """All that is there, loadable or not, by name."""

    @property
    def whereabouts(self) -> str:
        """What errors call the place from which names start."""
        return self.name

    def names(self) -> list[str]:
        return list(self.entries())

    def find(self, name: str | None) -> PyTree:
        """The entry of this name, or a dict of those under it. None stands for all."""
        if name is None:
            return dict(self.entries())
        if entry := self.entries().get(name):
            return entry
        under = (x for x in self.entries().values() if x.name.startswith(f"{name}/"))
        return {x.name.removeprefix(f"{name}/"): x for x in under}

    def advice(self, entries: Sequence[Entry]) -> str:
        """More sentences for an error, which says that these entries form no table."""
        return ""


class Catalog(Listing):
    """What one file holds. A format defines `entries` and `columns`; all else has a default."""

    @abc.abstractmethod
    def columns(self, entries: Sequence[Entry]) -> Sequence[Column]:
        """A column for each of some entries without a problem. They may share one read.

        For text, give `text_column` of its values.
        """

    def meaning(self, entry: Entry) -> Meaning:
        """It is apart from the entry, since it may have to read labels or the names of genes."""
        return Meaning()
