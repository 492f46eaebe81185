"""What all orders share."""

from typing import Any, ClassVar

import numpy as np

from jax_sgmc_data.frozen import Frozen
from jax_sgmc_data.orders.hashing import digest
from jax_sgmc_data.orders.schedule import Schedule
from jax_sgmc_data.orders.words import Pair, Word


class Order(Frozen):
    """Says which row comes at each position of an epoch. Compares by value."""

    remainder: str = "carry"
    _any_batch_size: ClassVar[bool] = True
    """Whether a checkpoint can go on with another batch size."""
    _repeats_rows: ClassVar[bool] = False
    """Whether a batch may hold more rows than the dataset."""

    def rows(self, key: Pair, position: Word, row_count: int) -> Word:
        """The row numbers at `position`, in the epoch that has this `key`."""
        raise NotImplementedError(f"{type(self).__name__} must define rows().")

    def _schedule(self, row_count: int, batch_size: int) -> Schedule:
        return Schedule(self, row_count, batch_size)

    def _settings(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._flatten()[1])

    def _identity(self) -> tuple[str | bytes, ...]:
        """Everything that decides the rows. Checkpoints hold its digest, so it must not change."""
        tables = (np.asarray(table).astype("<u4").tobytes() for table in self._flatten()[0])
        return (type(self).__name__, self._settings(), *tables)

    def _digest(self) -> int:
        return digest(*self._identity())

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and other._identity() == self._identity()

    def __hash__(self) -> int:
        return hash((type(self), self._settings()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._settings()})"
