"""A cache is rebuilt whenever what it is made from has changed, and only then."""

import functools
import importlib
import os
import sys
import threading
import time
import types

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jax_sgmc_data as jsd
from jax_sgmc_data.streams import from_generator, from_iterable
from jax_sgmc_data.transforms import same_rows
from jax_sgmc_data.transforms.cache import FILE_NAME
from tests.support import assert_same, run_python

DATA = jsd.from_arrays(np.arange(6, dtype=np.float32))


@pytest.fixture
def builds(tmp_path):
    """Caches some data, and tells whether that wrote the file."""

    def builds(data, **options):
        path = tmp_path / "cache" / FILE_NAME
        if path.exists():
            os.utime(path, (0, 0))
        cached = data.cache(path.parent, **options)
        builds.rows = cached.read(np.arange(len(cached)))
        return path.stat().st_mtime > 0

    return builds


class Scaler:
    def __init__(self, factor):
        self.settings, self.lock = {"factor": factor}, threading.Lock()

    def __call__(self, x):
        return x * self.settings["factor"]


class Wrapped:
    spec = jax.ShapeDtypeStruct((), np.float64)

    def __init__(self, path):
        self.path = path

    def __len__(self):
        return len(np.load(self.path))

    def read(self, indices):
        return np.load(self.path)[indices]


def saved(path, values):
    np.save(path, np.array(values, float))
    return path


def frame(*labels):
    return pd.DataFrame({"a": [1, 2], "b": [3, 4], "kind": pd.Categorical(["cat", "dog"], labels)})


def last_of_many(k):
    return np.append(np.zeros(300_000), k)


def times(k, x):
    return k * x


def decorated(k):
    class Quiet:
        @np.errstate(all="ignore")
        def __call__(self, x):
            return x * k

    return Quiet()


def with_settings(k):
    settings = types.ModuleType("own_settings")
    settings.factor = k
    return lambda x: x * getattr(settings, "factor", 1)


def in_place(k, x):
    ref = jax.new_ref(x)
    ref[...] *= k
    return ref[...]


def called_back(fn):
    return lambda x: jax.pure_callback(fn, x, x, vmap_method="expand_dims")


CHANGES = {
    "file": lambda k, folder: jsd.from_npy(saved(folder / f"{k}.npy", [0, k])),
    "file in place": lambda k, folder: jsd.from_npy(saved(folder / "a.npy", last_of_many(k))),
    "own source": lambda k, folder: jsd.Dataset(Wrapped(saved(folder / "a.npy", [0, k]))),
    "indexable": lambda k, _: jsd.from_indexable([0, k]),
    "matrix": lambda k, _: jsd.from_table(frame("cat", "dog"), jsd.matrix(*"ab"[:: 3 - 2 * k])),
    "labels": lambda k, _: jsd.from_table(frame(*["ant", "cat", "dog"][k - 1 :]), "kind"),
    "host closure": lambda k, _: DATA.map_host(lambda x: x * k),
    "host code": lambda k, _: DATA.map_host([lambda x: x + 2, lambda x: x - 2][k - 1]),
    "host array": lambda k, _: DATA.map_host(lambda x, table=last_of_many(k): x * table[-1]),  # noqa: B008
    "host object": lambda k, _: DATA.map_host(Scaler(k)),
    "host partial": lambda k, _: DATA.map_host(functools.partial(np.multiply, k)),
    "host memo": lambda k, _: DATA.map_host(functools.cache(lambda x: x * k)),
    "host frame": lambda k, _: DATA.map_host(lambda x, f=frame("cat", "dog")[["a"]] * k: f.a[0]),  # noqa: B008
    "decorated method": lambda k, _: DATA.map_host(decorated(k)),
    "module as a value": lambda k, _: DATA.map_host(with_settings(k)),
    "named partial": lambda k, _: DATA.map_host(
        functools.update_wrapper(functools.partial(times, k), times)
    ),
    "jax ref": lambda k, _: DATA.map(functools.partial(in_place, k)),
    "callback": lambda k, _: DATA.map(
        called_back([lambda x: 1 - np.array(x), lambda x: np.array(x) - 1][k - 1])
    ),
    "library function": lambda k, _: DATA.map_host([np.sin, np.cos][k - 1]),
    "early map": lambda k, _: DATA.map_host(lambda x: x * k).skip(1).map_host(abs).map(abs),
    "jax number": lambda k, _: DATA.map(lambda x: x * (1 + k * 2e-7)),
    "jax array": lambda k, _: DATA.map(lambda x: x * jnp.asarray(last_of_many(k))[-1]),
    "jax code": lambda k, _: DATA.map([jnp.sin, jnp.cos][k - 1]),
    "side of a zip": lambda k, _: jsd.zip(*[DATA.map_host(np.sin), DATA][:: 3 - 2 * k]),
    "cast between": lambda k, _: DATA.map_host(np.sin).astype(f"f{2 * k}").map_host(float),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_rebuilds_and_nothing_else_does(builds, tmp_path, name):
    def make(k):
        return CHANGES[name](k, tmp_path)

    assert [builds(make(k)) for k in (1, 1, 2, 2)] == [True, False, True, False]
    data = make(2)
    assert_same(builds.rows, data.read(np.arange(len(data))))


def test_a_version_vouches_for_the_functions_and_not_for_the_source(builds):
    assert builds(DATA.map_host(np.sin).map(jnp.sin), version=1)
    assert not builds(DATA.map_host(np.cos).map(jnp.cos), version=1)
    other = jsd.from_arrays(np.ones(6, np.float32))
    assert builds(other.map_host(np.cos).map(jnp.cos), version=1)
    assert builds(from_iterable([1, 2]).map(lambda x: x), version=1)
    assert not builds(from_iterable([1, 2]).map(lambda x: -x), version=1)
    assert builds(from_iterable([1, 3]).map(lambda x: -x), version=1)


@pytest.mark.parametrize(
    "make",
    [
        lambda to: DATA.map_host(np.sin).astype(to).map_host(np.float32),
        lambda to: DATA.map(jnp.sin).astype(to).map(jnp.float32),
        lambda to: DATA.map(jnp.sin).astype(to).windows(2).astype("f4"),
        lambda to: jsd.concatenate([DATA.map(jnp.sin).astype(to).astype("f4"), DATA]),
    ],
)
def test_a_version_does_not_vouch_for_a_conversion_between_functions(builds, make):
    assert [builds(make(to), version=1) for to in ("f2", "f2", "f4")] == [True, False, True]
    assert_same(builds.rows, make("f4").read(np.arange(len(builds.rows))))


def test_a_stream_is_rebuilt_when_its_list_of_files_grows(builds, tmp_path):
    files = [saved(tmp_path / "1.npy", [1, 2])]

    def values():
        for path in files:
            yield from np.load(path)

    assert [builds(from_generator(values)) for _ in range(2)] == [True, False]
    files.append(saved(tmp_path / "2.npy", [3]))
    assert builds(from_generator(values))
    assert builds.rows.tolist() == [1, 2, 3]


class Simulator(jsd.streams.Stream):
    def __init__(self, scale):
        self.scale, self.rng = scale, np.random.default_rng()

    def next(self):
        return self.rng.normal(0, self.scale)


class RandomItems:
    def __init__(self, scale):
        self.scale = scale

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return np.random.default_rng().normal(0, self.scale)


def drawing(rng, scale=1):
    return DATA.map_host(lambda x: rng.normal(x, scale))


@pytest.mark.parametrize(
    "make",
    [
        lambda k: Simulator(k).take(5),
        lambda k: jsd.from_indexable(RandomItems(k)),
        lambda k: drawing(np.random.default_rng(), k),
        lambda k: drawing(np.random.default_rng(k)),
        lambda k: drawing(np.random.RandomState(k)),
        lambda k: drawing(np.random, k),
    ],
)
def test_a_simulator_keeps_its_draws_until_it_changes(builds, make):
    assert [builds(make(k)) for k in (1, 1, 2, 2)] == [True, False, True, False]


def test_a_function_that_cannot_be_known_needs_a_version(builds, tmp_path):
    with h5py.File(tmp_path / "table.h5", "w") as file:
        file["x"] = np.arange(6)
        for make in (
            lambda: DATA.map_host(lambda x: file["x"][int(x)]),
            lambda: from_iterable(x for x in range(6)),
        ):
            with pytest.raises(ValueError, match=r"cannot tell when .* Pass version=1"):
                builds(make())
            assert len(make().cache()) == 6
            assert [builds(make(), version=1) for _ in range(2)] == [True, False]


def test_the_users_other_modules_are_followed(builds, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def cached(text):
        (tmp_path / "own_helpers.py").write_text(f"{text}\ndef scaled(x): return x * FACTOR")
        monkeypatch.delitem(sys.modules, "own_helpers", raising=False)
        importlib.invalidate_caches()

        def importing(x):
            import own_helpers

            return own_helpers.scaled(x)

        return builds(from_iterable(range(3)).map(importing))

    texts = ["FACTOR = 2", "# A comment.\nUNUSED = 1\nFACTOR = 2", "FACTOR = 3"]
    assert list(map(cached, texts)) == [True, False, True]
    assert builds.rows.tolist() == [0, 3, 6]


def test_a_submodule_that_a_function_imports_is_followed(builds, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "own_package").mkdir()

    def importing(x):
        from own_package import scaling

        return x * scaling.FACTOR

    for factor in (2, 3):
        (tmp_path / "own_package/scaling.py").write_text(f"FACTOR = {factor}")
        for name in ("own_package", "own_package.scaling"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        assert builds(from_iterable(range(3)).map(importing))


def test_weights_under_vmap_count(builds):
    def scaled(k):
        return from_iterable([np.ones(2)]).map(jax.vmap(functools.partial(times, k)))

    assert [builds(scaled(k)) for k in (1, 1, 2)] == [True, False, True]


def test_a_source_that_holds_an_open_file_is_known_by_its_other_attributes(builds, monkeypatch):
    class Labelled:
        def __init__(self, file, k):
            self.file, self.labels = file, k * (np.arange(1000) == 501)

        def __len__(self):
            return 1000

        def __getitem__(self, row):
            return self.labels[row]

    monkeypatch.setattr(same_rows, "_ALL_BYTES", 80)
    with open(__file__) as file:
        found = [builds(jsd.from_indexable(Labelled(file, k))) for k in (1, 1, 2)]
    assert found == [True, False, True]


def test_a_large_file_is_known_by_a_sample_and_its_time(builds, tmp_path, monkeypatch):
    monkeypatch.setattr(same_rows, "_ALL_BYTES", 80)
    path = saved(tmp_path / "a.npy", np.zeros(1000))
    assert [builds(jsd.from_npy(path)) for _ in range(2)] == [True, False]
    assert not builds(jsd.from_npy(path := path.rename(tmp_path / "moved.npy")))
    time.sleep(0.02)
    assert builds(jsd.from_npy(saved(path, np.arange(1000) == 501)))


@pytest.mark.slow
def test_another_process_reuses_a_cache(tmp_path):
    code = """
        import dataclasses, enum, random
        WORDS, Kind = {"a", "b", "c", "d"}, enum.Enum("Kind", "ONE TWO")
        @dataclasses.dataclass
        class Model:
            kind: Kind
            def simulate(self, x):
                return x + len(WORDS) * random.random() + (x in {"e", "f", "g"})
        data = jsd.from_arrays(np.arange(3)).map_host(Model(Kind.ONE).simulate).map(jax.numpy.sin)
        print(data.cache(sys.argv[1]).read([0, 1, 2]))
    """
    assert run_python(code, tmp_path) == run_python("\n\n" + code, tmp_path)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * float(os.environ["FACTOR"]),
        lambda x, name="FACTOR": x * float(os.getenv(name)),
    ],
)
def test_a_function_refers_to_the_environment_variables_that_it_names(builds, monkeypatch, fn):
    for factor in (1, 2):
        monkeypatch.setenv("FACTOR", str(factor))
        assert builds(DATA.map_host(fn))
    assert builds.rows.tolist() == [0, 2, 4, 6, 8, 10]
    monkeypatch.setenv("JOB_NUMBER", "7")
    assert not builds(DATA.map_host(fn))
