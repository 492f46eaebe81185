"""What a run's steps get, what is kept, and that stopping changes nothing."""

import collections
import dataclasses
import signal
import tracemalloc
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_sgmc_data as jsd
from jax_sgmc_data.loaders import sizes
from tests.inference.runs import ROWS, contents, langevin, start
from tests.support import Counting, assert_same, run_batches


@pytest.fixture
def loader():
    return jsd.DeviceLoader(ROWS, 4)


def record(carry, batch, info, key):
    return carry, (batch, info, key)


def counter(count, batch, info, key):
    return count + 1, count


@pytest.mark.parametrize(("chains", "count"), [(None, None), (2, 2)])
def test_steps_get_the_loaders_batches(make_loader, tmp_path, chains, count):
    data = jsd.from_arrays(ROWS).random_map(lambda key, x: x + jax.random.randint(key, (), 0, 99))
    loader = make_loader(data, 4, order=jsd.Shuffle("pad"))
    for steps in (7, 20):
        run = jsd.run(
            loader, record, None, tmp_path, steps=steps, seed=3, chains=chains, count=count
        )
    state = loader.init_state(3, chains)
    if chains:
        expected = jax.vmap(lambda state: run_batches(loader, state, 40)[1])(state)
        expected = jax.tree.map(lambda x: x.reshape(2, 20, 2, *x.shape[2:]), expected)
    else:
        expected = run_batches(loader, state, 20)[1]
    assert_same(run.samples[:2], expected)


def test_a_key_depends_only_on_the_seed_the_chain_and_the_step(loader, tmp_path):
    def keys(name, loader, **options):
        return jsd.run(loader, record, None, tmp_path / name, steps=50, **options).samples[2]

    three = keys("a", loader, chains=3)
    other = jsd.HostLoader(np.arange(9), 2, order=jsd.Replacement())
    assert_same(keys("b", other, chains=2, count=3, burn_in=4, thin=2), three[:2, 5::2])
    everything = np.concatenate([three, keys("c", loader, chains=3, seed=1)]).reshape(-1, 2)
    assert len(np.unique(everything, axis=0)) == 300


@pytest.mark.parametrize("thin", [1, 3, 40])
def test_it_keeps_every_thin_th_output_after_burn_in(make_loader, tmp_path, monkeypatch, thin):
    monkeypatch.setattr(sizes, "_MOST_OUTPUTS", 2)
    loader = make_loader(ROWS, 4)
    for burn_in in (0, 7):
        for steps in (0, 2, 7, 8, 13, 100):
            options = {"steps": steps, "burn_in": burn_in, "thin": thin}
            run = jsd.run(loader, counter, 0, tmp_path / str(burn_in), **options)
            assert run.samples.tolist() == list(range(steps))[burn_in:][thin - 1 :: thin]
            assert (run.steps, int(run.carry)) == (steps, steps)


def test_stops_and_checkpoints_change_no_bit(make_loader, tmp_path):
    loader = make_loader(ROWS, 4)
    options = {"chains": 2, "burn_in": 5, "thin": 3}
    whole = jsd.run(loader, langevin, start(2), tmp_path / "whole", steps=700, **options)
    for steps, seconds in [(1, 60), (2, 0), (6, np.inf), (333, 0), (700, 0.001)]:
        options["checkpoint_seconds"] = seconds
        parts = jsd.run(loader, langevin, start(2), tmp_path / "parts", steps=steps, **options)
    assert_same((parts.samples, parts.carry), (whole.samples, whole.carry))


def test_it_samples_as_scan_does_with_the_same_keys(make_loader, tmp_path):
    loader = make_loader(ROWS, 4)
    keys = jsd.run(loader, record, None, tmp_path / "keys", steps=30).samples[2]
    run = jsd.run(loader, langevin, start(), tmp_path / "run", steps=30)
    keys = jax.random.wrap_key_data(np.array(keys))
    _, carry, outputs = loader.scan(langevin, loader.init_state(0), start(), keys)
    np.testing.assert_allclose(run.samples["position"], outputs["position"], atol=1e-5)
    np.testing.assert_allclose(run.carry, carry, atol=1e-5)


def test_steps_go_on_past_32_bits(loader, tmp_path):
    first = 2**32 - 2
    early = jsd.run(loader, record, None, tmp_path / "early", steps=5).samples
    jsd.run(loader, record, None, tmp_path / "late", steps=0, burn_in=first)
    np.savez(tmp_path / "late/checkpoint.npz", steps=first, not_finite=[-1])
    batches, _, keys = jsd.run(
        loader, record, None, tmp_path / "late", steps=first + 5, burn_in=first
    ).samples
    assert_same(batches, run_batches(loader, loader.seek(loader.init_state(0), first), 5)[1][0])
    assert len(np.unique(np.concatenate([early[2], keys]), axis=0)) == 10


def test_a_run_with_enough_steps_is_returned_untouched(loader, tmp_path):
    jsd.run(loader, counter, 0, tmp_path, steps=6)
    before = contents(tmp_path)
    for steps in (6, 3):
        run = jsd.run(loader, counter, 0, tmp_path, steps=steps)
        assert (run.steps, int(run.carry), run.samples.tolist()) == (6, 6, [0, 1, 2, 3, 4, 5])
    assert contents(tmp_path) == before


def test_without_a_folder_the_same_samples_stay_in_memory(make_loader, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loader, options = make_loader(ROWS, 4), {"steps": 50, "chains": 2, "burn_in": 5, "thin": 2}
    held = jsd.run(loader, langevin, start(2), **options)
    assert not list(tmp_path.iterdir())
    stored = jsd.run(loader, langevin, start(2), "run", **options)
    assert_same((held.samples, held.carry, held.steps), (stored.samples, stored.carry, 50))


class Failing(Counting):
    """Calls `fail` on a read, once a run has written some draws."""

    def __init__(self, folder, fail):
        super().__init__(10)
        self.samples, self.fail = folder / "samples/0.npy", fail

    def read(self, indices):
        if self.fail and self.samples.exists() and self.samples.stat().st_size > 400:
            self.fail()
        return indices


def test_an_error_from_a_source_writes_a_checkpoint_first(tmp_path):
    source = Failing(tmp_path, lambda: 1 / 0)
    loader = jsd.HostLoader(source, 2, cached_batches=3)
    with pytest.raises(ZeroDivisionError):
        jsd.run(loader, counter, 0, tmp_path, steps=10**6)
    left = jsd.open_run(tmp_path)
    assert left.steps > 60
    assert (left.samples.tolist(), left.carry) == (list(range(left.steps)), left.steps)
    source.fail = None
    assert jsd.run(loader, counter, 0, tmp_path, steps=999).samples.tolist() == list(range(999))


def test_a_users_own_handler_of_sigterm_runs_after_the_checkpoint(tmp_path):
    def terminate():
        source.fail = None
        signal.raise_signal(signal.SIGTERM)

    source, seen = Failing(tmp_path, terminate), []
    loader = jsd.HostLoader(source, 2, cached_batches=3, prefetch=0)
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(jsd.open_run(tmp_path).steps))
    try:
        run = jsd.run(loader, counter, 0, tmp_path, steps=3000)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert len(seen) == 1
    assert 60 < seen[0] < 3000
    assert run.samples.tolist() == list(range(3000))


def test_it_compiles_once(make_loader, tmp_path):
    loader, traces, compiled = make_loader(ROWS, 4), [], []

    def step(*arguments):
        traces.append(1)
        position, output = langevin(*arguments)
        return position + len(str(make_loader)) / 1e4, output  # No other test has this program.

    def listen(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            compiled.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        jsd.run(loader, step, start(), tmp_path / "a", steps=0, thin=2, seed=ord("a"))
        compiled.clear()
        for name, steps in [("a", 1), ("a", 1001), ("b", 77)]:
            jsd.run(loader, step, start(), tmp_path / name, steps=steps, thin=2, seed=ord(name))
        assert (len(traces), len(compiled)) == (4, 1), compiled  # One trace for each call.
        jsd.run(make_loader(ROWS, 4), step, start(), tmp_path / "c", steps=5, thin=2)
        assert compiled.count(compiled[0]) == 1  # A loader that is built anew shares the program.
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_each_call_sees_the_values_that_the_step_refers_to(make_loader, tmp_path):
    loader, settings = make_loader(ROWS, 4), {}

    def step(carry, batch, info, key):
        return carry, jnp.float32(settings["size"])

    for settings["size"] in (1, 2):
        run = jsd.run(loader, step, None, tmp_path / str(settings["size"]), steps=2)
        assert run.samples.tolist() == [settings["size"]] * 2


def test_samples_are_not_held_in_memory(loader, tmp_path):
    def step(carry, batch, info, key):
        return carry, jnp.zeros(2**16) + batch[0, 0]

    jsd.run(loader, step, None, tmp_path, steps=1)
    tracemalloc.start()
    try:
        run = jsd.run(loader, step, None, tmp_path, steps=256)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    held = sum(x.nbytes for x in jax.live_arrays() if x.shape[-1:] == (2**16,))
    assert run.samples.nbytes == 2**26
    assert peak + held < 2**24
    assert isinstance(run.samples, np.memmap)
    assert not run.samples.flags.writeable


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Particle:
    weight: jax.Array
    age: jax.Array
    label: str = dataclasses.field(default="static", metadata={"static": True})


def test_any_pytree_is_a_carry(loader, tmp_path):
    optimizer = optax.adam(0.1)
    first = {
        "parameters": jnp.ones(3),
        "optimizer": optimizer.init(jnp.ones(3)),
        "keys": [jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg"))],
        "particle": Particle(jnp.ones(2, jnp.bfloat16), 0),
        "others": collections.OrderedDict(z=None, a={2: np.zeros((0, 2)), 1: True}, total=0),
    }

    def step(carry, batch, info, key):
        updates, state = optimizer.update(batch.sum(0), carry["optimizer"])
        particle, others = carry["particle"], carry["others"].copy()
        others["total"] += batch.sum()  # It starts as an int.
        carry = {
            "parameters": carry["parameters"] + updates,
            "optimizer": state,
            "keys": [jax.random.split(carry["keys"][0])[0], carry["keys"][1][::-1]],
            "particle": Particle(particle.weight * 1.5, particle.age + 1),
            "others": others,
        }
        return carry, carry

    def words(tree):
        return jax.tree.map(lambda x: jax.random.key_data(x) if "key" in str(x.dtype) else x, tree)

    whole = jsd.run(loader, step, first, tmp_path / "whole", steps=9)
    jsd.run(loader, step, first, tmp_path / "parts", steps=4)
    parts = jsd.run(loader, step, first, tmp_path / "parts", steps=9)
    assert_same(words(parts.carry), words(whole.carry))
    assert_same(parts.samples, whole.samples)
    assert_same(jax.tree.map(lambda x: x[-1], parts.samples), words(whole.carry))
    assert parts.carry["others"]["total"].dtype == np.float32

    opened = jsd.open_run(tmp_path / "parts")
    for found, expected in [(opened.carry, whole.carry), (opened.samples, whole.samples)]:
        assert [x.dtype for x in jax.tree.leaves(found)] == [
            x.dtype for x in jax.tree.leaves(expected)
        ]
        particle = Particle(found["particle"].weight, found["particle"].age)
        assert_same(words({**found, "particle": particle}), words(expected))
    assert opened.carry["particle"].age == 9


def test_64_bit_values_keep_their_bits(tmp_path):
    def step(carry, batch, info, key):
        return carry + batch[0], carry

    with jax.enable_x64():
        loader = jsd.HostLoader(np.full(4, 2**40 + 1), 2)
        for steps in (2, 3):
            run = jsd.run(loader, step, np.int64(1), tmp_path, steps=steps)
    opened = jsd.open_run(tmp_path)
    assert run.samples.tolist() == opened.samples.tolist() == [1, 2**40 + 2, 2**41 + 3]
    assert int(opened.carry) == 3 * 2**40 + 4


def test_each_call_warns_of_each_chains_first_output_that_is_not_finite(make_loader, tmp_path):
    def step(left, batch, info, key):
        return left - 1, {"fine": left, "bad": jnp.where(left > 0, 1.0, jnp.nan).repeat(2)}

    loader = make_loader(ROWS, 4)

    def messages(steps):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            options = {"steps": steps, "chains": 4, "burn_in": 10, "thin": 7}
            jsd.run(loader, step, np.array([99, 3, 18, 45]), tmp_path, **options)
        assert {(w.category, w.filename) for w in caught} == {(RuntimeWarning, __file__)}
        return [str(w.message).partition(",")[0] for w in caught]

    text = "the output of chain {} is not finite at step {}"
    assert messages(30) == [text.format(1, 3), text.format(2, 18)]
    everything = [text.format(1, 3), text.format(2, 18), text.format(3, 45)]
    assert messages(60) == messages(60) == everything


def test_samples_feed_a_loader(make_loader, loader, tmp_path):
    run = jsd.run(loader, langevin, start(2), tmp_path, steps=11, chains=2)
    positions = run.samples["position"]
    draws = positions.swapaxes(0, 1).reshape(-1, 3)
    assert np.shares_memory(draws, positions)
    total = make_loader(draws, 4).sum_all(jnp.square)
    np.testing.assert_allclose(total, np.square(positions).sum((0, 1)), rtol=1e-5)
    assert_same(make_loader(positions[1], 4).map_all(jnp.negative), -positions[1])


@pytest.mark.parametrize("chains", [None, 2])
def test_arviz_gets_chains_and_draws(loader, tmp_path, chains):
    # Its first import of a day writes a file, which fails if two workers collect at the same time.
    import arviz

    def step(carry, batch, info, key):
        x = jax.random.normal(key, (2,))
        return carry, {"layer": {"bias": x}, "half": x[0].astype(jnp.bfloat16)}

    run = jsd.run(loader, step, None, tmp_path, steps=400, chains=chains)
    posterior = jsd.open_run(tmp_path).to_arviz().posterior
    assert posterior["layer.bias"].dims[:2] == ("chain", "draw")
    assert_same(posterior["layer.bias"].values, run.samples["layer"]["bias"].reshape(-1, 400, 2))
    independent = 400 * (chains or 1)
    assert 0.6 * independent < float(arviz.ess(run.to_arviz())["half"]) < 1.4 * independent


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ({"draw": 1.0}, "'draw' is taken"),
        ({"a.b": 1, "a": {"b": 2}}, "'a.b'"),
        ({"a": np.ones(2), "a_dim_0": 1.0}, "'a_dim_0' is taken"),
        (None, "no output"),
    ],
)
def test_outputs_that_arviz_would_lose_are_refused(loader, tmp_path, output, message):
    run = jsd.run(loader, lambda carry, *_: (carry, output), None, tmp_path, steps=2)
    with pytest.raises(ValueError, match=message):
        run.to_arviz()


def test_the_bar_starts_where_the_run_stands(loader, tmp_path, capsys):
    jsd.run(loader, counter, 0, tmp_path, steps=30)
    assert not capsys.readouterr().err
    jsd.run(loader, counter, 0, tmp_path, steps=50, progress=True)
    shown = capsys.readouterr().err
    assert "30/50" in shown
    assert "50/50" in shown


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"loader": ROWS}, TypeError, "loader must be"),
        ({"step": 3}, TypeError, "step must be a function"),
        ({"steps": 1e3}, TypeError, "steps must be an int"),
        ({"thin": 0}, ValueError, "thin must be at least 1"),
        ({"burn_in": -1}, ValueError, "burn_in must be at least 0"),
        ({"count": 0}, ValueError, "count must be at least 1"),
        ({"checkpoint_seconds": np.nan}, ValueError, "at least 0"),
        ({"checkpoint_seconds": "1"}, TypeError, "must be a number"),
        ({"chains": 2}, ValueError, r"the carry has shape \(3,\), but with chains=2"),
        ({"carry": {"name": "x"}}, TypeError, "carry 'name' is 'x'"),
        ({"carry": np.array([2**40])}, ValueError, "does not fit int32"),
        ({"step": lambda x, *_: x}, TypeError, r"must return \(carry, output\)"),
        ({"step": lambda x, *_: ([x], x)}, TypeError, "a carry like the one it got"),
        ({"step": lambda x, *_: (x[:2], x)}, TypeError, r"from float32\[3\] to float32\[2\]"),
        (
            {"loader": jsd.HostLoader(ROWS, 4, memory_limit=10**4), "count": 100},
            ValueError,
            "a smaller count",
        ),
    ],
)
def test_a_bad_call_makes_no_folder(loader, tmp_path, arguments, error, message):
    usual = {"loader": loader, "step": langevin, "carry": start(), "steps": 3}
    with pytest.raises(error, match=message):
        jsd.run(path=tmp_path / "run", **{**usual, **arguments})
    assert not (tmp_path / "run").exists()


def test_it_refuses_to_be_traced(loader, tmp_path):
    with pytest.raises(TypeError, match="pass chains="):
        jax.vmap(lambda x: jsd.run(loader, langevin, x, tmp_path, steps=3).carry)(start(2))
    with pytest.raises(TypeError, match="inside jit, vmap or grad"):
        jax.grad(lambda y: jsd.run(loader, lambda *_: (y, y), 0.0, tmp_path, steps=3).carry)(1.0)
