import h5py
import numpy as np
import pytest
import scipy.sparse

from tests.support import assert_same

BOTH = pytest.mark.parametrize("line", ["inspect {}", "convert {} out.h5"])


def positions(atoms):
    """Two conformations of a molecule."""
    return np.arange(6.0 * atoms).reshape(2, atoms, 3) + atoms


def write_molecules(name, sizes):
    with h5py.File(name, "w") as file:
        file.attrs["level"] = "dft"
        for atoms in sizes:
            group = file.create_group(f"mol_{atoms}")
            group.update(positions=positions(atoms), numbers=np.arange(atoms), smiles="C")
            group["energy"], group.attrs["charge"] = [atoms, -atoms], atoms
            group["energy"].attrs.update(u="hartree", seconds=atoms)


def padded(atoms, size):
    return np.pad(positions(atoms), [(0, 0), (0, size - atoms), (0, 0)], "edge")


@BOTH
def test_molecules_are_set_end_to_end_with_masks(load, line):
    write_molecules("a.h5", [3, 10, 4])
    found = load(line.format("a.h5"))
    atoms = np.repeat([3, 4, 10], 2)
    assert found.decoded("group") == [f"mol_{n}" for n in atoms]
    assert_same(found.rows["positions"], np.concatenate([padded(n, 10) for n in (3, 4, 10)]))
    assert_same(found.rows["positions_mask"], np.arange(10) < atoms[:, None])
    assert_same(found.rows["numbers"], np.minimum(np.arange(10), atoms[:, None] - 1))
    assert found.rows["energy"].tolist() == [3, -3, 4, -4, 10, -10]
    assert "holds text" in found.left_out["smiles"]


@BOTH
def test_a_later_file_may_have_larger_molecules(load, line):
    write_molecules("a.h5", [3, 4])
    write_molecules("b.h5", [5, 7])
    found = load(line.format("a.h5 b.h5") + " --fields=positions")
    assert_same(found.rows["positions"], np.concatenate([padded(n, 7) for n in (3, 4, 5, 7)]))
    assert found.decoded("group")[-1] == "b.h5:mol_7"
    assert found.left_out["energy"] == "is not in --fields"


def test_attributes_are_kept_or_listed(load):
    write_molecules("a.h5", [3, 4])
    found = load("convert a.h5 out.h5")
    assert sorted(name for name in found.left_out if "@" in name) == ["*@charge", "/energy@seconds"]
    with h5py.File("out.h5") as file:
        assert (file.attrs["level"], file["energy"].attrs["u"]) == ("dft", "hartree")


@pytest.fixture
def episodes(write):
    datasets = {"mask/train": np.zeros(2), "data/demo_2/extra": np.zeros(2)}
    for number in (1, 2, 10):
        datasets[f"data/demo_{number}/obs/joints"] = np.full((number, 2), number)
        datasets[f"data/demo_{number}/reward"] = np.arange(number)
    write("a.h5", datasets, compression="gzip")


@BOTH
@pytest.mark.parametrize("flags", ["", "--group=data"])
def test_episodes_keep_their_steps_and_the_rest_is_listed(load, episodes, line, flags):
    found = load(f"{line.format('a.h5')} {flags}")
    assert found.rows["reward"].tolist() == [0, 0, 1, *range(10)]
    assert found.rows["obs/joints"][:, 0].tolist() == [1, 2, 2, *[10] * 10]
    assert found.rows["group"].tolist() == [0, 1, 1, *[2] * 10]
    assert sorted(found.left_out) == ["/mask/train", "extra"]


def test_one_group_can_still_be_chosen(cli, load, episodes):
    name = "data/demo_2/reward"
    assert_same(load(f"inspect a.h5 --fields={name}").rows, {name: np.arange(2)})
    assert sorted(load("inspect a.h5 --group=data/demo_10").rows) == ["obs/joints", "reward"]
    assert sorted(load("inspect a.h5 --fields=obs").rows) == ["group", "obs/joints"]
    assert "Did you mean 'reward'" in cli.error("inspect a.h5 --fields=rewards")


def test_groups_that_belong_side_by_side(load, write):
    cameras = {"cam1/image": np.zeros((4, 2)), "cam2/image": np.ones((4, 2))}
    write("a.h5", cameras)
    assert "--nojoin" in load("inspect a.h5 --join").notes
    assert_same(load("inspect a.h5").rows, cameras)
    write("b.h5", {**cameras, "x": np.ones((9, 9))})
    assert_same(load("inspect b.h5").rows, {"x": np.ones((9, 9))})


@pytest.mark.slow
def test_groups_are_timed(load, episodes):
    found = load("bench a.h5 --seconds=0.01")
    assert all(trial["rows_per_second"] for trial in found.report["trials"])


def write_sparse(group, name, dense, layout="csr"):
    matrix = getattr(scipy.sparse, f"{layout}_matrix")(dense)
    stored = group.create_group(name)
    stored.update(data=matrix.data, indices=matrix.indices, indptr=matrix.indptr)
    stored.attrs.update({"encoding-type": f"{layout}_matrix", "shape": matrix.shape})


@BOTH
def test_sparse_matrices_in_like_groups_are_fields(load, line):
    with h5py.File("a.h5", "w") as file:
        for rows in (2, 3):
            group = file.create_group(f"plate_{rows}")
            group["y"] = np.arange(rows)
            write_sparse(group, "counts", rows * np.eye(rows, 4))
            write_sparse(group, "by_columns", np.eye(rows, 4), "csc")
            write_sparse(group, "design", np.eye(1, 2))
    found = load(line.format("a.h5"))
    assert_same(found.rows["counts"], np.vstack([2 * np.eye(2, 4), 3 * np.eye(3, 4)]))
    assert found.rows["y"].tolist() == [0, 1, 0, 1, 2]
    assert "stored by columns" in found.left_out["by_columns"]
    assert found.left_out["design"] == "has another number of rows than counts"


def test_numbered_sparse_matrices_are_not_like_groups(load):
    with h5py.File("a.h5", "w") as file:
        for number in range(5):
            write_sparse(file, f"m{number}", (1 + number) * np.eye(3))
    assert_same(load("inspect a.h5").rows["m4"], 5 * np.eye(3))
