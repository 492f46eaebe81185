"""A run goes on with the program that made it, and with no other."""

import dataclasses
import functools
import shutil
import time

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jax_sgmc_data as jsd
from jax_sgmc_data.estimators import ControlVariates, grad_estimator
from jax_sgmc_data.transforms import same_rows
from tests.inference.runs import ROWS, contents, langevin, start
from tests.support import ROOT, Counting, assert_same

Y = ROWS[:, 0]


@pytest.fixture(scope="module")
def loader():
    return jsd.DeviceLoader(Y, 4)


def loglikelihood(mean, y):
    return jax.nn.log_sigmoid(mean * y).sum()


def sgld(scale=10.0, size=1e-6, power=2):
    sampler = blackjax.sgld(grad_estimator(lambda x: -jnp.sum(x**power) / scale, loglikelihood))

    def step(position, batch, info, key):
        position = sampler.step(key, position, (batch, info), size)
        return position, position

    return step


def looped(factor):
    def step(x, batch, info, key):
        x = jax.lax.fori_loop(0, 2, lambda _, x: jax.jit(lambda x: factor * x)(x), x)
        return x, x

    return step


def with_table(table):
    return lambda x, batch, *_: (x + jnp.asarray(table)[batch.argmax()], x)


def calling_back(factor):
    return lambda x, *_: (jax.pure_callback(lambda x: np.asarray(x) * factor, x, x), x)


def reading(rows):
    other = jsd.HostLoader(rows, 4)
    return lambda x, *_: (x + other.get_batch(other.init_state(0))[1].sum(), x)


TABLE = np.random.default_rng(0).normal(size=100_000).astype(np.float32)
STEPS = {
    "prior": (lambda: sgld(), lambda: sgld(scale=10.01), "it used 10.0, not 10.01"),
    "step size": (lambda: sgld(), lambda: sgld(size=2e-6), "it used"),
    "formula": (lambda: sgld(), lambda: sgld(power=4), "its operations have changed"),
    "inner loop": (lambda: looped(1.0), lambda: looped(0.5), "it used 1.0, not 0.5"),
    "one entry": (
        lambda: with_table(TABLE.copy()),
        lambda: with_table(TABLE + 1e-3 * (np.arange(100_000) == 70_000).astype(np.float32)),
        r"an array of float32\[100000\] in it has other values",
    ),
    "callback": (lambda: calling_back(1.0), lambda: calling_back(2.0), "it used"),
    "second loader": (
        lambda: reading(TABLE),
        lambda: reading(TABLE + (np.arange(100_000) == 70_001).astype(np.float32)),
        "an array",
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_another_step_is_refused(loader, tmp_path, name):
    same, other, reason = STEPS[name]
    jsd.run(loader, same(), 1.0, tmp_path, steps=4)
    before = contents(tmp_path)
    for steps in (4, 8):
        message = rf"another step \({reason}.*overwrite=True or name another folder.*check=False"
        with pytest.raises(ValueError, match=message):
            jsd.run(loader, other(), 1.0, tmp_path, steps=steps)
    assert contents(tmp_path) == before
    assert jsd.run(loader, same(), 1.0, tmp_path, steps=8).steps == 8


def skipping(stride):
    class Skipping(jsd.Order):
        def __init__(self):
            self.table = np.arange(5)

        def rows(self, key, position, row_count):
            return (stride * position + self.table[position % 5]) % row_count

    return Skipping()


@pytest.mark.parametrize("split_rows", [False, True])
def test_an_edited_order_is_refused(tmp_path, split_rows):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "rows")
    options = {"sharding": jax.NamedSharding(mesh, jax.P("rows")), "split_rows": True}

    def go(stride, steps):
        loader = jsd.DeviceLoader(Y, 4, order=skipping(stride), **(options if split_rows else {}))
        return jsd.run(loader, looped(1.0), 1.0, tmp_path, steps=steps)

    go(2, steps=2)
    with pytest.raises(ValueError, match=r"another order \(its method rows gives other rows\)"):
        go(3, steps=4)
    assert go(2, steps=4).steps == 4


def test_a_step_is_what_it_computes(loader, tmp_path):
    def rewritten(position, rows, info, key):
        jax.debug.callback(lambda _: None, position)
        unused = jnp.exp(position)  # noqa: F841
        return jax.jit(lambda x: x * jnp.float32(2))(position), rows

    jsd.run(loader, lambda x, batch, *_: (x * 2, batch), 1.0, tmp_path, steps=2)
    assert jsd.run(jsd.HostLoader(Y, 4), rewritten, 1.0, tmp_path, steps=4).carry == 16


def test_going_on_unchecked_makes_the_new_step_the_runs_own(loader, tmp_path):
    jsd.run(loader, looped(1.0), 1.0, tmp_path, steps=2)
    jsd.run(loader, looped(2.0), 1.0, tmp_path, steps=2, check=False)  # It takes no step.
    with pytest.raises(ValueError, match="another step"):
        jsd.run(loader, looped(2.0), 1.0, tmp_path, steps=2)
    other = jsd.DeviceLoader(Y + 1, 4)
    jsd.run(other, looped(2.0), 5.0, tmp_path, steps=3, check=False)
    assert jsd.run(other, looped(2.0), 5.0, tmp_path, steps=4).samples.tolist() == [1, 1, 4, 16]
    with pytest.raises(ValueError, match=r"another dataset.*another first carry.*another step"):
        jsd.run(loader, looped(1.0), 1.0, tmp_path, steps=5)
    with pytest.raises(ValueError, match="another seed"):
        jsd.run(other, looped(2.0), 5.0, tmp_path, steps=5, seed=1, check=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Tuned:
    rate: float
    label: str = dataclasses.field(default="a", metadata={"static": True})


def test_another_first_carry_is_refused_but_the_runs_own_is_not(loader, tmp_path):
    def go(carry, steps):
        step = lambda x, *_: (dataclasses.replace(x, rate=x.rate + 1), x.rate)  # noqa: E731
        return jsd.run(loader, step, carry, tmp_path, steps=steps)

    first = go(Tuned(0.1), 2)
    for other, reason in [(Tuned(0.5), "'rate' has other values"), (Tuned(0.1, "b"), "a static")]:
        with pytest.raises(ValueError, match=f"another first carry .*{reason}"):
            go(other, 4)
    assert go(Tuned(0.5), 0).steps == 2
    go(first.carry, 4)
    go(first.carry, 5)  # As when that call was interrupted, and is made again.
    np.testing.assert_allclose(go(Tuned(0.1), 6).samples, np.arange(6) + 0.1, rtol=1e-6)


def test_a_mode_may_differ_in_its_last_bits(tmp_path):
    x = np.random.default_rng(0).normal(size=(5000, 12)).astype(np.float32)
    exact = x.mean(axis=0)

    def go(mode, steps):
        loader = jsd.DeviceLoader(x, 8, order=jsd.Weighted(np.square(x - mode).sum(axis=1)))
        squares = lambda w, row: -jnp.sum((row - w) ** 2) / 2  # noqa: E731
        sampler = blackjax.sgld(ControlVariates(lambda w: 0.0, squares, loader, mode))
        step = lambda w, *given: (sampler.step(given[2], w, given[:2], 1e-5), w - mode)  # noqa: E731
        return jsd.run(loader, step, mode, tmp_path, steps=steps)

    go(exact, 2)
    assert go(exact + np.spacing(abs(exact).max()), 4).steps == 4
    with pytest.raises(ValueError, match="another order"):
        go(exact * 1.1, 6)


def test_control_variates_in_the_carry_are_known_by_their_centre(tmp_path):
    y = np.random.default_rng(0).normal(3, 1, 1000).astype(np.float32)
    loader = jsd.DeviceLoader(y, 8)

    def go(mode, steps):
        gradient = ControlVariates(lambda w: 0.0, lambda w, y: -((y - w) ** 2) / 2, loader, mode)
        return jsd.run(loader, lambda carry, *_: (carry, 0), gradient, tmp_path, steps=steps)

    go(y.mean(), 2)
    assert go(y.mean() + np.spacing(y.mean()), 4).steps == 4
    with pytest.raises(ValueError, match="another first carry"):
        go(y.mean() + 1, 6)


def test_a_step_may_refer_to_a_data_frame(loader, tmp_path):
    frame = pd.DataFrame({"y": [1.0, 2.0]})
    assert jsd.run(loader, lambda x, *_: (x + len(frame), x), 0, tmp_path, steps=2).carry == 4


def count_steps(data, path, steps, make=jsd.HostLoader):
    return jsd.run(make(data, 32), lambda *_: (None, 0), None, path, steps=steps).steps


def corrected(values, by):
    values = values.copy()
    values.reshape(-1)[np.random.default_rng(1).choice(values.size, 30)] += by
    return values


MANY = np.random.default_rng(0).normal(size=(300_000, 3)).astype(np.float32)
TIMES = 1_700_000_000 + np.arange(1000, dtype=np.int32)


def labelled(*labels):
    return jsd.from_table(pd.DataFrame({"kind": list(labels) * 20}), "kind")


def noisy(scale):
    return jsd.from_arrays(Y).random_map(lambda key, y: y + scale * jax.random.normal(key))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda: MANY, lambda: corrected(MANY, 1e-3)),
        (lambda: MANY + 2013, lambda: corrected(MANY + 2013, 1)),
        (lambda: MANY, lambda: MANY[np.r_[1, 0, 2:300_000]]),
        (lambda: np.float32([1e20, 280]).repeat(50), lambda: np.float32([1e20, 7]).repeat(50)),
        (lambda: TIMES, lambda: TIMES + 86_400),
        (lambda: TIMES, lambda: TIMES + (TIMES[500] == TIMES)),
        (lambda: labelled("cat", "dog"), lambda: labelled("ant", "cat")),
        (lambda: noisy(1.0), lambda: noisy(1.1)),
    ],
)
def test_other_data_is_refused(make_loader, tmp_path, first, second):
    count_steps(first(), tmp_path, 2, make_loader)
    with pytest.raises(ValueError, match="another dataset"):
        count_steps(second(), tmp_path, 4, make_loader)
    assert count_steps(first(), tmp_path, 4) == 4


def test_rows_that_are_corrected_under_a_living_loader_are_noticed(tmp_path):
    rows = ROWS.copy()
    loader = jsd.HostLoader(rows, 4)
    jsd.run(loader, langevin, start(), tmp_path, steps=2)
    rows[5, 1] += 1
    with pytest.raises(ValueError, match="another dataset"):
        jsd.run(loader, langevin, start(), tmp_path, steps=4)


def test_the_same_rows_may_be_made_in_any_way(tmp_path):
    rows = jsd.from_arrays(MANY[:5000]).shuffle(0)
    ways = [rows.map(jnp.exp), rows.map_host(np.exp), rows.map(jnp.exp).cache(tmp_path / "cache")]
    for steps, data in enumerate(ways, 1):
        assert count_steps(data, tmp_path / "run", steps) == steps


def test_slow_and_large_data_are_known_by_a_sample(tmp_path, monkeypatch):
    class Slow(Counting):
        def read(self, indices):
            time.sleep(1e-3 * len(indices))
            return super().read(indices)

    monkeypatch.setattr(same_rows, "_SECONDS", 0.05)
    slow = Slow(10**6)
    count_steps(slow, tmp_path / "slow", 0, functools.partial(jsd.HostLoader, cached_batches=1))
    assert sum(map(len, slow.reads)) < 5000
    assert count_steps(np.arange(10**6), tmp_path / "slow", 1) == 1
    monkeypatch.setattr(same_rows, "_ALL_BYTES", 2**14)
    count_steps(MANY, tmp_path / "large", 1)
    with pytest.raises(ValueError, match="another dataset"):
        count_steps(np.vstack([MANY[:-1], MANY[:1]]), tmp_path / "large", 2)


def test_a_slow_first_read_does_not_shrink_the_sample(tmp_path, monkeypatch):
    class Lazy(Counting):
        def read(self, indices):
            time.sleep(0 if self.reads else 0.6)
            return super().read(indices)

    monkeypatch.setattr(same_rows, "_SECONDS", 1.0)
    count_steps(Lazy(1000), tmp_path, 0)
    with pytest.raises(ValueError, match="another dataset"):
        count_steps(np.arange(1000) + (np.arange(1000) == 501), tmp_path, 1)


def across_versions(path, settings):
    """The program that wrote the fixtures, each under its version of JAX and of Python."""
    data = jsd.from_arrays(Y).random_map(lambda key, y: y + 0.1 * jax.random.normal(key))
    loader = (jsd.HostLoader if settings["steps"] > 4 else jsd.DeviceLoader)(data, 4)

    def logprior(x):
        terms = [jax.scipy.stats.norm.logpdf(x[i], 0, settings["scale"]) for i in range(2)]
        return sum(terms) / loader.observation_count

    sampler = blackjax.sgld(grad_estimator(logprior, settings["likelihood"]))

    def step(position, batch, info, key):
        position = sampler.step(key, position, (batch, info), 1e-7)
        return position, position

    return jsd.run(loader, step, np.ones(2), path, steps=settings["steps"])


@pytest.mark.parametrize("version", ["0.10", "0.12"])
def test_an_upgrade_of_jax_changes_neither_verdict(tmp_path, version):
    path = shutil.copytree(ROOT / f"tests/fixtures/run_v2_jax_{version}", tmp_path / "run")
    same = {"steps": 8, "scale": 10.0, "likelihood": loglikelihood}
    for change in (
        {"scale": 5.0},
        {"likelihood": lambda mean, y: jax.nn.log_sigmoid(mean + y).sum()},
    ):
        with pytest.raises(ValueError, match="another step"):
            across_versions(path, same | change)
    before = np.array(jsd.open_run(path).samples)
    assert_same(across_versions(path, same).samples[:4], before)
    assert across_versions(path, same | {"steps": 9}).steps == 9
