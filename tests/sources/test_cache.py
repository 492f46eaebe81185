import os
import shutil
import time

import h5py
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jax_sgmc_data as jsd
from jax_sgmc_data.base import grouping
from jax_sgmc_data.sources import source
from jax_sgmc_data.sources.hdf5 import readers
from jax_sgmc_data.transforms import cache
from tests.support import ROOT, assert_same, finish, start_python

ROWS = np.arange(50)
COMPUTED = []


def expand(x):
    COMPUTED.append(x)
    return {"x": np.full(3, x, np.float32), "half": (np.array(x, jnp.bfloat16), x % 2 == 0)}


def rows_read(folder, change=lambda data: data, source=ROWS.astype(np.int32), **options):  # noqa: B008
    """Checks the cached rows, and returns how many were computed for them."""
    data = change(jsd.from_arrays(source).map_host(expand))
    COMPUTED.clear()
    cached = data.cache(folder, **options)
    rows, count = cached.read(ROWS[: len(data)]), len(COMPUTED)
    assert_same(rows, data.read(ROWS[: len(data)]))
    return count


def test_a_cache_is_computed_once_and_rebuilt_when_stale(tmp_path):
    assert [rows_read(tmp_path), rows_read(tmp_path)] == [50, 0]
    assert [rows_read(tmp_path, version=2), rows_read(tmp_path, version=2)] == [50, 0]
    assert rows_read(tmp_path, lambda data: data.shuffle(0), version=2) == 50
    assert rows_read(tmp_path, lambda data: data.shuffle(1), version=2) == 50
    assert rows_read(tmp_path, lambda data: data.shuffle(1).astype("f4"), version=2) == 50


@pytest.mark.parametrize("size", [0, 30, 5000])
def test_a_partial_cache_is_rebuilt_and_other_files_are_left_alone(tmp_path, size):
    others = {"notes.txt", "model.partial", f"{cache.FILE_NAME}.backup"}
    for name in (*others, f"{cache.FILE_NAME}.0123abcd.partial"):
        (tmp_path / name).write_text("precious")
    rows_read(tmp_path)
    os.truncate(tmp_path / cache.FILE_NAME, size)
    assert rows_read(tmp_path) == 50
    assert set(os.listdir(tmp_path)) == {*others, cache.FILE_NAME}
    with pytest.raises(NotADirectoryError, match="needs a folder"):
        rows_read(tmp_path / "notes.txt")


@pytest.mark.parametrize(("format_version", "computed"), [(1, 8), (2, 0)])
def test_a_stored_cache_is_served_unless_it_is_stale(tmp_path, format_version, computed):
    """If this fails, users' stored caches would be lost. Mend the code, never the fixture."""
    fixture = ROOT / f"tests/fixtures/cache_v{format_version}.bin"
    path = shutil.copy(fixture, tmp_path / cache.FILE_NAME)
    options = {"change": lambda data: data.shuffle(4).take(9), "version": "first"}
    assert rows_read(tmp_path, **options) == computed
    assert path.read_bytes() == fixture.read_bytes()
    assert rows_read(tmp_path, source=ROWS.astype(np.int32) + 1, **options) >= 9


def test_a_cache_of_a_later_release_is_left_alone(tmp_path):
    rows_read(tmp_path)
    path = tmp_path / cache.FILE_NAME
    path.write_bytes(path.read_bytes().replace(b'_cache": 2', b'_cache": 3'))
    with pytest.raises(ValueError, match=r"format version 3.*Upgrade"):
        rows_read(tmp_path)


def test_a_failure_keeps_the_earlier_cache(tmp_path):
    rows_read(tmp_path)
    with pytest.raises(ZeroDivisionError):
        jsd.from_arrays(ROWS).map_host(lambda x: 1 / (int(x) - 40)).cache(tmp_path)
    assert os.listdir(tmp_path) == [cache.FILE_NAME]
    assert rows_read(tmp_path) == 0


def test_racing_processes_share_one_cache_and_a_full_disk_leaves_nothing(tmp_path):
    code = """
        import os, resource, time
        folder = sys.argv[1]
        def slow(x):
            if x == 1:
                print("computed", flush=True)
                time.sleep(1)
            return x * 2
        print("ready", flush=True)
        while not os.path.exists(folder + "/go"):
            time.sleep(0.01)
        print(jsd.from_arrays(np.arange(5)).map_host(slow).cache(folder + "/race").read([4]))
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        try:
            jsd.from_arrays(np.arange(5000)).cache(folder + "/full")
        except OSError as error:
            print(error.__notes__)
    """
    processes = [start_python(code, tmp_path) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    (tmp_path / "go").touch()
    output = "".join(finish(process)[0] for process in processes)
    assert [output.count(text) for text in ("computed", "[8]", "was not written")] == [1, 2, 2]
    assert os.listdir(tmp_path / "full") == []


def test_a_shuffled_compressed_file_is_cached_in_the_order_of_its_chunks(tmp_path, monkeypatch):
    values = np.arange(4000 * 16, dtype=np.float32).reshape(-1, 16)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(100, 16), compression="gzip")
    # Everything that is held in memory is now a small part of the data.
    for module, name in (
        (source, "_SLAB_BYTES"),
        (source, "_SWEEP_CHUNK_BYTES"),
        (cache, "_BUCKET_BYTES"),
    ):
        monkeypatch.setattr(module, name, 20_000)
    chunks, read = [], readers.DirectPieces.read
    monkeypatch.setattr(readers.DirectPieces, "read", lambda *a: chunks.append(a[2]) or read(*a))
    cached = jsd.from_hdf5(tmp_path / "data.h5", "x").shuffle(7).cache(tmp_path / "cache")
    assert len(chunks) == 2 * 40  # Once to know the source by, and once for the rows.
    order = jsd.from_arrays(np.arange(4000)).shuffle(7).read(np.arange(4000))
    assert_same(cached.read(np.arange(4000)), values[order])


def test_a_slow_cache_shows_its_progress(capsys):
    jsd.from_arrays(np.arange(2)).map_host(lambda x: time.sleep(1.1 * x) or x).cache()
    assert "2/2" in capsys.readouterr().err


@pytest.mark.parametrize(
    "steps",
    [
        lambda data, other: data.map(lambda x: 10 * x),
        lambda data, other: data.map_host(lambda x: 10 * x).cache(),
        lambda data, other: data.map(lambda x: 10 * x).cache(other),
    ],
)
def test_a_cache_never_takes_its_input_for_its_result(tmp_path, steps):
    first = jsd.from_arrays(np.arange(4, dtype=np.int32)).cache(tmp_path / "c")
    assert first.cache(tmp_path / "c").read([3]).tolist() == [3]
    (tmp_path / "link").symlink_to(tmp_path / "c")
    later = steps(first, tmp_path / "other")
    with pytest.raises(ValueError, match="Give each cache its own folder"):
        later.cache(tmp_path / "link")
    assert later.cache(tmp_path / "c", version=2).read([3]).tolist() == [30]


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("density", [0, 0.002])
def test_a_sparse_field_stays_sparse(tmp_path, monkeypatch, on_disk, density):
    monkeypatch.setattr(grouping, "_PIECE_BYTES", 6000)
    matrix = scipy.sparse.random(300, 5000, density, "csr", np.float32, random_state=0)
    order = np.random.default_rng(0).permutation(300)
    data = jsd.from_arrays({"a": matrix, "b": np.arange(300), "c": matrix > 0.5}).select(order)
    dense = matrix.toarray()[order]
    for _ in range(2):
        cached = data.cache(tmp_path if on_disk else None)
        assert_same(cached.read(np.arange(300)), {"a": dense, "b": order, "c": dense > 0.5})
        assert cached.__pipeline__().table.tree["a"].values.length == matrix.nnz
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < dense.nbytes / 50
