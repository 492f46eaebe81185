"""64-bit arithmetic on uint32 words, which gives the same bits in NumPy and JAX, x64 or not.

NumPy warns when a scalar wraps around, so words are arrays of at least one dimension.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Word: TypeAlias = Any
"""A uint32 array of NumPy or JAX."""

Pair: TypeAlias = tuple[Word, Word]
"""A 64-bit number as its high and low word."""


def namespace(*arrays: Any) -> Any:
    """Returns `jax.numpy` if any of the arrays belongs to JAX, and otherwise `numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def word(value: Any) -> Word:
    """Converts a Python int, modulo 2**32, or an integer or boolean array."""
    return np.uint32(value % 2**32) if isinstance(value, int) else value.astype(np.uint32)


def unpack(array: Word) -> list[Word]:
    """Splits the last axis into words that keep it, so that they broadcast over a batch."""
    return [array[..., i : i + 1] for i in range(array.shape[-1])]


def pack(words: Sequence[Word]) -> Word:
    """The inverse of `unpack`."""
    xp = namespace(*words)
    return xp.concatenate(xp.broadcast_arrays(*words), axis=-1)


def without_repeats(x: Word) -> Word:
    """An array that equals `x` once it is broadcast.

    In NumPy, each axis along which `x` stays the same gets length 1, so that what follows from it
    is computed once for that axis.
    """
    if isinstance(x, np.ndarray):
        for axis in np.flatnonzero(np.array(x.shape) > 1):
            first = x.take([0], axis)
            x = first if (x == first).all() else x
    return x


def look_up(table: Any, index: Word) -> Any:
    """`table[index]`, for an index that is known to be in range."""
    return namespace(table, index).take(table, index, axis=0, mode="clip")


def computed_once(x: Word, bound: int) -> Word:
    """`x` itself, which is below `bound`, in a form that XLA computes only once.

    Cheap operations are otherwise repeated inside each gather that uses them, one value at a time.
    """
    return x % word(bound) if isinstance(x, jax.Array) else x


def add(number: Pair, amount: Word) -> Pair:
    """Adds a word to a 64-bit number."""
    low = number[1] + amount
    return number[0] + word(low < amount), low


def multiply_high(a: Word, b: Word) -> Word:
    """The high word of `a * b`."""
    if isinstance(a, np.ndarray) and not isinstance(b, jax.Array):  # NumPy always has 64 bits.
        return word(np.multiply(a, b, dtype=np.uint64) >> 32)
    a1, a0, b1, b0 = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    middle = a1 * b0 + ((a0 * b0) >> 16)
    return a1 * b1 + (middle >> 16) + ((a0 * b1 + (middle & 0xFFFF)) >> 16)


def scale(bits: Pair, size: Word) -> Word:
    """Maps 64 uniform bits to `range(size)`, favouring no value by more than 1 + 2**-33."""
    high, low = bits
    return add((multiply_high(high, size), high * size), multiply_high(low, size))[0]


def rotate(x: Word, shift: Word, size: Word) -> Word:
    """`(x + shift) % size` without a division, for `x, shift < size <= 2**31`."""
    total = x + shift
    return namespace(total).minimum(total, total - size)


def multiply_divide(x: Word, factor: Any, size: Any, ratio: Any) -> Pair:
    """`divmod(x * factor, size)` for `factor < size < 2**31`.

    The caller supplies `ratio = (factor << 32) // size`, which puts the quotient within one of
    the truth.
    """
    quotient = multiply_high(x, word(ratio))
    remainder = x * word(factor) - quotient * word(size)
    short = word(remainder >= word(size))
    return quotient + short, remainder - short * word(size)
