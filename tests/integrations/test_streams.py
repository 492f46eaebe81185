"""Streams over real tf.data datasets and PyTorch iterables, and `TensorflowDataLoader`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch

from jax_sgmc_data import compat
from jax_sgmc_data.compat.tensorflow_loader import TensorflowDataLoader
from jax_sgmc_data.streams import StreamLoader, collate, from_iterable
from tests.streams.work import with_pid
from tests.support import draw


class Ragged(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"x": torch.arange(n), "n": torch.tensor(n)} for n in (2, 1, 3))


def test_pytorch_iterable_is_padded_as_pytorch_would():
    (batch,) = from_iterable(Ragged()).batch(3, pad=True, pad_value=-1)
    expected = torch.nn.utils.rnn.pad_sequence([item["x"] for item in Ragged()], True, -1)
    assert (batch["x"].tolist(), batch["n"].tolist()) == (expected.tolist(), [2, 1, 3])
    assert collate(list(Ragged()), pad=True, pad_value=-1)["x"].tolist() == expected.tolist()


def test_pytorch_loader_and_transfer():
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.arange(4)), 2)
    stream = from_iterable(loader).map(lambda batch: batch[0]).prefetch(to_device=torch.from_numpy)
    assert torch.equal(torch.cat(list(stream)), torch.arange(4))


@pytest.mark.parametrize(
    ("dtype", "name"), [(torch.float32, "float32"), (torch.bfloat16, "bfloat16")]
)
def test_pytorch_tensor_is_not_copied(dtype, name):
    tensor = torch.tensor([1.5, 2], dtype=dtype, requires_grad=True)
    (array,) = from_iterable([tensor])
    assert (array.tolist(), array.dtype.name) == ([1.5, 2], name)
    assert array.ctypes.data == tensor.data_ptr()


@pytest.mark.parametrize("dtype", [tf.float32, tf.int64, tf.bfloat16])
def test_tensorflow_tensor_keeps_its_type_and_is_not_copied(dtype):
    tensor = tf.cast(tf.range(1000) % 7, dtype)
    a, b = from_iterable([tensor, tensor])
    np.testing.assert_array_equal(a, tensor.numpy(), strict=True)
    assert np.shares_memory(a, b) or dtype == tf.bfloat16  # Which NumPy's protocols do not know.


def named(count=10):
    rows = {"x": np.arange(2 * count, dtype=np.float32).reshape(count, 2), "y": np.arange(count)}
    return tf.data.Dataset.from_tensor_slices(rows | {"id": [f"row {i}" for i in range(count)]})


def test_tf_data_goes_to_workers_a_cache_and_compiled_code():
    stream = from_iterable(named())
    assert [item["id"] for item, _ in stream.map(with_pid).workers(2)][8:] == [b"row 8", b"row 9"]
    numbers = stream.map(lambda item: item["y"])
    assert numbers.cache().read([9, 0]).tolist() == [9, 0]
    batches, info = draw(StreamLoader(numbers, 4, cached_batches=1), 4)
    assert batches[info.mask].tolist() == list(range(10))


def test_tf_data_goes_on_after_its_errors():
    pipeline = tf.data.Dataset.from_tensor_slices(["1", "x", "3"]).map(tf.strings.to_number)
    assert list(from_iterable(pipeline).skip_errors(tf.errors.InvalidArgumentError)) == [1, 3]


def drawn(loader, steps):
    init_fn, batch_fn, _ = compat.random_reference_data(loader, 2, 5)
    return jax.lax.scan(lambda s, _: batch_fn(s, information=True), init_fn(), length=steps)[1]


def test_loader_repeats_the_pipeline_without_the_excluded_keys():
    batches, info = drawn(TensorflowDataLoader(named(), shuffle_cache=1, exclude_keys=["id"]), 7)
    assert batches.keys() == {"x", "y"}
    assert batches["y"].ravel().tolist() == [i % 10 for i in range(35)]
    assert jnp.array_equal(batches["x"][..., 0], 2 * batches["y"])
    assert info.mask.all()
    assert info.observation_count.tolist() == [10] * 7


def test_loader_shuffles_by_tensorflows_seed_and_counts_a_filtered_pipeline():
    def numbers(seed):
        tf.random.set_seed(seed)
        loader = TensorflowDataLoader(tf.data.Dataset.range(40).filter(lambda x: x % 2 == 0))
        assert loader.static_information == {"observation_count": 20}
        return drawn(loader, 40)[0].ravel().tolist()

    assert numbers(0) == numbers(0) != numbers(1)
    assert set(numbers(0)) == set(range(0, 40, 2))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: TensorflowDataLoader(named()), ValueError, "'id'.*exclude_keys"),
        (lambda: TensorflowDataLoader(named(), exclude_keys=["z"]), KeyError, "'z'"),
        (lambda: TensorflowDataLoader(named(), 4), AssertionError, "mb_size"),
        (lambda: TensorflowDataLoader([1, 2]), TypeError, "tf.data.Dataset"),
        (lambda: TensorflowDataLoader(tf.data.Dataset.range(3).repeat()), ValueError, "never ends"),
        (lambda: TensorflowDataLoader(tf.data.Dataset.range(3).batch(2)), ValueError, "fixed"),
    ],
)
def test_loader_refuses(make, error, message):
    with pytest.raises(error, match=message):
        make()
