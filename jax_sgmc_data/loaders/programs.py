"""Compiled loops, kept for as long as the user's function lives."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax


class Programs:
    """Compiles `loop(fn, *args, **options)` once for each `fn` and `options`.

    A static argument of `jit` would do the same, but would keep `fn` and all that it closes over
    alive for good.
    """

    def __init__(self, *bound: Any) -> None:
        self.bound = bound
        self._programs: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

    def get(self, loop: Callable[..., Any], fn: Callable[..., Any], **options: Any) -> Any:
        """The compiled function of `args`. The caller keeps `fn` alive while it runs."""
        try:
            programs = self._programs.setdefault(fn, {})
        except TypeError:  # Not hashable, or not weakly referable.
            return jax.jit(functools.partial(loop, fn, *self.bound, **options))
        key = (loop, *options.items())
        if key not in programs:
            reference, bound = weakref.ref(fn), self.bound

            def program(*args: Any) -> Any:
                return loop(reference(), *bound, *args, **options)

            program.__name__ = loop.__name__
            programs[key] = jax.jit(program)
        return programs[key]


def apply(fn: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """The `loop` that only calls `fn`."""
    return fn(*args, **options)
