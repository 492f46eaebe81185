"""Reads from a compiled program's text what it does on every step of a loop."""

import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?:.+\n)*?)\}$", re.MULTILINE)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%\S+ = (\(.*?\)|\S+) ([\w-]+)\((.*)$", re.MULTILINE)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+\d\w*)\[([\d,]*)\]")
# These name memory that is there already, or leave the writing to the computations that they call.
_WRITE_NOTHING = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"),
    *("while", "conditional", "call", "add-dependency"),
}
_CONTROL_FLOW = {"while", "conditional", "call"}


class Instruction(NamedTuple):
    opcode: str
    result: str
    rest: str

    @property
    def values(self):
        """How many values its largest result has."""
        shapes = _ARRAY.findall(self.result)
        return max((math.prod(map(int, re.findall(r"\d+", x))) for x in shapes), default=0)

    @property
    def calls_host(self):
        return bool(re.search(r'_python_\w+_callback"|is_host_transfer=true', self.rest))


class Program:
    """A compiled program, and the bytes of its `temporaries`."""

    def __init__(self, text, temporaries):
        self.text = text
        self.temporaries = temporaries
        self._computations = {}
        for is_entry, name, body in _COMPUTATION.findall(text):
            found = _INSTRUCTION.findall(body)
            self._computations[name] = [Instruction(op, shape, rest) for shape, op, rest in found]
            if is_entry:
                self._entry = name

    @property
    def calls_host(self):
        return any(x.calls_host for x in self._all_in(self._entry))

    def each_step(self):
        """The instructions that a step runs unless it refills.

        The step is the innermost loop around the program's `tanh`, or without one, all of it.
        """
        return list(self._without_refills(self._step_in(self._entry) or self._entry))

    def writes_each_step(self, values):
        """The instructions of a step that write at least this many values: its large copies."""
        writes = (x for x in self.each_step() if x.opcode not in _WRITE_NOTHING)
        return [f"{x.opcode} {x.result}" for x in writes if x.values >= values]

    def _called_by(self, instruction):
        return [x for x in re.findall(r"%([\w.-]+)", instruction.rest) if x in self._computations]

    def _all_in(self, name):
        for instruction in self._computations[name]:
            yield instruction
            for called in self._called_by(instruction):
                yield from self._all_in(called)

    def _step_in(self, name):
        assert any(x.opcode == "tanh" for x in self._all_in(name)), "the step needs a tanh"
        for instruction in self._computations[name]:
            for called in self._called_by(instruction):
                if any(x.opcode == "tanh" for x in self._all_in(called)):
                    inner = self._step_in(called)
                    if inner or instruction.opcode == "while":
                        return inner or called
        return None

    def _without_refills(self, name):
        for instruction in self._computations[name]:
            yield instruction
            if instruction.opcode in _CONTROL_FLOW:
                for called in self._called_by(instruction):
                    refills = any(x.calls_host for x in self._all_in(called))
                    if instruction.opcode == "call" or not refills:
                        yield from self._without_refills(called)
