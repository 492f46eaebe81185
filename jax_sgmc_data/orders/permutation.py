"""A keyed permutation of `range(size)` that is evaluated only where it is needed.

The numbers fill a nearly square table, line by line, so the last line may be short. A round
rotates each column by a hash of its number, then each line by a hash of its number. That is a
Feistel network on exactly `size` values: no value falls outside, so nothing is retried and no
loop depends on the data. A last rotation of the whole range, from 64 bits, makes every value
equally likely at every position, which is what unbiased weights rest on.
"""

import jax
import numpy as np

from jax_sgmc_data.orders.hashing import fold, round_function
from jax_sgmc_data.orders.words import Pair, Word, namespace, rotate, scale, word

_MIXING_BITS = 24
_MOST_UNROLLED = 6

_ROUNDS_FOR_ANY_SIZE = 6
# The factorials of these ranges are far below 2**28, so one word has the bits for each.
_SWAPS = (range(1, 8), range(8, 12))
_FRACTION_BITS = 28


def round_count(size: int) -> int:
    """Rounds after which two values are still related with a chance of about 2**-24.

    Each round leaves them related with a chance of one over the table's shorter side.
    """
    side_bits = max(1, ((size - 1).bit_length() - 1) // 2)
    return max(3, -(-_MIXING_BITS // side_bits))


def permute(key: Pair, position: Word, size: Word | int, rounds: int | None = None) -> Word:
    """The value at `position` of the permutation of `range(size)` that `key` selects.

    `size` is below 2**31. It may differ from position to position; `rounds` is then the
    `round_count` of the smallest.
    """
    xp = namespace(position, *key)
    rounds = rounds or round_count(size)
    if isinstance(size, np.ndarray):  # The same number, in far fewer calls.
        width_bits = word(np.frexp(size - 1)[1] >> 1)
    else:
        width_bits = word(sum(word(size > 2 ** (2 * i + 1)) for i in range(15)))
    size = word(size)
    width = word(1) << width_bits
    full_lines, last_width = size >> width_bits, size & (width - 1)

    is_rectangle = xp is np and not np.any(last_width)  # NumPy can then skip the slowest calls.

    def one_round(number: Word | int, cell: Pair) -> Pair:
        line, column = cell
        number = xp.full((1,) * line.ndim, 2 * number, np.uint32)
        # The cells in this column, and then those in the line that the cell has moved to.
        height = full_lines if is_rectangle else (size + (width - 1) - column) >> width_bits
        line = rotate(line, (round_function(key, number, column) * height) >> 16, height)
        length = width if is_rectangle else xp.minimum(size - (line << width_bits), width)
        column = rotate(column, (round_function(key, number + 1, line) * length) >> 16, length)
        return line, column

    cell = one_round(0, (position >> width_bits, position & (width - 1)))
    if xp is np or rounds <= _MOST_UNROLLED:
        for number in range(1, rounds):
            cell = one_round(number, cell)
    else:
        # Small sizes take many rounds, which would be slow to compile if written out.
        cell = jax.lax.fori_loop(1, rounds, one_round, cell)
    return rotate((cell[0] << width_bits) | cell[1], scale(fold(key, 0, 0), size), size)


def permute_any(key: Pair, position: Word, size: Word) -> Word:
    """The value at `position` of a permutation of `range(size)`, for an array of sizes.

    `permute` alone takes up to 24 rounds to mix a handful of values, and their number is fixed when
    the step is compiled. With classes of many sizes in one batch, the smallest would slow them all,
    and other labels would compile again. This takes the same few steps for any size.
    """
    if namespace(position, *key) is np:  # Most positions are past the few that the swaps move.
        high, low, position, sizes = np.broadcast_arrays(*key, position, size)
        few = np.nonzero(position < _SWAPS[-1].stop)
        position = position.copy()
        position[few] = _swap((high[few], low[few]), position[few], sizes[few])
    else:
        position = _swap(key, position, size)
    return permute(key, position, size, _ROUNDS_FOR_ANY_SIZE)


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
