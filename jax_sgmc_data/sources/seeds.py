"""The randomness that a loader gives to random maps."""

from typing import Any, NamedTuple

import numpy as np


class Seeds(NamedTuple):
    """Two uint32 words for each row, and the rank of the next random map in the pipeline.

    Attributes:
        words: A NumPy or JAX array whose last axis has length two.
        rank: How many random maps come before the next one.
        fold: `fold(words, kind, number)` derives independent words; the loader owns the hash.
    """

    words: Any
    rank: int
    fold: Any

    def of(self, places: Any) -> "Seeds":
        """The seeds of some of the rows."""
        return self._replace(words=self.words[places])

    def after(self, maps: int) -> "Seeds":
        """The seeds for the branch that follows `maps` random maps."""
        return self._replace(rank=self.rank + maps)

    def for_map(self, maps_before: int) -> Any:
        """The words of the random map that follows `maps_before` others of its branch."""
        return self.fold(self.words, 0, np.uint32(self.rank + maps_before))

    def within_window(self, length: int) -> "Seeds":
        """Seeds for each element of a window, on a new axis before the last."""
        numbers = np.arange(length, dtype=np.uint32).reshape((1,) * (self.words.ndim - 1) + (-1, 1))
        return self._replace(words=self.fold(self.words[..., None, :], 1, numbers))
