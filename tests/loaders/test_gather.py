"""Batches beside the chain: several at once, rows by their numbers, and keys in full passes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sgmc_data as jsd
from tests.support import Counting, assert_same, run_batches

X = np.arange(46, dtype=np.float32).reshape(23, 2)


def two_devices(kind):
    mesh = jax.make_mesh((2,), ("data",), (getattr(jax.sharding.AxisType, kind),))
    return {"sharding": jax.NamedSharding(mesh, jax.P("data"))}


@pytest.fixture(params=[None, "Auto", "Explicit"])
def options(request):
    return two_devices(request.param) if request.param else {}


def test_count_gives_the_batches_of_as_many_calls(make_loader, options):
    data = jsd.from_arrays(X).random_map(lambda key, x: x + jax.random.randint(key, (), 0, 99))
    loader = make_loader(data, 4, order=jsd.Shuffle("pad"), **options)
    state, _ = loader.get_batch(loader.init_state(3), information=True)
    after, expected = run_batches(loader, state, 9)
    end, found = loader.get_batch(state, information=True, count=9)
    assert_same(found, expected)
    assert_same(run_batches(loader, end, 2)[1], run_batches(loader, after, 2)[1])


def test_count_works_for_chains_in_a_loop(make_loader):
    loader = make_loader(X, 4)
    states = loader.init_state(0, chains=3)

    def chain(state):
        return jax.lax.scan(lambda s, _: loader.get_batch(s, count=2), state, length=4)[1]

    expected = jax.vmap(lambda state: run_batches(loader, state, 8)[1][0])(states)
    assert_same(jax.vmap(chain)(states), expected.reshape(3, 4, 2, 4, 2))


def test_a_count_is_checked():
    loader = jsd.HostLoader(X, 4, memory_limit=10_000)
    with pytest.raises(ValueError, match="count must be at least 1"):
        loader.get_batch(loader.init_state(0), count=0)
    with pytest.raises(ValueError, match="a smaller count"):
        loader.get_batch(loader.init_state(0), count=1000)


def test_gather_gives_the_mapped_rows_of_a_view(make_loader, options):
    loader = make_loader(jsd.from_arrays(X).skip(3).map(lambda x: {"y": -x}), 4, **options)
    for indices in ([5, 0, 5], [[1, 2], [19, 0]], 7, np.zeros(0, int)):
        expected = {"y": -X[3:][np.array(indices)]}
        assert_same(loader.gather(indices), expected)
        assert_same(jax.jit(loader.gather)(jnp.array(indices)), expected)


def test_gather_of_windows_works_with_x64_and_strict_promotion(make_loader):
    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"):
        loader = make_loader(jsd.from_arrays(X).windows(3, stride=2), 4)
        for gather in (loader.gather, jax.jit(loader.gather)):
            assert_same(gather(jnp.array([4, 0])), np.stack([X[8:11], X[:3]]))


def test_an_index_out_of_range_is_refused_if_known_and_otherwise_clamped(make_loader):
    loader = make_loader(X, 4)
    with pytest.raises(IndexError, match="no row 23 in a dataset of 23"):
        jax.jit(lambda: loader.gather([0, 23]))()
    with pytest.raises(TypeError, match="row numbers"):
        loader.gather([True, False])
    assert_same(jax.jit(loader.gather)(jnp.array([-1, 99])), X[[0, 22]])
    assert_same(jax.jit(loader.gather)(jnp.uint32([2**32 - 1])), X[[22]])


def test_gather_is_differentiable_around(make_loader):
    loader = make_loader(X, 4)
    slope = jax.jit(jax.grad(lambda t, rows: jnp.sum(t * loader.gather(rows))))
    assert slope(1.0, jnp.array([1, 2])) == X[1:3].sum()


@pytest.mark.parametrize("shape", [(30_001,), (9, 4001)])
def test_no_callback_gets_indices_enough_to_deadlock(shape):
    source = Counting(50_000)
    loader = jsd.HostLoader(source, 4)
    indices = np.random.default_rng(0).integers(50_000, size=shape)
    gather = jax.vmap(loader.gather) if len(shape) > 1 else loader.gather
    assert_same(jax.jit(gather)(indices), indices)
    assert max(map(len, source.reads)) * 8 < 100_000


def test_gather_refuses_what_it_cannot_do(make_loader):
    with pytest.raises(ValueError, match="gather cannot use a dataset with a random map"):
        make_loader(jsd.from_arrays(X).random_map(lambda key, x: x), 4).gather([0])


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_rows_that_are_split_among_devices_can_be_gathered(kind):
    rows, indices = {"x": X, "odd": np.arange(23) % 2 == 1}, np.array([[22, 0], [12, 11]])
    found = jsd.DeviceLoader(rows, 4, split_rows=True, **two_devices(kind)).gather(indices)
    for name, values in rows.items():
        np.testing.assert_array_equal(found[name], values[indices])


@pytest.mark.parametrize("batch_size", [2, 10])
def test_each_row_of_a_full_pass_has_its_own_key(make_loader, options, batch_size):
    key = jax.random.key(5)
    noise = jax.vmap(lambda n: jax.random.normal(jax.random.fold_in(key, n)))(np.arange(23))

    def noisy(key, x, scale):
        return x[0] + scale * jax.random.normal(key)

    loader = make_loader(X, batch_size, **options)
    expected = X[:, 0] + 2 * noise
    np.testing.assert_allclose(loader.map_all(noisy, 2.0, key=key), expected, atol=1e-5)
    total = jax.jit(lambda key: loader.sum_all(noisy, 2.0, key=key))
    np.testing.assert_allclose(total(jax.random.PRNGKey(5)), expected.sum(), rtol=1e-6)
