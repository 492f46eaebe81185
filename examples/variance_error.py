"""Plots the error that minibatches add to SGLD's variance, against the step size, for each order.

The model is the mean of 160 unit-variance Gaussian rows under a flat prior, so the posterior
variance is 1/160. After Shaw and Whalley, "Random Reshuffling for Stochastic Gradient Langevin
Dynamics", arXiv:2501.16055.

The chain is linear. Given the batches, it is therefore its own run at temperature 0 plus Langevin
noise that no order affects, and the variance of that run is exactly what minibatches add.
"""

import argparse
import pathlib
import statistics
from collections.abc import Callable
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jax_sgmc_data as jsd
from jax_sgmc_data.estimators import grad_estimator

ROWS, BATCH_SIZE = 160, 20
BATCHES = ROWS // BATCH_SIZE
# Sorted rows are the hardest for a shuffle: any trace of storage order shows as correlation.
Y = np.array([statistics.NormalDist().inv_cdf((i + 0.5) / ROWS) for i in range(ROWS)], np.float32)
STEP_SIZES = np.array([0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5])  # In posterior variances.
BURN_IN = 2000

sgld = blackjax.sgld(grad_estimator(lambda mean: 0.0, lambda mean, y: -((y - mean) ** 2) / 2))


def make_step(step_sizes: np.ndarray, temperature: float) -> Callable[..., Any]:
    """A step for each size from the same batch. Puts out squared errors in posterior variances."""

    def step(means: jax.Array, batch: jax.Array, info: Any, key: jax.Array) -> Any:
        def move(mean: jax.Array, size: jax.Array) -> jax.Array:
            return sgld.step(key, mean, (batch, info), size / ROWS, temperature)

        means = jax.vmap(move)(means, step_sizes)
        return means, ROWS * (means - Y.mean()) ** 2

    return step


def variances(
    order: Any, step_sizes: np.ndarray, chains: int, epochs: int, temperature: float = 0.0
) -> np.ndarray:
    """Each chain's variance at each step size, in posterior variances."""
    loader = jsd.DeviceLoader(Y, BATCH_SIZE, order=order)
    step = make_step(step_sizes, temperature)

    def chain(state: Any, key: jax.Array) -> jax.Array:
        keys = jax.random.split(key, BURN_IN + epochs * BATCHES)
        return loader.scan(step, state, jnp.zeros(len(step_sizes)), keys)[2][BURN_IN:].mean(0)

    starts = (loader.init_state(0, chains), jax.random.split(jax.random.key(1), chains))
    return np.asarray(jax.lax.map(lambda start: chain(*start), starts))


def true_reshuffle_variances(step_sizes: np.ndarray, chains: int, epochs: int) -> np.ndarray:
    """`variances` at temperature 0 without a loader: NumPy permutes the rows for each epoch."""
    rng, step = np.random.default_rng(0), make_step(step_sizes, temperature=0.0)
    info = jsd.MiniBatchInformation(ROWS, np.ones(BATCH_SIZE, bool), BATCH_SIZE)

    @jax.jit
    def chain(batches: jax.Array) -> jax.Array:
        key, start = jax.random.key(1), jnp.zeros(len(step_sizes))
        _, errors = jax.lax.scan(lambda means, y: step(means, y, info, key), start, batches)
        return errors[BURN_IN:].mean(0)

    rows = np.tile(Y, (BURN_IN // BATCHES + epochs, 1))
    draws = (rng.permuted(rows, axis=1).reshape(-1, BATCH_SIZE) for _ in range(chains))
    return np.array([np.asarray(chain(batches)) for batches in draws])


def exact_errors(step_sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What replacement and a true reshuffle add to the variance, averaged over an epoch."""
    replacement = step_sizes / (2 - step_sizes) * ROWS * Y.var() / BATCH_SIZE
    # Two batch means of one epoch have correlation -1 / (BATCHES - 1); of different epochs, none.
    lags = np.arange(1, BATCHES)
    memory = (1 - step_sizes[:, None]) ** lags @ (1 - lags / BATCHES)
    finite_population = (ROWS - BATCH_SIZE) / (ROWS - 1)
    return replacement, replacement * finite_population * (1 - 2 * memory / (BATCHES - 1))


def plot(errors: dict[str, np.ndarray], path: pathlib.Path) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for (name, error), style in zip(errors.items(), ["s", "o", "^-", "k+"], strict=True):
        axes.loglog(STEP_SIZES, error.mean(0), style, label=name)
    sizes = np.geomspace(STEP_SIZES[0], STEP_SIZES[-1])
    for exact, label in zip(exact_errors(sizes), ["closed forms", None], strict=True):
        axes.loglog(sizes, exact, color="grey", linewidth=1, zorder=0, label=label)
    axes.loglog(sizes, sizes / (2 - sizes), "k:", label="error of the step itself")
    axes.set(xlabel="step size / posterior variance", ylabel="added variance / posterior variance")
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chains", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=20_000)
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("out"))
    args = parser.parse_args()

    errors = {
        type(order).__name__: variances(order, STEP_SIZES, args.chains, args.epochs)
        for order in (jsd.Replacement(), jsd.Shuffle(), jsd.Symmetric())
    }
    errors["NumPy reshuffle"] = true_reshuffle_variances(STEP_SIZES, args.chains, args.epochs)
    print("Added variance in % of the posterior's, with standard errors over chains")
    print(f"{'step size':18}" + "".join(f"{size:>19}" for size in STEP_SIZES))
    for name, error in errors.items():
        cells = zip(100 * error.mean(0), 100 * error.std(0, ddof=1) / args.chains**0.5, strict=True)
        print(f"{name:18}" + "".join(f"{mean:10.4g} ±{spread:7.1g}" for mean, spread in cells))
    for name, exact in zip(["replacement", "reshuffle"], exact_errors(STEP_SIZES), strict=True):
        print(f"{'exact ' + name:18}" + "".join(f"{100 * value:10.4g}{'':9}" for value in exact))
    args.out.mkdir(parents=True, exist_ok=True)
    plot(errors, args.out / "variance_error.png")


if __name__ == "__main__":
    main()
