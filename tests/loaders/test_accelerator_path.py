"""The code that loaders run on a GPU or TPU, here run on a CPU that passes for one."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_sgmc_data as jsd
from jax_sgmc_data.bridge import callback
from tests.support import assert_same, draw, run_batches

ROWS = 96
DATA = {"x": np.arange(3.0 * ROWS, dtype=np.float32).reshape(ROWS, 3), "y": np.arange(ROWS)}


class Accelerator(str):
    """JAX takes it for the name of the CPU's platform, and the library for a device."""

    platform = "gpu"


@pytest.fixture(autouse=True)
def _on_an_accelerator(monkeypatch):
    local_devices = jax.local_devices

    def devices(backend=None):
        return local_devices(backend=str(backend)) if backend else [Accelerator("cpu")]

    monkeypatch.setattr(jax, "local_devices", devices)
    monkeypatch.setattr(lax, "platform_dependent", lambda *args, default, **_: default(*args))


@pytest.fixture
def read_back(monkeypatch):
    """The shapes of the JAX arrays that this thread reads. On a CPU no transfer guard sees them."""
    shapes, array_type, thread = [], type(jnp.zeros(0)), threading.current_thread()

    def spy(read):
        def spying(x, *args, **options):
            if isinstance(x, array_type) and threading.current_thread() is thread:
                shapes.append(x.shape)
            return read(x, *args, **options)

        return spying

    monkeypatch.setattr(array_type, "_value", property(spy(array_type._value.fget)))
    monkeypatch.setattr(np, "asarray", spy(np.asarray))
    monkeypatch.setattr(np, "array", spy(np.array))
    return shapes


@pytest.fixture
def callbacks(monkeypatch):
    """An entry for each of the library's callbacks that is traced."""
    traced, call = [], callback._call
    monkeypatch.setattr(callback, "_call", lambda *args: traced.append(args) or call(*args))
    return traced


def data_sharding():
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:4])
    return jax.NamedSharding(mesh, jax.P("data"))


def on_device(steps, seed=0):
    return draw(jsd.DeviceLoader(DATA, 4), steps, seed)


def test_a_refill_is_a_loop_around_the_portable_callback():
    loader = jsd.HostLoader(DATA, 4, cached_batches=5)
    text = str(jax.make_jaxpr(loader.get_batch)(loader.init_state(0)))
    assert "pure_callback" in text.partition("while[")[2]
    assert "cond[" not in text


@pytest.mark.parametrize("devices", [1, 4])
def test_a_refill_gives_the_right_rows_with_one_callback_a_block(devices, monkeypatch):
    calls, pack = [], callback.Wire.pack
    monkeypatch.setattr(callback.Wire, "pack", lambda *a, **k: calls.append(1) or pack(*a, **k))
    sharding = data_sharding() if devices > 1 else None
    loader = jsd.HostLoader(DATA, 4, cached_batches=5, sharding=sharding)
    assert_same(draw(loader, 33), on_device(33))
    assert len(calls) == 7 * devices


def test_chains_that_refill_at_different_steps_keep_their_own_blocks():
    def run(loader):
        first, second = loader.init_state(1), loader.init_state(2)
        for _ in range(2):
            second, _ = loader.get_batch(second)
        stack = jax.tree.map(lambda *x: jnp.stack(x), first, second)
        return jax.device_get(jax.vmap(lambda state: run_batches(loader, state, 10)[1])(stack))

    loader = jsd.HostLoader(DATA, 4, cached_batches=5)
    assert_same(run(loader), run(jsd.DeviceLoader(DATA, 4)))
    # One for the eager steps, then the first chain at steps 0 and 5, and the second at 3 and 8.
    assert loader.stats().blocks_served == 5


def test_a_gradient_passes_through_a_refill():
    loader = jsd.HostLoader(DATA, 4, cached_batches=5)

    def loss(scale):
        def step(carry, _):
            state, batch = loader.get_batch(carry[0])
            return (state, carry[1] + scale * batch["x"].sum()), None

        return lax.scan(step, (loader.init_state(0), 0.0), length=ROWS // 4)[0][1]

    assert jax.grad(loss)(1.0) == DATA["x"].sum()


def test_a_stream_gives_each_item_once():
    with jsd.streams.StreamLoader(jsd.streams.from_iterable(range(40)), 2, cached_batches=3) as s:
        batches, _ = run_batches(s, s.init_state(), 20)[1]
        assert batches.ravel().tolist() == list(range(40))


@pytest.mark.parametrize("information", [False, True])
@pytest.mark.parametrize("data", [DATA, jsd.from_arrays(DATA).map(dict)], ids=["plain", "mapped"])
def test_iterate_feeds_a_step_with_sharded_parameters(make_loader, data, information):
    weights = jax.device_put(np.ones((4, 3), np.float32), data_sharding())

    @jax.jit
    def step(weights, batch):
        return (weights * (batch[0] if information else batch)["x"]).sum()

    with make_loader(data, 4).iterate(0, information=information) as batches:
        assert sum(step(weights, batch) for batch in batches) == DATA["x"].sum()
        with pytest.raises(ValueError, match="incompatible devices"):
            step(weights, jax.device_put(next(batches), jax.devices()[0]))


@pytest.mark.parametrize("read", [np.asarray, jax.device_get, int, bool], ids=lambda f: f.__name__)
def test_each_way_to_read_an_array_back_would_be_seen(read_back, read):
    (np.asarray if read.__name__ == "asarray" else read)(jnp.ones((), int))
    assert read_back


@pytest.mark.parametrize("information", [False, True])
def test_iterate_reads_nothing_back_within_an_epoch(make_loader, read_back, information):
    loader = make_loader(DATA, 5, order=jsd.Shuffle("pad"))
    with loader.iterate(0, information=information) as batches:
        counts = [len(read_back) for _ in batches]
    assert len(counts) == 20
    assert counts[0] == counts[-2]  # The last batch is padded, so its mask may be read.


def test_a_host_loader_keeps_masks_that_only_cut_off_padding_on_the_host(read_back):
    with jsd.HostLoader(DATA, 16, order=jsd.Poisson(0.02)).iterate(0) as batches:
        read_back.clear()
        assert len({len(next(batches)["y"]) for _ in range(20)}) > 1
    assert read_back == []


@pytest.mark.parametrize("kind", [jsd.DeviceLoader, jsd.HostLoader])
def test_eager_get_batch_reads_nothing_back(kind, read_back):
    loader = kind(DATA, 4)
    state, first = loader.get_batch(loader.init_state(0), information=True)
    batches = [jax.block_until_ready(first)]
    read_back.clear()
    for _ in range(29):
        state, batch = loader.get_batch(state, information=True)
        batches.append(batch)
    assert read_back == []
    assert_same(jax.tree.map(lambda *x: np.stack(x), *batches), on_device(30))


@pytest.mark.parametrize("as_name", [True, False])
def test_a_default_device_that_is_the_cpu_gets_the_small_state_of_a_cpu(as_name):
    def state_bytes():
        state = jsd.HostLoader(np.zeros((1000, 64), np.float32), 32).init_state(0)
        return sum(x.nbytes for x in jax.tree.leaves(state))

    assert state_bytes() > 2**21
    with jax.default_device("cpu" if as_name else jax.devices("cpu")[0]):
        assert state_bytes() < 2**18
        with jsd.HostLoader(DATA, 4).iterate(0) as batches:
            assert_same(next(batches), jax.tree.map(lambda x: x[0], on_device(1)[0]))


def by_scan(loader, fn):
    def step(total, batch, info, x):
        return total + fn(batch["y"]).sum(), None

    return loader.scan(step, loader.init_state(0), jnp.int32(0), steps=ROWS // 4)[1]


def by_map_all(loader, fn):
    return loader.map_all(lambda row: fn(row["y"])).sum()


def by_sum_all(loader, fn):
    return loader.sum_all(lambda row: fn(row["y"]))


each_loop = pytest.mark.parametrize("loop", [by_scan, by_map_all, by_sum_all])


@each_loop
@pytest.mark.parametrize("on_mesh", [False, True])
def test_a_loop_outside_jit_needs_no_callback(loop, on_mesh, callbacks):
    loader = jsd.HostLoader(
        DATA, 4, cached_batches=6, sharding=data_sharding() if on_mesh else None
    )
    assert loop(loader, jnp.negative) == -DATA["y"].sum()
    assert not callbacks
    jax.make_jaxpr(lambda: loop(loader, jnp.negative))()
    assert callbacks


@each_loop
def test_a_loop_outside_jit_sends_the_next_block_while_this_one_computes(loop, monkeypatch):
    events, device_put, array_type = [], jax.device_put, type(jnp.zeros(0))
    wait = array_type.block_until_ready

    def sending(tree, *args, **options):
        if hasattr(tree, "rows"):
            events.append("send")
        return device_put(tree, *args, **options)

    monkeypatch.setattr(jax, "device_put", sending)
    monkeypatch.setattr(array_type, "block_until_ready", lambda x: events.append("wait") or wait(x))
    with jsd.HostLoader(DATA, 4, order=jsd.Sequential(), cached_batches=6) as loader:
        assert loop(loader, jnp.negative) == -DATA["y"].sum()
    assert events == ["send", *["send", "wait"] * 3, "wait"]


@pytest.mark.parametrize("kind", [jsd.HostLoader, jsd.DeviceLoader])
@pytest.mark.parametrize("options", [{}, {"chains": 3, "count": 2, "burn_in": 7, "thin": 5}])
def test_a_run_discards_the_steps_that_fill_up_a_leg(kind, options, tmp_path):
    def step(carry, batch, info, key):
        carry = {"sum": carry["sum"] + batch["y"].sum(), "key": key}
        return carry, (carry["sum"], jnp.where(carry["sum"] < 0, jnp.nan, 0.0))

    shape = (3,) if options else ()
    start = {"sum": jnp.zeros(shape, int), "key": jax.random.split(jax.random.key(0), shape)}
    loader = kind(DATA, 4)
    for steps in (1, 30, 157):
        found = jsd.run(loader, step, start, tmp_path, steps=steps, **options)
    with jax.default_device(jax.devices("cpu")[0]):
        wanted = jsd.run(kind(DATA, 4), step, start, steps=157, **options)
    assert_same(found.samples, wanted.samples)
    assert_same(found.carry["sum"], wanted.carry["sum"])
    assert (found.carry["key"] == wanted.carry["key"]).all()


def test_a_run_takes_no_surplus_step_that_has_an_effect():
    seen = []

    def step(carry, batch, info, key):
        jax.debug.callback(seen.append, carry)
        return carry + 1, None

    jsd.run(jsd.HostLoader(DATA, 4), step, jnp.int32(0), steps=3)
    assert sorted(map(int, seen)) == [0, 1, 2]
