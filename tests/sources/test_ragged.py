import h5py
import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import zarr

import jax_sgmc_data as jsd
from tests.support import assert_same, draw

LENGTHS = np.array([3, 0, 1, 5, 2, 0, 4, 1])
VALUES = np.arange(1, 2 * LENGTHS.sum() + 1, dtype=np.float32).reshape(-1, 2)
ROWS = np.split(VALUES, LENGTHS.cumsum()[:-1])
Y = np.arange(8, dtype=np.int32)
NAMED = {"x": jsd.ragged("values", "lengths"), "y": "y"}
LISTED = {"x": jsd.ragged("x"), "y": "y"}


def arrays(folder=None):
    return jsd.from_arrays({"x": jsd.ragged(VALUES, LENGTHS), "y": Y})


def memory_map(folder):
    VALUES.tofile(folder / "x.bin")
    values = np.memmap(folder / "x.bin", np.float32, "r").reshape(-1, 2)
    return jsd.from_arrays({"x": jsd.ragged(values, LENGTHS.astype(np.uint8)), "y": Y})


def npy(folder):
    for name, x in {"values": VALUES, "lengths": LENGTHS, "y": Y}.items():
        np.save(folder / name, x)
    x = jsd.ragged(folder / "values.npy", folder / "lengths.npy")
    return jsd.from_npy({"x": x, "y": folder / "y.npy"})


def hdf5_files(folder):
    for name, rows in (("a", slice(3)), ("b", slice(3, None))):
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file.create_dataset("values", data=np.concatenate(ROWS[rows]), compression="gzip")
            file["lengths"], file["y"] = LENGTHS[rows], Y[rows]
    return jsd.from_hdf5(folder / "*.h5", NAMED)


def store(folder):
    for name, x in {"values": VALUES, "y": Y}.items():
        zarr.create_array(folder / "a.zarr", name=name, data=x, chunks=(3, *x.shape[1:]))
    return jsd.from_zarr(folder / "a.zarr", {"x": jsd.ragged("values", LENGTHS), "y": "y"})


def arrow():
    x = pa.array([row.tolist() for row in ROWS], pa.list_(pa.list_(pa.float32())))
    return pa.table({"x": x, "y": Y})


def parquet(folder):
    pq.write_table(arrow(), folder / "a.parquet", row_group_size=3)
    return jsd.from_parquet(folder / "a.parquet", LISTED)


SOURCES = {
    "arrays": arrays,
    "list": lambda _: jsd.from_arrays({"x": jsd.ragged(ROWS), "y": Y}),
    "memory map": memory_map,
    "npy": npy,
    "hdf5": hdf5_files,
    "zarr": store,
    "arrow": lambda _: jsd.from_table(arrow(), LISTED),
    "polars": lambda _: jsd.from_table(pl.from_arrow(arrow()), LISTED),
    "parquet": parquet,
    "cache": lambda _: arrays().cache(),
    "cache on disk": lambda folder: arrays().shuffle(0).cache(folder / "c"),
}


@pytest.fixture(params=SOURCES)
def data(request, tmp_path):
    return SOURCES[request.param](tmp_path)


def assert_right(rows):
    """Each row has its own entries, and real ones as its padding."""
    assert rows["x"].shape[-2:] == (5, 2)
    flat = rows["x"].reshape(-1, 5, 2), rows["x_mask"].reshape(-1, 5), rows["y"].ravel()
    for x, mask, y in zip(*flat, strict=True):
        assert mask.tolist() == (np.arange(5) < LENGTHS[y]).tolist()
        np.testing.assert_array_equal(x[mask], ROWS[y])
        assert np.isin(x, ROWS[y][-1] if LENGTHS[y] else VALUES)[~mask].all()


def test_every_source_gives_the_rows_in_both_loaders(data):
    assert sorted(data.read(Y)["y"]) == Y.tolist()
    assert_right(data.read(Y))
    host, device = (draw(kind(data, 4), 4)[0] for kind in (jsd.HostLoader, jsd.DeviceLoader))
    assert_right(host)
    assert_same(device, host)


def test_every_source_can_be_packed(data):
    packs = data.pack(6)
    pack = packs.read(np.arange(len(packs)))
    assert sorted(pack.rows["y"][pack.mask]) == Y.tolist()
    for number, slot in np.argwhere(pack.mask):
        x = pack.rows["x"][number][pack.slot["x"][number] == slot]
        np.testing.assert_array_equal(x, ROWS[pack.rows["y"][number, slot]])


VIEWS = {
    "select": lambda data: data.select([5, 3, 3, 1, 0]),
    "repeats": lambda data: data.select([3, 1] * 40),
    "filter": lambda data: data.filter(lambda row: row["x_mask"].sum() != 2),
    "concatenate": lambda data: jsd.concatenate([data.skip(4), arrays(), data.take(2)]),
    "astype": lambda data: data.astype({"x": np.float16, "y": np.int8}),
    "map_host": lambda data: data.map_host(dict),
    "map and cache": lambda data: data.map(dict).cache(),
    "windows": lambda data: data.windows(2),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_keep_the_rows(view):
    data = VIEWS[view](arrays())
    host, device = (draw(kind(data, 4), 3)[0] for kind in (jsd.HostLoader, jsd.DeviceLoader))
    assert_right(host)
    assert_same(device, host)


def test_shards_and_split_rows_keep_the_rows():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "data")
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    assert_right(draw(jsd.DeviceLoader(arrays(), 4).shard(1, 2), 3)[0])
    loader = jsd.DeviceLoader(arrays(), 4, sharding=sharding, split_rows=True)
    assert_right(jax.device_get(loader.get_batch(loader.init_state(0), True)[1][0]))


def test_it_is_stored_without_padding_on_the_device_and_in_a_cache(tmp_path):
    lengths = np.append(np.full(999, 2), 3000)
    x = jsd.ragged(np.arange(lengths.sum(), dtype=np.int32), lengths)
    data = jsd.from_arrays({"x": x, "s": scipy.sparse.eye(1000, 5000, dtype=np.float32)}).shuffle(1)
    cached = data.cache(tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 80_000
    for each in (data, cached, data.cache(tmp_path), jsd.zip(data, data).take(500)):
        assert jsd.DeviceLoader(each, 4).stats().bytes_held < 80_000
    assert_same(cached.read(np.arange(1000)), data.read(np.arange(1000)))


def test_a_cache_keeps_a_mask_that_a_map_has_changed():
    data = arrays().map(lambda row: {**row, "x_mask": ~row["x_mask"]})
    assert_same(data.cache().read(Y), data.read(Y))


def test_a_cache_notices_other_lengths(tmp_path):
    for lengths in ([2, 1, 1], [1, 2, 1]):
        data = jsd.from_arrays({"x": jsd.ragged(np.arange(4), lengths)})
        assert data.cache(tmp_path).read([0, 1, 2])["x_mask"].sum(axis=1).tolist() == lengths


def test_more_values_than_an_int32_can_count(tmp_path):
    values = np.memmap(tmp_path / "x.bin", np.uint8, "w+", shape=2**32 + 4)  # The file has holes.
    values[-4:] = 1, 2, 3, 4
    lengths = np.append(np.full(2**20, 2**12, np.int32), [3, 1]).astype(np.int32)
    data = jsd.from_arrays({"x": jsd.ragged(values, lengths)}).skip(2**20)
    assert data.read([0, 1])["x"][:, :3].tolist() == [[1, 2, 3], [4, 4, 4]]
    assert sorted(data.pack(4).read([0]).rows["x"][0]) == [1, 2, 3, 4]


def test_all_rows_may_be_empty(make_loader):
    data = jsd.from_arrays({"x": jsd.ragged(np.zeros(0, np.int32), [0, 0], pad_to=3)})
    assert not draw(make_loader(data, 2), 1)[0]["x_mask"].any()


@pytest.mark.parametrize("way", ["table", "parquet"])
def test_lists_with_nulls_and_text(way, tmp_path):
    table = pa.table({"w": [["b", "a"], None, [], ["c", None], ["c"]], "y": [0, 1, 2, 3, 4]})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2)

    def load(fields, **options):
        if way == "table":
            return jsd.from_table(table, fields, **options)
        return jsd.from_parquet(tmp_path / "a.parquet", fields, **options)

    with pytest.raises(ValueError, match=r"missing value in 2 row.*missing='drop'"):
        load({"w": jsd.ragged("w")})
    for fields in ({"w": jsd.ragged("w")}, {"w": jsd.ragged("w"), "y": "y"}):
        data = load(fields, missing="drop")
        rows = data.read(np.arange(len(data)))
        words = np.array(data.categories["w"])[rows["w"]]
        found = [x[mask].tolist() for x, mask in zip(words, rows["w_mask"], strict=True)]
        assert found == [["b", "a"], [], ["c"]]
    assert rows["y"].tolist() == [0, 2, 4]


def test_errors_for_uneven_lists_point_to_it():
    with pytest.raises(ValueError, match=r"jsd\.ragged"):
        jsd.from_table(pd.DataFrame({"x": [[1], [2, 3]]}), ["x"])
    with pytest.raises(ValueError, match=r"jsd\.ragged"):
        jsd.from_arrays({"x": [[1], [2, 3]]})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"x": jsd.ragged(Y, [0, 3, 8])}, r"add up to 11.*has 8.*np\.diff"),
        ({"x": jsd.ragged(Y, [9, -1])}, "row 1 .* has the length -1"),
        ({"x": jsd.ragged(Y, [4.0, 4.0])}, "one integer for each row"),
        ({"x": jsd.ragged(Y)}, "needs the length of each row"),
        ({"x": jsd.ragged(Y, [2, 6], pad_to=5)}, "6 entries in row 1, but pad_to is 5"),
        ({"x": jsd.ragged(Y, [2, 6]), "y": Y}, "has 8 rows, but"),
        ({"x": jsd.ragged(Y, [2, 6]), "x_mask": [1, 2]}, "'x_mask' already"),
        (jsd.ragged(Y, [2, 6]), "entry of a dict"),
    ],
)
def test_bad_input_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        jsd.from_arrays(fields)


def test_a_dataset_of_variable_length_is_refused_with_a_way_in(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (2,), h5py.vlen_dtype("i4"))
    with pytest.raises(ValueError, match=r"different lengths.*jsd\.ragged\(dataset\[:\]\)"):
        jsd.from_hdf5(tmp_path / "a.h5", {"x": jsd.ragged("x")})
