"""Blocks of the built-in host loaders, which are a pure function of the state."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.compat.cache import CacheState, Feed
from jax_sgmc_data.compat.chains import KEY, PLACE_WORDS
from jax_sgmc_data.compat.numpy_loader import NumpyDataLoader
from jax_sgmc_data.loaders.callback import call_host
from jax_sgmc_data.orders.seeds import seed_key
from jax_sgmc_data.sources.fields import PyTree


class PureFeed(Feed):
    """Sends the state's place to the host, once a block for all lanes of a `vmap`."""

    loader: NumpyDataLoader

    def start(self, ordered: bool, **options: Any) -> CacheState:
        # The host cannot keep a traced seed. It learns the key with the first request.
        traced = isinstance(options.get("seed"), jax.core.Tracer)
        key = seed_key(options.pop("seed")) if traced else None
        with jax.ensure_compile_time_eval():
            chain_id = self._register(ordered, options)
        request = np.array([*self.loader._chains[chain_id].place, chain_id, True], np.uint32)
        if traced:
            rows, mask, place = self._call(jnp.asarray(request).at[KEY].set(key))
        else:
            rows, mask, place = jax.tree.map(lambda x: x[0], self._serve(request))
        return jax.device_put(self._new_state((rows, mask), chain_id, state=place))

    def release(self) -> None:
        self.loader._chains.close()

    def _fetch(self, state: CacheState, needed: jax.Array, device_count: int) -> CacheState:
        header = jnp.stack([state.chain_id.astype(jnp.uint32), needed.astype(jnp.uint32)])
        rows, mask, place = self._call(jnp.concatenate([state.state, header]))
        return state._replace(cached_batches=rows, valid=mask, state=place)

    def _call(self, request: jax.Array) -> PyTree:
        spec = (*self.block_spec, jax.ShapeDtypeStruct((PLACE_WORDS,), np.uint32))
        return call_host(self._serve, spec, request)

    def _serve(self, request: np.ndarray) -> PyTree:
        rows, masks, places = self.loader._chains.serve(request, self.cache_size, self.mb_size)
        return self._fitted(rows), masks, places
