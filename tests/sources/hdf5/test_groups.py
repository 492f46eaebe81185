"""The groups of a file, joined end to end."""

import io
import os
import pickle

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jax_sgmc_data as jsd
from jax_sgmc_data.sources.hdf5 import groups
from tests.sources.contract import SourceContract, X, Y
from tests.support import assert_same

LENGTHS = [7, 1, 0, 20, 2, 5, 5, 3, 4, 6, 7]
OWNERS = np.repeat(np.arange(11, dtype=np.int32), LENGTHS)
WIDTHS = 1 + np.arange(11) % 3
LAYOUTS = [{}, {"compression": "gzip"}, {"chunks": True}, {"compression": "lzf"}]


def write_episodes(path, numbers=range(11), layouts=LAYOUTS):
    with h5py.File(path, "w") as file:
        for i in numbers:
            options = layouts[i % len(layouts)] if LENGTHS[i] else {}
            file.create_dataset(f"ep{i}/x", data=X[i == OWNERS, : WIDTHS[i]], **options)
            file.create_dataset(f"ep{i}/y", data=Y[i == OWNERS], **options)
            file[f"ep{i}/seed"] = np.int16(10 * i)
    return path


def write(path, content):
    with h5py.File(path, "w") as file:
        file.update(content)
    return path


def everything(data):
    return data.read(np.arange(len(data)))


EPISODES = {
    "x": np.array(
        [np.pad(x[:n], (0, 4 - n), "edge") for x, n in zip(X, WIDTHS[OWNERS], strict=True)]
    ),
    "x_mask": np.arange(4) < WIDTHS[OWNERS, None],
    "y": Y,
    "seed": (10 * OWNERS).astype(np.int16),
    "group": OWNERS,
}
OPTIONS = {"join": "ep*", "per_group": ["seed"], "pad_to": 4}


class TestJoinedGroups(SourceContract):
    expected = EPISODES

    def make(self, folder):
        write_episodes(folder / "1.h5", range(4))
        write_episodes(folder / "2.h5", range(4, 11))
        return jsd.from_hdf5(folder / "*.h5", **OPTIONS)


@pytest.mark.parametrize("way", ["system calls", "large", "writable", "bytes"])
def test_every_way_of_reading_gives_the_same_rows(path, monkeypatch, way):
    write_episodes(path)
    if way == "large":
        monkeypatch.setattr(groups, "_LARGE_BYTES", 20)
    target = io.BytesIO(path.read_bytes()) if way == "bytes" else path
    with h5py.File(target, "r+" if way == "writable" else "r") as file:
        data = jsd.from_hdf5(file, memory_map=way != "system calls", **OPTIONS)
        assert_same(everything(data), EPISODES)
    assert data.categories == {"group": [f"ep{i}" for i in range(11)]}


def test_the_group_field_serves_the_grouped_views(path):
    episodes = jsd.from_hdf5(write_episodes(path), ["y"], join="ep*").group_by("group")
    found = everything(episodes)
    assert found.mask.sum(axis=1).tolist() == [n for n in LENGTHS if n]
    assert_same(found.rows["y"][found.mask], Y)


def test_a_list_keeps_its_order_and_fields_shape_the_batch(path):
    write(
        path,
        {f"all/{name}/obs/x": [n, n] for n, name in enumerate(["a[0]", "b", "c"])} | {"all/z": [9]},
    )
    assert everything(jsd.from_hdf5(path, "obs/x", join=["all/c", "/all/a[0]"])).tolist() == [
        2,
        2,
        0,
        0,
    ]
    for options in (
        {"join": "*/*"},
        {"join": "*", "group": "all"},
        {"join": {"all/c", "all/[ab]*"}},
    ):
        found = jsd.from_hdf5(path, {"in": ("obs", jsd.matrix("obs/x"))}, **options).read([5, 0])
        assert_same(
            found,
            {"in": ({"x": np.array([2, 0])}, np.array([[2], [0]])), "group": np.array([2, 0])},
        )


def test_groups_that_are_one_row_each_and_fields_that_per_group_adds(path):
    write(path, {"a/z": [1, 8], "a/e": 0, "a/t": [0.0] * 3, "b/z": [6], "b/e": 0.5, "b/t": [0.0]})
    found = everything(jsd.from_hdf5(path, ["e"], join="*", per_group=["z", "e"], pad_to={"z": 3}))
    assert {name: x.tolist() for name, x in found.items()} == {
        "e": [0, 0.5],
        "z": [[1, 8, 8], [6, 6, 6]],
        "z_mask": [[True, True, False], [True, False, False]],
        "group": [0, 1],
    }


def test_another_axis_compounds_byte_orders_and_links(path, tmp_path):
    records = np.array([[(1, b"a"), (2, b"b")]], [("n", ">i2"), ("s", "S1")])
    write(tmp_path / "far.h5", {"g/x": X[4:6].T, "g/r": records})
    content = {"g0/x": X[:2].T.astype(">f4"), "g0/r": records, "g1/x": X[2:4].T, "g1/r": records}
    write(path, content | {"g2": h5py.ExternalLink("far.h5", "g")})
    found = everything(jsd.from_hdf5(path, ("x", "r/n"), axis=-1, join="g*"))
    assert_same(found, (X[:6], np.array([[1], [2]] * 3)))
    data = jsd.from_hdf5(path, ("x", "r/n"), join="g*", per_group=["x", "r"])
    assert_same(everything(data), (X[:6].reshape(3, 2, 3).mT, np.array([[[1, 2]]] * 3)))
    os.remove(tmp_path / "far.h5")
    with pytest.raises(OSError, match=r"far\.h5 was deleted"):
        data.read([2])
    with pytest.raises(ValueError, match=r"data\.h5:/g2 is missing, or a broken link"):
        jsd.from_hdf5(path, "x", axis=-1, join="g*")


def test_groups_agree_in_meaning_as_files_do(path):
    frame = pd.DataFrame(X[:2], columns=list("abc"))
    frame.to_hdf(path, key="day1")
    frame[list("bca")].to_hdf(path, key="day2")
    assert_same(everything(jsd.from_hdf5(path, "block0_values", join="day*")), X[[0, 1, 0, 1]])
    with h5py.File(path, "w") as file:
        for name, kinds in (("a", ["T", "B"]), ("b", ["NK", "T"])):
            cells = pd.DataFrame({"kind": pd.Categorical(kinds)}, index=["u", "v"])
            anndata.io.write_elem(
                file, name, anndata.AnnData(scipy.sparse.csr_matrix(X[:2]), cells)
            )
    found = everything(jsd.from_hdf5(path, ("X", "obs/kind"), join="*"))
    assert_same(found, (X[[0, 1, 0, 1]], np.array([2, 0, 1, 2])))
    with h5py.File(write(path, {"a/x": [1], "b/x": [1]}), "a") as file:
        file["b/x"].attrs["scale_factor"] = 2
    with pytest.raises(ValueError, match=r"/b/x has scale_factor=2, but in .*/a/x it is None"):
        jsd.from_hdf5(path, join="*", raw=True)


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        ({"b/x": X}, {}, r"data\.h5:/b has no dataset 'y'"),
        ({"b/x": X, "b/y": Y, "b/in/z": Y}, {}, r"data\.h5:/a has no dataset 'in/z'"),
        ({"b/x": X, "b/y": Y[:5]}, {}, r"/b/y has 5 rows, but x has 60.*per_group"),
        ({"b/x": X, "b/y": 1}, {}, r"/b/y is a scalar.*per_group"),
        ({"b/x": X, "b/y": ["a"] * 60}, {}, "/b/y holds text"),
        ({"b/x": X, "b/y/z": Y}, {"fields": ["x", "y"]}, "/b has a group where"),
        ({"b/x": X[:, :2], "b/y": Y}, {}, r"/b/x has \(2,\)\. Pass pad_to=3"),
        ({"b/x": X[:, :2], "b/y": Y}, {"pad_to": 2}, "/a/x has rows of length 3, but pad_to is 2"),
        ({"b/x": X[:, :0], "b/y": Y}, {"pad_to": 3}, "/b/x has rows of length 0"),
        ({"b/x": X[..., None], "b/y": Y}, {"pad_to": 3}, "Only the first axis"),
        ({"b/x": X[:, :2]}, {"pad_to": 3, "fields": "x"}, "its mask needs a name"),
        ({}, {"pad_to": {"x": 3}, "fields": {"x": "x", "x_mask": "y"}}, "a field 'x_mask' already"),
        ({}, {"fields": {"group": "y"}}, "a field 'group' already"),
        ({}, {"pad_to": {"z": 3}}, "pad_to names 'z'"),
        ({}, {"pad_to": {"y": 3}}, "one number a row"),
        ({}, {"pad_to": 0}, "pad_to must be at least 1"),
        ({}, {"per_group": "yy"}, "/a has no dataset 'yy'"),
        ({}, {"per_group": "y", "fields": "x"}, "per_group names 'y', but fields does not"),
        ({}, {"join": "ep*"}, r"no group of .*data\.h5 matches join='ep\*'"),
        ({}, {"join": ["a", "a/x"]}, "/a/x is a dataset"),
        ({}, {"join": []}, "join is empty"),
        ({}, {"join": None, "pad_to": 3}, "Name those with join="),
        ({"b/x": X[:5], "b/y": Y[:5]}, {"join": None}, "name them with join="),
    ],
)
def test_groups_that_cannot_be_joined(path, second, options, message):
    write(path, {"a/x": X, "a/y": Y, **second})
    with pytest.raises(ValueError, match=message):
        jsd.from_hdf5(path, **{"join": "*", **options})


def test_a_checkpoint_refuses_another_join_or_grouping(path, tmp_path):
    def loader(path, join):
        return jsd.HostLoader(jsd.from_hdf5(path, "x", join=join), 2)

    write(path, {"a/x": Y[:2], "b/x": Y[:2], "c/x": Y[:2]})
    first = loader(path, ["a", "b"])
    saved = first.save_state(first.init_state(0))
    loader(path, "[ab]").load_state(saved)
    regrouped = write(tmp_path / "other.h5", {"a/x": Y[:1], "b/x": Y[:3]})
    for other in (loader(path, ["b", "a"]), loader(path, ["a", "c"]), loader(regrouped, "*")):
        with pytest.raises(ValueError, match="checkpoint"):
            other.load_state(saved)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
def test_many_groups_share_one_reader_and_one_handle(path, options):
    with h5py.File(path, "w") as file:
        for i in range(500):
            file.create_dataset(f"{i}/x", data=[i] * (1 + i % 2), **options)
    before = h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_GROUP | h5py.h5f.OBJ_DATASET)
    data = jsd.from_hdf5(path, join="*")
    found = everything(data)
    assert_same(found["x"], found["group"])
    assert len(data.__pipeline__().table.tree["x"].storage.parts) == 1
    assert h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_GROUP | h5py.h5f.OBJ_DATASET) <= before + 1
    os.truncate(path, 1000)
    with pytest.raises(OSError, match="was truncated"):
        data.read([0])


def test_groups_of_one_name_in_two_files_never_become_one(tmp_path):
    paths = [write(tmp_path / name, {"ep0/x": [1, 2], "ep1/x": [3]}) for name in ("a.h5", "b.h5")]
    first, again, second = (jsd.from_hdf5(path, join="*") for path in (paths[0], *paths))
    for other in (second, second.take(2).cache(), pickle.loads(pickle.dumps(second))):
        with pytest.raises(ValueError, match=r"'ep1'\] of .*b\.h5 in part 1.*one constructor"):
            jsd.concatenate([first, other])
    assert len(jsd.from_hdf5(paths, join="*").group_by("group")) == 4
    whole = jsd.concatenate([first.take(1), again.skip(1)])
    assert whole.categories == {"group": ["ep0", "ep1"]}
    assert whole.group_by("group").read([0]).rows["x"].tolist() == [[1, 2]]


def test_a_group_that_is_named_twice_is_refused(tmp_path):
    path = write(tmp_path / "a.h5", {"ep0/x": [1, 2], "ep1/x": [3]})
    with pytest.raises(ValueError, match=r"a\.h5:/ep0 2 times"):
        jsd.from_hdf5(path, join=["ep0", "ep*"])
