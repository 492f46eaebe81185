"""`from_parquet`, on files that pyarrow, pandas, Polars and DuckDB write."""

import io
import os
import pickle
import threading
import time

import duckdb
import fsspec
import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.local import LocalFileSystem

import jax_sgmc_data as jsd
from jax_sgmc_data.sources.chunk_cache import ChunkCache
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.tables.parquet_catalog import ParquetCatalog
from tests.sources.contract import ROWS, SourceContract, X, Y
from tests.support import assert_same, draw, run_python

FIELDS = {"x": jsd.matrix("a", "b", "c"), "y": "y"}
TABLE = pa.table({"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "y": Y})


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def write_parts(folder, *parts):
    for number, columns in enumerate(parts):
        write(folder / f"part{number}.parquet", columns)
    return folder


def lists(data):
    return jax.tree.map(np.ndarray.tolist, data.read(np.arange(len(data))))


@pytest.fixture
def memory():
    filesystem = fsspec.filesystem("memory")
    yield filesystem
    filesystem.rm("/data", recursive=True)


class Watched(LocalFileSystem):
    """Local files whose reads take `delay` seconds. It notes their bytes, and their overlap."""

    cachable = False

    def __init__(self, delay=0.0):
        super().__init__()
        self.delay, self.lock = delay, threading.Lock()
        self.bytes = self.reading = self.most = 0

    def _open(self, path, mode="rb", **options):
        watcher = self

        class File(io.FileIO):
            def read(self, size=-1):
                with watcher.lock:
                    watcher.reading += 1
                    watcher.most = max(watcher.most, watcher.reading)
                time.sleep(watcher.delay)
                found = super().read(size)
                with watcher.lock:
                    watcher.reading -= 1
                    watcher.bytes += len(found)
                return found

        return File(path)


class TestOneFile(SourceContract):
    def make(self, folder):
        columns = {"x": list(X), "y": Y}
        return jsd.from_parquet(write(folder / "a.parquet", columns, row_group_size=7))


class TestUnevenFilesWithDroppedRows(SourceContract):
    def make(self, folder):
        hole = pa.table({name: [None] for name in TABLE.column_names}, TABLE.schema)
        for number, parts in enumerate(
            [(hole, TABLE[:9]), (hole,), (TABLE[9:20], hole, TABLE[20:41]), (TABLE[41:],)]
        ):
            write(folder / f"{number}.parquet", pa.concat_tables(parts), row_group_size=8)
        return jsd.from_parquet(folder, FIELDS, missing="drop")


class TestFilesystem(SourceContract):
    def make(self, folder):
        write_parts(folder / "data", TABLE[:25], TABLE[25:])
        filesystem = pa.fs.SubTreeFileSystem(str(folder), pa.fs.LocalFileSystem())
        return jsd.from_parquet("data", FIELDS, filesystem=filesystem)


def by_duckdb(frame, path, **options):
    duckdb.from_df(frame).write_parquet(str(path), **options)


WRITERS = {
    "pandas": lambda frame, path: frame.to_parquet(path),
    "polars": lambda frame, path: pl.from_pandas(frame).write_parquet(path),
    "duckdb": by_duckdb,
}
PARTITIONING_WRITERS = {
    "pandas": lambda frame, path, by: frame.to_parquet(path, partition_cols=by),
    "polars": lambda frame, path, by: pl.from_pandas(frame).write_parquet(path, partition_by=by),
    "duckdb": lambda frame, path, by: by_duckdb(frame, path, partition_by=by),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_each_writers_file_gives_the_same_rows(writer, tmp_path):
    frame = pd.DataFrame(
        {
            "n": np.uint32([4_000_000_000, 1, 2, 3, 4]),
            "x": [0.5, None, 2.5, 3.5, 4.5],
            "v": [[1, 2], [3, 4], None, [7, 8], [9, 0]],
            "s": [{"a": 1}, {"a": 2}, {"a": 3}, None, {"a": 5}],
            "kind": pd.Categorical(list("bacab")),
        }
    )
    WRITERS[writer](frame, tmp_path / "a.parquet")
    data = jsd.from_parquet(tmp_path / "a.parquet", list(frame), missing="drop")
    assert data.categories == {"kind": ["a", "b", "c"]}
    assert lists(data) == {
        "n": [4_000_000_000, 4],
        "x": [0.5, 4.5],
        "v": [[1, 2], [9, 0]],
        "s": {"a": [1, 5]},
        "kind": [1, 1],
    }


@pytest.mark.parametrize("writer", PARTITIONING_WRITERS)
def test_partitions_are_columns(writer, tmp_path):
    towns = ["a/b c", "Köln", None, "Köln"]
    frame = pd.DataFrame({"n": range(4), "year": [10, 9, 10, 10], "town": towns})
    PARTITIONING_WRITERS[writer](frame, tmp_path / "data", ["year", "town"])
    for paths in ("data", "data/*", "data/**", "data/**/*.parquet"):
        data = jsd.from_parquet(tmp_path / paths, ("n", "year", "town"), missing="drop")
        assert data.categories == {"2": ["Köln", "a/b c"]}
        assert lists(data) == ([1, 3, 0], [9, 10, 10], [0, 0, 1])
    assert lists(jsd.from_parquet(tmp_path / "data", "year")) == [9, 10, 10, 10]
    with pytest.raises(ValueError, match=r"'town' .* missing value in 1 row"):
        jsd.from_parquet(tmp_path / "data", "town")


@pytest.mark.parametrize(
    ("names", "values"),
    [
        (["01", "12"], [1, 12]),
        (["0.5", "1e-05", "2"], [0.5, 1e-5, 2]),
        (["false", "true"], [False, True]),
        ([str(2**63 + 1), str(2**63 + 2)], [2**63 + 1, 2**63 + 2]),
        (["250.0", "250.00", "401.9"], None),
        (["01234", "1234"], None),
        (["0x10", "17"], None),
        (["12e4", "7e21"], None),
        ([str(2**70), str(2**71)], None),
    ],
)
@pytest.mark.filterwarnings("ignore:.*holds text")
def test_partitions_are_numbers_only_if_nothing_is_lost(tmp_path, names, values):
    pd.DataFrame({"n": range(len(names)), "id": names}).to_parquet(tmp_path, partition_cols=["id"])
    data = jsd.from_parquet(tmp_path, ["n", "id"])
    rows = lists(data)
    found = [x for _, x in sorted(zip(rows["n"], rows["id"], strict=True))]
    assert (found if values else [data.categories["id"][x] for x in found]) == (values or names)


def test_an_empty_part_without_a_suffix_is_not_passed_over_silently(tmp_path):
    write(tmp_path / "000000_0", {"n": [1]})
    for name in ("000001_0", "_SUCCESS", "notes.txt", "year_$folder$"):
        (tmp_path / name).touch()
    with pytest.warns(UserWarning, match="000001_0 is empty") as caught:
        assert lists(jsd.from_parquet(tmp_path)) == {"n": [1]}
    assert len(caught) == 1


def test_a_partition_above_the_named_folder_is_loaded_only_by_name(tmp_path):
    one, two = (write_parts(tmp_path / f"rate={x}", {"n": [1]}) for x in (0.5, 2))
    assert lists(jsd.from_parquet(one)) == {"n": [1]}
    assert lists(jsd.from_parquet(one, "rate")) == [0.5]
    assert lists(jsd.from_parquet([two, one])) == {"n": [1, 1], "rate": [2, 0.5]}


def test_the_index_of_pandas_is_a_column_only_if_it_has_a_name(tmp_path):
    frame = pd.DataFrame({"x": [5, 6, 7], "id": [10, 40, 20]})
    frame.to_parquet(tmp_path / "0.parquet")
    frame.iloc[[2, 0, 1]].to_parquet(tmp_path / "1.parquet")
    frame.set_index("id").to_parquet(tmp_path / "2.parquet")
    assert lists(jsd.from_parquet(tmp_path)) == {
        "x": [5, 6, 7, 7, 5, 6, 5, 6, 7],
        "id": [10, 40, 20, 20, 10, 40, 10, 40, 20],
    }
    frame.rename_axis("step").to_parquet(tmp_path / "0.parquet")
    with pytest.raises(ValueError, match=r"'step' .* index=True"):
        jsd.from_parquet(tmp_path / "0.parquet", "step")


def test_a_folder_gives_its_data_in_natural_order_and_nothing_else(tmp_path, monkeypatch):
    folder = tmp_path / "run[1]"
    for name in (
        "part10.PARQUET",
        "part2.parquet",
        "part3_0",
        "_temporary/a.parquet",
        ".a.parquet",
    ):
        write(folder / name, {"name": [name]})
    for name in ("_SUCCESS", "README", "notes.txt", ".part2.parquet.crc"):
        (folder / name).write_text("no data")
    monkeypatch.chdir(folder)
    found = [jsd.from_parquet(paths, ["name"]) for paths in (folder, ".", "*", "../run[[]1]/")]
    monkeypatch.chdir(tmp_path)
    for data in found:
        names = [data.categories["name"][code] for code in lists(data)["name"]]
        assert names == ["part2.parquet", "part3_0", "part10.PARQUET"]


def test_paths_without_data_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,2\n3,4\n")
    for paths, error, message in [
        (tmp_path, FileNotFoundError, "no Parquet file in"),
        (tmp_path / "b.parquet", FileNotFoundError, "b.parquet: there is no such file"),
        (tmp_path / "*.parquet", FileNotFoundError, "no file matches"),
        (tmp_path / "a.csv", OSError, "a.csv cannot be read as Parquet.*from_table"),
        ("memory://a.parquet", FileNotFoundError, "a.parquet: there is no such file"),
        ([], ValueError, "no files"),
        (7, TypeError, "takes a path"),
    ]:
        with pytest.raises(error, match=message):
            jsd.from_parquet(paths)
    with pytest.raises(TypeError, match="fsspec or pyarrow"):
        jsd.from_parquet(tmp_path, filesystem="memory")


def test_a_table_that_keeps_old_versions_is_refused(tmp_path):
    write_parts(tmp_path, {"x": [1]})
    (tmp_path / "_delta_log").mkdir()
    (tmp_path / "_delta_log" / "0.json").write_text("{}")
    with pytest.raises(ValueError, match="Delta Lake"):
        jsd.from_parquet(tmp_path)


def test_columns_line_up_by_name_in_the_widest_type(tmp_path):
    first = {"n": np.int8([1]), "x": np.float32([0.5]), "k": [3], "s": [{"a": 1, "b": 2}]}
    second = {"s": [{"b": 4, "a": 3}], "k": [0.25], "x": [0.1], "n": [2**40]}
    data = jsd.from_parquet(write_parts(tmp_path, first, second))
    assert lists(data) == {
        "n": [1, 2**40],
        "x": [0.5, 0.1],
        "k": [3, 0.25],
        "s": {"a": [1, 3], "b": [2, 4]},
    }
    assert data.spec["n"].dtype == np.int64


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"x": [1]}, {"y": [1]}, "in .*part0.parquet, but not in .*part1.parquet"),
        ({"x": ["1"]}, {"x": [1]}, "int64 in .*part1.parquet, but string in .*part0.parquet"),
        ({"x": [1]}, {"x": [True]}, "bool in .*part1.parquet"),
        ({"x": [-1]}, {"x": np.uint64([1])}, "uint64 in .*part1.parquet"),
        ({"x": [1]}, {"x": [[1]]}, "lists of int64 in .*part1.parquet"),
        ({"x": [1]}, {"x": [{"a": 1}]}, "part0.parquet"),
        ({"x": [2**53 + 1]}, {"x": [0.5]}, "9007199254740993, which float64 cannot hold"),
        ({"x": [1, 2]}, {"x": [3, None]}, r"first in row 3 \(row 1 of .*part1.parquet"),
    ],
)
def test_files_that_disagree_are_refused_at_once(first, second, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        jsd.from_parquet(write_parts(tmp_path, first, second))


def test_a_file_in_which_a_column_is_all_null_has_no_say_in_its_type(tmp_path):
    full = {"x": [2.5], "v": [[1, 2]], "s": [{"a": 3}], "w": ["a"]}
    folder = write_parts(tmp_path, dict.fromkeys(full, (None,)), full)
    rows = lists(jsd.from_parquet(folder, list(full), missing="mask"))
    assert rows["s"] == {"a": [3, 3], "a_mask": [False, True]}
    assert (rows["x"], rows["v"], rows["w"]) == ([2.5, 2.5], [[1, 2], [1, 2]], [0, 0])
    assert len(jsd.from_parquet(folder, list(full), missing="drop")) == 1


def test_files_and_row_groups_without_rows_are_passed_over(tmp_path):
    pd.DataFrame({"a": [], "other": []}).to_parquet(tmp_path / "0.parquet")
    with pq.ParquetWriter(tmp_path / "1.parquet", TABLE.schema) as writer:
        for part in (TABLE[:0], TABLE[:9], TABLE[:0], TABLE[9:]):
            writer.write_table(part)
    pq.ParquetWriter(tmp_path / "2.parquet", TABLE.schema).close()
    assert lists(jsd.from_parquet(tmp_path)) == TABLE.to_pydict()
    assert len(jsd.from_parquet(tmp_path / "2.parquet")) == 0


def ordered(*labels):
    return {"y": pd.Categorical(labels, labels, ordered=True)}


def test_codes_are_the_same_in_every_file(tmp_path):
    folder = write_parts(tmp_path / "a", {"y": pd.Categorical(["T", "B"])}, {"y": ["NK", "T"]})
    data = jsd.from_parquet(folder, ["y"])
    assert (data.categories, lists(data)) == ({"y": ["B", "NK", "T"]}, {"y": [2, 0, 1, 2]})
    folder = write_parts(tmp_path / "b", ordered("mid", "high"), ordered("low", "mid"))
    data = jsd.from_parquet(folder, ["y"])
    assert (data.categories, lists(data)) == ({"y": ["low", "mid", "high"]}, {"y": [1, 2, 0, 1]})


@pytest.mark.parametrize("second", [ordered("b", "a"), ordered("a", "c"), {"y": ["c"]}])
def test_orders_that_do_not_make_one_are_refused(second, tmp_path):
    with pytest.raises(ValueError, match="do not agree on one order"):
        jsd.from_parquet(write_parts(tmp_path, ordered("a", "b"), second), ["y"])


def test_an_order_that_the_file_lost_is_not_made_up(tmp_path):
    columns = {"y": pd.Categorical(["high", "low"], ["low", "high"], ordered=True)}
    with pytest.raises(ValueError, match="does not hold its order"):
        jsd.from_parquet(write(tmp_path / "a.parquet", columns, use_dictionary=False), "y")


def test_an_integer_that_jax_cannot_hold_is_refused_with_the_loader(make_loader, tmp_path):
    data = jsd.from_parquet(write(tmp_path / "a.parquet", {"id": [1, 5_000_000_000, 2]}))
    with pytest.raises(ValueError, match=r"'id'.* holds 5000000000"):
        make_loader(data, 2)
    assert draw(make_loader(data.take(1), 1), 1)[0]["id"].tolist() == [[1]]


def test_opening_reads_the_footer_and_a_read_only_the_named_columns(tmp_path):
    values = np.random.default_rng(0).random((3, 50_000))
    structs = pa.StructArray.from_arrays(values[1:], ["a", "b"])
    path = write(tmp_path / "a.parquet", {"x": values[0], "s": structs}, use_dictionary=False)
    filesystem = Watched()
    data = jsd.from_parquet(path, "s/b", filesystem=filesystem)
    assert filesystem.bytes <= 2**16
    assert_same(data.read(np.arange(50_000)), values[2])
    assert values[2].nbytes <= filesystem.bytes <= 1.1 * values[2].nbytes + 2**16


def test_reads_from_slow_storage_overlap(tmp_path):
    write_parts(tmp_path, *({"n": [n], "w": [str(n)]} for n in range(10)))
    filesystem = Watched(delay=0.1)
    data = jsd.from_parquet(tmp_path, "n", filesystem=filesystem)
    assert filesystem.most >= 5
    filesystem.most = 0
    with jsd.HostLoader(data, 10, order=jsd.Sequential(), memory_limit=2**20) as loader:
        assert draw(loader, 1)[0].tolist() == [list(range(10))]
    assert filesystem.most >= 5


@pytest.mark.parametrize(
    "paths",
    ["/data", "data/", "memory://data", "memory://data/k=*/*.parquet", "/data/**/?.parquet"],
)
def test_paths_in_a_filesystem_mean_what_local_ones_do(paths, memory):
    for k in (10, 9):
        pq.write_table(pa.table({"n": [k + 1]}), f"/data/k={k}/a.parquet", filesystem=memory)
    memory.pipe("/data/_SUCCESS", b"")
    data = jsd.from_parquet(paths, filesystem=memory)
    assert lists(pickle.loads(pickle.dumps(data))) == {"n": [10, 11], "k": [9, 10]}


def test_threads_do_not_share_a_position_in_a_file_in_memory(memory):
    values = np.arange(200_000)
    table = pa.table({"n": values})
    pq.write_table(table, "/data/a.parquet", filesystem=memory, row_group_size=500)
    wrapped = pa.fs.PyFileSystem(pa.fs.FSSpecHandler(memory))
    assert_same(jsd.from_parquet("/data", "n", filesystem=wrapped).read(values), values)


@pytest.mark.parametrize("filesystem", [None, pa.fs.LocalFileSystem()], ids=["local", "filesystem"])
@pytest.mark.parametrize(
    "change",
    [os.remove, lambda path: os.truncate(path, 100), lambda path: write(path, {"w": ["c", "d"]})],
    ids=["deleted", "truncated", "rewritten"],
)
def test_a_file_that_changes_is_named(change, filesystem, tmp_path):
    write_parts(tmp_path, {"w": ["a"]}, {"w": ["a", "b"]})
    os.utime(tmp_path / "part1.parquet", (0, 0))
    data = jsd.from_parquet(tmp_path, "w", filesystem=filesystem)
    change(tmp_path / "part1.parquet")
    with pytest.raises(OSError, match=r"part1.parquet was .* after it was opened"):
        data.read([1])


def test_a_change_is_noticed_in_a_filesystem_without_times(memory):
    pq.write_table(pa.table({"n": [1]}), "/data/a.parquet", filesystem=memory)
    data = jsd.from_parquet("/data", filesystem=memory)
    pq.write_table(pa.table({"n": [2]}), "/data/a.parquet", filesystem=memory)
    with pytest.raises(OSError, match=r"a.parquet was modified"):
        data.read([0])


@pytest.mark.parametrize("size", [0, 4, 200])
def test_an_unfinished_file_is_named(size, tmp_path):
    os.truncate(write_parts(tmp_path, TABLE, TABLE) / "part1.parquet", size)
    with pytest.raises(OSError, match=r"part1.parquet cannot be read as Parquet"):
        jsd.from_parquet(tmp_path)


@pytest.mark.parametrize(
    ("options", "place"),
    [({}, 4), ({"compression": "none", "write_page_checksum": True}, 100)],
    ids=["header", "value under a checksum"],
)
def test_a_corrupt_file_is_named(options, place, tmp_path):
    write(tmp_path / "good.parquet", TABLE)
    with write(tmp_path / "hurt.parquet", TABLE, **options).open("r+b") as file:
        file.seek(place)
        file.write(b"\xff" * 8)
    data = jsd.from_parquet(tmp_path)
    assert data.read([3])["y"] == Y[3]
    with pytest.raises(OSError, match=r"hurt.parquet cannot be read as Parquet"):
        data.read([ROWS])


def test_a_file_with_damaged_notes_is_named(tmp_path):
    path = write(tmp_path / "a.parquet", TABLE.replace_schema_metadata({"pandas": "{"}))
    with pytest.raises(OSError, match=r"a.parquet cannot be read as Parquet"):
        jsd.from_parquet(path)


def test_there_may_be_more_files_than_descriptors(tmp_path):
    pytest.importorskip("resource")
    write_parts(tmp_path, *({"n": [n]} for n in range(150)))
    code = """
        import pickle, resource
        data = pickle.loads(pickle.dumps(jsd.from_parquet(sys.argv[1], "n")))
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
        print(jsd.from_parquet(sys.argv[1], "n").read(range(150)).sum(), data.read([149]))
    """
    assert run_python(code, tmp_path).split() == [str(sum(range(150))), "[149]"]


def test_a_huge_row_group_is_read_in_pieces_that_fit(tmp_path):
    values = np.random.default_rng(0).random((12, 400_000), np.float32)
    columns = {f"x{i}": pa.array(x, mask=x < 0.001) for i, x in enumerate(values)}
    path = write(tmp_path / "a.parquet", columns, use_dictionary=False)
    expected = values.T[(values >= 0.001).all(axis=0)]
    data = jsd.from_parquet(path, jsd.matrix(*columns), missing="drop")
    assert data.chunk_rows == len(expected)
    rows = np.array([len(expected) - 1, 5, 200_000, 5])
    usual = pa.default_memory_pool()
    pool = pa.proxy_memory_pool(usual)
    pa.set_memory_pool(pool)
    try:
        with Reading(chunks=ChunkCache(2**23, expected.nbytes)).lent():
            assert_same(data.read(rows), expected[rows])
    finally:
        pa.set_memory_pool(usual)
    assert 0 < pool.max_memory() < expected.nbytes / 6
    assert_same(data.read(np.arange(len(data))), expected)


def test_a_block_shuffle_within_a_limit_decodes_each_row_group_about_once(tmp_path):
    values = np.random.default_rng(0).random(400_000, np.float32)
    options = {"row_group_size": 10_000, "use_dictionary": False}
    path, filesystem = write(tmp_path / "a.parquet", {"x": values}, **options), Watched()
    data = jsd.from_parquet(path, "x", filesystem=filesystem)
    order = jsd.BlockShuffle(data.chunk_rows, 2)
    with jsd.HostLoader(data, 500, order=order, memory_limit=values.nbytes // 2) as loader:
        batches, info = draw(loader, 800)
    assert_same(batches, values[info.index])
    assert filesystem.bytes < 1.5 * values.nbytes


def test_the_catalog_lists_columns_files_and_row_groups(tmp_path):
    columns = {"x": [1.0, None, 3.0], "v": [[1, 2]] * 3, "w": list("abc"), "r": [[1], [], [2]]}
    write(tmp_path / "k=1" / "a.parquet", columns, row_group_size=2, compression="zstd")
    write(tmp_path / "k=2" / "b.parquet", columns, write_statistics=["x", "v.list.element"])
    catalog = ParquetCatalog(tmp_path)
    assert [(os.path.basename(file.name), file.group_rows) for file in catalog.files] == [
        ("a.parquet", [2, 1]),
        ("b.parquet", [3]),
    ]
    x, v, w, r, k = catalog.entries().values()
    assert (x.spec, x.storage.codecs) == (jax.ShapeDtypeStruct((), np.float64), ("snappy", "zstd"))
    assert [catalog.nulls(each.place).tolist() for each in (x, v, w)] == [
        [1, 0, 1],
        [0] * 3,
        [0, 0, -1],
    ]
    assert (v.spec.shape, w.is_text, r.spec) == ((2,), True, None)
    assert "length 0 in row 1" in r.problem.text
    assert (k.name, k.spec.dtype, k.storage.codecs) == ("k", np.int32, ())


def test_a_partition_called_null_is_one(tmp_path):
    for year in ("2020", "NULL"):
        write(tmp_path / f"year={year}" / "a.parquet", {"x": [1]})
    assert jsd.from_parquet(tmp_path, "year", missing="drop").read([0]).tolist() == [2020]
    with pytest.raises(ValueError, match="missing value in 1 row"):
        jsd.from_parquet(tmp_path, "year")


def test_the_order_of_an_enum_that_only_a_note_holds(tmp_path):
    """As Polars 1.35 writes it."""
    values = pa.array(["mid", "low"]).dictionary_encode()
    note = {"_PL_ENUM_VALUES2": "3;low3;mid4;é;x"}
    table = pa.table([values], pa.schema([pa.field("e", values.type, metadata=note)]))
    pq.write_table(table, tmp_path / "a.parquet")
    for data in (jsd.from_table(table, "e"), jsd.from_parquet(tmp_path, "e")):
        assert (data.categories[""], data.read([0, 1]).tolist()) == (["low", "mid", "é;x"], [1, 0])


@pytest.mark.parametrize("size", [1, 2])
def test_a_null_list_that_the_footer_does_not_count(tmp_path, monkeypatch, size):
    """As Polars 1.35 writes it."""
    path = write(tmp_path / "a.parquet", {"v": [[1] * size, None, [3] * size]})
    counts = ParquetCatalog.counts
    monkeypatch.setattr(
        ParquetCatalog, "counts", lambda *x: counts(*x)._replace(nulls=np.zeros(1, int))
    )
    assert jsd.from_parquet(path, "v", missing="drop").read([0, 1])[:, 0].tolist() == [1, 3]
    assert not jsd.from_parquet(path, ["v"], missing="mask").read([1])["v_mask"].any()


@pytest.mark.parametrize(
    ("marker", "part", "pattern"),
    [
        ("_delta_log/0.json", "a.parquet", "t/*.parquet"),
        ("_delta_log/0.json", "k=1/a.parquet", "t/k=1"),
        (".hoodie/x", "k=1/a.parquet", "**/*.parquet"),
        ("metadata/1.metadata.json", "data/k=1/a.parquet", "t/data/*/*"),
    ],
)
def test_a_glob_into_a_versioned_table_is_refused(tmp_path, marker, part, pattern):
    path = write(tmp_path / "t" / part, {"x": [1]})
    (tmp_path / "t" / marker).parent.mkdir()
    (tmp_path / "t" / marker).touch()
    with pytest.raises(ValueError, match="deleted or replaced"):
        jsd.from_parquet(tmp_path / pattern)
    assert len(jsd.from_parquet([path], "x")) == 1  # As the table's own library lists them.


def test_a_part_of_zeros_without_a_suffix_is_refused(tmp_path):
    write(tmp_path / "000000_0", {"x": [1]})
    (tmp_path / "000001_0").write_bytes(bytes(500))
    with pytest.raises(OSError, match="000001_0 cannot be read as Parquet"):
        jsd.from_parquet(tmp_path)
