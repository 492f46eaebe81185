"""Compares the orders for SGLD on imbalanced data, at equal cost, against full-batch NUTS.

The model is a logistic regression for poor self-rated health (302 of 20,190 rows) in the RAND
Health Insurance Experiment. RAND collected the data, which is in the public domain and ships with
statsmodels. Cost is counted in gradients of one row, padding and full passes included.

Each chain starts at the mode, is whitened, and may take 100 passes' worth of gradients. The error
is the root mean square error of the means and standard deviations, in posterior standard
deviations. It is the mean of 10 chains at the best of nine step sizes, with a standard error of
under a tenth of itself.
"""

import argparse
import pathlib
from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from scipy.special import expit

import jax_sgmc_data as jsd
from jax_sgmc_data.estimators import ControlVariates, grad_estimator

PRIOR_VARIANCE = 25.0
BATCH_SIZE = 128
POISSON_ROWS = 70  # About the largest mean that fits a capacity of BATCH_SIZE.
STEP_SIZES = 0.4 / 2.0 ** np.arange(9)  # In posterior variances.


class Model(NamedTuple):
    """A logistic regression, in coordinates where its Laplace approximation is standard normal."""

    mode: np.ndarray
    scale: np.ndarray
    rows: dict[str, np.ndarray]

    def coefficients(self, position: Any) -> Any:
        return self.mode + position @ self.scale.T

    def logprior(self, position: jax.Array) -> jax.Array:
        return -jnp.sum(self.coefficients(position) ** 2) / (2 * PRIOR_VARIANCE)


class Design(NamedTuple):
    order: Any
    passes: int = 0
    """The passes over all rows that it took to build the order."""


def loglikelihood(position: jax.Array, row: dict[str, jax.Array]) -> jax.Array:
    logit = row["logit_at_mode"] + row["x"] @ position
    return row["y"] * logit - jax.nn.softplus(logit)


def load_health() -> tuple[np.ndarray, np.ndarray]:
    from statsmodels.datasets import randhie

    table = randhie.load_pandas().data
    features = table[["lncoins", "idp", "lpi", "fmde", "physlm", "disea"]].to_numpy()
    return np.column_stack([features, np.log1p(table["mdvis"])]), table["hlthp"].to_numpy()


def fit_model(features: np.ndarray, y: np.ndarray) -> Model:
    """Finds the mode and the curvature there by Newton's method."""
    x = np.column_stack([np.ones(len(y)), (features - features.mean(0)) / features.std(0)])
    mode = np.zeros(x.shape[1])
    for _ in range(25):
        p = expit(x @ mode)
        precision = (x.T * p * (1 - p)) @ x + np.eye(len(mode)) / PRIOR_VARIANCE
        mode += np.linalg.solve(precision, (y - p) @ x - mode / PRIOR_VARIANCE)
    scale = np.linalg.cholesky(np.linalg.inv(precision))
    return Model(mode, scale, {"x": x @ scale, "logit_at_mode": x @ mode, "y": y.astype(float)})


def make_designs(model: Model) -> dict[str, Design]:
    y, p = model.rows["y"], expit(model.rows["logit_at_mode"])
    length = np.linalg.norm(model.rows["x"], axis=1)
    return {
        "Sequential": Design(jsd.Sequential()),
        "Replacement": Design(jsd.Replacement()),
        "Poisson": Design(jsd.Poisson(POISSON_ROWS / len(y))),
        "Shuffle": Design(jsd.Shuffle()),
        "BlockShuffle": Design(jsd.BlockShuffle(block_size=256, window=4)),
        "Symmetric": Design(jsd.Symmetric()),
        "Stratified": Design(jsd.Stratified(y)),
        "Stratified, equal shares": Design(jsd.Stratified(y, shares=[1, 1])),
        "Weighted by gradient": Design(jsd.Weighted(np.abs(y - p) * length), passes=1),
        "Weighted by curvature": Design(jsd.Weighted(p * (1 - p) * length**2), passes=1),
    }


def sample_nuts(model: Model, draws: int) -> np.ndarray:
    """Positions from NUTS on all rows, with no loader. The coordinates make adaptation needless."""
    start = jnp.zeros(len(model.mode))

    def logdensity(position: jax.Array) -> jax.Array:
        return model.logprior(position) + loglikelihood(position, model.rows).sum()

    nuts = blackjax.nuts(logdensity, step_size=0.6, inverse_mass_matrix=jnp.ones_like(start))

    def step(state: Any, key: jax.Array) -> Any:
        state, info = nuts.step(key, state)
        return state, (state.position, info.is_divergent)

    keys = jax.random.split(jax.random.key(2), draws)
    _, (positions, divergent) = jax.lax.scan(step, nuts.init(start), keys)
    if divergent.any():
        raise RuntimeError(f"NUTS diverged {divergent.sum()} times. Lower its step size.")
    return np.asarray(positions)


def posterior_error(model: Model, positions: Any, reference: np.ndarray) -> jax.Array:
    """The RMS error of the coefficients' means and deviations, in the reference's deviations."""
    found, exact = model.coefficients(positions), model.coefficients(reference)
    errors = jnp.stack([found.mean(0) - exact.mean(0), found.std(0) - exact.std(0)])
    return jnp.sqrt(jnp.mean((errors / exact.std(0)) ** 2))


def gradient_variance(loader: Any, gradient: Any, reference: np.ndarray) -> float:
    """The variance of a coordinate of the gradient over 2,000 batches, averaged over 20 draws."""
    positions = reference[:: len(reference) // 20][:20]

    def step(_: None, batch: Any, info: Any, __: None) -> Any:
        return None, jax.vmap(gradient, (0, None))(positions, (batch, info))

    return float(loader.scan(step, loader.init_state(0), None, steps=2000)[2].var(0).mean())


def sgld_errors(
    model: Model, loader: Any, gradient: Any, reference: np.ndarray, steps: int, chains: int
) -> np.ndarray:
    """The posterior error of each chain at each step size. Chains start at the mode."""
    sgld = blackjax.sgld(gradient)

    def step(positions: jax.Array, batch: Any, info: Any, key: jax.Array) -> Any:
        move = jax.vmap(sgld.step, (None, 0, None, 0))
        positions = move(key, positions, (batch, info), STEP_SIZES)
        return positions, positions

    def chain(state: Any, key: jax.Array) -> jax.Array:
        start = jnp.zeros((len(STEP_SIZES), len(model.mode)))
        positions = loader.scan(step, state, start, jax.random.split(key, steps))[2]
        return jax.vmap(lambda run: posterior_error(model, run, reference), 1)(positions)

    starts = (loader.init_state(0, chains), jax.random.split(jax.random.key(1), chains))
    return np.asarray(jax.lax.map(lambda start: chain(*start), starts))


def evaluate(
    model: Model, design: Design, centered: bool, reference: np.ndarray, passes: int, chains: int
) -> tuple[float, np.ndarray]:
    """The gradient variance, and the errors of chains that each cost `passes` times all rows."""
    loader = jsd.DeviceLoader(model.rows, BATCH_SIZE, order=design.order)
    budget = (passes - design.passes) * loader.observation_count
    if centered:
        gradient = ControlVariates(model.logprior, loglikelihood, loader, np.zeros(len(model.mode)))
        steps = (budget - loader.observation_count) // (2 * BATCH_SIZE)
    else:
        gradient, steps = grad_estimator(model.logprior, loglikelihood), budget // BATCH_SIZE
    return (
        gradient_variance(loader, gradient, reference),
        sgld_errors(model, loader, gradient, reference, steps, chains),
    )


def plot(curves: dict[tuple[str, bool], np.ndarray], path: pathlib.Path) -> None:
    figure = Figure(figsize=(9, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for (name, centered), curve in curves.items():
        panels[int(centered)].loglog(STEP_SIZES, curve, ".-", label=name)
    for axes, title in zip(panels, ["plain gradient", "control variates"], strict=True):
        axes.set(title=title, xlabel="step size / posterior variance", ylim=(0.02, 3))
    panels[0].set_ylabel("error / posterior standard deviation")
    figure.legend(handles=panels[0].lines, loc="outside right center")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passes", type=int, default=100, help="each chain's cost")
    parser.add_argument("--chains", type=int, default=10)
    parser.add_argument("--draws", type=int, default=10_000, help="of NUTS")
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("out"))
    args = parser.parse_args()

    model = fit_model(*load_health())
    reference = sample_nuts(model, args.draws)
    noise = posterior_error(model, *np.array_split(reference, 2))
    print(f"Error of one half of NUTS against the other: {noise:.3f}")
    print(f"{'order':26}{'estimator':18}{'variance':>9}{'best step':>11}  error")
    curves = {}
    for name, design in make_designs(model).items():
        for centered, estimator in [(False, "plain"), (True, "control variates")]:
            variance, errors = evaluate(
                model, design, centered, reference, args.passes, args.chains
            )
            curves[name, centered] = curve = errors.mean(0)
            best = np.nanargmin(curve)
            spread = errors[:, best].std(ddof=1) / args.chains**0.5
            print(
                f"{name:26}{estimator:18}{variance:9.3g}{STEP_SIZES[best]:11.2g}  "
                f"{curve[best]:.3f} ± {spread:.3f}",
                flush=True,
            )
    args.out.mkdir(parents=True, exist_ok=True)
    plot(curves, args.out / "compare_orders.png")


if __name__ == "__main__":
    main()
