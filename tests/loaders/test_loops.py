import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sgmc_data as jsd
from tests.support import assert_same, draw

X = np.arange(10, dtype=np.float32)


def add_up(total, batch, info, x):
    total = total + batch.sum() * (1 if x is None else x)
    return total, {"total": total}


@pytest.mark.parametrize(("steps", "thin"), [(0, 1), (11, 1), (11, 4), (2, 3), (263, 263)])
def test_scan_matches_a_numpy_loop(make_loader, steps, thin):
    loader = make_loader(X, 3, order=jsd.Sequential("carry"))
    xs = np.arange(steps, dtype=np.float32) % 5
    totals = np.cumsum((np.arange(3 * steps) % 10).reshape(steps, 3).sum(axis=1) * xs)
    state, total, outputs = loader.scan(add_up, loader.init_state(0), 0, xs, thin=thin)
    assert_same(outputs, {"total": totals[thin - 1 :: thin]})
    assert total == totals[-1:].sum()
    assert loader.position(state) == divmod(3 * steps, 10)


def test_scan_and_get_batch_continue_each_other_under_vmap(make_loader):
    loader = make_loader(X, 3)

    def chain(seed):
        state, first = loader.get_batch(loader.init_state(seed))
        state, _, middle = loader.scan(lambda c, x, *_: (c, x), state, None, steps=4)
        return jnp.concatenate([first[None], middle, loader.get_batch(state)[1][None]])

    assert_same(jax.vmap(chain)(jnp.arange(2))[1], draw(loader, 6, seed=1)[0])


def test_scan_is_differentiable(make_loader):
    loader = make_loader(X, 2, order=jsd.Sequential())

    def kept(xs):
        return loader.scan(add_up, loader.init_state(0), 0.0, xs, thin=2)[2]["total"].sum()

    assert jax.grad(kept)(jnp.ones(5)).tolist() == [2, 10, 9, 13, 0]


def test_a_large_table_gives_the_rows_that_info_names():
    data = np.arange(200_000 * 54, dtype=np.int32).reshape(-1, 54)
    loader = jsd.DeviceLoader(data, 8)
    step = lambda _, batch, info, x: (None, (batch, info.index))  # noqa: E731
    batches, index = loader.scan(step, loader.init_state(0), None, steps=6)[2]
    assert_same(batches, data[np.asarray(index)])


def test_thinned_outputs_are_never_stored():
    loader = jsd.DeviceLoader(X, 2)

    def run(state):
        step = lambda c, batch, *_: (c + batch.sum(), c)  # noqa: E731
        return loader.scan(step, state, jnp.zeros(1000), steps=100_000, thin=50_000)

    memory = jax.jit(run).lower(loader.init_state(0)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 100_000


def test_a_second_scan_does_not_trace_again(make_loader):
    loader, traces = make_loader(X, 2), []

    def step(carry, *_):
        traces.append(1)
        return carry, None

    state = loader.scan(step, loader.init_state(0), jnp.zeros(()), steps=6)[0]
    loader.scan(step, state, jnp.zeros(()), steps=6)
    assert len(traces) == 1


def test_progress_shows_the_time_left_on_every_run(make_loader, capsys):
    loader = make_loader(X, 2)
    run = jax.vmap(lambda s: loader.scan(add_up, s, 0.0, steps=1001, progress=True)[1])
    for _ in range(2):
        assert run(loader.init_state(0, chains=2)).min() >= 9000
        jax.effects_barrier()
        assert re.search(r"1001/1001 \[\d\d:\d\d<00:00", capsys.readouterr().err)


def test_without_progress_there_is_no_callback():
    loader = jsd.DeviceLoader(X, 2)
    for progress in (False, True):
        run = jax.jit(lambda s, on=progress: loader.scan(add_up, s, 0.0, steps=9, progress=on))
        assert ("callback" in run.lower(loader.init_state(0)).as_text()) == progress


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "xs or steps"),
        ({"xs": np.zeros(3), "steps": 4}, "one entry a step"),
        ({"xs": 1.0}, "one entry a step"),
        ({"steps": 1e4}, "steps must be an int"),
        ({"steps": 3, "thin": 0}, "thin"),
    ],
)
def test_bad_arguments_of_scan_are_named(options, message):
    loader = jsd.DeviceLoader(X, 2)
    with pytest.raises((TypeError, ValueError), match=message):
        loader.scan(add_up, loader.init_state(0), 0.0, **options)
