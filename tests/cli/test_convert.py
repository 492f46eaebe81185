import os
import pathlib
import resource
import signal
import subprocess
import sys
import time
import tracemalloc
import zlib

import h5py
import numpy as np
import pytest

from jax_sgmc_data.cli import rewriting
from tests.support import ROOT, assert_same, finish

X = np.random.default_rng(0).standard_normal((6, 4))


def stored(name):
    """Every dataset of a file, as h5py reads it."""
    with h5py.File(name) as file:
        paths = []
        file.visit(paths.append)
        return {path: file[path][()] for path in paths if isinstance(file[path], h5py.Dataset)}


def left_out(report):
    return [item["name"] for item in report["left_out"]]


def write_zeros(name, shape, chunks):
    """A gzip file that takes far longer to convert than to make."""
    with h5py.File(name, "w") as file:
        dataset = file.create_dataset("x", shape, np.uint8, chunks=chunks, compression="gzip")
        chunk = zlib.compress(bytes(np.prod(chunks)))
        for region in dataset.iter_chunks():
            dataset.id.write_direct_chunk([part.start for part in region], chunk)


def test_the_copy_is_mapped_and_what_it_lacks_is_listed(cli, untidy, paste):
    report = cli.report("convert untidy.h5 new/fast.h5")
    assert list(report) == ["files", "dest", "rows", "bytes", "left_out", "notes", "code"]
    assert (report["rows"], report["bytes"]) == (40, os.path.getsize("new/fast.h5"))
    assert left_out(report) == ["count", "link", "names", "ragged", "short"]
    assert_same(stored("new/fast.h5"), untidy)
    assert_same(paste(report["code"])["data"].read(range(40)), untidy)
    assert {x["read_by"] for x in cli.report("inspect new/fast.h5")["fields"]} == {"memory map"}
    _, text, progress = cli("convert untidy.h5 again.h5")
    assert "names holds text" in " ".join(text.split())
    assert "100%" in progress


@pytest.mark.parametrize("dtype", ["f8", ">f8", "f2", "i8", "u8", "c16", "?"])
def test_every_bit_is_kept(cli, write, dtype):
    size = np.dtype(dtype).itemsize
    noise = np.random.default_rng(0).integers(0, 2 if dtype == "?" else 256, (300, 3 * size))
    values = noise.astype(np.uint8).view(dtype)
    write("data.h5", {"x": values}, compression="gzip")
    cli.text("convert data.h5 out.h5")
    copy = stored("out.h5")["x"]
    assert copy.dtype == values.dtype.newbyteorder("=")
    assert copy.astype(dtype).tobytes() == values.tobytes()


def test_files_are_joined_and_rows_move_to_axis_0(cli, write, paste):
    for part in (2, 10):
        write(f"part{part}.h5", {"train/x": X.T + part, "test/x": X}, compression="lzf")
    report = cli.report("convert part*.h5 out.h5 --group train --axis=1")
    expected = np.concatenate([X + 2, X + 10])
    assert_same(stored("out.h5"), {"train/x": expected})
    assert_same(paste(report["code"])["data"].read(range(12)), {"x": expected})
    assert left_out(report) == ["/test/x"]


def test_numpy_files_become_fields(cli):
    np.save("x.npy", np.asfortranarray(X))
    np.savez_compressed("more.npz", y=X[:, 0], nothing=X[:, :0], text=["a"] * 6)
    assert left_out(cli.report("convert x.npy more.npz out.h5")) == ["more/text"]
    assert_same(stored("out.h5"), {"x": X, "more/y": X[:, 0], "more/nothing": X[:, :0]})


def test_attributes_and_the_names_of_an_enumeration_are_kept(cli):
    attributes = {"text": "é", "bytes": np.bytes_("ab"), "small": np.int8(3), "big": np.ones(10**4)}
    owners = ["/", "g", "g/x", "records", "notes"]
    with h5py.File("data.h5", "w", libver="latest") as file:
        file["g/x"], file["records"] = X, np.zeros(6, [("a", "f4"), ("b", "i2")])
        file.create_dataset("kind", (6,), h5py.enum_dtype({"cat": 0, "dog": 1}))
        file.create_group("notes")
        for owner in owners:
            file[owner].attrs.update(attributes)
        file.attrs["empty"], file.attrs["pointer"] = h5py.Empty("f4"), file["g"].ref
    assert left_out(cli.report("convert data.h5 out.h5")) == ["/@pointer"]
    with h5py.File("out.h5") as file:
        for owner in owners:
            assert_same({name: file[owner].attrs[name] for name in attributes}, attributes)
        assert file.attrs["small"].dtype == np.int8
        assert file.attrs["empty"] == h5py.Empty("f4")
        assert h5py.check_enum_dtype(file["kind"].dtype) == {"cat": 0, "dog": 1}


def test_attributes_on_which_files_disagree(cli, write):
    for name in "ab":
        write(f"{name}.h5", {"x": X})
        with h5py.File(f"{name}.h5", "a") as file:
            file.attrs.update(run=name, same=np.nan, tags=["p", "q"])
    assert left_out(cli.report("convert a.h5 b.h5 out.h5")) == ["/@run"]
    with h5py.File("out.h5") as file:
        assert file.attrs["run"] == "a"
    with h5py.File("b.h5", "a") as file:
        file["x"].attrs["scale_factor"] = 2
    status, _, errors = cli("convert a.h5 b.h5 mixed.h5 --raw")
    assert status == 1
    assert "b.h5:/x has scale_factor=2, but in a.h5:/x it is None" in errors
    assert sorted(os.listdir()) == ["a.h5", "b.h5", "out.h5"]


def test_matlab(cli):
    import hdf5storage

    values = {"cube": np.arange(36.0).reshape(6, 2, 3), "z": X * (1 + 2j)}
    hdf5storage.savemat("data.mat", {**values, "text": "words"}, format="7.3")
    assert "--axis=-1" in cli.text("inspect data.mat")
    assert left_out(cli.report("convert data.mat out.h5 --axis=-1")) == ["text"]
    assert_same(stored("out.h5"), values)


def test_nothing_is_overwritten_unless_asked(cli, untidy):
    (old := pathlib.Path("out.h5")).write_text("mine")
    assert "pass --overwrite" in cli.error("convert untidy.h5 out.h5")
    assert old.read_text() == "mine"
    cli.text("convert untidy.h5 out.h5 --overwrite")
    assert_same(stored("out.h5"), untidy)


@pytest.mark.parametrize(
    ("dest", "message"),
    [
        ("data.h5", "one of the files being read"),
        ("alias.h5", "one of the files being read"),
        ("linked.h5", "one of the files being read"),
        (".", "is a folder"),
        ("out.npy", "convert writes HDF5"),
    ],
)
def test_some_places_are_refused_even_then(cli, write, dest, message):
    write("linked.h5", {"x": X})
    with h5py.File("data.h5", "w") as file:
        file["x"] = h5py.ExternalLink("linked.h5", "x")
    os.symlink("data.h5", "alias.h5")
    assert message in cli.error(f"convert data.h5 {dest} --overwrite")


def test_a_copy_larger_than_the_disk_is_refused_at_once(cli):
    with h5py.File("data.h5", "w") as file:
        file.create_dataset("x", (2**30, 2**20), np.float64)
    assert "out.h5 would take 8192.0 TiB" in cli.error("convert data.h5 out.h5")


def test_a_corrupt_chunk_leaves_the_old_file(cli, untidy):
    with h5py.File("untidy.h5", "a") as file:
        file["x"].id.write_direct_chunk((20, 0), b"not gzip")
    (old := pathlib.Path("out.h5")).write_text("mine")
    assert "[20:30, 0:2] cannot be read" in cli.error("convert untidy.h5 out.h5 --overwrite")
    assert old.read_text() == "mine"
    assert sorted(os.listdir()) == ["out.h5", "untidy.h5"]


def test_a_failed_write_leaves_nothing(cli):
    write_zeros("data.h5", (1000, 1000), (100, 1000))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        error = cli.error("convert data.h5 out.h5")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.startswith("out.h5 was not written")
    assert os.listdir() == ["data.h5"]


@pytest.mark.parametrize("chunks", [(64, 2**14), (2**12, 2**7)])
def test_memory_is_bounded_even_if_each_chunk_spans_all_rows(cli, monkeypatch, chunks):
    monkeypatch.setattr(rewriting, "_PIECE_BYTES", 2**22)
    write_zeros("data.h5", (2**12, 2**14), chunks)
    tracemalloc.start()
    try:
        cli.text("convert data.h5 out.h5")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < os.path.getsize("out.h5")


def test_a_program_that_is_terminated_leaves_nothing(cli, tmp_path):
    write_zeros("data.h5", (2**15, 2**15), (2**5, 2**15))
    process = subprocess.Popen(
        [sys.executable, "-m", "jax_sgmc_data", "convert", "data.h5", "out.h5"],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        stderr=subprocess.PIPE,
        text=True,
    )
    while process.poll() is None and not list(tmp_path.glob("out.h5*")):
        time.sleep(0.005)
    process.send_signal(signal.SIGTERM)
    _, errors = finish(process)
    assert process.returncode == 128 + signal.SIGTERM
    assert errors.endswith("jax-sgmc-data: interrupted.\n")
    assert os.listdir() == ["data.h5"]
