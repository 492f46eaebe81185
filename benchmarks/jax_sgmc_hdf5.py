"""jax-sgmc's `HDF5Loader` on a file of `benchmarks.hdf5`. It needs jax 0.4.30, so it runs apart."""

import sys
import time

import jax
import numpy as np
from jax_sgmc.data.hdf5_loader import HDF5Loader

BATCH = 256


def seconds_a_row(loader: HDF5Loader, cache_size: int) -> float:
    """Only the reading of shuffled blocks, with no gradient step."""
    chain = loader.register_random_pipeline(cache_size, BATCH, shuffle=True)
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        jax.block_until_ready(loader.get_batches(chain))
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds[1:])) / cache_size / BATCH


if __name__ == "__main__":
    loader = HDF5Loader(sys.argv[1], "/", {"x": np.zeros(54, "f4"), "y": np.zeros((), "f4")})
    best = min(seconds_a_row(loader, cache_size) for cache_size in (1, 8, 32))
    print(f"\njax-sgmc's HDF5Loader, contiguous, jax {jax.__version__}: {best * 1e6:.1f} us a row")
