"""Finding fields and files."""

import collections
import io
import os
import pickle

import h5py
import numpy as np
import pytest

import jax_sgmc_data as jsd
from tests.support import assert_same, draw, finish, run_python, start_python

ROWS = np.array([5, 0, 5, 2])


@pytest.fixture
def nested(path):
    with h5py.File(path, "w") as file:
        file["train/x"], file["train/meta/y"] = np.arange(0, 60, 10), np.arange(6)
    return path


def test_fields_shape_the_batch(nested):
    def read(fields, **options):
        return jsd.from_hdf5(nested, fields, **options).read(ROWS)

    x, y, pair = np.array([50, 0, 50, 20]), ROWS, collections.namedtuple("pair", "a b")
    assert_same(read(None), {"train/x": x, "train/meta/y": y})
    assert_same(read(None, group="train"), {"x": x, "meta/y": y})
    assert_same(read(["x"], group="/train/"), {"x": x})
    assert_same(read({"a": ("x", "/train/meta/y")}, group="train"), {"a": (x, y)})
    assert_same(read(pair("train/x", "train/meta")), pair(x, {"y": y}))


def test_a_matrix_sets_datasets_side_by_side(nested):
    fields = {"both": jsd.matrix("train/x", "train/meta/y")}
    rows = jsd.from_hdf5([nested, nested], fields).read([11, 2])
    assert_same(rows, {"both": np.array([[50, 5], [20, 2]])})
    assert rows["both"].dtype == np.float32


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"compression": "lzf"}])
def test_links_are_followed(write, tmp_path, monkeypatch, options):
    write(np.arange(6), **options)
    with h5py.File(tmp_path / "links.h5", "w") as file:
        file["own"] = -np.arange(6)
        file["soft"], file["far"] = h5py.SoftLink("/own"), h5py.ExternalLink("data.h5", "/x")
        file["loop"] = file["/"]
    monkeypatch.chdir(tmp_path)
    data = jsd.from_hdf5("links.h5")
    monkeypatch.chdir("/")
    assert_same(data.read(ROWS), {"own": -ROWS, "soft": -ROWS, "far": ROWS})


def test_external_storage(write, tmp_path):
    raw = tmp_path / "raw.bin"
    raw.touch()
    path = write(np.arange(6), external=[(str(raw), 0, h5py.h5f.UNLIMITED)])
    assert_same(jsd.from_hdf5(path, "x").read(ROWS), ROWS)
    os.truncate(raw, 8)
    with pytest.raises(OSError, match=r"data\.h5:/x .*: its external file .*raw\.bin is truncated"):
        jsd.from_hdf5(path)


def test_a_virtual_dataset_needs_its_sources(write, tmp_path):
    source = write(np.arange(3), compression="gzip")
    layout = h5py.VirtualLayout((6,), np.int64)
    layout[:3] = h5py.VirtualSource("data.h5", "x", (3,))
    layout[3:] = h5py.VirtualSource(".", "own", (3,))
    with h5py.File(path := tmp_path / "virtual.h5", "w") as file:
        file["own"] = np.arange(3, 6)
        file.create_virtual_dataset("v", layout)
    used, unused = jsd.from_hdf5(path, "v"), jsd.from_hdf5(path, "v")
    assert_same(used.read(ROWS), ROWS)
    source.unlink()
    with pytest.raises(OSError, match=r"virtual\.h5:/v: .*data\.h5.* deleted"):
        unused.read(ROWS)
    with pytest.raises(FileNotFoundError, match=r"virtual\.h5:/v .*: its virtual source data\.h5"):
        jsd.from_hdf5(path, "v")
    h5py.File(source, "w").close()
    with pytest.raises(OSError, match="has no dataset 'x'"):
        jsd.from_hdf5(path, "v")


@pytest.mark.parametrize("part", [slice(None), slice(10), slice(h5py.h5s.UNLIMITED)])
def test_a_virtual_source_must_hold_all_that_is_mapped(write, tmp_path, part):
    write(np.arange(5), maxshape=(None,))
    unlimited = part.stop == h5py.h5s.UNLIMITED
    layout = h5py.VirtualLayout((10,), np.int64, maxshape=(None,))
    source = h5py.VirtualSource("data.h5", "x", (10,), maxshape=(None,))
    layout[part] = source[part] if part.stop else source
    with h5py.File(path := tmp_path / "virtual.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    if unlimited:
        assert len(jsd.from_hdf5(path)) == 5
    else:
        with pytest.raises(OSError, match=r"virtual\.h5:/v .* has shape \(5,\)"):
            jsd.from_hdf5(path)


def test_an_open_dataset_that_shrinks_is_named(write):
    with h5py.File(write(np.arange(10), maxshape=(None,)), "r+") as file:
        data = jsd.from_hdf5(file, "x")
        file["x"].resize((9,))
        with pytest.raises(OSError, match=r"data\.h5:/x: .*shrunk"):
            data.read([9])


def test_a_glob_is_in_natural_order_and_a_list_in_its_own(make_loader, tmp_path):
    for number, rows in ((10, [4, 5]), (2, [3]), (1, [0, 1, 2]), (3, [])):
        with h5py.File(tmp_path / f"part{number}.h5", "w") as file:
            options = {"compression": "gzip"} if number == 10 else {}
            file.create_dataset("x", data=np.array(rows, "i4"), **options)
    for paths in (tmp_path / "part*.h5", tmp_path.glob("*.h5")):
        assert_same(jsd.from_hdf5(paths, "x").read(ROWS), ROWS)
    listed = jsd.from_hdf5([tmp_path / "part10.h5", tmp_path / "part2.h5"], "x")
    assert listed.read([0, 1, 2]).tolist() == [4, 5, 3]
    batches, info = draw(make_loader(jsd.from_hdf5(tmp_path / "*.h5", "x"), 4), 5)
    assert_same(batches, info.index)


def test_thousands_of_files_under_a_limit_of_256_handles(tmp_path):
    kinds = [{}, {"compression": "gzip"}, {"compression": "lzf"}]
    for i in range(2000):
        with h5py.File(tmp_path / f"{i}.h5", "w") as file:
            file.create_dataset("x", data=[2 * i, 2 * i + 1], **kinds[i % 3])
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        data = jsd.from_hdf5(sys.argv[1], "x")
        loader = jsd.HostLoader(data, 4000, cached_batches=1, prefetch=0)
        _, (batch, info) = loader.get_batch(loader.init_state(0), information=True)
        print(bool((batch == info.index).all()), int(batch.sum()))
    """
    assert run_python(code, tmp_path / "*.h5") == "True 7998000\n"


@pytest.mark.parametrize("mode", ["r", "r+", "core", "bytes"])
def test_an_open_group_stays_the_callers(nested, mode):
    target = io.BytesIO(nested.read_bytes()) if mode == "bytes" else nested
    options = {"driver": "core"} if mode == "core" else {}
    with h5py.File(target, "r+" if mode == "r+" else "r", **options) as file:
        data = jsd.from_hdf5(file["train"], ["x"])
        if mode == "r+":
            file["samples"] = np.zeros(10_000)
        with jsd.HostLoader(data, 6, order=jsd.Sequential()) as loader:
            assert draw(loader, 1)[0]["x"].tolist() == [[0, 10, 20, 30, 40, 50]]
        assert file["train/x"][1] == 10
    if mode == "r":
        assert_same(data.read(ROWS), {"x": 10 * ROWS})
    else:
        with pytest.raises(OSError, match="has been closed"):
            data.read(ROWS)


def test_close_frees_the_file_for_a_writer(write):
    path = write(np.arange(6), compression="lzf")
    with jsd.HostLoader(jsd.from_hdf5(path), 2) as loader:
        draw(loader, 2)
        with pytest.raises(OSError, match="already open"):
            h5py.File(path, "w")
    h5py.File(path, "w").close()


def test_a_pickled_dataset_gives_the_same_rows_in_a_new_process(path, tmp_path):
    import hdf5plugin

    with h5py.File(path, "w") as file:
        for name, options in (("a", {}), ("b", {"compression": 1}), ("c", hdf5plugin.Zstd())):
            file.create_dataset(name, data=np.arange(600), **options)
    data = jsd.from_hdf5(path, ("a", "b", "c"))
    data.read(ROWS)
    (tmp_path / "pickle").write_bytes(pickle.dumps(data))
    code = """
        import pickle
        print(np.array(pickle.load(open(sys.argv[1], "rb")).read([5, 0])).tolist())
    """
    assert run_python(code, tmp_path / "pickle") == "[[5, 0], [5, 0], [5, 0]]\n"


def test_a_file_under_a_swmr_writer_gives_the_rows_it_had_when_opened(path, tmp_path):
    code = """
        import h5py, os, time
        file = h5py.File(sys.argv[1], "w", libver="latest")
        x = file.create_dataset("x", data=range(6), maxshape=(None,), chunks=(4,), compression=1)
        file.swmr_mode = True
        for signal in sys.argv[2:]:
            print("ready", flush=True)
            while not os.path.exists(signal):
                time.sleep(0.01)
            x.resize((len(x) + 1000,))
            x[-1000:] = np.arange(1000)
            x.flush()
    """
    writer = start_python(code, path, tmp_path / "grow", tmp_path / "end")
    try:
        writer.stdout.readline()
        data = jsd.from_hdf5(path, "x")
        (tmp_path / "grow").touch()
        writer.stdout.readline()
        assert len(data) == 6
        assert_same(data.read(ROWS), ROWS)
    finally:
        (tmp_path / "grow").touch()
        (tmp_path / "end").touch()
        finish(writer)
