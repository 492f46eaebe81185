"""`run`: chains that write their samples to disk, and go on where they were stopped.

This file decides whether a call may go on, by its `recipe.py`. `session.py` decides when things
happen, `chains.py` takes the steps, and `run_folder.py` stores them.
"""

import contextlib
import dataclasses
import functools
import json
import math
import numbers
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.base.extras import import_extra
from jax_sgmc_data.base.fields import PyTree, describe, field_path, spec_of
from jax_sgmc_data.base.likeness import Likeness, Sketch, sketch_of
from jax_sgmc_data.base.operations import Computation
from jax_sgmc_data.base.references import outline_of_code
from jax_sgmc_data.base.traces import holds_tracer, is_compiling
from jax_sgmc_data.base.warning import warn
from jax_sgmc_data.inference.carries import checked_carry, has_weak_types, team_of
from jax_sgmc_data.inference.chains import NOT_TRACEABLE, Advance, Chains, Settings
from jax_sgmc_data.inference.recipe import Recipe, carry_likeness
from jax_sgmc_data.inference.run_folder import Checkpoint, Manifest, RunFolder
from jax_sgmc_data.inference.runs_v1 import other_data
from jax_sgmc_data.inference.session import InMemory, Session
from jax_sgmc_data.inference.stored_trees import (
    leaves_of,
    outline_of,
    plain,
    plain_leaves,
    rebuild,
    with_keys,
)
from jax_sgmc_data.loaders import processes
from jax_sgmc_data.loaders.loader import Loader, plan_and_store
from jax_sgmc_data.loaders.origin import Origin
from jax_sgmc_data.loaders.placement import Placement, to_host
from jax_sgmc_data.loaders.state import MiniBatchInformation
from jax_sgmc_data.orders.hashing import digest
from jax_sgmc_data.orders.keys import chain_keys, seed_key
from jax_sgmc_data.orders.order import Order

_MOST_STEPS = 2**62
# A setting of a run whose one step moves this many chains, and gives samples and statistics.
_SAMPLER_CHAINS = "sampler_chains"
_CHECKPOINT_SECONDS = 60
_SHARED_FOLDER = "Give every process the same folder, on a file system that they share."


class Run:
    """What `run` has written, as of one checkpoint. `run` and `open_run` return it.

    Attributes:
        samples: The kept outputs, in the structure of one output. Each is a read-only NumPy array
            with the axes `[draw, ...]`, or with `chains`, `[chain, draw, ...]`. It stays on disk,
            if the run has a folder.
        carry: The carry after the last step.
        steps: The number of steps done, burn-in included.
        statistics: From `posterior`, what the sampler did in each draw, by the names that ArviZ
            knows, such as `diverging`. `lp` and `energy` leave out a constant. Otherwise empty.
    """

    def __init__(
        self, outputs: PyTree, carry: PyTree, steps: int, settings: dict[str, Any]
    ) -> None:
        """`outputs` has the draws on the first axis, as the files do."""
        self._has_chains = bool(settings["chains"] or _SAMPLER_CHAINS in settings)
        if self._has_chains:
            outputs = jax.tree.map(lambda x: x.swapaxes(0, 1), outputs)
        self.statistics: dict[str, np.ndarray]
        self.samples, self.statistics = outputs if _SAMPLER_CHAINS in settings else (outputs, {})
        self.carry = carry
        self.steps = steps

    def to_arviz(self) -> Any:
        """The samples as the `posterior` of a `DataTree`, or before ArviZ 1, an `InferenceData`.

        A variable is named by its place in the output, as in `layer.bias`. An output that is one
        array is called `output`. Any `statistics` are its `sample_stats`. It needs the extra
        `arviz`.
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
            posterior[name] = x if self._has_chains else x[None]
        if not posterior:
            raise ValueError("this run has no samples for ArviZ, since its step has no output.")
        groups = {"posterior": posterior}
        if self.statistics:
            groups["sample_stats"] = self.statistics
        if arviz.__version__.startswith("0."):
            return arviz.from_dict(**groups)
        return arviz.from_dict(groups)

    def __repr__(self) -> str:
        return f"Run({self.steps} steps, samples={describe(spec_of(self.samples))})"


def run(
    loader: Loader,
    step: Callable[[Any, Any, MiniBatchInformation, jax.Array], tuple[Any, Any]],
    carry: PyTree,
    path: str | os.PathLike[str] | None = None,
    *,
    steps: int,
    seed: Any = 0,
    chains: int | None = None,
    count: int | None = None,
    burn_in: int = 0,
    thin: int = 1,
    checkpoint_seconds: float = _CHECKPOINT_SECONDS,
    progress: bool = False,
    overwrite: bool = False,
    check: bool = True,
) -> Run:
    """Runs chains, and writes their outputs into the folder `path`. Called again, it goes on.

    The folder knows the step, the first carry and the data that made it, and refuses a call in
    which any has changed. A kill or a full disk loses at most the work since the last checkpoint.
    The samples are those of an unbroken run, bit for bit, given the same kind of loader, devices
    and JAX version.

    Args:
        loader: A `DeviceLoader` or a `HostLoader`.
        step: `step(carry, batch, info, key) -> (carry, output)`, for one chain. The key depends
            only on the seed, the chain and the step's number.
        carry: The first carry, which is any pytree of arrays, or the run's own last one. When a
            run goes on, the values come from the folder.
        path: A new or empty folder, or that of an earlier call with the same arguments. Without
            one, the samples stay in memory.
        steps: The number of steps in all, burn-in included. A run that has this many or more is
            returned as it is.
        seed: Decides the keys, and the batches, which are those of `init_state(seed, chains)`.
        chains: Runs this many chains. Each array of `carry` then has that first axis.
        count: Gives each step this many batches and infos, stacked as by `get_batch`.
        burn_in: The number of outputs to drop at the start.
        thin: Keeps `outputs[burn_in:][thin - 1 :: thin]`.
        checkpoint_seconds: The time between checkpoints. There is also one at the end.
        progress: Shows a bar with the time left.
        overwrite: Starts afresh. It removes only a run's own files.
        check: False goes on with another step, first carry or data values, on purpose.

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
    plan, _ = plan_and_store(loader)
    steps = whole_number("steps", steps, 0, _MOST_STEPS)
    settings = Settings(
        chains=None if chains is None else whole_number("chains", chains),
        count=None if count is None else whole_number("count", count, 1, plan.whole.most_steps),
        burn_in=whole_number("burn_in", burn_in, 0, _MOST_STEPS),
        thin=whole_number("thin", thin),
    )
    with jax.transfer_guard("allow"):  # These transfers are what the user asked for.
        key = to_host(seed_key(seed))
        call = _Call(loader, step, settings, key, checked_carry(carry, settings.chains), steps)
        if path is None:
            return call.in_memory(bool(progress))
        return call.in_folder(RunFolder(path), checkpoint_seconds, bool(progress), overwrite, check)


def open_run(path: str | os.PathLike[str]) -> Run:
    """The run in the folder `path` as of its last checkpoint, even while it is being written.

    Its carry holds NumPy arrays and typed keys. Dicts, lists, tuples and imported named tuples keep
    their types. Any other class comes back as a plain container of its arrays, by the same names.
    A dict's key comes back as text unless it is a number.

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
    return Run(samples, carry, saved.steps, manifest.settings)


class SamplerCall:
    """`run`, for a sampler of the library's own, whose step moves all `chains` together.

    A folder knows such a run by its `model` and not by its step, which differs with the tuning and
    with where the rows live. The step's output is the samples and the statistics of all chains.
    """

    def __init__(self, loader: Loader, model: Computation, chains: int, seed: Any) -> None:
        self._loader, self._sampler = loader, _Sampler(model, chains)
        self._words = to_host(seed_key(seed))
        self.key = jax.random.wrap_key_data(jax.numpy.asarray(self._words), impl="threefry2x32")

    def last_carry(self, path: str | os.PathLike[str] | None, overwrite: bool) -> PyTree:
        """That of the run to go on with, if there is one. It refuses another model's folder."""
        return None if path is None else self._call(None, None, 0).last_carry(path, overwrite)

    def run(
        self, step: Any, carry: PyTree, path: Any, steps: int, progress: bool, overwrite: bool
    ) -> Run:
        call = self._call(step, checked_carry(carry, None), steps)
        if path is None:
            return call.in_memory(progress)
        return call.in_folder(RunFolder(path), _CHECKPOINT_SECONDS, progress, overwrite, True)

    def _call(self, step: Any, carry: PyTree, steps: int) -> "_Call":
        settings = Settings(chains=None, count=None, burn_in=0, thin=1)
        return _Call(self._loader, step, settings, self._words, carry, steps, self._sampler)


class _Sampler(NamedTuple):
    model: Computation
    chains: int


class _Call:
    """One call of `run`, with checked arguments. Every process of the team goes through it."""

    def __init__(
        self,
        loader: Loader,
        step: Any,
        settings: Settings,
        key: Any,
        carry: PyTree,
        steps: int,
        sampler: _Sampler | None = None,
    ) -> None:
        self._sampler = sampler
        self._loader, self._step, self._settings = loader, step, settings
        self._key, self._carry, self._steps = key, carry, steps
        self._plan, self._store = plan_and_store(loader)
        self._team = team_of(self._plan, carry)

    def last_carry(self, path: str | os.PathLike[str], overwrite: bool) -> PyTree:
        folder = RunFolder(path)
        with processes.together(self._team):
            found, saved = _found_in(folder, overwrite)
            if not (found and saved):
                return None
            folder.check(found, self._manifest()._replace(carry=found.carry, output=found.output))
            if self._sampler and saved.recipe:
                change = self._sampler.model.difference(saved.recipe.step)
                self._refuse(folder, change and f"another model ({change})")
        return rebuild(found.carry, iter(saved.carry))

    def in_memory(self, progress: bool) -> Run:
        manifest = self._manifest()
        _check_processes_agree(self._team, manifest, self._steps, None)
        chains = self._chains(0)
        writer = InMemory(jax.tree.leaves(chains.draw_spec), manifest.draws_after(self._steps))
        session = Session(chains, self._start(chains, None), writer, None, _warn_of_not_finite)
        session.run_to(self._steps, math.inf, progress)
        return self._result(chains, session, writer.samples(self._steps))

    def in_folder(
        self, folder: RunFolder, seconds: float, progress: bool, overwrite: bool, check: bool
    ) -> Run:
        team = self._team
        with processes.together(team):
            found, saved = _found_in(folder, overwrite)
        manifest = self._manifest()
        _check_processes_agree(team, manifest, self._steps, saved)
        with processes.together(team):
            # Check what is known before `step` is traced, which another loader or carry could make
            # fail with a less helpful error. A Python number gets its type only from that trace.
            if found:
                if saved and self._has_same_chances(saved.recipe):
                    manifest.settings["order"] = found.settings["order"]
                typed = found.carry if has_weak_types(self._carry) else outline_of(self._carry)
                folder.check(found, manifest._replace(carry=typed, output=found.output))
        # Before a call can change what it refers to.
        code = outline_of_code(None if self._sampler else self._step)
        chains = self._chains(saved.steps if saved else 0)
        manifest = manifest._replace(
            carry=outline_of(chains.carry), output=outline_of(chains.draw_spec)
        )
        given = carry_likeness(chains.carry, plain_leaves(chains.carry))
        with processes.together(team):
            if found:
                folder.check(found, manifest)
            if saved and not self._steps:  # It only opens the run.
                recipe = saved.recipe
            else:
                step = (
                    self._sampler.model if self._sampler else Computation(chains.operations(), code)
                )
                recipe = self._recipe(folder, found, saved, step, given, check)
        if saved:
            chains.restore(saved.carry)
        start, is_new = self._start(chains, saved), saved is None
        del saved  # Its copy of the carry could be large.

        with contextlib.ExitStack() as stack:
            arrays = plain_leaves(chains.carry) if is_new else []
            first = Checkpoint(start.steps, arrays, start.not_finite, recipe)
            writer = None
            with processes.together(team):
                if _first_process(team) == jax.process_index():
                    writer = stack.enter_context(folder.writing(manifest, first, is_new, overwrite))
            with processes.together(team):
                if not (writer or folder.manifest()):
                    raise FileNotFoundError(f"{folder.path} holds no run. {_SHARED_FOLDER}")
            del arrays, first
            _warn_of_not_finite(start.not_finite)
            session = Session(chains, start, writer, recipe, _warn_of_not_finite)
            try:
                session.run_to(self._steps, seconds, progress)
            except OSError as error:
                error.add_note(
                    f"The run in {folder.path} is safe up to step {session.saved_steps}. Mend the "
                    "cause, and call run again to go on from there."
                )
                raise
            done = session.latest.steps
            draws = writer.samples(done) if writer else folder.samples(manifest, done)
        return self._result(chains, session, draws)

    def _manifest(self) -> Manifest:
        """That of this call, but for the carry and the output, whose types the step decides."""
        plan = self._plan
        order, dataset = np.asarray(plan.digests).tolist()
        facts = {
            "key": self._key.tolist(),
            **dataclasses.asdict(self._settings),
            "row_count": plan.whole.row_count,
            "batch_size": plan.whole.batch_size,
            "order": order,
            "dataset": dataset,
            "parts": plan.whole.parts,
            "first_slot": 0 if plan.first_slot is None else int(plan.first_slot[0]),
        }
        if self._sampler:
            facts = {_SAMPLER_CHAINS: self._sampler.chains, **facts}
        return Manifest(facts, outline_of(jax.eval_shape(plain, self._loader.spec)), None, None)

    def _chains(self, done: int) -> Chains:
        chains = self._settings.chains
        keys = chain_keys(self._key, chains) if chains else self._key[None]
        return Chains(self._store, self._plan, self._step, self._settings, keys, self._carry, done)

    def _start(self, chains: Chains, saved: Checkpoint | None) -> Advance:
        if saved:
            return Advance(saved.steps, chains.carry, [], saved.not_finite)
        return Advance(0, chains.carry, [], np.full(self._settings.lanes, -1, np.int64))

    @functools.cached_property
    def _chances(self) -> Sketch | None:
        chances = self._plan.whole.chances()
        return None if chances is None else sketch_of(chances)

    def _has_same_chances(self, earlier: Recipe | None) -> bool:
        """Weights that follow from a mode differ in their last bits when that does."""
        return bool(
            earlier and earlier.chances and self._chances and self._chances.is_like(earlier.chances)
        )

    def _recipe(
        self,
        folder: RunFolder,
        found: Manifest | None,
        saved: Checkpoint | None,
        step: Computation,
        carry: Likeness,
        check: bool,
    ) -> Recipe:
        """What the next checkpoint is made by. It refuses a call that differs from the last."""
        earlier = saved and saved.recipe
        origin = self._plan.origin or Origin(self._plan, self._store, Order(), {})
        data = origin.known(earlier.data.rows.size if earlier else None)
        own_rows = jax.tree.map(to_host, self._plan.whole).own_rows()
        recipe = Recipe(step, [carry], data, self._chances, own_rows)
        if not (found and saved):
            return recipe
        recipe = recipe.after(earlier, saved.carry)
        if not check:
            return recipe
        change = ", and ".join(recipe.differences(earlier)) if earlier else None
        if not earlier and found.batch_values:
            change = other_data(self._loader, found.batch, found.batch_values)
        self._refuse(folder, change)
        return recipe

    def _refuse(self, folder: RunFolder, change: str | None) -> None:
        if change:
            anyway = " To go on with this one in spite of the change, pass check=False."
            raise ValueError(
                f"{folder.path} holds a run with {change}. Its samples are not those of this call. "
                "For a new run, pass overwrite=True or name another folder."
                + ("" if self._sampler else anyway)
            )

    def _result(self, chains: Chains, session: Session, draws: list[np.ndarray]) -> Run:
        outputs = jax.tree.unflatten(jax.tree.structure(chains.draw_spec), draws)
        return Run(outputs, chains.carry, session.latest.steps, self._manifest().settings)


def _found_in(folder: RunFolder, overwrite: bool) -> tuple[Manifest | None, Checkpoint | None]:
    """What there is to go on from."""
    if overwrite:
        folder.check_may_overwrite()
    found = None if overwrite else folder.manifest()
    return found, folder.checkpoint(found) if found else None


def _warn_of_not_finite(first_steps: np.ndarray) -> None:
    """For each chain that has one, of its first step whose output was not finite."""
    for chain in np.flatnonzero(first_steps >= 0):
        warn(
            f"the output of chain {chain} is not finite at step {first_steps[chain]}, counting "
            "both from 0. The run goes on. If the sampler has diverged, start a new run with a "
            "smaller step size.",
            RuntimeWarning,
        )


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


def _check_processes_agree(
    team: Placement, manifest: Manifest, steps: int, saved: Checkpoint | None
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
            f"the processes find checkpoints of {list(checkpoints)} steps in the folder. "
            f"{_SHARED_FOLDER} No other job may write to it."
        )
