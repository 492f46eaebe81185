import numpy as np
import pytest

import jax_sgmc_data as jsd
from tests.orders.draws import assert_mean, many_chains, totals

REMAINDERS = ("carry", "pad", "drop")


def random_orders(rows):
    labels = np.minimum(np.arange(rows) * 7 % rows // 2, 2)  # Two classes of 2, and the rest.
    return [
        jsd.Replacement(),
        *(jsd.Shuffle(remainder) for remainder in REMAINDERS),
        *(jsd.BlockShuffle(3, 2, remainder) for remainder in REMAINDERS),
        jsd.Symmetric(),
        jsd.Weighted(1 + np.arange(rows) % 5),
        jsd.Stratified(labels),
        jsd.Stratified(labels, shares=[3, 1, 1]),
        jsd.Mixture([2, rows - 5, 3], [0.3, 0.5, 0.2]),
    ]


CASES = [(order, rows, size) for rows, size in ((11, 4), (23, 7)) for order in random_orders(rows)]
CASES += [(jsd.Poisson(0.3), 11, 11), (jsd.Poisson(0.3), 7, 9)]


def row_weights(order, rows, batch_size, chains, epochs=2):
    steps = epochs * order.schedule_for(rows, batch_size).steps_per_epoch
    draw = many_chains(order, rows, batch_size, chains=chains, steps=steps)
    assert np.array_equal(draw.weight > 0, draw.mask)
    return totals(draw.row, draw.weight, rows)


@pytest.mark.parametrize(("order", "rows", "batch_size"), CASES, ids=str)
def test_each_row_has_expected_weight_one_at_every_position(order, rows, batch_size):
    assert_mean(row_weights(order, rows, batch_size, chains=25_000), 1)


def test_sequential_weighs_each_row_one_when_a_batch_holds_them_all():
    np.testing.assert_allclose(row_weights(jsd.Sequential(), 11, 16, chains=1), 1)


def test_sequential_with_carry_weighs_each_row_one_over_a_whole_cycle():
    draw = many_chains(jsd.Sequential("carry"), 11, 4, chains=1, steps=11)
    np.testing.assert_allclose(totals(draw.row, draw.weight, 11)[0].mean(axis=0), 1)


@pytest.mark.parametrize("remainder", REMAINDERS)
def test_sequential_weights_sum_to_the_row_count_at_every_position(remainder):
    weights = row_weights(jsd.Sequential(remainder), 11, 4, chains=1)
    np.testing.assert_allclose(weights.sum(axis=-1), 11, rtol=1e-6)


@pytest.mark.parametrize(
    ("order", "batch_size"),
    [(jsd.Replacement(), 4), (jsd.Weighted(1 + np.arange(11) % 5), 4), (jsd.Poisson(0.3), 11)],
    ids=str,
)
def test_independent_orders_are_unbiased_given_the_last_batch(order, batch_size):
    weights = row_weights(order, 11, batch_size, chains=40_000, epochs=1)
    assert_mean(weights[weights[:, 0, 4] > 0, 1], 1)


@pytest.mark.parametrize(
    "order",
    [jsd.Shuffle(), jsd.BlockShuffle(3, 2), jsd.Symmetric(), jsd.Stratified([0] * 11)],
    ids=str,
)
def test_reshuffling_orders_do_not_repeat_the_last_batch(order):
    weights = row_weights(order, 11, 4, chains=100, epochs=1)
    assert not np.any(weights[:, 0] * weights[:, 1])
