"""A user's own host loader, whose state lives on the host."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jax_sgmc_data import compat
from tests.compat.scripts import arrays, blocks, counter, run


def test_full_pass_is_differentiated():
    mapper_fn, _ = compat.full_data_mapper(counter(compat), 3, 3)

    def total(t):
        return mapper_fn(lambda batch, carry: (t**2 * batch["x"], carry), None)[0].sum()

    assert jax.jit(jax.grad(total))(2.0) == 180


@pytest.mark.filterwarnings("always")
def test_old_state_warns_and_gets_the_next_block():
    init_fn, batch_fn, _ = compat.random_reference_data(counter(compat), 1, 1)
    spent, _ = batch_fn(init_fn())
    jax.block_until_ready(batch_fn(spent))
    with pytest.warns(UserWarning, match="old state"):
        assert batch_fn(spent)[1]["x"].item() == 2


def test_old_state_is_an_error_with_verify_calls():
    init_fn, batch_fn, _ = compat.random_reference_data(counter(compat), 1, 1, verify_calls=True)
    spent, _ = batch_fn(init_fn())
    jax.block_until_ready(batch_fn(spent))
    with pytest.raises((RuntimeError, ValueError), match="Counter cannot replay"):
        jax.block_until_ready(batch_fn(spent))


def test_nested_passes_get_chains_of_their_own_and_return_them():
    loader = counter(compat)
    mapper_fn, _ = compat.full_data_mapper(loader, 3, 3)

    def scaled(batch, carry):
        total = mapper_fn(lambda batch, carry: (batch["x"], carry), None)[0].sum()
        return total * batch["x"][:, 0], carry

    program = jax.jit(lambda: mapper_fn(scaled, None)[0])
    for _ in range(3):
        assert program().tolist() == list(range(0, 450, 45))
        jax.effects_barrier()
    assert len(loader.chains) == 2


def test_subclass_of_a_built_in_loader_keeps_its_get_batches():
    class Shifted(compat.NumpyDataLoader):
        def get_batches(self, chain_id):
            batches, masks = super().get_batches(chain_id)
            return batches | {"x": np.asarray(batches["x"]) + 100}, masks

    loader, plain = Shifted(**arrays()), compat.NumpyDataLoader(**arrays())
    init_fn, batch_fn, _ = compat.random_reference_data(loader, 2, 3)
    state, drawn = run(batch_fn, init_fn(shuffle=True, in_epochs=True), 6)
    x, mask = blocks(plain, plain.register_random_pipeline(2, 3, True, True), 3)
    assert_array_equal(drawn, (x + 100, mask))
    assert loader.save_state(state.chain_id) == plain.save_state(0)
    with pytest.raises(TypeError, match="Pass the chain's id"):
        loader.save_state(state)


def test_large_blocks_cross_in_a_mapper():
    mapper_fn, _ = compat.full_data_mapper(counter(compat, width=50_000), 2, 3)
    sums, _ = jax.jit(lambda: mapper_fn(lambda b, c: (jnp.sum(b["x"], 1), c), None))()
    assert sums.tolist() == list(range(0, 500_000, 50_000))


def test_block_of_the_wrong_shape_is_refused():
    loader = counter(compat, width=2)
    loader._format = {"x": jax.ShapeDtypeStruct((3,), np.int32)}
    with pytest.raises(ValueError, match=r"Counter.get_batches returned .*\(2, 4, 2\)"):
        compat.random_reference_data(loader, 2, 4)[0]()


REPLICAS = """
import warnings
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
from jax_sgmc_data import compat
from tests.compat.scripts import arrays, counter, run, stack

for loader, options in [(counter(compat), {}), (compat.NumpyDataLoader(**arrays()), {"seed": 0})]:
    init_fn, batch_fn, _ = compat.random_reference_data(loader, 2, 3, verify_calls=True)
    states = stack([init_fn(**options)] * 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        x = jax.pmap(lambda state: run(batch_fn, state, 6, device_count=2)[1][0])(states)
    assert any("device_count is 2" in str(w.message) for w in caught)
    expected = loader.get_batches(loader.register_random_pipeline(6, 3, **options))[0]["x"]
    np.testing.assert_array_equal(x, [expected] * 2)
"""


def test_copies_of_a_state_on_two_devices_get_the_same_batches(request):
    subprocess.run([sys.executable, "-c", REPLICAS], check=True, cwd=request.config.rootpath)
