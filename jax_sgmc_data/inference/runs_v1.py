"""How a run of version 1 knows its data: by a few numbers for each column of some batches.

It serves until such a run has written a checkpoint with a recipe. docs/formats.md describes them.
"""

import math

import jax
import numpy as np

from jax_sgmc_data.inference.stored_trees import Outline, leaves_of, plain
from jax_sgmc_data.loaders.loader import Loader
from jax_sgmc_data.loaders.placement import to_host

Summary = list[list[float]]
"""Five lists, each with a number for each column of a field."""

# Enough rows to hold some of a rare label, within what is quick to read.
_ROWS, _MOST_BYTES, _MOST_BATCHES = 1024, 2**20, 64
_MOST_COLUMNS = 4096
_TOLERANCE = 1e-4


def other_data(loader: Loader, batch: Outline, stored: list[Summary]) -> str | None:
    """How the loader's data differs from that of a run, in words, if it does."""
    for field, then, now in zip(leaves_of(batch), stored, _summarize(loader), strict=True):
        if not _agree(then, now):
            where = f" in field {field.name!r}" if field.name else ""
            return f"another dataset (its rows or its maps gave other values{where})"
    return None


def _summarize(loader: Loader) -> list[Summary]:
    """A summary of each field over the first batches of seed 0."""
    state = loader.init_state(0)
    batches: list[list[np.ndarray]] = []
    while not batches or len(batches) < _batch_count(batches[0], loader.batch_size):
        state, (batch, _) = loader.get_batch(state, information=True, count=1)
        batches.append([to_host(field)[0] for field in jax.tree.leaves(plain(batch))])
    fields = map(np.concatenate, zip(*batches, strict=True))
    return list(map(_summary_of, fields))


def _batch_count(batch: list[np.ndarray], batch_size: int) -> int:
    """How many batches a summary covers, given the fields of one."""
    size = sum(field.nbytes for field in batch)
    return max(1, min(math.ceil(_ROWS / batch_size), _MOST_BYTES // max(1, size), _MOST_BATCHES))


def _summary_of(field: np.ndarray) -> Summary:
    """Five numbers for each place on the last axis of a row. Axis 0 of `field` counts rows."""
    if not field.size:
        return []
    values = field.reshape(-1, field.shape[-1] if field.ndim > 1 else 1)[:, :_MOST_COLUMNS]
    if np.iscomplexobj(values):
        values = np.hstack([values.real, values.imag])
    values = values.astype(np.float64)
    is_finite = np.isfinite(values)
    values[~is_finite] = 0  # JSON has no other numbers.
    shares = values / len(values)  # Their sums cannot overflow.
    ramp = np.linspace(-1, 1, len(values))[:, None]  # It tells which rows hold the values.
    means = [each.sum(axis=0) for each in (abs(shares), shares, ramp * shares)]
    return np.stack([*means, values[0], (~is_finite).sum(axis=0)]).tolist()


def _agree(first: Summary, second: Summary) -> bool:
    """Whether two summaries differ only by rounding, each column on its own scale."""
    if np.shape(first) != np.shape(second):
        return False
    if not first:
        return True
    magnitude = np.array(first[0])
    is_close = np.allclose(first[:-1], second[:-1], _TOLERANCE, _TOLERANCE * magnitude)
    return is_close and first[-1] == second[-1]
