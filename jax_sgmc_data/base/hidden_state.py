"""Whether Python has a say in what a function gives, which compiling would fix once and for all.

Tracing runs a function's Python once. If that draws from NumPy or counts its calls, one result
would then stand for all rows.
"""

import pickle
import random
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.base.operations import operations_of
from jax_sgmc_data.base.references import generators_of

_TRACES_COMPARED = 4


def has_hidden_state(fn: Callable[..., Any], *specs: PyTree) -> bool:
    """Whether tracing `fn` draws a random number in Python, or comes out differently each time."""
    generators = generators_of(fn)

    def states() -> bytes:
        return pickle.dumps((generators, random.getstate(), np.random.get_state()))  # noqa: NPY002

    def traced() -> str:
        # JAX remembers what a function object did the last time, so it is given a new one.
        return operations_of(jax.make_jaxpr(lambda *x: fn(*x))(*specs), callbacks=False).bits

    before = states()
    first = traced()
    return states() != before or any(traced() != first for _ in range(_TRACES_COMPARED - 1))
