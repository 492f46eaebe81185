"""The shuffle, tested as a random generator. Each statistic gives a p-value."""

import math

import numpy as np
import pytest
from scipy import stats

import jax_sgmc_data as jsd
from jax_sgmc_data.orders.permutation import permute
from tests.support import draw, sequences

LEVEL = 1e-4


class Affine(jsd.Shuffle):
    """`(a * position + b) % N` with random `a` and `b`: a bijection for prime N, but a weak one."""

    def rows(self, key, position, row_count):
        slope = key.integers(0 * position, row_count - 1) + 1
        return (slope * position + key.integers(0 * position + 1, row_count)) % row_count


class OneRound(jsd.Shuffle):
    def rows(self, key, position, row_count):
        return permute(key, position, row_count, rounds=1)


def uniformity(values, count):
    return stats.chisquare(np.bincount(values.ravel(), minlength=count)).pvalue


def permutation_p(order, n):
    rows = sequences(order, n, n, 1, range(max(20_000, 25 * math.factorial(n))))[:, 0]
    counts = np.unique(rows @ n ** np.arange(n), return_counts=True)[1]
    return stats.chisquare(np.pad(counts, (0, math.factorial(n) - len(counts)))).pvalue


def gap_p(order, n, lag=1):
    """Gaps between rows `lag` apart, binned by their high and by their low part."""
    length = min(n, max(64, 2 * lag))
    rows = sequences(order, n, length, 1, range(400_000 // length))[:, 0]
    gaps = ((rows[:, lag:] - rows[:, :-lag]) % n - 1).ravel()
    bins, p_values = min(n - 1, 1024), []
    edges = -(-np.arange(bins + 1) * (n - 1) // bins)
    for labels, sizes in (
        (gaps * bins // (n - 1), np.diff(edges)),
        (gaps % bins, (n - 2 - np.arange(bins)) // bins + 1),
    ):
        expected = sizes * len(gaps) / (n - 1)
        p_values.append(stats.chisquare(np.bincount(labels, minlength=bins), expected).pvalue)
    return min(p_values)


def batch_variance_p(order, n, batch_size):
    """The count of one class in a batch of label-sorted rows, against the hypergeometric law."""
    counts = (sequences(order, n, batch_size, 1, range(8000))[:, 0] < n // 3).sum(axis=1)
    mean, variance, kurtosis = stats.hypergeom(n, n // 3, batch_size).stats("mvk")
    ratio = np.mean((counts - mean) ** 2) / variance
    return 2 * stats.norm.sf(abs(ratio - 1) / np.sqrt((kurtosis + 2) / len(counts)))


def relation_p(first, second):
    """Differences between two sets of permutations, position by position."""
    return uniformity((first - second) % first.shape[-1], first.shape[-1])


@pytest.mark.parametrize("n", [*range(1, 70), 255, 256, 257, 1023, 1025, 4097, 65_535, 65_537])
def test_each_epoch_is_a_permutation(n):
    epochs = sequences(jsd.Shuffle(), n, n, 2, range(2))
    assert (np.sort(epochs) == np.arange(n)).all()


@pytest.mark.parametrize("n", [2**31 - 1, 2**30 + 1])
def test_the_largest_sizes_give_distinct_rows_in_range(n):
    rows = sequences(jsd.Shuffle(), n, 300_000, 1, [0]).ravel()
    assert len(np.unique(rows)) == len(rows)
    assert 0.999 * n < rows.max() < n


@pytest.mark.parametrize("n", [2, 3, 4, 5, 6, 7])
def test_all_permutations_are_equally_frequent(n):
    assert permutation_p(jsd.Shuffle(), n) > LEVEL


@pytest.mark.parametrize("n", [2**k + d for k in (4, 7, 8, 11, 16, 17, 20, 30) for d in (-1, 0, 1)])
def test_gaps_between_neighbours_are_uniform(n):
    assert gap_p(jsd.Shuffle(), n) > LEVEL


@pytest.mark.parametrize(("n", "lag"), [(1000, 32), (65_537, 256), (581_012, 1024), (2**31 - 1, 2)])
def test_gaps_are_uniform_at_the_strides_of_the_grid(n, lag):
    assert gap_p(jsd.Shuffle(), n, lag) > LEVEL


@pytest.mark.parametrize(("n", "size"), [(160, 20), (1009, 500), (65_537, 256), (581_012, 32)])
def test_batch_means_of_sorted_labels_have_the_hypergeometric_variance(n, size):
    assert batch_variance_p(jsd.Shuffle(), n, size) > LEVEL


@pytest.mark.parametrize("order", [jsd.Shuffle(), jsd.Replacement()], ids=repr)
def test_consecutive_seeds_and_epochs_are_unrelated(order):
    rows = sequences(order, 101, 101, 2, range(2000))
    assert relation_p(rows[1:, 0], rows[:-1, 0]) > LEVEL
    assert relation_p(rows[:, 1], rows[:, 0]) > LEVEL
    assert relation_p(rows[1:, 0], rows[:-1, 1]) > LEVEL
    epochs = sequences(order, 101, 101, 2000, [7])[0]
    assert relation_p(epochs[1:], epochs[:-1]) > LEVEL


def test_parity_is_fair():
    for n in (9, 33, 64):
        rows = sequences(jsd.Shuffle(), n, n, 1, range(4000))[:, 0]
        inversions = np.triu(rows[:, :, None] > rows[:, None, :]).sum(axis=(1, 2))
        assert uniformity(inversions % 2, 2) > LEVEL


def test_the_statistics_reject_weak_permutations():
    assert (np.sort(sequences(Affine(), 257, 257, 1, range(9))) == np.arange(257)).all()
    assert permutation_p(Affine(), 5) < 1e-12
    assert gap_p(Affine(), 257) < 1e-12
    assert gap_p(OneRound(), 65_537) < 1e-12
    assert batch_variance_p(OneRound(), 1009, 500) < 1e-12
    rows = sequences(jsd.Shuffle(), 101, 101, 1, range(50))[:, 0]
    assert relation_p(rows, (rows + 1) % 101) < 1e-12


def test_these_statistics_see_the_rows_of_a_real_loader():
    assert (
        sequences(jsd.Shuffle(), 50, 10, 7, [42])[0]
        == draw(jsd.DeviceLoader(np.arange(50), 10), 7, 42)[0]
    ).all()


@pytest.mark.parametrize("n", [2**25, 1_500_000_000])
def test_replacement_favours_no_rows_of_a_large_dataset(n):
    rows = sequences(jsd.Replacement(), n, 100_000, 1, [0]).ravel()
    assert uniformity(rows % 2, 2) > LEVEL
    assert uniformity(rows * 100 // n, 100) > LEVEL


def test_replacement_repeats_rows_as_often_as_independent_draws():
    n, draws = 2**31 - 1, 2_000_000
    repeats = draws - len(np.unique(sequences(jsd.Replacement(), n, draws, 1, [0])))
    assert abs(repeats - draws**2 / 2 / n) < 4 * np.sqrt(draws**2 / 2 / n)


def test_replacement_pairs_are_uniform():
    rows = sequences(jsd.Replacement(), 31, 2, 50_000, [3])[0]
    assert uniformity(rows @ [31, 1], 31**2) > LEVEL
