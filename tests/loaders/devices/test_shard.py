"""`shard(index, count)`, and chains that are spread over devices."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_sgmc_data as jsd
from jax_sgmc_data.estimators import ControlVariates, grad_estimator
from tests.loaders.devices.meshes import (
    AUTO,
    EXPLICIT,
    ORDERS,
    ROWS,
    Failing,
    make_mesh,
    make_sharding,
    noisy_data,
    unsharded,
)
from tests.support import Counting, assert_same, draw, run_batches

P = jax.P


def per_row(batch, info):
    return batch, info.mask, info.weight, info.index


def on_four(fn, out_specs, **options):
    mesh = make_mesh(data=(4, AUTO))
    return jax.jit(jax.shard_map(fn, mesh=mesh, in_specs=P(), out_specs=out_specs, **options))


def mine(loader):
    return loader.shard(lax.axis_index("data"), 4)


@pytest.mark.parametrize("order", ORDERS)
def test_a_ranks_shard_is_an_exact_slice(make_loader, order):
    on_host = make_loader is not jsd.DeviceLoader
    loader = make_loader(noisy_data(on_host), 12, order=ORDERS[order])
    expected = jax.tree.map(lambda x: x[:, 8:], per_row(*unsharded(order, 12, 12, on_host)))
    assert_same(per_row(*draw(loader.shard(2, 3), 12)), expected)


def test_a_shard_has_its_own_size_and_the_whole_loaders_checkpoints(make_loader):
    loader = make_loader(np.arange(ROWS), 8)
    shard = pickle.loads(pickle.dumps(loader.shard(1, 2).shard(1, 2)))
    assert (shard.batch_size, shard.spec.shape, shard.steps_per_epoch) == (2, (2,), 5)
    state, (batches, info) = run_batches(shard, shard.init_state(0), 6)
    assert_same(batches, draw(loader, 6)[0][:, 6:])
    assert info.batch_size.tolist() == [2] * 6
    assert shard.save_state(state) == loader.save_state(loader.seek(loader.init_state(0), 6))


def test_a_state_passed_between_shards_never_brings_its_rows_along(make_loader):
    loader = make_loader(np.arange(64), 8, order=jsd.Sequential())
    state, found = loader.shard(0, 4).init_state(0), []
    for taker in (loader.shard(0, 4), loader.shard(1, 4), loader, loader.shard(1, 2)):
        state, batch = taker.get_batch(state)
        found.append(batch.tolist())
    assert found == [[0, 1], [10, 11], list(range(16, 24)), [28, 29, 30, 31]]


def test_a_shard_reads_only_its_own_rows():
    source = Counting(1000)
    shard = jsd.HostLoader(source, 40, cached_batches=5, prefetch=0).shard(3, 8)
    source.reads.clear()
    assert_same(draw(shard, 10)[0].ravel(), np.concatenate(source.reads))


def test_every_shard_iterates_as_many_steps(make_loader):
    loader = make_loader(np.arange(10), 8, order=jsd.Sequential())
    found = [[x.tolist() for x in loader.shard(i, 4).iterate(0)] for i in range(4)]
    assert found == [[[0, 1], [8, 9]], [[2, 3], []], [[4, 5], []], [[6, 7], []]]


def test_a_shard_of_a_sharded_loader_is_split_again(make_loader):
    loader = make_loader(noisy_data(), 16, sharding=make_sharding("4-auto"))
    expected = jax.tree.map(lambda x: x[:, 8:], per_row(*draw(loader, 5)))
    assert_same(per_row(*draw(loader.shard(1, 2), 5)), expected)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("state_from", ["loader", "shard", "inside"])
def test_shard_map_gives_the_whole_batches(make_loader, state_from, check_vma):
    loader = make_loader(noisy_data(), 8, order=ORDERS["stratified"])

    def run(state):
        shard = mine(loader)
        state = shard.init_state(0) if state_from == "inside" else state
        state, found = run_batches(shard, state, 7)
        return state.cursor if state_from == "inside" else state, per_row(*found)

    state = (loader if state_from == "loader" else loader.shard(0, 4)).init_state(0)
    _, found = on_four(run, (P(), P(None, "data")), check_vma=check_vma)(state)
    assert_same(found, per_row(*unsharded("stratified", 8, 7)))


def test_shards_combine_with_psum(make_loader):
    loader = make_loader(np.arange(10.0), 8, order=jsd.Sequential())

    def step(carry, batch, info, x):
        return carry, jnp.where(info.mask, batch, 0).sum()

    def run(state, scale):
        shard = mine(loader)
        state, _, sums = shard.scan(step, state, None, steps=shard.steps_per_epoch)
        _, _, last = shard.scan(step, state, None, steps=2, thin=2)
        gradient = jax.grad(lambda t: lax.psum(shard.sum_all(jnp.multiply, t), "data"))(scale)
        parts = (sums.sum(), last, shard.sum_all(jnp.square), shard.map_all(jnp.negative))
        return *lax.psum(parts, "data"), gradient

    total, last, squares, negated, gradient = on_four(run, P())(loader.init_state(0), 1.0)
    assert (total, last, squares, gradient) == (45, 17, 285, 45)
    np.testing.assert_array_equal(negated, -np.arange(10))


def test_pmap_gives_the_whole_batches(make_loader):
    loader = make_loader(np.arange(ROWS), 8)

    def run(seed):
        shard = mine(loader)
        return run_batches(shard, shard.init_state(seed), 7)[1][0]

    found = jax.pmap(run, "data", devices=jax.devices("cpu")[:4])(np.zeros(4, np.int32))
    np.testing.assert_array_equal(np.hstack(np.asarray(found)), draw(loader, 7)[0])


def test_a_traced_index_out_of_range_spoils_the_weights(make_loader):
    loader = make_loader(np.arange(ROWS), 8)

    def weight(index):
        return loader.shard(index, 4).get_batch(loader.init_state(0), True)[1][1].weight[0]

    found = jax.vmap(weight)(jnp.array([-1, 0, 3, 4]))
    np.testing.assert_array_equal(found, [np.nan, ROWS / 8, ROWS / 8, np.nan])


@pytest.mark.parametrize("transform", ["shard_map", "pmap"])
def test_a_read_that_fails_on_one_shard_does_not_hang_the_others(transform):
    loader = jsd.HostLoader(Failing(80, bad=47), 8, order=jsd.Sequential(), cached_batches=2)

    def run(seed):
        shard = mine(loader)

        def step(state, _):
            state, batch = shard.get_batch(state)
            return state, lax.psum(batch.sum(), "data")

        return lax.scan(step, shard.init_state(seed), length=10)[1]

    runs = {
        "shard_map": lambda: on_four(run, P())(0),
        "pmap": lambda: jax.pmap(run, "data", devices=jax.devices("cpu")[:4])(np.zeros(4, int)),
    }
    with pytest.raises(Exception, match="row 47 is on a bad sector"):
        jax.block_until_ready(runs[transform]())


def test_bad_shards_are_refused(make_loader):
    loader = make_loader(np.arange(ROWS), 8)
    with pytest.raises(ValueError, match="3 shards do not divide"):
        loader.shard(0, 3)
    with pytest.raises(ValueError, match="index"):
        loader.shard(4, 4)
    with pytest.raises(TypeError, match="one integer"):
        jax.jit(lambda index: loader.shard(index, 4))(1.0)


def test_chains_spread_over_devices_keep_their_own_batches(make_loader):
    loader = make_loader(np.arange(ROWS), 4)
    states = loader.seek(loader.init_state(0, chains=8), np.arange(8))

    @jax.vmap
    def run(state):
        state, first = run_batches(loader, state, 7)
        state, _, more = loader.scan(lambda c, batch, *_: (c, batch), state, None, steps=5)
        return state, (first, more)

    after, expected = run(states)
    for kind, manual in itertools.product([AUTO, EXPLICIT], [True, False]):
        mesh = make_mesh(chains=(4, kind))
        by_hand = jax.shard_map(run, mesh=mesh, in_specs=P("chains"), out_specs=P("chains"))
        with jax.set_mesh(mesh):
            spread, found = jax.jit(by_hand if manual else run)(jax.device_put(states, P("chains")))
        assert_same(found, expected)
        assert len(spread.cursor.devices()) == 4
        assert loader.save_state(spread) == loader.save_state(after)
        assert loader.seek(spread, 2).cursor.sharding == spread.cursor.sharding


def test_chains_can_start_on_their_own_devices(make_loader):
    loader = make_loader(np.arange(ROWS), 4)

    def run():
        return run_batches(loader, loader.init_state(lax.axis_index("data")), 5)[1][0][None]

    assert_same(on_four(run, P("data"))(), np.stack([draw(loader, 5, i)[0] for i in range(4)]))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_chains_on_one_axis_and_batches_on_another(make_loader, kind):
    mesh = make_mesh(chains=(2, kind), data=(4, kind))
    loader = make_loader(np.arange(ROWS), 8)
    states = loader.seek(loader.init_state(0, chains=4), np.arange(4))
    expected = jax.vmap(lambda state: run_batches(loader, state, 7)[1][0])(states)

    @jax.shard_map(mesh=mesh, in_specs=P("chains"), out_specs=P("chains", None, "data"))
    @jax.vmap
    def run(state):
        return mine(loader).scan(lambda c, batch, *_: (c, batch), state, None, steps=7)[2]

    states = jax.device_put(states, jax.NamedSharding(mesh, P("chains")))
    assert_same(jax.jit(run)(states), expected)


@pytest.mark.parametrize("check_vma", [True, False])
def test_the_shards_gradient_estimates_add_up_to_the_whole_batchs(check_vma):
    loader = jsd.DeviceLoader(np.arange(16.0), 8)

    def gradients(loader, count, state, theta):
        model = (lambda t: -(t**2) / 2 / count), (lambda t, y: -((y - t) ** 2) / 2)
        minibatch = loader.get_batch(state, information=True)[1]
        plain, controlled = grad_estimator(*model), ControlVariates(*model, loader, 1.0)
        return jnp.stack([plain(theta, minibatch), controlled(theta, minibatch)])

    state = loader.init_state(0)
    run = on_four(
        lambda *args: lax.psum(gradients(mine(loader), 4, *args), "data"), P(), check_vma=check_vma
    )
    np.testing.assert_allclose(run(state, 3.0), gradients(loader, 1, state, 3.0), rtol=1e-6)
