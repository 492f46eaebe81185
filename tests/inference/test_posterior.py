import shutil
import signal
import time
from pathlib import Path

import blackjax
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
import statsmodels.api as sm
from jax.scipy.stats import norm

import jax_sgmc_data as jsd
from jax_sgmc_data.inference.exact import minibatch
from tests.loaders.devices.test_processes import run_pair
from tests.support import assert_same, start_python

pytestmark = pytest.mark.filterwarnings(
    "error:do not trust these samples yet. (?!\\d+ of):RuntimeWarning"
)
FIXTURE = Path(__file__).parents[1] / "fixtures" / "run_v2_posterior"
Y = np.linspace(-1, 3, 20_000, dtype=np.float32)


def prior(mean):
    return -(mean**2) / 2


def likelihood(mean, y):
    return -((y - mean) ** 2) / 2


def assert_moments(samples, mean, sd, tolerance=0.1):
    samples = np.asarray(samples, float)
    np.testing.assert_allclose((samples.mean(axis=(0, 1)) - mean) / sd, 0, atol=tolerance)
    np.testing.assert_allclose(samples.std(axis=(0, 1)) / sd, 1, atol=tolerance)


def assert_is_of_y(fit, tolerance=0.2):
    assert_moments(fit.samples, Y.sum() / (len(Y) + 1), (len(Y) + 1) ** -0.5, tolerance)


def test_a_regression_on_two_million_unscaled_rows_has_its_closed_form():
    rng, n = np.random.default_rng(0), 2_000_000
    x = np.float32([np.ones(n), rng.integers(2000, 2020, n), rng.normal(0, 1e-3, n)]).T
    y = np.float32(x @ [-900, 0.5, 40] + rng.normal(0, 30, n))
    fit = jsd.posterior(
        lambda p: 0.0,
        lambda p, row: norm.logpdf(row[1], row[0] @ p["beta"], jnp.exp(p["log_sd"])),
        (x, y),
        {"beta": np.zeros(3), "log_sd": 0},
        draws=400,
    )
    exact = sm.OLS(y.astype(float), x.astype(float)).fit()
    assert_moments(fit.samples["beta"], exact.params, exact.bse)
    assert_moments(fit.samples["log_sd"], np.log(exact.scale) / 2, (2 * n) ** -0.5)
    found = fit.to_arviz()
    assert set(found.posterior.data_vars) == {"beta", "log_sd"}
    assert found.sample_stats["diverging"].shape == (4, 400)


@pytest.mark.parametrize("poor_batch", [False, True])
def test_a_skewed_posterior_has_its_closed_form_whatever_the_batch(monkeypatch, poor_batch):
    """Each log rate is the logarithm of a gamma variable."""
    if poor_batch:
        monkeypatch.setattr(minibatch.Misses, "costs", lambda *_: {6: 1.0})
    group = np.repeat([0, 1, 2], [10, 3000, 30_000])
    count = np.zeros(len(group), np.int32)
    count[[0, 20, 21, *range(4000, 4500)]] = 1
    fit = jsd.posterior(
        lambda t: jnp.sum(t - jnp.exp(t)),
        lambda t, row: row[1] * t[row[0]] - jnp.exp(t[row[0]]),
        (group, count),
        np.zeros(3),
        draws=4000,
    )
    shape, rate = np.bincount(group, count) + 1, np.bincount(group) + 1
    variance = scipy.special.polygamma(1, shape)
    assert_moments(fit.samples, scipy.special.digamma(shape) - np.log(rate), variance**0.5, 0.08)
    skew = scipy.special.polygamma(2, shape) / variance**1.5
    np.testing.assert_allclose(scipy.stats.skew(fit.samples.reshape(-1, 3)), skew, atol=0.25)
    assert 0 < fit.carry[0].batch_size < len(group) / 8


def test_a_poisson_regression_from_a_rough_start_agrees_with_statsmodels():
    rng = np.random.default_rng(0)
    x = np.float32([np.ones(50_000), rng.uniform(0, 5000, 50_000), rng.normal(size=50_000)]).T
    y = rng.poisson(np.exp(x @ [3, 2e-4, 0.5]))
    fit = jsd.posterior(
        lambda b: 0.0, lambda b, r: r[1] * (r[0] @ b) - jnp.exp(r[0] @ b), (x, y), np.zeros(3)
    )
    expected = sm.GLM(y, x.astype(float), sm.families.Poisson()).fit()
    assert_moments(fit.samples, expected.params, expected.bse)


def test_a_likelihood_without_curvature_is_sampled():
    y = np.random.default_rng(0).laplace(50, 1, 3000)
    fit = jsd.posterior(lambda t: -(t**2) / 2e4, lambda t, y: -jnp.abs(y - t), y, 0.0)
    grid = np.linspace(49.8, 50.2, 2001)
    chances = scipy.special.softmax(-np.abs(y - grid[:, None]).sum(axis=1))
    assert_moments(fit.samples, chances @ grid, np.sqrt(np.cov(grid, aweights=chances, ddof=0)))


def test_a_hierarchical_model_whose_mode_collapses_agrees_with_nuts():
    """A row is a group. The joint mode lies where the groups have next to no spread."""
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(60), 6)
    y = np.float32(rng.normal(0, 0.6, 60)[group] + rng.normal(size=360))

    def logprior(p):
        return norm.logpdf(p["effect"], 0, jnp.exp(p["log_sd"])).sum() - p["log_sd"] ** 2 / 8

    def of_group(p, row):
        x = norm.logpdf(row.rows["y"], p["effect"][row.rows["group"]])
        return jnp.sum(x, where=row.mask)

    data = jsd.from_arrays({"group": group, "y": y}).group_by("group")
    start = {"effect": np.zeros(60, np.float32), "log_sd": np.float32(-3)}
    fit = jsd.posterior(logprior, of_group, data, start, draws=2000)

    def density(p):
        return logprior(p) + norm.logpdf(y, p["effect"][group]).sum()

    nuts, first = blackjax.nuts(density, 0.1, jnp.ones(61)), {**start, "log_sd": np.float32(0)}
    _, (states, _) = blackjax.util.run_inference_algorithm(
        jax.random.key(0), nuts, 20_000, initial_position=first
    )
    for name, x in states.position.items():
        assert_moments(fit.samples[name], x.mean(axis=0), x.std(axis=0), 0.12)


def test_a_funnel_is_warned_of():
    def funnel(p):
        return norm.logpdf(p[0], 0, 3) + norm.logpdf(p[1:], 0, jnp.exp(p[0] / 2)).sum()

    with pytest.warns(RuntimeWarning, match="do not trust.*scale times a standard normal"):
        jsd.posterior(funnel, lambda p, row: 0.0, np.zeros(10), np.ones(10))


def test_it_works_from_disk_under_a_memory_limit_and_goes_on_in_memory(tmp_path):
    with h5py.File(tmp_path / "y.h5", "w") as file:
        file.create_dataset("y", data=Y, chunks=1000, compression="gzip")
    data = jsd.from_hdf5(tmp_path / "y.h5", "y")
    with jsd.HostLoader(data, 3, order=jsd.Replacement(), memory_limit=2**19) as loader:
        first = jsd.posterior(prior, likelihood, loader, 0.0, tmp_path / "run", draws=200)
        assert loader.stats().peak_bytes_held <= 2**19
    fit = jsd.posterior(prior, likelihood, Y, 0.0, tmp_path / "run", draws=400)
    assert_same(fit.samples[:, :200], first.samples)
    assert_is_of_y(fit)


@pytest.mark.parametrize("kind", ["auto", "explicit", "split_rows", "host"])
def test_it_works_on_a_mesh(kind):
    axis = jax.sharding.AxisType.Explicit if kind == "explicit" else jax.sharding.AxisType.Auto
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("data",), (axis,)), jax.P("data"))
    options = {"split_rows": True} if kind == "split_rows" else {}
    loader = (jsd.HostLoader if kind == "host" else jsd.DeviceLoader)(
        Y[:-1], 2, sharding=sharding, **options
    )
    assert_is_of_y(jsd.posterior(prior, likelihood, loader, 0.0, draws=200))


def test_a_model_may_look_up_effects_on_the_default_mesh():
    group, scales = np.arange(len(Y)) % 2, jnp.ones(2)

    def model(means, row):
        return likelihood(means[row[0]], row[1]) / scales[row[0]]

    sharding = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
    loader = jsd.DeviceLoader((group, Y + group), 2, sharding=sharding)
    fit = jsd.posterior(lambda means: 0.0, model, loader, np.zeros(2), draws=300)
    assert_moments(fit.samples, np.array([Y[::2].mean(), Y[1::2].mean() + 1]), 0.01, 0.15)
    assert jsd.diagnose(lambda means: 0.0, model, loader, fit.samples).ok


def test_one_chain_in_64_bits():
    with jax.enable_x64():
        fit = jsd.posterior(prior, likelihood, Y, 0, chains=1, draws=500)
    assert (fit.samples.shape, fit.samples.dtype) == ((1, 500), np.float64)
    assert_is_of_y(fit)


IN_TWO = """
from tests.inference.test_posterior import Y, assert_is_of_y, likelihood, prior
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
loader = jsd.HostLoader(Y, 4, sharding=sharding)
fit = jsd.posterior(prior, likelihood, loader, 0.0, sys.argv[-1], draws=200)
assert_is_of_y(fit)
assert jsd.diagnose(prior, likelihood, loader, fit.samples).ok
print("sum", fit.samples.sum())
"""


def test_two_processes_share_the_work(tmp_path):
    for output, errors, _ in run_pair(IN_TWO, tmp_path):
        assert f"sum {jsd.open_run(tmp_path).samples.sum()!s}" in output, errors


KILLED = """
import sys, jax_sgmc_data as jsd
from tests.inference.test_posterior import Y, likelihood, prior
jsd.posterior(prior, likelihood, Y, 0.0, sys.argv[1], draws=10**8)
"""


def test_a_run_that_was_ended_goes_on_with_the_same_draws(tmp_path):
    process, samples = start_python(KILLED, tmp_path), tmp_path / "samples" / "0.npy"
    while process.poll() is None and not (samples.exists() and samples.stat().st_size > 1000):
        time.sleep(0.02)
    process.terminate()
    process.communicate()
    assert process.returncode == -signal.SIGTERM
    draws = jsd.open_run(tmp_path).steps + 300
    fit = jsd.posterior(prior, likelihood, Y, 0.0, tmp_path, draws=draws)
    assert_same(fit.samples, jsd.posterior(prior, likelihood, Y, 0.0, draws=draws).samples)
    assert_same(jsd.open_run(tmp_path).samples, fit.samples)


def test_a_stored_run_goes_on_but_not_for_another_call(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    stored = np.array(jsd.open_run(folder).samples)
    for arguments, options, message in [
        ((lambda t: -(t**2), likelihood, Y), {}, "another model"),
        ((prior, likelihood, Y + 1), {}, "another dataset"),
        ((prior, likelihood, Y), {"chains": 2}, "number of chains"),
    ]:
        with pytest.raises(ValueError, match=f"{message}.*overwrite=True") as error:
            jsd.posterior(*arguments, 0.0, folder, **options)
        assert "check=False" not in str(error.value)
    fit = jsd.posterior(prior, likelihood, Y, 0.0, folder, draws=300)
    assert_same(fit.samples[:, : stored.shape[1]], stored)
    assert_is_of_y(fit)
    with pytest.warns(RuntimeWarning, match="too few"):
        assert jsd.posterior(prior, likelihood, -Y, 0, folder, draws=2, overwrite=True).steps == 2


def test_another_start_is_refused(tmp_path):
    with pytest.warns(RuntimeWarning, match="too few"):
        jsd.posterior(prior, likelihood, Y[:50], 2.0, tmp_path, draws=2)
    with pytest.raises(ValueError, match="the start in it has other values"):
        jsd.posterior(prior, likelihood, Y[:50], -2.0, tmp_path, draws=4)


def test_bad_input_is_refused_at_once():
    holed = Y.copy()
    holed[[123, 456]] = np.nan
    for arguments, message in [
        (
            (prior, likelihood, holed, 0.0),
            "log-likelihood of row 123, and of 1 more, is not finite",
        ),
        ((jnp.log, likelihood, Y, -1.0), "the log-prior is not finite"),
        ((prior, lambda t, y: jnp.sqrt(t), Y, 0.0), "gradient of the log-likelihood of row 0"),
        ((prior, likelihood, Y, np.zeros(5001)), r"at most 5,000.*jsd\.run.*jsd\.diagnose"),
        ((prior, likelihood, Y, np.zeros(2)), "must return one number"),
        ((prior, likelihood, jsd.DeviceLoader(Y, 4).shard(0, 2), 0.0), "a shard"),
        ((prior, likelihood, jsd.from_arrays(Y).random_map(lambda _, y: y), 0.0), "random map"),
    ]:
        with pytest.raises(ValueError, match=message):
            jsd.posterior(*arguments)
