"""Minibatches from inside compiled JAX code. The names in `__all__` are the public interface."""

from jax_sgmc_data import augment, estimators, streams
from jax_sgmc_data import numpyro as numpyro  # Not in __all__: `import *` would hide NumPyro.
from jax_sgmc_data.compat import DeviceNumpyDataLoader, HDF5Loader, NumpyDataLoader
from jax_sgmc_data.constructors import (
    concatenate,
    from_arrays,
    from_hdf5,
    from_huggingface,
    from_images,
    from_indexable,
    from_npy,
    from_parquet,
    from_table,
    from_xarray,
    from_zarr,
    zip,
)
from jax_sgmc_data.dataset import Dataset
from jax_sgmc_data.inference.diagnosis import Diagnosis, diagnose
from jax_sgmc_data.inference.exact.sampling import posterior
from jax_sgmc_data.inference.runs import Run, open_run, run
from jax_sgmc_data.loaders.device import DeviceLoader
from jax_sgmc_data.loaders.host import HostLoader
from jax_sgmc_data.loaders.state import MiniBatchInformation
from jax_sgmc_data.orders.mixture import Mixture
from jax_sgmc_data.orders.order import Order
from jax_sgmc_data.orders.poisson import Poisson
from jax_sgmc_data.orders.stratified import Stratified
from jax_sgmc_data.orders.uniform import BlockShuffle, Replacement, Sequential, Shuffle, Symmetric
from jax_sgmc_data.orders.weighted import Weighted
from jax_sgmc_data.sources.choice import matrix, ragged
from jax_sgmc_data.sources.source import Source
from jax_sgmc_data.standard import load
from jax_sgmc_data.transforms.packs import Pack
from jax_sgmc_data.transforms.segments import Segment

__version__ = "0.2.0"

__all__ = [
    "BlockShuffle",
    "Dataset",
    "DeviceLoader",
    "DeviceNumpyDataLoader",
    "Diagnosis",
    "HDF5Loader",
    "HostLoader",
    "MiniBatchInformation",
    "Mixture",
    "NumpyDataLoader",
    "Order",
    "Pack",
    "Poisson",
    "Replacement",
    "Run",
    "Segment",
    "Sequential",
    "Shuffle",
    "Source",
    "Stratified",
    "Symmetric",
    "Weighted",
    "augment",
    "concatenate",
    "diagnose",
    "estimators",
    "from_arrays",
    "from_hdf5",
    "from_huggingface",
    "from_images",
    "from_indexable",
    "from_npy",
    "from_parquet",
    "from_table",
    "from_xarray",
    "from_zarr",
    "load",
    "matrix",
    "open_run",
    "posterior",
    "ragged",
    "run",
    "streams",
    "zip",
]
