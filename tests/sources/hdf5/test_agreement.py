"""Files that are joined agree in meaning: they are lined up, or refused."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jax_sgmc_data as jsd
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:numpy.ndarray size changed")

X = np.arange(6.0).reshape(2, 3)
BLOCKS = {"fixed": "df/block0_values", "table": "df/table/values_block_0"}


@pytest.fixture
def paths(tmp_path):
    return [tmp_path / "a.h5", tmp_path / "b.h5"]


def everything(data):
    return data.read(np.arange(len(data)))


def labels_of_rows(data, name):
    return [data.categories[name][code] if code >= 0 else None for code in everything(data)[name]]


def write_cells(path, kinds, genes="abc", form=np.asarray, values=X):
    cells = pd.DataFrame({"kind": kinds}, index=["u", "v"])
    data = anndata.AnnData(form(values), cells, pd.DataFrame(index=list(genes)))
    data.layers["counts"], data.raw = form(values), data
    data.write_h5ad(path)


@pytest.mark.parametrize("format", BLOCKS)
@pytest.mark.parametrize("columns", [["a", "b", "温度"], [0, 1, 2]])
def test_the_columns_of_data_frames_line_up(paths, format, columns):
    frame = pd.DataFrame(X, columns=columns)
    frame.to_hdf(paths[0], key="df", format=format)
    frame.iloc[:, [1, 2, 0]].to_hdf(paths[1], key="df", format=format)
    assert_same(everything(jsd.from_hdf5(paths, BLOCKS[format])), np.tile(X, (2, 1)))


@pytest.mark.parametrize("format", BLOCKS)
def test_columns_with_several_levels_line_up(paths, format):
    frame = pd.DataFrame(X, columns=pd.MultiIndex.from_tuples([("a", "x"), ("a", "y"), ("b", "x")]))
    frame.to_hdf(paths[0], key="df", format=format)
    frame.iloc[:, [1, 2, 0]].to_hdf(paths[1], key="df", format=format)
    assert_same(everything(jsd.from_hdf5(paths, BLOCKS[format])), np.tile(X, (2, 1)))


@pytest.mark.parametrize("format", BLOCKS)
def test_other_columns_are_refused_unless_one_file_names_none(paths, format):
    pd.DataFrame(X, columns=list("abc")).to_hdf(paths[0], key="df", format=format)
    pd.DataFrame(X, columns=list("abd")).to_hdf(paths[1], key="df", format=format)
    with pytest.raises(ValueError, match=r"b\.h5:.* other columns .*has \['d'\] and lacks \['c'\]"):
        jsd.from_hdf5(paths, BLOCKS[format])
    pd.DataFrame(X).to_hdf(paths[0], key="df", format=format, mode="w")
    assert len(jsd.from_hdf5(paths, BLOCKS[format])) == 4
    pd.DataFrame(X, columns=[0, 1, 5]).to_hdf(paths[1], key="df", format=format, mode="w")
    with pytest.raises(ValueError, match=r"has \[5\] and lacks \[2\]"):
        jsd.from_hdf5(paths, BLOCKS[format])


@pytest.mark.parametrize("format", BLOCKS)
def test_times_in_other_units_are_refused(paths, format):
    for path, unit in zip(paths, ("s", "ns"), strict=True):
        pd.DataFrame({"t": np.array([1, 2], f"M8[{unit}]")}).to_hdf(path, key="df", format=format)
    with pytest.raises(ValueError, match=r"datetime64\[ns\]', but .*a\.h5.* 'datetime64\[s\]"):
        jsd.from_hdf5(paths, BLOCKS[format])


@pytest.mark.parametrize("column", ["kind", "values_block_0"])
def test_the_categories_of_data_frames_line_up(paths, column):
    for path, kinds in zip(paths, (["T", "B"], ["NK", "T"]), strict=True):
        frame = pd.DataFrame({"kind": pd.Categorical(kinds)})
        frame.to_hdf(path, key="df", format="table", data_columns=["kind"] * (column == "kind"))
    data = jsd.from_hdf5(paths, {"kind": f"df/table/{column}"})
    assert data.categories == {"kind": ["B", "NK", "T"]}
    assert everything(data)["kind"].ravel().tolist() == [2, 0, 1, 2]


@pytest.mark.parametrize("name", ["obs/kind", "obs/kind/codes"])
def test_the_categories_of_cells_line_up(paths, name):
    write_cells(paths[0], pd.Categorical(["T", "B"]))
    write_cells(paths[1], pd.Categorical(["NK", "T"]))
    data = jsd.from_hdf5(paths, [name])
    assert data.categories == {name: ["B", "NK", "T"]}
    assert labels_of_rows(data, name) == ["T", "B", "NK", "T"]
    assert data.spec[name].dtype == (np.int8 if name.endswith("codes") else np.int32)
    with pytest.raises(ValueError, match="one code could stand for two labels"):
        jsd.concatenate([jsd.from_hdf5(path, [name]) for path in paths])


def test_codes_that_already_agree_stay_as_they_are(paths):
    write_cells(paths[0], pd.Categorical(["T", None], ["T", "B"]))
    write_cells(paths[1], pd.Categorical(["NK", "B"], ["T", "B", "NK"]))
    data = jsd.from_hdf5(paths, {"kind": "obs/kind/codes"})
    assert everything(data)["kind"].tolist() == [0, -1, 2, 1]
    assert data.categories == {"kind": ["T", "B", "NK"]}
    parts = [jsd.from_hdf5(path, {"kind": "obs/kind/codes"}) for path in paths]
    assert jsd.concatenate(parts).categories == data.categories


def test_codes_that_recode_has_made_agree_can_be_concatenated(paths):
    write_cells(paths[0], pd.Categorical(["T", "B"], ["T", "B"]))
    write_cells(paths[1], pd.Categorical(["T", "B"], ["B", "T"]))
    first, second = (jsd.from_hdf5(path, "obs/kind/codes") for path in paths)
    with pytest.raises(ValueError, match="Renumber the parts alike with recode"):
        jsd.concatenate([first, second.map(lambda code: 1 - code)])
    data = jsd.concatenate([first, second.recode(first.categories)])
    assert (everything(data).tolist(), data.categories) == ([0, 1, 0, 1], {"": ["T", "B"]})


def test_a_missing_category_stays_minus_one_or_is_refused(paths):
    write_cells(paths[0], pd.Categorical(["T", None]))
    write_cells(paths[1], pd.Categorical([None, "B"]))
    data = jsd.from_hdf5(paths, {"kind": "obs/kind/codes"})
    assert labels_of_rows(data, "kind") == ["T", None, None, "B"]
    with pytest.raises(ValueError, match=r"a\.h5:/obs/kind has 1 missing .* first in row 1"):
        jsd.from_hdf5(paths, ["obs/kind"])


def test_more_categories_than_either_type_holds(paths):
    for path, start in zip(paths, (0, 100), strict=True):
        write_cells(path, pd.Categorical([start, start + 99], range(start, start + 100)))
    assert everything(jsd.from_hdf5(paths, "obs/kind/codes")).tolist() == [0, 99, 100, 199]


def test_ordered_categories_keep_their_order(paths):
    write_cells(paths[0], pd.Categorical(["low", "high"], ["low", "high"], ordered=True))
    write_cells(paths[1], pd.Categorical(["mid", "low"], ["low", "mid", "high"], ordered=True))
    assert everything(jsd.from_hdf5(paths, "obs/kind")).tolist() == [0, 2, 1, 0]
    write_cells(paths[1], pd.Categorical(["low", "high"], ["high", "low"], ordered=True))
    with pytest.raises(ValueError, match="do not agree on one order"):
        jsd.from_hdf5(paths, "obs/kind")


@pytest.mark.parametrize(
    "forms", [(np.asarray, scipy.sparse.csr_matrix), (scipy.sparse.csr_matrix, np.asarray)]
)
def test_genes_line_up(paths, forms):
    write_cells(paths[0], [0, 1], "abc", forms[0])
    write_cells(paths[1], [0, 1], "bca", forms[1], X[:, [1, 2, 0]])
    found = everything(jsd.from_hdf5(paths, ("X", "layers/counts", "raw/X")))
    assert_same(found, (np.tile(X, (2, 1)),) * 3)
    write_cells(paths[1], [0, 1], "bcd", forms[1])
    with pytest.raises(ValueError, match=r"b\.h5:/X has other columns than .*a\.h5:/X"):
        jsd.from_hdf5(paths, "X")
    assert len(jsd.from_hdf5(paths, "obs/kind")) == 4


def test_enums_have_labels_which_must_not_clash(paths):
    def write(path, **labels):
        with h5py.File(path, "w") as file:
            file["x"] = np.array(list(labels.values()), h5py.enum_dtype(labels, "i1"))

    write(paths[0], red=1, green=3)
    write(paths[1], red=1, blue=4)
    data = jsd.from_hdf5(paths)
    assert data.categories == {"x": [None, "red", None, "green", "blue"]}
    assert everything(data)["x"].tolist() == [1, 3, 1, 4]
    for labels in ({"blue": 1}, {"red": 0}):
        write(paths[1], **labels)
        with pytest.raises(ValueError, match=r"b\.h5:/x has the code .*a\.h5:/x has 1 for 'red'"):
            jsd.from_hdf5(paths)
    write(paths[1], unknown=-1)
    assert everything(jsd.from_hdf5(paths))["x"].tolist() == [1, 3, -1]


def write_map(path, values, dimensions=("time", "lat", "lon"), lat=(0, 1), **attributes):
    import netCDF4

    with netCDF4.Dataset(path, "w") as file:
        for name, size in zip(dimensions, values.shape, strict=True):
            file.createDimension(name, size)
        file.createVariable("lat", "f4", ("lat",))[:] = lat
        variable = file.createVariable("t", "i2", dimensions)
        variable[:] = values
        variable.setncatts(attributes)


MAP = np.arange(12).reshape(3, 2, 2)


@pytest.mark.parametrize(
    "attributes",
    [
        {"scale_factor": 0.2},
        {},
        {"scale_factor": 0.1, "add_offset": 1},
        {"scale_factor": 0.1, "_Unsigned": "true"},
    ],
)
def test_numbers_that_are_packed_differently_are_refused(paths, attributes):
    write_map(paths[0], MAP, scale_factor=0.1)
    write_map(paths[1], MAP, **attributes)
    with pytest.raises(ValueError, match="their numbers mean different things"):
        jsd.from_hdf5(paths, "t", raw=True)
    write_map(paths[1], MAP, scale_factor=np.float32(0.1), add_offset=0)
    assert len(jsd.from_hdf5(paths, "t", raw=True)) == 6


def test_coordinates_line_up_and_tiles_are_left_alone(paths):
    write_map(paths[0], MAP)
    for values, lat in ((MAP[:, ::-1], (1, 0)), (MAP, (5, 6))):
        write_map(paths[1], values, lat=lat)
        assert_same(everything(jsd.from_hdf5(paths, "t")), np.concatenate([MAP, MAP]))
    write_map(paths[1], MAP, ("time", "lon", "lat"))
    with pytest.raises(ValueError, match=r"has the dimensions \['time', 'lon', 'lat'\]"):
        jsd.from_hdf5(paths, "t")


def test_other_units_are_refused(paths):
    write_map(paths[0], MAP, units="seconds since 2000-01-01")
    write_map(paths[1], MAP, units="s since 2000-01-01 00:00:00")
    jsd.from_hdf5(paths, "t")
    write_map(paths[1], MAP, units="seconds since 2001-01-01")
    with pytest.raises(ValueError, match=r"b\.h5:/t has units='seconds since 2001-01-01'"):
        jsd.from_hdf5(paths, "t")
