"""The compiled loops, which fetch a block at a time: `scan`, and the full passes.

Each comes whole, and also as the part that handles one block, for `scans.py` to drive. That
part returns its carry, and then the cursor after the block with its outputs.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.bridge.meshes import output_types, zeros_of
from jax_sgmc_data.bridge.progress import TICKS, Progress
from jax_sgmc_data.loaders.plan import Plan
from jax_sgmc_data.loaders.sizes import even_block
from jax_sgmc_data.loaders.state import Batches, State
from jax_sgmc_data.loaders.store import Store
from jax_sgmc_data.orders.schedule import Position

Step = Callable[..., tuple[Any, Any]]
Fetch = Callable[[Position, int], Batches]

_PAIR = jax.tree.structure((0, 0))


def step_count(xs: PyTree, steps: int | None) -> int:
    """The number of steps that `xs` and `steps` agree on."""
    lengths = {jnp.shape(x)[0] if jnp.ndim(x) else None for x in jax.tree.leaves(xs)}
    if steps is not None:
        lengths.add(whole_number("steps", steps, minimum=0))
    if not lengths:
        raise ValueError("scan needs xs or steps= to know how many steps to take.")
    if len(lengths) > 1 or None in lengths:
        raise ValueError(
            f"xs has shapes {jax.tree.map(jnp.shape, xs)} and steps is {steps}. Each array needs "
            "a leading axis with one entry a step."
        )
    return int(lengths.pop() or 0)


def scan_blocks(
    fetch: Callable[[jax.Array, int], PyTree],
    advance: Callable[[jax.Array, int], jax.Array],
    cursor: jax.Array,
    steps: int,
    block: int,
    body: Callable[[Any, Any, Any], tuple[Any, Any]],
    carry: PyTree,
    xs: PyTree,
    wrap: Callable[[Any], Any] = lambda run_block: run_block,
) -> tuple[jax.Array, PyTree, PyTree]:
    """`lax.scan` of `body(carry, batch, x)` over `steps` batches, fetched `block` at a time.

    `wrap` transforms the function that runs one block.
    """

    def run(start: Any, first: int, blocks: int, length: int) -> tuple[Any, PyTree]:
        def run_block(loop: Any, xs: PyTree) -> tuple[Any, PyTree]:
            cursor, carry = loop
            inputs = (fetch(cursor, length), xs)
            carry, outputs = lax.scan(lambda carry, x: body(carry, *x), carry, inputs)
            return (advance(cursor, length), carry), outputs

        count = blocks * length
        part = jax.tree.map(
            lambda x: x[first : first + count].reshape(blocks, length, *x.shape[1:]), xs
        )
        end, outputs = lax.scan(wrap(run_block), start, part, length=blocks)
        return end, jax.tree.map(lambda y: y.reshape(count, *y.shape[2:]), outputs)

    blocks, tail = divmod(steps, block)
    end, outputs = run((cursor, carry), 0, blocks, block)
    if tail:
        end, last = run(end, steps - tail, 1, tail)
        outputs = jax.tree.map(lambda *parts: jnp.concatenate(parts), outputs, last)
    return *end, outputs


def scan(
    store: Store,
    plan: Plan,
    step: Step,
    state: State,
    carry: PyTree,
    xs: PyTree,
    *,
    steps: int,
    thin: int,
    progress: bool,
    lanes: int,
) -> tuple[State, PyTree, PyTree]:
    """The body of `Loader.scan`, for each of `lanes` chains."""
    block = store.sizes(plan).compiled_loop(steps, lanes, state.cache.length if state.cache else 1)
    if progress and block > steps // TICKS:
        block = even_block(steps, min(block, steps // (TICKS // 4)))
    bar = Progress(steps, alone=not plan.placement.mesh and jax.sharding.get_abstract_mesh().empty)

    def with_bar(run_block: Any) -> Any:
        def reporting(loop: Any, xs: PyTree) -> Any:
            _, (done, _, _) = loop
            bar.report(done, every=block * max(1, steps // block // TICKS))
            return run_block(loop, xs)

        return reporting if progress else run_block

    loop = _Steps(plan, step, state, functools.partial(store.block, plan), steps, block)
    cursor, carry, outputs = loop.run(carry, xs, thin, 0, steps // thin, with_bar)
    if progress:
        bar.finish(after=cursor)
    return dataclasses.replace(state, cursor=cursor), carry, outputs


def scan_block(
    store: Store,
    plan: Plan,
    step: Step,
    carry: PyTree,
    block: Batches,
    cursor: jax.Array,
    done: jax.Array,
    fixed: tuple[jax.Array, PyTree],
    *,
    thin: int,
) -> tuple[PyTree, Any]:
    """`scan` over one block, after `done` steps. Its outputs begin with number `done // thin`."""
    key, xs = fixed
    length = len(block.draw.row)
    xs = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, done, length), xs)
    steps = _Steps(plan, step, State(key, cursor), lambda *_: block, length, length)
    most_outputs = (length + thin - 2) // thin + 1
    cursor, carry, outputs = steps.run(carry, xs, thin, done % thin, most_outputs)
    return carry, (plan.placement.place(cursor), outputs)


@dataclasses.dataclass(frozen=True)
class _Steps:
    """`steps` steps of a user's `step`, on batches that `fetch` gives `block` at a time."""

    plan: Plan
    step: Step
    state: State
    fetch: Fetch
    steps: int
    block: int

    def run(
        self,
        carry: PyTree,
        xs: PyTree,
        thin: int,
        done: Any,
        output_count: int,
        wrap: Callable[[Any], Any] = lambda run_block: run_block,
    ) -> tuple[jax.Array, PyTree, PyTree]:
        """The last cursor and carry, and every `thin`-th output, counting on from `done` steps."""
        advance = self.plan.schedule.advance
        run = functools.partial(
            scan_blocks, self._fetch, advance, self.state.cursor, self.steps, self.block
        )
        # With `thin`, the kept outputs are written into the carry, so that no others are stored.
        kept = None
        if thin > 1:
            kept = jax.tree.map(
                lambda y: zeros_of(y, (output_count, *y.shape[1:]), y.dtype),
                output_types(lambda: run(self._one_step, carry, xs)[2]),
            )

        def counted_step(loop: Any, fetched: Any, x: PyTree) -> tuple[Any, PyTree]:
            done, carry, kept = loop
            carry, output = self._one_step(carry, fetched, x)
            if thin > 1 and output_count:
                # Each step overwrites its group's entry, which leaves that of the group's last.
                entry = done // thin
                kept = jax.tree.map(lambda k, y: k.at[entry].set(y, mode="drop"), kept, output)
            return (done + 1, carry, kept), output if thin == 1 else None

        start = (jnp.asarray(done, jnp.int32), carry, kept)
        cursor, (_, carry, kept), outputs = run(counted_step, start, xs, wrap=wrap)
        return cursor, carry, outputs if thin == 1 else kept

    def _fetch(self, cursor: jax.Array, length: int) -> tuple[Batches, jax.Array]:
        at = self.plan.position(self.state.key, cursor)
        return self.fetch(at, length), self.plan.schedule.starts(at, length).cursor

    def _one_step(self, carry: PyTree, fetched: Any, x: PyTree) -> tuple[PyTree, PyTree]:
        plan = self.plan
        (rows, draw), cursor = fetched
        batch = plan.mapped(plan.position(self.state.key, cursor), rows)
        info = plan.information(draw)
        with plan.placement.context():
            result = self.step(carry, batch, info, x)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"step must return (carry, output), but returned {result!r:.200}.")
        return result[0], result[1]


class RowArguments(NamedTuple):
    """What the function of a full pass gets beside its row: perhaps a key, and the user's args."""

    key: Any
    args: tuple[Any, ...]

    @classmethod
    def of(cls, key: Any, args: tuple[Any, ...]) -> "RowArguments":
        if key is not None and not isinstance(key, jax.Array | np.ndarray):
            raise TypeError(f"key must be a JAX key, such as jax.random.key(0), but is {key!r}.")
        return cls(key, args)

    def call(self, fn: Callable[..., Any], row: PyTree, number: jax.Array) -> PyTree:
        if self.key is None:
            return fn(row, *self.args)
        return fn(jax.random.fold_in(self.key, number), row, *self.args)


def map_all(store: Store, plan: Plan, fn: Callable[..., Any], args: RowArguments) -> PyTree:
    """The body of `Loader.map_all`."""
    return in_row_order(store, plan, _Pass(store, plan, fn, args).results())


def map_block(
    store: Store,
    plan: Plan,
    fn: Callable[..., Any],
    _: None,
    block: Batches,
    cursor: jax.Array,
    done: Any,
    args: Any,
) -> tuple[None, Any]:
    """What `in_row_order` needs of one block."""
    after = plan.in_row_order().whole.advance(cursor, len(block.draw.row))
    return None, (after, _Pass(store, plan, fn, args, block).results())


def in_row_order(store: Store, plan: Plan, found: tuple[PyTree, jax.Array | None]) -> PyTree:
    """The results of all batches, with one entry a row."""
    count = plan.whole.row_count
    results, places = plan.placement.place(found)
    if places is None:
        return jax.tree.map(lambda y: lax.collapse(y, 0, 2)[:count], results)
    return jax.tree.map(
        lambda y: jnp.zeros((count, *y.shape[2:]), y.dtype).at[places].set(y, mode="drop"), results
    )


def sum_all(store: Store, plan: Plan, fn: Callable[..., Any], args: RowArguments) -> PyTree:
    """The body of `Loader.sum_all`: a running sum for each slot of the batch, then their sum."""
    rows = _Pass(store, plan, fn, args)
    return total(store, plan, rows.added_to(rows.zeros()))


def zero_sums(store: Store, plan: Plan, fn: Callable[..., Any], args: RowArguments) -> Any:
    """The running sums before the first block."""
    blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), store.block_spec(plan, 1))
    zeros = _Pass(store, plan, fn, args, plan.placement.place(blank, 1)).zeros()
    return plan.placement.place(zeros, 0)


def sum_block(
    store: Store,
    plan: Plan,
    fn: Callable[..., Any],
    sums: Any,
    block: Batches,
    cursor: jax.Array,
    done: Any,
    args: Any,
) -> tuple[PyTree, Any]:
    """The running sums after one more block."""
    after = plan.in_row_order().whole.advance(cursor, len(block.draw.row))
    return _Pass(store, plan, fn, args, block).added_to(sums), (after, None)


def total(store: Store, plan: Plan, sums: tuple[PyTree, PyTree]) -> PyTree:
    """The sum of the running sums of all slots."""
    return jax.tree.map(_total, *plan.placement.place(sums))


class _Pass:
    """`fn` on a loader's rows in row order: all of them, or those of one given `block`."""

    def __init__(
        self,
        store: Store,
        plan: Plan,
        fn: Callable[..., Any],
        args: RowArguments,
        block: Batches | None = None,
    ) -> None:
        self._store = store
        self._plan = plan.in_row_order()
        self._per_row = jax.vmap(functools.partial(args.call, fn))
        self._block = block
        self._start = first_position(self._plan)

    def results(self) -> tuple[PyTree, jax.Array | None]:
        """Each batch's results and, unless they simply follow each other, their rows' numbers."""
        plan = self._plan
        _, (results, draw) = self._scan(
            lambda _, batch: (None, (self._terms(batch), batch.draw)), None
        )
        if plan.first_slot is None and plan.whole.parts == 1:
            return results, None
        return results, jnp.where(draw.mask, draw.row, plan.whole.row_count)

    def zeros(self) -> tuple[PyTree, PyTree]:
        """A running sum for each slot of the batch, and what rounding has lost of it."""

        def first_terms() -> PyTree:
            block = self._fetch(self._start.cursor, 1)
            return self._real_terms(jax.tree.map(lambda x: x[0], block))

        zeros = jax.tree.map(
            lambda y: zeros_of(y, y.shape, _sum_dtype(y.dtype)), output_types(first_terms)
        )
        return zeros, zeros

    def added_to(self, sums: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        def add_batch(sums: tuple[PyTree, PyTree], batch: Batches) -> tuple[Any, None]:
            terms = self._real_terms(batch)
            pairs = jax.tree.map(lambda a, b, term: _add((a, b), term), *sums, terms)
            return jax.tree.transpose(jax.tree.structure(terms), _PAIR, pairs), None

        return self._scan(add_batch, sums)[0]

    def _terms(self, batch: Batches) -> PyTree:
        # No map of a full pass is random, so any position serves.
        return self._per_row(self._plan.mapped(self._start, batch.rows), batch.draw.row)

    def _real_terms(self, batch: Batches) -> PyTree:
        def masked(y: jax.Array) -> jax.Array:
            mask = jnp.expand_dims(batch.draw.mask, range(1, y.ndim))
            return jnp.where(mask, y, y.dtype.type(0))

        return jax.tree.map(masked, self._terms(batch))

    def _scan(self, body: Callable[[Any, Batches], Any], carry: PyTree) -> tuple[PyTree, PyTree]:
        if self._block is not None:
            return lax.scan(body, carry, self._block)
        steps = self._plan.whole.steps_per_epoch
        # Differentiation keeps only each block's cursor, and fetches it again on the way back.
        return scan_blocks(
            self._fetch,
            self._plan.whole.advance,
            self._start.cursor,
            steps,
            self._store.sizes(self._plan).compiled_loop(steps),
            jax.checkpoint(lambda carry, batch, _: body(carry, batch), prevent_cse=False),
            carry,
            None,
            wrap=jax.checkpoint,
        )[1:]

    def _fetch(self, cursor: jax.Array, length: int) -> Batches:
        if self._block is not None:
            return self._block
        return self._store.block(self._plan, self._start._replace(cursor=cursor), length)


def first_position(plan: Plan) -> Position:
    """Where a full pass starts."""
    return plan.position(jnp.zeros(2, jnp.uint32), jnp.zeros(3, jnp.uint32))


def _sum_dtype(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.inexact):
        return dtype if dtype.itemsize >= 4 else jnp.float32
    return jax.eval_shape(jnp.sum, jax.ShapeDtypeStruct((1,), dtype)).dtype


def _add(pair: tuple[jax.Array, jax.Array], term: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Adds to a sum, and collects what rounding lost beside it (Knuth's two-sum)."""
    total, lost = pair
    term = term.astype(total.dtype)
    new = total + term
    before, term, after = lax.stop_gradient((total, term, new))
    taken = after - before
    return new, lost + ((before - (after - taken)) + (term - taken))


def _total(totals: jax.Array, lost: jax.Array) -> jax.Array:
    start = (jnp.zeros_like(totals[0]), lost.sum(axis=0, dtype=lost.dtype))
    (total, lost), _ = lax.scan(lambda pair, term: (_add(pair, term), None), start, totals)
    # An infinite sum leaves NaN as its rounding error.
    return total + jnp.where(jnp.isfinite(lost), lost, 0)
