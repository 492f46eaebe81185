"""Coordinates in which the posterior is near a standard normal, and how they are first found.

The centre is not quite the mode. The joint mode of a hierarchical model may have no spread at all
between its groups, and an infinite density. So the prior is averaged over a cloud of points as wide
as the posterior, which such a spike cannot hold. Alternating between the centre and the cloud is
then EM with a normal approximation. Under a normal prior it finds the mode.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.inference.target import Target
from jax_sgmc_data.loaders.placement import to_host

_MOST_ROUNDS, _MOST_CLIMBS, _MOST_TRIES = 20, 50, 40
_SMALLEST_GAIN = 0.01
_CLOUD_PAIRS = 16
# The rows of the curvature that one pass works out.
_DIRECTIONS = 32
# Relative to the diagonal, float32 cannot tell a smaller curvature from none.
_FLATTEST = 1e-6


class Frame(NamedTuple):
    """A position is `centre + scale @ z`.

    Attributes:
        slope: The gradient of the log-likelihood of all rows with respect to `z`, at the centre.
        bend: Its matrix of second derivatives there.
    """

    centre: Any
    scale: Any
    slope: Any
    bend: Any

    def at(self, z: Any) -> Any:
        return self.centre + z @ self.scale.T

    def stretched(self, by: np.ndarray) -> Self:
        """The frame whose `z` is `by @ z` in this one."""
        parts = self.scale @ by, by.T @ self.slope, by.T @ self.bend @ by
        return type(self)(self.centre, *(x.astype(self.centre.dtype) for x in parts))


def check_start(target: Target) -> None:
    """Refuses a start at which the density or its gradient is not finite."""
    start = target.model.start
    remedy = "Start where the density is positive, and move bounded parameters to the whole line."
    prior, likelihood = jax.tree.map(to_host, target.compute(_values_and_slopes, start))
    if not prior.all():
        what = "gradient of the " if prior[0] else ""
        raise ValueError(f"the {what}log-prior is not finite at the start. {remedy}")
    for what, is_finite in zip(("", "gradient of the "), likelihood.T, strict=True):
        if len(rows := np.flatnonzero(~is_finite)):
            others = f", and of {len(rows) - 1:,} more," if len(rows) > 1 else ""
            raise ValueError(
                f"the {what}log-likelihood of row {rows[0]}{others} is not finite at the start. "
                f"Look for NaN or an impossible value in that row. {remedy}"
            )


def _values_and_slopes(target: Target, start: jax.Array) -> tuple[jax.Array, jax.Array]:
    def are_finite(fn: Callable[..., jax.Array], *args: Any) -> jax.Array:
        """Of `fn(*args)`, and of its slope in the last of those."""
        *others, x = args
        found = jax.jvp(functools.partial(fn, *others), (x,), (jnp.ones_like(x),))
        return jnp.isfinite(jnp.stack(found))

    of_rows = target.map(functools.partial(are_finite, target.model.likelihood), start)
    return are_finite(target.model.prior, start), of_rows


def first_frame(target: Target, rng: np.random.Generator) -> Frame:
    """Climbs from the model's start, and measures the curvature anew after each climb."""
    centre = target.model.start
    size, dtype = len(centre), centre.dtype
    noise = rng.standard_normal((_CLOUD_PAIRS, size)).astype(dtype)
    noise = np.concatenate([noise, -noise])
    scale, cloud = np.eye(size, dtype=dtype), np.zeros_like(noise)
    for _ in range(_MOST_ROUNDS):
        frame = measured(target, centre, scale)
        prior_bend = _derivatives(target, _mean_prior, centre, scale, cloud)[1]
        whitening, is_resolved = _whitening(-(frame.bend + prior_bend))
        frame = frame.stretched(whitening)
        scale = frame.scale
        changes = functools.partial(target.compute, _prior_changes, centre)
        cloud = pulled_in(noise @ scale.T, changes)
        z, gain = _climb(target, centre, scale, cloud)
        if gain > 0:
            centre = frame.at(z)
        # A draw lies about `size / 2` below the top, so a small part of that is near enough.
        if is_resolved and not gain > max(0.5, size / 50):
            break
    return frame


def measured(target: Target, centre: np.ndarray, scale: np.ndarray) -> Frame:
    """The frame with this centre and scale. It takes a pass for every 32 parameters."""
    return Frame(centre, scale, *_derivatives(target, _likelihood, centre, scale, None))


def pulled_in(points: np.ndarray, changes: Callable[[np.ndarray], Any]) -> np.ndarray:
    """Halves each of these offsets until the log-density `changes` there as it would for a draw."""
    for _ in range(64):
        is_near = np.abs(to_host(changes(points))) < 2 * points.shape[1] + 20
        if is_near.all():
            break
        points = np.where(is_near[:, None], points, points / 2)
    return points


def _whitening(precision: np.ndarray) -> tuple[np.ndarray, bool]:
    """A root of the inverse, and whether no direction was too flat to measure.

    Away from the top, the density may curve upwards. Only the size of a curvature is used.
    """
    diagonal = np.sqrt(np.abs(np.diag(precision)).astype(np.float64))
    diagonal[diagonal == 0] = 1
    scaled = precision / diagonal / diagonal[:, None]
    unseen = np.flatnonzero(~scaled.any(axis=0))
    scaled[unseen, unseen] = 1
    values, vectors = np.linalg.eigh(scaled)
    values = np.maximum(np.abs(values), _FLATTEST)
    # The symmetric root keeps each entry of `z` with its own parameter, as far as that can be.
    root = (vectors / np.sqrt(values)) @ vectors.T
    return root / diagonal[:, None], bool(values.min() > 100 * _FLATTEST)


def _likelihood(target: Target, position: jax.Array, _: None) -> jax.Array:
    return target.sum(target.model.likelihood, position)


def _mean_prior(target: Target, position: jax.Array, cloud: jax.Array) -> jax.Array:
    return jax.vmap(target.model.prior)(position + cloud).mean()


def _prior_changes(target: Target, centre: jax.Array, cloud: jax.Array) -> jax.Array:
    return jax.vmap(target.model.prior)(centre + cloud) - target.model.prior(centre)


def _derivatives(
    target: Target, term: Callable[..., jax.Array], centre: Any, scale: np.ndarray, more: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The first two derivatives of a `term` with respect to `z`. Any that has no value is 0."""
    size = len(centre)
    passes = -(-size // _DIRECTIONS)
    directions = np.resize(scale.T, (passes, -(-size // passes), size))
    found = [target.compute(_along, centre, x, more, term=term) for x in directions]
    slope, bends = to_host(found[0][0]), np.concatenate([to_host(x) for _, x in found])[:size]
    slope, bends = (np.where(np.isfinite(x), x, 0) for x in (slope, bends))
    bend = bends @ scale
    return slope @ scale, (bend + bend.T) / 2


def _along(
    target: Target, centre: jax.Array, directions: jax.Array, more: Any, *, term: Any
) -> tuple[jax.Array, jax.Array]:
    """The gradient of a `term` at the centre, and how it changes along each of the directions."""
    gradient = jax.grad(lambda position: term(target, position, more))
    return jax.vmap(lambda v: jax.jvp(gradient, (centre,), (v,)), out_axes=(None, 0))(directions)


def _climb(
    target: Target, centre: np.ndarray, scale: np.ndarray, cloud: np.ndarray
) -> tuple[np.ndarray, float]:
    """The best `z` that L-BFGS finds, and by how much the log-density is higher there."""
    given = target.plan.placement.replicate((centre, scale, cloud))
    no_memory, direction = _lbfgs()

    def tried(z: np.ndarray) -> tuple[float, np.ndarray]:
        gain, gradient = map(to_host, target.compute(_gain, *given, z))
        return float(gain) if np.isfinite([gain, *gradient]).all() else -math.inf, gradient

    z = np.zeros_like(centre)
    (first, gradient), memory = tried(z), no_memory(z)
    gain = first
    for _ in range(_MOST_CLIMBS):
        move, memory = direction(-gradient, memory, z)
        if not (move := -np.asarray(move)) @ gradient > 0:  # The density has curved upwards.
            move, memory = gradient, no_memory(z)
        # Optax's line searches would take longer to compile than the whole climb takes.
        for _ in range(_MOST_TRIES):
            new_gain, new_gradient = tried(z + move)
            if new_gain > gain + 1e-4 * (move @ gradient) or move @ gradient < _SMALLEST_GAIN:
                break
            move = move / 4
        if not new_gain > gain:
            break
        z, gradient, gain, before = z + move, new_gradient, new_gain, gain
        if gain < before + _SMALLEST_GAIN:
            break
    return z, gain - first


@functools.cache
def _lbfgs() -> tuple[Callable[..., Any], Callable[..., Any]]:
    import optax

    # The frame has scaled the problem already, so the first step to try is Newton's.
    solver = optax.scale_by_lbfgs(scale_init_precond=False)
    return jax.jit(solver.init), jax.jit(solver.update)


def _gain(
    target: Target, centre: jax.Array, scale: jax.Array, cloud: jax.Array, z: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """How much higher than at the centre the log-density is at `z`, and its gradient."""

    def gain(z: jax.Array) -> jax.Array:
        position = centre + scale @ z
        prior = _mean_prior(target, position, cloud) - _mean_prior(target, centre, cloud)
        return prior + target.likelihood(position, centre)

    return jax.value_and_grad(gain)(z)
