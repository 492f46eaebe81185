"""`split_rows=True`: each device holds a part of the rows, and draws from it."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sgmc_data as jsd
from tests.loaders.devices.meshes import (
    ORDERS,
    ROWS,
    assert_split,
    make_sharding,
    noisy_data,
)
from tests.support import ROOT, assert_same, draw, run_batches

PARTS = np.repeat(np.arange(4), [10, 9, 9, 9])


def split(data, batch_size=8, mesh="4x2-auto", **options):
    sharding = make_sharding(mesh)
    return jsd.DeviceLoader(data, batch_size, sharding=sharding, split_rows=True, **options)


@pytest.mark.parametrize(
    "order", [name for name in ORDERS if name not in ("sequential", "mixture")]
)
def test_each_device_draws_its_own_rows_with_unbiased_weights(order):
    order, size = (jsd.Poisson(0.3), 40) if order == "poisson" else (ORDERS[order], 16)
    loader, chains = split(np.arange(ROWS), size, "4-auto", order=order), 4000
    states = loader.seek(loader.init_state(0, chains), 2)
    batch, info = jax.device_get(jax.vmap(lambda s: loader.get_batch(s, True)[1])(states))
    assert_same(batch, info.index)
    assert (PARTS[batch] == np.arange(size) // (size // 4)).all()
    assert (info.weight[~info.mask] == 0).all()
    totals = np.zeros((chains, ROWS))
    np.add.at(totals, (np.arange(chains)[:, None], batch), info.weight)
    errors = np.abs(totals.mean(0) - 1)
    assert (errors <= 4.5 * totals.std(0) / np.sqrt(chains) + 1e-5).all()
    assert errors.max() < 0.25


@pytest.mark.parametrize("mesh", ["4x2-auto", "2x4-explicit", "2x2-reversed"])
def test_an_epoch_gives_each_row_once_and_parts_differ(mesh):
    loader = split(noisy_data(), mesh=mesh, order=jsd.Shuffle("pad"))
    batch, info = draw(loader, loader.steps_per_epoch)
    assert sorted(batch["i"][info.mask]) == list(range(ROWS))
    assert len(np.unique(batch["jax"])) == batch["jax"].size
    assert (batch["i"][:, 2:4] + 9 != batch["i"][:, 4:6]).any()
    assert_split(loader.get_batch(loader.init_state(0), True)[1], make_sharding(mesh))
    assert np.concatenate([x["i"] for x in loader.iterate(0)]).tolist() == [*batch["i"][info.mask]]


def test_a_device_holds_only_its_part_and_the_step_has_no_collective():
    loader = split(np.zeros((4000, 50), np.float32), order=jsd.Weighted(np.ones(4000)))
    held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(loader))
    assert loader.stats().bytes_held == 1000 * 200 < held < 1000 * 220

    def run(loader, state):
        return loader.scan(lambda c, x, *_: (c, x), state, None, steps=4), loader.get_batch(state)

    text = jax.jit(run).lower(loader, loader.init_state(0)).compile().as_text()
    assert "gather(" in text
    assert not [name for name in ("all-", "collective-") if name in text]


@pytest.mark.parametrize("mesh", ["4x2-auto", "2x4-explicit"])
@pytest.mark.parametrize("kind", ["numpy", "jax", "sharded", "windows"])
def test_full_passes_cover_each_row_once(kind, mesh):
    values = np.arange(44.0)
    data = {
        "numpy": lambda: values,
        "jax": lambda: jnp.asarray(values),
        "sharded": lambda: jax.device_put(values, make_sharding(mesh)),
        "windows": lambda: jsd.from_arrays(values).windows(6).map(lambda window: window[0]),
    }[kind]()
    loader = split(
        jsd.from_arrays(data).take(ROWS) if kind != "windows" else data.take(ROWS), 8, mesh
    )
    np.testing.assert_array_equal(loader.map_all(jnp.negative), -values[:ROWS])
    assert loader.sum_all(jnp.square) == (values[:ROWS] ** 2).sum()


def test_the_checkpoint_names_the_number_of_parts():
    loader = split(np.arange(ROWS))
    saved = loader.save_state(run_batches(loader, loader.init_state(0), 3)[0])
    assert saved["parts"] == 4
    other = split(np.arange(ROWS), mesh="2x4-explicit")
    assert_same(run_batches(other, other.load_state(saved), 4)[1][0], draw(loader, 7)[0][3:])
    for stranger in (split(np.arange(ROWS), mesh="8-explicit"), jsd.HostLoader(np.arange(ROWS), 8)):
        with pytest.raises(ValueError, match=r"rows in 4 part\(s\), not [81]"):
            stranger.load_state(saved)
    with pytest.raises(ValueError, match=r"rows in 1 part\(s\), not 4"):
        loader.load_state(stranger.save_state(stranger.init_state(0)))


def test_what_cannot_be_split_is_refused():
    with pytest.raises(ValueError, match="needs a sharding"):
        jsd.DeviceLoader(np.arange(ROWS), 8, split_rows=True)
    with pytest.raises(ValueError, match="3 rows cannot be split into 4"):
        split(np.arange(3))
    with pytest.raises(ValueError, match=r"each of 4 parts has 10 rows and gives 2.*3 classes"):
        split(np.arange(ROWS), order=ORDERS["stratified"])
    with pytest.raises(ValueError, match="has 5 weights, but the data has 37"):
        split(np.arange(ROWS), order=jsd.Weighted(np.ones(5)))
    with pytest.raises(ValueError, match="has 50 labels, but the data has 37"):
        split(np.arange(ROWS), order=jsd.Stratified(np.ones(50)))
    loader = split(np.arange(ROWS))
    with pytest.raises(ValueError, match=r"in 4 parts.*padding"):
        loader.get_batch(loader.init_state(0))
    with pytest.raises(ValueError, match="sharded already"):
        loader.shard(0, 2)


def test_a_datasets_batch_takes_split_rows():
    data = jsd.from_arrays(np.arange(16))
    batches = data.batch(8, sharding=make_sharding("4-auto"), split_rows=True)
    assert next(iter(batches)).tolist() == [0, 1, 4, 5, 8, 9, 12, 13]


@pytest.mark.parametrize("order", ["shuffle", "replacement", "weighted", "stratified"])
def test_a_checkpoint_of_format_1_goes_on_with_the_same_rows(order):
    saved = json.loads((ROOT / "tests/fixtures/checkpoints_v1_parts.json").read_text())[order]
    loader = split(np.arange(ROWS), 16, order=ORDERS[order])
    rows = run_batches(loader, loader.load_state(saved["checkpoint"]), 2)[1][0]
    assert rows.tolist() == saved["rows"]
