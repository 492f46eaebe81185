import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sgmc_data as jsd


def regression(size):
    """A model with correlated parameters on unlike scales, and a maker of samples."""
    rng = np.random.default_rng(size)
    x = (rng.normal(size=(500, size)) + 2 * rng.normal(size=(500, 1))) * np.geomspace(1, 100, size)
    y = rng.normal(size=500)
    covariance = np.linalg.inv(x.T @ x + np.eye(size))
    mean, root = covariance @ x.T @ y, np.linalg.cholesky(covariance)
    model = lambda b: -b @ b / 2, lambda b, r: -((r[1] - r[0] @ b) ** 2) / 2, (x, y)

    def samples(width=1.0, offset=0.0):
        return mean + (width * rng.normal(size=(4, 500, size)) + offset) @ root.T

    return model, samples


@pytest.mark.parametrize("size", [1, 3, 20, 21, 150])
def test_it_passes_exact_draws_and_measures_faults(size):
    model, samples = regression(size)
    for _ in range(5):
        assert jsd.diagnose(*model, samples()).ok
    for width, offset in [(1.3, 0), (1 / 1.3, 0), (1, 0.5), (10, 0)]:
        found = jsd.diagnose(*model, samples(width, offset))
        assert not found.ok
        assert found.width == pytest.approx(width, rel=0.05)
        assert found.offset == pytest.approx(offset, abs=0.13 * width)
        assert f"wrong: they are {found.width:.2f} times as wide" in str(found)


def test_it_passes_a_skewed_posterior_and_flags_a_wider_one():
    model = lambda t: t - jnp.exp(t), lambda t, y: y * t - jnp.exp(t), np.array([1, 0, 0, 1])
    rng = np.random.default_rng(0)
    for _ in range(5):
        exact = np.log(rng.gamma(3, 1 / 5, (4, 1000)))
        assert jsd.diagnose(*model, exact).ok
        assert not jsd.diagnose(*model, exact.mean() + 1.3 * (exact - exact.mean())).ok


def test_it_names_one_wrong_parameter_among_many():
    z = np.random.default_rng(0).normal(size=(2, 200, 300))
    z[..., 7] *= 0.1
    found = jsd.diagnose(lambda p: -p["w"] @ p["w"] / 2, lambda p, y: 0.0, np.zeros(1), {"w": z})
    assert (found.ok, found.suspect) == (False, "w[7]")


@pytest.mark.parametrize(("width", "offset"), [(1, 0), (1.3, 0), (1, 0.5)])
def test_it_takes_a_network_of_100_000_weights(width, offset):
    """The data has so little weight that the prior's draws are the posterior's."""
    rng = np.random.default_rng(0)
    shapes = {"hidden": (100, 1000), "out": (1000,)}
    samples = {
        k: width * rng.standard_normal((1, 200, *x), np.float32) + offset for k, x in shapes.items()
    }
    found = jsd.diagnose(
        lambda p: -sum(jnp.sum(x**2) for x in jax.tree.leaves(p)) / 2,
        lambda p, x: -1e-6 * (jnp.tanh(x @ p["hidden"]) @ p["out"]) ** 2,
        jsd.HostLoader(rng.normal(size=(8, 100)), 4),
        samples,
    )
    assert found.ok == ((width, offset) == (1, 0))
    assert (found.width, found.offset) == pytest.approx((width, offset), abs=0.1)


def test_stuck_and_diverged_samples_fail_and_wrong_axes_are_refused():
    model, samples = regression(3)
    assert not jsd.diagnose(*model, samples(width=0)).ok
    diverged = samples()
    diverged[1, 300:] = np.nan
    assert "not finite" in str(jsd.diagnose(*model, diverged))
    with pytest.raises(ValueError, match=r"\[chain, draw, \.\.\.\]"):
        jsd.diagnose(*model, np.zeros(100))


@pytest.mark.parametrize("size", [2, 30, 150])
def test_samples_that_ignore_correlations_fail(size):
    model, samples = regression(size)
    x, exact = model[2][0], samples()
    deviations = np.random.default_rng(0).normal(size=exact.shape) / np.sqrt((x * x).sum(0) + 1)
    found = jsd.diagnose(*model, exact.mean(axis=(0, 1)) + deviations)
    assert not found.ok
    assert found.width == pytest.approx(1, abs=0.1)


def test_one_ridge_among_many_parameters_is_seen():
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(500), rng.normal(50, 10, 500), rng.normal(size=(500, 28))])
    model = lambda b: 0.0, lambda b, row: -((row @ b) ** 2) / 2, x
    covariance = np.linalg.inv(x.T @ x)
    exact = rng.multivariate_normal(np.zeros(30), covariance, (4, 500))
    assert jsd.diagnose(*model, exact).ok
    narrow = rng.normal(size=exact.shape) / np.sqrt((x * x).sum(0))
    for samples in (narrow, exact + 1.2 * covariance[0] / covariance[0, 0] ** 0.5):
        assert jsd.diagnose(*model, samples).suspect in ("parameter[0]", "parameter[1]")


def test_all_draws_of_many_chains_have_a_say():
    model, samples = regression(30)
    holed = samples()
    holed[1, 3] = np.nan
    assert not jsd.diagnose(*model, holed).ok
    late = samples(width=3).reshape(250, 8, 30)
    late[:, 0] = samples()[0, :250]
    assert not jsd.diagnose(*model, late).ok


def test_a_sum_of_products_has_the_gradient_of_a_matrix_product():
    """XLA's default way to compile this one is wrong in jaxlib 0.10.2."""
    (prior, _, data), samples = regression(2)
    model = prior, lambda b, r: -((r[1] - jnp.sum(r[0] * b)) ** 2) / 2
    for rows in (data, jsd.HostLoader(data, 1)):
        assert jsd.diagnose(*model, rows, samples(1.3)).width == pytest.approx(1.3, rel=0.04)
