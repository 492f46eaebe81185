"""A Zarr array as a column."""

import itertools
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.fields import native, row_bytes, unsupported
from jax_sgmc_data.sources.chunked import Chunked
from jax_sgmc_data.sources.chunked_column import ChunkedColumn
from jax_sgmc_data.sources.columns import Column
from jax_sgmc_data.sources.remote import WAITING_THREADS
from jax_sgmc_data.sources.zarr.stores import Location, Region, locate
from jax_sgmc_data.workers.threads import usable_cores

# A thread mostly waits, for the store or for the threads of the library that decodes. So there are
# more of them than cores, as long as the chunks that they hold stay small.
_BYTES_IN_TRANSIT = 2**23

UNEVEN_CHUNKS = "has chunks of several sizes, which cannot be read here. Save it with regular ones"


class ZarrChunks(Chunked):
    """An array's rows along `axis`.

    Zarr may also cut an array across its rows. A chunk, to `Chunked`, is then all the Zarr chunks
    that hold one range of rows, and each of those is called a piece of it.
    """

    def __init__(self, location: Location, array: Any, axis: int) -> None:
        self._stored = location.stored(array)
        self._axis = axis = axis % array.ndim
        self._piece_shape = array.chunks[:axis] + array.chunks[axis + 1 :]
        length, step = array.shape[axis], array.chunks[axis]
        row_shape = array.shape[:axis] + array.shape[axis + 1 :]
        spec = jax.ShapeDtypeStruct(row_shape, native(array.dtype))
        starts = np.append(np.arange(0, length, max(1, step)), length)
        super().__init__(self._stored.name, spec, starts)
        self._largest = max(1, (self.chunk_rows or 0) * row_bytes(spec))
        # A disk leaves little to wait for, and each thread's heap keeps several chunks' worth.
        waiting = 2 * usable_cores() if location.is_on_disk else WAITING_THREADS
        self.threads = max(usable_cores(), min(waiting, _BYTES_IN_TRANSIT // self._largest))

    def decode(self, chunk: int) -> np.ndarray:
        values = self._read(chunk, tuple(slice(0, length) for length in self.spec.shape))
        # A copy, since keeping TensorStore's own buffers grows the heap to twice the memory limit.
        return np.array(values, self.spec.dtype, order="C")

    def decode_rows(self, chunk: int, rows: np.ndarray, target: list[np.ndarray]) -> None:
        steps = self.spec.shape if self._largest <= _BYTES_IN_TRANSIT else self._piece_shape
        cuts = [
            [slice(start, min(start + step, length)) for start in range(0, length, max(1, step))]
            for length, step in zip(self.spec.shape, steps, strict=True)
        ]
        for piece in itertools.product(*cuts):
            target[0][:, *piece] = self._read(chunk, piece).take(rows, 0, mode="clip")

    def witness(self) -> Any:
        return self._stored.witness()

    def close(self) -> None:
        self._stored.close()

    def _read(self, chunk: int, piece: Region) -> np.ndarray:
        axis, rows = self._axis, slice(*self.starts[chunk : chunk + 2].tolist())
        return np.moveaxis(self._stored.read((*piece[:axis], rows, *piece[axis:])), axis, 0)


def why_unreadable(array: Any) -> str | None:
    """What keeps an array from being read, as the rest of a sentence about it."""
    try:
        _ = array.chunks, array.shards
    except (NotImplementedError, AttributeError):
        return UNEVEN_CHUNKS
    return None


def zarr_column(name: str, array: Any) -> Column:
    """The rows of a `zarr.Array`, left in its store."""
    if kind := unsupported(array.dtype) or ("a scalar" * (not array.shape)):
        raise ValueError(
            f"{name} holds {kind}, but a field needs numbers for each row. Leave it out. Text "
            "comes as codes if you name it in from_zarr's fields."
        )
    if reason := why_unreadable(array):
        raise ValueError(f"{name} {reason}.")
    location = locate(array)
    if location.is_on_disk and (array := location.node(array.path)) is None:
        raise FileNotFoundError(f"{name} is no longer in {location.name}.")
    return ChunkedColumn(ZarrChunks(location, array, 0))
