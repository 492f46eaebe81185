import collections
import pickle

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest

import jax_sgmc_data as jsd
from examples import molecules as example
from tests.orders.draws import assert_mean
from tests.support import assert_same, draw


def tokens(lengths):
    """Each token is its own number."""
    values = np.arange(np.sum(lengths), dtype=np.int32)
    return jsd.from_arrays({"x": jsd.ragged(values, lengths), "y": np.arange(len(lengths))})


def everything(data):
    return data.read(np.arange(len(data)))


@pytest.mark.parametrize("slots", [None, 1, 3, 50])
@pytest.mark.parametrize("split", [False, True])
def test_every_entry_is_in_one_pack_with_its_row_and_place(split, slots):
    rng = np.random.default_rng(0)
    for size in (1, 4, 4, 4, 7, 7, 16):
        count = rng.integers(1, 40)
        lengths = rng.integers(0, (3 * size if split else size) + 1, count)
        lengths *= rng.random(count) < 0.7
        pack = everything(tokens(lengths).pack(size, slots=slots, split=split, seed=size))
        width = pack.mask.shape[1]
        assert width == (slots or pack.mask.sum(axis=1).max())
        slot, x = pack.slot["x"], pack.rows["x"]
        real = slot < width
        assert sorted(x[real]) == list(range(lengths.sum()))
        assert (slot[~real] == width).all()
        assert (np.diff(slot) >= 0).all()
        rows = np.take_along_axis(pack.index, np.minimum(slot, width - 1), axis=1)
        firsts = np.cumsum(lengths) - lengths
        np.testing.assert_array_equal(x[real], (firsts[rows] + pack.position["x"])[real])
        np.testing.assert_array_equal(pack.rows["y"], pack.index)
        times = np.bincount(pack.index[pack.mask], minlength=count)
        packs_of_each = [
            real[rows == row].any() and len({*np.nonzero(real & (rows == row))[0]})
            for row in range(count)
        ]
        np.testing.assert_array_equal(times, np.maximum(packs_of_each, 1))
        assert split or (times == 1).all()


def test_packs_are_full():
    rng = np.random.default_rng(0)
    nodes = rng.integers(3, 201, 3000)
    edges = (nodes * rng.uniform(1.5, 4, len(nodes))).astype(int)
    fields = {
        "n": jsd.ragged(np.zeros(nodes.sum()), nodes),
        "e": jsd.ragged(np.zeros(edges.sum()), edges),
    }
    for room in ({"n": 256, "e": 1024}, {"n": 1024, "e": 2048}, {"n": 1024, "e": 2900}):
        count = len(jsd.from_arrays(fields).pack(room))
        assert max(nodes.sum() / room["n"], edges.sum() / room["e"]) / count > 0.95
    assert len(tokens(nodes).pack(128, split=True)) == -(-nodes.sum() // 128)


def test_many_rows_are_packed_in_lots():
    lengths = np.random.default_rng(0).integers(0, 9, 200_000)
    pack = everything(tokens(lengths).pack(32))
    np.testing.assert_array_equal(np.sort(pack.index[pack.mask]), np.arange(len(lengths)))
    assert (pack.slot["x"] < pack.mask.shape[1]).mean() > 0.99


def test_both_loaders_give_the_same_packs_and_they_pickle():
    packs = example.random_molecules(40).pack(example.SIZES, offsets=example.OFFSETS)
    expected = draw(jsd.DeviceLoader(packs, 2), 3)
    assert_same(draw(jsd.HostLoader(pickle.loads(pickle.dumps(packs)), 2), 3), expected)


@pytest.mark.parametrize("order", [jsd.Shuffle(), jsd.Shuffle("pad"), jsd.Replacement()], ids=str)
def test_the_weighted_sum_over_packs_is_unbiased(order):
    lengths = np.random.default_rng(0).integers(0, 12, 37)
    loader = jsd.DeviceLoader(tokens(lengths).pack(20), 4, order=order)

    def estimate(state):
        _, (pack, info) = loader.get_batch(loader.seek(state, 2), information=True)
        return info.weight @ jnp.sum(pack.rows["y"] ** 2.0, axis=1, where=pack.mask)

    estimates = jax.vmap(estimate)(loader.init_state(0, chains=4000))
    assert_mean(np.asarray(estimates), np.sum(np.arange(37) ** 2))


def test_a_network_has_the_same_loss_and_gradient_on_a_pack_as_on_its_molecules():
    data, weights = example.random_molecules(12), example.first_weights(jax.random.key(0))
    pack = jax.tree.map(lambda x: x[0], data.pack(example.SIZES, offsets=example.OFFSETS).read([0]))
    assert pack.mask.sum() > 1
    assert (pack.slot["senders"] == len(pack.mask)).any()
    found = jax.jit(jax.value_and_grad(example.pack_loss))(weights, pack)

    def alone(weights, rows):
        losses = []
        for row in rows:
            atoms = {name: row[name][row[f"{name}_mask"]] for name in example.SIZES}
            losses.append((example.atom_energies(weights, atoms).sum() - row["energy"]) ** 2)
        return sum(losses)

    rows = [jax.tree.map(lambda x: x[0], data.read([i])) for i in pack.index[pack.mask]]
    expected = jax.jit(jax.value_and_grad(lambda weights: alone(weights, rows)))(weights)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert np.isfinite(ours).all()
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


def test_offsets_point_into_the_pack_and_outgrow_their_type():
    pairs = jsd.ragged(np.int8([[0, 99], [5, 6]] * 3), [2, 2, 2])
    data = jsd.from_arrays({"atoms": jsd.ragged(np.arange(300), [100] * 3), "pairs": pairs})
    pack = everything(data.pack({"atoms": 310, "pairs": 8}, offsets={"pairs": "atoms"}))
    pointed_at = pack.rows["atoms"][0][pack.rows["pairs"][0, :6]].reshape(3, 4)
    np.testing.assert_array_equal(pointed_at, 100 * pack.index[0][:, None] + [0, 99, 5, 6])
    assert (pack.rows["pairs"][0, 6:] == 310).all()


def test_fields_that_join_pads_count_as_ragged(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for atoms in (1, 2, 3):
            file[f"m{atoms}/xyz"] = np.full((2, atoms, 3), atoms, np.float32)
    packs = jsd.from_hdf5(tmp_path / "a.h5", join="m*", pad_to=3).pack(4)
    pack = everything(packs)
    assert set(pack.rows) == {"xyz", "group"}
    assert packs.categories == {"rows/group": ["m1", "m2", "m3"]}
    groups = np.take_along_axis(pack.rows["group"], pack.slot["xyz"], axis=1)
    np.testing.assert_array_equal(pack.rows["xyz"][..., 0], groups + 1)


def test_views_casts_and_host_maps_may_come_first():
    data = tokens([2, 0, 3, 1, 4])
    joined = jsd.concatenate([data.skip(3), data.take(3)]).astype({"x": np.int16})
    assert_same(everything(joined.map_host(dict).pack(5)).slot, everything(joined.pack(5)).slot)
    for each in (joined, joined.map_host(dict)):
        pack = everything(each.pack(5))
        assert pack.rows["x"].dtype == np.int16
        assert sorted(pack.rows["x"][pack.slot["x"] < pack.mask.shape[1]]) == list(range(10))


def test_a_checkpoint_and_a_cache_know_their_packing(tmp_path):
    data = tokens(np.arange(30) % 7)
    first, same, other = (jsd.HostLoader(data.pack(9, seed=seed), 2) for seed in (0, 0, 1))
    saved = first.save_state(first.init_state(0))
    same.load_state(saved)
    with pytest.raises(ValueError, match="dataset"):
        other.load_state(saved)
    for lengths in ([3, 1], [4, 0]):
        packs = tokens(lengths).pack(4)
        assert_same(everything(packs.cache(tmp_path)), everything(packs))


@pytest.mark.parametrize(
    ("split", "rows"),
    [
        (False, [[6, 1, -1], [8, 7, 0], [3, 4, -1], [2, 5, -1]]),
        (True, [[8, 3, 7, 6], [6, 1, 0, -1], [2, 4, -1, -1], [4, 5, -1, -1]]),
    ],
)
def test_the_packs_of_a_seed_never_change(split, rows):
    pack = everything(tokens([3, 1, 4, 1, 5, 2, 6, 0, 3]).pack(7, split=split, seed=3))
    assert np.where(pack.mask, pack.index, -1).tolist() == rows


TWO = {"a": jsd.ragged([[0], [0, 2]]), "b": jsd.ragged([[1.0, 2.0], [3.0]])}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda data: data.pack(1), r"'a' has 2 entries in row 1.*split=True"),
        (lambda data: data.pack({"a": 4}), r"no room for \['b'\]"),
        (lambda data: data.pack({"a": 4, "b": 4, "c": 4}), "sizes names 'c'"),
        (lambda data: data.pack(4, split=True), "differ in their lengths"),
        (lambda data: data.pack(4, offsets={"b": "a"}), "not integers"),
        (lambda data: data.pack(4, offsets={"a": "c"}), "offsets names 'c'"),
        (lambda data: data.pack(4, offsets={"a": "b"}).read([0]), "'a' holds 2 in row 1"),
        (lambda data: data.map(dict).pack(4), "Map the packs instead"),
        (lambda data: data.take(0).pack(4), "0 rows"),
        (lambda data: data.pack(4).moments(), "before pack"),
        (lambda _: jsd.from_arrays({"x": [1, 2]}).pack(4), "needs a ragged field"),
        (lambda _: jsd.from_arrays({"x": [[1, 2]], "x_mask": [[False, True]]}).pack(4), "a gap"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make(jsd.from_arrays(TWO))


def ragged(**fields):
    return jsd.from_arrays({name: jsd.ragged(rows) for name, rows in fields.items()})


def test_a_cache_keeps_a_mask_that_a_map_took_from_elsewhere():
    pair = jsd.zip(ragged(x=[[5, 6, 7], [8, 9]]), ragged(x=[[False, True, True], [False]]))
    for data in (
        pair.map(lambda row: {"x": row[0]["x"], "x_mask": row[1]["x"]}),
        pair.map(lambda row: {"x": row[0]["x"], "x_mask": row[1]["x_mask"]}),
        ragged(x=[[0, 6, 7], [8, 0]]).map(lambda row: row | {"x_mask": row["x"].astype(bool)}),
    ):
        assert_same(everything(data.cache()), everything(data))


def test_the_padding_of_a_group_is_not_packed():
    rows = jsd.from_arrays({"x": np.arange(4.0), "x_mask": np.ones(4, bool)})
    for data in (rows.group_by([0, 0, 0, 1]), rows.windows(3), rows.segments(3)):
        with pytest.raises(ValueError, match="not the rows of a group or window"):
            data.pack(6)


def test_one_type_for_all_fields_leaves_masks_as_they_are():
    data = ragged(x=[[1, 2], [9]]).astype(np.float32)
    assert data.moments()[0]["x"].tolist() == [5, 2]
    assert sorted(everything(data.pack(3)).rows["x"][0]) == [1, 2, 9]
    groups = jsd.from_arrays(np.array([1, 2, 9])).group_by([0, 0, 1]).astype(np.float32)
    assert groups.moments()[0].rows.tolist() == [5, 2]


def test_one_size_is_refused_where_the_fields_to_pack_are_in_doubt():
    data = ragged(x=[[1, 2], [3]], z=[[4, 5], [6]]).map(lambda row: row | {"x": 2 * row["x"]})
    with pytest.raises(ValueError, match="Say which fields to pack"):
        data.cache().pack(3)
    assert sorted(everything(data.cache().pack({"x": 3, "z": 3})).rows["x"][0]) == [2, 4, 6]


def test_rows_that_are_left_out_play_no_part():
    Row = collections.namedtuple("Row", "x x_mask")
    data = jsd.from_arrays(Row(np.int32([[1, 2], [3, 4]]), np.array([[0, 1], [1, 0]], bool)))
    assert everything(data.skip(1).pack(1)).rows.x.tolist() == [[3]]
    seen = []
    tokens([2] * 1000).map_host(lambda row: seen.append(row["y"]) or row).take(4).pack(4)
    assert set(map(int, seen)) == {0, 1, 2, 3}
    table = pa.table({"x": [[np.nan], [1.0], []], "y": [None, 1, 2]})
    kept = jsd.from_table(table, {"x": jsd.ragged("x"), "y": "y"}, missing="drop")
    assert everything(kept)["x"].tolist() == [[1], [1]]


def test_an_entry_that_does_not_fit_is_found_when_the_loader_is_built():
    data = ragged(x=pa.array([[2**40, 1], [2]]))
    for view in (data, data.pack(2)):
        with pytest.raises(ValueError, match=str(2**40)):
            jsd.HostLoader(view, 1)
    assert draw(jsd.HostLoader(data.skip(1).pack(1), 1), 1)[0].rows["x"].item() == 2


def test_graphs_may_have_no_edges():
    packs = ragged(atoms=[[1.0]], bonds=[[]]).pack(2, offsets={"bonds": "atoms"})
    assert everything(packs).rows["bonds"].tolist() == [[2, 2]]
