import os
import pathlib

import anndata
import duckdb
import h5py
import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_sgmc_data as jsd
from tests.support import assert_same

BOTH = pytest.mark.parametrize("line", ["inspect {}", "convert {} out.h5"])
FRAME = pd.DataFrame(
    {
        "age": np.arange(60),
        "dose": np.where(np.arange(60) % 10 == 3, np.nan, np.arange(60) / 4),
        "ill": np.arange(60) % 2 == 0,
        "site": ["north", "south", "east"] * 20,
        "name": [f"patient {i}" for i in range(60)],
        "day": pd.date_range("2020-01-01", periods=60),
    }
)
WRITERS = {
    "pandas": lambda: FRAME.to_parquet("a.parquet", row_group_size=25),
    "no statistics": lambda: FRAME.to_parquet("a.parquet", write_statistics=False),
    "polars": lambda: pl.from_pandas(FRAME).write_parquet("a.parquet"),
    "duckdb": lambda: duckdb.from_arrow(pa.table(FRAME)).write_parquet("a.parquet"),
}


@BOTH
@pytest.mark.parametrize("writer", WRITERS)
def test_nulls_are_masked_only_if_asked_and_categories_become_codes(cli, load, line, writer):
    WRITERS[writer]()
    report = cli.report("inspect a.parquet")
    assert (report["rows"], report["code"]) == (60, None)
    assert "--missing=drop" in cli.error("convert a.parquet out.h5")
    found = load(line.format("a.parquet") + " --missing=mask")
    present = FRAME.dose.notna().to_numpy()
    assert_same(found.rows["dose_mask"], present)
    assert_same(found.rows["dose"][present], FRAME.dose[present].to_numpy())
    assert_same(found.rows["age"], FRAME.age.to_numpy())
    assert found.decoded("site") == list(FRAME.site)
    assert list(found.left_out) == ["name", "day"]
    assert "dose (6 of 60 rows)" in found.notes


@BOTH
def test_dropped_rows_are_counted_and_named_text_is_kept(load, line):
    WRITERS["pandas"]()
    found = load(line.format("a.parquet") + " --missing=drop --fields=dose,name")
    assert found.decoded("name") == list(FRAME.dropna().name)
    assert sorted(found.rows) == ["dose", "name"]
    assert "left out, 6 in all" in found.notes


def test_the_matrix_in_the_notes_runs(cli, load):
    FRAME[["age", "dose", "ill"]].fillna(0).to_parquet("a.parquet", compression="zstd")
    found = load("inspect a.parquet")
    assert "jsd.from_parquet('a.parquet')" in found.report["code"]
    assert found.report["fields"][0]["compression"] == ["zstd"]
    fields = eval(found.notes[found.notes.index("{") : found.notes.index("}") + 1])
    assert jsd.from_parquet("a.parquet", fields).read([4])["x"].tolist() == [[4, 1]]
    assert "Did you mean 'dose'" in cli.error("inspect a.parquet --fields=doze")


@BOTH
@pytest.mark.parametrize("path", ["table", "table/*/*", "table/**/*.parquet"])
def test_hive_partitions_are_columns(load, line, path):
    FRAME[["age", "site"]].to_parquet("table", partition_cols=["site"])
    pathlib.Path("table/_SUCCESS").touch()
    found = load(line.format(path))
    assert sorted(found.rows["age"]) == list(range(60))
    assert found.decoded("site") == list(FRAME.site[found.rows["age"]])


def test_a_folder_of_files_without_a_suffix(load):
    os.mkdir("table")
    for part in (2, 10):
        pq.write_table(pa.table({"x": [part], f"only{part}": [0]}), f"table/{part}_0")
    found = load("inspect table")
    assert_same(found.rows, {"x": np.array([2, 10])})
    assert list(found.left_out) == ["only2", "only10"]


@BOTH
def test_columns_of_every_shape_and_name(load, line):
    columns = {"": [1, 2], "a": [3, 4], "a/b": [5, 6], "km/h": [7, 8], "it's, a": [9, 0]}
    odd = {"ragged": [[1], [2, 3]], "void": pa.nulls(2, pa.int8()), "blob": [b"\xff", b"\xfe"]}
    nested = {"v": [[1, 2], [3, 4]], "s": [{"p": 1}, {"p": 2}]}
    pq.write_table(pa.table(columns | odd | nested), "a.parquet")
    found = load(line.format("a.parquet"))
    assert jax.tree.map(np.ndarray.tolist, found.rows) == columns | {
        "v": nested["v"],
        "s/p": [1, 2],
    }
    assert list(found.left_out) == list(odd)


@pytest.mark.parametrize(
    ("labels", "is_enum"),
    [
        (["low", "é", "high"], True),
        (["FALSE", "TRUE"], False),
        (["", "a"], False),
        ([30, 10, 20], False),
        ([f"label number {i}" for i in range(5000)], False),
    ],
)
def test_any_labels_survive_two_conversions(load, labels, is_enum):
    values = pd.Categorical(labels[::-1], labels, ordered=True)
    if isinstance(labels[0], int):  # Parquet reads such a categorical back as plain numbers.
        obs = pd.DataFrame({"kind": values}, pd.Index(list("abc"), dtype=object))
        anndata.AnnData(obs=obs).write_h5ad("a.h5ad")
        source, name = "a.h5ad", "obs/kind/codes"
    else:
        pd.DataFrame({"kind": values}).to_parquet("a.parquet")
        source, name = "a.parquet", "kind"
    for files in (f"{source} b.h5", "b.h5 c.h5"):
        found = load(f"convert {files}")
        assert found.decoded(name) == labels[::-1]
        assert list(found.categories[name]) == labels
    assert not found.left_out
    with h5py.File("c.h5") as file:
        assert bool(h5py.check_enum_dtype(file[name].dtype)) == is_enum


def test_metadata_becomes_attributes(cli):
    schema = pa.schema([pa.field("x", pa.int8(), metadata={"units": "m"})], {"source": "survey"})
    pq.write_table(pa.table({"x": [1]}, schema), "a.parquet")
    cli.text("convert a.parquet out.h5")
    with h5py.File("out.h5") as file:
        assert (dict(file.attrs), dict(file["x"].attrs)) == ({"source": "survey"}, {"units": "m"})


def test_row_groups_beyond_the_memory_limit_are_shuffled_in_blocks(load):
    pq.write_table(pa.table({"x": np.arange(4_000_000.0)}), "a.parquet", row_group_size=5000)
    assert (
        load("inspect a.parquet --memory_limit=1MiB")
        .report["order"]
        .startswith("BlockShuffle(5000,")
    )


@pytest.mark.slow
def test_parquet_is_timed(load):
    WRITERS["pandas"]()
    found = load("bench a.parquet --seconds=0.01 --missing=drop")
    assert all(trial["rows_per_second"] for trial in found.report["trials"])
    assert found.decoded("site") == list(FRAME.dropna().site)


def test_an_empty_or_damaged_parquet_file(cli):
    FRAME[:0].to_parquet("empty.parquet")
    assert cli.report("inspect empty.parquet")["rows"] == 0
    WRITERS["pandas"]()
    os.truncate("a.parquet", 500)
    assert "a.parquet cannot be read as Parquet" in cli.error("inspect a.parquet")
