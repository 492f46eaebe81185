"""Every way of storing a dataset gives what NumPy's indexing gives."""

import sys

import h5py
import hdf5plugin
import numpy as np
import pytest

import jax_sgmc_data as jsd
from tests.support import assert_same, draw

X = np.random.default_rng(0).standard_normal((23, 5, 7)).astype(np.float32)
ROWS = np.array([4, 0, 4, 2, 3, 1])
GZIP = {"compression": "gzip"}

# The options, and who should read the chunks.
LAYOUTS = {
    "contiguous": ({}, None),
    "chunked": ({"chunks": (4, 5, 7)}, None),
    "split chunks": ({"chunks": (4, 2, 3)}, None),
    "gzip": ({"chunks": (4, 2, 3), **GZIP}, "raw"),
    "all filters": ({"chunks": (3, 5, 3), "shuffle": True, "fletcher32": True, **GZIP}, "raw"),
    "shuffle": ({"chunks": (23, 1, 7), "shuffle": True}, "raw"),
    "lzf": ({"chunks": (4, 2, 3), "compression": "lzf"}, "h5py"),
    "szip": ({"chunks": (8, 5, 7), "compression": "szip"}, "h5py"),
    "zstd": ({"chunks": (4, 5, 7), **hdf5plugin.Zstd()}, "raw"),
    "blosc": ({"chunks": (4, 5, 7), **hdf5plugin.Blosc("zstd")}, "raw"),
    "lz4": ({"chunks": (4, 5, 7), **hdf5plugin.LZ4(100)}, "raw"),
    "snappy": ({"chunks": (4, 5, 7), **hdf5plugin.Blosc("snappy")}, "h5py"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_reads_right_by_the_expected_way(write, decodes, layout):
    options, way = LAYOUTS[layout]
    data = jsd.from_hdf5(write(X, **options), "x")
    rows = np.random.default_rng(1).integers(23, size=60)
    assert_same(data.read(rows), X[rows])
    assert [name for name in decodes if decodes[name]] == [way] * bool(way)
    assert all(count == 1 for counts in decodes.values() for count in counts.values())
    assert data.chunk_rows == options.get("chunks", [None])[0]
    assert data.read([]).shape == (0, 5, 7)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("memory_map", [True, False])
def test_any_axis_behind_a_user_block_in_either_byte_order(write, layout, memory_map):
    path = write(X.astype(">f8"), {"userblock_size": 512}, **LAYOUTS[layout][0])
    for axis in (0, 1, -1):
        rows = jsd.from_hdf5(path, "x", axis=axis, memory_map=memory_map).read(ROWS)
        assert_same(rows, np.moveaxis(X, axis, 0)[ROWS])
        assert rows.dtype == np.float64


@pytest.mark.parametrize("layout", ["contiguous", "split chunks", "gzip", "lzf"])
def test_loaders_give_the_same_batches_from_a_file(make_loader, write, layout):
    batches, info = draw(make_loader(jsd.from_hdf5(write(X, **LAYOUTS[layout][0])), 5), 7)
    assert_same(batches, {"x": X[info.index]})


def test_without_numcodecs_h5py_decodes(write, decodes, monkeypatch):
    monkeypatch.setitem(sys.modules, "numcodecs", None)
    assert_same(jsd.from_hdf5(write(X, **LAYOUTS["zstd"][0]), "x").read(ROWS), X[ROWS])
    assert not decodes["raw"]


def test_without_a_memory_map_nothing_is_mapped(write, monkeypatch):
    monkeypatch.delattr("mmap.mmap")
    for options in ({}, {"chunks": (4, 5, 7)}):
        assert_same(jsd.from_hdf5(write(X, **options), "x", memory_map=False).read(ROWS), X[ROWS])


@pytest.mark.parametrize("options", [{}, {"chunks": True}, GZIP, {"compression": "lzf"}])
def test_types(path, options):
    numbers = np.arange(6)
    records = np.zeros(6, [("f", ">f4"), ("b", "?"), ("v", "i2", (2,)), ("in", [("c", "u1")])])
    records["f"], records["b"], records["in"]["c"] = numbers, numbers % 2, numbers
    records["v"] = numbers[:, None] * [1, -1]
    plain = {
        "bool": numbers % 2 == 0,
        "half": numbers.astype(np.float16),
        "complex": numbers * np.complex64(1 + 2j),
        "enum": (numbers % 2).astype(h5py.enum_dtype({"no": 0, "yes": 1}, "i1")),
    }
    with h5py.File(path, "w") as file:
        for name, values in {**plain, "records": records}.items():
            file.create_dataset(name, data=values, **options)
        file.create_dataset("subarray", (6,), np.dtype(("f4", (5, 7))), **options)[...] = X[:6]
    members = {f"records/{name}": records[name] for name in "fbv"}
    expected = {**plain, **members, "records/in/c": records["in"]["c"], "subarray": X[:6]}
    rows = jsd.from_hdf5(path).read(ROWS)
    assert_same(rows, {name: values[ROWS] for name, values in expected.items()})
    assert (rows["bool"].dtype, rows["records/f"].dtype) == (bool, np.float32)


@pytest.mark.parametrize("string", ["S4", h5py.string_dtype()])
def test_numbers_load_from_a_compound_that_also_holds_strings(write, string):
    path = write(
        np.array([(i, i % 2, "row") for i in range(6)], [("f", "f4"), ("b", "?"), ("s", string)])
    )
    assert_same(jsd.from_hdf5(path, ("x/f", "x/b")).read(ROWS), (ROWS, ROWS % 2 == 1))
    data = jsd.from_hdf5(path, ["x/s", "x/f"])
    assert data.categories == {"x/s": ["row"]}
    assert_same(data.read(ROWS), {"x/s": 0 * ROWS, "x/f": ROWS})


def test_a_compound_is_decoded_once_for_all_its_members(write, decodes):
    records = np.zeros(6, [("a", "f4"), ("b", "i2")])
    jsd.from_hdf5(write(records, chunks=(3,), **GZIP)).read(ROWS)
    assert decodes["raw"] == {(0,): 1, (1,): 1}


@pytest.mark.parametrize("options", [{}, {"chunks": (2, 2)}, {"chunks": (2, 2), **GZIP}])
def test_unwritten_rows_have_the_fill_value(path, options):
    expected = np.full((6, 3), 7.0)
    with h5py.File(path, "w", userblock_size=512) as file:
        dataset = file.create_dataset("x", (6, 3), "f4", fillvalue=7, **options)
        if options:
            dataset[2:4, :2] = expected[2:4, :2] = 1
    assert_same(jsd.from_hdf5(path, "x").read(ROWS), expected[ROWS])


@pytest.mark.parametrize("maxshape", [(None, 5, 7), (23, None, 7), (None, None, 7)])
@pytest.mark.parametrize("options", [{}, GZIP])
def test_every_kind_of_chunk_index(write, maxshape, options):
    path = write(X, {"libver": "latest"}, chunks=(4, 2, 3), maxshape=maxshape, **options)
    assert_same(jsd.from_hdf5(path, "x").read(np.arange(23)), X)


def test_a_chunk_whose_filter_was_skipped(write):
    path = write(np.zeros(6, "f4"), chunks=(3,), **GZIP)
    with h5py.File(path, "a") as file:
        file["x"].id.write_direct_chunk((0,), np.arange(3, dtype="f4").tobytes(), filter_mask=1)
    assert jsd.from_hdf5(path, "x").read([2, 1, 5]).tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    "values", [np.zeros(9, "u1"), np.full(4001, 255, "u1"), np.arange(300_000)]
)
def test_checksums_of_odd_extreme_and_long_chunks(write, decodes, values):
    data = jsd.from_hdf5(write(values, chunks=values.shape, fletcher32=True), "x")
    assert_same(data.read(ROWS), values[ROWS])
    assert decodes["raw"]


def test_compact_and_twelve_bit_datasets(path):
    compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    compact.set_layout(h5py.h5d.COMPACT)
    twelve_bits = h5py.h5t.STD_I16LE.copy()
    twelve_bits.set_precision(12)
    twelve_bits.set_offset(4)
    with h5py.File(path, "w") as file:
        file.create_dataset("compact", data=-np.arange(6), dcpl=compact)
        h5py.h5d.create(file.id, b"twelve", twelve_bits, h5py.h5s.create_simple((6,)))
        file["twelve"][...] = -np.arange(6)
    assert_same(jsd.from_hdf5(path).read(ROWS), {"compact": -ROWS, "twelve": -ROWS})
