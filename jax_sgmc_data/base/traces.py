"""What a function did when JAX traced it, as a value that can be compared and run again.

A Python function is a poor name for a computation: it can read a global that changes, and two
lambdas can do the same. A `Trace` is fixed, holds no reference to the function, and equals any
trace of the same operations. The arrays that the function closed over are kept apart, as its
constants, so that traces with other constants still share one compiled program.
"""

import copy
import functools
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.sharding import Mesh, NamedSharding

from jax_sgmc_data.base.fields import PyTree, spec_of

# Their parameters hold a rule for derivatives beside the operations. The rule is known by its name.
_WITH_DERIVATIVE_RULE = ("custom_jvp_call", "custom_vjp_call")
# Their parameter holds the functions of a random generator, which the type of their result names.
_MAKING_KEYS = ("random_seed", "random_wrap")
_SHARED_PROGRAMS = 64


class Trace:
    """The operations of a function of `(constants, *arrays)`.

    Attributes:
        calls_python: Whether it holds a callback. It then equals only a trace of that very one.
        result_spec: The shapes and types of its result.
    """

    def __init__(self, jaxpr: Jaxpr, result_spec: PyTree) -> None:
        self._jaxpr, self.result_spec = jaxpr, result_spec
        self._results = jax.tree.structure(result_spec)
        self.calls_python = False
        self._key = (self._describe(jaxpr), self._results)
        self._hash = hash(self._key)

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, Trace) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    @property
    def result_types(self) -> PyTree:
        """`result_spec`, with the weak types of Python's numbers."""
        avals: list[Any] = [result.aval for result in self._jaxpr.outvars]
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals]
        return jax.tree.unflatten(self._results, types)

    def closed(self, constants: Sequence[Any], *arguments: PyTree) -> ClosedJaxpr:
        """A jaxpr of the `arguments` alone, for which specs serve."""
        return jax.make_jaxpr(functools.partial(self.run, constants))(*arguments)

    @property
    def holds_python_bool(self) -> bool:
        """Whether it combines a traced condition with one that Python worked out."""
        logic = ("and", "or", "xor", "eq", "ne", "select_n")
        steps = (step for step in self._jaxpr.eqns if step.primitive.name in logic)
        atoms = (atom for step in steps for atom in step.invars if isinstance(atom, Literal))
        return any(getattr(atom.aval, "dtype", None) == np.dtype(bool) for atom in atoms)

    def run(self, constants: Sequence[Any], *arguments: PyTree) -> PyTree:
        """The function's result, under the mesh and the settings that it was traced with."""
        results = jax.core.eval_jaxpr(self._jaxpr, (), *constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(self._results, results)

    def replay(
        self, constants: Sequence[Any], *arguments: PyTree, cast: Callable[[Any], Any] | None = None
    ) -> PyTree:
        """The function's result, under the caller's mesh and settings.

        Inside `shard_map`, JAX wants all operands of an operation to vary along the same axes, and
        a trace from outside knows of none. There, `cast` makes every value vary along all of them.
        """
        inputs = [*constants, *jax.tree.leaves(arguments)]
        return jax.tree.unflatten(self._results, _replay(self._jaxpr, (), inputs, cast))

    def _describe(self, value: Any) -> Hashable:
        """A jaxpr, or a parameter of one of its operations, in terms that compare by value."""
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return self._describe_jaxpr(*opened(value))
        if isinstance(value, tuple | list):
            return tuple(map(self._describe, value))
        if isinstance(value, np.ndarray | np.generic | jax.Array | float | complex):
            return _describe_array(value)
        is_function = callable(value) and not isinstance(value, type | Mesh)
        if isinstance(value, Hashable) and not is_function:
            return value
        self.calls_python = True
        return id(value)  # The jaxpr keeps it alive, so no other object can have this id.

    def _describe_jaxpr(self, jaxpr: Jaxpr, constants: Sequence[Any]) -> Hashable:
        numbers: dict[Any, int] = {}

        def operand(atom: Any) -> Hashable:
            if isinstance(atom, Literal):
                return atom.aval, _describe_array(atom.val)
            return atom.aval, numbers.setdefault(atom, len(numbers))

        lines: list[Hashable] = [tuple(map(operand, [*jaxpr.constvars, *jaxpr.invars]))]
        for step in jaxpr.eqns:
            settings = step.params
            if step.primitive.name in _WITH_DERIVATIVE_RULE:
                settings = {name: _rule_name(x) or x for name, x in settings.items()}
            elif step.primitive.name in _MAKING_KEYS:
                settings = {}
            operands = tuple(map(operand, [*step.invars, *step.outvars]))
            described = self._describe(sorted(settings.items()))
            lines.append((step.primitive, repr(step.ctx), operands, described))
        return *lines, tuple(map(operand, jaxpr.outvars)), self._describe(constants)


def trace(fn: Callable[..., PyTree], *arguments: PyTree) -> tuple[Trace, list[Any]]:
    """The trace of `fn(*arguments)` as `fn` is now, and its constants. Specs serve as arguments."""
    # JAX remembers what a function object did the last time, so it is given a new one.
    closed, result = jax.make_jaxpr(lambda *x: fn(*x), return_shape=True)(*arguments)
    # A NumPy scalar is part of a jaxpr, and not one of its constants. A replay copies those too.
    jaxpr, constants = opened(closed)
    copied = jax.make_jaxpr(lambda *x: _replay(jaxpr, constants, x, None))
    return trace_of(copied(*jax.tree.leaves(arguments)), result, arguments)


def trace_of(closed: ClosedJaxpr, result: PyTree, arguments: PyTree) -> tuple[Trace, list[Any]]:
    """`trace`, for a function of which JAX has made this jaxpr already."""
    jaxpr, constants = opened(closed)
    if constants:
        with jax.ensure_compile_time_eval():  # A NumPy array is copied, since it may be refilled.
            constants = [jnp.array(x) if isinstance(x, np.ndarray) else x for x in constants]
        # They become the first arguments, so that the trace does not hold them.
        run = functools.partial(jax.core.eval_jaxpr, jaxpr)
        jaxpr = jax.make_jaxpr(run)(constants, *jax.tree.leaves(arguments)).jaxpr
    return Trace(jaxpr, spec_of(result)), constants


@functools.lru_cache(_SHARED_PROGRAMS)
def shared(traced: Trace, donated: tuple[int, ...] = ()) -> Callable[..., PyTree]:
    """`jax.jit(traced.run)`, which is compiled once for equal traces."""
    return outermost_jit(traced.run, donate_argnums=donated)


def outermost_jit(fn: Callable[..., PyTree], **options: Any) -> Callable[..., PyTree]:
    """`jax.jit` for a program with the user's arithmetic in it. No other `jit` may call it.

    On a CPU, jaxlib 0.10.2 hands sums of products to YNNPACK, which gets some of them wrong
    (github.com/jax-ml/jax/issues/39103). So before 0.12, that library gets only matrix products.
    """
    if jax.__version_info__ < (0, 12) and jax.default_backend() == "cpu":
        only_products = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
        options["compiler_options"] = {"xla_cpu_experimental_ynn_fusion_type": only_products}
    return jax.jit(fn, **options)


def nestable_jit(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`outermost_jit` when Python calls it, and a plain `jit` inside a transformation."""
    outermost, inner = outermost_jit(fn), jax.jit(fn)
    return lambda *args: (inner if is_compiling() or holds_tracer(args) else outermost)(*args)


def holds_tracer(tree: PyTree) -> bool:
    """Whether any array of `tree` belongs to a transformation such as `jit`, `vmap` or `grad`."""
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def is_compiling() -> bool:
    """Whether this code is being traced by `jit`, `scan` or the like, whatever its arguments."""
    return isinstance(lax.stop_gradient(np.float32(0)), jax.core.Tracer)


def opened(jaxpr: Any) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr apart from its constants. From jax 0.12 on, every jaxpr is a closed one."""
    return (jaxpr.jaxpr, list(jaxpr.consts)) if isinstance(jaxpr, ClosedJaxpr) else (jaxpr, [])


def _rule_name(parameter: Any) -> str | None:
    if hasattr(parameter, "call_wrapped"):
        return str(parameter.debug_info.func_src_info)
    return "rule" if callable(parameter) else None


def _describe_array(value: Any) -> Hashable:
    """An array in terms that compare by value."""
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()


def _replay(
    jaxpr: Jaxpr, constants: Sequence[Any], inputs: Sequence[Any], cast: Callable[[Any], Any] | None
) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(atom: Any) -> Any:
        value = copy.copy(atom.val) if isinstance(atom, Literal) else values[atom]
        return cast(value) if cast else value

    for step in jaxpr.eqns:
        settings = step.params
        if cast:
            settings = {name: _recast(name, x, cast) for name, x in settings.items()}
        results = step.primitive.bind(
            *map(read, step.invars), **step.primitive.get_bind_params(settings)
        )
        results = results if step.primitive.multiple_results else [results]
        values.update(zip(step.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _recast(name: str, parameter: Any, cast: Callable[[Any], Any]) -> Any:
    """A parameter of an operation, such as the body of a loop, for operands that were `cast`."""
    if name in ("sharding", "out_sharding") and isinstance(parameter, NamedSharding):
        return NamedSharding(jax.sharding.get_abstract_mesh(), parameter.spec)
    if name == "branches":
        return tuple(_recast("", branch, cast) for branch in parameter)
    if not isinstance(parameter, Jaxpr | ClosedJaxpr):
        return parameter
    jaxpr, constants = opened(parameter)
    model = jax.typeof(cast(jnp.zeros(())))
    inputs: list[Any] = [variable.aval for variable in jaxpr.invars]
    types = [model.update(shape=x.shape, dtype=x.dtype, weak_type=x.weak_type) for x in inputs]
    again = jax.make_jaxpr(lambda *x: _replay(jaxpr, constants, x, cast))(*types)
    return again if isinstance(parameter, ClosedJaxpr) else again.jaxpr
