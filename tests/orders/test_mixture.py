import numpy as np
import pytest

import jax_sgmc_data as jsd
from tests.orders.draws import assert_loaders_agree, assert_mean, many_chains


def parts_of(rows, sizes):
    return np.searchsorted(np.cumsum(sizes), rows, "right")


@pytest.mark.parametrize("batch_size", [1, 5, 32])
def test_shares_are_exact_in_the_long_run(batch_size):
    sizes, shares = [50, 7, 300, 11], np.array([0.865, 0.045, 0.045, 0.045])
    draw = many_chains(jsd.Mixture(sizes, shares), 368, batch_size, chains=5, steps=2000)
    for parts in parts_of(draw.row, sizes).reshape(5, -1):
        so_far = np.cumsum(parts[:, None] == np.arange(4), axis=0)
        assert np.abs(so_far - np.arange(1, len(parts) + 1)[:, None] * shares).max() <= 2


@pytest.mark.parametrize("sizes", [[1, 13, 4], [300, 257, 1000]])
@pytest.mark.parametrize("cursor", [(0, 0, 0), (0, 2**32 - 2, 3), (3, 12345, 0)])
def test_each_part_is_shuffled_in_epochs_of_its_own(sizes, cursor):
    order = jsd.Mixture(sizes, [1, 2, 3])
    rows = many_chains(order, sum(sizes), 16, chains=1, steps=600, cursor=cursor).row.ravel()
    for part, size in enumerate(sizes):
        own = rows[parts_of(rows, sizes) == part]

        def epochs_from(start, own=own, size=size):
            return own[start:][: (len(own) - start) // size * size].reshape(-1, size)

        starts = range(size) if any(cursor) else [0]
        whole = [x for x in map(epochs_from, starts) if (np.diff(np.sort(x)) == 1).all()]
        assert whole
        assert size == 1 or len(np.unique(whole[0], axis=0)) > 2


def test_a_thousand_parts_of_two_billion_rows_in_a_batch_of_eight():
    rng = np.random.default_rng(0)
    sizes, shares = np.full(1000, 2_000_000), rng.uniform(0.5, 2, 1000)
    order = jsd.Mixture(sizes, shares)
    draw = many_chains(order, sizes.sum(), 8, chains=1, steps=25_000)
    assert len(np.unique(draw.row)) == draw.row.size
    counts = np.bincount(parts_of(draw.row.ravel(), sizes))
    assert np.abs(counts - draw.row.size * shares / shares.sum()).max() < 4
    first = many_chains(order, sizes.sum(), 8, chains=4000, steps=1)
    assert_mean((first.weight * (first.row / 1e9)).sum(axis=-1)[:, 0], 2e9)


@pytest.mark.parametrize("sizes", [[9], [3, 1, 20, 2, 4], [300, 400, 256]])
def test_loaders_agree_and_resume(sizes):
    assert_loaders_agree(jsd.Mixture(sizes, 1 + np.arange(len(sizes))), sum(sizes), 12)


def test_the_rows_do_not_depend_on_the_batch_size():
    order = jsd.Mixture([5, 30], [1, 2])
    small, large = (many_chains(order, 35, n, chains=2, steps=120 // n).row for n in (3, 40))
    np.testing.assert_array_equal(small.reshape(2, -1), large.reshape(2, -1))


@pytest.mark.parametrize(
    ("sizes", "rows"),
    [
        ([5, 30], [13, 4, 28, 32, 3, 11, 31, 2]),
        ([500, 300], [595, 27, 695, 598, 263, 606, 521, 203]),
    ],
)
def test_the_rows_of_a_seed_never_change(sizes, rows):
    loader = jsd.HostLoader(np.arange(sum(sizes)), 8, order=jsd.Mixture(sizes, [1, 2]))
    assert loader.get_batch(loader.seek(loader.init_state(7), 10**10))[1].tolist() == rows


@pytest.mark.parametrize(
    ("sizes", "shares", "message"),
    [
        ([4, 6], [1, 0], r"shares\[1\] is 0"),
        ([4, 6], [1, np.nan], r"shares\[1\] is nan"),
        ([4, 6], [1, 1, 1], "one for each share"),
        ([4.0, 6.0], [1, 1], "integers"),
        ([10, 0], [1, 1], "part 1 has 0 rows"),
        ([4, 7], [1, 1], "have 11 rows, but the data has 10"),
        ([2**30, 2**30], [1, 1], r"fewer than 2\*\*31"),
    ],
)
def test_bad_arguments_are_refused(sizes, shares, message):
    with pytest.raises(ValueError, match=message):
        jsd.HostLoader(np.arange(10), 2, order=jsd.Mixture(sizes, shares))
