"""Compiled functions, kept by a loader and not by the process.

`jax.jit` keeps the static part of its arguments for the life of the process. A loader holds files
and threads, and a user's step may hold a model, so neither may be such an argument. Instead they
are bound into a function that the loader owns, and only their arrays are passed to it.
"""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax

from jax_sgmc_data.base.traces import (
    holds_tracer,
    is_compiling,
    nestable_jit,
    outermost_jit,
    shared,
    trace_of,
)

T = TypeVar("T")


class Programs:
    """Compiles each function once for each structure of its context and each set of options."""

    def __init__(self, most: int | None = None) -> None:
        self._plain = functools.lru_cache(most)(_compile)
        # For each living function of the user's: a reference to it, and the loops around it.
        self._loops: weakref.WeakKeyDictionary[Any, tuple[Any, dict[Hashable, Any]]] = (
            weakref.WeakKeyDictionary()
        )

    def bind(
        self, fn: Callable[..., T], context: tuple[Any, ...], has_maps: bool, **options: Any
    ) -> Callable[..., T]:
        """The compiled `fn(*context, *arguments, **options)`, for a function of the library's."""
        leaves, structure = jax.tree.flatten(context)
        return functools.partial(self._plain(fn, structure, has_maps, *options.items()), leaves)

    def bind_loop(
        self,
        loop: Callable[..., T],
        context: tuple[Any, ...],
        fn: Callable[..., Any],
        **options: Any,
    ) -> "BoundLoop":
        """The compiled `loop(*context, fn, *arguments, **options)`, around a user's function.

        As with `lax.scan`, `fn` is traced once for as long as it lives. Another loader traces it
        anew, and still shares the compiled program if the trace comes out the same.
        """
        try:
            reference, loops = self._loops.setdefault(fn, (weakref.ref(fn), {}))
        except TypeError:  # It has no hash, or takes no weak reference.
            reference, loops = (lambda: fn), {}
        leaves, structure = jax.tree.flatten(context)
        key = (loop, structure, *options.items())
        if key not in loops:
            loops[key] = _Loop(loop, structure, reference, options)
        # An equal function, such as another `model.step`, must keep the first alive while it runs.
        return BoundLoop(loops[key], reference(), leaves)

    def __reduce__(self) -> tuple[Any, ...]:
        return Programs, ()


def _compile(
    fn: Callable[..., T], structure: Any, has_maps: bool, *options: tuple[str, Any]
) -> Callable[..., T]:
    def program(leaves: list[Any], *arguments: Any) -> T:
        return fn(*jax.tree.unflatten(structure, leaves), *arguments, **dict(options))

    program.__name__ = fn.__name__
    return nestable_jit(program) if has_maps else jax.jit(program)


class Prepared(NamedTuple):
    """A loop for arguments of known types, and the types of its result."""

    run: Callable[..., Any]
    result: Any


class _Loop:
    """A loop around a user's function, which it refers to weakly."""

    def __init__(
        self, loop: Callable[..., Any], structure: Any, reference: Callable[[], Any], options: Any
    ) -> None:
        def program(leaves: list[Any], *arguments: Any) -> Any:
            return loop(*jax.tree.unflatten(structure, leaves), reference(), *arguments, **options)

        program.__name__ = loop.__name__
        self._program, self._jitted = program, jax.jit(program)
        self._programs: dict[Any, Prepared] = {}

    def run(self, *arguments: Any) -> Any:
        prepared = self.prepare(*arguments)
        return (prepared.run if prepared else self._jitted)(*arguments)

    def prepare(self, *arguments: Any, donate: bool = False) -> Prepared | None:
        if holds_tracer(arguments) or is_compiling():
            return None
        traced = self._jitted.trace(*arguments)  # JAX remembers it for arguments like these.
        if len(traced.jaxpr.in_avals) > len(jax.tree.leaves(arguments)):
            return None  # The function closes over a tracer.
        if (key := (traced.jaxpr, donate)) not in self._programs:
            same, constants = trace_of(traced.jaxpr, traced.out_info, arguments)
            if same.calls_python:
                run = outermost_jit(self._program, donate_argnums=(1,) if donate else ())
            else:
                run = functools.partial(shared(same, (2,) if donate else ()), constants)
            self._programs[key] = Prepared(run, traced.out_info)
        return self._programs[key]


class BoundLoop:
    """A loop with its context. It keeps the user's function alive for as long as it may run."""

    def __init__(self, loop: _Loop, fn: Callable[..., Any], leaves: list[Any]) -> None:
        self._loop = loop
        self._fn = fn
        self._leaves = leaves

    def __call__(self, *arguments: Any) -> Any:
        return self._loop.run(self._leaves, *arguments)

    def prepare(self, *arguments: Any, donate: bool = False) -> Prepared | None:
        """The loop for arguments like these, or None if a transformation is tracing this call.

        With `donate`, it uses up the first argument.
        """
        prepared = self._loop.prepare(self._leaves, *arguments, donate=donate)
        return prepared and prepared._replace(run=functools.partial(prepared.run, self._leaves))
