"""Runs a dataset's JAX maps on the rows that a loader has fetched."""

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.orders.hashing import Domain
from jax_sgmc_data.orders.view_keys import fold_words, row_words
from jax_sgmc_data.sources.fields import PyTree
from jax_sgmc_data.sources.seeds import Seeds
from jax_sgmc_data.sources.stages import NOTHING, Stage

if TYPE_CHECKING:
    from jax_sgmc_data.loaders.loader import Loader


def map_batch(loader: "Loader", key: jax.Array, cursor: jax.Array, rows: PyTree) -> PyTree:
    """The batch at `cursor`, from its stored `rows`."""
    layout = loader._layout

    def shard_words(key: jax.Array, cursor: jax.Array) -> jax.Array:
        schedule, cursor = layout.narrow(loader._schedule, cursor)
        return row_words(schedule, key, cursor, Domain.MAP)

    words = layout.each(shard_words, (None, None), 0)(key, loader._aimed(cursor))
    return map_shards(loader, rows, words)


def map_shards(loader: "Loader", rows: PyTree, words: jax.Array) -> PyTree:
    """The maps on each device's own rows, with two `words` a row for the random ones."""

    def run(rows: PyTree, words: jax.Array) -> PyTree:
        return loader._stage.on_rows(rows, Seeds(words, 0, fold_words))

    if loader._stage is NOTHING:
        return rows
    try:
        return loader._layout.each(run, (0, 0), 0)(rows, words)
    except (NotImplementedError, ValueError):
        # JAX refuses that if a map closes over an array on an explicit mesh. Such a map runs on
        # the whole batch, under the same rules as the user's step.
        if not jax.typeof(words).sharding.mesh.explicit_axes:
            raise
    return run(rows, words)


def map_rows(stage: Stage, rows: PyTree) -> PyTree:
    """Rows outside any chain. Random maps get a fixed key, which is good only for shapes."""
    words = jnp.zeros((len(jax.tree.leaves(rows)[0]), 2), np.uint32)
    return stage.on_rows(rows, Seeds(words, 0, fold_words))


def mapped_spec(stage: Stage, spec: PyTree) -> PyTree:
    """The spec of a batch after `stage`."""
    if stage is NOTHING:
        return spec
    shapes = jax.eval_shape(functools.partial(map_rows, stage), spec)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shapes)


def refuse_random(what: str, random_maps: int) -> None:
    """Refuses work outside a chain, where a random map has no key."""
    if random_maps:
        raise ValueError(
            f"{what} cannot use a dataset with a random map, whose rows depend on a chain's "
            f"position. Use it on the dataset from before random_map or random_map_host."
        )
