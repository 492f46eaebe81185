"""The estimators, against the closed forms of a linear regression."""

import collections
import functools

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jax_sgmc_data as jsd
from jax_sgmc_data.estimators import (
    ControlVariates,
    grad_estimator,
    logdensity_estimator,
    weighted_sum,
)

Info = jsd.MiniBatchInformation
_rng = np.random.default_rng(0)
X = _rng.normal(size=(50, 2)).astype(np.float32)
Y = (X @ [1.0, -2.0] + _rng.normal(size=50)).astype(np.float32)
DATA = {"x": X, "y": Y}
PRECISION = X.T @ X + 4 * np.eye(2)
MEAN = np.linalg.solve(PRECISION, X.T @ Y)
POINT = np.array([0.5, 1.0], np.float32)


def logprior(w):
    return -2 * w @ w


def loglikelihood(w, row):
    return -((row["y"] - row["x"] @ w) ** 2) / 2


def exact_gradient(w):
    return (MEAN - w) @ PRECISION


def first_minibatch(loader):
    return loader.get_batch(loader.init_state(0), information=True)[1]


@pytest.fixture(params=[jsd.DeviceLoader, jsd.HostLoader])
def loader(request):
    with request.param(DATA, batch_size=8, order=jsd.Shuffle("pad")) as loader:
        yield loader


def test_weighted_sum_sums_axis_0_of_each_leaf():
    info = Info(9, np.array([True, True, False]), 3, np.array([2.0, 7.0, 0.0]))
    square = np.array([[1, 2, 3], [10, 20, 30], [np.nan, np.inf, 5]])
    total = weighted_sum({"square": square, "flag": np.array([False, True, True])}, info)
    assert total["square"].tolist() == [72, 144, 216]
    assert total["flag"] == 7


@pytest.mark.parametrize(
    "make", [Info, collections.namedtuple("Foreign", "observation_count mask batch_size")]
)
@pytest.mark.parametrize(("mask", "expected"), [([1, 1, 1], 28), ([0, 1, 1], 36), ([0, 0, 0], 0)])
def test_without_weights_each_real_row_weighs_the_same(make, mask, expected):
    info = make(12, np.array(mask), 3)
    assert jax.jit(weighted_sum)(np.array([1, 2, 4]), info) == expected


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "bool", "complex64"])
def test_narrow_types_do_not_overflow_under_strict_promotion(dtype):
    values = jnp.ones((2, 3), dtype)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        estimate = logdensity_estimator(lambda t: 0, lambda t, row: t * row[0].real.astype(float))
        info = Info(1_000_001, np.ones(2, bool), 2)
        assert weighted_sum(values, info).tolist() == [1_000_001] * 3
        assert estimate(2.0, (values, info)) == 2_000_002


def test_x64_keeps_every_digit_and_the_type_of_the_position():
    with jax.enable_x64():
        loader = jsd.DeviceLoader(np.ones(10), batch_size=3)
        minibatch = first_minibatch(loader)
        assert_allclose(weighted_sum(minibatch[0] / 7, minibatch[1]), 10 / 7, rtol=1e-14)
        position = np.float32(1)
        gradient = ControlVariates(jnp.negative, jnp.multiply, loader, position)
        assert gradient(position, minibatch).dtype == np.float32


@pytest.mark.parametrize(
    ("values", "info", "message"),
    [
        (1.0, Info(9, np.ones(3, bool), 3), r"values has shape \(\), but the batch has 3 rows"),
        (np.ones(1), Info(9, np.ones(3, bool), 3), r"shape \(1,\), but the batch has 3"),
        ({"a": np.ones((2, 3))}, Info(9, np.ones(3, bool), 3), r"values\['a'\] has shape \(2, 3\)"),
        (np.ones((3, 3)), Info(9, np.ones((3, 3), bool), 3), "jax.vmap"),
        (np.ones(3), Info(9, np.ones(3, bool), 3, np.ones((3, 1))), r"weight has shape \(3, 1\)"),
    ],
)
def test_shapes_that_would_broadcast_are_refused(values, info, message):
    with pytest.raises(ValueError, match=message):
        weighted_sum(values, info)


def test_estimates_match_numpy_on_a_padded_batch(loader):
    _, (batch, info) = loader.get_batch(loader.seek(loader.init_state(0), 6), information=True)
    rows = np.asarray(info.index)[np.asarray(info.mask)]
    assert len(rows) == 2
    residual = Y[rows] - X[rows] @ POINT
    value = logdensity_estimator(logprior, loglikelihood)(POINT, (batch, info))
    assert_allclose(value, -2.5 - 25 * residual @ residual / 2, rtol=1e-5)
    gradient = grad_estimator(logprior, loglikelihood)(POINT, (batch, info))
    assert_allclose(gradient, -4 * POINT + 25 * residual @ X[rows], rtol=1e-5)


@pytest.mark.parametrize(
    "order",
    [
        jsd.Weighted(1 + np.abs(Y) ** 2),
        jsd.Stratified(Y > 2, shares=[1, 1]),
        jsd.Poisson(0.04),
    ],
    ids=lambda order: type(order).__name__,
)
def test_gradients_average_to_the_full_gradient(order):
    loader = jsd.DeviceLoader(DATA, batch_size=16, order=order)
    estimators = (
        grad_estimator(logprior, loglikelihood),
        ControlVariates(logprior, loglikelihood, loader, -POINT),
    )

    def estimates(state):
        return [gradient(POINT, loader.get_batch(state, True)[1]) for gradient in estimators]

    for draws in jax.jit(jax.vmap(estimates))(loader.init_state(0, chains=10_000)):
        assert np.all(np.abs(draws.mean(0) - exact_gradient(POINT)) < 4 * draws.std(0) / 100)


@pytest.mark.parametrize("padding", [0.0, -1.0, np.nan, np.inf])
@pytest.mark.parametrize(("mask", "slope"), [([0, 1, 0], 5 * np.log(2)), ([0, 0, 0], 0)])
def test_padding_reaches_neither_value_nor_gradient(padding, mask, slope):
    functions = (lambda t: -t, lambda t, x: t * jnp.log(x))
    minibatch = (np.where(mask, 2.0, padding), Info(5, np.array(mask, bool), 3))
    value, gradient = jax.value_and_grad(logdensity_estimator(*functions))(3.0, minibatch)
    assert_allclose([value, gradient], [3 * slope - 3, slope - 1], rtol=1e-6)
    centered = ControlVariates(*functions, jsd.DeviceLoader(np.full(5, 2.0), 3), 1.0)
    assert_allclose(centered(3.0, minibatch), 5 * np.log(2) - 1, rtol=1e-6)


def test_a_real_row_that_is_nan_is_not_hidden():
    minibatch = (np.array([2.0, np.nan]), Info(5, np.ones(2, bool), 2))
    assert np.isnan(grad_estimator(jnp.negative, jnp.multiply)(1.0, minibatch))


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_batch_may_be_sharded(axis_type):
    mesh = jax.make_mesh((1,), ("rows",), axis_types=(axis_type,))
    sharding = jax.NamedSharding(mesh, jax.P("rows"))
    batch, mask = jax.device_put((np.arange(4.0), np.arange(4) < 3), sharding)
    gradient = jax.jit(grad_estimator(jnp.negative, jnp.multiply))
    with jax.set_mesh(mesh):
        assert gradient(1.0, (batch, Info(6, mask, 4))) == 5


def test_misuse_is_named():
    loader = jsd.DeviceLoader(DATA, batch_size=8)
    minibatch = first_minibatch(loader)
    for batch in (minibatch[0], (X[:8], Y[:8])):
        with pytest.raises(TypeError, match="information=True"):
            grad_estimator(logprior, loglikelihood)(POINT, batch)
    with pytest.raises(TypeError, match="info must be a MiniBatchInformation"):
        weighted_sum(Y[:8], minibatch[1].mask)
    with pytest.raises(ValueError, match=r"batch\['x'\] has shape \(50, 2\)"):
        grad_estimator(logprior, loglikelihood)(POINT, (DATA, minibatch[1]))
    with pytest.raises(ValueError, match=r"logprior_fn must return one number.*\(2,\)"):
        logdensity_estimator(jnp.square, loglikelihood)(POINT, minibatch)
    with pytest.raises(ValueError, match=r"loglikelihood_fn must return one number.*\(2,\)"):
        logdensity_estimator(logprior, lambda w, row: w * row["x"])(POINT, minibatch)
    with pytest.raises(ValueError, match=r"loglikelihood_fn must return one number.*None"):
        ControlVariates(logprior, lambda w, row: None, loader, POINT)
    with pytest.raises(TypeError, match="logprior_fn must be a function, but is None"):
        grad_estimator(None, loglikelihood)
    with pytest.raises(TypeError, match="loader must be a DeviceLoader or a HostLoader"):
        ControlVariates(logprior, loglikelihood, DATA, POINT)
    with pytest.raises(ValueError, match=r"shapes \(3, 2\), but the center has \(2,\)"):
        ControlVariates(logprior, loglikelihood, loader, POINT)(np.ones((3, 2)), minibatch)


def test_control_variates_estimate_only_the_change_from_the_center(loader):
    gradient = ControlVariates(logprior, loglikelihood, loader, POINT)
    minibatch = first_minibatch(loader)
    assert_allclose(gradient(POINT, minibatch), exact_gradient(POINT), rtol=1e-5)
    x, move = np.asarray(minibatch[0]["x"]), np.array([1, -1], np.float32)
    expected = exact_gradient(POINT) - 4 * move - 50 / 8 * x.T @ x @ move
    assert_allclose(gradient(POINT + move, minibatch), expected, rtol=1e-5)


def test_extra_arguments_reach_every_row_of_the_likelihood_and_not_the_prior(loader):
    def tempered(w, row, temperature, mode):
        return loglikelihood(w, row) / temperature if mode == "train" else 0.0

    batch, info = minibatch = first_minibatch(loader)
    residual = np.asarray(batch["y"] - batch["x"] @ POINT)
    value = logdensity_estimator(logprior, tempered)(POINT, minibatch, 4.0, "train")
    assert_allclose(value, -2.5 - info.weight @ residual**2 / 8, rtol=1e-5)
    gradient = jax.jit(grad_estimator(logprior, tempered), static_argnums=3)
    expected = -4 * POINT + (info.weight * residual) @ batch["x"] / 4
    assert_allclose(gradient(POINT, minibatch, 4.0, "train"), expected, rtol=1e-5)


def test_a_batch_may_hold_a_key_for_each_row():
    keys = jax.random.split(jax.random.key(0), 3)
    estimate = logdensity_estimator(jnp.negative, lambda t, key: t * jax.random.uniform(key))
    found = estimate(1.0, (keys, Info(10, np.array([True, True, False]), 3)))
    assert_allclose(found, 5 * sum(map(jax.random.uniform, keys[:2])) - 1, rtol=1e-6)


def test_devices_with_their_own_arguments_get_their_own_gradients():
    gradient = grad_estimator(jnp.negative, lambda t, y, scale: t * y * scale[0])
    minibatch = (np.ones(2), Info(10, np.ones(2, bool), 2))
    mesh = jax.make_mesh((2,), ("keys",), axis_types=(jax.sharding.AxisType.Auto,))
    each = jax.shard_map(
        lambda scale: gradient(1.0, minibatch, scale)[None],
        mesh=mesh,
        in_specs=jax.P("keys"),
        out_specs=jax.P("keys"),
    )
    assert jax.jit(each)(jnp.array([1.0, 2.0])).tolist() == [9, 19]


def test_control_variates_refuse_extra_arguments(loader):
    gradient = ControlVariates(logprior, loglikelihood, loader, POINT)
    with pytest.raises(TypeError, match=r"no extra arguments.*would be biased"):
        gradient(POINT, first_minibatch(loader), jax.random.key(0))


@pytest.mark.parametrize("method", ["random_map", "random_map_host"])
def test_control_variates_refuse_a_random_map_and_advise_nothing_biased(method):
    data = getattr(jsd.from_arrays(DATA), method)(lambda _, row: row)
    with pytest.raises(ValueError, match=r"random map.*biased.*grad_estimator") as raised:
        ControlVariates(logprior, loglikelihood, jsd.HostLoader(data, 8), POINT)
    assert "from before" not in str(raised.value)


def test_control_variates_refuse_batches_from_another_number_of_rows(loader):
    part = jsd.DeviceLoader(jsd.from_arrays(DATA).take(40), 8)
    gradient = ControlVariates(logprior, loglikelihood, part, POINT)

    def step(w, batch, info, _):
        return gradient(w, (batch, info)), None

    with pytest.raises(ValueError, match=r"over 40 rows.*dataset of 50 rows.*biased"):
        loader.scan(step, loader.init_state(0), POINT, steps=1)
    compiled = jax.jit(ControlVariates.__call__)  # Which traces info.observation_count.
    assert np.isnan(compiled(gradient, POINT, first_minibatch(loader))).all()
    right = compiled(gradient.recenter(loader, POINT), POINT, first_minibatch(loader))
    assert_allclose(right, exact_gradient(POINT), rtol=1e-5)


def test_each_chain_recenters_inside_a_compiled_loop(loader):
    def chain(loader, state, start):
        def step(gradient, batch, info, count):
            w = {"w": start + count}
            gradient = jax.lax.cond(
                count % 3 == 0, lambda: gradient.recenter(loader, w), lambda: gradient
            )
            return gradient, (gradient.center["w"], gradient(gradient.center, (batch, info))["w"])

        functions = (lambda p: logprior(p["w"]), lambda p, row: loglikelihood(p["w"], row))
        gradient = ControlVariates(*functions, loader, {"w": jnp.zeros(2)})
        return loader.scan(step, state, gradient, jnp.arange(8))[2]

    starts = np.stack([POINT, -POINT])
    run = jax.jit(jax.vmap(chain, (None, 0, 0)))
    centers, gradients = run(loader, loader.init_state(0, chains=2), starts)
    assert_allclose(centers, starts[:, None] + np.array([0, 0, 0, 3, 3, 3, 6, 6])[:, None])
    assert_allclose(gradients, exact_gradient(np.asarray(centers)), rtol=1e-4)


def test_chains_share_one_pass_over_the_source():
    reads = []

    class Counted:
        spec = jax.ShapeDtypeStruct((), np.float32)

        def __len__(self):
            return 50

        def read(self, indices):
            reads.extend(indices)
            return Y[indices]

    with jsd.HostLoader(Counted(), batch_size=5, cached_batches=2, prefetch=0) as loader:
        reads.clear()
        center = functools.partial(ControlVariates, jnp.negative, lambda t, y: t * t * y, loader)
        jax.block_until_ready(jax.vmap(center)(jnp.arange(3.0)))
    assert sorted(reads) == list(range(50))


def test_neither_the_estimator_nor_its_program_holds_the_rows():
    x = np.random.default_rng(1).normal(size=(100_000, 2))
    loader = jsd.DeviceLoader({"x": x, "y": x[:, 0]}, batch_size=1000)
    gradient = ControlVariates(logprior, loglikelihood, loader, POINT)
    assert [leaf.shape for leaf in jax.tree.leaves(gradient)] == [(2,), (2,)]
    program = jax.jit(ControlVariates.recenter).lower(gradient, loader, POINT)
    assert len(program.as_text()) < 100_000


def sgld(gradient, logdensity):
    sampler = blackjax.sgld(gradient)
    return sampler.init(MEAN), functools.partial(sampler.step, step_size=1e-3)


def sghmc(gradient, logdensity):
    sampler = blackjax.sghmc(gradient, num_integration_steps=10)
    return sampler.init(MEAN), functools.partial(sampler.step, step_size=4e-3)


def sgnht(gradient, logdensity):
    sampler = blackjax.sgnht(gradient, alpha=5.0)
    return sampler.init(MEAN, jax.random.key(2)), functools.partial(sampler.step, step_size=5e-3)


def csgld(gradient, logdensity):
    # With zeta=0 the chain follows the posterior itself, not a flattened one.
    sampler = blackjax.csgld(logdensity, gradient, zeta=0, num_partitions=8, energy_gap=20)
    step = functools.partial(sampler.step, step_size_diff=1e-3, step_size_stoch=1e-2)
    return sampler.init(MEAN), step


@pytest.mark.parametrize("centered", [False, True], ids=["plain", "control_variates"])
@pytest.mark.parametrize("sampler", [sgld, sghmc, sgnht, csgld])
def test_blackjax_samples_the_posterior(sampler, centered):
    # These batches over-represent large y, so only correct weights give the right posterior.
    loader = jsd.DeviceLoader(DATA, batch_size=32, order=jsd.Stratified(Y > 2, shares=[1, 1]))
    gradient = grad_estimator(logprior, loglikelihood)
    if centered:
        gradient = ControlVariates(logprior, loglikelihood, loader, MEAN + 0.1)
    start, kernel = sampler(gradient, logdensity_estimator(logprior, loglikelihood))

    def step(state, batch, info, key):
        state = kernel(key, state, (batch, info))
        return state, getattr(state, "position", state)

    keys = jax.random.split(jax.random.key(1), 20_000)
    _, end, samples = loader.scan(step, loader.init_state(0), start, keys)
    whitened = (np.asarray(samples[1000:]) - MEAN) @ np.linalg.cholesky(PRECISION)
    assert_allclose(whitened.mean(0), 0, atol=0.15)
    assert_allclose(whitened.std(0), 1, atol=0.12)
    if sampler is csgld:
        energy = np.sum((Y - X @ MEAN) ** 2) / 2 + 2 * MEAN @ MEAN
        assert end.energy_pdf.argmax() == energy // 20 + 1


def squares(mean, y):
    return -((y - mean) ** 2) / 2


@pytest.mark.parametrize("order", [jsd.Weighted(np.arange(50)), jsd.Sequential("drop")])
def test_control_variates_refuse_an_order_that_leaves_out_rows(make_loader, order):
    partial = make_loader(Y, 4, order=order)
    with pytest.raises(ValueError, match="never draws some rows"):
        ControlVariates(jnp.negative, squares, partial, 0.0)
    gradient = ControlVariates(jnp.negative, squares, make_loader(Y, 4), 0.0)
    with pytest.raises(ValueError, match="never draws some rows"):
        gradient(1.0, partial.get_batch(partial.init_state(0), True)[1])


def test_control_variates_know_their_rows_in_any_loader(make_loader):
    gradient = ControlVariates(jnp.negative, squares, jsd.HostLoader(Y, 25), 0.0)

    def estimates(data):
        loader = make_loader(data, 5)
        step = lambda _, batch, info, x: (None, gradient(1.0, (batch, info)))  # noqa: E731
        return loader.scan(step, loader.init_state(0), None, steps=2)[2]

    same = jsd.from_arrays(Y / 2).map(lambda y: 2 * y)
    np.testing.assert_allclose(estimates(same), np.sum(Y - 1) - 1, rtol=1e-5)
    for other in (np.where(np.arange(50) == 7, 0, Y), jsd.from_arrays(Y).map(jnp.sin)):
        with pytest.raises(ValueError, match=r"another dataset.*other values"):
            estimates(other)


def test_control_variates_refuse_changed_weights(make_loader):
    loader = make_loader(Y, 5)
    gradient = ControlVariates(jnp.negative, squares, loader, 0.0)

    def estimate(state, factor):
        _, (batch, info) = loader.get_batch(state, True)
        return gradient(1.0, (batch, info._replace(weight=info.weight * factor)))

    with pytest.raises(ValueError, match="weight was changed"):
        estimate(loader.init_state(0), 0.5)
    found = [jax.jit(estimate)(loader.init_state(0), factor) for factor in (0.5, 1.0)]
    assert np.isnan(found).tolist() == [True, False]
