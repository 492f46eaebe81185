"""Alias tables in exact integers.

Each row has a bucket of 2**32 units. The units below the bucket's threshold draw that row, and
the others draw its alias. Only integer arithmetic and correctly rounded float operations build a
table, so the same weights give the same table on every platform.
"""

import math

import numpy as np

BUCKET = 2**32


def alias_table(weights: np.ndarray) -> np.ndarray:
    """The threshold and the alias of each bucket, as `uint32[rows, 2]`."""
    surplus = _apportion(weights) - BUCKET
    light, heavy = np.flatnonzero(surplus < 0), np.flatnonzero(surplus > 0)
    table = np.zeros((len(weights), 2), np.uint32)
    table[:, 1] = np.arange(len(weights))
    # Lay the light rows' gaps end to end, and the heavy rows' surpluses beside them. A gap is
    # filled, all of it, by the heavy row beside its start.
    gaps = np.concatenate([[0], np.cumsum(-surplus[light])])
    surpluses = np.cumsum(surplus[heavy])
    table[light, 0] = BUCKET + surplus[light]
    table[light, 1] = heavy[np.searchsorted(surpluses, gaps[:-1], side="right")]
    # What a heavy row gave beyond its surplus leaves a gap of its own, which the next one fills.
    overdrawn = gaps[np.searchsorted(gaps, surpluses)] - surpluses
    short = np.flatnonzero(overdrawn)
    table[heavy[short], 0] = BUCKET - overdrawn[short]
    table[heavy[short], 1] = heavy[short + 1]
    return table


def units(table: np.ndarray) -> np.ndarray:
    """How many of a table's units draw each row."""
    total = table[:, 0].astype(np.int64)
    np.add.at(total, table[:, 1], BUCKET - total)
    return total


def _apportion(weights: np.ndarray) -> np.ndarray:
    """Shares out all units in proportion to `weights`, with at least one for a positive weight."""
    total = len(weights) * BUCKET
    scaled = weights / weights.max()
    # The rounding of np.sum depends on how it groups the terms, which NumPy does not promise.
    scaled *= total / math.fsum(scaled.data)
    counts = np.maximum(np.rint(scaled).astype(np.int64), weights > 0)
    # Large rows absorb what rounding left over, each in proportion, so that none notices.
    large = np.flatnonzero(counts >= BUCKET // 2)
    running = np.cumsum(counts[large])
    absorbed = np.rint(running / running[-1] * (total - int(counts.sum()))).astype(np.int64)
    counts[large] += np.diff(absorbed, prepend=0)
    return counts
