"""Files that other libraries write."""

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

import jax_sgmc_data as jsd
from tests.support import assert_same

X = np.random.default_rng(0).standard_normal((6, 4))
Y = np.arange(6)
ROWS = np.array([5, 0, 5, 2])


@pytest.mark.parametrize("library", ["zlib", "blosc"])
def test_pytables(path, library):
    import tables

    records = np.array([(i, i % 2, b"a") for i in Y], [("n", "i4"), ("flag", "?"), ("s", "S1")])
    with tables.open_file(path, "w", filters=tables.Filters(3, library, fletcher32=True)) as file:
        file.create_earray("/", "x", obj=X)
        file.create_array("/", "mask", obj=Y > 2)
        file.create_table("/", "table", obj=records).cols.n.create_index()
    with pytest.warns(UserWarning, match="'table/s' holds text"):
        assert sorted(jsd.from_hdf5(path).spec) == ["mask", "table/flag", "table/n", "x"]
    rows = jsd.from_hdf5(path, ("x", "table/n", "table/flag", "mask")).read(ROWS)
    assert_same(rows, (X[ROWS], ROWS, ROWS % 2 == 1, ROWS > 2))
    assert rows[2].dtype == rows[3].dtype == bool


def test_pandas(path):
    frame = pd.DataFrame(X, columns=list("abcd"))
    frame.to_hdf(path, key="fixed")
    frame.assign(y=Y).to_hdf(path, key="table", format="table", data_columns=["y"], complevel=1)
    fields = ("fixed/block0_values", "table/table/values_block_0", "table/table/y")
    assert_same(jsd.from_hdf5(path, fields).read(ROWS), (X[ROWS], X[ROWS], ROWS))
    with pytest.warns(UserWarning, match="'axis0' holds text"):
        assert sorted(jsd.from_hdf5(path, group="fixed").spec) == ["axis1", "block0_values"]
    with pytest.raises(ValueError, match="from_table"):
        jsd.from_hdf5(path, ["fixed/axis1", "fixed/axis0"])


@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
def test_netcdf(path):
    import netCDF4

    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("row", None)
        file.createDimension("column", 4)
        options = {"zlib": True, "fletcher32": True, "fill_value": np.nan}
        file.createVariable("x", "f8", ("row", "column"), **options)[:] = X
        packed = file.createGroup("more").createVariable("t", "i2", ("row",), fill_value=-1)
        packed.scale_factor, packed.add_offset = 0.5, 10.0
        packed[:] = 10 + Y / 2
    assert_same(jsd.from_hdf5(path, "x").read(ROWS), X[ROWS])
    with pytest.raises(ValueError, match=r"data\.h5:/more/t has scale_factor=0.5, add_offset=10.0"):
        jsd.from_hdf5(path)
    data = jsd.from_hdf5(path, raw=True)
    assert_same(data.read(ROWS), {"x": X[ROWS], "more/t": ROWS})


def test_matlab_matches_what_scipy_gives_for_the_older_format(tmp_path):
    import hdf5storage

    cube = np.random.default_rng(1).standard_normal((6, 30, 40))
    values = {"x": X, "y": Y[:, None], "cube": cube, "z": X * (1 + 2j)}
    hdf5storage.savemat(str(tmp_path / "new.mat"), {**values, "text": "words!"}, format="7.3")
    scipy.io.savemat(tmp_path / "old.mat", values)
    old = scipy.io.loadmat(tmp_path / "old.mat")
    rows = jsd.from_hdf5(tmp_path / "new.mat", list(values), axis=-1).read(ROWS)
    assert_same(rows, {name: old[name][ROWS] for name in values})
    with pytest.raises(ValueError, match="axis=-1"):
        jsd.from_hdf5(tmp_path / "new.mat", ["x", "y"])
    with pytest.raises(ValueError, match="/text holds strings"):
        jsd.from_hdf5(tmp_path / "new.mat", ["text"])
    with pytest.raises(OSError, match=r"-v7\.3"):
        jsd.from_hdf5(tmp_path / "old.mat")


def test_anndata(path):
    import anndata

    cells = pd.DataFrame({"kind": pd.Categorical(list("ababab"))}, index=list("uvwxyz"))
    data = anndata.AnnData(X, obs=cells, layers={"counts": scipy.sparse.csr_matrix(X)})
    data.write_h5ad(path, compression="gzip")
    assert_same(jsd.from_hdf5(path, ("X", "obs/kind/codes")).read(ROWS), (X[ROWS], ROWS % 2))
    with pytest.warns(UserWarning, match="'obs/_index' holds text"):
        assert sorted(jsd.from_hdf5(path).spec) == ["X", "layers/counts", "obs/kind/codes"]
    assert_same(jsd.from_hdf5(path, "layers/counts").read(ROWS), X[ROWS])
