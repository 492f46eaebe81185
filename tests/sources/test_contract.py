"""The source contract, for the sources that need no extra."""

import h5py
import jax
import numpy as np

import jax_sgmc_data as jsd
from jax_sgmc_data.sources.chunked import Chunked
from tests.sources.contract import ROWS, TABLE, LoaderContract, SourceContract, X, Y


class TestArrays(LoaderContract):
    def make(self, folder):
        return jsd.from_arrays(TABLE)


class TestIndexable(LoaderContract):
    def make(self, folder):
        return jsd.from_indexable([{"x": x, "y": y} for x, y in zip(X, Y, strict=True)])


class TestNpz(SourceContract):
    def make(self, folder):
        np.savez(folder / "data.npz", **TABLE)
        return jsd.from_npy(folder / "data.npz")


class TestCache(SourceContract):
    def make(self, folder):
        return jsd.from_arrays(TABLE).cache(folder)


class TestContiguousHDF5(SourceContract):
    def make(self, folder):
        with h5py.File(folder / "data.h5", "w") as file:
            file.update(TABLE)
        return jsd.from_hdf5(folder / "data.h5")


class TestCompressedHDF5Files(LoaderContract):
    def make(self, folder):
        for number, rows in enumerate([slice(25), slice(25, ROWS)]):
            with h5py.File(folder / f"{number}.h5", "w") as file:
                file.create_dataset("x", data=X[rows], chunks=(7, 2), compression="gzip")
                file.create_dataset("y", data=Y[rows], chunks=(10,), compression="lzf")
        return jsd.from_hdf5(folder / "*.h5")


class Uneven(Chunked):
    def __init__(self):
        spec = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), TABLE)
        super().__init__("uneven", spec, [0, 1, 20, 20, 27, ROWS])

    def decode(self, chunk):
        return {name: x[self.starts[chunk] : self.starts[chunk + 1]] for name, x in TABLE.items()}


class TestUnevenChunks(SourceContract):
    def make(self, folder):
        return jsd.Dataset(Uneven())
