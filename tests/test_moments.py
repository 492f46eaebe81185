"""`Dataset.moments`, against exact rational arithmetic and NumPy's two passes."""

import statistics
import tracemalloc

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jax_sgmc_data as jsd

_rng = np.random.default_rng(0)
NOISE = _rng.normal(size=1000)
STEPS = _rng.integers(0, 10, 1000)
COLUMNS = {
    "bool": NOISE > 1,
    "uint8": (246 + STEPS).astype(np.uint8),
    "int8": (28 * STEPS - 128).astype(np.int8),
    "float16": (60_000 + 1000 * NOISE).astype(np.float16),
    "bfloat16": (1000 + 10 * NOISE).astype(jnp.bfloat16),
    "pressure": (101_325 + 10 * NOISE).astype(np.float32),
    "seconds": 1e9 + 1e-3 * NOISE,
    "nanoseconds": 1_700_000_000_000_000_000 + STEPS,
    "uint64": np.uint64(2**64 - 1) - STEPS.astype(np.uint64),
    "all_of_int64": np.where(NOISE > 0, 2**63 - 1, -(2**63)),
    "huge": 1e200 * (3 + NOISE),
    "tiny": 1e-200 * (3 + NOISE),
    "first_is_an_outlier": np.r_[1e12, NOISE],
    "constant": np.full(1000, 0.1),
    "one_row": np.float32([7.5]),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_any_type_and_offset_gives_the_exact_moments(name):
    values = COLUMNS[name]
    numbers = (values if values.dtype.kind in "iu" else values.astype(float)).tolist()
    mean, std = jsd.from_arrays(values).moments()
    assert (mean.shape, mean.dtype, std.shape, std.dtype) == ((), np.float64) * 2
    assert_allclose(mean, float(statistics.mean(numbers)), rtol=1e-12)
    assert_allclose(std, statistics.pstdev(numbers), rtol=1e-12)


def test_a_trend_across_many_slabs_of_a_shuffled_file(tmp_path):
    x = 1e9 + np.linspace(0, 5, 300_000)[:, None] + np.random.default_rng(1).random((300_000, 2))
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("x", data=x, chunks=(5000, 2))
    mean, std = jsd.from_hdf5(tmp_path / "data.h5").shuffle(0).moments()
    assert_allclose(mean["x"] - 1e9, (x - 1e9).mean(0), atol=2e-7)
    assert_allclose(std["x"], (x - 1e9).std(0), rtol=1e-11)


def test_results_are_shaped_like_a_row_after_views_and_maps():
    x = np.random.default_rng(1).integers(0, 256, (50, 2, 3), np.uint8)
    data = jsd.from_arrays(x).skip(10).map_host(np.transpose)
    mean, std = data.map(lambda x: {"a": (x / 2, x[0] > 9), "none": x[:0]}).moments()
    rows = x[10:].transpose(0, 2, 1)
    assert_allclose(mean["a"][0], rows.mean(0) / 2)
    assert_allclose(std["a"][0], rows.std(0) / 2)
    assert_allclose(mean["a"][1], (rows[:, 0] > 9).mean(0))
    assert mean["none"].shape == std["none"].shape == (0, 2)


def test_a_complex_field_has_a_complex_mean_and_a_real_deviation():
    z = (1e4j + NOISE + 2j * NOISE[::-1]).astype(np.complex64)
    mean, std = jsd.from_arrays(z).moments()
    assert (mean.dtype, std.dtype) == (np.complex128, np.float64)
    assert_allclose([mean, std], [z.astype(complex).mean(), z.astype(complex).std()], rtol=1e-12)


def test_nan_and_infinity_spoil_only_their_own_entry():
    x = np.array([[np.inf, 1, np.nan, np.inf, 1], [1, -np.inf, 1, -np.inf, 3]])
    mean, std = jsd.from_arrays(x).moments()
    assert_array_equal(mean, [np.inf, -np.inf, np.nan, np.nan, 2])
    assert_allclose(std, [np.nan] * 4 + [1])


def test_it_reads_each_row_once_and_holds_few():
    class Stripes:
        spec = jax.ShapeDtypeStruct((1000,), np.uint8)
        reads = np.zeros(100_000, int)

        def __len__(self):
            return 100_000

        def read(self, indices):
            np.add.at(self.reads, indices, 1)
            return np.repeat((indices % 2).astype(np.uint8)[:, None], 1000, axis=1)

    data = jsd.Dataset(Stripes())
    Stripes.reads[:] = 0
    tracemalloc.start()
    try:
        mean, std = data.moments()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_allclose([mean, std], 0.5)
    assert_array_equal(Stripes.reads, 1)
    assert peak < 60e6  # The rows are 100 MB, and 800 MB as float64.


def test_the_padding_of_segments_is_left_out():
    groups = jsd.from_arrays(np.array([1, 3, 5])).group_by([0, 0, 1], pad_to=3)
    mean, std = groups.moments()
    assert_array_equal([mean.rows, std.rows], [[3, 3, np.nan], [2, 0, np.nan]])


@pytest.mark.parametrize("steps", [lambda x: x, lambda x: x.map(dict), lambda x: x.cache()])
def test_missing_values_are_left_out(steps):
    frame = pd.DataFrame({"a": [70, None, None, 20], "b": [None, 1, 2, 6]})
    fields = {"a": "a", "both": jsd.matrix("a", "b")}
    mean, std = steps(jsd.from_table(frame, fields, missing="mask")).moments()
    assert_allclose([mean["a"], std["a"], mean["a_mask"]], [45, 25, 0.5])
    assert_allclose([mean["both"], std["both"]], [[45, 3], [25, np.std([1, 2, 6])]])


def test_masks_agree_with_numpy_over_many_pieces():
    rng = np.random.default_rng(0)
    values, mask = rng.normal(1e9, 1, (400_000, 2, 3)), rng.random((400_000, 2)) < 0.5
    mask[:300_000, 1] = False
    values[~mask] = np.nan
    mean, std = jsd.from_arrays({"x": values, "x_mask": mask}).moments()
    assert_allclose(mean["x"] - 1e9, np.nanmean(values - 1e9, 0), atol=1e-6)
    assert_allclose(std["x"], np.nanstd(values - 1e9, 0))


@pytest.mark.parametrize("method", ["map", "map_host"])
def test_fills_that_a_map_has_parted_from_their_mask_are_refused(method):
    data = jsd.from_table(pd.DataFrame({"a": [70, None, None, 20]}), missing="mask")
    with pytest.raises(ValueError, match="parted some missing values from their mask"):
        getattr(data, method)(lambda row: row["a"]).moments()
    assert getattr(data, method)(lambda row: row["a"] * row["a_mask"]).moments()[0] == 22.5


def test_no_rows_and_random_maps_are_refused():
    data = jsd.from_arrays(NOISE)
    with pytest.raises(ValueError, match="0 rows"):
        data.take(0).moments()
    with pytest.raises(ValueError, match="moments cannot use a dataset with a random map"):
        data.random_map(lambda key, x: x + jax.random.normal(key)).moments()
