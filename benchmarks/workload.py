"""The work that the benchmarks feed: one logistic-regression gradient a step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.measure import Case

COVERTYPE_SHAPE = (581_012, 54)


def table(rows: int, width: int) -> dict[str, np.ndarray]:
    """Random features and labels."""
    rng = np.random.default_rng(0)
    return {
        "x": rng.standard_normal((rows, width), np.float32),
        "y": rng.integers(0, 2, rows).astype(np.float32),
    }


def update(weights: jax.Array, batch: dict[str, jax.Array]) -> jax.Array:
    """One step of gradient descent."""

    def loss(weights: jax.Array) -> jax.Array:
        logits = batch["x"] @ weights
        return jnp.sum(jnp.logaddexp(0, logits) - batch["y"] * logits)

    return weights - 1e-4 * jax.grad(loss)(weights)


def scan_step(weights: jax.Array, batch: Any, info: Any, x: None) -> tuple[jax.Array, None]:
    """`update` for `loader.scan`."""
    return update(weights, batch), None


def chained(run: Callable[[Any], tuple[Any, Any]], state: Any, steps: int) -> Case:
    """Each run goes on from the state of the last, so that none finds its rows in a CPU cache."""
    states = [state]

    def go() -> Any:
        states[0], weights = run(states[0])
        return weights

    return Case(go, steps)


def next_batch_loop(
    next_batch: Callable[[Any, Any], tuple[Any, Any]],
    argument: Any,
    state: Any,
    width: int,
    steps: int,
) -> Case:
    """`lax.scan` over `state, batch = next_batch(argument, state)` and `update`."""

    @jax.jit
    def run(argument: Any, state: Any) -> tuple[Any, jax.Array]:
        def step(carry: Any, _: None) -> tuple[Any, None]:
            state, batch = next_batch(argument, carry[0])
            return (state, update(carry[1], batch)), None

        return jax.lax.scan(step, (state, jnp.zeros(width)), length=steps)[0]

    return chained(lambda state: run(argument, state), state, steps)


def get_batch_loop(loader: Any, steps: int) -> Case:
    """`loader.get_batch` in a `lax.scan`, with the loader as an argument of `jit`."""

    def next_batch(loader: Any, state: Any) -> tuple[Any, Any]:
        state, (batch, _) = loader.get_batch(state, information=True)
        return state, batch

    width = loader.spec["x"].shape[1]
    return next_batch_loop(next_batch, loader, loader.init_state(0), width, steps)


def scan_loop(loader: Any, steps: int) -> Case:
    """`loader.scan`."""
    zeros = jnp.zeros(loader.spec["x"].shape[1])
    return chained(
        lambda state: loader.scan(scan_step, state, zeros, steps=steps)[:2],
        loader.init_state(0),
        steps,
    )
