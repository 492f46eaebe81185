"""Makes a read that fails on one device fail on all that work with it.

A device that raised alone would leave the others waiting in their next collective.
"""

import traceback
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sgmc_data.loaders import interrupts
from jax_sgmc_data.loaders.callback import any_lane, bare_call
from jax_sgmc_data.loaders.manual import vary_like
from jax_sgmc_data.sources.fields import PyTree

_MESSAGE = jax.ShapeDtypeStruct((1024,), np.uint8)


def call_together(
    fn: Callable[[np.ndarray], PyTree], spec: PyTree, request: jax.Array, peers: tuple[Any, ...]
) -> PyTree:
    """`call_host`, which every device along the mesh axes `peers` must reach.

    It costs them one collective of one number.
    """
    interrupts.watch()
    process = jax.process_index()

    def guarded(request: np.ndarray) -> tuple[PyTree, np.ndarray]:
        lanes = request.shape[:-1]
        message = np.zeros((*lanes, *_MESSAGE.shape), np.uint8)
        try:
            interrupts.check()
            return fn(request), message
        except BaseException as error:
            text = f"a read failed in process {process}. {describe(error)}".encode()
            text = text[: _MESSAGE.size]
            message[..., : len(text)] = np.frombuffer(text, np.uint8)
            return jax.tree.map(lambda x: np.zeros((*lanes, *x.shape), x.dtype), spec), message

    result, message = bare_call(guarded, (spec, _MESSAGE), request)
    me = lax.axis_index(peers) + 1
    speaker = lax.pmax(jnp.where(any_lane(message[0] != 0, lambda lanes: None), me, 0), peers)

    def fail(result: PyTree) -> PyTree:
        shared = lax.pmax(jnp.where(me == speaker, message.astype(jnp.int32), 0), peers)
        return vary_like(bare_call(_raise, spec, shared), result)

    return lax.cond(speaker > 0, fail, lambda result: result, result)


def describe(error: BaseException) -> str:
    """An error's type and message."""
    return "".join(traceback.format_exception_only(error)).strip()


def _raise(messages: np.ndarray) -> PyTree:
    text = messages.reshape(-1, _MESSAGE.size)[0].astype(np.uint8).tobytes()
    raise RuntimeError(text.rstrip(b"\0").decode(errors="replace"))
