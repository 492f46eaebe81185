"""How compiled code draws from a host loader: a block in the `CacheState`, refilled when spent.

The blocks of the built-in loaders are a pure function of the state. A user's own loader moves on
with every `get_batches`, and so needs a relay.
"""

import abc
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from jax_sgmc_data.base.fields import PyTree, device_spec, narrow_all, spec_of
from jax_sgmc_data.base.traces import holds_tracer
from jax_sgmc_data.base.warning import warn
from jax_sgmc_data.bridge.callback import call_host
from jax_sgmc_data.bridge.refill import refilled, take_and_advance
from jax_sgmc_data.bridge.relay import TOKEN, Relay
from jax_sgmc_data.compat.abstract import CacheState, HostDataLoader, tree_dtype_struct, tree_index
from jax_sgmc_data.compat.chains import Chains, pack_request
from jax_sgmc_data.loaders.state import MiniBatchInformation
from jax_sgmc_data.orders.keys import seed_key
from jax_sgmc_data.orders.words import Word

# One for all feeds, since several may share a loader that is not safe under threads.
_lock = threading.RLock()


class Feed(abc.ABC):
    """Hands a host loader's blocks to compiled code, a batch at a time."""

    def __init__(self, loader: HostDataLoader, cache_size: int, mb_size: int) -> None:
        self.loader, self.cache_size, self.mb_size = loader, cache_size, mb_size
        rows, self._info = loader.batch_format(cache_size, mb_size=mb_size)
        self.block_spec = device_spec(rows), jax.ShapeDtypeStruct((cache_size, mb_size), bool)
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
        line = state.current_line
        if isinstance(line, jax.core.Tracer) or int(line) >= self.cache_size:
            state = self._compiled_refill(state, device_count)
        (batch, mask), line = take_and_advance(
            (state.cached_batches, state.valid), state.current_line
        )
        info = MiniBatchInformation(self._info.observation_count, mask, self._info.batch_size)
        return state._replace(current_line=line), (batch, info) if information else batch

    def _refill(self, state: CacheState, device_count: int) -> CacheState:
        spent = state.current_line >= self.cache_size

        def fetch(spent: jax.Array) -> CacheState:
            new = self._fetch(state, spent, device_count)
            return new._replace(current_line=jnp.zeros_like(state.current_line))

        return refilled(state, spent, fetch)

    def _register(self, ordered: bool, options: dict[str, Any]) -> int:
        loader = self.loader
        register = loader.register_ordered_pipeline if ordered else loader.register_random_pipeline
        return int(register(self.cache_size, mb_size=self.mb_size, **options))

    def _new_state(self, block: PyTree, chain_id: int, line: int = 0, **fields: Any) -> CacheState:
        count, current, chain = np.array([self.cache_size, line, chain_id], np.int32)
        return CacheState(None, block[0], count, current, chain, valid=block[1], **fields)

    def _fitted(self, rows: PyTree) -> PyTree:
        """`rows` in the types that compiled code expects."""
        return narrow_all(rows, self.block_spec[0])

    def _check_state(self, state: Any) -> None:
        if not isinstance(state, CacheState) or state.valid is None:
            raise TypeError(f"the state must come from init_fn, but is {state!r:.80}.")
        if state.valid.shape != self.block_spec[1].shape:
            raise ValueError(
                f"the state holds batches of shape {state.valid.shape}, but this function draws "
                f"from {self.block_spec[1].shape}. Use a state from its own init_fn, and jax.vmap "
                "for a stack of them."
            )


class PureFeed(Feed):
    """Sends the state's `Place` to the host, once a block for all lanes of a `vmap`."""

    def __init__(
        self, loader: HostDataLoader, cache_size: int, mb_size: int, chains: Chains
    ) -> None:
        super().__init__(loader, cache_size, mb_size)
        self._chains = chains

    def start(self, ordered: bool, **options: Any) -> CacheState:
        # The host cannot keep a traced seed. It learns the key with the first request.
        key = seed_key(options.pop("seed")) if holds_tracer(options.get("seed")) else None
        with jax.ensure_compile_time_eval():
            chain_id = self._register(ordered, options)
        place = self._chains[chain_id].place
        if key is None:
            request = pack_request(place.pack(), np.array(chain_id), np.array(True))
            rows, mask, words = tree_index(self._serve(request), 0)
        else:
            rows, mask, words = self._call(
                place._replace(key=key).pack(), np.array(chain_id), np.array(True)
            )
        return jax.device_put(self._new_state((rows, mask), chain_id, state=words))

    def release(self) -> None:
        self._chains.close()

    def _fetch(self, state: CacheState, needed: jax.Array, device_count: int) -> CacheState:
        rows, mask, words = self._call(state.state, state.chain_id, needed)
        return state._replace(cached_batches=rows, valid=mask, state=words)

    def _call(self, place: Word, chain_id: Word, needed: Word) -> PyTree:
        return call_host(
            self._serve, (*self.block_spec, spec_of(place)), pack_request(place, chain_id, needed)
        )

    def _serve(self, request: np.ndarray) -> PyTree:
        rows, masks, places = self._chains.serve(request, self.cache_size, self.mb_size)
        return self._fitted(rows), masks, places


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
        warn(message)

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


def _check_device_count(device_count: int) -> None:
    if device_count > jax.device_count():
        raise ValueError(
            f"device_count is {device_count}, but JAX has {jax.device_count()} device(s). Pass "
            "the number of devices that run copies of this state."
        )
    if device_count != 1:
        warn(
            f"device_count is {device_count}: a stateful loader keeps each block until that many "
            "devices have asked for it. The built-in loaders do not need the argument."
        )
