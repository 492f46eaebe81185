"""The estimators that `jax_sgmc_data.estimators` exports."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.base.frozen import Frozen
from jax_sgmc_data.base.operations import incidental
from jax_sgmc_data.bridge.meshes import vary_like
from jax_sgmc_data.loaders import loops
from jax_sgmc_data.loaders.loader import Loader, plan_and_store
from jax_sgmc_data.loaders.origin import Origin
from jax_sgmc_data.loaders.plan import Plan, giver_of
from jax_sgmc_data.loaders.state import MiniBatchInformation
from jax_sgmc_data.loaders.store import Store

_LogPrior = Callable[[PyTree], Any]
_LogLikelihood = Callable[..., Any]
_Minibatch = tuple[PyTree, MiniBatchInformation]

_OWN_LOADER = "The estimate would be biased. Build ControlVariates on the loader of the batches."


def weighted_sum(values: PyTree, info: MiniBatchInformation) -> PyTree:
    """Estimates the sum of `values` over the dataset. Padding is left out, even if it is NaN.

    Args:
        values: A pytree of arrays with one entry a row on axis 0, which is the axis summed.
        info: The batch's information. Without `weight`, each real row weighs the same.

    >>> loader = jsd.DeviceLoader(np.ones(10), batch_size=4, order=jsd.Sequential())
    >>> _, (batch, info) = loader.get_batch(loader.seek(loader.init_state(0), 2), information=True)
    >>> info.mask.tolist(), float(weighted_sum(batch, info))
    ([True, True, False, False], 10.0)
    """
    mask, weight = mask_and_weight(info)
    _check_rows("values", values, mask)

    def total(value: jax.Array) -> jax.Array:
        # A sum over the dataset overflows half precision, and weights are not whole numbers.
        if not (jnp.issubdtype(value.dtype, jnp.inexact) and value.dtype.itemsize >= 4):
            value = value.astype(weight.dtype)
        real = jnp.where(_column(mask, value), value, 0)
        return jnp.sum(_column(weight, value).astype(value.dtype) * real, axis=0)

    return jax.tree.map(lambda value: total(jnp.asarray(value)), values)


def logdensity_estimator(
    logprior_fn: _LogPrior, loglikelihood_fn: _LogLikelihood
) -> Callable[..., jax.Array]:
    """Returns `estimate(position, (batch, info), *args)` of the log-posterior, up to its constant.

    Args:
        logprior_fn: `logprior_fn(position)`, a scalar.
        loglikelihood_fn: `loglikelihood_fn(position, row, *args)`, a scalar for one row. All rows
            get the same `args`, such as a dropout key or a temperature.

    >>> estimate = logdensity_estimator(lambda t: -(t**2), lambda t, row: t * row)
    >>> loader = jsd.DeviceLoader(np.ones(10), batch_size=4)
    >>> _, minibatch = loader.get_batch(loader.init_state(0), information=True)
    >>> float(estimate(3.0, minibatch))
    21.0
    """
    check_callable(logprior_fn=logprior_fn, loglikelihood_fn=loglikelihood_fn)

    def estimate(position: PyTree, minibatch: _Minibatch, *args: Any) -> jax.Array:
        likelihood = _batch_loglikelihood(loglikelihood_fn, position, minibatch, *args)
        return scalar("logprior_fn", logprior_fn, position) + likelihood

    return estimate


def grad_estimator(
    logprior_fn: _LogPrior, loglikelihood_fn: _LogLikelihood
) -> Callable[..., PyTree]:
    """The gradient of `logdensity_estimator(logprior_fn, loglikelihood_fn)` in the position.

    >>> gradient = grad_estimator(lambda t: -(t**2), lambda t, row: t * row)
    >>> loader = jsd.DeviceLoader(np.ones(10), batch_size=4)
    >>> _, minibatch = loader.get_batch(loader.init_state(0), information=True)
    >>> float(gradient(3.0, minibatch))
    4.0
    """
    gradient = jax.grad(logdensity_estimator(logprior_fn, loglikelihood_fn))

    def estimate(position: PyTree, minibatch: _Minibatch, *args: Any) -> PyTree:
        # Inside `shard_map`, JAX would add up the gradients of a position that all devices share.
        return gradient(vary_like(position, (minibatch, args)), minibatch, *args)

    return estimate


class ControlVariates(Frozen):
    """A gradient estimator that is exact at `center`, and has little noise near it.

    It takes the gradient over all rows at `center` once, and then estimates only the change from
    there, at two gradients a row. It is a pytree of two arrays per parameter and no rows, so
    a loop can carry it and `jax.vmap` can map over a stack of them.

    It is unbiased only if the batches estimate the same sum that it took at `center`. So it takes
    no extra arguments and no random maps, and the batches must hold the loader's own rows.

    Args:
        logprior_fn: `logprior_fn(position)`, a scalar.
        loglikelihood_fn: `loglikelihood_fn(position, row)`, a scalar for one row.
        loader: Any loader over the dataset that the batches will come from, with the same maps.
        center: A position near the samples, such as the mode.

    >>> loader = jsd.DeviceLoader(np.arange(10.0), batch_size=2)
    >>> gradient = ControlVariates(lambda t: 0.0, lambda t, y: -((y - t) ** 2) / 2, loader, 4.0)
    >>> _, minibatch = loader.get_batch(loader.init_state(0), information=True)
    >>> float(gradient(4.0, minibatch))
    5.0
    """

    _dynamic = ("center", "_full_gradient")
    _passengers = ("_origin",)

    def __init__(
        self,
        logprior_fn: _LogPrior,
        loglikelihood_fn: _LogLikelihood,
        loader: Loader,
        center: PyTree,
    ) -> None:
        check_callable(logprior_fn=logprior_fn, loglikelihood_fn=loglikelihood_fn)
        if not isinstance(loader, Loader):
            raise TypeError(
                f"loader must be a DeviceLoader or a HostLoader, but is a {type(loader).__name__}. "
                "Pass the loader that the batches come from."
            )
        plan, store = plan_and_store(loader)
        if plan.random_maps:
            raise ValueError(
                "ControlVariates cannot use a dataset with a random map. It needs the exact "
                "gradient at the center, averaged over all that the map can draw. Any other, such "
                "as that of the unmapped rows, is off by a constant, so every estimate would be "
                "biased. Use grad_estimator, or leave the random map out of the batches too."
            )
        _check_reaches_all_rows(plan.origin)
        self._logprior_fn, self._loglikelihood_fn = logprior_fn, loglikelihood_fn
        self._row_count = loader.observation_count
        self._origin = plan.origin
        self.center = jax.tree.map(jnp.asarray, center)
        # Compiled as a whole, it drops the pass that only computes the value.
        self._full_gradient = store.compiled_loop(_full_gradient, plan, loglikelihood_fn)(
            self.center
        )

    def recenter(self, loader: Loader, center: PyTree) -> Self:
        """The same estimator around another `center`, for one pass over the rows. Jittable."""
        return type(self)(self._logprior_fn, self._loglikelihood_fn, loader, center)

    def __call__(self, position: PyTree, minibatch: _Minibatch, *args: Any) -> PyTree:
        if args:
            raise TypeError(
                "ControlVariates takes no extra arguments. Its gradient at the center was computed "
                "without them, so an estimate that used them would be biased. Fix a constant in "
                "loglikelihood_fn itself. For a value that changes, use grad_estimator."
            )
        shapes, expected = (jax.tree.map(jnp.shape, x) for x in (position, self.center))
        if shapes != expected:
            raise ValueError(
                f"the position has shapes {shapes}, but the center has {expected}. They must "
                "match. For a stack of chains, map over both with jax.vmap."
            )
        gradient = jax.grad(_batch_loglikelihood, argnums=1)
        position, center = vary_like((position, self.center), minibatch)
        estimate = jax.tree.map(
            lambda here, there, full, prior: (here - there) + (full + prior),
            gradient(self._loglikelihood_fn, position, minibatch),
            gradient(self._loglikelihood_fn, center, minibatch),
            # At a mode it is all rounding, and so would keep a run from knowing its step again.
            incidental(self._full_gradient),
            jax.grad(scalar, argnums=2)("logprior_fn", self._logprior_fn, position),
        )
        info, summed = minibatch[1], f"the gradient at the center was summed over {self._row_count}"
        estimate = if_same_row_count(estimate, info, self._row_count, f"{summed} rows", _OWN_LOADER)
        if not (giver := giver_of(info)):
            return estimate
        _check_reaches_all_rows(giver.origin)
        if self._origin and giver.origin and (change := giver.origin.difference(self._origin)):
            raise ValueError(f"the batch comes from another dataset: {change}. {_OWN_LOADER}")
        if info.weight is None or info.weight is giver.weight:
            return estimate
        return _provided(
            jnp.allclose(info.weight, giver.weight),
            estimate,
            "info.weight was changed, but the gradient at the center was summed without that, so "
            "the estimate would be biased. Put the factor in a field, and apply it in "
            "loglikelihood_fn.",
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_origin": None}

    def __stands_for__(self) -> Any:
        return self._logprior_fn, self._loglikelihood_fn, self.center

    def __repr__(self) -> str:
        return f"{type(self).__name__}(center={self.center!r})"


def _check_reaches_all_rows(origin: Origin | None) -> None:
    if origin and origin.leaves_out_rows:
        raise ValueError(
            "the loader's order never draws some rows, as with weights of 0, but ControlVariates "
            "sums over all of them at its center, so every estimate would be biased. Leave those "
            "rows out of the dataset with select, or use an order that draws them."
        )


def mask_and_weight(info: MiniBatchInformation) -> tuple[jax.Array, jax.Array]:
    """The checked mask and weights of one batch."""
    mask = _mask(info)
    return mask, _weight(info, mask)


def if_same_row_count(
    values: PyTree, info: MiniBatchInformation, row_count: int, found: str, remedy: str
) -> PyTree:
    """`values`, provided that the batch of `info` comes from a dataset of `row_count` rows.

    Otherwise it raises. If the count is traced it cannot, and gives NaN instead.
    """
    count = getattr(info, "observation_count", None)
    if count is None:
        return values
    is_traced = isinstance(count, jax.core.Tracer)
    problem = f"{found}, but the batch comes from a dataset of {count} rows. {remedy}"
    return _provided(
        count == row_count if is_traced else np.asarray(count) == row_count, values, problem
    )


def _provided(condition: Any, values: PyTree, problem: str) -> PyTree:
    """`values` if the `condition` holds. Otherwise it raises or, if that is traced, gives NaN."""
    if isinstance(condition, jax.core.Tracer):
        return jax.tree.map(lambda x: jnp.where(condition, x, jnp.nan), values)
    if not np.all(condition):
        raise ValueError(problem)
    return values


def _full_gradient(
    store: Store, plan: Plan, loglikelihood_fn: _LogLikelihood, center: PyTree
) -> PyTree:
    def term(row: PyTree, position: PyTree) -> jax.Array:
        return scalar("loglikelihood_fn", loglikelihood_fn, position, row)

    # Summing the rows' own gradients would hold a copy of the parameters for each row of a batch.
    def total(position: PyTree) -> jax.Array:
        return loops.sum_all(store, plan, term, loops.RowArguments(None, (position,)))

    return jax.grad(total)(vary_like(center, (store, plan)))


def _batch_loglikelihood(
    loglikelihood_fn: _LogLikelihood, position: PyTree, minibatch: _Minibatch, *args: Any
) -> jax.Array:
    paired = isinstance(minibatch, tuple | list) and len(minibatch) == 2
    if not (paired and hasattr(minibatch[1], "mask")):
        raise TypeError(
            f"an estimator takes (batch, info), but got {jax.tree.map(jnp.shape, minibatch)}. "
            "Draw it with get_batch(state, information=True)."
        )
    batch, info = minibatch
    mask = _mask(info)
    _check_rows("batch", batch, mask)
    # Masking a value does not mask its derivative: 0 * inf is NaN. So padding becomes a row that
    # counts anyway or, if there is none, is cut off from the position.
    first, found = _first_real_row(mask)
    batch = jax.tree.map(lambda field: _pad_with(first, jnp.asarray(field), mask), batch)
    position = jax.tree.map(lambda x: jnp.where(found, x, lax.stop_gradient(x)), position)
    per_row = jax.vmap(
        lambda row: scalar("loglikelihood_fn", loglikelihood_fn, position, row, *args)
    )
    return weighted_sum(per_row(batch), info)


def _first_real_row(mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A mask of the first real row, or of row 0 if there is none, and whether there is one."""
    size = len(mask)
    slots = jnp.zeros_like(mask, int) + jnp.arange(size)  # The zeros bring the mask's sharding.
    # On a mesh this is one collective, where `argmax` and `any` are five.
    first = jnp.where(mask, slots, size).min()
    return slots == first % size, first < size


def _pad_with(row: jax.Array, field: jax.Array, mask: jax.Array) -> jax.Array:
    """`field` with its padding replaced by the one row for which `row` is true."""
    if jnp.issubdtype(field.dtype, jax.dtypes.prng_key):  # Any key will do, and keys have no sum.
        return field
    # An explicitly sharded axis cannot be indexed, so this sums one term.
    term = jnp.where(_column(row, field), field, jnp.zeros_like(field))
    return jnp.where(_column(mask, field), field, term.sum(0, field.dtype, keepdims=True))


def _mask(info: MiniBatchInformation) -> jax.Array:
    if getattr(info, "mask", None) is None:
        raise TypeError(
            f"info must be a MiniBatchInformation with a mask, but is {info!r:.200}. Draw it with "
            "get_batch(state, information=True)."
        )
    mask = jnp.asarray(info.mask, bool)
    if mask.ndim != 1:
        raise ValueError(
            f"info.mask has shape {mask.shape}, but must have one entry a row of one batch. For a "
            "stack of batches, map over it with jax.vmap."
        )
    return mask


def _weight(info: MiniBatchInformation, mask: jax.Array) -> jax.Array:
    if getattr(info, "weight", None) is None:
        count = jnp.maximum(mask.sum(dtype=float), 1)
        return jnp.where(mask, jnp.asarray(info.observation_count, float) / count, 0)
    if jnp.shape(info.weight) != mask.shape:
        raise ValueError(
            f"info.weight has shape {jnp.shape(info.weight)}, but info.mask has {mask.shape}. "
            "Give one weight a row."
        )
    return jnp.asarray(info.weight, float)


def _column(per_row: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.expand_dims(per_row, range(1, like.ndim))


def scalar(name: str, fn: Callable[..., Any], *args: PyTree) -> jax.Array:
    """`fn(*args)`, which must be one number. Errors call the function `name`."""
    value = fn(*args)
    if not jnp.isscalar(value):
        raise ValueError(
            f"{name} must return one number, but its result has shape "
            f"{jax.tree.map(jnp.shape, value)}. Return the sum of its terms."
        )
    value = jnp.asarray(value)
    return value if jnp.issubdtype(value.dtype, jnp.inexact) else value.astype(float)


def _check_rows(name: str, tree: PyTree, mask: jax.Array) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if jnp.shape(leaf)[:1] != mask.shape:
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} has shape {jnp.shape(leaf)}, but the batch "
                f"has {len(mask)} rows. Give one entry a row on axis 0, not yet summed or averaged."
            )


def check_callable(**functions: Any) -> None:
    """Refuses an argument that is no function."""
    for name, fn in functions.items():
        if not callable(fn):
            raise TypeError(f"{name} must be a function, but is {fn!r:.200}.")
