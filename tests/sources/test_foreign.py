"""Other libraries' arrays and tables give their own values, or an error."""

import tracemalloc

import anndata
import jax
import jax.numpy as jnp
import netCDF4
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import xarray
import zarr
from jax.experimental import sparse

import jax_sgmc_data as jsd
from tests.sources.contract import TABLE, LoaderContract, X, Y
from tests.support import assert_same, draw

DOORS = {
    "from_arrays": lambda x: jsd.from_arrays({"v": x}),
    "loader": lambda x: jsd.HostLoader({"v": x}, 1),
    "compat host": lambda x: jsd.NumpyDataLoader(v=x),
    "compat device": lambda x: jsd.DeviceNumpyDataLoader(v=x),
    "item": lambda x: jsd.from_indexable([{"v": x}]),
    "host map": lambda x: jsd.from_arrays([1]).map_host(lambda _: {"v": x}),
}


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("table", [pa.table, pa.record_batch, pl.DataFrame])
def test_a_table_whose_id_would_round_points_to_from_table(door, table):
    with pytest.raises(ValueError, match=r"column 'id' would change.*20000001.*from_table"):
        DOORS[door](table({"id": [1, 20_000_001], "x": [0.5, 1.5]}))


@pytest.mark.parametrize("table", [pa.table, pl.DataFrame])
def test_a_table_in_which_no_value_changes_is_a_matrix(table):
    data = jsd.from_arrays(table({"id": [1, 2**25], "x": [0.5, np.nan]}))
    assert_same(data.read([0, 1]), np.array([[1, 0.5], [2**25, np.nan]]))
    with pytest.raises(TypeError, match="from_table"):
        jsd.from_indexable(table({"a": [1, 2], "b": [3, 4]}))


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize(
    "value",
    [
        pa.array([1, None]),
        pa.chunked_array([[1.0], [None]], pa.float32()),
        pa.array([[1, 2], [3, None]], pa.list_(pa.int32(), 2)),
        pa.table({"a": [1, None]}),
        pl.Series([1, None]),
        pl.Series([[1, 2], [3, None]], dtype=pl.Array(pl.Int32, 2)),
        pl.DataFrame({"a": [1.0, None]}),
        pd.array([1, None], "Int64"),
        pd.Categorical([1, None]),
        np.ma.array([1, 2], mask=[0, 1]),
        [[1, 2], np.ma.array([1, 2], mask=[0, 1])],
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_null_or_a_mask_is_an_error_that_names_the_field(door, value):
    with pytest.raises(ValueError, match=r"field 'v'.* (missing|masked)"):
        DOORS[door](value)


def test_a_masked_netcdf_variable_is_refused_and_a_full_one_is_read(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", 4)
        full, gaps = (file.createVariable(name, "f4", ("time",)) for name in ("full", "gaps"))
        full[:], gaps[:2] = [1, 2, 3, 4], [1, 2]
        assert jsd.from_arrays(full).read([3]).tolist() == [4]
        for use in (jsd.from_arrays, jsd.Weighted, jsd.Stratified):
            with pytest.raises(ValueError, match="masked entries"):
                use(gaps)


@pytest.mark.parametrize("item", [np.ma.array([1, 2], mask=[0, 1]), pa.array([1, None])])
def test_a_stream_or_a_users_source_loses_no_mask(item):
    class Source:
        spec = jax.ShapeDtypeStruct((), np.float64)

        def __len__(self):
            return 2

        def read(self, indices):
            return item

    with pytest.raises(ValueError, match=r"masked|missing"):
        jsd.streams.collate([item, item])
    with pytest.raises(ValueError, match=r"masked|missing"):
        jsd.Dataset(Source()).read([0, 1])


class TestSparse(LoaderContract):
    expected = TABLE | {"x": np.where(X % 1 == 0, X, 0)}

    def make(self, folder):
        return jsd.from_arrays({"x": scipy.sparse.csr_array(self.expected["x"]), "y": Y})


DENSE = np.array([[0, 2, 0], [0, 0, 0], [1, 0, 3], [0, 4, 0]], np.int32)
REPEATED = np.int32([1, 1, 1, 3, 4]), np.int32([1, 1, 0, 2, 1]), np.int32([0, 2, 2, 4, 5])
MATRICES = {
    "csc": lambda: scipy.sparse.csc_matrix(DENSE),
    "dok": lambda: scipy.sparse.dok_array(DENSE),
    "repeated entries": lambda: scipy.sparse.csr_array(REPEATED, shape=DENSE.shape),
    "padded BCOO": lambda: sparse.BCOO.fromdense(DENSE, nse=9),
    "batched BCOO": lambda: sparse.BCOO.fromdense(DENSE, n_batch=1),
    "BCSR": lambda: sparse.BCSR.fromdense(DENSE),
}


@pytest.mark.parametrize("name", MATRICES)
def test_any_sparse_matrix_gives_its_dense_rows(make_loader, name):
    batches, info = draw(make_loader(MATRICES[name](), 2), 4)
    assert_same(batches, DENSE[info.index])
    assert_same(jsd.from_indexable(MATRICES[name]()).read([3, 2]), DENSE[[3, 2]])


def test_negative_indices_of_a_bcoo_count_from_the_end():
    matrix = sparse.BCOO((np.float32([1, 2]), np.int32([[-1, 0], [0, -1]])), shape=(2, 2))
    assert jsd.from_arrays(matrix).read([0, 1]).tolist() == [[0, 2], [1, 0]]


@pytest.mark.parametrize("dense", [DENSE > 0, DENSE * 0])
def test_a_sparse_matrix_may_be_boolean_or_empty(make_loader, dense):
    batches, info = draw(make_loader(scipy.sparse.csr_array(dense), 2), 2)
    assert_same(batches, dense[info.index])


@pytest.mark.parametrize(
    "view",
    [
        lambda data: data,
        lambda data: data.shuffle(0).astype(np.float16).skip(9),
        lambda data: jsd.concatenate([data.take(50), data.skip(60).astype(np.float64)]),
        lambda data: data.group_by(np.arange(len(data)) % 70),
    ],
)
def test_the_device_holds_only_the_nonzeros(view):
    matrix = scipy.sparse.random_array((200, 2000), density=0.01, rng=0)
    data = view(jsd.from_arrays({"x": matrix, "y": np.arange(200.0)}))
    loader = jsd.DeviceLoader(data, 4)
    assert loader.stats().bytes_held < 9 * matrix.nnz
    assert_same(draw(loader, 3), draw(jsd.HostLoader(data, 4), 3))


def test_a_sparse_matrix_works_with_split_rows():
    mesh = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
    loader = jsd.DeviceLoader(scipy.sparse.csr_array(DENSE), 2, sharding=mesh, split_rows=True)
    batches, info = draw(loader, 4)
    assert_same(batches, DENSE[info.index])


def test_an_entry_outside_its_row_is_refused(make_loader):
    matrix = scipy.sparse.csr_array(DENSE)
    matrix.indices[0] = 3
    with pytest.raises(Exception, match="damaged sparse matrix"):
        draw(make_loader(matrix, 4), 1)


@pytest.mark.parametrize("make", [jsd.from_arrays, jsd.from_indexable])
def test_a_zarr_array_is_not_read_whole(tmp_path, make):
    stored = zarr.create_array(tmp_path / "x", data=np.ones((4000, 500), "f4"), chunks=(50, 500))
    make(stored).read([0])
    tracemalloc.start()
    data = make(stored)
    assert (data.read([3999]).sum(), data.chunk_rows) == (500, 50)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < stored.nbytes / 4


def test_no_thread_of_a_loader_calls_netcdf(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", 40)
        file.createVariable("x", "f4", ("time",))[:] = np.arange(40)
    with netCDF4.Dataset(tmp_path / "a.nc") as file, xarray.open_dataset(tmp_path / "a.nc") as data:
        both = jsd.zip(jsd.from_indexable(file["x"]), jsd.from_indexable(data["x"]))
    (tmp_path / "a.nc").unlink()
    batches, info = draw(jsd.HostLoader(both, 4), 10)
    assert_same(batches, (info.index, info.index))


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix])
def test_a_backed_anndata_is_not_read_whole(tmp_path, form):
    x = np.random.default_rng(0).integers(1, 9, (4000, 500)).astype(np.float32)
    anndata.AnnData(form(x)).write_h5ad(tmp_path / "a.h5ad")
    backed = anndata.read_h5ad(tmp_path / "a.h5ad", backed="r")
    tracemalloc.start()
    data = jsd.from_arrays({"x": backed.X})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    backed.file.close()
    assert_same(data.read([3999, 0])["x"], x[[3999, 0]])
    assert peak < x.nbytes / 4


def test_concatenate_refuses_columns_in_another_order_unless_a_map_may_have_mended_it(tmp_path):
    parts = []
    for name in ("ab", "ba"):
        frame = pd.DataFrame({column: [float(ord(column))] for column in name})
        frame.to_hdf(tmp_path / name, key="t")
        parts.append(jsd.from_hdf5(tmp_path / name, "t/block0_values"))
    with pytest.raises(ValueError, match=r"\['b', 'a'\] in part 1"):
        jsd.concatenate(parts)
    for mended in (parts[1].map(jnp.flip).cache(), parts[1].map_host(np.flip)):
        data = jsd.concatenate([parts[0].astype(mended.spec.dtype), mended])
        assert jsd.DeviceLoader(data, 1).gather([0, 1]).tolist() == [[97, 98]] * 2


@pytest.mark.parametrize("load", [jsd.from_hdf5, jsd.from_npy, jsd.from_parquet, jsd.from_zarr])
def test_a_file_of_another_format_is_pointed_to_its_reader(tmp_path, load):
    (tmp_path / "a.csv").write_text("age,dose\n31,0.5\n")
    with pytest.raises((OSError, ValueError), match=r"a\.csv.*read_csv\(path\) to from_table"):
        load(tmp_path / "a.csv")
