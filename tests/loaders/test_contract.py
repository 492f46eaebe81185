"""What every order does in either loader."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sgmc_data as jsd
from tests.support import Counting, assert_same, draw, run_batches

DATA = {"x": np.arange(30, dtype=np.float32).reshape(10, 3), "y": np.arange(10)}
ORDERS = [
    jsd.Replacement(),
    *(order(rest) for order in (jsd.Shuffle, jsd.Sequential) for rest in ("carry", "pad", "drop")),
    jsd.BlockShuffle(3, 2),
    jsd.Symmetric(),
    jsd.Weighted(np.arange(10)),
    jsd.Stratified(np.arange(10) < 3),
    jsd.Mixture([3, 5, 2], [1, 1, 3]),
    jsd.Poisson(0.002),
]
each_order = pytest.mark.parametrize("order", ORDERS, ids=lambda order: repr(order)[:30])


def batch_size_for(order):
    return 5 if isinstance(order, jsd.Poisson) else 3


def eagerly(loader, state, steps):
    batches = []
    for _ in range(steps):
        state, batch = loader.get_batch(state, information=True)
        batches.append(jax.device_get(batch))
    return jax.tree.map(lambda *parts: np.stack(parts), *batches)


@each_order
def test_loaders_agree_and_resume_from_every_step(order):
    size = batch_size_for(order)
    device = jsd.DeviceLoader(DATA, size, order=order)
    host = jsd.HostLoader(DATA, size, order=order, cached_batches=4)
    expected = eagerly(device, device.init_state(7), 16)
    batches, info = expected
    assert_same(batches, {name: field[info.index] for name, field in DATA.items()})
    assert (info.weight[~info.mask] == 0).all()
    assert_same(eagerly(host, host.init_state(7), 16), expected)

    state = device.init_state(7)
    for step in range(13):
        saved = device.save_state(state)
        assert saved == host.save_state(host.seek(host.init_state(7), step))
        rest = jax.tree.map(lambda x, step=step: x[step : step + 3], expected)
        assert_same(eagerly(host, host.load_state(saved), 3), rest)
        state, _ = device.get_batch(state, information=True)


@each_order
def test_scan_gives_the_batches_of_get_batch(order):
    loader = jsd.DeviceLoader(DATA, batch_size_for(order), order=order)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        state, _, batches = loader.scan(
            lambda _, *batch: (None, batch[:2]), loader.init_state(1), None, steps=9
        )
    assert_same(batches, eagerly(loader, loader.init_state(1), 9))
    assert_same(state, loader.seek(state, 9))


def test_padded_epoch_yields_each_row_once(make_loader):
    batches, info = draw(make_loader(np.arange(10), 3, order=jsd.Shuffle("pad")), 4)
    assert info.mask.sum(axis=1).tolist() == [3, 3, 3, 1]
    assert sorted(batches[info.mask]) == list(range(10))
    np.testing.assert_allclose(info.weight.sum(axis=1), 10, rtol=1e-6)


@pytest.mark.parametrize(
    ("remainder", "expected"),
    [
        ("carry", [[0, 1], [2, 3], [4, 0], [1, 2]]),
        ("pad", [[0, 1], [2, 3], [4, 0], [0, 1]]),
        ("drop", [[0, 1], [2, 3], [0, 1], [2, 3]]),
    ],
)
def test_remainders(make_loader, remainder, expected):
    loader = make_loader(np.arange(5), 2, order=jsd.Sequential(remainder))
    assert draw(loader, 4)[0].tolist() == expected
    assert loader.steps_per_epoch == (2 if remainder == "drop" else 3)


def test_a_carried_batch_ends_one_epoch_and_starts_the_next():
    rows = draw(jsd.DeviceLoader(np.arange(10), 3), 10)[0].reshape(3, 10)
    assert (np.sort(rows) == np.arange(10)).all()
    assert len({tuple(epoch) for epoch in rows}) == 3


@pytest.mark.parametrize("remainder", ["carry", "pad", "drop"])
def test_a_batch_size_that_divides_leaves_no_empty_batch(remainder):
    loader = jsd.DeviceLoader(np.arange(12), 4, order=jsd.Sequential(remainder))
    state = loader.init_state(0)
    for _ in range(3):
        state, _ = loader.get_batch(state)
    assert (loader.steps_per_epoch, loader.position(state)) == (3, (1, 0))


def test_fewer_rows_than_a_batch(make_loader):
    batches, info = draw(make_loader(np.arange(3), 5, order=jsd.Shuffle("pad")), 2)
    assert info.mask.tolist() == [[True, True, True, False, False]] * 2
    assert (np.sort(batches[:, :3]) == [0, 1, 2]).all()
    loader = make_loader(np.arange(3), 5, order=jsd.Replacement())
    assert loader.position(run_batches(loader, loader.init_state(0), 2)[0]) == (3, 1)
    for remainder in ("carry", "drop"):
        with pytest.raises(ValueError, match="5 from 3 rows"):
            make_loader(np.arange(3), 5, order=jsd.Shuffle(remainder))


def test_padding_keeps_a_masked_gradient_finite(make_loader):
    loader = make_loader(np.array([2.0]), 2, order=jsd.Sequential())
    _, (x, info) = loader.get_batch(loader.init_state(0), information=True)
    gradient = jax.grad(lambda t: jnp.where(info.mask, t * jnp.log(x), 0).sum())(1.0)
    assert gradient == pytest.approx(0.693147)


def test_padding_is_never_handed_out_without_its_mask(make_loader):
    loader = make_loader(np.arange(10), 3, order=jsd.Sequential())
    with pytest.raises(ValueError, match="information=True"):
        jax.eval_shape(loader.get_batch, loader.init_state(0))


def test_sizes_are_known_without_drawing(make_loader):
    loader = make_loader(DATA, 3)
    assert loader.spec == {
        "x": jax.ShapeDtypeStruct((3, 3), np.float32),
        "y": jax.ShapeDtypeStruct((3,), np.int32),
    }
    assert (loader.observation_count, loader.batch_size) == (10, 3)
    assert repr(loader).endswith("(10 rows, batch_size=3, order=Shuffle(remainder='carry'))")
    assert jsd.MiniBatchInformation(10, None, 3)[3:] == (None, None)


@pytest.mark.parametrize("batch_size", [0, -1, 2.5, True, "3", None])
def test_a_bad_batch_size_is_named(make_loader, batch_size):
    with pytest.raises((TypeError, ValueError), match="batch_size"):
        make_loader(DATA, batch_size)


def test_other_bad_arguments_are_named(make_loader):
    with pytest.raises(ValueError, match="0 rows"):
        make_loader(np.zeros((0, 3)), 1)
    with pytest.raises(ValueError, match=r"fewer than 2\*\*31"):
        make_loader(Counting(2**31), 1)
    with pytest.raises(TypeError, match="order must be"):
        make_loader(DATA, 1, order=jsd.Shuffle)
    with pytest.raises(ValueError, match="remainder must be"):
        jsd.Shuffle("wrap")
    loader = make_loader(DATA, 2)
    with pytest.raises(TypeError, match="init_state"):
        loader.get_batch(jax.random.key(0))
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        loader.get_batch(loader.init_state(0, chains=2))
    with pytest.raises(ValueError, match="step must be at least 0"):
        loader.seek(loader.init_state(0), -1)


def test_loaders_and_orders_are_immutable_values(make_loader):
    assert jsd.Shuffle() == jsd.Shuffle("carry") != jsd.Shuffle("pad") != jsd.Sequential("pad")
    assert len({jsd.Shuffle(), jsd.Shuffle(), jsd.Replacement()}) == 2
    with pytest.raises(AttributeError):
        jsd.Shuffle().remainder = "pad"
    with pytest.raises(AttributeError):
        make_loader(DATA, 2).batch_size = 3


def test_forms_of_one_seed_agree():
    loader = jsd.DeviceLoader(DATA, 3)
    for seed in (np.int8(5), jnp.int32(5), jax.random.key(5), jax.random.PRNGKey(5)):
        assert_same(loader.init_state(seed), loader.init_state(5))
    assert_same(loader.init_state(jax.random.key(5, impl="rbg")), loader.init_state(5))
    for seed in (5, -5):
        assert_same(jax.jit(loader.init_state)(seed), loader.init_state(seed))
    stack = jax.vmap(loader.init_state)(jnp.arange(6))
    assert_same(jax.tree.map(lambda x: x[5], stack), loader.init_state(5))


def test_different_seeds_and_chains_differ():
    loader = jsd.DeviceLoader(DATA, 10)
    states = [loader.init_state(seed) for seed in (0, 1, 2, 42, 2**32 + 1, 2**64 - 1)]
    for seed in (0, 1):
        stack = loader.init_state(seed, chains=3)
        states += [jax.tree.map(lambda x, i=i: x[i], stack) for i in range(3)]
    assert len({tuple(loader.get_batch(state)[1]["y"].tolist()) for state in states}) == 12


@pytest.mark.parametrize("seed", [1.5, None, True, 2**64, np.zeros(3, np.uint32)])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises((TypeError, ValueError), match="seed must be"):
        jsd.DeviceLoader(DATA, 3).init_state(seed)


@pytest.mark.parametrize("remainder", ["carry", "pad", "drop"])
@pytest.mark.parametrize(("rows", "size"), [(10, 3), (2**31 - 1, 100_003)])
def test_seek_matches_integer_arithmetic(remainder, rows, size):
    loader = jsd.HostLoader(Counting(rows), size, order=jsd.Shuffle(remainder), cached_batches=1)
    state, per_epoch = loader.init_state(0), loader.steps_per_epoch

    def expected(step):
        if remainder == "carry":
            return divmod(step * size, rows)
        return step // per_epoch, step % per_epoch * size

    traced = jax.jit(loader.seek)
    for step in (0, 7, 2**31 - 1):
        assert loader.position(traced(state, step)) == expected(step)
    with jax.enable_x64():
        assert loader.position(traced(state, 2**62 + 5)) == expected(2**62 + 5)
    assert loader.position(loader.seek(state, 2**63 + 9)) == expected(2**63 + 9)


def test_the_epoch_counts_past_32_bits(make_loader):
    loader = make_loader(np.arange(20), 20)
    state, (batches, _) = run_batches(loader, loader.seek(loader.init_state(0), 2**32 - 1), 2)
    assert loader.position(state) == (2**32 + 1, 0)
    assert batches[1].tolist() != draw(loader, 1)[0][0].tolist()


def test_position_and_seek_work_on_stacks_and_in_compiled_code():
    loader = jsd.DeviceLoader(DATA, 3)
    stack = loader.seek(loader.init_state(0, chains=2), np.array([1, 4]))
    assert_same(loader.position(stack), (np.array([0, 1]), np.array([3, 2])))
    assert_same(jax.jit(loader.position)(stack), loader.position(stack))


def test_a_cursor_from_a_larger_dataset_stays_inside_this_one(make_loader):
    loader = make_loader(np.arange(10), 3, order=jsd.Sequential())
    state = dataclasses.replace(loader.init_state(0), cursor=jnp.full(3, 2**32 - 1, jnp.uint32))
    _, (batch, info) = loader.get_batch(state, information=True)
    assert batch[info.mask].tolist() == [7, 8, 9]
