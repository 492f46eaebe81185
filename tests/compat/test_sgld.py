"""A sampler that knows only the names of `jax_sgmc.data`."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jax_sgmc_data import compat as data
from jax_sgmc_data.compat.numpy_loader import NumpyDataLoader

STEP_SIZE, HALF = 2e-4, 40_003


@pytest.mark.filterwarnings("ignore:Cached batches")
def test_sgld_with_a_checkpoint_halfway_matches_the_posterior():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((250, 2)) @ np.array([[1.0, 0.5], [0.0, 1.0]])
    y = x @ np.array([1.0, -2.0]) + rng.standard_normal(250)
    covariance = np.linalg.inv(x.T @ x + np.eye(2))
    mean = covariance @ x.T @ y

    def log_posterior(w, batch, info):
        squares = jnp.where(info.mask, (batch["y"] - batch["x"] @ w) ** 2, 0)
        return -0.5 * (w @ w + info.observation_count / info.mask.sum() * squares.sum())

    def start():
        loader = NumpyDataLoader(x=x, y=y)
        init_fn, batch_fn, _ = data.random_reference_data(loader, 500, 62)

        def step(carry, noise):
            state, (batch, info) = batch_fn(carry[0], information=True)
            drift = STEP_SIZE * jax.grad(log_posterior)(carry[1], batch, info)
            w = carry[1] + drift + np.sqrt(2 * STEP_SIZE) * noise
            return (state, w), w

        return loader, init_fn(shuffle=True), step

    noise = rng.standard_normal((2, HALF, 2), np.float32)
    loader, state, step = start()
    (state, w), first = jax.lax.scan(step, (state, jnp.zeros(2)), noise[0])
    saved = json.dumps(loader.save_state(state))
    _, uninterrupted = jax.lax.scan(step, (state, w), noise[1, :100])
    loader, state, step = start()
    _, second = jax.lax.scan(step, (loader.load_state(state, json.loads(saved)), w), noise[1])

    assert_array_equal(second[:100], uninterrupted)
    white = (np.concatenate([first[1000:], second]) - mean) @ np.linalg.cholesky(
        np.linalg.inv(covariance)
    )
    assert_allclose(white.mean(axis=0), 0, atol=0.1)
    assert_allclose(np.cov(white.T), np.eye(2), atol=0.12)
