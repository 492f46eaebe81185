"""What every source must do. A source inherits these tests by subclassing `SourceContract`."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jax_sgmc_data as jsd
from jax_sgmc_data.sources.chunk_cache import ChunkCache
from jax_sgmc_data.sources.reading import Reading
from tests.support import assert_same, draw, run_batches

ROWS = 60
X = np.arange(ROWS * 3, dtype=np.float32).reshape(ROWS, 3) / 4
Y = (np.arange(ROWS) * 7 % 11).astype(np.int32)
TABLE = {"x": X, "y": Y}


class SourceContract:
    """A subclass defines `make(folder)`, which gives a dataset of the rows in `expected`."""

    expected = TABLE

    def make(self, folder):
        raise NotImplementedError

    @pytest.fixture
    def data(self, tmp_path):
        return self.make(tmp_path)

    def rows(self, indices):
        return jax.tree.map(lambda field: field[np.asarray(indices, int)], self.expected)

    def test_length_and_spec_describe_the_rows(self, data):
        assert len(data) == ROWS
        assert data.spec == jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), self.expected
        )

    @pytest.mark.parametrize("indices", [[], [59], [5, 0, 5, 59, 2, 31], list(range(ROWS))])
    def test_any_rows_come_in_the_order_asked_for(self, data, indices):
        found = data.read(indices)
        assert_same(found, self.rows(indices))
        assert jax.tree.map(lambda x: x.dtype, found) == jax.tree.map(lambda x: x.dtype, data.spec)

    def test_a_read_is_the_callers_to_change(self, data):
        for field in jax.tree.leaves(data.read(np.arange(ROWS))):
            field[...] = 0
        assert_same(data.read(np.arange(ROWS)), self.expected)

    def test_threads_may_read_at_once(self, data):
        asked = np.random.default_rng(0).integers(ROWS, size=(16, 9))
        with ThreadPoolExecutor(4) as pool:
            assert_same(list(pool.map(data.read, asked)), list(map(self.rows, asked)))

    def test_a_pickled_copy_has_the_same_rows(self, data):
        data.read([0])
        assert_same(pickle.loads(pickle.dumps(data)).read(np.arange(ROWS)), self.expected)

    def test_views_and_a_cache_keep_the_rows(self, data):
        view = jsd.concatenate([data.skip(50), data.select([3, 1])]).windows(2, 5).cache()
        assert_same(view.read([2, 0]), self.rows([[3, 1], [50, 51]]))

    @pytest.mark.filterwarnings("ignore:this loader decodes")
    def test_a_tight_memory_limit_changes_no_row(self, data):
        limit = 100 * sum(x[0].nbytes + 16 for x in jax.tree.leaves(self.expected))
        order = jsd.BlockShuffle(data.chunk_rows or 10, 2)
        with jsd.HostLoader(data, 2, order=order, memory_limit=limit) as loader:
            batches, info = draw(loader, 40)
        assert_same(batches, self.rows(info.index))
        assert loader.stats().peak_bytes_held <= limit

    @pytest.mark.filterwarnings("ignore:this loader decodes")
    def test_a_cache_with_room_for_a_third_of_the_rows_changes_none(self, data):
        table = data.__pipeline__().table
        cache = ChunkCache(table.decoded_bytes // 3 + 500, table.decoded_bytes)
        for indices in np.random.default_rng(0).integers(ROWS, size=(20, 4)):
            with Reading(chunks=cache).lent():
                assert_same(table.read(indices), self.rows(indices))
            assert cache.held <= cache.limit


class LoaderContract(SourceContract):
    """Slow tests that do not depend on the format. A few kinds of source take them."""

    def test_a_host_chain_goes_on_from_its_checkpoint_on_the_device(self, data):
        with jsd.HostLoader(data, 8, cached_batches=3, num_workers=2) as host:
            state, (batches, info) = run_batches(host, host.init_state(0), 9)
            assert_same(batches, self.rows(info.index))
        device = jsd.DeviceLoader(data, 8)
        resumed = run_batches(device, device.load_state(host.save_state(state)), 9)[1]
        assert_same(resumed, run_batches(host, state, 9)[1])  # Closed files open again.

    def test_each_device_of_a_mesh_gets_its_rows(self, data):
        sharding = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
        with jsd.HostLoader(data, 8, sharding=sharding, cached_batches=2) as loader:
            _, (batch, info) = loader.get_batch(loader.init_state(0), information=True)
        assert_same(batch, self.rows(info.index))
