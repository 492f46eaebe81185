"""One draw of all chains.

Each chain follows a trajectory of HMC under the density of one minibatch. Then one pass over all
rows gives the true density at every chain's proposal, and that accepts or rejects it.

This is exact. For a given batch, the integrator is reversible and keeps volumes, which is all that
Metropolis's rule asks of it, and the batch does not depend on where the chains are. A poor batch
therefore costs acceptance, and never correctness.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_sgmc_data.inference.exact.frame import Frame
from jax_sgmc_data.inference.exact.minibatch import Minibatches, minibatch_density
from jax_sgmc_data.inference.target import Target

QUARTER_TURN = math.pi / 2
"""After this time, a trajectory on a standard normal has forgotten where it started."""

# Times vary, so that no direction comes back to its start in every draw.
_JITTER = 0.15
_DIVERGENCE = 1000


class Chains(NamedTuple):
    """For each chain, its `z` and `target.density` there."""

    z: Any
    density: Any


class Stride(NamedTuple):
    """The most that a step of the integrator, a trajectory's time and its steps should be."""

    step_size: Any
    time: Any
    most_steps: Any


class Trial(NamedTuple):
    """What happened to each chain in one draw.

    Attributes:
        statistics: By the names that ArviZ knows.
        integration_error: The energy that the trajectory gained under the batch's own density.
        batch_error: What the true density adds to that.
        gradient: That of the batch's density, where the chain stood before.
    """

    statistics: dict[str, jax.Array]
    integration_error: jax.Array
    batch_error: jax.Array
    gradient: jax.Array


def densities(target: Target, frame: Frame, z: jax.Array, known: Any = None) -> jax.Array:
    """The true density of each chain, in one pass."""
    return jax.vmap(target.density, (0, None, None))(frame.at(z), frame.centre, known)


def transition(
    target: Target,
    frame: Frame,
    minibatches: Minibatches | None,
    stride: Stride,
    chains: Chains,
    key: jax.Array,
) -> tuple[Chains, Trial]:
    from blackjax.mcmc import integrators

    batch_key, time_key, momentum_key, accept_key = jax.random.split(key, 4)
    density = minibatch_density(target, frame, minibatches, batch_key)
    shortest, longest = (1 - _JITTER) * QUARTER_TURN, (1 + _JITTER) * stride.time
    time = jax.random.uniform(time_key, (), chains.z.dtype, shortest, longest)
    steps = jnp.minimum(jnp.ceil(time / stride.step_size), stride.most_steps).astype(jnp.int32)
    step_size = jnp.minimum(time / steps, stride.step_size)
    integrate = integrators.velocity_verlet(density, _kinetic_energy)

    def trajectory(z: jax.Array, momentum: jax.Array) -> tuple[Any, Any]:
        # A first step of size 0 finds the gradient at the start, so the model is compiled once.
        def advance(number: jax.Array, states: tuple[Any, Any]) -> tuple[Any, Any]:
            state = integrate(states[1], jnp.where(number, step_size, 0))
            return jax.tree.map(functools.partial(jnp.where, number), states[0], state), state

        blank = integrators.IntegratorState(z, momentum, jnp.zeros_like(z[0]), jnp.zeros_like(z))
        return lax.fori_loop(0, steps + 1, advance, (blank, blank))

    momenta = jax.random.normal(momentum_key, chains.z.shape, chains.z.dtype)
    start, end = jax.vmap(trajectory)(chains.z, momenta)
    proposed = densities(target, frame, end.position, minibatches and minibatches.at_centre)
    kinetic, kinetic_after = _kinetic_energy(start.momentum), _kinetic_energy(end.momentum)
    error = _finite((kinetic_after - kinetic) - (proposed - chains.density))
    integration_error = _finite((kinetic_after - kinetic) - (end.logdensity - start.logdensity))
    acceptance = jnp.exp(-jnp.maximum(error, 0))
    moves = jax.random.uniform(accept_key, error.shape, error.dtype) < acceptance
    after = Chains(
        jnp.where(moves[:, None], end.position, chains.z),
        jnp.where(moves, proposed, chains.density),
    )
    statistics = {
        "acceptance_rate": acceptance,
        "diverging": error > _DIVERGENCE,
        "energy": jnp.where(moves, kinetic_after, kinetic) - after.density,
        "lp": after.density,
        "n_steps": jnp.broadcast_to(steps, error.shape),
        "step_size": jnp.broadcast_to(step_size, error.shape),
    }
    return after, Trial(
        statistics, integration_error, error - integration_error, start.logdensity_grad
    )


def _kinetic_energy(momentum: jax.Array) -> jax.Array:
    return jnp.sum(momentum**2, axis=-1) / 2


def _finite(error: jax.Array) -> jax.Array:
    """A proposal that has no density is rejected."""
    return jnp.where(jnp.isfinite(error), error, jnp.inf)
