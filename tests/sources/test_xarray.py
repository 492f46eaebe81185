"""`from_xarray`, on data in memory, in netCDF files and in Zarr stores."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray

import jax_sgmc_data as jsd
from jax_sgmc_data.sources import xarray as lazy
from jax_sgmc_data.sources.columns import Columns
from tests.sources.contract import ROWS, TABLE, LoaderContract, SourceContract, X, Y
from tests.support import assert_same, run_python

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
EVERY_ROW = np.arange(ROWS)
WEATHER = xarray.Dataset({"x": (("site", "day"), X.T), "y": ("day", Y)}, {"day": EVERY_ROW})


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(lazy, "_LEAST_CHUNK_BYTES", 100)


def saved(path, data=WEATHER, engine="netcdf4", **options):
    data.to_netcdf(path, engine=engine, **options)
    return xarray.open_dataset(path, engine=engine)


def in_two_files(folder):
    WEATHER.isel(day=slice(25)).to_netcdf(folder / "1.nc")
    WEATHER.isel(day=slice(25, None)).to_netcdf(folder / "2.nc")
    return xarray.open_mfdataset(str(folder / "*.nc"))


class TestClassicNetcdf(SourceContract):
    def make(self, folder):
        return jsd.from_xarray(saved(folder / "data.nc", engine="scipy"), "day")


class TestZarrThroughDask(SourceContract):
    def make(self, folder):
        WEATHER.chunk(day=8).to_zarr(folder / "data.zarr")
        return jsd.from_xarray(xarray.open_zarr(folder / "data.zarr"), "day")


@pytest.mark.slow  # Each loader starts a process.
class TestNetcdf4(LoaderContract):
    def make(self, folder):
        encoding = {"x": {"zlib": True, "chunksizes": (2, 8)}}
        return jsd.from_xarray(saved(folder / "data.nc", encoding=encoding), "day")


def test_arrays_in_memory_are_not_decoded_or_copied():
    data = jsd.from_xarray(WEATHER, "day")
    assert_same(data.read(EVERY_ROW), TABLE)
    assert np.shares_memory(data.__pipeline__().table.tree["x"].array, X)


def test_fields_name_variables_and_coordinates():
    rows = jsd.from_xarray(WEATHER, "day", (jsd.matrix("x", "y"), "day")).read(EVERY_ROW)
    assert_same(rows, (np.column_stack([X, Y]), EVERY_ROW))
    assert_same(jsd.from_xarray(WEATHER.x, "site").read([2]), X.T[[2]])
    assert_same(
        jsd.from_xarray(WEATHER.x, "day", ["x", "day"]).read([2]),
        {"x": X[[2]], "day": EVERY_ROW[[2]]},
    )


def test_other_dimensions_keep_their_order(tmp_path):
    values = np.arange(24.0).reshape(2, 3, 4)
    cube = saved(tmp_path / "a.nc", xarray.Dataset({"v": (("a", "b", "c"), values)}))
    assert_same(jsd.from_xarray(cube.v, "b").read([2, 0]), values.swapaxes(0, 1)[[2, 0]])
    turned = cube.v.transpose("c", "b", "a").isel(b=[2, 1])
    assert_same(jsd.from_xarray(turned, "b").read([0])[0], values[:, 2].T)


def test_packed_and_missing_values_are_decoded(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("day", 3)
        variable = file.createVariable("t", "i2", "day", fill_value=-1)
        variable.scale_factor, variable.add_offset = 0.5, 100.0
        variable[:2] = [101.5, 99.0]
    data = jsd.from_xarray(xarray.open_dataset(tmp_path / "a.nc"), "day", "t")
    np.testing.assert_array_equal(data.read([0, 1, 2]), [101.5, 99, np.nan])


@pytest.mark.parametrize("opener", [xarray.open_dataset, xarray.load_dataset])
@pytest.mark.parametrize(
    ("dtype", "scale", "shown"),
    [
        ("f4", None, "9.96921e.36"),
        ("f8", None, "9.9692099"),
        ("i4", None, "-2147483647"),
        ("i2", 0.5, "-16383.5"),
    ],
)
def test_values_that_were_never_written_are_refused(tmp_path, opener, dtype, scale, shown):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("day", 4)
        variable = file.createVariable("t", dtype, "day")
        variable.setncatts({"scale_factor": scale} if scale else {})
        variable[:2] = 1
    with pytest.raises(ValueError, match=f"'t' has no value in row 3: it holds {shown}.*never"):
        jsd.from_xarray(opener(tmp_path / "a.nc"), "day").read([3])


def test_only_the_chunks_of_a_read_are_computed():
    computed = []

    def record(block):
        computed.append(block[0])
        return block

    days = xarray.DataArray(np.arange(400), dims="day").chunk(day=(5, 5, 90, 200, 100))
    data = jsd.from_xarray(days.copy(data=days.data.map_blocks(record, meta=EVERY_ROW[:0])), "day")
    assert (computed, data.chunk_rows) == ([], 200)
    assert data.read([399, 101]).tolist() == [399, 101]
    assert sorted(computed) == [100, 300]


def test_a_huge_chunk_is_read_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy, "_MOST_CHUNK_BYTES", 11 * X[0].nbytes)
    whole = saved(tmp_path / "a.nc", encoding={"x": {"chunksizes": (1, ROWS)}})
    for weather in (whole, whole.chunk(day=-1)):
        data = jsd.from_xarray(weather.x, "day")
        assert data.chunk_rows == 11
        assert_same(data.read(EVERY_ROW), X)


def test_what_jax_cannot_hold_is_left_out_with_one_warning(tmp_path):
    more = {"name": ("day", Y.astype(str)), "when": ("day", Y.astype("M8[s]")), "z": ("site", X[0])}
    with pytest.warns(
        UserWarning, match=r"(?s)'name' holds text.*'when' holds dates.*'z' has"
    ) as caught:
        data = jsd.from_xarray(WEATHER.assign(more), "day")
    assert [warning.filename for warning in caught] == [__file__]
    assert list(data.spec) == ["x", "y"]


@pytest.mark.parametrize("engine", ["netcdf4", "scipy"])
@pytest.mark.parametrize("dtype", ["U", "S", "O"])
def test_named_text_comes_as_sorted_codes(tmp_path, dtype, engine):
    text = xarray.Dataset({"sky": ("day", np.array(["sun", "fog", "sun"], dtype))})
    data = jsd.from_xarray(saved(tmp_path / "a.nc", text, engine), "day", ["sky"])
    assert data.categories == {"sky": ["fog", "sun"]}
    assert_same(data.read([0, 1, 2]), {"sky": np.int32([1, 0, 1])})


def test_the_types_of_pandas_keep_their_meaning():
    frame = pd.DataFrame(
        {
            "dose": pd.Categorical(["high", "low"], ["low", "high"], ordered=True),
            "kind": pd.Categorical(["T", "B"], ["T", "B"]),
            "count": pd.array([3, 4], "Int32"),
        }
    )
    data = jsd.from_xarray(frame.to_xarray(), "index", list(frame))
    assert data.categories == {"dose": ["low", "high"], "kind": ["B", "T"]}
    assert [data.read([0])[name].item() for name in frame] == [1, 1, 3]
    frame.loc[1] = None
    for name in frame:
        with pytest.raises(ValueError, match=f"{name}.* has (1 )?missing value"):
            jsd.from_xarray(frame.to_xarray(), "index", name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((WEATHER, "days"), "no dimension 'days'. Did you mean 'day'"),
        ((WEATHER, "day", "xs"), "no variable 'xs'. Did you mean 'x'"),
        ((WEATHER, "site", "y"), r"'y' has the dimensions \('day',\)"),
        ((WEATHER.assign(t=WEATHER.y.astype("M8[ns]")), "day", "t"), "holds dates.*decode_times"),
        ((xarray.DataArray(np.array(["a", None]), dims="day"), "day"), "1 missing value.*row 1"),
        ((WEATHER.drop_vars(["x", "y"]), "day"), "has no variable of numbers"),
        (("data.nc", "day"), "xarray.open_dataset"),
    ],
)
def test_what_cannot_be_loaded_is_explained(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jsd.from_xarray(*arguments)


@pytest.mark.parametrize("engine", ["netcdf4", "scipy"])
def test_a_file_that_changes_is_an_error(tmp_path, engine):
    data = jsd.from_xarray(saved(tmp_path / "a.nc", engine=engine), "day")
    os.truncate(tmp_path / "a.nc", 200)
    with pytest.raises(OSError, match=r"'x': the file .*a\.nc was truncated"):
        data.read([0])


def test_each_file_under_a_computed_variable_is_watched(tmp_path):
    data = jsd.from_xarray(in_two_files(tmp_path).x * 2, "day")
    assert_same(data.read(EVERY_ROW), X * 2)
    os.remove(tmp_path / "2.nc")
    with pytest.raises(OSError, match=r"2\.nc was deleted"):
        data.read([30])


@pytest.mark.parametrize("chunks", [None, {}])
def test_a_deleted_zarr_chunk_is_an_error(tmp_path, chunks):
    WEATHER.chunk(day=8).to_zarr(tmp_path, zarr_format=3)
    data = jsd.from_xarray(xarray.open_zarr(tmp_path, chunks=chunks), "day")
    os.remove(tmp_path / "x/c/0/1")
    with pytest.raises(OSError, match="c/0/1 was deleted"):
        data.read([9])


@pytest.mark.slow
def test_no_thread_but_the_main_one_enters_netcdf4(tmp_path, monkeypatch):
    plain = jsd.from_xarray(saved(tmp_path / "a.netcdf"), "day")
    joined = jsd.from_xarray(in_two_files(tmp_path), "day")
    callers, original = set(), xarray.backends.NetCDF4DataStore._acquire

    def acquire(*arguments):
        callers.add(threading.current_thread())
        return original(*arguments)

    monkeypatch.setattr(xarray.backends.NetCDF4DataStore, "_acquire", acquire)
    with ThreadPoolExecutor(2) as pool:
        assert_same(list(pool.map(lambda data: data.read(EVERY_ROW), [plain, joined])), [TABLE] * 2)
    assert callers == set()
    plain.read([0])
    assert callers == {threading.main_thread()}


def test_netcdf4_that_no_process_can_open_is_refused_with_the_fix(tmp_path):
    WEATHER.to_netcdf(tmp_path / "a.nc")
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        weather = xarray.open_dataset(xarray.backends.NetCDF4DataStore(file))
        with pytest.raises(TypeError, match=r"Open the file by its path.*\.load\(\)"):
            jsd.from_xarray(weather, "day")
        assert_same(jsd.from_xarray(weather.load(), "day").read(EVERY_ROW), TABLE)


@pytest.mark.slow
def test_the_main_thread_may_use_netcdf4_while_rows_are_read(tmp_path):
    code = """
        import netCDF4, xarray
        from concurrent.futures import ThreadPoolExecutor
        values = np.random.default_rng(0).random((2000, 500))
        encoding = {"x": {"zlib": True, "chunksizes": (4, 50)}}
        for path in sys.argv[1:]:
            xarray.Dataset({"x": (("a", "b"), values)}).to_netcdf(path, encoding=encoding)
        data = jsd.from_xarray(xarray.open_dataset(sys.argv[1]).x, "a")
        def read():
            return all((data.read(np.arange(2000)) == values).all() for _ in range(10))
        reading = ThreadPoolExecutor(1).submit(read)
        while not reading.done():
            with netCDF4.Dataset(sys.argv[2]) as file:
                assert (file["x"][:200] == values[:200]).all()
        print(reading.result())
    """
    assert run_python(code, tmp_path / "a.nc", tmp_path / "b.nc").split() == ["True"]


def test_a_variable_becomes_a_column_along_its_first_dimension(tmp_path):
    array = saved(tmp_path / "a.nc").x
    assert [lazy.is_xarray(x) for x in (array, array.variable, X)] == [True, True, False]
    table = Columns(lazy.xarray_column("field 'x'", array))
    assert_same(table.read(np.array([2, 0])), X.T[[2, 0]])
    assert table.decoded_bytes == X.nbytes
    with pytest.raises(ValueError, match="field 'x' holds a scalar"):
        lazy.xarray_column("field 'x'", array[0, 0])


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize("unlimited", [[], ["day"]])
@pytest.mark.parametrize("kept", [0.02, 0.5, 0.9999])
def test_a_netcdf_3_file_that_was_cut_short_is_refused(tmp_path, kind, unlimited, kept):
    path, data = tmp_path / "a.nc", xarray.Dataset({"x": (("day", "site"), np.ones((5000, 4)))})
    with saved(path, data, format=kind, unlimited_dims=unlimited) as whole:
        assert jsd.from_xarray(whole, "day", "x").read([4999]).tolist() == [[1, 1, 1, 1]]
    os.truncate(path, int(kept * path.stat().st_size))
    with xarray.open_dataset(path) as cut, pytest.raises(OSError, match=r"a\.nc is truncated"):
        jsd.from_xarray(cut, "day")


@pytest.mark.parametrize("rows", range(1, 9))
def test_a_tiny_netcdf_3_file_is_not_taken_for_one_that_was_cut_short(tmp_path, rows):
    data = xarray.Dataset({"x": ("day", np.arange(rows, dtype="i2")), "name": "a scalar"})
    for fields in (["x"], ["x", "name"]):
        with saved(tmp_path / "a.nc", data[fields], format="NETCDF3_64BIT_DATA") as tiny:
            assert jsd.from_xarray(tiny, "day", "x").read([rows - 1]).tolist() == [rows - 1]


def test_text_in_a_matrix_is_refused():
    data = xarray.Dataset({"name": ("day", ["b", "a"])})
    with pytest.raises(ValueError, match="'name' holds text or categories, but a matrix"):
        jsd.from_xarray(data, "day", jsd.matrix("name"))
