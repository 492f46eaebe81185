import dataclasses

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest

import jax_sgmc_data as jsd
from jax_sgmc_data.cli.formats.like_groups import propose_join
from jax_sgmc_data.sources.hdf5.handles import origins_of
from jax_sgmc_data.sources.hdf5.table import catalogs

X = np.ones((6, 2))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


def write(path, content):
    with h5py.File(path, "w") as file:
        file.update(content)
    return path


def proposal(path):
    (found,) = map(propose_join, catalogs(origins_of(path)))
    if found is None:
        return None
    arguments = dataclasses.asdict(found)
    del arguments["groups"], arguments["left_out"], arguments["in_doubt"]
    return arguments, found.left_out, len(jsd.from_hdf5(path, **arguments))


def test_molecules_are_recognised(path):
    content = {}
    for name, atoms in {"CH4": 5, "NH3": 4, "H2O": 3, "HCN": 3, "C2H6": 8}.items():
        shapes = {"z": (atoms, 1), "r": (1, atoms, 3), "e": (1, 1), "modes": (1, 3 * atoms - 6)}
        shapes |= {"bonds": (1, atoms, atoms), "charge": ()} | ({"odd": (1,)} if atoms < 8 else {})
        content |= {f"{name}/{key}": np.ones(shape) for key, shape in shapes.items()}
        content[f"{name}/smiles"] = name
    arguments, left_out, rows = proposal(write(path, content))
    assert arguments == {
        "join": "*",
        "fields": ["charge", "e", "modes", "r", "z"],
        "per_group": ["charge", "z"],
        "pad_to": {"modes": 18, "r": 8, "z": 8},
    }
    assert (sorted(left_out), rows) == (["bonds", "smiles"], 5)


def test_episodes_are_recognised_below_the_root(path):
    content = {"mask/train": [0], "data/notes/text": "words"}
    for i, steps in enumerate([4, 6, 5]):
        shapes = {"obs/state": (steps, 9), "action": (steps,), "value": (steps + 1,), "goal": (2,)}
        content |= {f"data/demo_{i}/{key}": np.ones(shape) for key, shape in shapes.items()}
    arguments, left_out, rows = proposal(write(path, content))
    assert arguments == {
        "join": "data/demo_*",
        "fields": ["action", "goal", "obs/state"],
        "per_group": ["goal"],
        "pad_to": None,
    }
    assert (left_out, rows) == ({"value": "has another number of rows than action"}, 15)


def test_splits_and_columns_are_not_like_groups(path):
    assert proposal(write(path, {f"{name}/x": X for name in ("train", "valid", "test")})) is None
    cells = pd.DataFrame({f"k{i}": pd.Categorical(["a", "b"]) for i in range(6)}, index=["u", "v"])
    anndata.AnnData(X[:2], cells).write_h5ad(path)
    assert proposal(path) is None
