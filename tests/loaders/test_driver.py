"""What all the loops that Python drives have in common."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sgmc_data as jsd
from jax_sgmc_data.loaders.sizes import DONATED_BYTES
from tests.support import assert_same, run_python

ROWS = np.arange(100, dtype=np.float32)


def add(carry, batch, info, _):
    return jax.tree.map(lambda x: x + batch.sum(), carry), batch[0]


LOOPS = {
    "scan": lambda loader, state, carry: loader.scan(add, state, carry, steps=40)[1],
    "run": lambda loader, state, carry: jsd.run(loader, add, carry, steps=40).carry,
    "map_all": lambda loader, state, carry: loader.map_all(jnp.negative),
    "sum_all": lambda loader, state, carry: loader.sum_all(jnp.negative),
    "iterate": lambda loader, state, carry: list(loader.iterate(state)),
}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("on_mesh", [False, True])
def test_a_transfer_guard_lets_the_rows_through(loop, on_mesh):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    sharding = jax.NamedSharding(mesh, jax.P("data")) if on_mesh else None
    loader = jsd.HostLoader(ROWS, 10, cached_batches=3, sharding=sharding)
    arguments = loader, loader.init_state(0), jnp.zeros(3)
    with jax.transfer_guard("disallow"):
        found = LOOPS[loop](*arguments)
    assert_same(found, LOOPS[loop](*arguments))


@pytest.mark.parametrize("loop", ["scan", "run"])
@pytest.mark.parametrize("make", [jnp.zeros, np.zeros])
def test_a_large_carry_is_updated_in_place_but_not_the_users(loop, make):
    mine = make(DONATED_BYTES, np.float32)
    loader = jsd.HostLoader(ROWS, 10, cached_batches=3)
    carry = LOOPS[loop](loader, loader.init_state(0), (mine, mine))
    assert [np.unique(x).tolist() for x in (mine, *carry)] == [[0], *[[4 * ROWS.sum()]] * 2]


def test_a_source_that_fails_leaves_a_checkpoint_of_a_large_carry(tmp_path):
    class Failing:
        spec = jax.ShapeDtypeStruct((), np.float32)

        def __len__(self):
            return 100_000

        def read(self, indices):
            if indices.tolist() == list(range(200, 210)):
                raise OSError("the disk is gone")
            return indices.astype(np.float32)

    loader = jsd.HostLoader(Failing(), 10, order=jsd.Sequential(), cached_batches=1)
    with pytest.raises(OSError, match="the disk is gone"):
        jsd.run(loader, add, jnp.zeros(DONATED_BYTES), tmp_path, steps=40)
    saved = jsd.open_run(tmp_path)
    assert (saved.steps, saved.carry[0]) == (20, sum(range(200)))


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["scan", "run"])
def test_a_large_carry_is_held_twice_at_most(loop, tmp_path):
    code = """
        import resource, sys, jax.numpy as jnp, numpy as np, jax_sgmc_data as jsd
        loader = jsd.HostLoader(np.ones(100, np.float32), 10, cached_batches=2)
        step = lambda carry, batch, info, _: (carry + batch.sum(), batch[0])
        def go(carry, name, steps):
            if sys.argv[1] == "scan":
                return loader.scan(step, loader.init_state(0), carry, steps=steps)[1].size
            return jsd.run(loader, step, carry, sys.argv[2] + name, steps=steps).carry.size
        go(jnp.zeros(5), "/small", 2)
        carry = jnp.ones(2**26).block_until_ready()
        before = resource.getrusage(0).ru_maxrss
        go(carry, "/large", 10), go(carry, "/large", 20)
        print((resource.getrusage(0).ru_maxrss - before) * 1024 / carry.nbytes)
    """
    # A run that goes on also holds the checkpoint, while it copies that.
    assert float(run_python(code, loop, tmp_path)) < (1.3 if loop == "scan" else 2.3)


def test_a_jax_without_a_cpu_is_refused_by_name():
    loader = jsd.HostLoader(ROWS, 10)
    state, before = loader.init_state(0), jax.config.jax_platforms
    jax.config.update("jax_platforms", "cuda")
    try:
        with pytest.raises(RuntimeError, match="Set JAX_PLATFORMS=cuda,cpu"):
            loader.get_batch(state)
    finally:
        jax.config.update("jax_platforms", before)
