"""`jsd.posterior` with its defaults, beside NUTS on all 327,346 flights.

A rate is the smallest effective sample size, over all parameters and their squares, for each second
of sampling. NUTS is one chain of BlackJAX's. It is given our centre and whitening for free, and its
compiling is not counted. Ours counts all: the first call finds the centre, warms up and compiles.
"""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from blackjax.diagnostics import effective_sample_size
from matplotlib.figure import Figure
from numpyro.infer import HMCECS, MCMC, NUTS, init_to_value
from scipy.stats import norm

import jax_sgmc_data as jsd
from benchmarks.flight_models import MODELS, Problem, flights
from benchmarks.measure import print_machine

# These give NUTS an acceptance of 0.8 to 0.9.
NUTS_STEP_SIZES = {"dense": 0.5, "rare": 0.3, "student": 0.5}


def timed(fn: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return jax.block_until_ready(fn()), time.perf_counter() - started


def fewest_effective(x: Any) -> float:
    squares = np.square(x - x.mean(axis=(0, 1)))
    return float(min(effective_sample_size(each).min() for each in (x, squares)))


def ours(problem: Problem, draws: int, seed: int) -> tuple[jsd.Run, float, float]:
    """The run, and the seconds of set-up and of sampling."""
    jax.clear_caches()
    with tempfile.TemporaryDirectory() as folder:
        with warnings.catch_warnings(action="ignore"):  # One draw is too few to trust.
            _, set_up = timed(lambda: jsd.posterior(*problem, folder, draws=1, seed=seed))
        fit, seconds = timed(lambda: jsd.posterior(*problem, folder, draws=draws, seed=seed))
        fit.samples = np.array(fit.samples)
    return fit, set_up, seconds


def whitened_nuts(problem: Problem, fit: jsd.Run, step_size: float, draws: int, seed: int) -> Any:
    """Its draws, and the seconds that they took."""
    frame, rows = jax.device_put((fit.carry[0].frame, problem.data))
    of_rows = jax.vmap(problem.loglikelihood, (None, 0))

    def sample(rows: Any, at_centre: jax.Array, z: jax.Array) -> jax.Array:
        def density(z: jax.Array) -> jax.Array:
            return problem.logprior(frame.at(z)) + jnp.sum(of_rows(frame.at(z), rows) - at_centre)

        nuts = blackjax.nuts(density, step_size, jnp.ones(len(z)))
        _, (states, _) = blackjax.util.run_inference_algorithm(
            jax.random.key(seed), nuts, draws, initial_position=z
        )
        return frame.at(states.position)[None]

    arguments = rows, of_rows(frame.centre, rows), fit.carry[1].z[0]
    compiled = jax.jit(sample).lower(*arguments).compile()
    return timed(lambda: compiled(*arguments))


def numpyro_samplers(problem: Problem, fit: jsd.Run, draws: int) -> None:
    """NumPyro's default NUTS, and HMCECS with its Taylor proxy. Both start at our mean."""
    start = {"theta": jnp.asarray(fit.samples.mean(axis=(0, 1)))}
    count = len(problem.data["y"])

    def model(rows: Any, batch_size: int | None) -> None:
        anywhere = numpyro.distributions.constraints.real
        shape = start["theta"].shape
        theta = numpyro.sample("theta", numpyro.distributions.ImproperUniform(anywhere, (), shape))
        numpyro.factor("prior", problem.logprior(theta))
        with numpyro.plate("rows", count, batch_size):
            batch = {name: numpyro.subsample(x, x.ndim - 1) for name, x in rows.items()}
            numpyro.factor("y", jax.vmap(problem.loglikelihood, (None, 0))(theta, batch))

    nuts = NUTS(model, init_strategy=init_to_value(values=start))
    subsampled = HMCECS(
        NUTS(model, init_strategy=init_to_value(values=start)),
        num_blocks=10,
        proxy=HMCECS.taylor_proxy(start),
    )
    for name, kernel, size in (("NumPyro's NUTS", nuts, None), ("HMCECS", subsampled, 1000)):
        mcmc = MCMC(kernel, num_warmup=draws, num_samples=draws, progress_bar=False)
        started = time.perf_counter()
        mcmc.run(jax.random.key(0), jax.device_put(problem.data), size)
        x = np.asarray(mcmc.get_samples(True)["theta"])
        seconds = time.perf_counter() - started
        print(
            f"  {name}: {fewest_effective(x):.0f} effective of {draws} draws in {seconds:.0f} s, "
            f"with as long a warm-up. {gaps(x, fit.samples)}",
            flush=True,
        )


def gaps(x: Any, reference: Any) -> str:
    sd = reference.std(axis=(0, 1))
    means = (x.mean(axis=(0, 1)) - reference.mean(axis=(0, 1))) / sd
    of_means, of_sds = (np.sqrt(np.mean(np.square(y))) for y in (means, x.std((0, 1)) / sd - 1))
    return f"RMS gap of the means {of_means:.2f} sd, of the sds {of_sds:.0%}"


def plot(problem: Problem, draws: np.ndarray, of_nuts: np.ndarray, path: str) -> None:
    """The three parameters whose lower tail the normal approximation at the mode misses most."""
    rows, mode = jax.device_put(problem.data), draws.mean(axis=(0, 1))

    def loss(theta: jax.Array, rows: Any) -> jax.Array:
        return (
            -problem.logprior(theta) - jax.vmap(problem.loglikelihood, (None, 0))(theta, rows).sum()
        )

    slope, bend = jax.jit(jax.grad(loss)), jax.jit(jax.hessian(loss))
    for _ in range(8):  # Newton's method.
        covariance = np.linalg.inv(np.float64(bend(mode, rows)))
        mode = np.float32(mode - covariance @ slope(mode, rows))
    errors = np.abs(mode - draws.mean(axis=(0, 1))) / draws.std(axis=(0, 1))
    print(f"  The normal approximation's mean is off by up to {errors.max():.2f} sd.")
    figure = Figure(figsize=(10, 3), layout="constrained")
    tails = (np.quantile(draws, 0.025, axis=(0, 1)) - mode) / np.sqrt(np.diag(covariance))
    for axes, i in zip(figure.subplots(1, 3), np.argsort(tails), strict=False):
        sd = np.sqrt(covariance[i, i])
        edges = np.linspace(mode[i] - 5 * sd, mode[i] + 3.5 * sd, 25)
        axes.hist(draws[..., i].ravel(), edges, density=True, alpha=0.5, label="jsd.posterior")
        axes.hist(of_nuts[0, :, i], edges, density=True, histtype="step", label="NUTS on all rows")
        x = np.linspace(edges[0], edges[-1], 200)
        axes.plot(x, norm.pdf(x, mode[i], sd), "k--", label="normal approximation")
        axes.set(xlabel=f"effect {i}, in log odds", yticks=[])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(NUTS_STEP_SIZES))
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--nuts-draws", type=int, default=800)
    parser.add_argument("--numpyro", type=int, metavar="DRAWS", help="run its samplers too")
    parser.add_argument("--plot", metavar="FILE", help="draw some marginals of the model `rare`")
    args = parser.parse_args()
    print_machine()
    table = flights()
    for name in args.models:
        problem = MODELS[name](table)
        print(f"\n{name}: {len(problem.start):,} parameters")
        for seed in range(args.repeats):
            fit, set_up, seconds = ours(problem, args.draws, seed)
            rate = fewest_effective(fit.samples) / seconds
            print(
                f"  posterior: set-up {set_up:.1f} s, sampling {seconds:.1f} s on batches of "
                f"{fit.carry[0].batch_size or 'all rows'}, rate {rate:.1f}, acceptance "
                f"{fit.statistics['acceptance_rate'].mean():.2f}",
                flush=True,
            )
            if name not in NUTS_STEP_SIZES or not args.nuts_draws:
                continue
            x, seconds = whitened_nuts(problem, fit, NUTS_STEP_SIZES[name], args.nuts_draws, seed)
            theirs = fewest_effective(x) / seconds
            sooner = 1000 / theirs / (set_up + 1000 / rate)
            print(
                f"  whitened NUTS: rate {theirs:.1f}. {gaps(x, fit.samples)}\n"
                f"  ratio of the rates {rate / theirs:.1f} (target 15), of the times to 1,000 "
                f"effective draws {sooner:.1f} (target 6)",
                flush=True,
            )
        if args.plot and name == "rare":
            plot(problem, fit.samples, np.asarray(x), args.plot)
        if args.numpyro:
            numpyro_samplers(problem, fit, args.numpyro)


if __name__ == "__main__":
    main()
