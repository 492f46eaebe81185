"""A keyed permutation that takes the same few steps for any size, tiny or huge.

`permute` alone takes up to 24 rounds to mix a handful of values, and their number is fixed when
the step is compiled. With classes of many sizes in one batch, the smallest would slow them all,
and other labels would compile again.
"""

import numpy as np

from jax_sgmc_data.orders.hashing import fold
from jax_sgmc_data.orders.permutation import permute
from jax_sgmc_data.orders.words import Pair, Word, namespace, word

_ROUNDS = 6
# The factorials of these ranges are far below 2**28, so one word has the bits for each.
_SWAPS = (range(1, 8), range(8, 12))
_FRACTION_BITS = 28


def permute_any(key: Pair, position: Word, size: Word) -> Word:
    """The value at `position` of a permutation of `range(size)`, for an array of sizes."""
    if namespace(position, *key) is np:  # Most positions are past the few that the swaps move.
        high, low, position, sizes = np.broadcast_arrays(*key, position, size)
        few, position = np.nonzero(position < _SWAPS[-1].stop), position.copy()
        position[few] = _swap((high[few], low[few]), position[few], sizes[few])
    else:
        position = _swap(key, position, size)
    return permute(key, position, size, _ROUNDS)


def _swap(key: Pair, position: Word, size: Word) -> Word:
    """A Fisher-Yates shuffle of the first 12 values, for the sizes that six rounds do not mix."""
    xp = namespace(position, *key)
    for bits, swaps in zip(fold(key, 1, 0), _SWAPS, strict=True):
        for last in swaps:
            bits = (bits & (2**_FRACTION_BITS - 1)) * word(last + 1)
            other = xp.where(size > last, bits >> _FRACTION_BITS, word(last))
            swapped = xp.where(position == other, word(last), position)
            position = xp.where(position == last, other, swapped)
    return position
