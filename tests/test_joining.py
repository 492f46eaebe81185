"""`concatenate` at sizes where a cost that grows too fast would show."""

import functools

import numpy as np
import pandas as pd
import pytest

import jax_sgmc_data as jsd
from tests.support import assert_same, draw


def test_parts_with_their_own_maps_are_stored_once():
    x = np.random.default_rng(0).integers(9, size=(30, 25, 16)).astype(np.float32)
    data = jsd.concatenate(jsd.from_arrays(x[i]).map(lambda r, i=i: r + i) for i in range(30))
    loader = jsd.DeviceLoader(data, 50)
    assert loader.stats().bytes_held < 1.1 * x.nbytes
    batches, info = draw(loader, 3)
    assert_same(batches, (x + np.arange(30)[:, None, None]).reshape(-1, 16)[info.index])


def test_parts_of_different_shapes_that_maps_make_alike_are_stored_once(make_loader):
    parts = [np.arange(10 * width, dtype=np.float32).reshape(10, width) for width in (40, 60, 40)]
    data = jsd.concatenate(jsd.from_arrays(x).map(lambda row: row[-2:]) for x in parts)
    batches, info = draw(make_loader(data, 6), 5)
    assert_same(batches, np.concatenate([x[:, -2:] for x in parts])[info.index])
    assert jsd.DeviceLoader(data, 6).stats().bytes_held < 1.1 * sum(x.nbytes for x in parts)


def test_windows_of_many_series_are_stored_once_also_when_zipped_or_cut_short():
    series = [jsd.from_arrays(np.full((100, 8), i, np.float32)) for i in range(20)]
    data = jsd.concatenate(jsd.zip(x.windows(32).skip(1), x.windows(33)) for x in series)
    loader = jsd.DeviceLoader(data, 8)
    assert loader.stats().bytes_held < 2.2 * 20 * 100 * 8 * 4
    _, (batch, info) = loader.get_batch(loader.init_state(0), information=True)
    assert_same(batch, data.read(info.index))


@pytest.mark.parametrize(("count", "mapped"), [(1500, False), (300, True)])
def test_joining_in_a_loop_does_not_nest(count, mapped):
    parts = [jsd.from_arrays(np.int32([i])) for i in range(count)]
    parts = [part.map(lambda x: x + 0) for part in parts] if mapped else parts
    data = functools.reduce(lambda joined, part: jsd.concatenate([joined, part]), parts)
    assert data.read([count - 1, 0, 77]).tolist() == [count - 1, 0, 77]


def coded(*labels):
    return jsd.from_table(pd.DataFrame({"k": list(labels)}), ["k"])


def test_labels_are_compared_through_nested_joins_and_maps():
    plain, first, second = jsd.from_arrays({"k": np.int32([0])}), coded("a", "b"), coded("b", "c")

    def doubled(row):
        return {"k": 2 * row["k"]}

    for parts in (
        [jsd.concatenate([plain, first]), second],
        [first.map(doubled), second.map(doubled)],
        [first.map(doubled), second.map(lambda row: {"k": row["k"] + 1})],
        [first.map_host(doubled), second.map_host(doubled)],
    ):
        with pytest.raises(ValueError, match="one code could stand for two labels"):
            jsd.concatenate(parts)


def test_labels_follow_their_field_through_a_map_or_are_dropped():
    pairs = jsd.zip(coded("a", "b"), coded("x", "y"))
    swapped = pairs.map(lambda pair: {"first": pair[1]["k"], "sum": pair[0]["k"] + pair[1]["k"]})
    assert swapped.categories == {"first": ["x", "y"]}
    assert list(pairs.map(lambda pair: pair[::-1]).categories.values()) == [["x", "y"], ["a", "b"]]


def test_recode_takes_labels_that_no_row_has_any_more_and_refuses_odd_arguments():
    data = coded("b", "z", "a")
    with pytest.raises(ValueError, match="the label 'z' in row 1"):
        data.recode({"k": ["b", "a"]})
    kept = data.select([0, 2]).recode({"k": ["b", "a"]})
    assert (kept.read([0, 1])["k"].tolist(), kept.categories) == ([0, 1], {"k": ["b", "a"]})
    loader = jsd.DeviceLoader(kept, 2, order=jsd.Sequential())
    assert loader.get_batch(loader.init_state(0))[1]["k"].tolist() == [0, 1]
    for categories, message in [({"kk": ["a"]}, "fields of codes"), ({"k": ["a", "a"]}, "repeat")]:
        with pytest.raises(ValueError, match=message):
            data.recode(categories)
