"""The library finds and decodes chunks itself, so it is compared with h5py over random layouts."""

import ctypes

import h5py
import hdf5plugin
import numpy as np
import pytest
from h5py import h5d, h5p, h5z

import jax_sgmc_data as jsd
from jax_sgmc_data.sources.chunk_cache import ChunkCache
from jax_sgmc_data.sources.reading import Reading
from tests.support import assert_same

TYPES = ["u1", "?", "<i2", ">i2", "<f4", ">f8", "c8", "c16", ("i2", (3,))]
TYPES += [[("a", "u1"), ("b", ">i2")], [("a", "f8", (4,)), ("b", "i4")]]
PLUGINS = [hdf5plugin.Zstd(), hdf5plugin.LZ4(), hdf5plugin.LZ4(32), hdf5plugin.Blosc()]
PLUGINS += [hdf5plugin.Blosc("zstd", shuffle=2), hdf5plugin.Blosc("zlib", shuffle=0)]


def leave_edges_unfiltered(settings):
    """Calls a function of HDF5 that h5py does not wrap, in the copy of it that h5py has loaded."""
    dont_filter_partial_chunks = 2
    set_options = ctypes.CDLL(h5p.__file__).H5Pset_chunk_opts
    assert set_options(ctypes.c_int64(settings.id), dont_filter_partial_chunks) == 0


@pytest.mark.parametrize("shape", [(7,), (8, 6), (7, 4)])
def test_unfiltered_edge_chunks_when_the_last_is_unwritten(path, shape):
    values = np.arange(np.prod(shape), dtype="i4").reshape(shape) + 1000
    values = np.stack([values, 0 * values], axis=-1)
    settings = h5p.create(h5p.DATASET_CREATE)
    settings.set_shuffle()
    settings.set_chunk((4,) * len(shape) + (1,))
    leave_edges_unfiltered(settings)
    with h5py.File(path, "w", libver="latest") as file:
        space = h5py.h5s.create_simple(values.shape)
        h5d.create(file.id, b"x", h5py.h5t.STD_I32LE, space, settings)
        file["x"][..., 0] = values[..., 0]
    assert_same(jsd.from_hdf5(path, "x").read(np.arange(len(values))), values)


def write_at_random(path, rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    dtype = np.dtype(pick(*TYPES))
    shape = tuple(rng.integers(1, 14, pick(1, 2, 2, 3)).tolist())
    settings, most = h5p.create(h5p.DATASET_CREATE), shape
    chunked = rng.random() < 0.9
    if chunked:
        most = tuple(pick(n, n, n + 5, h5py.h5s.UNLIMITED) for n in shape)
        settings.set_chunk(tuple(int(rng.integers(1, min(m, 16) + 1)) for m in most))
        if raw_edges := rng.random() < 0.3:
            leave_edges_unfiltered(settings)
        plugin = pick(*PLUGINS)
        compressors = [
            lambda: settings.set_deflate(1),
            lambda: settings.set_filter(plugin.filter_id, h5z.FLAG_OPTIONAL, plugin.filter_options),
        ]
        steps = [settings.set_shuffle, settings.set_fletcher32, pick(*compressors)]
        for number in rng.permutation(3)[: rng.integers(4)]:
            steps[number]()
    if rng.random() < 0.3:
        settings.set_alloc_time(h5d.ALLOC_TIME_EARLY)
    if dtype.kind in "iuf" and rng.random() < 0.5:
        settings.set_fill_value(np.array(7, dtype))
    options = {"libver": pick("earliest", "latest"), "userblock_size": pick(0, 0, 512)}
    with h5py.File(path, "w", **options) as file:
        space = h5py.h5s.create_simple(shape, most)
        stored = h5py.h5t.py_create(dtype, logical=True)
        dataset = h5py.Dataset(h5d.create(file.id, b"x", stored, space, settings))
        for _ in range(rng.integers(4)):
            ends = [pick((0, n), sorted(rng.choice(n + 1, 2, replace=False))) for n in shape]
            values = np.zeros([stop - start for start, stop in ends], dtype)
            for part in [values[name] for name in dtype.names or ()] or [values]:
                part[...] = rng.integers(pick(2, 30_000), size=part.shape)
            dataset[tuple(slice(*each) for each in ends)] = values
        # HDF5 itself can fail to resize a dataset with unfiltered edges.
        if chunked and not raw_edges and rng.random() < 0.3:
            shape = [int(rng.integers(1, min(m, 20) + 1)) for m in most]
            dataset.id.set_extent(tuple(shape))
    return len(shape)


def compare_with_h5py(path, seed):
    rng = np.random.default_rng(seed)
    axis = int(rng.integers(write_at_random(path, rng)))
    with h5py.File(path) as file:
        values = np.moveaxis(file["x"][...], axis, 0)
    data = jsd.from_hdf5(path, "x", axis=axis, memory_map=rng.random() < 0.7)
    table = data.__pipeline__().table
    cache = ChunkCache(int(rng.choice([0, 2000, 2**24])), table.decoded_bytes)
    for rows in (rng.integers(len(values), size=5), np.arange(len(values))):
        with Reading(chunks=cache).lent():
            found = table.read(rows)
        expected = {name: values[name][rows] for name in values.dtype.names or ()}
        assert_same(found, expected or values[rows])
    table.close()


@pytest.mark.parametrize(
    "seeds", [range(300), pytest.param(range(300, 5000), marks=pytest.mark.slow)]
)
def test_any_layout_reads_as_it_does_in_h5py(path, seeds):
    for seed in seeds:
        try:
            compare_with_h5py(path, seed)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
