"""What all orders share."""

from collections.abc import Iterable
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jax_sgmc_data.base.frozen import Frozen
from jax_sgmc_data.orders.hashing import digest
from jax_sgmc_data.orders.key import Key
from jax_sgmc_data.orders.own import OwnSchedule
from jax_sgmc_data.orders.schedule import Schedule
from jax_sgmc_data.orders.words import Word


class Order(Frozen):
    """Says which row comes at each position of an epoch. Compares by value.

    For an order of your own, define `rows` in a subclass, which may be a frozen dataclass. Its
    attributes may be numbers, strings, tuples of those, arrays of integers, and other orders.
    `remainder` is as for `Shuffle`. Every row of a batch gets the same weight, which is unbiased
    only if each row is equally likely at each position.

    >>> class Pairs(jsd.Order):  # Shuffles the rows, but keeps 0 with 1, 2 with 3, and so on.
    ...     def rows(self, key, position, row_count):
    ...         pair = position // 2
    ...         member = key.fold(pair).permute(position % 2, 2)
    ...         return 2 * key.permute(pair, row_count // 2) + member
    >>> loader = jsd.DeviceLoader(np.arange(10), batch_size=4, order=Pairs())
    >>> loader.get_batch(loader.init_state(0))[1].tolist()
    [7, 6, 4, 5]
    """

    remainder: str = "carry"
    _any_batch_size: ClassVar[bool] = True
    """Whether a checkpoint can go on with another batch size."""
    _repeats_rows: ClassVar[bool] = False
    """Whether a batch may hold more rows than the dataset."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if vars(cls).get("__slots__"):
            raise TypeError(f"{cls.__name__} has __slots__, which an order cannot. Leave them out.")
        inherits_draw = cls._schedule is not Order._schedule and "_schedule" not in vars(cls)
        if "rows" in vars(cls) and inherits_draw:
            raise TypeError(
                f"{cls.__name__} cannot redefine the rows of {cls.__mro__[1].__name__}, whose "
                "weights depend on them. Subclass Order instead."
            )

    def rows(self, key: Key, position: Word, row_count: int) -> Word:
        """The row number at each `position`, in the epoch that has this `key`.

        This runs in NumPy and under `jit`, and must treat each position on its own.

        Args:
            key: The only source of randomness: `key.permute(position, size)`,
                `key.integers(position, size)`, and `key.fold(number)` for more keys.
            position: A uint32 array of any shape, with values below `row_count`.
            row_count: The number of rows in the dataset.
        """
        raise NotImplementedError(
            f"{type(self).__name__} does not define rows(key, position, row_count). Define it, "
            "or use an order that does, such as Shuffle()."
        )

    def _schedule(self, row_count: int, batch_size: int) -> Schedule:
        module = type(self).rows.__module__
        if module != __name__ and module.startswith(f"{__package__}."):
            return Schedule(self, row_count, batch_size)
        return OwnSchedule(self._portable(), row_count, batch_size)

    def _for_parts(self, row_count: int, parts: Iterable[np.ndarray]) -> Iterable["Order"]:
        """This order for the rows of each part, or one order that serves them all."""
        return [self]

    def _flatten(self) -> tuple[list[Any], Any]:
        """Arrays and other orders are the children, whatever their names."""
        static = dict(vars(self))
        # JAX puts any object in a child's place, so an unflattened order remembers the names.
        names = static.pop("_children", None)
        if names is None:
            kinds = (np.ndarray, jax.Array, Order)
            names = tuple(name for name, x in static.items() if isinstance(x, kinds))
        children = [static.pop(name) for name in names]
        return children, (names, tuple(static.items()))

    @classmethod
    def _unflatten(cls, static: Any, children: Any) -> Self:
        names, settings = static
        self = object.__new__(cls)
        vars(self).update(settings, **dict(zip(names, children, strict=True)), _children=names)
        return self

    def _portable(self) -> Self:
        """This order with tables that hold the same values in NumPy and JAX, x64 or not."""
        children, (names, settings) = self._flatten()
        for name, value in settings:
            if not _is_plain(value):
                raise TypeError(
                    f"{type(self).__name__}.{name} is {value!r:.80}, which a checkpoint cannot "
                    "name. Use a number, a string, a tuple of those, or an array of integers."
                )
        children = [
            x._portable() if isinstance(x, Order) else _table(f"{type(self).__name__}.{name}", x)
            for name, x in zip(names, children, strict=True)
        ]
        return self._unflatten((names, settings), children)

    def _settings(self) -> list[str]:
        return [f"{name}={_text(value)}" for name, value in self._flatten()[1][1]]

    def _identity(self) -> tuple[str | bytes, ...]:
        """Everything that decides the rows. Checkpoints hold its digest, so it must not change."""
        parts: list[str | bytes] = [type(self).__name__, ", ".join(self._settings())]
        if "remainder" not in vars(self) and self.remainder != Order.remainder:
            parts.append(str(self.remainder))
        for x in self._portable()._flatten()[0]:
            if isinstance(x, Order):
                parts += x._identity()
            else:
                parts += [str(x.shape), x.astype("<u4", copy=False).tobytes()]
        return tuple(parts)

    def _digest(self) -> int:
        return digest(*self._identity())

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and other._identity() == self._identity()

    def __hash__(self) -> int:
        return hash((type(self), *self._settings()))

    def __repr__(self) -> str:
        children, (names, _) = self._flatten()
        described = [
            f"{name}={x!r}" if isinstance(x, Order) else f"{name}=<array {np.shape(x)}>"
            for name, x in zip(names, children, strict=True)
        ]
        return f"{type(self).__name__}({', '.join(self._settings() + described)})"


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | bytes | np.number | np.bool_ | None)


def _text(value: Any) -> str:
    """`repr`, but the same for a NumPy scalar as for the Python one."""
    return repr(jax.tree.map(lambda x: x.item() if isinstance(x, np.generic) else x, value))


def _table(name: str, array: Any) -> np.ndarray:
    """A copy of `array` as uint32 or bool."""
    array = np.asarray(array)
    if array.dtype.kind not in "iub":
        raise TypeError(
            f"{name} holds {array.dtype}, but an order's arrays must hold integers or booleans, "
            "on which NumPy and JAX agree exactly. Convert it in __init__."
        )
    if not 0 <= (low := int(array.min(initial=0))) <= (high := int(array.max(initial=0))) < 2**32:
        raise ValueError(
            f"{name} holds {low if low < 0 else high}, but an order's arrays must hold values "
            "from 0 to 2**32 - 1. Shift or renumber them."
        )
    return array.astype(bool if array.dtype == bool else np.uint32)
