"""What importing the package does, and how its parts depend on each other."""

import ast
import graphlib
import importlib.util
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import jax_sgmc_data as jsd
from jax_sgmc_data.base import extras

PACKAGE = Path(jsd.__file__).parent
EXTRAS = {
    *("anndata", "blackjax", "datasets", "hdf5plugin", "hdf5storage", "jax_sgmc", "matplotlib"),
    *("netCDF4", "numpyro", "optax", "orbax", "pandas", "pytest", "scipy", "sklearn", "tables"),
    *("arviz", "numcodecs", "PIL", "polars", "pyarrow", "tensorflow", "tensorstore", "torch"),
    *("duckdb", "fsspec", "xarray", "zarr"),
}

# Prints what the statement in its argument changes, beyond what importing JAX does.
PROBE = """
import json, os, sys, threading
import jax
from jax._src.xla_bridge import backends_are_initialized

def snapshot():
    return {
        "backend": {"started"} if backends_are_initialized() else set(),
        "threads": {thread.name for thread in threading.enumerate()},
        "settings": {f"{name}={value}" for name, value in jax.config.values.items()},
        "environment": {f"{name}={value}" for name, value in os.environ.items()},
        "modules": {name.partition(".")[0] for name in sys.modules},
    }

before, known = snapshot(), set(jax.config.values)
exec(sys.argv[1])
changes = {kind: sorted(now - before[kind]) for kind, now in snapshot().items()}
# A module of JAX may define a setting when it is imported, which changes none.
changes["settings"] = [text for text in changes["settings"] if text.partition("=")[0] in known]
print(json.dumps(changes))
"""


def side_effects(statement):
    # This process has imported the package already, so its variables would hide a change.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_"))}
    command = [sys.executable, "-c", PROBE, statement]
    done = subprocess.run(
        command, cwd=PACKAGE.parent, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    changes = json.loads(done.stdout)
    changes["modules"] = sorted(EXTRAS.intersection(changes["modules"]))
    return {kind: found for kind, found in changes.items() if found}


def modules():
    """The dotted name and path of each module of the package."""
    for path in sorted(PACKAGE.rglob("*.py")):
        yield ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts), path


def test_importing_starts_nothing_changes_nothing_and_needs_no_extra():
    names = [name.removesuffix(".__init__") for name, _ in modules() if "__main__" not in name]
    assert side_effects(f"import {', '.join(names)}") == {}


def test_each_kind_of_side_effect_would_be_seen():
    statement = (
        "import pytest; jax.devices(); jax.config.update('jax_debug_nans', True); "
        "os.environ['XLA_FLAGS'] = ''; "
        "threading.Thread(target=threading.Event().wait, name='idle', daemon=True).start()"
    )
    found = side_effects(statement)
    assert found["backend"] == ["started"]
    assert "idle" in found["threads"]
    assert "jax_debug_nans=True" in found["settings"]
    assert "XLA_FLAGS=" in found["environment"]
    assert "pytest" in found["modules"]


# Each part may import only from those before it.
PARTS = [
    "base",
    "workers",
    "orders",
    "sources",
    "transforms",
    "bridge",
    "loaders",
    "inference",
    "the files at the top",
    "streams",
    "compat",
    "cli",
]


def imports(module, source):
    """The package's modules that a module imports: at any depth of its code, and for types too."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(relative, module.rpartition(".")[0])
            names += [f"{base}.{alias.name}" for alias in node.names]
    known = dict(modules())
    candidates = ([name, f"{name}.__init__", *parents(name)] for name in names)
    return {found for each in candidates if (found := next(filter(known.get, each), None))}


def parents(name):
    parent = name.rpartition(".")[0]
    return [parent, f"{parent}.__init__"]


def rank(module):
    part = module.split(".")[1]
    if part in ("__init__", "__main__"):
        return PARTS.index("compat" if part == "__init__" else "cli")
    return PARTS.index(part if part in PARTS else "the files at the top")


def backward_imports(module, source):
    return {name.split(".")[1] for name in imports(module, source) if rank(name) > rank(module)}


def cycle(sources):
    """Modules that import each other in a ring, if there are any."""
    graph = {module: imports(module, source) for module, source in sources.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return None


def sources():
    return {name: path.read_text("utf-8") for name, path in modules()}


def test_imports_point_one_way():
    found = {name: backward_imports(name, source) for name, source in sources().items()}
    assert "jax_sgmc_data.loaders.host" in found
    assert {name: parts for name, parts in found.items() if parts} == {}


@pytest.mark.parametrize(
    ("module", "source", "part"),
    [
        ("orders.uniform", "from jax_sgmc_data.sources.npy import npy_table", "sources"),
        ("sources.npy", "def read():\n    from ..loaders import host", "loaders"),
        ("sources.__init__", "from .. import transforms", "transforms"),
        ("bridge.refill", "from jax_sgmc_data.loaders.state import State", "loaders"),
        ("loaders.host", "import jax_sgmc_data.dataset", "dataset"),
        ("loaders.host", "import jax_sgmc_data as jsd", "__init__"),
        ("workers.pool", "from jax_sgmc_data.sources.files import File", "sources"),
        ("base.padding", "from jax_sgmc_data.streams import collate", "streams"),
        ("transforms.host_maps", "from jax_sgmc_data.streams.parallel import Parallel", "streams"),
        ("dataset", "from jax_sgmc_data import streams", "streams"),
        ("dataset", "from jax_sgmc_data import compat", "compat"),
        ("__init__", "from jax_sgmc_data.cli import main", "cli"),
    ],
)
def test_an_import_against_the_direction_would_be_seen(module, source, part):
    assert backward_imports(f"jax_sgmc_data.{module}", source) == {part}


def test_no_files_import_each_other():
    assert cycle(sources()) is None


def test_a_cycle_that_is_only_for_types_would_be_seen():
    changed, state = sources(), "jax_sgmc_data.loaders.state"
    changed[state] += "if TYPE_CHECKING:\n    from jax_sgmc_data.loaders.plan import Plan\n"
    assert cycle(changed) == {state, "jax_sgmc_data.loaders.plan"}


def test_every_public_name_exists_and_is_documented():
    for module in (jsd, jsd.streams):
        assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []


def test_a_package_that_is_too_old_is_named(monkeypatch):
    import pyarrow

    monkeypatch.setattr(pyarrow, "__version__", "9.0.0")
    with pytest.raises(ImportError, match=r"needs pyarrow 21.0 or later, but found 9\.0\.0"):
        jsd.from_table(pyarrow.table({"x": [1]}))


def test_the_oldest_versions_are_the_bounds_of_the_extras():
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]
    requirements = " ".join(map(" ".join, project["optional-dependencies"].values()))
    bounds = dict(re.findall(r"(\w+)(?:\[\w+\])?>=([\d.]+)", requirements))
    assert bounds == extras.OLDEST
