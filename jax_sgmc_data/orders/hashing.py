"""The library's own keyed hash.

Its values decide which rows a seed gives, so they are part of the checkpoint format and must
never change. It is a statistical generator, not a cryptographic one.
"""

import enum
import hashlib

from jax_sgmc_data.orders.words import Pair, Word, word

# The multipliers of Chris Wellons' public-domain `lowbias32`, and 2**32 over the golden ratio.
_FIRST, _SECOND, _GOLDEN = 0x7FEB352D, 0x846CA68B, 0x9E3779B1


class Domain(enum.IntEnum):
    """The uses of a key. Each draws from its own stream, and keeps its number for ever."""

    SEED = 1
    CHAIN = 2
    ORDER = 3
    SHUFFLE = 4
    SPLIT = 5
    MAP = 6
    HOST_MAP = 7
    PART = 8
    STEP = 9
    PACK = 10


def mix(x: Word) -> Word:
    """A bijection of words in which each input bit flips each output bit half the time."""
    x = (x ^ (x >> 16)) * word(_FIRST)
    x = (x ^ (x >> 15)) * word(_SECOND)
    return x ^ (x >> 16)


def fold(key: Pair, high: Word | int, low: Word | int) -> Pair:
    """Hashes a 64-bit number under `key`. Different numbers give different results."""
    x, y = key[0] + word(high), key[1] + word(low)
    x = x ^ mix(y + word(_GOLDEN))
    y = y ^ mix(x + word(2 * _GOLDEN))
    # Adding the key again keeps (key + d, number - d) from repeating (key, number).
    x = x ^ mix(y + key[1])
    return x, y ^ mix(x + key[0])


def in_domain(key: Pair, domain: Domain) -> Pair:
    """The key that `domain` may fold numbers into."""
    return key[0] ^ word(domain * _FIRST), key[1] ^ word(domain * _SECOND)


def round_function(key: Pair, number: Word, x: Word) -> Word:
    """Sixteen random bits for the 16-bit `x`, in round `number` of a permutation."""
    x = x + (key[0] + number * word(_GOLDEN))
    x *= word(_FIRST)  # In place, which spares NumPy the allocations.
    x ^= x >> 16
    x += key[1]
    x *= word(_SECOND)
    x ^= x >> 15
    x *= word(_GOLDEN)
    x >>= 16
    return x


def digest(*parts: str | bytes) -> int:
    """A 32-bit name for `parts` that is the same in every process."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return int.from_bytes(hasher.digest()[:4], "big")
