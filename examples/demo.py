"""Bayesian logistic regression with SGLD, on minibatches drawn inside the compiled loop.

Four chains run from the device, again with a stop and a checkpoint halfway, and again from an HDF5
file. All three runs must give the same samples, which are then compared with full-batch NUTS.

The default data is Breast Cancer Wisconsin (Diagnostic), by Wolberg, Street and Mangasarian, as
scikit-learn ships it. For your own: python examples/demo.py --hdf5 FILE --features X --labels Y
"""

import argparse
import math
import sys
from pathlib import Path

import blackjax
import h5py
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_breast_cancer

import jax_sgmc_data as jsd
from jax_sgmc_data.estimators import grad_estimator

CHAINS = 4
THIN = 25
MOST_VALUES = 2**27  # That the demo will hold in memory.
MOST_VALUES_FOR_NUTS = 10**6

Rows = dict[str, jax.Array]


class Model:
    """Logistic regression on standardised features, with a standard normal prior."""

    def __init__(self, train: Rows, positive: float) -> None:
        x = np.reshape(train["x"], (len(train["x"]), -1)).astype(float)
        self.mean = x.mean(axis=0)
        self.scale = np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), 1)
        self.positive = positive
        self.size = x.shape[1] + 1
        # No direction of the log-posterior bends more than this.
        self.curvature = 1 + max(len(x), np.linalg.norm((x - self.mean) / self.scale, 2) ** 2) / 4

    def log_prior(self, beta: jax.Array) -> jax.Array:
        return -beta @ beta / 2

    def log_likelihood(self, beta: jax.Array, row: Rows) -> jax.Array:
        logit = beta[0] + beta[1:] @ ((row["x"].ravel() - self.mean) / self.scale)
        return jax.nn.log_sigmoid(jnp.where(row["y"].squeeze() == self.positive, logit, -logit))

    def log_likelihoods(self, beta: jax.Array, rows: Rows) -> jax.Array:
        return jax.vmap(self.log_likelihood, (None, 0))(beta, rows)


def held_out(index: jax.Array) -> jax.Array:
    """Every fifth row is kept for testing."""
    return index % 5 == 0


def split(rows: Rows) -> tuple[Rows, Rows]:
    """The rows for training, and those for testing."""
    test = held_out(np.arange(len(rows["x"])))
    return jax.tree.map(lambda x: x[~test], rows), jax.tree.map(lambda x: x[test], rows)


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    path = args.hdf5 or write_breast_cancer(args.out / "breast_cancer.h5")
    try:
        data = jsd.from_hdf5(path, {"x": args.features, "y": args.labels})
        rows = read_all(data)
        train, test = split(rows)
        model = Model(train, positive_label(rows["y"], args.positive))
        batch_size = min(args.batch_size, len(data))
        device = jsd.DeviceLoader(rows, batch_size)
        host = jsd.HostLoader(data, batch_size)
    except (OSError, KeyError, TypeError, ValueError) as error:
        sys.exit(f"Cannot use {path}: {error}")

    # Small enough to be stable, and smaller still where a batch is a noisy sliver of the data.
    step_size = min(1.5, 30 * batch_size / len(data)) / model.curvature
    sgld = blackjax.sgld(grad_estimator(model.log_prior, model.log_likelihood))

    def step(
        beta: jax.Array, batch: Rows, info: jsd.MiniBatchInformation, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        info = info._replace(mask=info.mask & ~held_out(info.index))  # Train on the others.
        beta = sgld.step(key, beta, (batch, info), step_size)
        return beta, beta

    def run(loader: jsd.DeviceLoader | jsd.HostLoader, *chains: object) -> tuple:
        """Takes each chain's (state, beta, keys), and gives its (state, beta, samples)."""
        return jax.vmap(lambda *chain: loader.scan(step, *chain, thin=THIN))(*chains)

    steps, half = args.samples * THIN, args.samples // 2 * THIN
    keys = jax.random.split(jax.random.key(args.seed), (CHAINS, steps))
    start = jnp.zeros((CHAINS, model.size))
    print(f"{path}: {len(data)} rows, {model.size - 1} features, every fifth row held out")
    print(f"SGLD: {CHAINS} chains of {steps} steps, batch {batch_size}, step size {step_size:.1e}")

    # From the device, in one go.
    _, _, samples = run(device, device.init_state(args.seed, CHAINS), start, keys)

    # Stop halfway, and let a new loader go on from the files alone.
    state, beta, before = run(device, device.init_state(args.seed, CHAINS), start, keys[:, :half])
    device.save_state(state, args.out / "loader.json")
    np.save(args.out / "beta.npy", beta)

    device = jsd.DeviceLoader(rows, batch_size)
    state, beta = device.load_state(args.out / "loader.json"), np.load(args.out / "beta.npy")
    _, _, after = run(device, state, beta, keys[:, half:])
    expect_same(f"Stopped at step {half} and resumed", np.concatenate([before, after], 1), samples)

    # From the HDF5 file, which stays on disk.
    with host:
        _, _, from_file = run(host, host.init_state(args.seed, CHAINS), start, keys)
        expect_same("Read from the HDF5 file", from_file, samples)

    posterior = np.reshape(samples[:, args.samples // 5 :], (-1, model.size))  # After burn-in.
    print(f"Held-out accuracy: {accuracy(model, posterior, test):.1%}")
    reference = None
    if rows["x"].size > MOST_VALUES_FOR_NUTS:
        print(f"NUTS is left out: it is too slow on more than {MOST_VALUES_FOR_NUTS:,} values.")
    else:
        reference = nuts(model, train, args.samples, args.seed)
        gap = (posterior.mean(axis=0) - reference.mean(axis=0)) / reference.std(axis=0)
        print(
            f"Distance of the posterior mean from NUTS: {np.sqrt(np.mean(gap**2)):.2f} posterior "
            "standard deviations (root mean square)"
        )
    plot(samples, half, posterior, reference).savefig(args.out / "demo.png", dpi=120)
    print(f"Plot: {args.out / 'demo.png'}")


def expect_same(run: str, samples: jax.Array, expected: jax.Array) -> None:
    if not np.array_equal(samples, expected):
        sys.exit(f"{run}: the samples differ, by up to {np.abs(samples - expected).max():.1e}")
    print(f"{run}: the same samples, bit for bit")


def accuracy(model: Model, posterior: np.ndarray, test: Rows) -> float:
    """The share of held-out rows whose label the posterior finds more likely than not."""
    betas = posterior[:: max(1, len(posterior) // 200)]
    likelihood = jnp.exp(jax.vmap(lambda beta: model.log_likelihoods(beta, test))(betas))
    return float(jnp.mean(likelihood.mean(axis=0) > 0.5))


def nuts(model: Model, train: Rows, count: int, seed: int) -> np.ndarray:
    """Samples of the same posterior, with every training row in every gradient."""

    def log_density(beta: jax.Array) -> jax.Array:
        return model.log_prior(beta) + model.log_likelihoods(beta, train).sum()

    tuning_key, key = jax.random.split(jax.random.key(seed))
    tuning = blackjax.window_adaptation(blackjax.nuts, log_density)
    (state, parameters), _ = tuning.run(tuning_key, jnp.zeros(model.size), num_steps=500)
    _, (states, _) = blackjax.util.run_inference_algorithm(
        key, blackjax.nuts(log_density, **parameters), count, initial_state=state
    )
    return np.asarray(states.position)


def plot(
    samples: jax.Array, half: int, posterior: np.ndarray, reference: np.ndarray | None
) -> Figure:
    figure = Figure(figsize=(12, 4), layout="constrained")
    trace, summary = figure.subplots(1, 2, width_ratios=(2, 3))
    trace.plot(THIN * np.arange(1, samples.shape[1] + 1), samples[:, :, 0].T, linewidth=0.6)
    trace.axvline(half, color="black", linestyle="--", label="checkpoint")
    trace.set(title=f"{CHAINS} SGLD chains", xlabel="step", ylabel="intercept")
    for name, draws, shift in (("SGLD", posterior, -0.15), ("full-batch NUTS", reference, 0.15)):
        if draws is not None:
            mean, spread = draws.mean(axis=0)[:40], draws.std(axis=0)[:40]
            summary.errorbar(np.arange(len(mean)) + shift, mean, spread, fmt=".", label=name)
    summary.set(title="Posterior mean ± standard deviation", xlabel="coefficient (0: intercept)")
    trace.legend()
    summary.legend()
    return figure


def write_breast_cancer(path: Path) -> Path:
    with h5py.File(path, "w") as file:
        file["x"], file["y"] = load_breast_cancer(return_X_y=True)
    return path


def read_all(data: jsd.Dataset) -> Rows:
    values = len(data) * math.prod(data.spec["x"].shape)
    if values > MOST_VALUES:
        raise ValueError(
            f"its {values:,} values are too many for this demo, which also holds them in memory. "
            "examples/fashion_mnist.py shows how to sample with a HostLoader alone."
        )
    rows = data.read(np.arange(len(data)))
    if not all(np.isrealobj(field) and np.isfinite(field).all() for field in rows.values()):
        raise ValueError("it holds NaN, inf or complex values. Drop or fill in those rows first.")
    return rows


def positive_label(labels: np.ndarray, choice: float | None) -> float:
    """The label to predict: the one chosen, or else the larger of two."""
    if labels.size != len(labels):
        raise ValueError(f"the labels have shape {labels.shape}, but each row needs one number.")
    found = np.unique(labels)
    if len(found) < 2 or (len(found) > 2 if choice is None else choice not in found):
        raise ValueError(
            f"the labels are {np.array2string(found, threshold=12)}. The model needs two values, "
            "or --positive with one of several to set against the rest."
        )
    return float(found[-1]) if choice is None else choice


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--hdf5", type=Path, help="a file of your own, which is only read")
    parser.add_argument("--features", default="x", help="its dataset of features (default: x)")
    parser.add_argument("--labels", default="y", help="its dataset of labels (default: y)")
    parser.add_argument("--positive", type=float, help="the label to set against all others")
    parser.add_argument("--samples", type=int, default=2000, help=f"a chain, {THIN} steps apart")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for all output")
    args = parser.parse_args(argv)
    if args.samples < 10 or args.batch_size < 1:
        parser.error("--samples must be at least 10, and --batch-size at least 1.")
    return args


if __name__ == "__main__":
    main()
