"""The compiled loop of a run.

Samples must not depend on where a run was stopped, but XLA may round differently in two programs
that mean the same. So a run has one program, in which no size follows from the number of steps.
Each call of it is a *leg*: its arguments say which steps to take and which outputs to keep.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jax_sgmc_data.base.fields import PyTree, row_bytes, spec_of
from jax_sgmc_data.bridge.meshes import output_types, zeros_of
from jax_sgmc_data.inference.carries import chain_axis, check_type_is_kept, has_weak_types, settled
from jax_sgmc_data.inference.stored_trees import is_key, plain
from jax_sgmc_data.loaders.loops import Step
from jax_sgmc_data.loaders.placement import Placement
from jax_sgmc_data.loaders.plan import Plan
from jax_sgmc_data.loaders.sizes import RunSizes
from jax_sgmc_data.loaders.state import Batches
from jax_sgmc_data.loaders.store import Store
from jax_sgmc_data.orders import words
from jax_sgmc_data.orders.hashing import Domain, fold, in_domain
from jax_sgmc_data.orders.schedule import Draw
from jax_sgmc_data.orders.words import Word, word


@dataclasses.dataclass(frozen=True)
class Layout:
    """What the program is compiled for."""

    chains: int | None
    count: int | None
    thin: int
    sizes: RunSizes
    team: Placement


class Leg(NamedTuple):
    """A call of the program.

    Attributes:
        number: The high and the low word of the number of its first step.
        cursor: The chains' cursor there.
        steps: How many steps to take.
        first_kept: How many of them come before the first whose output is kept.
    """

    number: Word
    cursor: Word
    steps: Word
    first_kept: Word

    @classmethod
    def unpack(cls, packed: Word) -> "Leg":
        return cls(packed[:2], packed[2:5], packed[5], packed[6])

    def pack(self) -> np.ndarray:
        return np.hstack(self).astype(np.uint32)


class TracedStep:
    """A user's step, which keeps the jaxpr of its latest trace."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self.jaxpr: Any = None

    def __call__(self, plan: Plan, carry: PyTree, rows: PyTree, draw: Draw, key: Any) -> Any:
        def step(carry: PyTree, rows: PyTree, draw: Draw, key: jax.Array) -> Any:
            # With `count`, each of the information's five parts is stacked.
            inform = jax.vmap(plan.information) if draw.mask.ndim > 1 else plan.information
            return self._step(carry, rows, inform(draw), key)

        arguments = carry, rows, draw, key
        jitted = jax.jit(step)
        self.jaxpr = jitted.trace(*arguments).jaxpr
        return jitted(*arguments)


def take_leg(
    store: Store, plan: Plan, step: TracedStep, carry: PyTree, *arguments: Any, layout: Layout
) -> tuple[PyTree, tuple[PyTree, jax.Array]]:
    """The program: the last carry, and then the kept outputs and `left`.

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
        step: TracedStep,
        layout: Layout,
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
        self._leg = Leg.unpack(leg)
        self._chain_axis = chain_axis(carry) if layout.chains else ()
        # Its types are needed before the loop is built. JAX remembers the trace, so there is one.
        self.take = jax.jit(self._take)

    def take_all(self, carry: PyTree) -> tuple[PyTree, tuple[PyTree, jax.Array]]:
        if has_weak_types(carry):
            carry = settled(carry, self._types(carry)[0])
        after, outputs, finite = self._types(carry)
        jax.tree.map_with_path(check_type_is_kept, carry, after)
        leg, thin = self._leg, word(self._layout.thin)
        sizes = self._layout.sizes.with_outputs(row_bytes(spec_of(outputs, 1)), self._layout.thin)
        is_masked = sizes.is_masked and not self._step.jaxpr.effects  # Those cannot be undone.

        def take_step(start: Word, inputs: Any, offset: jax.Array, loop: Any) -> Any:
            carry, kept, left = loop
            is_wanted = start + offset < leg.steps
            if is_masked:  # The surplus steps get real batches too.
                offset = jnp.minimum(offset, leg.steps - 1)
            after, output, finite = self.take(carry, self._at(inputs, offset))
            now = start + offset
            # Each step overwrites the entry of the next one that is kept.
            entry = (jnp.maximum(now, leg.first_kept) - leg.first_kept + (thin - 1)) // thin
            if is_masked:
                before = carry, jax.tree.map(lambda k: k[entry], kept), jnp.ones_like(finite)
                after, output, finite = jax.tree.map(
                    functools.partial(jnp.where, is_wanted), (after, output, finite), before
                )
            kept = jax.tree.map(
                lambda k, y: lax.dynamic_update_index_in_dim(k, y, entry, 0), kept, output
            )
            return after, kept, jnp.maximum(left, jnp.where(finite, 0, leg.steps - now))

        def take_block(number: Word, loop: Any) -> Any:
            start = number * word(sizes.block)
            count = sizes.leg if is_masked else jnp.minimum(leg.steps - start, sizes.block)
            body = functools.partial(take_step, start, self._inputs(start))
            return lax.fori_loop(word(0), word(count), body, loop)

        kept = jax.tree.map(lambda y: zeros_of(y, (sizes.outputs, *y.shape[1:]), y.dtype), outputs)
        loop = carry, kept, zeros_of(finite, finite.shape, np.uint32)
        if sizes.leg > sizes.block:
            loop = lax.fori_loop(
                word(0), (leg.steps + sizes.block - 1) // sizes.block, take_block, loop
            )
        else:
            loop = take_block(word(0), loop)
        # A weak type would make the next leg compile again.
        strong = jax.tree.map(
            lambda x: x if is_key(x) else lax.convert_element_type(x, x.dtype), loop[0]
        )
        return strong, loop[1:]

    def _types(self, carry: PyTree) -> Any:
        """Those of a step's results, where the output has another axis of 1."""

        def first_step() -> Any:
            after, output, finite = self.take(carry, self._at(self._inputs(word(0)), word(0)))
            return after, jax.tree.map(lambda y: y[None], output), finite

        return output_types(first_step)

    def _inputs(self, start: Word) -> tuple[Any, jax.Array]:
        """For the block `start` steps into the leg: what each chain gets, and the cursors.

        The first has the axes `[step, chain]` and the second `[step]`, each then one of `count`.
        """
        plan, steps, count = self._plan, self._layout.sizes.block, self._layout.count
        batches = steps * (count or 1)
        cursor = plan.whole.advance(self._leg.cursor, start * word(count or 1))

        def fetch(key: jax.Array) -> Batches:
            return self._store.block(plan, plan.position(key, cursor), batches)

        block = self._block or jax.vmap(fetch, out_axes=1)(self._keys)
        cursors = plan.schedule.starts(plan.position(self._keys[0], cursor), batches).cursor
        if count:
            block = jax.tree.map(
                lambda x: x.reshape(steps, count, *x.shape[1:]).swapaxes(1, 2), block
            )
            cursors = cursors.reshape(steps, count, -1)
        offsets = jnp.arange(steps, dtype=np.uint32)[:, None, None] + start
        numbers = words.add((self._leg.number[0], self._leg.number[1]), offsets)
        high, low = words.unpack(self._keys[None])
        step_keys = words.pack(fold(in_domain((high, low), Domain.STEP), *numbers))
        return (block, step_keys), cursors

    def _at(self, inputs: Any, offset: Word) -> Any:
        of_chains, cursor = jax.tree.map(
            lambda x: lax.dynamic_index_in_dim(x, offset, keepdims=False), inputs
        )
        return *self._spread((self._keys, *of_chains)), cursor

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

        def mapped(cursor: jax.Array, rows: PyTree) -> PyTree:
            return plan.mapped(plan.position(key, cursor), rows)

        rows = (jax.vmap(mapped) if self._layout.count else mapped)(cursor, batch.rows)
        step_key = jax.random.wrap_key_data(step_key, impl="threefry2x32")
        result = self._step(plan, carry, rows, batch.draw, step_key)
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
