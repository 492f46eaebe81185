"""jax-sgmc 0.1.5, whose behaviour is the specification, beside this library's layer."""

import importlib
import types

import jax
import jax.experimental
import pytest


def _names(package):
    modules = [importlib.import_module(f"{package}{end}") for end in ("", ".numpy_loader")]
    return types.SimpleNamespace(**{**vars(modules[0]), **vars(modules[1])})


@pytest.fixture(scope="session")
def ours():
    return _names("jax_sgmc_data.compat")


@pytest.fixture(scope="session")
def original():
    pytest.importorskip("jax_sgmc", reason="jax-sgmc, from the test extra, is not installed")
    return _names("jax_sgmc.data")


@pytest.fixture
def original_hdf5(original, monkeypatch):
    """Its `HDF5Collector` and `HDF5Loader`, given back the names that JAX has removed."""
    monkeypatch.setattr(jax.experimental, "host_callback", None, raising=False)
    for name in ("map", "structure", "unflatten"):
        monkeypatch.setitem(vars(jax), f"tree_{name}", getattr(jax.tree, name))
    return types.SimpleNamespace(
        HDF5Collector=importlib.import_module("jax_sgmc.io").HDF5Collector,
        HDF5Loader=importlib.import_module("jax_sgmc.data.hdf5_loader").HDF5Loader,
    )
