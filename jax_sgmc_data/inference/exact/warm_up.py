"""Windows of draws that are thrown away, after each of which the sampler is tuned.

A proposal's error has two parts, which can be told apart. The integrator's sets the step size, and
the batch's sets the batch size. Where the chains went sets the centre, the scale and the time of a
trajectory. Warm-up ends once a window changes none of them by much.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.inference.exact.frame import Frame, first_frame, measured, pulled_in
from jax_sgmc_data.inference.exact.minibatch import ALL_ROWS, Misses
from jax_sgmc_data.inference.exact.transition import (
    GRADIENTS_A_STEP,
    QUARTER_TURN,
    Chains,
    Stride,
    Trial,
    densities,
    transition,
)
from jax_sgmc_data.inference.target import Target
from jax_sgmc_data.loaders.placement import to_host

_MOST_WINDOWS = 10
# A window has at least this many draws of each chain, and of all together, beside those it skips.
_DRAWS, _ALL_DRAWS, _SKIPPED = 32, 128, 8
_PROBES = 16
_START_SPREAD = 1.5
# A step costs far less than a pass, so the integrator should cause few rejections.
_INTEGRATOR_ACCEPTANCE = 0.95
_MOST_STEPS_AT_FIRST, _MOST_STEPS = 32, 128
_LONGEST_STEP, _LONGEST_TIME = 2.0, 8 * QUARTER_TURN
# Another batch size compiles again, which this gain in speed must pay for.
_WORTH_ANOTHER_BATCH = 1.15


class Tuning(NamedTuple):
    """What warm-up has chosen. A run keeps it in its carry, so it is part of the run's format.

    Attributes:
        probes: Typical positions, which decide the rows' chances.
    """

    frame: Frame
    probes: Any
    batch_size: Any
    stride: Stride


class _Window(NamedTuple):
    """The kept draws of all chains, on one axis."""

    z: np.ndarray
    gradient: np.ndarray
    batch_error: np.ndarray
    steps: float


def warm_up(
    target: Target, count: int, key: jax.Array, report: Callable[[str], None]
) -> tuple[Tuning, Chains]:
    """Tunes the sampler for `count` chains, and tells `report` what it is doing."""
    rng = np.random.default_rng(to_host(jax.random.key_data(key)))
    report("finding the centre")
    frame = first_frame(target, rng)
    size, dtype = len(frame.centre), frame.centre.dtype

    def scattered(count: int, spread: float) -> np.ndarray:
        z = spread * rng.standard_normal((count, size)).astype(dtype)
        return pulled_in(z, lambda z: target.compute(densities, frame, z))

    z = scattered(count, _START_SPREAD)
    probes = frame.at(np.concatenate([scattered(count, 1) for _ in range(-(-_PROBES // count))]))
    probes = probes[:_PROBES]
    misses, understated = Misses(target, frame.centre, probes), 1.0
    batch_size = _batch_size(misses.costs(3 * GRADIENTS_A_STEP, understated), None)
    stride = Stride(*np.array([0.5, QUARTER_TURN, _MOST_STEPS_AT_FIRST], dtype))
    is_settled = False
    for number in range(_MOST_WINDOWS + 1):
        report(f"warm-up window {number + 1}, on {batch_size or 'all'} rows")
        chains = Chains(z, target.compute(densities, frame, z))
        minibatches, window_key = misses.minibatches(batch_size), jax.random.fold_in(key, number)
        chains, stride, window = _window(target, frame, minibatches, stride, chains, window_key)
        stretch = _stretch(window)
        moved = _has_moved(window, stretch)
        if batch_size != ALL_ROWS:
            understated = _error_of(window) / max(misses.error(batch_size), 1e-3)
        costs = misses.costs(window.steps * GRADIENTS_A_STEP + 1, understated)
        is_settled = not (moved or _is_large(stretch)) and batch_size == _batch_size(
            costs, batch_size
        )
        if (is_settled and number) or number == _MOST_WINDOWS:
            break
        positions, last = frame.at(window.z), to_host(chains.z)
        if moved:
            middle = window.z.mean(axis=0)
            frame, last = measured(target, frame.at(middle), frame.scale), last - middle
        frame, z = frame.stretched(stretch), np.linalg.solve(stretch, last.T).T.astype(dtype)
        probes = positions[rng.choice(len(positions), _PROBES, replace=False)]
        misses = Misses(target, frame.centre, probes)
        understated = 1.0 if moved else understated
        costs = misses.costs(window.steps * GRADIENTS_A_STEP + 1, understated)
        batch_size = _batch_size(costs, batch_size)
        most_steps = _MOST_STEPS if number else _MOST_STEPS_AT_FIRST
        stride = Stride(*np.array([stride.step_size, _time(frame, positions), most_steps], dtype))
    stride = stride._replace(most_steps=dtype.type(_MOST_STEPS))
    return Tuning(frame, probes, np.int32(batch_size), stride), chains


def _window(
    target: Target, frame: Frame, minibatches: Any, stride: Stride, chains: Chains, key: jax.Array
) -> tuple[Chains, Stride, _Window]:
    """Takes a window's draws, while dual averaging looks for the step size."""
    start, _, _ = _dual_averaging()
    dtype, count = frame.centre.dtype, len(chains.z)
    averages = start(stride.step_size)._replace(mu=np.log(2 * stride.step_size))
    averages = jax.tree.map(lambda x: np.asarray(x, dtype), averages)
    frame, chains, averages, key = target.plan.placement.replicate((frame, chains, averages, key))
    found = []
    for _ in range(_SKIPPED + max(_DRAWS, -(-_ALL_DRAWS // count))):
        before = chains.z
        chains, averages, key, trial = target.compute(
            _adapting, frame, minibatches, stride, chains, averages, key
        )
        kept = before, trial.gradient, trial.batch_error, trial.statistics["n_steps"]
        found.append(jax.tree.map(to_host, kept))
    z, gradient, batch_error, steps = map(np.concatenate, zip(*found[_SKIPPED:], strict=True))
    step_size = min(np.exp(to_host(averages.log_step_size_avg)), _LONGEST_STEP)
    stride = stride._replace(step_size=dtype.type(step_size))
    return chains, stride, _Window(z, gradient, batch_error, float(np.median(steps)))


def _dual_averaging() -> Any:
    from blackjax.adaptation.step_size import dual_averaging_adaptation

    return dual_averaging_adaptation(_INTEGRATOR_ACCEPTANCE, gamma=0.1)


def _adapting(
    target: Target,
    frame: Frame,
    minibatches: Any,
    stride: Stride,
    chains: Chains,
    averages: Any,
    key: jax.Array,
) -> tuple[Chains, Any, jax.Array, Trial]:
    key, own_key = jax.random.split(key)
    stride = stride._replace(step_size=jnp.minimum(jnp.exp(averages.log_step_size), _LONGEST_STEP))
    chains, trial = transition(target, frame, minibatches, stride, chains, own_key)
    acceptance = jnp.exp(-jnp.maximum(trial.integration_error, 0)).mean()
    return chains, _dual_averaging()[1](averages, acceptance), key, trial


def _batch_size(costs: dict[int, float], present: int | None) -> int:
    best = min(costs, key=costs.__getitem__)
    is_good = present in costs and costs[present] < _WORTH_ANOTHER_BATCH * costs[best]
    return present if present is not None and is_good else best


def _error_of(window: _Window) -> float:
    """The standard deviation of a normal error that would cause as many rejections as these did."""
    errors = np.abs(window.batch_error[np.isfinite(window.batch_error)])
    return float(np.minimum(errors, 3).mean() * math.sqrt(math.pi / 2)) if len(errors) else 3.0


def _stretch(window: _Window) -> np.ndarray:
    """The matrix that would bring the window's `z` nearer to a standard normal.

    It compares the draws with their gradients (Seyboldt et al., arXiv 2603.18845). Where the frame
    is right, the two are equal but for the sign, so a few draws do it no harm.
    """
    from blackjax.adaptation.metric_estimators import fisher_score_low_rank

    count, size = window.z.shape
    if not (np.isfinite(window.gradient).all() and np.ptp(window.z, axis=0).all()):
        return np.eye(size, dtype=window.z.dtype)
    estimate = jax.jit(fisher_score_low_rank, static_argnums=2)
    metric = estimate(window.z, window.gradient, min(size, count), gamma=(count + size) / 10)
    diagonal, vectors, values = map(np.asarray, metric)
    root = np.eye(size, dtype=values.dtype) + (vectors * (np.sqrt(values) - 1)) @ vectors.T
    stretch = np.clip(diagonal, 1e-4, 1e4)[:, None] * root
    return stretch if np.isfinite(stretch).all() else np.eye(size, dtype=window.z.dtype)


def _is_large(stretch: np.ndarray) -> bool:
    return bool(np.abs(np.log(np.linalg.norm(stretch, axis=1))).max() > math.log(1.5))


def _has_moved(window: _Window, stretch: np.ndarray) -> bool:
    """Whether the draws lie so far from the centre that it pays to measure the curvature again."""
    offset = np.abs(np.linalg.solve(stretch, window.z.mean(axis=0)))
    return bool(offset.max() > 2 or np.sqrt(np.mean(offset**2)) > 0.7)


def _time(frame: Frame, positions: np.ndarray) -> float:
    """A quarter turn of the parameter that is widest beside its scale, as far as that is sure."""
    widths = positions.std(axis=0, dtype=np.float64) / np.linalg.norm(frame.scale, axis=1)
    chance = 1 + math.sqrt(math.log(1 + len(widths)) / len(positions))
    return float(np.clip(QUARTER_TURN * widths.max() / chance, QUARTER_TURN, _LONGEST_TIME))
