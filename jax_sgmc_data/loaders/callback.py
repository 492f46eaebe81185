"""Calls to the host from compiled code, once for all lanes of a `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.base.log import log
from jax_sgmc_data.loaders import interrupts
from jax_sgmc_data.loaders.manual import manual_axes, vary_like
from jax_sgmc_data.loaders.wire import Wire
from jax_sgmc_data.sources.fields import PyTree

try:
    from jax.experimental.buffer_callback import buffer_callback
except ImportError:  # It is experimental, so a later JAX may drop it.
    buffer_callback = None  # type: ignore[assignment]


def any_lane(predicate: jax.Array, on_lanes: Callable[[int], None], lanes: int = 1) -> jax.Array:
    """Whether `predicate` holds in any lane of the enclosing `vmap`s, as an unbatched value.

    `on_lanes` learns the number of lanes while the code is traced.
    """

    @jax.custom_batching.custom_vmap
    def identity(predicate: jax.Array) -> jax.Array:
        return predicate

    @identity.def_vmap
    def reduce(size: int, batched: list[bool], predicate: jax.Array) -> tuple[jax.Array, bool]:
        if not batched[0]:
            return any_lane(predicate, on_lanes, lanes), False
        on_lanes(lanes * size)
        return any_lane(jnp.any(predicate, axis=0), on_lanes, lanes * size), False

    return identity(predicate)


def call_host(fn: Callable[[np.ndarray], PyTree], spec: PyTree, request: jax.Array) -> PyTree:
    """`fn(request)`, which must be pure. Under `vmap` both gain the lanes as leading axes."""
    interrupts.watch()
    alone = not manual_axes()

    def checked(request: np.ndarray) -> PyTree:
        interrupts.check()
        try:
            return fn(request)
        except Exception as error:
            if not alone:  # The error reaches the caller only if no other device waits for this.
                log.error("A read failed on one device: %r", error)
            raise

    return bare_call(checked, spec, request)


def bare_call(fn: Callable[[np.ndarray], PyTree], spec: PyTree, request: jax.Array) -> PyTree:
    """`call_host`, without any care for errors and Ctrl-C."""
    wire = Wire(spec)

    def answer(request: Any) -> list[np.ndarray]:
        request = np.asarray(request)
        return wire.pack(fn(request), lanes=request.shape[:-1])

    def answer_in_place(context: Any, outputs: list[Any], request: Any) -> None:
        for output, x in zip(outputs, answer(request), strict=True):
            if x.size:
                np.asarray(output)[...] = x

    if buffer_callback is not None and jax.default_backend() == "cpu":
        received = buffer_callback(answer_in_place, wire.spec, vmap_method="broadcast_all")(request)
    else:
        received = jax.pure_callback(answer, wire.spec, request, vmap_method="broadcast_all")
    # JAX takes a callback's result to be the same on all devices.
    return vary_like(wire.unpack(received), request)
