"""Arrow columns as NumPy arrays. PyArrow is an extra, so it is imported on use.

Every reader of Arrow data converts it here. `Flattened` takes the lists and structs off an array,
and `to_numbers` converts what is left. `ArrowColumn` does both for any rows of a table that stays
in Arrow's form.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.fields import fill_value, row_bytes
from jax_sgmc_data.base.padding import check_lengths, length_mask, pad
from jax_sgmc_data.sources.columns import Column
from jax_sgmc_data.sources.source import CHEAP_BYTES, slabs

STAGGER = 16
"""Lines of a matrix whose length in bytes is a power of two compete for the same cache lines."""


def is_list(kind: Any) -> bool:
    """Whether an Arrow type is a list of any sort."""
    import pyarrow as pa

    views = pa.ListViewType | pa.LargeListViewType
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | views) and (
        not isinstance(kind, pa.MapType)
    )


def is_text(kind: Any) -> bool:
    """Whether an Arrow type is a string of any sort."""
    import pyarrow as pa

    return kind in (pa.string(), pa.large_string(), pa.string_view())


def number_type(kind: Any) -> np.dtype | None:
    """The type that `to_numbers` gives to values of an Arrow type, if they are numbers."""
    from pyarrow import types

    if types.is_decimal(kind):
        return np.dtype(np.float64)
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return np.dtype(kind.to_pandas_dtype())
    return None


def to_numbers(values: Any) -> np.ndarray:
    """An Arrow array of numbers without nulls. The result may share its memory, read-only."""
    import pyarrow as pa

    if pa.types.is_decimal(values.type):
        # Arrow's direct cast often misses the nearest float. Its parser of text does not.
        values = values.cast(pa.large_string()).cast(pa.float64())
    return values.to_numpy(zero_copy_only=False)


def side_by_side(arrays: Sequence[Any]) -> np.ndarray:
    """Arrow arrays of one `plain_type` and length as the columns of a matrix, in a single call."""
    import pyarrow as pa

    length, gap = len(arrays[0]), arrays[0][:STAGGER]
    joined = pa.concat_arrays([x for array in arrays for x in (array, gap)])
    return to_numbers(joined).reshape(len(arrays), -1)[:, :length].T


def as_integers_if_whole(values: Any) -> Any:
    """Decimals with no fraction as int64, if they fit. Databases store ids and counts that way."""
    import pyarrow as pa

    if pa.types.is_decimal(values.type) and values.type.scale == 0:
        with contextlib.suppress(pa.ArrowInvalid):
            return values.cast(pa.int64())
    return values


class Flattened:
    """The values within an Arrow array's lists, end to end, and where each came from.

    Depth 0 is the rows, depth 1 the entries of their lists, and so on.

    Args:
        array: An Arrow array, which is not chunked.
        members: The member to follow in each struct on the way down.

    Attributes:
        values: An Arrow array of the innermost values that are not null.
        lengths: The length of each list at each depth. A null has length 0.
        nulls: For each depth that has nulls, which of its entries they are.
        plain_type: The Arrow type, if each row is one integer or float, and none is null.
    """

    def __init__(self, array: Any, members: Sequence[str] = ()) -> None:
        import pyarrow as pa

        self.row_count = len(array)
        self.lengths: list[np.ndarray] = []
        self.nulls: dict[int, np.ndarray] = {}
        is_plain = (
            isinstance(array, pa.IntegerArray | pa.FloatingPointArray) and not array.null_count
        )
        self.plain_type = array.type if is_plain else None
        members = list(members)
        while not is_plain:
            array = _unwrapped(array)
            if members and pa.types.is_struct(array.type):
                # Unlike `field`, `flatten` passes the struct's own nulls on to its members.
                array = array.flatten()[array.type.get_field_index(members.pop(0))]
                continue
            if array.null_count:
                self.nulls[len(self.lengths)] = to_numbers(array.is_null())
            if not is_list(array.type):
                break
            self.lengths.append(_lengths(array))
            array = array.flatten()
        self.values = array.drop_null() if array.null_count else array

    def first_shape(self) -> tuple[int, ...]:
        """The length of the first list at each depth, as far down as there are lists."""
        shape = []
        for depth in range(len(self.lengths)):
            lengths = self.lengths[depth]
            lengths = lengths[~self.nulls[depth]] if depth in self.nulls else lengths
            if not len(lengths):
                break
            shape.append(int(lengths[0]))
        return tuple(shape)

    def misfit(self, shape: Sequence[int | None]) -> tuple[int, int, int] | None:
        """The row, axis and length of a list that does not fit `shape`, where None fits all."""
        for axis, (lengths, size) in enumerate(zip(self.lengths, shape, strict=False)):
            if size is not None:
                odd = np.flatnonzero((lengths != size) & ~self.nulls.get(axis, np.False_))
                if odd.size:
                    return int(self._rows_of(odd[0], axis)), axis, int(lengths[odd[0]])
        return None

    def null_rows(self) -> np.ndarray:
        """For each row, whether it is null or holds a null."""
        found = np.zeros(self.row_count, bool)
        for depth, nulls in self.nulls.items():
            found[self._rows_of(np.flatnonzero(nulls), depth)] = True
        return found

    def rows_of_values(self) -> np.ndarray:
        """The row of each of the `values`."""
        depth = len(self.lengths)
        nulls = self.nulls.get(depth, np.zeros(len(self.values), bool))
        return self._rows_of(np.flatnonzero(~nulls), depth)

    def present(self, shape: Sequence[int]) -> np.ndarray:
        """Which places of rows of `shape` the `values` fill. There must be no `misfit`."""
        present = np.ones(self.row_count, bool)
        for depth in range(len(shape) + 1):
            if depth in self.nulls:
                present[present.copy()] = ~self.nulls[depth]
            if depth < len(shape):
                present = present.repeat(shape[depth])
        return present.reshape(self.row_count, *shape)

    def _rows_of(self, places: Any, depth: int) -> Any:
        for lengths in reversed(self.lengths[:depth]):
            places = np.searchsorted(np.cumsum(lengths), places, side="right")
        return places


class ArrowRows:
    """The rows `selection`, or all, of a chunked Arrow array. `name` is for errors."""

    def __init__(self, name: str, array: Any, selection: np.ndarray | None) -> None:
        import pyarrow as pa

        self.name, self._selection = name, selection
        self.length = len(array if selection is None else selection)
        self._chunks = [getattr(chunk, "storage", chunk) for chunk in array.chunks]
        if len(self._chunks) > 1 and array.nbytes <= CHEAP_BYTES:
            self._chunks = [pa.concat_arrays(self._chunks)]
        self._starts = np.cumsum([0, *map(len, self._chunks)])
        self.type = self._chunks[0].type

    def take(self, indices: np.ndarray) -> Any:
        """An Arrow array of the rows at `indices`, none of which may be null."""
        rows = self._gather(indices if self._selection is None else self._selection[indices])
        if rows.null_count:
            raise _missing(self.name, indices[to_numbers(rows.is_null())][0])
        return rows

    def _gather(self, rows: np.ndarray) -> Any:
        import pyarrow as pa

        if len(self._chunks) == 1 or not len(rows):
            return _take(self._chunks[0], rows)
        # Arrow's own `take` first joins all the chunks, which reads the whole file.
        order = np.argsort(rows)
        rows = rows[order]
        ends = np.searchsorted(rows, self._starts)
        pieces = [
            _take(self._chunks[i], rows[ends[i] : ends[i + 1]] - self._starts[i])
            for i in np.flatnonzero(np.diff(ends))
        ]
        return pa.concat_arrays(pieces).take(np.argsort(order))


class ArrowColumn(Column):
    """Numbers, or nested lists of them. With `pad_to`, the outer lists may differ in length."""

    def __init__(self, rows: ArrowRows, pad_to: int | None, pad_value: Any, truncate: bool) -> None:
        self.name, self.length, self._rows = rows.name, rows.length, rows
        self._pad_to, self._pad_value, self._truncate = pad_to, pad_value, truncate
        kind, depth = rows.type, 0
        while is_list(kind):
            kind, depth = kind.value_type, depth + 1
        dtype = number_type(kind)
        if dtype is None:
            raise ValueError(
                f"{self.name} holds values of type {rows.type}, which JAX cannot. Leave it out "
                "with columns=, or convert it to numbers with dataset.map."
            )
        shape = self._first_shape(depth)
        self.spec = jax.ShapeDtypeStruct(shape if pad_to is None else (pad_to, *shape[1:]), dtype)
        checked = self.length if self.is_cheap_to_scan() else 1
        for indices in slabs(checked, row_bytes(self.spec), None):
            self.take(indices)

    def take(self, indices: np.ndarray) -> np.ndarray:
        flat, shape = Flattened(self._rows.take(indices)), self.spec.shape
        if flat.nulls:
            raise _missing(self.name, indices[flat.null_rows()][0])
        if misfit := flat.misfit(shape if self._pad_to is None else (None, *shape[1:])):
            row, axis, length = misfit
            advice = "Only axis 0 can be padded: even out the others with dataset.map."
            raise ValueError(
                f"{self.name} has length {length} on axis {axis} in row {indices[row]}, but "
                f"{shape[axis]} in an earlier one. "
                + (advice if axis else "Pass pad_to= to pad its rows, with a mask.")
            )
        values = to_numbers(flat.values)
        if self._pad_to is None:
            return values.reshape(len(indices), *shape).copy()
        lengths = flat.lengths[0]
        if not self._truncate:
            check_lengths(self.name, lengths, self._pad_to, indices)
        fill = fill_value(self.name, self._pad_value, values.dtype)
        return pad(values.reshape(lengths.sum(), *shape[1:]), lengths, self._pad_to, fill)

    def _first_shape(self, depth: int) -> tuple[int, ...]:
        """The length of the first list at each depth. An empty row has none below it."""
        shape: tuple[int, ...] = ()
        for start in range(0, self.length, 64):
            rows = self._rows.take(np.arange(start, min(start + 64, self.length)))
            shape = Flattened(rows).first_shape()
            if len(shape) == depth:
                break
        return shape + (0,) * (depth - len(shape))


class MaskColumn(Column):
    """Which places of a padded column hold values."""

    def __init__(self, rows: ArrowRows, pad_to: int) -> None:
        self.name, self.length, self._rows = f"the mask of {rows.name}", rows.length, rows
        self.spec = jax.ShapeDtypeStruct((pad_to,), np.bool_)

    def take(self, indices: np.ndarray) -> np.ndarray:
        return length_mask(_lengths(self._rows.take(indices)), self.spec.shape[0])


def tensor_shape(kind: Any) -> tuple[int, ...]:
    """The shape of a value of Arrow's tensor type, whose own `shape` is that of its storage."""
    return tuple(kind.shape[axis] for axis in kind.permutation or range(len(kind.shape)))


def _unwrapped(array: Any) -> Any:
    """The same values, in a layout for which Arrow has all its kernels."""
    import pyarrow as pa

    if isinstance(array, pa.FixedShapeTensorArray):
        return _as_nested_lists(array)
    if isinstance(array, pa.ExtensionArray):
        return _unwrapped(array.storage)
    if isinstance(array, pa.RunEndEncodedArray):
        import pyarrow.compute

        return _unwrapped(pyarrow.compute.run_end_decode(array))
    if isinstance(array, pa.StringViewArray):
        return array.cast(pa.large_string())
    if isinstance(array, pa.BinaryViewArray):
        return array.cast(pa.large_binary())
    if isinstance(array, pa.DictionaryArray):
        codes, labels = array.indices, _unwrapped(array.dictionary)
        if labels.null_count:  # A null may also hide among the labels.
            codes = pa.array(np.arange(len(labels)), mask=to_numbers(labels.is_null())).take(codes)
        return pa.DictionaryArray.from_arrays(codes, labels, ordered=array.type.ordered)
    return array


def _as_nested_lists(tensors: Any) -> Any:
    import pyarrow as pa

    kind, storage = tensors.type, tensors.storage
    size = math.prod(kind.shape)
    values = storage.values.slice(storage.offset * size, len(storage) * size)
    if kind.permutation:
        places = np.arange(len(values)).reshape(len(storage), *kind.shape)
        values = values.take(places.transpose(0, *np.add(kind.permutation, 1)).ravel())
    outer, *inner = tensor_shape(kind)
    for length in reversed(inner):
        values = pa.FixedSizeListArray.from_arrays(values, length)
    missing = storage.is_null() if storage.null_count else None
    return pa.FixedSizeListArray.from_arrays(values, outer, mask=missing)


def _take(array: Any, rows: np.ndarray) -> Any:
    import pyarrow as pa

    kind = array.type
    if pa.types.is_string_view(kind):
        # Arrow cannot take from these, and a cast would copy the text of all rows.
        return pa.array([array[row].as_py() for row in rows.tolist()], pa.large_string())
    if not (hasattr(kind, "list_size") and hasattr(kind.value_type, "list_size")):
        return array.take(rows)
    # Arrow takes the wrong rows from a slice of nested lists of fixed size, so go down a level.
    places = (rows[:, None] + array.offset) * kind.list_size + np.arange(kind.list_size)
    missing = array.is_null().take(rows) if array.null_count else None
    values = _take(array.values, places.ravel())
    return pa.FixedSizeListArray.from_arrays(values, type=kind, mask=missing)


def _lengths(lists: Any) -> np.ndarray:
    lengths = lists.value_lengths()
    return to_numbers(lengths.fill_null(0) if lengths.null_count else lengths).astype(np.int64)


def _missing(name: str, row: int) -> ValueError:
    return ValueError(
        f"{name} has a missing value in row {row}. Drop such rows with dataset.filter, or fill "
        "them with dataset.map."
    )
