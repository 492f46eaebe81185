"""The gather from a table that is too large for a CPU's caches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sgmc_data as jsd
from jax_sgmc_data.loaders import device_rows


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, bool, np.complex64, jnp.bfloat16])
@pytest.mark.parametrize("count", [None, 2])
def test_touching_rows_first_gives_the_same_rows(monkeypatch, dtype, count):
    touched = []
    touch = device_rows._touch_and_gather
    monkeypatch.setattr(device_rows, "_LARGE_TABLE_BYTES", 0)
    monkeypatch.setattr(device_rows, "_touch_and_gather", lambda *x: touched.append(1) or touch(*x))
    values = np.random.default_rng(0).choice([0, 1, 2, 3], (1003, 41), p=[0.1, 0.3, 0.3, 0.3])
    values = values.astype(dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        values[::3, 0], values[::5, -1] = np.nan, np.inf
    loader = jsd.DeviceLoader(values, 256)
    get_batch = jax.vmap(lambda state: loader.get_batch(state, True, count=count)[1])
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        batch, info = get_batch(loader.init_state(0, chains=2))
    assert touched
    assert np.asarray(batch).tobytes() == values[np.asarray(info.index)].tobytes()
