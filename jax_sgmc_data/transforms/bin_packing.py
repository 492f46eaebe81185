"""Which rows share a pack, worked out from their lengths alone.

The result decides which row has which number, so it is part of the checkpoint format.
"""

from typing import Any, NamedTuple

import numpy as np

from jax_sgmc_data.orders.hashing import Domain
from jax_sgmc_data.transforms.views import Permutation

# Rows are packed in lots, so that the time grows in step with their number. Each lot may leave
# about one pack half empty, so it has enough rows for many.
_LOT_ROWS, _LOT_PACKS = 2**16, 2**8
# With more packs than this over the fewest possible, it tries again, and opens fewer at a time.
_GOOD_ENOUGH, _PARTS = 1.02, 8


class Packing(NamedTuple):
    """Pack `i` holds the rows `rows[first[i] : stop[i]]`.

    Attributes:
        skipped: If rows may be split, how many entries of each pack's first row came earlier.
    """

    rows: np.ndarray
    first: np.ndarray
    stop: np.ndarray
    skipped: np.ndarray | None = None


def whole_rows(counts: list[np.ndarray], sizes: list[int], slots: int | None, seed: Any) -> Packing:
    """Packs rows with `counts` entries of some fields, given the room for each."""
    shuffled = Permutation(len(counts[0]), seed, Domain.PACK)
    total = len(shuffled)
    packs = max(-(-int(x.sum()) // size) for x, size in zip(counts, sizes, strict=True))
    lots = max(1, min(total // _LOT_ROWS, packs // _LOT_PACKS))
    rows, lengths = np.empty(total, np.int32), []
    for lot in range(lots):
        low, high = lot * total // lots, (lot + 1) * total // lots
        own = shuffled[np.arange(low, high)]
        needs = np.stack([x[own] for x in counts]).astype(np.int64)
        pack_of = _pack_of_each(needs, np.array(sizes)[:, None], slots or total)
        rows[low:high] = own[np.argsort(pack_of, kind="stable")]
        lengths.append(np.bincount(pack_of).astype(np.int32))
    bounds = np.append(0, np.cumsum(np.concatenate(lengths))).astype(np.int32)
    # They were made from the largest rows to the smallest, which no order should have to undo.
    order = Permutation(len(bounds) - 1, seed, Domain.PACK)[np.arange(len(bounds) - 1)]
    return Packing(rows, bounds[:-1][order], bounds[1:][order])


def _pack_of_each(needs: np.ndarray, sizes: np.ndarray, slots: int) -> np.ndarray:
    """Packs with about equally many rows, unless uneven ones are clearly fuller."""
    even = _worst_fit_decreasing(needs, sizes, slots, parts=1)
    if even.max() + 1 <= _GOOD_ENOUGH * _fewest_packs(needs, sizes, slots):
        return even
    return min(even, _worst_fit_decreasing(needs, sizes, slots, _PARTS), key=np.max)


def _fewest_packs(needs: np.ndarray, sizes: np.ndarray, slots: int) -> int:
    return max(int((-(-needs.sum(axis=1) // sizes[:, 0])).max()), -(-needs.shape[1] // slots))


def _worst_fit_decreasing(
    needs: np.ndarray, sizes: np.ndarray, slots: int, parts: int
) -> np.ndarray:
    """The pack of each row, whose entries of each field are a column of `needs`.

    It opens the fewest packs that could do, or one of so many `parts` of them. In each round they
    all take one row: the emptiest pack first, and each the largest row that fits. What is left over
    is packed in the same way. A row's size is its largest share of any field's room.
    """
    shares = (needs / sizes).max(axis=0)
    waiting = np.argsort(-shares, kind="stable")
    negated = -shares[waiting]
    pack_of, opened = np.empty(len(waiting), np.int64), 0
    while len(waiting):
        count = -(-_fewest_packs(needs[:, waiting], sizes, slots) // parts)
        packs, room = np.arange(opened, opened + count), np.tile(sizes, count)
        opened += count
        for _ in range(slots):
            free = -(room / sizes).min(axis=0)
            order, turns = np.argsort(free, kind="stable"), np.arange(len(packs))
            # The largest row that fits, unless an earlier pack has taken that, and then the next.
            taken = turns + np.maximum.accumulate(np.searchsorted(negated, free[order]) - turns)
            order, taken = order[taken < len(waiting)], taken[taken < len(waiting)]
            if not len(taken):
                break
            packs, room = packs[order], room[:, order] - needs[:, waiting[taken]]
            pack_of[waiting[taken]] = packs
            waiting, negated = _without(waiting, taken), _without(negated, taken)
    return pack_of


def _without(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """`np.delete` for rising `places`, which copies nothing while they are simply the first."""
    return values[len(places) :] if places[-1] == len(places) - 1 else np.delete(values, places)


def split_rows(counts: np.ndarray, size: int, slots: int | None, seed: Any) -> Packing:
    """Lays rows end to end in a random order, and cuts whenever a pack or its slots are full."""
    rows = Permutation(len(counts), seed, Domain.PACK)[np.arange(len(counts))].astype(np.int32)
    ends = np.cumsum(counts[rows], dtype=np.int64)
    starts = ends - counts[rows]
    cuts = np.arange(0, max(1, ends[-1]), size)
    # An empty row at a cut belongs to the pack before it.
    first = np.append(0, np.searchsorted(ends, cuts[1:], "right"))
    stop = np.append(first[1:] + (starts[first[1:]] < cuts[1:]), len(rows))
    if slots is not None and (stop - first).max() > slots:
        cuts, first, stop = _cut_in_turn(starts, ends, size, slots)
    skipped = cuts - starts[first]
    return Packing(rows, first.astype(np.int32), stop.astype(np.int32), skipped)


def _cut_in_turn(starts: np.ndarray, ends: np.ndarray, size: int, slots: int) -> np.ndarray:
    """The cut, the first row and the stop of each pack, where each cut depends on the last."""
    found, cut, first = [], 0, 0
    while first < len(ends):
        whole = int(ends.searchsorted(cut + size, "right"))
        if whole >= first + slots or whole == len(ends):
            stop = after = min(whole, first + slots)
            end = int(ends[stop - 1])
        else:
            after, end = whole, cut + size
            stop = whole + int(starts[whole] < end)
        found.append((cut, first, stop))
        cut, first = end, after
    return np.array(found).T
