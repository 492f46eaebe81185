"""Holds a user's own source to what it declares."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.base.fields import PyTree, map_fields, narrow, native, unsupported
from jax_sgmc_data.base.foreign import without_gaps
from jax_sgmc_data.base.retries import retried
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.source import Source, Table, read_once_each


class CheckedSource(Table):
    """A user's source, with each read compared to its `spec`."""

    first_rows = 512  # Its cost is unknown.

    def __init__(self, source: Source) -> None:
        self._source = source
        self._name = type(source).__name__
        missing = [name for name in ("__len__", "spec") if not hasattr(source, name)]
        if missing:
            raise TypeError(
                f"{self._name} has no {missing[0]}. A source needs __len__, spec and read."
            )
        self._length = len(source)
        self.spec = map_fields(self._declared, source.spec)
        self.chunk_rows = getattr(source, "chunk_rows", None)
        self.decoded_bytes = source.decoded_bytes if isinstance(source, Table) else 0
        self.caches = _caches_within(source)
        if not jax.tree.leaves(self.spec):
            raise ValueError(f"{self._name}.spec has no fields. It needs at least one.")

    def __len__(self) -> int:
        return self._length

    def read(self, indices: np.ndarray) -> PyTree:
        # More indices than rows are sure to repeat. Fewer are seldom worth the sorting.
        many = len(indices) > self._length
        return read_once_each(self._read, indices) if many else self._read(indices)

    def read_as(self, indices: np.ndarray, spec: PyTree, reading: Reading) -> PyTree:
        with reading.lent():
            return super().read_as(indices, spec, reading)

    def chunk_of(self, indices: np.ndarray) -> np.ndarray:
        if isinstance(self._source, Table):
            return self._source.chunk_of(indices)
        return super().chunk_of(indices)

    def _read(self, indices: np.ndarray) -> PyTree:
        rows = retried(self._name, lambda: self._source.read(indices.copy()))
        try:
            jax.tree.map(lambda *_: None, self.spec, rows)
        except ValueError as error:
            raise ValueError(
                f"{self._name}.read returned {jax.tree.structure(rows)}, but its spec is "
                f"{jax.tree.structure(self.spec)}. The two must have the same fields."
            ) from error
        return map_fields(lambda *field: self._checked(len(indices), *field), self.spec, rows)

    def witness(self) -> Source:
        return self._source

    def close(self) -> None:
        if isinstance(self._source, Table):
            self._source.close()

    def _declared(self, name: str, field: Any) -> jax.ShapeDtypeStruct:
        if not (hasattr(field, "shape") and isinstance(getattr(field, "dtype", None), np.dtype)):
            raise TypeError(
                f"{self._name}.spec gives {field!r} for {name}. It needs a jax.ShapeDtypeStruct "
                "that describes one row."
            )
        if kind := unsupported(field.dtype):
            raise ValueError(f"{name} of {self._name} holds {kind}, which JAX cannot.")
        return jax.ShapeDtypeStruct(field.shape, native(field.dtype))

    def _checked(self, count: int, name: str, field: jax.ShapeDtypeStruct, rows: Any) -> np.ndarray:
        rows = without_gaps(name, rows).copy()  # The source may use its buffer again.
        needs_whole = not jnp.issubdtype(field.dtype, jnp.inexact)
        loses_part = rows.dtype.kind == "c" and field.dtype.kind != "c"
        loses_part |= needs_whole and rows.dtype.kind == "f"
        if rows.shape != (count, *field.shape) or unsupported(rows.dtype) or loses_part:
            raise ValueError(
                f"{self._name}.read returned {rows.dtype}{list(rows.shape)} for {name}, but its "
                f"spec promises {field.dtype}{[count, *field.shape]} for {count} indices."
            )
        return narrow(name, rows, field.dtype)


def _caches_within(source: Source) -> tuple[str, ...]:
    """The caches of the datasets that a user's source holds, as a wrapper around one does."""
    held = getattr(source, "__dict__", {}).values()
    datasets = [x for x in held if hasattr(type(x), "__pipeline__")]
    return tuple(folder for data in datasets for folder in data.__pipeline__().table.caches)
