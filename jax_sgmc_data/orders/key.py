"""The randomness that an order is given."""

from typing import Any, NamedTuple

import numpy as np

from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.orders.hashing import fold
from jax_sgmc_data.orders.permutation import permute
from jax_sgmc_data.orders.words import Word, namespace, scale, word


class Key(NamedTuple):
    """The key of one epoch of one chain.

    Each method is a pure function that works element by element: the same key and the same
    number give the same value, in NumPy and in JAX.
    """

    high: Word
    low: Word

    def permute(self, position: Any, size: int) -> Word:
        """The values at `position` of a random permutation of `range(size)`, for an int `size`."""
        size, position = whole_number("size", size), self._words("position", position)
        if isinstance(position, np.ndarray) and position.max(initial=0) >= size:
            raise ValueError(
                f"a permutation of range({size}) has no position {position.max()}. Pass a larger "
                "size, or position % size."
            )
        return permute(self, position, size)

    def integers(self, position: Any, size: Any) -> Word:
        """An independent uniform value of `range(size)` for each `position`.

        `size` is an int or an array.
        """
        size = self._words("size", size)
        if isinstance(size, np.ndarray) and not size.all():
            raise ValueError("size is 0, which leaves no value to draw. It must be at least 1.")
        return scale(fold(self, 1, self._words("position", position)), size)

    def fold(self, number: Any) -> "Key":
        """An independent key for each `number`, which is an int or an array."""
        return Key(*fold(self, 2, self._words("number", number)))

    def _words(self, name: str, value: Any) -> Word:
        if not hasattr(value, "dtype"):
            value = word(whole_number(name, value, 0, 2**32 - 1))
        if value.dtype.kind not in "iub":
            raise TypeError(f"{name} must hold integers, but has type {value.dtype}. Divide by //.")
        return word(value) + namespace(self.high).zeros_like(self.high)
