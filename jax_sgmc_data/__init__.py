"""Minibatches from inside compiled JAX code. The names in `__all__` are the public interface."""

from jax_sgmc_data.dataset import Dataset, from_arrays, from_npy
from jax_sgmc_data.loaders.device import DeviceLoader
from jax_sgmc_data.loaders.host import HostLoader
from jax_sgmc_data.loaders.state import MiniBatchInformation
from jax_sgmc_data.orders.replacement import Replacement
from jax_sgmc_data.orders.sequential import Sequential
from jax_sgmc_data.orders.shuffle import Shuffle
from jax_sgmc_data.sources.source import Source

__version__ = "0.1.0"

__all__ = [
    "Dataset",
    "DeviceLoader",
    "HostLoader",
    "MiniBatchInformation",
    "Replacement",
    "Sequential",
    "Shuffle",
    "Source",
    "from_arrays",
    "from_npy",
]
