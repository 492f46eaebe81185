"""What all orders share: the base class, the trial of a user's order, and its stored identity."""

import functools
from typing import Any, ClassVar, Self, TypeAlias

import jax
import numpy as np

from jax_sgmc_data.base.frozen import Frozen, replaced
from jax_sgmc_data.base.likeness import digest_of
from jax_sgmc_data.orders.keys import Key, epoch_key
from jax_sgmc_data.orders.schedule import Draw, Position, RowRule, Schedule
from jax_sgmc_data.orders.words import Word, namespace, word

Identity: TypeAlias = tuple[str | bytes, ...]
"""Everything that decides an order's rows. Checkpoints hold its digest."""

# The trial takes positions this many at a time, and spreads at most so many slabs over the epoch.
_SLAB = 2**16
_MOST_SLABS = 256
# How many of them are asked for a second time, and of JAX.
_COMPARED = 64
_PORTABLE = "Use operators, the key's methods and xp = position.__array_namespace__()."


class Order(Frozen):
    """Says which row comes at each position of an epoch. Compares by value.

    For an order of your own, define `rows` in a subclass, which may be a frozen dataclass. Its
    attributes may be numbers, strings, tuples of those, arrays of booleans or non-negative
    integers, and other orders. Integer arrays arrive as uint32, and changing their values does not
    recompile. `remainder` is as for `Shuffle`. Every row of a batch gets the same weight, which is
    unbiased only if each row is equally likely at each position.

    A loader tries the order on up to 2**24 positions when it is built. It refuses rows that are out
    of range, of the wrong shape or type, or different in NumPy and JAX. If a row is out of range
    later, a `HostLoader` raises an error and a `DeviceLoader` gives it the weight NaN.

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

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if vars(cls).get("__slots__"):
            raise TypeError(f"{cls.__name__} has __slots__, which an order cannot. Leave them out.")

    def rows(self, key: Key, position: Word, row_count: int) -> Word:
        """The row number at each `position`, in the epoch that has this `key`.

        This runs in NumPy and under `jit`, and must treat each position on its own. For functions
        such as `where`, take `xp = position.__array_namespace__()`.

        Args:
            key: The only source of randomness.
            position: A uint32 array of any shape, with values below `row_count`.
            row_count: The number of rows in the dataset.
        """
        raise NotImplementedError(
            f"{type(self).__name__} does not define rows(key, position, row_count). Define it, "
            "or use an order that does, such as Shuffle()."
        )

    def schedule_for(self, row_count: int, batch_size: int) -> Schedule:
        """Binds this order to a dataset's size and a batch size. Loaders call it once.

        By default the result tries `rows` out, in NumPy and in JAX, before it is used. The
        library's own orders override this to skip the trial, or to give weights of their own.
        """
        return CheckedSchedule(portable(self), row_count, batch_size)

    def __leaves_out_rows__(self, row_count: int, batch_size: int) -> bool:
        """Whether it is known that some rows never come, and so are part of no estimate."""
        return False

    def _flatten(self) -> tuple[list[Any], Any]:
        settings, children = _attributes(self)
        return list(children.values()), (tuple(children), tuple(settings.items()))

    @classmethod
    def _unflatten(cls, static: Any, children: Any) -> Self:
        names, settings = static
        self = object.__new__(cls)
        vars(self).update(settings, **dict(zip(names, children, strict=True)), _children=names)
        return self

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and identity(other) == identity(self)

    def __hash__(self) -> int:
        return hash((type(self), *_settings(self)))

    def __repr__(self) -> str:
        described = [
            f"{name}={x!r}" if isinstance(x, Order) else f"{name}=<array {np.shape(x)}>"
            for name, x in _attributes(self)[1].items()
        ]
        return f"{type(self).__name__}({', '.join(_settings(self) + described)})"


class BuiltIn(Order):
    """The base of the library's own orders, which need no trial and write their identity out.

    Both hold only for the class itself. A user's subclass is known by its attributes, as any order
    of theirs is, and is tried out if it redefines `rows`.
    """

    _schedule_type: ClassVar[type[Schedule]] = Schedule

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls._has_own_rows() and cls._schedule_type.draw is not Schedule.draw:
            raise TypeError(
                f"{cls.__name__} cannot redefine the rows of {cls.__mro__[1].__name__}, whose "
                "weights depend on them. Subclass Order instead."
            )

    def __identity__(self) -> Identity:
        """What checkpoints have stored for this order since its release. Never change it."""
        raise NotImplementedError

    def schedule_for(self, row_count: int, batch_size: int) -> Schedule:
        if self._has_own_rows():
            repeats = self._schedule_type.repeats_rows
            return CheckedSchedule(portable(self), row_count, batch_size, repeats)
        return self._schedule_type(self, row_count, batch_size)

    @classmethod
    def _has_own_rows(cls) -> bool:
        original = next(base for base in cls.__mro__ if "__identity__" in vars(base))
        return cls.rows is not original.rows  # type: ignore[attr-defined]


def identity(order: Order) -> Identity:
    """What the order's class writes out, or else its name and its attributes in their sequence."""
    if isinstance(order, BuiltIn) and "__identity__" in vars(type(order)):
        return order.__identity__()
    parts: list[str | bytes] = [type(order).__name__, ", ".join(_settings(order))]
    if "remainder" not in vars(order) and order.remainder != Order.remainder:
        parts.append(str(order.remainder))
    for child in _attributes(portable(order))[1].values():
        parts += identity(child) if isinstance(child, Order) else table_identity(child)
    return tuple(parts)


def table_identity(table: Word) -> Identity:
    """An array's part of an identity."""
    return str(table.shape), np.asarray(table).astype("<u4", copy=False).tobytes()


def portable(order: Order) -> Order:
    """The order with tables that hold the same values in NumPy and JAX, x64 or not."""
    settings, children = _attributes(order)
    owner = type(order).__name__
    for name, value in settings.items():
        if not _is_plain(value):
            raise TypeError(
                f"{owner}.{name} is {value!r:.80}, which a checkpoint cannot name. Use a number, a "
                "string, a tuple of those, or an array of integers."
            )
    tables = {
        name: portable(child) if isinstance(child, Order) else _table(f"{owner}.{name}", child)
        for name, child in children.items()
    }
    return replaced(order, **tables)


def _attributes(order: Order) -> tuple[dict[str, Any], dict[str, Any]]:
    """An order's plain settings, and its children: the arrays and other orders that it holds."""
    settings = dict(vars(order))
    # JAX puts any object in a child's place, so an unflattened order remembers the names.
    names = settings.pop("_children", None)
    if names is None:
        kinds = (np.ndarray, jax.Array, Order)
        names = [name for name, value in settings.items() if isinstance(value, kinds)]
    children = {name: settings.pop(name) for name in names}
    return settings, children


def _settings(order: Order) -> list[str]:
    return [f"{name}={_text(value)}" for name, value in _attributes(order)[0].items()]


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
    low, high = int(array.min(initial=0)), int(array.max(initial=0))
    if low < 0 or high >= 2**32:
        raise ValueError(
            f"{name} holds {low if low < 0 else high}, but an order's arrays must hold values "
            "from 0 to 2**32 - 1. Shift or renumber them."
        )
    return array.astype(bool if array.dtype == bool else np.uint32)


class CheckedSchedule(Schedule):
    """Tries the order out when it is built, since compiled code cannot raise an error."""

    def __init__(
        self, order: RowRule, row_count: int, batch_size: int, repeats_rows: bool = False
    ) -> None:
        self.repeats_rows = repeats_rows
        super().__init__(order, row_count, batch_size)
        for slab in self._slabs():
            key, position, row = self._try(slab)
        self._compare(key, position, row)

    def own_rows(self) -> str:
        return digest_of(*(digest_of(self._try(slab)[2]) for slab in self._slabs()))

    def draw(self, at: Position) -> Draw:
        epoch, position = self.locate(at)
        row = _rows(self.order, epoch_key(at.key, epoch), position, self.row_count)
        draw = self.weigh_equally(row, at)
        # A stray row that the trial missed must spoil the estimate, not pass for another row.
        weight = namespace(row).where(row < word(self.row_count), draw.weight, np.nan)
        return draw._replace(weight=weight)

    def _slabs(self) -> list[int]:
        """Those to try. One holds many epochs of a small dataset, and so tries many keys."""
        slabs = -(-self.row_count // _SLAB)
        return [int(x) for x in np.linspace(0, slabs - 1, min(slabs, _MOST_SLABS))]

    def _try(self, slab: int) -> tuple[Key, Word, Word]:
        numbers = np.arange(slab * _SLAB, (slab + 1) * _SLAB, dtype=np.uint32).reshape(2, 2, -1)
        epoch, position = divmod(numbers, word(self.row_count))
        key = epoch_key(np.zeros(2, np.uint32), (np.zeros_like(epoch), epoch))
        return key, position, _rows(self.order, key, position, self.row_count)

    def _compare(self, key: Key, position: Word, row: Word) -> None:
        """Asks again for a few of the rows, in another arrangement, and then of JAX."""
        picked = np.linspace(_SLAB - 1, 0, _COMPARED).astype(int)
        key, position, row = jax.tree.map(lambda x: x.flat[picked], (key, position, row))
        name = type(self.order).__name__
        if not np.array_equal(_rows(self.order, key, position, self.row_count), row):
            raise ValueError(
                f"{name}.rows gave different rows for the same key and position. Treat each "
                "position on its own, and take all randomness from the key."
            )
        in_jax = jax.jit(functools.partial(_rows, row_count=self.row_count))
        try:
            with jax.ensure_compile_time_eval():
                compiled = np.asarray(in_jax(self.order, key, position))
        except TypeError as error:
            raise TypeError(
                f"{name}.rows works in NumPy, but not under jit. {_PORTABLE} Do not branch on "
                "the values of arrays; use xp.where."
            ) from error
        if not np.array_equal(compiled, row):
            raise ValueError(
                f"{name}.rows gives different rows in NumPy and in JAX. Keep to integer "
                "arithmetic within 32 bits."
            )


def _rows(order: RowRule, key: Key, position: Word, row_count: int) -> Word:
    xp = namespace(position, *key)
    position = position + xp.zeros_like(key.high)  # A copy, with the shape that the rows need.
    row: Any = order.rows(key, position, row_count)
    name = type(order).__name__
    if xp is np and isinstance(row, jax.Array):
        raise TypeError(
            f"{name}.rows returned a JAX array for NumPy positions, but JAX must not run on a "
            f"HostLoader's threads. {_PORTABLE}"
        )
    if not isinstance(row, np.ndarray | jax.Array) or row.dtype.kind not in "iu":
        found = getattr(row, "dtype", type(row).__name__)
        raise TypeError(f"{name}.rows must return an array of integers, but returned {found}.")
    if row.shape != position.shape:
        raise ValueError(
            f"{name}.rows returned shape {row.shape} for positions of shape {position.shape}. "
            "Return one row number for each position."
        )
    if xp is np and (stray := (row < 0) | (row >= row_count)).any():
        raise ValueError(
            f"{name}.rows returned row {row[stray][0]}, but the data has rows 0 to "
            f"{row_count - 1}. Mind that positions are uint32, so a negative result wraps around."
        )
    return word(row)
