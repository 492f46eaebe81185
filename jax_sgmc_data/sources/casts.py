"""Decides on which side of the transfer `astype` converts each field."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.sources.fields import PyTree, describe, native, unsupported
from jax_sgmc_data.sources.host_maps import HostCast
from jax_sgmc_data.sources.source import Table
from jax_sgmc_data.sources.stages import NOTHING, Cast, Stage


def dtype_of_each(spec: PyTree, dtypes: Any) -> PyTree:
    """The type of every field, from one type or a pytree of some. None keeps a field's own."""
    if dtypes is None:
        return jax.tree.map(lambda field: field.dtype, spec)
    if isinstance(dtypes, Mapping) and isinstance(spec, dict) and set(dtypes) <= set(spec):
        return type(spec)({name: dtype_of_each(spec[name], dtypes.get(name)) for name in spec})
    sequences = isinstance(dtypes, tuple | list) and isinstance(spec, tuple | list)
    if sequences and len(dtypes) == len(spec):
        return getattr(spec, "_make", type(spec))(map(dtype_of_each, spec, dtypes))
    if isinstance(dtypes, Mapping | tuple | list):
        raise ValueError(
            f"astype got {dtypes!r}, which does not match the fields {describe(spec)}."
        )
    if kind := unsupported(np.dtype(dtypes)):
        raise ValueError(f"astype cannot make {kind}, which JAX does not hold.")
    return jax.tree.map(lambda _: native(np.dtype(dtypes)), spec)


def cast(table: Table, stage: Stage, dtypes: PyTree) -> tuple[Table, Stage]:
    """The table and stage that give `dtypes`."""
    on_host = without_stage(table, stage)
    if on_host is None:
        return table, Cast(stage, tuple(jax.tree.leaves(dtypes)))
    sent = jax.tree.map(lambda x, to: x.dtype if _widens(x.dtype, to) else to, on_host.spec, dtypes)
    if sent != dtype_of_each(on_host.spec, None):
        on_host = HostCast(on_host, sent)
    return on_host, NOTHING if sent == dtypes else Cast(NOTHING, tuple(jax.tree.leaves(dtypes)))


def without_stage(table: Table, stage: Stage) -> Table | None:
    """The same rows computed wholly on the host, unless `stage` holds a map."""
    if stage is NOTHING:
        return table
    if isinstance(stage, Cast) and stage.before is NOTHING:
        return HostCast(table, jax.tree.unflatten(jax.tree.structure(table.spec), stage.dtypes))
    return None


def _widens(stored: np.dtype, wanted: np.dtype) -> bool:
    """Whether the device's type for `wanted` is larger than `stored`, and holds all its values."""
    wanted = jax.dtypes.canonicalize_dtype(wanted)
    to_float = jnp.issubdtype(wanted, jnp.floating) and stored.kind in "biu"
    return wanted.itemsize > stored.itemsize and (to_float or np.can_cast(stored, wanted))
