"""`posterior` itself: it checks the call, warms up or goes on, and judges the draws."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.base.extras import import_extra
from jax_sgmc_data.base.fields import PyTree, spec_of
from jax_sgmc_data.base.traces import is_compiling
from jax_sgmc_data.base.warning import warn
from jax_sgmc_data.inference.exact.frame import check_start
from jax_sgmc_data.inference.exact.minibatch import Misses
from jax_sgmc_data.inference.exact.transition import Chains, transition
from jax_sgmc_data.inference.exact.warm_up import Tuning, warm_up
from jax_sgmc_data.inference.runs import Run, SamplerCall
from jax_sgmc_data.inference.target import Model, Target, entry_name, loader_of
from jax_sgmc_data.loaders.loader import in_row_order
from jax_sgmc_data.loaders.placement import to_host

MOST_PARAMETERS = 5000
# Fewer rows leave a core idle, and more fall out of its cache.
PASS_ROWS = 2**14

# Beyond these, the draws get a warning. The second is for each chain.
_WORST_R_HAT, _FEWEST_EFFECTIVE = 1.02, 100
_MOST_JUDGED = 2**22


def posterior(
    logprior: Callable[[PyTree], Any],
    loglikelihood: Callable[[PyTree, PyTree], Any],
    data: Any,
    start: PyTree,
    path: str | os.PathLike[str] | None = None,
    *,
    draws: int = 1000,
    chains: int = 4,
    seed: Any = 0,
    progress: bool = False,
    overwrite: bool = False,
) -> Run:
    """Exact draws from a posterior over many rows, with nothing to tune.

    Trajectories of HMC follow a minibatch, and one pass over all rows accepts or rejects them. It
    warns if the chains disagree, mix slowly or diverge. It takes up to 5,000 parameters, and needs
    the extra `posterior`.

    Args:
        logprior: `logprior(position)`, a scalar. Every parameter ranges over all real numbers.
        loglikelihood: `loglikelihood(position, row)`, a scalar for one row.
        data: Arrays or a `Dataset`. Or a loader, which then says where the rows live; its order
            and batch size play no part.
        start: A rough position, as any pytree of arrays.
        path: A folder, as for `run`. Called again, it goes on there without another warm-up.
        draws: The number of draws of each chain, after warm-up.
        chains: The number of chains. They share each pass.
        seed: Decides all that is random.
        progress: Shows the stage of warm-up, and then a bar.
        overwrite: Starts afresh in a folder that holds a run.

    Returns:
        A `Run` whose samples have the structure of `start`, on the axes `[chain, draw]`.

    >>> heights = np.random.default_rng(0).normal(170, 10, size=10_000)
    >>> def loglikelihood(mean, height):
    ...     return -(((height - mean) / 10) ** 2) / 2
    >>> fit = jsd.posterior(lambda mean: 0.0, loglikelihood, heights, start=0.0)
    >>> fit.samples.shape, f"{fit.samples.mean():.1f} ± {fit.samples.std():.1f}"
    ((4, 1000), '170.1 ± 0.1')
    """
    model = Model(logprior, loglikelihood, start)
    options = {"draws": draws, "chains": chains, "seed": seed}
    return sample(model, data, path, **options, progress=progress, overwrite=overwrite)


def sample(
    model: Model,
    data: Any,
    path: str | os.PathLike[str] | None,
    *,
    draws: int = 1000,
    chains: int = 4,
    seed: Any = 0,
    progress: bool = False,
    overwrite: bool = False,
) -> Run:
    """`posterior`, for a model in any form."""
    for package in ("blackjax", "optax"):
        import_extra(package, "posterior", "posterior")
    draws, chains = whole_number("draws", draws), whole_number("chains", chains)
    if is_compiling():
        raise TypeError("posterior tunes itself in Python, so it cannot be called inside jit.")
    if len(model.start) > MOST_PARAMETERS:
        raise ValueError(
            f"the model has {len(model.start):,} parameters, but posterior takes at most "
            f"{MOST_PARAMETERS:,}, since it works with their whole matrix of curvatures. Sample "
            "with jsd.run and a stochastic-gradient sampler, and check that with jsd.diagnose."
        )
    with jax.transfer_guard("allow"), loader_of(data, PASS_ROWS) as loader:
        target = Target.of(loader, model)
        # Each step fetches its own rows. The run's loader only says which data that is.
        call = SamplerCall(
            in_row_order(loader, 8), model.computation(spec_of(loader.spec, 1)), chains, seed
        )
        carry = call.last_carry(path, bool(overwrite))
        minibatches = None
        if carry is None:
            check_start(target)
            with _stages(progress) as report:
                tuning, warmed, minibatches = warm_up(target, chains, call.key, report)
            carry = tuning, warmed
        elif batch_size := int((tuning := carry[0]).batch_size):
            minibatches = Misses(target, tuning.frame.centre, tuning.probes).minibatches(batch_size)

        def step(carry: Any, batch: Any, info: Any, key: jax.Array) -> Any:
            return target.compute(_draw, *carry, minibatches, key)

        carry = jax.tree.map(to_host, carry)
        run = call.run(step, carry, path, draws, bool(progress), bool(overwrite))
    _warn_if_poor(run)
    return run


def _draw(target: Target, tuning: Tuning, chains: Chains, minibatches: Any, key: jax.Array) -> Any:
    chains, trial = transition(target, tuning.frame, minibatches, tuning.stride, chains, key)
    samples = jax.vmap(target.model.sample)(tuning.frame.at(chains.z))
    return (tuning, chains), (samples, trial.statistics)


@contextlib.contextmanager
def _stages(progress: bool) -> Iterator[Callable[[str], None]]:
    from tqdm.auto import tqdm

    if not progress:
        yield lambda stage: None
        return
    with tqdm(bar_format="{desc} [{elapsed}]", leave=False) as line:
        yield line.set_description_str


def _warn_if_poor(run: Run) -> None:
    chains, draws = run.statistics["diverging"].shape
    problems = []
    if diverged := int(run.statistics["diverging"].sum()):
        problems.append(f"{diverged} of {chains * draws} trajectories diverged")
    if draws < 8:
        problems.append(f"{draws} draws are too few to judge")
    else:
        r_hat, effective = _diagnostics(run.samples)
        spec = spec_of(run.samples, 2)
        # Of many parameters, some have a high R-hat by chance, the more so in a short run.
        if not r_hat.max() < _WORST_R_HAT + 10 / draws:
            name = entry_name(spec, int(r_hat.argmax()))
            problems.append(f"the chains disagree on {name}, whose R-hat is {r_hat.max():.2f}")
        if not effective.min() >= _FEWEST_EFFECTIVE * chains:
            name = entry_name(spec, int(effective.argmin()))
            problems.append(f"{name} has only {effective.min():.0f} effective draws")
    if not problems:
        return
    warn(
        f"do not trust these samples yet: {', and '.join(problems)}. Ask for more draws. If that "
        "does not help, or there are divergences, change the model: write the effects of small "
        "groups as a scale times a standard normal, move bounded parameters to the whole line, and "
        "give a prior to any that the data leaves open. With many millions of rows, turn on "
        "jax_enable_x64.",
        RuntimeWarning,
    )


def _diagnostics(samples: PyTree) -> tuple[np.ndarray, np.ndarray]:
    """Each entry's split R-hat and effective draws, the worse of those of its value and spread.

    Both are of ranks, as in Vehtari et al. (arXiv 1903.08008).
    """
    values = np.concatenate([x.reshape(*x.shape[:2], -1) for x in jax.tree.leaves(samples)], 2)
    half = values.shape[1] // 2
    values = np.moveaxis(values[:, : 2 * half], 2, 0).reshape(values.shape[2], -1)
    found = []
    for part in np.array_split(values, min(-(-values.size // _MOST_JUDGED), len(values))):
        both = np.stack([part, np.abs(part - np.median(part, axis=1, keepdims=True))])
        # XLA sorts far more slowly on a CPU. Ties keep their order, so a stuck chain shows.
        ranks = both.argsort(kind="stable").argsort()
        shares = (ranks + 5 / 8) / (part.shape[1] + 1 / 4)
        found.append(np.asarray(_judged(shares.reshape(2, len(part), -1, half))))
    r_hat, effective = np.concatenate(found, axis=1)
    # A model may fix some entries, such as the zeros of a triangular matrix.
    is_fixed = (values == values[:, :1]).all(axis=1)
    is_fixed &= not is_fixed.all()
    return np.where(is_fixed, 1, r_hat), np.where(is_fixed, np.inf, effective)


@jax.jit
def _judged(shares: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`shares` are ranks between 0 and 1, on the axes `[kind, entry, chain, draw]`."""
    from blackjax import diagnostics

    x = jax.scipy.special.ndtri(shares)
    r_hat = diagnostics.potential_scale_reduction(x, 2, 3).reshape(2, -1)
    return r_hat.max(axis=0), diagnostics.effective_sample_size(x, 2, 3).reshape(2, -1).min(axis=0)
