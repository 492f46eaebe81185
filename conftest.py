"""Settings for the tests and for the examples in docstrings and docs."""

import os
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sgmc_data as jsd

# The tests compile thousands of tiny programs and run each once.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
jax.config.update("jax_num_cpu_devices", 8)  # Programs that the tests start have one.
# A background job ignores Ctrl-C, and so would the programs that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

# These need the extra `integrations`, and fail without it.
INTEGRATIONS = ["tests/integrations"]
# These start processes, compile for meshes or run long chains: make test-slow.
SLOW = [
    "docs/estimators.md",
    "docs/numpyro.md",
    "docs/posterior.md",
    "docs/quick-start.md",
    "jax_sgmc_data/inference/exact",
    "jax_sgmc_data/inference/numpyro_models.py",
    "tests/cli/formats",
    "tests/cli/test_bench.py",
    "tests/compat/test_against_original.py",
    "tests/inference",
    "tests/loaders/devices",
    "tests/loaders/test_gather.py",
    "tests/loaders/test_driver.py",
    "tests/sources/hdf5/test_files.py",
    "tests/sources/test_remote.py",
    "tests/sources/test_xarray.py",
    "tests/streams/test_parallel.py",
    "tests/test_examples.py",
    "tests/test_forks.py",
    "tests/test_group_examples.py",
    "tests/test_numpyro.py",
    "tests/test_packs.py",
    "tests/test_recipes.py",
    "tests/test_studies.py",
    "tests/workers",
]
# These need a process and settings of their own: make test-accelerators.
collect_ignore = ["tests/accelerators"]


def pytest_addoption(parser):
    parser.addoption(
        "--integrations", action="store_true", help=f"run {' and '.join(INTEGRATIONS)} instead"
    )


def pytest_ignore_collect(collection_path, config):
    """Splits the tests in two. A file named on the command line runs either way."""
    heavy = [Path(__file__).parent / name for name in INTEGRATIONS]
    is_heavy = any(collection_path.is_relative_to(path) for path in heavy)
    if not collection_path.is_dir() and is_heavy != config.getoption("integrations"):
        return True
    return None


@pytest.hookimpl(tryfirst=True)  # Before -m chooses by the marks.
def pytest_collection_modifyitems(items):
    slow = [Path(__file__).parent / name for name in SLOW]
    for item in items:
        if any(item.path.is_relative_to(path) for path in slow):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _doctest_setting(request, doctest_namespace):
    """Runs each example in an empty folder. Those in docstrings may leave out the usual imports."""
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
        doctest_namespace.update(jax=jax, jnp=jnp, np=np, jsd=jsd)
