"""Rows of different lengths, brought to one length with a mask."""

from typing import Any

import numpy as np

from jax_sgmc_data.sources.fields import narrow


def length_mask(lengths: np.ndarray, length: int) -> np.ndarray:
    """For each row, which of `length` places hold one of its values."""
    return np.arange(length) < lengths[:, None]


def check_lengths(name: str, lengths: np.ndarray, length: int, indices: np.ndarray) -> None:
    """Refuses a row that is longer than `length`. `indices` are the numbers of the rows."""
    if lengths.max(initial=0) > length:
        longest = lengths.argmax()
        raise ValueError(
            f"{name} has length {lengths[longest]} in row {indices[longest]}, but pad_to is "
            f"{length}. Raise pad_to, or pass truncate=True to cut such rows short."
        )


def pad(
    name: str, values: np.ndarray, lengths: np.ndarray, length: int, pad_value: Any = 0
) -> np.ndarray:
    """Rows that lie end to end in `values`, each filled up or cut to `length`.

    >>> pad("tokens", np.array([1, 0, 3]), np.array([2, 1]), 3).tolist()
    [[1, 0, 0], [3, 0, 0]]
    """
    fill = narrow(f"the pad_value of {name}", np.array([pad_value]), values.dtype)[0]
    if lengths.max(initial=0) > length:
        starts = np.cumsum(lengths) - lengths
        values = values[(starts[:, None] + np.arange(length))[length_mask(lengths, length)]]
    padded = np.full((len(lengths), length, *values.shape[1:]), fill, values.dtype)
    padded[length_mask(lengths, length)] = values
    return padded
