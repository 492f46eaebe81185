"""A Python function as its code and the values that it refers to, in any process.

No library does this for us. `pickle` and `joblib.hash` know a function by its name alone, and
`cloudpickle` and `dask.tokenize` do so for any that can be imported, and give the others their line
numbers. So this follows functions, classes and modules itself, and asks pickle's protocol for the
parts of all other objects.

The user's own code is followed through the names that it uses. Installed code is known by its name
and its package's version.

A class of this library can say what stands for it, with a method `__stands_for__`.
"""

import collections
import contextlib
import copyreg
import dis
import functools
import importlib
import importlib.util
import inspect
import itertools
import os
import random
import sys
import sysconfig
import threading
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.base.foreign import is_of
from jax_sgmc_data.base.likeness import Likeness, Sketch, digest_of, plain_array, sketch_of

_ATOMS = (type(None), type(...), bool, int, str, bytes, bytearray, range, np.dtype)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
# NumPy seeds a generator that is given no seed with 128 bits.
_LONGEST_SEED = 2**64
_MOST_OBJECTS, _MOST_VALUES = 2**14, 2**14
# Classes of Python's own that hold nothing but what the user put into them.
_PLAIN_HOLDERS = ("Namespace", "SimpleNamespace", "partial", "method")
_OUR_PACKAGE = __name__.partition(".")[0]


class UnknownError(TypeError):
    """A value has no description that would hold in another process. The message names its type."""


def fingerprint_of(value: Any, in_part: bool = False) -> str:
    """A digest that changes with any of the code or the values that `value` refers to.

    It also changes with the version of Python. If a part is out of sight, it raises `UnknownError`,
    unless a digest `in_part` will do.
    """
    walk = _Exact()
    try:
        walk.visit(value)
    except RecursionError:
        walk.unseen.append("objects that are nested too deeply")
    if walk.unseen and not in_part:
        raise UnknownError(walk.unseen[0])
    return digest_of(*walk.tokens, *walk.environment())


def outline_of_code(value: Any, bytecode: bool = False) -> Likeness:
    """The user's share of `value`, in terms that no upgrade of Python or of a library changes.

    That is the names, numbers and operators in the user's code, in no order, and the values that
    it refers to. It passes over whatever is out of sight. With its `bytecode`, it misses no edit,
    but changes with the version of Python.
    """
    survey = _Survey()
    survey.visit(value)
    walk = _Outline(survey.words, bytecode)
    walk.visit(value)
    return Likeness.of(walk.tokens, walk.sketches)


def generators_of(value: Any) -> list[Any]:
    """The random generators that `value` refers to."""
    survey = _Survey()
    survey.visit(value)
    return [x for x in survey.generators if not isinstance(x, random.SystemRandom)]  # No state.


class _Walk:
    """Visits all that a value refers to, in an order that is the same in every process."""

    def __init__(self) -> None:
        self.tokens: list[Any] = []
        self._seen: dict[int, tuple[int, Any]] = {}  # It keeps them alive, so no id comes twice.

    def visit(self, value: Any) -> None:
        if isinstance(value, _ATOMS) and _home(type(value)) in ("builtins", "numpy.dtypes"):
            self.note(value)
        elif isinstance(value, float | complex | np.number | np.bool_):
            self.array(np.asarray(value))
        elif id(value) in self._seen:
            self.again(self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value
            self.look_into(value)

    def note(self, token: Any) -> None:
        self.tokens.append(token)

    def again(self, number: int) -> None:
        """For an object that has been visited before."""

    def array(self, array: np.ndarray) -> None:
        """For an array of numbers."""

    def code(self, code: types.CodeType) -> None:
        """For the user's code, with all that is nested in it."""

    def installed(self, module: str, name: str, held: Iterable[Any] = ()) -> None:
        """For a function, class or object of a library, and the values that it holds."""
        self.each(held)

    def unknown(self, value: Any) -> None:
        """For an object that gives no account of itself."""

    def keys_of(self, entries: Mapping[Any, Any]) -> list[Any]:
        return list(entries)

    def each(self, values: Iterable[Any]) -> None:
        for value in values:
            self.visit(value)
        self.note("end")

    def look_into(self, value: Any) -> None:
        kind = type(value)
        if hasattr(kind, "__stands_for__"):
            self.visit(value.__stands_for__())
        elif kind in (list, tuple):
            self.note(kind.__name__)
            self.each(value)
        elif kind in (dict, types.MappingProxyType):
            self.each(part for key in self.keys_of(value) for part in (key, value[key]))
        elif kind in (set, frozenset):  # The order of their strings differs between processes.
            self.each(sorted(value, key=lambda x: x if type(x) is str else outline_of_code(x).bits))
        elif kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            self.array(value)
        elif isinstance(value, jax.Array):
            self.array(plain_array(value)) if _is_at_hand(value) else self.unknown(value)
        elif is_of(value, "torch", "Tensor"):  # Its pickle holds its address.
            self.visit(value.detach().cpu().double().numpy())
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self._class(value)
        elif _is_own_module(value):  # It is passed on, so any member may be used.
            self.visit({name: x for name, x in vars(value).items() if not name.startswith("_")})
        elif isinstance(value, types.ModuleType):
            self.installed(value.__name__, "")
        else:
            self._object(value)

    def _function(self, fn: types.FunctionType) -> None:
        cells = [_contents(cell) for cell in fn.__closure__ or ()]
        held = [*cells, fn.__defaults__, fn.__kwdefaults__]
        # `functools.wraps` gives a library's wrapper the name and the module of what it wraps.
        module = fn.__globals__.get("__name__") or ""
        if _is_installed(module):
            self.installed(module, fn.__code__.co_qualname, () if _is_public(fn) else held)
            return
        self.code(fn.__code__)
        steps = list(_instructions(fn.__code__))
        names = sorted({x.argval for x in steps if x.opcode in dis.hasname})
        used = sorted({x.argval for x in steps if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
        held += [fn.__globals__[name] for name in used if name in fn.__globals__]
        imports = {
            x.argval: _imported(fn, *steps[i - 2 : i + 1])
            for i, x in enumerate(steps)
            if x.opname == "IMPORT_NAME"
        }
        held += imports.values()
        known = fn.__globals__ | imports | dict(zip(fn.__code__.co_freevars, cells, strict=True))
        held += [[known[name]] for name in _passed_on(steps) if _is_own_module(known.get(name))]
        self.each(_members_in_use([*held, vars(fn)], names, set()))

    def _class(self, kind: type) -> None:
        if _is_installed(_home(kind)):
            self.installed(_home(kind), kind.__qualname__)
            return
        self.note(kind.__name__)
        self.each(kind.__bases__)
        for name, member in sorted(vars(kind).items()):
            # The rest is Python's bookkeeping, or what a decorator such as `dataclass` wrote.
            is_own = not name.startswith(("__", "_abc_")) or _is_written_by_hand(member)
            if is_own and not isinstance(member, types.MemberDescriptorType):
                self.each([name, member])

    def _object(self, value: Any) -> None:
        parts = _parts_of(value)
        if parts is None:
            self.unknown(value)
        elif _is_installed(_home(type(value))):
            self.installed(_home(type(value)), type(value).__qualname__, parts)
        else:
            self.each([type(value), *parts])


class _Exact(_Walk):
    def __init__(self) -> None:
        super().__init__()
        self.unseen: list[str] = []
        self._reads_environment = False

    def environment(self) -> list[str]:
        """If the code reads environment variables, the values of those that its strings name."""
        strings = [x for x in self.tokens if type(x) is str and self._reads_environment]
        variables = dict(os.environ)
        return [f"{name}={variables[name]}" for name in strings if name in variables]

    def again(self, number: int) -> None:
        self.note(("as", number))

    def array(self, array: np.ndarray) -> None:
        self.note(digest_of(array.dtype.descr, array.shape, array))

    def code(self, code: types.CodeType) -> None:
        # Not its name, its file or its line numbers.
        count = code.co_argcount + code.co_kwonlyargcount
        self.note((code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames[:count]))
        self._reads_environment |= not {"environ", "getenv"}.isdisjoint(code.co_names)
        for constant in code.co_consts:
            (self.code if isinstance(constant, types.CodeType) else self.visit)(constant)

    def installed(self, module: str, name: str, held: Iterable[Any] = ()) -> None:
        package = module.partition(".")[0]
        version = getattr(sys.modules.get(package), "__dict__", {}).get("__version__")
        self.note((module, name, None if package == _OUR_PACKAGE else str(version)))
        self.each(held)

    def unknown(self, value: Any) -> None:
        self.unseen.append(f"an object of type {_home(type(value))}.{type(value).__qualname__}")


class _Glance(_Walk):
    """A walk of bounded length, since a step may refer to all of a user's data."""

    _left = _MOST_OBJECTS

    def visit(self, value: Any) -> None:
        if self._left > 0:
            self._left -= 1
            try:
                super().visit(value)
            except RecursionError:
                self._left = 0

    def look_into(self, value: Any) -> None:
        # A step may ask a dataset or a loader for its length, wherever that keeps its rows.
        kind = type(value)
        if _home(kind).partition(".")[0] != _OUR_PACKAGE or hasattr(kind, "__stands_for__"):
            super().look_into(value)


class _Survey(_Glance):
    """Finds the random generators, and the names and strings in the user's code."""

    def __init__(self) -> None:
        super().__init__()
        self.generators: list[Any] = []
        self.words: set[str] = set()

    def code(self, code: types.CodeType) -> None:
        steps = (x for x in _instructions(code) if x.opcode in dis.hasname + dis.hasconst)
        self.words.update(x.argval for x in steps if isinstance(x.argval, str))

    def look_into(self, value: Any) -> None:
        if isinstance(value, _GENERATORS):
            self.generators.append(value)
        else:
            super().look_into(value)


class _Outline(_Glance):
    """Of what a library's objects hold, only floats, arrays and the user's own code count."""

    def __init__(self, words: set[str], bytecode: bool) -> None:
        super().__init__()
        self._bytecode = bytecode
        self.sketches: list[Sketch] = []
        self._words = words
        self._in_library = False

    def keys_of(self, entries: Mapping[Any, Any]) -> list[Any]:
        # The settings that a step reads from often hold its folder and its number of steps too.
        return sorted(self._words.intersection(entries)) or list(entries)

    def note(self, token: Any) -> None:
        if not self._in_library:
            super().note(token)

    def array(self, array: np.ndarray) -> None:
        if not (array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number)):
            return
        if array.size > _MOST_VALUES:
            array = array.flat[:: array.size // _MOST_VALUES]
        if array.dtype == np.float64:  # A Python float is often a float32 that JAX computed.
            with np.errstate(over="ignore"):
                array = array.astype(np.float32)
        self.sketches.append(sketch_of(array))
        self.tokens.append("array")

    def code(self, code: types.CodeType) -> None:
        found: collections.Counter[str] = collections.Counter()
        names = set()
        for step in _instructions(code):
            if step.opname in ("BINARY_OP", "UNARY_NEGATIVE") and step.argrepr != "[]":
                found[step.argrepr] += 1
            elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST"):
                found.update(repr(x) for x in _numbers_in(step.argval))
            elif step.opcode in dis.hasname + dis.hascompare:
                names.add(step.argval)
        self.tokens.append((sorted(found.items()), sorted(x for x in names if x[:2] != "__")))
        if self._bytecode:
            steps = _instructions(code)
            self.tokens.append(
                [(x.opcode, x.arg, x.argrepr * (type(x.argval) is str)) for x in steps]
            )

    def installed(self, module: str, name: str, held: Iterable[Any] = ()) -> None:
        before = self._in_library
        self._in_library = before or name not in _PLAIN_HOLDERS
        self.each(held)
        self._in_library = before

    def look_into(self, value: Any) -> None:
        before = self._in_library
        is_function = isinstance(value, types.FunctionType)
        module = value.__globals__.get("__name__", "") if is_function else _home(type(value))
        self._in_library = before and _is_installed(module)
        super().look_into(value)
        self._in_library = before


def _parts_of(value: Any) -> list[Any] | None:
    """What an object is made of, or None if it does not tell."""
    if isinstance(value, _LOCKS) or any(value is x for x in _global_generators()):
        return []
    if isinstance(value, np.random.Generator):
        # A simulator is the same however far its generator has come, and if it has no seed.
        seeds: Any = value.bit_generator.seed_seq
        entropy = getattr(seeds, "entropy", None)
        is_given = entropy is not None and not (type(entropy) is int and entropy >= _LONGEST_SEED)
        return [type(value.bit_generator), is_given and (entropy, seeds.spawn_key)]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, np.ufunc) and value.__name__.endswith("(vectorized)"):
        return None  # It is from `np.frompyfunc`, and hides its function.
    try:
        only_wraps = _is_installed(_home(type(value))) and not isinstance(value, functools.partial)
        if only_wraps and "__wrapped__" in getattr(value, "__dict__", ()):  # As `jax.jit` does.
            return [value.__wrapped__]
        reduce = copyreg.dispatch_table.get(type(value))
        parts = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:  # Any object may refuse, and in any way.
        return None
    if isinstance(parts, str):
        return [parts]
    return [*parts[:3], *(list(items or ()) for items in parts[3:5])]


def _global_generators() -> list[Any]:
    """Those behind `np.random.normal` and `random.random`, whose state says nothing of the code."""
    return [np.random.normal.__self__, random.random.__self__]  # type: ignore[attr-defined]


def _members_in_use(values: list[Any], names: list[str], seen: set[int]) -> Iterator[Any]:
    """`values`, with each of the user's modules replaced by its members that have these `names`."""
    for value in values:
        if not _is_own_module(value):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            members = [vars(value)[name] for name in names if name in vars(value)]
            yield from _members_in_use(members, names, seen)


def _passed_on(steps: list[dis.Instruction]) -> list[str]:
    """The variables that are used in some other way than to get an attribute."""
    attribute = ("LOAD_ATTR", "LOAD_METHOD")
    loads = (x for x, then in itertools.pairwise(steps) if then.opname not in attribute)
    found = (x.argval for x in loads if x.opname.startswith("LOAD_") and x.opname not in attribute)
    return sorted({name for name in found if isinstance(name, str)})


def _imported(
    fn: types.FunctionType, level: dis.Instruction, members: dis.Instruction, name: dis.Instruction
) -> types.ModuleType | None:
    """The module that an `import` inside `fn` means, given its three instructions.

    It need not have run yet. Only a module of the user's is imported now.
    """
    with contextlib.suppress(ImportError, ValueError):
        relative = "." * level.argval + name.argval
        full = importlib.util.resolve_name(relative, fn.__globals__.get("__package__"))
        top = importlib.util.find_spec(full.partition(".")[0])
        folders = top and top.submodule_search_locations
        if top and not _is_installed_file(top.origin or next(iter(folders or ()), None)):
            return importlib.__import__(full, fromlist=members.argval or ["__name__"])
    return None


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Those of `code`, and of the functions and comprehensions in it."""
    yield from (x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _numbers_in(constant: Any) -> list[Any]:
    if isinstance(constant, slice):
        constant = constant.start, constant.stop, constant.step
    if isinstance(constant, tuple | frozenset):
        return [number for part in constant for number in _numbers_in(part)]
    return [constant] if isinstance(constant, int | float | complex) else []


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def _is_at_hand(array: jax.Array) -> bool:
    if isinstance(array, jax.core.Tracer) or array.is_deleted():
        return False
    return array.is_fully_addressable or array.is_fully_replicated


def _is_written_by_hand(member: Any) -> bool:
    """Whether it is a method from the body of its class."""
    member = inspect.unwrap(member) if callable(member) else member
    code = getattr(member, "__code__", None)
    if code is None or "__create_fn__" in code.co_qualname or "." not in code.co_qualname:
        return False
    return not _is_installed(member.__globals__.get("__name__"))


def _home(kind: type) -> str:
    """The module of a class. Those that Cython shares between packages have none."""
    module = kind.__module__
    return module if isinstance(module, str) and not module.startswith("_cython_") else "builtins"


def _is_public(fn: types.FunctionType) -> bool:
    """Whether a library has this very function by its name, and did not make it for the user."""
    found = sys.modules.get(fn.__module__)
    for name in fn.__qualname__.split("."):
        found = getattr(found, name, None)
    return _is_installed(fn.__module__) and getattr(found, "__func__", found) is fn


def _is_own_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and not _is_installed(value.__name__)


def _is_installed(module: str | None) -> bool:
    """Whether a module is part of Python or of a library, and so is not edited between runs."""
    package = (module or "").partition(".")[0]
    if package == _OUR_PACKAGE or package in sys.builtin_module_names:
        return True
    found = getattr(sys.modules.get(module or "") or sys.modules.get(package), "__dict__", {})
    path = found.get("__file__") or next(iter(found.get("__path__", ())), None)
    return package != "__main__" and _is_installed_file(path)


@functools.cache
def _is_installed_file(path: str | None) -> bool:
    if path is None or path in ("built-in", "frozen"):
        return path is not None
    in_library = os.path.realpath(path).startswith(os.path.realpath(sysconfig.get_path("stdlib")))
    return in_library or not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))
