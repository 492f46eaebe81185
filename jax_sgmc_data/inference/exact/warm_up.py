"""Windows of draws that are thrown away, after each of which the sampler is tuned.

A proposal's error has two parts, which can be told apart. The integrator's sets the step size, and
the batch's sets the batch size. Where the chains went sets the centre, the scale and the time of a
trajectory. Warm-up ends once a window changes none of them by much.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.inference.exact.frame import Frame, first_frame, measured, pulled_in
from jax_sgmc_data.inference.exact.minibatch import ALL_ROWS, Minibatches, Misses, acceptance_with
from jax_sgmc_data.inference.exact.transition import (
    QUARTER_TURN,
    Chains,
    Stride,
    Trial,
    densities,
    transition,
)
from jax_sgmc_data.inference.target import Target
from jax_sgmc_data.loaders.placement import to_host

_MOST_WINDOWS = 12
# A window has at least this many draws of each chain, and of all together, beside those it skips.
_DRAWS, _ALL_DRAWS, _SKIPPED = 32, 128, 8
_PROBES = 16
_START_SPREAD = 1.5
# Rounding is measured so many times, unless there are too few rows for it to matter.
_ROUNDING_TRIALS, _FEW_ROWS, _MOST_ROUNDING = 12, 2**17, 2.0
# A step costs far less than a pass, so the integrator should cause few rejections. Errors add up in
# their squares, though, so one that is a small share of the batch's costs next to nothing.
_INTEGRATOR_ACCEPTANCE, _SHARE_OF_BATCH_ERROR = 0.95, 0.4
_MOST_STEPS_AT_FIRST, _MOST_STEPS = 64, 256
_FIRST_STEP, _LONGEST_STEP, _LONGEST_TIME = 0.25, 1.0, 8 * QUARTER_TURN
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
    """The kept draws of all chains on one axis, their usual steps, and the step size to take."""

    z: np.ndarray
    gradient: np.ndarray
    batch_error: np.ndarray
    steps: float
    step_size: float


def warm_up(
    target: Target, count: int, key: jax.Array, report: Callable[[str], None]
) -> tuple[Tuning, Chains, Minibatches | None]:
    """Tunes the sampler for `count` chains, and tells `report` what it is doing.

    The minibatches follow from the tuning, but would take another pass to work out again.
    """
    report("finding the centre")
    tuner = _Tuner(target, count, np.random.default_rng(to_host(jax.random.key_data(key))))
    for number in range(_MOST_WINDOWS):
        report(f"warm-up window {number + 1}, on {tuner.batch_size or 'all'} rows")
        window = tuner.take_window(jax.random.fold_in(key, number))
        stretch = _stretch(window)
        # The first window is never the last, since its step size was a guess.
        if number == _MOST_WINDOWS - 1 or (number and tuner.is_settled(window, stretch)):
            break
        tuner.adapt(window, stretch)
    tuning = Tuning(tuner.frame, tuner.probes, np.int32(tuner.batch_size), tuner.stride)
    return tuning, tuner.chains, tuner.minibatches


class _Tuner:
    """The parts of a `Tuning` so far, and where the chains stand."""

    chains: Chains

    def __init__(self, target: Target, count: int, rng: np.random.Generator) -> None:
        self._target, self._rng = target, rng
        self.frame = first_frame(target, rng)
        self._dtype = self.frame.centre.dtype
        self._place(self._scattered(count, _START_SPREAD))
        near = [self._scattered(count, 1) for _ in range(-(-_PROBES // count))]
        self._weigh_rows(self.frame.at(np.concatenate(near)[:_PROBES]))
        self._understated = 1.0
        self.batch_size = _cheapest(self._misses.costs(QUARTER_TURN / _FIRST_STEP, 1), None)
        self._set_stride(_FIRST_STEP, QUARTER_TURN, _MOST_STEPS_AT_FIRST)

    def take_window(self, key: jax.Array) -> _Window:
        target, frame, misses = self._target, self.frame, self._misses
        rounding = 0.0
        if target.row_count > _FEW_ROWS:
            rounding = _rounding(target, frame, to_host(self.chains.z), self._rng)
        batch_error = min(self._understated * misses.error(self.batch_size), 1)
        aim = min(_INTEGRATOR_ACCEPTANCE, acceptance_with(_SHARE_OF_BATCH_ERROR * batch_error))
        # No step size can win back the proposals that rounding rejects.
        aim *= acceptance_with(2 * rounding)
        self.minibatches = misses.minibatches(self.batch_size)
        self.chains, window = _window(
            target, frame, self.minibatches, self.stride, self.chains, key, aim
        )
        if self.batch_size != ALL_ROWS:
            self._understated = _error_of(window) / max(misses.error(self.batch_size), 1e-3)
        self._step_growth = window.step_size / self.stride.step_size
        self._set_stride(window.step_size, self.stride.time, _MOST_STEPS)
        return window

    def is_settled(self, window: _Window, stretch: np.ndarray) -> bool:
        is_in_place = not (_has_moved(window, stretch) or _is_large(stretch))
        return is_in_place and self._step_growth < 2 and self._best_batch(window) == self.batch_size

    def adapt(self, window: _Window, stretch: np.ndarray) -> None:
        positions, z = self.frame.at(window.z), to_host(self.chains.z)
        if _has_moved(window, stretch):
            middle = window.z.mean(axis=0)
            self.frame = measured(self._target, self.frame.at(middle), self.frame.scale)
            z, self._understated = z - middle, 1.0
        self.frame = self.frame.stretched(stretch)
        self._place(np.linalg.solve(stretch, z.T).T.astype(self._dtype))
        self._weigh_rows(positions[self._rng.choice(len(positions), _PROBES, replace=False)])
        self.batch_size = self._best_batch(window)
        step_size = max(window.step_size, _FIRST_STEP if _is_large(stretch) else 0)
        self._set_stride(step_size, _time(self.frame, positions), _MOST_STEPS)

    def _scattered(self, count: int, spread: float) -> np.ndarray:
        z = spread * self._rng.standard_normal((count, len(self.frame.centre)))
        changes = functools.partial(self._target.compute, densities, self.frame)
        return pulled_in(z.astype(self._dtype), changes)

    def _place(self, z: np.ndarray) -> None:
        self.chains = Chains(z, self._target.compute(densities, self.frame, z))

    def _weigh_rows(self, probes: np.ndarray) -> None:
        self.probes, self._misses = probes, Misses(self._target, self.frame.centre, probes)

    def _set_stride(self, *parts: float) -> None:
        self.stride = Stride(*np.array(parts, self._dtype))

    def _best_batch(self, window: _Window) -> int:
        return _cheapest(self._misses.costs(window.steps + 1, self._understated), self.batch_size)


def _window(
    target: Target,
    frame: Frame,
    minibatches: Any,
    stride: Stride,
    chains: Chains,
    key: jax.Array,
    acceptance: float,
) -> tuple[Chains, _Window]:
    """Takes a window's draws, while dual averaging looks for the step size of this `acceptance`."""
    from blackjax.adaptation.step_size import dual_averaging_adaptation

    dtype, count = frame.centre.dtype, len(chains.z)
    aim = dtype.type(acceptance)
    start, _, _ = dual_averaging_adaptation(aim)
    averages = start(stride.step_size)._replace(mu=np.log(2 * stride.step_size))
    averages = jax.tree.map(lambda x: np.asarray(x, dtype), averages)
    words = to_host(jax.random.key_data(key))  # Unlike a key, they can be copied to any mesh.
    frame, chains, averages, words = target.plan.placement.replicate(
        (frame, chains, averages, words)
    )
    found = []
    for _ in range(_SKIPPED + max(_DRAWS, -(-_ALL_DRAWS // count))):
        before = chains.z
        chains, averages, words, trial = target.compute(
            _adapting, frame, minibatches, stride, chains, averages, aim, words
        )
        kept = before, trial.gradient, trial.batch_error, trial.statistics["n_steps"]
        found.append(jax.tree.map(to_host, kept))
    z, gradient, batch_error, steps = map(np.concatenate, zip(*found[_SKIPPED:], strict=True))
    step_size = min(np.exp(to_host(averages.log_step_size_avg)), _LONGEST_STEP)
    return chains, _Window(z, gradient, batch_error, float(np.median(steps)), float(step_size))


def _rounding(target: Target, frame: Frame, z: np.ndarray, rng: np.random.Generator) -> float:
    """The noise in the density, from its second differences over a hundredth of a deviation.

    A term that all rows share, such as the logarithm of a scale, is rounded alike in each. So its
    error grows with their number, and reaches 0.3 at two million rows in float32.
    """
    bends = []
    for _ in range(-(-_ROUNDING_TRIALS // len(z))):
        move = rng.standard_normal(z.shape).astype(z.dtype) / (100 * math.sqrt(z.shape[1]))
        ahead, here, behind = (
            to_host(target.compute(densities, frame, z + n * move)) for n in (3, 2, 1)
        )
        bends.append(np.nan_to_num(ahead - 2 * here + behind, posinf=0, neginf=0))
    return min(float(np.sqrt(np.mean(np.square(bends)) / 6)), _MOST_ROUNDING)


def _adapting(
    target: Target,
    frame: Frame,
    minibatches: Any,
    stride: Stride,
    chains: Chains,
    averages: Any,
    aim: jax.Array,
    words: jax.Array,
) -> tuple[Chains, Any, jax.Array, Trial]:
    from blackjax.adaptation.step_size import dual_averaging_adaptation

    key, own_key = jax.random.split(jax.random.wrap_key_data(words, impl="threefry2x32"))
    stride = stride._replace(step_size=jnp.minimum(jnp.exp(averages.log_step_size), _LONGEST_STEP))
    chains, trial = transition(target, frame, minibatches, stride, chains, own_key)
    acceptance = jnp.exp(-jnp.maximum(trial.integration_error, 0)).mean()
    _, update, _ = dual_averaging_adaptation(aim, gamma=0.1)
    return chains, update(averages, acceptance), jax.random.key_data(key), trial


def _cheapest(costs: dict[int, float], present: int | None) -> int:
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
    """A quarter turn of the parameter that is widest beside its scale."""
    widths = positions.std(axis=0, dtype=np.float64) / np.linalg.norm(frame.scale, axis=1)
    return float(np.clip(QUARTER_TURN * widths.max(), QUARTER_TURN, _LONGEST_TIME))
