"""`from_zarr`, on stores that zarr, anndata and xarray write."""

import asyncio
import json
import os
import pickle
import shutil
import sys
import tracemalloc

import anndata
import numcodecs
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray
import zarr

import jax_sgmc_data as jsd
from jax_sgmc_data.sources.catalog.entries import Fault
from jax_sgmc_data.sources.columns import Columns
from jax_sgmc_data.sources.zarr import stores
from jax_sgmc_data.sources.zarr.arrays import zarr_column
from jax_sgmc_data.sources.zarr.catalog import ZarrCatalog
from tests.sources.contract import ROWS, TABLE, SourceContract, X, Y
from tests.support import assert_same, run_python

pytestmark = pytest.mark.filterwarnings(
    "ignore:Writing zarr v2", "ignore:Consolidated metadata", "ignore:.*auto-?shard"
)
EVERY_ROW = np.arange(ROWS)
COUNTS = np.where(X * 4 % 5 < 2, X + 1, 0)
KINDS = np.array(["T", "B", "NK"])[Y % 3]


def write(store, table=TABLE, rows=8, zarr_format=3, **options):
    group = zarr.open_group(store, mode="w", zarr_format=zarr_format)
    for name, values in table.items():
        group.create_array(name, data=values, chunks=(rows, *values.shape[1:]), **options)
    return store


def zipped(folder, inside="."):
    path = folder / "data.zarr"
    write(path)
    return shutil.make_archive(path, "zip", folder if inside != "." else path, inside)


def write_cells(path, rows=slice(None), genes="abc", kinds=KINDS, layout="csr", **obs):
    obs = pd.DataFrame({"kind": pd.Categorical(kinds[rows]), **obs}, map(str, EVERY_ROW[rows]))
    matrix = scipy.sparse.csr_matrix(COUNTS[rows]).asformat(layout)
    cells = anndata.AnnData(matrix, obs, pd.DataFrame(index=list(genes)), layers={"n": matrix})
    cells.write_zarr(path)
    return path


class TestFolder(SourceContract):
    def make(self, folder):
        return jsd.from_zarr(write(folder / "data.zarr"))


class TestZipsOfBothVersions(SourceContract):
    def make(self, folder):
        for number, rows in ((2, slice(25)), (10, slice(25, None))):
            with zarr.storage.ZipStore(folder / f"{number}.zip", mode="w") as store:
                write(store, {"x": X[rows], "y": Y[rows]}, zarr_format=min(number, 3))
        return jsd.from_zarr(folder / "*.zip")


class TestShardsInMemoryAlongTheLastAxis(SourceContract):
    expected = X

    def make(self, folder):
        return jsd.from_zarr(
            zarr.create_array({}, data=X.T, chunks=(2, 8), shards=(2, 24)), axis=-1
        )


class TestAnndata(SourceContract):
    expected = (COUNTS, np.array([2, 0, 1], np.int32)[Y % 3])

    def make(self, folder):
        return jsd.from_zarr(write_cells(folder / "cells.zarr"), ("X", "obs/kind"))


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "f4", "shards": (6, 4, 4)},
        {"dtype": "i2", "compressors": zarr.codecs.BloscCodec(), "shards": (3, 2, 8)},
        {"dtype": "?", "compressors": None, "chunk_key_encoding": {"name": "v2"}},
        {"dtype": "c8", "filters": zarr.codecs.TransposeCodec(order=(2, 0, 1))},
        {"dtype": ">f8", "zarr_format": 2, "order": "F"},
        {"dtype": "f2", "zarr_format": 2, "compressors": numcodecs.GZip()},
        {"dtype": "i8", "zarr_format": 2, "filters": numcodecs.Delta("i8")},  # Not in TensorStore.
    ],
    ids=lambda options: options["dtype"],
)
def test_each_layout_gives_the_values_that_were_written(tmp_path, options, axis):
    values = (np.arange(7 * 5 * 6).reshape(7, 5, 6) % 101).astype(options["dtype"])
    zarr.create_array(tmp_path, shape=values.shape, chunks=(3, 2, 4), **options)[...] = values
    data = jsd.from_zarr(tmp_path, axis=axis)
    rows = data.read([4, 0, 4, 3])
    np.testing.assert_array_equal(rows, np.moveaxis(values, axis, 0)[[4, 0, 4, 3]])
    assert rows.dtype == values.dtype.newbyteorder("=")
    assert data.chunk_rows == (3, 2, 4)[axis]


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: zarr.storage.LocalStore(write(folder / "a")),
        lambda folder: zarr.open_group(write(folder / "a"), mode="r+"),
        lambda folder: write(zarr.storage.MemoryStore()),
        lambda folder: f"file://{write(folder / 'a')}",
        lambda folder: zarr.storage.ZipStore(zipped(folder)),
        lambda folder: zipped(folder, inside="data.zarr"),
    ],
    ids=["store", "group", "memory", "URL", "zip store", "zipped with its folder"],
)
def test_each_way_to_name_a_store(tmp_path, make):
    assert_same(pickle.loads(pickle.dumps(jsd.from_zarr(make(tmp_path)))).read(EVERY_ROW), TABLE)


def test_a_relative_path_survives_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = jsd.from_zarr(write("a"), "x")
    column = zarr_column("x", zarr.open_array("a", path="x"))
    monkeypatch.chdir("/")
    assert_same([data.read(EVERY_ROW), Columns(column).read(EVERY_ROW)], [X, X])


def test_fields_and_group_shape_the_row(tmp_path):
    write(tmp_path, {"train/x": X, "train/meta/y": Y, "test/x": X[:5]})
    fields = {"both": jsd.matrix("x", "meta/y"), "meta": "meta"}
    rows = jsd.from_zarr(tmp_path, fields, group="train").read(EVERY_ROW)
    assert_same(rows, {"both": np.column_stack([X, Y]), "meta": {"y": Y}})
    assert len(jsd.from_zarr(zarr.open_group(tmp_path)["test"])) == 5


@pytest.mark.parametrize("in_memory", [False, True])
def test_unwritten_chunks_hold_the_fill_value(tmp_path, in_memory):
    store = {} if in_memory else tmp_path
    array = zarr.create_array(store, shape=(6,), chunks=(2,), dtype="f4", fill_value=7)
    array[2:4] = 1
    assert jsd.from_zarr(array).read(range(6)).tolist() == [7, 7, 1, 1, 7, 7]


def test_stale_consolidated_metadata_hides_no_rows(tmp_path):
    zarr.consolidate_metadata(write(tmp_path, {"y": Y}))
    zarr.open_array(tmp_path / "y").append(Y)
    assert len(jsd.from_zarr(tmp_path)) == 2 * ROWS


def test_a_folder_is_read_without_tensorstore_too(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    assert_same(jsd.from_zarr(write(tmp_path)).read(EVERY_ROW), TABLE)


def test_tensorstore_decodes_a_folder(tmp_path, monkeypatch):
    data = jsd.from_zarr(write(tmp_path))
    monkeypatch.delattr(zarr.Array, "__getitem__")
    assert_same(data.read(EVERY_ROW), TABLE)


def test_a_forked_child_reads_rows(tmp_path):
    code = """
        import os
        data = jsd.from_zarr(sys.argv[1], "y")
        data.read([1])
        if not os.fork():
            os._exit(data.read([1])[0])
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(code, write(tmp_path)).split() == ["7"]


def test_an_array_that_is_chunked_by_column_is_not_decoded_whole():
    values = np.arange(2**23, dtype=np.float32).reshape(-1, 64)
    data = jsd.from_zarr(zarr.create_array({}, data=values, chunks=(len(values), 1)))
    tracemalloc.start()
    rows = data.read([70_000, 3])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(rows, values[[70_000, 3]])
    assert peak < values.nbytes * 0.75


def test_reads_of_a_slow_store_overlap():
    class Slow(zarr.storage.WrapperStore):
        def __init__(self, store, delay):
            super().__init__(store)
            self.delay, self.waiting, self.most_waiting = delay, 0, 0

        async def get(self, *arguments, **options):
            self.waiting += 1
            self.most_waiting = max(self.most_waiting, self.waiting)
            await asyncio.sleep(self.delay)
            self.waiting -= 1
            return await super().get(*arguments, **options)

    store = Slow(write(zarr.storage.MemoryStore(), rows=4), delay=0)
    data = jsd.from_zarr(store, "x")
    store.delay, store.most_waiting = 0.3, 0
    assert_same(data.read(EVERY_ROW), X)
    assert store.most_waiting >= 8


def test_more_zip_files_than_may_be_open(tmp_path, monkeypatch):
    monkeypatch.setattr("jax_sgmc_data.sources.files._MOST_HANDLES", 2)
    paths = [shutil.copy(zipped(tmp_path), tmp_path / "0.zip")]
    paths += [shutil.copy(paths[0], tmp_path / f"{i}.zip") for i in range(1, 12)]
    before = len(os.listdir("/dev/fd"))
    data = jsd.from_zarr(paths, "y")
    assert data.read(np.arange(12) * ROWS + 1).tolist() == [7] * 12
    assert len(os.listdir("/dev/fd")) <= before + 6


def overwrite(path):
    zarr.open_array(path / "x")[8] = -1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: os.remove(path / "x/c/1/0"), "c/1/0 was deleted"),
        (lambda path: os.truncate(path / "x/c/1/0", 10), "c/1/0 was modified"),
        (overwrite, "c/1/0 was modified"),
        (lambda path: zarr.open_array(path / "x").resize((70, 3)), "zarr.json was"),
        (shutil.rmtree, "was deleted"),
    ],
)
def test_a_folder_that_changes_is_an_error(tmp_path, change, message):
    data = jsd.from_zarr(write(tmp_path / "a.zarr"))
    change(tmp_path / "a.zarr")
    with pytest.raises(OSError, match=rf"a\.zarr:/x: .*{message}"):
        data.read([9])


def test_a_chunk_that_is_written_later_is_an_error(tmp_path):
    array = zarr.create_array(tmp_path, shape=(4,), chunks=(2,), dtype="i4")
    data = jsd.from_zarr(array)
    array[3] = 1
    with pytest.raises(OSError, match="c/1 was written after"):
        data.read([3])


def test_the_files_of_a_huge_array_are_recorded_as_they_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "_MOST_RECORDED", 1)
    data = jsd.from_zarr(write(tmp_path), "x")
    assert_same(data.read([9]), X[[9]])
    os.remove(tmp_path / "x/c/1/0")
    with pytest.raises(OSError, match="was deleted"):
        data.read([9])


def test_a_zip_file_that_changes_is_an_error(tmp_path):
    data = jsd.from_zarr(path := zipped(tmp_path))
    data.read([0])
    os.truncate(path, 300)
    with pytest.raises(OSError, match=r"data\.zarr\.zip was truncated"):
        data.read([0])
    with pytest.raises(ValueError, match=r"data\.zarr\.zip is neither a folder nor a whole zip"):
        jsd.from_zarr(path)


def test_any_store_that_changes_is_an_error():
    contents = {}
    store = write(zarr.storage.MemoryStore(contents))
    data = jsd.from_zarr(store, "x")
    del contents["x/c/1/0"]
    with pytest.raises(OSError, match="x/c/1/0 was deleted"):
        data.read([9])
    data.read([0])
    zarr.open_array(store, path="x")[0] = -1
    with pytest.raises(OSError, match="was modified"):
        data.read([0])


def test_a_zip_store_that_is_being_written_is_not_pickled(tmp_path):
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as store:
        data = jsd.from_zarr(write(store))
        assert_same(data.read(EVERY_ROW), TABLE)
        with pytest.raises(TypeError, match="would overwrite"):
            pickle.dumps(data)


@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize("as_url", [False, True])
@pytest.mark.parametrize("options", [{}, {"compressors": None}, {"shards": (8, 3)}], ids=str)
def test_a_chunk_that_was_cut_short_is_an_error(tmp_path, options, as_url, kept):
    chunk = write(tmp_path / "a.zarr", {"x": X}, **options) / "x/c/1/0"
    os.truncate(chunk, int(kept * chunk.stat().st_size))
    data = jsd.from_zarr(f"{'file://' * as_url}{tmp_path}/a.zarr", "x")
    assert_same(data.read([0]), X[:1])
    with pytest.raises(OSError, match=r"a\.zarr:/x: \[8:16, 0:3\] cannot be read"):
        data.read([9])


def test_corrupt_metadata_is_an_error_only_for_its_array(tmp_path):
    (write(tmp_path) / "y/zarr.json").write_text("{")
    assert len(jsd.from_zarr(tmp_path, "x")) == ROWS
    for fields in (None, "y"):
        with pytest.raises(ValueError, match=r":/y .* cannot read its metadata"):
            jsd.from_zarr(tmp_path, fields)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fields": "xs"}, "no array 'xs'. Did you mean 'x'"),
        ({"fields": ["x", "g/short"]}, r"has 60 rows, but g/short has 5.*fields=\['x'\]"),
        ({"fields": "when"}, "holds dates"),
        ({"fields": "one"}, "is a scalar"),
        ({"fields": "x", "axis": 2}, "has no axis 2"),
        ({"fields": []}, "fields is empty"),
        ({"group": "gg"}, "no group '/gg'. Did you mean 'g'"),
        ({"group": "x", "fields": "x"}, "an array itself"),
    ],
)
def test_what_cannot_be_loaded_is_explained(tmp_path, arguments, message):
    write(tmp_path, {"x": X, "g/short": Y[:5], "when": Y.astype("M8[s]")}, zarr_format=2)
    zarr.open_group(tmp_path).create_array("one", data=np.array(1))
    with pytest.raises(ValueError, match=message):
        jsd.from_zarr(tmp_path, **arguments)


def test_what_is_no_store_is_explained(tmp_path):
    with pytest.raises(ValueError, match="no Zarr store"):
        jsd.from_zarr(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        jsd.from_zarr(tmp_path / "absent")
    with pytest.raises(TypeError, match="from_zarr takes a path"):
        jsd.from_zarr(3)
    assert os.listdir(tmp_path) == []


def test_text_is_left_out_unless_named_and_is_numbered_over_all_stores(tmp_path):
    write(tmp_path / "1", {"y": Y[:2], "kind": np.array(["T", "NK"], "T")})
    write(tmp_path / "2", {"y": Y[:2], "kind": np.array([b"T", b"B"])}, zarr_format=2)
    with pytest.warns(UserWarning, match="'kind' holds text") as caught:
        assert list(jsd.from_zarr(tmp_path / "*").spec) == ["y"]
    assert [warning.filename for warning in caught] == [__file__]
    data = jsd.from_zarr(tmp_path / "*", ["kind"])
    assert data.categories == {"kind": ["B", "NK", "T"]}
    assert data.read(range(4))["kind"].tolist() == [2, 1, 2, 0]


@pytest.mark.parametrize("other", [{"x": X}, {"x": X[:, :2], "y": Y}, {"x": X, "y": X}])
def test_stores_with_other_fields_are_not_joined(tmp_path, other):
    with pytest.raises(ValueError, match=r"second has rows of .* but .*first has rows of"):
        jsd.from_zarr([write(tmp_path / "first"), write(tmp_path / "second", other)])


def test_categories_are_aligned(tmp_path):
    kinds = np.array(["T", "B", "T", "NK"])
    paths = [write_cells(tmp_path / str(i), slice(i, i + 2), kinds=kinds) for i in (0, 2)]
    data = jsd.from_zarr(paths, {"kind": "obs/kind"})
    assert [data.categories["kind"][code] for code in data.read(range(4))["kind"]] == list(kinds)
    stored = jsd.from_zarr(paths[0], ["obs/kind/codes"])
    assert stored.categories == {"obs/kind/codes": ["B", "T"]}
    data = jsd.from_zarr(paths, "obs/kind/codes")
    assert [data.categories[""][code] for code in data.read(range(4))] == list(kinds)


def test_missing_values_of_anndata_are_not_passed_over(tmp_path):
    kinds = np.array(["B", None, "T"])
    path = write_cells(tmp_path / "a", slice(3), kinds=kinds, n=pd.array([1, 2, None], "Int32"))
    with pytest.raises(ValueError, match=r"obs/kind has 1 missing value.*row 1"):
        jsd.from_zarr(path, "obs/kind")
    with pytest.warns(UserWarning, match="the code -1"):
        jsd.from_zarr(path, "obs")
    assert jsd.from_zarr(path, "obs/kind/codes").read([1, 2]).tolist() == [-1, 1]
    with pytest.raises(ValueError, match=r"obs/n/values has 1 missing value.*row 2"):
        jsd.from_zarr(path, "obs/n/values")
    assert jsd.from_zarr(path, "obs/n").read([1, 2])["mask"].tolist() == [False, True]


def test_a_sparse_matrix_is_read_along_its_own_axis(tmp_path):
    path = write_cells(tmp_path / "a", layout="csc")
    assert_same(jsd.from_zarr(path, "X", axis=1).read([2, 0]), COUNTS.T[[2, 0]])
    with pytest.raises(ValueError, match=r"stored by columns.*tocsr"):
        jsd.from_zarr(path, "X")


def test_a_sparse_matrix_that_lacks_a_chunk_is_noticed(tmp_path):
    path = write_cells(tmp_path / "a")
    os.remove(next((path / "X/data").rglob("0")))
    with pytest.warns(UserWarning, match="X/data lacks some chunks"):
        jsd.from_zarr(path, "X")


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_what_xarray_means_is_not_lost_silently(tmp_path, zarr_format):
    def save(name, sites, **encoding):
        weather = xarray.Dataset({"x": (("day", "site"), X)}, {"site": sites})
        weather.to_zarr(tmp_path / name, zarr_format=zarr_format, encoding={"x": encoding})
        return tmp_path / name

    plain = save("plain", [1, 2, 3])
    assert len(jsd.from_zarr([plain, plain], "x")) == 2 * ROWS
    with pytest.raises(ValueError, match="from_xarray"):
        jsd.from_zarr(plain)
    assert_same(jsd.from_zarr([plain, save("reversed", [3, 2, 1])], "x").read([ROWS]), X[:1, ::-1])
    with pytest.raises(ValueError, match=r"scale_factor=0.25, so .*from_xarray"):
        jsd.from_zarr(save("packed", [1, 2, 3], dtype="i2", scale_factor=0.25, _FillValue=-1), "x")


def test_the_catalog_describes_each_array(tmp_path):
    write(tmp_path, {"x": X}, shards=(16, 3))
    zarr.open_group(tmp_path).create_array("g/one", data=np.array(1))
    entries = ZarrCatalog(*stores.locate_all(tmp_path)).entries()
    x = entries["x"]
    assert list(entries) == ["g/one", "x"]
    assert (x.length, x.spec.shape, x.spec.dtype, x.problem) == (60, (3,), np.float32, None)
    assert x.storage == ((60, 3), (8, 3), ("zstd", "shards"))
    assert entries["g/one"].problem.fault is Fault.SHAPE


def test_an_array_becomes_a_column_that_counts_against_the_memory_limit():
    array = zarr.create_array({}, data=X, chunks=(8, 3))
    assert [stores.is_zarr_array(value) for value in (array, X)] == [True, False]
    table = Columns({"x": zarr_column("field 'x'", array)})
    assert_same(table.read(EVERY_ROW), {"x": X})
    assert (table.decoded_bytes, table.chunk_rows) == (X.nbytes, 8)
    with pytest.raises(ValueError, match="field 'x' holds strings"):
        zarr_column("field 'x'", zarr.create_array({}, data=np.array(["a"], "T")))


@pytest.mark.parametrize(
    ("write", "load"), [("write_zarr", jsd.from_zarr), ("write_h5ad", jsd.from_hdf5)]
)
def test_codes_and_masks_of_anndata_never_pass_for_amounts(tmp_path, write, load):
    columns = {"n": pd.array([10, None], "Int64"), "full": pd.array([1, 2], "Int64")}
    columns["kind"] = pd.Categorical(["T", "B"])
    cells = anndata.read_zarr(write_cells(tmp_path / "a", slice(2)))
    for name, column in columns.items():
        cells.obs[name] = column
    getattr(cells, write)(path := tmp_path / "cells")
    for fields, message in [
        (jsd.matrix("obs/kind"), "obs/kind.* holds text or categories, but a matrix"),
        (jsd.matrix("obs/n"), "named by its whole struct or group"),
        (jsd.matrix("obs/n/values"), r"obs/n/values has 1 missing value.*row 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(path, fields)
    assert load(path, jsd.matrix("obs/full/values")).read([1]).tolist() == [[2]]
    assert load(path, "obs/n").read([0, 1])["mask"].tolist() == [False, True]


def test_chunks_of_several_sizes_are_refused(tmp_path):
    write(tmp_path)
    document = json.loads((tmp_path / "x/zarr.json").read_text())
    sizes = {"kind": "inline", "chunk_shapes": [[10, 50], [3]]}
    document["chunk_grid"] = {"name": "rectilinear", "configuration": sizes}
    (tmp_path / "x/zarr.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match="chunks of several sizes"):
        jsd.from_zarr(tmp_path, "x")
