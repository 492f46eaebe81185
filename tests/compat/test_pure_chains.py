"""What the built-in loaders do that jax-sgmc's cannot."""

import copy
import json
import pickle
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jax_sgmc_data as jsd
from jax_sgmc_data import compat
from jax_sgmc_data.compat import DeviceNumpyDataLoader, NumpyDataLoader
from tests.compat.scripts import RANDOM_OPTIONS, arrays, blocks, run, stack

NATIVE = list(
    zip(RANDOM_OPTIONS, [jsd.Replacement(), jsd.Shuffle(), jsd.Shuffle("pad")], strict=True)
)


def host(cache_size=3, mb_size=3):
    loader = NumpyDataLoader(**arrays())
    return loader, *compat.random_reference_data(loader, cache_size, mb_size)[:2]


def native(order, seed, steps):
    loader = jsd.DeviceLoader(arrays(), 3, order=order)
    return run(loader.get_batch, loader.init_state(seed), steps)[1]


@pytest.mark.parametrize(("options", "order"), NATIVE)
def test_batches_are_those_of_the_native_loaders(options, order):
    expected = native(order, 7, 9)
    _, init_fn, batch_fn = host()
    assert_array_equal(run(batch_fn, init_fn(seed=7, **options), 9)[1], expected)
    init_fn, batch_fn, _ = compat.random_reference_data(DeviceNumpyDataLoader(**arrays()), 1, 3)
    assert_array_equal(run(batch_fn, init_fn(key=jax.random.key(7), **options), 9)[1], expected)


def test_old_state_replays_and_python_loops_agree():
    _, init_fn, batch_fn = host()
    state = init_fn(shuffle=True)
    expected = run(batch_fn, state, 10)[1][0]
    for x in expected:
        state, batch = batch_fn(state)
        assert_array_equal(batch["x"], x)


def test_chains_with_other_orders_and_phases_share_a_vmap():
    _, init_fn, batch_fn = host()
    states = [init_fn(**options) for options in RANDOM_OPTIONS]
    states[1] = batch_fn(states[1])[0]
    x, mask = jax.vmap(lambda state: run(batch_fn, state, 8)[1])(stack(states))
    for chain, (_, order) in enumerate(NATIVE):
        expected = np.array(native(order, chain, 9))[:, chain == 1 :][:, :8]
        assert_array_equal((x[chain], mask[chain]), expected)


def test_chains_under_vmap_call_the_host_once_a_block(monkeypatch):
    loader, init_fn, batch_fn = host()
    states, serve, calls = stack([init_fn() for _ in range(4)]), loader._chains.serve, []
    monkeypatch.setattr(loader._chains, "serve", lambda *args: calls.append(1) or serve(*args))
    jax.block_until_ready(jax.vmap(lambda state: run(batch_fn, state, 9))(states))
    assert len(calls) == 2  # The first block came with the state.


def test_traced_seeds_start_chains_under_vmap():
    _, init_fn, batch_fn = host()
    chains = jax.vmap(lambda seed: run(batch_fn, init_fn(seed=seed, shuffle=True), 7)[1][0])
    x = jax.jit(chains)(jnp.array([4, 5]))
    assert_array_equal(x, [native(jsd.Shuffle(), seed, 7)[0] for seed in (4, 5)])


def test_everything_can_be_set_up_inside_jit():
    loader, device = NumpyDataLoader(**arrays()), DeviceNumpyDataLoader(**arrays())
    key = jax.random.key(3)

    def first(loader, cache_size, **options):
        init_fn, batch_fn, _ = compat.random_reference_data(loader, cache_size, 3)
        return run(batch_fn, init_fn(**options), 4)[1][0]

    @jax.jit
    def program(x):
        inner = DeviceNumpyDataLoader(x=x)
        return first(loader, 2, seed=key), first(device, 1, key=key), first(inner, 1, key=key)

    expected = native(jsd.Replacement(), 3, 4)[0]
    assert_array_equal(program(jnp.arange(10)), [expected] * 3)
    assert_array_equal(first(device, 1, key=key), expected)  # Nothing traced was kept.


@pytest.mark.parametrize(("options", "order"), NATIVE)
def test_state_is_saved_at_any_batch_and_resumes_with_another_cache(options, order):
    expected = np.array(native(order, 0, 12))
    loader, init_fn, batch_fn = host(cache_size=3)
    other, other_init, other_batch = host(cache_size=2)
    resume = jax.jit(lambda state: run(other_batch, state, 5)[1])
    state = init_fn(**options)
    for step in range(8):
        saved = json.loads(json.dumps(loader.save_state(state)))
        untouched = copy.deepcopy(saved)
        resumed = other.load_state(other_init(), saved)
        assert_array_equal(resume(resumed), expected[:, step : step + 5])
        assert saved == untouched
        assert other.save_state(resumed) == saved
        state, _ = batch_fn(state)


def test_stack_of_states_is_saved_and_resumed():
    loader, init_fn, batch_fn = host()
    advance = jax.jit(jax.vmap(lambda state: run(batch_fn, state, 4)))
    states, _ = advance(stack([init_fn(shuffle=True) for _ in range(2)]))
    resumed = loader.load_state(stack([init_fn(), init_fn()]), loader.save_state(states))
    expected = [native(jsd.Shuffle(), seed, 8)[0][4:] for seed in range(2)]
    assert_array_equal(advance(resumed)[1][0], expected)


def test_checkpoints_pass_to_and_from_the_native_loaders():
    loader, _, _ = host()
    chain = loader.register_random_pipeline(2, 3, shuffle=True, seed=1)
    loader.get_batches(chain)
    device = jsd.DeviceLoader(arrays(), 3)
    state, (x, _) = run(device.get_batch, device.load_state(loader.save_state(chain)), 3)
    expected = native(jsd.Shuffle(), 1, 7)[0]
    assert_array_equal(x, expected[2:5])
    saved = device.save_state(state)
    loader.load_state(chain, saved)
    assert_array_equal(blocks(loader, chain, 1)[0], expected[5:])
    assert saved == device.save_state(state)


def test_each_load_by_id_moves_a_compiled_chain_once():
    loader, init_fn, batch_fn = host()
    state, expected = init_fn(), native(jsd.Replacement(), 0, 9)[0]
    saved = loader.save_state(0)
    six = jax.jit(lambda state: run(batch_fn, state, 6))
    state, _ = jax.block_until_ready(six(state))
    for _ in range(2):
        loader.load_state(0, saved)
        state, (x, _) = jax.block_until_ready(six(state))
        assert_array_equal(x, expected[3:])


def test_pickled_state_and_loader_go_on():
    loader, init_fn, batch_fn = host()
    state, _ = run(batch_fn, init_fn(shuffle=True), 4)
    expected = native(jsd.Shuffle(), 0, 9)[0]
    unregistered = host()[2]
    assert_array_equal(run(unregistered, pickle.loads(pickle.dumps(state)), 5)[1][0], expected[4:])
    assert_array_equal(blocks(pickle.loads(pickle.dumps(loader)), 0, 1)[0], expected[6:])


def test_bad_checkpoints_and_states_are_refused():
    loader, init_fn, batch_fn = host()
    state, mixed = init_fn(), stack([init_fn(), init_fn(shuffle=True)])
    dropping = jsd.DeviceLoader(arrays(), 3, order=jsd.Shuffle("drop"))
    with pytest.raises(ValueError, match="another order"):
        loader.load_state(state, dropping.save_state(dropping.init_state(0)))
    with pytest.raises(ValueError, match="11 rows, not 10"):
        loader.load_state(0, loader.save_state(0) | {"row_count": 11})
    with pytest.raises(ValueError, match="jax-sgmc saved does not load"):
        loader.load_state(0, {"ordered": 3})
    with pytest.raises(ValueError, match="stacked like"):
        loader.load_state(mixed, loader.save_state(state))
    with pytest.raises(ValueError, match="Save each chain"):
        loader.save_state(mixed)
    with pytest.raises(TypeError, match="compiled code"):
        jax.jit(loader.save_state)(state)
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        batch_fn(mixed)
    with pytest.raises(TypeError, match="init_fn"):
        batch_fn(0)


def test_release_ends_threads_and_the_chain_can_go_on():
    before = set(threading.enumerate())
    init_fn, batch_fn, release = compat.random_reference_data(NumpyDataLoader(**arrays()), 3, 3)
    state = init_fn()
    readers = {t for t in threading.enumerate() if t.name == "jax_sgmc_data"} - before
    release()
    assert readers
    assert not any(thread.is_alive() for thread in readers)
    assert_array_equal(run(batch_fn, state, 5)[1], native(jsd.Replacement(), 0, 5))


def test_device_pass_uses_mb_size_and_always_starts_at_its_offset():
    def fun(batch, carry):
        return (batch[0]["x"], batch[1].mask), carry + batch[1].mask.sum()

    init_fn, map_fn, _ = compat.full_reference_data(DeviceNumpyDataLoader(**arrays()), 100, 3)
    state = init_fn()
    for _ in range(2):
        state, ((x, mask), count) = map_fn(fun, state, 0, information=True)
        assert (x.tolist(), bool(mask.all()), int(count)) == (list(range(10)), True, 10)
    _, (sums, _) = map_fn(lambda b, m, c: ((b["x"] * m).sum(), c), state, 0, masking=True)
    assert sums.tolist() == [3, 12, 21, 9]


@pytest.mark.parametrize("kind", [NumpyDataLoader, DeviceNumpyDataLoader])
def test_mapper_nests_and_works_under_vmap_and_grad(kind):
    mapper_fn, _ = compat.full_data_mapper(kind(**arrays()), 2, 3)

    def total(t):
        return mapper_fn(lambda row, c: (t**2 * row["x"], c), 0, batched=False)[0].sum()

    assert jax.jit(jax.vmap(jax.grad(total)))(jnp.array([1.0, 2.0])).tolist() == [90, 180]
    nested, carry = mapper_fn(lambda row, c: (total(row["x"]), c + row["x"]), 0, batched=False)
    assert nested.tolist() == [45 * x**2 for x in range(10)]
    assert carry == 0 + 3 + 6 + 9


@pytest.mark.parametrize("kind", [NumpyDataLoader, DeviceNumpyDataLoader])
def test_large_integer_is_refused_or_exact(kind):
    def first():
        init_fn, batch_fn, _ = compat.random_reference_data(kind(x=np.full(4, 5 * 10**9)), 1, 2)
        return run(batch_fn, init_fn(), 2)[1][0].tolist()

    with pytest.raises(ValueError, match="field 'x' holds 5000000000"):
        first()
    with jax.enable_x64():
        assert first() == [[5 * 10**9] * 2] * 2
