"""`scan` and the full passes, which Python drives where that is possible and pays.

Under a transformation, or when the rows are on the device anyway, the loop is compiled whole. So it
is with several processes, which only compiled code can make fail together at little cost.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.base.traces import holds_tracer, is_compiling
from jax_sgmc_data.bridge.refill import count_lanes
from jax_sgmc_data.loaders import loops
from jax_sgmc_data.loaders.driver import Carried, ClosesOverTracer, drive, one_ahead
from jax_sgmc_data.loaders.placement import to_host
from jax_sgmc_data.loaders.plan import Plan
from jax_sgmc_data.loaders.state import Batches, State
from jax_sgmc_data.loaders.store import Store
from jax_sgmc_data.orders.schedule import Position


def scan(
    store: Store,
    plan: Plan,
    step: loops.Step,
    state: State,
    carry: PyTree,
    xs: PyTree,
    *,
    steps: int,
    thin: int,
    progress: bool,
) -> tuple[State, PyTree, PyTree]:
    """The body of `Loader.scan`."""
    if steps and _is_driven(store, plan, state.key, state.cursor, carry, xs):
        with contextlib.suppress(ClosesOverTracer), _transfers():
            loop = Carried(store.bound_loop(loops.scan_block, plan, step, thin=thin), carry)
            at = plan.position(state.key, state.cursor)
            fixed = state.key, jax.tree.map(jnp.asarray, xs)  # Or each block would send them again.
            cursor, outputs = _drive(store, plan, loop, at, fixed, steps, thin, progress)
            return dataclasses.replace(state, cursor=cursor), loop.carry, outputs
    options = {"steps": steps, "thin": thin, "progress": progress, "lanes": count_lanes(state.key)}
    return store.compiled_loop(loops.scan, plan, step, **options)(state, carry, xs)


def map_all(store: Store, plan: Plan, fn: Callable[..., Any], args: loops.RowArguments) -> PyTree:
    """The body of `Loader.map_all`."""
    if _is_driven(store, plan, args):
        with contextlib.suppress(ClosesOverTracer), _transfers():
            loop = Carried(store.bound_loop(loops.map_block, plan, fn), None)
            return store.compiled(loops.in_row_order, plan)(_drive_pass(store, plan, loop, args))
    return store.compiled_loop(loops.map_all, plan, fn)(args)


def sum_all(store: Store, plan: Plan, fn: Callable[..., Any], args: loops.RowArguments) -> PyTree:
    """The body of `Loader.sum_all`."""
    if _is_driven(store, plan, args):
        with contextlib.suppress(ClosesOverTracer), _transfers():
            zeros = store.bound_loop(loops.zero_sums, plan, fn)(args)
            loop = Carried(store.bound_loop(loops.sum_block, plan, fn), zeros)
            _drive_pass(store, plan, loop, args)
            return store.compiled(loops.total, plan)(loop.carry)
    return store.compiled_loop(loops.sum_all, plan, fn)(args)


def _transfers() -> contextlib.AbstractContextManager[None]:
    """Sending rows is what the user asked for, whatever their transfer guard says."""
    return jax.transfer_guard("allow")


def _is_driven(store: Store, plan: Plan, *values: PyTree) -> bool:
    is_traced = holds_tracer((plan, values)) or is_compiling()
    return not (store.owns_rows or plan.placement.spans_processes or is_traced)


def _drive_pass(store: Store, plan: Plan, loop: Carried, args: PyTree) -> PyTree:
    plan = plan.in_row_order()
    args = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, args)
    at = loops.first_position(plan)
    return _drive(store, plan, loop, at, args, plan.whole.steps_per_epoch)[1]


def _drive(
    store: Store,
    plan: Plan,
    loop: Carried,
    at: Position,
    fixed: PyTree,
    steps: int,
    thin: int = 1,
    progress: bool = False,
) -> tuple[jax.Array, PyTree]:
    """The last cursor and the joined outputs of `loop(carry, block, cursor, done, fixed)`."""
    from tqdm.auto import tqdm

    longest = store.sizes(plan).driven_loop(steps)
    lengths = (min(longest, steps - done) for done in range(0, steps, longest))
    done, outputs = 0, None

    def take(block: Batches | None, at: Position, length: int) -> tuple[jax.Array, int]:
        nonlocal done, outputs
        block = plan.placement.send(block, 1)
        cursor, part = loop(length, block, at.cursor, np.int32(done), fixed)
        outputs = _joined(outputs, part, done // thin, steps // thin)
        done += length
        return cursor, length

    with tqdm(total=steps, unit="step") if progress else contextlib.nullcontext() as bar:
        for cursor, length in one_ahead(
            drive(store, plan, jax.tree.map(to_host, at), lengths, take)
        ):
            cursor.block_until_ready()
            if bar is not None:
                bar.update(length)
    return cursor, outputs


def _joined(outputs: PyTree, part: PyTree, start: int, count: int) -> PyTree:
    """`count` outputs, with `part` written from `start` on. What does not fit is dropped."""
    lengths = {len(y) for y in jax.tree.leaves(part)}
    if outputs is None or not lengths:
        return part if lengths <= {count} else resized(part, count)
    if start + max(lengths) > count:
        part = resized(part, count - start)
    return _written(outputs, part, start) if start < count else outputs


@functools.partial(jax.jit, static_argnums=1)
def resized(part: PyTree, count: int) -> PyTree:
    """Arrays cut, or filled up with zeros, to `count` entries."""

    def resize(y: jax.Array) -> jax.Array:
        widths = [(0, count - len(y), 0)] + [(0, 0, 0)] * (y.ndim - 1)
        return lax.pad(y, jnp.zeros((), y.dtype), widths)  # A negative width cuts.

    return jax.tree.map(resize, part)


@functools.partial(jax.jit, donate_argnums=0)
def _written(outputs: PyTree, part: PyTree, start: jax.Array) -> PyTree:
    return jax.tree.map(
        lambda whole, y: lax.dynamic_update_slice_in_dim(whole, y, start, 0), outputs, part
    )
