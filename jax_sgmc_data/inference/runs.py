"""`run`: chains that write their samples to disk, and go on where they were stopped.

This file decides when things happen. `chains.py` takes the steps, and `run_folder.py` stores them.
"""

import contextlib
import dataclasses
import json
import numbers
import os
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.base.extras import import_extra
from jax_sgmc_data.base.failures import Failure, attempt
from jax_sgmc_data.base.fields import PyTree, describe, field_path, spec_of
from jax_sgmc_data.base.traces import holds_tracer, is_compiling
from jax_sgmc_data.inference.chains import (
    NOT_TRACEABLE,
    Advance,
    Chains,
    Settings,
    checked_carry,
    has_weak_types,
    team_of,
)
from jax_sgmc_data.inference.data_summary import summarize
from jax_sgmc_data.inference.run_folder import Checkpoint, Manifest, RunFolder, RunWriter
from jax_sgmc_data.inference.stored_trees import leaves_of, outline_of, plain, rebuild, with_keys
from jax_sgmc_data.loaders import processes
from jax_sgmc_data.loaders.loader import Loader, plan_and_store
from jax_sgmc_data.loaders.placement import Placement, to_host
from jax_sgmc_data.loaders.state import MiniBatchInformation
from jax_sgmc_data.orders.hashing import digest
from jax_sgmc_data.orders.keys import chain_keys, seed_key

_MOST_STEPS = 2**62
# Steps are taken in rounds, between which a checkpoint can be written. The first round is one step,
# and later ones grow until they take about this long.
_ROUND_SECONDS = 0.25
_SHORTEST_ROUND_SECONDS = 0.02
_MOST_GROWTH = 32

_SHARED_FOLDER = "Give every process the same folder, on a file system that they share."


class Run:
    """What `run` has written, as of one checkpoint. `run` and `open_run` return it.

    Attributes:
        samples: The kept outputs, in the structure of one output. Each is a read-only NumPy array
            that stays on disk, with the axes `[draw, ...]`, or with `chains`, `[chain, draw, ...]`.
        carry: The carry after the last step.
        steps: The number of steps done, burn-in included.
    """

    def __init__(self, samples: PyTree, carry: PyTree, steps: int, chains: int | None) -> None:
        """`samples` has the draws on the first axis, as the files do."""
        self.samples = jax.tree.map(lambda x: x.swapaxes(0, 1), samples) if chains else samples
        self.carry = carry
        self.steps = steps
        self._chains = chains

    def to_arviz(self) -> Any:
        """The samples as the `posterior` of a `DataTree`, or before ArviZ 1, an `InferenceData`.

        A variable is named by its place in the output, as in `layer.bias`. An output that is one
        array is called `output`. It needs the extra `arviz`.
        """
        arviz = import_extra("arviz", "arviz", "to_arviz")
        posterior: dict[str, np.ndarray] = {}
        for path, x in jax.tree.leaves_with_path(self.samples):
            name = field_path(path).replace("/", ".") or "output"
            is_axis = name in ("chain", "draw") or name.rpartition("_dim_")[0] in posterior
            if name in posterior or is_axis:
                raise ValueError(
                    f"ArviZ needs a name of its own for each array, but {name!r} is taken. Pass "
                    "the samples to arviz.from_dict under other names."
                )
            x = x if x.dtype.isbuiltin == 1 else x.astype(np.float32)  # bfloat16 and its kin.
            posterior[name] = x if self._chains else x[None]
        if not posterior:
            raise ValueError("this run has no samples for ArviZ, since its step has no output.")
        if arviz.__version__.startswith("0."):
            return arviz.from_dict(posterior=posterior)
        return arviz.from_dict({"posterior": posterior})

    def __repr__(self) -> str:
        return f"Run({self.steps} steps, samples={describe(spec_of(self.samples))})"


def run(
    loader: Loader,
    step: Callable[[Any, Any, MiniBatchInformation, jax.Array], tuple[Any, Any]],
    carry: PyTree,
    path: str | os.PathLike[str],
    *,
    steps: int,
    seed: Any = 0,
    chains: int | None = None,
    count: int | None = None,
    burn_in: int = 0,
    thin: int = 1,
    checkpoint_seconds: float = 60,
    progress: bool = False,
) -> Run:
    """Runs chains, and writes their outputs into the folder `path`. Called again, it goes on.

    A kill, Ctrl-C or a full disk loses at most the work since the last checkpoint. The samples are
    those of an unbroken run, bit for bit, given the same kind of loader, devices and JAX version.

    Args:
        loader: A `DeviceLoader` or a `HostLoader`.
        step: `step(carry, batch, info, key) -> (carry, output)`, for one chain. The key depends
            only on the seed, the chain and the step's number.
        carry: The first carry, which is any pytree of arrays. When a run goes on, this gives only
            the structure and the devices, and the values come from the folder.
        path: A new or empty folder, or that of an earlier call with the same arguments.
        steps: The number of steps in all, burn-in included. A run that has this many or more is
            returned as it is.
        seed: Decides the keys, and the batches, which are those of `init_state(seed, chains)`.
        chains: Runs this many chains. Each array of `carry` then has that first axis.
        count: Gives each step this many batches and infos, stacked as by `get_batch`.
        burn_in: The number of outputs to drop at the start.
        thin: Keeps `outputs[burn_in:][thin - 1 :: thin]`.
        checkpoint_seconds: The time between checkpoints. There is also one at the end.
        progress: Shows a bar with the time left.

    >>> loader = jsd.DeviceLoader(np.arange(10), batch_size=2, order=jsd.Sequential())
    >>> def step(total, batch, info, key):
    ...     return total + batch.sum(), batch[0]
    >>> jsd.run(loader, step, 0, "sums", steps=3).samples.tolist()
    [0, 2, 4]
    >>> longer = jsd.run(loader, step, 0, "sums", steps=5)  # It takes two more steps.
    >>> longer.samples.tolist(), int(longer.carry)
    ([0, 2, 4, 6, 8], 45)
    """
    _check_call(loader, step, checkpoint_seconds, (carry, seed))
    plan, store = plan_and_store(loader)
    steps = whole_number("steps", steps, 0, _MOST_STEPS)
    settings = Settings(
        chains=None if chains is None else whole_number("chains", chains),
        count=None if count is None else whole_number("count", count, 1, plan.whole.most_steps),
        burn_in=whole_number("burn_in", burn_in, 0, _MOST_STEPS),
        thin=whole_number("thin", thin),
    )
    key = to_host(seed_key(seed))
    keys = chain_keys(key, settings.chains) if settings.chains else key[None]
    carry = checked_carry(carry, settings.chains)
    team, folder = team_of(plan, carry), RunFolder(path)

    with processes.together(team):
        found = folder.manifest()
        saved = folder.checkpoint(found) if found else None
    wanted = _describe(loader, settings, key)
    _check_processes_agree(team, wanted, steps, folder, saved)
    with processes.together(team):
        # Check what is known before `step` is traced, which another loader or carry could make
        # fail with a less helpful error. A Python number gets its type only from that trace.
        if found:
            typed = found.carry if has_weak_types(carry) else outline_of(carry)
            folder.check(found, wanted._replace(carry=typed, output=found.output))
    running = Chains(store, plan, step, settings, keys, carry, saved.steps if saved else 0)
    wanted = wanted._replace(carry=outline_of(running.carry), output=outline_of(running.draw_spec))
    with processes.together(team):
        if found:
            folder.check(found, wanted)
    if saved:
        running.restore(saved.carry)

    session = _Session(folder, wanted, running, saved)
    del saved  # Its copy of the carry could be large.
    session.run_to(steps, checkpoint_seconds, bool(progress))
    draws = folder.samples(wanted, session.steps)
    samples = jax.tree.unflatten(jax.tree.structure(running.draw_spec), draws)
    return Run(samples, running.carry, session.steps, settings.chains)


def open_run(path: str | os.PathLike[str]) -> Run:
    """The run in the folder `path` as of its last checkpoint, even while it is being written.

    Its carry holds NumPy arrays and typed keys. Dicts, lists, tuples and imported named tuples keep
    their types. Any other class comes back as a plain container of its arrays, by the same names.

    >>> loader = jsd.DeviceLoader(np.arange(10.0), batch_size=5)
    >>> def step(carry, batch, info, key):
    ...     return carry, {"mean": batch.mean()}
    >>> _ = jsd.run(loader, step, None, "means", steps=30, chains=4, thin=3)
    >>> jsd.open_run("means")
    Run(30 steps, samples={'mean': float32[4, 10]})
    """
    folder = RunFolder(path)
    manifest = folder.manifest()
    saved = manifest and folder.checkpoint(manifest)
    if not (manifest and saved):
        raise FileNotFoundError(
            f"there is no run in {folder.path}. Check the path, or wait for the run to begin."
        )
    samples = rebuild(manifest.output, iter(folder.samples(manifest, saved.steps)))
    carry = rebuild(manifest.carry, iter(with_keys(leaves_of(manifest.carry), saved.carry)))
    return Run(samples, carry, saved.steps, manifest.settings["chains"])


class _Session:
    """One call of `run`. Every process of the team goes through it, and the first one writes."""

    def __init__(
        self, folder: RunFolder, manifest: Manifest, chains: Chains, saved: Checkpoint | None
    ) -> None:
        self._folder = folder
        self._manifest = manifest
        self._chains = chains
        self._team = chains.team
        self._writer: RunWriter | None = None
        self._is_new = saved is None
        self._saved_steps = saved.steps if saved else 0
        none_yet = np.full(manifest.settings["chains"] or 1, -1, np.int64)
        # It is replaced whole, so that Ctrl-C finds a carry and a step count that belong together.
        self._latest = Advance(
            self._saved_steps, chains.carry, [], saved.not_finite if saved else none_yet
        )

    @property
    def steps(self) -> int:
        return self._latest.steps

    def run_to(self, steps: int, checkpoint_seconds: float, progress: bool) -> None:
        from tqdm.auto import tqdm

        with contextlib.ExitStack() as stack:
            self._begin(stack)
            if self.steps >= steps:
                return
            self._chains.compile()
            bar = None
            if progress and self._writer:
                bar = stack.enter_context(tqdm(total=steps, initial=self.steps, unit="step"))
            try:
                self._take_rounds(steps, checkpoint_seconds, bar)
            except KeyboardInterrupt:
                if not self._team.spans_processes:  # Saving would wait for all of them.
                    self._save()
                raise
            except OSError as error:
                error.add_note(
                    f"The run in {self._folder.path} is safe up to step {self._saved_steps}. Mend "
                    "the cause, and call run again to go on from there."
                )
                raise

    def _begin(self, stack: contextlib.ExitStack) -> None:
        start = self._checkpoint()
        with processes.together(self._team):
            if _first_process(self._team) == jax.process_index():
                writing = self._folder.writing(self._manifest, start, self._is_new)
                self._writer = stack.enter_context(writing)
        with processes.together(self._team):
            if not (self._writer or self._folder.manifest()):
                raise FileNotFoundError(f"{self._folder.path} holds no run. {_SHARED_FOLDER}")

    def _take_rounds(self, steps: int, checkpoint_seconds: float, bar: Any) -> None:
        aim = min(max(checkpoint_seconds, _SHORTEST_ROUND_SECONDS), _ROUND_SECONDS)
        length, saved_at = 1, time.monotonic()
        while self.steps < steps:
            length = min(length, steps - self.steps)
            started = time.monotonic()
            self._take_round(length)
            now = time.monotonic()
            if bar is not None:
                bar.update(length)
            growth = aim / max(now - started, aim / _MOST_GROWTH)
            length, due = max(1, int(length * growth)), now - saved_at >= checkpoint_seconds
            if self._team.spans_processes:  # Their clocks differ, so all follow the first.
                (length, due), *_ = processes.exchange(self._team, [length, bool(due)]).values()
            if due or self.steps == steps:
                self._save()
                saved_at = time.monotonic()

    def _take_round(self, length: int) -> None:
        failure: Failure | None = None
        before = self._latest.not_finite
        for leg in self._chains.advance(length):
            if self._writer and leg.draws and not failure:
                failure = attempt(self._writer.add, leg.steps, leg.draws)
            # Other processes need this one for the rest of the round, so an error has to wait.
            if not failure:
                known = self._latest.not_finite
                not_finite = np.where(known < 0, leg.not_finite, known)
                self._latest = leg._replace(draws=[], not_finite=not_finite)
        with processes.together(self._team):
            if failure:
                raise failure.error
        for chain in np.flatnonzero(self._latest.not_finite != before):
            first = self._latest.not_finite[chain]
            warnings.warn(
                f"the output of chain {chain} is not finite at step {first}, counting both from 0. "
                "The run goes on. If the sampler has diverged, start a new run with a smaller step "
                "size.",
                RuntimeWarning,
                stacklevel=5,
            )

    def _checkpoint(self) -> Checkpoint:
        steps, carry, _, not_finite = self._latest
        return Checkpoint(steps, [to_host(x) for x in jax.tree.leaves(plain(carry))], not_finite)

    def _save(self) -> None:
        checkpoint = self._checkpoint()
        with processes.together(self._team):
            if self._writer:
                self._writer.save(checkpoint)
        self._saved_steps = checkpoint.steps


def _first_process(team: Placement) -> int:
    if team.mesh is None:
        return jax.process_index()
    return min(device.process_index for device in team.mesh.devices.flat)


def _check_call(loader: Any, step: Any, checkpoint_seconds: Any, values: PyTree) -> None:
    if not isinstance(loader, Loader):
        raise TypeError(
            f"loader must be a DeviceLoader or a HostLoader, but is a {type(loader).__name__}."
        )
    if not callable(step):
        raise TypeError(f"step must be a function, but is {step!r:.200}.")
    if isinstance(checkpoint_seconds, bool) or not isinstance(checkpoint_seconds, numbers.Real):
        raise TypeError(f"checkpoint_seconds must be a number, but is {checkpoint_seconds!r}.")
    if not float(checkpoint_seconds) >= 0:
        raise ValueError(f"checkpoint_seconds must be at least 0, but is {checkpoint_seconds}.")
    if holds_tracer((loader, values)) or is_compiling():
        raise TypeError(NOT_TRACEABLE)


def _describe(loader: Loader, settings: Settings, key: np.ndarray) -> Manifest:
    """The manifest of a call, but for the carry and the output, whose types the step decides."""
    plan, _ = plan_and_store(loader)
    order, dataset = np.asarray(plan.digests).tolist()
    facts = {
        "key": key.tolist(),
        **dataclasses.asdict(settings),
        "row_count": plan.whole.row_count,
        "batch_size": plan.whole.batch_size,
        "order": order,
        "dataset": dataset,
        "parts": plan.whole.parts,
        "first_slot": 0 if plan.first_slot is None else int(plan.first_slot[0]),
    }
    return Manifest(facts, *summarize(loader), None, None)


def _check_processes_agree(
    team: Placement, manifest: Manifest, steps: int, folder: RunFolder, saved: Checkpoint | None
) -> None:
    if not team.spans_processes:
        return
    mine = [digest(json.dumps([manifest.settings, steps])), saved and saved.steps]
    calls, checkpoints = zip(*processes.exchange(team, mine).values(), strict=True)
    if len(set(calls)) > 1:
        raise ValueError(
            "the processes differ in their loader, steps, seed, chains, count, burn_in or thin. "
            "Call run with the same arguments in all of them."
        )
    if len(set(checkpoints)) > 1:
        raise ValueError(
            f"the processes find checkpoints of {list(checkpoints)} steps in {folder.path}. "
            f"{_SHARED_FOLDER} No other job may write to it."
        )
