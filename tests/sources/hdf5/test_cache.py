"""The loader's cache of decoded chunks."""

import itertools
import tracemalloc
import warnings

import h5py
import jax
import numpy as np
import pytest

import jax_sgmc_data as jsd
from tests.support import assert_same, draw

X = np.arange(6400 * 128, dtype=np.float32).reshape(-1, 128)


@pytest.fixture
def data(write):
    return jsd.from_hdf5(write(X, chunks=(100, 64), compression="gzip"), "x")


def check_batches(loader, steps):
    with loader:
        batches, info = draw(loader, steps)
    assert_same(batches, X[info.index])


def test_a_file_that_fits_is_decoded_once(data, decodes):
    check_batches(jsd.HostLoader(data, 64, cached_batches=10, num_workers=2), 300)
    assert list(decodes["raw"].values()) == [1] * 128


def test_block_shuffle_decodes_about_once_an_epoch_and_stays_quiet(data, decodes):
    order = jsd.BlockShuffle(data.chunk_rows, 4)
    check_batches(jsd.HostLoader(data, 32, order=order, memory_limit=X.nbytes // 4), 400)
    # The window that the rotation splits is decoded twice an epoch, and read-ahead starts another.
    assert 2 * 128 - 32 <= decodes["raw"].total() <= 2 * 128 + 32


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.windows(3)], ids=["rows", "windows"])
def test_data_of_very_many_times_the_limit_warns_once_with_the_factor_and_remedy(write, view):
    data = view(jsd.from_hdf5(write(X.reshape(-1, 32), chunks=(150, 32), compression="gzip"), "x"))
    with pytest.warns(
        UserWarning, match=r"decodes \d\d times.*BlockShuffle\(150, window=\d"
    ) as seen:
        draw(jsd.HostLoader(data, 2, memory_limit=X.nbytes // 24), 400)
    assert len(seen) == 1


ORDERS = {"shuffle": jsd.Shuffle(), "weighted": jsd.Weighted(np.linspace(1, 2, len(X)))}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("compiled", [False, True], ids=["driven", "callback"])
def test_data_of_three_times_the_limit_is_decoded_a_few_times_an_epoch(
    data, decodes, order, compiled
):
    loader = jsd.HostLoader(data, 8, order=ORDERS[order], memory_limit=X.nbytes // 3)

    def three_epochs(state):
        return loader.scan(lambda c, x, info, _: (c, (x, info.index)), state, None, steps=2400)[2]

    batches, index = (jax.jit(three_epochs) if compiled else three_epochs)(loader.init_state(0))
    assert_same(batches, X[index])
    assert decodes["raw"].total() < 3 * 10 * 128  # A pool holds about a fifth of the rows.


def test_chains_share_their_pools(data, decodes):
    loader = jsd.HostLoader(data, 4, memory_limit=X.nbytes // 3)
    run = jsd.run(loader, lambda c, x, info, _: (c, (x, info.index)), None, steps=600, chains=8)
    assert_same(run.samples[0], X[run.samples[1]])
    assert decodes["raw"].total() < 3 * 10 * 128


def test_a_band_larger_than_the_limit_is_read_a_chunk_at_a_time(write):
    data = jsd.from_hdf5(write(X, chunks=(6400, 2), compression="gzip"), "x")
    limit = X.nbytes // 4
    loader = jsd.HostLoader(data, 32, memory_limit=limit, prefetch=0)
    state = loader.init_state(0)
    run = jax.jit(lambda s: loader.get_batch(s, information=True)[1]).lower(state).compile()
    tracemalloc.start()
    with warnings.catch_warnings(action="ignore"):
        batch, info = jax.device_get(run(state))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_same(batch, X[info.index])
    assert peak < limit


def test_a_pool_decodes_each_of_a_few_huge_chunks_once(write, decodes):
    data = jsd.from_hdf5(write(X, chunks=(1600, 16), compression="gzip"), "x")
    loader = jsd.HostLoader(data, 32, memory_limit=X.nbytes // 2, prefetch=0)
    check_batches(loader, 20)
    assert loader.stats().rows_read > 1000
    assert set(decodes["raw"].values()) == {1}


def test_the_cache_stays_within_the_limit(data):
    limit = X.nbytes // 2
    loader = jsd.HostLoader(data, 32, order=jsd.BlockShuffle(100, 8), memory_limit=limit)
    state = loader.init_state(0)
    run = jax.jit(lambda s: loader.scan(lambda c, x, *_: (c + x.sum(), None), s, 0.0, steps=400))
    run = run.lower(state).compile()
    tracemalloc.start()
    jax.block_until_ready(run(state))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    loader.close()
    assert limit / 2 < peak < 1.2 * limit


def test_a_table_hidden_in_a_users_source_counts_against_the_limit(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        for name, width in (("large", 256), ("small", 1)):
            rows = np.ones((20_000, width), np.float32)
            file.create_dataset(name, data=rows, chunks=(100, width), compression="gzip")
    large, small = (jsd.from_hdf5(tmp_path / "data.h5", name) for name in ("large", "small"))

    class Wrapper:
        spec, read = large.spec, staticmethod(large.read)

        def __len__(self):
            return len(large)

    loader = jsd.HostLoader(jsd.zip(small, Wrapper()), 8, memory_limit=4_000_000, prefetch=0)
    tracemalloc.start()
    sum(1 for _ in itertools.islice(loader.iterate(0, device="numpy"), 200))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4_000_000
