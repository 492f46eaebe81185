"""`check`, on datasets and on streams."""

import itertools

import jax
import numpy as np
import pytest

import jax_sgmc_data as jsd
from tests.streams.work import fails_on_sevens


def report(data, **options):
    lines = []
    data.check(print_fn=lines.append, **options)
    return [line.strip() for line in lines]


@pytest.fixture(params=["dataset", "stream"])
def flaky(request):
    if request.param == "dataset":
        return jsd.from_arrays(np.arange(99, dtype=np.int32)).map_host(fails_on_sevens)
    return jsd.streams.from_generator(itertools.count).map(np.int32).map(fails_on_sevens)


def test_errors_are_raised_or_counted(flaky):
    with pytest.raises(KeyError):
        report(flaky)
    title, field, error, rate = report(flaky, max_samples=20, handle_errors=True)
    assert title.endswith("18 sample(s), 2 error(s)")
    assert field == "the data: int32[]"
    assert error.startswith("2 x KeyError at work.py:")
    assert rate.endswith("a second")


def test_ragged_missing_and_non_finite_fields_are_shown():
    items = [
        {"x": np.full((1, 2), np.inf, np.float32), "name": "a", "tokens": [1]},
        {"x": np.zeros((4, 2), np.float32), "tokens": [0.5, np.nan]},
    ]
    assert report(jsd.streams.from_iterable(items))[1:-1] == [
        "field 'name': str[], missing from 1",
        "field 'tokens': int64[1] or float64[2], 1 non-finite value(s)",
        "field 'x': float32[1 to 4, 2], 2 non-finite value(s)",
    ]


def test_dataset_is_tried_with_its_random_maps():
    data = jsd.from_arrays(np.arange(3.0)).random_map_host(lambda rng, x: x * rng.random())
    data = data.random_map(lambda key, x: jax.random.uniform(key, (2,)) / x)
    assert report(data)[1] == "the data: float32[2], 2 non-finite value(s)"


def test_empty_stream_is_reported():
    assert report(jsd.streams.from_iterable([])) == [
        "from_iterable(list of 0): 0 sample(s), 0 error(s)"
    ]


def test_check_leaves_the_order_of_later_passes_alone():
    tried, untried = (jsd.streams.from_iterable(range(30)).shuffle(9, 0) for _ in "ab")
    report(tried)
    assert list(tried) == list(untried)
