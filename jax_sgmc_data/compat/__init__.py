"""The names of `jax_sgmc.data`, as a thin layer over this library's orders and loaders.

`save_state` also takes a chain's id, after `jax.block_until_ready`, and then saves the position
after the last block that the chain fetched. A device chain's state is a pytree of five integers,
which you save with your sampler's state.

A host loader that defines or overrides `get_batches` keeps its state on the host, and so does
`TensorflowDataLoader`. An old state then gets the next block and a warning, or an error with
`verify_calls` or in a full pass. Copies of one state on several devices need `device_count`. `vmap`
does not work, and checkpoints go by id only.
"""

# To read the code, start with `random_reference_data` in `core.py`. `feeds.py` brings a host
# loader's blocks into compiled code, and `chains.py` maps numbered chains onto `HostLoader`s.

from jax_sgmc_data.compat.core import (
    CacheState,
    DataLoader,
    DeviceDataLoader,
    HostDataLoader,
    MiniBatchInformation,
    full_data_mapper,
    full_reference_data,
    random_reference_data,
    tree_dtype_struct,
    tree_index,
)
from jax_sgmc_data.compat.hdf5_loader import HDF5Loader
from jax_sgmc_data.compat.numpy_loader import DeviceNumpyDataLoader, NumpyDataLoader

__all__ = [
    "CacheState",
    "DataLoader",
    "DeviceDataLoader",
    "DeviceNumpyDataLoader",
    "HDF5Loader",
    "HostDataLoader",
    "MiniBatchInformation",
    "NumpyDataLoader",
    "full_data_mapper",
    "full_reference_data",
    "random_reference_data",
    "tree_dtype_struct",
    "tree_index",
]
