"""Short runs of the two studies in examples/, and the claims that the docs draw from them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize
from sklearn.datasets import load_breast_cancer

import jax_sgmc_data as jsd
from examples import compare_orders, variance_error

STEP = np.array([0.02])


def added_variance(order):
    return variance_error.variances(order, STEP, chains=8, epochs=10_000).mean()


def test_shuffle_is_within_3_percent_of_a_true_reshuffle():
    true = variance_error.true_reshuffle_variances(STEP, chains=8, epochs=10_000).mean()
    assert_allclose(true, variance_error.exact_errors(STEP)[1], rtol=0.02)
    assert_allclose(added_variance(jsd.Shuffle()), true, rtol=0.03)


def test_replacement_adds_19_times_the_error_of_a_reshuffle():
    replacement, reshuffle = variance_error.exact_errors(STEP)
    assert_allclose(added_variance(jsd.Replacement()), replacement, rtol=0.05)
    assert 19 < replacement / reshuffle < 20


def test_langevin_noise_only_adds_the_variance_of_a_full_batch_chain():
    step = np.array([0.5])
    found = variance_error.variances(jsd.Shuffle(), step, chains=4, epochs=5000, temperature=1.0)
    assert_allclose(found.mean(), 2 / (2 - step) + variance_error.exact_errors(step)[1], rtol=0.02)


@pytest.fixture(scope="module")
def tumours():
    features, y = load_breast_cancer(return_X_y=True)
    return features[:, [1, 4]], y


@pytest.fixture(scope="module")
def model(tumours):
    return compare_orders.fit_model(*tumours)


def test_the_mode_is_the_one_that_scipy_finds(tumours, model):
    features, y = tumours
    x = np.column_stack([np.ones(len(y)), (features - features.mean(0)) / features.std(0)])

    def energy(beta):
        prior = beta @ beta / (2 * compare_orders.PRIOR_VARIANCE)
        return prior + np.logaddexp(0, (1 - 2 * y) * (x @ beta)).sum()

    assert_allclose(model.mode, optimize.minimize(energy, np.zeros(3)).x, rtol=1e-4)


def test_control_variates_cut_the_noise_and_agree_with_nuts(model):
    reference = compare_orders.sample_nuts(model, 2000)
    design = compare_orders.make_designs(model)["Replacement"]
    (plain, _), (centered, errors) = (
        compare_orders.evaluate(model, design, centered, reference, passes=1000, chains=1)
        for centered in (False, True)
    )
    # In these coordinates the rows' gradients have about unit variance in total.
    assert_allclose(plain, len(model.rows["y"]) / compare_orders.BATCH_SIZE, rtol=0.15)
    assert centered < plain / 20
    assert errors.min() < 0.08 < errors.max()
