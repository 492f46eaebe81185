"""The Optax and NumPyro recipes of docs/estimators.md, run from the page with other orders."""

import doctest
import pathlib

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import stats

import jax_sgmc_data as jsd

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "estimators.md"
Y = np.linspace(0, 2, 50, dtype=np.float32) ** 3
ORDERS = [
    jsd.Shuffle("pad"),
    jsd.Weighted(1 + Y),
    jsd.Stratified(Y > 5, shares=[1, 1]),
    jsd.Poisson(0.08),
]
each_order = pytest.mark.parametrize("order", ORDERS, ids=lambda order: type(order).__name__)


def recipe(heading):
    """The imports and functions that a section of the page defines."""
    section = PAGE.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    names = {}
    for example in doctest.DocTestParser().get_examples(section):
        if example.source.startswith(("import ", "from ", "def ")):
            exec(example.source, names)
    return names


@each_order
def test_optax_finds_the_mean_of_all_rows(order):
    fit = recipe("Optax")["fit"]
    assert_allclose(fit(jsd.DeviceLoader(Y, batch_size=22, order=order)), Y.mean(), atol=0.1)


@each_order
def test_numpyro_model_weighs_each_real_row_once(order):
    loader = jsd.DeviceLoader(Y, batch_size=22, order=order)
    _, (batch, info) = loader.get_batch(loader.seek(loader.init_state(0), 2), information=True)
    model = handlers.seed(recipe("NumPyro SVI")["model"], 0)
    found = jax.jit(lambda *args: log_density(model, args, {}, {"mean": 0.5})[0])(batch, info)
    terms = np.asarray(info.weight) * stats.norm.logpdf(batch, 0.5)
    assert_allclose(found, stats.norm.logpdf(0.5) + terms.sum(), rtol=1e-5)
    assert_allclose(log_density(model, (batch, info), {}, {"mean": 0.5})[0], found, rtol=1e-5)


@pytest.mark.parametrize("make_loader", [jsd.DeviceLoader, jsd.HostLoader])
def test_numpyro_svi_finds_the_conjugate_posterior(make_loader):
    with make_loader(Y, batch_size=22, order=jsd.Poisson(0.08)) as loader:
        params = recipe("NumPyro SVI")["fit"](loader)
    assert_allclose(params["mean_auto_loc"], Y.sum() / 51, atol=0.1)
    assert_allclose(params["mean_auto_scale"], 51**-0.5, rtol=0.2)
