"""A run's carry: what it may hold, and which devices it lies on."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_sgmc_data.base.fields import PyTree, field_path, narrow, unsupported
from jax_sgmc_data.inference.stored_trees import map_plain
from jax_sgmc_data.loaders.placement import Placement, device_sharding
from jax_sgmc_data.loaders.plan import Plan


def checked_carry(carry: PyTree, chains: int | None) -> PyTree:
    """A user's carry as JAX arrays."""

    def checked(path: Any, x: Any) -> jax.Array:
        name = _carry_name(path)
        if not isinstance(x, jax.Array | int | float | complex) or isinstance(x, np.generic):
            if not hasattr(x, "__array__") or unsupported(np.asarray(x).dtype):
                raise TypeError(
                    f"{name} is {x!r:.80}, but a carry can hold only numbers, arrays and keys. "
                    "Let step close over anything else."
                )
            x = np.asarray(x)
            x = narrow(name, x, jax.dtypes.canonicalize_dtype(x.dtype.type))
        if chains is not None and jnp.shape(x)[:1] != (chains,):
            raise ValueError(
                f"{name} has shape {jnp.shape(x)}, but with chains={chains} each array of the "
                f"carry needs a first axis of {chains}. Stack one carry for each chain."
            )
        return x if isinstance(x, jax.Array) else jnp.asarray(x)

    return jax.tree.map_with_path(checked, carry)


def has_weak_types(carry: PyTree) -> bool:
    """Whether the carry holds a Python number, or an array made from one without a type."""
    return any(jax.typeof(x).weak_type for x in jax.tree.leaves(carry))


def team_of(plan: Plan, carry: PyTree) -> Placement:
    """Where a run takes place: where its batches go or, if that is left to JAX, its carry is."""
    if not plan.placement.is_default:
        return plan.placement
    for x in jax.tree.leaves(carry):
        if isinstance(x.sharding, NamedSharding):
            return Placement(mesh=x.sharding.mesh)  # type: ignore[arg-type]
    committed = [x for x in jax.tree.leaves(carry) if x.committed]
    return Placement(device=committed[0].device) if committed else Placement()


class Home:
    """Where each array of a carry lies: in its own sharding, if it has one."""

    def __init__(self, team: Placement, carry: PyTree, chains: int | None) -> None:
        self._team = team
        self._shardings = team.device and jax.tree.map(
            lambda _: device_sharding(team.device), carry
        )
        if team.mesh is not None:
            usual = NamedSharding(team.mesh, PartitionSpec(*chain_axis(carry) if chains else ()))
            self._shardings = jax.tree.map(
                lambda x: x.sharding if isinstance(x.sharding, NamedSharding) else usual, carry
            )

    def placed(self, carry: PyTree) -> PyTree:
        """`carry` where it belongs. XLA is free to return it in another sharding."""
        if self._shardings is None:
            return carry

        def place(x: jax.Array, sharding: jax.sharding.Sharding) -> jax.Array:
            if x.sharding == sharding and x.committed:
                return x
            if x.is_fully_addressable and not sharding.is_fully_addressable:
                x = map_plain(self._team.replicate, x)
            return map_plain(lambda x: jax.device_put(x, sharding), x)

        return jax.tree.map(place, carry, self._shardings)

    def refilled(self, carry: PyTree, arrays: list[np.ndarray]) -> PyTree:
        """A carry like this one, with a copy of these plain arrays as its values."""

        def like(old: jax.Array, new: np.ndarray) -> jax.Array:
            if self._shardings is None:
                return jax.device_put(new, may_alias=False)
            return jax.make_array_from_callback(new.shape, old.sharding, lambda at: new[at].copy())

        values = jax.tree.unflatten(jax.tree.structure(carry), arrays)
        return self.placed(map_plain(like, carry, values))


def chain_axis(carry: PyTree) -> tuple[Any, ...]:
    """The explicit mesh axis along which the chains are spread, in a tuple, if there is one."""
    first_axes = (tuple(jax.typeof(x).sharding.spec)[:1] for x in jax.tree.leaves(carry))
    return next(filter(any, first_axes), ())


def settled(carry: PyTree, after: PyTree) -> PyTree:
    """As in `lax.scan`, a carry such as 0 takes the type that it has `after` a step."""

    def settle(x: jax.Array, result: Any) -> jax.Array:
        if not jax.typeof(x).weak_type:
            return x
        return lax.convert_element_type(x, jnp.result_type(x, result.dtype))

    return jax.tree.map(settle, carry, after)


def _carry_name(path: Any) -> str:
    return f"carry {field_path(path)!r}" if path else "the carry"


def check_type_is_kept(path: Any, before: jax.Array, after: Any) -> None:
    """Refuses a step that changes this array of the carry."""
    if (before.shape, before.dtype) != (after.shape, after.dtype):
        raise TypeError(
            f"step must keep the carry's shapes and types, but {_carry_name(path)} goes from "
            f"{before.dtype}{list(before.shape)} to {after.dtype}{list(after.shape)}. Start it "
            "with the shape and type that step returns."
        )
