"""Names and types of fields, and the rule that no value changes silently."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.base.padding import is_edge

PyTree: TypeAlias = Any

_UNSUPPORTED = {
    "S": "strings",
    "U": "strings",
    "T": "strings",
    "M": "dates",
    "m": "durations",
    "O": "Python objects",
}


def field_path(path: Sequence[Any]) -> str:
    """The name of the field at a key path, such as `obs/label`. A row of one array has none."""
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def field_name(path: Sequence[Any]) -> str:
    """How errors refer to the field at a key path."""
    return f"field {field_path(path)!r}" if path else "the data"


def map_fields(fn: Callable[..., Any], tree: PyTree, *rest: PyTree, **options: Any) -> PyTree:
    """`jax.tree.map` that passes each field's name first."""
    return jax.tree.map_with_path(lambda path, *x: fn(field_name(path), *x), tree, *rest, **options)


def unsupported(dtype: np.dtype) -> str | None:
    """What values of `dtype` are, in words, if JAX cannot hold them."""
    if dtype.kind in _UNSUPPORTED:
        return _UNSUPPORTED[dtype.kind]
    too_wide = dtype.itemsize > (16 if dtype.kind == "c" else 8)
    if dtype.kind == "b" or (jnp.issubdtype(dtype.newbyteorder("="), jnp.number) and not too_wide):
        return None
    return f"values of type {dtype}"


def native(dtype: np.dtype) -> np.dtype:
    """`dtype` in this machine's byte order, without metadata."""
    return np.dtype(dtype.type)


def device_spec(spec: PyTree) -> PyTree:
    """`spec` with the types that JAX gives it under the current x64 setting."""
    return jax.tree.map(
        lambda field: jax.ShapeDtypeStruct(field.shape, jax.dtypes.canonicalize_dtype(field.dtype)),
        spec,
    )


def row_bytes(spec: PyTree) -> int:
    """The size of one row."""
    return sum(field.size * field.dtype.itemsize for field in jax.tree.leaves(spec))


class _Text(str):
    __repr__ = str.__str__


def describe(spec: PyTree) -> str:
    """A spec in short, as in `{'x': float32[3]}`."""
    return str(jax.tree.map(lambda field: _Text(f"{field.dtype}{list(field.shape)}"), spec))


class DoesNotFitError(ValueError):
    """A value would change in another type. It holds that finding, and then the advice."""

    def __str__(self) -> str:
        return ". ".join(self.args)


def narrow(name: str, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Converts to `dtype`. Floats may round; a value that would wrap or overflow is an error."""
    if values.dtype == dtype:
        return values
    if values.dtype.kind == "c" and dtype.kind != "c":
        raise ValueError(f"{name} is complex, so it cannot become {dtype}. Take its real part.")
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        lost = ~np.isfinite(result)
        if lost.any():
            lost &= np.isfinite(values)
    else:
        lost = result != values
    if lost.any():
        remedy = "use a type that holds it"
        if values.dtype.kind == dtype.kind and values.itemsize == 2 * dtype.itemsize >= 8:
            remedy = "keep 64 bits with jax.config.update('jax_enable_x64', True)"
        raise DoesNotFitError(
            f"{name} holds {values[lost][0]}, which does not fit {dtype}",
            f"Rescale the field, or {remedy}.",
        )
    return result


def fill_value(name: str, pad_value: Any, dtype: np.dtype) -> Any:
    """`pad_value` in the type of the field that it fills up."""
    if is_edge(pad_value):
        return pad_value
    if isinstance(pad_value, str):
        raise ValueError(f"the pad_value of {name} must be a number or 'edge', not {pad_value!r}.")
    return narrow(f"the pad_value of {name}", np.array([pad_value]), dtype)[0]


def narrow_all(rows: PyTree, spec: PyTree) -> PyTree:
    """`narrow` for each field."""
    return map_fields(lambda name, x, field: narrow(name, x, field.dtype), rows, spec)


def each_row(rows: PyTree) -> list[PyTree]:
    """The rows of a batch, one by one."""
    fields, structure = jax.tree.flatten(rows)
    return [jax.tree.unflatten(structure, row) for row in zip(*fields, strict=True)]


def stacked_spec(spec: PyTree, *leading: int) -> PyTree:
    """`spec` with the `leading` axes before those of each field."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype), spec)


def spec_of(tree: PyTree, first_axis: int = 0) -> PyTree:
    """The type of each array, and its shape from `first_axis` on."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[first_axis:], x.dtype), tree)
