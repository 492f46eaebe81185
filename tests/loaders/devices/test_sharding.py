"""`sharding=`: the same batches as on one device, split over a mesh."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sgmc_data as jsd
from tests.loaders.devices.meshes import (
    AUTO,
    EXPLICIT,
    MESHES,
    ORDERS,
    ROWS,
    Failing,
    assert_split,
    make_mesh,
    make_sharding,
    noisy_data,
    plain_data,
    unsharded,
)
from tests.support import Counting, assert_same, draw, run_batches, run_python

TWO_KINDS = pytest.mark.parametrize("mesh", ["4x2-auto", "2x4-explicit"])


def collect(carry, batch, info, x):
    return carry, (batch, info.mask, info.weight, info.index)


@pytest.mark.parametrize("order", ORDERS)
def test_every_order_and_random_map_gives_the_batches_of_one_device(make_loader, order):
    on_host, sharding = make_loader is not jsd.DeviceLoader, make_sharding("4x2-auto")
    split = make_loader(noisy_data(on_host), 12, order=ORDERS[order], sharding=sharding)
    assert_same(draw(split, 12), unsharded(order, 12, 12, on_host))


@pytest.mark.parametrize("mesh", MESHES)
def test_batch_mask_weight_and_index_arrive_split(make_loader, mesh):
    sharding, expected = make_sharding(mesh), unsharded("shuffle-pad", 8, 6)
    loader = make_loader(noisy_data(), 8, order=jsd.Shuffle("pad"), sharding=sharding)
    state, compiled = loader.init_state(0), jax.jit(lambda it, s: it.get_batch(s, True))
    for step in range(6):
        state, found = compiled(loader, state) if step % 2 else loader.get_batch(state, True)
        assert_split(found, sharding)
        assert_same(found, jax.tree.map(lambda x: x[step], expected))  # noqa: B023
    assert loader.position(state) == (1, 8)


def thinned_ascent(make_loader, sharding):
    gradient = jsd.estimators.grad_estimator(lambda t: -t @ t, lambda t, row: row["x"] @ t)

    def step(theta, batch, info, x):
        return theta + 1e-3 * gradient(theta, (batch, info)), batch

    loader = make_loader(plain_data(), 8, order=jsd.Sequential(), sharding=sharding)
    state = jax.jit(loader.init_state)(3)
    return loader.scan(step, loader.seek(state, 2), np.zeros(2, np.float32), steps=7, thin=2)


@pytest.fixture(scope="module")
def ascent_on_one_device():
    return thinned_ascent(jsd.DeviceLoader, None)


@TWO_KINDS
@pytest.mark.parametrize("context", [False, True])
def test_scan_thins_and_estimates_on_a_mesh(make_loader, mesh, context, ascent_on_one_device):
    (_, theta, batches), sharding = ascent_on_one_device, make_sharding(mesh)
    with jax.set_mesh(sharding.mesh if context else None):
        _, found, found_batches = thinned_ascent(make_loader, sharding)
    np.testing.assert_allclose(found, theta, rtol=1e-5)
    assert_same(found_batches, batches)


@TWO_KINDS
def test_chains_under_vmap_each_get_split_batches(make_loader, mesh):
    def run(sharding):
        loader = make_loader(np.arange(ROWS), 8, sharding=sharding)
        states = loader.seek(loader.init_state(0, chains=3), [0, 1, 5])
        return jax.vmap(lambda state: run_batches(loader, state, 7)[1])(states)

    assert_same(run(make_sharding(mesh)), run(None))


@TWO_KINDS
@pytest.mark.parametrize("given_to", ["loader", "iterate"])
def test_iterate_splits_batches_and_resumes(make_loader, mesh, given_to):
    sharding, data = make_sharding(mesh), noisy_data()
    loader = make_loader(data, 8, sharding=sharding if given_to == "loader" else None)
    whole = jsd.DeviceLoader(data, 8)
    with loader.iterate(0, information=True, sharding=sharding) as epochs:
        found = [*epochs, *epochs]
    assert_split(found, sharding)
    assert_same(jax.tree.map(lambda *x: np.stack(x), *found), unsharded("shuffle", 8, 10))
    assert loader.save_state(epochs.state) == whole.save_state(whole.seek(whole.init_state(0), 10))


@TWO_KINDS
@pytest.mark.parametrize(("rows", "last_is_split"), [(12, True), (10, False)])
def test_iterate_cuts_the_padding_of_a_split_batch(mesh, rows, last_is_split):
    sharding = make_sharding(mesh)
    first, last = jsd.from_arrays(np.arange(rows)).batch(8, sharding=sharding)
    assert [*first.tolist(), *last.tolist()] == list(range(rows))
    assert_split(first, sharding)
    assert last.sharding.is_fully_replicated != last_is_split


@pytest.mark.parametrize("mesh", ["4x2-auto", "2x4-explicit", "2x2-mixed"])
def test_full_passes_are_exact_when_nothing_divides(make_loader, mesh):
    x = np.random.default_rng(0).normal(size=(ROWS, 2)).astype(np.float32)
    data, theta = jsd.from_arrays(x).map(jnp.abs), np.array([2.0, 4.0], np.float32)
    loader = make_loader(data, 8, sharding=make_sharding(mesh))
    np.testing.assert_array_equal(loader.map_all(jnp.multiply, theta), np.abs(x) * theta)
    whole = jsd.DeviceLoader(data, 8).sum_all(jnp.multiply, theta)
    np.testing.assert_array_equal(loader.sum_all(jnp.multiply, theta), whole)
    with jax.set_mesh(make_sharding(mesh).mesh):
        gradient = jax.grad(lambda t: loader.sum_all(jnp.dot, t))(theta)
    np.testing.assert_allclose(gradient, np.abs(x).sum(0), rtol=1e-5)


def test_a_checkpoint_moves_between_device_counts(make_loader):
    def loader(count):
        sharding = jax.NamedSharding(make_mesh(data=(count, AUTO)), jax.P("data"))
        return make_loader(np.arange(ROWS), 8, sharding=sharding)

    saved = loader(2).save_state(run_batches(two := loader(2), two.init_state(0), 3)[0])
    four = loader(4)
    batches = run_batches(four, four.load_state(saved), 5)[1][0]
    np.testing.assert_array_equal(batches, draw(jsd.DeviceLoader(np.arange(ROWS), 8), 8)[0][3:])


@pytest.mark.parametrize("prefetch", [0, 2])
def test_rows_that_a_model_axis_replicates_are_read_once(prefetch):
    source, sharding = Counting(4000), make_sharding("2x4-explicit")
    with jsd.HostLoader(source, 8, sharding=sharding, cached_batches=2, prefetch=prefetch) as it:
        source.reads.clear()
        used = np.ravel(it.scan(collect, it.init_state(0), None, steps=200)[2][0])
    read = np.concatenate(source.reads)
    assert len(np.unique(read)) == len(read) <= len(used) + prefetch * 16
    assert set(used) <= set(read)


def test_the_device_loader_needs_no_collective():
    loader = jsd.DeviceLoader(plain_data(), 8, sharding=make_sharding("4x2-auto"))
    step = jax.jit(lambda it, state: it.get_batch(state, True))
    text = step.lower(loader, loader.init_state(0)).compile().as_text()
    assert "gather(" in text
    assert not [name for name in ("all-", "collective-") if name in text]


@TWO_KINDS
def test_an_estimated_gradient_takes_three_collectives(mesh):
    sharding = make_sharding(mesh)
    loader = jsd.DeviceLoader(plain_data(), 8, sharding=sharding)
    _, minibatch = loader.get_batch(loader.init_state(0), True)
    gradient = jsd.estimators.grad_estimator(lambda t: 0.0, lambda t, row: row["x"] @ t)
    with jax.set_mesh(sharding.mesh):
        text = jax.jit(gradient).lower(jnp.ones(2), minibatch).compile().as_text()
    assert 1 <= len(re.findall(r" (?:all|collective)-[a-z-]+\(", text)) <= 3


def test_an_equal_loader_on_an_equal_mesh_does_not_compile_again():
    traces = []
    step = jax.jit(lambda loader, state: traces.append(1) or loader.get_batch(state)[0])
    for _ in range(2):
        loader = jsd.DeviceLoader(np.arange(ROWS), 8, sharding=make_sharding("8-explicit"))
        step(loader, step(loader, loader.seek(loader.init_state(0), 3)))
    assert len(traces) == 1


@pytest.mark.parametrize("wrapped", [False, True])
def test_one_device_places_everything(make_loader, wrapped):
    device = jax.devices("cpu")[3]
    sharding = jax.device_put(0, device).sharding if wrapped else device
    loader = make_loader(noisy_data(), 8, sharding=sharding)
    plain = make_loader(plain_data(), 8, sharding=sharding)
    found = [
        loader.get_batch(loader.init_state(0))[1],
        jax.vmap(loader.get_batch)(loader.init_state(0, chains=2))[1],
        loader.scan(collect, loader.init_state(0), None, steps=2)[2],
        next(iter(loader.iterate(0))),
        next(iter(make_loader(plain_data(), 8).iterate(0, sharding=sharding))),
        plain.sum_all(lambda row: row["x"]),
    ]
    assert {x.device for x in jax.tree.leaves(found)} == {device}


@pytest.mark.parametrize("loop", ["scan", "get_batch", "chains", "iterate"])
def test_a_failed_read_raises_on_all_devices_instead_of_hanging_them(loop):
    source, sharding = Failing(80, bad=47), make_sharding("4x2-auto")
    loader = jsd.HostLoader(source, 8, order=jsd.Sequential(), sharding=sharding, cached_batches=2)

    def total(state):
        return run_batches(loader, state, 10)[1][0].sum()

    runs = {
        "scan": lambda: loader.scan(
            lambda c, x, *_: (c + x.sum(), None), loader.init_state(0), 0, steps=10
        ),
        "get_batch": lambda: jax.jit(total)(loader.init_state(0)),
        "chains": lambda: jax.vmap(total)(loader.init_state(0, chains=2)),
        "iterate": lambda: [batch.sum() for batch in loader.iterate(0)],
    }
    # Outside jit, `scan` and `iterate` need no callback, so there the error keeps its type.
    kind, prefix = (OSError, "") if loop in ("scan", "iterate") else (Exception, "OSError: ")
    with pytest.raises(kind, match=f"{prefix}row 47 is on a bad sector"):
        jax.block_until_ready(runs[loop]())
    assert loader.get_batch(loader.init_state(0))[1].tolist() == list(range(8))


def test_values_of_64_bits_cross_whole():
    with jax.enable_x64():
        values = 2**60 + np.arange(16)
        loader = jsd.HostLoader(values, 8, sharding=make_sharding("8-explicit"))
        batch, info = draw(loader, 2)
    np.testing.assert_array_equal(batch, values[info.index])


def test_bad_shardings_are_refused_with_the_fix(make_loader):
    mesh = make_mesh(data=(4, EXPLICIT), model=(2, EXPLICIT))
    sharding, data = jax.NamedSharding(mesh, jax.P("data", None)), np.zeros((40, 2))
    with pytest.raises(ValueError, match=r"batch_size is 10, which 4 devices.*8 or 12"):
        make_loader(data, 10, sharding=sharding)
    with pytest.raises(ValueError, match="only the batch axis"):
        make_loader(data, 8, sharding=jax.NamedSharding(mesh, jax.P("data", "model")))
    with pytest.raises(TypeError, match="NamedSharding"):
        make_loader(data, 8, sharding=jax.P("data"))
    loader = make_loader(data, 8, sharding=sharding)
    with pytest.raises(ValueError, match="another sharding"):
        loader.iterate(0, sharding=make_sharding("4-auto"))
    with pytest.raises(ValueError, match="sharding and device"):
        loader.iterate(0, device=jax.devices()[0])
    inside = jax.shard_map(loader.get_batch, mesh=mesh, out_specs=jax.P())
    with pytest.raises(ValueError, match=r"shard\(index, count\)"):
        jax.jit(inside)(loader.init_state(0))


@pytest.mark.parametrize("sharded", [False, True])
def test_a_map_may_close_over_an_array_on_an_explicit_mesh(make_loader, sharded):
    sharding, values = make_sharding("8-explicit"), np.arange(48.0).reshape(16, 3)
    with jax.set_mesh(sharding.mesh):
        mean = jnp.arange(3.0)
        data = jsd.from_arrays(values).map(lambda row: row - mean)
        loader = make_loader(data, 8, sharding=sharding if sharded else None)
        batch, info = draw(loader, 2)
        total = loader.sum_all(jnp.sum)
    np.testing.assert_array_equal(batch, values[info.index] - np.arange(3))
    assert total == values.sum() - 16 * 3


def test_ctrl_c_ends_a_scan_on_all_devices():
    code = """
        import os, signal, threading, time
        jax.config.update("jax_num_cpu_devices", 4)
        sharding = jax.NamedSharding(jax.make_mesh((4,), ("data",)), jax.P("data"))
        loader = jsd.HostLoader(np.arange(4000.0), 8, sharding=sharding, cached_batches=16)

        def interrupt():
            while not loader.stats().blocks_served > 5:
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        step = lambda total, batch, *_: (total + batch.sum(), None)
        try:
            try:
                loader.scan(step, loader.init_state(0), 0.0, steps=2**30, progress=True)
            finally:
                time.sleep(0.01)  # JAX's own error can come just before the signal's.
        except BaseException as error:
            print("KeyboardInterrupt" in repr(error))
        print(len(np.asarray(loader.get_batch(loader.init_state(0))[1])))
    """
    assert run_python(code).split() == ["True", "8"]
