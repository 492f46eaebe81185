"""Accepts whatever users pass as data, and holds their own sources to what they declare."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.sources.arrays import array_table, check_unmasked
from jax_sgmc_data.sources.fields import PyTree, map_fields, narrow, native, unsupported
from jax_sgmc_data.sources.source import Source, Table
from jax_sgmc_data.sources.stages import NOTHING, Stage


def unpack_data(data: Any) -> tuple[Table, Stage]:
    """The table and the JAX maps of a `Dataset`, a `Source` or a pytree of arrays."""
    if not callable(getattr(data, "read", None)):
        return array_table(data), NOTHING
    if isinstance(getattr(data, "_table", None), Table):
        return data._table, data._stage
    return CheckedSource(data), NOTHING


class CheckedSource(Table):
    """A user's source, with each read compared to its `spec`."""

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
        if not jax.tree.leaves(self.spec):
            raise ValueError(f"{self._name}.spec has no fields. It needs at least one.")

    def __len__(self) -> int:
        return self._length

    def read(self, indices: np.ndarray) -> PyTree:
        rows = self._source.read(indices.copy())
        try:
            jax.tree.map(lambda *_: None, self.spec, rows)
        except ValueError as error:
            raise ValueError(
                f"{self._name}.read returned {jax.tree.structure(rows)}, but its spec is "
                f"{jax.tree.structure(self.spec)}. The two must have the same fields."
            ) from error
        return map_fields(lambda *field: self._checked(len(indices), *field), self.spec, rows)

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
        check_unmasked(name, rows)
        rows = np.array(rows)  # A copy, since the source may use its buffer again.
        needs_whole = not jnp.issubdtype(field.dtype, jnp.inexact)
        loses_part = rows.dtype.kind == "c" and field.dtype.kind != "c"
        loses_part |= needs_whole and rows.dtype.kind == "f"
        if rows.shape != (count, *field.shape) or unsupported(rows.dtype) or loses_part:
            raise ValueError(
                f"{self._name}.read returned {rows.dtype}{list(rows.shape)} for {name}, but its "
                f"spec promises {field.dtype}{[count, *field.shape]} for {count} indices."
            )
        return narrow(name, rows, field.dtype)
