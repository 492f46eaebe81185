"""A function of every row: `map_all` and `sum_all`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_sgmc_data.loaders.loops import scan_blocks
from jax_sgmc_data.loaders.maps import map_rows, refuse_random
from jax_sgmc_data.loaders.state import Batches
from jax_sgmc_data.orders.sequential import Sequential
from jax_sgmc_data.sources.fields import PyTree

if TYPE_CHECKING:
    from jax_sgmc_data.loaders.loader import Loader


def map_all(fn: Callable[..., Any], loader: "Loader", args: tuple[Any, ...]) -> PyTree:
    """The body of `Loader.map_all`."""
    per_row = jax.vmap(lambda row: fn(row, *args))
    _, results = _scan_rows(
        loader, lambda _, batch, __: (None, per_row(map_rows(loader._stage, batch.rows))), None
    )
    return jax.tree.map(lambda y: lax.collapse(y, 0, 2)[: loader.observation_count], results)


def sum_all(fn: Callable[..., Any], loader: "Loader", args: tuple[Any, ...]) -> PyTree:
    """The body of `Loader.sum_all`: a running sum for each slot of the batch, then their sum."""
    per_row = jax.vmap(lambda row: fn(row, *args))
    shapes, structure = jax.tree.flatten(jax.eval_shape(per_row, loader.spec))
    zeros = [jnp.zeros(shape.shape, _sum_dtype(shape.dtype)) for shape in shapes]

    def add_batch(sums: list[Any], batch: Batches, _: None) -> tuple[list[Any], None]:
        terms = jax.tree.leaves(per_row(map_rows(loader._stage, batch.rows)))
        terms = [
            jax.vmap(jnp.where, (0, 0, None))(batch.draw.mask, y, y.dtype.type(0)) for y in terms
        ]
        return [_add(pair, term) for pair, term in zip(sums, terms, strict=True)], None

    sums, _ = _scan_rows(loader, add_batch, [(zero, zero) for zero in zeros])
    return jax.tree.unflatten(structure, [_total(*pair) for pair in sums])


def _scan_rows(loader: "Loader", body: Any, carry: PyTree) -> tuple[PyTree, PyTree]:
    refuse_random("a full pass", loader._random_maps)
    schedule = Sequential("pad")._schedule(loader.observation_count, loader.batch_size)
    key, steps = jnp.zeros(2, jnp.uint32), schedule.steps_per_epoch
    # Differentiation keeps only each block's cursor, and fetches the block again on the way back.
    return scan_blocks(
        lambda cursor, length: loader._block(schedule, key, cursor, length),
        schedule.advance,
        jnp.zeros(3, jnp.uint32),
        steps,
        loader._block_length(None, steps),
        jax.checkpoint(body, prevent_cse=False),
        carry,
        None,
        wrap=jax.checkpoint,
    )[1:]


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
