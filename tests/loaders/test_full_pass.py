import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sgmc_data as jsd
from tests.support import assert_same

X = np.arange(1, 24, dtype=np.float32)


@pytest.mark.parametrize("batch_size", [1, 5, 40])
def test_every_row_counts_once_whatever_the_order(make_loader, batch_size):
    loader = make_loader({"x": X}, batch_size, order=jsd.Replacement())

    def fn(row, a):
        return {"vector": row["x"] * a, "odd": row["x"] % 2 == 1}

    a = np.array([1, 2], np.float32)
    assert_same(loader.map_all(fn, a), {"vector": X[:, None] * a, "odd": X % 2 == 1})
    assert_same(loader.sum_all(fn, a), {"vector": 276 * a, "odd": 12})


def test_full_passes_compose_with_jit_vmap_and_grad(make_loader):
    loader = make_loader(X, 5)

    def fn(x, t):
        return t**2 * jnp.log(x)

    slopes = 2 * np.array([1.0, 3.0]) * np.log(X).sum()
    for total in (lambda t: loader.sum_all(fn, t), lambda t: loader.map_all(fn, t).sum()):
        gradient = jax.jit(jax.vmap(jax.grad(total)))(jnp.array([1.0, 3.0]))
        np.testing.assert_allclose(gradient, slopes, rtol=1e-5)


def test_the_sum_is_compensated(make_loader):
    values = np.array([1e8, *[1.0] * 1001, -1e8], np.float32)
    assert np.cumsum(values)[-1] == 0
    assert make_loader(values, 7).sum_all(jnp.positive) == math.fsum(values) == 1001


def test_narrow_and_infinite_terms_sum_as_expected():
    loader = jsd.DeviceLoader(np.full(1000, 200, np.uint8), 7)
    total = loader.sum_all(lambda x: (x, x.astype(jnp.float16), jnp.log(x * 0.0)))
    assert_same(total, (200_000, 200_000, -np.inf))


@pytest.mark.parametrize("loader_type", [jsd.DeviceLoader, jsd.HostLoader])
def test_the_gradient_needs_the_memory_of_a_block_not_of_the_data(loader_type):
    def temporary_bytes(rows):
        loader = loader_type(np.broadcast_to(np.float32(1), (rows, 64)), 64)
        gradient = jax.grad(lambda w, loader: loader.sum_all(lambda x, w: jnp.sin(x * w).sum(), w))
        compiled = jax.jit(gradient).lower(jnp.ones(64), loader).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(400_000) < 1.5 * temporary_bytes(40_000)
