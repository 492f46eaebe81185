"""`CacheState`, and how compiled code draws from the block that it holds."""

import abc
import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sgmc_data.compat.abstract import HostDataLoader
from jax_sgmc_data.loaders.callback import any_lane
from jax_sgmc_data.loaders.state import MiniBatchInformation
from jax_sgmc_data.sources.fields import PyTree, device_spec, map_fields, narrow
from jax_sgmc_data.streams.relay import take_batch


class CacheState(NamedTuple):
    """Where a chain stands. A device chain uses only `state` or `current_line`.

    Attributes:
        callback_uuid: Always None.
        cached_batches: A block of batches.
        cached_batches_count: The number of batches in the block.
        current_line: How many of them have been drawn.
        chain_id: The chain's number in its loader.
        state: What decides the batches of a device loader or of a built-in host loader.
        valid: The block's mask.
        token: How many blocks a user's own host loader has given this chain.
    """

    callback_uuid: Any = None
    cached_batches: PyTree = None
    cached_batches_count: Any = None
    current_line: Any = None
    chain_id: Any = None
    state: PyTree = None
    valid: Any = None
    token: Any = None


def tree_index(pytree: PyTree, index: Any) -> PyTree:
    """Indexes the first axis of every leaf.

    >>> tree_index({"x": np.arange(6).reshape(3, 2)}, 1)
    {'x': array([2, 3])}
    """
    return jax.tree.map(lambda x: x[index, :] if x.ndim > 1 else x[index], pytree)


def tree_dtype_struct(pytree: PyTree) -> PyTree:
    """The shape and type of every leaf, as a `jax.ShapeDtypeStruct`."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), pytree)


class Feed(abc.ABC):
    """Hands a host loader's blocks to compiled code, a batch at a time."""

    def __init__(self, loader: HostDataLoader, cache_size: int, mb_size: int) -> None:
        self.loader, self.cache_size, self.mb_size = loader, cache_size, mb_size
        rows, self._info = loader.batch_format(cache_size, mb_size=mb_size)
        self.block_spec = device_spec(rows), jax.ShapeDtypeStruct((cache_size, mb_size), bool)
        self._fits = map_fields(
            lambda name, to: functools.partial(narrow, name, dtype=to.dtype), self.block_spec[0]
        )
        self._compiled_refill = jax.jit(self._refill, static_argnums=1)

    @abc.abstractmethod
    def start(self, ordered: bool, **options: Any) -> CacheState:
        """Registers a chain, and returns its state with the first block."""

    @abc.abstractmethod
    def release(self) -> None:
        """Frees what the host holds for the chains."""

    @abc.abstractmethod
    def _fetch(self, state: CacheState, needed: jax.Array, device_count: int) -> CacheState:
        """The state with its next block, or with any values unless that is `needed`."""

    def draw(
        self, state: CacheState, information: bool = False, device_count: int = 1
    ) -> tuple[CacheState, Any]:
        """Returns `(state, batch)`, or with `information`, `(state, (batch, info))`."""
        _check_device_count(device_count)
        self._check_state(state)
        # Outside jit, a block that passed through a compiled function would be copied each step.
        line = state.current_line
        if isinstance(line, jax.core.Tracer) or int(line) >= self.cache_size:
            state = self._compiled_refill(state, device_count)
        line, (batch, mask) = take_batch(state.current_line, (state.cached_batches, state.valid))
        info = MiniBatchInformation(self._info.observation_count, mask, self._info.batch_size)
        return state._replace(current_line=line), (batch, info) if information else batch

    def _refill(self, state: CacheState, device_count: int) -> CacheState:
        spent = state.current_line >= self.cache_size

        def any_chain() -> jax.Array:
            return any_lane(spent, lambda lanes: None)

        def refill(state: CacheState) -> CacheState:
            new = self._fetch(state, spent, device_count)
            new = new._replace(current_line=jnp.zeros_like(state.current_line))
            # This is `~spent`, in a form that lets XLA drop the merge when there is no vmap.
            return jax.tree.map(functools.partial(jnp.where, spent != any_chain()), state, new)

        # Under vmap a per-lane predicate would run the callback on every step.
        return lax.cond(any_chain(), refill, lambda x: x, state)

    def _register(self, ordered: bool, options: dict[str, Any]) -> int:
        loader = self.loader
        register = loader.register_ordered_pipeline if ordered else loader.register_random_pipeline
        return int(register(self.cache_size, mb_size=self.mb_size, **options))

    def _new_state(self, block: PyTree, chain_id: int, line: int = 0, **fields: Any) -> CacheState:
        count, current, chain = np.array([self.cache_size, line, chain_id], np.int32)
        return CacheState(None, block[0], count, current, chain, valid=block[1], **fields)

    def _fitted(self, rows: PyTree) -> PyTree:
        """`rows` in the types that compiled code expects."""
        return jax.tree.map(lambda fit, x: fit(x), self._fits, rows)

    def _check_state(self, state: Any) -> None:
        if not isinstance(state, CacheState) or state.valid is None:
            raise TypeError(f"the state must come from init_fn, but is {state!r:.80}.")
        if state.valid.shape != self.block_spec[1].shape:
            raise ValueError(
                f"the state holds batches of shape {state.valid.shape}, but this function draws "
                f"from {self.block_spec[1].shape}. Use a state from its own init_fn, and jax.vmap "
                "for a stack of them."
            )


def _check_device_count(device_count: int) -> None:
    if device_count > jax.device_count():
        raise ValueError(
            f"device_count is {device_count}, but JAX has {jax.device_count()} device(s). Pass "
            "the number of devices that run copies of this state."
        )
    if device_count != 1:
        warnings.warn(
            f"device_count is {device_count}: a stateful loader keeps each block until that many "
            "devices have asked for it. The built-in loaders do not need the argument.",
            stacklevel=3,
        )
