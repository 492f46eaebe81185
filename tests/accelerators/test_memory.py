"""What compiled programs copy: never the table, and no block on a step that does not refill."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sgmc_data as jsd
from jax_sgmc_data.bridge import refill
from jax_sgmc_data.inference.legs import Layout, TracedStep, take_leg
from jax_sgmc_data.loaders.loader import plan_and_store
from jax_sgmc_data.loaders.loops import scan_block
from tests.accelerators import loops
from tests.accelerators.loops import CHAINS, mesh_sharding, over_chains, table, work

BATCH = 32
TABLES = {
    "images": ((50_000, 32, 32, 3), np.uint8),
    "narrow": ((581_012, 54), np.float32),
    "wide": ((100_000, 512), np.float32),
}
VIEWS = {
    "rows": lambda data: data,
    "windows": lambda data: data.windows(4),
    "groups": lambda data: data.group_by(np.arange(len(data)) // 5),
}
compiled = pytest.mark.only("gpu", "tpu")


@functools.lru_cache(maxsize=1)
def large_loader(name, view="rows", on_mesh=False):
    """A device loader, and the bytes of its table."""
    shape, dtype = TABLES[name]
    data = table(*shape, dtype=dtype)
    sharding = mesh_sharding() if on_mesh else None
    loader = jsd.DeviceLoader(VIEWS[view](jsd.from_arrays(data)), BATCH, sharding=sharding)
    return loader, data["x"].nbytes


@pytest.fixture
def temporaries(target, record_property):
    def measure(fn, *args):
        size = target.compile(fn, *args).temporaries
        record_property("temporaries", size)
        return size

    return measure


@compiled
@pytest.mark.parametrize(
    "loop", [loops.get_batch, loops.gather, loops.lax_scan, loops.scan, loops.gradient_of_sum_all]
)
@pytest.mark.parametrize("name", TABLES)
def test_temporaries_stay_below_a_tenth_of_the_table(temporaries, name, loop):
    loader, size = large_loader(name)
    assert temporaries(loop, loader, loader.init_state(0)) < size / 10


@compiled
@pytest.mark.parametrize("name", ["images", "narrow"])
@pytest.mark.parametrize(("view", "on_mesh"), [("windows", 0), ("groups", 0), ("rows", 1)])
def test_so_do_those_of_chains_over_views_and_meshes(temporaries, name, view, on_mesh):
    loader, size = large_loader(name, view, on_mesh)
    assert temporaries(over_chains(loops.scan), loader, loader.init_state(0, CHAINS)) < size / 10


@compiled
def test_shuffling_the_table_itself_would_be_seen(temporaries):
    def naive(images, order):
        batches = images[order].reshape(-1, 50, *images.shape[1:])
        return jax.lax.map(work, batches)

    images = jax.ShapeDtypeStruct(*TABLES["images"])
    assert temporaries(naive, images, np.arange(50_000, dtype=np.int32)) > images.size / 10


@pytest.mark.only("tpu")
def test_a_gather_from_images_that_keep_their_shape_would_be_seen(temporaries):
    images = jax.ShapeDtypeStruct(*TABLES["images"])
    size = temporaries(lambda images, rows: work(images[rows]), images, jnp.arange(BATCH))
    assert size > images.size / 10


@pytest.mark.parametrize("view", VIEWS)
def test_images_reach_the_compiler_as_flat_rows(target, view):
    loader = jsd.DeviceLoader(VIEWS[view](jsd.from_arrays(table(500, 32, 32, 3))), BATCH)
    text = target.lower(loops.scan, loader, loader.init_state(0)).as_text()
    assert set(re.findall(r"tensor<500x([\dx]+)xf32>", text)) == {"3072"}


# The copies of a host loader's block. The tests count whatever writes more than a few batches.

BLOCK = 250
LARGE = 4 * CHAINS * BATCH * 54
DATA = table(50_000, 54)


def host_program(target, loop, chains=None, sharding=None, **jit_options):
    loader = jsd.HostLoader(DATA, BATCH, sharding=sharding)
    state = loader.init_state(0, chains)
    assert state.cache.block.rows["x"].size > 4 * LARGE  # So a copy of any one shard counts.
    return target.compile(over_chains(loop) if chains else loop, loader, state, **jit_options)


def assert_steps_are_light(program):
    assert program.calls_host
    assert not any(x.calls_host for x in program.each_step())
    assert program.writes_each_step(LARGE) == []


@pytest.mark.only("gpu")
@pytest.mark.parametrize("loop", [loops.lax_scan, loops.scan])
@pytest.mark.parametrize("chains", [None, CHAINS])
@pytest.mark.parametrize("on_mesh", [False, True])
def test_a_step_neither_copies_the_block_nor_calls_the_host(target, loop, chains, on_mesh):
    assert_steps_are_light(host_program(target, loop, chains, mesh_sharding() if on_mesh else None))


@pytest.mark.only("gpu")
@pytest.mark.parametrize("name", loops.OTHER_FEEDS)
def test_nor_does_a_step_of_a_stream_or_of_jax_sgmc(target, name):
    with loops.OTHER_FEEDS[name](DATA, BATCH, BLOCK) as (run, state):
        assert_steps_are_light(target.compile(run, state))


@pytest.mark.only("gpu")
def test_a_step_from_python_copies_the_block_once_unless_the_state_is_donated(target):
    copies = host_program(target, loops.get_batch).writes_each_step(LARGE)
    rows_and_draw = ["copy f32", "copy u32"]
    assert sorted(copy.partition("[")[0] for copy in copies) == rows_and_draw
    assert_steps_are_light(host_program(target, loops.get_batch, donate_argnums=1))


@pytest.mark.only("gpu")
def test_a_refill_that_merges_on_every_step_would_be_seen(target, monkeypatch):
    def naive(fetch, needed, block):
        new = refill._by_cond(fetch, needed, jax.tree.map(jnp.zeros_like, block))
        return jax.tree.map(functools.partial(jnp.where, needed), new, block)

    monkeypatch.setattr(refill, "_by_loop", naive)
    assert host_program(target, loops.lax_scan).writes_each_step(LARGE)


@pytest.mark.only("gpu")
@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="later versions may not copy there")
def test_a_refill_by_cond_would_be_seen(target, monkeypatch, record_property):
    monkeypatch.setattr(refill, "_by_loop", refill._by_cond)
    copies = host_program(target, loops.lax_scan).writes_each_step(LARGE)
    record_property("copies", copies)
    assert copies


@pytest.mark.only("gpu")
def test_a_call_to_the_host_on_every_step_would_be_seen(target, monkeypatch):
    monkeypatch.setattr(refill, "_by_loop", lambda refill, needed, block: refill(block, needed))
    assert any(x.calls_host for x in host_program(target, loops.lax_scan).each_step())


def leg_of_a_run(kind, carry, step):
    """The program of `run`, as a function of the carry first, and its arguments."""
    loader = loops.LOADERS[kind](table(1000, 6), BATCH)
    plan, store = plan_and_store(loader)
    sizes = store.sizes(plan).run(chains=1, count=1, platform=plan.placement.platform)
    layout = Layout(None, None, 3, sizes, plan.placement)
    block = store.block_spec(plan, sizes.block, 1) if kind == "host" else None

    def leg(carry, loader, *arguments):
        plan, store = plan_and_store(loader)
        return take_leg(store, plan, TracedStep(step), carry, *arguments, layout=layout)

    return leg, carry, loader, np.zeros((1, 2), np.uint32), block, np.zeros(7, np.uint32)


def nudge(carry, batch, info, _):
    return carry + batch["x"].mean(), carry[0]


@pytest.mark.only("gpu")
@pytest.mark.parametrize("kind", loops.LOADERS)
def test_no_step_of_a_run_waits_for_the_host(target, kind):
    text = target.compile(*leg_of_a_run(kind, np.zeros(100, np.float32), nudge)).text
    whiles = [line for line in text.splitlines() if " while(" in line]
    assert whiles
    assert all("known_trip_count" in line for line in whiles)
    assert " conditional(" not in text


@compiled
@pytest.mark.parametrize("loop", ["run", "scan"])
def test_a_driven_loop_holds_a_large_carry_once(target, loop):
    carry = jax.ShapeDtypeStruct((2**26,), np.float32)
    fn, *arguments = leg_of_a_run("host", carry, nudge)
    if loop == "scan":
        loader = arguments[1]
        plan, store = plan_and_store(loader)
        state = loader.init_state(0)
        fn = functools.partial(scan_block, store, plan, nudge, thin=1)
        arguments = carry, store.block_spec(plan, 16), state.cursor, np.int32(0), (state.key, None)
    program = target.compile(fn, *arguments, donate_argnums=0)
    assert program.temporaries < 2**24
    assert "input_output_alias" in program.text
