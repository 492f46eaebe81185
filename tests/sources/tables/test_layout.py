"""What `fields` and `missing` make of columns, which is the same for tables and for Parquet."""

import datetime
import decimal
import itertools

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_sgmc_data as jsd
from tests.support import assert_same

DAY = datetime.date(2024, 1, 1)


@pytest.fixture(params=["table", "parquet", "parquet without statistics"])
def load(request, tmp_path):
    """Makes a dataset of columns, which come in pieces of two rows."""
    numbers = itertools.count()

    def load(columns, *args, **options):
        table = pa.table(columns)
        if request.param == "table":
            return jsd.from_table(table.to_reader(max_chunksize=2), *args, **options)
        path = tmp_path / f"{next(numbers)}.parquet"
        pq.write_table(table, path, row_group_size=2, write_statistics=request.param == "parquet")
        return jsd.from_parquet(path, *args, **options)

    return load


def read(data):
    return data.read(np.arange(len(data)))


def lists(data):
    return jax.tree.map(np.ndarray.tolist, read(data))


def test_columns_keep_their_types(load):
    columns = {"bool": np.array([True, False, True])}
    for name in ("int8", "uint8", "int16", "uint32", "int64", "uint64"):
        columns[name] = np.array([np.iinfo(name).min, 1, np.iinfo(name).max], name)
    for name in ("float16", "float32", "float64"):
        columns[name] = np.array([np.nan, -np.inf, 0.1], name)
    for name, values in read(load(columns)).items():
        np.testing.assert_array_equal(values, columns.pop(name), strict=True)
    assert not columns


def test_a_whole_decimal_in_a_matrix_is_exact_like_an_integer(load):
    def column(*numbers):
        return {"x": pa.array(map(decimal.Decimal, numbers), pa.decimal128(38, 0))}

    assert lists(load(column(-3, 2**24), jsd.matrix("x"))) == [[-3], [2**24]]
    assert read(load(column(2**24 + 1, 2**70), "x")).tolist() == [2**24 + 1, 2.0**70]
    with pytest.raises(ValueError, match="holds 16777217, which float32 cannot hold exactly"):
        read(load(column(1, 2**24 + 1), jsd.matrix("x")))


def test_a_decimal_is_the_nearest_float64(load):
    values = [decimal.Decimal(i * 7919).scaleb(-3) for i in range(-20, 20)]
    np.testing.assert_array_equal(
        read(load({"x": values}, "x")), np.array(list(map(float, values))), strict=True
    )


@pytest.mark.parametrize(
    "kind",
    [
        pa.list_(pa.list_(pa.int16())),
        pa.large_list(pa.list_(pa.int16(), 3)),
        pa.list_(pa.list_(pa.int16(), 3), 2),
    ],
    ids=str,
)
def test_lists_of_equal_length_are_arrays(load, kind):
    values = np.arange(42, dtype=np.int16).reshape(7, 2, 3)
    found = read(load({"x": pa.array(values.tolist(), kind)[2:]}, "x"))
    np.testing.assert_array_equal(found, values[2:], strict=True)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 1, 3), (0, 3, 2, 1)])
def test_a_tensor_column_keeps_its_shape(load, axes):
    values = np.arange(120.0).reshape(5, 2, 3, 4).transpose(axes)
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(values)
    assert_same(read(load({"x": column[1:]}, "x")), values[1:])


def test_a_tensor_that_pyarrow_itself_reads_back_wrong_is_refused(load):
    values = np.zeros((5, 2, 3, 4)).transpose(0, 2, 3, 1)
    with pytest.raises(ValueError, match="order of axes is ambiguous"):
        load({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(values)}, "x")


def test_structs_are_dicts_whose_members_have_names(load):
    rows = [{"a": i, "in": {"b": [i, -i]}, "each": [{"c": 0.5}, {"c": i}]} for i in range(3)]
    columns = {"s": rows, "s.a": [7, 8, 9]}
    assert lists(load(columns)) == {
        "s": {
            "a": [0, 1, 2],
            "in": {"b": [[0, 0], [1, -1], [2, -2]]},
            "each": {"c": [[0.5, 0], [0.5, 1], [0.5, 2]]},
        },
        "s.a": [7, 8, 9],
    }
    assert lists(load(columns, ("s/a", "s/in", "s.a"))) == (
        [0, 1, 2],
        {"b": [[0, 0], [1, -1], [2, -2]]},
        [7, 8, 9],
    )


ODD = {
    "map": pa.array([[("k", 1)]] * 3, pa.map_(pa.string(), pa.int8())),
    "day": [DAY] * 3,
    "name": ["a", "b", "c"],
    "ragged": [[1], [2], [3, 4]],
    "nothing": [None] * 3,
    "s": [{"day": DAY, "n": i} for i in range(3)],
    "x": [4, 5, 6],
}


def test_one_warning_lists_the_columns_that_are_left_out(load):
    with pytest.warns(UserWarning, match="left out") as caught:
        data = load(ODD)
    (warning,) = caught
    listed = [line.split()[0] for line in str(warning.message).splitlines()[1:]]
    assert listed == ["'map'", "'day'", "'name'", "'ragged'", "'nothing'", "'s/day'"]
    assert warning.filename == __file__
    assert lists(data) == {"s": {"n": [0, 1, 2]}, "x": [4, 5, 6]}


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        (["day"], {}, "'day' .* type date32"),
        (["map"], {}, "'map' .* type map"),
        (["s"], {}, "'s/day' .* type date32"),
        (["ragged"], {}, "'ragged' .* length 2 in row 2, but of length 1"),
        (["nothing"], {}, "'nothing' .* only nulls"),
        (["Name"], {}, "no column 'Name'. Did you mean 'name'"),
        (["s.n"], {}, "Did you mean 's/n'"),
        ([], {}, "fields is empty"),
        (jsd.matrix("x", "name"), {}, "'name' .* holds text or categories, but a matrix"),
        (["x"], {"missing": "skip"}, "missing must be one of"),
        (("x", "s/n"), {"missing": "mask"}, "needs a name"),
        ({"a": "x", "a_mask": "x"}, {"missing": "mask"}, "a field 'a_mask'"),
    ],
)
def test_bad_fields_are_refused_at_once(load, fields, options, message):
    with pytest.raises(ValueError, match=message):
        load(ODD, fields, **options)


def test_a_table_without_numbers_is_refused(load):
    with pytest.raises(ValueError, match=r"no column of numbers.\n  'name' holds text"):
        load({"name": ["a"]})


def test_lists_whose_lengths_only_add_up_are_refused(load):
    with pytest.raises(ValueError, match=r"'x' .* length 1 in row 2, but of length 2"):
        read(load({"x": [[1, 2], [3, 4], [5], [6, 7, 8]]}, "x"))


def test_a_name_that_two_columns_have_is_refused(load):
    table = pa.table([[1], [2], [3]], ["a", "a", "b"])
    assert lists(load(table, ["b"])) == {"b": [3]}
    with pytest.raises(ValueError, match="several columns"):
        load(table, ["a"])


@pytest.mark.parametrize(
    "kind",
    [
        pa.string(),
        pa.large_string(),
        pa.string_view(),
        pa.binary(),
        pa.dictionary(pa.int8(), pa.string()),
    ],
    ids=str,
)
def test_text_comes_as_the_codes_of_its_sorted_labels(load, kind):
    words = ["pear", "fig", "", "épi", "fig"]
    data = load({"w": pa.array(words).cast(kind)}, {"in": {"y": "w"}})
    labels, codes = np.unique(words, return_inverse=True)
    assert data.categories == {"in/y": labels.tolist()}
    np.testing.assert_array_equal(read(data)["in"]["y"], codes.astype(np.int32), strict=True)


@pytest.mark.parametrize(
    ("ordered", "labels", "codes"),
    [(True, ["low", "mid", "high"], [2, 0, 2]), (False, ["high", "low", "mid"], [0, 1, 0])],
)
def test_only_an_ordered_categorical_keeps_its_order(load, ordered, labels, codes):
    column = pa.DictionaryArray.from_arrays([2, 0, 2], ["low", "mid", "high"], ordered=ordered)
    data = load({"y": column}, ["y"])
    assert (data.categories, lists(data)) == ({"y": labels}, {"y": codes})


def test_lists_of_text_are_arrays_of_codes(load):
    data = load({"y": [["b", "a"], ["c", "b"], ["a", "a"]]}, ["y"])
    assert (data.categories, lists(data)) == ({"y": list("abc")}, {"y": [[1, 0], [2, 1], [0, 0]]})


def test_bytes_that_are_no_text_are_refused(load):
    with pytest.raises(ValueError, match=r"'x' .* bytes that are not text"):
        load({"x": [b"\x89PNG"]}, ["x"])


def test_a_matrix_has_its_columns_in_the_order_named(load):
    columns = {"a": [1, 2, 3], "b": [True, False, True], "v": [[0.5, 1.5]] * 3, "c": [7.0, 8, 9]}
    rows = read(load(columns, {"x": jsd.matrix("c", "a", "v", "b", "a"), "a": "a"}))
    expected = np.column_stack([columns[name] for name in "cavba"]).astype(np.float32)
    np.testing.assert_array_equal(rows["x"], expected, strict=True)
    assert rows["a"].tolist() == [1, 2, 3]


def test_a_matrix_refuses_an_integer_that_it_would_round(load):
    columns = {"id": [1, 20_000_001, 30_000_000], "x": [0.5, 1.5, 2.5]}
    with pytest.raises(ValueError, match=r"'id' .* 20000001, which float32 cannot hold exactly"):
        read(load(columns, jsd.matrix("id", "x")))
    assert lists(load(columns, jsd.matrix("id", "x", dtype=np.float64)))[1] == [20_000_001, 1.5]


HOLES = {
    "n": [0, 1, 2, 3, 4, 5, 6],
    "x": [5, 6, 7, None, 9, None, None],
    "v": [[None, 2.0], [3, 4], [5, 6], [7, 8], None, [9, 10], [11, 12]],
    "s": [{"a": 3}, {"a": 4}, None, {"a": 5}, {"a": 6}, {"a": None}, {"a": 7}],
    "w": [None, "b", "a", "b", "b", "b", "c"],
}


@pytest.mark.parametrize(
    ("name", "count", "first"), [("x", 3, 3), ("v", 2, 0), ("s/a", 2, 2), ("w", 1, 0)]
)
def test_a_null_is_an_error_with_the_count_and_the_first_row(load, name, count, first):
    with pytest.raises(ValueError, match=rf"'{name}' .* in {count} row\(s\), first in row {first}"):
        read(load(HOLES, ["n", name]))


@pytest.mark.parametrize(
    ("name", "kept"),
    [("x", [0, 1, 2, 4]), ("v", [1, 2, 3, 5, 6]), ("s", [0, 1, 3, 4, 6]), ("w", range(1, 7))],
)
def test_drop_leaves_out_the_rows_with_a_null_in_a_named_column(load, name, kept):
    data = load(HOLES, ["n", name], missing="drop")
    whole = pa.table(HOLES).take(list(kept))
    assert_same(read(data), read(jsd.from_table(whole, ["n", name])))
    assert data.read([2, 0, 2])["n"].tolist() == [kept[2], kept[0], kept[2]]


def test_checkpoints_know_which_rows_were_dropped(load):
    def loader(values):
        return jsd.HostLoader(load({"x": values}, missing="drop"), 2)

    first = loader([1, None, 3, 4])
    checkpoint = first.save_state(first.init_state(0))
    jsd.HostLoader(jsd.from_arrays({"x": [1, 2, 3, 4]}).select([0, 2, 3]), 2).load_state(checkpoint)
    for other in ([1, 2, None, 4], [1, 3, 4]):
        with pytest.raises(ValueError, match="checkpoint"):
            loader(other).load_state(checkpoint)


def test_a_dropped_row_may_hold_what_a_matrix_cannot(load):
    data = load({"id": [20_000_001, 2], "x": [None, 0.5]}, jsd.matrix("id", "x"), missing="drop")
    assert lists(data) == [[2, 0.5]]


def test_mask_marks_each_null_and_fills_it_with_a_real_value(load):
    fields = {"n": "n", "v": "v", "s": "s", "w": "w", "m": jsd.matrix("x", "s/a")}
    data = load(HOLES, fields, missing="mask")
    T, F = True, False
    assert lists(data) == {
        "n": HOLES["n"],
        "n_mask": [T] * 7,
        "v": [[3, 2], [3, 4], [5, 6], [7, 8], [3, 4], [9, 10], [11, 12]],
        "v_mask": [[F, T], [T, T], [T, T], [T, T], [F, F], [T, T], [T, T]],
        "s": {"a": [3, 4, 3, 5, 6, 3, 7], "a_mask": [T, T, F, T, T, F, T]},
        "w": [1, 1, 0, 1, 1, 1, 2],
        "w_mask": [F, T, T, T, T, T, T],
        "m": [[5, 3], [6, 4], [7, 3], [5, 5], [9, 6], [5, 3], [5, 7]],
        "m_mask": [[T, T], [T, T], [T, F], [F, T], [T, T], [F, F], [F, T]],
    }
    assert data.categories == {"w": ["a", "b", "c"]}


def test_nan_is_a_value_but_no_fill(load):
    rows = read(load({"x": [np.nan, None, None, 2.5]}, missing="mask"))
    assert_same(rows, {"x": np.array([np.nan, 2.5, 2.5, 2.5]), "x_mask": np.array([1, 0, 0, 1])})


def test_a_column_of_nulls_has_nothing_to_fill_with(load):
    columns = {"x": pa.array([None] * 3, pa.float32())}
    assert len(load(columns, missing="drop")) == 0
    with pytest.raises(ValueError, match="no value that could stand"):
        load(columns, missing="mask")


@pytest.mark.parametrize("missing", ["error", "drop", "mask"])
def test_a_table_without_rows_still_has_a_spec(load, missing):
    columns = {"x": pa.array([], pa.list_(pa.int8(), 2)), "w": pa.array([], pa.string())}
    data = load(columns, ["x", "w"], missing=missing)
    assert (len(data), data.read([])["x"].shape, data.categories) == (0, (0, 2), {"w": []})
