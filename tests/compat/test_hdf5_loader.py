import dataclasses
import io
import types
from typing import Any, NamedTuple

import h5py
import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jax_sgmc_data import compat
from jax_sgmc_data.compat.hdf5_loader import HDF5Loader
from tests.compat.scripts import blocks, run


class Layer(NamedTuple):
    weight: Any
    bias: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Custom:
    b: Any
    a: Any


def leaf(value, *shape):
    return np.full(shape, value, np.float32)


SAMPLES = {
    "array": leaf(1, 2),
    "nested": {"w": [leaf(1, 2), (leaf(2), np.int32(3))], "none": None, "b": leaf(4, 1, 3)},
    "unsorted fields": {"layer": Layer(leaf(1, 2, 2), leaf(2, 2))},
    "long list": [leaf(i) for i in range(12)],
    "custom node": {"model": Custom(leaf(1, 3), [leaf(2), leaf(3)])},
}


@pytest.mark.parametrize("name", SAMPLES)
def test_reads_what_the_collector_wrote_as_jax_sgmc_does(original_hdf5, tmp_path, name):
    sample, path = SAMPLES[name], tmp_path / "samples.h5"
    samples = jax.tree.map(lambda x: np.stack([x + 100 * i for i in range(5)]), sample)
    with h5py.File(path, "w") as file:
        collector = original_hdf5.HDF5Collector(file)
        saved = {"variables": sample, "likelihood": leaf(0)}
        chain = collector.register_chain(saved, {}, types.SimpleNamespace(samples_collected=5))
        for i in range(5):
            values = saved | {"variables": compat.tree_index(samples, i)}
            collector.save(chain, jax.tree.leaves(values))

    theirs, ours = (make(path, sample=sample) for make in (original_hdf5.HDF5Loader, HDF5Loader))
    assert (ours._format, ours.static_information) == (theirs._format, theirs.static_information)
    found, expected = (x.get_batches(x.register_ordered_pipeline(3, 2)) for x in (ours, theirs))
    jax.tree.map(lambda x, y: assert_array_equal(x, y, strict=True), found, expected)
    mapper_fn, _ = compat.full_data_mapper(ours, 2, 2)
    jax.tree.map(assert_array_equal, mapper_fn(lambda batch, c: (batch, c), None)[0], samples)
    ours.close()
    theirs.close()


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "samples.h5", "w") as file:
        file.create_dataset("chain~1/variables/x", data=np.arange(10), compression="gzip")
        file["chain~1/variables/w/list_element_0"] = np.ones((10, 2), np.float32)
    return tmp_path / "samples.h5"


@pytest.mark.parametrize("opened", [str, h5py.File, lambda path: io.BytesIO(path.read_bytes())])
def test_without_a_sample_batches_are_dicts_of_the_stored_names(path, opened):
    loader = HDF5Loader(opened(path), "chain~1/variables")
    batches, _ = loader.get_batches(loader.register_ordered_pipeline(1, 2))
    expected = {"w": {"list_element_0": [[[1, 1], [1, 1]]]}, "x": [[0, 1]]}
    assert jax.tree.map(lambda x: x.tolist(), batches) == expected
    loader.close()


def test_compiled_chain_resumes_in_another_loader(path):
    def start():
        loader = HDF5Loader(path, "/chain~1/variables/", {"x": leaf(0)})
        init_fn, batch_fn, _ = compat.random_reference_data(loader, 3, 3)
        return loader, batch_fn, init_fn(shuffle=True)

    loader, batch_fn, state = start()
    saved = loader.save_state(run(batch_fn, state, 4)[0])
    loader.close()
    loader, batch_fn, state = start()
    x, _ = run(batch_fn, loader.load_state(state, saved), 5)[1]
    loader.close()
    in_memory = compat.NumpyDataLoader(x=np.arange(10))
    chain = in_memory.register_random_pipeline(9, 3, shuffle=True)
    assert_array_equal(x, blocks(in_memory, chain, 1)[0][4:])


def test_close_lets_go_of_the_file(path):
    file = h5py.File(path)
    loader = HDF5Loader(file, "chain~1")
    loader.get_batches(loader.register_random_pipeline(1, 2))
    loader.close()
    assert not file
    h5py.File(path, "w").close()


def test_missing_names_say_what_is_there_and_leave_no_file_open(path):
    with pytest.raises(KeyError, match=r"no /chain~0/variables/; / holds \['chain~1'\]") as first:
        HDF5Loader(path)
    with pytest.raises(KeyError, match=r"variables/y; /chain~1/variables holds \['w', 'x'\]"):
        HDF5Loader(path, "/chain~1/variables", {"y": leaf(0)})
    assert first.traceback  # It keeps the loader alive.
    h5py.File(path, "w").close()
    with pytest.raises(FileNotFoundError):
        HDF5Loader(path.with_name("other.h5"))
