import itertools
import pickle
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sgmc_data as jsd
from tests.support import assert_same, draw, run_batches

X = np.arange(10, dtype=np.uint8)
DATA = jsd.from_arrays(X)


def bits(key, row):
    return jax.random.bits(key)


def host_bits(generator, row):
    return generator.integers(2**31)


def test_maps_commute_with_views_and_follow_host_maps(make_loader):
    data = DATA.map_host(lambda x: {"a": [x, x + 1]}).map(lambda r: r["a"] * 2.0).skip(2)
    data = data.map(jnp.sum).windows(2)
    expected = np.stack([4.0 * X[2:-1] + 2, 4.0 * X[3:] + 2], axis=1)
    loader = make_loader(data, 3)
    batches, info = draw(loader, 4)
    assert_same(batches, expected[info.index])
    assert_same(data.read([6, 0, 3]), expected[[6, 0, 3]])
    assert_same(loader.map_all(lambda row: row), expected)
    assert loader.sum_all(jnp.sum) == expected.sum()
    assert loader.spec == jax.ShapeDtypeStruct((3, 2), np.float32)


def test_zip_and_concatenate_keep_each_branchs_own_maps(make_loader):
    plain, negative = DATA.astype(np.float32), DATA.map(lambda x: -1.0 * x)
    batches, info = draw(make_loader(jsd.zip(DATA, negative), 4), 3)
    assert_same(batches, (info.index, -info.index))
    batches, info = draw(make_loader(jsd.concatenate([negative.take(3), plain]), 4), 4)
    assert_same(batches, np.array([0, -1, -2, *range(10)])[info.index])


def test_rows_cross_in_their_stored_type_and_widen_on_the_device():
    loader = jsd.HostLoader(DATA.astype(np.float32), 2)
    state, batch = loader.get_batch(loader.init_state(0))
    assert (state.cache.block.rows.dtype, batch.dtype) == (np.uint8, np.float32)


def test_astype_narrows_with_a_check_and_names_fields(make_loader):
    data = jsd.from_arrays({"id": np.array([1, 5_000_000_000]), "x": np.array([0.5, 300.0])})
    rows = data.astype({"id": np.float32}).read([0, 1])
    assert (rows["id"].dtype, rows["id"][1]) == (np.float32, 5e9)
    for dtypes, message in (
        ({"id": "f4", "x": "u1"}, "'x' holds 0.5"),
        ("f2", "'id' holds 5000000000"),
    ):
        with pytest.raises(ValueError, match=message):
            make_loader(data.astype(dtypes), 1)
    with pytest.raises(ValueError, match="does not match the fields"):
        data.astype({"y": np.float32})
    assert DATA.astype(np.float32).map_host(lambda x: x / 2).read([1]) == 0.5


def test_astype_checks_every_field_that_no_map_has_touched():
    wide, labels = DATA.astype(np.float32), jsd.from_arrays(np.arange(10) * 100)
    for data, dtypes in (
        (jsd.zip(wide, labels).windows(1), (None, "u1")),
        (jsd.zip(DATA.map(jnp.abs), labels).take(9), (None, "u1")),
        (jsd.concatenate([labels.astype("f4"), wide]), "u1"),
    ):
        with pytest.raises(ValueError, match="holds 300"):
            data.astype(dtypes).read([3])
    assert wide.windows(2).map_host(np.mean).read([0]) == 0.5


def test_concatenate_takes_datasets_that_agree_on_the_device():
    data = jsd.from_arrays(np.ones(2))
    assert jsd.concatenate([data, data.map(jnp.negative)]).read([0, 2]).tolist() == [1, -1]
    assert jsd.concatenate([DATA.astype("f8"), data]).read([9, 10]).tolist() == [9, 1]


def test_a_python_loop_maps_under_the_settings_of_its_own_thread():
    loader = jsd.HostLoader(
        DATA.random_map(lambda k, _: jax.random.bits(k, (3,))), 1, cached_batches=1
    )
    with jax.threefry_partitionable(False):
        assert_same(np.stack(list(loader.iterate(0))), draw(loader, 10)[0])


def test_random_maps_agree_between_loaders_and_loops_and_resume():
    data = DATA.random_map(bits)
    device, host = jsd.DeviceLoader(data, 3), jsd.HostLoader(data, 3, cached_batches=4)
    expected = draw(device, 14)[0]
    assert len(np.unique(expected)) == expected.size
    assert not np.isin(draw(device, 14, seed=1)[0], expected).any()
    for loader in (device, host):
        scanned = loader.scan(lambda c, x, *_: (c, x), loader.init_state(0), 0, steps=14)[2]
        assert_same(scanned, expected)
        assert_same(np.stack(list(loader.iterate(0))), expected[:4])
        for step in range(13):
            saved = device.save_state(device.seek(device.init_state(0), step))
            assert_same(loader.get_batch(loader.load_state(saved))[1], expected[step])
    assert_same(draw(jsd.DeviceLoader(data, 6), 7)[0].ravel(), expected.ravel())


def test_random_host_maps_depend_on_the_position_and_not_on_the_block():
    data = DATA.random_map_host(host_bits)
    loaders = [jsd.HostLoader(data, 3, cached_batches=n, num_workers=2) for n in (1, 5)]
    expected = draw(loaders[0], 9)[0]
    assert len(np.unique(expected)) == expected.size
    assert_same(draw(loaders[1], 9)[0], expected)
    chains = jax.vmap(lambda seed: run_batches(loaders[1], loaders[1].init_state(seed), 9)[1][0])
    assert_same(chains(jnp.array([1, 0]))[1], expected)


@pytest.mark.parametrize(
    "noisy", [DATA.random_map(bits), DATA.random_map_host(host_bits)], ids=repr
)
def test_repeated_rows_branches_and_window_elements_get_their_own_keys(noisy):
    repeated = jsd.concatenate([noisy.select([0] * 4)] * 2).windows(3)
    loader = jsd.HostLoader(
        jsd.zip(repeated, repeated), 8, order=jsd.Replacement(), cached_batches=2
    )
    values = np.array(draw(loader, 2)[0])
    assert len(np.unique(values)) == values.size


def test_successive_random_maps_differ_and_plain_maps_do_not_move_their_keys():
    first = draw(jsd.DeviceLoader(DATA.random_map(bits), 5), 1)[0]
    assert_same(draw(jsd.DeviceLoader(DATA.map(jnp.abs).random_map(bits), 5), 1)[0], first)
    assert (draw(jsd.DeviceLoader(DATA.random_map(bits).random_map(bits), 5), 1)[0] != first).all()


@pytest.mark.parametrize(
    "noisy", [DATA.random_map(bits), DATA.random_map_host(host_bits)], ids=repr
)
def test_work_outside_a_chain_refuses_random_maps(noisy):
    loader, data = jsd.HostLoader(noisy, 2), jsd.zip(DATA, noisy).take(4)
    for work in (
        lambda: data.read([0]),
        data.cache,
        lambda: data.filter(bool),
        lambda: loader.map_all(abs),
        lambda: loader.sum_all(abs),
    ):
        with pytest.raises(ValueError, match="random map"):
            work()


def test_what_would_run_jax_in_a_callback_is_refused():
    with pytest.raises(ValueError, match=r"cache\(\) between"):
        DATA.map(jnp.abs).take(3).map_host(abs)
    assert DATA.map(jnp.square).cache().map_host(lambda x: x + 1).read([3]) == 10
    with pytest.raises(TypeError, match="is a JAX array"):
        DATA.map_host(jnp.abs)
    with pytest.raises(ValueError, match="Use a HostLoader"):
        jsd.DeviceLoader(DATA.random_map_host(host_bits), 2)


def test_a_host_map_may_reuse_its_buffer():
    buffer = np.zeros(1)
    assert DATA.map_host(lambda x: np.add(x, 0, out=buffer)).read([1, 2]).tolist() == [[1], [2]]


def test_a_faulty_host_map_names_the_row():
    with pytest.raises(ValueError, match=r"float64\[4\] for row 3, but float64\[1\] for row 0"):
        DATA.map_host(lambda x: np.zeros(x + 1)).read([0, 3])
    with pytest.raises(ZeroDivisionError, match="on row 5"):
        DATA.map_host(lambda x: 1 / (int(x) - 5)).read([4, 5])
    with pytest.raises(ValueError, match=r"holds 0\.5"):
        DATA.map_host(lambda x: x / 2 if x else 0).read([1])


def test_equal_pipelines_compile_once_and_can_be_pickled():
    traces = []

    @jax.jit
    def first(loader):
        traces.append(1)
        return loader.get_batch(loader.init_state(0))[1]

    def pipeline(seed):
        return DATA.shuffle(seed).astype(np.float32).random_map(bits)

    expected = first(jsd.DeviceLoader(pipeline(0), 2))
    assert_same(first(jsd.DeviceLoader(pickle.loads(pickle.dumps(pipeline(1))), 2)), expected)
    assert len(traces) == 1


def test_long_chains_of_maps_do_not_nest():
    data = jsd.from_arrays(np.arange(1000, dtype=np.int32))
    for _ in range(400):
        data = data.map_host(lambda x: x + 1).astype(np.int16).skip(1)
    for _ in range(300):
        data = data.map(lambda x: x + 1)
    assert data.read([0, 599]).tolist() == [1100, 1699]


def test_an_error_names_the_row_as_its_map_got_it():
    data = jsd.from_arrays(np.arange(9)).map_host(lambda x: 1 / (int(x) - 5)).skip(4).map_host(abs)
    with pytest.raises(ZeroDivisionError, match="on row 5"):
        data.read([1])


RNG = np.random.default_rng(0)


class Jitter:
    def __init__(self):
        self.state = {"generator": np.random.RandomState(0)}

    def __call__(self, x):
        return x if self.state["generator"].rand() < 2 else -x


@pytest.mark.parametrize(
    "noisy",
    [
        lambda x: x + RNG.normal(),
        lambda x: x + np.random.default_rng().normal(),
        lambda x: x if np.random.rand() < 2 else -x,  # noqa: NPY002
        lambda x: x + random.random(),
        jax.jit(lambda x: x + RNG.normal()),
        lambda x, count=itertools.count(): x + next(count),  # noqa: B008
        Jitter(),
    ],
)
def test_a_map_that_draws_in_python_is_refused(noisy):
    data = jsd.from_arrays(np.zeros(3, np.float32))
    with pytest.raises(ValueError, match=r"all rows would get the same number\. Use random_map"):
        data.map(noisy)
    with pytest.raises(ValueError, match="draws a random number in Python"):
        data.astype(np.float16).random_map(lambda key, x: noisy(x))
