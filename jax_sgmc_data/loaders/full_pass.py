"""A function of every row: `map_all` and `sum_all`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_sgmc_data.loaders.loops import scan_blocks
from jax_sgmc_data.loaders.manual import output_types, zeros_of
from jax_sgmc_data.loaders.maps import map_shards, refuse_random
from jax_sgmc_data.loaders.state import Batches
from jax_sgmc_data.orders.sequential import Sequential
from jax_sgmc_data.sources.fields import PyTree

if TYPE_CHECKING:
    from jax_sgmc_data.loaders.loader import Loader


def map_all(fn: Callable[..., Any], loader: "Loader", args: tuple[Any, ...]) -> PyTree:
    """The body of `Loader.map_all`."""
    rows, count = _Pass(loader, fn, args), loader.observation_count
    _, (results, draw) = rows.scan(lambda _, batch: (None, (rows.terms(batch), batch.draw)), None)
    results = loader._layout.place(results)
    if loader._first is None and loader._schedule.parts == 1:
        return jax.tree.map(lambda y: lax.collapse(y, 0, 2)[:count], results)
    places = loader._layout.place(jnp.where(draw.mask, draw.row, count))
    return jax.tree.map(
        lambda y: jnp.zeros((count, *y.shape[2:]), y.dtype).at[places].set(y, mode="drop"), results
    )


def sum_all(fn: Callable[..., Any], loader: "Loader", args: tuple[Any, ...]) -> PyTree:
    """The body of `Loader.sum_all`: a running sum for each slot of the batch, then their sum."""
    rows = _Pass(loader, fn, args)

    def real_terms(batch: Batches) -> PyTree:
        return jax.tree.map(
            lambda y: jnp.where(
                jnp.expand_dims(batch.draw.mask, range(1, y.ndim)), y, y.dtype.type(0)
            ),
            rows.terms(batch),
        )

    def add_batch(sums: list[Any], batch: Batches) -> tuple[list[Any], None]:
        terms = jax.tree.leaves(real_terms(batch))
        return [_add(pair, term) for pair, term in zip(sums, terms, strict=True)], None

    types, structure = jax.tree.flatten(output_types(lambda: real_terms(rows.first_batch())))
    zeros = [zeros_of(term, term.shape, _sum_dtype(term.dtype)) for term in types]
    sums, _ = rows.scan(add_batch, [(zero, zero) for zero in zeros])
    return jax.tree.unflatten(structure, [_total(*pair) for pair in loader._layout.place(sums)])


class _Pass:
    """A loader's batches in row order, and `fn` on their rows."""

    def __init__(self, loader: "Loader", fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
        refuse_random("a full pass", loader._random_maps)
        self._loader, self._schedule = loader, loader._schedule.in_row_order(Sequential("pad"))
        self._per_row = jax.vmap(lambda row: fn(row, *args))
        self._start = jnp.zeros(3, jnp.uint32)

    def terms(self, batch: Batches) -> PyTree:
        unused = jnp.stack([jnp.zeros_like(batch.draw.row, jnp.uint32)] * 2, axis=1)
        return self._per_row(map_shards(self._loader, batch.rows, unused))

    def first_batch(self) -> Batches:
        return jax.tree.map(lambda x: x[0], self._fetch(self._start, 1))

    def scan(self, body: Callable[[Any, Batches], Any], carry: PyTree) -> tuple[PyTree, PyTree]:
        steps = self._schedule.steps_per_epoch
        # Differentiation keeps only each block's cursor, and fetches it again on the way back.
        return scan_blocks(
            self._fetch,
            self._schedule.advance,
            self._start,
            steps,
            self._loader._block_length(None, steps),
            jax.checkpoint(lambda carry, batch, _: body(carry, batch), prevent_cse=False),
            carry,
            None,
            wrap=jax.checkpoint,
        )[1:]

    def _fetch(self, cursor: jax.Array, length: int) -> Batches:
        return self._loader._block(self._schedule, jnp.zeros(2, jnp.uint32), cursor, length)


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
