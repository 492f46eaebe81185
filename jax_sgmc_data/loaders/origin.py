"""Which rows a loader gives, for those who must tell if another loader gives the same."""

import functools
import weakref
from typing import Any, NamedTuple, Self

import jax

from jax_sgmc_data.base.operations import Computation
from jax_sgmc_data.base.traces import holds_tracer
from jax_sgmc_data.loaders.plan import Plan
from jax_sgmc_data.loaders.store import Store
from jax_sgmc_data.orders.order import Order
from jax_sgmc_data.transforms.pipeline import after_maps
from jax_sgmc_data.transforms.same_rows import KnownRows


class KnownData(NamedTuple):
    """A loader's data, as a run's folder knows it.

    Attributes:
        rows: Its rows after the maps. If a JAX map is random, before all JAX maps.
        random_maps: In that case, those maps. What they draw depends on the version of JAX.
        labels: A digest of the labels of each field that has any.
    """

    rows: KnownRows
    random_maps: Computation | None
    labels: dict[str, str]

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        rows, maps, labels = stored
        return cls(KnownRows.from_json(rows), maps and Computation.from_json(maps), labels)

    def difference(self, earlier: "KnownData") -> str | None:
        """How this differs from an `earlier` one, in words, if it does."""
        now, then = self.random_maps, earlier.random_maps
        if (now is None) != (then is None):
            return "a random map was added or removed"
        if now and then and (change := now.difference(then)):
            return f"its random maps differ, as {change}"
        if change := self.rows.difference(earlier.rows):
            return f"its rows or its maps gave {change}"
        # Storage that holds only the codes has no labels to differ in.
        names = [name for name, x in self.labels.items() if earlier.labels.get(name, x) != x]
        return f"field {names[0]!r} has other labels" if names else None


class Origin:
    """A loader's rows, outside any transformation. Its plan carries this into compiled code."""

    def __init__(self, plan: Plan, store: Store, order: Order, labels: dict[str, str]) -> None:
        self._plan, self._store, self._order, self._labels = plan, store, order, labels
        self._known: dict[int | None, KnownRows] = {}
        self._agreeing: weakref.WeakSet[Origin] = weakref.WeakSet()

    @functools.cached_property
    def leaves_out_rows(self) -> bool:
        return self._order.__leaves_out_rows__(self._plan.whole.row_count, self._plan.width)

    def known(self, size: int | None = None) -> KnownData:
        """What the rows are now. `size` is as for `KnownRows.of`."""
        maps = self._plan.maps
        is_random = maps is not None and maps.is_random
        rows = self._known.get(size)
        if rows is None:
            table = after_maps(self._store.table(self._plan), None if is_random else maps)
            rows = KnownRows.of(table, size)
            if self._store.owns_rows:
                self._known[size] = self._known[rows.size] = rows
        return KnownData(rows, maps.computation() if maps and is_random else None, self._labels)

    def difference(self, other: "Origin") -> str | None:
        """How these rows differ from those of the `other`, in words. It reads both only once."""
        if other is self or other in self._agreeing or not (self.is_at_hand and other.is_at_hand):
            return None
        with jax.ensure_compile_time_eval():
            theirs = other.known()
            change = self.known(theirs.rows.size).difference(theirs)
        if not change:
            self._agreeing.add(other)
        return change

    @property
    def is_at_hand(self) -> bool:
        """False for a loader that was built under a transformation, from values that it traces."""
        return not holds_tracer((self._plan, self._store))

    def __reduce__(self) -> tuple[object, ...]:
        return Origin, (self._plan, self._store, self._order, self._labels)
