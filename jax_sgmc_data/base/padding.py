"""Rows of different lengths, brought to one length with a mask."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def length_mask(lengths: np.ndarray, sizes: int | Sequence[int], left: bool = False) -> np.ndarray:
    """For each row, which places hold one of its values when it is padded to `sizes`.

    `lengths` has one entry a row or, for several sizes, one for each row and axis.
    """
    sizes = np.atleast_1d(sizes).tolist()
    mask = np.ones(len(lengths), bool)
    for axis, (size, own) in enumerate(zip(sizes, np.atleast_2d(lengths.T), strict=True)):
        places = np.arange(size)[::-1] if left else np.arange(size)
        mask = mask[..., None] & (places < own.reshape(-1, *[1] * (axis + 1)))
    return mask


def slots_and_positions(
    counts: np.ndarray, size: int, skipped: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """For packs of `size` entries: the slot of each entry's row, and its place in that row.

    `counts` has the entries in each slot of each pack, and `skipped` the place at which each pack's
    first row goes on. Padding has the slot past the last, and the place 0.

    >>> [x.tolist() for x in slots_and_positions(np.array([[2, 1]]), 4)]
    [[[0, 0, 1, 2]], [[0, 1, 0, 0]]]
    """
    packs, slots = counts.shape
    counts = np.hstack([counts, size - counts.sum(axis=1, keepdims=True)])
    numbers = np.tile(np.arange(slots + 1, dtype=np.int32), packs)
    slot = np.repeat(numbers, counts.ravel()).reshape(packs, size)
    starts = np.cumsum(counts, axis=1) - counts
    starts[:, 0] -= 0 if skipped is None else skipped
    position = np.repeat(starts.astype(np.int32), counts.ravel()).reshape(packs, size)
    np.subtract(np.arange(size, dtype=np.int32), position, out=position)
    position *= slot < slots
    return slot, position


def check_lengths(name: str, lengths: np.ndarray, length: int, indices: np.ndarray) -> None:
    """Refuses a row that is longer than `length`. `indices` are the numbers of the rows."""
    if lengths.max(initial=0) > length:
        longest = lengths.argmax()
        raise ValueError(
            f"{name} has length {lengths[longest]} in row {indices[longest]}, but pad_to is "
            f"{length}. Raise pad_to, or pass truncate=True to cut such rows short."
        )


def pad(
    values: np.ndarray,
    lengths: np.ndarray,
    sizes: int | Sequence[int],
    fill: Any = 0,
    left: bool = False,
) -> np.ndarray:
    """Rows that lie end to end in `values`, each filled up to `sizes` or cut short at its end.

    The axes that `sizes` stands for are flattened into the first axis of `values`.

    >>> pad(np.array([1, 0, 3]), np.array([2, 1]), 3).tolist()
    [[1, 0, 0], [3, 0, 0]]
    """
    if (lengths > sizes).any():
        values = values[_kept(lengths.reshape(len(lengths), -1), np.atleast_1d(sizes))]
    mask = length_mask(lengths, sizes, left)
    padded = np.full((*mask.shape, *values.shape[1:]), 0 if is_edge(fill) else fill, values.dtype)
    padded[mask] = values
    if is_edge(fill):
        return _edges_repeated(padded, np.minimum(lengths, sizes).reshape(len(lengths), -1), left)
    return padded


def is_edge(fill: Any) -> bool:
    """Whether padding is to repeat each row's nearest value."""
    return isinstance(fill, str) and fill == "edge"


def _edges_repeated(padded: np.ndarray, lengths: np.ndarray, left: bool) -> np.ndarray:
    if not lengths.all():
        raise ValueError("an empty row has no edge to repeat. Pass a number as pad_value.")
    places = list(np.ix_(*map(np.arange, padded.shape[: 1 + lengths.shape[1]])))
    rows = places.pop(0)
    for axis, own in enumerate(lengths.T):
        size, own = padded.shape[axis + 1], own[rows]
        places[axis] = places[axis].clip(*((size - own, None) if left else (None, own - 1)))
    return padded[rows, *places]


def _kept(lengths: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The places in the flattened rows of the values that lie within `sizes`."""
    row, *coordinates = np.nonzero(length_mask(lengths, sizes.tolist()))
    within = np.zeros_like(row)
    for own, coordinate in zip(lengths.T, coordinates, strict=True):
        within = within * own[row] + coordinate
    counts = lengths.prod(axis=1)
    return (np.cumsum(counts) - counts)[row] + within
