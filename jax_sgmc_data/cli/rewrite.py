"""Writes a table as contiguous HDF5 datasets, with the rows on axis 0."""

import copy
import sys
from typing import IO

import h5py
import numpy as np

from jax_sgmc_data.cli.attributes import copy_attributes
from jax_sgmc_data.cli.signals import stop_if_signalled
from jax_sgmc_data.cli.survey import Survey
from jax_sgmc_data.sources.arrays import CACHE_LINE
from jax_sgmc_data.sources.fields import row_bytes
from jax_sgmc_data.sources.sweep import sweep

# A chunk may span every row of a few columns. Then it is decoded again for each piece this large.
_PIECE_BYTES = 2**27
# What sorting a row into its chunk takes beside its values.
_INDEX_BYTES = 64


def rewrite(found: Survey, file: IO[bytes]) -> dict[str, str]:
    """Fills the new `file`, and returns the attributes that it lacks, with the reasons.

    HDF5 only lays it out. The rows are written as plain bytes, since h5py cannot be relied on to
    close a file after a full disk or an interrupt.
    """
    # A limit on the size of files has to show here, for the same reason.
    file.truncate(len(found.loadable()) * row_bytes(found.loadable().spec))
    # The oldest format has no room for large attributes.
    options = {"libver": ("v108", "latest"), "alignment_interval": CACHE_LINE}
    with h5py.File(file.name, "w", **options) as target:
        offsets = _reserve(found, target)
        left_out = {} if found.group is None else copy_attributes(found, target)
    _write_rows(found, file, offsets)
    return left_out


def _reserve(found: Survey, target: h5py.File) -> dict[str, int | None]:
    """Makes an unfilled dataset for each field, and returns where each starts."""
    if found.group is not None:
        target.require_group(found.group or "/")
    offsets = {}
    for field in found.fields:
        settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        dtype = field.spec.dtype
        dataset = target.create_dataset(
            field.path,
            (len(found.loadable()), *field.spec.shape),
            h5py.enum_dtype(field.labels, dtype) if field.labels else dtype,
            dcpl=settings,
            fill_time="never",
        )
        offsets[field.name] = dataset.id.get_offset()
    return offsets


def _write_rows(found: Survey, file: IO[bytes], offsets: dict[str, int | None]) -> None:
    from tqdm import tqdm

    table = copy.copy(found.loadable())
    most_rows = max(1, _PIECE_BYTES // (row_bytes(table.spec) + _INDEX_BYTES))
    table.chunk_rows = table.chunk_rows and min(table.chunk_rows, most_rows)
    pause = 0.1 if sys.stderr.isatty() else 10  # A log file needs few lines.
    with tqdm(total=len(table), unit="row", unit_scale=True, mininterval=pause) as bar:
        for indices, rows in sweep(table, table.spec):
            stop_if_signalled()
            for name, offset in offsets.items():
                if offset is not None:  # Rows of no values have no place in the file.
                    file.seek(offset + int(indices[0]) * row_bytes(table.spec[name]))
                    file.write(np.ascontiguousarray(rows[name]).reshape(-1).view(np.uint8).data)
            bar.update(len(indices))
            rows.clear()
