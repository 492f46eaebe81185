"""What `Chunked` does for every format."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jax_sgmc_data as jsd
from jax_sgmc_data.sources.chunk_cache import ChunkCache
from jax_sgmc_data.sources.chunked import Chunked
from jax_sgmc_data.sources.reading import Reading
from tests.support import assert_same, draw


class Numbers(Chunked):
    """Row `i` is `i`, in ten chunks of 100. Calls `before` as it decodes each."""

    def __init__(self, before=lambda chunk: None):
        super().__init__("numbers", jax.ShapeDtypeStruct((), np.int32), range(0, 1001, 100))
        self.before = before

    def decode(self, chunk):
        self.before(chunk)
        return np.arange(100 * chunk, 100 * chunk + 100, dtype=np.int32)


def read(table, cache, indices):
    with Reading(chunks=cache).lent():
        return table.read(np.array(indices)).tolist()


@pytest.mark.parametrize("total", [0, 4000], ids=["by chunk", "whole"])
def test_no_lock_is_held_while_a_chunk_is_decoded(total):
    both = threading.Barrier(2, timeout=30)
    table, cache = Numbers(lambda _: both.wait()), ChunkCache(10**6, total)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda i: read(table, cache, [i]), [5, 905])) == [[5], [905]]


@pytest.mark.parametrize("total", [0, 4000], ids=["by chunk", "whole"])
def test_threads_that_need_one_chunk_decode_it_once(total):
    decoded = []
    table = Numbers(lambda chunk: (decoded.append(chunk), time.sleep(0.05)))
    cache = ChunkCache(10**6, total)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda i: read(table, cache, [i]), range(4))) == [[0], [1], [2], [3]]
    assert decoded == [0]


def test_a_failed_chunk_is_named_and_tried_again():
    faults = [OSError("the disk hiccups")]

    def before(chunk):
        if faults:
            raise faults.pop()

    table, cache = Numbers(before), ChunkCache(10**4, total=10**6)
    with pytest.raises(OSError, match=r"(?s)hiccups.*numbers, decoding rows 300 to 399"):
        read(table, cache, [301])
    assert (cache.held, read(table, cache, [301])) == (0, [301])


def test_a_short_chunk_is_an_error_and_not_a_repeated_row():
    class Short(Numbers):
        def decode(self, chunk):
            return super().decode(chunk)[:-1]

    with pytest.raises(ValueError, match=r"chunk 0 holds int32\[99\].*int32\[100\]"):
        jsd.Dataset(Short()).read([99])


def test_a_users_own_format_gets_the_loaders_cache():
    decoded = []
    with jsd.HostLoader(Numbers(decoded.append), 50, cached_batches=2) as loader:
        batches, info = draw(loader, 60)
    assert_same(batches, info.index)
    assert sorted(decoded) == list(range(10))


def test_a_small_table_stays_whole_while_a_large_one_turns_over():
    decoded = []
    small, cache = Numbers(decoded.append), ChunkCache(48_000, total=10**6)
    others = [Numbers() for _ in range(20)]  # Each is as small, but they are too many to stay.
    for other in others:
        assert read(small, cache, range(0, 1000, 100)) == list(range(0, 1000, 100))
        assert read(other, cache, [999, 0]) == [999, 0]
    assert sorted(decoded) == list(range(10))
    assert cache.small_bytes == 4000
    assert cache.held <= cache.limit
