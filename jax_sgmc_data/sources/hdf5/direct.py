"""Readers of uncompressed datasets, which fetch just the rows asked for."""

import math

import numpy as np

from jax_sgmc_data.sources.arrays import take_rows
from jax_sgmc_data.sources.files import File
from jax_sgmc_data.sources.hdf5.layout import Layout


class MappedReader:
    """A contiguous dataset, through a memory map."""

    def __init__(self, file: File, layout: Layout, offset: int) -> None:
        self._file, self._layout, self._offset = file, layout, offset

    def take(self, indices: np.ndarray) -> np.ndarray:
        array = self._file.mapped(self._offset, self._layout.shape, self._layout.dtype)
        return take_rows(np.moveaxis(array, self._layout.axis, 0), indices)


class PositionedReader(MappedReader):
    """A contiguous dataset with rows along axis 0, through one system call for each run of rows."""

    def take(self, indices: np.ndarray) -> np.ndarray:
        size = self._layout.row_bytes
        rows, places = np.unique(indices, return_inverse=True)
        firsts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        offsets, sizes = (
            self._offset + rows[firsts] * size,
            np.diff(firsts, append=len(rows)) * size,
        )
        data = b"".join(self._file.read_each(offsets.tolist(), sizes.tolist()))
        shape = (len(rows), *self._layout.row_shape)
        return take_rows(np.ndarray(shape, self._layout.dtype, data), places)


class MappedChunkReader:
    """Unfiltered chunks, all written, with rows along axis 0, through a memory map."""

    def __init__(self, file: File, layout: Layout, offsets: np.ndarray) -> None:
        self._file, self._layout = file, layout
        self._offsets = np.ascontiguousarray(offsets).reshape(len(offsets), -1)

    def take(self, indices: np.ndarray) -> np.ndarray:
        layout = self._layout
        grid, piece = layout.grid[1:], layout.chunks[1:]
        size = math.prod(piece) * layout.dtype.itemsize
        band, within = np.divmod(indices, layout.chunks[0])
        offsets = self._offsets.take(band, axis=0)
        offsets += (within * size)[:, None]
        # Item i of this view is the `size` bytes from byte i on: a row's piece of one chunk.
        shape, item = (self._file.size - size + 1,), np.dtype((np.void, size))
        pieces = self._file.mapped(0, shape, item, strides=(1,))[offsets.ravel()]
        rows = pieces.view(layout.dtype).reshape(len(indices), *grid, *piece)
        paired = [axis for i in range(1, len(grid) + 1) for axis in (i, i + len(grid))]
        rows = rows.transpose(0, *paired).reshape(
            len(indices), *np.multiply(grid, piece).astype(int)
        )
        return rows[(slice(None), *map(slice, layout.row_shape))]
