"""Groups, segments, grouped windows, splits and folds, against plain loops over the groups."""

import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.dtypes import StringDType

import jax_sgmc_data as jsd
from tests.support import Counting, assert_same, draw, run_batches

IDS = np.array([7, 3, 7, 9, 3, 7, 7, 1, 9, 7, 9, 3, 7, 9])
X = np.arange(14, dtype=np.float32) + 1
MEMBERS = [np.flatnonzero(each == IDS) for each in np.unique(IDS)]


def table():
    return jsd.from_arrays({"x": X, "id": IDS})


def segments_by_hand(length, buffer):
    rows, mask, core = [], [], []
    for members in MEMBERS:
        for start in range(0, len(members), length):
            places = range(start - buffer, start + length + buffer)
            rows.append([X[members[min(max(p, 0), len(members) - 1)]] for p in places])
            mask.append([0 <= p < len(members) for p in places])
            core.append([start <= p < min(start + length, len(members)) for p in places])
    return jsd.Segment(*map(np.array, (rows, mask, core)))


def windows_by_hand(length, stride):
    starts = ((m, start) for m in MEMBERS for start in range(0, len(m) - length + 1, stride))
    return np.array([X[members[start : start + length]] for members, start in starts])


VIEWS = {
    "group_by": (lambda data: data.group_by(IDS), segments_by_hand(6, 0)),
    "pad_to": (lambda data: data.group_by(IDS, pad_to=8), segments_by_hand(8, 0)),
    "segments": (lambda data: data.segments(2, buffer=3, groups=IDS), segments_by_hand(2, 3)),
    "windows": (lambda data: data.windows(3, 2, groups=IDS), windows_by_hand(3, 2)),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_with_maps_before_and_after_gives_its_rows(make_loader, name):
    view, expected = VIEWS[name]

    def negated(row):
        return jax.tree.map(lambda x: x if x.dtype == bool else -x, row)

    data = view(jsd.from_arrays(X / 2).map(lambda x: -2 * x)).map(negated)
    copy = pickle.loads(pickle.dumps(view(jsd.from_arrays(X))))
    assert_same(copy.read([1, 0]), pick(expected, [1, 0]))
    assert_same(data.read(np.arange(len(data))), expected)
    mesh = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
    for source, shift, sharding in ((data, 0, None), (data.skip(1), 1, mesh)):
        batches, info = draw(make_loader(source, 2, sharding=sharding), 7)
        assert_same(batches, pick(expected, info.index + shift))


def pick(rows, indices):
    return jax.tree.map(lambda x: x[np.asarray(indices)], rows)


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_splits_among_devices(name):
    view, expected = VIEWS[name]
    mesh = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
    loader = jsd.DeviceLoader(view(jsd.from_arrays(X)), 2, sharding=mesh, split_rows=True)
    batches, info = draw(loader, 6)
    assert_same(batches, pick(expected, info.index))


@pytest.mark.parametrize(
    "groups",
    [
        "id",
        IDS.tolist(),
        jnp.asarray(IDS),
        IDS.astype(str),
        IDS + 2**60,
        pd.Series(IDS.astype(str), index=np.arange(14)[::-1], dtype="category"),
    ],
)
def test_ids_come_in_many_forms(groups):
    assert_same(table().group_by(groups).read(range(4)).rows["x"], segments_by_hand(6, 0).rows)


def test_a_field_is_taken_after_the_views_and_maps():
    data = jsd.concatenate([table().skip(7), table().take(7)]).shuffle(0)
    noisy = data.random_map_host(lambda rng, row: row).random_map(lambda k, r: {"g": r["id"] % 3})
    assert len(noisy.group_by("g")) == 2
    sizes = data.group_by("id").read(range(4)).mask.sum(axis=1)
    assert sizes.tolist() == [1, 3, 6, 4]


def test_both_loaders_draw_the_same_noise_for_a_segment():
    data = jsd.from_arrays(X).random_map(lambda key, x: x + jax.random.randint(key, (), 0, 99))
    data = data.astype(np.int32).segments(3, buffer=1, groups=IDS)
    host, device = (draw(make(data, 2), 5) for make in (jsd.HostLoader, jsd.DeviceLoader))
    assert_same(host, device)
    assert isinstance(host[0], jsd.Segment)


def test_weighted_cores_sum_to_the_total_over_an_epoch(make_loader):
    data = jsd.from_arrays(X).segments(2, buffer=1, groups=IDS)
    (rows, _, core), info = draw(make_loader(data, 4), 2)
    assert np.sum(info.weight[..., None] * core * rows) / 2 == X.sum()


@pytest.mark.parametrize(
    ("groups", "error"),
    [
        (IDS[:-1], "groups has 13 ids, but the dataset has 14 rows"),
        ("ID", "no field 'ID' to group by. Did you mean 'id'"),
        (np.where(IDS == 9, np.nan, IDS), r"groups\[3\] is nan"),
        (["a"] * 13 + [None], r"groups\[13\] is None"),
        (["a"] * 13 + [np.nan], r"groups\[13\] is nan"),
        (pd.array(["a"] * 13 + [None], "string"), r"groups\[13\] is <NA>"),
        (np.array(["a"] * 13 + [np.nan], StringDType(na_object=np.nan)), r"groups\[13\] is nan"),
        (np.array(["a"] * 13 + [None], StringDType(na_object=None)), r"groups\[13\] is None"),
        (np.ma.masked_equal(IDS, 9), "masked"),
        (IDS[:, None], "one entry a row"),
    ],
)
def test_bad_ids_are_refused(groups, error):
    with pytest.raises(ValueError, match=error):
        table().group_by(groups)


def test_a_number_and_its_text_do_not_become_one_group():
    with pytest.raises(TypeError, match="mix types"):
        jsd.from_arrays(np.arange(3)).group_by([1, "1", 2])


def test_a_part_with_no_group_gets_a_warning():
    with pytest.warns(UserWarning, match="part 1 of this split is empty.* only 3"):
        parts = jsd.from_arrays(np.arange(6)).split([0.9, 0.1], 0, groups=np.arange(6) // 2)
    assert list(map(len, parts)) == [6, 0]


@pytest.mark.parametrize("method", ["map", "map_host"])
def test_ids_that_clash_behind_maps_are_refused(method):
    first, second = (jsd.from_table(pd.DataFrame({"id": list(x)}), ["id"]) for x in ("ab", "cd"))
    with pytest.raises(ValueError, match="'id' has or is mapped from the categories"):
        jsd.concatenate([first, getattr(second, method)(lambda row: {"id": row["id"] * 1})])


def test_float_ids_that_rounding_may_have_merged_are_refused():
    ids = 2.0**24 + np.arange(-2, 2)
    data = jsd.from_arrays({"id": ids})
    assert len(data.group_by("id")) == 4
    assert len(data.take(2).map(lambda row: row).group_by("id")) == 2
    for rounded, groups in [(data.map(lambda row: row), "id"), (data, jnp.asarray(ids))]:
        with pytest.raises(ValueError, match="as large as 16777216 in float32"):
            rounded.group_by(groups)


def test_a_masked_id_joins_no_other_group():
    frame = pd.DataFrame({"id": pd.array([1, 2, None, 2], "Int64")})
    data = jsd.from_table(frame, missing="mask")
    with pytest.raises(ValueError, match="field 'id' is missing in row 2"):
        data.split([0.5, 0.5], 0, groups="id")
    known = data.filter(lambda row: row["id_mask"]).group_by("id")
    assert known.read([0, 1]).mask.sum(axis=1).tolist() == [1, 2]


@pytest.mark.parametrize("method", ["map", "map_host"])
def test_a_masked_id_joins_no_other_group_under_another_name(method):
    frame = pd.DataFrame({"id": pd.array([1, 2, None, 2], "Int64"), "x": [None, 1, 2, 3]})
    data = jsd.from_table(frame, missing="mask")
    with pytest.raises(ValueError, match="'who' is mapped from values that are missing"):
        getattr(data, method)(lambda row: {"who": row["id"]}).skip(1).group_by("who")
    own_group = getattr(data, method)(lambda row: {"who": row["id"] * row["id_mask"], **row})
    assert len(own_group.group_by("who")) == 3


def with_nulls(tmp_path, storage):
    frame = pd.DataFrame({"t": range(8), "x": [0, 0, 0, None, None, 0, 0, 0]})
    frame.to_parquet(tmp_path / "series.parquet", row_group_size=4)
    if storage == "parquet":
        return jsd.from_parquet(tmp_path / "series.parquet", missing="drop")
    return jsd.from_table(frame, missing="drop")


@pytest.mark.parametrize("storage", ["table", "parquet"])
@pytest.mark.parametrize(
    "steps",
    [
        lambda data: data,
        lambda data: data.map_host(dict).map(dict).cache().take(6),
        lambda data: jsd.concatenate([data.take(1), data.skip(1)]),
        lambda data: jsd.zip(np.arange(6), data).map(lambda pair: pair[1]),
    ],
)
def test_windows_and_segments_end_at_dropped_rows(tmp_path, storage, steps):
    data = steps(with_nulls(tmp_path, storage))
    windows, segments = data.windows(3), data.segments(2, buffer=1)
    assert windows.read(np.arange(len(windows)))["t"].tolist() == [[0, 1, 2], [5, 6, 7]]
    rows, mask, core = segments.read(np.arange(len(segments)))
    found = [times[real].tolist() for times, real in zip(rows["t"], mask, strict=True)]
    assert found == [[0, 1, 2], [1, 2], [5, 6, 7], [6, 7]]
    assert rows["t"][core].tolist() == [0, 1, 2, 5, 6, 7]


def test_dropped_rows_cut_the_windows_of_groups_but_no_whole_group(tmp_path):
    data = with_nulls(tmp_path, "table")
    windows = data.windows(2, groups=[0, 1, 0, 0, 1, 0])
    assert windows.read(np.arange(len(windows)))["t"].tolist() == [[0, 2], [5, 7]]
    assert len(data.group_by([0] * 6)) == 1
    with pytest.raises(ValueError, match="between dropped rows, since the longest has 3"):
        data.windows(4)


SERIES = jsd.from_arrays(np.arange(40))


@pytest.mark.parametrize(
    "overlapping",
    [
        lambda: SERIES.windows(16),
        lambda: SERIES.segments(4, buffer=1),
        lambda: SERIES.windows(4, 2).shuffle(0).map(jnp.sum).cache().skip(1),
        lambda: SERIES.windows(2).windows(2, stride=2),
        lambda: jsd.zip(SERIES.skip(3), SERIES.windows(4)),
        lambda: jsd.concatenate([SERIES.windows(4, 4), SERIES.windows(4, 3)]),
    ],
)
def test_rows_that_overlap_are_not_split(overlapping):
    data = overlapping()
    with pytest.raises(ValueError, match="overlap, so a split would test on values"):
        data.split([0.5, 0.5], 0)
    with pytest.raises(ValueError, match="overlap, but are in different groups"):
        data.folds(2, 0, groups=np.arange(len(data)) // 3)


def test_windows_that_share_no_value_are_split():
    ids = np.arange(40) // 10
    by_series = jsd.from_arrays({"t": np.arange(40), "id": ids}).windows(4, groups=ids)
    by_series = by_series.map(lambda window: {"t": window["t"], "id": window["id"][0]})
    for parts in (
        by_series.split([0.5, 0.5], 0, groups="id"),
        by_series.select(np.arange(0, 28, 7)).split([0.5, 0.5], 0),
        jsd.from_arrays({"t": np.arange(40)}).windows(4, 4).folds(2, 0)[0],
    ):
        train, test = (set(part.read(np.arange(len(part)))["t"].ravel()) for part in parts)
        assert train
        assert test
        assert not train & test


def test_leave_one_out_keeps_no_table_for_each_fold():
    data = jsd.from_arrays(np.arange(3001)).skip(1)
    tracemalloc.start()
    try:
        folds = data.folds(3000, 0)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 3000 * 4000
    train, test = folds[7]
    rows = train.read(np.arange(2999)).tolist()
    assert rows == [x for x in range(1, 3001) if x != test.read([0])[0]]
    assert train.skip(5).take(2).read([1, 0]).tolist() == [rows[6], rows[5]]


def test_lengths_that_do_not_fit_are_refused():
    named = jsd.from_table(pd.DataFrame({"id": ["bo", "al", "bo"]}), ["id"])
    for data in (named, named.astype(np.float32)):
        with pytest.raises(ValueError, match="group bo has 2 rows, but pad_to is 1"):
            data.group_by("id", pad_to=1)
    with pytest.raises(ValueError, match="group 7 has 6 rows, but pad_to is 5"):
        table().group_by("id", pad_to=5)
    with pytest.raises(ValueError, match="any group, since the longest has 6 rows"):
        table().windows(7, groups="id")


def test_a_far_longer_group_gets_a_warning_with_the_figure():
    ids = np.append(np.arange(20), [0] * 19)
    with pytest.warns(UserWarning, match="90% of each batch will be padding, because group 0"):
        jsd.from_arrays(ids).group_by(ids)


def test_a_checkpoint_goes_on_in_the_other_loader_and_refuses_another_grouping():
    device = jsd.DeviceLoader(table().group_by("id"), 3)
    state, _ = run_batches(device, device.init_state(0), 3)
    saved = device.save_state(state)
    host = jsd.HostLoader(table().group_by(IDS.astype(str)), 3)
    assert_same(run_batches(host, host.load_state(saved), 3)[1], run_batches(device, state, 3)[1])
    for other in (np.roll(IDS, 1), np.sort(IDS)):
        with pytest.raises(ValueError, match="other views"):
            jsd.HostLoader(table().group_by(other), 3).load_state(saved)


def test_the_stored_names_of_grouped_views_never_change():
    data = jsd.from_arrays(X)
    views = [view(data) for view, _ in VIEWS.values()] + list(data.folds(2, 0)[0])
    assert [view.__pipeline__().table.fingerprint() for view in views] == [
        "rows(14).group_by()[eeda5e9c81c1d395, cc9e67485a35a251]",
        "rows(14).group_by()[eeda5e9c81c1d395, cc9e67485a35a251]",
        "rows(14).segments(2, 3)[eeda5e9c81c1d395, cc9e67485a35a251]",
        "rows(14).windows(3, 2)[eeda5e9c81c1d395, cc9e67485a35a251]",
        "rows(14).all_but(split([3363922029, 1327006156], 0, 7))",
        "rows(14).split([3363922029, 1327006156], 0, 7)",
    ]


def test_a_grouped_split_keeps_groups_whole_and_counts_them():
    ids = np.random.default_rng(0).integers(10, size=200)
    data = jsd.from_arrays({"row": np.arange(200), "id": ids})
    train, test = (x.read(range(len(x))) for x in data.split([0.7, 0.3], 1, groups="id"))
    assert (len(set(train["id"])), len(set(test["id"]))) == (7, 3)
    assert train["row"].tolist() == np.flatnonzero(~np.isin(ids, test["id"])).tolist()
    assert test["row"].tolist() == np.flatnonzero(np.isin(ids, test["id"])).tolist()


@pytest.mark.parametrize("groups", [None, IDS])
def test_folds_test_each_row_once_and_train_on_the_rest(groups):
    pairs = jsd.from_arrays(np.arange(14)).folds(3, 5, groups=groups)
    rows = [[part.read(range(len(part))).tolist() for part in pair] for pair in pairs]
    assert sorted(row for _, test in rows for row in test) == list(range(14))
    for train, test in rows:
        assert train == [row for row in range(14) if row not in test]
        assert groups is None or not set(IDS[train]) & set(IDS[test])
    with pytest.raises(ValueError, match="k is 15, but there are only"):
        table().folds(15, 0, groups=groups)


@pytest.mark.parametrize(
    "view",
    [
        lambda data, ids: data.group_by(ids, pad_to=300),
        lambda data, ids: data.windows(48, groups=ids),
        lambda data, ids: data.segments(1, buffer=9, groups=ids),
        lambda data, ids: data.windows(48, groups=ids).astype(np.float16),
        lambda data, ids: jsd.concatenate(data.select(ids == i).windows(48) for i in range(50)),
    ],
)
def test_the_device_holds_the_rows_once(view):
    ids = np.random.default_rng(0).integers(50, size=5000)
    data = view(jsd.from_arrays(np.arange(5000, dtype=np.float32) % 1000), ids)
    loader = jsd.DeviceLoader(data, 8)
    assert loader.stats().bytes_held <= 1.1 * 4 * 5000
    batches, info = draw(loader, 1)
    assert_same(pick(batches, 0), data.read(info.index[0]))


def test_grouping_by_an_array_reads_no_rows():
    source = Counting(14)
    jsd.Dataset(source).group_by(IDS)
    assert source.reads == []


@pytest.mark.parametrize("shortest", [1, 3])
@pytest.mark.parametrize("gap", [0, 200])
def test_the_device_finds_the_group_of_every_window(shortest, gap):
    sizes = np.random.default_rng(0).integers(shortest, 40, 60)
    sizes = np.concatenate([[1], sizes[:30], np.ones(gap, int), sizes[30:], [2]])
    ids = np.repeat(np.arange(len(sizes)), sizes)
    data = jsd.from_arrays(np.arange(len(ids), dtype=np.int32)).windows(3, groups=ids)
    starts = np.flatnonzero(ids[:-2] == ids[2:])
    assert_same(jsd.DeviceLoader(data, 4).gather(np.arange(len(data)))[:, 0], starts)
