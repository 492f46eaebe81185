"""What `fields` means to every reader: which names are read, and the shape that a row gets."""

import dataclasses
import difflib
import posixpath
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.base.arguments import known, whole_number
from jax_sgmc_data.base.fields import DoesNotFitError, PyTree, narrow, native, unsupported
from jax_sgmc_data.base.foreign import is_of


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """Columns that make one field. As a pytree, its leaves are the columns, or their names."""

    parts: tuple[Any, ...]
    dtype: np.dtype = dataclasses.field(metadata={"static": True})


def matrix(*names: str, dtype: Any = None) -> Matrix:
    """In `fields`: these columns side by side, as one field.

    Args:
        names: Columns of numbers, or of vectors, which take as many places as they are long.
        dtype: By default, JAX's default float. An integer that it cannot hold exactly is an error.

    >>> import h5py
    >>> with h5py.File("data.h5", "w") as file:
    ...     file["age"], file["dose"] = [40, 50], [0.5, 1.5]
    >>> jsd.from_hdf5("data.h5", {"x": jsd.matrix("age", "dose")}).read([1])["x"].tolist()
    [[50.0, 1.5]]
    """
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"matrix takes the names of columns, as in matrix('a', 'b') or matrix(*names), but "
            f"got {names!r:.200}."
        )
    wanted = np.dtype(jax.dtypes.canonicalize_dtype(np.float64) if dtype is None else dtype)
    if kind := unsupported(wanted):
        raise ValueError(f"a matrix cannot hold {kind}, since JAX cannot. Choose another dtype.")
    return Matrix(names, native(wanted))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Ragged:
    """A field whose rows differ in length. As a pytree, it holds columns, arrays or names."""

    values: Any
    lengths: Any
    pad_to: int | None = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Given:
    """An array that stands in `fields` in the place of a name. As a pytree, it is empty."""

    array: Any


def ragged(values: Any, lengths: Any = None, *, pad_to: int | None = None) -> Ragged:
    """In a dict of arrays, or in `fields`: a field whose rows differ in length.

    It is stored without padding. A row comes padded with its last entry, beside a boolean field
    `<name>_mask`. `Dataset.pack` fills batches with such rows without padding each.

    Args:
        values: The entries of all rows end to end, as an array or a name. Without `lengths`, the
            name of a table's list column, or a list with an array for each row.
        lengths: The number of entries in each row, which may be 0, as an array or a name.
        pad_to: The length in which rows come. By default, that of the longest.

    >>> data = jsd.from_arrays({"x": jsd.ragged(np.array([1, 2, 3, 4]), lengths=[3, 1])})
    >>> {name: x.tolist() for name, x in data.read([0, 1]).items()}
    {'x': [[1, 2, 3], [4, 4, 4]], 'x_mask': [[True, True, True], [True, False, False]]}
    """
    pad_to = None if pad_to is None else whole_number("pad_to", pad_to)
    if lengths is None and is_of(values, "pyarrow", "Array", "ChunkedArray"):
        values = np.asarray(values)
    is_of_rows = isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.object_
    if lengths is None and is_of_rows:
        rows = [known(f"row {number}", row) for number, row in enumerate(values)]
        full = [row for row in rows if row.shape[:1] != (0,)]  # An empty list has no real type.
        if not all(row.ndim and row.shape[1:] == full[0].shape[1:] for row in full):
            raise ValueError(
                "ragged takes a list of rows that differ only on their first axis, or flat values "
                "with the lengths of their rows, as in ragged(values, lengths)."
            )
        values = np.concatenate(full or rows or [np.zeros(0)])
        lengths = np.array([len(row) for row in rows], np.int64)
    return Ragged(values, lengths, pad_to)


def is_ragged(node: Any) -> bool:
    return isinstance(node, Ragged)


def ragged_among(tree: PyTree) -> list[Ragged]:
    return list(filter(is_ragged, jax.tree.leaves(tree, is_leaf=is_ragged)))


def shaped(fields: Any, named: Callable[[str], PyTree]) -> PyTree:
    """The pytree that `fields` asks for, with `named(name)` in the place of each name."""
    if isinstance(fields, str):
        return named(fields)
    if isinstance(fields, list) and all(isinstance(name, str) for name in fields):
        return {name: named(name) for name in fields}
    if isinstance(fields, Matrix):
        return Matrix(tuple(map(named, fields.parts)), fields.dtype)
    if isinstance(fields, Ragged):
        values, lengths = (
            named(x) if isinstance(x, str) else None if x is None else Given(x)
            for x in (fields.values, fields.lengths)
        )
        return Ragged(values, lengths, fields.pad_to)
    if isinstance(fields, Mapping):
        return {key: shaped(value, named) for key, value in fields.items()}
    if isinstance(fields, tuple):
        parts = [shaped(part, named) for part in fields]
        return fields._make(parts) if hasattr(fields, "_make") else tuple(parts)
    raise TypeError(
        f"fields must be a name, a list of names, or a dict or tuple of them, not {fields!r}."
    )


def matrix_width(names: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> int:
    """The length of a matrix's row, given the shape of a row of each of its columns."""
    for name, shape in zip(names, shapes, strict=True):
        if len(shape) > 1:
            raise ValueError(
                f"{name} has rows of shape {shape}, but a matrix takes numbers and vectors. Make "
                "it a field of its own."
            )
    return sum(shape[0] if shape else 1 for shape in shapes)


def refuse_codes(name: str) -> NoReturn:
    """Refuses a column of text or categories in a matrix, where codes would pass for amounts."""
    raise ValueError(
        f"{name} holds text or categories, but a matrix takes numbers and vectors. Make it a field "
        "of its own, which gives codes, and expand those with jax.nn.one_hot."
    )


def refuse_whole(name: str) -> NoReturn:
    """Refuses a struct or group in a matrix, where its members would have no stated order."""
    raise ValueError(
        f"a matrix takes numbers and vectors, but {name} was named by its whole struct or group. "
        "Name each member, as 'column/member'."
    )


def exactly(name: str, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A column in a matrix's type. Floats may round, but an integer, such as an id, may not."""
    if not (values.dtype.kind in "iu" and jnp.issubdtype(dtype, jnp.inexact) and values.size):
        return narrow(name, values, dtype)
    limits = jnp.finfo(dtype)
    safe = min(2 ** (limits.nmant + 1), float(limits.max))
    if -safe <= int(values.min()) and int(values.max()) <= safe:
        return values.astype(dtype)
    result = narrow(name, values, dtype)
    with np.errstate(invalid="ignore"):
        changed = result.real.astype(values.dtype) != values
    changed |= result.real.astype(np.float64) >= float(np.iinfo(values.dtype).max + 1)
    if changed.any():
        raise DoesNotFitError(
            f"{name} holds {values[changed][0]}, which {dtype} cannot hold exactly",
            "Make it a field of its own, with an integer type wherever it is stored, or give its "
            "matrix a wider dtype=.",
        )
    return result


def did_you_mean(name: str, names: Sequence[str]) -> str:
    """A sentence that suggests the nearest of `names`, with a space before it, or nothing."""
    by_spelling = {posixpath.basename(each).lower(): each for each in names}
    by_spelling |= {each.lower(): each for each in names}
    matches = difflib.get_close_matches(name.lower(), by_spelling, n=1)
    return f" Did you mean {by_spelling[matches[0]]!r}?" if matches else ""
