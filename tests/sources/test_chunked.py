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
    with cache.lent():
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

    table, cache = Numbers(before), ChunkCache(10**6)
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
    small, cache = Numbers(decoded.append), ChunkCache(32_000, total=10**6)
    others = [Numbers() for _ in range(20)]  # Each is as small, but they are too many to stay.
    for other in others:
        assert read(small, cache, range(0, 1000, 100)) == list(range(0, 1000, 100))
        assert read(other, cache, [999, 0]) == [999, 0]
    assert sorted(decoded) == list(range(10))
    assert [cache.has_room_for_all_of(x, 4000) for x in (small, *others)] == [True] + [False] * 20


def test_a_small_table_outlasts_a_read_that_fills_the_cache_but_not_its_own_use():
    decoded = []
    small, cache = Numbers(decoded.append), ChunkCache(32_000, total=10**6)

    def fill_the_cache():
        for _ in range(4):  # A chunk counts as 800 bytes.
            read(Numbers(), cache, range(0, 1000, 100))

    for _ in range(3):
        assert read(small, cache, [5]) == [5]
        fill_the_cache()
    assert decoded == [0]
    fill_the_cache()
    assert read(small, cache, [5]) == [5]
    assert decoded == [0, 0]
    assert cache.held <= cache.limit


@pytest.mark.parametrize(("decoding", "step", "by_the_loop"), [(0.03, 0, True), (0, 0.03, False)])
def test_only_a_starving_loop_reads_for_itself(decoding, step, by_the_loop):
    threads = {}

    def before(chunk):
        threads[chunk] = threading.current_thread()
        time.sleep(decoding)

    loader = jsd.HostLoader(Numbers(before), 100, order=jsd.Sequential(), cached_batches=1)
    with loader, loader.iterate(0, device="numpy") as batches:
        for number, batch in enumerate(batches):
            assert batch.tolist() == list(range(100 * number, 100 * number + 100))
            time.sleep(step)
    assert (threads[9] is threading.current_thread()) == by_the_loop
