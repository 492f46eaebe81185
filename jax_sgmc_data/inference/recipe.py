"""What a run's samples were made by: its step, its first carry and its data.

Each checkpoint holds the recipe of the steps before it, and a call that would go on is held against
that. Numbers count as the same if they differ only by rounding.
"""

import enum
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree, field_path
from jax_sgmc_data.base.likeness import Likeness, Sketch, sketch_of
from jax_sgmc_data.base.operations import Computation
from jax_sgmc_data.inference.estimators import ControlVariates
from jax_sgmc_data.loaders.origin import KnownData


class Recipe(NamedTuple):
    """A call of `run`, beyond its settings.

    Attributes:
        carries: The carries that a call may pass: the first, and the run's own one with which the
            latest call went on. It is empty if the first is not known.
        chances: For an order with weights, each row's chance.
        own_rows: For an order that the user wrote, a digest of its rows.
    """

    step: Computation
    carries: list[Likeness]
    data: KnownData
    chances: Sketch | None
    own_rows: str | None

    @classmethod
    def decode(cls, stored: bytes) -> Self:
        step, carries, data, chances, own_rows = json.loads(stored)
        return cls(
            Computation.from_json(step),
            list(map(Likeness.from_json, carries)),
            KnownData.from_json(data),
            chances and Sketch(*chances),
            own_rows,
        )

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    def after(self, earlier: "Recipe | None", last_carry: Sequence[np.ndarray]) -> "Recipe":
        """The recipe of a run that goes on with this call, from the arrays of its `last_carry`."""
        (given,) = self.carries
        if earlier and any(map(given.is_like, earlier.carries)):
            return self._replace(carries=earlier.carries)
        known = earlier.carries[:1] if earlier else []
        last = Likeness(known[0].form if known else given.form, list(map(sketch_of, last_carry)))
        return self._replace(carries=known and [*known, given]) if given.is_like(last) else self

    def differences(self, earlier: "Recipe") -> Iterator[str]:
        """How the result of `after` differs from the `earlier` recipe, in words."""
        if change := self.data.difference(earlier.data):
            yield f"another dataset ({change})"
        if earlier.carries and self.carries[0] != earlier.carries[0]:
            yield f"another first carry ({_carry_change(self.carries[0], earlier.carries[0])})"
        if change := self.step.difference(earlier.step):
            yield f"another step ({change})"
        if self.own_rows != earlier.own_rows:
            yield "another order (its method rows gives other rows)"


def carry_likeness(carry: PyTree, arrays: Sequence[np.ndarray]) -> Likeness:
    """That of a carry whose leaves are these plain `arrays`, and of its static fields."""
    names = [field_path(path) for path, _ in jax.tree.leaves_with_path(carry)]
    shown = [f"carry {name!r}" if name else "the carry" for name in names]
    static = list(_static_values(jax.tree.structure(carry)))
    sketches = zip(map(sketch_of, arrays, shown), _are_incidental(carry), strict=True)
    return Likeness.of(static, [x.loosened() if is_loose else x for x, is_loose in sketches])


def _are_incidental(carry: PyTree) -> Iterator[bool]:
    """For each leaf, whether it is a control variate's gradient. At a mode, that is only noise."""
    for node in jax.tree.leaves(carry, lambda x: isinstance(x, ControlVariates)):
        given = len(jax.tree.leaves(node.center)) if isinstance(node, ControlVariates) else 1
        yield from (number >= given for number in range(len(jax.tree.leaves(node))))


def _static_values(structure: Any) -> Iterator[Any]:
    """The plain values among a pytree's static fields. Any other shows in the step that uses it."""
    if node := structure.node_data():
        for value in _unpacked(node[1]):
            if isinstance(value, enum.Enum):
                yield value.name
            elif isinstance(value, float | np.floating):
                yield f"{value:.6g}"
            elif isinstance(value, str | int | np.integer):
                yield str(value)
    for child in structure.children():
        yield from _static_values(child)


def _unpacked(value: Any) -> Iterator[Any]:
    if not isinstance(value, tuple | list | dict):
        yield value
        return
    for part in value.items() if isinstance(value, dict) else value:
        yield from _unpacked(part)


def _carry_change(given: Likeness, first: Likeness) -> str:
    unlike = given.first_unlike(first)
    return f"{unlike[0].name} has other values" if unlike else "a static field has changed"
