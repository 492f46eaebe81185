"""The manual's recipes, run from their pages on other data and compared with exact answers."""

import doctest
import pathlib

import blackjax
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, special

import jax_sgmc_data as jsd
from jax_sgmc_data.estimators import grad_estimator, weighted_sum

DOCS = pathlib.Path(__file__).parents[1] / "docs"
Y = np.linspace(0, 2, 50, dtype=np.float32) ** 3
ORDERS = [
    jsd.Shuffle("pad"),
    jsd.Weighted(1 + Y),
    jsd.Stratified(Y > 5, shares=[1, 1]),
    jsd.Poisson(0.08),
]
each_order = pytest.mark.parametrize("order", ORDERS, ids=lambda order: type(order).__name__)


def recipe(page, heading):
    """The imports and functions that a section of a page defines."""
    section = (DOCS / f"{page}.md").read_text("utf-8").split(f"\n## {heading}\n")[1]
    names = {}
    for example in doctest.DocTestParser().get_examples(section.split("\n## ")[0]):
        if example.source.startswith(("import ", "from ", "def ")):
            exec(example.source, names)
    return names


def flat(mean):
    return 0.0


def gaussian(mean, y):
    return -((y - mean) ** 2) / 2


def keys(count):
    return jax.random.split(jax.random.key(1), count)


def assert_averages_to(draws, exact):
    draws = np.asarray(draws, float)
    assert np.all(np.abs(draws.mean(0) - exact) < 4 * draws.std(0) / len(draws) ** 0.5)


@each_order
def test_optax_finds_the_mean_of_all_rows(order):
    fit = recipe("estimators", "Optax")["fit"]
    assert_allclose(fit(jsd.DeviceLoader(Y, batch_size=22, order=order)), Y.mean(), atol=0.1)


def sghmc_deviation(step_size, friction, batch_size, fresh):
    """The exact stationary deviation after 100 inner steps, with batches drawn with replacement."""
    move = np.array([[1, step_size], [-step_size * len(Y), 1 - friction * step_size]])
    powers = [np.linalg.matrix_power(move, n) for n in range(101)]
    kicks = np.array([power[0, 1] for power in powers[:100]])  # From momentum to last position.
    batch_noise = step_size**2 * len(Y) ** 2 * Y.var() / batch_size
    added = powers[100][0, 1] ** 2 + 2 * friction * step_size * kicks @ kicks
    added += batch_noise * (kicks @ kicks if fresh else kicks.sum() ** 2)
    return linalg.solve_discrete_lyapunov(powers[100][:1, :1], [[added]]).item() ** 0.5


def test_sghmc_with_a_fresh_batch_for_each_inner_step_has_the_right_width(make_loader):
    sghmc, gradient = recipe("estimators", "SGHMC")["sghmc"], grad_estimator(flat, gaussian)
    with make_loader(Y, 20, order=jsd.Replacement()) as loader:
        samples = np.asarray(sghmc(loader, gradient, 2.0, keys(3000), 2e-3, friction=5))
    assert_allclose(samples.mean(), Y.mean(), atol=0.02)
    assert_allclose(samples.std(), sghmc_deviation(2e-3, 5, 20, fresh=True), rtol=0.05)
    assert_allclose(samples.std(), len(Y) ** -0.5, rtol=0.1)


def test_blackjax_sghmc_is_as_much_too_wide_as_reusing_a_batch_predicts():
    loader = jsd.DeviceLoader(Y, 20, order=jsd.Replacement())
    sampler = blackjax.sghmc(grad_estimator(flat, gaussian), 100, alpha=5)

    def step(position, batch, info, key):
        return (sampler.step(key, position, (batch, info), 2e-3),) * 2

    deviation = loader.scan(step, loader.init_state(0), 2.0, keys(3000))[2].std()
    assert_allclose(deviation, sghmc_deviation(2e-3, 5, 20, fresh=False), rtol=0.06)
    assert deviation > 2.5 * len(Y) ** -0.5


def test_dropout_averages_to_a_ridge_penalty_with_a_mask_for_each_row():
    gradient = recipe("estimators", "Dropout and other extra arguments")["dropout_gradient"]
    x, w = np.random.default_rng(0).normal(size=(50, 2)), np.array([1.0, -2.0], np.float32)
    loader = jsd.DeviceLoader((x, Y), 8, order=jsd.Weighted(1 + Y))

    def step(_, batch, info, key):
        return None, gradient(w, batch, info, key)

    draws = loader.scan(step, loader.init_state(0), None, keys(20_000))[2]
    assert_averages_to(draws, (Y - x @ w) @ x - (0.2 / 0.8) * (x**2).sum(0) * w - w)

    # At zero, the gradient counts the rows that kept an input. A shared mask keeps all or none.
    ones = jsd.DeviceLoader((np.ones((100, 1)), np.ones(100)), 100)
    minibatch = ones.get_batch(ones.init_state(0), information=True)[1]
    assert 65 < 0.8 * gradient(jnp.zeros(1), *minibatch, jax.random.key(0))[0] < 95


@pytest.mark.parametrize(
    "order", [jsd.Stratified(Y > 5, shares=[1, 1]), jsd.Poisson(0.2)], ids=["strata", "poisson"]
)
def test_svi_finds_the_posterior_mean_of_each_rows_latent(order):
    params = recipe("numpyro", "SVI")["fit"](jsd.DeviceLoader(Y, 32, order=order))
    mean = Y.sum() / (len(Y) + 2)
    assert_allclose(params["mean_auto_loc"], mean, atol=0.03)
    assert_allclose(params["z_auto_loc"], (Y + mean) / 2, atol=0.1)
    assert_allclose(params["z_auto_scale"], 0.5**0.5, rtol=0.1)


@pytest.mark.slow
def test_hmcecs_over_a_file_agrees_with_quadrature(tmp_path):
    rng = np.random.default_rng(1)
    x = np.sort(rng.normal(size=3000))
    y = rng.logistic(size=3000) < -0.7 * x
    grid = np.linspace(-1.2, -0.2, 501)
    energy = grid**2 / 2 + np.logaddexp(0, np.outer(grid, x * (1 - 2 * y))).sum(1)
    density = special.softmax(-energy)
    mean = density @ grid
    deviation = (density @ (grid - mean) ** 2) ** 0.5
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file.update(x=x, y=y)
    hmcecs = recipe("numpyro", "HMCECS over rows on disk")["hmcecs"]
    with jsd.HostLoader(jsd.from_hdf5(tmp_path / "rows.h5"), 100) as loader:
        slopes = np.asarray(hmcecs(loader, mode=mean + 2 * deviation, draws=2000))
    assert_allclose(slopes.mean(), mean, atol=0.15 * deviation)
    assert_allclose(slopes.std(), deviation, rtol=0.1)


def test_folds_and_replicates_each_find_their_own_mean(make_loader):
    fit_each = recipe("whole-dataset", "Folds and bootstrap replicates")["fit_each"]
    folds = np.arange(50) // 10 != np.arange(5)[:, None]
    counts = np.r_[folds, np.random.default_rng(0).multinomial(50, np.full(50, 0.02), 5)]
    with make_loader(jsd.from_arrays(np.r_[99, Y]).skip(1), 10) as loader:
        assert_allclose(fit_each(loader, counts), counts @ Y / counts.sum(1), atol=0.005)


def test_importance_draws_are_unbiased_whatever_the_scores(make_loader):
    draw = recipe("whole-dataset", "Importance weights that change")["draw"]
    scores = jnp.where(Y > 4, Y, 0)
    with make_loader(Y, 8) as loader:
        totals = jax.vmap(lambda key: weighted_sum(*draw(loader, key, scores)))(keys(20_000))
        assert_averages_to(totals, Y.sum())


@pytest.mark.slow
def test_sgld_with_changing_importance_weights_samples_the_posterior():
    sample = recipe("whole-dataset", "Importance weights that change")["sample"]
    samples = sample(jsd.DeviceLoader(Y, 32), flat, gaussian, 0.0, keys(100_000), 4e-4)[1000:]
    assert_allclose(samples.mean(), Y.mean(), atol=0.02)
    assert_allclose(samples.std(), len(Y) ** -0.5, rtol=0.1)


def test_two_loaders_are_independent_only_with_their_own_seeds(make_loader):
    products = recipe("whole-dataset", "Two loaders for one step")["products"]
    with make_loader(Y, 5) as second:
        first = jsd.DeviceLoader(-Y, 5)
        independent, same = (products(first, second, seeds).mean() for seeds in [(0, 1), (0, 0)])
    variance = 50**2 * Y.var() / 5 * (50 - 5) / (50 - 1)
    assert_allclose(independent, -(Y.sum() ** 2), atol=0.1 * variance)
    assert_allclose(same, -(Y.sum() ** 2) - variance, atol=0.1 * variance)


def test_standardizing_keeps_the_digits_of_a_large_offset():
    x = np.c_[1e9 + Y.astype(float), np.full(50, 7.0)]
    data = jsd.from_arrays({"x": x, "y": Y})
    _, test = recipe("whole-dataset", "Standardizing")["standardized"](data.take(40), data.skip(40))
    loader = jsd.DeviceLoader(test, 10, order=jsd.Sequential())
    _, batch = loader.get_batch(loader.init_state(0))
    assert_allclose(batch["x"][:, 0], (Y[40:] - Y[:40].mean()) / Y[:40].std(), rtol=1e-5)
    assert_array_equal(batch["x"][:, 1], 0)


def test_predictive_draws_have_the_exact_covariance_in_any_loader():
    predictive = recipe("whole-dataset", "Posterior predictive draws")["predictive"]
    x = np.linspace(-2, 2, 7)
    slopes = 2 + 0.5 * np.random.default_rng(0).normal(size=40_000).astype(np.float32)
    draws = predictive(jsd.DeviceLoader(x, 3), slopes, jax.random.key(1))
    assert_averages_to(draws.T, 2 * x)
    assert_allclose(np.cov(draws), 0.25 * np.outer(x, x) + np.eye(7), atol=0.04)
    with jsd.HostLoader(x, 2, cached_batches=2) as loader:
        assert_allclose(predictive(loader, slopes, jax.random.key(1)), draws, atol=1e-6)
