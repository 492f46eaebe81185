import os
import warnings

import h5py
import jax
import numpy as np
import pytest

import jax_sgmc_data as jsd
from tests.support import assert_same, draw

X = np.arange(24, dtype=np.float32).reshape(6, 4)


def reasons(report):
    return {item["name"]: item["reason"] for item in report["left_out"]}


def everything(names):
    return names["data"].read(np.arange(len(names["data"])))


def test_the_report_has_the_table_and_says_why_the_rest_is_left_out(cli, untidy):
    report = cli.report("inspect untidy.h5")
    assert list(report) == ["files", "rows", "fields", "left_out", "order", "notes", "code"]
    assert (report["files"], report["rows"], report["order"]) == (["untidy.h5"], 40, "Shuffle()")
    keys = ["name", "dtype", "row_shape", "chunks", "compression", "read_by"]
    assert report["fields"] == [
        dict(zip(keys, field, strict=True))
        for field in [
            ("meta/y", "int8", [], None, [], "memory map"),
            ("x", "float64", [4], [10, 2], ["shuffle", "gzip"], "whole chunks"),
        ]
    ]
    assert reasons(report) == {
        "count": "is a scalar, but a field needs one entry a row",
        "link": 'is a broken link (<SoftLink to "/nowhere">)',
        "names": "holds text, which comes as codes if it is in --fields",
        "ragged": "holds rows of different lengths. Pass jsd.ragged(dataset[:]) to from_arrays",
        "short": "has 50 rows, but the fields have 40",
    }


def test_the_text_ends_with_code_that_draws_batches(cli, untidy, paste):
    text = cli.text("inspect untidy.h5 --batch_size 8")
    assert "x float64[4] 10 x 2 shuffle, gzip whole chunks" in " ".join(text.split())
    with paste(text[text.index("import ") :])["loader"] as loader:
        batches, info = draw(loader, 5)
    assert sorted(info.index.ravel()) == list(range(40))
    assert_same(batches, {name: values[info.index] for name, values in untidy.items()})


@pytest.mark.parametrize(
    ("files", "parts"), [("part*.h5", [1, 2, 10]), ("part10.h5 part1.h5", [10, 1])]
)
def test_files_groups_and_axis_reach_the_code(cli, write, paste, files, parts):
    for part in (1, 2, 10):
        write(f"part{part}.h5", {"train/x": X.T + part, "test/x": X})
    report = cli.report(f"inspect {files} --group=train --axis -1")
    assert report["files"] == [f"part{part}.h5" for part in parts]
    assert reasons(report) == {"/test/x": "is outside --group"}
    assert_same(everything(paste(report["code"])), {"x": np.concatenate([X + n for n in parts])})


def test_a_field_that_only_a_later_file_has_is_left_out(cli, write, paste):
    write("a.h5", {"x": X})
    write("b.h5", {"x": X, "y": X})
    report = cli.report("inspect a.h5 b.h5")
    assert reasons(report) == {"y": "is not in a.h5"}
    assert_same(everything(paste(report["code"])), {"x": np.tile(X, (2, 1))})
    assert "need the same fields" in cli.error("inspect b.h5 a.h5")


def test_fields_choose_another_table(cli, untidy):
    report = cli.report("inspect untidy.h5 --fields short")
    assert (report["rows"], reasons(report)["x"]) == (50, "is not in --fields")
    assert "is a scalar" in cli.error("inspect untidy.h5 --fields x,count")


@pytest.mark.parametrize(
    ("options", "limit", "order"),
    [
        ({}, "1MiB", "Shuffle()"),
        ({"chunks": (100, 64)}, "1MiB", "Shuffle()"),
        ({"chunks": (100, 64), "compression": "gzip"}, "8MiB", "Shuffle()"),
        ({"chunks": (2, 64), "compression": "gzip"}, "1MiB", "Shuffle()"),
        ({"chunks": (100, 64), "compression": "gzip"}, "1MiB", "Shuffle()"),
        ({"chunks": (40, 64), "compression": "gzip"}, "100KiB", "BlockShuffle(40, window="),
    ],
)
def test_the_order_depends_on_what_has_to_be_decoded(cli, write, options, limit, order):
    write("data.h5", {"x": np.zeros((8000, 64), np.float32)}, **options)
    assert cli.report(f"inspect data.h5 --memory_limit={limit}")["order"].startswith(order)


def test_the_advised_window_is_wide_and_fits_the_cache(cli, write, paste):
    write(
        "data.h5", {"x": np.zeros((80_000, 64), np.float32)}, chunks=(100, 64), compression="gzip"
    )
    names = paste(cli.report("inspect data.h5 --memory_limit=1MiB")["code"])
    with warnings.catch_warnings(record=True, action="always") as seen:
        with names["loader"] as loader:
            index = draw(loader, 500)[1].index
        assert not seen
        with jsd.HostLoader(names["data"], 32, memory_limit=2**20) as loader:
            draw(loader, 300)
        assert "decodes" in str(seen[0].message)
    assert len(np.unique(index[:10] // 100)) >= 2**20 // 4 // 25_600


def test_values_past_32_bits_turn_on_x64(cli, write, paste):
    write("data.h5", {"id": np.array([1, 5_000_000_000, 2])})
    code = cli.report("inspect data.h5")["code"]
    try:
        with paste(code)["loader"] as loader:
            assert sorted(draw(loader, 1)[0]["id"][0]) == [1, 2, 5_000_000_000]
    finally:
        jax.config.update("jax_enable_x64", False)


@pytest.mark.parametrize("content", [{}, {"x": np.zeros((0, 3))}, {"names": ["a"]}])
def test_a_file_with_nothing_to_load_is_described_but_not_used(cli, write, content):
    write("data.h5", content)
    report = cli.report("inspect data.h5")
    assert (report["rows"], report["order"], report["code"]) == (0, None, None)
    assert "nothing to load" in cli.error("bench data.h5")
    assert "nothing to load" in cli.error("convert data.h5 out.h5")


def test_too_many_rows_for_a_loader(cli):
    with h5py.File("data.h5", "w") as file:
        file.create_dataset("tokens", (2**31,), np.uint8)
    assert "fewer than 2**31 rows" in cli.text("inspect data.h5")


def test_a_missing_filter_or_source_is_a_reason_but_stops_a_conversion(cli, write):
    write("source.h5", {"x": X})
    write("data.h5", {"x": X})
    with h5py.File("data.h5", "a") as file:
        file.create_dataset("odd", (6,), "f4", compression=40000, allow_unknown_filter=True)
        layout = h5py.VirtualLayout(X.shape, X.dtype)
        layout[:] = h5py.VirtualSource("source.h5", "x", X.shape)
        file.create_virtual_dataset("virtual", layout)
    os.remove("source.h5")
    found = reasons(cli.report("inspect data.h5"))
    assert found["odd"].startswith("needs the HDF5 filter")
    assert found["virtual"].startswith("cannot be read: its virtual source source.h5 is missing")
    assert "needs the HDF5 filter" in cli.error("convert data.h5 out.h5")


@pytest.mark.parametrize(
    ("line", "expected", "left_out"),
    [
        ("x.npy", X, []),
        ("x.npy y.npy", {"x": X, "y": X[:, 0]}, []),
        ("?.npy", {"x": X, "y": X[:, 0]}, ["z"]),
        ("tidy.npz", {"a": X}, []),
        ("mixed.npz", {"a": X}, ["n", "text"]),
        ("records.npy y.npy --fields records/n,y", {"records/n": range(6), "y": X[:, 0]}, None),
    ],
)
def test_numpy_files(cli, paste, line, expected, left_out):
    for name, values in {"x": X, "y": X[:, 0], "z": X[0]}.items():
        np.save(name, values)
    np.save("records", np.array([(i, "a") for i in range(6)], [("n", "i4"), ("s", "U1")]))
    np.savez_compressed("tidy", a=X)
    np.savez("mixed", a=X, text=["a"] * 6, n=6)
    report = cli.report(f"inspect {line}")
    assert list(reasons(report)) == (["records/s"] if left_out is None else left_out)
    assert_same(everything(paste(report["code"])), expected)


def test_numpy_files_that_do_not_go_together(cli, write):
    write("data.h5", {"x": X})
    np.save("x.npy", X)
    np.savez("x.npz", a=X, text=["a"])
    assert "one format" in cli.error("inspect x.npy data.h5")
    assert "would both be the field 'x'" in cli.error("inspect x.npy x.npz")
    assert "The names are ['a', 'text']" in cli.error("inspect x.npz --fields b")
    assert "x.npz:text holds text" in cli.error("inspect x.npz --fields text")
    assert "are for HDF5" in cli.error("inspect x.npy --axis=1", status=2)


def test_files_that_hold_no_table_are_named_for_what_they_are(cli):
    np.save("dict.npy", {"x": X})
    assert "pickled objects" in "".join(cli("inspect dict.npy")[1:])
    assert "is a folder" in cli.error("inspect .")
