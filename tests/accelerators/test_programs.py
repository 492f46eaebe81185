"""Every loader, order and loop compiles, and calls the host in a way that the target has."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.buffer_callback import buffer_callback

import jax_sgmc_data as jsd
from jax_sgmc_data.loaders import loops as library_loops
from jax_sgmc_data.loaders.delivery import cut_and_map
from jax_sgmc_data.loaders.device_rows import Sparse
from jax_sgmc_data.loaders.loader import plan_and_store
from jax_sgmc_data.orders.schedule import Draw
from tests.accelerators import loops
from tests.accelerators.loops import CHAINS, LOADERS, mesh_sharding, over_chains, table, work
from tests.loaders.devices.meshes import AUTO, EXPLICIT, ORDERS, ROWS

DATA = table(1000, 6, 3)
GROUPS = np.arange(1000) // 13
LOOPS = [
    loops.get_batch,
    loops.count,
    loops.gather,
    loops.long_gather,
    loops.lax_scan,
    loops.scan,
    loops.thinned_scan_with_a_bar,
    loops.map_all,
    loops.gradient_of_sum_all,
    loops.seek,
]
each_loader = pytest.mark.parametrize("kind", LOADERS)


def callbacks(text):
    """The kinds of call to the host in a lowered program."""
    return set(re.findall(r"@(xla_\w*callback)|stablehlo\.(recv)", text))


def check(target, fn, *args, calls_host):
    portable = ("", "recv") if target.platform == "tpu" else ("xla_ffi_python_gpu_callback", "")
    assert callbacks(target.check(fn, *args)) == ({portable} if calls_host else set())


def check_loop(target, loop, loader, chains=None):
    calls_host = isinstance(loader, jsd.HostLoader) or loop is loops.thinned_scan_with_a_bar
    loop = over_chains(loop) if chains else loop
    check(target, loop, loader, loader.init_state(0, chains), calls_host=calls_host)


@each_loader
@pytest.mark.parametrize("loop", LOOPS)
def test_loops(target, kind, loop):
    check_loop(target, loop, LOADERS[kind](DATA, 8))


@each_loader
@pytest.mark.parametrize("loop", [loops.lax_scan, loops.count, loops.gather, loops.scan])
def test_loops_over_chains(target, kind, loop):
    check_loop(target, loop, LOADERS[kind](DATA, 8), CHAINS)


def test_the_list_of_orders_is_complete():
    exported = (getattr(jsd, name) for name in jsd.__all__ if name != "Order")
    orders = {x for x in exported if isinstance(x, type) and issubclass(x, jsd.Order)}
    assert {type(order) for order in ORDERS.values()} == orders


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    # A host loader's order runs in NumPy, so one loop shows all that is compiled of it.
    ("kind", "loop"),
    [("device", loops.get_batch), ("device", loops.scan), ("host", loops.get_batch)],
)
def test_orders(target, kind, loop, order):
    check_loop(target, loop, LOADERS[kind](table(ROWS, 2), 8, order=ORDERS[order]))


@each_loader
@pytest.mark.parametrize(
    ("axis_type", "sizes", "loop", "chains"),
    [
        (AUTO, {"data": 4}, loops.lax_scan, None),
        (AUTO, {"data": 4}, loops.lax_scan, CHAINS),
        (AUTO, {"data": 4}, loops.count, None),
        (AUTO, {"data": 4}, loops.gather, None),
        (AUTO, {"data": 4}, loops.map_all, None),
        (AUTO, {"data": 2, "model": 2}, loops.scan, None),
        (EXPLICIT, {"data": 4}, loops.scan, None),
        (EXPLICIT, {"data": 4}, loops.gradient_of_sum_all, None),
        (EXPLICIT, {"model": 2, "data": 2}, loops.get_batch, None),
    ],
    ids=lambda x: "x".join(x) if isinstance(x, dict) else None,
)
def test_meshes(target, kind, axis_type, sizes, loop, chains):
    loader = LOADERS[kind](DATA, 8, sharding=mesh_sharding(axis_type, **sizes))
    check_loop(target, loop, loader, chains)


@pytest.mark.parametrize("loop", [loops.lax_scan, loops.scan, loops.map_all])
def test_split_rows(target, loop):
    check_loop(target, loop, jsd.DeviceLoader(DATA, 8, sharding=mesh_sharding(), split_rows=True))


@each_loader
def test_shards_in_the_users_shard_map(target, kind):
    def on_each_device(loader, seed):
        shard = loader.shard(lax.axis_index("data"), 4)
        return lax.psum(loops.lax_scan(shard, shard.init_state(seed))[1], "data")

    def run(loader, seed):
        mesh = jax.typeof(seed).sharding.mesh
        return jax.shard_map(on_each_device, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(
            loader, seed
        )

    seed = jax.device_put(0, mesh_sharding().update(spec=jax.P()))
    check(target, run, LOADERS[kind](DATA, 8), seed, calls_host=kind == "host")


def augmented(data):
    steps = jsd.augment.random_crop(8, 2), jsd.augment.random_flip(), jsd.augment.normalize()
    return data.random_map(jsd.augment.compose(*steps))


DATASETS = {
    "windows": lambda: jsd.from_arrays(DATA).windows(5),
    "windows in groups": lambda: jsd.from_arrays(DATA).windows(5, groups=GROUPS),
    "segments": lambda: jsd.from_arrays(DATA).segments(4, buffer=2, groups=GROUPS),
    "groups": lambda: jsd.from_arrays(DATA).group_by(GROUPS),
    "repeated rows": lambda: jsd.from_arrays(DATA).select(np.arange(5000) % 1000),
    "augmented": lambda: augmented(jsd.from_arrays(np.zeros((100, 8, 8, 3), np.uint8))),
    "narrow types": lambda: [
        np.zeros((100, 3), x) for x in (bool, np.int8, np.float16, jnp.bfloat16, np.complex64)
    ],
    "an empty field": lambda: {"x": np.zeros((100, 0), np.float32), "y": np.arange(100)},
}


@each_loader
@pytest.mark.parametrize("name", DATASETS)
def test_datasets(target, kind, name):
    check_loop(target, loops.lax_scan, LOADERS[kind](DATASETS[name](), 8))


@pytest.mark.parametrize("dtype", [np.float32, bool])
def test_sparse_rows(target, dtype):
    numbers = np.arange(101, dtype=np.int32)
    identity = Sparse(
        numbers[:-1], np.diff(numbers), (numbers[:-1], np.ones(100, dtype)), 100, longest=1
    )
    check(target, Sparse.take, identity, numbers[:24].reshape(3, 8), calls_host=False)


@each_loader
def test_64_bits(target, kind):
    with jax.enable_x64():
        loader = LOADERS[kind]({"x": np.zeros((100, 3)), "y": np.arange(100)}, 8)
        check_loop(target, loops.lax_scan, loader)


@pytest.mark.parametrize("on_mesh", [False, True])
def test_the_programs_that_python_drives_have_no_callback(target, on_mesh):
    def on_one_block(loader, state, done):
        plan, store = plan_and_store(loader)
        block, args = state.cache.block.unpack(), library_loops.RowArguments(None, ())
        zeros, place = library_loops.zero_sums(store, plan, work, args), (state.cursor, done)
        return (
            library_loops.scan_block(
                store,
                plan,
                loops.scan_step,
                jnp.float32(0),
                block,
                *place,
                (state.key, None),
                thin=3,
            ),
            library_loops.map_block(store, plan, work, None, block, *place, args),
            library_loops.sum_block(store, plan, work, zeros, block, *place, args),
        )

    loader = jsd.HostLoader(DATA, 8, sharding=mesh_sharding() if on_mesh else None)
    check(target, on_one_block, loader, loader.init_state(0), np.int32(0), calls_host=False)


@each_loader
def test_the_program_of_iterate_on_a_mesh(target, kind):
    def some_batches(loader, state):
        plan, store = plan_and_store(loader)
        at = plan.position(state.key, state.cursor)
        block = state.cache and jax.tree.map(lambda x: x[:3], state.cache.block.unpack())
        return cut_and_map(store, plan, block, at.pack(), length=3, wanted=Draw(True, True, True))

    loader = LOADERS[kind](DATA, 8, sharding=mesh_sharding())
    check(target, some_batches, loader, loader.init_state(0), calls_host=False)


@pytest.mark.parametrize("name", loops.OTHER_FEEDS)
def test_streams_and_the_names_of_jax_sgmc(target, name):
    with loops.OTHER_FEEDS[name](DATA, 8, 16) as (run, state):
        check(target, run, state, calls_host=True)


def test_the_callback_that_only_suits_a_cpu_would_be_seen(target):
    def naive(x):
        return buffer_callback(lambda *_: None, jax.ShapeDtypeStruct((3,), np.float32))(x)

    # A TPU has none, and a GPU would hand device memory to NumPy.
    with pytest.raises((AssertionError, ValueError), match=r"buffer_.*callback"):
        check(target, naive, np.int32(0), calls_host=True)


@pytest.mark.only("tpu", "tpu-lowering")
def test_results_of_several_ranks_would_fail_on_a_mesh(target):
    def fetching(*shapes):
        def fetch(x):
            spec = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
            return jax.pure_callback(lambda _: None, spec, x)

        def run(x):
            mesh, split = jax.typeof(x).sharding.mesh, jax.P("data")
            return jax.shard_map(fetch, mesh=mesh, in_specs=split, out_specs=split)(x)

        return run

    x = jax.device_put(np.zeros(4), mesh_sharding())
    target.check(fetching((6,), (2,)), x)
    with pytest.raises(Exception, match="rank"):
        target.check(fetching((2, 3), (2,)), x)
