"""`from_indexable` on the objects of PyTorch, Grain, Zarr and Hugging Face."""

import datasets
import grain
import numpy as np
import pytest
import torch
import zarr

import jax_sgmc_data as jsd

X = np.arange(60, dtype=np.float32).reshape(20, 3)


def stored(values, **options):
    return zarr.create_array(zarr.storage.MemoryStore(), data=values, **options)


def transformed():
    halves = datasets.Dataset.from_dict({"x": X / 2})
    return halves.with_transform(lambda rows: {"x": 2 * np.array(rows["x"])})


@pytest.mark.parametrize(
    ("make", "field"),
    [
        (lambda: torch.utils.data.TensorDataset(torch.arange(20), torch.tensor(X)), lambda b: b[1]),
        (lambda: torch.utils.data.Subset(torch.tensor(X).flip(0), range(19, -1, -1)), lambda b: b),
        (lambda: grain.sources.RangeDataSource(0, 60, 3), lambda b: b[:, None] + np.arange(3)),
        (lambda: grain.MapDataset.range(20).map(lambda i: {"x": X[i]}), lambda b: b["x"]),
        (lambda: stored(X, chunks=(6, 2)), lambda b: b),
        (transformed, lambda b: b["x"]),
    ],
    ids=["TensorDataset", "Subset", "Grain source", "MapDataset", "Zarr", "transform"],
)
def test_a_shuffled_epoch_holds_each_row_once(make_loader, make, field):
    loader = make_loader(jsd.from_indexable(make()), 5)
    seen = []
    for batch, info in loader.iterate(0, information=True):
        np.testing.assert_array_equal(field(batch), X[info.index])
        seen += info.index.tolist()
    assert sorted(seen) == list(range(20))


def test_zarr_fetches_each_chunk_once_for_many_rows():
    class Counting(zarr.storage.WrapperStore):
        async def get(self, key, *args, **options):
            keys.append(key)
            return await super().get(key, *args, **options)

    keys = []
    array = zarr.create_array(Counting(zarr.storage.MemoryStore()), data=X, chunks=(5, 3))
    data = jsd.from_indexable(array)
    keys.clear()
    rows = [19, 0, 19, 3, 1, 17]
    np.testing.assert_array_equal(data.read(rows), X[rows])
    assert sorted(keys) == ["c/0/0", "c/3/0"]
    assert data.chunk_rows == 5
    assert data.read([]).shape == (0, 3)


def test_big_endian_zarr_is_read_in_native_order():
    rows = jsd.from_indexable(stored(X.astype(">f8"), zarr_format=2)).read([2])
    assert rows.dtype == np.float64
    assert rows.tolist() == [[6, 7, 8]]


@pytest.mark.parametrize(
    ("values", "kind"), [(np.array(["a"], "T"), "strings"), (np.array(1.0), "a scalar")]
)
def test_zarr_without_rows_of_numbers_is_refused(values, kind):
    with pytest.raises(ValueError, match=f"holds {kind}"):
        jsd.from_indexable(stored(values))
