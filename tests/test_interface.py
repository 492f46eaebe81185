"""Pins the public names and signatures, which programs rely on from release to release.

After an addition, run `python -m tests.test_interface` to rewrite the fixture. Its diff may only
add lines, or add optional arguments to the end of one.
"""

import inspect
import pathlib

import numpy as np

import jax_sgmc_data as jsd
from jax_sgmc_data import cli, compat
from jax_sgmc_data.compat import core, hdf5_loader, numpy_loader, tensorflow_loader
from jax_sgmc_data.orders.keys import Key

FIXTURE = pathlib.Path(__file__).parent / "fixtures" / "interface.txt"
MODULES = [jsd, jsd.augment, jsd.estimators, jsd.numpyro, jsd.streams, compat, core]
PROTOCOLS = ("__call__", "__enter__", "__iter__", "__len__")
# Public inside the package, but not offered to users: the manual's reference leaves it out.
INTERNAL = ("schedule_for",)


def signature(fn):
    parameters = inspect.signature(fn).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return str(inspect.Signature(bare))


def ours(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("jax_sgmc_data")]


def class_lines(name, cls, constructed=True):
    if hasattr(cls, "_fields") and cls is not Key:
        yield f"{name}({', '.join(cls._fields)})"
    elif constructed and any(vars(base).get("__init__") is cls.__init__ for base in ours(cls)):
        yield name + ("" if getattr(cls, "_is_protocol", False) else signature(cls.__init__))
    else:
        yield name
    members = {member for base in ours(cls) for member in vars(base)}
    for member in sorted(members - set(getattr(cls, "_fields", ()))):
        if (not member.startswith("_") and member not in INTERNAL) or member in PROTOCOLS:
            value = getattr(cls, member)
            yield f"{name}.{member}{signature(value) if inspect.isroutine(value) else ''}"


def lines():
    named = [(module, name) for module in MODULES for name in module.__all__]
    named += [(numpy_loader, "NumpyDataLoader"), (numpy_loader, "DeviceNumpyDataLoader")]
    named += [(hdf5_loader, "HDF5Loader"), (tensorflow_loader, "TensorflowDataLoader")]
    named.append((cli, "main"))
    seen = {}
    for module, name in named:
        value, name = (
            getattr(module, name),
            f"{module.__name__}.{name}".removeprefix("jax_sgmc_data."),
        )
        if seen.setdefault(id(value), name) != name:
            yield f"{name} = {seen[id(value)]}"
        elif inspect.isclass(value):
            yield from class_lines(name, value, constructed=value is not jsd.Run)
        else:
            yield name + (signature(value) if callable(value) else "")
    loader = jsd.DeviceLoader(np.arange(2), 1)
    handed_out = {
        "<iterate>": type(loader.iterate(0)),
        "<stats>": type(loader.stats()),
        "<key>": Key,
    }
    for name, cls in handed_out.items():
        yield from class_lines(name, cls, constructed=False)


def test_public_names_and_signatures_are_those_released():
    assert list(lines()) == FIXTURE.read_text("utf-8").splitlines()


if __name__ == "__main__":
    FIXTURE.write_text("\n".join(lines()) + "\n", "utf-8")
