"""Both loaders under JAX's transformations, against a plain scan on the device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_sgmc_data as jsd
from jax_sgmc_data.bridge import callback
from tests.support import assert_same, draw, run_batches

X = np.arange(11, dtype=np.float32)


@functools.cache
def expected(seed=0):
    return draw(jsd.DeviceLoader(X, 2), 8, seed)[0]


@pytest.fixture(params=["device", "host", "host with pure_callback"])
def make_loader(request, monkeypatch):
    if request.param.endswith("pure_callback"):
        monkeypatch.setattr(callback, "buffer_callback", None)
    if request.param == "device":
        return jsd.DeviceLoader
    return functools.partial(jsd.HostLoader, cached_batches=3)


@pytest.mark.parametrize("cached_batches", [1, 5, 100, None])
def test_the_block_size_changes_nothing(cached_batches):
    assert_same(draw(jsd.HostLoader(X, 2, cached_batches=cached_batches), 8)[0], expected())


def test_fori_loop_with_the_loader_as_an_argument(make_loader):
    @jax.jit
    def run(loader, steps):
        def step(i, carry):
            state, batch = loader.get_batch(carry[0])
            return state, carry[1].at[i].set(batch)

        return lax.fori_loop(0, steps, step, (loader.init_state(0), jnp.zeros((8, 2))))[1]

    assert_same(run(make_loader(X, 2), 8), expected())


def test_while_loops_of_different_lengths_under_vmap(make_loader):
    loader = make_loader(X, 2)

    def last_batch(seed, steps):
        start = (0, loader.init_state(seed), jnp.zeros(2))
        return lax.while_loop(
            lambda c: c[0] < steps, lambda c: (c[0] + 1, *loader.get_batch(c[1])), start
        )[2]

    batches = jax.vmap(last_batch)(jnp.arange(3), jnp.array([3, 8, 1]))
    assert_same(batches, np.stack([expected(0)[2], expected(1)[7], expected(2)[0]]))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["grad", "remat"])
def test_gradient_through_a_loop(make_loader, wrap):
    loader = make_loader(X, 2)

    def loss(weights):
        def step(state, weight):
            state, batch = loader.get_batch(state)
            return state, jnp.sum(weight**2 * batch) / 2

        return lax.scan(wrap(step), loader.init_state(0), weights)[1].sum()

    assert_same(jax.grad(loss)(jnp.ones((8, 2))), expected())


def test_nested_vmap_with_chains_out_of_step(make_loader):
    loader = make_loader(X, 2)

    def chain(seed, skip):
        state, _ = loader.get_batch(loader.init_state(seed))
        state = lax.cond(skip, lambda s: loader.get_batch(s)[0], lambda s: s, state)
        return run_batches(loader, state, 6)[1][0]

    run = jax.vmap(jax.vmap(chain, (None, 0)), (0, None))
    batches = run(jnp.arange(3), jnp.array([False, True]))
    assert_same(batches, np.array([[expected(s)[1:7], expected(s)[2:8]] for s in range(3)]))


def test_x64_keeps_wide_values_and_the_same_rows(make_loader):
    data = {
        "i": np.arange(11) + 5_000_000_000,
        "f": X.astype(float) + 1e-9,
        "c": X.astype(complex) * 1j / 3,
    }
    rows = expected().astype(int)
    with jax.enable_x64():
        loader = make_loader(data, 2)
        batches, info = draw(loader, 8)
    assert_same(batches, {name: field[rows] for name, field in data.items()})
    assert (info.weight.dtype, info.index.dtype) == (np.float64, np.int32)
    with pytest.raises(ValueError, match="built with jax_enable_x64 on"):
        loader.get_batch(loader.init_state(0))


def test_every_kind_of_type_crosses_unchanged(make_loader):
    types = [bool, np.uint8, np.float16, jnp.bfloat16, jnp.float8_e4m3fn, np.complex64, jnp.int4]
    data = [(np.arange(11) % 7 - 3).astype(dtype) for dtype in types] + [np.zeros((11, 0), "f4")]
    batches, info = draw(make_loader(data, 2), 4)
    for batch, field in zip(batches, data, strict=True):
        assert batch.dtype == field.dtype
        assert batch.tolist() == field[info.index].tolist()


def test_a_second_device_loader_of_equal_shapes_does_not_compile_again():
    traces = []

    @jax.jit
    def first_batch(loader):
        traces.append(1)
        return loader.get_batch(loader.init_state(0))[1]

    first_batch(jsd.DeviceLoader(X, 2))
    assert_same(first_batch(jsd.DeviceLoader(jsd.from_arrays(-X), 2)), -expected()[0])
    assert len(traces) == 1


def test_a_device_loader_needs_no_callback_and_a_tiny_state():
    loader = jsd.DeviceLoader(X, 2)
    state = loader.init_state(0)
    assert "callback" not in jax.jit(loader.get_batch).lower(state).as_text()
    assert sum(x.nbytes for x in jax.tree.leaves(state)) <= 32


def test_a_device_loader_can_be_built_from_traced_rows():
    def total(x):
        loader = jsd.DeviceLoader(x, 2)
        return loader.get_batch(loader.init_state(0))[1].sum()

    assert_same(jax.jit(jax.grad(total))(X), np.isin(X, expected()[0]))


@pytest.mark.parametrize("kind", [jsd.DeviceLoader, jsd.HostLoader])
def test_a_map_that_xla_would_miscompile_is_right(kind):
    """By default, jaxlib 0.10.2 gets the last of these sums wrong."""
    x = np.random.default_rng(0).normal(size=(2**15 + 1, 3)).astype(np.float32)
    turn = x[:3].copy()
    data = jsd.from_arrays(x).map(lambda row: jnp.sum((turn @ row) ** 2))
    loader, rows = kind(data, len(x), order=jsd.Sequential()), np.arange(len(x))
    for found in (
        data.read(rows),
        loader.gather(rows),
        loader.get_batch(loader.init_state(0))[1],
        *loader.iterate(0),
        loader.map_all(lambda row: row),
    ):
        np.testing.assert_allclose(found, np.square(x @ turn.T).sum(1), rtol=1e-4)
