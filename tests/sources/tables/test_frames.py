"""`from_table`, on what pandas, Polars, DuckDB and pyarrow export."""

import duckdb
import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jax_sgmc_data as jsd
from tests.sources.contract import SourceContract, X, Y

COLUMNS = {"id": [20_000_001, 2, 3], "x": [0.5, 1.5, 2.5], "kind": ["b", "a", "b"]}


def lists(data):
    return jax.tree.map(np.ndarray.tolist, data.read(np.arange(len(data))))


class TestContract(SourceContract):
    def make(self, folder):
        frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "y": Y})
        return jsd.from_table(frame, {"x": jsd.matrix("a", "b", "c"), "y": "y"})


@pytest.mark.parametrize(
    "make",
    [
        pd.DataFrame,
        pl.DataFrame,
        pa.table,
        pa.record_batch,
        lambda x: duckdb.from_arrow(pa.table(x)),
    ],
    ids=["pandas", "polars", "table", "batch", "duckdb"],
)
def test_each_library_gives_the_same_rows(make):
    data = jsd.from_table(make(COLUMNS), list(COLUMNS))
    assert lists(data) == {**COLUMNS, "kind": [1, 0, 1]}
    assert data.categories == {"kind": ["a", "b"]}


def test_a_later_change_to_the_frame_changes_no_row():
    values = np.arange(3.0)
    data = jsd.from_table(pd.DataFrame({"x": values}, copy=False))
    values[0] = 9
    assert lists(data) == {"x": [0, 1, 2]}


def test_the_nan_of_pandas_is_missing_and_that_of_polars_a_value():
    columns = {"x": [1.0, np.nan]}
    assert len(jsd.from_table(pl.DataFrame(columns), missing="drop")) == 2
    with pytest.raises(ValueError, match=r"'x' .* 1 row\(s\), first in row 1"):
        jsd.from_table(pd.DataFrame(columns))


def test_nullable_integers_stay_integers():
    frame = pd.DataFrame({"id": pd.array([2**60 + 1, None], "Int64")})
    assert lists(jsd.from_table(frame, missing="drop")) == {"id": [2**60 + 1]}


def test_an_index_is_a_column_only_if_it_has_a_name():
    frame = pd.DataFrame({0: [5, 6, 7], "id": [10, 20, 30]})
    assert lists(jsd.from_table(frame.iloc[[2, 0, 1]])) == {"0": [7, 5, 6], "id": [30, 10, 20]}
    assert lists(jsd.from_table(frame.set_index("id"))) == {"0": [5, 6, 7], "id": [10, 20, 30]}
    assert lists(jsd.from_table(frame.set_index("id", drop=False), "id")) == [10, 20, 30]


def test_categoricals_of_pandas_and_polars_keep_their_order():
    frame = pd.DataFrame({"n": pd.Categorical([5, 1], [9, 5, 1], ordered=True)})
    frame["bin"] = pd.cut([7, 2], [0, 5, 10])
    data = jsd.from_table(frame, ["n", "bin"])
    assert data.categories == {"n": [9, 5, 1], "bin": [(0, 5), (5, 10)]}
    assert lists(data) == {"n": [1, 2], "bin": [1, 0]}
    data = jsd.from_table(pl.DataFrame({"y": ["hi", "lo"]}, {"y": pl.Enum(["lo", "hi"])}), ["y"])
    assert (data.categories, lists(data)) == ({"y": ["lo", "hi"]}, {"y": [1, 0]})


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"x": [1, 2], "odd": [1, "a"]}),
        pd.DataFrame({"x": [1, 2], "odd": [1j, 2j]}),
        pd.DataFrame({"x": [1, 2], "odd": [2**70, 1]}),
        pd.DataFrame({"x": [1, 2], "odd": pd.arrays.SparseArray([0, 1])}),
        pd.DataFrame({"x": [1, 2], "odd": pd.period_range("2024", periods=2, freq="M")}),
        pl.DataFrame({"x": [1, 2], "odd": pl.Series([1, 2], dtype=pl.Int128)}),
        pl.DataFrame({"x": [1, 2], "odd": pl.Series([object(), object()], dtype=pl.Object)}),
    ],
    ids=["mixed", "complex", "huge", "sparse", "period", "int128", "object"],
)
def test_an_odd_column_does_not_stop_the_others(frame):
    with pytest.warns(UserWarning, match="'odd'"):
        assert lists(jsd.from_table(frame)) == {"x": [1, 2]}
    with pytest.raises(ValueError, match="column 'odd'"):
        jsd.from_table(frame, ["odd"])


def test_views_runs_and_null_labels_are_read_as_their_values():
    views = [2, 0, 1], [2, 2, 2], pa.array([1, 2, 3, 4])
    table = pa.table(
        {
            "view": pa.ListViewArray.from_arrays(*views),
            "large": pa.LargeListViewArray.from_arrays(*views),
            "runs": pa.RunEndEncodedArray.from_arrays([2, 3], [7, 8]),
            "kind": pa.DictionaryArray.from_arrays([1, 2, 0], ["b", None, "a"]),
        }
    )
    assert lists(jsd.from_table(table, table.column_names, missing="drop")) == {
        "view": [[1, 2], [2, 3]],
        "large": [[1, 2], [2, 3]],
        "runs": [7, 8],
        "kind": [0, 1],
    }


def test_a_long_query_is_read_to_its_end():
    query = duckdb.sql("select range as n, range::decimal(9, 1) / 2 as half from range(50000)")
    rows = jsd.from_table(query, jsd.matrix("n", "half")).read(np.arange(50_000))
    np.testing.assert_array_equal(rows, np.arange(50_000)[:, None] * [1, 0.5])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("data.csv", "read_csv"),
        ({"x": [1]}, "got a dict.*from_arrays"),
        (pl.Series([1]), "got a Series.*from_arrays"),
        (pl.DataFrame({"x": [1]}).lazy(), "collect"),
    ],
    ids=["path", "dict", "series", "lazy"],
)
def test_what_is_no_table_is_refused_with_the_way_to_load_it(table, message):
    with pytest.raises(TypeError, match=message):
        jsd.from_table(table)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["0.5", "?", "2"], r"looks like numbers.*\['\?'\].* na_values='\?'"),
        (["1,250.5", "3"], r"looks like numbers.*\['1,250.5'\].* thousands=','"),
        (["1,25", "3"], "decimal=','"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_text_that_is_mostly_numbers_is_refused_with_the_likely_option(values, message):
    frame = pd.DataFrame({"x": values})
    with pytest.raises(ValueError, match=f"column 'x'.*{message}"):
        jsd.from_table(frame, ["x"])
    assert jsd.from_table(frame.astype("category"), ["x"]).categories == {"x": sorted(values)}


def test_labels_that_look_the_same_give_a_warning():
    with pytest.warns(UserWarning, match="'Bern' and 'Bern ' get a code each"):
        jsd.from_table(pd.DataFrame({"x": ["Bern", "Bern ", "Oslo"]}), ["x"])
