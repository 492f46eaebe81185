import logging
import os
import pickle
import tracemalloc

import numpy as np
import pytest

import jax_sgmc_data as jsd
from jax_sgmc_data.base.failures import Failure, attempt
from tests.support import assert_same, draw

X = np.arange(24, dtype=np.float32).reshape(6, 4)
ROWS = [5, 0, 5, 2]


@pytest.mark.parametrize("stored", [X, np.asfortranarray(X), X.astype(">f8")])
def test_a_tree_of_files_loads(make_loader, tmp_path, stored):
    np.save(tmp_path / "x.npy", stored)
    np.save(tmp_path / "y.npy", np.array([(i, i) for i in range(6)], [("a", "i2"), ("b", "f4")]))
    data = jsd.from_npy((tmp_path / "x.npy", str(tmp_path / "y.npy")))
    batches, info = draw(make_loader(data, 4), 3)
    assert_same(batches, (X[info.index], {"a": info.index, "b": info.index}))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_is_a_dict(tmp_path, save):
    save(tmp_path / "data.npz", x=X, y=X.T[0] > 4)
    data = pickle.loads(pickle.dumps(jsd.from_npy(tmp_path / "data.npz")))
    assert_same(data.read(ROWS), {"x": X[ROWS], "y": X[ROWS, 0] > 4})


@pytest.mark.parametrize(("save", "name"), [(np.save, "x.npy"), (np.savez, "x.npz")])
def test_rows_stay_on_disk(tmp_path, save, name):
    save(tmp_path / name, np.zeros((100_000, 25), np.float32))
    tracemalloc.start()
    pickle.dumps(data := jsd.from_npy(tmp_path / name))
    data.read(ROWS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000


@pytest.mark.parametrize(
    ("content", "message"),
    [(np.array(["a"]), "text"), (np.array([{}]), "pickled"), (np.float32(1), "scalar")],
)
def test_what_jax_cannot_hold_is_named(tmp_path, content, message):
    np.savez(tmp_path / "data.npz", bad=content)
    with pytest.raises(
        ValueError, match=rf"data\.npz has no array of numbers.\s+'bad' .*{message}"
    ):
        jsd.from_npy(tmp_path / "data.npz")


def test_missing_foreign_and_truncated_files(tmp_path):
    path = tmp_path / "x.npy"
    with pytest.raises(FileNotFoundError, match=r"x\.npy"):
        jsd.from_npy(path)
    path.write_text("1,2,3\n4,5,6\n")
    with pytest.raises(ValueError, match=r"x\.npy is not an array"):
        jsd.from_npy(path)
    np.save(path, X)
    data = jsd.from_npy(path)
    os.truncate(path, 150)
    with pytest.raises(OSError, match=r"x\.npy was truncated"):
        data.read(ROWS)
    with pytest.raises(ValueError, match=r"x\.npy is truncated"):
        jsd.from_npy(path)


@pytest.mark.parametrize(
    ("save", "way"), [(np.savez, "by memory map"), (np.savez_compressed, "into memory")]
)
def test_the_debug_log_says_how_an_array_is_read(tmp_path, caplog, save, way):
    save(tmp_path / "data.npz", x=X)
    with caplog.at_level(logging.DEBUG, "absl"):
        jsd.from_npy(tmp_path / "data.npz")
    assert f"data.npz:x is read {way}: it is" in caplog.text


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_any_name_and_any_number_of_members_survive(tmp_path, save):
    names = ["温度", "größe", "a\\é😀", *(f"column_{i}" for i in range(700))]
    array = np.zeros(2, [(name, np.int8) for name in names])
    array["温度"] = [5, 6]
    with open(tmp_path / "data", "wb") as file:
        save(file, array)
    rows = jsd.from_npy(tmp_path / "data").read([1])
    rows = rows.get("arr_0", rows)
    assert (sorted(rows), rows["温度"].tolist()) == (sorted(names), [6])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_one_changed_byte_in_an_archive_is_an_error(tmp_path, save):
    save(tmp_path / "a.npz", x=np.random.default_rng(0).random(2**17))
    content = bytearray((tmp_path / "a.npz").read_bytes())
    content[500_000] ^= 1
    (tmp_path / "a.npz").write_bytes(content)
    with pytest.raises(ValueError, match=r"a\.npz is a damaged"):
        jsd.from_npy(tmp_path / "a.npz")


@pytest.mark.filterwarnings("ignore")
def test_any_damage_to_a_header_names_the_file_or_is_what_numpy_reads(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(12, dtype=np.int32).reshape(6, 2))
    good = (tmp_path / "x.npy").read_bytes()
    for place in range(75):
        for byte in b"\0(-'1,\xff":
            path = tmp_path / f"x{place}_{byte}.npy"
            path.write_bytes(good[:place] + bytes([byte]) + good[place + 1 :])
            found = attempt(jsd.from_npy, path)
            if isinstance(found, Failure):
                assert isinstance(found.error, ValueError)
                assert path.name in str(found.error)
            elif not isinstance(found.spec, dict):
                assert_same(found.read(range(len(found))), np.load(path))
