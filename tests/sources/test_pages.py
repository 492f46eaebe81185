"""Rows of files that are not in the page cache."""

import os
import sys

import h5py
import numpy as np
import pytest

import jax_sgmc_data as jsd
from jax_sgmc_data.sources.pages import bytes_from_disk
from tests.support import assert_same, draw

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it counts Linux's disk reads")

X = np.arange(2**24, dtype=np.float32).reshape(-1, 64)


def as_hdf5(**options):
    def write(path):
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=X, **options)
        return jsd.from_hdf5(path, "x")

    return write


def as_npy(read):
    return lambda path: np.save(path, X) or read(path)


WRITERS = {
    "npy": as_npy(jsd.from_npy),
    "memmap": as_npy(lambda path: jsd.from_arrays(np.load(path, mmap_mode="r"))),
    "contiguous": as_hdf5(),
    "chunked": as_hdf5(chunks=(1000, 64)),
}


def evicted(kind, path):
    data = WRITERS[kind](path)
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return data


@pytest.mark.parametrize("kind", WRITERS)
def test_a_row_costs_a_page_or_two_of_the_disk(kind, tmp_path):
    data, rows = evicted(kind, tmp_path / "x.npy"), np.arange(100) * 2617
    before = bytes_from_disk()
    assert_same(data.read(rows), X[rows])
    if bytes_from_disk() == before:
        pytest.skip("this folder is not on a disk")
    assert bytes_from_disk() - before < len(rows) * 3 * 4096


def test_a_loader_that_wants_much_of_the_file_gives_the_same_rows(tmp_path):
    with jsd.HostLoader(evicted("npy", tmp_path / "x.npy"), 64, memory_limit=2**23) as loader:
        batches, info = draw(loader, 2000)
    assert_same(batches, X[info.index])
