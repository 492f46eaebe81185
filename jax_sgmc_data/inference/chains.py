"""The compiled loop of a run, and the Python that drives it.

Samples must not depend on where a run was stopped, but XLA may round differently in two programs
that mean the same. So a run has one program, in which no size follows from the number of steps.
Each call of it is a *leg*: its arguments say which steps to take and which outputs to keep.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_sgmc_data.base.failures import Failure
from jax_sgmc_data.base.fields import PyTree, field_path, narrow, row_bytes, spec_of, unsupported
from jax_sgmc_data.base.likeness import Likeness
from jax_sgmc_data.base.operations import operations_of
from jax_sgmc_data.bridge import interrupts
from jax_sgmc_data.bridge.meshes import output_types, zeros_of
from jax_sgmc_data.inference.stored_trees import is_key, map_plain, plain
from jax_sgmc_data.loaders.loops import Step
from jax_sgmc_data.loaders.placement import Placement, device_sharding, to_host
from jax_sgmc_data.loaders.plan import Plan
from jax_sgmc_data.loaders.programs import BoundLoop, Prepared
from jax_sgmc_data.loaders.state import Batches
from jax_sgmc_data.loaders.store import Store
from jax_sgmc_data.orders import words
from jax_sgmc_data.orders.hashing import Domain, fold, in_domain
from jax_sgmc_data.orders.schedule import Draw
from jax_sgmc_data.orders.words import Word, word

# The draws of one leg wait on the device, in arrays of about this size.
_DRAW_BYTES = 2**22
_MOST_DRAWS = 2**16
_LONGEST_LEG = 2**30

NOT_TRACEABLE = (
    "run writes files, so it cannot be called inside jit, vmap or grad. For several chains pass "
    "chains=, and inside compiled code use loader.scan."
)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `run` that say what a step gets and which outputs are kept."""

    chains: int | None
    count: int | None
    burn_in: int
    thin: int

    @property
    def lanes(self) -> int:
        return self.chains or 1

    @property
    def batches(self) -> int:
        """How many batches a step takes."""
        return self.count or 1

    def next_kept(self, done: int) -> int:
        """The number of the first step after `done` steps whose output is kept."""
        first = self.burn_in + self.thin - 1
        return first if done <= first else done + (first - done) % self.thin


class Advance(NamedTuple):
    """What a leg gave.

    Attributes:
        steps: The steps done since the start of the run.
        carry: The carry after them.
        draws: The leg's kept outputs, as `[draw, ...]` for each leaf.
        not_finite: For each chain, the leg's first step whose output was not finite, or -1.
    """

    steps: int
    carry: PyTree
    draws: list[np.ndarray]
    not_finite: np.ndarray


class _Leg(NamedTuple):
    """A call of the program. It counts steps from an origin, where a block of batches begins.

    Attributes:
        number: The high and the low word of the number of the step at the origin.
        cursor: The chains' cursor there.
        first: The first step to take.
        stop: The step after the last.
        first_kept: The first step whose output is kept.
    """

    number: Word
    cursor: Word
    first: Word
    stop: Word
    first_kept: Word

    @classmethod
    def unpack(cls, packed: Word) -> "_Leg":
        return cls(packed[:2], packed[2:5], packed[5], packed[6], packed[7])

    def pack(self) -> np.ndarray:
        return np.hstack(self).astype(np.uint32)


class Chains:
    """Takes the steps of all chains, from the step `done` on.

    Attributes:
        team: The mesh that the loader or the carry lies on, whose processes all take each step.
        carry: The latest carry.
        draw_spec: The shapes and types of one output of all chains, with words for typed keys.
    """

    def __init__(
        self,
        store: Store,
        plan: Plan,
        step: Step,
        settings: Settings,
        keys: np.ndarray,
        carry: PyTree,
        done: int,
    ) -> None:
        """`keys` has a row for each chain, and `carry` comes from `checked_carry`."""
        # A new function, so that it is traced with the values that `step` refers to now. Equal
        # traces still share a program.
        self._step = step = _Traced(step)
        self._plan = plan
        self._settings = settings
        self._done = self._origin = done
        self.team = team_of(plan, carry)
        self._keys = self.team.replicate(keys)
        self._shardings = _shardings(self.team, carry, settings.chains)
        self.carry = self._placed(carry)

        cursors = np.tile(plan.whole.seek(done * settings.batches), (settings.lanes, 1))
        at = jax.tree.map(_for_each_chain(settings.lanes), plan.position(keys, cursors))
        self._blocks = store.feed(plan, at, settings.batches)
        self._block = None if self._blocks is None else next(self._blocks)
        if self._block is None:
            longest = store.longest_block(plan, None, plan.whole.most_steps, settings.lanes)
        else:
            longest = self._block.draw.row.shape[1]
        self._block_steps = max(1, longest // settings.batches)

        layout = _Layout(
            settings.chains, settings.count, settings.thin, self._block_steps, self.team
        )
        if has_weak_types(self.carry):
            # As in `lax.scan`, a carry such as 0 takes the type that the step gives it.
            after = self._prepare(store.bound_loop(_first_carry, plan, step, layout=layout)).result
            self.carry = self._placed(_settled(self.carry, after))
        self._program = self._prepare(store.bound_loop(_take_leg, plan, step, layout=layout))
        _, kept, _ = self._program.result
        self.draw_spec = spec_of(kept, 1)
        self._room = min(map(len, jax.tree.leaves(kept)), default=_LONGEST_LEG)

    def operations(self) -> Likeness:
        """What the step computes."""
        return operations_of(self._step.jaxpr)

    def restore(self, arrays: list[np.ndarray]) -> None:
        """Replaces the carry's values by these plain arrays, and leaves it on its devices."""

        def like(old: jax.Array, new: np.ndarray) -> jax.Array:
            if self._shardings is None:
                return jnp.asarray(new)
            return jax.make_array_from_callback(new.shape, old.sharding, new.__getitem__)

        values = jax.tree.unflatten(jax.tree.structure(self.carry), arrays)
        self.carry = self._placed(map_plain(like, self.carry, values))

    def compile(self) -> None:
        """Runs a leg of no steps, so that the first real one is like any other."""
        carry, *_ = self._program.run(*self._arguments(0))
        self.carry = interrupts.wait_for(self._placed(carry))

    def advance(self, steps: int) -> Iterator[Advance | Failure]:
        """Takes `steps` steps. Each leg computes while the caller deals with the one before.

        If rows cannot be read, it gives the legs before them, and then the failure.
        """
        stop, running = self._done + steps, None
        try:
            while self._done < stop:
                try:
                    started = self._start_leg(stop)
                finally:
                    ended, running = running, None
                    if ended:
                        yield ended()
                running = started
            if running:
                yield running()
        except (Exception, KeyboardInterrupt) as error:
            yield Failure(error)

    def _start_leg(self, stop: int) -> Callable[[], Advance]:
        """Starts as many steps before `stop` as fit. The result waits for them."""
        settings, done = self._settings, self._done
        if self._blocks is None:
            self._origin = done
            reach = min(self._plan.whole.most_steps // settings.batches, _LONGEST_LEG)
        else:
            reach = self._block_steps
            if done == self._origin + reach:
                self._origin, self._block = done, next(self._blocks)
        first_kept = settings.next_kept(done)
        last_with_room = first_kept + (self._room - 1) * settings.thin
        stop = min(stop, self._origin + reach, last_with_room + 1)
        carry, kept, left = self._program.run(*self._arguments(stop - done))
        self.carry = carry = self._placed(carry)
        self._done = stop

        def finish() -> Advance:
            interrupts.wait_for((kept, left))
            count = len(range(first_kept, stop, settings.thin))
            draws = [to_host(x)[:count] for x in jax.tree.leaves(kept)] if count else []
            steps_left = to_host(left, np.int64).reshape(-1)
            return Advance(stop, carry, draws, np.where(steps_left, stop - steps_left, -1))

        return finish

    def _arguments(self, steps: int) -> tuple[Any, ...]:
        origin, first = self._origin, self._done - self._origin
        leg = _Leg(
            number=divmod(origin, 2**32),
            cursor=self._plan.whole.seek(origin * self._settings.batches),
            first=first,
            stop=first + steps,
            first_kept=min(self._settings.next_kept(self._done) - origin, _LONGEST_LEG),
        )
        return self.carry, self._keys, self._block, leg.pack()

    def _prepare(self, loop: BoundLoop) -> Prepared:
        prepared = loop.prepare(*self._arguments(0))
        if prepared is None:  # The step closes over a tracer.
            raise TypeError(NOT_TRACEABLE)
        return prepared

    def _placed(self, carry: PyTree) -> PyTree:
        """`carry` where it was at the start. XLA is free to return it in another sharding."""
        if self._shardings is None:
            return carry

        def place(x: jax.Array, sharding: jax.sharding.Sharding) -> jax.Array:
            if x.sharding == sharding and x.committed:
                return x
            if x.is_fully_addressable and not sharding.is_fully_addressable:
                x = map_plain(self.team.replicate, x)
            return map_plain(lambda x: jax.device_put(x, sharding), x)

        return jax.tree.map(place, carry, self._shardings)


class _Traced:
    """A user's step, which keeps the jaxpr of its latest trace."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self.jaxpr: Any = None

    def __call__(self, plan: Plan, carry: PyTree, rows: PyTree, info: Any, key: Any) -> Any:
        def step(carry: PyTree, rows: PyTree, draw: Draw, key: jax.Array) -> Any:
            own = plan.information(draw)
            if draw.mask.ndim > 1:  # With `count`, each of its five parts is stacked.
                own = jax.vmap(plan.information)(draw)
            return self._step(carry, rows, own, key)

        arguments = carry, rows, Draw(info.index, info.mask, info.weight), key
        jitted = jax.jit(step)
        self.jaxpr = jitted.trace(*arguments).jaxpr
        return jitted(*arguments)


def checked_carry(carry: PyTree, chains: int | None) -> PyTree:
    """A user's carry as JAX arrays."""

    def checked(path: Any, x: Any) -> jax.Array:
        name = _carry_name(path)
        if not isinstance(x, jax.Array | int | float | complex) or isinstance(x, np.generic):
            if not hasattr(x, "__array__") or unsupported(np.asarray(x).dtype):
                raise TypeError(
                    f"{name} is {x!r:.80}, but a carry can hold only numbers, arrays and keys. "
                    "Let step close over anything else."
                )
            x = np.asarray(x)
            x = narrow(name, x, jax.dtypes.canonicalize_dtype(x.dtype.type))
        if chains is not None and jnp.shape(x)[:1] != (chains,):
            raise ValueError(
                f"{name} has shape {jnp.shape(x)}, but with chains={chains} each array of the "
                f"carry needs a first axis of {chains}. Stack one carry for each chain."
            )
        return x if isinstance(x, jax.Array) else jnp.asarray(x)

    return jax.tree.map_with_path(checked, carry)


def has_weak_types(carry: PyTree) -> bool:
    """Whether the carry holds a Python number, or an array made from one without a type."""
    return any(jax.typeof(x).weak_type for x in jax.tree.leaves(carry))


def team_of(plan: Plan, carry: PyTree) -> Placement:
    """Where a run takes place: where its batches go or, if that is left to JAX, its carry is."""
    if not plan.placement.is_default:
        return plan.placement
    for x in jax.tree.leaves(carry):
        if isinstance(x.sharding, NamedSharding):
            return Placement(mesh=x.sharding.mesh)  # type: ignore[arg-type]
    committed = [x for x in jax.tree.leaves(carry) if x.committed]
    return Placement(device=committed[0].device) if committed else Placement()


def _shardings(team: Placement, carry: PyTree, chains: int | None) -> PyTree:
    """The sharding of each array of the carry: its own, if it has one. None leaves it to JAX."""
    if team.mesh is None:
        return team.device and jax.tree.map(lambda _: device_sharding(team.device), carry)
    usual = NamedSharding(team.mesh, PartitionSpec(*_chain_axis(carry) if chains else ()))
    return jax.tree.map(
        lambda x: x.sharding if isinstance(x.sharding, NamedSharding) else usual, carry
    )


def _chain_axis(carry: PyTree) -> tuple[Any, ...]:
    """The explicit mesh axis along which the chains are spread, in a tuple, if there is one."""
    first_axes = (tuple(jax.typeof(x).sharding.spec)[:1] for x in jax.tree.leaves(carry))
    return next(filter(any, first_axes), ())


def _for_each_chain(lanes: int) -> Callable[[Word], np.ndarray]:
    return lambda words: np.broadcast_to(to_host(words), (lanes, words.shape[-1]))


def _settled(carry: PyTree, after: PyTree) -> PyTree:
    def settle(x: jax.Array, result: Any) -> jax.Array:
        if not jax.typeof(x).weak_type:
            return x
        return lax.convert_element_type(x, jnp.result_type(x, result.dtype))

    return jax.tree.map(settle, carry, after)


def _carry_name(path: Any) -> str:
    return f"carry {field_path(path)!r}" if path else "the carry"


@dataclasses.dataclass(frozen=True)
class _Layout:
    """What the program is compiled for. `block_steps` steps share one fetch of batches."""

    chains: int | None
    count: int | None
    thin: int
    block_steps: int
    team: Placement


def _first_carry(
    store: Store, plan: Plan, step: Step, carry: PyTree, *arguments: Any, layout: _Layout
) -> PyTree:
    """The carry after one step. Only its types are of use."""
    with layout.team.context():
        steps = _Steps(store, plan, step, layout, carry, *arguments)
        return steps.take(carry, steps.first_inputs())[0]


def _take_leg(
    store: Store, plan: Plan, step: Step, carry: PyTree, *arguments: Any, layout: _Layout
) -> tuple[PyTree, PyTree, jax.Array]:
    """The program: the last carry, the kept outputs, and `left`.

    For each chain, `left` is how many steps before the leg's end its first output that is not
    finite came, or 0 if none did.
    """
    with layout.team.context():
        return _Steps(store, plan, step, layout, carry, *arguments).take_all(carry)


class _Steps:
    """The steps of one leg, in compiled code. Without a given `block`, it fetches its own."""

    def __init__(
        self,
        store: Store,
        plan: Plan,
        step: Step,
        layout: _Layout,
        carry: PyTree,
        keys: jax.Array,
        block: Batches | None,
        leg: jax.Array,
    ) -> None:
        self._store = store
        self._plan = plan
        self._step = step
        self._layout = layout
        self._keys = keys
        self._block = block
        self._leg = _Leg.unpack(leg)
        self._chain_axis = _chain_axis(carry) if layout.chains else ()
        # Its types are needed before the loop is built. JAX remembers the trace, so there is one.
        self.take = jax.jit(self._take)

    def take_all(self, carry: PyTree) -> tuple[PyTree, PyTree, jax.Array]:
        leg, thin, length = self._leg, word(self._layout.thin), word(self._layout.block_steps)

        def take_block(number: jax.Array, loop: Any) -> Any:
            start = number * length
            inputs = self._inputs(start)

            def take_step(offset: jax.Array, loop: Any) -> Any:
                carry, kept, left = loop
                carry, output, finite = self.take(carry, self._at(inputs, offset))
                now = start + offset
                # Each step overwrites the entry of the next one that is kept.
                entry = (jnp.maximum(now, leg.first_kept) - leg.first_kept + (thin - 1)) // thin
                kept = jax.tree.map(
                    lambda k, y: lax.dynamic_update_index_in_dim(k, y, entry, 0), kept, output
                )
                return carry, kept, jnp.maximum(left, jnp.where(finite, 0, leg.stop - now))

            first = jnp.maximum(leg.first, start) - start
            return lax.fori_loop(first, jnp.minimum(leg.stop - start, length), take_step, loop)

        loop = (carry, *self._blank_results(carry))
        carry, kept, left = lax.fori_loop(
            word(0), (leg.stop + length - 1) // length, take_block, loop
        )
        # A weak type would make the next leg compile again.
        strong = jax.tree.map(
            lambda x: x if is_key(x) else lax.convert_element_type(x, x.dtype), carry
        )
        return strong, kept, left

    def first_inputs(self) -> Any:
        return self._at(self._inputs(jnp.uint32(0)), jnp.uint32(0))

    def _blank_results(self, carry: PyTree) -> tuple[PyTree, jax.Array]:
        def first_step() -> Any:
            after, output, finite = self.take(carry, self.first_inputs())
            return after, jax.tree.map(lambda y: y[None], output), finite

        after, outputs, finite = output_types(first_step)
        jax.tree.map_with_path(_check_type_is_kept, carry, after)
        room = min(_DRAW_BYTES // max(1, row_bytes(outputs)), _MOST_DRAWS)
        if self._block is not None:
            room = min(room, math.ceil(self._layout.block_steps / self._layout.thin) + 1)
        kept = jax.tree.map(lambda y: zeros_of(y, (max(1, room), *y.shape[1:]), y.dtype), outputs)
        return kept, zeros_of(finite, finite.shape, np.uint32)

    def _inputs(self, start: jax.Array) -> tuple[Any, jax.Array]:
        """For the block `start` steps after the origin: what each chain gets, and the cursors.

        The first has the axes `[chain, step]` and the second `[step]`, each then one of `count`.
        """
        plan, steps, count = self._plan, self._layout.block_steps, self._layout.count
        batches = steps * (count or 1)
        cursor = plan.whole.advance(self._leg.cursor, start * word(count or 1))
        block = self._block
        if block is None:

            def fetch(key: jax.Array) -> Batches:
                return self._store.block(plan, plan.position(key, cursor), batches)

            block = jax.vmap(fetch)(self._keys)
        cursors = plan.schedule.starts(plan.position(self._keys[0], cursor), batches).cursor
        if count:
            block = jax.tree.map(lambda x: x.reshape(len(x), steps, count, *x.shape[2:]), block)
            cursors = cursors.reshape(steps, count, -1)
        offsets = jnp.arange(steps, dtype=np.uint32)[None, :, None] + start
        numbers = words.add((self._leg.number[0], self._leg.number[1]), offsets)
        high, low = words.unpack(self._keys[:, None])
        step_keys = words.pack(fold(in_domain((high, low), Domain.STEP), *numbers))
        return self._spread((block, step_keys)), cursors

    def _at(self, inputs: Any, offset: jax.Array) -> Any:
        def pick(axis: int) -> Callable[[jax.Array], jax.Array]:
            return lambda x: lax.dynamic_index_in_dim(x, offset, axis, keepdims=False)

        of_chains, cursors = inputs
        return self._spread(self._keys), *jax.tree.map(pick(1), of_chains), pick(0)(cursors)

    def _spread(self, tree: PyTree) -> PyTree:
        """`vmap` wants the chains of all its arguments to lie along the same explicit axis."""

        def spread(x: jax.Array) -> jax.Array:
            others = tuple(jax.typeof(x).sharding.spec)[1:]
            return jax.sharding.reshard(x, PartitionSpec(*self._chain_axis, *others))

        return jax.tree.map(spread, tree) if self._chain_axis else tree

    def _take(self, carry: PyTree, inputs: Any) -> tuple[PyTree, PyTree, jax.Array]:
        """One step of all chains: the carry, the output, and whether each chain's is finite."""
        *of_chains, cursor = inputs
        take = functools.partial(self._take_one, cursor)
        if not self._layout.chains:
            return take(carry, *jax.tree.map(lambda x: x[0], of_chains))
        return jax.vmap(take)(carry, *of_chains)

    def _take_one(
        self, cursor: jax.Array, carry: PyTree, key: jax.Array, batch: Batches, step_key: jax.Array
    ) -> tuple[PyTree, PyTree, jax.Array]:
        plan = self._plan

        def finish(cursor: jax.Array, batch: Batches) -> Any:
            return plan.mapped(plan.position(key, cursor), batch.rows), plan.information(batch.draw)

        rows, info = (jax.vmap(finish) if self._layout.count else finish)(cursor, batch)
        step_key = jax.random.wrap_key_data(step_key, impl="threefry2x32")
        result = self._step(plan, carry, rows, info, step_key)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"step must return (carry, output), but returned {result!r:.200}.")
        before: Any = jax.tree.structure(carry)
        after = jax.tree.structure(result[0])
        if before != after:
            raise TypeError(
                f"step must return a carry like the one it got, {before}, but returned {after}."
            )
        output = plain(jax.tree.map(jnp.asarray, result[1]))
        finite = jnp.bool_(True)
        for y in jax.tree.leaves(output):
            if jnp.issubdtype(y.dtype, jnp.inexact):
                finite &= jnp.isfinite(y).all()
        return result[0], output, finite


def _check_type_is_kept(path: Any, before: jax.Array, after: Any) -> None:
    if (before.shape, before.dtype) != (after.shape, after.dtype):
        raise TypeError(
            f"step must keep the carry's shapes and types, but {_carry_name(path)} goes from "
            f"{before.dtype}{list(before.shape)} to {after.dtype}{list(after.shape)}. Start it "
            "with the shape and type that step returns."
        )
