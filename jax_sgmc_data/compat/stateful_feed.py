"""Blocks of a user's own host loader, which moves on with every `get_batches`."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback

from jax_sgmc_data.compat.abstract import HostDataLoader
from jax_sgmc_data.compat.cache import CacheState, Feed, tree_dtype_struct
from jax_sgmc_data.sources.fields import PyTree
from jax_sgmc_data.streams.relay import TOKEN, Relay

# One for all feeds, since several may share a loader that is not safe under threads.
_lock = threading.RLock()


class StatefulFeed(Feed):
    """Calls `get_batches` through a `Relay`."""

    def __init__(self, loader: HostDataLoader, cache_size: int, mb_size: int, strict: bool) -> None:
        super().__init__(loader, cache_size, mb_size)
        self._strict = strict
        # Not ordered, since jax-sgmc's users run these chains on several devices.
        self._relay = Relay(self._read, self._report_old_state, _lock, ordered=False)
        self._idle: list[tuple[int, int]] = []
        self._lent_blocks: dict[int, PyTree] = {}

    def start(self, ordered: bool, **options: Any) -> CacheState:
        with _lock, jax.ensure_compile_time_eval():
            chain_id = self._register(ordered, options)
            block, token = self._relay.read(chain_id)
        return jax.device_put(self._new_state(block, chain_id, token=token))

    def release(self) -> None:
        with _lock:
            self._relay.release()
            self._idle.clear()
            self._lent_blocks.clear()

    def borrow(self, run: Callable[[CacheState], tuple[CacheState, Any]]) -> Any:
        """The result of a full pass `run` on an ordered chain that no other pass is using."""
        spec = tree_dtype_struct(self._new_state(self.block_spec, 0, token=TOKEN))
        state, result = run(io_callback(self._lend, spec))
        # The host still has the block. As an argument, a large one could deadlock.
        io_callback(self._take_back, None, state.chain_id, state.current_line)
        return result

    def _lend(self) -> CacheState:
        with _lock:
            if self._idle:
                chain_id, line = self._idle.pop()
            else:
                chain_id, line = self._register(True, {}), 0
                self._lent_blocks[chain_id] = self._relay.read(chain_id)[0]
            token = self._relay.token(chain_id)
            return self._new_state(self._lent_blocks[chain_id], chain_id, line, token=token)

    def _take_back(self, *request: Any) -> None:
        chain_id, line = (int(np.asarray(x)) for x in request)
        with _lock:
            if chain_id in self._lent_blocks:
                self._idle.append((chain_id, line))

    def _fetch(self, state: CacheState, needed: jax.Array, device_count: int) -> CacheState:
        # It is always needed: JAX refuses to vmap a cond that holds an io_callback.
        (rows, mask), token = self._relay.fetch(
            self.block_spec, state.chain_id, state.token, copies=device_count
        )
        return state._replace(cached_batches=rows, valid=mask, token=token)

    def _report_old_state(self, chain_id: int) -> None:
        message = (
            f"chain {chain_id} was drawn from with an old state, which "
            f"{type(self.loader).__name__} cannot replay. Go on from the state that the last call "
            "returned, and pass device_count if several devices run copies of it."
        )
        if self._strict:
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=1)

    def _read(self, chain_id: int) -> PyTree:
        rows, mask = self.loader.get_batches(chain_id)
        if mask is None:
            mask = np.ones(self.block_spec[1].shape, bool)
        # Copies, since the loader may use its buffers again.
        block = jax.tree.map(np.array, rows), np.array(mask, bool)
        found, promised = (jax.tree.map(lambda x: x.shape, b) for b in (block, self.block_spec))
        if found != promised:
            raise ValueError(
                f"{type(self.loader).__name__}.get_batches returned batches and a mask of shapes "
                f"{found}, but its _format promises {promised}."
            )
        block = self._fitted(block[0]), block[1]
        if chain_id in self._lent_blocks:
            self._lent_blocks[chain_id] = block
        return block
