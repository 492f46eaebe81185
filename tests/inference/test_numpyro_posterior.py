import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.stats
from numpyro.contrib.control_flow import scan

import jax_sgmc_data as jsd
from tests.inference.test_posterior import assert_moments

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
N = 5000
RNG = np.random.default_rng(0)
DATA = {"count": RNG.poisson(0.001, N), "kind": RNG.choice(3, N, p=[0.001, 0.299, 0.7])}
EXPOSURE = np.linspace(0.5, 2.5, N, dtype=np.float32)


def test_constrained_sites_have_their_closed_forms(tmp_path):
    def model(batch):
        rate = numpyro.sample("rate", dist.Gamma(2, 1))
        chances = numpyro.sample("chances", dist.Dirichlet(jnp.ones(3)))
        numpyro.sample("below", dist.Uniform(0, rate))
        numpyro.deterministic("twice", 2 * rate)
        numpyro.deterministic("fixed", jnp.ones(2))
        with numpyro.plate("rows", N, subsample_size=100) as index:
            mean = numpyro.deterministic("mean", rate * jnp.asarray(EXPOSURE)[index])
            numpyro.sample("count", dist.Poisson(mean), obs=batch["count"])
            numpyro.sample("kind", dist.Categorical(chances), obs=batch["kind"])

    jsd.numpyro.posterior(model, "rows", DATA, tmp_path, draws=500)
    samples = jsd.numpyro.posterior(model, "rows", DATA, tmp_path, draws=1500).samples
    assert set(samples) == {"rate", "chances", "below", "twice", "fixed"}
    rate = scipy.stats.gamma(2 + DATA["count"].sum(), scale=1 / (1 + EXPOSURE.sum()))
    assert_moments(samples["rate"], rate.mean(), rate.std())
    chances = scipy.stats.dirichlet(1 + np.bincount(DATA["kind"]))
    assert_moments(samples["chances"], chances.mean(), chances.var() ** 0.5)
    assert_moments(samples["below"] / samples["rate"], 0.5, 12**-0.5)
    np.testing.assert_allclose(samples["twice"], 2 * samples["rate"])


def outside(mean, y, rows):
    numpyro.sample("y", dist.Normal(mean), obs=y)
    with rows:
        numpyro.sample("z", dist.Normal(mean), obs=y)


def summed(mean, y, rows):
    with rows:
        numpyro.factor("y", dist.Normal(mean).log_prob(y).sum())


def centred(mean, y, rows):
    with rows:
        numpyro.sample("y", dist.Normal(mean), obs=y - y.mean())


def vaguely_centred(mean, y, rows):
    scale = numpyro.sample("scale", dist.HalfNormal(1e4))
    with rows:
        numpyro.sample("y", dist.Normal(mean * (y - y.mean()), scale), obs=100 + y)


def counting(mean, y, rows):
    mean = numpyro.sample("shrunk", dist.Normal(mean, len(y) ** -0.5))
    with rows:
        numpyro.sample("y", dist.Normal(mean), obs=y)


def walking(mean, y, rows):
    scan(lambda x, _: (numpyro.sample("x", dist.Normal(x)), None), mean, None, 3)
    with rows:
        numpyro.sample("y", dist.Normal(mean), obs=y)


def crossed(mean, y, rows):
    with rows:
        numpyro.sample("y", dist.Normal(mean * y[:, None]), obs=y)


def latent(mean, y, rows):
    with rows:
        numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal(mean))), obs=y)


def discrete(mean, y, rows):
    numpyro.sample("z", dist.Bernoulli(0.5))


def unobserved(mean, y, rows):
    with rows:
        pass


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        (outside, "'y' depends on the batch, but lies outside the plate"),
        (summed, "'y' gives a row another term in a batch than alone"),
        (centred, "another term"),
        (vaguely_centred, "another term"),
        (counting, "'shrunk' depends on the length of the batch"),
        (walking, "latent inside NumPyro's scan"),
        (crossed, "another term"),
        (latent, "'z' is a latent for each row"),
        (discrete, "'z' is a discrete latent"),
        (unobserved, "observes nothing"),
    ],
)
def test_a_model_that_is_no_sum_over_rows_is_refused(rest, message):
    def model(y):
        rest(numpyro.sample("mean", dist.Normal()), y, numpyro.plate("rows", N))

    with pytest.raises(ValueError, match=message):
        jsd.numpyro.posterior(model, "rows", EXPOSURE)
