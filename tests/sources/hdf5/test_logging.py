"""The debug log says which way was chosen to read a dataset, and why."""

import logging

import numpy as np
import pytest

import jax_sgmc_data as jsd


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        ({}, {}, "memory map: it is contiguous"),
        ({}, {"memory_map": False}, "system calls: memory_map is False"),
        ({"chunks": (2, 4)}, {}, "memory map: its chunks are all written, with no filter"),
        ({"chunks": (2, 4)}, {"axis": 1}, "whole chunks: its rows are not on axis 0"),
        ({"compression": "gzip"}, {}, "whole chunks: it is stored with gzip"),
        ({"compression": "lzf"}, {}, "h5py: only HDF5 can undo its filter lzf"),
    ],
)
def test_the_way_and_the_reason_are_logged(write, caplog, stored, options, expected):
    path = write(np.zeros((6, 4)), **stored)
    jsd.from_hdf5(path, **options)
    assert caplog.messages == []
    with caplog.at_level(logging.DEBUG, "absl"):
        jsd.from_hdf5(path, **options)
    assert caplog.messages == [f"{path}:/x is read by {expected}"]
