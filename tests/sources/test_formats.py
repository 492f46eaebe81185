"""The same cases of joining, labels, text and missing values, for every format that has them."""

import cProfile
import pstats

import anndata
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import xarray
import zarr

import jax_sgmc_data as jsd
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:::(anndata|zarr|xarray).*")


def hdf5(path, arrays, attributes):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values.astype(object) if values.dtype.kind == "U" else values
            file[name].attrs.update(attributes)
    return path


def store(path, arrays, attributes):
    root = zarr.open_group(path, mode="w")
    for name, values in arrays.items():
        root.create_array(
            name,
            data=values.astype("T") if values.dtype.kind == "U" else values,
            attributes=attributes,
        )
    return path


def table(path, arrays, attributes):
    notes = {name: str(value) for name, value in attributes.items()}
    columns = {name: pa.array(values) for name, values in arrays.items()}
    return pa.table(
        columns, pa.schema([pa.field(k, x.type, metadata=notes) for k, x in columns.items()])
    )


def parquet(path, arrays, attributes):
    pq.write_table(table(path, arrays, attributes), path)
    return path


def variables(path, arrays, attributes):
    return xarray.Dataset({name: ("row", values, attributes) for name, values in arrays.items()})


def npz(path, arrays, attributes):
    with open(path, "wb") as file:
        np.savez(file, **arrays)
    return path


def from_groups(paths, fields=None, **options):
    """Each file becomes one group of a join."""
    paths = paths if isinstance(paths, list) else [paths]
    joined = paths[0].with_name("+".join(path.name for path in paths) + ".h5")
    if not joined.exists():
        with h5py.File(joined, "w") as file:
            for number, path in enumerate(paths):
                with h5py.File(path) as part:
                    file.copy(part["/"], f"part{number}")
    return jsd.from_hdf5(joined, fields, join="*", **options)


FORMATS = {
    "hdf5": (hdf5, jsd.from_hdf5),
    "groups": (hdf5, from_groups),
    "zarr": (store, jsd.from_zarr),
    "parquet": (parquet, jsd.from_parquet),
    "table": (table, jsd.from_table),
    "xarray": (variables, lambda data, fields=None: jsd.from_xarray(data, "row", fields)),
    "npz": (npz, jsd.from_npy),
}
WITH_FIELDS = [name for name in FORMATS if name != "npz"]
OF_MANY_FILES = ["hdf5", "groups", "zarr", "parquet"]
WITH_RAW = ["hdf5", "groups", "zarr"]


class Format:
    def __init__(self, name, folder):
        (self._write, self.open), self._folder, self._count = FORMATS[name], folder, 0

    def save(self, attributes=(), **arrays):
        self._count += 1
        arrays = {name: np.asarray(values) for name, values in arrays.items()}
        return self._write(self._folder / f"file{self._count}", arrays, dict(attributes))


def over(names):
    return pytest.mark.parametrize("form", names, indirect=True)


@pytest.fixture
def form(request, tmp_path):
    return Format(request.param, tmp_path)


def column(data, name):
    return data.read(np.arange(len(data)))[name]


def labels(data, name):
    return [data.categories[name][code] for code in column(data, name)]


@over(FORMATS)
def test_text_that_is_not_named_is_left_out_with_a_warning(form):
    with pytest.warns(UserWarning, match="'kind' holds text") as seen:
        data = form.open(form.save(x=[1, 2], kind=["b", "a"]))
    assert [each.filename for each in seen] == [__file__]
    assert list(data.spec.keys() - {"group"}) == ["x"]


@over(WITH_FIELDS)
def test_text_that_is_named_comes_as_codes_of_sorted_labels(form):
    data = form.open(form.save(x=[1, 2, 3], kind=["é", "a", "é"]), ["kind"])
    assert data.categories["kind"] == ["a", "é"]
    assert (column(data, "kind").tolist(), data.spec["kind"].dtype) == ([1, 0, 1], np.int32)


@over(WITH_FIELDS)
def test_a_wrong_name_and_codes_in_a_matrix_are_refused(form):
    saved = form.save(dose=[1, 2], kind=["b", "a"])
    with pytest.raises(ValueError, match="Did you mean 'dose'"):
        form.open(saved, ["doze"])
    with pytest.raises(ValueError, match="holds text or categories"):
        form.open(saved, {"x": jsd.matrix("dose", "kind")})


@over(OF_MANY_FILES)
def test_files_are_widened_to_one_type(form):
    data = form.open([form.save(x=np.int16([1])), form.save(x=np.int32([2**20]))], ["x"])
    assert (column(data, "x").tolist(), data.spec["x"].dtype) == ([1, 2**20], np.int32)


@over(OF_MANY_FILES)
@pytest.mark.parametrize("other", [["a"], [True], np.uint64([1])], ids=["text", "bool", "uint64"])
def test_files_that_no_type_holds_are_refused(form, other):
    with pytest.raises(ValueError, match=r"holds .* but"):
        form.open([form.save(x=[-1]), form.save(x=other)], ["x"])


@over(OF_MANY_FILES)
def test_a_file_that_lacks_a_field_is_refused(form):
    with pytest.raises(ValueError, match="'y'"):
        form.open([form.save(x=[1], y=[1]), form.save(x=[2])], ["x", "y"])


@over(OF_MANY_FILES)
def test_codes_mean_the_same_in_all_files(form):
    data = form.open([form.save(kind=["c", "b"]), form.save(kind=["a", "c"])], ["kind"])
    assert (labels(data, "kind"), data.categories["kind"]) == (list("cbac"), list("abc"))


@over([name for name in WITH_FIELDS if name != "groups"])
def test_files_that_are_opened_one_by_one_agree_only_after_recode(form):
    train, test = (form.open(form.save(kind=list(x)), ["kind"]) for x in ("abc", "cb"))
    with pytest.raises(ValueError, match="recode"):
        jsd.concatenate([train, test])
    assert column(test.recode(train.categories), "kind").tolist() == [2, 1]
    assert labels(jsd.concatenate([train, test.recode(train.categories)]), "kind") == list("abccb")
    with pytest.raises(ValueError, match="'a'"):
        train.recode(test.categories)


@over(OF_MANY_FILES)
def test_other_units_are_refused_in_one_call(form):
    metres, also, kilometres = (form.save({"units": x}, x=[1.0]) for x in ("m", "meters", "km"))
    assert len(form.open([metres, also], ["x"])) == 2
    with pytest.raises(ValueError, match="units='km'"):
        form.open([metres, kilometres], ["x"])


@over([name for name in WITH_FIELDS if name != "groups"])
@pytest.mark.parametrize("fields", [["x"], jsd.matrix("x", "x")], ids=["field", "matrix"])
def test_other_units_are_refused_by_concatenate(form, fields):
    parts = [form.open(form.save({"units": x}, x=[1.0]), fields) for x in ("m", "km")]
    with pytest.raises(ValueError, match="units='km"):
        jsd.concatenate([parts[0].take(1), parts[1]])


@over(WITH_RAW)
@pytest.mark.parametrize(
    "packing", [{"scale_factor": 0.4}, {"add_offset": 9}, {"conversion": 0.001}]
)
def test_packed_numbers_need_raw(form, packing):
    saved = form.save(packing, x=np.int16([700]))
    with pytest.raises(ValueError, match=f"{next(iter(packing))}=.*raw=True"):
        form.open(saved)
    assert column(form.open(saved, raw=True), "x").tolist() == [700]


MARKS = [{"_FillValue": -999}, {"missing_value": -999}, {"valid_range": [0, 100]}, {"valid_min": 0}]


@over([*WITH_RAW, "xarray"])
@pytest.mark.parametrize("marks", MARKS, ids=str)
def test_a_number_that_is_no_value_is_refused_when_it_is_met(form, marks):
    data = form.open(form.save(marks, x=[5, -999, 7]))
    assert data.read([0, 2])["x"].tolist() == [5, 7]
    with pytest.raises(ValueError, match="no value in row 1: it holds -999"):
        data.read([1])
    with pytest.raises(ValueError, match="no value in row 1"):
        jsd.DeviceLoader(data, 1)
    assert column(form.open(form.save(marks, x=[5, 7])), "x").tolist() == [5, 7]


@over(WITH_RAW)
def test_raw_gives_such_a_number(form):
    assert column(form.open(form.save(MARKS[0], x=[5, -999]), raw=True), "x").tolist() == [5, -999]


@over(FORMATS)
def test_nan_is_a_value(form):
    assert np.isnan(column(form.open(form.save(x=[1.0, np.nan])), "x")).tolist() == [False, True]


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_matrix], ids=["dense", "sparse"])
@pytest.mark.parametrize("index", [object, "category"])
def test_genes_are_aligned_in_one_call_and_refused_by_concatenate(tmp_path, suffix, layout, index):
    paths = [tmp_path / f"{genes}.{suffix}" for genes in ("abc", "acb")]
    for path in paths:
        counts = np.float32([[ord(gene) for gene in path.stem]])
        cells = anndata.AnnData(layout(counts), pd.DataFrame(index=pd.Index(["u"], dtype=object)))
        cells.var = pd.DataFrame(index=pd.Index(list(path.stem), dtype=object).astype(index))
        (cells.write_zarr if suffix == "zarr" else cells.write_h5ad)(path)
    read = jsd.from_zarr if suffix == "zarr" else jsd.from_hdf5
    assert_same(read(paths, "X").read([0, 1]), np.float32([[97, 98, 99]] * 2))
    with pytest.raises(ValueError, match=r"has the columns \['a', 'c', 'b'\]"):
        jsd.concatenate([read(path, "X") for path in paths])


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("missing", ["drop", "mask"])
def test_ids_that_pandas_made_floats_are_not_rounded(tmp_path, on_disk, missing):
    frame = pd.DataFrame({"id": [20000001, None, 20000003], "x": [20000001.5, None, 3]})
    frame.to_parquet(path := tmp_path / "a.parquet")

    def read(fields):
        return (jsd.from_parquet if on_disk else jsd.from_table)(
            path if on_disk else frame, fields, missing=missing
        )

    for fields in (["id"], {"m": jsd.matrix("id", "x")}):
        with pytest.raises(ValueError, match=r"holds 2000000[13], which float32 cannot hold"):
            jsd.HostLoader(read(fields), 1)
    assert read(["id"]).astype({"id": np.int32}).read([0])["id"] == 20000001
    assert len(jsd.DeviceLoader(read(["x"]), 1).spec)


@pytest.mark.slow
@over(["table", "parquet"])
def test_the_work_for_named_columns_is_linear(form):
    """It counts calls, which a quadratic search would multiply by 64."""

    def calls(count):
        names = [f"c{i}" for i in range(count)]
        saved = form.save(**dict.fromkeys(names, np.zeros(2)))
        with cProfile.Profile() as profile:
            form.open(saved, jsd.matrix(*names)).read([0])
        return pstats.Stats(profile).total_calls

    assert calls(2000) < 10 * calls(250)


@over(WITH_FIELDS)
@pytest.mark.parametrize("cells", [["10", "2.5", "?", "7"], ["NA", "NA", "NA", "3"]])
def test_numbers_that_were_saved_as_text_do_not_become_codes(form, cells):
    with pytest.raises(ValueError, match="holds text, but it looks like numbers"):
        form.open(form.save(x=cells), ["x"])


@over(OF_MANY_FILES)
def test_stored_text_of_nothing_but_digits_is_ids(form):
    assert labels(form.open(form.save(x=["007", "12"]), ["x"]), "x") == ["007", "12"]


@over([*OF_MANY_FILES, "xarray"])
@pytest.mark.parametrize("step", [1, -1])
def test_ids_that_are_joined_to_floats_do_not_round(form, step):
    files = [form.save(x=np.int32([20_000_001, 2])), form.save(x=np.float32([0.5, 3]))][::step]
    data = form.open(files, ["x"])
    assert sorted(column(data, "x")) == [0.5, 2, 3, 20_000_001]
    with pytest.raises(ValueError, match="20000001, which float32 cannot hold"):
        jsd.DeviceLoader(data, 2)


def test_ids_with_a_fill_value_do_not_round_in_xarray():
    stored = xarray.Dataset({"id": ("row", np.int32([20_000_001, -1]), {"_FillValue": -1})})
    for fields in (["id"], {"x": jsd.matrix("id")}):
        with pytest.raises(ValueError, match="20000001, which float32 cannot hold"):
            jsd.DeviceLoader(jsd.from_xarray(xarray.decode_cf(stored), "row", fields), 2)


@over([*WITH_RAW, "xarray"])
@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"units": "mW/m2"}, {"units": "MW/m2"}, "units="),
        ({"units": "days since 2000-01-01"}, {"calendar": "360_day"}, "360_day"),
        (
            {"flag_values": [0, 1], "flag_meanings": "land sea"},
            {"flag_meanings": "sea land"},
            "code",
        ),
    ],
)
def test_numbers_that_mean_other_things_are_not_joined(form, first, second, message):
    files = [form.save(notes, x=[0, 1]) for notes in (first, first, first | second)]
    assert column(form.open(files[:2], ["x"]), "x").tolist() == [0, 1, 0, 1]
    with pytest.raises(ValueError, match=message):
        form.open(files, ["x"])


@over(WITH_RAW)
@pytest.mark.parametrize(
    ("notes", "message"),
    [({"scale_factor": "0.1"}, "scale_factor=0.1"), ({"_FillValue": "-9999.000000"}, "fill value")],
)
def test_attributes_count_if_they_are_text(form, notes, message):
    with pytest.raises(ValueError, match=message):
        column(form.open(form.save(notes, x=[700, -9999]), ["x"]), "x")


@over(WITH_RAW)
def test_each_channel_may_have_its_own_conversion(form):
    file = form.save({"conversion": 1.0}, data=[[7, 8]], channel_conversion=[0.5, 2.0])
    with pytest.raises(ValueError, match=r"channel_conversion=\[0.5, 2.0\]"):
        form.open(file, ["data"])


def on_grid(path, across):
    """One row, whose values are the places of its coordinates `across` in sorted order."""
    values = np.argsort(np.argsort(across))[None, None]
    data = xarray.Dataset({"x": (("row", "down", "across"), values)}, {"across": across})
    data.to_netcdf(path)
    return path


def through_xarray(paths, fields):
    return jsd.from_xarray([xarray.load_dataset(path) for path in paths], "row", fields)


@pytest.mark.parametrize("read", [jsd.from_hdf5, through_xarray])
def test_coordinates_are_lined_up_in_one_call_and_compared_between_calls(read, tmp_path):
    axes = [[10.1, 20.1], np.float32([20.1, 10.1]), [20.1, 30.1], ["nir", "red"], ["red", "swir"]]
    first, turned, tile, *bands = (on_grid(tmp_path / f"{i}.nc", x) for i, x in enumerate(axes))
    assert column(read([first, turned, tile], ["x"]), "x").tolist() == [[[0, 1]]] * 3
    assert len(jsd.concatenate([read([path], ["x"]) for path in (first, tile)])) == 2
    with pytest.raises(ValueError, match="has other columns"):
        read(bands, ["x"])
    for paths in ((first, turned), bands):
        with pytest.raises(ValueError, match="has the columns"):
            jsd.concatenate([read([path], ["x"]) for path in paths])


def test_the_genes_of_loom_files_are_lined_up(tmp_path):
    for name, step in (("a", 1), ("b", -1)):
        arrays = {
            "matrix": [[1], [2]][::step],
            "row_attrs/Gene": ["A", "B"][::step],
            "col_attrs/n": [1],
        }
        hdf5(tmp_path / f"{name}.loom", {k: np.array(x) for k, x in arrays.items()}, {})
    data = jsd.from_hdf5(tmp_path / "*.loom", ["matrix"], axis=1)
    assert column(data, "matrix").tolist() == [[1, 2], [1, 2]]


@pytest.mark.parametrize("values", [pd.Categorical(["a", None]), pd.to_datetime(["2020", None])])
def test_what_pandas_stores_for_a_missing_value_is_no_value(tmp_path, values):
    pd.DataFrame({"x": values}).to_hdf(
        tmp_path / "a.h5", key="t", format="table", data_columns=True
    )
    with pytest.raises(ValueError, match="no value in row 1"):
        column(jsd.from_hdf5(tmp_path / "a.h5", ["t/table/x"]), "t/table/x")
