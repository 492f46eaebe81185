"""The minibatch density that trajectories follow, and which rows it is made of.

The second-order Taylor series of the log-likelihood at the centre is known for all rows together.
It is the control variate (Quiroz et al., arXiv 1404.4178), and a batch only has to estimate what it
misses. That is next to nothing in most rows. So half of a batch is always the rows where it misses
most, and the other half is drawn in proportion to the miss.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.inference.exact.frame import Frame
from jax_sgmc_data.inference.target import Model, Rows, Target
from jax_sgmc_data.loaders.placement import to_host
from jax_sgmc_data.orders.schedule import Position, Schedule
from jax_sgmc_data.orders.weighted import Weighted

ALL_ROWS = 0
"""The batch size of plain HMC."""

_SMALLEST = 256
# What a row adds to the time of a gradient, over what it adds to a pass that only sums values.
_COST_IN_BATCH, _COST_IN_ALL_ROWS = 3, 3
# Every row keeps this share of the mean chance, since the probes see only part of the posterior.
_LEAST_CHANCE = 0.1


class Minibatches(NamedTuple):
    """The rows that every batch has, and the schedule of its others.

    Attributes:
        at_centre: Every row's log-likelihood at the centre, which saves each pass a fifth.
    """

    heavy: Rows
    others: Schedule
    at_centre: jax.Array


class Misses:
    """How much the Taylor series misses in each row, as a root mean square over some `probes`."""

    def __init__(self, target: Target, centre: Any, probes: Any) -> None:
        self._target = target
        sizes, self._at_centre = target.compute(_misses, centre, probes)
        sizes = to_host(sizes)
        # A model with no second derivatives has no such series.
        self._is_usable = bool(np.isfinite(sizes).mean() > 0.99)
        self._sizes = np.nan_to_num(sizes, nan=1e10, posinf=1e10)
        most = min(len(sizes) // 4, target.store.sizes(target.plan).held_rows())
        self._choices = [2**n for n in range(32) if min(_SMALLEST, most // 2) < 2 ** (n + 1)]
        self._choices = [size for size in self._choices if 2 <= size <= most and self._is_usable]
        count = max(self._choices, default=2) // 2
        heaviest = np.sort(np.argpartition(-self._sizes, count - 1)[:count])
        self._heaviest = heaviest[np.argsort(-self._sizes[heaviest], kind="stable")]
        self._total = self._sizes.sum(dtype=np.float64)

    def error(self, batch_size: int) -> float:
        """The standard deviation that such a batch should leave in a difference of log-density."""
        if batch_size == ALL_ROWS:
            return 0.0
        half = batch_size // 2
        rest = self._total - self._sizes[self._heaviest[:half]].sum(dtype=np.float64)
        return max(float(rest), 0) * math.sqrt(2 / half)

    def costs(self, gradients: float, understated: float) -> dict[int, float]:
        """For each batch size, about how many passes an effective draw should take as long as.

        Args:
            gradients: How many a trajectory takes.
            understated: The factor by which true errors have exceeded `error`.
        """
        costs = {ALL_ROWS: 1 + _COST_IN_ALL_ROWS * gradients}
        for size in self._choices:
            acceptance = acceptance_with(understated * self.error(size))
            work = 1 + _COST_IN_BATCH * gradients * size / len(self._sizes)
            # A chain that moves with the chance `a` has `a / (2 - a)` effective draws a draw.
            costs[size] = work * (2 - acceptance) / acceptance if acceptance > 0.6 else math.inf
        return costs

    def minibatches(self, batch_size: int) -> Minibatches | None:
        if batch_size == ALL_ROWS:
            return None
        half = batch_size // 2
        heavy = np.sort(np.argpartition(-self._sizes, half - 1)[:half]).astype(np.int32)
        chances = self._sizes.astype(np.float64)
        chances[heavy] = 0
        chances += _LEAST_CHANCE * chances.mean() or 1
        chances[heavy] = 0
        others = Weighted(chances).schedule_for(len(chances), half)
        target = self._target
        rows = target.compute(Target.gather, heavy)
        return Minibatches(rows, target.plan.placement.replicate(others), self._at_centre)


def acceptance_with(error: float) -> float:
    """The share of proposals that pass, if their energies err with this standard deviation."""
    return math.erfc(error / math.sqrt(8))


def minibatch_density(
    target: Target, frame: Frame, minibatches: Minibatches | None, key: jax.Array
) -> Callable[[jax.Array], jax.Array]:
    """Draws a batch, and returns its estimate of `target.density`, as a function of `z`."""
    if minibatches is None:
        return lambda z: target.density(frame.at(z), frame.centre)
    model = target.model
    draw = minibatches.others.draw(Position(jax.random.key_data(key), jnp.zeros(3, jnp.uint32)))
    drawn = target.gather(draw.row.astype(jnp.int32))
    rows = jax.tree.map(lambda *x: jnp.concatenate(x), minibatches.heavy, drawn)
    weights = jnp.concatenate([jnp.ones_like(draw.weight), draw.weight])

    def of_rows(position: jax.Array) -> jax.Array:
        return jax.vmap(model.likelihood, (0, 0, None))(rows.values, rows.numbers, position)

    prior_at_centre, at_centre = model.prior(frame.centre), of_rows(frame.centre)
    # The batch's own series. Linearised once, it costs each step less than a gradient does.
    slope, bend = jax.linearize(jax.grad(lambda x: weights @ of_rows(x)), frame.centre)

    def density(z: jax.Array) -> jax.Array:
        offset = frame.scale @ z
        position, fixed = frame.centre + offset, lax.stop_gradient(offset)
        # Its value is `offset @ (slope + bend(offset) / 2)`, and its gradient needs no second bend.
        own_series = offset @ slope + (offset - fixed / 2) @ bend(fixed)
        missed = weights @ (of_rows(position) - at_centre) - own_series
        series = z @ (frame.slope + frame.bend @ z / 2)
        return model.prior(position) - prior_at_centre + series + missed

    return density


def _miss(
    model: Model, row: PyTree, number: jax.Array, centre: jax.Array, offset: jax.Array
) -> jax.Array:
    """A row's log-likelihood at `centre + offset`, less its Taylor series."""

    def value_and_slope(position: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.jvp(lambda x: model.likelihood(row, number, x), (position,), (offset,))

    (value, slope), (_, bend) = jax.jvp(value_and_slope, (centre,), (offset,))
    return (model.likelihood(row, number, centre + offset) - value) - slope - bend / 2


def _misses(target: Target, centre: jax.Array, probes: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each row, the size of its miss, and its log-likelihood at the centre."""

    def of_row(row: PyTree, number: jax.Array, centre: jax.Array, probes: jax.Array) -> Any:
        misses = jax.vmap(lambda x: _miss(target.model, row, number, centre, x - centre))(probes)
        return jnp.sqrt(jnp.mean(misses**2)), target.model.likelihood(row, number, centre)

    return target.map(of_row, centre, probes)
