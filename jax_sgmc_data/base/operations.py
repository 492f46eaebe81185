"""What a traced function computes, in terms that hold in any process and on any devices.

A `Trace` tells whether two functions can share a compiled program, so every detail counts. Here
only the result does. Calls are written out, and whatever no output depends on is left out, as are
operations that only move or label values. What remains is a list of operations, and the numbers
and arrays that enter them.
"""

import dataclasses
import enum
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.base.likeness import Likeness, Sketch, plain_array, sketch_of
from jax_sgmc_data.base.references import outline_of_code
from jax_sgmc_data.base.traces import holds_tracer, opened

_CALLS = (
    "jit",
    "pjit",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "remat2",
    "checkpoint",
)
_MOVES = (
    *("copy", "copy_p", "device_put", "name", "optimization_barrier", "pvary", "reshard"),
    *("sharding_constraint", "stop_gradient"),
)
_INCIDENTAL = "jax_sgmc_data_incidental"


class Computation(NamedTuple):
    """A JAX function, as a run's folder knows it.

    Each version of JAX writes out the same function in other operations. So after an upgrade, the
    user's own code and the values that it refers to have to stand in for them.
    """

    operations: Likeness
    code: Likeness
    versions: str = f"jax {jax.__version__} and Python {sys.version_info[0]}.{sys.version_info[1]}"

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        operations, code, version = stored
        return cls(Likeness.from_json(operations), Likeness.from_json(code), version)

    def difference(self, earlier: "Computation") -> str | None:
        """How this differs from an `earlier` one, in words, if it does."""
        if self.operations.is_like(earlier.operations):
            return None
        now, then, parts = self.operations, earlier.operations, "its operations have changed"
        if self.versions != earlier.versions:
            now, then = self.code, earlier.code
            parts = f"its code or what that refers to has changed since {earlier.versions}"
        if now.form != then.form:
            return parts
        if unlike := now.first_unlike(then):
            new, old = (sketch.name for sketch in unlike)
            return f"{new} in it has other values" if new == old else f"it used {old}, not {new}"
        return None


def incidental(values: PyTree) -> PyTree:
    """`values`, marked as no part of what a function is: they follow from the rest, or vary."""
    return checkpoint_name(values, _INCIDENTAL)


def operations_of(closed: ClosedJaxpr, callbacks: bool = True) -> Likeness:
    """The likeness of a traced function and, unless that is not wanted, of the Python it calls."""
    listing = _Listing(callbacks)
    listing.add_function(closed)
    return Likeness.of(listing.lines, listing.sketches)


def inputs_in_use(closed: ClosedJaxpr, outputs: Sequence[int]) -> set[int]:
    """The numbers of the inputs on which some `outputs` depend."""
    origins = origins_of(closed)
    return {number for output in outputs for number in origins[output].inputs}


@dataclasses.dataclass(frozen=True)
class Origin:
    """The numbers of the inputs that an output depends on, and whether it just is one of them."""

    inputs: tuple[int, ...]
    is_same: bool


def origins_of(closed: ClosedJaxpr) -> list[Origin]:
    """The origin of each output. An input of another type counts as the same."""
    origins = []
    for result in _written_out(closed, _inputs(closed)):
        seen, waiting = set(), [result]
        while waiting:
            if isinstance(value := waiting.pop(), _Result) and value.operation not in seen:
                seen.add(value.operation)
                waiting += value.operation.operands
        inputs = tuple(sorted(x.settings for x in seen if x.name == "input"))
        while isinstance(result, _Result) and result.operation.name in (
            "convert_element_type",
            "copy",
        ):
            (result,) = result.operation.operands
        origins.append(
            Origin(inputs, isinstance(result, _Result) and result.operation.name == "input")
        )
    return origins


class _Constant(NamedTuple):
    value: Any
    dtype: Any


class _Operation:
    """A node of the graph. It compares by identity."""

    def __init__(self, name: str, settings: Any, operands: Sequence["_Value"] = ()) -> None:
        self.name, self.settings, self.operands = name, settings, operands


class _Result(NamedTuple):
    operation: _Operation
    number: int = 0


_Value = _Constant | _Result


def _inputs(function: Any) -> list[_Value]:
    return [_Result(_Operation("input", n)) for n in range(len(opened(function)[0].invars))]


def _written_out(function: Any, inputs: Sequence[_Value], refs: bool = False) -> list[_Value]:
    """The outputs of a jaxpr as a graph without calls, and perhaps what it leaves in its `refs`."""
    jaxpr: Any
    jaxpr, constants = opened(function)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, constant in zip(jaxpr.constvars, constants, strict=True):
        values[variable] = _Constant(constant, variable.aval.dtype)

    def read(atom: Any) -> _Value:
        is_literal = isinstance(atom, Literal)
        return _Constant(atom.val, atom.aval.dtype) if is_literal else values[atom]

    for step in jaxpr.eqns:
        operands = list(map(read, step.invars))
        if written := _refs_among(step.invars):  # Each use of a mutable array may change it.
            operation = _Operation(step.primitive.name, step.params, operands)
            values |= {x: _Result(operation, n) for n, x in enumerate([*step.outvars, *written])}
        else:
            values.update(zip(step.outvars, _results(step, operands), strict=True))
    return list(map(read, [*jaxpr.outvars, *(_refs_among(jaxpr.invars) if refs else ())]))


def _refs_among(variables: Sequence[Any]) -> list[Any]:
    return [x for x in variables if isinstance(x.aval, jax.ref.AbstractRef)]


def _results(step: Any, operands: list[_Value]) -> list[_Value]:
    name, settings = step.primitive.name, step.params
    if name == "name" and settings["name"] == _INCIDENTAL:
        return [_Result(_Operation("incidental", None))]
    if name in _CALLS:
        return _written_out(settings.get("jaxpr") or settings["call_jaxpr"], operands)
    if name == "convert_element_type":
        (operand,), dtype = operands, settings["new_dtype"]
        if isinstance(operand, _Constant) and not holds_tracer(
            operand
        ):  # So that 2, 2.0 and jnp.float32(2) are the same.
            value = np.asarray(operand.value, operand.dtype)
            return [_Constant(value.astype(dtype), dtype)]
        settings = {"new_dtype": dtype}
    is_cast_to_itself = name == "convert_element_type" and step.invars[0].aval.dtype == dtype
    if name in _MOVES or is_cast_to_itself:
        return operands
    operation = _Operation(name, settings, operands)
    return [_Result(operation, number) for number in range(len(step.outvars))]


class _Listing:
    """Numbers the operations of a graph in the order in which its outputs need them."""

    def __init__(self, callbacks: bool) -> None:
        self._callbacks = callbacks
        self.lines: list[Any] = []
        self.sketches: list[Sketch] = []
        self._numbers: dict[_Operation, int] = {}
        self._arrays: dict[int, tuple[Any, Sketch]] = {}

    def add_function(self, function: Any) -> None:
        results = _written_out(function, _inputs(function), refs=True)
        self.lines.append(("outputs", [self.add(result) for result in results]))

    def add(self, value: _Value) -> Any:
        """Lists what `value` needs, and returns how later lines refer to it."""
        # Without recursion, since an unrolled loop can be thousands of operations deep.
        waiting = [value.operation] if isinstance(value, _Result) else []
        while waiting:
            operation = waiting[-1]
            needed = (x.operation for x in operation.operands if isinstance(x, _Result))
            if unlisted := [x for x in needed if x not in self._numbers]:
                waiting += reversed(unlisted)
            elif waiting.pop() not in self._numbers:
                operands = list(map(self._reference, operation.operands))
                self.lines.append((operation.name, self._setting(operation.settings), operands))
                self._numbers[operation] = len(self.lines)
        return self._reference(value)

    def _reference(self, value: _Value) -> Any:
        if isinstance(value, _Result):
            return self._numbers[value.operation], value.number
        if isinstance(value.value, jax.core.Tracer):
            return "traced"
        if id(value.value) not in self._arrays or not np.ndim(value.value):
            is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
            array = plain_array(value.value) if is_key else np.asarray(value.value, value.dtype)
            self._arrays[id(value.value)] = value.value, sketch_of(array)
        self.sketches.append(self._arrays[id(value.value)][1])
        return "constant"

    def _setting(self, value: Any) -> Any:
        """A parameter of an operation. Those that say where or how it runs are None."""
        if isinstance(value, Jaxpr | ClosedJaxpr):
            self.add_function(value)
            return "function"
        if isinstance(value, dict):
            described = ((name, self._setting(x)) for name, x in sorted(value.items()))
            return [(name, x) for name, x in described if x not in (None, [])]
        if isinstance(value, tuple | list):
            return [x for x in map(self._setting, value) if x is not None]
        if isinstance(value, enum.Enum):
            return value.name
        if isinstance(value, np.dtype | np.generic | int | float | str):
            return str(value)
        is_python = type(value).__module__.endswith("callback") or hasattr(value, "__code__")
        if is_python and self._callbacks:
            outline = outline_of_code(value, bytecode=True)
            self.sketches += outline.sketches
            return outline.form
        return None
