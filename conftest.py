"""Settings for the tests and for the examples in docstrings and docs."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sgmc_data as jsd

# The tests compile thousands of tiny programs and run each once.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


@pytest.fixture(autouse=True)
def _doctest_setting(request, doctest_namespace):
    """Runs each example in an empty folder. Those in docstrings may leave out the usual imports."""
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
        doctest_namespace.update(jax=jax, jnp=jnp, np=np, jsd=jsd)
