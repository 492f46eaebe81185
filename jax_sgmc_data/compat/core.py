"""The names of `jax_sgmc.data.core`."""

from jax_sgmc_data.compat.abstract import DataLoader, DeviceDataLoader, HostDataLoader
from jax_sgmc_data.compat.cache import CacheState, tree_dtype_struct, tree_index
from jax_sgmc_data.compat.reference_data import (
    full_data_mapper,
    full_reference_data,
    random_reference_data,
)
from jax_sgmc_data.loaders.state import MiniBatchInformation

__all__ = [
    "CacheState",
    "DataLoader",
    "DeviceDataLoader",
    "HostDataLoader",
    "MiniBatchInformation",
    "full_data_mapper",
    "full_reference_data",
    "random_reference_data",
    "tree_dtype_struct",
    "tree_index",
]
