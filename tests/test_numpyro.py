"""`subsample`, against log-densities from SciPy and the posterior of a Gaussian hierarchy."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers, infer
from numpyro.contrib.control_flow import scan
from numpyro.distributions import Normal, constraints
from numpyro.infer.util import log_density
from scipy.stats import norm

import jax_sgmc_data as jsd
from jax_sgmc_data.numpyro import subsample

N = 20
Y = np.random.default_rng(0).normal(1, 1.5, N).astype(np.float32)
Z = np.linspace(-1, 1, N, dtype=np.float32)
WEIGHTED = jsd.Weighted(1 + np.arange(N) / 4)
BATCHES = {
    "weighted": (WEIGHTED, 8),
    "padded": (jsd.Shuffle("pad"), 8),
    "poisson": (jsd.Poisson(0.03), 10),
    "as_large_as_the_data": (jsd.Shuffle(), N),
    "larger_than_the_data": (jsd.Shuffle("pad"), N + 5),
}


def minibatch(order=WEIGHTED, size=8):
    loader = jsd.DeviceLoader(Y, size, order=order)
    return loader.get_batch(loader.seek(loader.init_state(0), 2), information=True)[1]


def model(y, subsample_size=None):
    mean = numpyro.sample("mean", Normal(0, 1))
    with numpyro.plate("rows", N, subsample_size):
        z = numpyro.sample("z", Normal(mean, 1))
        numpyro.sample("y", Normal(z, 1), obs=y)


def guide(y):
    """It can hold the exact posterior, in which z is Normal((mean + y) / 2, sqrt(1 / 2))."""
    positive = {"constraint": constraints.softplus_positive}
    loc, scale = numpyro.param("mean_loc", 0.0), numpyro.param("mean_scale", 1.0, **positive)
    mean = numpyro.sample("mean", Normal(loc, scale))
    with numpyro.plate("rows", N):
        loc = numpyro.param("z_loc", jnp.zeros(N), event_dim=0)
        scale = numpyro.param("z_scale", jnp.ones(N), event_dim=0, **positive)
        numpyro.sample("z", Normal(loc + mean / 2, scale))


def on_batch(fn):
    return lambda batch, info: subsample(fn, "rows", info)(batch)


def fit(loader, model, guide, elbo=infer.Trace_ELBO, steps=20_000):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.01, steps))
    svi = infer.SVI(model, guide, optimizer, elbo(num_particles=4))
    state = loader.init_state(0)
    start = svi.init(jax.random.key(1), *loader.get_batch(state, information=True)[1])
    end = loader.scan(
        lambda s, batch, info, _: svi.update(s, batch, info), state, start, steps=steps
    )
    return svi.get_params(end[1])


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize("compiled", [False, True])
def test_each_slot_has_its_rows_parameter_and_weight(name, compiled):
    def local(y):
        offset = numpyro.param("offset", Z, event_dim=0)  # Outside the plate, so it stays whole.
        numpyro.sample("total", Normal(offset @ Z, 1), obs=0.0)
        with numpyro.plate("rows", N) as index:
            z = numpyro.param("z", Z, event_dim=0)
            numpyro.sample("y", Normal(z + Z[0] * index, 1), obs=y)
            numpyro.sample("again", Normal(z, 2), obs=numpyro.subsample(Y, event_dim=0))

    def density(*arguments):
        return log_density(on_batch(local), arguments, {}, {})[0]

    batch, info = minibatch(*BATCHES[name])
    index = np.asarray(info.index)
    terms = norm.logpdf(Y[index], Z[index] - index) + norm.logpdf(Y[index], Z[index], 2)
    found = (jax.jit(density) if compiled else density)(batch, info)
    assert_allclose(found, norm.logpdf(Z @ Z) + terms @ info.weight, rtol=1e-5)


@pytest.mark.parametrize("size", [8, N])
def test_weights_follow_the_plates_axis_among_other_plates_and_scales(size):
    table = np.outer(Z, np.arange(size, dtype=np.float32))

    def nested():
        columns = numpyro.plate("columns", size, subsample_size=2, dim=-1)
        with handlers.scale(scale=3.0), numpyro.plate("rows", N, dim=-2), columns:
            x = numpyro.param("x", table, event_dim=0)
            numpyro.sample("y", Normal(x, 1), obs=0.0)

    _, info = minibatch(WEIGHTED, size)
    wrapped = handlers.seed(subsample(nested, "rows", info), 0)
    found, trace = log_density(wrapped, (), {}, {})
    terms = norm.logpdf(table[np.asarray(info.index)][:, np.asarray(trace["columns"]["value"])])
    assert_allclose(found, 3 * size / 2 * terms.sum(1) @ info.weight, rtol=1e-5)


def test_padding_that_is_nan_reaches_neither_value_nor_gradient():
    def density(mean):
        def simple():
            with numpyro.plate("rows", 10):
                numpyro.sample("y", Normal(mean, 1), obs=jnp.array([2.0, np.nan]))

        info = jsd.MiniBatchInformation(10, np.array([True, False]), 2, None, np.array([3, 0]))
        return log_density(subsample(simple, "rows", info), (), {}, {})[0]

    assert_allclose(jax.value_and_grad(density)(0.0), [10 * norm.logpdf(2), 20], rtol=1e-6)


@pytest.mark.parametrize("name", ["weighted", "padded"])
def test_svi_recovers_the_exact_posterior_of_every_row(name):
    order, size = BATCHES[name]
    make = jsd.HostLoader if name == "padded" else jsd.DeviceLoader
    with make(Y, size, order=order) as loader:
        params = fit(loader, on_batch(model), on_batch(guide))
    assert_allclose(params["mean_loc"], Y.sum() / (N + 2), atol=0.02)
    assert_allclose(params["mean_scale"], (1 + N / 2) ** -0.5, rtol=0.04)
    assert_allclose(params["z_loc"], Y / 2, atol=0.06)
    assert_allclose(params["z_scale"], 0.5**0.5, rtol=0.06)


def test_an_autoguide_of_the_unwrapped_model_finds_the_mean_field_optimum():
    def sized(y):
        model(y, subsample_size=8)

    automatic = infer.autoguide.AutoNormal(sized)
    loader = jsd.DeviceLoader(Y, 8, order=WEIGHTED)
    params = fit(loader, on_batch(sized), on_batch(automatic), infer.TraceMeanField_ELBO)
    assert_allclose(params["z_auto_loc"], (Y + Y.sum() / (N + 2)) / 2, atol=0.06)
    assert_allclose(params["z_auto_scale"], 0.5**0.5, rtol=0.06)
    assert_allclose(params["mean_auto_scale"], (1 + N) ** -0.5, rtol=0.04)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_guide_that_draws_its_own_rows_is_refused(compiled):
    def unwrapped(batch, info):
        with numpyro.plate("rows", N, subsample_size=8):
            numpyro.sample("z", Normal(0, 1))

    svi = infer.SVI(on_batch(model), unwrapped, optax.adam(0.1), infer.Trace_ELBO())
    with pytest.raises(ValueError, match="Wrap the guide in subsample too"):
        (jax.jit(svi.init) if compiled else svi.init)(jax.random.key(0), *minibatch())


def test_info_of_numpy_arrays_serves_model_and_guide_under_jit():
    batch, info = minibatch()

    def loss(info):
        arguments = (jax.random.key(0), {}, on_batch(model), on_batch(guide), batch, info)
        return infer.Trace_ELBO().loss(*arguments)

    assert_allclose(jax.jit(lambda: loss(jax.device_get(info)))(), loss(info), rtol=1e-5)


def test_autoguides_of_the_wrapped_model_have_parameters_of_the_right_size():
    def only_global(y):
        mean = numpyro.sample("mean", Normal(0, 1))
        with numpyro.plate("rows", N):
            numpyro.sample("y", Normal(mean, 1), obs=y)

    def shapes(autoguide, model):
        automatic = autoguide(on_batch(model))

        def guide(batch, info):
            return subsample(automatic, "rows", info)(batch, info)

        svi = infer.SVI(on_batch(model), guide, optax.adam(0.1), infer.Trace_ELBO())
        return jax.tree.map(jnp.shape, svi.get_params(svi.init(jax.random.key(0), *minibatch())))

    assert shapes(infer.autoguide.AutoDelta, model)["z_auto_loc"] == (N,)
    assert shapes(infer.autoguide.AutoMultivariateNormal, only_global)["auto_loc"] == (1,)
    with pytest.raises(ValueError, match="does not support local latent variables"):
        shapes(infer.autoguide.AutoMultivariateNormal, model)


def test_a_model_that_is_wrapped_twice_is_weighed_once():
    batch, info = minibatch()
    twice = subsample(subsample(model, "rows", info), "rows", info)
    found, _ = log_density(twice, (batch,), {}, {"mean": 0.0, "z": batch})
    terms = norm.logpdf(batch) + norm.logpdf(0)
    assert_allclose(found, norm.logpdf(0) + info.weight @ terms, rtol=1e-5)


def test_a_guide_of_global_latents_needs_no_plate():
    def only_global():
        with numpyro.plate("features", 3):
            return numpyro.sample("w", Normal(0, 1))

    wrapped = subsample(only_global, "rows", minibatch()[1])
    assert_allclose(handlers.seed(wrapped, 0)(), handlers.seed(only_global, 0)())


def test_a_plate_made_outside_numpyros_scan_works_inside_it():
    batch, info = minibatch()

    def series(inside):
        rows = None if inside else numpyro.plate("rows", N)

        def step(carry, loc):
            with rows or numpyro.plate("rows", N, subsample_size=8):
                numpyro.sample("y", Normal(loc, 1), obs=batch)
            return carry, None

        scan(step, None, jnp.arange(3.0))

    wrapped = handlers.seed(subsample(series, "rows", info), 0)
    expected = norm.logpdf(batch, np.arange(3)[:, None]).sum(0) @ info.weight
    assert_allclose(log_density(wrapped, (False,), {}, {})[0], expected, rtol=1e-5)
    with pytest.raises(ValueError, match="outside NumPyro's scan"):
        wrapped(True)


@pytest.mark.parametrize("observed", [None, 0.0])
@pytest.mark.parametrize(
    ("plate", "message"),
    [
        (("data", N), r"no plate 'rows', only \['data'\]"),
        (("data", 8), r"no plate 'rows', only \['data'\]"),
        (("rows", 8), "has size 8, but the batch comes from a dataset of 20 rows"),
        (("rows", N, 5), "subsample_size=5, but the batch has 8 rows"),
    ],
)
def test_a_plate_of_the_wrong_name_or_size_is_refused(plate, message, observed):
    def wrong():
        with numpyro.plate(*plate):
            numpyro.sample("z", Normal(0, 1), obs=observed)

    with pytest.raises(ValueError, match=message):
        handlers.seed(subsample(wrong, "rows", minibatch()[1]), 0)()


def test_a_wrong_size_gives_nan_where_the_row_count_is_traced():
    def wrong(y):
        with numpyro.plate("rows", 8):
            numpyro.sample("y", Normal(0, 1), obs=y)

    assert np.isnan(jax.jit(lambda *a: log_density(on_batch(wrong), a, {}, {})[0])(*minibatch()))


def test_misuse_is_named(monkeypatch):
    batch, info = minibatch()
    with pytest.raises(ValueError, match=r"no plate 'rows', only \[\]"):
        subsample(lambda: numpyro.sample("y", Normal(0, 1), obs=batch), "rows", info)()
    with pytest.raises(TypeError, match="fn must be a NumPyro model"):
        subsample("rows", model, info)
    with pytest.raises(TypeError, match="plate must be the name"):
        subsample(model, numpyro.plate("rows", N), info)
    with pytest.raises(TypeError, match="information=True"):
        subsample(model, "rows", batch)
    with pytest.raises(ValueError, match=r"needs info\.index"):
        subsample(model, "rows", info._replace(index=None))

    def short():
        with numpyro.plate("rows", N):
            numpyro.param("z", jnp.zeros(3), event_dim=0)

    with pytest.raises(ValueError, match=r"z has shape \(3,\), but the plate 'rows' needs 20"):
        subsample(short, "rows", minibatch(size=N)[1])()
    monkeypatch.setitem(sys.modules, "numpyro.primitives", None)
    with pytest.raises(ImportError, match=r"jax-sgmc-data\[numpyro\]"):
        subsample(model, "rows", info)


def mixture(batch, **infer):
    means = numpyro.param("means", jnp.array([-1.0, 1.0]))
    with numpyro.plate("rows", 10):
        z = numpyro.sample("z", numpyro.distributions.Bernoulli(0.5), infer=infer)
        numpyro.sample("y", numpyro.distributions.Normal(means[z], 1), obs=batch)


def first_of_ten(order=None):
    loader = jsd.DeviceLoader(np.linspace(-1, 1, 10), 2, order=order or jsd.Shuffle())
    return lambda: loader.get_batch(loader.init_state(0), information=True)[1]


def test_a_drawn_discrete_latent_has_no_gradient_but_can_be_predicted():
    batch, info = first_of_ten()()

    def guide(batch):
        logit = numpyro.param("logit", 0.0)
        with numpyro.plate("rows", 10):
            numpyro.sample("z", numpyro.distributions.Bernoulli(logits=logit))

    model, guide = (jsd.numpyro.subsample(fn, "rows", info) for fn in (mixture, guide))
    loss = numpyro.infer.TraceGraph_ELBO().loss
    with pytest.raises(ValueError, match=r"'z' is drawn for each row.*TraceEnum_ELBO"):
        jax.grad(lambda x: loss(jax.random.key(0), {"logit": x}, model, guide, batch))(0.0)
    assert numpyro.infer.Predictive(model, num_samples=3)(jax.random.key(0), None)["z"].shape == (
        3,
        2,
    )


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
def test_enumeration_works_with_equal_weights_and_names_the_fix_otherwise(wrap):
    def loss(take):
        batch, info = take()
        model = jsd.numpyro.subsample(lambda x: mixture(x, enumerate="parallel"), "rows", info)
        return numpyro.infer.TraceEnum_ELBO().loss(
            jax.random.key(0), {}, model, lambda x: None, batch
        )

    y, density = first_of_ten()()[0], jax.scipy.stats.norm.pdf
    expected = -5 * np.log((density(y, -1) + density(y, 1)) / 2).sum()
    np.testing.assert_allclose(wrap(lambda: loss(first_of_ten()))(), expected, rtol=1e-5)
    with pytest.raises(ValueError, match=r"only if all rows weigh the same\. Use Shuffle"):
        wrap(lambda: loss(first_of_ten(jsd.Weighted(np.arange(1, 11) ** 2))))()


def test_reparam_works_inside_and_outside():
    from numpyro.infer.reparam import LocScaleReparam

    def model(batch):
        with numpyro.plate("rows", 10):
            z = numpyro.sample("z", numpyro.distributions.Normal(1, 2))
            numpyro.sample("y", numpyro.distributions.Normal(z, 1), obs=batch)

    batch, info = first_of_ten(jsd.Weighted(np.arange(1, 11)))()
    reparam = numpyro.handlers.reparam(config={"z": LocScaleReparam(0)})
    subsample = lambda fn: jsd.numpyro.subsample(fn, "rows", info)  # noqa: E731
    logpdf = jax.scipy.stats.norm.logpdf
    for wrapped in (
        numpyro.handlers.reparam(subsample(model), reparam.config),
        subsample(reparam(model)),
    ):
        found, _ = numpyro.infer.util.log_density(
            wrapped, (batch,), {}, {"z_decentered": jnp.ones(2)}
        )
        np.testing.assert_allclose(found, info.weight @ (logpdf(1.0) + logpdf(batch, 3)), rtol=1e-5)


@pytest.mark.parametrize("subsample_size", [None, 2])
def test_a_plate_made_inside_numpyros_scan_is_refused_with_the_fix(subsample_size):
    def model(batch):
        def step(carry, _):
            with numpyro.plate("rows", 10, subsample_size):
                return carry, numpyro.sample("y", numpyro.distributions.Normal(), obs=batch)

        scan(step, None, jnp.arange(3))

    batch, info = first_of_ten()()
    with pytest.raises(ValueError, match="use `with rows:` inside"):
        jsd.numpyro.subsample(model, "rows", info)(batch)
