"""`diagnose`: whether samples are the posterior's, from its gradient alone.

Integration by parts gives two of Stein's identities (see arXiv 2412.05135). Under the posterior,
the gradient of the log-density has mean zero, and its covariance with the position is minus the
identity. For a normal posterior, the two departures are exactly the samples' offset and width.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.base.fields import PyTree, describe, spec_of
from jax_sgmc_data.inference.target import Model, Target, entry_name, loader_of
from jax_sgmc_data.loaders.placement import to_host

# Halfway, roughly, between right samples and those 1.3 times too wide or half a deviation off.
_WIDEST, _FARTHEST = 1.15, 0.27
# The standard deviation that the squared widths of all directions may have.
_MOST_SCATTER = 0.4
_FEWEST_DRAWS = 20
# Every draw sees each batch, so the batches are small.
_PASS_ROWS = 256


class Diagnosis(NamedTuple):
    """What `diagnose` has found. It prints as a sentence.

    Attributes:
        width: The samples' spread over the posterior's, as a root mean square over all directions.
        offset: The root mean square error of their mean, in posterior standard deviations.
        ok: Whether both are near enough to 1 and 0, and no direction is clearly wrong.
        suspect: The name of a parameter that is clearly wrong, if there is one.
    """

    width: float
    offset: float
    ok: bool
    suspect: str | None = None

    def __str__(self) -> str:
        if math.isnan(self.width):
            return "The samples are wrong: some of them, or the gradients there, are not finite."
        figures = (
            f"they are {self.width:.2f} times as wide as the posterior, and their mean is off by "
            f"{self.offset:.2f} standard deviations"
        )
        if self.ok:
            return f"The samples pass: {figures}."
        worst = f" The worst is {self.suspect}." if self.suspect else ""
        if _pass(self.width, self.offset):
            figures = f"on average {figures}, but some directions are far worse"
        remedy = "more steps, a longer burn-in, or a preconditioner"
        if self.width > _WIDEST:
            remedy = "a smaller step size, larger batches, or control variates"
        if self.width < 0.5:
            remedy += ", and make sure that no parameter has bounds"
        return f"The samples are wrong: {figures}.{worst} Try {remedy}."


def diagnose(
    logprior: Callable[[PyTree], Any],
    loglikelihood: Callable[[PyTree, PyTree], Any],
    data: Any,
    samples: PyTree,
    *,
    draws: int = 200,
) -> Diagnosis:
    """Tells whether any sampler's positions are the posterior's, with no run to compare them with.

    It takes the gradient over all rows at some of the draws, in one pass. It checks means and
    spreads, so it cannot see a wrong shape, or a mode that no chain has found.

    Args:
        logprior: As for `posterior`. Every parameter ranges over all real numbers.
        loglikelihood: As for `posterior`.
        data: As for `posterior`.
        samples: Positions on the axes `[chain, draw, ...]`, without their burn-in.
        draws: How many of them to use, spread evenly. It holds a few copies of that many.

    >>> y = np.zeros(100)  # The posterior of their mean is normal, with a deviation of 0.1.
    >>> too_wide = np.random.default_rng(0).normal(0, 0.2, size=(4, 500))
    >>> print(jsd.diagnose(lambda t: 0.0, lambda t, y: -((y - t) ** 2) / 2, y, too_wide))
    The samples are wrong: they are 2.01 times as wide as the posterior, and their mean is off by
    0.06 standard deviations...
    """
    draws = whole_number("draws", draws, _FEWEST_DRAWS)
    samples = jax.tree.map(lambda x: x if isinstance(x, np.ndarray) else to_host(x), samples)
    chains, length = _chains_and_draws(samples)
    # In the order of time, so that the two halves below are far apart in each chain.
    turns = np.arange(min(draws, chains * length))
    places = turns % chains, turns * length // len(turns)
    with jax.transfer_guard("allow"):
        model = Model(logprior, loglikelihood, jax.tree.map(lambda x: x[0, 0], samples))
        positions = _vectors(samples, places).astype(model.start.dtype)
        with loader_of(data, _PASS_ROWS) as loader:
            try:
                gradients = to_host(Target.of(loader, model).compute(_gradients, positions))
            except (TypeError, ValueError, IndexError) as error:
                one = describe(spec_of(samples, 2))
                error.add_note(f"samples has the axes [chain, draw, ...], so a position is {one}.")
                raise
    if not (_are_finite(samples) and np.isfinite(gradients).all()):
        return Diagnosis(math.nan, math.nan, False)
    suspect = (
        _marginal_suspect(positions, gradients) if 2 * positions.shape[1] <= len(turns) else None
    )
    is_even = _is_even(positions, gradients)
    if 10 * positions.shape[1] <= len(positions):
        positions, gradients = _like_all(positions, gradients, _vectors(samples, np.s_[:, :]))
    width, offset = _width_and_offset(positions, gradients)
    suspect = own if (own := _suspect(positions, gradients)) is not None else suspect
    ok = _pass(width, offset) and is_even and suspect is None
    is_named = suspect is not None and positions.shape[1] > 1
    name = entry_name(spec_of(samples, 2), suspect or 0) if is_named else None
    return Diagnosis(width, offset, ok, name)


def _pass(width: float, offset: float) -> bool:
    return 1 / _WIDEST < width < _WIDEST and offset < _FARTHEST


def _are_finite(samples: PyTree) -> bool:
    """It looks at a few draws at a time, since they may be larger than memory."""
    for x in jax.tree.leaves(samples):
        pieces = np.array_split(x, min(x.shape[1], 1 + x.size // 2**22), axis=1)
        if not all(np.isfinite(piece).all() for piece in pieces):
            return False
    return True


def _chains_and_draws(samples: PyTree) -> tuple[int, int]:
    shapes = {x.shape[:2] for x in jax.tree.leaves(samples)}
    shape: Any = shapes.pop() if len(shapes) == 1 else ()
    if len(shape) < 2 or math.prod(shape) < _FEWEST_DRAWS:
        raise ValueError(
            f"samples has the shapes {jax.tree.map(np.shape, samples)}, but each array needs the "
            f"axes [chain, draw, ...], with at least {_FEWEST_DRAWS} draws in all. For one chain, "
            "add the first axis with jax.tree.map(lambda x: x[None], samples)."
        )
    return shape[0], shape[1]


def _vectors(samples: PyTree, places: Any) -> np.ndarray:
    """The samples at some chains and draws, as a matrix with a row for each."""
    leaves = jax.tree.leaves(samples)
    return np.concatenate([x[places].reshape(-1, math.prod(x.shape[2:])) for x in leaves], axis=1)


def _gradients(target: Target, positions: jax.Array) -> jax.Array:
    def density(position: jax.Array) -> jax.Array:
        return target.model.prior(position) + target.sum(target.model.likelihood, position)

    return jax.vmap(jax.grad(density))(positions)


def _like_all(
    positions: np.ndarray, gradients: np.ndarray, everything: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Moves the chosen draws to the mean and covariance of all, and their gradients along.

    With few parameters, the luck of the choice would else be as large as the faults to be found.
    """

    def root(x: np.ndarray) -> np.ndarray:
        return np.linalg.cholesky(np.atleast_2d(np.cov(x, rowvar=False, ddof=0, dtype=float)))

    try:
        chosen, whole = root(positions), root(everything)
    except np.linalg.LinAlgError:  # The samples do not move in some direction, which will show.
        return positions, gradients
    mean = positions.mean(axis=0, dtype=float)
    standard = np.linalg.solve(chosen, (positions - mean).T).T
    moved = everything.mean(axis=0, dtype=float) + standard @ whole.T
    slopes = standard.T @ gradients / len(standard)
    return moved, gradients + (np.linalg.solve(chosen, (moved - mean).T).T - standard) @ slopes


def _centred(x: np.ndarray) -> np.ndarray:
    return x - x.mean(axis=0, dtype=float).astype(x.dtype)


def _width_and_offset(positions: np.ndarray, gradients: np.ndarray) -> tuple[float, float]:
    count, size = positions.shape
    products = np.einsum("ij,ij->i", _centred(positions), _centred(gradients))
    variance = max(0.0, -float(products.sum(dtype=float)) / (count - 1) / size)
    # The squared offset is `mean gradient @ covariance @ mean gradient`. With many parameters, a
    # draw times its own gradient would drown that. So one half of the draws gives the covariance,
    # and pairs of different draws from the other give the mean gradient twice.
    squares = []
    for here, there in (np.s_[: count // 2, count // 2 :], np.s_[count // 2 :, : count // 2]):
        crossed = (_centred(positions[here]) @ gradients[there].T).astype(float)
        pairs = np.square(crossed.sum(axis=1)) - np.square(crossed).sum(axis=1)
        squares.append(pairs.mean() / (crossed.shape[1] * (crossed.shape[1] - 1)))
    if 10 * size <= count:  # Then all draws can serve for both, with less noise.
        squares = [np.square(_centred(positions) @ gradients.mean(axis=0)).mean()]
    squared = max(0.0, float(np.mean(squares))) / size / variance if variance else math.inf
    return math.sqrt(variance), math.sqrt(squared)


def _suspect(positions: np.ndarray, gradients: np.ndarray) -> int | None:
    """The parameter whose own identities fail most, if beyond doubt. An average could hide it."""
    count, size = positions.shape
    doubt = _doubt(count, size)
    products = -_centred(positions) * _centred(gradients)
    variance, noise = products.mean(axis=0), doubt * np.maximum(products.std(axis=0), 1)
    too_wide = (variance - noise) / _WIDEST**2 - 1
    too_narrow = 1 - (variance + noise) * _WIDEST**2
    spread = np.maximum(gradients.std(axis=0), np.finfo(gradients.dtype).tiny ** 0.5)
    off = np.abs(gradients.mean(axis=0)) / spread - doubt - _FARTHEST / 2
    faults = np.maximum.reduce([too_wide, too_narrow, off])
    return int(faults.argmax()) if faults.max() > 0 else None


def _doubt(count: int, size: int) -> float:
    """How far the worst of `size` means of `count` standard normal terms may be off by chance."""
    return (math.sqrt(2 * math.log(size)) + 3) / math.sqrt(count)


def _is_even(positions: np.ndarray, gradients: np.ndarray) -> bool:
    """Whether the width is about the same in all directions.

    Samples that ignore correlations, as a mean-field approximation's do, satisfy each parameter's
    own identity. But the eigenvalues of the whole covariance then scatter. Their mean square is the
    trace of a product of two such covariances, one from each half of the draws.
    """
    half, size = len(positions) // 2, positions.shape[1]
    (x, g), (y, h) = (
        (_centred(positions[part]), _centred(gradients[part])) for part in np.s_[:half, half:]
    )
    terms = (x @ h.T).astype(float) * (g @ y.T) / size
    noise = math.sqrt((terms.mean(axis=0).var() + terms.mean(axis=1).var()) / half)
    squared_mean = (x * g).sum(dtype=float) * (y * h).sum(dtype=float) / terms.size / size**2
    return bool(terms.mean() - squared_mean < _MOST_SCATTER**2 + 3 * noise)


def _marginal_suspect(positions: np.ndarray, gradients: np.ndarray) -> int | None:
    """The parameter whose mean or spread is furthest from what the gradients imply, if clearly so.

    A regression of the gradients on the positions gives the posterior's precision. Its inverse sees
    along a narrow ridge, where each parameter's own identities do not.
    """
    count, size = positions.shape
    if not (spread := positions.std(axis=0, dtype=float)).all():
        return None
    x, g = _centred(positions) / spread, gradients * spread
    try:
        precision = -np.linalg.lstsq(x, _centred(g))[0]
        covariance = np.linalg.inv(precision)
    except np.linalg.LinAlgError:
        return None
    # What the regression leaves over, as it bears on each parameter, says how sure this is.
    left = (_centred(g) + x @ precision) @ covariance
    pull = count * np.linalg.pinv(x).T @ covariance.T
    variance, doubt = np.abs(np.diag(covariance)), _doubt(count - size, size)
    width_noise = doubt * (math.sqrt(2) + (left * pull).std(axis=0) / variance)
    width = np.abs(np.log(variance)) - 2 * math.log(_WIDEST) - width_noise
    offset = (np.abs(g.mean(axis=0) @ covariance) - doubt * left.std(axis=0)) / np.sqrt(variance)
    faults = np.maximum(width, offset - doubt - _FARTHEST / 2)
    return int(faults.argmax()) if faults.max() > 0 else None
