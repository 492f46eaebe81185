import os
import shutil
import tracemalloc

import anndata
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray
import zarr

from jax_sgmc_data.cli import rewriting
from tests.support import assert_same

# The writers warn of their own plans.
pytestmark = pytest.mark.filterwarnings("ignore:::(anndata|zarr|xarray).*")

BOTH = pytest.mark.parametrize("line", ["inspect {}", "convert {} out.h5"])
X = np.arange(48, dtype=np.float32).reshape(12, 4)
# It is square, so that what describes the genes is as long as what describes the cells.
COUNTS = np.random.default_rng(0).poisson(0.3, (12, 12)).astype(np.float32)
KINDS = ["b", "t", "nk"] * 4


def write_cells(name, matrix=None, genes=None):
    names = pd.Index([f"n{i}" for i in range(12)], dtype=object)
    kinds = pd.Categorical(KINDS, pd.Index(sorted(set(KINDS)), dtype=object))
    cells = anndata.AnnData(
        scipy.sparse.csr_matrix(COUNTS) if matrix is None else matrix,
        obs=pd.DataFrame({"kind": kinds}, names),
        var=pd.DataFrame({"length": np.arange(12)}, names if genes is None else names[genes]),
        obsm={"pca": X},
        obsp={"near": scipy.sparse.eye(12, format="csr")},
    )
    (cells.write_zarr if name.endswith(".zarr") else cells.write_h5ad)(name)


def stored_matrix(path):
    with h5py.File("out.h5") as file:
        return anndata.io.read_elem(file[path])


@BOTH
@pytest.mark.parametrize("name", ["cells.h5ad", "cells.zarr"])
def test_anndata_gives_what_describes_its_cells(load, line, name):
    write_cells(name)
    found = load(line.format(name))
    assert found.decoded("obs/kind/codes") == KINDS
    del found.rows["obs/kind/codes"]
    assert_same(found.rows, {"X": COUNTS, "obsm/pca": X})
    assert {"var/length", "obsp/near"} <= found.left_out.keys()
    if "convert" in line:
        assert stored_matrix("X").nnz == np.count_nonzero(COUNTS)
        assert_same(stored_matrix("X").toarray(), COUNTS)


@pytest.mark.parametrize("name", ["cells.h5ad", "cells.zarr"])
def test_a_matrix_by_columns_points_to_from_arrays(cli, paste, name):
    write_cells(name, scipy.sparse.csc_matrix(COUNTS))
    note = cli.report(f"inspect {name}")["notes"][0]
    code = f"import anndata, jax_sgmc_data as jsd\ndata = {note[note.index('jsd.') : -1]}"
    assert_same(paste(code)["data"].read(range(12)), COUNTS)


def test_sparse_files_are_joined_by_gene_in_small_pieces(load, monkeypatch):
    monkeypatch.setattr(rewriting, "_PIECE_BYTES", 500)
    order = np.random.default_rng(1).permutation(12)
    write_cells("a.h5ad")
    write_cells("b.h5ad", scipy.sparse.csr_matrix(2 * COUNTS[:, order]), genes=order)
    found = load("convert a.h5ad b.h5ad out.h5")
    assert_same(stored_matrix("X").toarray(), np.concatenate([COUNTS, 2 * COUNTS]))
    assert found.decoded("obs/kind/codes") == KINDS * 2


@BOTH
def test_10x_has_a_row_for_each_cell(load, write, line):
    genes_by_cells = scipy.sparse.csc_matrix(COUNTS[:, :5].T)
    parts = {name: getattr(genes_by_cells, name) for name in ("data", "indices", "indptr", "shape")}
    parts |= {"barcodes": np.bytes_(["AAC"] * 12), "features/id": np.bytes_(list("abcde"))}
    write("10x.h5", {f"matrix/{name}": x for name, x in parts.items()}, compression="gzip")
    found = load(line.format("10x.h5"))
    assert_same(found.rows, {"matrix": COUNTS[:, :5]})
    assert list(found.left_out) == ["matrix/barcodes", "matrix/features/id"]


@BOTH
@pytest.mark.parametrize("kind", ["csr", "csc", "coo"])
def test_a_matrix_of_scipy_goes_beside_other_arrays(load, line, kind):
    scipy.sparse.save_npz("x.npz", scipy.sparse.coo_array(COUNTS).asformat(kind))
    np.save("y.npy", X)
    assert_same(load(line.format("x.npz y.npy")).rows, {"x": COUNTS, "y": X})


def test_a_matrix_without_nonzeros(load):
    scipy.sparse.save_npz("x.npz", scipy.sparse.csr_array((3, 2)))
    assert_same(load("convert x.npz out.h5").rows, {"x": np.zeros((3, 2))})


def test_a_huge_sparse_matrix_is_never_made_dense(cli):
    matrix = scipy.sparse.eye_array(100_000, 10**7, k=5, format="csr")  # 8 TB if it were.
    scipy.sparse.save_npz("x.npz", matrix)
    tracemalloc.start()
    try:
        assert cli.report("convert x.npz out.h5")["bytes"] < 2 * 10**6
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
    assert (stored_matrix("x") != matrix).nnz == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cells.h5ad", "cells.zarr"])
def test_sparse_fields_are_timed_on_both_loaders(load, name):
    write_cells(name)
    found = load(f"bench {name} --seconds=0.01")
    assert all(trial["rows_per_second"] for trial in found.report["trials"])
    assert found.report["trials"][-1]["loader"] == "DeviceLoader"


def write_store(name, version=3, offset=0):
    root = zarr.open_group(name, mode="w", zarr_format=version)
    root.attrs.update(run=offset, settings={"rate": [1, None]})
    root.create_array("train/x", data=X + offset, chunks=(5, 2)).attrs["tags"] = ["p", "q"]
    root.create_array("train/short", data=np.zeros(3))
    root.create_array("train/kind", shape=(12,), dtype=str)[:] = np.array(KINDS)
    root.create_array("test/x", data=X[:2])


@BOTH
@pytest.mark.parametrize(("version", "name"), [(2, "a.zarr"), (3, "a.zarr"), (3, "a.zip")])
def test_zarr_folders_and_zip_files(load, line, version, name):
    write_store("a.zarr", version)
    shutil.make_archive("a", "zip", ".", "a.zarr")
    found = load(line.format(name))
    assert_same(found.rows, {"train/x": X})
    assert sorted(found.left_out) == ["test/x", "train/kind", "train/short"]


@BOTH
def test_zarr_stores_are_joined_with_a_group_and_text(load, line):
    for part in (2, 10):
        write_store(f"part{part}.zarr", offset=part)
    found = load(line.format("part*.zarr") + " --group=train --fields=x,kind")
    assert_same(found.rows["x"], np.concatenate([X + 2, X + 10]))
    assert found.decoded("kind") == KINDS * 2
    assert found.left_out == {"short": "is not in --fields", "/test/x": "is outside --group"}


def test_the_attributes_of_zarr_stores_are_kept(cli, load):
    write_store("a.zarr")
    write_store("b.zarr", offset=1)
    assert "/@run" in load("convert a.zarr b.zarr out.h5").left_out
    with h5py.File("out.h5") as file:
        assert dict(file.attrs) == {"run": 0, "settings": '{"rate": [1, null]}'}
        assert list(file["train/x"].attrs["tags"]) == ["p", "q"]
    assert "lies in a store" in cli.error("convert a.zarr a.zarr/out.h5")


def test_a_store_that_is_one_array(load):
    zarr.create_array("x.zarr", data=X.T)
    assert_same(load("inspect x.zarr --axis=1").rows, X)
    assert_same(load("convert x.zarr out.h5 --axis=1").rows, {"x": X})


def test_zarr_chunks_beyond_the_memory_limit_are_shuffled_in_blocks(cli):
    zarr.create_array("x.zarr", shape=(160_000, 64), dtype="f4", chunks=(100, 16))
    assert cli.report("inspect x.zarr --memory_limit=1MiB")["order"].startswith("BlockShuffle(100,")


RAIN = np.where(X[:4] == 5, np.nan, X[:4] / 2)
PACKED = {"rain": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -99}}


def weather(first_day=0):
    days = ("day", np.arange(4) + first_day, {"units": "days since 2020-01-01"})
    return xarray.Dataset(
        {"rain": (("day", "site"), RAIN, {"units": "mm"})}, {"day": days, "site": [7, 8, 9, 10]}
    )


WRITERS = {
    "4.nc": lambda data, name, **more: data.to_netcdf(name, **more),
    "3.nc": lambda data, name, **more: data.to_netcdf(name, format="NETCDF3_CLASSIC", **more),
    "2.zarr": lambda data, name, **more: data.to_zarr(name, zarr_format=2, **more),
    "3.zarr": lambda data, name, **more: data.to_zarr(name, zarr_format=3, **more),
}


@pytest.mark.parametrize("name", WRITERS)
def test_packed_numbers_are_read_through_xarray(load, name):
    WRITERS[name](weather(), name, encoding=PACKED)
    found = load(f"inspect {name}")
    assert "jsd.from_xarray(dataset, 'day'," in found.report["code"]
    np.testing.assert_array_equal(found.rows["rain"], RAIN)
    assert found.rows["day"].tolist() == [0, 1, 2, 3]
    assert list(found.left_out) == ["site"]


@pytest.mark.parametrize("name", WRITERS)
def test_their_copy_has_the_values(load, name):
    WRITERS[name](weather(), name, encoding=PACKED)
    found = load(f"convert {name} out.h5 --axis=1")
    np.testing.assert_array_equal(found.rows["rain"], RAIN.T)
    with h5py.File("out.h5") as file:
        assert dict(file["rain"].attrs) == {"units": "mm"}


@pytest.mark.parametrize("names", [["rain", "wind"], ["wind", "rain"]])
def test_the_order_of_equally_large_variables_does_not_choose_the_rows(load, names):
    data = weather().assign(wind=lambda x: x.rain.T)
    WRITERS["3.nc"](data[names], "a.nc")
    assert "jsd.from_xarray(dataset, 'day'," in load("inspect a.nc").report["code"]


def test_a_raw_copy_keeps_the_packing(load):
    weather().to_netcdf("a.nc", encoding=PACKED)
    assert load("convert a.nc out.h5 --raw").rows["rain"][1].tolist() == [4, -99, 6, 7]
    with h5py.File("out.h5") as file:
        assert (file["rain"][0].tolist(), file["rain"].attrs["scale_factor"]) == ([0, 1, 2, 3], 0.5)


def test_files_that_are_packed_differently_are_joined_by_value(load):
    weather().to_netcdf("a.nc", encoding=PACKED)
    weather(4).to_netcdf("b.nc", encoding={"rain": PACKED["rain"] | {"scale_factor": 0.25}})
    found = load("inspect a.nc b.nc")
    np.testing.assert_array_equal(found.rows["rain"], np.tile(RAIN, (2, 1)))


@BOTH
@pytest.mark.parametrize("name", ["4.nc", "2.zarr", "3.zarr"])
def test_a_dimension_that_is_as_long_by_chance_is_left_out(load, line, name):
    WRITERS[name](weather(), name)
    found = load(line.format(name))
    assert "from_xarray" not in found.report["code"]
    assert sorted(found.rows) == ["day", "rain"]
    assert found.left_out["site"] == "lies along 'site', but the fields lie along 'day'"


def test_a_value_outside_the_valid_range_is_not_copied(cli):
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("row", 3)
        variable = file.createVariable("x", "i2", ("row",))
        variable.setncatts({"scale_factor": 0.5, "valid_max": np.int16(10)})
        variable[:] = [1, 5, 6]
    assert "no value in row 2: it holds 6.0" in cli("convert a.nc out.h5")[2]
    assert not os.path.exists("out.h5")


@BOTH
@pytest.mark.parametrize("beside", [{}, {"scale_factor": 0.5}])
def test_the_zeros_of_zarr_2_are_values(load, line, beside):
    root = zarr.open_group("a.zarr", mode="w", zarr_format=2)
    for name, attributes in {"x": {}, "y": beside}.items():
        array = root.create_array(name, data=np.float32([0, 1, 0, 3]) + (name == "y"))
        array.attrs.update(_ARRAY_DIMENSIONS=["row"], **attributes)
    found = load(line.format("a.zarr"))
    assert found.rows["x"].tolist() == [0, 1, 0, 3]
    assert found.rows["y"][3] == 4 * beside.get("scale_factor", 1)


def test_numbers_that_only_the_user_can_convert_get_no_code(cli, load, write):
    write("a.nwb", {"volts": np.int16([-65, -64])})
    with h5py.File("a.nwb", "a") as file:
        file["volts"].attrs["conversion"] = 0.001
    report = cli.report("inspect a.nwb")
    assert (report["code"], "--raw" in report["notes"][-1]) == (None, True)
    assert "--raw" in cli.error("convert a.nwb out.h5")
    assert load("inspect a.nwb --raw").rows["volts"].tolist() == [-65, -64]


@pytest.mark.parametrize(
    "content",
    [
        {"matrix": COUNTS, "row_attrs/length": X[:, 0], "col_attrs/age": X[:, 1]},
        {"matrix": COUNTS[:3], "age": X[:, 1]},
    ],
    ids=["loom", "transposed"],
)
def test_an_axis_in_doubt_is_asked_for(cli, load, write, content):
    write("a.h5", content)
    report = cli.report("inspect a.h5")
    assert (report["code"], "--axis" in report["notes"][-1]) == (None, True)
    assert "--axis" in cli.error("convert a.h5 out.h5")
    rows = load("inspect a.h5 --axis=-1").rows
    assert_same(rows.pop("matrix"), content["matrix"].T)
    assert_same(list(rows.values()), [X[:, 1]])


def test_a_name_cannot_pass_for_code(cli, write):
    write("a.h5", {"x\nimport os": X, "y\x1b[2J\nimport sys": X[:2]})
    lines = cli.text("inspect a.h5").splitlines()
    assert [line for line in lines if line.startswith("import")] == ["import jax_sgmc_data as jsd"]
    assert all(line.isprintable() for line in lines)


def test_what_cannot_be_read_points_elsewhere(cli):
    write_store("stores/a.zarr")
    os.mkdir("files")
    np.save("files/x.npy", X)
    pd.DataFrame(X).to_hdf("frame.h5", key="frame")
    assert "'stores/*.zarr'" in cli.error("inspect stores")
    assert "'files/*.npy'" in cli.error("inspect files")
    assert "from_table(pandas.read_hdf('frame.h5'))" in " ".join(
        cli.text("inspect frame.h5").split()
    )
    assert "from_zarr take a URL" in cli.error("inspect memory://a.zarr")
    assert "are for CSV, Parquet" in cli.error("inspect frame.h5 --missing=drop", status=2)
    assert "convert writes HDF5" in cli.error("convert frame.h5 out.parquet")


@BOTH
@pytest.mark.parametrize("name", WRITERS)
def test_times_that_count_from_the_start_of_each_file_are_not_joined(cli, load, line, name):
    for year in (2020, 2021):
        days = pd.date_range(f"{year}-01-01", periods=2)
        WRITERS[name](
            xarray.Dataset({"t": ("time", [year, year + 0.5])}, {"time": days}), f"{year}{name}"
        )
    line = line.format(f"2020{name} 2021{name}")
    assert "days since 2021-01-01" in cli.error(line)
    assert_same(load(f"{line} --fields=t").rows, {"t": np.array([2020, 2020.5, 2021, 2021.5])})


@BOTH
@pytest.mark.parametrize("name", WRITERS)
def test_each_file_is_decoded_by_its_own_attributes(load, line, name):
    data = weather().assign(wind=lambda x: x.rain * 2)
    WRITERS[name](data, f"a{name}", encoding=PACKED | {"wind": {"_FillValue": None}})
    other = data.isel(site=slice(None, None, -1))
    WRITERS[name](other, f"b{name}", encoding=PACKED | {"wind": PACKED["rain"]})
    found = load(line.format(f"a{name} b{name}"))
    np.testing.assert_array_equal(found.rows["wind"], np.tile(2 * RAIN, (2, 1)))


def test_a_later_file_has_its_own_valid_range_and_needs_all_fields(cli):
    weather().assign(n=("day", [1, 2, 3, 4])).to_netcdf("a.nc", encoding=PACKED)
    weather(4).to_netcdf("b.nc", encoding=PACKED)
    assert "part 1 has no variable 'n'" in cli.error("convert a.nc b.nc out.h5")
    later = weather(4).assign(n=("day", [1, -999, 3, 4], {"valid_min": 0}))
    later.to_netcdf("c.nc", encoding=PACKED)
    assert "no value in row 1: it holds -999" in cli("convert a.nc c.nc out.h5")[2]


def test_a_copy_of_matlabs_rows_has_them_first(load):
    with h5py.File("a.mat", "w") as file:
        file["x"] = np.arange(6.0).reshape(2, 3)
        file["x"].attrs["MATLAB_class"] = np.bytes_("double")
    load("convert a.mat out.h5 --axis=-1")
    assert load("inspect out.h5").rows["x"].tolist() == [[0, 3], [1, 4], [2, 5]]
