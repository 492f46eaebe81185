"""What an Arrow schema says about its columns, and how the schemas of several files line up."""

import collections
import dataclasses
import enum
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jax_sgmc_data.sources.arrow import is_list, is_text, number_type, tensor_shape
from jax_sgmc_data.sources.catalog.agreement import common_type
from jax_sgmc_data.sources.catalog.conventions import text
from jax_sgmc_data.sources.catalog.entries import Fault, Problem
from jax_sgmc_data.sources.catalog.meaning import units
from jax_sgmc_data.sources.legends import same_units

Path = tuple[str, ...]
"""A column's name, and then the name of a member for each struct within it."""


class Kind(enum.Enum):
    NUMBERS = "numbers"
    TEXT = "text"
    """Strings and categoricals, which become codes."""
    NULLS = "nulls"
    """The type of a column in which a writer saw no value. It lines up with any other."""
    OTHER = "other"


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A column, or one member of a column of structs: what can become one array.

    Attributes:
        stored_as: The Arrow type of its values, in words.
        dtype: The type of its numbers, or of its codes.
        shape: The length of its lists at each depth, or None where the type does not fix it.
        is_ordered: Whether it is a categorical whose labels have an order.
        hidden: Whether it is loaded only by name, since it is not really part of the data.
        orders: Its labels in their order, as the schema of each file states them, if it does.
        is_widened: Whether it holds floats, although some file has integers.
    """

    path: Path
    kind: Kind
    stored_as: str = ""
    dtype: np.dtype | None = None
    shape: tuple[int | None, ...] = ()
    problem: Problem | None = None
    is_ordered: bool = False
    hidden: bool = False
    orders: frozenset[tuple[str, ...]] = frozenset()
    units: str = ""
    is_widened: bool = False

    @property
    def name(self) -> str:
        return "/".join(self.path)


def leaves_of(schema: Any) -> Iterator[tuple[Leaf, int]]:
    """Each leaf of a schema, with the number of the column that holds it in a Parquet file."""
    number = 0
    for field, leaf, width in _members(schema, (), ()):
        # pandas stores an index that has no name under one of this form.
        hidden = bool(re.fullmatch(r"__index_level_\d+__", field.name))
        yield dataclasses.replace(leaf, hidden=True) if hidden else leaf, number
        number += width


def unloadable(path: Path, problem: str, hidden: bool = False) -> Leaf:
    """A leaf that is there only to say why it cannot be loaded."""
    return Leaf(path, Kind.OTHER, problem=Problem(Fault.TYPE, problem), hidden=hidden)


def lined_up(files: Mapping[str, Mapping[Path, Leaf]]) -> dict[Path, Leaf]:
    """The leaves of all `files`, each in a type that holds its values in every one of them."""
    paths = dict.fromkeys(path for leaves in files.values() for path in leaves)
    structs = {path[:end] for path in paths for end in range(1, len(path))}
    return {path: _in_all_files(path, files) for path in paths if path not in structs}


def stand_in(path: Path, leaves: Mapping[Path, Leaf]) -> Leaf | None:
    """The leaf of one file that holds `path`: its own, or a struct above it that is all null."""
    if path in leaves:
        return leaves[path]
    above = (leaves.get(path[:end]) for end in range(1, len(path)))
    return next((leaf for leaf in above if leaf and leaf.kind is Kind.NULLS), None)


def _members(fields: Any, path: Path, shape: tuple[Any, ...]) -> Iterator[tuple[Any, Leaf, int]]:
    """Each leaf of a schema or struct, with its field there and its count of stored columns."""
    counts = collections.Counter(field.name for field in fields)
    for field in fields:
        for leaf, width in _walk(field, field.type, (*path, field.name), shape):
            if counts[field.name] > 1:
                leaf = unloadable(leaf.path, "is the name of several columns. Rename them")
            yield field, leaf, width


def _walk(field: Any, kind: Any, path: Path, shape: tuple[Any, ...]) -> Iterator[tuple[Leaf, int]]:
    import pyarrow as pa

    types = pa.types
    # An extension whose package has not been imported shows only in the field's metadata.
    notes = {key.decode(errors="replace"): x for key, x in (field.metadata or {}).items()}
    unknown = text(notes, "ARROW:extension:name")
    if getattr(kind, "extension_name", unknown) == "pandas.period":
        yield unloadable(path, "holds periods, which JAX cannot. Convert them to numbers"), 1
    elif isinstance(kind, pa.FixedShapeTensorType):
        axes = kind.permutation or []
        if np.argsort(axes).tolist() == axes:
            yield from _walk(field, kind.value_type, path, (*shape, *tensor_shape(kind)))
        else:  # pyarrow writes the inverse of the permutation that Arrow's format describes.
            problem = "holds tensors whose order of axes is ambiguous. Store C-contiguous arrays"
            yield unloadable(path, problem), 1
    elif isinstance(kind, pa.BaseExtensionType):
        yield from _walk(field, kind.storage_type, path, shape)
    elif types.is_run_end_encoded(kind):
        yield from _walk(field, kind.value_type, path, shape)
    elif is_list(kind):
        size = getattr(kind, "list_size", None)
        yield from _walk(kind.value_field, kind.value_type, path, (*shape, size))
    elif types.is_struct(kind):
        yield from ((leaf, width) for _, leaf, width in _members(kind, path, shape))
    elif types.is_null(kind):
        yield (
            Leaf(path, Kind.NULLS, "null", None, shape, Problem(Fault.TYPE, "holds only nulls")),
            1,
        )
    elif (dtype := number_type(kind)) is not None:
        yield Leaf(path, Kind.NUMBERS, str(kind), dtype, shape, units=units(notes)), 1
    elif types.is_dictionary(kind) or is_text(kind) or _is_bytes(kind):
        leaf = Leaf(path, Kind.TEXT, str(kind), np.dtype(np.int32), shape)
        if stated := notes.get("_PL_ENUM_VALUES2"):
            yield dataclasses.replace(leaf, orders=frozenset([tuple(_enum_labels(stated))])), 1
        else:
            yield dataclasses.replace(leaf, is_ordered=getattr(kind, "ordered", False)), 1
    else:
        problem = f"holds values of type {kind}, which JAX cannot. Convert them to numbers"
        children = [kind.field(i) for i in range(kind.num_fields)]
        width = sum(each[2] for each in _members(children, (), ()))
        yield Leaf(path, Kind.OTHER, str(kind), problem=Problem(Fault.TYPE, problem)), width or 1


def _enum_labels(stated: bytes) -> Iterator[str]:
    """Polars writes each label of an `Enum` after its length and a semicolon."""
    start = 0
    while start < len(stated):
        end = stated.index(b";", start) + 1
        start = end + int(stated[start : end - 1])
        yield stated[end:start].decode()


def _is_bytes(kind: Any) -> bool:
    """Impala and older Hive store text as bytes."""
    import pyarrow as pa

    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _in_all_files(path: Path, files: Mapping[str, Mapping[Path, Leaf]]) -> Leaf:
    found = {file: stand_in(path, leaves) for file, leaves in files.items()}
    typed = {file: leaf for file, leaf in found.items() if leaf and leaf.kind is not Kind.NULLS}
    origin, merged = next(iter(typed.items()), None) or next(
        (file, leaf) for file, leaf in found.items() if leaf and leaf.path == path
    )

    def conflict(finding: str) -> Leaf:
        # For a column of numbers, a warning would be too little.
        has_numbers = any(leaf.kind is Kind.NUMBERS for leaf in typed.values())
        problem = Problem(Fault.BROKEN if has_numbers else Fault.TYPE, finding)
        return dataclasses.replace(merged, problem=problem)

    for file, leaf in found.items():
        if leaf is None:
            return conflict(f"is in {origin}, but not in {file}")
        if leaf == merged or (leaf.kind is Kind.NULLS and len(leaf.shape) <= len(merged.shape)):
            continue
        if not _can_merge(merged, leaf):
            was = typed.get(origin, merged)
            return conflict(f"holds {_show(leaf)} in {file}, but {_show(was)} in {origin}")
        if not same_units(merged.units, leaf.units):
            return conflict(f"has units={leaf.units!r} in {file}, but {merged.units!r} before")
        merged = dataclasses.replace(
            merged,
            units=merged.units or leaf.units,
            orders=merged.orders | leaf.orders,
            dtype=merged.dtype if leaf.dtype is None else np.result_type(merged.dtype, leaf.dtype),
            shape=tuple(
                a if a == b else None for a, b in zip(merged.shape, leaf.shape, strict=True)
            ),
            hidden=merged.hidden and leaf.hidden,
        )
    kinds = {leaf.dtype.kind for leaf in typed.values() if leaf.dtype is not None}
    return dataclasses.replace(merged, is_widened="f" in kinds and len(kinds) > 1)


def _can_merge(one: Leaf, other: Leaf) -> bool:
    if (one.kind, len(one.shape)) != (other.kind, len(other.shape)):
        return False
    return (
        one.dtype is None
        or other.dtype is None
        or common_type([one.dtype, other.dtype]) is not None
    )


def _show(leaf: Leaf) -> str:
    return "lists of " * len(leaf.shape) + (leaf.stored_as or "values that cannot be loaded")
